"""Factor analysis by maximum likelihood, and the rotated solution that is reported."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.numerics import threads
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.errors import InputError
from lvm_lightning.linear import diagnostics, em_steps, rotations
from lvm_lightning.linear.base import LinearDensity
from lvm_lightning.linear.factor_fit import degrees_of_freedom
from lvm_lightning.linear.factor_search import best_maxima, best_start_with_gaps
from lvm_lightning.linear.item_factors import ItemFactors
from lvm_lightning.linear.moments import Covariance, Moments
from lvm_lightning.linear.pattern import Pattern
from lvm_lightning.linear.quadrature import OrdinalEM

Rotation = Literal["varimax", "promax", "oblimin", "oblimin_kaiser"] | None
ColumnsByFactor = Annotated[dict[str, Annotated[list[str], Field(min_length=1)]], Field(min_length=1)] | None


class FactorModel(LinearDensity):
    """The solution of a model with diagonal noise, which is rotated and tested alike however it was fitted.

    Parameters
    ----------
    rotation : {"varimax", "promax", "oblimin", "oblimin_kaiser"} or None
        The rotation to simple structure. Varimax is orthogonal, and the others let the factors correlate. The last is
        oblimin with Kaiser's normalisation.
    """

    needs = Needs(ordinal=True, logarithms=True)
    exhibits = ("factors", "item_curves")
    _latent_title = "factors"
    _isotropic = False
    _noise_floor = 1e-6
    _moments: Moments | None = None  # of the training rows, between the fit and its review
    _pattern: Pattern | None = None  # of a confirmatory model

    @property
    def _mask(self) -> Tensor | None:
        return None if self._pattern is None else self._pattern.mask

    def _scales(self) -> Tensor:
        """Return each factor's items as (columns, factors): 1, or -1 for a reversed one.

        Without a pattern, an item belongs to the factor on which it loads highest.
        """
        sizes = self.loadings.abs()
        belongs = sizes == sizes.amax(1, keepdim=True) if self._mask is None else self._mask.to(sizes)
        return belongs * self.loadings.sign()

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        size = super()._choose_size(sample, n_rows)
        while self.hparams["latent_dim"] is None and size > 1 and degrees_of_freedom(self.schema.width, size) < 0:
            size -= 1
        return size

    def _implied_variance(self) -> Tensor:
        return self.gaussian.weight.square().sum(1) + self.gaussian.noise

    def _unrotated(self) -> Tensor:
        return self.gaussian.weight / self._implied_variance().sqrt()[:, None]

    @property
    def loadings(self) -> Tensor:
        """The standardized and rotated loadings (columns, factors); for oblique factors, the pattern."""
        loadings = rotations.pattern(self._unrotated(), self.gaussian.axes)
        return loadings if self._mask is None else loadings.where(self._mask.to(loadings) > 0, 0)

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
        diagnostics.note_if_undetermined(self)
        diagnostics.note_heywood_cases(self)

    def _review(self, train: Part) -> None:
        if isinstance(self.gaussian, ItemFactors):
            return diagnostics.assess_ordinal_fit(self, train)
        moments, self._moments = self._moments, None
        diagnostics.assess_fit(self, train, moments)


class FactorAnalysisModule(FactorModel, OrdinalEM):
    """Factor analysis: z ~ N(0, I) and x | z ~ N(W z + mu, D), with D diagonal.

    EM maximizes the likelihood of all observed cells, under x ~ N(mu, W W' + D). With w_j a row of W,

        E-step  z | x ~ N(V W' D^-1 (x - mu), V), where V = (I + W' D^-1 W)^-1 over a row's observed cells
        M-step  w_j = Cov(z)^-1 Cov(z, x_j), and D_j = Var(x_j) - w_j' Cov(z, x_j)

    The M-step is parameter-expanded and accelerated. The likelihood has local maxima, so EM starts from the best that
    a search from many starts finds (functional/factor_search.py). An ordinal column has P(x_j > k | z) =
    sigmoid(w_j' z + d_jk) instead. The likelihood is then found on a grid of z, for up to three factors.

    Parameters
    ----------
    pattern : dict of str to list of str, or None
        For a confirmatory model, each factor's name with the columns that load on it. All other loadings are 0, the
        factors correlate, and columns that it does not name are left out. An array's columns are x0, x1 and so on.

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
        pattern: ColumnsByFactor = None,
        parameter_uncertainty: bool = True,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        if pattern is not None:
            if rotation or latent_dim not in (None, len(pattern)):
                raise InputError(f"pattern fixes the factors; leave {'rotation' if rotation else 'latent_dim'} out.")
            # A confirmatory model is a hypothesis about these columns as they are.
            named = tuple(name for own in pattern.values() for name in own)
            self.needs = replace(self.needs, columns=named, logarithms=False)

    def _latent_names(self) -> list[str]:
        return list(self.hparams["pattern"] or super()._latent_names())

    def _build(self) -> None:
        super()._build()
        if self.hparams["pattern"] is not None:
            if isinstance(self.gaussian, ItemFactors):
                raise InputError(
                    "pattern takes real columns only; leave it out, or do not declare the columns ordinal."
                )
            self._pattern = Pattern(self.hparams["pattern"], self.gaussian, self._noise_floor)
            for name in ("weight_std", "loadings_std", "factor_correlation_std"):  # empty until the fit is reviewed
                self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        return super()._choose_size(sample, n_rows) if self._mask is None else self._mask.shape[1]

    def _trial(self) -> em_steps.Parameters:
        return super()._trial() if self._pattern is None else self._pattern.parameters(self._state.trial)

    def _step(self, expected: em_steps.Expected) -> tuple[Tensor, Tensor]:
        return super()._step(expected) if self._pattern is None else self._pattern.step(expected, self._state.trial)

    def _finish(self) -> None:
        if self._pattern is None:
            return super()._finish()
        self._pattern.flip(1 - 2 * (self.loadings.sum(0) < 0).double())
        diagnostics.note_heywood_cases(self)
        if torch.linalg.eigvalsh(self.factor_correlation)[0] < 1e-3:
            self.notes.append(
                "The factors correlate all but perfectly, so the data do not tell them apart; merge some."
            )

    def _review(self, train: Part) -> None:
        moments = self._moments
        super()._review(train)
        if self._pattern is None:
            return
        if errors := self._pattern.standard_errors(train.blocks(), moments, self.uniquenesses < 1e-4):
            self.weight_std, self.loadings_std, self.factor_correlation_std = errors
        else:
            self.notes.append(
                "These data do not determine all loadings, so there are no standard errors. A factor of two columns "
                "that is unrelated to the others is a usual cause."
            )

    def _start(self, data: Covariance, size: int) -> None:
        if self._pattern is not None:
            return self._pattern.start(data)
        super()._start(data, size)
        first, floor = self.gaussian.get(), self._noise_floor
        with threads.only("none" if first.weight.numel() < 2000 else "torch"):
            if self._state.has_gaps:
                self.gaussian.set(best_start_with_gaps(self.gaussian.standardize(self._sample), data, first, floor))
            else:
                self.gaussian.set(best_maxima(data, first, floor)[0])

    def _maximize(self, expected: em_steps.Expected) -> em_steps.Parameters:
        return em_steps.m_step(expected, isotropic=False, floor=self._noise_floor)

    def _covariance(self, moments: Moments) -> Covariance:
        self._moments = moments
        return super()._covariance(moments)

    def _sample_size(self, width: int) -> int:
        """With gaps, the starts are compared on the sample."""
        return max(super()._sample_size(width), min(SAMPLE_ROWS, 500_000 // width))
