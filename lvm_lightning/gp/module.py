"""Gaussian processes."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from lvm_lightning._options import checked
from lvm_lightning.core.numerics import linalg
from lvm_lightning.core.numerics.densities import log_mean_exp
from lvm_lightning.core.numerics.memory import require_matrices, require_memory
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.means import add_to_history, announce
from lvm_lightning.core.training.own_parts import noting_calls
from lvm_lightning.data.schema import Schema, Support, bounds_of
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import InputError
from lvm_lightning.gp import exact
from lvm_lightning.gp.classification import Classification
from lvm_lightning.gp.deep_kernel import NetworkInputs, train_network
from lvm_lightning.gp.diagnostics import on_noise, on_targets
from lvm_lightning.gp.inference import Estimate, ExactOrSparse
from lvm_lightning.gp.kernel_syntax import Given, parse_kernel, parse_value
from lvm_lightning.gp.outliers import without_outliers
from lvm_lightning.gp.regression import Mean, Regression
from lvm_lightning.gp.sparse import Cells
from lvm_lightning.parts.likelihoods import Gaussian, Likelihood, likelihood_named
from lvm_lightning.supervised import heavy_tails
from lvm_lightning.supervised.base import Classifier, Regressor, TargetTransform
from lvm_lightning.supervised.mixture import AnyPredictive, PredictiveMixture
from lvm_lightning.supervised.outcomes import Outcome, outcome_of
from lvm_lightning.supervised.predictive import TargetPredictive

_MOST_LEVELS = 30  # of an ordinal target
_MOST_INPUT_LEVELS, _MOST_LEVEL_CELLS = 2000, 2**25


def _require_few_levels(schema: Schema, rows: int) -> None:
    """Each level is a coordinate of every row, in each of the search's kernel matrices."""
    for column in schema.input_columns:
        if (levels := len(column.categories)) > _MOST_INPUT_LEVELS and levels * rows > _MOST_LEVEL_CELLS:
            raise InputError(
                f"The input {column.name!r} has {levels:,} levels, and on this many rows a Gaussian process takes "
                f"{_MOST_INPUT_LEVELS:,}. Merge the rare ones, or leave it out."
            )


