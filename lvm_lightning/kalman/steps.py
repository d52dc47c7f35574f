"""The steps of several series, with their regressors, as the filter takes them."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lvm_lightning.data.statistics import logarithms
from lvm_lightning.kalman.inference import KalmanSmoother, Surroundings
from lvm_lightning.kalman.system import System

_SHARE_STEPS = 20_000


class Coefficients(NamedTuple):
    """B = mean + cov_sqrt e, with e ~ N(0, I)."""

    mean: Tensor  # (columns, regressors)
    cov_sqrt: Tensor  # (columns, regressors, columns * regressors)


class Steps(NamedTuple):
    """Series that lie end to end."""

    x: Tensor  # (steps, columns)
    lengths: list[int]
    design: Tensor  # (steps, regressors), u
    entry: Tensor | None = None  # each step's place on the first axis of the matrices that vary

    @classmethod
    def of(cls, x: Tensor, lengths: list[int]) -> "Steps":
        """Return steps without regressors, for a system whose varying matrices have an entry for each."""
        return cls(x, lengths, x[:, :0], torch.arange(len(x), device=x.device))

    def take(self, at: Tensor | slice, lengths: list[int]) -> "Steps":
        return Steps(self.x[at], lengths, self.design[at], None if self.entry is None else self.entry[at])

    def posterior(
        self,
        system: System,
        coefficients: Coefficients | None = None,
        start: Tensor | None = None,
        around: Surroundings | None = None,
    ) -> KalmanSmoother:
        """Filter x less the regressors' part. `start` is the effect of e on each series' initial state."""
        system = system.at(self.entry)
        if coefficients is None or not self.design.shape[1]:
            return KalmanSmoother(system, self.x, self.lengths, around=around)
        effects = -torch.einsum("tp,dpq->tdq", self.design, coefficients.cov_sqrt)
        return KalmanSmoother(system, self.x - self.design @ coefficients.mean.T, self.lengths, effects, start, around)

    def places(self) -> Tensor:
        """Return each step's place in its series, on the CPU."""
        sizes = torch.tensor(self.lengths)
        return torch.arange(len(self.x)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)

    def sizes(self) -> Tensor:
        """Return the length of each step's series, on the CPU."""
        return torch.tensor(self.lengths).repeat_interleave(torch.tensor(self.lengths))

    def numbered(self, before: Tensor | None = None) -> "Steps":
        """Give each step the entry of its place in its series, after that many steps `before` each."""
        entry = self.places() + (0 if before is None else before.cpu().repeat_interleave(torch.tensor(self.lengths)))
        return self._replace(entry=entry.to(self.x.device))

    def column(self, j: int) -> "Steps":
        return self._replace(x=self.x[:, j, None])

    def on_scale(self, log_range: Tensor) -> "Steps":
        """Take the logarithms of the columns that have a range for one."""
        return self._replace(x=logarithms.of(self.x, log_range)) if (log_range[0] < log_range[1]).any() else self

    def where(self, kept: Tensor) -> "Steps":
        """Return the steps that a mask keeps, which must be at the start or the end of each series."""
        lengths = [int(own.sum()) for own in kept.split(self.lengths) if own.any()]
        return self.take(kept.to(self.x.device), lengths)

    def shares(self) -> list["Steps"]:
        """Split into runs of whole series. These do not depend on the number of processes, and so nor does rounding."""
        count = min(len(self.lengths), max(2, len(self.x) // _SHARE_STEPS))
        runs = [run.tolist() for run in torch.tensor(self.lengths).tensor_split(count)]
        return [
            self.take(slice(stop - sum(run), stop), run)
            for run, stop in zip(runs, accumulate(map(sum, runs)), strict=True)
        ]

    def latest(self, most: int) -> "Steps":
        """Return the ends of the longest series, with about `most` steps in all."""
        stops = torch.tensor(self.lengths).cumsum(0).tolist()
        pieces: list[Tensor] = []
        for length, stop in sorted(zip(self.lengths, stops, strict=True), key=lambda pair: -pair[0]):
            if sum(map(len, pieces)) < most:
                pieces.append(torch.arange(stop - min(length, most), stop, device=self.x.device))
        return self.take(torch.cat(pieces), list(map(len, pieces)))
