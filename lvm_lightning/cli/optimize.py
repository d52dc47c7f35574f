"""lvm-optimize. It imports little until there is work to do, so that --help is quick."""

import hydra
from omegaconf import DictConfig

from lvm_lightning._signals import interruptible
from lvm_lightning.cli.hydra_app import CONFIGS, plain, quick_imports, short_errors


@hydra.main(config_path=CONFIGS, config_name="optimize", version_base="1.3")
def main(cfg: DictConfig) -> None:
    with interruptible(), short_errors():
        settings = plain(cfg)
        with quick_imports():
            from lvm_lightning.cli.laboratory import propose

        propose(**settings)
