"""The base of models that are fitted by expectation maximization (EM), or by its variational form."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.passes import Iteration, PassModule


class _Alternation(Inference):
    def statistics(self, batch: Any) -> Any:
        return self.model.e_step(batch)

    def update(self, statistics: Any) -> None:
        self.model._end_iteration(self.model.m_step(statistics))


class EMModule(PassModule):
    """The base of a model that gives `e_step` and `m_step`. An iteration is one pass over the rows.

    `e_step(rows)` returns sums over a batch, as a tensor or a dictionary or tuple of them. `m_step` gets their totals
    over all batches and processes, updates the module's buffers, and returns the bound per row.

    The fit has converged when the last four iterations together raised the bound per row by less than `tol`. It
    ends then, or after `max_iter` iterations.

    Examples
    --------
    >>> import lightning, torch
    >>> class Mean(EMModule):
    ...     def build(self, shape):
    ...         self.mean = torch.nn.Buffer(torch.zeros(shape, dtype=torch.float64))
    ...     def e_step(self, x):
    ...         return len(x), x.where(~x.isnan(), self.mean).sum(0), (x - self.mean).square().nansum()
    ...     def m_step(self, sums):
    ...         rows, total, squares = sums
    ...         self.mean = total / rows
    ...         return -0.5 * squares / rows
    >>> rows, module = torch.tensor([[1.0], [torch.nan], [5.0]]), Mean()
    >>> lightning.Trainer(max_epochs=99, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 2))
    >>> round(module.mean.item(), 3)
    3.0
    """

    @checked
    def __init__(self, max_iter: PositiveInt = 500, tol: NonNegativeFloat = 1e-8) -> None:
        super().__init__(max_iter, tol)

    def e_step(self, batch: Tensor) -> Any:
        """Return the expected sufficient statistics of a batch, under the current parameters."""
        raise NotImplementedError

    def m_step(self, statistics: Any) -> float | Iteration:
        """Update the parameters from the statistics of all rows, and return the E-step's bound per row."""
        raise NotImplementedError

    def _new_inference(self) -> Inference:
        return _Alternation(self)
