"""Horn's parallel analysis: how many factors stand out from noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lvm_lightning.core.numerics.linalg import top_eigenpairs
from lvm_lightning.linear.moments import LARGEST_SIDE


def parallel_analysis(x: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return Horn's count, the correlations' eigenvalues, and their 95% points for noise with the same gaps."""
    gaps = x.isnan() | (x.nan_to_num(math.inf).amin(0) >= x.nan_to_num(-math.inf).amax(0))

    def normalized(cells: Tensor) -> Tensor:
        cells = cells.masked_fill(gaps, math.nan)
        return F.normalize((cells - cells.nanmean(0)).nan_to_num(), dim=0, eps=1e-300)

    def eigenvalues(cells: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(cells.T @ cells if len(x) > x.shape[1] else cells @ cells.T).flip(0)

    generator = torch.Generator().manual_seed(0)
    draws = min(100, max(3, int(2e7 / x.numel())))  # the eigenvalues of a large table hardly vary
    noise = [eigenvalues(normalized(torch.randn(x.shape, generator=generator).to(x))) for _ in range(draws)]
    observed, chance = eigenvalues(cells := normalized(x)), torch.stack(noise).quantile(0.95, dim=0)
    count = int((observed > chance + 1e-9).cumprod(0).sum())
    if count > 1 and x.shape[1] <= LARGEST_SIDE and x.isnan().any() and (lost := _lost_shares(gaps)) is not None:
        correlation = completed = cells.T @ cells
        for size in range(1, count):
            completed = _completed(correlation, lost.to(x), completed, size)
            if (values := torch.linalg.eigvalsh(completed).flip(0)[: len(chance)])[size] <= chance[size]:
                return size, values, chance
    return count, observed, chance


def _lost_shares(gaps: Tensor) -> Tensor | None:
    """Return the share by which each correlation shrinks when gaps count as 0; it is 1 for a pair never seen together.

    Gaps that fall together in some columns distort the matrix, which looks like further factors. Where the gaps of
    different columns are unrelated they do not, and this returns None.
    """
    seen = (~gaps).double()
    together = seen.T @ seen
    both = torch.outer(together.diagonal(), together.diagonal()).sqrt()
    kept, if_unrelated = (together / both).nan_to_num(), both / len(gaps)
    return 1 - kept if (kept - if_unrelated).fill_diagonal_(0).abs().max() > 0.1 else None


def _completed(correlation: Tensor, lost: Tensor, start: Tensor, size: int) -> Tensor:
    """Fill in the correlations' lost shares as `size` factors imply them, by iterated principal axes."""
    vectors, reduced = top_eigenpairs(start, 2 * size)[1], start
    # Where no column links two sets of columns, each eigenvector lies within one, and would never leave it.
    axes = vectors[:, :size] + 0.5 * vectors[:, -size:]
    for _ in range(100):
        axes = torch.linalg.qr(reduced @ axes).Q
        common = axes @ (axes.T @ reduced @ axes) @ axes.T
        reduced = (correlation + lost * common).diagonal_scatter(common.diagonal().clamp(0, 1))
    return reduced.diagonal_scatter(correlation.diagonal())
