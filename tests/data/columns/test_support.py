"""Results keep to the values that a column can hold, and sizes are modelled by their logarithms."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.base import clone

import lvm_lightning as lvm
from lvm_lightning.data.statistics import logarithms
from lvm_lightning.runs.ranking import compare

import test_contract as contract

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("short_searches")]

RANDOM = np.random.default_rng(0)
CAUSE = RANDOM.normal(size=200)
TABLE = pd.DataFrame(
    {
        "price": np.exp(3 + 1.2 * CAUSE + 0.5 * RANDOM.normal(size=200)),
        "rain": (CAUSE + RANDOM.normal(size=200)).clip(0),
        "smoker": (CAUSE + RANDOM.normal(size=200) > 0.5) * 1.0,
        "year": RANDOM.choice([1990.0, 2000, 2010], 200),
        "share": stats.norm.cdf(0.7 * CAUSE + RANDOM.normal(size=200)),
        "age": (45 + 5 * CAUSE + 8 * RANDOM.normal(size=200)).round(),
        "celsius": 14 + 3 * CAUSE + RANDOM.normal(size=200),
    }
)
GAPPY = TABLE.mask(RANDOM.random(TABLE.shape) < 0.15)
GENERATES = [name for name, model in contract.MODELS.items() if hasattr(model, "sample") and name != "kalman"]


def assert_possible(rows):
    assert (rows["price"] > 0).all() and (rows["rain"] >= 0).all() and rows["share"].between(0, 1).all()
    assert set(rows["smoker"]) <= {0, 1} and set(rows["year"]) <= {1990, 2000, 2010} and not (rows["age"] % 1).any()


@pytest.fixture(scope="module", params=GENERATES)
def fitted(request):
    return clone(contract.MODELS[request.param]).set_params(random_state=0).fit(GAPPY)


def test_samples_imputations_and_draws_are_possible(fitted):
    filled = [fitted.impute(GAPPY), *fitted.impute(GAPPY, draws=1), *fitted.impute(GAPPY[:5], draws=1)]
    for rows in (fitted.sample(500), *filled):
        assert_possible(rows)
    assert all(rows.where(GAPPY.notna()).dropna(how="all").equals(GAPPY[: len(rows)]) for rows in filled)
    assert "sizes, so the model's parameters are of their logarithms: price" in fitted.choices_


def test_the_module_takes_and_gives_sizes_in_their_own_units(fitted):
    rows = getattr(rows := fitted._read(GAPPY[:20])[1], "steps", rows)
    np.testing.assert_array_equal(rows[:, 0], GAPPY["price"][:20])
    np.testing.assert_allclose(fitted.module_.log_likelihood(rows), fitted.score_samples(GAPPY[:20]))
    assert 0.3 < fitted.module_.sample(500)[:, 0].median() / TABLE["price"].median() < 3


# The GPLVM's score is a bound, and that of a step depends on the rows before it.
@pytest.mark.parametrize("name", [name for name in GENERATES if name not in ("gplvm", *contract.SERIES)])
def test_the_score_of_a_size_is_a_density_over_all_numbers(name):
    model = clone(contract.MODELS[name]).set_params(random_state=0, **{"eval_samples": 100} if name == "vae" else {})
    model.fit(TABLE[["price", "celsius"]])
    grid = np.sinh(np.linspace(-9, 15, 3000)) / 10
    density = np.exp(model.score_samples(pd.DataFrame({"price": grid, "celsius": np.nan})))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=0.02 if name == "vae" else 1e-3)


def test_a_size_is_fitted_as_its_logarithm_would_be():
    scores = 1.5 * stats.norm.ppf(stats.rankdata(CAUSE) / 201)
    rows = TABLE[["price", "celsius", "age"]].assign(price=np.exp(scores))
    ours, of_logs = lvm.FactorAnalysis(1).fit(rows), lvm.FactorAnalysis(1).fit(logs := rows.assign(price=scores))
    np.testing.assert_allclose(ours.components_, of_logs.components_, rtol=1e-6)
    np.testing.assert_allclose(ours.score_samples(rows), of_logs.score_samples(logs) - logs["price"], rtol=1e-6)
    assert ours.module_.history["train/log_likelihood"][-1] == pytest.approx(ours.score(rows))
    assert ours.fit_statistics_["bic"] == pytest.approx(9 * np.log(200) - 400 * ours.score(rows))


def test_the_test_of_fit_is_that_of_the_logarithms():
    random = np.random.default_rng(1)
    logs = CAUSE[:, None] + random.normal(size=(200, 5))
    ours, expected = (
        lvm.FactorAnalysis(1).fit(x).fit_statistics_ for x in (np.c_[np.exp(logs[:, 0]), logs[:, 1:]], logs)
    )
    assert ours["chi_square"] == pytest.approx(expected["chi_square"], rel=1e-6)


@given(st.floats(-1e3, 1e6), st.floats(0.01, 1), st.floats(2, 1e4))
def test_the_logarithm_has_its_inverse_and_its_slope(value, low, high):
    x, ranges = torch.tensor([[value, value]]).double().requires_grad_(), torch.tensor([[low, 1], [high, 1]]).double()
    y = logarithms.of(x, ranges)
    slope = torch.autograd.grad(y[0, 0], x)[0][0, 0]
    torch.testing.assert_close(logarithms.undo(y, ranges), x)
    assert y[0, 1] == x[0, 1] and logarithms.log_jacobian(x, ranges).item() == pytest.approx(slope.log().item())


def test_an_imputed_size_is_the_mean_of_the_lognormal():
    mean, std = logarithms.moments(*torch.tensor([[[1.0]], [[0.7]]]).double(), torch.tensor([[1e-6], [1e6]]).double())
    assert (mean.item(), std.item() ** 2) == pytest.approx(stats.lognorm(0.7, scale=np.e).stats())


def test_a_temperature_that_happens_to_be_positive_is_not_forced():
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"celsius": TABLE["celsius"], "ice": -CAUSE, "fuel": -CAUSE + 0.3 * random.normal(size=200)})
    model, winter = lvm.FactorAnalysis(1).fit(rows), pd.DataFrame({"celsius": [np.nan], "ice": 7, "fuel": 7})
    assert rows["celsius"].min() > 0 and model.impute(winter)["celsius"][0] == pytest.approx(-7, abs=1)


def test_the_type_real_overrules_and_pca_takes_no_logarithm():
    free = lvm.FactorAnalysis(1, column_types="real", random_state=0).fit(TABLE)
    drawn = free.sample(500)
    assert not free.choices_ and (drawn[["price", "rain", "smoker"]].min() < 0).all() and (drawn["age"] % 1).any()
    for model in (free, lvm.PCA(2).fit(TABLE), lvm.PPCA(2, standardize=False).fit(TABLE)):
        np.testing.assert_allclose(model.mean_, TABLE.mean())


def test_a_model_that_extrapolates_below_zero_is_bounded():
    random = np.random.default_rng(1)
    late = np.linspace(-1, 1, 200) + 0.01 * random.normal(size=(2, 200))
    rows = pd.DataFrame({"a": late[0], "b": late[1], "stock": np.where(late[0] > 0.6, 10 * late[0], np.nan)})
    assert lvm.PPCA(1, random_state=0).fit(rows).sample(500)["stock"].min() > 0


def test_runs_with_and_without_logarithms_are_ranked_together(run, tmp_path):
    GAPPY.to_csv(tmp_path / "rows.csv", index=False)
    data = "data=table", f"data.path={tmp_path / 'rows.csv'}", "data.test_fraction=0.3", "report=false"
    folders = [run("model=ppca", *data, *more)[0] for more in ([], ["model.standardize=false"])]
    (ranking,) = compare(folders).rankings
    assert ranking.best.parent == folders[0] and len(ranking.table) == 2


@pytest.mark.parametrize("model", [lvm.BayesianLinearRegression(), lvm.GPRegressor(restarts=0)], ids=["linear", "gp"])
def test_a_target_goes_on_its_logarithm_where_left_out_rows_say_so(model):
    random = np.random.default_rng(1)
    x, price = CAUSE[:100, None], TABLE["price"][:100]
    chosen, told = clone(model).fit(x, price), clone(model).set_params(target_transform="log").fit(x, price)
    assert chosen.target_transform_ == "log" and chosen.predict([[1e4]])[0] <= 4 * price.max()
    np.testing.assert_allclose(chosen.log_likelihood(x, price), told.log_likelihood(x, price))
    additive = 1 + 100 * (uniform := random.random((100, 1)) ** 3)[:, 0] + 0.2 * random.normal(size=100)
    assert clone(model).fit(uniform, additive).target_transform_ is None
    for overruled in ({"target_transform": None}, {"column_types": {"price": "real"}}):
        assert clone(model).set_params(**overruled).fit(x, price).target_transform_ is None


@pytest.mark.parametrize("model", [lvm.BayesianLinearRegression(), lvm.GPRegressor("linear")], ids=["linear", "gp"])
def test_predictions_keep_to_a_bound_only_where_the_rows_show_one(model):
    x, far = CAUSE[:100, None], [[-10.0]]
    bounded = clone(model).fit(x, TABLE["rain"][:100])
    assert bounded.predict(far)[0] == 0 == bounded.predict_interval(x)[0].min()
    assert clone(model).fit(x, TABLE["celsius"][:100]).predict(far)[0] == pytest.approx(-16, abs=3)
    declared = clone(model).set_params(column_types={"celsius": "positive"}).fit(x, TABLE["celsius"][:100])
    assert declared.predict(far)[0] > 0 and declared.target_transform_ == "log"


def test_a_series_of_counts_stays_possible_and_a_positive_one_takes_its_logarithm():
    random = np.random.default_rng(1)
    counts = random.poisson(np.linspace(4, 0.1, 120)).astype(float)[:, None]
    counts[100:110] = np.nan
    model = lvm.StateSpaceModel(structure="local_trend", max_iter=30).fit(counts)
    assert min(part.min() for part in model.forecast(60, interval=0.9)) == 0 and not (model.impute(counts) % 1).any()
    sizes = np.exp(0.3 * random.normal(size=(80, 1)).cumsum(0))
    logged, of_logs = (
        lvm.StateSpaceModel(structure="local_level", column_types=kind).fit(x)
        for kind, x in (("positive", sizes), ("real", np.log(sizes)))
    )
    np.testing.assert_allclose(
        np.log(logged.forecast(3, interval=0.9)[1]), of_logs.forecast(3, interval=0.9)[1], atol=1e-4
    )
