"""A kernel expression bound to a table's inputs."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lvm_lightning.data.text import fold, listed
from lvm_lightning.errors import InputError
from lvm_lightning.gp.hyperparameters import Hyperparameters, Slot
from lvm_lightning.gp.kernel_networks import KernelNetworks
from lvm_lightning.gp.kernel_syntax import Combination, Term, hyperparameters
from lvm_lightning.gp.kernels import Kernel, Linear
from lvm_lightning.parts.inputs import Inputs


@dataclass
class Bound:
    """One term. Its `length` divides the inputs: a lengthscale, or a period."""

    kernel: Kernel
    variance: Slot
    length: Slot | None
    others: list[Slot]
    columns: list[int]
    coordinates: Tensor | slice
    length_of_coordinate: Tensor

    def __post_init__(self) -> None:
        self.networks = KernelNetworks(self.kernel)
        self._is_plain = self.networks.is_empty

    def at_variance_one(self, method: str, values: Tensor, *inputs: Tensor) -> Tensor:
        """Call the kernel's `between` or `diagonal`."""
        scaled, keywords = (self.scaled(values, x) for x in inputs), self.keywords(values)
        if self._is_plain:
            return getattr(self.kernel, method)(*scaled, **keywords)
        return self.networks.call(method, values, *scaled, **keywords)

    def scaled(self, values: Tensor, x: Tensor) -> Tensor:
        if self.length is None:
            return x
        return x[:, self.coordinates] / values[self.length.at][self.length_of_coordinate.to(x.device)]

    def keywords(self, values: Tensor) -> dict[str, Tensor]:
        return {slot.name: values[slot.at.start] for slot in self.others}


@dataclass
class _Branch:
    operator: str
    parts: list["Bound | _Branch"]


class Covariance:
    """k(x, x') for a vector of hyperparameters, whose slots it adds to `vector`. `variance` is k's likely size."""

    def __init__(
        self, tree: Term | Combination, inputs: Inputs, vector: Hyperparameters, variance: float, ard: bool
    ) -> None:
        self._inputs, self._vector, self._ard = inputs, vector, ard
        self._count: Counter[str] = Counter()
        self.terms: list[Bound] = []
        self._tree = self._bind(tree, variance, learned=True, detail=0)

    def add_weights(self) -> None:
        """Append the weights of the kernels' networks to the vector, once it has all its hyperparameters."""
        for term in self.terms:
            term.networks.join(self._vector)

    def _bind(self, node: Term | Combination, variance: float, learned: bool, detail: int) -> Bound | _Branch:
        """Later summands start smaller and shorter, so that equal ones can part. A product learns one variance."""
        if isinstance(node, Term):
            self.terms.append(self._bind_term(node, variance, learned, detail))
            return self.terms[-1]
        if node.operator == "+":
            summands = enumerate(node.parts)
            parts = [self._bind(p, variance / (10 if j else 1), learned or j > 0, detail + j) for j, p in summands]
            return _Branch("+", parts)
        given = [isinstance(part, Term) and "variance" in part.given for part in node.parts]
        carrier = given.index(True) if any(given) else 0
        factors = [(variance, learned) if j == carrier else (1.0, False) for j in range(len(node.parts))]
        return _Branch("*", [self._bind(part, *own, 0) for part, own in zip(node.parts, factors, strict=True)])

    def _bind_term(self, term: Term, variance: float, learned: bool, detail: int) -> Bound:
        kernel, names = term.kernel, hyperparameters(term.kernel)
        self._count[kernel.name] += 1
        label = kernel.name + (f" {self._count[kernel.name]}" if self._count[kernel.name] > 1 else "")
        every = list(range(len(self._inputs.columns)))
        columns = every if term.columns is None else [self._column(name) for name in term.columns]
        if len(set(columns)) < len(columns):
            raise InputError(f"The kernel {label} names a column twice; name each once.")
        variance_slot = self._vector.add(label, "variance", term.given.get("variance"), [variance], None, learned)
        length = None
        if kernel._reads_inputs:
            ard = self._ard if term.ard is None else term.ard
            factor = 1.0 if kernel is Linear else 0.2 ** min(detail, 3)
            default = (self._inputs.scale[columns] * len(columns) ** 0.5 * factor).tolist()
            titles = [self._inputs.columns[j].name for j in columns]
            # A linear kernel's common lengthscale would only repeat its variance.
            free = kernel is not Linear or (ard and len(columns) > 1)
            length = self._vector.add(label, names[1], term.given.get(names[1]), default, titles, free, tied=not ard)
        others = [self._vector.add(label, name, term.given.get(name), [start]) for name, start in kernel.starts.items()]
        owners = self._inputs.owner.tolist()
        place = {column: j for j, column in enumerate(columns)}
        chosen = [j for j, owner in enumerate(owners) if owner in place]
        coordinates = slice(None) if len(chosen) == len(owners) else torch.tensor(chosen)
        lengths = torch.tensor([place[owners[j]] for j in chosen])
        return Bound(kernel(), variance_slot, length, others, columns, coordinates, lengths)

    def _column(self, asked: str | int) -> int:
        names = [column.name for column in self._inputs.columns]
        alike = [j for j, name in enumerate(names) if name == str(asked)]
        alike = alike or [j for j, name in enumerate(names) if fold(name) == fold(str(asked))]
        if len(alike) == 1:
            return alike[0]
        if isinstance(asked, int) and asked < len(names):
            return asked
        raise InputError(f"The kernel names the column {asked!r}, and the inputs are {listed(names, 30)}.")

    def between(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return k between two sets of different rows: (n, m)."""

        def of(term: Bound) -> Tensor:
            return values[term.variance.at.start] * term.at_variance_one("between", values, a, b)

        return _combined(self._tree, of)

    def diagonal(self, values: Tensor, a: Tensor) -> Tensor:
        def of(term: Bound) -> Tensor:
            return values[term.variance.at] * term.at_variance_one("diagonal", values, a)

        return _combined(self._tree, of)

    def written(self, values: Tensor) -> str:
        """Return the expression that holds these values."""

        def options(term: Bound) -> Iterator[str]:
            for slot in filter(None, (term.variance, term.length, *term.others)):
                numbers = [float(f"{value:.10g}") for value in values[slot.at].tolist()]
                yield f"{slot.name}={numbers[0] if len(numbers) == 1 else numbers}"
            if term.length is not None and term.columns != list(range(len(self._inputs.columns))):
                yield f"columns={term.length.columns}"

        def text(node: Bound | _Branch, inside: str) -> str:
            if isinstance(node, Bound):
                return f"{node.kernel.name}({', '.join(options(node))})"
            joined = f" {node.operator} ".join(text(part, node.operator) for part in node.parts)
            return f"({joined})" if inside == "*" else joined

        return text(self._tree, "+")


def _combined(node: Bound | _Branch, of: Callable[[Bound], Tensor]) -> Tensor:
    if isinstance(node, Bound):
        return of(node)
    return reduce(operator.add if node.operator == "+" else operator.mul, (_combined(part, of) for part in node.parts))
