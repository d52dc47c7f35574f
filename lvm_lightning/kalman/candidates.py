"""The posterior over one column's structural models and their variances, by adaptive importance sampling.

A candidate is a trend, with or without a deviation that dies away, on the values or on their logarithms. Its variances
have weak log-normal priors on their ratios, so units do not matter, and their common scale is integrated out exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from lvm_lightning.data.statistics import logarithms
from lvm_lightning.kalman import bank, starts
from lvm_lightning.kalman.bank import Settings
from lvm_lightning.kalman.starts import TRENDS, Structure
from lvm_lightning.kalman.steps import Steps

_FIRST_ROUND, _SECOND_ROUND = 256, 512  # filters
_MOST_ERRORS = 2**25  # that a round may hold, which limits its filters where regressors are many

# For each of TRENDS, on the values and on their logarithms. A rate of growth that wanders for ever would explode.
_TREND_PRIOR = torch.tensor([[0.15, 0.4, 0.15, 0.3], [0.2, 0.3, 0.5, 1e-3]], dtype=torch.float64)
_DEVIATION_PRIOR = 0.3
# Real series change their ways, so an average trusts their past only so far: the likelihood counts to the first power
# among a candidate's variances, and the evidence that results counts to the second among the candidates.
_TRUST, _TRUST_IN_EVIDENCE = 0.7, 0.5


class SearchSpace(NamedTuple):
    """What is left open."""

    trends: tuple[str, ...] = TRENDS
    harmonics: int | None = None
    may_deviate: bool = True
    is_taken_as_true: bool = False  # then the likelihood counts in full, and the first slope and season are free


@dataclass
class Candidates:
    """Weighted settings. The first axis of `log_likelihood` and `scale` is for the versions of the column."""

    season: float | None
    trend: Tensor  # its place in TRENDS
    deviates: Tensor
    settings: Settings
    log_likelihood: Tensor
    log_importance: Tensor  # the prior over the proposal
    scale: Tensor  # of the variances, at its likeliest
    freedom: int  # of that scale
    is_logged: Tensor  # for each version
    trust: float

    def _kinds(self) -> Tensor:
        return 2 * self.trend + self.deviates

    def _log_weight(self, power: float) -> Tensor:
        return power * self.log_likelihood + self.log_importance

    def evidence(self, power: float = 1.0) -> Tensor:
        """Return each candidate's log marginal likelihood, (versions, trends x 2). It is -inf for those left out."""
        belongs = self._kinds() == torch.arange(2 * len(TRENDS))[:, None]
        return (
            self._log_weight(power)[:, None].where(belongs, -math.inf).logsumexp(2) - belongs.sum(1).clamp(min=1).log()
        )

    def weights(self) -> Tensor:
        """Return the posterior weights, (versions, settings)."""
        evidence, kinds = self.evidence(self.trust), self._kinds()
        deviation = evidence.new_tensor([[1 - _DEVIATION_PRIOR, _DEVIATION_PRIOR]])
        prior = torch.kron(_TREND_PRIOR[self.is_logged.long()], deviation)
        within = self._log_weight(self.trust) - evidence[:, kinds] - kinds.bincount()[kinds].log()
        return (within + (_TRUST_IN_EVIDENCE * evidence + prior.log())[:, kinds]).flatten().softmax(0).view_as(within)

    def likeliest(self) -> tuple[Structure, int, Settings]:
        """Return the best candidate, its version and its posterior mean. A more elaborate one must gain a nat."""
        costs = torch.tensor([0, 1, 1, 2, 2, 3, 2, 3]) + self.is_logged[:, None]
        version, kind = divmod(int((self.evidence() - costs).argmax()), 2 * len(TRENDS))
        weights = self._log_weight(1)[version].where(self._kinds() == kind, -math.inf).softmax(0)
        mean = Settings(*(values[None] @ weights for values in self.settings.scaled(self.scale[version])))
        return Structure(TRENDS[kind // 2], self.season, bool(kind % 2)), version, mean

    def draws(self, count: int) -> list[tuple[int, Settings]]:
        """Return equally likely versions and settings, which are spread evenly over the posterior."""
        order = (self._kinds() + self.settings.level).argsort(stable=True)
        shares = (torch.arange(count, dtype=torch.float64) + 0.5) / count
        picked = torch.searchsorted(self.weights()[:, order].flatten().cumsum(0), shares)
        versions, at = picked // len(order), order[picked % len(order)]
        freedom, shuffled = max(2, self.freedom), shares[(shares * count * (5**0.5 - 1) / 2).frac().argsort()]
        scales = self.scale[versions, at] * freedom / torch.from_numpy(scipy.stats.chi2.ppf(shuffled, freedom))
        return [
            (version, Settings(*(values[j, None] for values in self.settings)).scaled(scale))
            for version, j, scale in zip(versions.tolist(), at.tolist(), scales, strict=True)
        ]


def weigh(steps: Steps, ranges: Tensor, seasons: dict[float | None, float], search: SearchSpace) -> Candidates:
    """Choose among `seasons`, which come with their log priors, and return the posterior given the best.

    `steps` is one column on the CPU, and `ranges` (2, versions) are those of its logarithms (see logarithms.py).
    """
    column = _Column(steps, ranges, search)
    most = max(64, _MOST_ERRORS // (len(steps.x) * (2 + steps.design.shape[1])))
    points = torch.quasirandom.SobolEngine(10, True, 0).draw(_FIRST_ROUND + _SECOND_ROUND, dtype=torch.float64)
    first, second = points[:_FIRST_ROUND][:most], points[_FIRST_ROUND:][:most]
    z = torch.special.ndtri(first[:, 2:].clamp(min=1e-9))
    tried = [(column.filter(season, first[:, :2], z), log_prior) for season, log_prior in seasons.items()]
    best = max(tried, key=lambda pair: float(pair[0].evidence().logsumexp((0, 1))) + pair[1])[0]
    center, spread = _proposal(z, best.weights().sum(0))
    later = center + spread * torch.special.ndtri(second[:, 2:].clamp(min=1e-9))
    more, z = column.filter(best.season, second[:, :2], later), torch.cat([z, later])
    # Each point counts as a draw from the mixture of both rounds' proposals, which keeps the weights bounded.
    log_ratio = (0.5 * z.square() - 0.5 * ((z - center) / spread).square() - spread.log()).sum(1)
    share = len(second) / len(z)
    log_proposal = torch.logaddexp(log_ratio + math.log(share), z.new_tensor(math.log(1 - share)))
    return Candidates(
        best.season,
        torch.cat([best.trend, more.trend]),
        torch.cat([best.deviates, more.deviates]),
        Settings(*map(torch.cat, zip(best.settings, more.settings, strict=True))),
        torch.cat([best.log_likelihood, more.log_likelihood], 1),
        -log_proposal,
        torch.cat([best.scale, more.scale], 1),
        best.freedom,
        best.is_logged,
        best.trust,
    )


def _proposal(z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return a Gaussian a little wider than the weighted points, whose weights are flattened until twelve count."""
    for _ in range(30):
        if weights.square().sum() > 1 / 12:
            weights = (0.7 * weights.clamp(min=1e-300).log()).softmax(0)
    center = weights @ z
    return center, (1.2 * (weights @ (z - center).square()).sqrt()).clamp(0.3, 1.2)


class Changes(NamedTuple):
    """A least-squares fit of a column's changes to a drift, a season and the regressors."""

    drift: Tensor  # its square, for each version, over the variance of what is left
    season: Tensor  # its variance, likewise
    left: Tensor  # the sum of squares
    freedom: int

    @classmethod
    def of(cls, steps: Steps, season: float | None, harmonics: int | None) -> "Changes":
        places, seen = steps.places(), ~steps.x[:, 0].isnan()
        shown, follows = bank.waves_at(places, season, harmonics)[0], (places == 0).cumsum(0)[seen].diff() == 0
        x, y = (
            part[seen].diff(dim=0)[follows] for part in (torch.column_stack([places, shown, steps.design]), steps.x)
        )
        effects, freedom = torch.linalg.pinv(x, rtol=1e-8) @ y, len(x) - x.shape[1]
        left = (y - x @ effects).square().sum(0).maximum(starts.NOISE_FLOOR * y.square().sum(0)).clamp(min=1e-300)
        ratios = effects.square() * max(0, freedom) / left
        return cls(ratios[0], ratios[1 : 1 + shown.shape[1]].sum(0) / 2, left, freedom)


def plausible_seasons(steps: Steps, seasons: Sequence[float], harmonics: int | None) -> list[float]:
    """Return the two seasons that explain the changes best, if an F test at 5% notices them."""
    plain, log_chances = Changes.of(steps, None, None), {}
    for season in seasons:
        own = Changes.of(steps, season, harmonics)
        if own.freedom > 0:
            added = plain.freedom - own.freedom
            statistic = float(plain.left / own.left - 1) * own.freedom / added
            log_chances[season] = scipy.stats.f.logsf(statistic, added, own.freedom), -statistic
    return [season for season in sorted(log_chances, key=log_chances.__getitem__)[:2] if log_chances[season][0] < -3]


class _Column:
    """The versions of a column, each in a unit of its typical change, so that their likelihoods can be compared."""

    def __init__(self, steps: Steps, ranges: Tensor, search: SearchSpace) -> None:
        self.search, self.is_logged = search, ranges[0] < ranges[1]
        values = logarithms.of(steps.x.expand(-1, ranges.shape[1]), ranges)
        self.change = starts.Summary.of(values, steps.lengths, steps.design).change
        self.steps = steps._replace(x=(values - values.nanmean(0)) / self.change.sqrt())
        seen = ~steps.x[:, 0].isnan()
        follows = np.diff((steps.places() == 0).cumsum(0)[seen], prepend=0) == 0
        self.log_jacobian = (logarithms.log_slopes(values, ranges) - 0.5 * self.change.log())[seen][follows].sum(0)

    def filter(self, season: float | None, kinds: Tensor, z: Tensor) -> Candidates:
        """Run the filters for uniform points `kinds`, which pick the candidates, and standard normal points z."""
        search = self.search
        trend = torch.tensor([*map(TRENDS.index, search.trends)])[(kinds[:, 0] * len(search.trends)).long()]
        deviates = (kinds[:, 1] < 0.25) & search.may_deviate
        settings = _settings(
            z, trend, deviates, Changes.of(self.steps, season, search.harmonics), search.is_taken_as_true
        )
        errors = bank.one_step_errors(settings, self.steps, season, search.harmonics)
        scale = (
            (errors.squares / errors.freedom).clamp(min=starts.NOISE_FLOOR)
            if errors.freedom
            else 1 + 0 * errors.squares
        )
        fit = errors.log_constant - 0.5 * errors.freedom * scale.log() + self.log_jacobian[:, None]
        scale, trust = scale * self.change[:, None], 1.0 if search.is_taken_as_true else _TRUST
        return Candidates(
            season, trend, deviates, settings, fit, 0 * z[:, 0], scale, errors.freedom, self.is_logged, trust
        )


def _settings(z: Tensor, trend: Tensor, deviates: Tensor, changes: Changes, is_diffuse: bool) -> Settings:
    """Turn standard normal points into draws from the prior. The noise and the level's steps add up to 1.

    A drift or a season may stand out from the noise by any factor, so the priors of their sizes follow the rows'.
    """
    level, slope, wave, deviation, first_slope, first_wave, damping, persistence = z.T
    has = {name: trend == j for j, name in enumerate(TRENDS)}
    slope = (3 * slope - 4.3).exp() * (has["damped_trend"] | has["local_trend"])
    deviation, vagueness = (2.2 * deviation - 0.5).exp() * deviates, 100.0 if is_diffuse else 1.0
    total = 1 + slope + deviation
    first_slope = (1.6 * first_slope - 2.2).exp() * (1 + 10 * changes.drift.max()) * total * vagueness + slope
    return Settings(
        damping=(0.7 + 0.29 * torch.special.ndtr(damping)).where(has["damped_trend"], 1),
        persistence=0.2 + 0.75 * torch.special.ndtr(persistence),
        noise=(-3 * level).sigmoid(),
        level=(3 * level).sigmoid(),
        slope=slope,
        deviation=deviation,
        wave=(2.6 * wave - 6.2).exp() * total,
        first_slope=first_slope * ~has["local_level"],
        first_wave=(1.6 * first_wave - 1).exp() * (0.3 + changes.season.max()) * total * vagueness,
    )
