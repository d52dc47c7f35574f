"""Bayesian linear regression, in weight space."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.baselines.features import MOST_FEATURES, FeatureKind, Features
from lvm_lightning.baselines.ridge import FLOOR, Ridge
from lvm_lightning.baselines.ridge_left_out import given_others, has_few_rows
from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.lbfgs import Maximum, maximize
from lvm_lightning.core.numerics.statistics import Statistics
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.means import add_to_history
from lvm_lightning.supervised.base import Regressor, TargetTransform
from lvm_lightning.supervised.left_out import given_leverage
from lvm_lightning.supervised.outcomes import Outcome
from lvm_lightning.supervised.predictive import TargetPredictive

_MOST_REWEIGHTINGS = 30


@dataclass
class Scatter(Statistics):
    """Weighted sums of the features and the target, less a centre. A complete row has the weight 1."""

    rows: int
    weight: Tensor
    total: Tensor
    products: Tensor
    jacobian: Tensor  # of the weighting, and of the target's logarithm


class _WeightedRidge(Inference):
    """One pass gathers the products. Rows with gaps are weighed anew in further ones."""

    def statistics(self, batch: Tensor) -> Scatter:
        if self.model._in_first_pass and not (batch.is_cpu or self.model.schema.gappy):
            return self._of_complete_rows(batch)
        design, jacobian = self.model._design(batch), self.model._jacobian(batch)
        if self.model._in_first_pass:
            return Scatter(
                len(batch), design.new_tensor(len(batch)), *linalg.scatter(design, self.model.center), jacobian
            )
        weights, design = (
            self.model.fit_statistics["noise_variance"] / self.model._noise_of(batch),
            design - self.model.center,
        )
        sums = weights @ design, linalg.weighted_products(design, weights)
        return Scatter(len(batch), weights.sum(), *sums, jacobian + 0.5 * weights.log().sum())

    def _of_complete_rows(self, batch: Tensor) -> Scatter:
        """Looking for a stray gap would make a GPU wait. Such a row gets no weight, and that brings a second pass."""
        is_complete, x = batch[:, :-1].isfinite().all(1), batch[:, :-1].nan_to_num(0, 0, 0)
        design = torch.column_stack([self.model.features(x, is_checked=False), self.model._modelled_targets(batch)])
        sums = linalg.scatter(design.where(is_complete[:, None], self.model.center), self.model.center)
        return Scatter(len(batch), is_complete.sum().to(design), *sums, self.model._jacobian(batch))

    def update(self, statistics: Scatter) -> None:
        n, shift, unit = statistics.rows, statistics.total / statistics.weight, self.model._target_unit
        ridge = Ridge.of(statistics.products - statistics.weight * torch.outer(shift, shift), n, unit)
        starts = {"weight_variance": ridge.natural_variance, "noise_variance": 0.5}
        held = self.model._held_variances()
        if n == 1:  # one row says nothing about either
            held = [given or start for given, start in zip(held, starts.values(), strict=True)]
        posterior = ridge.posterior(*held)
        self.model.center, self.model.weight = self.model.center + shift, unit * ridge.axes @ posterior.mean
        within, between = ridge.axes * posterior.variances.sqrt(), ridge.axes @ posterior.between
        self.model.weight_cov_sqrt = unit * torch.cat([within, between], 1)
        self.model.center_variance.fill_(posterior.noise_variance * unit**2 / float(statistics.weight))
        lacks_rows = self.model._in_first_pass and float(statistics.weight) < n
        is_last = self._has_settled(posterior.noise_variance * unit**2) and not lacks_rows
        offset = math.log(unit) - float(statistics.jacobian) / n
        highest = self._maximize_evidence(ridge, held, list(starts.values()), offset, is_last)
        self.model.fit_statistics = {
            "log_marginal_likelihood": n * highest.value,
            "weight_variance": posterior.weight_variance * unit**2,
            "noise_variance": posterior.noise_variance * unit**2,
        }
        if is_last and self.model.hparams["noise_variance"] is None and posterior.noise_variance < 10 * FLOOR:
            self.model.notes.append("The features explain the target exactly, so the noise variance is at its floor.")
        self.state.done, self.model.converged = is_last, is_last and highest.converged

    def _has_settled(self, noise_variance: float) -> bool:
        """Say whether another pass would weigh the rows with gaps as this one did."""
        if not self.model.schema.gappy:
            return True
        add_to_history(self.model, {"gaps/noise_variance": noise_variance})
        values = self.model.history["gaps/noise_variance"]
        return len(values) > _MOST_REWEIGHTINGS or (len(values) > 3 and math.isclose(*values[-2:], rel_tol=1e-5))

    def _maximize_evidence(
        self, ridge: Ridge, held: list[float | None], starts: list[float], offset: float, is_logged: bool
    ) -> Maximum:
        """Maximize the log marginal likelihood per row over the variances that are not held, as a GP reports it."""

        def evidence(logs: Tensor) -> Tensor:
            return ridge.log_marginal_likelihood((logs[0] - logs[1]).exp(), logs[1].exp()) / ridge.rows

        def log(value: float) -> None:
            if is_logged:
                self.model._log_iteration(value - offset)

        lowest = FLOOR * min(1, starts[0])
        box = [[given] * 3 if given else [start, lowest, 1e12] for given, start in zip(held, starts, strict=True)]
        logs = self.model.weight.new_tensor(box).log().T
        found = maximize(evidence, logs[0], logs[1:], self.model.hparams["max_iter"], self.model.hparams["tol"], log)
        return replace(found, value=evidence(found.point).item() - offset)


class BayesianLinearModule(Regressor):
    """Bayesian linear regression: y = b + w' phi(x) + noise, with w ~ N(0, weight_variance I) and a flat prior on b.

    With Phi the centred features, w's posterior has the covariance S = (Phi' Phi / noise_variance + I /
    weight_variance)^-1 and the mean S Phi' y / noise_variance. One pass gathers these products, at O(n m^2).
    A row with gaps has their expected features, and more noise by what they leave open. That takes further passes.

    Parameters
    ----------
    features : {"linear", "polynomial", "radial"}
        The features phi of the standardized inputs. There can be 5,000 at most.
    degree : int
        The highest degree of the products that are polynomial features.
    centers : int
        The number of Gaussian bumps that are radial features.
    width : float or None
        Their width, in standard deviations of the inputs. None takes twice the usual distance between neighbours.
    weight_variance : float or None
        The prior variance of each weight. None integrates over it.
    noise_variance : float or None
        The variance of the noise. None integrates over it.
    max_iter : int
        The largest number of iterations in the search for the highest marginal likelihood, which is only reported.
    tol : float
        That search has converged when an iteration gains less than about this, in nats per row.

    Examples
    --------
    >>> import lightning, torch
    >>> x = torch.linspace(0, 6, 40)[:, None]
    >>> rows = torch.utils.data.TensorDataset(x, x.sin() + 0.1 * torch.randn(40, 1))
    >>> module = BayesianLinearModule(features="polynomial", degree=3)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> mean, std = module.predict(x)

    """

    name = "bayesian_linear"
    title = "Bayesian linear regression"
    report_sections = ("regression", "feature_weights", "predictions")
    _objective_name = "log_marginal_likelihood"
    _trial_rows = 3000

    center: Tensor  # of the features and, last, of the target
    weight: Tensor
    center_variance: Tensor  # of the function at the features' mean
    weight_cov_sqrt: Tensor  # R R' is the weights' covariance; the first m columns give it for known variances

    @checked
    def __init__(
        self,
        *,
        features: FeatureKind = "linear",
        degree: Annotated[int, Field(ge=1, le=20)] = 2,
        centers: Annotated[int, Field(ge=1, le=MOST_FEATURES)] = 100,
        width: PositiveFloat | None = None,
        weight_variance: PositiveFloat | None = None,
        noise_variance: PositiveFloat | None = None,
        target_transform: TargetTransform = "auto",
        max_iter: PositiveInt = 200,
        tol: NonNegativeFloat = 1e-12,
    ) -> None:
        super().__init__()
        self._set_target_needs(target_transform)
        self.save_hyperparameters()

    def _build(self) -> None:
        self.features = Features(self.schema, self.hparams["features"], self.hparams["degree"])
        for name in ("center", "weight", "weight_cov_sqrt"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_buffer("center_variance", torch.zeros((), dtype=torch.float64))

    def _initialize(self, rows: Tensor) -> None:
        super()._initialize(rows)
        if self.features.kind == "radial":
            points = self.gaps.averaged(self.features.inputs.standardized, rows[:, :-1])
            self.features.place(points, self.hparams["centers"], self.hparams["width"])
        self.center = self._design(rows[:1000]).mean(0)

    def _new_inference(self) -> Inference:
        return _WeightedRidge(self)

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return 8192

    def _design(self, rows: Tensor) -> Tensor:
        return torch.column_stack([self.gaps.averaged(self.features, rows[:, :-1]), self._modelled_targets(rows)])

    def _noise_of(self, rows: Tensor) -> Tensor:
        """Return each row's noise variance, with that of w' phi over its gaps."""
        spread = self.gaps.variance(lambda x: self.features(x) @ self.weight, rows[:, :-1])
        return self.fit_statistics["noise_variance"] + spread

    @property
    def _target_unit(self) -> float:
        return self.schema.log_scales[0][1] if self._takes_logs else self.schema.columns[-1].scale

    def _held_variances(self) -> list[float | None]:
        """Return the weights' and the noise's variance in the target's unit, where they are given."""
        given = self.hparams["weight_variance"], self.hparams["noise_variance"]
        return [variance / self._target_unit**2 if variance else None for variance in given]

    def _idle_options(self) -> dict[str, str]:
        belongs = {"degree": "polynomial", "centers": "radial", "width": "radial"}
        return {name: f"to features={kind}" for name, kind in belongs.items() if kind != self.features.kind}

    def _trial_options(self) -> dict[str, Any] | None:
        return None if self.hparams["weight_variance"] or self.hparams["noise_variance"] else {}

    def _latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = [], []
        for part in x.split(8192):
            phi = self.features(part) - self.center[:-1]
            means.append(self.center[-1] + phi @ self.weight)
            variances.append((phi @ self.weight_cov_sqrt).square().sum(1) + self.center_variance)
        return torch.cat(means)[:, None], torch.cat(variances)[:, None, None]

    def _outcome(self) -> Outcome:
        return self._gaussian_outcome(self.center.new_tensor(self.fit_statistics["noise_variance"]))

    def _left_out(self, rows: Tensor, units: np.ndarray | None = None) -> tuple[Tensor, TargetPredictive]:
        """A row is left out of the weights and of both variances, and its copies are left out with it."""
        units = self._with_copies(rows, units)
        others = len(rows) - (1 if units is None else int(np.bincount(units).max()))
        is_few = others > 1 and has_few_rows(len(rows), len(self.weight)) and not all(self._held_variances())
        residual, noise, variance = (self._integrated_anew if is_few else self._at_fitted_variances)(rows, units)
        mean, likelihood = (
            self._modelled_targets(rows) - residual[:, None],
            self._gaussian_outcome(noise[:, None]),
        )
        return self._targets_of(rows).to(mean), TargetPredictive.independent(likelihood, mean, variance[:, None])

    def _integrated_anew(self, rows: Tensor, units: np.ndarray | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's residual, noise variance and function's variance, given the other units."""
        design, unit = self._design(rows) - self.center, self._target_unit
        weights = self.fit_statistics["noise_variance"] / self._noise_of(rows)
        units = np.arange(len(rows)) if units is None else units
        found = given_others(design[:, :-1], design[:, -1] / unit, weights, units, *self._held_variances())
        return unit * found[0], unit**2 * found[1], unit**2 * found[2]

    def _at_fitted_variances(self, rows: Tensor, units: np.ndarray | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the same where the variances are given, or where one unit among many rows hardly moves them."""
        given_variances, residuals, roots = self.weight_cov_sqrt[:, : len(self.weight)], [], []
        for part in rows.split(8192):
            design = self._design(part) - self.center
            residuals.append(design[:, -1] - design[:, :-1] @ self.weight)
            root = F.pad(design[:, :-1] @ given_variances, (0, 1), value=float(self.center_variance) ** 0.5)
            roots.append(root.norm(dim=1, keepdim=True) if units is None else root)
        noise = self._noise_of(rows)
        root, residual = torch.cat(roots) / noise.sqrt()[:, None], torch.cat(residuals) / noise.sqrt()
        if units is None:
            variance = 1 / (1 - root[:, 0].square()).clamp(min=1e-15)  # over one less the leverage
            residual = residual * variance
        else:
            residual, variance = given_leverage(root, residual, units)
        return residual * noise.sqrt(), noise, noise * (variance - 1)

    def coefficients(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the intercept, the weights and their covariance. Linear features are in the inputs' own units."""
        intercept, inputs = self.center[-1] - self.center[:-1] @ self.weight, self.features.inputs
        if self.features.kind != "linear":
            return intercept, self.weight, self.weight_cov_sqrt @ self.weight_cov_sqrt.T
        unit = 1 / inputs.scale[inputs.owner]
        intercept = intercept - (inputs.center[inputs.owner] * unit) @ self.weight
        unit = unit * inputs.step()  # a category's weight is what being in it adds
        cov_sqrt = unit[:, None] * self.weight_cov_sqrt
        return intercept, unit * self.weight, cov_sqrt @ cov_sqrt.T

    def _contrasts(self) -> pd.DataFrame:
        """For linear features, return each category's difference from its input's first, with its standard error."""
        _, weight, covariance = (part.cpu().numpy() for part in self.coefficients())
        inputs, lines = self.features.inputs, []
        for j, column in enumerate(inputs.columns if self.features.kind == "linear" else ()):
            if not column.categories:
                continue
            first, *others = (inputs.owner == j).nonzero()[:, 0].tolist()
            if column.kind == "binary":  # one coordinate, which runs from the first category to the second
                lines.append((column.name, *column.categories[::-1], weight[first], covariance[first, first] ** 0.5))
            for k, level in zip(others, column.categories[1:], strict=False):
                variance = covariance[k, k] + covariance[first, first] - 2 * covariance[k, first]
                lines.append((column.name, level, column.categories[0], weight[k] - weight[first], variance**0.5))
        return pd.DataFrame(lines, columns=["input", "level", "reference", "difference", "sd"])
