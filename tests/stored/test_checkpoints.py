"""What earlier releases stored still opens. The files beside this one never change."""

import dataclasses
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.core.training import checkpoints, upgrades
from lvm_lightning.core.training.fit import fit
from lvm_lightning.gp import exact

from trainers import own_trainer

HERE = Path(__file__).parent
STORED = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("*/*.json"))
STORED_CASES = sorted(str(path.relative_to(HERE).with_suffix("")) for path in HERE.glob("*/cases/*.json"))
ROWS = pd.read_csv(HERE / "rows.csv")
VERBS = "score_samples", "transform", "impute", "predict", "predict_proba"
# These answers are ill-conditioned, so the release that stored them gives them only this closely on another CPU.
FEW_STEPS = dict.fromkeys(("score_samples", "transform", "impute", "impute_spread"), (2e-4, 2e-4))
ROUNDING = {  # (absolute, relative)
    "kalman-season": FEW_STEPS,  # six steps cannot locate thirteen diffuse states
    "kalman-auto": FEW_STEPS,
    # Format 1 fitted copied rows with no noise and tiny lengthscales. This is 0.3% of the prior's standard deviation.
    "1/cases/gp-repeated-rows": {"predict_std": (1.2, 0)},
}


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
        monkeypatch.setattr(exact, "mean_effect", lambda solved, basis, cross: basis[:, :0])


def test_every_released_format_has_upgrade_steps_and_stored_files():
    assert {Path(name).parts[0] for name in STORED} == {"1", "5", str(checkpoints.FORMAT_VERSION)}
    path = HERE / "1" / "kalman.ckpt"
    assert torch.load(path)[checkpoints.KEY]["format_version"] == 1
    assert checkpoints.read(path)[checkpoints.KEY]["format_version"] == checkpoints.FORMAT_VERSION


def test_a_users_own_trainer_upgrades_what_it_reads():
    expected = lvm.load(HERE / "1" / "kalman.ckpt").module_
    module, rows = type(expected)(**expected.hparams), torch.tensor(ROWS.to_numpy())
    trainer = own_trainer()
    tested = trainer.test(module, DataLoader(rows, len(rows)), HERE / "1" / "kalman.ckpt", verbose=False)[0]
    assert tested["test/log_likelihood"] == pytest.approx(expected.log_likelihood(rows).mean().item())


def test_a_mixture_in_the_middle_of_a_move_is_upgraded():
    search = {"on_trial": "merge 40/-3 38/2", "failed": ["split 40/-3"], "frugal": True, "learning": False}
    upgrades.upgrade({"format_version": 2, "resume": {"search": search}}, {})
    moves = {"kind": "merge", "clusters": "40/-3 38/2"}, {"kind": "split", "clusters": "40/-3"}
    flags = {"costly_passes": True, "learns_prior": False, "tries_moves": True}
    assert search == {"on_trial": moves[0], "failed": [moves[1]], **flags}


@pytest.mark.parametrize("name", [name for name in STORED if "vae" not in name and "amortized" not in name])
def test_no_field_of_a_stored_fit_is_dropped(name):
    def names(fields):
        return {key: names(value) for key, value in fields.items()} if isinstance(fields, dict) else None

    stored = checkpoints.read(HERE / f"{name}-last.ckpt")[checkpoints.KEY]["resume"]
    restored = dataclasses.asdict(lvm.load(HERE / f"{name}-last.ckpt").module_._state)
    assert names(stored) == names({key: restored[key] for key in stored})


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
            atol, rtol = (ROUNDING.get(name) or ROUNDING.get(Path(name).name, {})).get(key, (tolerance, tolerance))
            np.testing.assert_allclose(found[key], expected, atol=atol, rtol=rtol, err_msg=key)


@pytest.mark.parametrize("name", ["fa", "finite_mixture"])
def test_a_released_run_resumes_on_its_table_as_it_took_it(name, run):
    """Today the table would lose its id and its wild cell and be split otherwise, and data.target would be refused."""
    options = (HERE / "5" / "runs" / f"{name}.txt").read_text().split()
    data = "data=table", f"data.path={HERE / 'as_it_comes.csv'}", "report=false"
    _, metrics = run(f"model={name}", *data, *options, f"ckpt_path={HERE / '5' / 'runs' / name}-last.ckpt")
    expected = json.loads((HERE / "5" / "runs" / f"{name}.metrics").read_text())
    for key in ("train/log_likelihood", "test/log_likelihood", "test/rows_scored"):
        assert metrics[key] == pytest.approx(expected[key], abs=1e-3)
