"""The Bayesian Gaussian-process latent variable model."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.numerics.ascent import Ascent, value_and_gradient
from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.core.training.all_rows import AllRows
from lvm_lightning.core.training.inference import FitState, Inference
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.data.statistics.scaling import center_and_scale
from lvm_lightning.errors import DivergedError
from lvm_lightning.gp.kernel_syntax import parse_kernel
from lvm_lightning.gp.latent_process import LatentProcess
from lvm_lightning.gp.sparse import choose_inducing
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide
from lvm_lightning.parts import standardizing
from lvm_lightning.parts.standardizer import Standardizer, imputed, require_finite

_STEPS = 50  # in an epoch
_FIRST_VARIANCE = 0.5  # of q; from a narrow one, spare dimensions stay on and take up the noise
_IN_USE = 0.05  # the least variance of a dimension's posterior means


@dataclass
class GPLVMState(FitState):
    ascent: Ascent = field(default_factory=Ascent)


class _AllRowsWithAscent(AllRows):
    state_type = GPLVMState


class GPLVMModule(PassModule):
    """The Bayesian GP-LVM: z ~ N(0, I), and each column is f_j(z) + noise, with f_j ~ GP(0, kernel).

    It is probabilistic PCA with a kernel in place of W. Both f and z are integrated out under a variational bound,
    so a latent dimension that the data do not need gets a long lengthscale, and its posterior stays at the prior.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions, some of which may be switched off. None takes 10, or one for each column.
    kernel : str
        A kernel expression as for gp, on the inputs z1, z2 and so on. The bound is exact for rbf alone and for
        linear, and approximate for any other.
    inducing : int
        The number m of inducing inputs. An iteration's time and memory grow as n m^2.
    standardize : bool or "auto"
        Whether each column is measured by its own standard deviation. "auto" does that unless they are of like scale.
    max_iter : int
        The largest number of iterations of L-BFGS.
    tol : float
        The fit has converged when fifty iterations gain less than this each, in nats per row.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.

    Examples
    --------
    >>> import lightning, torch
    >>> angle = torch.linspace(0, 4, 40)[:, None]
    >>> rows = torch.cat([angle.sin(), angle.cos(), angle], 1) + 0.05 * torch.randn(40, 3)
    >>> module = GPLVMModule(latent_dim=2, inducing=10)
    >>> lightning.Trainer(max_epochs=2, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.embed(rows)[0].shape
    torch.Size([40, 2])
    """

    name = "gplvm"
    title = "Bayesian GP-LVM"
    report_sections = ("latent_relevance",)
    log_likelihood_kind = "lower bound"
    _objective_name = "elbo"
    scored_training_rows = 2000  # each has an optimization of its own
    inference: Any

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        kernel: str = "rbf",
        inducing: PositiveInt = 50,
        standardize: standardizing.Standardize = "auto",
        max_iter: PositiveInt = 5000,
        tol: NonNegativeFloat = 1e-4,
    ) -> None:
        super().__init__(max_iter, tol)
        self.save_hyperparameters()
        self._tree = parse_kernel(kernel)
        self.needs = replace(self.needs, all_rows=True, logarithms=bool(standardize))

    def _build(self) -> None:
        self.latent_dim = self.hparams["latent_dim"] or min(10, self.schema.width)
        self.process = LatentProcess(self.latent_dim, self._tree)
        self.standardizer = Standardizer(self.schema)

    def _standardized(self, x: Tensor) -> Tensor:
        return require_finite(self.standardizer(x))

    def _start(self, rows: Tensor) -> None:
        """Start each row's q at its standardized principal components, and the inducing inputs among those."""
        (n, width), m, process = rows.shape, self.hparams["inducing"], self.process
        remedy = "fit a sample of the rows, lower inducing, or use vae"
        require_memory(24 * (n + 2 * width) * m**2, self.device, f"A GP-LVM of {n:,} rows", remedy)
        self.schema.require_values(rows.isnan().all(0))
        self.standardizer.center, scale = center_and_scale(self.schema.modelled(rows))
        self.standardizer.unit = standardizing.choose(
            self.schema, scale.square(), rows, self.latent_dim, self.hparams["standardize"]
        )
        x, zeros = self._standardized(rows), rows.new_zeros(width)
        data = SampleCovariance(Moments.of(x, zeros, is_wide(x)), zeros, zeros + 1)
        values, vectors = data.principal(min(self.latent_dim, width, n))
        generator = torch.Generator().manual_seed(0)
        mean = torch.randn(n, self.latent_dim, generator=generator, dtype=torch.float64).to(x) / 10
        scores = x.nan_to_num() @ (vectors * em_steps.signs_of_largest(vectors)) / values.sqrt()
        mean[:, : len(values)] = scores.where(values > 1e-10, mean[:, : len(values)])
        process.posteriors = torch.cat([mean, torch.full_like(mean, _FIRST_VARIANCE).log()], 1)
        process.z = choose_inducing(process.covariance, process.hyperparameters(), mean, m)
        self.inference.state.ascent = Ascent(process.point(), split=len(process.hyperparameters.theta))

    def _new_inference(self) -> Inference:
        return _AllRowsWithAscent(self)

    def _fit(self, rows: Tensor) -> None:
        if not len(self.process.z):
            self._start(rows)
        x, ascent, process, curve = self._standardized(rows), self.inference.state.ascent, self.process, self._curve
        jacobian, vector = -float(self.standardizer.log_jacobian(rows).sum()), process.hyperparameters
        bounds = torch.cat(
            [vector.bounds, x.new_tensor([[-30], [30]]).expand(2, len(ascent.point) - len(vector.theta))], 1
        )
        last = min(len(curve()) + _STEPS, self.hparams["max_iter"])
        while len(curve()) < last and not self.converged:
            value, gradient = value_and_gradient(lambda at: process.elbo(x, at), point := ascent.proposal(bounds))
            if (value + gradient.sum()).isfinite() and ascent.gains(float(value)):
                ascent.move(point, float(value), gradient)
                self._log_iteration((ascent.value - jacobian) / len(x))
                gain = curve()[-1] - curve()[-1 - _STEPS] if len(curve()) > _STEPS else torch.inf
                self.converged = gain < _STEPS * self.hparams["tol"]
            elif ascent.gradient is None:
                raise DivergedError("The bound is not finite at the start; check the kernel's values.")
            else:
                self.converged = not ascent.shorten()
        process.set(x, ascent.point)

    def _finish(self) -> None:
        in_use = int((self.process.posteriors[:, : self.latent_dim].var(0) > _IN_USE).sum())
        self.fit_statistics = {"elbo": self._curve()[-1], "active_units": in_use}
        if not in_use:
            self.notes.append("No latent dimension is in use: the model takes the columns for independent noise.")
        elif in_use == self.latent_dim < self.schema.width and self.hparams["latent_dim"] is None:
            self.notes.append(f"All {in_use} latent dimensions are in use, so there may be more; raise latent_dim.")

    @property
    def relevance(self) -> Tensor:
        """Each latent dimension's inverse squared lengthscale, as a share of the largest."""
        relevance = self.process.relevance()
        return relevance / relevance.max().clamp(min=1e-300)

    def _choices(self) -> list[str]:
        return standardizing.choices(self.hparams["standardize"], self.standardizer.unit)

    def _held_data(self) -> str:
        return "a latent point for each training row, from which the row can be rebuilt"

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Return a lower bound on the log density of each row's observed cells, given the training rows."""
        return self.process.infer(self._standardized(x))[1] + self.standardizer.log_jacobian(x)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of q(z | x), each (n, latent)."""
        mean, log_variance = self.process.infer(self._standardized(x))[0].chunk(2, 1)
        return mean, (log_variance / 2).exp()

    def decode(self, z: Tensor) -> Tensor:
        """Return the expected row at each latent point: (n, latent) -> (n, d)."""
        return self.standardizer.undo(self.process.at(z.to(self.standardizer.center))[0])

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x)[0])

    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each cell's standard deviation."""
        rows = self._standardized(x)

        def guess(gappy: Tensor) -> tuple[Tensor, Tensor]:
            mean, variance = self.process.moments(self.process.infer(rows[gappy])[0])
            return self.standardizer.moments(mean, (variance + self.process.noise_variance()).sqrt())

        return imputed(self.schema, x.to(rows.device), guess)

    def sample_latent(self, n: int) -> Tensor:
        return self.standardizer.center.new_empty(n, self.latent_dim).normal_()

    def sample(self, n: int) -> Tensor:
        return self._drawn_at(self.sample_latent(n))

    def _draw_gaps(self, x: Tensor) -> Tensor:
        mean, std = self.embed(x)
        return self._drawn_at(mean + std * torch.randn_like(mean))

    def _drawn_at(self, z: Tensor) -> Tensor:
        mean, variance = self.process.at(z)
        return self.standardizer.undo(mean + (variance + self.process.noise_variance()).sqrt() * torch.randn_like(mean))
