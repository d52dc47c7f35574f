"""A state-space model's structure: where its fit starts, and what the fit may change."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lvm_lightning.kalman.system import System
from lvm_lightning.linear import em_steps
from lvm_lightning.linear.moments import Moments, SampleCovariance, is_wide

NOISE_FLOOR = 1e-6  # of a channel's change from one value to the next; with less, the filter loses digits
_MOST_HARMONICS = 6


class Summary(NamedTuple):
    """Rough facts about the training data."""

    filled: Tensor  # each gap holds the last value before it
    goes_on: Tensor  # whether the next step belongs to the same series
    change: Tensor  # each channel's mean squared change

    @classmethod
    def of(cls, x: Tensor, lengths: list[int], design: Tensor) -> "Summary":
        """Summarize what is left of x once the regressors in `design` have explained its changes."""
        steps, seen = torch.arange(len(x), device=x.device)[:, None], ~x.isnan()
        first_seen = seen.byte().argmax(0)
        filled = x.gather(0, torch.where(seen, steps, first_seen).cummax(0).values)
        goes_on = torch.ones(len(x), dtype=torch.bool, device=x.device)
        goes_on[torch.tensor(lengths).cumsum(0) - 1] = False
        counted = seen[1:] & goes_on[:-1, None]
        if design.shape[1]:
            pairs = (counted & seen[:-1]).T[..., None]
            moves = pairs * torch.column_stack([design.diff(dim=0), torch.ones_like(x[1:, 0])])
            effects = torch.linalg.pinv(moves) @ filled.diff(dim=0).nan_to_num().T[..., None]
            left = cls.of(x - design @ effects[:, :-1, 0].T, lengths, design[:, :0])
            return left._replace(change=left.change.maximum(1e-6 * cls.of(x, lengths, design[:, :0]).change))
        change = (filled.diff(dim=0).square() * counted).sum(0) / counted.sum(0).clamp(min=1)
        spread = filled.var(0, correction=0)
        return cls(filled, goes_on, change.where(change > 0, spread.where(spread > 0, 1)))


TRENDS = "local_level", "drift", "damped_trend", "local_trend"


class Structure(NamedTuple):
    """What drives one column."""

    trend: str
    season: float | None
    deviates: bool = False  # it has an autoregressive deviation, which dies away

    def __str__(self) -> str:
        season = f"a season of {self.season:g} steps" if self.season else "no season"
        passing = " and passing deviations" if self.deviates else ""
        trend = "drifting level" if self.trend == "drift" else self.trend.replace("_", " ")
        return f"a {trend} with {season}{passing}"


class Component(NamedTuple):
    """A level, a trend, a deviation or one wave of a season."""

    states: tuple[str, ...]  # their names
    transition: list[list[float]]
    is_wave: bool = False


def waves(season: float | None, harmonics: int | None) -> list[Component]:
    """A season is a sum of waves, each a rotating pair of states."""
    parts = []
    for j in range(1, 1 + min(int((season or 0) // 2), harmonics or _MOST_HARMONICS)):
        cos, sin = (wave(2 * math.pi * j / (season or 1)) for wave in (math.cos, math.sin))
        transition = [[-1.0]] if 2 * j == season else [[cos, sin], [-sin, cos]]
        parts.append(Component((f"wave {j}", f"wave {j} ahead")[: len(transition)], transition, is_wave=True))
    return parts


def components(structure: Structure, harmonics: int | None) -> list[Component]:
    """Return the components of one column, before any damping or persistence has been learned."""
    level, trend = Component(("level",), [[1.0]]), Component(("level", "slope"), [[1.0, 1.0], [0.0, 1.0]])
    deviation = [Component(("deviation",), [[0.5]])] if structure.deviates else []
    return [level if structure.trend == "local_level" else trend, *deviation, *waves(structure.season, harmonics)]


def state_names(parts: list[Component]) -> list[str]:
    return [name for part in parts for name in part.states]


def places_in_whole(structure: Structure, harmonics: int | None) -> list[int]:
    """Return where a structure's states lie among a level, a slope, a deviation and its waves."""
    whole = state_names(components(Structure("local_trend", structure.season, True), harmonics))
    return [whole.index(name) for name in state_names(components(structure, harmonics))]


def ties(columns: list[list[Component]]) -> Tensor:
    """Number the variances of the columns' states. The waves of a season share one."""
    keys = [(j, part.is_wave or name) for j, parts in enumerate(columns) for part in parts for name in part.states]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return torch.tensor([numbers[key] for key in keys])


def structural(columns: list[list[Component]], data: Summary) -> System:
    """Return a start in which each column has its own components."""
    change, names = data.change, [name for parts in columns for name in state_names(parts)]
    column = torch.tensor([j for j, parts in enumerate(columns) for _ in state_names(parts)], device=change.device)
    shown = ([k == 0 for part in parts for k in range(len(part.states))] for parts in columns)
    shares = change.new_tensor([{"level": 0.3, "slope": 0.003}.get(name, 0.001) for name in names])
    return System(
        torch.block_diag(*(change.new_tensor(part.transition) for parts in columns for part in parts)),
        (change[column] * shares).diag(),
        torch.block_diag(*map(change.new_tensor, shown)),
        torch.zeros_like(change),
        0.3 * change[:, None],
        data.filled[0, column] * change.new_tensor([name == "level" for name in names]),
        change[column].diag(),
        diffuse=True,
    )


