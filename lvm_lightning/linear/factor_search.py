"""Factor analysis from many starts at once, since its likelihood has local maxima.

The search moves the uniquenesses D. Given them, the best weights follow from the leading eigenpairs (U, Lambda) of
T = D^-1/2 S D^-1/2, as W = D^1/2 U (Lambda - 1)^1/2, and one step of subspace iteration keeps U up to date.
"""

from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.core.numerics.anderson import Anderson
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.factor_fit import saturated_steps
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide

_MOST_STARTS, _FEWEST_STARTS = 128, 4
_PRODUCTS = 2e7  # multiplications that a step of all starts together may take
_STEPS = (25, 25, 60, 200)  # in each round, after which the better quarter of the distinct starts goes on
_STEPS_IF_COSTLY = (10, 10)  # with hundreds of columns, which EM then finishes sooner
_REFINEMENTS = 6  # the most searches among the neighbours of the best maximum
_FAVOURED = 1e-3  # a uniqueness that draws a factor to its column
_SAME = 1e-6  # nats per row; a smaller difference must not decide, or the rounding of the sums would


class _Starts(NamedTuple):
    """Each field has the starts along its first axis."""

    noise: Tensor  # (starts, d), the diagonal of D
    directions: Tensor  # (starts, d, k), U
    values: Tensor  # (starts, k), Lambda, and at least 1
    log_likelihood: Tensor  # (starts,), a row and without its constant
    next_noise: Tensor
    next_span: Tensor  # D^-1/2 times this spans the next U

    def take(self, index: Tensor) -> "_Starts":
        return _Starts(*(field[index] for field in self))

    def weights(self) -> Tensor:
        return self.noise.sqrt()[..., None] * self.directions * (self.values[:, None] - 1).clamp(min=1e-6).sqrt()


def best_maxima(data: SampleCovariance, first: Parameters, floor: float, count: int = 1) -> list[Parameters]:
    """Return up to `count` distinct local maxima, the best first. `first` is one of the starts, and wins a tie."""
    (width, size), generator = first.weight.shape, torch.Generator().manual_seed(0)
    cost = width * size * (width if data.matrix is not None else 2 * data.rows)
    number = min(_MOST_STARTS, 8 * width * size, max(_FEWEST_STARTS, int(_PRODUCTS / cost)))
    shares = 0.1 + 0.8 * torch.rand(number, width, generator=generator, dtype=torch.float64)
    # Most local maxima differ in the columns that a factor settles on, so some starts favour a few columns.
    favoured = torch.rand(number, width, generator=generator).topk(size).indices
    shares[1::2] = shares.scatter(1, favoured, _FAVOURED)[1::2]
    best = _successive_halving(data, first.noise[None], first.weight[None], shares, floor, count, generator)
    gained = -1
    for attempt in range(_REFINEMENTS if number > _FEWEST_STARTS else 0):
        before, shares = best.log_likelihood[0], _neighbours(best.noise[0] / data.variance, number, generator)
        best = _successive_halving(data, best.noise, best.weights(), shares, floor, count, generator)
        gained = attempt if best.log_likelihood[0] > before + 100 * _SAME else gained
        # Several factors on single columns are a sign of many more maxima, and each earns another try.
        if attempt - gained > max(0, int((best.noise[0] < _FAVOURED * data.variance).sum()) - 1):
            break
    # So near a maximum EM would gain too little to go on, so these steps finish the work.
    for _ in range(_STEPS[-1] if number > _FEWEST_STARTS else 0):
        if (best.next_noise / best.noise - 1).abs().max() < 1e-7:
            break
        best = _step(data, best.next_noise, best.next_span, floor)
    return [Parameters(data.mean, *start) for start in zip(best.weights(), best.noise, strict=True)]


def best_for_rows(x: Tensor, first: Parameters, floor: float) -> Parameters:
    """Return the best maximum for standardized rows, which may have gaps."""
    origin = torch.zeros_like(first.mean)
    data = SampleCovariance(Moments.of(x, origin, is_wide(x)), origin, origin + 1)
    return best_start_with_gaps(x, data, first, floor) if x.isnan().any() else best_maxima(data, first, floor)[0]


