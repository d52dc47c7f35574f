"""Some kinds of file need a library that is not installed with the package."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from lvm_lightning.errors import InputError


def library(name: str, path: Path) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"Reading {path} needs the library {name}; install it with: pip install {name}") from error
