"""The variational autoencoder."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lvm_lightning._docstrings import is_ours
from lvm_lightning._options import checked
from lvm_lightning.core.numerics.distributions import described
from lvm_lightning.core.training.global_state import ONE_AT_A_TIME, evaluating, seeded
from lvm_lightning.core.training.gradient import Patience
from lvm_lightning.core.training.optimizers import Factory, Pace
from lvm_lightning.core.training.own_parts import noting_calls
from lvm_lightning.core.training.private_api import is_fitting
from lvm_lightning.core.training.steadying import FirstLayers
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.sparse import rows_held_dense
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.parts import (
    conditions,
    flow,  # noqa: F401  (it registers its prior)
    networks,
)
from lvm_lightning.parts.conditions import as_tensor
from lvm_lightning.parts.posteriors import ACTIVE_VARIANCE, divergence, draw
from lvm_lightning.parts.priors import PRIORS, ConditionalPrior, Prior, takes_condition
from lvm_lightning.vae.architecture import Networks, first_layers_of
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.calibration import FEWEST_ROWS, MOST_COLUMNS, Calibration
from lvm_lightning.vae.choice import REASONS, observation_model_for, support_of
from lvm_lightning.vae.clusters import PriorUpdates, updates_of
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.diagnostics import on_fit
from lvm_lightning.vae.importance import ImportanceSampler
from lvm_lightning.vae.observation import ObservationModel
from lvm_lightning.vae.output_activations import BOUNDED
from lvm_lightning.vae.own_likelihood import OwnLikelihood, decoder_shape, distribution_from, input_coding
from lvm_lightning.vae.own_networks import decoder_activation, own_latent_shape, require_input
from lvm_lightning.vae.pixels import BinaryPixels, CensoredPixels, DiscretizedPixels, RealPixels, suited_likelihood
from lvm_lightning.vae.uncertainty import FEW_ROWS, ParameterUncertainty, RowFactors, log_prior

_PARTS = ("encoder", "decoder", "likelihood", "prior")
_QUICKEST_NOISE = 10.0  # times the learning rate
_ROWS_FOR_A_PLAIN_PACE = 400
_STEPS_TO_SETTLE = 50  # at its quickest, the noise then can have grown from its start to a column's whole spread


class VAEModule(AutoencoderModule):
    """A variational autoencoder: z ~ p(z) and x ~ p(x | decoder(z)), with q(z | x) = N(mu(x), diag sigma^2(x)).

    Adam maximizes ELBO = E_q log p(x | z) - KL(q || p). The networks are sized from the data when the fit starts.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions. None takes one for each column or each 12 pixels, and at most 20.
    likelihood : str or torch.nn.Module
        The distribution p(x | z). "auto" gives each column of a table its own, and chooses for images among
        "bernoulli", "censored", "discretized" and "gaussian". "student_t" is for numbers with outliers.
        "negative_binomial" and "poisson" are for a count matrix, with each row's total as its size factor. A module
        takes the decoder's output, and returns a torch distribution over whole rows.
    variance : {"shared", "decoder"}
        Whether the variance of a Gaussian or censored likelihood is learned once (for each column of a table), or by
        the decoder.
    parameter_uncertainty : bool
        Whether a table's standard deviations and multiple imputations allow for the errors of the fitted parameters,
        which on few rows also get weak priors. False maximizes the ELBO alone, and takes the result as known.
    network : {"auto", "mlp", "conv"}
        The kind of the networks. "auto" is convolutional for images of more than 1,024 values.
    hidden : list of int or None
        The widths or channels of the hidden layers. None sizes them from the data.
    activation : {"silu", "relu", "tanh"}
        The nonlinearity of the hidden layers.
    encoder : torch.nn.Module or None
        Your own encoder, which returns q(z | x) as a torch distribution, or its means and log variances.
        docs/own-parts.md gives the shapes.
    decoder : torch.nn.Module or None
        Your own decoder, which returns the likelihood's parameters.
    prior : {"standard", "mixture", "vamp", "stick_breaking", "flow", "conditional"} or torch.nn.Module
        The prior p(z): N(0, I), a learned mixture of Gaussians, the VampPrior, a Dirichlet-process mixture that finds
        clusters, a normalizing flow, a Gaussian that depends on the condition, or a module that returns a torch
        distribution over a whole z.
    prior_components : int
        The number of components of a prior that is a mixture. For "stick_breaking" it is the most that may be used.
    beta : float
        The weight of the KL term.
    total_correlation : float or None
        The weight of that term's part which measures how the latent dimensions depend on each other, as in the
        beta-TCVAE. None leaves it at `beta`.
    warmup_epochs : int
        The number of epochs over which those weights rise to their values.
    free_bits : float
        The KL divergence, in nats, that each latent dimension may have without a penalty.
    importance_samples : int
        The number of draws of z in training. Above 1, the objective is the importance-weighted bound.
    eval_samples : int
        The number of draws that estimate a row's log-likelihood.
    proposal : {"encoder", "laplace"}
        Where those draws come from: q(z | x), or a Gaussian that is fitted to each row's posterior. That makes the
        estimate tighter, and costs about as much as four more draws for each latent dimension.

    Attributes
    ----------
    latent_dim : int
        The number of latent dimensions in the fitted model.

    Examples
    --------
    >>> import lightning, torch
    >>> rows = torch.randn(100, 2) @ torch.randn(2, 6) + torch.randn(100, 6)
    >>> module = VAEModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.embed(rows)[0].shape
    torch.Size([100, 2])
    """

    report_sections = ("vae",)
    name = "vae"
    title = "Variational autoencoder"
    needs = Needs(val_fraction=0.1, categories=True, ordinal=True, conditions=True)
    log_likelihood_kind = "importance estimate"
    scored_training_rows = 2000
    _free_on_resume = (*AutoencoderModule._free_on_resume, "eval_samples", "proposal")
    _free_on_load = ("lr", "beta", "total_correlation", "warmup_epochs", "free_bits", "importance_samples")

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        likelihood: str | nn.Module = "auto",
        variance: Literal["shared", "decoder"] = "shared",
        parameter_uncertainty: bool = True,
        network: Literal["auto", "mlp", "conv"] = "auto",
        hidden: list[PositiveInt] | None = None,
        activation: Literal["silu", "relu", "tanh"] = "silu",
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: Literal["standard", "mixture", "vamp", "stick_breaking", "flow", "conditional"] | nn.Module = "standard",
        prior_components: PositiveInt = 50,
        beta: NonNegativeFloat = 1.0,
        total_correlation: NonNegativeFloat | None = None,
        warmup_epochs: NonNegativeInt = 0,
        free_bits: NonNegativeFloat = 0.0,
        importance_samples: PositiveInt = 1,
        eval_samples: PositiveInt = 200,
        proposal: Literal["encoder", "laplace"] = "encoder",
        lr: PositiveFloat = 3e-3,
        patience: Patience = "auto",
        cuda_graph: bool = True,
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr=lr, patience=patience, cuda_graph=cuda_graph, optimizer=optimizer, scheduler=scheduler)
        given = dict(zip(_PARTS, (encoder, decoder, likelihood, prior), strict=True))
        not_plain = [name for name, part in given.items() if not isinstance(part, str)]
        self.save_hyperparameters(ignore=[*not_plain, "optimizer", "scheduler"])
        self.beta, self.warmup_epochs, self.free_bits = beta, warmup_epochs, free_bits
        self.importance_samples, self.eval_samples, self.proposal = importance_samples, eval_samples, proposal
        self.total_correlation = total_correlation
        self.kl_weight.fill_(beta)
        support = support_of(likelihood) if isinstance(likelihood, str) else None
        if support == "count":
            self.needs = replace(self.needs, counts=True, categories=False, ordinal=False, keeps_constant_columns=True)
        elif support == "real" and decoder is None:  # a user's own part is written for the cells
            self.needs = replace(self.needs, logarithms=encoder is None)
        elif isinstance(likelihood, nn.Module):
            self.needs = replace(self.needs, wild_cells="warn")  # it may not take gaps
        self._built: dict[str, nn.Module] = {}  # any other part is the user's, whether given here or assigned later
        self._pixel_likelihood: str | None = None  # what "auto" chose for the training images
        self._gives_chances = False  # the user's decoder ends in a sigmoid
        self._is_uncertain = parameter_uncertainty  # unless a checkpoint was fitted without
        self.uncertainty: ParameterUncertainty | None = None
        self._calibration: Calibration | None = None
        self._updates = updates_of(None)
        self._prior_weight = 0.0  # of the parameters' log prior in a row's objective, during a fit
        for name, part in given.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)

    def _own_parts(self) -> dict[str, object]:
        parts = {name: getattr(self, name, None) for name in _PARTS}
        return super()._own_parts() | {name: part for name, part in parts.items() if part is not self._built.get(name)}

    # Building

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        self.schema, self._pixel_likelihood = schema, None
        self._gives_chances = (activation := decoder_activation(self, self._chosen_latent_shape())) == "sigmoid"
        if schema.is_image and self.hparams.get("likelihood") == "auto":
            self._pixel_likelihood = suited_likelihood(schema, rows, "decoder" in self._own_parts(), activation)
        super()._build_and_initialize(schema, rows)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.trainer.ckpt_path:  # a stored fit goes on as it was
            return
        activation, model = decoder_activation(self, self.latent_shape), self.observation_model
        if isinstance(model, BinaryPixels):
            model.takes_chances = self._gives_chances = activation == "sigmoid"
        if activation is not None and not model.takes_outputs_within(*BOUNDED[activation], self._sample):
            raise InputError(
                f"The decoder ends in a {activation}, but its outputs must be free to take any value, as the "
                f"likelihood takes them for {model.output_meaning}; leave the {activation} out."
            )

    def _description(self) -> dict[str, Any]:
        """A part that was assigned after the fit has not been called yet."""
        if (own := self._own_parts()).keys() & {*_PARTS} - self._calls.keys():
            zeros = self.kl_weight.new_zeros
            with evaluating(self), noting_calls(own, self._calls):
                self._prior(), self._decode(zeros(2, self.latent_dim))
                self._encode(zeros(2, *self.observation_model.input_shape, dtype=self.dtype))
        return super()._description() | {
            "pixel_likelihood": self._pixel_likelihood,
            "gives_chances": self._gives_chances,
            "calibration": self._calibration and asdict(self._calibration),
        }

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        chosen = stored.get("pixel_likelihood") if self.hparams.get("likelihood") == "auto" else None
        self._is_uncertain = any(key.startswith("uncertainty.") for key in weights)
        built = self._pixel_likelihood, self._gives_chances, self.uncertainty is not None
        self._pixel_likelihood, self._gives_chances = chosen, stored.get("gives_chances", False)
        if built != (self._pixel_likelihood, self._gives_chances, self._is_uncertain):
            vars(self).pop("schema", None)  # so that it is built again
        super()._restore(stored, weights)
        self._calibration = Calibration.from_dict(own) if (own := stored.get("calibration")) else None

    def _choices(self) -> list[str]:
        if isinstance(self.likelihood, BinaryPixels) and self._gives_chances:
            return ["the decoder ends in a sigmoid, so its outputs are the chances of a bernoulli likelihood"]
        return [REASONS[self._pixel_likelihood]] if self._pixel_likelihood and self.schema.inferred else []

    def _build(self) -> None:
        options, own = self.hparams, {name: part for name, part in self._own_parts().items() if name in _PARTS}
        for part in own.values():
            part.to("cpu")  # type: ignore[attr-defined]
        self.latent_shape = self._chosen_latent_shape()
        self.latent_dim = math.prod(self.latent_shape)
        if self.schema.conditions:
            self.idle_units = conditions.IdleUnits(self.latent_dim)
        if "likelihood" not in own:
            name, shared = self._pixel_likelihood or options["likelihood"], options["variance"] == "shared"
            chosen = observation_model_for(self.schema, name, shared, not self._has_own_network(), self._gives_chances)
            likelihood = self._add("likelihood", chosen)
            shapes: tuple[tuple[int, ...], tuple[int, ...]] = likelihood.input_shape, (likelihood.n_outputs,)
        else:
            with evaluating(self):
                outputs = self.schema.shape if "decoder" in own else decoder_shape(self.likelihood, self.schema)
            shapes = input_coding(self.schema).input_shape, outputs
        device = self.trainer.strategy.root_device if is_fitting(self) else self.device  # it is built before it moves
        plan = Networks(options, self.schema, self.latent_dim, *shapes, keeps_shape="likelihood" in own)
        plan.require_memory(options["prior_components"] if self._has_built_in_mixture() else 0, device)
        for name, network in zip(_PARTS, plan.make(), strict=False):
            if name not in own:
                self._add(name, network)
        if "prior" not in own:
            self._add("prior", self._built_in_prior(shapes[0]))
        if isinstance(self.prior, Prior):
            self.prior.encode = self._encode
        if "decoder" in own:
            require_input(self, "decoder", self.latent_shape, "the latent point")
        if "encoder" in own:
            table = "each standardized cell or one-hot category, then a flag for each column's gap"
            require_input(self, "encoder", shapes[0], "the image" if self.schema.is_image else table)
        if "likelihood" in own:
            self._adapt_likelihood()
        self.uncertainty = (
            ParameterUncertainty(self.schema) if self._is_uncertain and self.observation_model.flags_gaps else None
        )

    def _built_in_prior(self, input_shape: tuple[int, ...]) -> Prior:
        if (kind := PRIORS[self.hparams["prior"]]) is ConditionalPrior:
            if not self.schema.conditions:
                raise InputError("prior=conditional needs a condition; give data.condition, or fit(condition=).")
            input_shape = (conditions.width_of(self.schema.conditions),)
        return kind(self.latent_dim, self.hparams["prior_components"], input_shape)

    def _add(self, name: str, part: Any) -> Any:
        self.add_module(name, part)
        self._built[name] = part
        return part

    def _chosen_latent_shape(self) -> tuple[int, ...]:
        """Return the shape of the z that the decoder gets. A built-in decoder takes it flat."""
        size, own = self.hparams["latent_dim"], own_latent_shape(self)
        if own is not None and size in (None, math.prod(own)):
            return own if "decoder" in self._own_parts() else (math.prod(own),)
        # Neighbouring pixels say much the same, and spare dimensions blur the samples.
        return (size or min(20, max(2, self.schema.width // 12) if self.schema.is_image else self.schema.width),)

    def _has_own_network(self) -> bool:
        """Say whether a network is the user's, and so is written for pixels in the data's own units."""
        return bool(self._own_parts().keys() & {"encoder", "decoder"})

    @property
    def observation_model(self) -> ObservationModel:
        if isinstance(likelihood := self.likelihood, ObservationModel):
            return likelihood
        if not hasattr(self, "adapter") or self.adapter.part is not likelihood:  # it was assigned after the fit
            self._adapt_likelihood()
        return self.adapter

    def _adapt_likelihood(self) -> None:
        z = self.kl_weight.new_zeros(2, self.latent_dim, dtype=self.dtype)
        with evaluating(self), torch.inference_mode(False):
            example = distribution_from(self.likelihood, self._run_decoder(z), 2, self.schema)
            adapter = OwnLikelihood(self.schema, self.likelihood, example, not self._has_own_network()).to(z.device)
        self.adapter: OwnLikelihood = adapter.train(self.training)

    def _initialize(self, rows: Tensor) -> None:
        model, own = self.observation_model, self._own_parts()
        model.check(rows)
        if isinstance(model, CensoredPixels):
            model.measure_ends(rows)
        if self.uncertainty is not None:
            self.uncertainty.count(rows, max(len(rows), self._fitted_with.get("rows", 0)))
        observed = model.learned_from(model.observe(rows, self.dtype))
        model.measure_rows(observed)
        features = model.features(observed)
        if "encoder" not in own:
            networks.centre_encoder(self.encoder, features.mean(0), self._neutral(1))
        if "likelihood" not in own:
            typical_output = model.initialize(observed)
            if "decoder" not in own:
                networks.bias_decoder(self.decoder, typical_output)
        if "prior" not in own:
            self.prior.initialize(features)  # type: ignore[operator]

    def _sample_size(self, width: int) -> int:
        most = super()._sample_size(width)
        return min(most, rows_held_dense(width)) if self.needs.counts else most

    def _prepare_fit(self, rows: Tensor) -> None:
        model, few = self.observation_model, rows[:2].to(self.kl_weight.device)
        self._try_posterior(model.features(model.observe(few, self.dtype)))
        if self.proposal == "laplace" and not self._has_gaussian_posterior:
            raise InputError("proposal=laplace needs an encoder that gives a diagonal Gaussian; leave it out.")
        if isinstance(model, OwnLikelihood):
            observed = model.observe(rows[:1000].to(few.device), self.dtype)
            model.require_support(observed, self._decode(observed.new_zeros(len(observed), self.latent_dim)))
        anywhere = [0.0] * len(self.schema.conditions) or None
        if self._own_parts() and not AutoencoderModule.objective(self, few, anywhere)["kl"].isfinite():
            raise InputError(
                f"The prior, {described(self._prior())}, gives no density to some z that the posterior can draw; give "
                "the encoder a distribution on the prior's support."
            )

    def _has_built_in_mixture(self) -> bool:
        return "prior" not in self._own_parts() and PRIORS[self.hparams["prior"]].has_components

    def _idle_options(self) -> dict[str, str]:
        idle, own = super()._idle_options(), self._own_parts().keys()
        if not self._has_built_in_mixture():
            idle["prior_components"] = "to prior=mixture, vamp or stick_breaking"
        if not isinstance(self.likelihood, RealPixels | Columns):
            idle["variance"] = "to a built-in Gaussian or censored likelihood"
        if not self.observation_model.flags_gaps:
            idle["parameter_uncertainty"] = "to a table whose likelihood is auto, gaussian or your own"
        if self.importance_samples > 1:
            idle["total_correlation"] = "with importance_samples=1"
        if own >= {"encoder", "decoder"}:
            idle |= dict.fromkeys(("network", "hidden", "activation"), "without your own encoder and decoder")
        return idle

    def _held_data(self) -> str | None:
        is_vamp = self._has_built_in_mixture() and self.hparams["prior"] == "vamp"
        return "the prior's pseudo-inputs, which start at training rows" if is_vamp else None

    # Training

    def _auto_patience(self) -> int:
        """Return the early-stopping patience. Images need less, as their validation score is less noisy."""
        return min(15, super()._auto_patience()) if self.schema.is_image else super()._auto_patience()

    def _paces(self) -> list[Pace]:
        """A noise that lags behind the networks makes them fit the rows' own noise, most of all where rows are few."""
        model, uncertainty = self.observation_model, self.uncertainty
        if not isinstance(model, Columns):
            return [Pace(model.quick_parameters(), _QUICKEST_NOISE)]
        if uncertainty is None or (rows := uncertainty.rows.item()) >= _ROWS_FOR_A_PLAIN_PACE:
            return []
        return [Pace(model.quick_parameters(), min(_QUICKEST_NOISE, _ROWS_FOR_A_PLAIN_PACE / rows))]

    def _first_layers(self, rows: Tensor) -> FirstLayers:
        model, built_in = self.observation_model, None if "encoder" in self._own_parts() else self.encoder
        return first_layers_of(built_in, model, model.observe(rows, self.dtype))

    def _objective_is_final(self) -> bool:
        """A few validation rows can by chance favour a noise that is still on its way from its start."""
        is_settling = self._prior_weight > 0 and self.global_step < _STEPS_TO_SETTLE
        return self.current_epoch >= self.warmup_epochs and self._prior_updates.is_settled and not is_settling

    @property
    def _prior_updates(self) -> PriorUpdates:
        if self._updates.prior is not (prior := getattr(self, "prior", None)):  # it may be assigned at any time
            self._updates = updates_of(prior)
        return self._updates

    def _shared_kl(self, z: Tensor) -> float:
        return self._prior_updates.shared_kl(z, is_fitting(self))

    def _can_capture(self) -> bool:
        return super()._can_capture() and self._prior_updates.is_by_gradients

    def _log_prior_per_row(self, output: Any) -> Tensor | None:
        if not self._prior_weight:
            return None
        log_stds = (
            model.log_stds(output)
            if isinstance(model := self.observation_model, Columns)
            else self.kl_weight.new_zeros(0)
        )
        built_in = [self._built[name] for name in _PARTS[:2] if getattr(self, name) is self._built.get(name)]
        return self._prior_weight * log_prior(built_in, log_stds)

    def on_train_start(self) -> None:
        rows = math.inf if self.uncertainty is None else self.uncertainty.rows.item()
        self._calibration = None
        self._prior_weight = 1 / rows if rows < FEW_ROWS else 0.0
        super().on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """The total correlation needs the number of rows, which a user's own DataLoader tells only by its batches."""
        if self.total_correlation is not None and "rows" not in self._fitted_with:
            batches = min(self.trainer.num_training_batches, 10**6) * self.trainer.world_size
            self._fitted_with["rows"] = int(batches * len(self._rows_of(batch)))

    def on_fit_end(self) -> None:
        self._prior_weight = 0.0
        self._prior_updates.end_training(self)
        super().on_fit_end()
        self.notes += self._prior_updates.notes()

    def on_train_epoch_start(self) -> None:
        self._prior_updates.start_epoch(self)
        self._warmth.fill_(share := min(1.0, (self.current_epoch + 1) / (self.warmup_epochs + 1)))
        self.kl_weight.fill_(self.beta * share)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        self._prior_updates.end_epoch(self)

    # Its answers. In a conditional model each takes `condition`: (n, conditions), or one line or value for all rows.

    @property
    def _sampler(self) -> ImportanceSampler:
        return ImportanceSampler(self, self.proposal, self.uncertainty)

    @torch.no_grad()
    def log_likelihood(self, x: Tensor, condition: Any = None) -> Tensor:
        """Estimate log p(x) by importance sampling with `eval_samples` draws from the `proposal`: (n, ...) -> (n,)."""
        return self._sampler.estimates(x, condition)[0]

    @torch.no_grad()
    def embed(self, x: Tensor, condition: Any = None) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of z, each (n, latent): q's, with any parameter uncertainty."""
        mean, std = self._sampler.moments_of_q(x, condition)
        if (uncertainty := self.uncertainty) is None:
            return mean, std
        cells, prior = (
            (~x.isnan()).flatten(1).sum(1, keepdim=True).to(mean),
            self._prior(self._coded(condition, len(x))),
        )
        return mean, (std.square() + uncertainty.latent_variance(RowFactors.of(mean, std, prior), cells)).sqrt()

    @torch.no_grad()
    def decode(self, z: Tensor, condition: Any = None) -> Tensor:
        """Return the expected row at each latent point: (n, latent) -> (n, ...)."""
        chunks = self._sampler.chunks(z.to(self.device), condition, self._draws_at_once())
        return torch.cat([self.observation_model.mean(self._decode(*chunk)) for chunk in chunks]).view(
            -1, *self.schema.shape
        )

    @torch.no_grad()
    def reconstruct(self, x: Tensor, condition: Any = None, new_condition: Any = None) -> Tensor:
        """Return the expected row at each row's posterior mean. With `new_condition`, redraw it under that."""
        z, size = self.embed(x, **_named(condition))[0], self._draws_at_once()
        chunks = zip(
            x.split(size),
            self._sampler.chunks(z, condition if new_condition is None else new_condition, size),
            strict=True,
        )
        rows = [
            self.observation_model.reconstruction(self._observe(given), self._decode(*chunk)) for given, chunk in chunks
        ]
        return torch.cat(rows).view(-1, *self.schema.shape)

    @torch.no_grad()
    def sample_latent(self, n: int, cluster: int | None = None, condition: Any = None) -> Tensor:
        """Draw from the prior, or from one of its clusters: (n, latent). Only a conditional prior needs `condition`."""
        if cluster is not None:
            return self._prior_updates.sample_of(cluster, n)
        prior = self._prior(
            self._coded(condition, n) if self.schema.conditions and takes_condition(self.prior) else None
        )
        return prior.sample(() if prior.batch_shape else (n,))

    @torch.no_grad()
    def sample(
        self, n: int, condition: Any = None, cluster: int | None = None, noise: bool = True, calibrated: bool = True
    ) -> Tensor:
        """Draw new rows. Without the likelihood's `noise`, each is the expected row at its z.

        A table's rows are `calibrated` to the training rows. Otherwise they follow the density that is scored.
        """
        given = _named(condition) if takes_condition(self.prior) else {}
        z = self.sample_latent(n, **given) if cluster is None else self.sample_latent(n, cluster)
        calibration = self._calibration if calibrated and not self._own_parts() else None
        if calibration and calibration.occupied:
            z = calibration.occupied.redrawn(z)
        if not noise:
            return self.decode(z, **_named(condition))
        chunks = self._sampler.chunks(z, condition, self._draws_at_once())
        rows = torch.cat([self.observation_model.sample(self._decode(*chunk)) for chunk in chunks])
        if calibration:
            is_later = conditions.has_later_level(condition, self.schema.conditions, n).to(rows.device)
            rows = rows.where(is_later[:, None], calibration.marginals.applied(self.schema, rows))
        return rows.view(n, *self.schema.shape)

    @torch.no_grad()
    def impute(self, x: Tensor, condition: Any = None) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each value's standard deviation or category's probability."""
        return self._sampler.impute(x, condition)

    def _draw_gaps(self, x: Tensor, condition: Any = None) -> Tensor:
        return self._sampler.draw_gaps(x, condition)

    @property
    def _draws_its_parameters(self) -> bool:
        return self.uncertainty is not None and isinstance(self.observation_model, Columns)

    @torch.no_grad()
    def kl_by_dimension(self, x: Tensor, condition: Any = None) -> Tensor:
        """Return each latent dimension's share of KL(q || p), averaged over the rows: (latent,).

        With a prior or posterior of your own whose dimensions depend on each other, it is the whole, (1,).
        """
        chunks = self._sampler.encoded(x, condition, 32)
        return torch.cat([divergence(own.q, self._prior(own.c), draw(own.q, own.noise(8))) for own in chunks]).mean(0)

    # These two exist only with a prior that has clusters, as a model's tasks follow from its methods.

    @property
    def n_clusters(self) -> int:
        """The number of clusters that hold at least one row."""
        return self._prior_updates.n_clusters

    @property
    def cluster_probabilities(self) -> Callable[..., Tensor]:
        """The method that gives E_q p(cluster | z) for each row, as (n, n_clusters). The largest comes first."""
        return partial(self._prior_updates.probabilities, self._sampler)

    # A run's scores

    @torch.no_grad()
    def _row_scores(self, x: Tensor, condition: Any = None) -> dict[str, Tensor]:
        log_likelihood, elbo = self._sampler.estimates(x, condition)
        if type(self).log_likelihood is not VAEModule.log_likelihood:  # a subclass has its own
            log_likelihood = self.log_likelihood(x, **_named(condition))
        return {"log_likelihood": log_likelihood, "elbo": elbo}

    @torch.no_grad()
    def _rough_scores(self, x: Tensor, condition: Any = None) -> Tensor:
        """Return each row's ELBO from two draws, which is cheap enough for all training rows."""
        size = max(8, self._draws_at_once() // 2)
        conditions = None if condition is None else as_tensor(condition, self.schema.conditions, len(x))
        starts = range(0, len(x), size)
        given = (_named(None if conditions is None else conditions[i : i + size]) for i in starts)
        return torch.cat(
            [AutoencoderModule.elbo(self, rows, 2, **own) for rows, own in zip(x.split(size), given, strict=True)]
        )

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        if isinstance(self.likelihood, DiscretizedPixels):
            return means | {"bits_per_dim": -means["log_likelihood"] / (self.schema.width * math.log(2))}
        return means

    def _measure(self) -> str:
        given = ", ".join(sorted(column.name for column in self.schema.conditions))
        return (self.observation_model.measure or super()._measure()) + (f", given {given}" if given else "")

    @torch.no_grad()
    def _review(self, train: Part) -> None:
        self._try_posterior(
            self.observation_model.features(self._observe(train.rows[:2]))
        )  # the fit may have run elsewhere
        few = train.take(np.arange(min(256, len(train))))
        output = self._decode(self.embed(few.rows, **few.given)[0], self._coded(few.conditions, len(few)))
        self.notes += on_fit(
            self.observation_model, output, train.size, self._masks_cells, self.uncertainty is not None
        )
        is_built_in = is_ours(type(self)) and not self._own_parts() and isinstance(self.likelihood, Columns)
        if is_built_in and self.schema.inferred and len(train) >= FEWEST_ROWS and self.schema.width <= MOST_COLUMNS:
            with ONE_AT_A_TIME, seeded(0, self.device):
                self._calibration = Calibration.of(self, train)

    @torch.no_grad()
    def _figures(self, x: Tensor, condition: Any = None) -> dict[str, float]:
        means, kls = self.embed(x, **_named(condition))[0], self.kl_by_dimension(x, condition).tolist()
        figures = {
            "active_units": int((means.var(0, correction=0) > ACTIVE_VARIANCE).sum())
        } | self._prior_updates.figures()
        return figures | {f"kl/z{j + 1}": kl for j, kl in enumerate(kls) if len(kls) == self.latent_dim}


def _named(condition: Any) -> dict[str, Any]:
    """A subclass's methods need not take a condition."""
    return {} if condition is None else {"condition": condition}
