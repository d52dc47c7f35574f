"""What earlier releases stored still opens. The files beside this one never change."""

import dataclasses
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.core.training import checkpoints, upgrades
from lvm_lightning.core.training.fit import fit

from trainers import own_trainer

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


def variances(model, x):
    """A process's predictive variance with its mean held, as format 1 gave it, and what the mean's uncertainty adds."""
    process, new = model.module_.process, model.module_.process.inputs(model._read(x)[1].double())
    values, noise = process.hyperparameters(), model.noise_variance_
    covariance = process.between(values, process.x, process.x).numpy() + noise * np.eye(len(process.x))
    cross, basis = process.between(values, new, process.x).numpy(), process.basis(process.x).numpy()
    weights = np.linalg.solve(covariance, cross.T).T
    left = process.basis(new).numpy() - weights @ basis
    added = left.T * np.linalg.solve(basis.T @ np.linalg.solve(covariance, basis), left.T)
    return process.diagonal(values, new).numpy() + noise - (weights * cross).sum(1), added.sum(0)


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
    stored = torch.load(HERE / "1" / "dp_mixture-last.ckpt")
    stored[checkpoints.KEY]["resume"]["search"] = search
    upgrades.upgrade(stored[checkpoints.KEY], stored["state_dict"])
    moves = {"kind": "merge", "clusters": "40/-3 38/2"}, {"kind": "split", "clusters": "40/-3"}
    flags = {"costly_passes": True, "learns_prior": False, "tries_moves": True}
    assert search == {"on_trial": moves[0], "failed": [moves[1]], **flags}


@pytest.mark.parametrize("name", [name for name in STORED if "vae" not in name and "amortized" not in name])
def test_no_field_of_a_stored_fit_is_dropped(name):
    def names(fields):
        return {key: names(value) for key, value in fields.items()} if isinstance(fields, dict) else None

    stored = checkpoints.read(HERE / f"{name}-last.ckpt")[checkpoints.KEY]["resume"]
    restored = dataclasses.asdict(lvm.load(HERE / f"{name}-last.ckpt").module_.inference.state)
    assert names(stored) == names({key: restored[key] for key in stored})


def test_the_first_format_has_its_fifteen_models():
    assert len([name for name in STORED if name.startswith("1")]) >= 15


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_gives_its_answers(name):
    model, stored = lvm.load(HERE / f"{name}.ckpt"), json.loads((HERE / f"{name}.json").read_text())
    if name == "1/gp":
        (held, added), y = variances(model, ROWS.drop(columns="f").fillna(10)[:8]), ROWS["f"].fillna(10)[:8]
        np.testing.assert_allclose(stats.norm.logpdf(y, stored["predict"], held**0.5), stored["log_likelihood"])
        stored["log_likelihood"] = stats.norm.logpdf(y, stored["predict"], (held + added) ** 0.5)
    found = answers(model, ROWS)
    for verb, expected in stored.items():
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
def test_a_stored_case_gives_its_answers(name, cases):
    model, stored = lvm.load(HERE / f"{name}.ckpt"), json.loads((HERE / f"{name}.json").read_text())
    if name == "1/cases/gp-repeated-rows":  # it fitted copies with no noise, and rounding then blurred their distances
        seen = cases["MIXED"]["mass"][:6]
        stored["predict"] = seen.fillna(pd.Series(stored["predict"]))
        stored["predict_std"] = np.where(seen.isna(), stored["predict_std"], (1.5 * model.noise_variance_) ** 0.5)
    if name.startswith("1/cases/gp-"):
        stored["predict_std"] = np.hypot(stored["predict_std"], variances(model, cases["INPUTS"][:6])[1] ** 0.5)
    found = cases["answers"](model, Path(name).name)
    for key, expected in stored.items():
        if np.asarray(expected).dtype.kind == "U":
            assert found[key] == expected, key
        else:
            tolerance = 1e-4 if "vae" in name else 1e-7
            np.testing.assert_allclose(found[key], expected, atol=tolerance, rtol=tolerance, err_msg=key)


@pytest.mark.parametrize("name", ["fa", "finite_mixture"])
def test_a_released_run_resumes_on_its_table_as_it_took_it(name, run):
    """Today the table would lose its id and its wild cell and be split otherwise, and data.target would be refused."""
    options = (HERE / "5" / "runs" / f"{name}.txt").read_text().split()
    data = "data=table", f"data.path={HERE / 'as_it_comes.csv'}", "report=false"
    _, metrics = run(f"model={name}", *data, *options, f"ckpt_path={HERE / '5' / 'runs' / name}-last.ckpt")
    expected = json.loads((HERE / "5" / "runs" / f"{name}.metrics").read_text())
    for key in ("train/log_likelihood", "test/log_likelihood", "test/rows_scored"):
        assert metrics[key] == pytest.approx(expected[key], abs=1e-3)