def dynamic_factor(size: int, data: Summary, given: dict[str, Any]) -> System:
    """Start from factor analysis and a regression of each step's factors on the last's. `given` parameters are kept."""
    x, identity = data.filled, torch.eye(size).to(data.filled)
    if "C" in given:
        C, offset, noise = given["C"], given.get("offset", torch.zeros_like(x[0])), 0.3 * data.change
        unit = data.change.sqrt()
        states = ((x - offset) / unit) @ torch.linalg.pinv(C / unit[:, None]).T
    else:
        C, offset, noise, states = _factors(x, size)
    before, after = states[data.goes_on], states.roll(-1, 0)[data.goes_on]
    gram = before.T @ before + 1e-6 * _positive(states.square().mean(0)).diag()
    A = given.get("A", torch.linalg.solve(gram, before.T @ after).T)
    errors = after - before @ A.T
    Q = (errors.T @ errors + _positive(errors.square().sum(0) / max(1, len(errors))).diag()) / (len(errors) + 1)
    if "C" not in given:  # the states have no scale of their own, so they take the one in which Q is as given, or I
        wanted = given.get("Q", identity)
        wanted_cholesky = torch.linalg.cholesky(wanted + 1e-9 * _positive(wanted.diagonal()).diag())
        to_states = wanted_cholesky @ torch.linalg.cholesky(Q).inverse()
        C, Q, A = C @ to_states.inverse(), wanted, A if "A" in given else to_states @ A @ to_states.inverse()
    system = System(A, Q, C, offset, noise.maximum(0.01 * data.change)[:, None], identity[0] * 0, identity)
    system = system._replace(**given)
    if "initial_covariance" in given:
        return system
    radius = spectral_radius(A)
    if "A" in given and radius > 1 - 1e-6:
        first = given.get("initial_mean", states[0] if "C" in given else system.initial_mean)
        return system._replace(initial_mean=first, initial_covariance=_positive(Q.diagonal()).diag(), diffuse=True)
    stationary = _stationary_covariance(A / max(1, radius), system.Q, 2**30 if "A" in given else len(x))
    # A multiple of I favours no direction, so it leaves the factors' rotation free.
    return system._replace(initial_covariance=stationary if "A" in given else stationary.diagonal().max() * identity)


def around_held_entries(size: int, data: Summary, given: dict[str, Tensor]) -> System:
    """Start a dynamic factor model whose given matrices may have NaN, which get the values of a freer start."""
    whole = {name: value for name, value in given.items() if not value.isnan().any()}
    if len(whole) == len(given):
        return dynamic_factor(size, data, given)
    if "C" in given.keys() - whole.keys():
        whole["C"] = _loadings_through(given["C"], data)
    if "offset" in given.keys() - whole.keys():
        whole["offset"] = given["offset"].where(~given["offset"].isnan(), data.filled.mean(0))
    freer = dynamic_factor(size, data, whole)
    filled = {name: value.where(~value.isnan(), getattr(freer, name)) for name, value in given.items()} | whole
    if "A" in given:  # only what is held may make the start diffuse
        held = given["A"].nan_to_num()
        while spectral_radius(filled["A"]) > max(0.98, spectral_radius(held) + 0.005):
            filled["A"] = held + 0.9 * (filled["A"] - held)
    return dynamic_factor(size, data, filled)


def _loadings_through(C: Tensor, data: Summary) -> Tensor:
    """Fill each column's NaN from the mixture of factors that is nearest to its own factor and has the held entries."""
    unit, columns = data.change.sqrt(), []
    loadings = _factors(data.filled, C.shape[1])[0] / unit[:, None]
    for own, wanted in zip(loadings.T, (C / unit[:, None]).T, strict=True):
        held = ~wanted.isnan()
        columns.append(own + loadings @ (torch.linalg.pinv(loadings[held]) @ (wanted - own)[held]))
    return C.where(~C.isnan(), unit[:, None] * torch.stack(columns, 1))


def spectral_radius(A: Tensor) -> float:
    return float(torch.linalg.eigvals(A.cpu()).abs().max())


def _positive(variances: Tensor) -> Tensor:
    return variances.where(variances > 0, variances.max() if variances.any() else 1)


def _stationary_covariance(A: Tensor, Q: Tensor, steps: int) -> Tensor:
    """Return the state's covariance about that many steps after a known state, by doubling."""
    for _ in range(steps.bit_length()):
        A, Q = A @ A, Q + A @ Q @ A.T
    return (Q + Q.T) / 2


def _factors(x: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return loadings, means, noise variances and scores. Where columns are too few, the next steps' join them."""
    width, center, unit = x.shape[1], x.mean(0), _positive(x.var(0, correction=0)).sqrt()
    rows, steps = (x - center) / unit, torch.arange(len(x), device=x.device)
    rows = torch.cat([rows[(steps + lag).clamp(max=len(x) - 1)] for lag in range(size // width + 1)], 1)
    zero = torch.zeros_like(rows[0])
    data = SampleCovariance(Moments.of(rows, zero, is_wide(rows)), zero, zero + 1)
    model = em_steps.ppca(data, *data.principal(size), floor=1e-4)[0]
    for _ in range(20):
        model = em_steps.m_step(em_steps.Expected.of_covariance(data, model), isotropic=False, floor=1e-4)
    weight = model.weight * em_steps.signs_of_largest(model.weight)
    scaled = weight / model.noise[:, None]
    scores = rows @ torch.linalg.solve(torch.eye(size).to(x) + scaled.T @ weight, scaled.T).T
    return unit[:, None] * weight[:width], center, unit**2 * model.noise[:width], scores
