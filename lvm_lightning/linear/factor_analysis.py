"""Factor analysis by maximum likelihood, and the rotated solution that is reported."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.errors import InputError
from lvm_lightning.linear import diagnostics, item_fit
from lvm_lightning.linear.base import LinearModule
from lvm_lightning.linear.factor_em import FactorEM, PatternEM
from lvm_lightning.linear.item_factors import ItemFactors, factors_for
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.linear.pattern import Pattern
from lvm_lightning.linear.quadrature import Quadrature
from lvm_lightning.linear.solution import FactorSolution, Rotation
from lvm_lightning.parts.likelihoods import likelihood_named

ColumnsByFactor = Annotated[dict[str, Annotated[list[str], Field(min_length=1)]], Field(min_length=1)] | None


class FactorAnalysisModule(LinearModule, described_by=(FactorSolution,)):
    """Factor analysis: z ~ N(0, I) and x | z ~ N(W z + mu, D), with D diagonal.

    EM maximizes the likelihood of all observed cells, under x ~ N(mu, W W' + D). With w_j a row of W,

        E-step  z | x ~ N(V W' D^-1 (x - mu), V), where V = (I + W' D^-1 W)^-1 over a row's observed cells
        M-step  w_j = Cov(z)^-1 Cov(z, x_j), and D_j = Var(x_j) - w_j' Cov(z, x_j)

    The M-step is parameter-expanded and accelerated. The likelihood has local maxima, so EM starts from the best that
    a search from many starts finds (factor_search.py). An ordinal column has P(x_j > k | z) =
    sigmoid(w_j' z + d_jk) instead. Columns that are declared counts or categories have their own likelihoods too.
    z is then integrated out by quadrature.

    Parameters
    ----------
    pattern : dict of str to list of str, or None
        For a confirmatory model, each factor's name with the columns that load on it. All other loadings are 0, the
        factors correlate, and columns that it does not name are left out. An array's columns are x0, x1 and so on.
    orthogonal : bool
        Whether a pattern's factors are uncorrelated. With one that all columns load on, that is a bifactor model.
    likelihood : str
        That of the numbers: "gaussian"; "student_t", which resists outliers; "poisson" or "negative_binomial" for a
        table of counts, whose means are exp(W z + mu); or the name of your own.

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
    needs = Needs(ordinal=True, declared=True, logarithms=True)
    report_sections = ("factors", "item_curves")
    latent_title = "factors"
    _isotropic = False
    _noise_floor = 1e-6
    inference: FactorEM | Quadrature

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        rotation: Rotation = None,
        pattern: ColumnsByFactor = None,
        orthogonal: bool = False,
        likelihood: str = "gaussian",
        parameter_uncertainty: bool = True,
        max_iter: PositiveInt = 2000,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._kind, self._is_confirmatory = likelihood_named(likelihood, ("real", "count")), pattern is not None
        self._pattern: Pattern | None = None
        if self._kind.support == "count":
            self.needs = Needs(counts=True)
        if orthogonal and pattern is None:
            raise InputError(
                "orthogonal applies only beside a pattern; leave it out, as rotation decides that without one."
            )
        if pattern is not None:
            if likelihood != "gaussian":
                raise InputError(f"pattern takes its numbers as Gaussian; leave it or likelihood={likelihood} out.")
            if rotation or latent_dim not in (None, len(pattern)):
                raise InputError(f"pattern fixes the factors; leave {'rotation' if rotation else 'latent_dim'} out.")
            # A confirmatory model is a hypothesis about these columns as they are.
            named = tuple(name for own in pattern.values() for name in own)
            self.needs = replace(self.needs, columns=named, logarithms=False)

    @property
    def latent_names(self) -> list[str]:
        return list(self.hparams["pattern"] or ())

    @property
    def solution(self) -> FactorSolution:
        return FactorSolution(
            self.gaussian, None if self._pattern is None else self._pattern.mask, self.hparams["orthogonal"]
        )

    @property
    def loadings(self) -> Tensor:
        """The standardized and rotated loadings (columns, factors); for oblique factors, the pattern."""
        return self.solution.loadings

    def _build(self) -> None:
        self.gaussian, self.uncertainty = factors_for(self.schema, self._kind), ParameterPosterior(isotropic=False)
        if self.hparams["pattern"] is not None:
            if isinstance(self.gaussian, ItemFactors) and self.gaussian.unordered:
                raise InputError(
                    f"pattern takes no unordered categories, such as {self.schema.quoted(self.gaussian.unordered)}; "
                    "declare them ordinal, or leave them out."
                )
            self._pattern = Pattern(
                self.hparams["pattern"], self.gaussian, self._noise_floor, self.hparams["orthogonal"]
            )
            if isinstance(self.gaussian, ItemFactors):
                self.gaussian.tiers = self._pattern.tiers()
            for name in ("weight_std", "loadings_std", "factor_correlation_std"):  # empty until the fit is reviewed
                self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _new_inference(self) -> Inference:
        if isinstance(self.gaussian, ItemFactors):
            return Quadrature(self, self._pattern)
        return FactorEM(self) if self._pattern is None else PatternEM(self, self._pattern)

    def _finish(self) -> None:
        if self._pattern is None:
            return diagnostics.finish_exploratory(self)
        self._pattern.flip(1 - 2 * (self.loadings.sum(0) < 0).double())
        diagnostics.note_heywood_cases(self)
        if torch.linalg.eigvalsh(self.solution.factor_correlation)[0] < 1e-3:
            self.notes.append(
                "The factors correlate all but perfectly, so the data do not tell them apart; merge some."
            )

    def _review(self, train: Part) -> None:
        diagnostics.review(self, train, moments := self.inference.moments)
        if self._pattern is None:
            return
        if isinstance(self.inference, Quadrature):
            errors = self._review_items(train, self.inference)
        else:
            errors = self._pattern.standard_errors(train.blocks(), moments, self.solution.uniquenesses < 1e-4)
        if errors:
            self.weight_std, self.loadings_std, self.factor_correlation_std = errors
        else:
            self.notes.append(
                "These data do not determine all loadings, so there are no standard errors. A factor of two columns "
                "that is unrelated to the others is a usual cause."
            )

    def _review_items(self, train: Part, inference: Quadrature) -> list[Tensor] | None:
        """Test the fit, and return the standard errors."""
        fitted = inference.coordinates, inference.state.ascent.point.to(self.device), train
        if self.schema.width > item_fit.MOST_TESTED_COLUMNS:
            self.notes.append(f"The fit of over {item_fit.MOST_TESTED_COLUMNS} ordinal columns has no chi-square test.")
        else:
            self.fit_statistics |= item_fit.tested(*fitted)
        return item_fit.standard_errors(*fitted)

    def _sample_size(self, width: int) -> int:
        """With gaps, the starts are compared on the sample."""
        return max(super()._sample_size(width), min(SAMPLE_ROWS, 500_000 // width))
