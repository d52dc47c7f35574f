from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from lvm_lightning import StateSpaceModel
from lvm_lightning.kalman import blocks, learning, sampling, steady
from lvm_lightning.kalman.covariances import as_matrix
from lvm_lightning.kalman.inference import KalmanSmoother
from lvm_lightning.kalman.likelihood import SeriesLikelihood
from lvm_lightning.kalman.steps import Coefficients, Steps
from lvm_lightning.kalman.system import System


def random_system(seed, k=2, d=3, diagonal=True):
    generator = np.random.default_rng(seed)

    def covariance(size):
        root = generator.normal(size=(size, size + 2))
        return root @ root.T / size

    R = covariance(d).diagonal()[:, None] if diagonal else covariance(d)
    A, C = 0.9 * np.linalg.qr(generator.normal(size=(k, k)))[0], generator.normal(size=(d, k))
    parts = A, covariance(k), C, generator.normal(size=d), R, generator.normal(size=k), covariance(k)
    return System(*map(torch.tensor, parts))


def data(seed, steps, d=3, missing=0.3):
    generator = np.random.default_rng(seed)
    return torch.tensor(np.where(generator.random((steps, d)) < missing, np.nan, generator.normal(size=(steps, d))))


def matrices(system):
    return [part.numpy() for part in system._replace(R=as_matrix(system.R))[:7]]


def sequential(system, x):
    """The textbook filter, a step at a time."""
    A, Q, C, offset, R, mean, covariance = matrices(system)
    for row in x.numpy():
        seen, density = ~np.isnan(row), 0
        if seen.any():
            error, spread = (row - C @ mean - offset)[seen], (C @ covariance @ C.T + R)[seen][:, seen]
            gain, density = (
                covariance @ C[seen].T @ np.linalg.inv(spread),
                multivariate_normal(cov=spread).logpdf(error),
            )
            mean, covariance = mean + gain @ error, covariance - gain @ C[seen] @ covariance
        yield mean, covariance, density
        mean, covariance = A @ mean, A @ covariance @ A.T + Q


def dense(system, x):
    """All states and cells as one Gaussian, conditioned on the observed cells."""
    (A, Q, C, offset, R, first, spread), n = matrices(system), len(x)
    moves = np.block([[np.linalg.matrix_power(A, abs(t - s)) * (s <= t) for s in range(n)] for t in range(n)])
    shocks = np.kron(np.eye(n), Q)
    shocks[: len(A), : len(A)] = spread
    both = np.vstack([moves, np.kron(np.eye(n), C) @ moves])
    mean, covariance, split = both[:, : len(A)] @ first, both @ shocks @ both.T, n * len(A)
    mean[split:] += np.tile(offset, n)
    covariance[split:, split:] += np.kron(np.eye(n), R)
    cells = np.append(np.full(split, np.nan), x)
    seen = ~np.isnan(cells)
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
    mean, covariance = mean + gain @ (cells - mean)[seen], covariance - gain @ covariance[seen]
    states = np.einsum("titj->tij", covariance[:split, :split].reshape(n, len(A), n, -1))
    return (
        mean[:split].reshape(n, -1),
        states,
        mean[split:].reshape(n, -1),
        covariance.diagonal()[split:].reshape(n, -1),
    )


@given(st.integers(0, 999), st.integers(1, 3), st.lists(st.integers(1, 12), min_size=1, max_size=3), st.booleans())
def test_the_scan_equals_a_plain_filter_and_a_dense_gaussian(seed, k, lengths, diagonal):
    system, x = random_system(seed, k, diagonal=diagonal), data(seed, sum(lengths))
    posterior, gaps = KalmanSmoother(system, x, lengths), x.isnan().numpy()
    steps = [step for series in x.split(lengths) for step in sequential(system, series)]
    for ours, theirs in zip((*posterior.filtered(), posterior.log_densities()), zip(*steps, strict=True), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)
    exact = [
        np.concatenate(parts) for parts in zip(*(dense(system, series) for series in x.split(lengths)), strict=True)
    ]
    for ours, theirs in zip(posterior.smoothed, exact, strict=False):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)
    for ours, theirs in zip(posterior.cells(), exact[2:], strict=True):
        np.testing.assert_allclose(ours[gaps], theirs[gaps], atol=1e-9)


@pytest.mark.parametrize("diffuse", [False, True])
@pytest.mark.parametrize("diagonal", [False, True])
def test_the_gradient_equals_finite_differences(diagonal, diffuse):
    system, x = random_system(1, diagonal=diagonal)._replace(diffuse=diffuse), data(1, 25)
    expected = learning.e_step(KalmanSmoother(system, x, [15, 10]), moves_a=True)
    for j, (part, sums) in enumerate(zip(learning.regressions(system), expected.each(), strict=True)):
        for field, slope in (("coefficient", sums.by_coefficient), ("covariance", sums.by_covariance)):
            if diffuse and j == 2:
                continue
            move = torch.randn_like(slope)
            move = move if field == "coefficient" or (diagonal and j == 1) else move + move.T
            values = []
            for step in (1e-6, -1e-6):
                parts = learning.regressions(system)
                parts[j] = part._replace(**{field: getattr(part, field) + step * move})
                values.append(KalmanSmoother(learning.with_regressions(system, parts), x, [15, 10]).log_likelihood())
            assert (slope * move).sum().item() == pytest.approx((values[0] - values[1]).item() / 2e-6, rel=1e-5)