class GPModule(Regressor, described_by=(ExactOrSparse,)):
    """Gaussian-process regression: y = H beta + f(x) + noise, with f ~ GP(0, kernel) and H the basis of the mean.

    The hyperparameters follow from weak priors and the marginal likelihood. With C = K + noise variance I and
    r = y - H beta,

        log p(y | x) = -(r' C^-1 r + log det C + n log 2 pi) / 2

    At a new input, whose kernel with the training rows is k, f has the mean k' C^-1 r and the variance k(x, x) -
    k' C^-1 k. All of this comes from one Cholesky factor of C, so time grows as n^3 and memory as n^2. With inducing
    inputs, or another likelihood, the posterior is variational and the marginal likelihood a lower bound.

    Parameters
    ----------
    mean : {"zero", "constant", "linear"}
        The mean function. The uncertainty of its coefficients, under a flat prior, widens every band.
    noise_variance : float, str or None
        A number is held, "about(2)" is a start, and "lognormal(2, 0.5)" is a prior. None learns it, except beside
        known noise (`noise_std`), to which it adds, and where None means 0. For student_t it is the squared scale.
    likelihood : str
        "gaussian"; "student_t", which resists outliers; "poisson" or "negative_binomial" for counts, whose mean is
        exp(H beta + f(x)); "ordinal" for a rating, or "bernoulli" for two values; or the name of your own.
    network : torch.nn.Module, list of int or None
        A network whose outputs the kernel compares, or the widths of its layers with the outputs last. It may take
        images. It is trained with the kernel until held-out rows gain no more, for `max_iter` times ten steps at most.

    Examples
    --------
    >>> import lightning, torch
    >>> x = torch.linspace(0, 6, 40)[:, None]
    >>> rows = torch.utils.data.TensorDataset(x, x.sin() + 0.1 * torch.randn(40, 1))
    >>> module = GPModule(kernel="rbf")
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> mean, std = module.predict(x)

    """

    name = "gp"
    title = "Gaussian process regression"
    needs = replace(Regressor.needs, known_noise=True, several_targets=True)
    process: Regression
    inference: ExactOrSparse
    _free_on_resume = ()
    report_sections = ("regression", "target_correlations", "hyperparameters", "predictions")

    @checked
    def __init__(
        self,
        *,
        kernel: str = "matern52",
        ard: bool = True,
        hyperparameters: Estimate = "posterior",
        mean: Mean = "constant",
        noise_variance: NonNegativeFloat | str | None = None,
        inducing: PositiveInt | None = None,
        likelihood: str = "gaussian",
        target_transform: TargetTransform = "auto",
        network: Annotated[list[PositiveInt], Field(min_length=1)] | nn.Module | None = None,
        restarts: NonNegativeInt = 2,
        max_iter: PositiveInt = 500,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["network"] if isinstance(network, nn.Module) else None)
        self._tree, self._network = parse_kernel(kernel), (network,)  # the process will hold it
        self._noise = None if noise_variance is None else parse_value("noise_variance", noise_variance)
        self._kind = likelihood_named(likelihood, ("real", "count", "ordinal", "binary"))
        is_count = self._kind.support == "count"
        if target_transform == "log" and likelihood != "gaussian":
            why = "models the logarithm of the mean already" if is_count else "would leave y without a mean"
            raise InputError(f"target_transform=log does not go with likelihood={likelihood}, which {why}; choose one.")
        if self._kind.support != "real" and noise_variance is not None:
            raise InputError(f"likelihood={likelihood} has no noise_variance; leave it out.")
        if network is not None and hyperparameters == "mode":
            raise InputError("hyperparameters=mode does not go with a network, which takes no priors; leave it out.")
        if network is not None and mean == "linear":
            raise InputError("mean=linear does not go with a network; add linear to the kernel instead.")
        self._set_target_needs(target_transform if likelihood == "gaussian" else None)
        kind: Any = "count" if is_count else self.needs.target_kind
        self.needs = replace(self.needs, target_kind=kind, pictures=network is not None)

    def _own_parts(self) -> dict[str, object]:
        return super()._own_parts() | ({"network": self._network[0]} if isinstance(self._network[0], nn.Module) else {})

    @property
    def _integrates(self) -> bool:
        return self.hparams["hyperparameters"] == "posterior" and self._network[0] is None

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        if self._kind.support in ("ordinal", "binary"):
            schema = _with_levels(schema, rows[:, -1], self._kind)
        elif (
            self._kind.support == "real" and self._kind is not Gaussian
        ):  # the starts and the priors must not follow the outliers
            target = schema.columns[-1]
            center, scale = map(float, center_and_scale(without_outliers(rows[:, -1].double())))
            measures: dict[str, Any] = {"center": center, "scale": scale or target.robust.scale}
            target = replace(target, bulk=target.bulk and replace(target.bulk, **measures), **measures)
            schema = replace(schema, columns=(*schema.columns[:-1], target))
        super()._build_and_initialize(schema, rows)

    def _build(self) -> None:
        schema, options = self.schema, self.hparams
        if schema.target_count > 1 and options["likelihood"] != "gaussian":
            raise InputError(f"likelihood={options['likelihood']} takes one target; fit each on its own.")
        if schema.noise_std and (schema.log_scales or schema.target_count > 1 or self._kind.support != "real"):
            raise InputError("noise_std is for one target that is neither a count nor transformed; leave it out.")
        noise = self._noise or (Given((0.0,)) if schema.noise_std else None)
        inputs = None if self._network[0] is None else NetworkInputs(schema, self._network[0])
        self.process = Regression(schema, self._tree, options["ard"], options["mean"], noise, self._kind, inputs)
        # A network's features have no scale to set a prior by, and held-out rows stop its training instead.
        if options["hyperparameters"] != "maximum_likelihood" and inputs is None:
            self.process.add_weak_priors()

    def _initialize(self, rows: Tensor) -> None:
        _require_few_levels(self.schema, len(rows))
        super()._initialize(rows)
        for target, y in zip(self.schema.targets, self._targets_of(rows).T, strict=True):
            values = y[~y.isnan()].unique().tolist()
            if values == [0] and self._kind.support == "count":
                raise InputError(f"Every count of {target.name!r} is 0, so its mean has no logarithm to model.")
            if len(values) == 1 and self.schema.target_count > 1:
                raise InputError(
                    f"The target {target.name!r} never varies, and would flatten the others; leave it out."
                )

    def _idle_options(self) -> dict[str, str]:
        idle = ("restarts",) if self.hparams["inducing"] or not self.process.is_gaussian else ("restarts", "tol")
        return dict.fromkeys(() if self._network[0] is None else idle, "without a network")

    def _trial_options(self) -> dict[str, Any] | None:
        has_units = self._noise is not None or "variance" in self.hparams["kernel"] or self.hparams["mean"] == "zero"
        quick: dict[str, Any] = {"inducing": None, "restarts": 0, "max_iter": 50, "tol": 1e-4}
        quick |= {"hyperparameters": "mode"} if self._integrates else {}
        return None if has_units or self._network[0] is not None else quick

    # The fit

    def _new_inference(self) -> Inference:
        return ExactOrSparse(self)

    @property
    def _objective_name(self) -> str:  # type: ignore[override]
        return self.inference.objective_name

    def _held_data(self) -> str:
        return self.inference.held_data

    @property
    def kernel(self) -> str:
        """The kernel expression with its fitted values."""
        return self.process.written_kernel()

    def _exact_matrices(self) -> float | None:
        return (2.2 if self.process.x.is_cpu else 4) if self.process.is_gaussian else None

    def _cells(self, rows: Tensor) -> Cells:
        x, gappy = self._inputs_of(rows), list(self.schema.gappy)
        known = rows[:, -2].square() if self.schema.noise_std else rows.new_zeros(len(rows))
        spread = self.gaps.by_column(x)[:, gappy] if gappy else x[:, :0]
        return self.process.cells(
            self.gaps.averaged(self.process.inputs, x), self._modelled_targets(rows), known, spread
        )

    def _hold(self, rows: Tensor) -> None:
        self.process.hold(self._cells(rows), counts_copies=False)
        self.process.seen = ~self._targets_of(rows[: len(rows) * (self.schema.target_count > 1)]).isnan()

    def _held_jacobian(self) -> float:
        return -float((self.process.y + self.process.offset(self.process.x)).sum()) if self._takes_logs else 0.0

    def _learn_features(self, rows: Tensor) -> bool:
        """Train any network with the hyperparameters, and say whether there is one."""
        if self._network[0] is None:
            return False
        shift = float(self._jacobian(rows)) / len(rows)

        def log(score: float) -> None:
            add_to_history(self, values := {"val/log_likelihood": score + shift})
            announce(self, values, len(self.history["val/log_likelihood"]))

        if (units := self._units) is not None and len(units) != len(rows):
            units = Part(torch.from_numpy(units)).sample(self._sample_size(self.schema.width)).numpy()
        units = self._with_copies(rows, units if units is None or len(units) == len(rows) else None)
        self.converged = train_network(self.process, self._cells, rows, units, self.hparams["max_iter"], log)
        with noting_calls(self._own_parts(), self._calls):
            self._cells(rows[:2])
        return True

    def _sample_size(self, width: int) -> int:
        """A network learns from the sample alone."""
        return max(
            super()._sample_size(width),
            self.hparams["inducing"] or 0,
            0 if self._network[0] is None else 2**23 // width,
        )

    def _review(self, train: Part) -> None:
        if self.process.is_gaussian and len(self.process.y) == len(self.process.kept_row):
            super()._review(train)

    def _finish(self) -> None:
        self.inference.conclude()
        process, values = self.process, self.process.hyperparameters()
        if not process.is_sparse:
            value = process.posterior[0].log_marginal_likelihood.item() + self._held_jacobian()
            self.fit_statistics |= {"log_marginal_likelihood": value}
            self.notes += on_noise(process)
        if process.has_noise:
            self.fit_statistics |= self._by_target("noise_variance", process.noise_variance().tolist())
        if self._integrates and process.is_gaussian and process.noise.learned:
            self.fit_statistics["heavy_tail_share"] = self._heavy_tail_share()
        self.notes += on_targets(process, self.schema)
        self.fit_statistics |= {slot.name: values[slot.at].item() for slot in process.of_likelihood}

    def _heavy_tail_share(self) -> float:
        """An exact fit judges it by its left-out rows."""
        if (process := self.process).is_sparse:
            return heavy_tails.least_share(self.inference.state.cells)
        mean, variance = exact.leave_one_out(process.posterior[0], process.y)
        return heavy_tails.share_of((process.y - mean) / variance.sqrt())

    def _measure(self) -> str:
        return super()._measure().replace("density", "probability", 1) if self.process.levels else super()._measure()

    # Its answers

    def _outcome_of(self, process: Regression, known_noise: Tensor | float = 0.0) -> Outcome:
        return self._with_noise(process, process.noise_variance(known_noise) if process.has_noise else process.x[:0])

    def _with_noise(self, process: Regression, noise: Tensor) -> Outcome:
        if process.is_gaussian:
            return self._gaussian_outcome(noise, self.fit_statistics.get("heavy_tail_share", 0.0))
        values = process.hyperparameters()
        return outcome_of(process.with_noise(values, noise), process.level_values(values))

    def _predictive(self, x: Tensor, known_noise: Tensor | float = 0.0) -> AnyPredictive:
        processes = self.process.components

        def latent(rows: Tensor) -> tuple[Tensor, Tensor]:
            means, covariances = zip(*(process.moments(rows) for process in processes), strict=True)
            return torch.stack(means, 1), torch.stack(covariances, 1)

        means, covariances = self.gaps.moments(latent, self._flat(x))
        bounds = bounds_of(self.schema.targets).to(means)
        return PredictiveMixture.of(
            [
                TargetPredictive(self._outcome_of(process, known_noise), means[:, j], covariances[:, j], bounds)
                for j, process in enumerate(processes)
            ]
        )

    def _target_correlation(self) -> Tensor:
        """Return the correlations of the targets' functions under the prior, as (targets, targets)."""
        values, coupling = self.process.hyperparameters(), self.process.coupling
        return values.new_ones(1, 1) if coupling is None else coupling.correlation(values)

    def predict_mean(self, x: Tensor) -> Tensor:
        """Return the mean alone. That saves the standard deviation's cost, which is quadratic in the training rows."""
        if self._takes_logs or not self.process.has_noise:
            return self.predict(x)[0]

        def mean(rows: Tensor) -> Tensor:
            return torch.stack([each.means(rows) for each in self.process.components]).mean(0)

        return self._within_bounds(self.gaps.averaged(mean, self._flat(x))).squeeze(1)

    def _joint_latent(self, process: Regression, x: Tensor, prior: bool) -> tuple[Tensor, Tensor]:
        """Rows with gaps keep their own means and variances, and covary as they would with their gaps filled."""
        x, cells = self._flat(x), len(x) * self.schema.target_count
        require_matrices(7, cells, self.device, f"The covariance of {len(x):,} rows", "ask for fewer at once")
        mean, covariance = process.joint(self.gaps.averaged(process.inputs, x), prior)
        if prior or not x.isnan().any():
            return mean, covariance
        mean, by_row = self.gaps.moments(process.moments, x)
        variance = by_row.diagonal(dim1=1, dim2=2).flatten()
        shrink = (variance / covariance.diagonal().clamp(min=1e-300)).clamp(max=1).sqrt()
        return mean.flatten(), (covariance * linalg.outer(shrink, shrink)).diagonal_scatter(variance)

    def predict_joint(self, x: Tensor, noise: bool = True, prior: bool = False) -> tuple[Tensor, Tensor]:
        """Return the posterior mean (n,) and full covariance (n, n), or with `prior` those of the prior.

        With several targets they are (n, targets) and (n, targets, n, targets).
        """
        shape, means, total = (len(x), self.schema.target_count), [], None
        for process in self.process.components:
            latent, covariance = self._joint_latent(process, x, prior)
            variance = covariance.diagonal().view(shape)
            mean, of_function, of_noise = self._outcome_of(process).moments(latent.view(shape), variance)
            if self.schema.log_scales:
                covariance = covariance.expm1() * linalg.outer(mean.flatten(), mean.flatten())
            elif process.levels:  # the expected levels are taken to correlate as their functions do
                slope = (of_function / variance).nan_to_num(0).sqrt().flatten()
                covariance = covariance * linalg.outer(slope, slope)
            covariance.diagonal().add_(noise * of_noise.flatten())
            total = covariance if total is None else total.add_(covariance)
            means.append(mean.flatten())
        assert total is not None
        apart = torch.stack(means) - (mean := torch.stack(means).mean(0))
        covariance = total.addmm_(apart.T, apart).div_(len(means))
        if self._takes_logs and not prior:  # it may have a ceiling, which changes the means and the variances
            mean, std = self._predictive(x).mean_and_std(noise)
            shrink = (std.flatten() / covariance.diagonal().sqrt()).nan_to_num(0, 0)
            covariance = (covariance * linalg.outer(shrink, shrink)).nan_to_num_().diagonal_scatter(std.flatten() ** 2)
        return self._within_bounds(mean.view(shape)).squeeze(1), covariance.view(*shape, *shape).squeeze((1, 3))

    def sample_functions(self, x: Tensor, n: int, prior: bool = False) -> Tensor:
        """Draw n functions at the rows of x, as (rows, n) or (rows, targets, n). Each is y's expected value."""
        needed = 24 * len(x) * self.schema.target_count * n
        require_memory(needed, self.device, f"{n:,} functions at {len(x):,} rows", "draw fewer at a time")
        processes = self.process.components
        owners = torch.randint(len(processes), (n,)) if len(processes) > 1 else torch.zeros(n, dtype=torch.int64)
        functions = self.process.x.new_empty(n, len(x), self.schema.target_count)
        for j in owners.unique().tolist():
            (mean, covariance), at = self._joint_latent(processes[j], x, prior), (owners == j).nonzero()[:, 0]
            draws = mean[:, None] + linalg.square_root(covariance) @ mean.new_empty(len(mean), len(at)).normal_()
            f = draws.T.unflatten(1, (len(x), -1))
            functions[at] = self._outcome_of(processes[j]).moments(f, f.new_zeros(()))[0]
        return self._within_bounds(functions).permute(1, 2, 0).squeeze(1)

    def _can_leave_out_units(self) -> bool:
        return not self.process.is_sparse

    def _left_out(self, rows: Tensor | None = None, units: np.ndarray | None = None) -> tuple[Tensor, AnyPredictive]:
        ys, components = zip(*(self._left_out_of(each, rows, units) for each in self.process.components), strict=True)
        return ys[0], PredictiveMixture.left_out(components, ys[0])

    def _left_out_of(
        self, process: Regression, rows: Tensor | None, units: np.ndarray | None
    ) -> tuple[Tensor, TargetPredictive]:
        values = process.hyperparameters()
        if not process.is_sparse:
            if units is not None and process.coupling is not None:  # a row has a cell for each target
                units = units.repeat(process.seen.sum(1).cpu().numpy())
            (cells, mean, variance), seen = process.leave_one_out(units=units), process.seen
        elif rows is not None:
            rows = rows.to(values)
            (cells, mean, variance), seen = process.leave_one_out(self._cells(rows)), ~self._targets_of(rows).isnan()
        else:
            raise InputError(
                "A variational fit does not keep its rows, so it cannot leave one out; score held-out rows."
            )

        def by_row(by_cell: Tensor, empty: float) -> Tensor:
            if process.coupling is None:
                return by_cell[:, None]
            return values.new_full(seen.shape, empty).masked_scatter(seen, by_cell)

        offset = process.offset(cells.x)
        noise = by_row(process.noise_of(cells), 1)
        y, outcome = by_row(cells.y[:, 0] + offset, torch.nan), self._with_noise(process, noise)
        left_out = TargetPredictive.independent(outcome, by_row(mean + offset, 0), by_row(variance, 1))
        return y.exp() if self._takes_logs else y, left_out


