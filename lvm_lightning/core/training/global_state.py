"""Process-wide settings that a fit changes, and puts back."""

import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

# torch's generator, its threads and the warning filters belong to the whole process, so fits in threads take turns.
ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Start torch's generators from `seed`, or from entropy, and put them back afterwards."""
    must_repeat = seed is not None and device.type == "cuda"
    seed = torch.Generator().seed() if seed is None else seed
    with ONE_AT_A_TIME, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        with _deterministic() if must_repeat else nullcontext():
            yield


@contextmanager
def _deterministic() -> Iterator[None]:
    """A GPU's convolutions and indexed sums otherwise add in any order. A user's stricter setting stays."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory, cudnn = torch.utils.deterministic, torch.backends.cudnn
    fills, tunes = memory.fill_uninitialized_memory, cudnn.benchmark  # type: ignore[attr-defined]
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)
        memory.fill_uninitialized_memory = cudnn.benchmark = False  # type: ignore[attr-defined]
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory, cudnn.benchmark = fills, tunes  # type: ignore[attr-defined]


@contextmanager
def all_seeded(seed: int | None) -> Iterator[None]:
    """Seed Python's and NumPy's generators beside torch's, as a user's own code may draw from any of them."""
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(None if seed is None else seed % 2**32)
        with seeded(seed, torch.device("cpu")):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Use a module as a fitted one, with the same random draws each time. Its parts get their modes back."""
    modes, weight = {part: part.training for part in module.modules()}, next(module.parameters(), torch.empty(0))
    try:
        with torch.no_grad(), seeded(0, weight.device):
            module.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Silence Lightning's banners, tips, and advice on things that are deliberate here."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            warnings.filterwarnings("ignore", "'pin_memory' argument")  # Lightning's `from_datasets` always sets it
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
