"""What earlier releases stored still opens. The files beside this one never change."""

import json
import runpy
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.functional import gp
from lvm_lightning.training import checkpoints
from lvm_lightning.training.fit import fit

HERE = Path(__file__).parent
STORED = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("*/*.json"))
STORED_CASES = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("*/cases/*.json"))
ROWS = pd.read_csv(HERE / "rows.csv")
VERBS = "score_samples", "transform", "impute", "predict", "predict_proba"


def answers(model, rows):
    if model.module_.schema.target:
        x, y = rows.drop(columns="f").fillna(10)[:8], rows["f"].fillna(10)[:8]
        found = {
            "log_likelihood": model.log_likelihood(x, np.sign(y - 10).clip(0) if hasattr(model, "classes_") else y)
        }
    else:
        x, found = rows[:8], {}
    found |= {verb: getattr(model, verb)(x) for verb in VERBS if hasattr(model, verb)}
    return {verb: np.asarray(values).tolist() for verb, values in found.items()}


@pytest.fixture
def as_released(name, monkeypatch):
    """Format 1's answers leave the uncertainty of a Gaussian process's mean out. All the rest of them must hold."""
    if Path(name).parts[0] == "1":
        monkeypatch.setattr(gp, "mean_effect", lambda solved, basis, cross: basis[:, :0])


def test_every_older_format_has_an_upgrade_step_and_stored_files():
    assert {Path(name).parts[0] for name in STORED} == {str(v + 1) for v in range(checkpoints.FORMAT_VERSION)}
    path = HERE / "1" / "kalman.ckpt"
    assert torch.load(path)[checkpoints.KEY]["format_version"] == 1
    assert checkpoints.read(path)[checkpoints.KEY]["format_version"] == checkpoints.FORMAT_VERSION


def test_a_users_own_trainer_upgrades_what_it_reads():
    expected = lvm.load(HERE / "1" / "kalman.ckpt").module_
    module, rows = type(expected)(**expected.hparams), torch.tensor(ROWS.to_numpy())
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    tested = trainer.test(module, DataLoader(rows, len(rows)), HERE / "1" / "kalman.ckpt", verbose=False)[0]
    assert tested["test/log_likelihood"] == pytest.approx(expected.log_likelihood(rows).mean().item())


def test_the_first_format_has_its_fifteen_models():
    assert len([name for name in STORED if name.startswith("1")]) >= 15


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_gives_its_answers(name, as_released):
    found = answers(lvm.load(HERE / f"{name}.ckpt"), ROWS)
    for verb, expected in json.loads((HERE / f"{name}.json").read_text()).items():
        np.testing.assert_allclose(found[verb], expected, atol=1e-4 if name.endswith("vae") else 1e-9, err_msg=verb)


@pytest.mark.parametrize("name", STORED)
def test_a_stored_fit_goes_on_to_those_answers(name):
    model = lvm.load(HERE / f"{name}.ckpt")
    module, x, more = type(model.module_)(**model.module_.hparams), ROWS, {}
    if module.needs.target:
        x, y = ROWS.drop(columns="f").fillna(10), ROWS["f"]
        more["targets"] = model._targets(x, np.sign(y - 10) / 2 + 0.5 if hasattr(model, "classes_") else y)
    settings = {key: model.module_._fitted_with[key] for key in ("seed", "batch_size", "max_epochs")}
    fit(module, model._splits(x, module.needs, **more)[0], ckpt_path=HERE / f"{name}-last.ckpt", **settings)
    model._adopt(module)
    found = answers(model, ROWS)
    for verb, expected in json.loads((HERE / f"{name}.json").read_text()).items():
        np.testing.assert_allclose(found[verb], expected, atol=1e-2, err_msg=verb)  # another CPU stops elsewhere


@pytest.fixture(scope="module")
def cases():
    return runpy.run_path(str(HERE / "cases.py"))


def test_the_first_format_has_its_thirty_cases():
    assert len([name for name in STORED_CASES if name.startswith("1")]) == 30


@pytest.mark.parametrize("name", STORED_CASES)
def test_a_stored_case_gives_its_answers(name, cases, as_released):
    found = cases["answers"](lvm.load(HERE / f"{name}.ckpt"), Path(name).name)
    for key, expected in json.loads((HERE / f"{name}.json").read_text()).items():
        if np.asarray(expected).dtype.kind == "U":
            assert found[key] == expected, key
        else:
            tolerance = 1e-4 if "vae" in name else 1e-7
            np.testing.assert_allclose(found[key], expected, atol=tolerance, rtol=tolerance, err_msg=key)
