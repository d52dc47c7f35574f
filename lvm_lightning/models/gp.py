"""Exact Gaussian processes."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.functional import laplace, linalg, threads
from lvm_lightning.functional.copies import distinct_rows
from lvm_lightning.functional.lbfgs import Maximum, maximize
from lvm_lightning.functional.memory import require_matrices, require_memory
from lvm_lightning.models.supervised import Classifier, Regressor
from lvm_lightning.nn.gaussian_process import Classification, GaussianProcess, Mean, Regression
from lvm_lightning.nn.gp_starts import other_start, period_candidates
from lvm_lightning.nn.kernel_syntax import Given, parse_kernel, parse_value
from lvm_lightning.training.passes import FitState
from lvm_lightning.training.whole import WholeDataModule

_SEARCHED_ROWS = 400  # the starts are compared on this many rows, and the best goes on with all
_SEARCH_TOL = 1e-5
_PRIOR_SD = 1.5  # of a hyperparameter's logarithm, where the data do not decide it


@dataclass
class SearchState(FitState):
    starts: int = 0
    best: float = -math.inf


class KernelModel(WholeDataModule):
    """Maximizes the marginal likelihood, times any priors, by L-BFGS. Each epoch tries one start."""

    process: GaussianProcess
    _cheaper_model: ClassVar[str]
    _state: SearchState
    _state_type = SearchState
    _objective_name = "log_marginal_likelihood"
    _free_on_resume: ClassVar[tuple[str, ...]] = ()

    def __init__(self, kernel: str, restarts: int, max_iter: int, tol: float) -> None:
        super().__init__()
        self.max_iter, self.tol = max_iter, tol
        self._tree, self.restarts = parse_kernel(kernel), restarts

    def _observe(self, rows: Tensor) -> None:
        """Hand the rows to `process`."""
        raise NotImplementedError

    def _matrices(self) -> float:
        """How many of n x n a fit holds at once."""
        raise NotImplementedError

    def _unit_offset(self) -> float:
        """What the target's unit adds to the log-evidence of a row."""
        return 0.0

    def _can_search(self) -> bool:
        return len(self.process.hyperparameters.theta) > 0

    def _fit(self, rows: Tensor) -> None:
        n, process = len(rows), self.process
        remedy = f"fit a sample of the rows, or use {self._cheaper_model}"
        require_matrices(self._matrices(), n, self.device, f"An exact Gaussian process on {n:,} rows", remedy)
        self._observe(rows)
        n = len(process.y)
        if not self._can_search():
            self._state.done = self.converged = True
            return
        number = self._state.starts
        if not number:
            self._start_periods()
        start = other_start(process, number) if number else torch.zeros_like(process.hyperparameters.theta)
        found = self._climb(start, min(n, _SEARCHED_ROWS), max(self.tol, _SEARCH_TOL))
        # Judged on all rows: what a sample cannot resolve, it takes for noise.
        value = self._objective(found.point, slice(None)).item() if n > _SEARCHED_ROWS else found.value
        self._state.starts = number + 1
        if not number or value > self._state.best + 1e-7:
            process.set_theta(found.point)
            self._state.best = value
        self._log_best(self._state.best)
        if number == self.restarts:
            found = self._climb(process.hyperparameters.theta, n, self.tol)
            if self._is_undecided(found):
                process.hyperparameters.add_priors(_PRIOR_SD)
                found = self._climb(torch.zeros_like(found.point), n, self.tol)
            process.set_theta(found.point)
            self._state.done, self.converged = True, found.converged

    def _start_periods(self) -> None:
        """Each period that the user did not give starts at the best of the cycles that its column shows."""
        vector, size = self.process.hyperparameters, min(len(self.process.y), _SEARCHED_ROWS)
        for at, candidates in period_candidates(self.process):
            reached = []
            for period in candidates:
                vector.start[at] = period
                reached.append(size * self._climb(torch.zeros_like(vector.theta), size, 1e-4, trial=True).value)
            # Any multiple of a period fits about as well, so a later candidate must be clearly better.
            vector.start[at] = next(
                c for c, value in zip(candidates, reached, strict=True) if value >= max(reached) - 3
            )

    def _is_undecided(self, found: Maximum) -> bool:
        """Whether the kernel gains no more over none than chance would give its hyperparameters.

        Its variance then tends to run to 0, which would make the function certain everywhere.
        """
        process, slots = self.process, self.process.hyperparameters.slots
        if not any(slot.learned and slot.given is None and slot.name == "variance" for slot in slots):
            return False
        gain = (found.value + self._unit_offset()) * len(process.y) - process.log_evidence_without_kernel()
        return -math.inf < gain < len(found.point)

    def _note_hyperparameters(self) -> None:
        vector, n = self.process.hyperparameters, len(self.process.y)
        learned = [slot for slot in vector.slots if slot.learned and slot.given is None]
        if any(vector.prior_precision[vector.source[slot.at] - 1].any() for slot in learned):
            self.notes.append(
                "The inputs explain the target no better than chance would, so the data cannot decide the "
                "hyperparameters, and a prior holds them at plausible values."
            )
        elif 1 < n < 5 * (count := int((vector.prior_precision == 0).sum())):
            self.notes.append(
                f"{n} rows are few for {count} hyperparameters, whose uncertainty the intervals leave out, so expect "
                "them to be too narrow. Learn fewer, as with ard=false, or give them priors with lognormal(...)."
            )

    def _objective(self, theta: Tensor, rows: Any) -> Tensor:
        """A row, and free of the target's unit, so that the tolerance means the same for all data."""
        log_posterior = self.process.log_evidence(theta, rows) + self.process.hyperparameters.log_prior(theta)
        return log_posterior / len(self.process.y[rows]) - self._unit_offset()

    def _climb(self, start: Tensor, size: int, tol: float, trial: bool = False) -> Maximum:
        """On `size` of the rows. A `trial` holds the periods, and is not logged."""
        n = len(self.process.y)
        sample = torch.randperm(n, generator=torch.Generator().manual_seed(0))[:size].to(self.device)
        rows = slice(None) if size == n else sample
        watch = self._log_best if size == n and not trial else lambda value: None
        bounds = self.process.hyperparameters.bounds
        if trial:
            bounds = bounds.index_fill(1, self.process.hyperparameters.positions("period"), 0)
        with threads.only(threads.for_matrix(size)):
            return maximize(lambda theta: self._objective(theta, rows), start, bounds, self.max_iter, tol, watch)

    def _log_best(self, value: float) -> None:
        if math.isfinite(value):
            self._log_iteration(max([value + self._unit_offset(), *self._curve()[-1:]]))

    @property
    def kernel(self) -> str:
        """The expression with its fitted values."""
        return self.process.covariance.written(self.process.hyperparameters())


