"""A confirmatory pattern: which columns load on which named factor."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from lvm_lightning.data.schema import Schema
from lvm_lightning.data.text import fold, listed
from lvm_lightning.errors import InputError
from lvm_lightning.linear import confirmatory
from lvm_lightning.linear.confirmatory import FactorStructure
from lvm_lightning.linear.em_steps import Expected, Parameters
from lvm_lightning.linear.gaussian import LinearGaussian
from lvm_lightning.linear.items import Tiers
from lvm_lightning.linear.moments import Moments, SampleCovariance


class Pattern:
    """Says which loadings and correlations are free, and takes EM's steps for a linear-Gaussian model under that."""

    def __init__(
        self, pattern: Mapping[str, list[str]], gaussian: LinearGaussian, floor: float, is_orthogonal: bool
    ) -> None:
        self.mask, self.gaussian, self.floor = _mask_of(pattern, gaussian.schema), gaussian, floor
        self.is_orthogonal, self.free = is_orthogonal, confirmatory.Free(self.mask, is_orthogonal)
        _require_identified(self.free, list(pattern))

    def tiers(self) -> Tiers | None:
        """Describe a bifactor pattern."""
        general = int(self.mask.sum(0).argmax())
        others = self.mask.index_fill(1, torch.tensor([general]), 0)
        if not (self.is_orthogonal and others.any()) or others.sum(1).max() > 1:
            return None
        return Tiers(general, others.argmax(1).where(others.any(1), general))

    def _get(self, trial: Tensor | None = None) -> FactorStructure:
        """Return the model's structure, or else the one that the accelerator proposes."""
        if trial is not None:
            return FactorStructure.of_vector(trial, self.mask, self.floor)
        part = self.gaussian
        return FactorStructure(part.mean, part.pattern() * self.mask.to(part.weight), part.axes.T, part.noise)

    def _set(self, structure: FactorStructure) -> None:
        self.gaussian.set(structure.parameters())
        self.gaussian.axes = structure.cholesky.T.contiguous()

    def start(self, data: SampleCovariance) -> None:
        self._set(confirmatory.start(data, self.mask.to(data.mean)))

    def parameters(self, trial: Tensor | None) -> Parameters:
        return self._get(trial).parameters()

    def step(self, expected: Expected, trial: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take the M-step. Return the parameters before and after it, as the accelerator's vectors."""
        before = self._get(trial)
        self._set(
            after := confirmatory.m_step(expected, before, self.mask.to(before.mean), self.floor, self.is_orthogonal)
        )
        return before.as_vector(), after.as_vector()

    def flip(self, signs: Tensor) -> None:
        mean, loadings, cholesky, noise = self._get()
        self._set(FactorStructure(mean, loadings * signs, signs[:, None] * cholesky * signs, noise))

    def standard_errors(self, blocks: Iterable[Tensor], moments: Moments | None, held: Tensor) -> list[Tensor] | None:
        """Return those of `confirmatory.standard_errors`, from the rows' moments if they are complete."""
        part, free = self.gaussian, confirmatory.Free(self.mask.to(self.gaussian.weight), self.is_orthogonal)
        e_steps: Iterable = (partial(Expected.of_rows, part.standardizer(rows)) for rows in blocks)
        if moments is not None and not moments.has_gaps:
            e_steps = [partial(Expected.of_covariance, SampleCovariance(moments, part.center, part.unit))]
        information = confirmatory.observed_information(free, point := free.vector(self._get()), e_steps)
        kept = torch.cat(
            [held.new_ones(len(point) - len(held)), ~held]
        )  # a noise variance at its floor counts as known
        return confirmatory.standard_errors(lambda vector: free.structure(vector)[1:], point, information, kept)


def _mask_of(pattern: Mapping[str, list[str]], schema: Schema) -> Tensor:
    """Return 1 where a loading is free, as (columns, factors)."""
    names, mask = schema.value_names, torch.zeros(schema.width, len(pattern), dtype=torch.float64)
    for j, (factor, columns) in enumerate(pattern.items()):
        places = [_place(column, names, factor) for column in columns]
        if len(set(places)) < len(places):
            raise InputError(f"pattern names a column twice for {factor!r}; name each once.")
        mask[places, j] = 1
    if (left_out := mask.sum(1) == 0).any():
        raise InputError(f"pattern gives no factor to {schema.quoted(left_out)}; add them, or leave those columns out.")
    return mask


def _place(column: str, names: list[str], factor: str) -> int:
    alike = [names.index(column)] if column in names else [j for j, n in enumerate(names) if fold(n) == fold(column)]
    if len(alike) != 1:
        raise InputError(
            f"pattern gives {factor!r} the column {column!r}, which is absent, constant or not of numbers. The "
            f"columns that can be modelled are {listed(names, 30)}."
        )
    return alike[0]


def _require_identified(free: confirmatory.Free, factors: list[str]) -> None:
    if not (loose := confirmatory.undetermined_factors(free)):
        return
    width, sizes = len(free.mask), free.mask.sum(0).long().tolist()
    wanted, known = sum(free.sizes[:2]), width * (width - 1) // 2
    if not confirmatory.undetermined_factors(confirmatory.Free(free.mask, is_orthogonal=True)):
        why = "its factors cannot be told apart if they correlate; set orthogonal=true, as a bifactor model does"
    elif (pairs := [repr(factors[j]) for j in loose if sizes[j] == 2]) and not free.sizes[1] and len(factors) > 1:
        why = f"{listed(pairs)} has two columns, and a factor that correlates with no other needs three; give it more"
    elif single := [repr(factors[j]) for j in loose if sizes[j] == 1]:
        why = f"{listed(single)} has one column, whose own noise cannot be told from the factor; give it more"
    elif wanted > known:
        why = f"it has {wanted} loadings and correlations to fit from {known} covariance(s); add columns, or free fewer"
    else:
        names = listed([repr(factors[j]) for j in loose])
        why = f"other loadings on {names} would fit any data as well; give each of them columns that it alone has"
    raise InputError(f"The pattern is not identified: {why}.")
