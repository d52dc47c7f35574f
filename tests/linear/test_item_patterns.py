"""Confirmatory and bifactor models of answers, and factor analysis of columns of every kind."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

from lvm_lightning import FactorAnalysis
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES, CUTS = [*"abcdefghi"], np.array([1.0, -0.8])
SCALES = {"one": NAMES[:3], "two": NAMES[3:6], "three": NAMES[6:]}
BIFACTOR = np.column_stack([np.linspace(1, 1.8, 9), np.kron(np.eye(3), [[1.4], [1.0], [1.2]])])


def responses(slopes, n, correlation=0.0, noise="logistic"):
    generator, size = np.random.default_rng(0), slopes.shape[1]
    z = generator.multivariate_normal(np.zeros(size), correlation + (1 - correlation) * np.eye(size), n)
    return pd.DataFrame(z @ slopes.T + getattr(generator, noise)(size=(n, len(slopes))), columns=NAMES[: len(slopes)])


def graded(table):
    return (table > -CUTS[0]) * 1.0 + (table > -CUTS[1])


def plain_sum(x, slopes, intercepts, correlation, nodes):
    """Each row's log-likelihood on a full Gauss-Hermite grid."""
    line, weights = np.polynomial.hermite_e.hermegauss(nodes)
    z, weights = (
        np.array([*itertools.product(own, repeat=len(correlation))]) for own in (line, weights / weights.sum())
    )
    above = special.expit((z @ (slopes @ np.linalg.cholesky(correlation)).T)[..., None] + intercepts)
    chances = -np.diff(above, axis=2, prepend=1, append=0)
    chosen = (x.to_numpy()[..., None] == np.arange(3)).reshape(len(x), -1)
    return special.logsumexp(chosen @ np.log(chances).reshape(len(z), -1).T, 1, weights.prod(1))


def test_two_correlated_scales_with_gaps_against_a_plain_sum():
    slopes = np.kron(np.eye(2), [[1.8], [1.2], [1.5]])
    x = graded(responses(slopes, 500, 0.5))
    x.iloc[::6, 0] = x.iloc[::7, 4] = np.nan
    model = FactorAnalysis(pattern={"one": NAMES[:3], "two": NAMES[3:6]}, column_types="ordinal").fit(x)

    def by_row(vector):
        (own := np.zeros((6, 2)))[slopes > 0] = vector[:6]
        return plain_sum(x, own, vector[7:].reshape(6, 2), np.array([[1, vector[6]], [vector[6], 1]]), 35)

    point = np.r_[model.discriminations_[slopes > 0], model.factor_correlation_[0, 1], model.intercepts_.ravel()]
    np.testing.assert_allclose(model.score_samples(x), by_row(point), atol=1e-4)
    gradients = optimize.approx_fprime(point, by_row, 1e-6)
    np.testing.assert_allclose(gradients.sum(0), 0, atol=0.05)
    errors = np.sqrt(np.diag(np.linalg.inv(gradients.T @ gradients)))
    np.testing.assert_allclose(model.components_std_.T[slopes > 0], errors[:6], rtol=0.02)
    assert model.factor_correlation_std_[0, 1] == pytest.approx(errors[6], rel=0.02)
    assert model.fit_statistics_["dof"] == 15 - 7 and model.fit_statistics_["p_value"] > 0.01
    wrong = FactorAnalysis(pattern={"all": NAMES[:6]}, column_types="ordinal").fit(x).fit_statistics_
    assert wrong["p_value"] < 1e-4 and wrong["cfi"] < 0.95 < model.fit_statistics_["cfi"]


def test_the_bifactor_models_planes_equal_the_full_grid():
    x = graded(responses(BIFACTOR, 600))
    model = FactorAnalysis(pattern={"g": NAMES} | SCALES, orthogonal=True, column_types="ordinal", tol=1e-6).fit(x)
    expected = plain_sum(x[:20], model.discriminations_, model.intercepts_, np.eye(4), 15)
    np.testing.assert_allclose(model.score_samples(x[:20]), expected, atol=3e-3)
    free = BIFACTOR > 0
    assert (np.abs(model.discriminations_ - BIFACTOR)[free] < 3 * model.components_std_.T[free]).all()


def test_the_gaussian_bifactor_model_and_omega_hierarchical():
    x, free = responses(BIFACTOR, 500, noise="normal"), BIFACTOR > 0
    model = FactorAnalysis(pattern={"g": NAMES} | SCALES, orthogonal=True).fit(x)

    def log_likelihood(vector):
        (own := np.zeros((9, 4)))[free] = vector[:18]
        return stats.multivariate_normal(x.mean(), own @ own.T + np.diag(vector[18:])).logpdf(x).sum()

    point = np.r_[model.components_.T[free], model.noise_variance_]
    np.testing.assert_allclose(optimize.approx_fprime(point, log_likelihood), 0, atol=0.05)
    np.testing.assert_allclose(model.factor_correlation_, np.eye(4), atol=1e-12)
    sums = model.components_.sum(1) ** 2
    assert model.fit_statistics_["omega_hierarchical"] == pytest.approx(sums[0] / (sums.sum() + point[18:].sum()))
    assert model.fit_statistics_["dof"] == 45 - 27


def test_counts_and_unordered_categories_beside_numbers_and_answers():
    z = (generator := np.random.default_rng(0)).normal(size=900)
    site = (z[:, None] * [0, 1.5, -1.5] + generator.gumbel(size=(900, 3))).argmax(1)
    x = pd.DataFrame({"size": 3 * z + generator.normal(0, 2, 900), "site": np.array([*"nse"])[site]})
    x["visits"] = generator.negative_binomial(4, 4 / (4 + np.exp(0.5 + 0.6 * z)))
    x["rating"] = graded(1.5 * z + generator.logistic(size=900))
    types = {"site": "categorical", "visits": "count", "rating": "ordinal"}
    model = FactorAnalysis(1, column_types=types).fit(x)
    np.testing.assert_allclose(model.components_[0, [0, 2, 3]], [3, 0.6, 1.5], rtol=0.15)
    every = pd.DataFrame(itertools.product([np.nan], "nse", range(60), [0.0, 1, 2]), columns=x.columns)
    assert np.exp(model.score_samples(every)).sum() == pytest.approx(1, abs=1e-3)
    assert model.impute(x[:2].assign(size=[8, -8], site=None, visits=np.nan, rating=np.nan))["site"].tolist() == [*"se"]
    with pytest.raises(InputError, match="no unordered categories, such as 'site'"):
        FactorAnalysis(pattern={"all": [*x]}, column_types=types).fit(x)


def test_from_a_file_to_a_report(run, tmp_path):
    graded(responses(BIFACTOR[:6, :2], 300)).to_csv(tmp_path / "x.csv", index=False)
    line = "model=fa", "data=table", f"data.path={tmp_path / 'x.csv'}", "data.ordinal=true", "model.orthogonal=true"
    folder, metrics = run(*line, "+model.pattern={g:[a,b,c,d,e,f],own:[a,b,c]}")
    assert 0.4 < metrics["omega_hierarchical"] < metrics["omega_g"] and "RMSEA" in (folder / "report.html").read_text()
