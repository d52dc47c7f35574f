"""Positive hyperparameters, held or learned, in one vector with the weights of any network in a kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lvm_lightning.errors import InputError
from lvm_lightning.gp import hyperprior
from lvm_lightning.gp.kernel_syntax import Given

# How far each kind may move from its start, down and up, as powers of ten.
_RANGE: dict[str, tuple[float, float]] = {"variance": (-12, 6), "noise_variance": (-11, 4), "lengthscale": (-5, 5)}
_RANGE |= {"degrees_of_freedom": (-5, 2), "shape": (-2, 16)}
_WEIGHT_RANGE = 100.0


@dataclass(frozen=True)
class Slot:
    term: str
    name: str
    columns: list[str]  # none, where it is not a length along each
    at: slice
    given: Given | None
    learned: bool


class Hyperparameters(nn.Module):
    """values = start * exp(theta). The starts carry the data's units, so the search does not depend on them.

    A network's weights, which may have either sign, are start + theta.
    """

    start: Tensor
    theta: Tensor
    source: Tensor  # for each value, 1 + its position in theta; 0 for a held one
    bounds: Tensor
    prior_precision: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.slots: list[Slot] = []
        self.weak_priors: list[hyperprior.Group] = []
        self.first_weight: int | None = None  # weights follow all slots, where a file from without them is the same
        for name in ("start", "theta", "prior_precision"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))
        self.register_buffer("source", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("bounds", torch.zeros(2, 0, dtype=torch.float64))

    def add(
        self,
        term: str,
        name: str,
        given: Given | None,
        default: list[float],
        columns: list[str] | None = None,
        learned: bool = True,
        tied: bool = False,
        least: float = 0.0,
    ) -> Slot:
        """Append a hyperparameter with one value or several. `tied` values are learned as one common factor."""
        size = len(default)
        if given is not None and len(given.values) not in (1, size):
            raise InputError(f"{name} of {term} has {len(given.values)} values; give one, or {size}.")
        start = self.start.new_tensor(default if given is None else given.values).expand(size)
        learned = learned if given is None else given.learned
        count = (1 if tied else size) * learned
        source = (len(self.theta) + 1 + torch.arange(count)).expand(size) if learned else self.source.new_zeros(size)
        precision = given.prior_sd**-2 if given is not None and given.prior_sd else 0.0
        limits = math.log(10) * self.start.new_tensor(_RANGE.get(name, (-5, 5)))
        if least:
            limits[0] = math.log(least / default[0])
        self.slots.append(
            Slot(term, name, columns or [], slice(len(self.start), len(self.start) + size), given, learned)
        )
        self.start, self.source = torch.cat([self.start, start]), torch.cat([self.source, source])
        self.theta = torch.cat([self.theta, self.theta.new_zeros(count)])
        self.prior_precision = torch.cat([self.prior_precision, self.theta.new_full((count,), precision)])
        self.bounds = torch.cat([self.bounds, limits[:, None].expand(2, count)], 1)
        return self.slots[-1]

    def add_weights(self, weights: Tensor, learned: Tensor) -> slice:
        """Append a network's weights. Frozen ones are held, and so are stored with the model too."""
        size, self.first_weight = int(learned.sum()), self.first_weight or len(self.start)
        self.start = torch.cat([self.start, weights])
        self.source = torch.cat([self.source, (len(self.theta) + learned.cumsum(0)) * learned])
        self.theta, self.prior_precision = (nn.functional.pad(v, (0, size)) for v in (self.theta, self.prior_precision))
        self.bounds = torch.cat([self.bounds, _WEIGHT_RANGE * weights.new_tensor([[-1], [1]]).expand(2, size)], 1)
        return slice(len(self.start) - len(weights), len(self.start))

    @property
    def weight_count(self) -> int:
        return int(self.source[self.first_weight or len(self.source) :].count_nonzero())

    def forward(self, theta: Tensor | None = None) -> Tensor:
        moves, split = nn.functional.pad(self.theta if theta is None else theta, (1, 0))[self.source], self.first_weight
        if split is None:
            return self.start * moves.exp()
        return torch.cat([self.start[:split] * moves[:split].exp(), self.start[split:] + moves[split:]])

    def log_prior(self, theta: Tensor) -> Tensor:
        """Return the log prior density of theta (..., size), without its constant."""
        given = -0.5 * (self.prior_precision * theta.square()).sum(-1)
        return given + hyperprior.log_density(self.weak_priors, theta) if self.weak_priors else given

    def add_weak_priors(self, kinds: hyperprior.Kinds) -> None:
        """Give a prior to each learned hyperparameter that has none. It is centred on a start that the user gave."""
        for slot in self.slots:
            if slot.learned and not (slot.given and slot.given.prior_sd):
                first, last = (int(end) for end in self.source[slot.at].aminmax())
                group = hyperprior.Group.of(kinds, slot.name, slice(first - 1, last), slot.given is not None)
                self.weak_priors.append(group)

    def has_prior(self) -> Tensor:
        """Say which entries of theta have one, whether given or weak."""
        found = self.prior_precision > 0
        for group in self.weak_priors:
            found[group.at] = True
        return found

    def positions(self, *names: str) -> Tensor:
        """Return the positions in theta of the learned hyperparameters with these names."""
        sources = [self.source[slot.at] for slot in self.slots if slot.name in names and slot.learned]
        return torch.cat([self.source[:0], *sources]).unique() - 1
