"""Options are checked against their annotations, and become plain Python values that a checkpoint can hold."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Annotated, ParamSpec, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

from lvm_lightning.errors import InputError, brief

P = ParamSpec("P")
R = TypeVar("R")

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# Hydra reads a name such as 2024 as a number.
_RULES = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class OptionError(InputError):
    """An option has a value that its annotation forbids."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)  # pickle rebuilds an error from these
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"


def checked(function: Callable[P, R]) -> Callable[P, R]:
    validated = cache(lambda: validate_call(config=_RULES)(function))  # building them all would slow every import

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return validated()(*args, **kwargs)
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if isinstance(name, int):  # given by position
                name = [*inspect.signature(function).parameters, "An extra argument"][: name + 1][-1]
            if problem["type"] == "unexpected_keyword_argument":
                raise OptionError(name, "is not an option; remove it.") from None
            if problem["type"].startswith("missing"):
                raise OptionError(name, "must be given.") from None
            advice = problem["msg"].replace("Input should", "it should")
            raise OptionError(name, f"cannot be {brief(problem['input'])}: {advice}.") from None

    return call
