"""Every part and every command on a real CUDA device. tests/test_pretend_device.py stands in where there is none."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import lvm_lightning as lvm
from lvm_lightning.core.training.passes import PassModule

import test_contract as contract

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = runpy.run_path(str(Path(__file__).parent / "stored" / "cases.py"))


def answers_on(accelerator, name):
    model = CASES["CASES"][name][0].set_params(accelerator=accelerator)
    found = CASES["answers"](CASES["fitted"](name), name)
    assert model.module_.device.type == accelerator
    return found


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            size = np.abs(values).max(initial=0)
            np.testing.assert_allclose(found[key], values, atol=tolerance * size, rtol=0, err_msg=key)
        else:
            assert found[key] == values, key


@pytest.mark.parametrize("name", CASES["CASES"])
def test_a_seed_repeats_and_an_exact_fit_is_the_cpus(name):
    first = answers_on("cuda", name)
    assert_close(answers_on("cuda", name), first, 0)
    if isinstance(CASES["CASES"][name][0].module_, PassModule):
        assert_close(first, answers_on("cpu", name), 1e-5)


@pytest.mark.parametrize("name", contract.MODELS)
def test_a_default_run_scores_as_on_the_cpu_and_has_its_report(name, run):
    brief = [] if name in contract.BY_PASSES else ["trainer.max_epochs=20"]
    torch.cuda.reset_peak_memory_stats()
    folder, on_gpu = run(f"model={name}", "trainer=gpu", *brief)
    assert torch.cuda.max_memory_allocated() and "data:image" in (folder / "report.html").read_text()
    assert not any("CUDA graph" in note for note in lvm.load(folder / "model.ckpt").module_.notes)
    _, on_cpu = run(f"model={name}", "report=false", *brief)
    scores = [key for key in on_cpu if key.startswith("test/") and key.endswith(("likelihood", "accuracy", "variance"))]
    for key in scores:
        assert on_gpu[key] == pytest.approx(on_cpu[key], rel=0.1 if brief else 1e-4), key
    assert scores
