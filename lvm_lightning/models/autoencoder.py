"""Amortized variational inference: an encoder, a decoder, a likelihood and a prior, and what they can do."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.functional.densities import log_mean_exp, normal_cross_entropy, standard_normal_log_prob
from lvm_lightning.functional.distributions import described
from lvm_lightning.functional.noise import keyed_normal, row_keys
from lvm_lightning.models.diagnostics.vae import on_fit
from lvm_lightning.nn.likelihoods import Discretized, Likelihood
from lvm_lightning.nn.posteriors import DiagonalNormal, as_posterior, divergence, draw, log_density, mean_and_std
from lvm_lightning.training.gradient import GradientModule
from lvm_lightning.training.internals import HoldsConstants

_VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}  # decoder outputs held while scoring
_ACTIVE_VARIANCE = 0.01  # of a unit's posterior mean over rows (Burda et al., 2016)
_MASKING_WEIGHT = 0.1
_IMPUTATION_SAMPLES = 1000  # at least


class AutoencoderModule(GradientModule, HoldsConstants):
    """z ~ prior(), x ~ likelihood(decoder(z)), and q(z | x) from the encoder. A subclass builds those four parts."""

    latent_dim: int
    encoder: nn.Module
    decoder: nn.Module
    likelihood: nn.Module
    prior: nn.Module
    kl_weight: Tensor
    free_bits = 0.0
    importance_samples = 1
    eval_samples = 200
    _masks_cells = False  # the encoder also learns from rows with random gaps

    def __init__(self, **training: Any) -> None:
        super().__init__(**training)
        self.hold(kl_weight=torch.ones(()))  # a tensor, for a CUDA graph to read

    @property
    def _link(self) -> Likelihood:
        """The likelihood, with the methods that link rows to the networks."""
        raise NotImplementedError

    def _encode(self, features: Tensor) -> Distribution:
        return as_posterior(self.encoder(features), features.shape[0], self.latent_dim, self.dtype)

    def _decode(self, z: Tensor) -> Any:
        """Return the likelihood's parameters at each z: (..., latent) -> (..., parameters)."""
        return self._link.output_of(
            self.decoder(z.reshape(-1, self.latent_dim).to(self.dtype)), z.shape[:-1], self.dtype
        )

    def _prior(self) -> Distribution:
        prior, shape = self.prior(), (self.latent_dim,)
        if not (isinstance(prior, Distribution) and prior.event_shape == shape and not prior.batch_shape):
            raise InputError(
                f"The prior {type(self.prior).__name__} gives {described(prior)}. With latent_dim={self.latent_dim} it "
                f"must give a distribution with batch_shape () and event_shape {shape}, such as "
                f"Independent(Normal(torch.zeros({self.latent_dim}), 1), 1)."
            )
        return prior

    def _noise(self, observed: Tensor, samples: int) -> Tensor:
        """Return N(0, 1) noise (samples, n, latent). It is fresh in training, and else fixed by each row's values."""
        if self.training:
            return torch.randn(samples, len(observed), self.latent_dim, dtype=self.dtype, device=observed.device)
        return keyed_normal(row_keys(observed), samples, self.latent_dim)

    # Training

    def objective(self, x: Tensor) -> dict[str, Tensor]:
        """Return the batch's mean "objective", which is maximized, with its "elbo", "reconstruction" and "kl"."""
        link = self._link
        observed = link.learned_from(link.observe(x, self.dtype))
        q, masking_term = self._encode_with_masking(observed)
        noise, prior = self._noise(observed, self.importance_samples), self._prior()
        z = draw(q, noise)
        log_px = link.log_prob(observed, self._decode(z))
        kl_by_dimension = divergence(q, prior, z, by_dimension=self.free_bits > 0).mean(0)
        reconstruction, kl = log_px.mean(), kl_by_dimension.sum()

        if self.importance_samples == 1:
            objective = reconstruction - self.kl_weight * kl
        else:
            objective = log_mean_exp(log_px + self.kl_weight * (prior.log_prob(z) - log_density(q, z, noise))).mean()
        if masking_term is not None:
            objective = objective + (masking_term - masking_term.detach())  # its gradient without its value
        if self.free_bits:  # a dimension is charged max(its KL, free_bits)
            if len(kl_by_dimension) != self.latent_dim:
                raise InputError("free_bits needs a prior and a posterior that are Independent over the dimensions.")
            objective = objective - self.kl_weight * (self.free_bits - kl_by_dimension).relu().sum()
        return {"objective": objective, "elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}

    def _encode_with_masking(self, observed: Tensor) -> tuple[Distribution, Tensor | None]:
        """Return q(z | x), and for a table in training E_q log q(z | x with random cells masked).

        New rows may have gaps where the training rows had none. This term teaches the encoder alone to give
        them a posterior that is wide enough to importance-sample from.
        """
        link, n = self._link, len(observed)
        if not (self.training and self._masks_cells):
            return self._encode(link.features(observed)), None
        hidden = torch.rand_like(observed) < torch.rand_like(observed[:, :1]).square()
        features = link.features(torch.cat([observed, observed.masked_fill(hidden, math.nan)]))
        if self._has_gaussian_posterior:  # then one call serves both halves
            both: Any = self._encode(features)
            (mean, gappy_mean), (log_var, gappy_log_var) = both.mean.chunk(2), both.log_var.chunk(2)
            q: Distribution = DiagonalNormal(mean, log_var)
            log_q = -normal_cross_entropy(mean.detach(), log_var.detach(), gappy_mean, gappy_log_var).sum(1)
        else:
            q = self._encode(features[:n])
            log_q = self._encode(features[n:]).log_prob(q.sample().clone())
        return q, _MASKING_WEIGHT * (log_q * hidden.any(1)).mean()

    def _try_posterior(self, features: Tensor) -> None:
        """Find out what kind of posterior the encoder gives. A flow without an inverse scores only its own draws."""
        q = self._encode(features)
        self._has_gaussian_posterior, self._masks_cells = isinstance(q, DiagonalNormal), self._link.takes_gaps
        try:
            q.log_prob(draw(q, features.new_zeros(1, len(features), self.latent_dim)).clone())
        except NotImplementedError:
            self._masks_cells = False

    def _logged_settings(self) -> dict[str, float]:
        return {"kl_weight": self.kl_weight.item()}

    # The model's distributions, with gradients

    def _observe(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # an exported program cannot branch on values
            self._link.check(x)
        return self._link.observe(x.to(self.device), self.dtype)

    def posterior(self, x: Tensor) -> Distribution:
        """Return q(z | x), with batch_shape (n,) and event_shape (latent,)."""
        return self._encode(self._link.features(self._observe(x)))

    def observation(self, z: Tensor) -> Distribution:
        """Return p(x | z) for z (n, latent), as a distribution over whole rows in the data's own units."""
        return self.likelihood(self.decoder(z.to(self.device, self.dtype)))

    def elbo(self, x: Tensor, samples: int | None = None) -> Tensor:
        """Return each row's E_q log p(x | z) - KL(q || p), whatever the options make training optimize: (n,).

        The expectation takes `samples` draws: by default one in training mode, and else `eval_samples`.
        """
        observed = self._observe(x)
        q, prior, terms = self._encode(self._link.features(observed)), self._prior(), []
        noise = self._noise(observed, samples or (1 if self.training else self.eval_samples))
        for part in noise.split(max(1, self._draws_at_once() // len(x))):
            z = draw(q, part)
            terms.append(self._link.log_prob(observed, self._decode(z)) - divergence(q, prior, z, False).sum(1))
        return torch.cat(terms).mean(0)

    def forward(self, x: Tensor) -> Tensor:
        """Return the mean of q(z | x): (n, ...) -> (n, latent)."""
        observed = self._observe(x)
        q = self._encode(self._link.features(observed))
        return q.mean if isinstance(q, DiagonalNormal) else mean_and_std(q, row_keys(observed))[0]

    # The model's answers, without gradients

    def _posteriors(self, x: Tensor, samples: int = 1) -> Iterator[tuple[Tensor, Distribution]]:
        """Yield observed values and q(z | x), in chunks for which `samples` outputs per row fit in the cache."""
        for rows in x.split(max(1, self._draws_at_once() // samples)):
            observed = self._observe(rows)
            yield observed, self._encode(self._link.features(observed))

    def _draws_at_once(self) -> int:
        return max(1, _VALUES_AT_ONCE.get(self.device.type, 2**20) // max(512, self._link.n_outputs))

    def _log_weights(self, x: Tensor) -> Iterator[Tensor]:
        """Yield log p(x, z) - log q(z | x) for draws from q, as (samples, rows) for each chunk of rows."""
        prior, at_once = self._prior(), self._draws_at_once()
        for observed, q in self._posteriors(x, min(self.eval_samples, 32)):
            noise = keyed_normal(row_keys(observed), self.eval_samples, self.latent_dim)
            weights = []
            for part in noise.split(max(1, at_once // len(observed))):
                z = draw(q, part)
                log_px = self._link.log_prob(observed, self._decode(z))
                weights.append(log_px + (prior.log_prob(z) - log_density(q, z, part)))
            yield torch.cat(weights).double()

    @torch.no_grad()
    def log_likelihood(self, x: Tensor) -> Tensor:
        """Estimate log p(x) by importance sampling with `eval_samples` draws from q: (n, ...) -> (n,)."""
        return torch.cat([log_mean_exp(weights) for weights in self._log_weights(x)])

    @torch.no_grad()
    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of q(z | x), each (n, latent)."""
        means, stds = zip(*(mean_and_std(q, row_keys(observed)) for observed, q in self._posteriors(x)), strict=True)
        return torch.cat(means), torch.cat(stds)

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        """Return the expected row at each latent point: (n, latent) -> (n, ...)."""
        chunks = z.to(self.device, self.dtype).split(self._draws_at_once())
        return torch.cat([self._link.mean(self._decode(part)) for part in chunks]).view(-1, *self.schema.shape)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x)[0])

    @torch.no_grad()
    def sample_latent(self, n: int) -> Tensor:
        """Draw from the prior: (n, latent)."""
        return self._prior().sample((n,))

    @torch.no_grad()
    def sample(self, n: int) -> Tensor:
        """Draw new rows, with the likelihood's own noise."""
        chunks = self.sample_latent(n).split(self._draws_at_once())
        return torch.cat([self._link.sample(self._decode(z)) for z in chunks]).view(n, *self.schema.shape)

    @torch.no_grad()
    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a table's rows with their gaps filled, and each cell's standard deviation or category's probability.

        p(gap | observed) = E p(gap | z) over p(z | observed), by self-normalized importance sampling.
        """
        if not self._link.takes_gaps:
            raise InputError("Only a table can be imputed, with likelihood=auto or one of your own that factorises.")
        filled = self.schema.flatten(x.to(self.device), torch.float64).clone()
        spread = filled.new_tensor([bool(column.categories) for column in self.schema.columns]).repeat(len(x), 1)
        gappy = filled.isnan().any(1).nonzero()[:, 0]
        if not len(gappy):
            return filled, spread
        prior, samples = self._prior(), 2 * math.ceil(max(self.eval_samples, _IMPUTATION_SAMPLES) / 2)
        guesses = []
        for observed, q in self._posteriors(filled[gappy], samples):
            z, log_q = _defensive_draws(q, keyed_normal(row_keys(observed), samples, self.latent_dim))
            output = self._decode(z)
            log_weights = self._link.log_prob(observed, output) + prior.log_prob(z) - log_q
            guesses.append(self._link.mixture(output, log_weights.double().softmax(0)))
        gaps = filled[gappy].isnan()
        for result, guess in zip((filled, spread), zip(*guesses, strict=True), strict=True):
            result[gappy] = torch.cat(guess).where(gaps, result[gappy])
        return filled, spread

    @torch.no_grad()
    def kl_by_dimension(self, x: Tensor) -> Tensor:
        """Return each latent dimension's share of KL(q || p), averaged over the rows: (latent,).

        With a prior or posterior of your own whose dimensions depend on each other, it is the whole, (1,).
        """
        prior, shares = self._prior(), []
        for observed, q in self._posteriors(x, 32):
            shares.append(divergence(q, prior, draw(q, keyed_normal(row_keys(observed), 8, self.latent_dim))))
        return torch.cat(shares).mean(0)

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        log_likelihood, elbo = torch.cat([torch.stack([log_mean_exp(w), w.mean(0)]) for w in self._log_weights(x)], 1)
        if type(self).log_likelihood is not AutoencoderModule.log_likelihood:  # a subclass has its own
            return super()._row_scores(x) | {"elbo": elbo}
        return {"log_likelihood": log_likelihood, "elbo": elbo}

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        if isinstance(self.likelihood, Discretized):
            return means | {"bits_per_dim": -means["log_likelihood"] / (self.schema.width * math.log(2))}
        return means

    def _measure(self) -> str:
        return self._link.measure or super()._measure()

    @torch.no_grad()
    def _review(self, train: Part) -> None:
        self._try_posterior(self._link.features(self._observe(train.rows[:2])))  # the fit may have run elsewhere
        self.notes += on_fit(self._link, self._decode(self.embed(train.rows[:256])[0]), train.size, self._masks_cells)

    @torch.no_grad()
    def _figures(self, x: Tensor) -> dict[str, float]:
        means, kls = self.embed(x)[0], self.kl_by_dimension(x).tolist()
        figures = {"active_units": int((means.var(0, correction=0) > _ACTIVE_VARIANCE).sum())}
        return figures | {f"kl/z{j + 1}": kl for j, kl in enumerate(kls) if len(kls) == self.latent_dim}


def _defensive_draws(q: Distribution, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return draws for importance sampling, and their log density.

    Every other draw of a Gaussian comes from a copy twice as wide. That bounds the weights where q is too narrow.
    """
    if not isinstance(q, DiagonalNormal):
        return (z := draw(q, noise)), q.log_prob(z)
    widths = torch.tensor([1, 2]).to(q.mean)[:, None, None]
    noise = noise * widths.repeat(len(noise) // 2, 1, 1)
    by_width = standard_normal_log_prob(noise / widths[..., None]) - widths[..., None].log()
    return draw(q, noise), log_mean_exp(by_width.sum(-1)) - 0.5 * q.log_var.sum(-1)
