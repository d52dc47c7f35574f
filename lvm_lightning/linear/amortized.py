"""PPCA and factor analysis with a learned encoder, trained like a VAE."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from lvm_lightning._options import checked
from lvm_lightning.core.numerics.densities import kl_to_standard_normal, log_mean_exp
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.core.training.gradient import GradientModule, Patience
from lvm_lightning.core.training.optimizers import Factory
from lvm_lightning.core.training.private_api import is_fitting
from lvm_lightning.core.training.steadying import FirstLayers
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.linear import base, diagnostics, factor_gibbs, sizing
from lvm_lightning.linear.base import LinearModule, with_known_parameters
from lvm_lightning.linear.em_steps import Expected, ppca
from lvm_lightning.linear.factor_search import best_for_rows
from lvm_lightning.linear.item_factors import ItemFactors, factors_for
from lvm_lightning.linear.items import GRIDS
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide
from lvm_lightning.linear.observation import GaussianColumns, GradedColumns
from lvm_lightning.linear.parameter_posterior import ParameterPosterior
from lvm_lightning.linear.solution import FactorSolution, Rotation
from lvm_lightning.parts import networks, standardizing
from lvm_lightning.parts.posteriors import draw, log_density
from lvm_lightning.parts.priors import Prior
from lvm_lightning.parts.standardizer import require_finite
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.observation import MIN_STD


class _Amortized(AutoencoderModule):
    """An autoencoder whose decoder is W z + mu. Adam maximizes its ELBO over W, mu, D and the encoder.

    The likelihood is known, so the amortization gap, log p(x) - ELBO = KL(q || p(z | x)), is logged too. Once the
    model is fitted it answers exactly; `encode` gives the encoder's own answer.

    Parameters
    ----------
    encoder : {"linear", "mlp"}
        The network of amortized inference. The multilayer perceptron suits data with many gaps.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.
    """

    log_likelihood_kind: ClassVar[Any] = "exact"
    needs = Needs()
    report_sections: ClassVar[tuple[str, ...]] = ("weights",)
    latent_title = "components"
    latent_dim = 1  # until the data has been seen
    _isotropic, _noise_floor, _is_confirmatory = True, MIN_STD**2, False

    decoder: nn.Linear
    likelihood: GaussianColumns

    def _build(self) -> None:
        width, size = self.schema.width, self.latent_dim
        self.gaussian, self.uncertainty = factors_for(self.schema), ParameterPosterior(self._isotropic)
        if isinstance(part := self.gaussian, ItemFactors):
            self.likelihood = GradedColumns(part)
            self.log_likelihood_kind = "exact" if size in GRIDS else "importance estimate"  # type: ignore[misc]
        else:
            self.likelihood = GaussianColumns(part, self._isotropic)
        self.importance_samples = self.likelihood.importance_samples
        self.decoder, self.prior = nn.Linear(size, width), Prior(size)
        self.encoder = networks.GapEncoder(width, 2 * size, self.hparams["encoder"] == "mlp")

    def _initialize(self, rows: Tensor) -> None:
        require_finite(rows)
        choose = sizing.components_for if self._isotropic else sizing.factors_among
        self.latent_dim = choose(self.schema, self.hparams["latent_dim"], rows, len(rows))
        self._build()
        if isinstance(part := self.gaussian, ItemFactors):
            weight, raw, _, noise = part.start(rows.double(), self.latent_dim)
            self.decoder.weight.copy_(weight)
            self.likelihood.get_parameter("raw_intercepts").copy_(raw)
            self.likelihood.raw_log_std.copy_(noise.log() / 2)
        else:
            part.standardizer.center, scale = self.schema.measured_on(rows)
            standardize = not self._isotropic or self.hparams["standardize"]
            part.standardizer.unit = standardizing.choose(
                self.schema, scale.square(), rows, self.latent_dim, standardize
            )
            self.decoder.weight.mul_(0.1)
        self.decoder.bias.zero_()
        self.likelihood.publish(self.decoder)

    def _prepare_fit(self, sample: Tensor) -> None:
        """The decoder of real columns starts at random, so their sampler starts from PPCA's closed form."""
        is_whole, start = len(sample) < self._sample_size(self.schema.width), None
        if is_whole and factor_gibbs.is_small(len(sample), self.schema.width) and self.importance_samples == 1:
            origin = (rows := self.gaussian.standardizer(sample)).new_zeros(self.schema.width)
            data = SampleCovariance(Moments.of(rows, origin, is_wide(rows)), origin, origin + 1)
            start = ppca(data, *data.principal(self.latent_dim), self._noise_floor)[0]
        sizing.observe(
            self, len(sample) if is_whole else max(len(sample), self._fitted_with.get("rows", 0)), start=start
        )

    def _copy_of_weights(self) -> dict[str, Tensor]:
        """Training does not change the parameters' posterior, so an epoch's copy need not wait for its sampler."""
        weights = GradientModule._copy_of_weights(with_known_parameters(self))
        return {key: value for key, value in weights.items() if not key.startswith("uncertainty.")}

    def _choices(self) -> list[str]:
        return base.choices_of_units(self)

    # Training

    def _first_layers(self, rows: Tensor) -> FirstLayers:
        weights = [networks.first_layer(path).weight for path in self.encoder.paths]  # type: ignore[union-attr]
        return FirstLayers(weights, self.likelihood.features(self.likelihood.observe(rows, self.dtype)))

    def _noise(self, observed: Tensor, samples: int) -> Tensor:
        half = observed.new_empty(self.likelihood.draws // 2, len(observed), self.latent_dim).normal_()
        return torch.cat([half, -half])

    def _run_decoder(self, z: Tensor, c: Tensor | None = None) -> Tensor:
        """An ordinal column has its intercepts in place of a bias."""
        output = super()._run_decoder(z, c)
        if isinstance(part := self.gaussian, ItemFactors):
            return output - self.decoder.bias.index_fill(0, part.real, 0)
        return output

    def objective(self, x: Tensor, condition: Any = None) -> dict[str, Tensor]:
        if self.training:
            return {"objective": super().objective(x)["objective"]}
        self.likelihood.publish(self.decoder)
        return self._exact_terms(x)

    def _logged_settings(self) -> dict[str, float]:
        return {}

    def elbo(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Return each row's ELBO, with gradients. With ordinal columns it is the importance-weighted bound."""
        rows, units = self.gaussian.standardizer(x), self.gaussian.standardizer
        if self.importance_samples == 1:
            return self._closed_form_bound(rows) + units.log_jacobian(x)
        return self._weighted_bound(rows.to(self.dtype)).double() + units.of_logarithms(x)

    def _closed_form_bound(self, rows: Tensor) -> Tensor:
        q: Any = self._encode(rows.to(self.dtype))
        mean, log_var, weight = q.mean.double(), q.log_var.double(), self.decoder.weight.double()
        likelihood, f = self.likelihood.cells(self.decoder.bias.double() + mean @ weight.T)
        by_cell = likelihood.expected_log_prob(rows.nan_to_num(), f, log_var.exp() @ weight.square().T)
        return by_cell.masked_fill(rows.isnan(), 0).sum(1) - kl_to_standard_normal(mean, log_var).sum(1)

    def _weighted_bound(self, rows: Tensor) -> Tensor:
        with seeded(0, torch.device("cpu")):  # the same draws each time, so that two epochs can be compared
            halves = torch.randn(self.importance_samples // 2, 8, 1, self.latent_dim).to(rows)
        q, prior, bounds = self._encode(self.likelihood.features(rows)), self._prior(), []
        for half in halves.unbind(1):
            z = draw(q, noise := torch.cat([half, -half]).expand(-1, len(rows), -1))
            joint = self.likelihood.log_prob(rows, self._decode(z)) + prior.log_prob(z)
            bounds.append(log_mean_exp(joint - log_density(q, z, noise)))
        return torch.stack(bounds).mean(0)

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        """With ordinal columns, the log-likelihood is too costly for each epoch."""
        size = 1024 if self.importance_samples > 1 else max(1, 2**20 // self.schema.width)
        bound = torch.cat([_Amortized.elbo(self, rows) for rows in x.split(size)])
        if self.importance_samples > 1:
            return {"elbo": bound} if is_fitting(self) else {"log_likelihood": self.log_likelihood(x), "elbo": bound}
        return {"log_likelihood": (exact := self.log_likelihood(x)), "elbo": bound, "amortization_gap": exact - bound}

    def _exact_terms(self, x: Tensor) -> dict[str, Tensor]:
        means = {key: values.mean() for key, values in self._row_scores(x).items()}
        return {"objective": means["elbo"], **means}

    def _epoch_scores(self) -> dict[str, float]:
        self.likelihood.publish(self.decoder)
        return {f"train/{key}": value.item() for key, value in self._exact_terms(self._watched).items()}

    def on_train_start(self) -> None:
        super().on_train_start()
        self._watched = self.schema.flatten(sizing.sample_of(self._sample), torch.float64)

    @torch.no_grad()
    def _finish(self) -> None:
        self.likelihood.publish(self.decoder)
        self._turn()
        self._watched = torch.empty(0)

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        self.latent_dim = weights["decoder.weight"].shape[1]
        super()._restore(stored, weights)

    def _turn(self) -> None:
        base.turn_to_principal_axes(self)

    # Once it is fitted it answers exactly, as the model that EM fits does.

    log_likelihood: Any = LinearModule.log_likelihood
    embed, forward = LinearModule.embed, LinearModule.forward  # type: ignore[assignment]
    decode, reconstruct, impute = LinearModule.decode, LinearModule.reconstruct, LinearModule.impute
    sample_latent, sample = LinearModule.sample_latent, LinearModule.sample
    _with_known_parameters = with_known_parameters

    @property
    def _draws_its_parameters(self) -> bool:
        return not self.uncertainty.is_known

    def _draw_gaps(self, x: Tensor) -> Tensor:
        return self.uncertainty.drawn(self.gaussian).draw_gaps(x)

    @torch.no_grad()
    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the encoder's q(z | x), in the coordinates of `embed`.

        The z of `posterior` and `observation` is the networks' own, before that rotation.
        """
        q = self.posterior(x)
        to_reported = torch.linalg.pinv(self.gaussian.weight) @ self.decoder.weight.double()
        to_reported = to_reported.T @ self.gaussian.axes
        return q.mean.double() @ to_reported, (q.variance.double() @ to_reported.square()).sqrt()


class AmortizedPPCAModule(_Amortized, described_by=(LinearModule,)):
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
        super().__init__(lr=lr, patience=patience, cuda_graph=cuda_graph, optimizer=optimizer, scheduler=scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])
        self.needs = standardizing.needs_of(standardize)


class AmortizedFactorAnalysisModule(_Amortized, described_by=(LinearModule, FactorSolution)):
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
    needs = Needs(ordinal=True, logarithms=True)
    report_sections = ("factors", "item_curves")
    latent_title = "factors"
    _isotropic, _noise_floor = False, 1e-6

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
        super().__init__(lr=lr, patience=patience, cuda_graph=cuda_graph, optimizer=optimizer, scheduler=scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])

    @property
    def solution(self) -> FactorSolution:
        return FactorSolution(self.gaussian)

    @property
    def loadings(self) -> Tensor:
        """The standardized and rotated loadings (columns, factors); for oblique factors, the pattern."""
        return self.solution.loadings

    def _turn(self) -> None:
        diagnostics.finish_exploratory(self)

    def _review(self, train: Part) -> None:
        """Check the fit against the exact search: Adam follows one start, and is slow where a uniqueness runs to 0."""
        diagnostics.review(self, train, None)
        if not self.converged or isinstance(self.gaussian, ItemFactors):
            return
        rows, fitted = self.gaussian.standardizer(sizing.sample_of(train.rows)), self.gaussian.get()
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
