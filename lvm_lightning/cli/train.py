"""lvm-train. It imports little until there is work to do, so that --help is quick."""

from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lvm_lightning._signals import interruptible
from lvm_lightning.cli.config_files import require_quoted_names
from lvm_lightning.cli.folders import job_folder, unused_folder
from lvm_lightning.cli.hydra_app import CONFIGS, command, plain, quick_imports, short_errors
from lvm_lightning.cli.names import keeping_names

OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)
OmegaConf.register_new_resolver("unused_folder", unused_folder, replace=True, use_cache=True)


@command
@keeping_names
@hydra.main(config_path=CONFIGS, config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> dict[str, Any]:
    with interruptible(), short_errors():
        require_quoted_names()
        settings, job = plain(cfg), HydraConfig.get()
        with quick_imports():
            from lvm_lightning.cli.run import train

        overridden = [override.partition("=")[0].lstrip("+~") for override in job.overrides.task]
        return train(settings, Path(job.runtime.output_dir), overridden, in_sweep=job.mode == RunMode.MULTIRUN)
