"""Refusing what cannot fit, before it is allocated."""

from pathlib import Path

import psutil
import torch

from lvm_lightning.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    free = psutil.virtual_memory().available
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free


def require_matrices(count: float, side: int, device: torch.device, what: str, remedy: str) -> None:
    """Refuse unless `count` float64 matrices of side x side fit in the device's free memory."""
    require_memory(8 * count * side**2, device, what, remedy)


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse unless that many bytes fit in the device's free memory."""
    if needed > 2**26 and needed > (free := free_bytes(device)):
        raise InputError(
            f"{what} would need {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free; {remedy}."
        )