def _with_levels(schema: Schema, y: Tensor, kind: type[Likelihood]) -> Schema:
    """Give the target its levels: those that the data showed, or else the values in a sample of its cells."""
    target, values = schema.columns[-1], tuple(y[~y.isnan()].unique().tolist())
    levels, most = (target.support and target.support.levels) or values, 2 if kind.support == "binary" else _MOST_LEVELS
    if not 2 <= len(levels) <= most:
        raise InputError(
            f"The target {target.name!r} has {len(levels):,} value(s), and likelihood={kind.name} takes "
            f"{'2' if most == 2 else f'2 to {most}'}; use likelihood=gaussian."
        )
    support = Support(levels[0], levels[-1], all(level % 1 == 0 for level in levels), levels)
    return replace(schema, columns=(*schema.columns[:-1], replace(target, support=support, bulk=None)))


class GPClassifierModule(Classifier, described_by=(ExactOrSparse,)):
    """Gaussian-process classification: p(y = 1 | x) = sigmoid(f(x)), with f ~ GP(0, kernel).

    Laplace's method approximates f's posterior by a Gaussian at its mode, and so gives the marginal likelihood, from
    which and from weak priors the hyperparameters follow. With inducing inputs, the Gaussian is variational. With more
    than two classes, each has a function against the rest.

    Examples
    --------
    >>> import lightning, torch
    >>> x = torch.linspace(0, 6, 40)[:, None]
    >>> rows = torch.utils.data.TensorDataset(x, (x > 3).long())
    >>> module = GPClassifierModule()
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.predict_log_proba(x).shape
    torch.Size([40, 2])
    """

    name = "gp_classifier"
    title = "Gaussian process classification"
    process: Classification
    inference: ExactOrSparse
    _free_on_resume = ()
    report_sections = ("classification", "hyperparameters", "predictions")

    @checked
    def __init__(
        self,
        *,
        kernel: str = "rbf",
        ard: bool = True,
        hyperparameters: Estimate = "posterior",
        inducing: PositiveInt | None = None,
        restarts: NonNegativeInt = 1,
        max_iter: PositiveInt = 500,
        tol: NonNegativeFloat = 1e-8,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self._tree = parse_kernel(kernel)

    def _build(self) -> None:
        self.process = Classification(self.schema, self._tree, self.hparams["ard"])
        if self.hparams["hyperparameters"] != "maximum_likelihood":
            self.process.add_weak_priors()

    def _initialize(self, rows: Tensor) -> None:
        self._require_classes(rows[:, -1])
        _require_few_levels(self.schema, len(rows))
        super()._initialize(rows)

    def _sample_size(self, width: int) -> int:
        return max(super()._sample_size(width), self.hparams["inducing"] or 0)

    def _new_inference(self) -> Inference:
        return ExactOrSparse(self)

    @property
    def _objective_name(self) -> str:  # type: ignore[override]
        return self.inference.objective_name

    def _held_data(self) -> str:
        return self.inference.held_data

    @property
    def kernel(self) -> str:
        """The kernel expression with its fitted values."""
        return self.process.written_kernel()

    @property
    def _integrates(self) -> bool:
        return self.hparams["hyperparameters"] == "posterior"

    def _hold(self, rows: Tensor) -> None:
        self.process.hold(self._cells(rows))

    def _held_jacobian(self) -> float:
        return 0.0

    def _learn_features(self, rows: Tensor) -> bool:
        return False

    def _exact_matrices(self) -> float:
        return max(4, 1 + self.process.classes) + (0.2 if self.process.x.is_cpu else 2)

    def _cells(self, rows: Tensor) -> Cells:
        return self.process.cells(self.gaps.averaged(self.process.inputs, self._inputs_of(rows)), rows[:, -1])

    def _finish(self) -> None:
        self.inference.conclude()
        if not self.process.is_sparse:
            total = sum(mode.log_marginal_likelihood.item() for mode in self.process.posterior)
            self.fit_statistics |= {"log_marginal_likelihood": total}

    def predict_latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return f's mean and variance: (n, 1) for two classes, where f favours the second, and else (n, classes)."""

        def latent(rows: Tensor) -> tuple[Tensor, Tensor]:
            marginals = (process.marginals(rows) for process in self.process.components)
            means, variances = map(torch.stack, zip(*marginals, strict=True))
            return means.mean(0), (variances + (means - means.mean(0)).square()).mean(0).diag_embed()

        mean, covariance = self.gaps.moments(latent, x)
        return mean, covariance.diagonal(dim1=1, dim2=2)

    def _log_proba(self, x: Tensor) -> Tensor:
        return log_mean_exp(torch.stack([process.log_proba(x) for process in self.process.components]))
