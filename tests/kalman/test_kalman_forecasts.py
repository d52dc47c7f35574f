"""Calendars, regressors, logarithms, and the comparison with the seasonal naive rule."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import lognorm

import lvm_lightning as lvm
from lvm_lightning import StateSpaceModel
from lvm_lightning.cli.prediction import predict
from lvm_lightning.data.series.clock import Clock
from lvm_lightning.errors import InputError
from lvm_lightning.kalman import learning
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.steps import Steps
from lvm_lightning.kalman.system import System

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LEVEL = {"structure": "local_level", "transition_covariance": 0.1, "observation_covariance": 1}
WEEK = [0, 1, 3, 1, -5]


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


# Calendars


@pytest.mark.parametrize("options", [{"season": 5}, {"season": 7}, {"structure": "auto"}])
def test_weekdays_are_forecast_on_weekdays_and_holidays_are_gaps(options):
    days = pd.bdate_range("2024-01-01", periods=156)
    y = pd.Series(np.resize(WEEK, 150) + 0.05 * noise(150), days[:150], name="y").drop(days[[20, 77]])
    model = StateSpaceModel(**{"structure": "local_level"} | options).fit(y)
    ahead = model.forecast(6)["y"]
    assert model.season_ == 5 and list(ahead.index) == list(days[150:])
    np.testing.assert_allclose(ahead, np.resize(WEEK, 6), atol=0.05)
    with pytest.raises(InputError, match="2024-07-27 00:00:00' is not a time like those in training, which skip"):
        model.update(pd.Series([1.0], pd.to_datetime(["2024-07-27"]), name="y"))


def test_office_hours_keep_the_wall_clock_across_summer_time():
    hours = pd.date_range("2024-03-18 09:00", periods=8 * 13, freq="bh").tz_localize("Europe/Oslo")
    y = pd.Series(np.resize(np.arange(8.0) % 5, 96) + 0.01 * noise(96), hours[:96], name="y")
    ahead = StateSpaceModel(structure="local_level", season=24).fit(y).forecast(8)["y"]
    assert list(ahead.index) == list(hours[96:])
    np.testing.assert_allclose(ahead, np.arange(8) % 5, atol=0.02)


@given(st.sets(st.integers(0, 6), min_size=2, max_size=6), st.sets(st.integers(0, 23), min_size=1, max_size=20))
def test_a_calendar_counts_its_own_times_one_by_one(days, hours):
    every = pd.Series(pd.date_range("2021-02-03", periods=24 * 7 * 9, freq="h"))
    times = every[every.dt.dayofweek.isin(days) & every.dt.hour.isin(hours)]
    clock = Clock.of(times[: len(times) * 7 // 9]).on_calendar(times[: len(times) * 7 // 9])
    readings = clock.readings(times)
    assert (np.diff(readings) == 1).all() and list(clock.times(readings)) == list(times)


@pytest.mark.parametrize("seed", range(5))
def test_days_absent_at_random_make_no_calendar(seed):
    days = pd.Series(pd.date_range("2024", periods=21)).sample(15, random_state=seed)
    assert not Clock.of(days).on_calendar(days).slots


def test_a_given_step_keeps_the_weekends_and_says_that_they_are_unknown():
    y = pd.Series(np.resize(WEEK, 60) + 0.1 * noise(60), pd.bdate_range("2024-01-01", periods=60), name="y")
    with pytest.warns(UserWarning, match="Some steps of the season of 7 are never observed"):
        model = StateSpaceModel(structure="local_level", season=7, time_step=1).fit(y)
    assert model.forecast(1).index[0].day_name() == "Saturday"


@pytest.mark.parametrize("decimals", [3, 6, 15])
def test_twelfths_of_a_year_return_to_whole_years(decimals):
    frame = pd.DataFrame({"t": (1949 + np.arange(120) / 12).round(decimals), "y": noise(120)})
    times = StateSpaceModel(**LEVEL, time="t").fit(frame).forecast(121).index
    assert list(times[::6]) == list(1959 + np.arange(21) / 2)


# Regressors


@pytest.fixture(scope="module")
def sales():
    t = np.arange(72)
    frame = pd.DataFrame(
        {"price": 50 + noise(72, 1), "law": 1.0 * (t > 40), "shelf": np.resize(["a", "b", "c", "b"], 72)}
    )
    y = 0.3 * noise(72, 2).cumsum() + noise(72, 3) - 2 * frame["price"] + 3 * frame["law"] + (frame["shelf"] == "c")
    return frame.assign(y=y.mask(t % 17 == 9)).set_axis(pd.date_range("2015", periods=72, freq="MS", name="month"))


def test_regressors_agree_with_statsmodels_coefficients_in_the_state(sales):
    y, inputs, design = (
        sales["y"][:60],
        sales.drop(columns="y"),
        pd.get_dummies(sales.drop(columns="y"), drop_first=True),
    )
    ours = StateSpaceModel(structure="local_level", parameter_uncertainty=False).fit(y, inputs=inputs[:60])
    design = design.astype(float) - design[:60].mean()
    theirs = sm.tsa.UnobservedComponents(y, "llevel", exog=design[:60], mle_regression=False, use_exact_diffuse=True)
    same = theirs.smooth([ours.noise_variance_[0], ours.transition_covariance_.item()])
    assert same.llf > theirs.fit(disp=False).llf - 1e-5
    assert ours.coef_names_ == ["price", "law", "shelf=b vs a", "shelf=c vs a"]
    ahead, (filled, spread) = same.get_forecast(12, exog=design[60:]), ours.impute(sales[:60], return_std=True)
    signal, gaps = same.get_prediction(information_set="smoothed"), y.isna()
    pairs = [
        (ours.coef_, same.filtered_state[1:, -1]),
        (ours.coef_std_, same.filtered_state_cov[1:, 1:, -1].diagonal() ** 0.5),
        (np.hstack(ours.forecast(12, inputs=inputs[60:], return_std=True)).T, [ahead.predicted_mean, ahead.se_mean]),
        (
            [filled["y"][gaps][-1:], spread["y"][gaps][-1:]],
            [signal.predicted_mean[gaps][-1:], signal.se_mean[gaps][-1:]],
        ),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-7)


def test_series_share_their_coefficients_as_generalized_least_squares_has_it():
    u, x = noise((24, 2), 1), noise((24, 2), 2)
    x[[3, 15], [0, 1]] = np.nan
    table, R = pd.DataFrame(x, columns=["a", "b"]).assign(unit=np.repeat([0, 1], [10, 14])), [[1, 0.6], [0.6, 2]]
    model = StateSpaceModel(**LEVEL | {"observation_covariance": R}, group="unit").fit(table, inputs=u)
    t, same = np.r_[:10, :14], np.equal.outer(*[table["unit"].to_numpy()] * 2)
    covariance = np.kron(same * (0.1 * np.minimum.outer(t, t) + 1e7), np.eye(2)) + np.kron(np.eye(24), R)
    design, seen = np.einsum("tp,de->tdep", u, np.eye(2)).reshape(48, 4), ~np.isnan(x.ravel())
    weighted = np.linalg.solve(covariance[seen][:, seen], design[seen])
    spread = np.linalg.inv(design[seen].T @ weighted)
    np.testing.assert_allclose(model.coef_.ravel(), spread @ weighted.T @ x.ravel()[seen], atol=1e-6)
    np.testing.assert_allclose(model.coef_std_.ravel(), spread.diagonal() ** 0.5, atol=1e-6)
    covariance += 1e7 * design @ design.T
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen][:, ~seen])
    variance = (covariance[~seen][:, ~seen] - covariance[~seen][:, seen] @ gain).diagonal()
    found = np.array([part[["a", "b"]].to_numpy().ravel()[~seen] for part in model.impute(table, True, inputs=u)])
    np.testing.assert_allclose(found, [x.ravel()[seen] @ gain, variance**0.5], atol=1e-5)


def test_the_gradient_with_regressors_is_that_of_the_likelihood():
    parts = [[0.7, 0.2], [-0.1, 0.5]], np.eye(2), noise((3, 2)), noise(3), [[1], [2], [3]], noise(2), np.eye(2)
    system = System(*(torch.tensor(part, dtype=torch.float64) for part in parts))
    likelihood = SeriesLikelihood(Steps(torch.tensor(noise((20, 3), 1)), [12, 8], torch.tensor(noise((20, 2), 2))))
    for j, sums in enumerate(likelihood.e_step(system).each()):
        for field, gradient in enumerate((sums.by_coefficient, sums.by_covariance)):
            values = []
            for step in (1e-6, -1e-6):
                moved = [learning.LinearEquation(*map(torch.clone, part)) for part in learning.regressions(system)]
                moved[j][field][0, 0] += step
                values.append(likelihood.e_step(learning.with_regressions(system, moved)).log_likelihood)
            assert gradient[0, 0].item() == pytest.approx(float(values[0] - values[1]) / 2e-6, abs=1e-6)


def test_an_inputs_unit_and_origin_change_only_its_coefficient(sales):
    plain, moved = (
        StateSpaceModel(**LEVEL).fit(sales["y"], inputs=u) for u in (sales["price"], 1e9 + 1e3 * sales["price"])
    )
    np.testing.assert_allclose([1e3 * moved.coef_, 1e3 * moved.coef_std_], [plain.coef_, plain.coef_std_], rtol=1e-7)


def test_an_update_with_inputs_equals_forecasting_from_the_whole(sales):
    model, future = StateSpaceModel(**LEVEL).fit(sales["y"][:50], inputs=sales["price"][:50]), sales[["price"]][60:]
    expected = model.forecast(12, sales[:60], inputs=future, return_std=True)
    model.update(sales["y"][50:60], inputs=sales["price"][50:60])
    np.testing.assert_allclose(model.forecast(12, inputs=future[::-1], return_std=True), expected)


def test_mistakes_with_inputs_are_named(sales):
    y, inputs = sales["y"][:60], sales[["price", "law"]]
    model = StateSpaceModel(**LEVEL).fit(y, inputs=inputs[:60])
    calls = {
        "needs their future values": lambda: model.forecast(3),
        "has no inputs for 2020-03-01": lambda: model.forecast(3, inputs=inputs[60:62]),
        "has 72 future rows a series, and steps is 3": lambda: model.forecast(3, inputs=inputs.to_numpy()),
        "has no column 'law'": lambda: model.forecast(3, inputs=inputs["price"][60:]),
        "give their values for X's rows": lambda: model.smooth(y),
        "fitted without inputs": lambda: StateSpaceModel(**LEVEL).fit(y).forecast(1, inputs=[1]),
        "inputs has no row for 2015-01-01": lambda: model.fit(y, inputs=inputs[1:61]),
        "column 'law' is missing": lambda: model.fit(y, inputs=inputs[:60].replace(1, np.nan)),
        "column 'price' is missing": lambda: model.fit(y, inputs=inputs["price"][:60].shift()),
        "effect of 'law', 'twin' cannot": lambda: model.fit(y, inputs=inputs[:60].assign(twin=1 - inputs["law"])),
        "effect of 'u0' cannot": lambda: StateSpaceModel(structure="local_trend").fit(y, inputs=np.arange(60)),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


def test_a_target_makes_the_other_columns_inputs_from_file_to_file(sales, run, configure, tmp_path):
    sales[:66].to_csv(tmp_path / "past.csv")
    data = [
        "data=table",
        f"data.path={tmp_path}/past.csv",
        "data.time=month",
        "data.target=y",
        "data.test_fraction=0.09",
    ]
    folder, metrics = run("model=kalman", "model.structure=local_level", *data)
    model = StateSpaceModel(structure="local_level").fit(sales["y"][:60], inputs=sales.drop(columns="y")[:60])
    table = pd.read_csv(folder / "results" / "coefficients.csv")
    np.testing.assert_allclose(table[["coefficient", "standard_error"]].T, [model.coef_, model.coef_std_], atol=1e-6)
    assert metrics["test/rolling_rmse"] < metrics["test/naive_rmse"]
    assert lvm.load(folder / "model.ckpt").coef_names_ == model.coef_names_

    def forecast(frame):
        frame.to_csv(tmp_path / "in.csv")
        files = f"checkpoint={folder}/model.ckpt", f"input={tmp_path}/in.csv", f"output={tmp_path}/out.csv"
        predict(**configure("predict", *files, "task=forecast", "steps=6"))
        return pd.read_csv(tmp_path / "out.csv")[["y"]]

    np.testing.assert_allclose(forecast(sales.drop(columns="y")[60:]), model.forecast(6, inputs=sales[60:]), atol=1e-5)
    expected = model.forecast(6, sales[:66], inputs=sales[66:])
    np.testing.assert_allclose(forecast(sales.assign(y=sales["y"][:66])), expected, atol=1e-5)


# Logarithms, and the rule


@pytest.fixture(scope="module")
def growing():
    t = np.arange(120)
    logs = 0.015 * t + 0.3 * np.sin(np.pi * t / 6) + 0.1 * np.cos(np.pi * t / 2) + 0.03 * noise(120)
    return pd.DataFrame({"y": 100 * np.exp(logs)}, pd.date_range("1990", periods=120, freq="MS"))


def test_a_positive_column_is_the_named_structure_on_its_logarithm(growing):
    past, options = growing[:96].mask(np.arange(96)[:, None] == 50), {"season": 12, "harmonics": 3}
    options |= {"structure": "local_trend", "parameter_uncertainty": False, "tol": 1e-4}
    model = StateSpaceModel(**options, column_types="positive").fit(past)
    named = StateSpaceModel(**options).fit(np.log(past))
    location, scale = named.forecast(24, return_std=True)
    ahead = lognorm(scale, scale=np.exp(location))
    expected = ahead.mean(), ahead.std(), *ahead.interval(0.9)
    np.testing.assert_allclose(model.forecast(24, return_std=True, interval=0.9), expected, rtol=1e-6)
    jacobian = np.log(past["y"]).fillna(0)
    np.testing.assert_allclose(model.score_samples(past), named.score_samples(np.log(past)) - jacobian, atol=1e-5)
    location, scale = (part.iloc[50, 0] for part in named.impute(np.log(past), return_std=True))
    assert model.impute(past).iloc[50, 0] == pytest.approx(lognorm(scale, scale=np.exp(location)).mean())
    with pytest.raises(InputError, match="'y'"):
        model.score(past.fillna(0))


def test_the_rolling_figures_are_those_of_forecasts_made_one_by_one(growing):
    with pytest.warns(
        UserWarning, match="worse than the seasonal naive rule, which repeats the last 12.*default structure"
    ):
        model = StateSpaceModel(**LEVEL).fit(y := growing[:48])
    values, errors, inside = y["y"].to_numpy(), [], []
    for seen in range(24, 48):
        steps = min(12, 48 - seen)
        mean, std = (part["y"].to_numpy() for part in model.forecast(steps, y[:seen], return_std=True))
        rule_std = np.sqrt(np.mean((values[12:seen] - values[: seen - 12]) ** 2))
        errors.append(values[seen : seen + steps] - [mean, values[seen - 12 :][:steps]])
        inside.append(abs(errors[-1]) <= 1.959964 * np.array([std, np.full(steps, rule_std)]))
    found = [
        [model.fit_statistics_[f"train/{who}_{what}"] for who in ("rolling", "naive")] for what in ("rmse", "coverage")
    ]
    np.testing.assert_allclose(found, [(np.hstack(errors) ** 2).mean(1) ** 0.5, np.hstack(inside).mean(1)])


def test_numbered_days_keep_their_weekdays_too():
    days = 45_292 + np.flatnonzero(np.arange(70) % 7 < 5)  # as a spreadsheet numbers them
    frame = pd.DataFrame({"day": days, "y": np.resize(WEEK, 50) + 0.01 * noise(50)})
    ahead = StateSpaceModel(structure="local_level", season=5, time="day").fit(frame[:44]).forecast(6)["y"]
    assert list(ahead.index) == list(days[44:])
    np.testing.assert_allclose(ahead, frame["y"][44:], atol=0.05)
