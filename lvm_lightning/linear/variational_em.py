"""The passes of Bayesian PCA."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lvm_lightning.core.training.passes import Iteration, has_levelled_off
from lvm_lightning.linear import em_steps, variational_pca
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.gaussian_em import GaussianEM, LinearState
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.moments import Moments, SampleCovariance
from lvm_lightning.linear.sites import ExpectedAtSites, Sites
from lvm_lightning.linear.variational_pca import Layout, Update

_FIRST_SIZE, _LARGEST_SIZE = 64, 256  # components, where their number is not given
_SORTING_STEPS = 12  # until then a view's own factor may still be spread over several weak components
_ROUNDING = 1e-13  # of the largest eigenvalue


@dataclass
class RelevanceState(LinearState):
    relevance: Tensor = field(default_factory=lambda: torch.empty(0))  # 1 / E[alpha], as in variational_pca.py
    capped: int | None = None  # the first number of components, if the data would have allowed more
    varies: Tensor | None = None  # whether each column does, if some are constant


class VariationalEM(GaussianEM):
    """Its M-step updates a posterior of W and mu, and drops the components that are not relevant."""

    state_type = RelevanceState
    state: RelevanceState

    def _unit(self, variance: Tensor, sample: Tensor, size: int | None) -> Tensor:
        self.state.varies = None if (variance > 0).all() else variance > 0
        return super()._unit(variance, sample, None)

    def _observe(self, n_rows: int, seen: Tensor) -> None:
        """It has a posterior of its own. That takes z to be independent of W and mu, which leaves its scores' error."""
        self.model.uncertainty.observe(seen)

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        return self._capped(self.model.hparams["latent_dim"] or _FIRST_SIZE, n_rows)

    def _capped(self, size: int, n_rows: int) -> int:
        self.state.capped = size if size < min(self.model.schema.width - 1, n_rows - 2) else None
        return max(1, min(size, self.model.schema.width - 1, n_rows - 2))

    def _start(self, data: SampleCovariance, size: int) -> None:
        values, vectors = data.principal(size)
        while self._may_grow(data, values):
            values, vectors = data.principal(self._capped(2 * len(values), data.rows))
        # Components that span all the rows would leave no noise, and a new row off that span no density.
        left_over = data.variance.sum() - values.cumsum(0)
        size = max(1, int((left_over > _ROUNDING * values[0]).sum()))
        model = em_steps.ppca(data, values[:size], vectors[:, :size], floor=1e-8)[0]
        self._set(model)
        self.state.relevance = model.weight.square().mean(0) + model.noise[0] / data.rows
        if (views := self._layout().views) is not None:
            self.state.relevance = self.state.relevance.repeat(len(views), 1)

    def _layout(self) -> Layout:
        if (views := self.model.view_members) is None:
            return Layout(self.model._isotropic)
        return Layout(False, views.to(self.gaussian.center), weighs_costs=len(self.model._curve()) >= _SORTING_STEPS)

    def _set(self, model: Parameters, expected: Expected | None = None) -> None:
        self.gaussian.set(model)

    def _bound(self, new: Update, expected: Expected) -> float:
        return float(new.elbo)

    def _may_grow(self, data: SampleCovariance, values: Tensor) -> bool:
        """Say whether the last eigenvalue is still above the spectrum that noise of the others' mean would have."""
        if (
            self.model.hparams["latent_dim"]
            or self.model.schema.is_image
            or self.model.view_members is not None  # each column's own covariance costs the cube of the size
            or not 0 < (self.state.capped or 0) < _LARGEST_SIZE
        ):
            return False
        others = self.model.schema.width - len(values)
        noise = (data.variance.sum() - values.sum()) / others
        return bool(values[-1] > 2 * noise * (1 + (others / (data.rows - len(values))) ** 0.5) ** 2)

    def m_step(self, statistics: Expected) -> Iteration:
        size = self.model.latent_dim
        new = variational_pca.update_of_varying(
            self.state.varies,
            statistics,
            self._trial(),
            self.state.relevance,
            self.model._priors,
            self._layout(),
        )
        self._set(new.model, statistics)
        self.gaussian.mean_var, self.state.relevance = new.mean_var, new.relevance
        elbo = self._bound(new, statistics) / statistics.rows - self.state.jacobian
        self.model.fit_statistics = {"n_components": self.model.latent_dim, "elbo": elbo}
        highest = torch.atleast_2d(new.relevance).amax(0)  # among the views
        relevance = {f"relevance/z{j + 1}": value for j, value in enumerate(highest.tolist())}
        return Iteration(elbo, relevance, size == self.model.latent_dim and self._has_converged(elbo))

    def _has_converged(self, elbo: float) -> bool:
        """With views the bound creeps up for hundreds of iterations after the factors have been sorted out."""
        if self.model.view_members is None:
            return has_levelled_off([*self.model._curve(), elbo], self.model.tol)
        return has_levelled_off(
            [*self.model._curve()[_SORTING_STEPS:], elbo], 100 * self.model.schema.width * self.model.tol
        )


class SiteEM(VariationalEM):
    """It fits views of counts or 0/1 answers, through the Gaussian cells that stand in for theirs (sites.py)."""

    @property
    def _sites(self) -> Sites:
        part: ItemFactors = self.model.gaussian
        counts = part.real.new_tensor(part.counts)
        return Sites(part.ordinal, counts, part.shapes.log() if len(part.shapes) else part.center.new_ones(len(counts)))

    def _layout(self) -> Layout:
        is_known = torch.zeros_like(self.gaussian.center, dtype=torch.bool).index_fill_(0, self._sites.at, True)
        return super()._layout()._replace(is_known=is_known)

    def start(self, rows: Tensor) -> None:
        super().start(rows)
        self.gaussian.center[self._sites.at.cpu()] = 0

    def statistics(self, batch: Tensor) -> Moments | Expected:
        if not self.state.has_gaps:
            return super().statistics(self._sites.as_numbers(batch.double()))
        part, rows = self.model.gaussian, self.gaussian.standardizer(batch)
        return self._sites.e_step(rows, self._trial(), part.mean_var if len(part.mean_var) else 0 * part.mean)

    def _unit(self, variance: Tensor, sample: Tensor, size: int | None) -> Tensor:
        self.state.has_gaps = True  # no covariance is sufficient, so each iteration is a pass
        return super()._unit(variance, sample, size).index_fill(0, self._sites.at, 1)

    def _trial(self) -> Parameters:
        part: ItemFactors = self.model.gaussian
        mean = part.mean.index_copy(0, part.ordinal, part.intercepts[:, 0])
        return part.get()._replace(mean=mean, noise=part.noise.index_fill(0, self._sites.at, 1))

    def _set(self, model: Parameters, expected: Expected | None = None) -> None:
        part, log_shapes = self.model.gaussian, self._sites.log_shapes
        log_shapes = expected.log_shapes(log_shapes) if isinstance(expected, ExpectedAtSites) else log_shapes
        part.set_items(
            part.items_of(model.weight, model.mean[part.ordinal, None], model.mean, model.noise, None, log_shapes.exp())
        )
        part.weight_cov = model.mean[:0] if model.weight_cov is None else model.weight_cov

    def _bound(self, new: Update, expected: Expected) -> float:
        return float(new.elbo + expected.log_likelihood)
