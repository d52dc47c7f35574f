"""The variational autoencoder."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lvm_lightning._options import checked
from lvm_lightning.core.numerics.distributions import described
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.core.training.gradient import Patience
from lvm_lightning.core.training.optimizers import Factory
from lvm_lightning.core.training.own_parts import noting_calls
from lvm_lightning.data.schema import Needs, Schema
from lvm_lightning.data.sparse import rows_held_dense
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions, networks
from lvm_lightning.parts.priors import PRIORS, Prior
from lvm_lightning.vae.architecture import Networks
from lvm_lightning.vae.clusters import Clustering
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.count_matrix import Counts
from lvm_lightning.vae.observation import Bernoulli, Discretized, Gaussian, Likelihood
from lvm_lightning.vae.output_activations import BOUNDED, last_activation
from lvm_lightning.vae.own_likelihood import OwnLikelihood, decoder_shape, distribution_from, input_coding
from lvm_lightning.vae.pixels import Censored, suited_likelihood
from lvm_lightning.vae.uncertainty import FEW_ROWS, ParameterUncertainty, log_prior

_PARTS = ("encoder", "decoder", "likelihood", "prior")
_OF_COUNTS = ("negative_binomial", "poisson")
_QUICKEST_NOISE = 10.0  # times the learning rate
_ROWS_FOR_A_PLAIN_PACE = 400
_STEPS_TO_SETTLE = 50  # at its quickest, the noise then can have grown from its start to a column's whole spread
_OF_PIXELS = {
    "bernoulli": "the pixels are black or white, so their likelihood is bernoulli",
    "censored": "the pixels have a bounded range, so their likelihood is a censored logistic",
    "discretized": "the pixels are 8-bit colours, so their likelihood is a discretized logistic",
    "gaussian": "the pixels show no bounds that the decoder could pass, so their likelihood is gaussian",
}


class VAEModule(Clustering):
    """A variational autoencoder: z ~ p(z) and x ~ p(x | decoder(z)), with q(z | x) = N(mu(x), diag sigma^2(x)).

    Adam maximizes ELBO = E_q log p(x | z) - KL(q || p). The networks are sized from the data when the fit starts.

    Parameters
    ----------
    latent_dim : int or None
        The number of latent dimensions. None takes one for each column or each 12 pixels, and at most 20.
    likelihood : str or torch.nn.Module
        The distribution p(x | z). "auto" gives each column of a table its own, and chooses for images among
        "bernoulli", "censored", "discretized" and "gaussian". "negative_binomial" and "poisson" are for a count matrix,
        with each row's total as its size factor. A module takes the decoder's output, and returns a torch distribution
        over whole rows.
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
    prior : {"standard", "mixture", "vamp", "stick_breaking"} or torch.nn.Module
        The prior p(z): N(0, I), a learned mixture of Gaussians, the VampPrior, a Dirichlet-process mixture that finds
        clusters, or a module that returns a torch distribution over a whole z.
    prior_components : int
        The number of components of a learned prior. For "stick_breaking" it is the most that may be used.
    beta : float
        The weight of the KL term.
    warmup_epochs : int
        The number of epochs over which that weight rises to `beta`.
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

    exhibits = ("vae",)
    name = "vae"
    title = "Variational autoencoder"
    needs = Needs(val_fraction=0.1, categories=True, ordinal=True, conditions=True)
    log_likelihood_kind = "importance estimate"
    _scored_training_rows = 2000
    _free_on_resume = (*Clustering._free_on_resume, "eval_samples", "proposal")
    _free_on_load = ("lr", "beta", "warmup_epochs", "free_bits", "importance_samples")

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        likelihood: Literal["auto", "bernoulli", "gaussian", "censored", "discretized", "negative_binomial", "poisson"]
        | nn.Module = "auto",
        variance: Literal["shared", "decoder"] = "shared",
        parameter_uncertainty: bool = True,
        network: Literal["auto", "mlp", "conv"] = "auto",
        hidden: list[PositiveInt] | None = None,
        activation: Literal["silu", "relu", "tanh"] = "silu",
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: Literal["standard", "mixture", "vamp", "stick_breaking"] | nn.Module = "standard",
        prior_components: PositiveInt = 50,
        beta: NonNegativeFloat = 1.0,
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
        self.kl_weight.fill_(beta)
        if likelihood in _OF_COUNTS:
            self.needs = replace(self.needs, counts=True, categories=False, ordinal=False, keeps_constant_columns=True)
        elif likelihood in ("auto", "gaussian") and decoder is None:  # a user's own part is written for the cells
            self.needs = replace(self.needs, logarithms=encoder is None)
        elif isinstance(likelihood, nn.Module):
            self.needs = replace(self.needs, wild_cells="warn")  # it may not take gaps
        self._built: dict[str, nn.Module] = {}  # any other part is the user's, whether given here or assigned later
        self._pixel_likelihood: str | None = None  # what "auto" chose for the training images
        self._gives_chances = False  # the user's decoder ends in a sigmoid
        self._is_uncertain = parameter_uncertainty  # unless a checkpoint was fitted without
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
        self._gives_chances = (activation := self._decoder_activation()) == "sigmoid"
        if schema.is_image and self.hparams.get("likelihood") == "auto":
            self._pixel_likelihood = suited_likelihood(schema, rows, "decoder" in self._own_parts(), activation)
        super()._build_and_initialize(schema, rows)

    def _decoder_activation(self) -> str | None:
        """Name the bounded activation that a user's decoder ends in, where a built-in likelihood takes its outputs."""
        if "decoder" not in (own := self._own_parts()) or "likelihood" in own:
            return None
        like = next(self.decoder.parameters(), self.kl_weight)
        z, c = like.new_zeros(2, self.hparams["latent_dim"] or self._default_latent_dim()), self._neutral(2)
        with suppress(RuntimeError, TypeError), evaluating(self):  # `_require_input` explains those
            return last_activation(self.decoder if c is None else lambda z: self.decoder(z, c.to(z)), z)
        return None

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.trainer.ckpt_path:  # a stored fit goes on as it was
            return
        activation, link = self._decoder_activation(), self._link
        if isinstance(link, Bernoulli):
            link.takes_chances = self._gives_chances = activation == "sigmoid"
        if activation is not None and not link.takes_outputs_within(*BOUNDED[activation], self._sample):
            raise InputError(
                f"The decoder ends in a {activation}, but its outputs must be free to take any value, as the "
                f"likelihood takes them for {link.output_meaning}; leave the {activation} out."
            )

    def _description(self) -> dict[str, Any]:
        return super()._description() | {
            "pixel_likelihood": self._pixel_likelihood,
            "gives_chances": self._gives_chances,
        }

    def _restore(self, stored: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        chosen = stored.get("pixel_likelihood") if self.hparams.get("likelihood") == "auto" else None
        self._is_uncertain = any(key.startswith("uncertainty.") for key in weights)
        built = self._pixel_likelihood, self._gives_chances, self._uncertainty is not None
        self._pixel_likelihood, self._gives_chances = chosen, stored.get("gives_chances", False)
        if built != (self._pixel_likelihood, self._gives_chances, self._is_uncertain):
            vars(self).pop("schema", None)  # so that it is built again
        super()._restore(stored, weights)

    def _choices(self) -> list[str]:
        if isinstance(self.likelihood, Bernoulli) and self._gives_chances:
            return ["the decoder ends in a sigmoid, so its outputs are the chances of a bernoulli likelihood"]
        return [_OF_PIXELS[self._pixel_likelihood]] if self._pixel_likelihood and self.schema.inferred else []

    def _build(self) -> None:
        options, own = self.hparams, {name: part for name, part in self._own_parts().items() if name in _PARTS}
        for part in own.values():
            part.to("cpu")  # type: ignore[attr-defined]
        self.latent_dim = options["latent_dim"] or self._default_latent_dim()
        if self.schema.conditions:
            self.idle_units = conditions.IdleUnits(self.latent_dim)
        if "likelihood" not in own:
            likelihood = self._add("likelihood", self._choose_likelihood())
            shapes: tuple[tuple[int, ...], tuple[int, ...]] = likelihood.input_shape, (likelihood.n_outputs,)
        else:
            with evaluating(self):
                outputs = self.schema.shape if "decoder" in own else decoder_shape(self.likelihood, self.schema)
            shapes = input_coding(self.schema).input_shape, outputs
        plan = Networks(options, self.schema, self.latent_dim, *shapes, keeps_shape="likelihood" in own)
        plan.require_memory(options["prior_components"] if self._learns_built_in_prior() else 0, self._working_device)
        for name, network in zip(_PARTS, plan.make(), strict=False):
            if name not in own:
                self._add(name, network)
        if "prior" not in own:
            self._add("prior", PRIORS[options["prior"]](self.latent_dim, options["prior_components"], shapes[0]))
        if isinstance(self.prior, Prior):
            self.prior.encode = self._encode
        if "decoder" in own:
            self._require_input("decoder", (self.latent_dim,), "the latent point")
        if "encoder" in own:
            table = "each standardized cell or one-hot category, then a flag for each column's gap"
            self._require_input("encoder", shapes[0], "the image" if self.schema.is_image else table)
        if "likelihood" in own:
            self._adapt_likelihood()
        self.uncertainty = ParameterUncertainty(self.schema) if self._is_uncertain and self._link.flags_gaps else None

    def _require_input(self, name: str, shape: tuple[int, ...], meaning: str) -> None:
        try:
            with evaluating(self):
                inputs = torch.full((2, *shape), 0.5, dtype=self.dtype), self._neutral(2)
                self.get_submodule(name)(*(part for part in inputs if part is not None))
        except TypeError as error:
            if not self.schema.conditions:
                raise
            width = conditions.width_of(self.schema.conditions)
            raise InputError(
                f"The {name} must take the coded condition, (n, {width}), as a second argument: {error}."
            ) from error
        except RuntimeError as error:
            if "shape" in str(error) or "size" in str(error):
                raise InputError(
                    f"The {name} must take the shape (n, {', '.join(map(str, shape))}): {meaning}. It fails: {error}"
                ) from error

    def _responses(self) -> dict[str, Any]:
        """A part that was assigned after the fit has not been called yet."""
        if (own := self._own_parts()).keys() & {*_PARTS} - self._calls.keys():
            zeros = self.kl_weight.new_zeros
            with evaluating(self), noting_calls(own, self._calls):
                self._prior(), self._decode(zeros(2, self.latent_dim))
                self._encode(zeros(2, *self._link.input_shape, dtype=self.dtype))
        return super()._responses()

    def _add(self, name: str, part: Any) -> Any:
        self.add_module(name, part)
        self._built[name] = part
        return part

    def _default_latent_dim(self) -> int:
        if "prior" in self._own_parts() and len(getattr(prior := self.prior(), "event_shape", ())) == 1:
            return prior.event_shape[0]
        # Neighbouring pixels say much the same, and spare dimensions blur the samples.
        return min(20, max(2, self.schema.width // 12) if self.schema.is_image else self.schema.width)

    def _has_own_network(self) -> bool:
        """Say whether a network is the user's, and so is written for pixels in the data's own units."""
        return bool(self._own_parts().keys() & {"encoder", "decoder"})

    @property
    def _link(self) -> Likelihood:
        if isinstance(likelihood := self.likelihood, Likelihood):
            return likelihood
        if not hasattr(self, "adapter") or self.adapter.part is not likelihood:  # it was assigned after the fit
            self._adapt_likelihood()
        return self.adapter

    @property
    def _uncertainty(self) -> ParameterUncertainty | None:
        return getattr(self, "uncertainty", None)

    def _adapt_likelihood(self) -> None:
        z = self.kl_weight.new_zeros(2, self.latent_dim, dtype=self.dtype)
        with evaluating(self), torch.inference_mode(False):
            example = distribution_from(self.likelihood, self._run_decoder(z), 2, self.schema)
            adapter = OwnLikelihood(self.schema, self.likelihood, example, not self._has_own_network()).to(z.device)
        self.adapter: OwnLikelihood = adapter.train(self.training)

    def _initialize(self, rows: Tensor) -> None:
        link, own = self._link, self._own_parts()
        link.check(rows)
        if isinstance(link, Censored):
            link.measure_ends(rows)
        if self._uncertainty is not None:
            self._uncertainty.count(rows, max(len(rows), self._fitted_with.get("rows", 0)))
        observed = link.learned_from(link.observe(rows, self.dtype))
        link.measure_rows(observed)
        features = link.features(observed)
        if "encoder" not in own:
            networks.centre_encoder(self.encoder, features.mean(0), self._neutral(1))
        if "likelihood" not in own:
            typical_output = link.initialize(observed)
            if "decoder" not in own:
                networks.bias_decoder(self.decoder, typical_output)
        if "prior" not in own:
            self.prior.initialize(features)  # type: ignore[operator]

    def _sample_size(self, width: int) -> int:
        most = super()._sample_size(width)
        return min(most, rows_held_dense(width)) if self.needs.counts else most

    def _try_parts(self, rows: Tensor) -> None:
        link, few = self._link, rows[:2].to(self.kl_weight.device)
        self._try_posterior(link.features(link.observe(few, self.dtype)))
        if self.proposal == "laplace" and not self._has_gaussian_posterior:
            raise InputError("proposal=laplace needs an encoder that gives a diagonal Gaussian; leave it out.")
        if isinstance(link, OwnLikelihood):
            observed = link.observe(rows[:1000].to(few.device), self.dtype)
            link.require_support(observed, self._decode(observed.new_zeros(len(observed), self.latent_dim)))
        anywhere = [0.0] * len(self.schema.conditions) or None
        if self._own_parts() and not Clustering.objective(self, few, anywhere)["kl"].isfinite():
            raise InputError(
                f"The prior, {described(self._prior())}, gives no density to some z that the posterior can draw; give "
                "the encoder a distribution on the prior's support."
            )

    def _choose_likelihood(self) -> Likelihood:
        schema, choice, shared = self.schema, self.hparams["likelihood"], self.hparams["variance"] == "shared"
        if choice in _OF_COUNTS:
            if schema.is_image:
                raise InputError(
                    f"likelihood={choice} takes a matrix of counts, and the data is images; use likelihood=auto."
                )
            return Counts(schema, overdispersed=choice == "negative_binomial")
        if choice == "auto" and self._pixel_likelihood:
            choice = self._pixel_likelihood
        if choice == "censored":
            if not schema.is_image:
                raise InputError("likelihood=censored takes images, and the data is a table; use likelihood=auto.")
            return Censored(schema, shared, not self._has_own_network())
        if choice in ("auto", "gaussian"):
            return Gaussian(schema, shared, not self._has_own_network()) if schema.is_image else Columns(schema, shared)
        if other := [column.name for column in schema.columns if column.kind != "real" and column.categories != (0, 1)]:
            raise InputError(f"likelihood={choice} cannot model the column {other[0]!r}; use likelihood=auto.")
        return Bernoulli(schema, self._gives_chances) if choice == "bernoulli" else Discretized(schema)

    def _learns_built_in_prior(self) -> bool:
        return "prior" not in self._own_parts() and self.hparams["prior"] != "standard"

    def _idle_options(self) -> dict[str, str]:
        idle, own = super()._idle_options(), self._own_parts().keys()
        if not self._learns_built_in_prior():
            idle["prior_components"] = "to prior=mixture, vamp or stick_breaking"
        if not isinstance(self.likelihood, Gaussian | Columns):
            idle["variance"] = "to a built-in Gaussian or censored likelihood"
        if not self._link.flags_gaps:
            idle["parameter_uncertainty"] = "to a table whose likelihood is auto, gaussian or your own"
        if own >= {"encoder", "decoder"}:
            idle |= dict.fromkeys(("network", "hidden", "activation"), "without your own encoder and decoder")
        return idle

    def _held_data(self) -> str | None:
        is_vamp = self._learns_built_in_prior() and self.hparams["prior"] == "vamp"
        return "the prior's pseudo-inputs, which start at training rows" if is_vamp else None

    # Training

    def _auto_patience(self) -> int:
        """Return the early-stopping patience. Images need less, as their validation score is less noisy."""
        return min(15, super()._auto_patience()) if self.schema.is_image else super()._auto_patience()

    def _quicker_parameters(self) -> tuple[list[Tensor], float]:
        """A noise that lags behind the networks makes them fit the rows' own noise, most of all where rows are few."""
        link, uncertainty = self._link, self._uncertainty
        if not isinstance(link, Columns):
            return link.quick_parameters(), _QUICKEST_NOISE
        pace = 1.0 if uncertainty is None else min(_QUICKEST_NOISE, _ROWS_FOR_A_PLAIN_PACE / uncertainty.rows.item())
        return link.quick_parameters() if pace > 1 else [], pace

    def _objective_is_final(self) -> bool:
        """A few validation rows can by chance favour a noise that is still on its way from its start."""
        is_settling = self._prior_weight > 0 and self.global_step < _STEPS_TO_SETTLE
        return super()._objective_is_final() and not is_settling

    def _log_prior_per_row(self, output: Any) -> Tensor | None:
        if not self._prior_weight:
            return None
        log_stds = link.log_stds(output) if isinstance(link := self._link, Columns) else self.kl_weight.new_zeros(0)
        built_in = [self._built[name] for name in _PARTS[:2] if getattr(self, name) is self._built.get(name)]
        return self._prior_weight * log_prior(built_in, log_stds)

    def on_train_start(self) -> None:
        rows = math.inf if self._uncertainty is None else self._uncertainty.rows.item()
        self._prior_weight = 1 / rows if rows < FEW_ROWS else 0.0
        super().on_train_start()

    def on_fit_end(self) -> None:
        self._prior_weight = 0.0
        super().on_fit_end()

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.kl_weight.fill_(self.beta * min(1.0, (self.current_epoch + 1) / (self.warmup_epochs + 1)))
