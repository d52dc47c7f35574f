"""EM for factor analysis of Gaussian columns: exploratory, or under a pattern."""

from typing import Any

from torch import Tensor

from lvm_lightning.core.numerics import threads
from lvm_lightning.linear import sizing
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.factor_search import best_maxima, best_start_with_gaps
from lvm_lightning.linear.gaussian_em import GaussianEM
from lvm_lightning.linear.moments import Moments, SampleCovariance
from lvm_lightning.linear.pattern import Pattern


class FactorEM(GaussianEM):
    """The likelihood has local maxima, so it starts from the best that a search from many starts finds."""

    moments: Moments | None = None  # of the training rows, between the fit and its review

    def forget(self) -> None:
        super().forget()
        self.moments = None

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        return sizing.factors_among(self.model.schema, self.model.hparams["latent_dim"], sample, n_rows)

    def _covariance(self, moments: Moments) -> SampleCovariance:
        self.moments = moments
        return super()._covariance(moments)

    def _start(self, data: SampleCovariance, size: int) -> None:
        super()._start(data, size)
        first, floor = self.gaussian.get(), self.model._noise_floor
        with threads.only("none" if first.weight.numel() < 2000 else "torch"):
            if self.state.has_gaps:
                self.gaussian.set(
                    best_start_with_gaps(self.gaussian.standardizer(self.model._sample), data, first, floor)
                )
            else:
                self.gaussian.set(best_maxima(data, first, floor)[0])


class PatternEM(FactorEM):
    """Its `pattern` takes the steps."""

    def __init__(self, model: Any, pattern: Pattern) -> None:
        super().__init__(model)
        self.pattern = pattern

    def _choose_size(self, sample: Tensor, n_rows: int) -> int:
        return self.pattern.mask.shape[1]

    def _start(self, data: SampleCovariance, size: int) -> None:
        self.pattern.start(data)

    def _observe(self, n_rows: int, seen: Tensor) -> None:
        sizing.observe(self.model, n_rows, seen, pattern=self.pattern)

    def _trial(self) -> Parameters:
        return self.pattern.parameters(self.state.trial)

    def _step(self, expected: Expected) -> tuple[Tensor, Tensor]:
        return self.pattern.step(expected, self.state.trial)
