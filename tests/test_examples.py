"""The examples run briefly, from a copy outside the checkout. test_wheel.py runs some configs against the wheel."""

import ast
import json
import re
import shutil
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path.stem for path in ROOT.glob("examples/*.py"))
CONFIGS = "--config-dir", "configs", "trainer=cpu", "trainer.enable_progress_bar=false", "report=false"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_uses_public_names_alone(name):
    text = (ROOT / "examples" / f"{name}.py").read_text("utf-8")
    assert len(text.splitlines()) < 80 and not re.search(r"\._[a-z]", text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lvm_lightning"):
            assert node.module.count(".") < 2 and {a.name for a in node.names} <= set(
                import_module(node.module).__all__
            )


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "resnet"])
def test_a_script_prints_the_plain_models_figure_and_its_own(name, folder, in_background):
    process, (printed, errors) = in_background([folder / f"{name}.py", 1], folder)
    process.join(200)
    assert process.exitcode == 0, errors.read_text()
    assert len(re.findall(r"^[^:]+: .* -?\d+\.\d+", printed.read_text(), re.MULTILINE)) == 2


def test_the_plain_model_of_the_patches_runs_from_its_config(folder, command):
    names = {path.stem for path in folder.glob("configs/experiment/*.yaml")}
    (name,) = names - {"resnet", "flow", "student_t", "semi_supervised"}  # which the other tests run
    brief = "trainer.max_epochs=1", "model.eval_samples=2", "data.train_size=100", "hydra.run.dir=run"
    done = command("train", folder, *CONFIGS, f"experiment={name}", *brief)
    assert (done.returncode, done.stderr) == (0, "") and (folder / "run/model.ckpt").exists()


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text()) | {"fit_seconds": 0}


def test_a_run_with_augmentation_is_killed_and_resumes_exactly(folder, command, in_background):
    options = *CONFIGS, "experiment=resnet", "trainer.max_epochs=8", "model.eval_samples=2", "data.train_size=100"
    process, _ = in_background([ROOT / "scripts/train.py", *options, "hydra.run.dir=cut"], folder)
    while process.is_alive() and not (folder / "cut/last.ckpt").exists():
        time.sleep(0.005)
    process.kill(), process.join()
    assert not (folder / "cut/model.ckpt").exists()
    for more in (["hydra.run.dir=cut", "ckpt_path=cut/last.ckpt"], ["hydra.run.dir=whole"]):
        assert (done := command("train", folder, *options, *more)).returncode == 0, done.stderr
    assert metrics_of(folder / "cut") == metrics_of(folder / "whole")


def test_the_own_model_and_its_data_module_train_on_two_spawned_processes(folder, command):
    options = "experiment=semi_supervised", "trainer=ddp_cpu", "trainer.max_epochs=8", "hydra.run.dir=run"
    assert (done := command("train", folder, *CONFIGS[:2], *options)).returncode == 0, done.stderr
    assert metrics_of(folder / "run")["val/accuracy"] > 0.6
    np.save(folder / "images.npy", images := load_digits().images[:300] / 16)
    options = "checkpoint=run/model.ckpt", "config=run/.hydra/config.yaml", "task=score", "input=images.npy"
    assert (done := command("predict", folder, *options, "output=scores.csv")).returncode == 0, done.stderr
    scores = np.loadtxt(folder / "scores.csv", skiprows=1)
    assert len(scores) == len(images) and abs(scores.mean() - metrics_of(folder / "run")["train/log_likelihood"]) < 3
