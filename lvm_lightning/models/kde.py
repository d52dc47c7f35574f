"""Kernel density estimation, the mixtures' baseline."""

import math
from collections.abc import Iterator
from typing import Literal

import scipy.optimize
import torch
from pydantic import PositiveFloat
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError
from lvm_lightning.functional.copies import joined
from lvm_lightning.functional.densities import LOG_2PI
from lvm_lightning.functional.sampling import thin
from lvm_lightning.nn.standardizer import Standardizer
from lvm_lightning.training.whole import WholeDataModule

_JUDGED_ROWS = 1000
_RANGE = (1e-3, 5.0)  # of a bandwidth chosen by leave-one-out


class KDEModule(WholeDataModule):
    """Kernel density estimation: p(x) is the mean of Gaussians that are centred on the training rows.

    Where a training row has a gap, its Gaussian is as wide there as the whole column.

    Parameters
    ----------
    bandwidth : float or {"leave_one_out", "scott", "silverman"}
        The Gaussians' width as a multiple of each column's standard deviation, or the rule that chooses it.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = KDEModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.sample(3).shape
    torch.Size([3, 6])
    """

    exhibits = ("density",)
    name = "kde"
    title = "Kernel density estimate"
    needs = Needs(logarithms=True)
    _has_few_factors = False
    _scored_training_rows = 5000

    points: Tensor  # standardized

    @checked
    def __init__(
        self, *, bandwidth: Literal["leave_one_out", "scott", "silverman"] | PositiveFloat = "leave_one_out"
    ) -> None:
        super().__init__()
        self.save_hyperparameters()

    def _build(self) -> None:
        self.standardizer = Standardizer(self.schema)
        self.register_buffer("points", torch.zeros(0, dtype=torch.float64))

    def _fit(self, rows: Tensor) -> None:
        self.standardizer.measure(rows)
        self.points, (n, d), rule = self.standardizer(rows), rows.shape, self.hparams["bandwidth"]
        # A row's copies are left out with it: beside them, the narrowest kernel would always win.
        kinds = rows.nan_to_num(math.inf).unique(dim=0, return_inverse=True)[1]
        if not kinds.any():
            raise InputError("All rows are the same, so there is no spread to estimate; one row (1 sample) is too few.")
        if (
            self._units is not None
            and (units := joined([kinds.cpu().numpy(), self._units])) is not None
            and units.any()
        ):
            kinds = torch.from_numpy(units).to(kinds)  # and so are the other rows of its unit
        # Only a kernel as wide as its distance would reach a wild cell, so its row has no say.
        is_wild = self.schema.is_wild(rows).any(1)
        judged = thin((is_wild.all() | ~is_wild).nonzero()[:, 0], _JUDGED_ROWS)

        def left_out(log_width: float) -> float:
            total, blocks = rows.new_zeros(()), self._log_kernels(self.points[judged], math.exp(log_width))
            for own, block in zip(kinds[judged].split(self._block_rows()), blocks, strict=True):
                copies = own[:, None] == kinds
                total += (_log_sum(block.masked_fill_(copies, -math.inf)) - (n - copies.sum(1)).double().log()).sum()
            return total.item() / len(judged)

        width = {"scott": self._scott(), "silverman": (n * (d + 2) / 4) ** (-1 / (d + 4))}.get(rule, rule)
        if rule == "leave_one_out":
            limits, options = tuple(map(math.log, _RANGE)), {"xatol": 1e-3}
            width = math.exp(scipy.optimize.minimize_scalar(lambda w: -left_out(w), bounds=limits, options=options).x)
            width = self._scott() if width < 1.01 * _RANGE[0] else width
        score = left_out(math.log(width)) + self.standardizer.log_jacobian(rows[judged]).mean().item()
        self.fit_statistics, self.converged = {"bandwidth": width, "leave_one_out/log_likelihood": score}, True

    def _scott(self) -> float:
        return len(self.points) ** (-1 / (self.schema.width + 4))

    def _choices(self) -> list[str]:
        gave_way = self.hparams["bandwidth"] == "leave_one_out" and self.fit_statistics["bandwidth"] == self._scott()
        return ["tied values favour a kernel of no width, so Scott's rule sets it (bandwidth=scott)"] * gave_way

    def _held_data(self) -> str:
        return "the training rows"

    def _block_rows(self) -> int:
        return max(16, (2**18 if self.points.is_cpu else 2**25) // len(self.points))

    def _kernels(self, width: float) -> tuple[Tensor, Tensor]:
        """Return the kernels' means and variances, each (training rows, d)."""
        return self.points.nan_to_num(), self.points.isnan().double() + width**2

    def _log_kernels(self, x: Tensor, width: float) -> Iterator[Tensor]:
        """Yield log N(observed cells; each kernel) for blocks of rows. It is linear in (seen, x, x^2)."""
        mean, variance = self._kernels(width)
        constant = -0.5 * (mean.square() / variance + variance.log() + LOG_2PI)
        coefficients = torch.cat([constant, mean / variance, -0.5 / variance], 1)
        for part in x.split(self._block_rows()):
            yield torch.cat([~part.isnan(), part.nan_to_num(), part.nan_to_num().square()], 1) @ coefficients.T

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return the log density of each row's observed cells."""
        blocks = self._log_kernels(self.standardizer(x), self.fit_statistics["bandwidth"])
        return torch.cat(list(map(_log_sum, blocks))) - math.log(len(self.points)) + self.standardizer.log_jacobian(x)

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation."""
        mean, variance = self._kernels(width := self.fit_statistics["bandwidth"])
        moments = torch.cat([mean, variance + mean.square()], 1)
        blocks = self._log_kernels(self.standardizer(x), width)
        first, second = torch.cat([block.softmax(1) @ moments for block in blocks]).chunk(2, 1)
        return self.standardizer.filled(x, first, second - first.square())

    def _draw_gaps(self, x: Tensor) -> Tensor:
        mean, variance = self._kernels(width := self.fit_statistics["bandwidth"])
        chosen = torch.cat(
            [block.softmax(1).multinomial(1)[:, 0] for block in self._log_kernels(self.standardizer(x), width)]
        )
        return self.standardizer.undo(torch.normal(mean[chosen], variance[chosen].sqrt()))

    def sample(self, n: int) -> Tensor:
        mean, variance = self._kernels(self.fit_statistics["bandwidth"])
        chosen = torch.randint(len(mean), (n,), device=mean.device)
        return self.standardizer.undo(torch.normal(mean[chosen], variance[chosen].sqrt()))


def _log_sum(block: Tensor) -> Tensor:
    """Return each row's logsumexp, working in place and avoiding denormal numbers, which are slow."""
    top = block.amax(1)
    return block.sub_(top[:, None]).div_(math.log(2)).clamp_(min=-300).exp2_().sum(1).log() + top
