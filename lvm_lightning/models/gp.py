"""Exact Gaussian processes."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.functional import laplace, linalg
from lvm_lightning.functional.copies import distinct_rows
from lvm_lightning.functional.memory import require_matrices, require_memory
from lvm_lightning.models.diagnostics.gp import on_hyperparameters, on_noise
from lvm_lightning.models.supervised import Classifier, Regressor
from lvm_lightning.nn.gaussian_process import Classification, GaussianProcess, Mean, Regression
from lvm_lightning.nn.gp_search import Search, SearchState
from lvm_lightning.nn.kernel_syntax import Given, parse_kernel, parse_value
from lvm_lightning.training.whole import WholeDataModule


class KernelModel(WholeDataModule):
    """Holds a `process`, and maximizes its marginal likelihood with one start of the search in each epoch.

    Parameters
    ----------
    kernel : str
        Sums and products of rbf, matern12, matern32, matern52, rq, periodic, linear, constant and white, such as
        "rbf + periodic(period=12) * rbf". A hyperparameter that is written there is held; the others are learned.
    ard : bool
        Whether each input has a lengthscale of its own, which is automatic relevance determination.
    restarts : int
        The number of further starts of L-BFGS. With over 400 rows, each start is optimized on a sample of 400, and
        only the best goes on with all rows.
    max_iter : int
        The largest number of iterations from each start.
    tol : float
        A start has converged when an iteration gains less than about this, in nats per row.
    """

    process: GaussianProcess
    _state: SearchState
    _state_type = SearchState
    _objective_name = "log_marginal_likelihood"
    _free_on_resume: ClassVar[tuple[str, ...]] = ()

    def _require_memory(self, matrices: float, n: int, cheaper_model: str) -> None:
        remedy = f"fit a sample of the rows, or use {cheaper_model}"
        require_matrices(matrices, n, self.device, f"An exact Gaussian process on {n:,} rows", remedy)

    def _search_hyperparameters(self) -> None:
        if not len(self.process.hyperparameters.theta) or len(self.process.y) == 1:
            self._state.done = self.converged = True
            return
        search = Search(self.process, self.hparams["max_iter"], self.hparams["tol"], self._log_best)
        search.try_next_start(self._state)
        if self._state.starts > self.hparams["restarts"]:
            self.converged, self._state.done = search.finish(), True

    def _log_best(self, value: float) -> None:
        self._log_iteration(max([value, *self._curve()[-1:]]))

    @property
    def kernel(self) -> str:
        """The kernel expression with its fitted values."""
        return self.process.covariance.written(self.process.hyperparameters())


class GPModule(Regressor, KernelModel):
    """Gaussian-process regression: y = H beta + f(x) + noise, with f ~ GP(0, kernel) and H the basis of the mean.

    The hyperparameters maximize the marginal likelihood. With C = K + noise variance I and r = y - H beta,

        log p(y | x) = -(r' C^-1 r + log det C + n log 2 pi) / 2

    At a new input, whose kernel with the training rows is k, f has the mean k' C^-1 r and the variance k(x, x) -
    k' C^-1 k. All of this comes from one Cholesky factor of C, so time grows as n^3 and memory as n^2.

    Parameters
    ----------
    mean : {"zero", "constant", "linear"}
        The mean function. The uncertainty of its coefficients, under a flat prior, widens every band.
    noise_variance : float, str or None
        A number is held, "about(2)" is a start, and "lognormal(2, 0.5)" is a prior. None learns it, except beside
        known noise (`noise_std`), to which it adds, and where None means 0.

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
    needs = replace(Regressor.needs, known_noise=True)
    process: Regression
    exhibits = ("regression", "hyperparameters", "predictions")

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
        super().__init__()
        self.save_hyperparameters()
        self._tree = parse_kernel(kernel)
        self._noise = None if noise_variance is None else parse_value("noise_variance", noise_variance)

    def _build(self) -> None:
        noise = self._noise or (Given((0.0,)) if self.schema.noise_std else None)
        self.process = Regression(self.schema, self._tree, self.hparams["ard"], self.hparams["mean"], noise)

    def _fit(self, rows: Tensor) -> None:
        self._require_memory(2.2 if rows.is_cpu else 4, len(rows), "bayesian_linear with features=radial")
        x, y = self._inputs_of(rows), rows[:, -1]
        if self.schema.noise_std or not self.process.noise.learned:
            self.process.observe(x, y, rows[:, -2] if self.schema.noise_std else None)
        else:  # copies agree without noise, so they would take a learned noise variance to 0; they count once
            kept, places = distinct_rows(x, y)
            self.process.observe(x[kept], y[kept])
            self.process.kept_row = places
        self._search_hyperparameters()

    def _review(self, train: Part) -> None:
        if len(self.process.y) == len(self.process.kept_row):
            super()._review(train)

    def _finish(self) -> None:
        self.fit_statistics = {
            "log_marginal_likelihood": self.process.posterior[0].log_marginal_likelihood.item(),
            "noise_variance": self.process.noise_variance().item(),
        }
        self.notes += [*on_hyperparameters(self.process), *on_noise(self.process)]

    def predict(self, x: Tensor, noise: bool = True) -> tuple[Tensor, Tensor]:
        mean, variance = self.process.marginals(x)
        return mean, (variance + noise * self.process.noise_variance()).sqrt()

    def predict_mean(self, x: Tensor) -> Tensor:
        """Return the mean alone. That saves the standard deviation's cost, which is quadratic in the training rows."""
        return self.process.marginals(x, with_variance=False)[0]

    def predict_joint(self, x: Tensor, noise: bool = True, prior: bool = False) -> tuple[Tensor, Tensor]:
        """Return the posterior mean (n,) and full covariance (n, n), or with `prior` those of the prior."""
        require_matrices(6, len(x), self.device, f"The covariance of {len(x):,} rows", "ask for fewer at once")
        mean, covariance = self.process.joint(x, prior)
        covariance.diagonal().add_(noise * self.process.noise_variance())
        return mean, covariance

    def sample_functions(self, x: Tensor, n: int, prior: bool = False) -> Tensor:
        """Draw n functions at the rows of x, as (rows, n)."""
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
    """Gaussian-process classification: p(y = 1 | x) = sigmoid(f(x)), with f ~ GP(0, kernel).

    Laplace's method approximates f's posterior by a Gaussian at its mode, and the hyperparameters maximize the
    marginal likelihood that follows. With more than two classes, each has a function against the rest.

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
    exhibits = ("classification", "hyperparameters", "predictions")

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
        super().__init__()
        self.save_hyperparameters()
        self._tree = parse_kernel(kernel)

    def _build(self) -> None:
        self.process = Classification(self.schema, self._tree, self.hparams["ard"])

    def _fit(self, rows: Tensor) -> None:
        self._require_memory(max(4, 1 + self.process.classes) + (0.2 if rows.is_cpu else 2), len(rows), "knn")
        self._require_classes(rows[:, -1])
        self.process.observe(self._inputs_of(rows), rows[:, -1])
        self._search_hyperparameters()

    def _finish(self) -> None:
        total = sum(mode.log_marginal_likelihood.item() for mode in self.process.posterior)
        self.fit_statistics = {"log_marginal_likelihood": total}
        self.notes += on_hyperparameters(self.process)

    def predict_latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return f's mean and variance: (n, 1) for two classes, where f favours the second, and else (n, classes)."""
        return self.process.marginals(x)

    def predict_log_proba(self, x: Tensor) -> Tensor:
        mean, variance = self.predict_latent(x)
        mean = torch.cat([-mean, mean], 1) if mean.shape[1] == 1 else mean
        parts = zip(mean.split(1024), variance.sqrt().expand_as(mean).split(1024), strict=True)
        return torch.cat([laplace.log_expected_sigmoid(*part) for part in parts]).log_softmax(1)