def best_start_with_gaps(x: Tensor, filled: SampleCovariance, first: Parameters, floor: float) -> Parameters:
    """Return a start for rows x with gaps. The maxima of an estimated covariance are improved by EM and compared on x.

    `filled` is the covariance with each gap at its column's mean, which serves where no better one is affordable.
    """
    data = filled
    if filled.matrix is not None:
        for _, mean, covariance in islice(saturated_steps(x, first.mean, first.covariance()), 30):
            data = SampleCovariance.given(mean, covariance)
    starts = [first, *best_maxima(data, first, floor, count=max(1, min(8, 200_000 // x.numel())))]
    values, improved = zip(*(_improved(x, start, floor) for start in starts), strict=True)
    return improved[int(_ranked(x.new_tensor(values))[0])]


def _improved(x: Tensor, trial: Parameters, floor: float) -> tuple[float, Parameters]:
    accelerator, best = Anderson(), trial
    bounds: list[float] = []
    while len(bounds) < 5 or (len(bounds) < 40 and bounds[-1] - bounds[-5] > 1e-4):
        expected = Expected.of_rows(x, trial)
        if accelerator.accepts(float(expected.log_likelihood) / len(x)):
            best = em_steps.m_step(expected, False, floor)
            accelerator.add(trial.as_vector(), best.as_vector())
        trial = Parameters.of_vector(accelerator.proposal(), x.shape[1], floor)
        bounds.append(accelerator.bound)
    return bounds[-1], best


def _neighbours(shares: Tensor, number: int, generator: torch.Generator) -> Tensor:
    """Perturb a maximum's uniquenesses. Each copy makes one column's tiny, and resets some of the small ones."""
    shares = shares.nan_to_num(1, 1).cpu().repeat(number, 1)
    chance = torch.rand(shares.shape, generator=generator, dtype=torch.float64)
    is_small = shares < 0.2
    shares = shares.masked_fill(is_small & (chance < 0.3), 0.3).masked_fill(is_small & (chance > 0.7), _FAVOURED)
    in_turn = torch.randperm(shares.shape[1], generator=generator)[torch.arange(number) % shares.shape[1]]
    return shares.scatter(1, in_turn[:, None], _FAVOURED)


def _successive_halving(
    data: SampleCovariance,
    noise: Tensor,
    weight: Tensor,
    shares: Tensor,
    floor: float,
    count: int,
    rng: torch.Generator,
) -> _Starts:
    """Optimize the given starts and new ones, drop the worse ones after each round, and return the best `count`.

    The new starts' uniquenesses are `shares` of the columns' variances.
    """
    fresh = (shares.to(data.variance) * data.variance).clamp(min=floor)
    span = torch.randn(len(fresh), *weight.shape[1:], generator=rng).to(weight) * fresh[..., None].sqrt()
    for _ in range(2):
        span = _times(data, torch.linalg.qr(span / fresh[..., None].sqrt()).Q / fresh[..., None].sqrt())
    starts = _step(data, torch.cat([noise, fresh]), torch.cat([weight, span]), floor)
    for steps in _STEPS if len(fresh) > _FEWEST_STARTS else _STEPS_IF_COSTLY:
        for _ in range(steps):
            before, starts = starts.log_likelihood, _step(data, starts.next_noise, starts.next_span, floor)
            if (starts.log_likelihood - before).abs().max() < _SAME / 10:
                break
        starts = starts.take(_ranked(starts.log_likelihood)[: max(2, 8 * (count - 1), len(starts.noise) // 4)])
    return starts.take(torch.arange(min(count, len(starts.noise))))


def _times(data: SampleCovariance, columns: Tensor) -> Tensor:
    """Multiply S by each start's (d, k) matrix, as one product."""
    number, width, size = columns.shape
    return data.times(columns.transpose(0, 1).reshape(width, -1)).view(width, number, size).transpose(0, 1)


def _step(data: SampleCovariance, noise: Tensor, span: Tensor, floor: float) -> _Starts:
    """With C = W W' + D, each uniqueness is multiplied by diag(C^-1 S C^-1) / diag(C^-1), which is 1 at a maximum.

    Unlike EM's update, that takes a uniqueness to 0 at a geometric rate.
    """
    scale = noise.sqrt()[..., None]
    basis = torch.linalg.qr(span / scale).Q
    product = _times(data, basis / scale) / scale
    eigenvalues, rotation = torch.linalg.eigh(basis.mT @ product)
    directions, product, values = basis @ rotation, product @ rotation, eigenvalues.clamp(min=1)
    shrinkage, diagonal = (1 - 1 / values)[:, None], data.variance / noise
    shrunk = directions * shrinkage
    observed = diagonal + (shrunk * (shrunk * values[:, None] - 2 * product)).sum(2)
    expected = 1 - (shrunk * directions).sum(2)
    log_likelihood = -0.5 * ((noise.log() + diagonal).sum(1) + (values.log() - values + 1).sum(1))
    next_noise = (noise * (observed / expected).clamp(0.2, 5)).clamp(min=floor)
    return _Starts(noise, directions, values, log_likelihood, next_noise, scale * (product + 1e-3 * directions))


def _ranked(log_likelihood: Tensor) -> Tensor:
    """Return positions from the best to the worst. Of starts with the same value, only the earliest is kept."""
    values, order = log_likelihood.nan_to_num(-1e300).sort(descending=True)
    group = torch.cat([values.new_zeros(1), (values.diff() < -_SAME).cumsum(0)]).long()
    return order.new_zeros(int(group[-1]) + 1).scatter_reduce(0, group, order, "amin", include_self=False)
