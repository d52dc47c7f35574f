from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import lvm_lightning as lvm
from lvm_lightning import StateSpaceModel
from lvm_lightning.cli.prediction import predict
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

A, C = np.array([[0.8, 0.3], [-0.3, 0.8]]), np.array([[1, 0], [0.5, 1], [-1, 2], [2, 0.3]])
GIVEN = {
    "transition_matrix": A,
    "transition_covariance": [[1, 0.2], [0.2, 0.5]],
    "observation_matrix": C,
    "observation_covariance": [0.5, 1, 2, 0.3],
    "initial_mean": [1, -1],
    "initial_covariance": 2,
}
LEVEL = {"structure": "local_level", "transition_covariance": 1, "observation_covariance": 2}


def series(steps, missing=0.1, seed=0):
    x = StateSpaceModel(**GIVEN).fit(np.eye(4)).sample(steps, seed)
    return np.where(np.random.default_rng(seed).random(x.shape) < missing, np.nan, x)


def test_given_parameters_agree_with_statsmodels():
    x = series(200)
    ours, theirs = StateSpaceModel(**GIVEN).fit(x), KalmanSmoother(4, 2, tolerance=0)
    theirs.bind(np.vstack([x, np.full((3, 4), np.nan)]))
    theirs["design"], theirs["transition"], theirs["selection"] = C, A, np.eye(2)
    theirs["obs_cov"], theirs["state_cov"] = np.diag([0.5, 1, 2, 0.3]), GIVEN["transition_covariance"]
    theirs.initialize_known(np.array([1.0, -1]), 2 * np.eye(2))
    result = theirs.smooth()
    pairs = [
        (ours.score_samples(x), result.llf_obs[:200]),
        *zip(
            ours.smooth(x, return_cov=True),
            (result.smoothed_state.T[:200], result.smoothed_state_cov.T[:200]),
            strict=True,
        ),
        (ours.filter(x), result.filtered_state.T[:200]),
        (ours.forecast(3), result.forecasts.T[200:]),
        (ours.forecast(3, return_std=True)[1] ** 2, result.forecasts_error_cov.diagonal()[200:]),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-8, rtol=0)


def test_the_nile_gives_statsmodels_values():
    nile = sm.datasets.nile.load_pandas().data
    model = StateSpaceModel(structure="local_level", time="year", parameter_uncertainty=False).fit(nile)
    variances = model.observation_covariance_.item(), model.transition_covariance_.item()
    assert variances == pytest.approx((15098.5, 1469.18), rel=1e-3)
    assert model.smooth(nile)[[0, -1], 0] == pytest.approx([1111.67, 798.37], rel=1e-4)
    mean, std, lower, _ = model.forecast(1, return_std=True, interval=0.95)
    assert (mean.loc[1971, "volume"], std.loc[1971, "volume"]) == pytest.approx((798.37, 143.53), rel=1e-4)
    assert lower.loc[1971, "volume"] == pytest.approx(798.37 - 1.96 * 143.53, rel=1e-4)


def test_a_trend_with_a_season_equals_statsmodels_exact_diffuse_fit():
    co2 = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean()[:150]
    ours = StateSpaceModel(structure="local_trend", season=12, harmonics=2, parameter_uncertainty=False).fit(co2)
    season = [{"period": 12, "harmonics": 2}]
    theirs = sm.tsa.UnobservedComponents(co2, "lltrend", freq_seasonal=season, use_exact_diffuse=True)
    same = theirs.smooth([ours.noise_variance_[0], *ours.transition_covariance_.diagonal()[:3]])
    assert ours.score_samples(co2).sum() == pytest.approx(same.llf, abs=1e-6)
    assert same.llf > theirs.fit(disp=False).llf - 1e-3
    mean, covariance = ours.smooth(co2, return_cov=True)
    np.testing.assert_allclose(mean, same.smoothed_state.T, atol=1e-7)
    np.testing.assert_allclose(covariance[12:], same.smoothed_state_cov.T[12:], atol=1e-8)
    pd.testing.assert_series_equal(
        ours.forecast(14)["co2"], same.forecast(14), check_names=False, check_freq=False, check_index_type=False
    )


