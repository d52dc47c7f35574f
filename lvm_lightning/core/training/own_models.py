"""What a model in a user's own file gets from its base, so that its code can be the mathematics alone."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.abilities import takes_batches
from lvm_lightning.core.training import internals
from lvm_lightning.core.training.own_parts import is_plain
from lvm_lightning.errors import InputError

_TAKE_ROWS = ("objective", "e_step", "log_likelihood", "embed", "reconstruct", "impute")


def remember_arguments(cls: Any) -> None:
    """Have a class keep the arguments that it was called with, from which a checkpoint builds it again."""
    init, signature = cls.__init__, inspect.signature(cls.__init__)

    @wraps(init)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.needs = replace(self.needs, wild_cells="warn")  # this code may not take gaps
        given: dict[str, Any] = {}
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                given |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        self._arguments = {name: v.item() if isinstance(v, np.generic) else v for name, v in given.items()}
        if new := {name: v for name, v in self._arguments.items() if is_plain(v) and name not in self.hparams}:
            self.save_hyperparameters(new, logger=internals.logs_hyperparameters(self))

    cls.__init__ = remembering


def require_conditions(module: Any) -> None:
    """Refuse a conditional model with a method of the user's that cannot be given the condition."""
    for name in (*_TAKE_ROWS, "decode", "sample", "forward") if module.schema.conditions else ():
        method = getattr(module, name, None)
        if method is None or is_ours(method) or takes_batches(module, name):
            continue
        arguments = inspect.signature(method).parameters.values()
        if not any(each.name == "condition" or each.kind is each.VAR_KEYWORD for each in arguments):
            listed = ", ".join(["self", *(each.name for each in arguments), "condition=None"])
            raise InputError(
                f"The data has a condition, which {module.name}.{name} does not take. Define it as {name}({listed}), "
                "and pass condition=condition on to the model's methods that it calls."
            )


def convert_inputs(cls: Any) -> None:
    """Have the methods that a class defines receive floats of the model's type, on its device."""
    for name in (*_TAKE_ROWS, "decode"):
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, _converting(method, name))


def _converting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and not takes_batches(self, name):
            first = args[0].to(self.device)
            args = (first.to(self._row_dtype()) if name == "decode" else self._as_floats(first), *args[1:])
        return method(self, *args, **kwargs)

    return call
