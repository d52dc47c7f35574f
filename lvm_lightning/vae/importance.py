"""A fitted autoencoder's scores and imputations, by importance sampling from its encoder's posterior."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from lvm_lightning.core.numerics.densities import log_mean_exp, standard_normal_log_prob
from lvm_lightning.core.numerics.noise import keyed_normal, row_keys
from lvm_lightning.core.training.progress import bar_of_rows
from lvm_lightning.errors import InputError
from lvm_lightning.parts import posteriors
from lvm_lightning.parts.conditions import as_tensor
from lvm_lightning.parts.posteriors import DiagonalNormal, draw
from lvm_lightning.parts.standardizer import imputed
from lvm_lightning.vae.autoencoder import AutoencoderModule
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.proposals import FROM_Q, laplace_draws
from lvm_lightning.vae.uncertainty import ColumnRegressions, ParameterUncertainty, RowFactors

_IMPUTATION_SAMPLES = 1000  # at least
_DRAWS_OF_A_REFINED_POSTERIOR = 32


class Encoded(NamedTuple):
    """A chunk of rows."""

    observed: Tensor
    c: Tensor | None
    q: Distribution

    def noise(self, samples: int) -> Tensor:
        return keyed_normal(row_keys(self.observed), samples, self.q.event_shape[0])


@dataclass
class ImportanceSampler:
    """In a conditional model each method takes `condition`: (n, conditions), or one line or value for all rows."""

    model: AutoencoderModule
    proposal: str
    uncertainty: ParameterUncertainty | None

    def chunks(self, x: Tensor, condition: Any, size: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        c = self.model._coded(condition, len(x))
        for start in range(0, max(1, len(x)), size):
            yield x[start : start + size], None if c is None else c[start : start + size]

    def encoded(self, x: Tensor, condition: Any, samples: int = 1) -> Iterator[Encoded]:
        """Yield rows with their posteriors, in chunks for which `samples` outputs per row fit in the cache."""
        for rows, c in self.chunks(x, condition, max(8, self.model._draws_at_once() // samples)):
            observed = self.model._observe(rows)
            chunk = Encoded(observed, c, self.model._encode(self.model.observation_model.features(observed), c))
            yield (
                chunk if self.model.observation_model.flags_gaps or not observed.isnan().any() else self._refined(chunk)
            )

    def _refined(self, chunk: Encoded) -> Encoded:
        """Fit q to the observed values of each row that has gaps, since this encoder cannot see where they are."""
        if not isinstance(chunk.q, DiagonalNormal):
            return chunk
        with torch.inference_mode(False):
            gappy = chunk.observed.isnan().any(1)
            observed, c = chunk.observed[gappy], None if chunk.c is None else chunk.c[gappy]
            prior = self.model._prior(c)
            mean, log_var = chunk.q.mean.detach().clone(), chunk.q.log_var.detach().clone()

            def log_joint(z: Tensor) -> Tensor:
                return self.model.observation_model.log_prob(observed, self.model._decode(z, c)) + prior.log_prob(z)

            with torch.enable_grad():
                found = posteriors.refined(mean[gappy], log_var[gappy], log_joint, row_keys(observed))
            mean[gappy], log_var[gappy] = found
        return chunk._replace(q=DiagonalNormal(mean, log_var))

    def estimates(self, x: Tensor, condition: Any) -> Tensor:
        """Return each row's estimates of log p(x) and of the ELBO: (2, n)."""
        estimate = self._by_laplace if self.proposal == "laplace" else self._by_encoder
        parts = []
        with bar_of_rows("importance sampling", len(x)) as bar:
            for chunk in self.encoded(x, condition, min(self.model.eval_samples, 32)):
                parts.append(estimate(chunk))
                bar.update(len(chunk.observed))
        return torch.cat(parts, 1)

    def _by_encoder(self, chunk: Encoded) -> Tensor:
        (observed, c, q), prior, parts = chunk, self.model._prior(chunk.c), []
        for noise in chunk.noise(self.model.eval_samples).split(max(1, self.model._draws_at_once() // len(observed))):
            z = draw(q, noise)
            log_px = self.model.observation_model.log_prob(observed, self.model._decode(z, c))
            parts.append(log_px + (prior.log_prob(z) - posteriors.log_density(q, z, noise)))
        log_weights = torch.cat(parts).double()
        return torch.stack([log_mean_exp(log_weights), log_weights.mean(0)])

    def _by_laplace(self, chunk: Encoded) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            observed, c = chunk.observed.clone(), None if chunk.c is None else chunk.c.clone()
            mean, std, prior = chunk.q.mean.clone(), chunk.q.stddev.clone(), self.model._prior(c)

            def log_joint(points: Tensor) -> Tensor:
                zs = (mean + std * points).split(max(1, self.model._draws_at_once() // len(observed)))
                terms = [
                    self.model.observation_model.log_prob(observed, self.model._decode(z, c)) + prior.log_prob(z)
                    for z in zs
                ]
                return torch.cat(terms).double() + std.log().sum(1)

            points, log_proposal = laplace_draws(log_joint, chunk.noise(self.model.eval_samples).to(mean))
            joint = log_joint(points)
        of_q = (joint - standard_normal_log_prob(points).sum(-1))[::FROM_Q]
        return torch.stack([log_mean_exp(joint - log_proposal), of_q.mean(0)])

    def moments_of_q(self, x: Tensor, condition: Any) -> tuple[Tensor, Tensor]:
        moments = (posteriors.mean_and_std(q, row_keys(observed)) for observed, _, q in self.encoded(x, condition))
        means, stds = zip(*moments, strict=True)
        return torch.cat(means), torch.cat(stds)

    def impute(self, x: Tensor, condition: Any = None) -> tuple[Tensor, Tensor]:
        """Return the rows with their gaps filled, and each value's standard deviation or category's probability.

        p(gap | observed) = E p(gap | z) over p(z | observed). A table gets self-normalized importance sampling.
        Images and count matrices have so many values that one draw would get all the weight, so they average over q.
        """
        if not self.model.observation_model.takes_gaps:
            raise InputError("Rows can be imputed only under a likelihood that factorises over their cells.")
        rows, is_weighted = (
            self.model.schema.flatten(x.to(self.model.device), torch.float64),
            self.model.observation_model.flags_gaps,
        )
        if condition is not None and self.model._coded(condition, len(x)) is not None:
            condition = as_tensor(condition, self.model.schema.conditions, len(x)).to(rows.device)
        pairs = math.ceil(max(self.model.eval_samples, _IMPUTATION_SAMPLES) / 2)
        samples = 2 * pairs if is_weighted else _DRAWS_OF_A_REFINED_POSTERIOR

        def guess(gappy: Tensor) -> tuple[Tensor, Tensor]:
            given = rows[gappy], None if condition is None else condition[gappy]
            guesses = (self._guess(chunk, samples, is_weighted) for chunk in self.encoded(*given, samples))
            values, spreads = map(torch.cat, zip(*guesses, strict=True))
            if (regression := self._regression(*given)) is not None:
                is_chance = torch.tensor([bool(column.categories) for column in self.model.schema.columns]).to(
                    rows.device
                )
                spreads = spreads.where(is_chance, spreads * regression.variance_factor().sqrt())
            return values, spreads

        filled, spread = imputed(self.model.schema, rows, guess)
        return filled.view(-1, *self.model.schema.shape), spread.view(-1, *self.model.schema.shape)

    def draw_gaps(self, x: Tensor, condition: Any = None) -> Tensor:
        """Draw one z for each row, by resampling with the weights that `impute` uses, and the row from that.

        With parameter uncertainty, all rows share one draw of the parameters' errors.
        """
        if not self.model.observation_model.takes_gaps:
            raise InputError("Rows can be imputed only under a likelihood that factorises over their cells.")
        observation, x, drawn = self.model.observation_model, x.to(self.model.device), []
        samples, errors = 256 if observation.flags_gaps else 2, self._draw_errors(x, condition)
        for observed, c, q in self.encoded(x, condition, samples):
            noise = observed.new_empty(samples, len(observed), q.event_shape[0]).normal_()
            z = draw(q, noise[:1])[0]
            if observation.flags_gaps:
                points, log_q = posteriors.defensive_draws(q, noise)
                outputs = self.model._decode(points, c)
                weights = (
                    observation.log_prob(observed, outputs) + self.model._prior(c).log_prob(points) - log_q
                ).softmax(0)
                z = points[weights.T.multinomial(1)[:, 0], range(len(observed))]
            if errors is None:
                drawn.append(observation.sample_beside(observed, self.model._decode(z, c)))
            else:
                assert isinstance(observation, Columns)
                shifts, stretch = errors
                drawn.append(
                    observation.sample_with_errors(
                        self.model._decode(z, c), outputs, weights, shifts[: len(z)], stretch
                    )
                )
                errors = shifts[len(z) :], stretch
        return torch.cat(drawn).double()

    def _draw_errors(self, x: Tensor, condition: Any) -> tuple[Tensor, Tensor] | None:
        if (
            not isinstance(observation := self.model.observation_model, Columns)
            or (regression := self._regression(x, condition)) is None
        ):
            return None
        return regression.draw(observation.output_columns())

    def _regression(self, x: Tensor, condition: Any) -> ColumnRegressions | None:
        if (uncertainty := self.uncertainty) is None:
            return None
        c = self.model._coded(condition, len(x))
        return uncertainty.regression(RowFactors.of(*self.moments_of_q(x, condition), self.model._prior(c)), c)

    def _guess(self, chunk: Encoded, samples: int, is_weighted: bool) -> tuple[Tensor, Tensor]:
        (observed, c, q), noise = chunk, chunk.noise(samples)
        if not is_weighted:
            z = draw(q, torch.cat([noise[::2], -noise[::2]]))
            return self.model.observation_model.mixture(
                observed, self.model._decode(z, c), z.new_full(z.shape[:2], 1 / samples).double()
            )
        z, log_q = posteriors.defensive_draws(q, noise)
        output = self.model._decode(z, c)
        log_weights = self.model.observation_model.log_prob(observed, output) + self.model._prior(c).log_prob(z) - log_q
        return self.model.observation_model.mixture(observed, output, log_weights.double().softmax(0))
