"""What the commands share: finding the configs, building from them, and reporting a user's mistake."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lvm_lightning._signals import interruptible
from lvm_lightning.errors import InputError, LVMError

_FULL_ERROR = "HYDRA_FULL_ERROR"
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
        if not gc.get_freeze_count():  # once, or a sweep would keep each job's garbage
            gc.freeze()
        gc.enable()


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
        return OmegaConf.to_container(cfg, resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(
            f"{error.full_key}: {str(error).splitlines()[0]}. Where ${{ is part of a name, write it as \\${{."
        ) from error


def build(group: str, options: dict[str, Any], *args: Any) -> Any:
    """Call a group's `_target_` with its options."""
    from lvm_lightning._options import OptionError

    options = dict(options)
    try:
        return hydra.utils.get_object(options.pop("_target_"))(*args, **options)
    except OptionError as error:
        raise InputError(f"{group}.{error.option} {error.problem}") from None