class GPModule(Regressor, KernelModel):
    """y = mean(x) + f(x) + noise, f ~ GP(0, kernel). docs/gp.md describes the options."""

    name = "gp"
    title = "Gaussian process regression"
    needs = replace(Regressor.needs, known_noise=True)
    process: Regression
    _cheaper_model = "bayesian_linear with features=radial"

    @checked
    def __init__(
        self,
        *,
        kernel: str = "matern52",
        ard: bool = True,
        mean: Mean = "constant",
        noise_variance: NonNegativeFloat | str | None = None,
        restarts: NonNegativeInt = 2,
        max_iter: PositiveInt = 500,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(kernel, restarts, max_iter, tol)
        self.save_hyperparameters(logger=False)
        self._noise = None if noise_variance is None else parse_value("noise_variance", noise_variance)

    def _build(self) -> None:
        noise = self._noise or (Given((0.0,)) if self.schema.noise_std else None)
        self.process = Regression(self.schema, self._tree, self.hparams["ard"], self.hparams["mean"], noise)

    def _observe(self, rows: Tensor) -> None:
        """Copies agree without noise, so they would take a learned noise variance to 0. They count once."""
        if self.schema.noise_std or not self.process.noise.learned:
            self.process.observe(self._inputs_of(rows), rows[:, -1], rows[:, -2] if self.schema.noise_std else None)
            return
        kept, places = distinct_rows(self._inputs_of(rows), rows[:, -1])
        self.process.observe(self._inputs_of(rows)[kept], rows[kept, -1])
        self.process.kept_row = places

    def _review(self, train: Part) -> None:
        if len(self.process.y) == len(self.process.kept_row):
            super()._review(train)

    def _matrices(self) -> float:
        return 2.2 if self.device.type == "cpu" else 4

    def _unit_offset(self) -> float:
        return -math.log(self.process.unit)

    def _can_search(self) -> bool:
        return super()._can_search() and len(self.process.y) > 1

    def _finish(self) -> None:
        process = self.process
        solved, floor = process.posterior
        self.fit_statistics = {
            "log_marginal_likelihood": solved.log_evidence.item(),
            "noise_variance": process.noise_variance().item(),
        }
        self._note_hyperparameters()
        if copies := len(process.kept_row) - len(process.y):
            self.notes.append(
                f"{copies:,} repeated rows are exact copies of others, inputs and target, and are counted once. If "
                "they are separate measurements, give noise_variance."
            )
        if len(process.y) == 1 and len(process.hyperparameters.theta):
            self.notes.append("One row cannot decide the hyperparameters, so they keep their starting values.")
        elif self.hparams["mean"] != "zero" and len(process.y) > 1 and process.y.std() == 0:
            self.notes.append("The target is the same in every row, so the model is all but certain of it everywhere.")
        elif (process.hyperparameters()[process.noise.at] + process.known_noise < floor).any():
            self.notes.append(
                f"The noise variance was raised to {floor:.2g}, the least that the arithmetic can resolve."
            )
            if self._misses_targets():
                self.notes.append(
                    "No function of this kernel passes through all targets; let noise_variance be learned."
                )

    def _misses_targets(self) -> bool:
        return bool(
            (self.process.posterior[0].alpha * self.process.posterior[1]).abs().max() > 1e-3 * self.process.unit
        )

    def predict(self, x: Tensor, noise: bool = True) -> tuple[Tensor, Tensor]:
        mean, variance = self.process.marginals(x)
        return mean, (variance + noise * self.process.noise_variance()).sqrt()

    def predict_mean(self, x: Tensor) -> Tensor:
        """Without the standard deviation's cost, which grows with the square of the training rows."""
        return self.process.marginals(x, with_variance=False)[0]

    def predict_joint(self, x: Tensor, noise: bool = True, prior: bool = False) -> tuple[Tensor, Tensor]:
        """The mean (n,) and the full covariance (n, n), after the training rows or, with `prior`, before them."""
        require_matrices(6, len(x), self.device, f"The covariance of {len(x):,} rows", "ask for fewer at once")
        mean, covariance = self.process.joint(x, prior)
        covariance.diagonal().add_(noise * self.process.noise_variance())
        return mean, covariance

    def sample_functions(self, x: Tensor, n: int, prior: bool = False) -> Tensor:
        """n functions at the rows of x, as (rows, n)."""
        require_memory(24 * len(x) * n, self.device, f"{n:,} functions at {len(x):,} rows", "draw fewer at a time")
        mean, covariance = self.predict_joint(x, noise=False, prior=prior)
        return mean[:, None] + linalg.square_root(covariance) @ mean.new_empty(len(mean), n).normal_()

    def _observations(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.process.marginals(self._inputs_of(rows))
        known = rows[:, -2].to(mean).square() if self.schema.noise_std else 0.0
        return mean, (variance + self.process.noise_variance(known)).sqrt()

    def _leave_one_out(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        mean, variance = self.process.leave_one_out()
        return mean, variance.sqrt()


class GPClassifierModule(Classifier, KernelModel):
    """p(y = 1 | x) = sigmoid(f(x)), f ~ GP(0, kernel), by the Laplace approximation."""

    name = "gp_classifier"
    title = "Gaussian process classification"
    process: Classification
    _cheaper_model = "knn"

    @checked
    def __init__(
        self,
        *,
        kernel: str = "rbf",
        ard: bool = True,
        restarts: NonNegativeInt = 1,
        max_iter: PositiveInt = 500,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__(kernel, restarts, max_iter, tol)
        self.save_hyperparameters(logger=False)

    def _build(self) -> None:
        self.process = Classification(self.schema, self._tree, self.hparams["ard"])

    def _observe(self, rows: Tensor) -> None:
        self._require_classes(rows[:, -1])
        self.process.observe(self._inputs_of(rows), rows[:, -1])

    def _matrices(self) -> float:
        return max(4, 1 + self.process.classes) + (0.2 if self.device.type == "cpu" else 2)

    def _finish(self) -> None:
        self.fit_statistics = {"log_marginal_likelihood": sum(m.log_evidence.item() for m in self.process.posterior)}
        self._note_hyperparameters()

    def predict_latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of f: (n, 1) for two classes, where it favours the second, else (n, classes)."""
        return self.process.marginals(x)

    def predict_log_proba(self, x: Tensor) -> Tensor:
        mean, variance = self.predict_latent(x)
        mean = torch.cat([-mean, mean], 1) if mean.shape[1] == 1 else mean
        parts = zip(mean.split(1024), variance.sqrt().expand_as(mean).split(1024), strict=True)
        return torch.cat([laplace.log_expected_sigmoid(*part) for part in parts]).log_softmax(1)
