"""Notes on a fitted Gaussian process, each of which tells the user why its intervals may mislead."""

from collections.abc import Iterator

from lvm_lightning.data.schema import Schema
from lvm_lightning.gp.inducing_search import SparseState
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.regression import Regression

_MUCH = 0.1  # nats per row


def on_inducing(statistics: dict[str, float], bound: float, state: SparseState) -> Iterator[str]:
    """Too few inducing inputs leave variance open, or hide that by taking the function's detail for noise."""
    behind = 0 if state.start_value is None else state.start_value - (bound - state.jacobian) / state.cells
    if (count := statistics["inducing"]) < state.cells and (
        lost := max(statistics["lost_per_row"], behind / 2)
    ) > _MUCH:
        yield (
            f"{count} inducing inputs are too few for this function: they cost the bound {lost:.2g} nats per row or "
            f"more, so the fit is too smooth and its intervals too wide. Try inducing={2 * count}."
        )


def on_hyperparameters(process: GaussianProcess, n: int) -> Iterator[str]:
    count = int((process.hyperparameters.prior_precision == 0).sum())
    if 1 < n < 5 * count and not len(process.drawn_theta):
        yield (
            f"{n} rows are few for {count} hyperparameters, whose uncertainty the intervals leave out, so expect "
            "them to be too narrow. Give more rows, or fit with hyperparameters=posterior, and no inducing or network."
        )


def on_noise(process: Regression) -> Iterator[str]:
    (solved, floor), n = process.posterior, len(process.y)
    if copies := len(process.kept_row) - n:
        yield (
            f"{copies:,} repeated rows are exact copies of others, inputs and target, and are counted once. If "
            "they are separate measurements, give noise_variance."
        )
    if n == 1 and len(process.hyperparameters.theta):
        yield "One row cannot decide the hyperparameters, so they keep their starting values."
    elif process.mean != "zero" and n > 1 and process.y.std() == 0:
        yield "The target is the same in every row, so the model is all but certain of it everywhere."
    elif (is_raised := process.hyperparameters()[process.noise.at] + process.known_noise.min() < floor).any():
        yield f"The noise variance was raised to {floor[is_raised][0]:.2g}, the least that the arithmetic can resolve."
        if len(floor) == 1 and (solved.alpha * floor).abs().max() > 1e-3 * process.unit:  # these are the residuals
            yield "No function of this kernel passes through all targets; let noise_variance be learned."


def on_targets(process: Regression, schema: Schema) -> Iterator[str]:
    points = process.z if process.is_sparse else process.x
    values, coupling = process.hyperparameters(), process.coupling
    variance = process.covariance.diagonal(values, points[:, : len(process.inputs.owner)]).mean()
    if coupling is not None:
        shares = variance * coupling.matrix(values).diagonal() / process.noise_variance()
        for target in (target for target, share in zip(schema.targets, shares, strict=True) if share < 0.2):
            yield f"The target {target.name!r} is nearly all noise, so its correlations with the others say little."
    is_short = (process.hyperparameters.theta[process.hyperparameters.positions("lengthscale")] < 0).any()
    if process.kind.support == "count" and variance > 25 and is_short:  # a wide but slow function is only a trend
        yield (
            "The logarithm of the counts' mean varies very widely, as long runs of zeros make it. Away from the "
            "training rows the predicted mean is then enormous; read the predicted interval there."
        )
