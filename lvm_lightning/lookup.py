"""Each model's estimator: the one written for it, or else one derived from its module."""

import copy
from inspect import signature
from pathlib import Path
from typing import Any

from lvm_lightning import models  # noqa: F401  (it registers every module)
from lvm_lightning.core.estimators.base import ESTIMATORS, Estimator, estimator
from lvm_lightning.core.estimators.verbs import Embeds, Generates, Imputes
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.core.training.storage import MODULES
from lvm_lightning.supervised.estimators import Classifies, Regresses

_FIT_OPTIONS = {"batch_size": None, "max_epochs": None}


def load(path: str | Path, **options: Any) -> Any:
    """Return the fitted estimator in a file from `save` or from a training run.

    Parameters
    ----------
    path : str or Path
        The checkpoint.
    **options
        A user's own parts, such as `encoder` and `prior`, or new values of stored options such as `eval_samples`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from lvm_lightning import PPCA
    >>> PPCA(2).fit(load_iris().data).save("iris.ckpt")
    >>> load("iris.ckpt")
    PPCA(n_components=2)
    """
    module = LatentModule.load_from_checkpoint(path, **copy.deepcopy(options))
    return estimator_for(module.name)._around(module, options)


def estimator_for(name: str) -> type[Estimator]:
    """Return the estimator of the model with this `model=` name."""
    return ESTIMATORS.get(MODULES[name]) or _derived(MODULES[name])


def _derived(module: type[LatentModule]) -> type[Estimator]:
    named = (option for option in signature(module).parameters.values() if option.kind is not option.VAR_KEYWORD)
    defaults = {option.name: option.default for option in named} | _FIT_OPTIONS
    members = defaults | {
        "__annotations__": dict.fromkeys(defaults, Any),
        "__reduce__": lambda self: (_unfitted, (module.name,), self.__getstate__()),  # pickle cannot import the class
        "_modules": (module,),
    }
    if issubclass(module, PassModule):
        members["n_iter_"] = property(lambda self: max(1, len(self.module_._curve())))
    return estimator(type(module.__name__.removesuffix("Module"), _verbs(module), members))


def _verbs(module: type[LatentModule]) -> tuple[type[Estimator], ...]:
    if module.needs.target is not None:
        return (Regresses if module.needs.target == "real" else Classifies,)
    verbs = {"embed": Embeds, "log_likelihood": Generates, "impute": Imputes}
    return (*(kind for method, kind in verbs.items() if hasattr(module, method)), Estimator)


def _unfitted(name: str) -> Estimator:
    return estimator_for(name)()
