"""Run as by torchrun: each process fits the pickled jobs, and saves what it ends with."""

import os
import pickle
import sys
from pathlib import Path

import lightning

from lvm_lightning.errors import InputError
from lvm_lightning.training.fit import fit

folder, rank = Path(sys.argv[1]), os.environ["RANK"]
for name, (module, data, settings) in pickle.loads((folder / "jobs.pickle").read_bytes()).items():
    try:
        if isinstance(data, tuple):  # a user's own Trainer and DataLoaders
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet, **settings)
            trainer.fit(module, *data)
            module.fit_statistics |= {key: value.item() for key, value in trainer.callback_metrics.items()}
        else:
            fit(module, data, devices=2, strategy="ddp", **settings)
        module.save(folder / f"{name}-{rank}.ckpt")
    except InputError as error:
        (folder / f"{name}-{rank}.txt").write_text(str(error))
