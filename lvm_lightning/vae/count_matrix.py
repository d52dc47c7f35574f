"""The likelihood of a count matrix, such as cells by genes or documents by words."""

import math

import torch
from torch import Tensor

from lvm_lightning.core.numerics.tracing import is_concrete, may_have_gaps
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.parts import counts
from lvm_lightning.parts.likelihoods import GammaPoisson, Likelihood
from lvm_lightning.vae.observation import ObservationModel, add_parameters, learned_by

_MOST_SHAPE = math.exp(9)  # by then a negative binomial is a Poisson


class CountMatrix(ObservationModel):
    """Each count has the mean total * softmax(output).

    The row's total is its size factor, so z need not encode the depth. With gaps, both the total and the softmax are
    over the observed cells. As the total is taken as given, a score is a lower bound of log p(x | total).
    """

    measure = "probability of counts given their total"
    log_totals: Tensor  # the mean and standard deviation of the training rows' log totals

    def __init__(self, schema: Schema, kind: type[Likelihood]) -> None:
        super().__init__(schema)
        self.kind = kind
        add_parameters(self, kind, (schema.width,), log_shape=1.0)
        self.register_buffer("log_totals", torch.zeros(2))

    def check(self, x: Tensor) -> None:
        if (wrong := (x < 0) | (x % 1 > 0) | x.isinf()).any():
            row, column = wrong.nonzero()[0].tolist()
            raise InputError(
                f"{self.schema.quoted([column])} has the value {x[row, column]:g} in a row, which is no count "
                "(0, 1, 2, ...); give raw counts, or use likelihood=auto."
            )

    def measure_rows(self, observed: Tensor) -> None:
        self.log_totals.copy_(torch.stack(torch.std_mean(observed.nansum(1).clamp(min=1).log(), correction=0)[::-1]))

    def _scaled(self, observed: Tensor) -> Tensor:
        """Return the counts at the typical depth. A gap counts as the mean of its row's other cells."""
        depth = observed.nanmean(1, keepdim=True).nan_to_num() * observed.shape[1]
        return observed * (self.log_totals[0].exp() / depth.clamp(min=1))

    def features(self, observed: Tensor) -> Tensor:
        return self._scaled(observed).nan_to_num().log1p()

    def initialize(self, observed: Tensor) -> Tensor:
        shares = (observed.nansum(0) + 0.5) / (~observed.isnan()).sum(0).clamp(min=1)
        return (shares / shares.mean()).log()

    def _log_means(self, observed: Tensor, output: Tensor) -> Tensor:
        total = observed.nansum(-1, keepdim=True)
        seen = output.masked_fill(observed.isnan(), -1e30) if may_have_gaps(observed) else output
        offset = total.clamp(min=1e-20).log() - seen.logsumexp(-1, keepdim=True)
        return output + offset.where(total > 0, -46)  # an empty row has means of about 0

    def _likelihood(self, dtype: torch.dtype) -> Likelihood:
        learned = learned_by(self, self.kind, dtype)
        return self.kind(**learned | ({"shape": learned["shape"].clamp(max=_MOST_SHAPE)} if "shape" in learned else {}))

    def log_prob(self, observed: Tensor, output: Tensor) -> Tensor:
        log_mean, has_gaps = self._log_means(observed, output), may_have_gaps(observed)
        x, log_mean = (observed.nan_to_num(), log_mean.clamp(max=40)) if has_gaps else (observed, log_mean)
        if isinstance(likelihood := self._likelihood(output.dtype), GammaPoisson):
            by_row, misfit = self._saturated(x), likelihood.half_deviance(x, log_mean)
        else:
            by_row, misfit = x.new_zeros(()), -likelihood.log_prob(x, log_mean)
        return by_row - (misfit.masked_fill(observed.isnan(), 0) if has_gaps else misfit).sum(-1)

    def _saturated(self, x: Tensor) -> Tensor:
        """Sum the terms that are free of z, in float64. They are costly and vanish at 0, so a CPU skips the zeros."""
        shape = getattr(self._likelihood(torch.float64), "shape", None)
        if not (x.is_cpu and is_concrete(x)):
            return counts.saturated_log_prob(x.double(), shape).sum(-1).to(x.dtype)
        flat = x.reshape(-1, x.shape[-1])
        rows, columns = flat.nonzero().T
        terms = counts.saturated_log_prob(flat[rows, columns].double(), None if shape is None else shape[columns])
        return terms.new_zeros(len(flat)).index_add(0, rows, terms).view(x.shape[:-1]).to(x.dtype)

    def mean(self, output: Tensor) -> Tensor:
        """Return the expected counts of a row of typical depth."""
        return self.log_totals[0].exp() * output.softmax(-1)

    def reconstruction(self, observed: Tensor, output: Tensor) -> Tensor:
        return self._log_means(observed, output).exp()

    def draw(self, mean: Tensor) -> Tensor:
        return self._likelihood(mean.dtype).sample(mean.log()).double()

    def sample(self, output: Tensor) -> Tensor:
        """Draw rows whose depths are log-normal, as the training rows' are taken to be."""
        return self.draw(self.mean(output) * (self.log_totals[1] * torch.randn_like(output[..., :1])).exp())

    def moments(self, observed: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Where the observed cells are all 0, half a count among them gives the depth; without any, the typical one."""
        seen = ~observed.isnan()
        half_a_count = (0.5 / seen.sum(-1, keepdim=True)).where(seen, torch.nan).to(observed)
        observed = observed.where(observed.nansum(-1, keepdim=True) > 0, half_a_count)
        mean = self.reconstruction(observed, output).where(seen.any(-1, keepdim=True), self.mean(output))
        return mean, self._likelihood(mean.dtype).moments(mean.log())[1]

    def sample_beside(self, observed: Tensor, output: Tensor) -> Tensor:
        """The observed cells give the depth."""
        return self.draw(self.moments(observed, output)[0].to(output))

    def mixture(self, observed: Tensor, output: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().mixture(observed, output, weights)
        return mean.round(), std
