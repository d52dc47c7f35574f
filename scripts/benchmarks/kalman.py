"""The Kalman filter and smoother beside statsmodels and dynamax: python scripts/benchmarks/kalman.py"""

from collections.abc import Callable
from functools import partial

import harness
import numpy as np
import scipy.signal
import torch
from statsmodels.tsa.statespace import kalman_smoother

from lvm_lightning import StateSpaceModel

STATES, CHANNELS = 4, 16
_GENERATOR = np.random.default_rng(0)
A = 0.95 * np.linalg.qr(_GENERATOR.normal(size=(STATES, STATES)))[0]
C, NOISE = _GENERATOR.normal(size=(CHANNELS, STATES)), _GENERATOR.uniform(0.5, 2, CHANNELS)
Q, FIRST = 0.1 * np.eye(STATES), np.eye(STATES)


def series(steps: int, missing: float) -> np.ndarray:
    generator = np.random.default_rng(1)
    shocks = generator.normal(0, 0.1**0.5, (steps, STATES))
    x = scipy.signal.dlsim((A, FIRST, C, np.zeros_like(C), 1), shocks)[1] + generator.normal(
        0, NOISE**0.5, (steps, CHANNELS)
    )
    return np.where(generator.random(x.shape) < missing, np.nan, x)


def checksum(means: np.ndarray, covariances: np.ndarray) -> float:
    return float(np.square(means).sum() + covariances.sum())


def ours(x: np.ndarray) -> Callable[[], float]:
    given = {
        "transition_matrix": A,
        "transition_covariance": Q,
        "observation_matrix": C,
        "observation_covariance": NOISE,
    }
    model = StateSpaceModel(**given, initial_covariance=FIRST).fit(x[:50])
    return lambda: checksum(*model.smooth(x, return_cov=True))


def floor(x: np.ndarray) -> Callable[[], object]:
    """What the textbook's recursion needs for each step, in batches: C' W x, C' W C, an inverse and nine products."""
    rows, loadings = torch.tensor(x).nan_to_num(), torch.tensor(C)
    squares = (loadings[:, :, None] * loadings[:, None]).flatten(1)

    def run() -> None:
        for block in rows.split(16_384):
            block @ loadings
            matrices = (block.abs() @ squares).view(-1, STATES, STATES) + torch.eye(STATES)
            torch.linalg.inv_ex(matrices)
            for _ in range(9):
                matrices @ matrices

    return run


def statsmodels(x: np.ndarray, **method: bool) -> Callable[[], float]:
    smoother = kalman_smoother.KalmanSmoother(CHANNELS, STATES, **method)
    smoother.bind(np.ascontiguousarray(x))
    for name, matrix in {
        "design": C,
        "obs_cov": np.diag(NOISE),
        "transition": A,
        "selection": FIRST,
        "state_cov": Q,
    }.items():
        smoother[name] = matrix
    smoother.initialize_known(np.zeros(STATES), FIRST)

    def run() -> float:
        result = smoother.smooth(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV)
        return checksum(result.smoothed_state, result.smoothed_state_cov)

    return run


def dynamax(x: np.ndarray) -> Callable[[], float]:
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm import inference

    parameters = inference.make_lgssm_params(np.zeros(STATES), FIRST, A, Q, C, np.diag(NOISE))
    smoother, steps = jax.jit(inference.lgssm_smoother), jax.numpy.asarray(x)

    def run() -> float:
        result = smoother(parameters, steps)
        return checksum(np.asarray(result.smoothed_means), np.asarray(result.smoothed_covariances))

    return run


def time_and_memory(steps: int) -> tuple[float, float]:
    run = ours(series(steps, 0.1))
    harness.reset_peak_memory()
    before = harness.memory_mb("VmRSS")
    return harness.in_turns({"": run}, 3)[""][0], harness.memory_mb() - before


def main() -> None:
    harness.print_machine()
    for missing in (0, 0.1):
        peers = {
            "statsmodels": statsmodels,
            "statsmodels, one cell at a time": partial(statsmodels, filter_univariate=True),
            **({} if missing else {"dynamax": dynamax}),
        }
        x = series(50_000, missing)
        contenders = {name: make(x) for name, make in {"lvm_lightning": ours, "floor": floor, **peers}.items()}
        harness.in_turns(contenders, 1)  # untimed: dynamax compiles
        title = f"Filter and smoother, 50,000 x {CHANNELS}, {STATES} states, {missing:.0%} missing"
        harness.print_table(title, harness.in_turns(contenders, 7), "sum of the smoothed moments")
    for steps in (100_000, 1_000_000):
        print("{:,} steps: {:.2f} s, {:,.0f} MB".format(steps, *harness.in_fresh_process(time_and_memory, steps)))


if __name__ == "__main__":
    main()
