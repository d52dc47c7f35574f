"""Factor analysis, and what a psychometrician asks of it."""

import math
from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.splits.parts import SAMPLE_ROWS, Part
from lvm_lightning.data.text import listed
from lvm_lightning.functional import factor_fit, linear, rotations, threads
from lvm_lightning.functional.densities import LOG_2PI
from lvm_lightning.functional.factor_search import best_maxima, best_start_with_gaps
from lvm_lightning.functional.moments import LARGEST_SIDE, Covariance, Moments, is_wide
from lvm_lightning.models.linear import LinearEM, LinearVerbs

Rotation = Literal["varimax", "promax", "oblimin"] | None


class FactorModel(LinearVerbs):
    """D is diagonal. However it was fitted, the solution is rotated, checked and tested alike."""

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
        """Standardized and rotated: (columns, factors). For oblique factors, the pattern."""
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
        self.gaussian.turn(torch.diag(1 - 2 * (self._unrotated().sum(0) < 0).double()))
        loadings = self._unrotated()
        if self.hparams["rotation"] and torch.linalg.svdvals(loadings)[-1] < 1e-4:
            self.notes.append("A factor has no loadings, so the solution is not rotated; lower latent_dim.")
        elif self.hparams["rotation"]:
            self.gaussian.axes = rotations.rotate(loadings.cpu(), self.hparams["rotation"]).to(loadings)
        self._note_if_undetermined()
        if heywood := self._heywood_cases():
            self.notes.append(
                f"Heywood case: the uniqueness runs to 0 for {self._named(heywood)}. Too many factors, or columns "
                "that nearly repeat each other, are the usual causes."
            )

    def _note_if_undetermined(self, unseen_pairs: int = 0) -> None:
        width, factors = self.gaussian.weight.shape
        if factor_fit.degrees_of_freedom(width, factors, unseen_pairs) < 0:
            self.notes.append(
                f"{factors} factors are more than {width} columns can determine, so other loadings would fit as well; "
                "lower latent_dim."
            )

    def _heywood_cases(self) -> list[int]:
        """A small uniqueness may be true. It is a Heywood case if a factor has become that column."""
        model = self.gaussian.get()
        own_share = (model.weight @ torch.linalg.inv(linear.precision(model)[0]) * model.weight).sum(1) / model.noise
        at_floor = model.noise <= 2 * self._noise_floor
        return (at_floor | ((self.uniquenesses < 0.005) & (own_share > 0.98))).nonzero()[:, 0].tolist()

    def _named(self, columns: list[int]) -> str:
        names = self.schema.value_names
        return listed([repr(names[j]) for j in columns])

    def _review(self, train: Part) -> None:
        gaussian, moments, self._moments = self.gaussian, self._moments, None
        n, (width, factors) = train.size, gaussian.weight.shape
        if moments is None or moments.has_gaps or not self.converged:
            fitted = sum(float(self.log_likelihood(rows).sum()) for rows in train.blocks()) / n
        else:
            fitted = self.history["train/log_likelihood"][-1]
        unseen = 0 if moments is not None and not moments.has_gaps else self._unseen_pairs(train)
        self._note_if_undetermined(unseen)
        dof = factor_fit.degrees_of_freedom(width, factors, unseen)
        free = width * (width + 3) // 2 - unseen - max(0, dof)
        self.fit_statistics = {"dof": dof, "bic": free * math.log(n) - 2 * n * fitted}
        if not is_wide(train.rows.flatten(1)):
            self._test_fit(train, moments or self._moments_of(train.blocks()), fitted, unseen)

    def _unseen_pairs(self, train: Part) -> int:
        """The number of pairs of columns that no row has both of. A note names them."""
        if self.schema.width > LARGEST_SIDE:
            return 0
        apart = torch.ones(self.schema.width, self.schema.width, dtype=torch.bool).triu_(1)
        for rows in (part for block in train.blocks() for part in block.split(8192)):
            seen = (~rows.flatten(1).isnan()).float()
            if not apart.logical_and_(seen.T @ seen == 0).any():
                return 0
        count, pair = int(apart.sum()), divmod(int(apart.byte().argmax()), self.schema.width)
        self.notes.append(
            f"{count:,} pair(s) of columns are never observed together, the first being {self._named(list(pair))}. "
            "Their correlations follow from the model alone, and the degrees of freedom leave them out."
        )
        return count

    def _moments_of(self, blocks: Iterable[Tensor]) -> Moments:
        center, parts = self.gaussian.center, (part for block in blocks for part in block.split(8192))
        each = (Moments.of(self.schema.flatten(x.to(center.device), torch.float64), center, False) for x in parts)
        return reduce(add, each)

    def _test_fit(self, train: Part, moments: Moments, fitted: float, unseen_pairs: int) -> None:
        """Against the best of all Gaussians, in standardized units."""
        gaussian, rows, n = self.gaussian, train.rows, train.size
        complete = self._moments_of([rows[~rows.flatten(1).sum(1).isnan()]]) if moments.has_gaps else moments
        covariance = Covariance(complete, gaussian.center, gaussian.unit).matrix
        assert covariance is not None
        if complete.rows > len(covariance) and (collinear := factor_fit.collinear_columns(covariance)):
            self.notes.append(
                f"These columns are exactly collinear: {self._named(collinear)}. The likelihood then has no maximum "
                "and the fit no test; leave one of them out."
            )
            return
        if self.fit_statistics["dof"] <= 0 or n <= len(covariance) or not (moments.variance > 0).all():
            return
        if moments.has_gaps and train.stream is not None:
            self.notes.append("With gaps the chi-square needs all rows in memory, so a streamed fit has none.")
            return
        if moments.has_gaps:
            implied = gaussian.get().covariance()
            saturated = factor_fit.saturated_log_likelihood(gaussian.standardize(rows), gaussian.mean, implied)
        else:
            saturated = -0.5 * float(covariance.logdet() + len(covariance) * (LOG_2PI + 1))
        if saturated is None:
            self.notes.append("There are too many gaps to estimate the full covariance, so the fit has no chi-square.")
            return
        shares = moments.seen / n
        unrelated = -0.5 * float(shares @ ((moments.variance / gaussian.unit.square()).log() + LOG_2PI + 1))
        fitted += float(shares @ gaussian.unit.log())
        width, factors = gaussian.weight.shape
        self.fit_statistics |= factor_fit.fit_indices(n, width, factors, unseen_pairs, fitted, saturated, unrelated)


class FactorAnalysisModule(FactorModel, LinearEM):
    """x ~ N(mu, W W' + D) by maximum likelihood, on all observed cells. docs/linear.md describes the options."""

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
        self.save_hyperparameters(logger=False)

    def _covariance(self, moments: Moments) -> Covariance:
        self._moments = moments
        return super()._covariance(moments)

    def _sample_size(self, width: int) -> int:
        """With gaps, the starts are compared on the sample."""
        return max(super()._sample_size(width), min(SAMPLE_ROWS, 500_000 // width))

    def _start(self, data: Covariance, size: int) -> None:
        super()._start(data, size)
        first, floor = self.gaussian.get(), self._noise_floor
        with threads.only("none" if first.weight.numel() < 2000 else "torch"):
            if self._state["has_gaps"]:
                self.gaussian.set(best_start_with_gaps(self.gaussian.standardize(self._sample), data, first, floor))
            else:
                self.gaussian.set(best_maxima(data, first, floor)[0])
