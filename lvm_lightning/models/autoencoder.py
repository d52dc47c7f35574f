"""Amortized variational inference: an encoder, a decoder, a likelihood and a prior, and what they can do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.functional.densities import log_mean_exp, normal_cross_entropy, standard_normal_log_prob
from lvm_lightning.functional.noise import keyed_normal, row_keys
from lvm_lightning.nn import networks
from lvm_lightning.nn.columns import Columns
from lvm_lightning.nn.likelihoods import Discretized, Likelihood
from lvm_lightning.nn.priors import Distribution, Prior
from lvm_lightning.training.gradient import GradientModule, Patience

_VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}  # decoder outputs held while scoring
_ACTIVE_VARIANCE = 0.01  # of a unit's posterior mean over rows (Burda et al., 2016)
_FEW_ROWS = 100
_MASKING_WEIGHT = 0.1
_IMPUTATION_SAMPLES = 1000  # at least


class AutoencoderModule(GradientModule):
    """z ~ p(z), x ~ p(x | decoder(z)), with q(z | x) = N(mu(x), diag sigma^2(x)) from the encoder."""

    latent_dim: int
    encoder: nn.Module
    decoder: nn.Module
    likelihood: Likelihood
    prior: Prior
    kl_weight: Tensor
    free_bits = 0.0
    importance_samples = 1
    eval_samples = 200

    def __init__(self, lr: float, patience: Patience, cuda_graph: bool) -> None:
        super().__init__(lr, patience, cuda_graph)
        self.register_buffer("kl_weight", torch.ones(()), persistent=False)  # a tensor, for a CUDA graph to read

    def _initialize(self, rows: Tensor) -> None:
        self.likelihood.check(rows)
        observed = self.likelihood.learned_from(self.likelihood.observe(rows, self.dtype))
        features = self.likelihood.features(observed)
        networks.start_at_data(self.encoder, self.decoder, features.mean(0), self.likelihood.initialize(observed))
        self.prior.initialize(features)

    def _encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log variance of q(z | x)."""
        output = self.encoder(features)
        output = output if isinstance(output, Tensor) else torch.cat(tuple(output), -1)
        if output.shape[1:] != (2 * self.latent_dim,):
            raise InputError(
                f"The encoder gives {output[0].numel()} values a row, and latent_dim={self.latent_dim} needs "
                f"{2 * self.latent_dim}: the means, then the log variances."
            )
        mean, log_var = output.to(self.dtype).chunk(2, -1)
        return mean, log_var.clamp(-30, 20)

    def _decode(self, z: Tensor) -> Tensor:
        """Return the likelihood's parameters at each z: (..., latent) -> (..., parameters)."""
        output = self.decoder(z.reshape(-1, self.latent_dim))
        if (given := math.prod(output.shape[1:])) != self.likelihood.n_outputs:
            raise InputError(
                f"The decoder gives {given} values a row; the likelihood needs {self.likelihood.n_outputs}."
            )
        return output.to(self.dtype).reshape(*z.shape[:-1], given)

    # Training

    def _objective(self, x: Tensor) -> dict[str, Tensor]:
        observed = self.likelihood.learned_from(self.likelihood.observe(x, self.dtype))
        mean, log_var, masking_term = self._encode_with_masking(observed)
        if self.training:
            noise = torch.randn(self.importance_samples, *mean.shape, dtype=mean.dtype, device=mean.device)
        else:
            noise = keyed_normal(row_keys(observed), self.importance_samples, self.latent_dim)
        z = torch.addcmul(mean, torch.exp(0.5 * log_var), noise)
        prior = self.prior(self._encode)
        log_px = self.likelihood.log_prob(observed, self._decode(z))
        kl_by_dimension = prior.kl(mean, log_var, z, by_dimension=self.free_bits > 0).mean(0)
        reconstruction, kl = log_px.mean(), kl_by_dimension.sum()

        if self.importance_samples == 1:
            objective = reconstruction - self.kl_weight * kl
        else:
            objective = log_mean_exp(log_px + self.kl_weight * _log_prior_ratio(prior, z, noise, log_var)).mean()
        if masking_term is not None:
            objective = objective + (masking_term - masking_term.detach())  # its gradient without its value
        if self.free_bits:  # a dimension is charged max(its KL, free_bits)
            objective = objective - self.kl_weight * (self.free_bits - kl_by_dimension).relu().sum()
        return {"objective": objective, "elbo": reconstruction - kl, "reconstruction": reconstruction, "kl": kl}

    def _encode_with_masking(self, observed: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return q(z | x), and for a table in training E_q log q(z | x with random cells masked).

        New rows may have gaps where the training rows had none. This term teaches the encoder alone to give
        them a posterior that is wide enough to importance-sample from.
        """
        if not (self.training and isinstance(self.likelihood, Columns)):
            return *self._encode(self.likelihood.features(observed)), None
        hidden = torch.rand_like(observed) < torch.rand_like(observed[:, :1]).square()
        both = self.likelihood.features(torch.cat([observed, observed.masked_fill(hidden, math.nan)]))
        (mean, gappy_mean), (log_var, gappy_log_var) = (part.chunk(2) for part in self._encode(both))
        log_q = -normal_cross_entropy(mean.detach(), log_var.detach(), gappy_mean, gappy_log_var).sum(1)
        return mean, log_var, _MASKING_WEIGHT * (log_q * hidden.any(1)).mean()

    # Using the model

    def _posteriors(self, x: Tensor, samples: int = 1) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield observed values and q(z | x), in chunks for which `samples` outputs per row fit in the cache."""
        for rows in x.split(max(1, self._draws_at_once() // samples)):
            self.likelihood.check(rows)
            observed = self.likelihood.observe(rows.to(self.device), self.dtype)
            yield observed, *self._encode(self.likelihood.features(observed))

    def _draws_at_once(self) -> int:
        return max(1, _VALUES_AT_ONCE.get(self.device.type, 2**20) // max(512, self.likelihood.n_outputs))

    def _log_weights(self, x: Tensor) -> Iterator[Tensor]:
        """Yield log p(x, z) - log q(z | x) for draws from q, as (samples, rows) for each chunk of rows."""
        prior, at_once = self.prior(self._encode), self._draws_at_once()
        for observed, mean, log_var in self._posteriors(x, min(self.eval_samples, 32)):
            noise = keyed_normal(row_keys(observed), self.eval_samples, self.latent_dim)
            weights = []
            for part in noise.split(max(1, at_once // len(observed))):
                z = torch.addcmul(mean, torch.exp(0.5 * log_var), part)
                log_px = self.likelihood.log_prob(observed, self._decode(z))
                weights.append(log_px + _log_prior_ratio(prior, z, part, log_var))
            yield torch.cat(weights).double()

    @torch.no_grad()
    def log_likelihood(self, x: Tensor) -> Tensor:
        """Estimate log p(x) by importance sampling with `eval_samples` draws from q: (n, ...) -> (n,)."""
        return torch.cat([log_mean_exp(weights) for weights in self._log_weights(x)])

    @torch.no_grad()
    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of q(z | x), each (n, latent)."""
        means, log_vars = zip(*(posterior for _, *posterior in self._posteriors(x)), strict=True)
        return torch.cat(means), torch.exp(0.5 * torch.cat(log_vars))

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        """Return the expected row at each latent point: (n, latent) -> (n, ...)."""
        chunks = z.to(self.device, self.dtype).split(self._draws_at_once())
        return torch.cat([self.likelihood.mean(self._decode(part)) for part in chunks]).view(-1, *self.schema.shape)

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.decode(self.embed(x)[0])

    @torch.no_grad()
    def sample_latent(self, n: int) -> Tensor:
        """Draw from the prior: (n, latent)."""
        return self.prior(self._encode).sample(n)

    @torch.no_grad()
    def sample(self, n: int) -> Tensor:
        """Draw new rows, with the likelihood's own noise."""
        chunks = self.sample_latent(n).split(self._draws_at_once())
        return torch.cat([self.likelihood.sample(self._decode(z)) for z in chunks]).view(n, *self.schema.shape)

    @torch.no_grad()
    def impute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a table's rows with their gaps filled, and each cell's standard deviation or category's probability.

        p(gap | observed) = E p(gap | z) over p(z | observed), by self-normalized importance sampling. Every
        other draw comes from a wider copy of q, which keeps the weights bounded where q is too narrow.
        """
        if not isinstance(self.likelihood, Columns):
            raise InputError("Only a table with likelihood=auto can be imputed.")
        filled = self.schema.flatten(x.to(self.device), torch.float64).clone()
        spread = filled.new_tensor([bool(column.categories) for column in self.schema.columns]).repeat(len(x), 1)
        gappy = filled.isnan().any(1).nonzero()[:, 0]
        if not len(gappy):
            return filled, spread
        prior, samples = self.prior(self._encode), 2 * math.ceil(max(self.eval_samples, _IMPUTATION_SAMPLES) / 2)
        widths = torch.tensor([1, 2]).to(self.device, self.dtype)[:, None, None]
        guesses = []
        for observed, mean, log_var in self._posteriors(filled[gappy], samples):
            noise = keyed_normal(row_keys(observed), samples, self.latent_dim) * widths.repeat(samples // 2, 1, 1)
            z = torch.addcmul(mean, torch.exp(0.5 * log_var), noise)
            by_width = standard_normal_log_prob(noise / widths[..., None]) - widths[..., None].log()
            log_q = log_mean_exp(by_width.sum(-1))
            output = self._decode(z)
            log_weights = self.likelihood.log_prob(observed, output) + prior.log_prob(z) - log_q
            guesses.append(self.likelihood.mixture(output, log_weights.double().softmax(0)))
        gaps = filled[gappy].isnan()
        for result, guess in zip((filled, spread), zip(*guesses, strict=True), strict=True):
            result[gappy] = torch.cat(guess).where(gaps, result[gappy])
        return filled, spread

    @torch.no_grad()
    def kl_by_dimension(self, x: Tensor) -> Tensor:
        """Return each latent dimension's share of KL(q || p), averaged over the rows: (latent,)."""
        prior, shares = self.prior(self._encode), []
        for observed, mean, log_var in self._posteriors(x, 32):
            z = mean + torch.exp(0.5 * log_var) * keyed_normal(row_keys(observed), 8, self.latent_dim)
            shares.append(prior.kl(mean, log_var, z))
        return torch.cat(shares).mean(0)

    @torch.no_grad()
    def _row_scores(self, x: Tensor) -> dict[str, Tensor]:
        log_likelihood, elbo = torch.cat([torch.stack([log_mean_exp(w), w.mean(0)]) for w in self._log_weights(x)], 1)
        return {"log_likelihood": log_likelihood, "elbo": elbo}

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        if isinstance(self.likelihood, Discretized):
            return means | {"bits_per_dim": -means["log_likelihood"] / (self.schema.width * math.log(2))}
        return means

    def _measure(self) -> str:
        return self.likelihood.measure or super()._measure()

    @torch.no_grad()
    def _review(self, train: Part) -> None:
        if isinstance(self.likelihood, Columns) and train.size < _FEW_ROWS:
            self.notes.append(
                f"{train.size} rows are few for a network, so expect its standard deviations to be too narrow; "
                "bayesian_pca suits small tables of numbers."
            )
        if any(column.bulk for column in self.schema.columns):
            self.notes.append("The networks take the wild cells for missing. A row's score still counts them.")
        if floored := self.likelihood.at_floor(self._decode(self.embed(train.rows[:256])[0])):
            self.notes.append(f"The noise's standard deviation is at its floor for {', '.join(floored)}.")

    @torch.no_grad()
    def _figures(self, x: Tensor) -> dict[str, float]:
        means = self.embed(x)[0]
        figures = {"active_units": int((means.var(0, correction=0) > _ACTIVE_VARIANCE).sum())}
        return figures | {f"kl/z{j + 1}": kl for j, kl in enumerate(self.kl_by_dimension(x).tolist())}


def _log_prior_ratio(prior: Distribution, z: Tensor, noise: Tensor, log_var: Tensor) -> Tensor:
    """Return log p(z) - log q(z | x), for z = mean + std * noise."""
    return prior.log_prob(z) - (standard_normal_log_prob(noise) - 0.5 * log_var).sum(-1)
