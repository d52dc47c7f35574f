"""Bayesian PCA with automatic relevance determination."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import Iteration
from lvm_lightning.linear import em_steps, variational_pca
from lvm_lightning.linear.base import LinearModule, scales_by_column
from lvm_lightning.linear.gaussian_em import GaussianEM, LinearState
from lvm_lightning.linear.moments import Covariance
from lvm_lightning.parts import standardizing

_FIRST_SIZE, _LARGEST_SIZE = 64, 256  # components, where their number is not given
_ROUNDING = 1e-13  # of the largest eigenvalue


@dataclass
class RelevanceState(LinearState):
    relevance: Tensor = field(default_factory=lambda: torch.empty(0))  # 1 / E[alpha] of each component
    capped: int | None = None  # the first number of components, if the data would have allowed more
    varies: Tensor | None = None  # whether each column does, if some are constant


class _VariationalEM(GaussianEM):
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

    def _start(self, data: Covariance, size: int) -> None:
        values, vectors = data.principal(size)
        while self._may_grow(data, values):
            values, vectors = data.principal(self._capped(2 * len(values), data.rows))
        # Components that span all the rows would leave no noise, and a new row off that span no density.
        left_over = data.variance.sum() - values.cumsum(0)
        size = max(1, int((left_over > _ROUNDING * values[0]).sum()))
        model = em_steps.ppca(data, values[:size], vectors[:, :size], floor=1e-8)[0]
        self.gaussian.set(model)
        self.state.relevance = model.weight.square().mean(0) + model.noise[0] / data.rows

    def _may_grow(self, data: Covariance, values: Tensor) -> bool:
        """Say whether the last eigenvalue is still above the spectrum that noise of the others' mean would have."""
        if (
            self.model.hparams["latent_dim"]
            or self.model.schema.is_image
            or not 0 < (self.state.capped or 0) < _LARGEST_SIZE
        ):
            return False
        others = self.model.schema.width - len(values)
        noise = (data.variance.sum() - values.sum()) / others
        return bool(values[-1] > 2 * noise * (1 + (others / (data.rows - len(values))) ** 0.5) ** 2)

    def m_step(self, statistics: em_steps.Expected) -> Iteration:
        size = self.model.latent_dim
        new = variational_pca.update_of_varying(
            self.state.varies,
            statistics,
            self._trial(),
            self.state.relevance,
            self.model._priors,
            self.model._isotropic,
        )
        self.gaussian.set(new.model)
        self.gaussian.mean_var, self.state.relevance = new.mean_var, new.relevance
        elbo = float(new.elbo) / statistics.rows - self.state.jacobian
        self.model.fit_statistics = {"n_components": self.model.latent_dim, "elbo": elbo}
        relevance = {f"relevance/z{j + 1}": value for j, value in enumerate(new.relevance.tolist())}
        return Iteration(elbo, relevance, converged=None if size == self.model.latent_dim else False)


class BayesianPCAModule(LinearModule):
    """Bayesian PCA: PPCA with a prior w_i ~ N(0, I / alpha_i) on each column of W, by variational inference.

    Each alpha_i is learned, which is automatic relevance determination: a needless component's alpha_i grows without
    bound, and the component is dropped. The priors apply to centred data in units of its own standard deviation.

    Parameters
    ----------
    latent_dim : int or None
        The number of components to start from. None takes 64, and up to 256 of a table that plainly has more.
    noise : {"shared", "column"}
        Whether the columns share one noise precision. One for each column is Bayesian factor analysis.
    prior_shape : float
        The shape of the Gamma priors on each alpha_i and on the noise precision.
    prior_rate : float
        The rate of those priors.
    mean_precision : float
        The precision of the Gaussian prior on mu.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = BayesianPCAModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.impute(rows)[0].shape
    torch.Size([100, 6])
    """

    name = "bayesian_pca"
    title = "Bayesian PCA"
    report_sections = ("weights", "relevance")
    _objective_name = "elbo"
    inference: _VariationalEM

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        noise: Literal["shared", "column"] = "shared",
        standardize: standardizing.Standardize = "auto",
        prior_shape: PositiveFloat = 1e-3,
        prior_rate: PositiveFloat = 1e-6,
        mean_precision: PositiveFloat = 1e-3,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-6,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._priors = variational_pca.Priors(prior_shape, prior_rate, mean_precision)
        self._isotropic = noise == "shared"
        self.needs = standardizing.needs_of(standardize if self._isotropic else True)

    def _chosen_options(self) -> dict[str, Any]:
        """Its number of components is inferred, and so is uncertain too."""
        return {"standardize": scales_by_column(self)} if self._isotropic else {}

    def _idle_options(self) -> dict[str, str]:
        return (
            {"standardize": "to noise=shared"} if self.hparams["standardize"] is False and not self._isotropic else {}
        )

    def _new_inference(self) -> Inference:
        return _VariationalEM(self)

    def _finish(self) -> None:
        self.gaussian.rotate(em_steps.signs_of_largest(self.gaussian.weight).diag())
        if not self.latent_dim:
            self.notes.append("No component stands out from the noise: the columns look independent.")
        elif self.latent_dim == self.inference.state.capped:
            self.notes.append(f"All {self.latent_dim} components are in use, and there may be more; raise latent_dim.")
