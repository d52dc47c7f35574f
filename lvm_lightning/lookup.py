"""Each model's estimator: the one written for it, or else one derived from its module."""

import copy
from dataclasses import field
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

from lvm_lightning import models  # noqa: F401  (it registers every module)
from lvm_lightning.core.estimators.base import ESTIMATORS, Estimator, estimator
from lvm_lightning.core.estimators.verbs import EmbeddingMethods, GenerativeMethods, ImputerMethods
from lvm_lightning.core.training.base import LatentModule
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.core.training.storage import MODULES
from lvm_lightning.errors import InputError, brief
from lvm_lightning.supervised.estimators import ClassifierMethods, RegressorMethods

_FIT_OPTIONS = {"batch_size": None, "max_epochs": None, "column_types": None}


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


def estimator_for(model: str | type[LatentModule]) -> type[Estimator]:
    """Return the scikit-learn estimator of a module's class, or of the model with a `model=` name.

    Its parameters are the module's arguments, and its methods follow from the module's. For a class of your own,
    its `load(path)` returns what `save` wrote.

    Examples
    --------
    >>> from lvm_lightning.models import VAEModule
    >>> class Cautious(VAEModule):
    ...     def objective(self, x):
    ...         return self.elbo(x).clamp(min=-100)
    >>> estimator_for(Cautious)(latent_dim=2)
    Cautious(latent_dim=2)
    """
    module = MODULES[model] if isinstance(model, str) else model
    if not (isinstance(module, type) and issubclass(module, LatentModule)):
        raise InputError(
            f"estimator_for needs a class that extends one of lvm_lightning.models, and got {brief(model)}."
        )
    return ESTIMATORS.get(module) or _derived(module)


def _options_of(module: type) -> dict[str, Any]:
    """Return the arguments with their defaults, and those of each base that `**options` are passed on to."""
    options: dict[str, Any] = {}
    for base in (base for base in module.__mro__ if "__init__" in vars(base)):
        own = signature(base).parameters.values()
        options = {o.name: o.default for o in own if o.kind not in (o.VAR_KEYWORD, o.VAR_POSITIONAL)} | options
        if not any(option.kind is option.VAR_KEYWORD for option in own):
            break
    return options


def _loaded(kind: type[Estimator], path: str | Path, **options: Any) -> Estimator:
    """Return the fitted estimator in a file. `options` carry its own parts."""
    return kind._around(kind._modules[0].load_from_checkpoint(path, **copy.deepcopy(options)), options)


def _derived(module: type[LatentModule]) -> type[Estimator]:
    defaults = _options_of(module) | _FIT_OPTIONS | ({"val_fraction": None} if module.uses_minibatches else {})
    members = {name: _field(default) for name, default in defaults.items()} | {
        "__annotations__": dict.fromkeys(defaults, Any),
        "__reduce__": lambda self: (
            _unfitted,
            (module.name if MODULES.get(module.name) is module else module,),
            self.__getstate__(),
        ),  # pickle cannot import the class
        "_modules": (module,),
        "_module_options": lambda self: _options_of(module),
        "load": classmethod(_loaded),
    }
    if issubclass(module, PassModule):
        members["n_iter_"] = property(lambda self: max(1, len(self.module_._curve())))
    return estimator(type(module.__name__.removesuffix("Module"), _verbs(module), members))


def _verbs(module: type[LatentModule]) -> tuple[type[Estimator], ...]:
    if module.needs.target is not None:
        return (RegressorMethods if module.needs.target == "real" else ClassifierMethods,)
    verbs = {"embed": EmbeddingMethods, "log_likelihood": GenerativeMethods, "impute": ImputerMethods}
    return (*(kind for method, kind in verbs.items() if hasattr(module, method)), Estimator)


def _field(default: Any) -> Any:
    if default is Parameter.empty:
        return field()
    return field(default_factory=default.copy) if isinstance(default, list | dict) else field(default=default)


def _unfitted(model: str | type[LatentModule]) -> Estimator:
    return object.__new__(estimator_for(model))
