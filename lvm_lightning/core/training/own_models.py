"""What a model in a user's own file gets from its base, so that its code can be the mathematics alone."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core.abilities import takes_batches
from lvm_lightning.core.training import private_api
from lvm_lightning.core.training.own_parts import is_plain
from lvm_lightning.errors import InputError

_SCORED_AT_ONCE = 512  # rows
_TAKE_ROWS = ("objective", "e_step", "log_likelihood", "embed", "reconstruct", "impute")


def is_from_scratch(cls: type) -> bool:
    """Say whether this is a user's model that extends none of the built-in ones."""
    return not is_ours(cls) and not any(is_ours(base) and "name" in vars(base) for base in cls.__mro__)


def adopt(cls: Any) -> None:
    """Give a user's class a name of its own, so that it does not pass for its base, and the services below."""
    cls.name, cls.title = (vars(cls).get(key, cls.__name__) for key in ("name", "title"))
    _remember_arguments(cls)
    if is_from_scratch(cls):
        _convert_inputs(cls)


def as_floats(module: Any, x: Tensor) -> Tensor:
    """Return rows as a user's own code gets them, with 8-bit pixels scaled to 0 to 1."""
    return module.schema.flatten(x, _dtype(module)).view(x.shape) if x.dtype == torch.uint8 else x.to(_dtype(module))


def _dtype(module: Any) -> torch.dtype:
    return module.dtype if module.uses_minibatches else torch.float64


@torch.no_grad()
def scores_in_blocks(module: Any, x: Tensor) -> Tensor:
    """Call a user's `log_likelihood` on a few rows at a time, as it may hold many draws for each."""
    scores = [module.log_likelihood(rows) for rows in x.split(_SCORED_AT_ONCE)]
    if (shape := tuple(scores[0].shape)) != (rows := (min(len(x), _SCORED_AT_ONCE),)):
        raise InputError(f"{module.name}.log_likelihood gives the shape {shape}; it must give one value a row, {rows}.")
    return torch.cat(scores)


def _remember_arguments(cls: Any) -> None:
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
            self.save_hyperparameters(new, logger=private_api.logs_hyperparameters(self))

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


def _convert_inputs(cls: Any) -> None:
    """Have the methods that a class defines receive floats of the model's type, on its device."""
    for name in (*_TAKE_ROWS, "decode"):
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, _converting(method, name))


def _converting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and not takes_batches(self, name):
            first = args[0].to(self.device)
            args = (first.to(_dtype(self)) if name == "decode" else as_floats(self, first), *args[1:])
        return method(self, *args, **kwargs)

    return call
