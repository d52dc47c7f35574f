"""What a fitted autoencoder answers, without gradients: scores, embeddings, samples and imputations."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from lvm_lightning.core.numerics.densities import log_mean_exp, standard_normal_log_prob
from lvm_lightning.core.numerics.noise import keyed_normal, row_keys
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError
from lvm_lightning.parts import posteriors
from lvm_lightning.parts.conditions import as_tensor
from lvm_lightning.parts.posteriors import DiagonalNormal, divergence, draw
from lvm_lightning.parts.standardizer import imputed
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.diagnostics import on_fit
from lvm_lightning.vae.observation import Discretized
from lvm_lightning.vae.proposals import FROM_Q, laplace_draws
from lvm_lightning.vae.uncertainty import Factors, Regression

_ACTIVE_VARIANCE = 0.01  # of a unit's posterior mean over rows (Burda et al., 2016)
_IMPUTATION_SAMPLES = 1000  # at least
_DRAWS_OF_A_REFINED_POSTERIOR = 32


class Encoded(NamedTuple):
    """A chunk of rows."""

    observed: Tensor
    c: Tensor | None
    q: Distribution

    def noise(self, samples: int) -> Tensor:
        return keyed_normal(row_keys(self.observed), samples, self.q.event_shape[0])


class Answers(AutoencoderModule):
    """In a conditional model each method takes `condition`: (n, conditions), or one line or value for all rows."""

    proposal = "encoder"

    def _chunks(self, x: Tensor, condition: Any, size: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        c = self._coded(condition, len(x))
        for start in range(0, max(1, len(x)), size):
            yield x[start : start + size], None if c is None else c[start : start + size]

    def _encoded(self, x: Tensor, condition: Any, samples: int = 1) -> Iterator[Encoded]:
        """Yield rows with their posteriors, in chunks for which `samples` outputs per row fit in the cache."""
        for rows, c in self._chunks(x, condition, max(8, self._draws_at_once() // samples)):
            observed = self._observe(rows)
            chunk = Encoded(observed, c, self._encode(self._link.features(observed), c))
            yield chunk if self._link.flags_gaps or not observed.isnan().any() else self._refined(chunk)

    def _refined(self, chunk: Encoded) -> Encoded:
        """Fit q to the observed values of each row that has gaps, since this encoder cannot see where they are."""
        if not isinstance(chunk.q, DiagonalNormal):
            return chunk
        with torch.inference_mode(False):
            gappy, prior = chunk.observed.isnan().any(1), self._prior()
            observed, c = chunk.observed[gappy], None if chunk.c is None else chunk.c[gappy]
            mean, log_var = chunk.q.mean.detach().clone(), chunk.q.log_var.detach().clone()

            def log_joint(z: Tensor) -> Tensor:
                return self._link.log_prob(observed, self._decode(z, c)) + prior.log_prob(z)

            with torch.enable_grad():
                found = posteriors.refined(mean[gappy], log_var[gappy], log_joint, row_keys(observed))
            mean[gappy], log_var[gappy] = found
        return chunk._replace(q=DiagonalNormal(mean, log_var))

    def _estimates(self, x: Tensor, condition: Any) -> Tensor:
        """Return each row's estimates of log p(x) and of the ELBO: (2, n)."""
        estimate = self._by_laplace if self.proposal == "laplace" else self._by_encoder
        return torch.cat([estimate(chunk) for chunk in self._encoded(x, condition, min(self.eval_samples, 32))], 1)

    def _by_encoder(self, chunk: Encoded) -> Tensor:
        (observed, c, q), prior, parts = chunk, self._prior(), []
        for noise in chunk.noise(self.eval_samples).split(max(1, self._draws_at_once() // len(observed))):
            z = draw(q, noise)
            log_px = self._link.log_prob(observed, self._decode(z, c))
            parts.append(log_px + (prior.log_prob(z) - posteriors.log_density(q, z, noise)))
        log_weights = torch.cat(parts).double()
        return torch.stack([log_mean_exp(log_weights), log_weights.mean(0)])

    def _by_laplace(self, chunk: Encoded) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            observed, c = chunk.observed.clone(), None if chunk.c is None else chunk.c.clone()
            mean, std, prior = chunk.q.mean.clone(), chunk.q.stddev.clone(), self._prior()

            def log_joint(points: Tensor) -> Tensor:
                zs = (mean + std * points).split(max(1, self._draws_at_once() // len(observed)))
                terms = [self._link.log_prob(observed, self._decode(z, c)) + prior.log_prob(z) for z in zs]
                return torch.cat(terms).double() + std.log().sum(1)

            points, log_proposal = laplace_draws(log_joint, chunk.noise(self.eval_samples).to(mean))
            joint = log_joint(points)
        of_q = (joint - standard_normal_log_prob(points).sum(-1))[::FROM_Q]
        return torch.stack([log_mean_exp(joint - log_proposal), of_q.mean(0)])

    @torch.no_grad()
    def log_likelihood(self, x: Tensor, condition: Any = None) -> Tensor:
        """Estimate log p(x) by importance sampling with `eval_samples` draws from the `proposal`: (n, ...) -> (n,)."""
        return self._estimates(x, condition)[0]

    def _moments_of_q(self, x: Tensor, condition: Any) -> tuple[Tensor, Tensor]:
        moments = (posteriors.mean_and_std(q, row_keys(observed)) for observed, _, q in self._encoded(x, condition))
        means, stds = zip(*moments, strict=True)
        return torch.cat(means), torch.cat(stds)

    @torch.no_grad()
    def embed(self, x: Tensor, condition: Any = None) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of z, each (n, latent): q's, with any parameter uncertainty."""
        mean, std = self._moments_of_q(x, condition)
        if (uncertainty := self._uncertainty) is None:
            return mean, std
        cells = (~x.isnan()).flatten(1).sum(1, keepdim=True).to(mean)
        return mean, (std.square() + uncertainty.latent_variance(Factors.of(mean, std, self._prior()), cells)).sqrt()

    @torch.no_grad()
    def decode(self, z: Tensor, condition: Any = None) -> Tensor:
        """Return the expected row at each latent point: (n, latent) -> (n, ...)."""
        chunks = self._chunks(z.to(self.device), condition, self._draws_at_once())
        return torch.cat([self._link.mean(self._decode(*chunk)) for chunk in chunks]).view(-1, *self.schema.shape)

    @torch.no_grad()
    def reconstruct(self, x: Tensor, condition: Any = None, new_condition: Any = None) -> Tensor:
        """Return the expected row at each row's posterior mean. With `new_condition`, redraw it under that."""
        z, size = self.embed(x, **self._named(condition))[0], self._draws_at_once()
        chunks = zip(
            x.split(size), self._chunks(z, condition if new_condition is None else new_condition, size), strict=True
        )
        rows = [self._link.reconstruction(self._observe(given), self._decode(*chunk)) for given, chunk in chunks]
        return torch.cat(rows).view(-1, *self.schema.shape)

    @staticmethod
    def _named(condition: Any) -> dict[str, Any]:
        """A subclass's methods need not take a condition."""
        return {} if condition is None else {"condition": condition}

    @torch.no_grad()
    def sample_latent(self, n: int, cluster: int | None = None) -> Tensor:
        """Draw from the prior, or from one of its clusters: (n, latent)."""
        if cluster is not None:
            raise InputError("Only a model with prior=stick_breaking has clusters; leave cluster out.")
        return self._prior().sample((n,))

    @torch.no_grad()
    def sample(self, n: int, condition: Any = None, cluster: int | None = None) -> Tensor:
        """Draw new rows, with the likelihood's own noise."""
        z = self.sample_latent(n) if cluster is None else self.sample_latent(n, cluster)
        chunks = self._chunks(z, condition, self._draws_at_once())
        return torch.cat([self._link.sample(self._decode(*chunk)) for chunk in chunks]).view(n, *self.schema.shape)

    @torch.no_grad()
    def impute(self, x: Tensor, condition: Any = None) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each value's standard deviation or category's probability.

        p(gap | observed) = E p(gap | z) over p(z | observed). A table gets self-normalized importance sampling.
        Images and count matrices have so many values that one draw would get all the weight, so they average over q.
        """
        if not self._link.takes_gaps:
            raise InputError("Rows can be imputed only under a likelihood that factorises over their cells.")
        rows, is_weighted = self.schema.flatten(x.to(self.device), torch.float64), self._link.flags_gaps
        if condition is not None and self._coded(condition, len(x)) is not None:
            condition = as_tensor(condition, self.schema.conditions, len(x)).to(rows.device)
        pairs = math.ceil(max(self.eval_samples, _IMPUTATION_SAMPLES) / 2)
        samples = 2 * pairs if is_weighted else _DRAWS_OF_A_REFINED_POSTERIOR

        def guess(gappy: Tensor) -> tuple[Tensor, Tensor]:
            given = rows[gappy], None if condition is None else condition[gappy]
            guesses = (self._guess(chunk, samples, is_weighted) for chunk in self._encoded(*given, samples))
            values, spreads = map(torch.cat, zip(*guesses, strict=True))
            if (regression := self._regression(*given)) is not None:
                is_chance = torch.tensor([bool(column.categories) for column in self.schema.columns]).to(rows.device)
                spreads = spreads.where(is_chance, spreads * regression.variance_factor().sqrt())
            return values, spreads

        filled, spread = imputed(self.schema, rows, guess)
        return filled.view(-1, *self.schema.shape), spread.view(-1, *self.schema.shape)

    @property
    def _draws_its_parameters(self) -> bool:
        return self._uncertainty is not None and isinstance(self._link, Columns)

    def _draw_gaps(self, x: Tensor, condition: Any = None) -> Tensor:
        """Draw one z for each row, by resampling with the weights that `impute` uses, and the row from that.

        With parameter uncertainty, all rows share one draw of the parameters' errors.
        """
        if not self._link.takes_gaps:
            raise InputError("Rows can be imputed only under a likelihood that factorises over their cells.")
        link, x, drawn = self._link, x.to(self.device), []
        samples, errors = 256 if link.flags_gaps else 2, self._draw_errors(x, condition)
        for observed, c, q in self._encoded(x, condition, samples):
            noise = observed.new_empty(samples, len(observed), q.event_shape[0]).normal_()
            z = draw(q, noise[:1])[0]
            if link.flags_gaps:
                points, log_q = posteriors.defensive_draws(q, noise)
                outputs = self._decode(points, c)
                weights = (link.log_prob(observed, outputs) + self._prior().log_prob(points) - log_q).softmax(0)
                z = points[weights.T.multinomial(1)[:, 0], range(len(observed))]
            if errors is None:
                drawn.append(link.sample_beside(observed, self._decode(z, c)))
            else:
                assert isinstance(link, Columns)
                shifts, stretch = errors
                drawn.append(link.sample_with_errors(self._decode(z, c), outputs, weights, shifts[: len(z)], stretch))
                errors = shifts[len(z) :], stretch
        return torch.cat(drawn).double()

    def _draw_errors(self, x: Tensor, condition: Any) -> tuple[Tensor, Tensor] | None:
        if not isinstance(link := self._link, Columns) or (regression := self._regression(x, condition)) is None:
            return None
        return regression.draw(link.output_columns())

    def _regression(self, x: Tensor, condition: Any) -> Regression | None:
        if (uncertainty := self._uncertainty) is None:
            return None
        factors = Factors.of(*self._moments_of_q(x, condition), self._prior())
        return uncertainty.regression(factors, self._coded(condition, len(x)))

    def _guess(self, chunk: Encoded, samples: int, is_weighted: bool) -> tuple[Tensor, Tensor]:
        (observed, c, q), noise = chunk, chunk.noise(samples)
        if not is_weighted:
            z = draw(q, torch.cat([noise[::2], -noise[::2]]))
            return self._link.mixture(observed, self._decode(z, c), z.new_full(z.shape[:2], 1 / samples).double())
        z, log_q = posteriors.defensive_draws(q, noise)
        output = self._decode(z, c)
        log_weights = self._link.log_prob(observed, output) + self._prior().log_prob(z) - log_q
        return self._link.mixture(observed, output, log_weights.double().softmax(0))

    @torch.no_grad()
    def kl_by_dimension(self, x: Tensor, condition: Any = None) -> Tensor:
        """Return each latent dimension's share of KL(q || p), averaged over the rows: (latent,).

        With a prior or posterior of your own whose dimensions depend on each other, it is the whole, (1,).
        """
        prior, chunks = self._prior(), self._encoded(x, condition, 32)
        return torch.cat([divergence(chunk.q, prior, draw(chunk.q, chunk.noise(8))) for chunk in chunks]).mean(0)

    # A run's scores

    @torch.no_grad()
    def _row_scores(self, x: Tensor, condition: Any = None) -> dict[str, Tensor]:
        log_likelihood, elbo = self._estimates(x, condition)
        if type(self).log_likelihood is not Answers.log_likelihood:  # a subclass has its own
            log_likelihood = self.log_likelihood(x, **self._named(condition))
        return {"log_likelihood": log_likelihood, "elbo": elbo}

    @torch.no_grad()
    def _rough_scores(self, x: Tensor, condition: Any = None) -> Tensor:
        """Return each row's ELBO from two draws, which is cheap enough for all training rows."""
        size = max(8, self._draws_at_once() // 2)
        conditions = None if condition is None else as_tensor(condition, self.schema.conditions, len(x))
        starts = range(0, len(x), size)
        given = (self._named(None if conditions is None else conditions[i : i + size]) for i in starts)
        return torch.cat([Answers.elbo(self, rows, 2, **own) for rows, own in zip(x.split(size), given, strict=True)])

    def _summary(self, means: dict[str, float]) -> dict[str, float]:
        if isinstance(self.likelihood, Discretized):
            return means | {"bits_per_dim": -means["log_likelihood"] / (self.schema.width * math.log(2))}
        return means

    def _measure(self) -> str:
        given = ", ".join(sorted(column.name for column in self.schema.conditions))
        return (self._link.measure or super()._measure()) + (f", given {given}" if given else "")

    @torch.no_grad()
    def _review(self, train: Part) -> None:
        self._try_posterior(self._link.features(self._observe(train.rows[:2])))  # the fit may have run elsewhere
        few = train.take(np.arange(min(256, len(train))))
        output = self._decode(self.embed(few.rows, **few.given)[0], self._coded(few.conditions, len(few)))
        self.notes += on_fit(self._link, output, train.size, self._masks_cells, self._uncertainty is not None)

    @torch.no_grad()
    def _figures(self, x: Tensor, condition: Any = None) -> dict[str, float]:
        means, kls = self.embed(x, **self._named(condition))[0], self.kl_by_dimension(x, condition).tolist()
        figures = {"active_units": int((means.var(0, correction=0) > _ACTIVE_VARIANCE).sum())}
        return figures | {f"kl/z{j + 1}": kl for j, kl in enumerate(kls) if len(kls) == self.latent_dim}
