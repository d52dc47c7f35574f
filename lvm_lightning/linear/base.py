"""What the linear models with a likelihood share: x | z ~ N(W z + mu, D), z ~ N(0, I)."""

import copy
from typing import Any, ClassVar

from torch import Tensor

from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.linear import em_steps, factor_gibbs
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.parts import standardizing


def with_known_parameters(model: Any) -> Any:
    """Return a model with the same point estimates, which spends nothing on the parameters' uncertainty."""
    other = copy.copy(model)
    other._modules = model._modules | {"uncertainty": ParameterPosterior(model._isotropic)}
    return other


def scales_by_column(model: Any) -> bool:
    """Say whether each column is measured by its own standard deviation, and not all by one."""
    return not model._isotropic or standardizing.differ(model.hparams["standardize"], model.gaussian.unit)


def choices_of_units(model: Any) -> list[str]:
    return standardizing.choices(model.hparams["standardize"], model.gaussian.unit) if model._isotropic else []


def turn_to_principal_axes(model: Any) -> None:
    model.gaussian.rotate(em_steps.canonical_axes(model.gaussian.get()))
    if model._isotropic and model.gaussian.noise[0] <= 2 * model._noise_floor:
        model.notes.append(
            "The components explain the data exactly, so the noise is at its floor and the likelihood is "
            "arbitrary; lower latent_dim."
        )


def sample_size_for(given: int | None, width: int, usual: int) -> int:
    """With `latent_dim` given, the sample need only hold a small table, and show whether a large one is wide."""
    return usual if given is None else min(usual, max(factor_gibbs.MOST_ROWS // 2 + 1, 2 * width))


class LinearModule(PassModule):
    """It holds the parameters as `gaussian`, and what is unknown about them as `uncertainty`.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions. None takes as many as parallel analysis finds, and at least one.
    standardize : bool or "auto"
        Whether each column is measured by its own standard deviation. "auto" does that unless the columns are of like
        scale, as pixels or a spectrum's channels are.
    parameter_uncertainty : bool
        Whether standard deviations and multiple imputations include the uncertainty of the fitted parameters. False
        takes them as known, as the textbook's formulas do.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.
    """

    report_sections: ClassVar[tuple[str, ...]] = ("weights",)
    gaussian: LinearGaussian
    uncertainty: ParameterPosterior
    latent_title = "components"
    _isotropic = True  # D = sigma^2 I
    _noise_floor = 1e-12  # in squared units
    _is_confirmatory = False

    @property
    def latent_dim(self) -> int:
        return self.gaussian.weight.shape[1]

    def _build(self) -> None:
        self.gaussian, self.uncertainty = LinearGaussian(self.schema), ParameterPosterior(self._isotropic)

    def _sample_size(self, width: int) -> int:
        return sample_size_for(self.hparams["latent_dim"], width, super()._sample_size(width))

    def _finish(self) -> None:
        turn_to_principal_axes(self)

    def _choices(self) -> list[str]:
        return choices_of_units(self)

    # Its answers

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return log N(x; mu, W W' + D) of each row's observed cells: (n, d) -> (n,)."""
        return self.gaussian.log_prob(x)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of p(z | x) and its root mean squared error, each (n, latent)."""
        return self.uncertainty.scores(self.gaussian, x, self._is_confirmatory)

    def forward(self, x: Tensor) -> Tensor:
        """Return each row's latent mean."""
        return with_known_parameters(self).embed(x)[0]

    def decode(self, z: Tensor) -> Tensor:
        """Return the expected row W z + mu at each latent point: (n, latent) -> (n, d)."""
        return self.gaussian.decode(z)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(with_known_parameters(self).embed(x)[0])

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation."""
        return self.uncertainty.impute(self.gaussian, x)

    def sample_latent(self, n: int) -> Tensor:
        return self.gaussian.sample_latent(n)

    def sample(self, n: int) -> Tensor:
        return self.gaussian.sample(n)

    # Its multiple imputations

    _with_known_parameters = with_known_parameters

    @property
    def _refits(self) -> bool:
        """Where there are no draws of the parameters, a bootstrap is better than their first-order term."""
        return self.hparams.get("parameter_uncertainty", True) and not self.uncertainty.has_draws

    def _chosen_options(self) -> dict[str, Any]:
        units = {"standardize": scales_by_column(self)} if "standardize" in self.hparams else {}
        return {"latent_dim": self.latent_dim} | units

    @property
    def _draws_its_parameters(self) -> bool:
        """Whether each call of `_draw_gaps` draws the parameters too."""
        return not (self.uncertainty.is_known or self._refits)

    def _draw_gaps(self, x: Tensor) -> Tensor:
        """Return the rows with their gaps drawn jointly, given their observed cells."""
        return (self.uncertainty.drawn(self.gaussian) if self._draws_its_parameters else self.gaussian).draw_gaps(x)
