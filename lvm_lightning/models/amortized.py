"""PPCA and factor analysis with a learned encoder, trained like a VAE."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from lvm_lightning._options import checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.functional.densities import (
    kl_to_standard_normal,
    log_mean_exp,
    normal_log_prob,
    standard_normal_log_prob,
)
from lvm_lightning.functional.factor_search import best_for_rows
from lvm_lightning.functional.item_factors import GRIDS, Items
from lvm_lightning.functional.linear import Expected, Parameters
from lvm_lightning.models.factor_analysis import FactorModel, Rotation
from lvm_lightning.models.linear import LinearDensity
from lvm_lightning.nn import networks
from lvm_lightning.nn.item_factors import ItemFactors, factors_for
from lvm_lightning.nn.likelihoods import MIN_STD, floored
from lvm_lightning.nn.posteriors import LOG_VAR_RANGE, DiagonalNormal
from lvm_lightning.training.global_state import seeded
from lvm_lightning.training.gradient import GradientModule, Patience
from lvm_lightning.training.optimizers import Factory

_IMPORTANCE_SAMPLES = 10


class _Amortized(LinearDensity, GradientModule):
    """Adam maximizes the reparameterized ELBO over W, mu, D and an encoder q(z | x) = N(m(x), diag s^2(x)).

    The likelihood is known, so the amortization gap, log p(x) - ELBO = KL(q || p(z | x)), is logged too. Once the
    model is fitted it answers exactly; `encode` gives the encoder's own answer.

    Parameters
    ----------
    encoder : {"linear", "mlp"}
        The network of amortized inference. The multilayer perceptron suits data with many gaps.
    """

    needs = Needs()
    log_likelihood_kind: ClassVar[Any] = "exact"
    _noise_floor = MIN_STD**2
    latent_dim = 1  # until the data has been seen

    def _build(self) -> None:
        width, size = self.schema.width, self.latent_dim
        self.gaussian = factors_for(self.schema)
        self.decoder = nn.Linear(size, width)
        self.raw_log_std = nn.Parameter(torch.zeros(1 if self._isotropic else width))
        self.encoder = networks.GapEncoder(width, 2 * size, self.hparams["encoder"] == "mlp")

    def _initialize(self, rows: Tensor) -> None:
        self.latent_dim = self._choose_size(rows, len(rows))
        self._build()
        self.gaussian.center, scale = self.schema.measured_on(rows)
        self.gaussian.unit = self._unit(scale.square())
        self.decoder.weight.mul_(0.1)
        self.decoder.bias.zero_()
        self._publish()

    def _publish(self) -> None:
        """Copy the networks' parameters into the exact model."""
        noise = torch.exp(2 * floored(self.raw_log_std.double())).expand(self.schema.width)
        parts = self.decoder.bias, self.decoder.weight, noise
        self.gaussian.set(Parameters(*(part.detach().double().clone() for part in parts)))

    def _inputs(self, x: Tensor) -> Tensor:
        rows = self.schema.flatten(x, torch.float64)
        return ((rows - self.gaussian.center) / self.gaussian.unit).to(self.decoder.weight.dtype)

    def _encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = self.encoder(rows).to(rows.dtype).chunk(2, 1)
        return mean, log_var.clamp(*LOG_VAR_RANGE)

    def objective(self, x: Tensor) -> dict[str, Tensor]:
        if not self.training:
            self._publish()
            return self._exact_terms(x)
        rows = self._inputs(x)
        mean, log_var = self._encode(rows)
        noise = torch.exp(0.5 * log_var) * torch.randn_like(mean)
        z = torch.stack([mean + noise, mean - noise])  # an antithetic pair cancels most of the gradient's noise
        by_cell = normal_log_prob(rows.nan_to_num(), self.decoder(z).to(rows.dtype), floored(self.raw_log_std)).mean(0)
        elbo = by_cell.masked_fill(rows.isnan(), 0).sum(1) - kl_to_standard_normal(mean, log_var).sum(1)
        return {"objective": elbo.mean()}

    def posterior(self, x: Tensor) -> Distribution:
        """Return the encoder's q(z | x), with gradients. Its z is the networks', before the rotation of `embed`."""
        return DiagonalNormal(*self._encode(self._inputs(x.to(self.device))))

    def observation(self, z: Tensor) -> Distribution:
        """Return p(x | z) in the data's own units, with gradients, for the z of `posterior`."""
        mean = self.gaussian.center + self.gaussian.unit * self.decoder(z.to(self.decoder.weight))
        std, shape = self.gaussian.unit * floored(self.raw_log_std).exp(), self.schema.shape
        return Independent(Normal(mean.unflatten(-1, shape), std.view(shape)), len(shape))

    def elbo(self, x: Tensor) -> Tensor:
        """Return each row's ELBO, with gradients: (n, d) -> (n,)."""
        return self._elbo(self.gaussian.standardize(x))

    def _elbo(self, rows: Tensor) -> Tensor:
        """The ELBO has a closed form, since E (x - w'z)^2 = (x - w'mean)^2 + sum_i w_i^2 var_i."""
        weight, log_std = self.decoder.weight.double(), floored(self.raw_log_std.double())
        mean, log_var = (part.double() for part in self._encode(rows.to(self.decoder.weight.dtype)))
        by_cell = normal_log_prob(rows.nan_to_num(), self.decoder.bias.double() + mean @ weight.T, log_std)
        by_cell = by_cell - 0.5 * log_var.exp() @ weight.square().T * torch.exp(-2 * log_std) - self.gaussian.unit.log()
        return by_cell.masked_fill(rows.isnan(), 0).sum(1) - kl_to_standard_normal(mean, log_var).sum(1)

    @torch.no_grad()
    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the encoder's q(z | x), in the coordinates of `embed`."""
        mean, log_var = (part.double() for part in self._encode(self._inputs(x.to(self.device))))
        to_reported = torch.linalg.pinv(self.gaussian.weight) @ self.decoder.weight.double()
        to_reported = to_reported.T @ self.gaussian.axes
        return mean @ to_reported, (log_var.exp() @ to_reported.square()).sqrt()

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        bound, exact = self.gaussian.by_rows(x, lambda rows, has_gaps: (self._elbo(rows),))[0], self.log_likelihood(x)
        return {"log_likelihood": exact, "elbo": bound, "amortization_gap": exact - bound}

    def _exact_terms(self, x: Tensor) -> dict[str, Tensor]:
        means = {key: values.mean() for key, values in self._row_scores(x).items()}
        return {"objective": means["elbo"], **means}

    def _epoch_scores(self) -> dict[str, float]:
        self._publish()
        return {f"train/{key}": value.item() for key, value in self._exact_terms(self._watched).items()}

    def on_train_start(self) -> None:
        super().on_train_start()
        self._watched = self._sample_of(self._sample)

    @torch.no_grad()
    def _finish(self) -> None:
        self._publish()
        super()._finish()
        self._watched = torch.empty(0)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        self.latent_dim = weights["decoder.weight"].shape[1]
        super()._restore(stored, weights)


