"""What the commands share: finding the configs, building from them, and reporting a user's mistake."""

import atexit
import gc
import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lvm_lightning._signals import interruptible
from lvm_lightning.cli.names import with_plain_keys
from lvm_lightning.errors import InputError, LVMError

_FULL_ERROR = "HYDRA_FULL_ERROR"
_HYDRAS_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIGS = str(_PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs")

atexit.register(gc.freeze)  # sifting torch's objects for cycles on the way out takes over a second


def command(main: Callable[[], Any]) -> Callable[[], None]:
    """Wrap an entry point, so that it ends quietly on a signal, prints on any console, and reports mistakes briefly."""

    @wraps(main)
    def run() -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # With this set, Hydra hands errors on, and does not add its advice to set it.
        wants_traceback, os.environ[_FULL_ERROR] = os.environ.get(_FULL_ERROR) == "1", "1"
        try:
            with interruptible():
                main()
        except CompactHydraException as error:
            if wants_traceback:
                raise
            cause = error.__cause__
            sys.exit(f"{error}\n{cause}" if isinstance(cause, OmegaConfBaseException) else str(error))
        finally:
            if not wants_traceback:
                del os.environ[_FULL_ERROR]

    return run


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector, which would take a tenth of the time of the imports."""
    gc.disable()
    try:
        yield
    finally:
        _freeze_once()
        gc.enable()


@cache
def _freeze_once() -> None:
    """Doing it again would keep the garbage of a sweep's every job."""
    gc.freeze()


@contextmanager
def short_errors() -> Iterator[None]:
    """Hydra prints this kind of error without a traceback, and a sweep goes on after it."""
    try:
        yield
    except LVMError as error:
        raise CompactHydraException(f"Error: {error}") from None


def plain(cfg: DictConfig) -> dict[str, Any]:
    """Return the config as plain Python values, interpolated once: nothing reads them as config syntax again."""
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise InputError(f"{' and '.join(missing)} must be given, as in {missing[0]}=...")
        return with_plain_keys(OmegaConf.to_container(cfg, resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(
            f"{error.full_key}: {str(error).splitlines()[0]}. Where ${{ is part of a name, write it as \\${{."
        ) from error


def target_of(key: str, options: Any) -> Any:
    """Import what a node's `_target_` names. A user's own files are found in the working folder too."""
    if not isinstance(options, dict) or not isinstance(name := options.get("_target_"), str):
        raise InputError(f"{key} needs a _target_, which names a class, as in {key}._target_=my_file.MyClass.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{key}._target_={name} cannot be imported: {error}. Your own files must be in the working folder, on "
            "PYTHONPATH or installed."
        ) from None


def build(key: str, node: Any, *args: Any, **defaults: Any) -> Any:
    """Call each `_target_` in a node with its options, from the inside out. It gets those `defaults` that it takes.

    Hydra's own `instantiate` would read a `${` in a column's name as an interpolation.
    """
    from lvm_lightning._options import OptionError

    if isinstance(node, list):
        return [build(f"{key}.{j}", item) for j, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    nested = node.get("_recursive_", True)
    options = {name: build(f"{key}.{name}", value) if nested else value for name, value in node.items()}
    if "_target_" not in node:
        return options
    target, args = target_of(key, node), (*args, *options.get("_args_", ()))
    options = {name: value for name, value in options.items() if name not in _HYDRAS_KEYS}
    if node.get("_partial_", key in ("model.optimizer", "model.scheduler")):
        return partial(target, *args, **options)
    taken = inspect.signature(target).parameters if defaults else {}
    options |= {name: value for name, value in defaults.items() if name in taken and options.get(name) is None}
    try:
        return target(*args, **options)
    except OptionError as error:
        raise InputError(f"{key}.{error.option} {error.problem}") from None
    except TypeError as error:
        if "argument" not in str(error):  # it is a fault inside the user's code, which needs its traceback
            raise
        raise InputError(
            f"{key}: {error}. Add an option with +{key}.<name>=, and remove one with ~{key}.<name>."
        ) from None
