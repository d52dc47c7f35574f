"""Factor analysis by maximum likelihood, and the rotated solution that is reported."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.functional import linear, rotations, threads
from lvm_lightning.functional.factor_search import best_maxima, best_start_with_gaps
from lvm_lightning.functional.moments import Covariance, Moments
from lvm_lightning.models.diagnostics import factors
from lvm_lightning.models.linear import LinearDensity, LinearEM

Rotation = Literal["varimax", "promax", "oblimin"] | None


class FactorModel(LinearDensity):
    """The solution of a model with diagonal noise, which is rotated and tested alike however it was fitted.

    Parameters
    ----------
    rotation : {"varimax", "promax", "oblimin"} or None
        The rotation to simple structure. Varimax is orthogonal, and the other two let the factors correlate.
    """

    exhibits = ("factors",)
    _latent_title = "factors"
    _isotropic = False
    _noise_floor = 1e-6
    _moments: Moments | None = None  # of the training rows, between the fit and its review

    def _implied_variance(self) -> Tensor:
        return self.gaussian.weight.square().sum(1) + self.gaussian.noise

    def _unrotated(self) -> Tensor:
        return self.gaussian.weight / self._implied_variance().sqrt()[:, None]

    @property
    def loadings(self) -> Tensor:
        """The standardized and rotated loadings (columns, factors); for oblique factors, the pattern."""
        return rotations.pattern(self._unrotated(), self.gaussian.axes)

    @property
    def uniquenesses(self) -> Tensor:
        return self.gaussian.noise / self._implied_variance()

    @property
    def factor_correlation(self) -> Tensor:
        return self.gaussian.axes.T @ self.gaussian.axes

    @property
    def explained_variance_ratio(self) -> Tensor:
        """Each factor's share of the standardized columns' variance."""
        return rotations.variance_by_factor(self._unrotated(), self.gaussian.axes) / self.schema.width

    def _finish(self) -> None:
        super()._finish()
        self.gaussian.rotate(torch.diag(1 - 2 * (self._unrotated().sum(0) < 0).double()))
        loadings = self._unrotated()
        if self.hparams["rotation"] and torch.linalg.svdvals(loadings)[-1] < 1e-4:
            self.notes.append("A factor has no loadings, so the solution is not rotated; lower latent_dim.")
        elif self.hparams["rotation"]:
            self.gaussian.axes = rotations.rotate(loadings.cpu(), self.hparams["rotation"]).to(loadings)
        factors.note_if_undetermined(self)
        factors.note_heywood_cases(self)

    def _review(self, train: Part) -> None:
        moments, self._moments = self._moments, None
        factors.assess_fit(self, train, moments)


class FactorAnalysisModule(FactorModel, LinearEM):
    """Factor analysis: z ~ N(0, I) and x | z ~ N(W z + mu, D), with D diagonal.

    EM maximizes the likelihood of all observed cells, under x ~ N(mu, W W' + D). With w_j a row of W,

        E-step  z | x ~ N(V W' D^-1 (x - mu), V), where V = (I + W' D^-1 W)^-1 over a row's observed cells
        M-step  w_j = Cov(z)^-1 Cov(z, x_j), and D_j = Var(x_j) - w_j' Cov(z, x_j)

    The M-step is parameter-expanded and accelerated. The likelihood has local maxima, so EM starts from the best that
    a search from many starts finds (functional/factor_search.py).

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = FactorAnalysisModule(latent_dim=2, rotation="varimax")
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.loadings.shape
    torch.Size([6, 2])
    """

    name = "fa"
    title = "Factor analysis"

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        rotation: Rotation = None,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()

    def _start(self, data: Covariance, size: int) -> None:
        super()._start(data, size)
        first, floor = self.gaussian.get(), self._noise_floor
        with threads.only("none" if first.weight.numel() < 2000 else "torch"):
            if self._state.has_gaps:
                self.gaussian.set(best_start_with_gaps(self.gaussian.standardize(self._sample), data, first, floor))
            else:
                self.gaussian.set(best_maxima(data, first, floor)[0])

    def _maximize(self, expected: linear.Expected) -> linear.Parameters:
        return linear.m_step(expected, isotropic=False, floor=self._noise_floor)

    def _covariance(self, moments: Moments) -> Covariance:
        self._moments = moments
        return super()._covariance(moments)

    def _sample_size(self, width: int) -> int:
        """With gaps, the starts are compared on the sample."""
        return max(super()._sample_size(width), min(SAMPLE_ROWS, 500_000 // width))
