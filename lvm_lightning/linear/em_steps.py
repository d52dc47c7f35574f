"""The linear-Gaussian model, z ~ N(0, I) and x | z ~ N(W z + mu, D) with D diagonal: its E-step and its M-step.

There are n rows, d columns and k latent dimensions. By Woodbury's identity only k x k systems are solved.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.numerics.linalg import inverse_from_cholesky, log_det_from_cholesky, outer
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.numerics.tracing import is_concrete
from lvm_lightning.linear.moments import SampleCovariance

_CELLS_AT_ONCE = 2**20
_BLOCK_WORK = 2**23  # multiplications that a block of rows with the same gaps must save
_LEAST_SPREAD = 0.03  # a factor's variance in the rows where a column is observed, of its 1 in all rows
_SWEPT_ROWS, _SWEPT_LATENT, _SWEPT_PRECISION = 500, 16, 1e4  # the fewest rows, and the most of the others


class Parameters(NamedTuple):
    mean: Tensor  # (d,)
    weight: Tensor  # (d, k)
    noise: Tensor  # (d,) variances
    weight_cov: Tensor | None = None  # of each row of an uncertain W: (d, k, k), or (1, k, k) for all

    def covariance(self) -> Tensor:
        return self.weight @ self.weight.T + self.noise.diag()

    def as_vector(self) -> Tensor:
        """Return the coordinates in which EM is accelerated."""
        return torch.column_stack([self.mean, 0.5 * self.noise.log(), self.weight]).flatten()

    @classmethod
    def of_vector(cls, vector: Tensor, width: int, floor: float) -> "Parameters":
        mean, log_std, weight = vector.view(width, -1).tensor_split([1, 2], dim=1)
        return cls(mean[:, 0], weight, torch.exp(2 * log_std[:, 0]).clamp(min=floor))


class LatentPosterior(NamedTuple):
    """The Gaussian p(z | a row's observed cells). Complete rows share one covariance."""

    mean: Tensor  # (n, k)
    cov: Tensor  # (n or 1, k, k)
    log_det: Tensor  # (n or 1,) of cov


def groups(x: Tensor, latent: int) -> Iterator[tuple[Tensor, bool]]:
    """Yield row numbers in chunks that bound the memory, and whether those rows have gaps."""
    gappy = x.sum(1).isnan() if is_concrete(x) else torch.ones(len(x), dtype=torch.bool, device=x.device)
    for has_gaps in (False, True):
        size = _rows_at_once(x.shape[1], latent if has_gaps else 1)
        yield from ((index, has_gaps) for index in (gappy == has_gaps).nonzero()[:, 0].split(size) if len(index))


def _with_common_gaps(x: Tensor, latent: int) -> tuple[list[Tensor], Tensor]:
    """Return the blocks of rows that share their gaps with enough others to repay a pass of their own, and the rest."""
    if (fewest := max(2 * latent, _BLOCK_WORK // (x.shape[1] * max(1, latent) ** 2))) > len(x) or not is_concrete(x):
        return [], x
    marks = (1 - _observed(x)) @ torch.rand(x.shape[1], dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    values, which, counts = marks.unique(return_inverse=True, return_counts=True)
    blocks, is_left = list[Tensor](), torch.ones(len(x), dtype=torch.bool)
    for common in ((counts >= fewest) & (values > 0)).nonzero()[:, 0]:
        gaps = (rows := x[which == common]).isnan()
        if (gaps == gaps[0]).all() and not gaps.all():
            blocks, is_left = [*blocks, *rows.split(_rows_at_once(x.shape[1], 1))], is_left & (which != common)
    return blocks, x[is_left] if blocks else x


def _rows_at_once(width: int, latent: int) -> int:
    return max(1, _CELLS_AT_ONCE // max(width, latent**2))


def precision(model: Parameters, seen: Tensor | None = None) -> Tensor:
    """Return z's posterior precision, I + the sum over observed j of E[w_j w_j'] / D_j.

    `seen` (n, d) marks the observed cells. Without it the rows are complete, and share one precision (1, k, k).
    """
    (width, latent), scaled = model.weight.shape, model.weight / model.noise[:, None]
    if seen is None:
        total = (scaled.T @ model.weight)[None]
    elif len(seen) < latent:  # the smaller intermediate
        total = (scaled.T * seen[:, None]) @ model.weight
    elif _is_swept(seen, latent):  # it wants the rows last in memory
        total = (outer(scaled, model.weight).flatten(1).T @ seen.T).T.view(len(seen), latent, latent)
    else:
        total = (seen @ outer(scaled, model.weight).flatten(1)).view(len(seen), latent, latent)
    if model.weight_cov is not None:
        shares = (1 if seen is None else seen) / model.noise[None]
        shares = shares if len(model.weight_cov) == width else shares.sum(1, keepdim=True)
        total += (shares @ model.weight_cov.flatten(1)).view_as(total)
    total.diagonal(dim1=1, dim2=2).add_(1)
    return total


def _is_swept(rows: Tensor, latent: int) -> bool:
    return rows.is_cpu and is_concrete(rows) and len(rows) >= _SWEPT_ROWS and 0 < latent <= _SWEPT_LATENT


def _observed(x: Tensor) -> Tensor:
    """Return 1 for an observed cell, and 0 for a gap."""
    return x.detach().clone().eq_(x) if is_concrete(x) else (~x.isnan()).to(x)


def posterior(x: Tensor, model: Parameters, has_gaps: bool, seen: Tensor | None = None) -> LatentPosterior:
    """Return p(z | x) = N(V W' D^-1 (x - mu), V), with V = (I + W' D^-1 W)^-1 over each row's observed cells."""
    precisions = precision(model, _observed(x) if has_gaps and seen is None else seen)
    projected = ((model.weight / model.noise[:, None]).T @ (x - model.mean).nan_to_num_().T).T
    # No eigenvalue of a precision is under 1, and none is above the trace for a complete row.
    if has_gaps and _is_swept(x, projected.shape[1]) and precision(model)[0].trace() < _SWEPT_PRECISION:
        cov, log_det = linalg.swept(precisions.permute(1, 2, 0))
        mean = torch.zeros_like(cov[0])
        for row, entry in zip(cov, projected.T, strict=True):
            mean.addcmul_(row, entry)
        return LatentPosterior(mean.T, cov.permute(2, 0, 1), -log_det)
    cholesky = torch.linalg.cholesky_ex(precisions).L
    mean = (
        torch.cholesky_solve(projected[..., None], cholesky)[..., 0]
        if has_gaps
        else torch.cholesky_solve(projected.T, cholesky[0]).T
    )
    return LatentPosterior(mean, inverse_from_cholesky(cholesky), -log_det_from_cholesky(cholesky))


def log_likelihood(x: Tensor, model: Parameters, z: LatentPosterior) -> Tensor:
    """Return log p(x) = log p(x | z) + log p(z) - log p(z | x), taken at the posterior mean, where nothing cancels."""
    residual = torch.addmm(x - model.mean, z.mean, model.weight.T, alpha=-1)
    by_cell = torch.addcdiv(model.noise.log() + LOG_2PI, residual.square_(), model.noise)
    return -0.5 * (by_cell.masked_fill_(x.isnan(), 0).sum(1) + z.mean.square().sum(1) - z.log_det)


@dataclass
class Expected(Statistics):
    """The E-step's sufficient statistics: sums of 1, x, x^2, x E[z], E[z] and E[z z'].

    Each column's sums run over the rows where it is observed. While no cell is missing, `seen`, `z` and `zz` have one
    entry for all columns.
    """

    BY_COLUMN = "seen", "x", "xx", "xz", "z", "zz"

    rows: int
    seen: Tensor  # (d or 1,)
    x: Tensor  # (d,)
    xx: Tensor  # (d,)
    xz: Tensor  # (d, k)
    z: Tensor  # (d or 1, k)
    zz: Tensor  # (d or 1, k, k)
    all_z: Tensor  # (k,) over all rows
    all_zz: Tensor  # (k, k)
    log_det: Tensor  # of the posterior covariances
    log_likelihood: Tensor  # under the parameters that gave these; meaningless for an uncertain W

    @classmethod
    def of_rows(cls, x: Tensor, model: Parameters) -> Self:
        """Take the E-step on rows x (n, d), with NaN for missing."""
        parts: Iterator[Self]
        if x.is_cpu:
            blocks, x = _with_common_gaps(x, model.weight.shape[1])
            parts = (cls._of_group(x[index], model, has_gaps) for index, has_gaps in groups(x, model.weight.shape[1]))
            parts = chain(parts, (cls._of_block(rows, model) for rows in blocks))
        else:  # picking out the complete rows would wait for the host
            parts = (cls._of_group(rows, model, True) for rows in x.split(_rows_at_once(*model.weight.shape)))
        return sum(parts, next(parts))

    @classmethod
    def _of_group(cls, x: Tensor, model: Parameters, has_gaps: bool) -> Self:
        seen = _observed(x) if has_gaps else None
        z, filled = posterior(x, model, has_gaps, seen), x.nan_to_num()
        all_z, all_zz = z.mean.sum(0), z.mean.T @ z.mean + len(x) * z.cov.mean(0)
        by_column = x.new_full((1,), len(x)), all_z[None], all_zz[None]
        if seen is not None:
            second = z.cov.addcmul_(z.mean[:, :, None], z.mean[:, None]).flatten(1)
            by_column = seen.sum(0), (z.mean.T @ seen).T, (second.T @ seen).T.unflatten(1, all_zz.shape)
        with_x = filled.sum(0), filled.square().sum(0), (z.mean.T @ filled).T
        totals = len(x) * z.log_det.mean(), log_likelihood(x, model, z).sum()
        return cls(len(x), by_column[0], *with_x, *by_column[1:], all_z, all_zz, *totals)

    @classmethod
    def _of_block(cls, x: Tensor, model: Parameters) -> Self:
        """Rows that all lack the same columns are complete rows of the others."""
        seen, cov = ~x[0].isnan(), model.weight_cov
        own_cov = cov if cov is None or len(cov) == 1 else cov[seen]
        own = cls._of_group(
            x[:, seen], Parameters(model.mean[seen], model.weight[seen], model.noise[seen], own_cov), False
        )
        by_column = {name: getattr(own, name) for name in cls.BY_COLUMN}
        return replace(
            own, **{n: s.new_zeros(len(seen), *s.shape[1:]).index_put_((seen,), s) for n, s in by_column.items()}
        )

    @classmethod
    def of_covariance(cls, data: SampleCovariance, model: Parameters) -> Self:
        """Take the E-step on complete rows, from their mean and covariance alone."""
        n, cholesky = data.rows, torch.linalg.cholesky_ex(precision(model)[0]).L
        scaled, offset = model.weight / model.noise[:, None], data.mean - model.mean
        log_det = -log_det_from_cholesky(cholesky)
        gain = torch.cholesky_solve(scaled.T, cholesky).T
        z, cross = offset @ gain, data.times(gain)
        z_squares = gain.T @ cross
        zz = n * (inverse_from_cholesky(cholesky) + z_squares + outer(z, z))
        # As in `log_likelihood`: the residuals at the posterior mean, then that mean's own square.
        residual = data.variance + (model.weight * (model.weight @ z_squares - 2 * cross)).sum(1)
        if 0 < len(tiny := (model.noise < 1e-4 * data.variance).nonzero()[:, 0]) <= 2 * len(z):  # where that cancels
            to_residual = -gain @ model.weight[tiny].T
            to_residual[tiny, torch.arange(len(tiny))] += 1
            residual[tiny] = (to_residual * data.times(to_residual)).sum(0)
        distance = ((residual + (offset - model.weight @ z).square()) / model.noise).sum() + z_squares.trace() + z @ z
        likelihood = -0.5 * (distance + (model.noise.log() + LOG_2PI).sum() - log_det)
        with_x = n * data.mean, n * (data.variance + data.mean.square()), n * cross.addr(data.mean, z)
        return cls(n, z.new_full((1,), n), *with_x, n * z[None], zz[None], n * z, zz, n * log_det, n * likelihood)

    def shifted(self, shift: Tensor) -> Self:
        """Return the statistics of z - shift."""

        def second(zz: Tensor, z: Tensor, count: Tensor | int) -> Tensor:
            halfway = z - count * shift / 2
            return torch.addcmul(zz, halfway[..., None], -shift).addcmul_(shift[:, None], -halfway[..., None, :])

        return replace(
            self,
            xz=self.xz.addr(self.x, -shift),
            z=self.z.addr(self.seen, -shift),
            zz=second(self.zz, self.z, self.seen[:, None]),
            all_z=self.all_z - self.rows * shift,
            all_zz=second(self.all_zz, self.all_z, self.rows),
        )

    def turned(self, matrix: Tensor) -> Self:
        """Return the statistics of z @ matrix."""
        return replace(
            self,
            xz=self.xz @ matrix,
            z=self.z @ matrix,
            zz=matrix.T @ self.zz @ matrix,
            all_z=self.all_z @ matrix,
            all_zz=matrix.T @ self.all_zz @ matrix,
            log_det=self.log_det + 2 * self.rows * torch.linalg.slogdet(matrix).logabsdet,
        )


def m_step(expected: Expected, isotropic: bool, floor: float) -> Parameters:
    """Take the M-step, which regresses each column x_j on z over the rows where it is observed.

        w_j = Cov(z)^-1 Cov(z, x_j)    mu_j = E x_j - w_j' E z    D_j = Var(x_j) - w_j' Cov(z, x_j)

    The moments of z are averages over those rows' posteriors. With `isotropic`, the D_j are pooled into one variance.

    The step is parameter-expanded (Liu, Rubin and Wu, 1998): z's prior is fitted too, as N(m, L L') over all rows, and
    made standard again by mu <- mu + W m and W <- W L. That has the same fixed points, and needs far fewer steps.
    """
    mean, weight, noise, prior_cholesky = regressions(expected)
    if isotropic:
        noise = ((noise * expected.seen).mean() / expected.seen.mean()).expand_as(noise)
    return Parameters(mean, weight @ prior_cholesky, noise.clamp(min=floor))


def regressions(expected: Expected, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the M-step's mu + W m, W, D and L. Where a `mask` (d, k) is 0, so is the weight."""
    seen = expected.seen[:, None]
    x_mean, z_mean = expected.x / expected.seen, expected.z / seen
    xz_cov, z_cov = expected.xz / seen - x_mean[:, None] * z_mean, expected.zz / seen[..., None] - outer(z_mean, z_mean)
    if mask is not None:
        xz_cov, z_cov = xz_cov * mask, z_cov * outer(mask, mask) + (1 - mask).diag_embed()
    weight = linalg.each_times(inverse := linalg.inverse_and_log_det(z_cov)[0], xz_cov)
    explained = (weight * xz_cov).sum(1)
    if len(z_cov) > 1 and mask is None and (is_flat := ~(inverse.diagonal(0, 1, 2).sum(1) < 1 / _LEAST_SPREAD)).any():
        # A factor that hardly varies where a column is observed would get an enormous weight from mere noise.
        spreads, axes = torch.linalg.eigh(z_cov[is_flat].nan_to_num())
        along = (xz_cov[is_flat][:, None] @ axes)[:, 0]
        slopes = along / spreads.clamp(min=_LEAST_SPREAD)
        weight[is_flat] = (axes @ slopes[..., None])[..., 0]
        explained[is_flat] = (slopes * (2 * along - spreads * slopes)).sum(1)
    noise = expected.xx / expected.seen - x_mean.square() - explained
    prior_mean = expected.all_z / expected.rows
    prior_cholesky = torch.linalg.cholesky_ex(expected.all_zz / expected.rows - outer(prior_mean, prior_mean)).L
    return x_mean + (weight * (prior_mean - z_mean)).sum(1), weight, noise, prior_cholesky


def ppca(data: SampleCovariance, values: Tensor, vectors: Tensor, floor: float) -> tuple[Parameters, Tensor]:
    """Return PPCA's maximum and its log-likelihood per row, from the covariance's leading eigenpairs (Lambda, U).

    W = U (Lambda - sigma^2)^(1/2), and sigma^2 is the mean of the other eigenvalues (Tipping and Bishop, 1999).
    """
    others, rest = len(vectors) - len(values), (data.variance.sum() - values.sum()).clamp(min=0)
    noise = (rest / others if others else values[-1] / 2).clamp(min=floor)  # with k = d, any less than Lambda fits
    variances = values.maximum(noise)
    terms = len(vectors) * LOG_2PI + (variances.log() + values / variances).sum() + others * noise.log() + rest / noise
    return Parameters(data.mean, vectors * (variances - noise).sqrt(), noise.expand_as(data.mean)), -0.5 * terms


def canonical_axes(model: Parameters) -> Tensor:
    """Return the orthogonal Q that makes (W Q)' D^-1 (W Q) diagonal and falling, with each largest weight positive."""
    axes = torch.linalg.eigh((model.weight.T / model.noise) @ model.weight).eigenvectors.flip(1)
    return axes * signs_of_largest(model.weight @ axes)


def signs_of_largest(columns: Tensor) -> Tensor:
    return 1 - 2 * (columns.gather(0, columns.abs().argmax(0, keepdim=True))[0] < 0).to(columns.dtype)
