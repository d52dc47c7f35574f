"""Amortized variational inference: an encoder, a decoder, a likelihood and a prior, and the bound that trains them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.core.numerics.densities import log_mean_exp, normal_cross_entropy
from lvm_lightning.core.numerics.distributions import described, flattened
from lvm_lightning.core.numerics.noise import keyed_normal, row_keys
from lvm_lightning.core.numerics.tracing import is_concrete
from lvm_lightning.core.training.gradient import GradientModule
from lvm_lightning.core.training.private_api import HoldsConstants
from lvm_lightning.core.training.steps import Backpropagation
from lvm_lightning.errors import InputError
from lvm_lightning.parts import conditions
from lvm_lightning.parts.networks import ConvDecoder
from lvm_lightning.parts.posteriors import (
    DiagonalNormal,
    as_posterior,
    divergence,
    draw,
    log_density,
    mean_and_std,
    score_function_term,
    total_correlation,
)
from lvm_lightning.parts.priors import takes_condition
from lvm_lightning.vae.backpropagation import TextbookVAE
from lvm_lightning.vae.observation import ObservationModel

_VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}  # decoder outputs held while scoring
_MASKING_WEIGHT = 0.1
_DISCRETE_DRAWS = 4  # of a row, from a posterior without rsample


class AutoencoderModule(GradientModule):
    """z ~ prior(), x ~ likelihood(decoder(z)), and q(z | x) from the encoder. A subclass builds those four parts.

    In a conditional model both networks also get `c`, the coded condition. Otherwise that is None.
    """

    latent_dim: int
    encoder: nn.Module
    decoder: nn.Module
    likelihood: nn.Module
    prior: nn.Module
    idle_units: conditions.IdleUnits  # of a conditional model
    latent_shape: tuple[int, ...] = (-1,)  # in which the decoder gets z; elsewhere z is flat
    total_correlation: float | None = None
    beta = 1.0
    free_bits = 0.0
    importance_samples = 1
    eval_samples = 200
    _masks_cells = False  # the encoder also learns from rows with random gaps

    def __init__(self, **training: Any) -> None:
        super().__init__(**training)
        self._schedule = HoldsConstants()
        self._schedule.hold(kl_weight=torch.ones(()), warmth=torch.ones(()))

    @property
    def kl_weight(self) -> Tensor:
        """A tensor, for a CUDA graph to read."""
        return self._schedule.kl_weight  # type: ignore[return-value]

    @property
    def _warmth(self) -> Tensor:
        """The share of their weights that a warm-up gives to all parts of the KL."""
        return self._schedule.warmth  # type: ignore[return-value]

    @property
    def _training_rows(self) -> int:
        return self._fitted_with.get("rows", 0)

    @property
    def observation_model(self) -> ObservationModel:
        """The likelihood, with the methods that link rows to the networks."""
        return self.likelihood  # type: ignore[return-value]

    def _coded(self, condition: Any, rows: int) -> Tensor | None:
        if not (columns := self.schema.conditions):
            if condition is not None:
                raise InputError("This model was fitted without a condition; leave condition out.")
            return None
        values = conditions.as_tensor(condition, columns, rows).to(self.kl_weight.device)
        is_checked = is_concrete(values) and (values.is_cpu or not self.training)
        return conditions.coded(values, columns, is_checked).to(self.dtype)

    def _neutral(self, rows: int) -> Tensor | None:
        """Return a coded condition for inputs that have none, such as the VampPrior's."""
        width = conditions.width_of(self.schema.conditions)
        return self.kl_weight.new_zeros(rows, width, dtype=self.dtype) if width else None

    def _encode(self, features: Tensor, c: Tensor | None = None) -> Distribution:
        c = self._neutral(features.shape[0]) if c is None else c
        output = self.encoder(features) if c is None else self.encoder(features, c)
        q = as_posterior(output, features.shape[0], self.latent_dim, self.dtype)
        return self.idle_units(q) if c is not None and not self.training and isinstance(q, DiagonalNormal) else q

    def _run_decoder(self, z: Tensor, c: Tensor | None = None) -> Any:
        """Return the decoder's own output for z (..., n, latent), as one flat batch."""
        flat = z.reshape(-1, self.latent_dim).to(self.dtype)
        c = self._neutral(z.shape[-2]) if c is None else c
        flat = flat.unflatten(1, self.latent_shape)
        return self.decoder(flat) if c is None else self.decoder(flat, c.expand(*z.shape[:-1], -1).flatten(0, -2))

    def _decode(self, z: Tensor, c: Tensor | None = None) -> Any:
        """Return the likelihood's parameters at each z: (..., n, latent) -> (..., n, parameters)."""
        return self.observation_model.output_of(self._run_decoder(z, c), z.shape[:-1], self.dtype)

    def _prior(self, c: Tensor | None = None) -> Distribution:
        """Return p(z) over a flat z. One that takes the condition has a batch, of one row if `c` is None."""
        if self.schema.conditions and takes_condition(self.prior):
            c = self._neutral(1) if c is None else c
            prior, rows = self.prior(c), c.shape[:1]  # type: ignore[union-attr]
        else:
            prior, rows = self.prior(), torch.Size()
        shape = getattr(prior, "event_shape", None)
        if not (shape and shape.numel() == self.latent_dim and prior.batch_shape in ((), rows)):
            raise InputError(
                f"The prior {type(self.prior).__name__} gives {described(prior)}. With latent_dim={self.latent_dim} it "
                f"must give a distribution with batch_shape {tuple(rows)} and event_shape {(self.latent_dim,)}, such "
                f"as Independent(Normal(torch.zeros({self.latent_dim}), 1), 1)."
            )
        return flattened(prior)

    def _noise(self, observed: Tensor, samples: int) -> Tensor:
        """Return N(0, 1) noise (samples, n, latent). It is fresh in training, and else fixed by each row's values."""
        if self.training:
            return torch.randn(samples, len(observed), self.latent_dim, dtype=self.dtype, device=observed.device)
        return keyed_normal(row_keys(observed), samples, self.latent_dim)

    def _draws_at_once(self) -> int:
        hidden = (part.widest for part in self.decoder.modules() if isinstance(part, ConvDecoder))
        return max(
            1, _VALUES_AT_ONCE.get(self.device.type, 2**20) // max(512, self.observation_model.n_outputs, *hidden)
        )

    # Training

    def objective(self, x: Tensor, condition: Any = None) -> dict[str, Tensor]:
        """Return the batch's mean "objective", which is maximized, with its "elbo", "reconstruction" and "kl"."""
        model, c = self.observation_model, self._coded(condition, len(x))
        observed = model.learned_from(model.observe(x, self.dtype))
        q, masking_term = self._encode_with_masking(observed, c)
        if c is not None and self.training and isinstance(q, DiagonalNormal):
            self.idle_units.watch(q)
        samples = self.importance_samples if q.has_rsample else _DISCRETE_DRAWS
        noise, prior = self._noise(observed, samples), self._prior(c)
        z = draw(q, noise)
        log_px = model.log_prob(observed, output := self._decode(z, c))
        kl_by_dimension = divergence(q, prior, z, by_dimension=self.free_bits > 0).mean(0)
        reconstruction, kl = log_px.mean(), kl_by_dimension.sum()

        terms = {}
        if not q.has_rsample:
            log_q = q.log_prob(z)
            values = log_px + self.kl_weight * (prior.log_prob(z) - log_q.detach())
            objective = values.mean() + score_function_term(values, log_q)
        elif self.importance_samples == 1:
            objective = reconstruction - self.kl_weight * kl
        else:
            objective = log_mean_exp(log_px + self.kl_weight * (prior.log_prob(z) - log_density(q, z, noise))).mean()
        if self.total_correlation is not None:
            terms["total_correlation"] = total_correlation(q, z[0], self._training_rows)
            objective = objective - self._warmth * (self.total_correlation - self.beta) * terms["total_correlation"]
        if self.training and (shared := self._shared_kl(z[0])):
            objective, kl = objective - self.kl_weight * shared, kl + shared
        if self.training and (log_prior := self._log_prior_per_row(output)) is not None:
            objective = objective + log_prior
        if masking_term is not None:
            objective = objective + (masking_term - masking_term.detach())  # its gradient without its value
        if self.free_bits:  # a dimension is charged max(its KL, free_bits)
            if len(kl_by_dimension) != self.latent_dim:
                raise InputError("free_bits needs a prior and a posterior that are Independent over the dimensions.")
            objective = objective - self.kl_weight * (self.free_bits - kl_by_dimension).relu().sum()
        return {"objective": objective, "elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl} | terms

    def _backpropagation(self) -> Backpropagation | None:
        is_textbook = self.importance_samples == 1 and not (self.free_bits or self._own_parts())
        is_textbook &= self.total_correlation is None
        return TextbookVAE.of(self) if is_textbook and "objective" not in vars(self) else None

    def _shared_kl(self, z: Tensor) -> float:
        """Given a training batch's draws, return a row's share of the KL of any variables that all rows share."""
        return 0.0

    def _log_prior_per_row(self, output: Any) -> Tensor | None:
        """Given a training batch's decoded draws, return a row's share of any log prior of the parameters."""
        return None

    def _encode_with_masking(self, observed: Tensor, c: Tensor | None) -> tuple[Distribution, Tensor | None]:
        """Return q(z | x), and for a table in training E_q log q(z | x with random cells masked).

        New rows may have gaps where the training rows had none. This term teaches the encoder alone to give
        them a posterior that is wide enough to importance-sample from.
        """
        model, n = self.observation_model, len(observed)
        if not (self.training and self._masks_cells):
            return self._encode(model.features(observed), c), None
        hidden = torch.rand_like(observed) < torch.rand_like(observed[:, :1]).square()
        features = model.features(torch.cat([observed, observed.masked_fill(hidden, math.nan)]))
        if self._has_gaussian_posterior:  # then one call serves both halves
            both: Any = self._encode(features, None if c is None else c.repeat(2, 1))
            (mean, gappy_mean), (log_var, gappy_log_var) = both.mean.chunk(2), both.log_var.chunk(2)
            q: Distribution = DiagonalNormal(mean, log_var)
            log_q = -normal_cross_entropy(mean.detach(), log_var.detach(), gappy_mean, gappy_log_var).sum(1)
        else:
            q = self._encode(features[:n], c)
            log_q = self._encode(features[n:], c).log_prob(q.sample().clone())
        return q, _MASKING_WEIGHT * (log_q * hidden.any(1)).mean()

    def _try_posterior(self, features: Tensor) -> None:
        """Find out what kind of posterior the encoder gives. A flow without an inverse scores only its own draws."""
        q = self._encode(features)
        self._has_gaussian_posterior, self._masks_cells = (
            isinstance(q, DiagonalNormal),
            self.observation_model.flags_gaps,
        )
        if not q.has_rsample and "prior" not in self._own_parts():
            raise InputError(
                f"The encoder gives {described(q)}, which has no rsample; give a prior on the same values."
            )
        if not q.has_rsample and (self.importance_samples > 1 or self.free_bits or self.total_correlation is not None):
            raise InputError(
                f"The encoder gives {described(q)}, which has no rsample; leave out importance_samples, free_bits and "
                "total_correlation."
            )
        try:
            q.log_prob(draw(q, features.new_zeros(1, len(features), self.latent_dim)).clone())
        except NotImplementedError:
            self._masks_cells = False

    def _logged_settings(self) -> dict[str, float]:
        return {"kl_weight": self.kl_weight.item()}

    # The model's distributions, with gradients

    def _observe(self, x: Tensor) -> Tensor:
        if is_concrete(x):
            self.observation_model.check(x)
        return self.observation_model.observe(x.to(self.device), self.dtype)

    def posterior(self, x: Tensor, condition: Any = None) -> Distribution:
        """Return the encoder's q(z | x), with batch_shape (n,) and event_shape (latent,)."""
        return self._encode(self.observation_model.features(self._observe(x)), self._coded(condition, len(x)))

    def observation(self, z: Tensor, condition: Any = None) -> Distribution:
        """Return p(x | z) for z (n, latent), as a distribution over whole rows in the data's own units."""
        return self.likelihood(self._run_decoder(z.to(self.device), self._coded(condition, len(z))))

    def elbo(self, x: Tensor, samples: int | None = None, condition: Any = None) -> Tensor:
        """Return each row's E_q log p(x | z) - KL(q || p), whatever the options make training optimize: (n,).

        The expectation takes `samples` draws: by default one in training mode, and else `eval_samples`.
        """
        observed, c = self._observe(x), self._coded(condition, len(x))
        q, prior, terms = self._encode(self.observation_model.features(observed), c), self._prior(c), []
        noise = self._noise(observed, samples or (1 if self.training else self.eval_samples))
        for part in noise.split(max(1, self._draws_at_once() // len(x))):
            z = draw(q, part)
            terms.append(
                self.observation_model.log_prob(observed, self._decode(z, c)) - divergence(q, prior, z, False).sum(1)
            )
        return torch.cat(terms).mean(0)

    def forward(self, x: Tensor, condition: Any = None) -> Tensor:
        """Return the mean of the encoder's q(z | x): (n, ...) -> (n, latent)."""
        observed = self._observe(x)
        q = self._encode(self.observation_model.features(observed), self._coded(condition, x.shape[0]))
        return q.mean if isinstance(q, DiagonalNormal) else mean_and_std(q, row_keys(observed))[0]
