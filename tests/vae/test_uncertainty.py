import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lvm_lightning import VAE
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.vae.uncertainty import ColumnRegressions, ParameterUncertainty, RowFactors

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
Z = stats.norm.ppf(0.95)


def counted(rows, columns):
    part = ParameterUncertainty(Schema.of_tensor(sample := torch.randn(5, columns)))
    part.count(sample, rows)
    return part


@given(st.integers(12, 500), st.floats(-3, 3))
def test_a_known_factor_gives_students_interval_of_a_simple_regression(rows, x):
    """The noise's unbiased variance is 1, and the input has the mean 0 and the variance 1."""
    factors = RowFactors(torch.tensor([[x]]), torch.zeros(1, 1), torch.ones(1))
    expected = stats.t(rows - 2, scale=math.sqrt(1 + (1 + x**2) / rows)).var()
    assert counted(rows, 2).regression(factors, None).variance_factor()[0].tolist() == pytest.approx([expected] * 2)


def test_drawn_parameters_have_that_variance_and_are_shared_by_the_rows():
    torch.manual_seed(0)
    inputs, many = torch.tensor([[1.0, 2], [1, -1]]), torch.ones(100_000)
    regression = ColumnRegressions(inputs, 15 * many, 13 * many.expand(2, -1))
    shifts, stretch = regression.draw(torch.arange(len(many)))
    drawn = shifts + stretch * torch.randn_like(shifts)
    assert drawn.var(1).tolist() == pytest.approx(regression.variance_factor()[:, 0].tolist(), rel=0.02)
    assert drawn.cov()[0, 1].item() == pytest.approx(-13 / 11 / 15, abs=0.02)


def test_the_latent_variance_is_the_error_of_fitted_factor_models():
    random, errors, stated, plain = np.random.default_rng(0), [], [], []
    for _ in range(300):
        z = random.normal(size=40)
        x = 0.6 * z[:, None] + random.normal(size=(40, 12))
        left, singular, _ = np.linalg.svd(x - x.mean(0), full_matrices=False)
        variance = np.mean(singular[1:] ** 2) / singular[0] ** 2  # that of probabilistic PCA's posterior
        mean = left[:, 0] * np.sign(left[:, 0] @ z) * math.sqrt(40 * (1 - variance))
        factors = RowFactors(torch.tensor(mean)[:, None], torch.full((40, 1), variance), torch.ones(1))
        stated.append(variance + counted(40, 12).latent_variance(factors, torch.tensor(12)).mean().item())
        errors.append(np.mean((mean - z) ** 2))
        plain.append(variance)
    assert np.mean(stated) == pytest.approx(np.mean(errors), rel=0.1)
    assert np.mean(plain) < 0.85 * np.mean(errors)


def test_a_small_tables_intervals_hold_for_new_rows():
    inside = []
    for seed in range(4):
        random = np.random.default_rng(seed)
        z = random.normal(size=240)
        x = 0.7 * z[:, None] + random.normal(size=(240, 8))
        gaps = random.random(x.shape) < 0.1
        model = VAE(1, patience=20, random_state=seed).fit((seen := np.where(gaps, np.nan, x))[:40])
        (filled, spread), (mean, std) = model.impute(seen, True), model.transform(seen, True)
        z *= np.sign(z @ mean[:, 0])
        inside.append([np.mean((abs(filled - x) < Z * spread)[gaps]), np.mean(abs(mean[:, 0] - z) < Z * std[:, 0])])
    assert np.mean(inside, 0) == pytest.approx([0.9, 0.9], abs=0.05)


def test_draws_from_too_few_rows_to_chain_differ_as_much_as_each_columns_mean_is_unknown():
    """Half of 36 independent cells are observed, so the mean of the other half has the variance 2 sigma^2 / 18."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(36, 2)), columns=["number", "other"]).assign(
        count=random.poisson(20, 36), answer=random.integers(3, size=36), word=random.choice(["a", "b"], 36)
    )
    table.loc[18:, ["number", "count", "answer", "word"]] = None
    types = {"count": "count", "answer": "ordinal"}
    model = VAE(1, hidden=[8], max_epochs=40, val_fraction=0, column_types=types, random_state=0).fit(table)
    with warnings.catch_warnings(action="error"):
        assert not model.impute(table, draws=1)[0].isna().any(axis=None)
    torch.manual_seed(0)
    rows = model._read(table)[1][18:]
    drawn = np.array([model.module_._draw_gaps(rows).detach() for _ in range(120)])
    between, within = drawn.mean(1).var(0), drawn.var(1, ddof=1).mean(0)
    assert np.delete(between / within * 18, 1) == pytest.approx([2] * 4, rel=0.35)


def test_the_switch_leaves_the_encoders_own_posterior_and_is_refused_for_images():
    x = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.warns(UserWarning, match="taken as known"):
        model = VAE(hidden=[4], max_epochs=1, parameter_uncertainty=False).fit(x)
    np.testing.assert_allclose(model.transform(x, True)[1], model.module_.posterior(torch.tensor(x)).stddev.detach())
    with pytest.raises(InputError, match="parameter_uncertainty=False applies only to a table"):
        VAE(parameter_uncertainty=False).fit(x.reshape(10, 1, 3, 3))
