import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier

import lvm_lightning as lvm
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COVARIANCE = np.array([[1, 0.7, 0.2], [0.7, 1, 0], [0.2, 0, 1]])
WEIGHTS = np.array([2, -1, 1.5])


def table(n, share, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.multivariate_normal([5, 0, -3], COVARIANCE, n)
    return np.where(generator.random(x.shape) < share, np.nan, x), x @ WEIGHTS + 0.3 * generator.normal(size=n)


@pytest.mark.parametrize("gaps", [[0], [0, 2], [0, 1, 2]])
def test_a_linear_models_prediction_is_the_gaussian_conditional(gaps):
    x, y = table(3000, 0)
    model, row, seen = lvm.BayesianLinearRegression().fit(x, y), np.array([6.0, 1, -2]), np.setdiff1d(range(3), gaps)
    covariance, weights = np.cov(x.T, ddof=0), model.coef_[gaps]
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, gaps)]).T
    row[gaps] = x.mean(0)[gaps] + gain @ (row - x.mean(0))[seen]
    left = covariance[np.ix_(gaps, gaps)] - gain @ covariance[np.ix_(seen, gaps)]
    filled, std = model.predict([row], return_std=True)
    row[gaps] = np.nan
    mean, wider = model.predict([row], return_std=True)
    assert mean == pytest.approx(filled) and wider == pytest.approx(
        (std**2 + weights @ left @ weights) ** 0.5, rel=0.03
    )


@pytest.mark.parametrize(
    "model", [lvm.BayesianLinearRegression(), lvm.GPRegressor("rbf", restarts=0, hyperparameters="mode")]
)
def test_gaps_in_training_do_not_pass_for_noise_and_intervals_hold(model):
    (x, y), (new, truth) = table(300, 0.2), table(1500, 0.2, seed=1)
    lower, upper = model.fit(x, y).predict_interval(new, 0.9)
    inside, complete = (lower < truth) & (truth < upper), ~np.isnan(new).any(1)
    assert model.noise_variance_ == pytest.approx(0.09, rel=0.25)
    assert 0.85 < inside[complete].mean() < 0.95 and 0.85 < inside[~complete].mean() < 0.95
    assert (upper - lower)[~complete].min() > np.median((upper - lower)[complete])


@pytest.mark.parametrize(
    "model",
    [
        lvm.BayesianLinearRegression("radial"),
        lvm.GPRegressor(restarts=0),
        lvm.GPClassifier(restarts=0),
        lvm.KNNClassifier(5),
    ],
)
def test_a_missing_category_is_averaged_over_by_its_shares(model):
    generator = np.random.default_rng(0)
    x = pd.DataFrame({"size": generator.normal(size=150), "site": generator.choice([*"abc"], 150, p=[0.6, 0.3, 0.1])})
    y = 3.0 * (x["site"] == "b") + 0.3 * generator.normal(size=150)
    model = clone(model).fit(x, y > 1.5 if is_classifier(model) else y)
    answer = (lambda rows: model.predict_proba(rows)[:, 1]) if is_classifier(model) else model.predict
    asked = pd.DataFrame({"size": [0.0, 0, 0, 0, np.nan], "site": ["a", "b", "c", None, None]})
    found = answer(asked)
    expected = x["site"].value_counts(normalize=True)[[*"abc"]] @ found[:3]
    assert found[3] == pytest.approx(expected, abs=np.ptp(found) / 20)
    np.testing.assert_allclose([answer(asked.iloc[[row]])[0] for row in (3, 4)], found[3:], atol=1e-9)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_gaps_beside_large_counts_leave_complete_rows_sharp(likelihood):
    x = (generator := np.random.default_rng(0)).uniform(0, 6, (500, 2))
    y = generator.poisson(50 * np.exp(np.sin(x[:, 0]) + 0.2 * x[:, 1]))
    gappy = np.where(generator.random((100, 2)) < 0.2, np.nan, x[:100])
    model = lvm.GPRegressor("rbf", likelihood=likelihood, restarts=0, tol=1e-6).fit(gappy, y[:100])
    lower, upper = model.predict_interval(x[100:], 0.9)
    assert model.score(x[100:], y[100:]) > 0.95 and 0.85 < np.mean((lower <= y[100:]) & (y[100:] <= upper)) < 0.95


def test_a_model_from_before_gaps_says_to_fit_again(request):
    model = lvm.load(request.path.parents[1] / "stored" / "1" / "gp.ckpt")
    with pytest.raises(InputError, match="stored without a model of gaps; fit it again"):
        model.predict(np.array([[np.nan, 1, 1, 1, 1]]))


def test_a_wide_categorys_draws_and_spread_are_those_of_its_indicators():
    levels = np.array([f"v{j}" for j in np.arange(400) % 50], object)
    x = pd.DataFrame({"site": levels, "size": np.arange(400) % 50 + np.random.default_rng(0).normal(size=400)})
    x.loc[::7, "site"], x.loc[::5, "size"] = None, np.nan
    model = lvm.KNNClassifier(3, column_types={"site": "categorical"}).fit(x, np.arange(400) % 2)
    gaps, rows = model.module_.gaps, model._read(x)[1][:, :2].double()
    by_coordinate = gaps.variance(gaps.inputs.standardized, rows)
    expected = torch.column_stack([by_coordinate[:, :50].sum(1), by_coordinate[:, 50]])
    torch.testing.assert_close(gaps.by_column(rows), expected)
    assert ((expected > 1e-9) == rows.isnan()).all()


def test_thousands_of_levels_on_many_rows_are_refused():
    x = pd.DataFrame({"site": [f"v{j % 4000}" for j in range(10_000)], "size": np.sin(np.arange(10_000))})
    with pytest.raises(InputError, match="'site' has 4,000 levels"):
        lvm.GPRegressor(inducing=20, column_types={"site": "categorical"}).fit(x, np.cos(np.arange(10_000)))
