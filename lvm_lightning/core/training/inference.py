"""The way in which a model that takes passes over its rows is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

from pydantic import ConfigDict, TypeAdapter, with_config
from torch import Tensor

from lvm_lightning.core.numerics.statistics import added
from lvm_lightning.core.training import processes


@with_config(ConfigDict(arbitrary_types_allowed=True))
@dataclass
class FitState:
    """What a fit needs to be resumed, beyond the module's buffers. A model extends it with fields that have defaults.

    Checkpoints store the fields by name, so renaming one needs a step in upgrades.py.
    """

    done: bool = False  # the fit has ended, whether it converged or not


class Inference:
    """An epoch adds up the `statistics` of all batches and processes, and gives their sum to one `update`.

    It sets the parameters of its `model`, and ends the fit by setting `model.converged` or `state.done`.
    """

    state_type: ClassVar[type[FitState]] = FitState

    def __init__(self, model: Any) -> None:
        self.model, self.state = model, self.state_type()

    def start(self, sample: Tensor) -> None:
        """Choose starting values from a sample of the training rows."""

    def begin_pass(self) -> None:
        """Prepare what all batches of a pass share."""

    def statistics(self, batch: Any) -> Any:
        """Return the statistics of a batch, which add up to those of all rows."""
        raise NotImplementedError

    def update(self, statistics: Any) -> None:
        """Change the parameters, given the statistics of all rows."""
        raise NotImplementedError

    def total(self, own: list[Any]) -> Any:
        """Add the processes' statistics in order of rank, so that all processes agree to the last bit."""
        return reduce(added, (each for share in processes.gathered(own, self.model.trainer) for each in share))

    def restore(self, fields: Mapping[str, Any]) -> None:
        self.state = TypeAdapter(self.state_type).validate_python(fields) if fields else self.state_type()

    def forget(self) -> None:
        """Let go of all that only the fit needed."""
        self.state = self.state_type()
