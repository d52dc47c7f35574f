"""A fit across processes needs them started, and every row counted exactly once."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from threadpoolctl import threadpool_limits
from torch.multiprocessing import ProcessExitedException
from torch.utils.data import DistributedSampler

from lvm_lightning import errors
from lvm_lightning._launch import started_by_launcher
from lvm_lightning._signals import hold_ctrl_c, release_ctrl_c, stop_on_signals
from lvm_lightning.core.training import private_api
from lvm_lightning.core.training.global_state import quiet_lightning, seeded

_GRACE = 5  # seconds for a process to end, before it is killed


def gathered(share: Any, trainer: lightning.Trainer) -> list[Any]:
    """Return each process's `share`, in order of rank and on this process's device."""
    if trainer.world_size == 1:
        return [share]
    shares: list[Any] = [None] * trainer.world_size
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(shares, move_data_to_device(share, torch.device("cpu")))
    return move_data_to_device(shares, trainer.strategy.root_device)


def sampler_of(trainer: lightning.Trainer, index: int) -> DistributedSampler | None:
    """Return the sampler that divides the current DataLoader's rows among the processes, if there is one."""
    if trainer.world_size == 1:
        return None
    sampler = getattr(private_api.active_loader(trainer, index), "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


def without_padding(batch: Any, trainer: lightning.Trainer, index: int) -> Any:
    """Drop the repeated row with which a DistributedSampler makes the processes' shares equally long."""
    if (sampler := sampler_of(trainer, index)) is None:
        return batch
    loader, rows = private_api.active_loader(trainer, index), len(sampler.dataset)  # type: ignore[arg-type]
    is_padded = len(range(sampler.rank, rows, sampler.num_replicas)) < len(sampler)
    is_cut = loader.drop_last and len(sampler) % loader.batch_size
    if is_padded and not is_cut and private_api.is_last_batch(trainer):
        return apply_to_collection(batch, torch.Tensor, lambda part: part[:-1])
    return batch


class Spread(DDPStrategy):
    """DDP in spawned processes, unless torchrun or Slurm has started them. Plain DDP would run the whole command
    again in each, a sweep included."""

    def __init__(self, seed: int | None, one_node: bool) -> None:
        launched = started_by_launcher()
        if launched == "slurm" and "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise errors.InputError("Give Slurm --ntasks-per-node, equal to trainer.devices, in place of --ntasks.")
        environment = SLURMEnvironment(auto_requeue=False) if launched == "slurm" else LightningEnvironment()
        super().__init__(
            cluster_environment=None if launched == "torchrun" else environment,
            start_method="popen" if launched else "spawn",
        )
        self.seed, self.one_node, self.spawns = seed, one_node, not launched

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On a cluster's login node, Lightning would advise each spawned process to use srun before any hook runs."""
        warnings.filterwarnings("ignore", "The `srun` command")
        super().__setstate__(state)

    def connect(self, model: lightning.LightningModule) -> None:
        """Give a spawned process the settings of its parent. This is the first hook that runs in it."""
        if self.spawns:
            stop_on_signals()
            release_ctrl_c()
            self._settings = ExitStack()  # never left: the process ends with the fit
            self._settings.enter_context(quiet_lightning())
            self._settings.enter_context(seeded(self.seed, self.root_device))
            threadpool_limits(torch.get_num_threads())
            if self.one_node and sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # no other machine needs to reach it
        super().connect(model)


@contextmanager
def supervised(trainer: lightning.Trainer) -> Iterator[None]:
    """Make sure that no spawned process outlives the fit, and explain one that was killed."""
    if not private_api.is_spawned(trainer):
        try:
            yield
        except RuntimeError as error:
            if trainer.world_size == 1 or "by peer" not in str(error):  # gloo has no class for a lost connection
                raise
            raise errors.LVMError(
                "Another node of the fit has ended; see its output. To go on, start all nodes again with ckpt_path, "
                "and give each the run's last.ckpt."
            ) from None
        return
    port, others = os.environ.get("MASTER_PORT"), set(multiprocessing.active_children())
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        # A new process is told this one's default, and knows nothing of joblib's "loky".
        multiprocessing.set_start_method("spawn", force=True)
        hold_ctrl_c()  # the new processes inherit that, and so end without a traceback while they import
        private_api.when_spawned(trainer, release_ctrl_c)
        yield
    except ProcessExitedException as error:
        raise errors.LVMError(
            f"A process of the fit ended early ({error}); if memory ran out, use fewer devices or data.stream=true."
        ) from None
    finally:
        multiprocessing.set_start_method(method, force=True)
        # The launcher learns of its processes only once all have started, and a signal may come before.
        spawned = set(multiprocessing.active_children()) - others
        for stop in (BaseProcess.terminate, BaseProcess.kill):
            for process in spawned:
                stop(process)
            for process in spawned:
                process.join(_GRACE)
        if port is None:  # Lightning leaves its choice behind, and the port may be taken by the next fit
            os.environ.pop("MASTER_PORT", None)
        release_ctrl_c()
