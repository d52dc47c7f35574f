"""Kernel density estimation, the mixtures' baseline."""

import math
from collections.abc import Iterator
from typing import Literal

import scipy.optimize
import torch
from pydantic import PositiveFloat
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.baselines.kernel_regression import Donors
from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.core.training.all_rows import AllRows
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.statistics.copies import joined
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.errors import InputError
from lvm_lightning.parts.standardizer import Standardizer

_JUDGED_ROWS = 1000
_TURNS = 10  # in which a row's cells are hidden, to calibrate the imputations
_RANGE = (1e-3, 5.0)  # of a bandwidth chosen by leave-one-out


class KDEModule(PassModule):
    """Kernel density estimation: p(x) is the mean of Gaussians that are centred on the training rows.

    Where a training row has a gap, its Gaussian is as wide there as the whole column. A gap is imputed by kernel
    regression, from the rows that have that cell.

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

    report_sections = ("density",)
    name = "kde"
    title = "Kernel density estimate"
    needs = Needs(logarithms=True, all_rows=True)
    _has_few_factors = False
    scored_training_rows = 5000

    points: Tensor  # standardized
    calibration: Tensor  # of the imputations' errors

    @checked
    def __init__(
        self, *, bandwidth: Literal["leave_one_out", "scott", "silverman"] | PositiveFloat = "leave_one_out"
    ) -> None:
        super().__init__()
        self.save_hyperparameters()

    def _build(self) -> None:
        self.standardizer = Standardizer(self.schema)
        for name in ("points", "calibration"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def _new_inference(self) -> Inference:
        return AllRows(self)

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
        self._calibrate(judged, kinds)

    def _scott(self) -> float:
        return len(self.points) ** (-1 / (self.schema.width + 4))

    def _choices(self) -> list[str]:
        if self.hparams["bandwidth"] == "leave_one_out" and self.fit_statistics["bandwidth"] == self._scott():
            return ["tied values favour a kernel of no width, so Scott's rule sets it (bandwidth=scott)"]
        return []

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

    def _donors(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield blocks of standardized rows as the kernels' log weights, and the rows' gaps."""
        blocks = self._log_kernels(x, self.fit_statistics["bandwidth"])
        return zip(blocks, x.isnan().split(self._block_rows()), strict=True)

    def _calibrate(self, judged: Tensor, kinds: Tensor) -> None:
        """Hide cells of the judged rows in turn, and impute them from the rows of other kinds."""
        turns, columns = min(self.schema.width, _TURNS), torch.arange(self.schema.width, device=kinds.device)
        repeats = min(turns, max(1, _JUDGED_ROWS // len(judged)))
        rows = judged.repeat_interleave(repeats)
        is_hidden = (torch.arange(len(rows), device=kinds.device)[:, None] + columns) % turns == 0
        blocks, parts = self._donors(self.points[rows].masked_fill(is_hidden, torch.nan)), []
        for own, (block, gaps) in zip(kinds[rows].split(self._block_rows()), blocks, strict=True):
            parts.append(Donors.of(block.masked_fill_(own[:, None] == kinds, -math.inf), self.points, gaps))
        donors = Donors(*map(torch.cat, zip(*parts, strict=True)))
        self.calibration = donors.calibration(self.points[rows].where(is_hidden, torch.nan))

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled by kernel regression, and each cell's standard deviation."""
        blocks = self._donors(self.standardizer(x))
        if not len(self.calibration):  # a stored model without one answers with its density's conditional
            mean, variance = self._kernels(self.fit_statistics["bandwidth"])
            moments = torch.cat([mean, variance + mean.square()], 1)
            first, second = torch.cat([block.softmax(1) @ moments for block, _ in blocks]).chunk(2, 1)
            return self.standardizer.filled(x, first, second - first.square())
        parts = (Donors.of(block, self.points, gaps) for block, gaps in blocks)
        donors = Donors(*map(torch.cat, zip(*parts, strict=True)))
        return self.standardizer.filled(x, donors.mean, donors.squared_error(self.calibration))

    def _draw_gaps(self, x: Tensor) -> Tensor:
        blocks = self._donors(self.standardizer(x))
        if not len(self.calibration):
            return self._drawn_from(torch.cat([block.softmax(1).multinomial(1)[:, 0] for block, _ in blocks]))
        parts = (
            Donors.of(block, self.points, gaps).draw(block, self.points, gaps, self.calibration)
            for block, gaps in blocks
        )
        return self.standardizer.undo(torch.cat(list(parts)))

    def sample(self, n: int) -> Tensor:
        return self._drawn_from(torch.randint(len(self.points), (n,), device=self.points.device))

    def _drawn_from(self, chosen: Tensor) -> Tensor:
        mean, variance = self._kernels(self.fit_statistics["bandwidth"])
        return self.standardizer.undo(torch.normal(mean[chosen], variance[chosen].sqrt()))


def _log_sum(block: Tensor) -> Tensor:
    """Return each row's logsumexp, working in place and avoiding denormal numbers, which are slow."""
    top = block.detach().amax(1)
    return block.sub_(top[:, None]).div_(math.log(2)).clamp_(min=-300).exp2_().sum(1).log() + top
