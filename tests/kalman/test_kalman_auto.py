"""The default structure: its candidates, their average, and the uncertainty of a Kalman model's parameters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, signal, stats

import lvm_lightning as lvm
from lvm_lightning import StateSpaceModel
from lvm_lightning.kalman import bank
from lvm_lightning.kalman.fitted import CellPredictive
from lvm_lightning.kalman.steps import Steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def autoregression(size, persistence, seed=0):
    return signal.lfilter([1], [1, -persistence], noise(size, seed), axis=0)


@pytest.fixture(scope="module")
def growing():
    t = np.arange(120)
    logs = 0.015 * t + 0.3 * np.sin(np.pi * t / 6) + 0.1 * np.cos(np.pi * t / 2) + 0.03 * noise(120)
    return pd.DataFrame({"y": 100 * np.exp(logs)}, pd.date_range("1990", periods=120, freq="MS"))


@pytest.fixture(scope="module")
def fitted(growing):
    return StateSpaceModel().fit(growing[:96].mask(np.arange(96)[:, None] == 50))


def dense_covariance(A, Q, C, first, steps):
    """The covariance of C z_t over the steps of one series."""
    powers = [np.linalg.matrix_power(A, j) for j in range(steps)]
    effects = np.block([[C @ powers[t - s] * (s <= t) for s in range(steps)] for t in range(steps)])
    return effects @ linalg.block_diag(first, *[Q] * (steps - 1)) @ effects.T


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(0, 2))
def test_the_bank_has_a_dense_gaussians_restricted_likelihood(seed, regressors):
    random, lengths = np.random.default_rng(seed), [9, 12]
    damping, persistence, R, level, slope, deviation, wave, first_slope, first_wave = values = random.uniform(
        0.1, 0.9, 9
    )
    y, u = random.normal(size=21), random.normal(size=(21, regressors))
    y[random.choice(21, 4)] = np.nan
    steps = Steps(torch.tensor(y)[:, None], lengths, torch.tensor(u))
    errors = bank.one_step_errors(bank.Settings(*torch.tensor(values)[:, None]), steps, 4, None)

    A = linalg.block_diag([[1, 1], [0, damping]], persistence, [[0, 1], [-1, 0]], -1)
    first = np.diag([0, first_slope, deviation / (1 - persistence**2), *first_wave * np.array([0.8, 0.8, 0.4])])
    Q, C, seen = np.diag([level, slope, deviation, wave, wave, wave]), np.array([[1, 0, 1, 1, 0, 1]]), ~np.isnan(y)
    covariance = linalg.block_diag(*(dense_covariance(A, Q, C, first, n) for n in lengths)) + R * np.eye(21)
    flat = np.column_stack([np.repeat(np.eye(2), lengths, 0), u])[seen]
    precision = np.linalg.inv(covariance[seen][:, seen])
    gram = flat.T @ precision @ flat
    left = y[seen] - flat @ np.linalg.solve(gram, flat.T @ precision @ y[seen])
    assert errors.freedom == seen.sum() - 2 - regressors
    assert errors.squares.item() == pytest.approx(left @ precision @ left)
    log_constant = (np.linalg.slogdet(precision)[1] - np.linalg.slogdet(gram)[1]) / 2
    assert errors.log_constant.item() == pytest.approx(log_constant)


@given(st.floats(-3, 3), st.integers(0, 999))
def test_a_mixtures_quantile_and_error_are_those_of_its_parts(z, seed):
    location, std = np.random.default_rng(seed).uniform(0.1, 1, (2, 3))
    ranges = torch.tensor([[1, 1, 0], [1, 1, torch.inf]], dtype=torch.float64)[..., None]
    cells = CellPredictive(torch.tensor(location)[:, None], torch.tensor(std**2)[:, None], ranges, averages=False)
    parts = stats.norm(location[1], std[1]), stats.lognorm(std[2], scale=np.exp(location[2]))
    assert np.mean([part.cdf(cells.quantile(z).item()) for part in parts]) == pytest.approx(stats.norm.cdf(z))
    squares = np.mean([part.var() + (part.mean() - location[0]) ** 2 for part in parts])
    assert (cells.mean().item(), cells.std().item() ** 2) == pytest.approx((location[0], squares))


def test_the_default_finds_growth_a_season_and_the_logarithm(growing, fitted):
    assert (fitted.structure_, fitted.season_, list(fitted.logarithm_)) == ("drift", 12, [True])
    assert "'y': a drifting level with a season of 12 steps, on the logarithm" in fitted.choices_[-1]
    mean, lower, upper = fitted.forecast(24, interval=0.9)
    np.testing.assert_allclose(mean, growing[96:], rtol=0.1)
    assert ((lower < growing[96:]) & (growing[96:] < upper)).to_numpy().mean() > 0.85
    assert fitted.impute(growing[:96].mask(np.arange(96)[:, None] == 50)).iloc[50, 0] == pytest.approx(
        growing.iloc[50, 0], rel=0.05
    )


def test_its_scores_are_those_of_the_matrices_that_it_shows(growing, fitted):
    A, Q, C = fitted.transition_matrix_, fitted.transition_covariance_, fitted.observation_matrix_
    covariance = dense_covariance(A, Q, C, fitted.initial_covariance_, 30) + fitted.noise_variance_ * np.eye(30)
    logs = np.log(growing["y"][:30])
    expected = stats.multivariate_normal(np.full(30, fitted.initial_mean_[0]), covariance).logpdf(logs) - logs.sum()
    assert fitted.score_samples(growing[:30]).sum() == pytest.approx(expected, abs=1e-5)


def test_a_later_zero_is_scored_and_forecasts_stay_positive(growing, fitted):
    later = growing.mask(np.arange(120)[:, None] == 119, 0)
    assert -np.inf < fitted.score_samples(later)[-1] < -50
    assert (fitted.forecast(500, later, interval=0.999)[1] > 0).all(axis=None)


def test_the_average_is_saved_and_updated_whole(growing, fitted, tmp_path):
    fitted.save(tmp_path / "model.ckpt")
    loaded = lvm.load(tmp_path / "model.ckpt")
    np.testing.assert_array_equal(loaded.forecast(5, return_std=True), fitted.forecast(5, return_std=True))
    loaded.update(growing[96:])
    whole = growing.mask(np.arange(120)[:, None] == 50)
    np.testing.assert_allclose(loaded.forecast(5, interval=0.8), fitted.forecast(5, whole, interval=0.8), rtol=1e-7)


def test_a_sample_goes_on_from_the_training_series(growing, fitted):
    np.testing.assert_allclose(fitted.sample(12, random_state=0), growing[96:108], rtol=0.25)


def test_a_unit_changes_nothing_but_the_unit(growing):
    plain, other = (StateSpaceModel().fit(unit * growing[:30]) for unit in (1, 1e9))
    np.testing.assert_allclose(
        other.forecast(6, interval=0.9), 1e9 * np.array(plain.forecast(6, interval=0.9)), rtol=1e-6
    )


def test_a_column_declared_real_takes_no_logarithm(growing):
    assert not StateSpaceModel(column_types="real").fit(growing[:60]).logarithm_.any()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (noise(100).cumsum() * 0.2 + noise(100, 1), ("local_level", None)),
        (0.5 * np.arange(100) - 9 + noise(100), ("drift", None)),
        (noise(150).cumsum().cumsum() + noise(150, 1), ("local_trend", None)),
        (autoregression(300, 0.8).cumsum() + 0.3 * noise(300, 1), ("damped_trend", None)),
        (np.resize([3, 0, -1, 0, 2, 2, -4, 1, 0], 100) + 0.5 * noise(100), ("local_level", 9)),
        ([1.0, -2, 4], ("local_level", None)),
    ],
)
def test_it_finds_the_structure_without_dates(y, expected):
    model = StateSpaceModel().fit(np.array(y)[:, None])
    assert (model.structure_, model.season_) == expected and not model.logarithm_.any()


def test_a_series_that_reverts_to_its_mean_is_forecast_to():
    y = autoregression(400, 0.6)
    y[-1] = 4
    np.testing.assert_allclose(
        StateSpaceModel().fit(y[:, None]).forecast(12)[:, 0], 4 * 0.6 ** np.arange(1, 13), atol=0.5
    )


def test_a_weak_trend_in_a_short_series_is_only_partly_believed():
    y = np.array([0, 1.2, 0.4, 1.9, 3.1, 2.2, 2.9, 4.0])
    assert 0 < np.diff(StateSpaceModel().fit(y[:, None]).forecast(6)[:, 0]).mean() < 0.7 * np.diff(y).mean()


def test_a_named_damped_trend_levels_off_and_a_drift_does_not():
    y = (np.arange(40) + noise(40))[:, None]
    damped, drift = (
        np.diff(StateSpaceModel(structure=s).fit(y).forecast(200)[:, 0]) for s in ("damped_trend", "drift")
    )
    assert damped[-1] < 0.3 < damped[0] and np.abs(drift - 1).max() < 0.05


def test_a_long_series_ends_at_the_likelihoods_maximum():
    y = (noise(3000).cumsum() + 3 * noise(3000, 1))[:, None]
    model, theirs = StateSpaceModel().fit(y), sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True)
    found = model.noise_variance_.item(), model.transition_covariance_.item()
    assert found == pytest.approx(theirs.fit(disp=False).params, rel=0.01)


def test_columns_that_differ_get_their_own_structures(growing):
    both = growing[:72].assign(flat=noise(72, 1))
    model = StateSpaceModel().fit(both)
    assert (model.structure_, model.season_) == (["drift", "local_level"], [12, None])
    assert list(model.logarithm_) == [True, False]
    alone = StateSpaceModel().fit(both[["flat"]])
    np.testing.assert_allclose(model.forecast(3)["flat"], alone.forecast(3)["flat"])
    mean, covariance = model.smooth(both, return_cov=True)
    np.testing.assert_allclose(covariance[:, -1, -1] ** 0.5, alone.smooth(both[["flat"]], return_std=True)[1][:, 0])
    np.testing.assert_allclose(model.inverse_transform(mean)["y"], both["y"], rtol=0.1)


def test_columns_that_move_together_share_factors():
    x = np.outer(autoregression(150, 0.8), [1, 0.8, -1, 0.5]) + noise((150, 4), 1)
    model = StateSpaceModel().fit(x)
    assert (model.structure_, model.n_components_) == ("dynamic_factor", 1)
    assert model.score(x) == pytest.approx(StateSpaceModel(1, parameter_uncertainty=False).fit(x).score(x))


def test_full_noise_is_learned_beside_each_columns_structure():
    errors = 3 * noise((200, 2), 1) @ [[1, 0.8], [0, 0.6]]
    x = noise((200, 2)).cumsum(0) + errors + np.arange(200)[:, None] * [0, 2]
    model = StateSpaceModel(noise="full", tol=1e-4).fit(x)
    assert model.structure_ == ["local_level", "drift"]
    np.testing.assert_allclose(model.observation_covariance_, np.cov(errors.T), rtol=0.15)


def test_inputs_are_weighed_with_the_structure():
    u = noise(80, 1)
    model = StateSpaceModel().fit(0.3 * np.arange(80) + 20 * u + noise(80), inputs=u)
    reference = sm.OLS(0.3 * np.arange(80) + 20 * u + noise(80), np.column_stack([u, np.arange(80), np.ones(80)])).fit()
    assert model.structure_ == "drift" and model.coef_[0] == pytest.approx(reference.params[0], abs=0.05)
    assert model.coef_std_[0] == pytest.approx(reference.bse[0], rel=0.15)


def test_a_short_levels_band_is_that_of_quadrature_over_its_variances():
    """The maximum of this likelihood has a level that never moves, and a band a third narrower at the ends."""
    y, t = noise(20, 3), np.arange(20)
    model = StateSpaceModel(structure="local_level").fit(y[:, None])
    mean, std = (part[:, 0] for part in model.smooth(y[:, None], return_std=True))
    squares, log_weights = [], []
    for share in 1 / (1 + np.exp(-3 * stats.norm.ppf(np.linspace(0.001, 0.999, 200)))):
        prior = share * np.minimum.outer(t, t) + 1e6
        precision = np.linalg.inv(prior + (1 - share) * np.eye(20))
        error = y @ precision @ y
        log_weights.append((np.linalg.slogdet(precision)[1] - 19 * np.log(error)) / 2)
        noise_part = (1 - share) - (1 - share) ** 2 * precision.diagonal()
        squares.append(noise_part * error / 17 + (y - (1 - share) * precision @ y - mean) ** 2)
    expected = np.sqrt(np.average(squares, 0, np.exp(log_weights - np.max(log_weights))))
    np.testing.assert_allclose(std, expected, rtol=0.08)
    known = StateSpaceModel(structure="local_level", parameter_uncertainty=False).fit(y[:, None])
    known_mean, known_std = (part[:, 0] for part in known.smooth(y[:, None], return_std=True))
    assert (known_mean == mean).all() and known_std[0] < 0.7 * std[0]


def test_the_general_models_forecasts_allow_for_its_coefficients():
    """Without noise in x this is an autoregression, whose prediction has the error of a regression's."""
    y = np.append(autoregression(39, 0.5), 6)
    given = {"observation_matrix": 1, "observation_covariance": 1e-4, "initial_covariance": 1e3}
    std = StateSpaceModel(**given).fit(y[:, None]).forecast(1, return_std=True)[1].item()
    known = StateSpaceModel(**given, parameter_uncertainty=False).fit(y[:, None]).forecast(1, return_std=True)[1].item()
    assert std**2 / known**2 - 1 == pytest.approx(6**2 / (y[:-1] @ y[:-1]), rel=0.25)


def test_draws_of_gaps_spread_as_the_imputation_says():
    y = (0.3 * noise(15).cumsum() + noise(15, 1))[:, None]
    y[[7, 14]] = np.nan
    model = StateSpaceModel(structure="local_level").fit(y)
    (filled, std), drawn = model.impute(y, return_std=True), np.array(model.impute(y, draws=500, random_state=0))
    np.testing.assert_allclose(np.sqrt(((drawn - filled) ** 2).mean(0)), std, rtol=0.15)
