"""Whether a table's columns can share one unit, as a model with one noise variance for all of them needs."""

import math

import torch
from torch import Tensor

from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.data.statistics.scaling import center_and_scale

_ALIKE, _COMPARABLE = 3, 10  # ratios of standard deviations
_FEWEST_CHANNELS = 20
_GREY_LEVELS = 256
_SIDE = 1000  # the most rows, and the most columns, that the likelihoods are compared on


def are_alike(rows: Tensor, scale: Tensor | None = None) -> bool:
    """Say whether the columns that vary are plainly of one kind: of like spread, a spectrum's channels, or pixels."""
    scale = center_and_scale(rows)[1] if scale is None else scale
    spreads = scale[scale > 0].log()
    if len(spreads) < 2 or spreads.max() - spreads.min() <= math.log(_ALIKE):
        return True
    is_spectrum = len(spreads) >= _FEWEST_CHANNELS and spreads.diff().abs().max() <= math.log(_ALIKE)
    return bool(is_spectrum) or are_pixels(rows)


def are_pixels(rows: Tensor) -> bool:
    """Say whether many columns take their values from one short scale, and a third of them use all of it."""
    if rows.shape[1] < _FEWEST_CHANNELS:
        return False
    rows = thin(rows, _SIDE)
    low, high = rows.nan_to_num(math.inf).amin(0), rows.nan_to_num(-math.inf).amax(0)
    if (high - low >= 0.9 * (high.max() - low.min())).double().mean() < 1 / 3:
        return False
    few = thin(rows, max(20, 20_000 // rows.shape[1]))
    return len(few[~few.isnan()].unique()) <= _GREY_LEVELS


def suits(rows: Tensor, scale: Tensor, components: int | None) -> bool:
    """Say whether PPCA with that many components, or with the number of the best BIC, should keep the columns' units.

    Columns that differ somewhat keep them if the fit then beats independent Gaussians. Columns that differ tenfold keep
    them only if it beats the fit of the standardized columns too, as it does where the noise really is shared.
    """
    if are_alike(rows, scale):
        return True
    varying = thin((scale > 0).nonzero()[:, 0].cpu(), _SIDE)
    rows, scale = thin(rows, _SIDE).cpu()[:, varying], scale.cpu()[varying]
    cells = torch.nn.functional.normalize((rows - rows.nanmean(0)).nan_to_num(), dim=0, eps=1e-300)
    (n, width), scale = cells.shape, scale / scale.log().mean().exp()
    correlation, most = cells.T @ cells, max(1, min(width - 1, n - 2))
    own, shared = (torch.linalg.eigvalsh(m).flip(0) for m in (correlation, correlation * torch.outer(scale, scale)))
    gains = _gains(shared)[:most]
    if scale.max() <= _COMPARABLE * scale.min():
        sizes = torch.arange(1, most + 1)
        best = int((gains - 0.5 * math.log(n) / n * sizes * (width - (sizes - 1) / 2)).argmax())
        return bool(gains[best if components is None else min(components, most) - 1] >= 0)
    size = min(most, max(1, int((own > (1 + math.sqrt(width / n)) ** 2).sum())))  # those above the spectrum of noise
    return size < width - 1 and bool(gains[size - 1] > _gains(own)[size - 1].clamp(min=0))


def _gains(eigenvalues: Tensor) -> Tensor:
    """Return PPCA's log-likelihood per row with 1 to d - 1 components, less that of independent Gaussians.

    The eigenvalues fall, and are of a covariance whose diagonal has the geometric mean 1.
    """
    values, left = eigenvalues.clamp(min=1e-14 * eigenvalues[0]), torch.arange(len(eigenvalues) - 1, 0, -1)
    noise = values.flip(0).cumsum(0).flip(0)[1:] / left
    return -0.5 * (values.log().cumsum(0)[:-1] + left * noise.log())
