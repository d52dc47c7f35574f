"""z ~ N(0, I), x | z ~ N(W z + mu, D) with D diagonal. Only k x k systems are solved (Woodbury)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lvm_lightning.functional.densities import LOG_2PI
from lvm_lightning.functional.linalg import each_times, inverse_and_log_det, inverse_of_root, log_det_of_root, outer
from lvm_lightning.functional.moments import Covariance
from lvm_lightning.functional.statistics import Statistics

_CELLS_AT_ONCE = 2**20


class Parameters(NamedTuple):
    mean: Tensor  # (d,)
    weight: Tensor  # (d, k)
    noise: Tensor  # (d,) variances
    weight_cov: Tensor | None = None  # of each row of an uncertain W: (d, k, k), or (1, k, k) for all

    def covariance(self) -> Tensor:
        return self.weight @ self.weight.T + self.noise.diag()

    def as_vector(self) -> Tensor:
        """The coordinates in which EM is accelerated."""
        return torch.column_stack([self.mean, 0.5 * self.noise.log(), self.weight]).flatten()

    @classmethod
    def of_vector(cls, vector: Tensor, width: int, floor: float) -> "Parameters":
        mean, log_std, weight = vector.view(width, -1).tensor_split([1, 2], dim=1)
        return cls(mean[:, 0], weight, torch.exp(2 * log_std[:, 0]).clamp(min=floor))


class Posterior(NamedTuple):
    """p(z | a row's observed cells). Complete rows share one covariance."""

    mean: Tensor  # (n, k)
    cov: Tensor  # (n or 1, k, k)
    log_det: Tensor  # (n or 1,) of cov


def groups(x: Tensor, latent: int) -> Iterator[tuple[Tensor, bool]]:
    """Row numbers in chunks that bound the memory, and whether those rows have gaps."""
    gappy = x.sum(1).isnan()
    for has_gaps in (False, True):
        size = _rows_at_once(x.shape[1], latent if has_gaps else 1)
        yield from ((index, has_gaps) for index in (gappy == has_gaps).nonzero()[:, 0].split(size) if len(index))


def _rows_at_once(width: int, latent: int) -> int:
    return max(1, _CELLS_AT_ONCE // max(width, latent**2))


def precision(model: Parameters, seen: Tensor | None = None) -> Tensor:
    """I + sum over observed j of E[w_j w_j'] / D_j, for each row of `seen` or once for complete rows."""
    (width, latent), scaled = model.weight.shape, model.weight / model.noise[:, None]
    if seen is None:
        total = (scaled.T @ model.weight)[None]
    elif len(seen) < latent:  # the smaller intermediate
        total = (scaled.T * seen[:, None]) @ model.weight
    else:
        total = (seen @ outer(scaled, model.weight).flatten(1)).view(len(seen), latent, latent)
    if model.weight_cov is not None:
        shares = (1 if seen is None else seen) / model.noise[None]
        shares = shares if len(model.weight_cov) == width else shares.sum(1, keepdim=True)
        total += (shares @ model.weight_cov.flatten(1)).view_as(total)
    total.diagonal(dim1=1, dim2=2).add_(1)
    return total


def posterior(x: Tensor, model: Parameters, has_gaps: bool) -> Posterior:
    root = torch.linalg.cholesky_ex(precision(model, (~x.isnan()).to(x.dtype) if has_gaps else None)).L
    pull = (x - model.mean).nan_to_num_() @ (model.weight / model.noise[:, None])
    mean = torch.cholesky_solve(pull[..., None], root)[..., 0] if has_gaps else torch.cholesky_solve(pull.T, root[0]).T
    return Posterior(mean, inverse_of_root(root), -log_det_of_root(root))


def log_likelihood(x: Tensor, model: Parameters, z: Posterior) -> Tensor:
    """log p(x) = log p(x | z) + log p(z) - log p(z | x) at the posterior mean, where nothing cancels."""
    residual = torch.addmm(x - model.mean, z.mean, model.weight.T, alpha=-1)
    by_cell = torch.addcdiv(model.noise.log() + LOG_2PI, residual.square_(), model.noise)
    return -0.5 * (by_cell.masked_fill_(x.isnan(), 0).sum(1) + z.mean.square().sum(1) - z.log_det)


@dataclass
class Expected(Statistics):
    """Posterior expectations, summed for each column over the rows where it is observed.

    `seen`, `z` and `zz` have one entry for all columns while no cell is missing.
    """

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
        if x.is_cpu:
            parts = (cls._of_group(x[index], model, has_gaps) for index, has_gaps in groups(x, model.weight.shape[1]))
        else:  # picking out the complete rows would wait for the host
            parts = (cls._of_group(rows, model, True) for rows in x.split(_rows_at_once(*model.weight.shape)))
        return sum(parts, next(parts))

    @classmethod
    def _of_group(cls, x: Tensor, model: Parameters, has_gaps: bool) -> Self:
        z, filled = posterior(x, model, has_gaps), x.nan_to_num()
        all_z, all_zz = z.mean.sum(0), z.mean.T @ z.mean + len(x) * z.cov.mean(0)
        by_column = x.new_full((1,), len(x)), all_z[None], all_zz[None]
        if has_gaps:
            seen, second = (~x.isnan()).to(x.dtype).T, torch.baddbmm(z.cov, z.mean[:, :, None], z.mean[:, None])
            by_column = seen.sum(1), seen @ z.mean, (seen @ second.flatten(1)).view(len(seen), *all_zz.shape)
        with_x = filled.sum(0), filled.square().sum(0), filled.T @ z.mean
        totals = len(x) * z.log_det.mean(), log_likelihood(x, model, z).sum()
        return cls(len(x), by_column[0], *with_x, *by_column[1:], all_z, all_zz, *totals)

    @classmethod
    def of_covariance(cls, data: Covariance, model: Parameters) -> Self:
        """The same for complete rows, from their mean and covariance alone."""
        n, root = data.rows, torch.linalg.cholesky_ex(precision(model)[0]).L
        scaled, offset, log_det = model.weight / model.noise[:, None], data.mean - model.mean, -log_det_of_root(root)
        gain = torch.cholesky_solve(scaled.T, root).T
        z, cross = offset @ gain, data.times(gain)
        z_squares = gain.T @ cross
        zz = n * (inverse_of_root(root) + z_squares + outer(z, z))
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

    def moved(self, shift: Tensor, matrix: Tensor) -> Self:
        """The expectations of z' = (z - shift) @ matrix."""

        def second(zz: Tensor, z: Tensor, count: Tensor | int) -> Tensor:
            return matrix.T @ (zz - outer(z, shift) - outer(shift, z) + count * outer(shift, shift)) @ matrix

        return replace(
            self,
            xz=self.xz.addr(self.x, -shift) @ matrix,
            z=self.z.addr(self.seen, -shift) @ matrix,
            zz=second(self.zz, self.z, self.seen[:, None, None]),
            all_z=(self.all_z - self.rows * shift) @ matrix,
            all_zz=second(self.all_zz, self.all_z, self.rows),
            log_det=self.log_det + 2 * self.rows * torch.linalg.slogdet(matrix).logabsdet,
        )


def maximize(expected: Expected, isotropic: bool, floor: float) -> Parameters:
    """Regress each column on z. Then fold z's own mean and covariance into mu and W, which speeds EM up."""
    seen = expected.seen[:, None]
    x, z = expected.x / expected.seen, expected.z / seen
    cross = expected.xz / seen - x[:, None] * z
    weight = each_times(inverse_and_log_det(expected.zz / seen[..., None] - outer(z, z))[0], cross)
    noise = expected.xx / expected.seen - x.square() - (weight * cross).sum(1)
    if isotropic:
        noise = ((noise * expected.seen).mean() / expected.seen.mean()).expand_as(noise)
    center = expected.all_z / expected.rows
    spread = torch.linalg.cholesky_ex(expected.all_zz / expected.rows - outer(center, center)).L
    return Parameters(x + (weight * (center - z)).sum(1), weight @ spread, noise.clamp(min=floor))


def ppca(data: Covariance, values: Tensor, vectors: Tensor, floor: float) -> tuple[Parameters, Tensor]:
    """W = U (Lambda - sigma^2)^(1/2), with sigma^2 the mean of the other eigenvalues; and its log-likelihood a row."""
    others, rest = len(vectors) - len(values), (data.variance.sum() - values.sum()).clamp(min=0)
    noise = (rest / others if others else values[-1] / 2).clamp(min=floor)  # with k = d, any less than Lambda fits
    variances = values.maximum(noise)
    terms = len(vectors) * LOG_2PI + (variances.log() + values / variances).sum() + others * noise.log() + rest / noise
    return Parameters(data.mean, vectors * (variances - noise).sqrt(), noise.expand_as(data.mean)), -0.5 * terms


def canonical_axes(model: Parameters) -> Tensor:
    """The orthogonal Q that makes (W Q)' D^-1 (W Q) diagonal and falling, with each largest weight positive."""
    axes = torch.linalg.eigh((model.weight.T / model.noise) @ model.weight).eigenvectors.flip(1)
    return axes * signs_of_largest(model.weight @ axes)


def signs_of_largest(columns: Tensor) -> Tensor:
    return 1 - 2 * (columns.gather(0, columns.abs().argmax(0, keepdim=True))[0] < 0).to(columns.dtype)
