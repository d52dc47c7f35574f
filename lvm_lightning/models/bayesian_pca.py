"""Bayesian PCA with automatic relevance determination."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.functional import linear, variational_pca
from lvm_lightning.functional.moments import Covariance
from lvm_lightning.models.linear import LinearEM, LinearVerbs

_DEFAULT_MOST = 64


class BayesianPCAModule(LinearVerbs, LinearEM):
    """PPCA with w_i ~ N(0, I / alpha_i), by variational inference. Needless components switch off and are dropped.

    `latent_dim` is the number to start from. The priors apply to centred data in units of its own spread.
    """

    name = "bayesian_pca"
    title = "Bayesian PCA"
    _bound = "elbo"

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        noise: Literal["shared", "column"] = "shared",
        standardize: bool = False,
        prior_shape: PositiveFloat = 1e-3,
        prior_rate: PositiveFloat = 1e-6,
        mean_precision: PositiveFloat = 1e-3,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-6,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters(logger=False)
        self._priors = variational_pca.Priors(prior_shape, prior_rate, mean_precision)
        self._isotropic = noise == "shared"
        self.needs = Needs(keeps_constant_columns=not self._own_scales())

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        size = self.hparams["latent_dim"] or _DEFAULT_MOST
        self._state["capped"] = size if size < min(self.schema.width - 1, n_rows - 2) else None
        return max(1, min(size, self.schema.width - 1, n_rows - 2))

    def _start(self, data: Covariance, size: int) -> None:
        model = linear.ppca(data, *data.principal(size), floor=1e-8)[0]
        self.gaussian.set(model)
        self._state["relevance"] = model.weight.square().mean(0) + model.noise[0] / data.rows

    def _update(self, expected: linear.Expected) -> None:
        size = self.latent_dim
        new = variational_pca.update(expected, self._trial(), self._state["relevance"], self._priors, self._isotropic)
        self.gaussian.set(new.model)
        self.gaussian.mean_var, self._state["relevance"] = new.mean_var, new.relevance
        relevance = {f"relevance/z{j + 1}": value for j, value in enumerate(new.relevance.tolist())}
        self.fit_statistics = {
            "n_components": self.latent_dim,
            "elbo": float(new.elbo) / expected.rows - self._state["jacobian"],
        }
        self._iterated(self.fit_statistics["elbo"], relevance, settled=size == self.latent_dim)

    def _finish(self) -> None:
        self.gaussian.turn(linear.signs_of_largest(self.gaussian.weight).diag())
        if not self.latent_dim:
            self.notes.append("No component stands out from the noise: the columns look independent.")
        elif self.latent_dim == self._state["capped"]:
            self.notes.append(f"All {self.latent_dim} components are in use, and there may be more; raise latent_dim.")