def test_without_dynamics_it_is_factor_analysis():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(300, 1)) * [1, 2, -1, 0.5, 1] + generator.normal(size=(300, 5))
    x[generator.random(x.shape) < 0.1] = np.nan
    static = StateSpaceModel(1, transition_matrix=0, tol=1e-10).fit(x)
    np.testing.assert_allclose(
        static.score_samples(x), lvm.FactorAnalysis(1, tol=1e-13).fit(x).score_samples(x), atol=1e-3
    )
    assert static.score(x) == pytest.approx(lvm.FactorAnalysis(1, tol=1e-13).fit(x).score(x), abs=1e-7)


@pytest.mark.parametrize(
    ("held", "noise"),
    [
        *product([[], ["transition_matrix"], ["observation_matrix"]], ["diagonal", "full"]),
        (["transition_covariance", "observation_covariance"], "diagonal"),
    ],
)
def test_learning_beats_the_true_parameters_and_holds_what_is_given(held, noise):
    x, given = series(400), {name: GIVEN[name] for name in (*held, "initial_mean", "initial_covariance")}
    model, truth = (
        StateSpaceModel(2, noise=noise, tol=1e-6, parameter_uncertainty=False, **given).fit(x),
        StateSpaceModel(**GIVEN).fit(x),
    )
    assert truth.score(x) < model.score(x) < truth.score(x) + 0.08
    assert (np.diff(model.module_.history["train/log_likelihood"]) > -1e-12).all()
    for name in given:
        np.testing.assert_array_equal(getattr(model, f"{name}_"), getattr(truth, f"{name}_"))


def test_em_alone_never_lowers_the_likelihood_of_many_short_series():
    table = pd.DataFrame(np.vstack([series(6 + j % 3, seed=j) for j in range(12)]), columns=list("abcd"))
    table["unit"] = np.repeat(range(12), [6 + j % 3 for j in range(12)])
    model = StateSpaceModel(2, group="unit", noise="full", quasi_newton=False, max_iter=60, tol=0).fit(table)
    gains = np.diff(model.module_.history["train/log_likelihood"])
    assert len(gains) == 59 and (gains > 0).all() and model.initial_mean_.any()


def test_units_change_only_the_jacobian():
    x, unit = series(150, missing=0), np.array([1e-6, 1, 1e6, 5])
    plain, other = (StateSpaceModel(2, tol=1e-9).fit(data) for data in (x, x * unit + 1e3 * unit))
    assert other.score(x * unit + 1e3 * unit) == pytest.approx(plain.score(x) - np.log(unit).sum(), abs=1e-6)
    np.testing.assert_allclose(other.forecast(3) / unit - 1e3, plain.forecast(3), atol=1e-3)


@pytest.fixture
def shops():
    """Two series of unequal length at the ends of months, shuffled, and with one month absent."""
    months = pd.date_range("2023-01-31", periods=14, freq="ME")
    frame = pd.DataFrame(
        {"shop": ["b"] * 14 + ["a"] * 9, "month": [*months, *months[2:11]], "sales": series(23, 0)[:, 0]}
    )
    return frame.drop(index=5).sample(frac=1, random_state=0)


def test_a_long_table_is_sorted_and_answered_in_the_users_order(shops):
    model = StateSpaceModel(**LEVEL, time="month", group="shop").fit(shops)
    alone = shops.query("shop == 'b'")["sales"].reindex(range(14)).to_numpy()[:, None]
    plain = StateSpaceModel(**LEVEL).fit(alone)
    found = pd.Series(model.smooth(shops)[:, 0], shops.index).sort_index()
    np.testing.assert_allclose(found.iloc[:13], np.delete(plain.smooth(alone), 5))
    ahead = model.forecast(2)
    assert [(shop, str(month.date())) for shop, month in ahead.index] == [
        ("a", "2023-12-31"),
        ("a", "2024-01-31"),
        ("b", "2024-03-31"),
        ("b", "2024-04-30"),
    ]
    np.testing.assert_allclose(ahead.loc["b"], plain.forecast(2))


