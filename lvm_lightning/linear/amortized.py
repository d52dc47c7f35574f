"""PPCA and factor analysis with a learned encoder, trained like a VAE."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning._options import checked
from lvm_lightning.core.training.gradient import GradientModule, Patience
from lvm_lightning.core.training.optimizers import Factory
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.linear.amortized_bounds import GaussianBound, GradedBound
from lvm_lightning.linear.base import LinearDensity
from lvm_lightning.linear.em_steps import Expected, Parameters, ppca
from lvm_lightning.linear.factor_analysis import FactorModel, Rotation
from lvm_lightning.linear.factor_search import best_for_rows
from lvm_lightning.linear.item_factors import ItemFactors, factors_for
from lvm_lightning.linear.moments import Covariance, Moments, is_wide
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.parts import networks, standardizing
from lvm_lightning.parts.posteriors import LOG_VAR_RANGE, DiagonalNormal
from lvm_lightning.vae.observation import MIN_STD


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
    raw_intercepts: nn.Parameter  # only with ordinal columns

    @property
    def _bound(self) -> GaussianBound:
        return GradedBound(self, part) if isinstance(part := self.gaussian, ItemFactors) else GaussianBound(self)

    def _build(self) -> None:
        width, size = self.schema.width, self.latent_dim
        self.gaussian, self.uncertainty = factors_for(self.schema), ParameterPosterior(self._isotropic)
        self.decoder = nn.Linear(size, width)
        self.raw_log_std = nn.Parameter(torch.zeros(1 if self._isotropic else width))
        self.encoder = networks.GapEncoder(width, 2 * size, self.hparams["encoder"] == "mlp")
        self._bound.build()

    def _initialize(self, rows: Tensor) -> None:
        self.latent_dim = self._choose_size(rows, len(rows))
        self._build()
        self._bound.start(rows)
        self.decoder.bias.zero_()
        self._bound.publish()

    def _set_up(self, stage: str) -> None:
        super()._set_up(stage)
        if stage == "fit":
            is_whole = (count := len(self._sample)) < self._sample_size(self.schema.width)
            self._observe(count if is_whole else max(count, self._fitted_with.get("rows", 0)))

    def _sampler_start(self, rows: Tensor) -> Parameters:
        """The decoder of real columns starts at random, so the sampler starts from PPCA's closed form."""
        if isinstance(self.gaussian, ItemFactors):
            return super()._sampler_start(rows)
        origin = rows.new_zeros(rows.shape[1])
        data = Covariance(Moments.of(rows, origin, is_wide(rows)), origin, origin + 1)
        return ppca(data, *data.principal(self.latent_dim), self._noise_floor)[0]

    def _copy_of_weights(self) -> dict[str, Tensor]:
        """Training does not change the parameters' posterior, so an epoch's copy need not wait for its sampler."""
        weights = GradientModule._copy_of_weights(self._with_known_parameters())
        return {key: value for key, value in weights.items() if not key.startswith("uncertainty.")}

    def _inputs(self, x: Tensor) -> Tensor:
        return self.gaussian.standardize(x).to(self.decoder.weight.dtype)

    def _encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = self.encoder(self._bound.features(rows)).to(rows.dtype).chunk(2, 1)
        return mean, log_var.clamp(*LOG_VAR_RANGE)

    def objective(self, x: Tensor) -> dict[str, Tensor]:
        if self.training:
            return {"objective": self._bound.estimate(self._inputs(x)).mean()}
        self._bound.publish()
        return self._exact_terms(x)

    def posterior(self, x: Tensor) -> Distribution:
        """Return the encoder's q(z | x), with gradients. Its z is the networks', before the rotation of `embed`."""
        return DiagonalNormal(*self._encode(self._inputs(x.to(self.device))))

    def observation(self, z: Tensor) -> Distribution:
        """Return p(x | z) of real columns in their own units, with gradients, for the z of `posterior`."""
        return self._bound.observation(z)

    def elbo(self, x: Tensor) -> Tensor:
        """Return each row's ELBO, with gradients. With ordinal columns it is the importance-weighted bound."""
        return self._bound.value(self.gaussian.standardize(x)) + self.gaussian.log_jacobian(x)

    @torch.no_grad()
    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the encoder's q(z | x), in the coordinates of `embed`."""
        mean, log_var = (part.double() for part in self._encode(self._inputs(x.to(self.device))))
        to_reported = torch.linalg.pinv(self.gaussian.weight) @ self.decoder.weight.double()
        to_reported = to_reported.T @ self.gaussian.axes
        return mean @ to_reported, (log_var.exp() @ to_reported.square()).sqrt()

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        return self._bound.scores(x)

    def _exact_terms(self, x: Tensor) -> dict[str, Tensor]:
        means = {key: values.mean() for key, values in self._row_scores(x).items()}
        return {"objective": means["elbo"], **means}

    def _epoch_scores(self) -> dict[str, float]:
        self._bound.publish()
        return {f"train/{key}": value.item() for key, value in self._exact_terms(self._watched).items()}

    def on_train_start(self) -> None:
        super().on_train_start()
        self._watched = self.schema.flatten(self._sample_of(self._sample), torch.float64)

    @torch.no_grad()
    def _finish(self) -> None:
        self._bound.publish()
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
        standardize: standardizing.Standardize = "auto",
        parameter_uncertainty: bool = True,
        encoder: Literal["linear", "mlp"] = "linear",
        lr: PositiveFloat = 0.01,
        patience: Patience = "auto",
        cuda_graph: bool = True,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr, patience, cuda_graph, optimizer, scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])
        self.needs = standardizing.needs_of(standardize)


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
        parameter_uncertainty: bool = True,
        encoder: Literal["linear", "mlp"] = "linear",
        lr: PositiveFloat = 0.01,
        patience: Patience = "auto",
        cuda_graph: bool = True,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr, patience, cuda_graph, optimizer, scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])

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
                f"The training stopped {best - own:.3f} nats per row below the best solution that a search finds, so "
                "its loadings may mislead; use model=fa, or inference='exact'."
            )