class AmortizedPPCAModule(_Amortized):
    """Probabilistic PCA, trained like a VAE: an encoder gives q(z | x), and Adam maximizes the ELBO on mini-batches.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = AmortizedPPCAModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.encode(rows)[0].shape
    torch.Size([100, 2])
    """

    name = "amortized_ppca"
    title = "Amortized probabilistic PCA"

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        standardize: bool = False,
        encoder: Literal["linear", "mlp"] = "linear",
        lr: PositiveFloat = 0.01,
        patience: Patience = "auto",
        cuda_graph: bool = True,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr, patience, cuda_graph, optimizer, scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])
        self.needs = Needs(keeps_constant_columns=not standardize)


class AmortizedFactorAnalysisModule(FactorModel, _Amortized):
    """Factor analysis, trained like a VAE: an encoder gives q(z | x), and Adam maximizes the ELBO on mini-batches.

    With ordinal columns it maximizes the importance-weighted bound of ten samples (Urban and Bauer, 2021), for any
    number of factors.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = AmortizedFactorAnalysisModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.loadings.shape
    torch.Size([6, 2])
    """

    name = "amortized_fa"
    title = "Amortized factor analysis"

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        rotation: Rotation = None,
        encoder: Literal["linear", "mlp"] = "linear",
        lr: PositiveFloat = 0.01,
        patience: Patience = "auto",
        cuda_graph: bool = True,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr, patience, cuda_graph, optimizer, scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])

    def _build(self) -> None:
        super()._build()
        if isinstance(part := self.gaussian, ItemFactors):
            self.raw_intercepts = nn.Parameter(torch.zeros(len(part.levels), int(part.levels.max()) - 1))
            self.log_likelihood_kind = "exact" if self.latent_dim in GRIDS else "importance estimate"  # type: ignore[misc]

    def _initialize(self, rows: Tensor) -> None:
        if not isinstance(self.gaussian, ItemFactors):
            return super()._initialize(rows)
        self.latent_dim = self._choose_size(rows, len(rows))
        self._build()
        weight, raw, noise = self.gaussian.start(rows.double(), self.latent_dim)
        self.decoder.weight.copy_(weight), self.decoder.bias.zero_(), self.raw_intercepts.copy_(raw)
        self.raw_log_std.copy_(noise.log() / 2)
        self._publish()

    def _items(self, part: ItemFactors, dtype: torch.dtype) -> Items:
        parameters = self.decoder.weight, self.raw_intercepts, self.decoder.bias, (2 * floored(self.raw_log_std)).exp()
        return part.items_of(*(each.to(dtype) for each in parameters))

    def _publish(self) -> None:
        if not isinstance(part := self.gaussian, ItemFactors):
            return super()._publish()
        part.set_items(Items(*(each.detach().clone() for each in self._items(part, torch.float64))))

    def _encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(part := self.gaussian, ItemFactors):  # answers run from -1.5 to 1.5, about as numbers do
            rows = rows.index_copy(1, part.ordinal, 3 * rows[:, part.ordinal] / (part.levels - 1) - 1.5)
        return super()._encode(rows)

    def _log_weights(self, part: ItemFactors, rows: Tensor, noise: Tensor) -> Tensor:
        mean, log_var = self._encode(rows)
        z = mean + torch.exp(0.5 * log_var) * noise
        log_ratio = (standard_normal_log_prob(z) - standard_normal_log_prob(noise) + 0.5 * log_var).sum(2)
        jacobian = (~rows.isnan()).to(rows) @ part.unit.log().to(rows)
        with torch.autocast(rows.device.type, enabled=False):
            return self._items(part, rows.dtype).log_prob(rows, z) + log_ratio - jacobian

    def objective(self, x: Tensor) -> dict[str, Tensor]:
        if not (isinstance(part := self.gaussian, ItemFactors) and self.training):
            return super().objective(x)
        rows = self._inputs(x)
        noise = rows.new_empty(_IMPORTANCE_SAMPLES // 2, len(rows), self.latent_dim).normal_()
        return {"objective": log_mean_exp(self._log_weights(part, rows, torch.cat([noise, -noise]))).mean()}

    def elbo(self, x: Tensor) -> Tensor:
        """Return each row's ELBO, with gradients. With ordinal columns it is the importance-weighted bound."""
        if not isinstance(part := self.gaussian, ItemFactors):
            return super().elbo(x)
        rows = self._inputs(x.to(self.device))
        with seeded(0, torch.device("cpu")):  # the same draws each time, so that two epochs can be compared
            noise = torch.randn(_IMPORTANCE_SAMPLES // 2, 8, 1, self.latent_dim).to(rows)
        bounds = (self._log_weights(part, rows, torch.cat([own, -own])) for own in noise.unbind(1))
        return torch.stack(list(map(log_mean_exp, bounds))).mean(0).double()

    def observation(self, z: Tensor) -> Distribution:
        """Return p(x | z) of real columns in their own units, with gradients, for the z of `posterior`."""
        if isinstance(self.gaussian, ItemFactors):
            raise InputError("observation is for real columns; with ordinal ones use decode or sample.")
        return super().observation(z)

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        if not isinstance(self.gaussian, ItemFactors):
            return super()._row_scores(x)
        scores = {"elbo": torch.cat([self.elbo(rows) for rows in x.split(1024)])}
        return scores if self._is_fitting() else {"log_likelihood": self.log_likelihood(x), **scores}

    def _review(self, train: Part) -> None:
        """Check the fit against the exact search: Adam follows one start, and is slow where a uniqueness runs to 0."""
        super()._review(train)
        if not self.converged or isinstance(self.gaussian, ItemFactors):
            return
        rows, fitted = self.gaussian.standardize(self._sample_of(train.rows)), self.gaussian.get()
        best, own = (
            float(Expected.of_rows(rows, model).log_likelihood) / len(rows)
            for model in (best_for_rows(rows, fitted, self._noise_floor), fitted)
        )
        overfit = 0 if len(rows) == train.size else (fitted.weight.numel() + 2 * self.schema.width) / len(rows)
        if best - own > 0.01 + overfit:
            self.notes.append(
                f"The training stopped {best - own:.3f} nats a row below the best solution that a search finds, so "
                "its loadings may mislead; use model=fa, or inference='exact'."
            )
