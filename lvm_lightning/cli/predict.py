"""lvm-predict. It imports little until there is work to do, so that --help is quick."""

import hydra
from omegaconf import DictConfig

from lvm_lightning.cli.config_files import require_quoted_names
from lvm_lightning.cli.hydra_app import CONFIGS, command, plain, quick_imports, short_errors
from lvm_lightning.cli.names import keeping_names


@command
@keeping_names
@hydra.main(config_path=CONFIGS, config_name="predict", version_base="1.3")
def main(cfg: DictConfig) -> None:
    with short_errors():
        require_quoted_names()
        settings = plain(cfg)
        with quick_imports():
            from lvm_lightning.cli.prediction import predict

        predict(**settings)
