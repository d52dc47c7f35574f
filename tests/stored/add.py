"""Stores a checkpoint, with its answers, of each model and each of cases.py that has none in the current format."""

import json
import runpy
import sys
from pathlib import Path

import pandas as pd
from sklearn.base import clone

from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.core.training.upgrades import FORMAT_VERSION

HERE = Path(__file__).parent

if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    contract, folder = runpy.run_path(HERE.parent / "test_contract.py"), HERE / str(FORMAT_VERSION)
    rows = pd.read_csv(HERE / "rows.csv")
    for name, model in contract["MODELS"].items():
        if not (folder / f"{name}.ckpt").exists():
            model = clone(model).set_params(random_state=0).fit(*contract["data_for"](model, rows))
            model.save(folder / f"{name}.ckpt")
            contract["refit"](model, rows, max_epochs=1, callbacks=[SaveLast(folder / f"{name}-last.ckpt")])
            answers = runpy.run_path(HERE / "test_checkpoints.py")["answers"](model, rows)
            (folder / f"{name}.json").write_text(json.dumps(answers) + "\n")
    cases, folder = runpy.run_path(HERE / "cases.py"), folder / "cases"
    for name in cases["CASES"]:
        if not (folder / f"{name}.ckpt").exists():
            (model := cases["fitted"](name)).save(folder / f"{name}.ckpt")
            (folder / f"{name}.json").write_text(json.dumps(cases["answers"](model, name)) + "\n")