def test_updates_equal_filtering_the_whole(shops, tmp_path):
    early, late = shops[shops["month"] < "2023-06"], shops[shops["month"] >= "2023-06"].sort_values("month")
    live, whole = (StateSpaceModel(**LEVEL, time="month", group="shop").fit(table) for table in (early, shops))
    states = np.vstack([live.update(late.iloc[[row]]) for row in range(len(late))])
    np.testing.assert_allclose(states, whole.filter(pd.concat([early, late]))[len(early) :])
    live.save(tmp_path / "live.ckpt")
    pd.testing.assert_frame_equal(lvm.load(tmp_path / "live.ckpt").forecast(3), whole.forecast(3))
    with pytest.raises(InputError, match="not a whole number of steps after the last time"):
        live.update(late.iloc[[0]])


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.date_range("2020-01-01", periods=8, freq="QS"), pd.Timestamp("2022-01-01")),
        (pd.date_range("2016-07-15", periods=8, freq=pd.DateOffset(years=1)), pd.Timestamp("2024-07-15")),
        (
            pd.date_range("2024-03-25", periods=8, freq="D", tz="Europe/Oslo"),
            pd.Timestamp("2024-04-02", tz="Europe/Oslo"),
        ),
        (
            pd.date_range("2024-03-31", periods=8, freq="h", tz="Europe/Oslo"),
            pd.Timestamp("2024-03-31 09:00", tz="Europe/Oslo"),
        ),
        (pd.period_range("2020Q2", periods=8, freq="Q").astype(str), "2022Q2"),
        (0.1 * np.arange(8), 0.8),
        (1.7e9 + 60 * np.arange(8), 1.7e9 + 480),
    ],
)
def test_regular_times_continue(times, following):
    frame = pd.DataFrame({"t": times, "y": np.arange(8.0)}).drop(index=3)
    assert StateSpaceModel(**LEVEL, time="t").fit(frame).forecast(1).index[0] == following


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([1, 2, 3, 3, 4], "row 3, column 't': 3 repeats the time of row 2"),
        ([*range(0, 140, 7), 141], "row 20, column 't': 141 is not a whole number of steps of 7 after row 19"),
        ([1, 2, None], "row 2, column 't': the time is missing"),
        (["May", "June"], "'May' is not a number, a date or a quarter"),
        ([*range(20), 1e9], "look for a mistyped time"),
    ],
)
def test_wrong_times_are_named(times, message):
    with pytest.raises(InputError, match=message):
        StateSpaceModel(time="t").fit(pd.DataFrame({"t": times, "y": range(len(times))}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"season": 12, "structure": "dynamic_factor"}, "season does not apply to structure=dynamic_factor;"),
        ({"season": 12, "n_components": 2}, "dynamic_factor, which a given matrix or n_components means"),
        ({"structure": "drift", "offset": 0}, "offset does not apply to structure=drift"),
        ({"n_components": 2, "transition_matrix": np.eye(3)}, r"transition_matrix has shape \(3, 3\)"),
        ({"observation_covariance": -1}, "is no covariance"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        StateSpaceModel(**options).fit(series(20))


def test_from_file_to_file_with_the_ends_held_out(shops, run, configure, tmp_path):
    shops.to_csv(path := tmp_path / "shops.csv", index=False)
    options = [f"model.{key}={value}" for key, value in LEVEL.items()]
    data = ["data=table", f"data.path={path}", "data.time=month", "data.group=shop", "data.test_fraction=0.2"]
    folder, metrics = run("model=kalman", *options, *data)

    def answer(*more):
        predict(**configure("predict", f"checkpoint={folder}/model.ckpt", f"output={tmp_path}/out.csv", *more))
        return pd.read_csv(tmp_path / "out.csv")

    scores = answer("task=score", f"input={path}")
    held_out = scores["month"] > scores["shop"].map({"a": "2023-09-30", "b": "2023-11-30"})
    assert held_out.sum() == 5 and scores["log_likelihood"][held_out].mean() == pytest.approx(
        metrics["test/log_likelihood"]
    )
    assert list(answer("task=forecast", "steps=1")["month"]) == ["2023-10-31", "2023-12-31"]
    ahead = answer("task=forecast", "steps=1", f"input={path}")
    assert list(ahead) == ["shop", "month", "sales", "sales_std", "sales_lower_95", "sales_upper_95"]
    assert list(ahead["month"]) == ["2023-12-31", "2024-03-31"]
