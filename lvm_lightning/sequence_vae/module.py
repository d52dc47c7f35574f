"""The autoencoder of series."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lvm_lightning._options import checked
from lvm_lightning.core.numerics.memory import require_memory
from lvm_lightning.core.numerics.noise import keyed_normal, row_keys
from lvm_lightning.core.training.global_state import evaluating
from lvm_lightning.core.training.gradient import GradientModule, Patience
from lvm_lightning.core.training.optimizers import Factory, Pace
from lvm_lightning.core.training.steadying import FirstLayers
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Needs, Schema, Timing
from lvm_lightning.data.series.sequences import Sequences
from lvm_lightning.data.series.windows import Tiling, Windows
from lvm_lightning.errors import InputError
from lvm_lightning.gp.kernel_syntax import parse_kernel
from lvm_lightning.kalman.inference import GaussianStates
from lvm_lightning.kalman.series import batches_in_order
from lvm_lightning.parts import networks
from lvm_lightning.parts.standardizer import imputed
from lvm_lightning.sequence_vae.decoding import Ahead, Decoding, points
from lvm_lightning.sequence_vae.dynamics import Dynamics, Evidence, Messages
from lvm_lightning.sequence_vae.encoder import MessageEncoder, with_random_gaps
from lvm_lightning.sequence_vae.gp_dynamics import REACH, GPDynamics, default_kernel
from lvm_lightning.sequence_vae.kalman_dynamics import KalmanDynamics
from lvm_lightning.vae.architecture import Networks, first_layers_of
from lvm_lightning.vae.choice import REASONS, observation_model_for, support_of
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.observation import ObservationModel
from lvm_lightning.vae.pixels import CensoredPixels, suited_likelihood

Series = Tensor | Sequences

_MOST_DIMENSIONS = 6
_LR, _WIDE_LR, _WIDEST_LR = 1e-2, 3e-3, 1e-3  # wider networks diverge at a higher one
_NARROW = 64  # columns
_QUICKER = 6.0  # the dynamics' and the noise's learning rate, over the networks'
_VALIDATION_DRAWS = 4
_PATIENT_STEPS = 120
_PROGRESS = 2e-3  # nats for each value
_FIRST_LOG_STD = -2.0  # of a column's noise; from a wider one, z never takes up a column that is unlike the others
_REFILLS = 8
_STEPS_AT_ONCE = 2**12


class SequenceVAEModule(GradientModule):
    """An autoencoder of series: the path z_1..T has a Kalman or a GP prior, and x_t ~ p(x | decoder(z_t)).

    The encoder gives a Gaussian message for each step, the prior combines them exactly, and Adam maximizes the ELBO of
    windows. The methods take one series (steps, columns) or several (series, steps, ...), and answer step by step.

    Parameters
    ----------
    latent_dim : int or None
        The number of dimensions of z. None takes one for each column, and at most 6.
    dynamics : {"kalman", "gp"}
        The prior of the path: a linear state-space model, or a Gaussian process for each dimension, which takes
        uneven times.
    kernel : str or None
        The Gaussian processes' kernel expression, with times in steps. None adds a smooth and a rough kernel, and a
        periodic one where the clock has a season.
    likelihood : str
        The distribution p(x | z), by the names that `vae` takes. "auto" gives each column its own, and chooses one
        for pictures.
    network : {"auto", "mlp", "conv"}
        The kind of the networks. "auto" is convolutional for pictures of more than 1,024 values.
    hidden : list of int or None
        The widths or channels of the hidden layers. None sizes them from the data, and [] makes the networks linear.
    activation : {"silu", "relu", "tanh"}
        The nonlinearity of the hidden layers.
    window : int
        The number of steps into which series are cut for training. A slower cycle is hard to learn.
    eval_samples : int
        The number of draws that estimate a step's log-likelihood.
    lr : float or None
        Adam's learning rate, which halves without progress. None takes 0.01; 0.003 for pictures or over 64 columns,
        and 0.001 for over 128.

    Attributes
    ----------
    latent_dim : int
        The number of dimensions of z in the fitted model.

    Examples
    --------
    >>> import lightning, torch
    >>> series = (torch.rand(16, 1, 1) * 6 + torch.arange(30.0)[:, None] / 3 + torch.arange(4)).sin()
    >>> module = SequenceVAEModule(latent_dim=2)
    >>> lightning.Trainer(max_epochs=2, barebones=True).fit(module, torch.utils.data.DataLoader(series, 8))
    >>> module.forecast(5, series)[0].shape
    torch.Size([16, 5, 4])
    """

    report_sections = ("sequence_vae",)
    name = "sequence_vae"
    title = "Sequence autoencoder"
    needs = Needs(val_fraction=0.1, categories=True, ordinal=True, time=True, all_rows=True)
    log_likelihood_kind = "importance estimate"
    _has_few_factors = False
    _free_on_resume = (*GradientModule._free_on_resume, "eval_samples")

    encoder: MessageEncoder
    decoder: nn.Module
    likelihood: ObservationModel
    prior: Dynamics
    ends: Tensor  # of the training series, from which a forecast starts

    @checked
    def __init__(
        self,
        *,
        latent_dim: PositiveInt | None = None,
        dynamics: Literal["kalman", "gp"] = "kalman",
        kernel: str | None = None,
        likelihood: str = "auto",
        network: Literal["auto", "mlp", "conv"] = "auto",
        hidden: list[PositiveInt] | None = None,
        activation: Literal["silu", "relu", "tanh"] = "silu",
        window: Annotated[int, Field(ge=2)] = 64,
        eval_samples: PositiveInt = 200,
        lr: PositiveFloat | None = None,
        patience: Patience = "auto",
        optimizer: Factory | None = None,
        scheduler: Factory | None = None,
    ) -> None:
        super().__init__(lr=lr or _LR, patience=patience, optimizer=optimizer, scheduler=scheduler)
        self.save_hyperparameters(ignore=["optimizer", "scheduler"])
        if kernel is not None:
            parse_kernel(kernel)
        support = support_of(likelihood)
        self.needs = replace(self.needs, window=window, any_times=dynamics == "gp", logarithms=support == "real")
        if support == "count":
            self.needs = replace(self.needs, counts=True, categories=False, ordinal=False, keeps_constant_columns=True)
        self._pixel_likelihood: str | None = None  # what "auto" chose for the training pictures
        self._series: Sequences | None = None  # those of the fit, while it runs

    def _idle_options(self) -> dict[str, str]:
        return super()._idle_options() | ({} if self.needs.any_times else {"kernel": "with dynamics=gp"})

    # Building

    def _build_and_initialize(self, schema: Schema, rows: Tensor) -> None:
        if schema.timing and schema.timing.inputs:
            raise InputError("sequence_vae takes no regressors; leave data.target out, and it models all columns.")
        is_open = schema.is_image and self.hparams["likelihood"] == "auto"
        self._pixel_likelihood = suited_likelihood(schema, rows, has_own_decoder=False) if is_open else None
        super()._build_and_initialize(schema, rows)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"pixel_likelihood": self._pixel_likelihood}

    def _restore(self, stored: dict[str, Any], weights: Any) -> None:
        self._pixel_likelihood = stored["pixel_likelihood"]
        super()._restore(stored, weights)

    def _build(self) -> None:
        options, schema = self.hparams, self.schema
        self.latent_dim = size = options["latent_dim"] or min(_MOST_DIMENSIONS, schema.width)
        self._require_memory()
        if options["lr"] is None and (schema.is_image or schema.width > _NARROW):
            self.lr = _WIDE_LR if schema.is_image or schema.width <= 2 * _NARROW else _WIDEST_LR
        seasons = [own for own in (schema.timing or Timing()).clock.seasons() if 2 * own <= options["window"]]
        if options["dynamics"] == "gp":
            self.prior = GPDynamics(size, options["kernel"] or default_kernel(seasons))
        else:
            self.prior = KalmanDynamics(size, seasons)
        name = self._pixel_likelihood or options["likelihood"]
        self.likelihood = model = observation_model_for(schema, name, True, rescaled=True, takes_chances=False)
        plan = Networks(options, schema, size, model.input_shape, (model.n_outputs,), keeps_shape=False)
        network, self.decoder = plan.make(MessageEncoder.outputs(size, self.prior.couples_dimensions))
        self.encoder = MessageEncoder(network, size)
        self.register_buffer("ends", torch.zeros(0, dtype=torch.float64))

    def _require_memory(self) -> None:
        size, window = self.latent_dim, self.needs.window
        cells = max(512, window) * size * (window if self.needs.any_times else 4 * size)
        weights = sum(own**2 for own in self.hparams["hidden"] or ())
        what = f"A sequence_vae with latent_dim={size}, window={window} and hidden={self.hparams['hidden']}"
        require_memory(8 * 50 * cells + 40 * weights, torch.device("cpu"), what, "lower the largest of these")

    def _initialize(self, rows: Tensor) -> None:
        model = self.likelihood
        model.check(rows)
        if isinstance(model, CensoredPixels):
            model.measure_ends(rows)
        model.measure_rows(observed := model.observe(rows, self.dtype))
        networks.centre_encoder(self.encoder.network, model.features(observed).mean(0), None)
        networks.bias_decoder(self.decoder, model.initialize(observed))
        for log_std in model.quick_parameters() if isinstance(model, Columns) else ():
            log_std.fill_(_FIRST_LOG_STD)

    def _choices(self) -> list[str]:
        return [REASONS[self._pixel_likelihood]] if self._pixel_likelihood else []

    def _held_data(self) -> str:
        latest = f"the messages of the last {REACH} steps" if self.needs.any_times else "the last state"
        return f"the name and {latest} of each series"

    # Batches

    def _rows_of(self, batch: Any) -> Any:
        if isinstance(batch, Sequences | Windows):
            return batch
        return Sequences.of(super()._rows_of(batch), opens=False, pictures=True)

    def _look_at(self, loader: Any) -> tuple[Schema, Tensor]:
        self._series = loader.part.sequences if isinstance(loader, Batches) else None
        if isinstance(loader, Batches):
            return super()._look_at(loader)
        rows = torch.cat([batch.steps[batch.have_values()] for batch in batches_in_order(loader, self._rows_of)])
        return replace(self._schema_of(rows), timing=Timing(any_times=self.needs.any_times)), rows

    def _windows(self, x: Series | Windows) -> Windows:
        if isinstance(x, Windows):
            return x
        return Tiling.of_all(Sequences.of(x, pictures=True), self.needs.window, self.needs.any_times).windows()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = super().on_before_batch_transfer(batch, dataloader_idx)
        return batch if self.trainer.testing or self.trainer.predicting else self._windows(batch)

    # Training

    def _default_batch_size(self, n_rows: int, width: int) -> int:
        return min(256, max(64, n_rows // 8))

    def _least_progress(self) -> float:
        return _PROGRESS * self.schema.width

    def _auto_patience(self) -> int:
        return min(30, max(6, math.ceil(_PATIENT_STEPS / self.trainer.num_training_batches)))

    def _paces(self) -> list[Pace]:
        return [Pace([*self.prior.parameters(), *self.likelihood.quick_parameters()], _QUICKER)]

    def _first_layers(self, rows: Tensor) -> FirstLayers:
        return first_layers_of(self.encoder, self.likelihood, self.likelihood.observe(rows, self.dtype))

    def _decode(self, z: Tensor) -> Tensor:
        return self.likelihood.output_of(self.decoder(z.flatten(0, -2).to(self.dtype)), z.shape[:-1], self.dtype)

    def objective(self, x: Series | Windows) -> dict[str, Tensor]:
        """Return the ELBO of the windows as "objective", with its "reconstruction" and "kl", all for one step.

        KL(q || p) is the messages' expected log density under q, less their log marginal likelihood under the prior.
        """
        windows, model = self._windows(x), self.likelihood
        observed = model.observe(windows.rows, self.dtype)
        if self.training and model.flags_gaps:
            observed = with_random_gaps(observed, windows)
        messages = self.encoder(model.features(observed))
        q, log_normalizer = self.prior.combine(messages, windows)
        if self.training:
            noise = torch.randn_like(q.mean)[None]
        else:
            noise = keyed_normal(row_keys(observed), _VALIDATION_DRAWS, self.latent_dim)
        reconstruction = model.log_prob(observed, self._decode(points(q, torch.cat([noise, -noise])))).mean()
        kl = (messages.expected_log_prob(q).mean() - log_normalizer / len(windows)).to(reconstruction)
        return {"objective": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}

    def _finish(self) -> None:
        if self._series is not None:
            with evaluating(self):
                self.ends, self._series = self.prior.ends(self._evidence(self._series)[1]), None

    # Its answers

    @property
    def _decoding(self) -> Decoding:
        return Decoding(self.likelihood, self._decode)

    def _evidence(self, x: Series) -> tuple[Sequences, Evidence]:
        series = Sequences.of(x, pictures=self.schema.is_image).to(self.ends.device)
        self.likelihood.check(series.steps)
        at, size = series.have_values().nonzero()[:, 0], self.latent_dim
        y, root = (
            self.ends.new_full((len(series.steps), size), math.nan),
            self.ends.new_zeros(len(series.steps), size, size),
        )
        for own in at.split(_STEPS_AT_ONCE) if len(at) else ():
            y[own], root[own] = self._messages(series.steps[own])
        return series, Evidence(Messages(y, root), series.lengths(), series.clock_times())

    def _messages(self, rows: Tensor) -> Messages:
        """An encoder that cannot see a row's gaps gets them filled, again and again, from its own last message."""
        model = self.likelihood
        observed = model.observe(rows, self.dtype)
        messages, gaps = self.encoder(model.features(observed)), observed.isnan()
        if model.flags_gaps or not gaps.any():
            return messages
        share, identity = (~gaps).double().mean(1, keepdim=True).sqrt(), torch.eye(self.latent_dim).to(self.ends)
        for _ in range(_REFILLS):
            z = messages.times(GaussianStates(torch.zeros_like(messages.y), identity.expand_as(messages.root))).mean
            guess = model.observe(model.reconstruction(observed, self._decode(z)), self.dtype)
            messages = self.encoder(model.features(observed.where(~gaps, guess)))
        return Messages(share * messages.y, share[..., None] * messages.root)

    @torch.no_grad()
    def log_likelihood(self, x: Series) -> Tensor:
        """Estimate log p(x_t | x_1..t-1) of each step's observed cells, where the earlier steps are their messages."""
        series, evidence = self._evidence(x)
        scores, at = evidence.times.new_zeros(len(series.steps)), series.asked[series.have_values()[series.asked]]
        if len(at):
            prior = GaussianStates(*(part[at] for part in self.prior.predicted(evidence)))
            proposal = Messages(*(part[at] for part in evidence.messages)).times(prior)
            observed = self.likelihood.observe(series.steps[at], self.dtype)
            scores[at] = self._decoding.log_predictive(observed, prior, proposal, self.hparams["eval_samples"])
        return scores[series.asked]

    def _measure(self) -> str:
        return self.likelihood.measure or super()._measure()

    @torch.no_grad()
    def smooth(self, x: Series) -> GaussianStates:
        """Return the mean and covariance of z_t, given the whole series."""
        series, evidence = self._evidence(x)
        return GaussianStates(*(part[series.asked] for part in self.prior.smoothed(evidence)))

    def embed(self, x: Series) -> tuple[Tensor, Tensor]:
        return (z := self.smooth(x)).mean, z.std()

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        """Return the expected step at each latent point: (n, latent) -> (n, ...)."""
        rows = [self.likelihood.mean(self._decode(own)) for own in z.to(self.ends).split(_STEPS_AT_ONCE)]
        return torch.cat(rows).view(-1, *self.schema.shape)

    @torch.no_grad()
    def reconstruct(self, x: Series) -> Tensor:
        if not self.needs.counts:
            return self.decode(self.smooth(x).mean)
        observed = self.likelihood.observe(self._asked(x), self.dtype)
        return self.likelihood.moments(observed, self._decode(self.smooth(x).mean))[0]

    def _asked(self, x: Series) -> Tensor:
        series = Sequences.of(x, pictures=self.schema.is_image).to(self.ends.device)
        return series.steps[series.asked]

    @torch.no_grad()
    def impute(self, x: Series) -> tuple[Tensor, Tensor]:
        """Return the steps with their gaps filled, and each value's standard deviation or category's probability."""
        rows = self._asked(x)

        def guess(gappy: Tensor) -> tuple[Tensor, Tensor]:
            z = GaussianStates(*(part[gappy] for part in self.smooth(x)))
            return self._decoding.moments(self.likelihood.observe(rows[gappy], self.dtype), z)

        filled, spread = imputed(self.schema, rows, guess)
        return filled.view(-1, *self.schema.shape), spread.view(-1, *self.schema.shape)

    def _draw_gaps(self, x: Series) -> Tensor:
        series, evidence = self._evidence(x)
        z, rows = self.prior.draw(evidence)[series.asked], series.steps[series.asked]
        pieces = zip(
            self.likelihood.observe(rows, self.dtype).split(_STEPS_AT_ONCE), z.split(_STEPS_AT_ONCE), strict=True
        )
        return torch.cat(
            [self.likelihood.sample_beside(observed, self._decode(own)) for observed, own in pieces]
        ).double()

    def forecast(self, steps: int, x: Series | None = None) -> tuple[Tensor, Tensor]:
        """Return the forecast and its standard deviation (series, steps, ...) after the training series, or after x."""
        ahead = self._ahead(steps, x)
        return ahead.mean(), ahead.std()

    @torch.no_grad()
    def _ahead(self, steps: int, x: Series | None = None, inputs: None = None) -> Ahead:
        ends = self.ends if x is None else self.prior.ends(self._evidence(x)[1])
        if not len(ends):
            raise InputError(
                "This model has not kept the ends of its series, as it comes from a Trainer of your own or from the "
                "middle of a fit; give the series that the forecast is to follow."
            )
        cells = len(ends) * steps * (4 * self.latent_dim**2 + 10 * self.schema.width)
        require_memory(8 * cells, ends.device, "The forecast", "ask for fewer steps")
        return Ahead(self._decoding, self.prior.ahead(ends, steps), (len(ends), steps, *self.schema.shape))

    @torch.no_grad()
    def sample(self, n: int) -> Tensor:
        """Draw one series of n steps."""
        return self._draw_gaps(self.ends.new_full((1, n, *self.schema.shape), math.nan)).view(n, *self.schema.shape)
