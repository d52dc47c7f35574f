"""Matrices that are partly held, or that vary in time."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

import lvm_lightning as lvm
from lvm_lightning.errors import InputError
from lvm_lightning.kalman import blocks
from lvm_lightning.kalman.covariances import as_matrix

NAN = np.nan
NAMES = "transition_matrix", "transition_covariance", "observation_matrix", "offset", "observation_covariance"
KNOWN = {"parameter_uncertainty": False, "wild_cells": "keep"}


def joint(n, A, Q, C, offset, R, mean, covariance):
    """The mean and covariance of all states and then all cells."""
    A, Q, C, R = (np.broadcast_to(m, (n, *np.shape(m)[-2:])) for m in (A, Q, C, R))
    k = len(mean)
    moves = np.linalg.inv(np.eye(n * k) - np.pad(scipy.linalg.block_diag(*A[:-1]), ((k, 0), (0, k))))
    both = np.vstack([moves, scipy.linalg.block_diag(*C) @ moves])
    center = both[:, :k] @ mean + np.append(np.zeros(n * k), np.broadcast_to(offset, (n, C.shape[1])))
    spread = both @ scipy.linalg.block_diag(covariance, *Q[:-1]) @ both.T
    spread[n * k :, n * k :] += scipy.linalg.block_diag(*R)
    return center, spread


def conditioned(x, *system):
    center, spread = joint(len(x), *system)
    cells = np.append(np.full(len(center) - x.size, NAN), x)
    seen = ~np.isnan(cells)
    gain = np.linalg.solve(spread[seen][:, seen], spread[seen]).T
    mean, std = center + gain @ (cells - center)[seen], (spread - gain @ spread[seen]).diagonal().clip(0) ** 0.5
    parts = [part.reshape(len(x), -1) for own in (mean, std) for part in np.split(own, [len(center) - x.size])]
    return *parts, multivariate_normal(center[seen], spread[seen][:, seen]).logpdf(cells[seen])


def drawn(n, *system, seed=0):
    center, spread = joint(n, *system)
    cells = center + np.linalg.cholesky(spread) @ np.random.default_rng(seed).normal(size=len(center))
    return cells[n * len(system[5]) :].reshape(n, -1)


def model_of(*system, **options):
    given = dict(zip((*NAMES, "initial_mean", "initial_covariance"), system, strict=True))
    return lvm.StateSpaceModel(**given | KNOWN | options)


@settings(max_examples=10)
@given(st.integers(0, 999), st.lists(st.booleans(), min_size=6, max_size=6))
def test_matrices_that_vary_give_a_dense_gaussians_answers(seed, flags):
    generator, n, (*varies, is_diagonal) = np.random.default_rng(seed), 14, flags
    A, q, C, offset, r = (generator.normal(size=(n, *shape)) for shape in ((2, 2), (2, 3), (3, 2), (3,), (3, 5)))
    R = r @ r.swapaxes(1, 2) * (np.eye(3) if is_diagonal else 1)
    parts = [m if own else m[0] for m, own in zip((A / 2, q @ q.swapaxes(1, 2), C, offset, R), varies, strict=True)]
    system = *parts, np.ones(2), 2 * np.eye(2)
    x = drawn(n, *system, seed=seed)
    x[2:][generator.random((n - 2, 3)) < 0.3], x[10:] = NAN, NAN
    states, cells, states_std, cells_std, log_likelihood = conditioned(x, *system)

    model = model_of(*system).fit(x[:10])
    np.testing.assert_allclose(model.smooth(x, return_std=True), (states, states_std), atol=1e-7)
    np.testing.assert_allclose(model.impute(x, return_std=True), (cells, cells_std), atol=1e-6)
    assert model.score_samples(x).sum() == pytest.approx(log_likelihood)
    updated = model_of(*system).fit(x[:7])
    updated.update(x[7:10])
    for forecast in (
        model.forecast(4, return_std=True),
        updated.forecast(4, return_std=True),
        model.forecast(4, x[:10], return_std=True),
    ):
        np.testing.assert_allclose(forecast, (cells[10:], cells_std[10:]), atol=1e-7)


def tracker(n):
    """A position and its speed, read at uneven times."""
    gaps = np.random.default_rng(1).uniform(0.2, 2, n)
    A = np.array([[[1, dt], [0, 1]] for dt in gaps])
    return A, 0.1 * np.array([[[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]] for dt in gaps])


class InStatsmodels(sm.tsa.statespace.MLEModel):
    def __init__(self, x, system, start):
        super().__init__(x, k_states=2 if start is None else len(start[0]))
        self.system, self.free = [np.array(part, float) for part in system], [np.isnan(part) for part in system]
        self["selection"] = np.eye(self.k_states)
        self.ssm.initialize_diffuse() if start is None else self.ssm.initialize_known(*start)

    def update(self, params, **options):
        values = iter(params)
        names = "transition", "state_cov", "design", "obs_intercept", "obs_cov"
        for name, part, free in zip(names, self.system, self.free, strict=True):
            part[free] = [next(values) for _ in range(free.sum())]
            self[name] = np.moveaxis(part, 0, -1).copy() if part.ndim == 3 else part

    def maximum(self, start):
        found = scipy.optimize.minimize(
            lambda p: -self.loglike(p), start, method="Nelder-Mead", options={"xatol": 1e-7}
        )
        return found.x, -found.fun


def test_a_tracker_with_uneven_steps_equals_statsmodels(monkeypatch, tmp_path):
    (A, Q), start = tracker(300), (np.zeros(2), 10 * np.eye(2))
    x = drawn(300, A, Q, [[1, 0]], [0], [[0.5]], *start)
    x[40:45] = NAN
    theirs = InStatsmodels(x, (A, Q, [[1, 0]], [0], [[NAN]]), start)
    (noise,), value = theirs.maximum([1.0])
    model_of(A[:-1], Q[:-1], [[1, 0]], 0, None, *start).fit(x).save(tmp_path / "model.ckpt")
    model = lvm.load(tmp_path / "model.ckpt")
    monkeypatch.setitem(blocks._CELLS, "cpu", 1)  # two blocks
    assert model.noise_variance_[0] == pytest.approx(noise, rel=1e-4)
    assert model.score_samples(x).sum() == pytest.approx(value, abs=1e-6)
    np.testing.assert_allclose(model.smooth(x), theirs.smooth([noise]).smoothed_state.T, atol=1e-4)
    np.testing.assert_array_equal(model.transition_matrix_, A[:-1])
    with pytest.raises(InputError, match="transition_matrix has 299 steps, and a series runs to step 301"):
        model.forecast(1)


ONE, TWO = (np.zeros(1), np.eye(1)), (np.zeros(2), np.eye(2))
PARTLY_HELD = {
    "a loading": (([[NAN]], [[NAN]], [[1], [NAN]], [0, NAN], np.diag([NAN, 0.3])), [0.8, 0.5, -2, 5, 0.4], ONE),
    "a second lag": (([[NAN, NAN], [1, 0]], np.diag([NAN, 1e-9]), [[1, 0]], [0], [[0.1]]), [1.2, -0.5, 0.7], TWO),
    "a diffuse level": (([[1, 0], [0, NAN]], np.diag([0.02, NAN]), [[1, 1]], [0], [[0.1]]), [-0.6, 1], None),
}


@pytest.mark.parametrize("name", PARTLY_HELD)
def test_the_entries_that_are_nan_take_statsmodels_maximum(name, tmp_path):
    system, truth, start = PARTLY_HELD[name]
    simulator = InStatsmodels(np.zeros((1, len(system[2]))), system, start)
    simulator.update(truth)
    x = drawn(200, *simulator.system, *(start or TWO))
    x[5::7, 0] = NAN
    best, value = InStatsmodels(x, system, start).maximum(truth)

    model_of(*system, *(start or (None, None)), parameter_uncertainty=True).fit(x).save(tmp_path / "model.ckpt")
    model = lvm.load(tmp_path / "model.ckpt")
    fitted, given = (
        np.concatenate([np.ravel(m) for m in own]) for own in ([getattr(model, f"{n}_") for n in NAMES], system)
    )
    np.testing.assert_array_equal(fitted[~np.isnan(given)], given[~np.isnan(given)])
    np.testing.assert_allclose(fitted[np.isnan(given)], best, atol=2e-3)
    assert model.converged_ and model.score_samples(x).sum() == pytest.approx(value, abs=1e-4)
    for draw in model.module_.submodels.first.draws.models():
        entries = np.concatenate([part.flatten() for part in (*draw.system[:4], as_matrix(draw.system.R))])
        np.testing.assert_array_equal(entries == fitted, ~np.isnan(given))


def test_a_block_of_a_covariance_takes_a_dense_gaussians_maximum():
    C, R = np.ones((3, 1)), np.array([[1, 0, 0.6], [0, 0.2, 0], [0.6, 0, 2]])
    x = drawn(60, [[0.7]], [[1]], C, np.zeros(3), R, *ONE)
    found = model_of(0.7, 1, C, 0, np.where(R > 0.5, NAN, R), *ONE).fit(x).observation_covariance_

    def log_likelihood(R):
        return conditioned(x, [[0.7]], [[1]], C, np.zeros(3), R, *ONE)[-1]

    assert found[1].tolist() == [0, 0.2, 0]
    for i, j in (0, 0), (0, 2), (2, 2):
        move = np.zeros((3, 3))
        move[i, j] = move[j, i] = 0.003
        assert log_likelihood(found + move) < log_likelihood(found) > log_likelihood(found - move)


def test_the_command_takes_nan_and_steps_and_reports_on_them(run, tmp_path):
    x = drawn(60, [[0.8]], [[1]], [[1], [3]], [0, 0], 0.1 * np.eye(2), *ONE)
    pd.DataFrame(x, columns=["a", "b"]).to_csv(tmp_path / "x.csv", index=False)
    varying = str([[[1 + step % 2]] for step in range(60)]).replace(" ", "")
    options = "model.observation_matrix=[[1],[nan]]", f"model.transition_covariance={varying}", "data.test_fraction=0.2"
    folder, metrics = run("model=kalman", "data=table", f"data.path={tmp_path / 'x.csv'}", *options)
    assert lvm.load(folder / "model.ckpt").observation_matrix_[:, 0] == pytest.approx([1, 3], abs=0.3)
    assert metrics["test/rolling_rmse"] < metrics["test/naive_rmse"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation_covariance": [[1, NAN], [NAN, 1]]}, "must be variances, or whole blocks"),
        ({"observation_covariance": [[NAN, 0.1], [0.1, NAN]]}, "must be variances, or whole blocks"),
        ({"transition_matrix": [[[NAN]], [[1]]]}, "NaN at only some steps"),
        ({"initial_covariance": np.ones((20, 1, 1))}, r"initial_covariance has shape \(20, 1, 1\)"),
        ({"offset": np.ones((5, 2))}, "offset has 5 steps, and a series runs to step 20"),
        ({"offset": np.ones((20, 2)), "observation_matrix": np.ones((21, 2, 1))}, "different numbers of steps"),
        ({"observation_matrix": [[1], [NAN]], "quasi_newton": False}, "quasi_newton=False applies only where"),
    ],
)
def test_what_cannot_be_learned_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        lvm.StateSpaceModel(**options).fit(np.random.default_rng(0).normal(size=(20, 2)))
