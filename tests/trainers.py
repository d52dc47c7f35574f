"""A Trainer as a user would make one, which prints and writes nothing unless it is asked to."""

import lightning

from lvm_lightning.core.training.global_state import quiet_lightning

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def own_trainer(**options):
    with quiet_lightning():
        return lightning.Trainer(accelerator="cpu", **QUIET | options)