def test_the_m_step_is_the_textbooks_regression_on_the_smoothed_states():
    system, x = random_system(3, diagonal=False), data(3, 15, missing=0)
    mean, covariance = dense(system, x)[:2]
    u, rows = np.column_stack([mean, np.ones(15)]), x.numpy()
    coefficient = rows.T @ u @ np.linalg.inv(u.T @ u + np.pad(covariance.sum(0), (0, 1)))
    sums, free = learning.e_step(KalmanSmoother(system, x, [15])), learning.Learnable([0, 1, 2], x.new_full((3,), 1e-9))
    found = learning.m_step(learning.regressions(system)[1], sums.observation, free)
    np.testing.assert_allclose(found.coefficient, coefficient, atol=1e-9)
    np.testing.assert_allclose(found.covariance, (rows.T @ rows - coefficient @ u.T @ rows) / 15, atol=1e-9)


def test_a_diffuse_start_is_the_limit_of_a_wide_one():
    system, x = random_system(2), data(2, 20, missing=0.1)
    diffuse = KalmanSmoother(system._replace(diffuse=True), x, [12, 8])
    wide = KalmanSmoother(system._replace(initial_covariance=1e7 * torch.eye(2).double()), x, [12, 8])
    assert diffuse.log_likelihood().item() == pytest.approx(wide.log_likelihood().item() + 2 * np.log(1e7), abs=1e-5)
    assert diffuse.log_densities().sum().item() == pytest.approx(diffuse.log_likelihood().item())
    for ours, theirs in ((diffuse.filtered(), wide.filtered()), (diffuse.ends(), wide.ends())):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(diffuse.smoothed.mean, wide.smoothed.mean, atol=1e-5, rtol=0)


def test_covariances_stay_positive_over_a_million_steps():
    parts = [[1, 1], [0, 1]], [[1e-4, 0], [0, 1e-8]], [[1, 0]], [0], [[1]], [0, 0], [[1, 0], [0, 1]]
    system = System(*(torch.tensor(part, dtype=torch.float64) for part in parts))
    x = sampling.sample(system, 10**6)
    x[500_000:502_000] = torch.nan
    posterior = KalmanSmoother(system, x, [10**6])
    for _, covariance in (posterior.filtered(), posterior.smoothed):
        assert covariance.equal(covariance.mT) and not torch.linalg.cholesky_ex(covariance).info.any()
    errors = (x - posterior.predicted().mean[:, :1]).square() / (posterior.predicted().covariance[:, 0, :1] + 1)
    assert errors.nanmean().item() == pytest.approx(1, abs=0.01)


@given(
    st.integers(0, 999),
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.integers(1, 7),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_blocks_of_steps_give_what_one_posterior_does(seed, lengths, size, switches):
    (diagonal, diffuse, has_inputs), n = switches, sum(lengths := [length + 3 for length in lengths])
    system, count = random_system(seed, diagonal=diagonal)._replace(diffuse=diffuse), int(has_inputs)
    x = data(seed, n)
    x[np.cumsum([0, *lengths[:-1]])] = 1.0  # which decides a diffuse start, whose variance would swamp any comparison
    steps = Steps(x, lengths, data(seed + 1, n, count, missing=0))
    coefficients = Coefficients(data(1, 3, count, 0), data(2, 3 * count, 3 * count, 0).view(3, count, 3 * count))
    answers = {
        False: lambda posterior, _: (*posterior.filtered(), posterior.log_densities()),
        True: lambda posterior, _: (*posterior.smoothed, *posterior.cells()),
    }

    def of_a_fit():
        expected = SeriesLikelihood(steps).e_step(system, moves_a=True)
        return expected.log_likelihood, *map(vars, expected.each()), blocks.ends_by_blocks(steps, system, coefficients)

    at_once = of_a_fit()
    with patch.object(blocks, "_CELLS", {"cpu": 0}), patch.object(blocks, "FEWEST_STEPS", size):
        torch.testing.assert_close(of_a_fit(), at_once, atol=1e-7, rtol=1e-7)
        for smooths, answer in answers.items():
            found = blocks.by_blocks(answer, steps, system, coefficients, smooths)
            torch.testing.assert_close(
                found, answer(steps.posterior(system, coefficients), steps), atol=1e-8, rtol=1e-8
            )


@pytest.mark.parametrize("diagonal", [True, False])
def test_the_steady_state_gives_what_the_scan_does(diagonal):
    system, x = random_system(0, diagonal=diagonal), data(0, 2500, missing=0)
    found = steady.smoothed(Steps.of(x, [2500]), system)
    torch.testing.assert_close(found, KalmanSmoother(system, x, [2500]).smoothed, atol=1e-10, rtol=0)
    unsettled = system._replace(A=torch.eye(2).double(), Q=1e-9 * system.Q)
    assert steady.smoothed(Steps.of(x, [2500]), unsettled) is None
    assert steady.smoothed(Steps.of(data(0, 2500), [2500]), system) is None


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_the_one_step_errors_have_the_root_of_their_covariance(seed, k, d, diagonal):
    system = random_system(seed, k, d, diagonal)
    root = learning.OneStepErrors.of_each_regression(system)[1].times_sqrt()(torch.eye(d).double())
    torch.testing.assert_close(root @ root.T, as_matrix(system.R) + system.C @ system.Q @ system.C.T)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_diagonal_noise_is_never_a_matrix_of_columns_by_columns():
    x, sizes = data(0, 12, d=150, missing=0.05).numpy(), set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.add(result.shape[-2:] if isinstance(result, torch.Tensor) else None)
            return result

    with Watch():
        model = StateSpaceModel(1, max_iter=12, parameter_uncertainty=False).fit(x)
        model.impute(x, return_std=True), model.forecast(2), model.sample(2)
    assert (150, 1) in sizes and (150, 150) not in sizes
    np.testing.assert_array_equal(model.observation_covariance_, np.diag(model.noise_variance_))
