"""Run as by torchrun: each process fits the pickled jobs, and saves what it ends with."""

import os
import pickle
import sys
from pathlib import Path

from pytest import MonkeyPatch

from lvm_lightning.core.training.fit import fit
from lvm_lightning.errors import InputError

from short_searches import put_in_force
from trainers import own_trainer

folder, rank = Path(sys.argv[1]), os.environ["RANK"]
jobs, search_lengths = pickle.loads((folder / "jobs.pickle").read_bytes())
put_in_force(MonkeyPatch(), search_lengths)
for name, (module, data, settings) in jobs.items():
    try:
        if isinstance(data, tuple):  # a user's own Trainer and DataLoaders
            trainer = own_trainer(devices=2, strategy="ddp", **settings)
            trainer.fit(module, *data)
            module.fit_statistics |= {key: value.item() for key, value in trainer.callback_metrics.items()}
        else:
            fit(module, data, devices=2, strategy="ddp", **settings)
        module.save(folder / f"{name}-{rank}.ckpt")
    except InputError as error:
        (folder / f"{name}-{rank}.txt").write_text(str(error))
