"""The environment tells where this process stands among those of one fit, before torch is loaded."""

import os
from collections.abc import Mapping
from typing import Any, Literal

DDP = ("ddp", "ddp_spawn")


def is_spread(trainer_options: Mapping[str, Any]) -> bool:
    """Say whether the Trainer's options ask for distributed data parallel (DDP) training."""
    strategy, devices = trainer_options.get("strategy", "auto"), trainer_options.get("devices", 1)
    several = (len(devices) if isinstance(devices, list) else devices) != 1 or trainer_options.get("num_nodes", 1) != 1
    return strategy in DDP or (strategy == "auto" and several)


def started_by_launcher() -> Literal["torchrun", "slurm"] | None:
    if "LOCAL_RANK" in os.environ:
        return "torchrun"
    return "slurm" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None


def command_rank(trainer_options: Mapping[str, Any]) -> str | None:
    """Return this command's rank among those that share one fit, or None if it has its fit to itself."""
    name = {"torchrun": "RANK", "slurm": "SLURM_PROCID", None: "NODE_RANK"}[started_by_launcher()]
    return os.environ.get(name) if is_spread(trainer_options) else None


def is_writer(trainer_options: Mapping[str, Any]) -> bool:
    """Say whether this is the one command of a fit that writes the run's folder."""
    return command_rank(trainer_options) in (None, "0")
