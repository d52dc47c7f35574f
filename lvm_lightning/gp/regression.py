"""A Gaussian process for numeric targets, with its mean function and its noise."""

import math
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lvm_lightning.core.numerics import linalg
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.statistics.copies import distinct_rows
from lvm_lightning.errors import DivergedError
from lvm_lightning.gp import exact, sparse, ties
from lvm_lightning.gp.coregionalization import Coregionalization
from lvm_lightning.gp.kernel_syntax import Combination, Given, Term
from lvm_lightning.gp.link import Linked, intercepts_of
from lvm_lightning.gp.process import GaussianProcess
from lvm_lightning.gp.sparse import Cells, Projection
from lvm_lightning.parts.inputs import Inputs
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood

Mean = Literal["zero", "constant", "linear"]

NOISE_FLOOR = 1e-12  # of the prior variance, for each 100 rows: about what a Cholesky factor can resolve
_UNIT_OF_LOGITS = 2.0
_ROUGH_TOL = 0.03  # nats, which is close enough to accept or reject a proposal by


class _Factors(NamedTuple):
    """The function at some points has this mean, and the covariance K - removed removed' + added added'."""

    mean: Tensor
    removed: Tensor
    added: Tensor


class Regression(GaussianProcess):
    """y follows from mean(x) + f(x) by a likelihood. With several targets, a cell's last coordinate says which."""

    known_noise: Tensor  # variances
    gap_variance: Tensor  # (cells, inputs that have gaps), of the standardized inputs
    seen: Tensor  # (training rows, targets), where there are several
    kept_row: Tensor  # for each training cell, its place in x, which it shares with its copies

    def __init__(
        self,
        schema: Schema,
        kernel: Term | Combination,
        ard: bool,
        mean: Mean,
        noise: Given | None,
        kind: type[Likelihood] = Gaussian,
        inputs: Inputs | None = None,
    ) -> None:
        targets = [target if kind is Gaussian else target.robust for target in schema.targets]
        scales = schema.log_scales or [(target.center, target.scale) for target in targets]
        has_levels = kind.support in ("binary", "ordinal")
        centers, self.units = zip(*[(0.0, _UNIT_OF_LOGITS)] if has_levels else scales, strict=True)
        variances = [unit**2 + (mean == "zero") * center**2 for center, unit in zip(centers, self.units, strict=True)]
        super().__init__(inputs or Inputs(schema), kernel, ard, variances[0])
        self.mean, self.kind, self.is_gaussian, self.has_noise = mean, kind, kind is Gaussian, kind.support == "real"
        support = schema.targets[0].support
        self.levels = support.levels if has_levels and support else ()
        self.offsets = [0.0 if mean == "zero" else center for center in centers]
        self.unit = math.exp(sum(map(math.log, self.units)) / len(targets)) if self.has_noise else 1.0
        add, names = self.hyperparameters.add, [target.name for target in schema.targets]
        if self.has_noise:
            starts = [0.1 * unit**2 for unit in self.units]
            self.noise = add("noise", "noise_variance", noise, starts, names if len(names) > 1 else None)
        gappy = [schema.columns[j].name for j in schema.gappy]
        self.gap_noise = (
            add("noise", "gap_share", Given((0.2,), True, 2.0), [0.2] * len(gappy), gappy) if gappy else None
        )
        self.of_likelihood = [
            add("noise", name, None, [start], least=kind.least.get(name, 0)) for name, start in kind.starts.items()
        ]
        between = [f"{low:g} to {high:g}" for low, high in zip(self.levels, self.levels[2:], strict=False)]
        self.threshold_gaps = add("noise", "threshold_gap", None, [1.5] * len(between), between) if between else None
        self.coupling = Coregionalization(self.hyperparameters, names, variances) if len(names) > 1 else None
        self.covariance.add_weights()
        for name in ("known_noise", "gap_variance"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_buffer("kept_row", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("seen", torch.zeros(0, dtype=torch.bool))
        self._last_sites: dict[int, sparse.SparsePosterior] = {}

    def cells(self, x: Tensor, y: Tensor, known_noise: Tensor, gap_variance: Tensor) -> Cells:
        """Return the observed cells of rows with the coordinates x and the targets y (n, targets)."""
        y = y - y.new_tensor(self.offsets) if self.has_noise else y
        if self.coupling is None:
            return Cells(x, y, known_noise, gap_variance)
        by_cell = (part.repeat_interleave(y.shape[1], 0) for part in (known_noise, gap_variance))
        return Cells(self._for_each_target(x), y.reshape(-1, 1), *by_cell).take(~y.isnan().flatten())

    def _for_each_target(self, x: Tensor) -> Tensor:
        if (count := len(self.units)) == 1:
            return x
        return torch.cat([x.repeat_interleave(count, 0), torch.arange(count).to(x).repeat(len(x))[:, None]], 1)

    def _own(self, by_target: Tensor, x: Tensor) -> Tensor:
        """Pick each cell's entry from one for each target."""
        return by_target if self.coupling is None else by_target[x[:, -1].long()]

    def hold(self, cells: Cells, counts_copies: bool = True) -> None:
        """Copies agree without noise, so they would take a learned noise variance to 0. They can count once."""
        self.kept_row, self._last_sites = torch.arange(len(cells.y), device=cells.y.device), {}
        if not counts_copies and self.is_gaussian and self.noise.learned and not cells.known_noise.any():
            kept, self.kept_row = distinct_rows(cells.x, cells.y[:, 0])
            cells = cells.take(kept)
        self.x, self.y, self.known_noise, self.gap_variance = cells._replace(y=cells.y[:, 0])
        self.forget()

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Hold complete rows of one target."""
        self.hold(self.cells(self.inputs(x), y[:, None], torch.zeros_like(y), y.new_zeros(len(y), 0)))

    def _held(self, rows: Any = slice(None)) -> Cells:
        return Cells(self.x, self.y[:, None], self.known_noise, self.gap_variance).take(rows)

    def between(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if self.coupling is None:
            return self.covariance.between(values, a, b)
        coupling = self.coupling.matrix(values)[a[:, -1].long()][:, b[:, -1].long()]
        return coupling * self.covariance.between(values, a[:, :-1], b[:, :-1])

    def diagonal(self, values: Tensor, a: Tensor) -> Tensor:
        if self.coupling is None:
            return self.covariance.diagonal(values, a)
        return self._own(self.coupling.matrix(values).diagonal(), a) * self.covariance.diagonal(values, a[:, :-1])

    def basis(self, a: Tensor) -> Tensor:
        scale = self.inputs.scale[self.inputs.owner]
        linear = a[:, : len(scale)] / scale if self.mean == "linear" else a[:, :0]
        basis = torch.cat([a.new_ones(len(a), int(self.mean != "zero")), linear], 1)
        if self.coupling is None:
            return basis
        return linalg.outer(self._own(a.new_tensor(self.units).diag(), a), basis).flatten(1)

    def _floor(self, values: Tensor, x: Tensor) -> Tensor:
        """Return the least noise variance of each target."""
        squares = x.new_tensor(self.units).square()
        share = (self.diagonal(values, x) / self._own(squares, x)).mean().clamp(min=1e-12)
        return NOISE_FLOOR * max(1, len(x) / 100) * share * squares

    def _noise(self, values: Tensor, cells: Cells) -> Tensor:
        """Return each cell's noise variance. Its gaps' variances add to that, at rates that are learned."""
        noise = cells.known_noise + (self._own(values[self.noise.at], cells.x) if self.has_noise else 0)
        if self.gap_noise is None:
            return noise
        return noise + self._own(cells.x.new_tensor(self.units), cells.x).square() * (
            cells.gap_variance @ values[self.gap_noise.at]
        )

    def _sparse_floor(self, values: Tensor) -> Tensor:
        return values.new_tensor(self.units).square() * 1e-8  # the bound divides its jitter by the noise

    def likelihood(self, values: Tensor, cells: Cells) -> Likelihood:
        if not self.has_noise:
            return self.with_noise(
                values, values[:0] if self.gap_noise is None else self._noise(values, cells)[:, None]
            )
        floor = self._own(self._sparse_floor(values), cells.x)
        return self.with_noise(values, self._noise(values, cells).maximum(floor)[:, None])

    def with_noise(self, values: Tensor, noise: Tensor) -> Likelihood:
        """For a likelihood without noise, `noise` is what gaps add to the variance of f, or else empty."""
        parameters = {slot.name: values[slot.at.start] for slot in self.of_likelihood}
        if self.has_noise:
            return self.kind(noise_variance=noise, **parameters)
        if self.kind.support == "ordinal":
            parameters["intercepts"] = intercepts_of(
                values[self.threshold_gaps.at if self.threshold_gaps else slice(0)]
            )
        likelihood = self.kind(**parameters)
        return Linked(
            likelihood.widened(noise) if len(noise) else likelihood, self.offsets[0], self.level_values(values)
        )

    def level_values(self, like: Tensor) -> Tensor | None:
        return like.new_tensor(self.levels) if self.levels else None

    def _diagonal(self, values: Tensor, cells: Cells) -> Tensor:
        floor = self._own(self._floor(values, cells.x), cells.x)
        return self.diagonal(values, cells.x) + torch.maximum(self._noise(values, cells), floor)

    def log_marginal_likelihood(self, theta: Tensor, rows: Any = slice(None)) -> Tensor:
        values, cells = self.hyperparameters(theta), self._held(rows)
        if not self.is_gaussian:
            return self._variational_bound(values, cells)
        function = exact.log_marginal_likelihood(cells.y[:, 0], self.basis(cells.x.detach()))
        return exact.with_kernel_gradient(function, self._block(cells.x), values, self._diagonal(values, cells))

    def log_evidences(self, thetas: Tensor) -> Tensor:
        cells = self._held()
        if not self.is_gaussian:
            fits = (self._variational_fit(self.hyperparameters(theta), cells, _ROUGH_TOL) for theta in thetas)
            return thetas.new_tensor([-math.inf if fitted is None else fitted.bound for fitted in fits])

        def matrix(theta: Tensor) -> Tensor:
            values = self.hyperparameters(theta)
            return self.between(values, self.x, self.x).diagonal_scatter(self._diagonal(values, cells))

        try:
            matrices = torch.vmap(matrix, chunk_size=1 + 2**21 // self.x.numel())(thetas)
        except RuntimeError:  # a user's kernel may branch on its values
            matrices = torch.stack([matrix(theta) for theta in thetas])
        return exact.log_evidences(matrices.to(self.y), self.y, self.basis(self.x))

    def _variational_fit(self, values: Tensor, cells: Cells, tol: float) -> sparse.BoundedPosterior | None:
        """Fit with every cell as an inducing input, from the sites of the last gradient. None says that this failed."""
        fit = sparse.PosteriorSearch(Projection(self, values, cells.x), False, self._last_sites.get(len(cells.x)), tol)
        try:
            return sparse.run_on(cells, fit)
        except DivergedError:
            return None

    def _variational_bound(self, values: Tensor, cells: Cells) -> Tensor:
        """Return that fit's bound, with its gradient."""
        n = len(cells.x)
        if (fitted := self._variational_fit(values.detach(), cells._replace(x=cells.x.detach()), 1e-7 * n)) is None:
            return values.new_tensor(-math.inf)  # the search has gone too far, and backs away
        posterior, bound, _ = fitted
        self._last_sites[n], moving = posterior, Projection(self, values, cells.x)
        stand_in = sparse.stand_in_by_rows(posterior, moving, cells)
        stand_in = stand_in + sparse.stand_in_for_divergence(posterior, moving)
        return bound + (stand_in - stand_in.detach())

    @cached_property
    def posterior(self) -> tuple[exact.Solved, Tensor]:
        """The factorization, and the least noise variance of each target that it took: the floor, and any jitter."""
        with torch.inference_mode(False):
            values = self.hyperparameters()
            build = partial(exact.lower_triangle, self._block(self.x), values, self._diagonal(values, self._held()))
            solved, jitter = exact.solve_with_jitter(build, self.y, self.basis(self.x))
            return solved, self._floor(values, self.x) + jitter

    def bound_noise(self) -> bool:
        vector = self.hyperparameters
        if not (self.is_gaussian and vector.weak_priors and self.noise.given is None):
            return False

        def error(rows: Tensor) -> float:
            return float((self.y - exact.leave_one_out(self.posterior[0], self.y)[0])[rows].square().mean())

        target = self._own(torch.arange(len(self.units), device=self.y.device), self.x).expand(len(self.y))
        for j, at in enumerate(range(self.noise.at.start, self.noise.at.stop)):
            if least := ties.least_noise(self.y[target == j], float(vector()[at]), partial(error, target == j)):
                vector.bounds[0, int(vector.source[at]) - 1].clamp_(min=math.log(least / vector.start[at]))
        return bool((vector.theta < vector.bounds[0]).any())

    def least_noise(self) -> Tensor:
        return self._sparse_floor(self.z) if self.is_sparse else self.posterior[1]

    def noise_of(self, cells: Cells) -> Tensor:
        if not self.has_noise:
            return self._noise(self.hyperparameters(), cells)
        return self._noise(self.hyperparameters(), cells).maximum(self._own(self.least_noise(), cells.x))

    def noise_variance(self, known: Tensor | float = 0.0) -> Tensor:
        """Return that of each target, as (targets,), or with known noise (n, 1) as (n, 1)."""
        return torch.maximum(self.hyperparameters()[self.noise.at] + known, self.least_noise())

    def _prior_mean(self, points: Tensor) -> Tensor:
        beta = self.sparse_posterior.mean[0, len(self.z) :] if self.is_sparse else self.posterior[0].beta
        return self.basis(points) @ beta + self.offset(points)

    def offset(self, points: Tensor) -> Tensor | float:
        """Return the centre that was taken from each cell's target. A `Linked` likelihood adds that itself."""
        return self._own(points.new_tensor(self.offsets), points) if self.has_noise else 0.0

    def _factors(self, points: Tensor, with_variance: bool = True) -> _Factors:
        """For an exact process, the mean is h' beta + k' C^-1 (y - H beta), and k' C^-1 k leaves the variance.

        The uncertainty of the mean's coefficients beta adds to that variance.
        """
        if self.is_sparse:
            q = self.sparse_posterior
            features = q.projection.features(points)[0]
            added = torch.cat([q.spread(features)[0], features @ q.mean_effect[0]], 1)
            return _Factors(self.offset(points) + features @ q.mean[0], features[:, : len(self.z)], added)
        solved, cross = self.posterior[0], self.between(self.hyperparameters(), points, self.x)
        mean, nothing = self._prior_mean(points) + cross @ solved.alpha, points[:, :0]
        if not with_variance:
            return _Factors(mean, nothing, nothing)
        removed = exact.explained(solved.cholesky, cross)
        return _Factors(mean, removed, exact.mean_effect(solved, self.basis(points), removed.T))

    def moments(self, x: Tensor, with_variance: bool = True) -> tuple[Tensor, Tensor]:
        """Return the functions' posterior means (n, targets) and each row's covariance (n, targets, targets)."""
        values, count, means, covariances = self.hyperparameters(), len(self.units), [], []
        for part in self._chunks(x):
            mean, *factors = self._factors(self._for_each_target(part), with_variance)
            removed, added = (factor.reshape(len(part), count, factor.shape[1]) for factor in factors)
            prior = self.covariance.diagonal(values, part)[:, None, None]
            if self.coupling is None:
                left, more = prior - removed.square().sum(2, keepdim=True), added.square().sum(2, keepdim=True)
            else:
                left, more = prior * self.coupling.matrix(values) - removed @ removed.mT, added @ added.mT
            means.append(mean.view(-1, count))
            covariances.append(left.diagonal_scatter(left.diagonal(dim1=1, dim2=2).clamp(min=0), dim1=1, dim2=2) + more)
        return torch.cat(means), torch.cat(covariances)

    def means(self, x: Tensor) -> Tensor:
        """Return the `moments`' means alone. All targets share a row's kernel values."""
        if self.coupling is None:
            return self.moments(x, with_variance=False)[0]
        values, count = self.hyperparameters(), len(self.units)
        if self.is_sparse:
            q = self.sparse_posterior
            held, alpha = self.z, q.projection.unwhitened(q.mean[:1, : len(self.z)])[0]
        else:
            held, alpha = self.x, self.posterior[0].alpha
        weights = alpha[:, None] * self.coupling.matrix(values)[held[:, -1].long()]
        return torch.cat(
            [
                self._prior_mean(self._for_each_target(part)).view(-1, count)
                + self.covariance.between(values, part, held[:, :-1]) @ weights
                for part in self._chunks(x)
            ]
        )

    def joint(self, coordinates: Tensor, prior: bool = False) -> tuple[Tensor, Tensor]:
        """Return the mean and covariance of the functions at all rows, under the posterior or the prior."""
        values, points = self.hyperparameters(), self._for_each_target(coordinates)
        covariance = self.between(values, points, points)
        covariance = ((covariance + covariance.T) / 2).diagonal_scatter(self.diagonal(values, points))
        if prior:
            return self._prior_mean(points), covariance
        mean, removed, added = self._factors(points)
        covariance -= removed @ removed.T
        covariance.diagonal().clamp_(min=0)
        return mean, covariance.addmm_(added, added.T)

    def leave_one_out(
        self, cells: Cells | None = None, units: np.ndarray | None = None
    ) -> tuple[Cells, Tensor, Tensor]:
        """Return training cells, and the function's mean and variance at each given the others, less any offset.

        An exact process has its cells, and leaves those of equal `units` out together. A sparse one is given some, and
        divides each one's site out of q.
        """
        if cells is None:
            if units is not None:  # copies are held once
                units = units[np.unique(self.kept_row.cpu().numpy(), return_index=True)[1]]
            (mean, variance), cells = exact.leave_one_out(self.posterior[0], self.y, units), self._held()
            variance = (variance - self.noise_of(cells)).clamp(min=0)
            return cells.take(self.kept_row), mean[self.kept_row], variance[self.kept_row]
        parts = [
            sparse.cavity(self.sparse_posterior, chunk) for chunk in self.sparse_posterior.projection.chunks(cells)
        ]
        return cells, *map(torch.cat, zip(*parts, strict=True))  # type: ignore[return-value]
