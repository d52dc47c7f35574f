import json
import subprocess
import sys
from multiprocessing.context import SpawnProcess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch.utils.data import DataLoader

from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError
from lvm_lightning.models import AmortizedPPCAModule, FactorAnalysisModule, PPCAModule, StateSpaceModule, VAEModule

import own_code

TRAIN = Path(__file__).parents[3] / "scripts" / "train.py"
GENERATOR = np.random.default_rng(0)
ROWS = torch.tensor(GENERATOR.normal(size=(101, 1)) * [1, 2, 3, -1] + GENERATOR.normal(size=(101, 4)))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    np.save(folder / "rows.npy", ROWS.numpy())
    walks = pd.DataFrame((ROWS.cumsum(0) / 3 + ROWS.flip(0)).numpy()[:, :2], columns=["a", "b"])
    walks.assign(who=np.arange(101) // 40).to_csv(folder / "walks.csv", index=False)
    loader = DataLoader(ROWS, 10)
    return lambda: {
        "series": (
            StateSpaceModule(latent_dim=1),
            table(Needs(time=True), path=str(folder / "walks.csv"), group="who"),
            {},
        ),
        "stream": (
            FactorAnalysisModule(latent_dim=1),
            table(Needs(), path=str(folder / "rows.npy"), stream=True),
            {"batch_size": 25},
        ),
        "amortized": (
            AmortizedPPCAModule(latent_dim=1, lr=0.05, patience=9),
            table(Needs(), path=str(folder / "rows.npy")),
            {"seed": 0},
        ),
        "unused": (own_code.Spare(), table(Needs(), path=str(folder / "rows.npy")), {"max_epochs": 2}),
        "released": (
            VAEModule(hidden=[4], patience=None),
            (loader,),
            {"max_epochs": 2, "callbacks": [own_code.Release()]},
        ),
        "loader": (PPCAModule(latent_dim=1), (loader, loader), {"max_epochs": 5}),
    }


@pytest.fixture(scope="module")
def spread(jobs, in_two_processes):
    return in_two_processes(jobs())


@pytest.mark.parametrize("name", ["series", "stream"])
def test_series_and_streams_are_shared_out(jobs, spread, name):
    module, splits, settings = jobs()[name]
    fit(module, splits, **settings)
    torch.testing.assert_close(spread[name][0].state_dict(), module.state_dict(), atol=1e-8, rtol=0)


def test_the_row_that_a_distributed_sampler_repeats_counts_once(spread):
    module = spread["loader"][0]
    values = torch.linalg.eigvalsh(ROWS.T.cov(correction=0))
    closed_form = -0.5 * (values[3].log() + 3 * values[:3].mean().log() + 4 * np.log(2 * np.pi * np.e))
    assert module.log_likelihood(ROWS).mean().item() == pytest.approx(closed_form.item(), abs=1e-10)
    assert module.fit_statistics["val/log_likelihood"] == pytest.approx(
        closed_form.item(), abs=1e-6
    )  # logged in float32


@pytest.mark.parametrize("name", ["unused", "released"])
def test_weights_that_get_no_gradient_or_get_one_late_stay_equal_in_all_processes(spread, name):
    first, second = spread[name]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first.history["train/objective"][1] > first.history["train/objective"][0]


def test_gradients_across_processes_reach_the_exact_solution(spread):
    exact, amortized = (spread[name][0].log_likelihood(ROWS).mean().item() for name in ("loader", "amortized"))
    assert amortized == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_under_a_launcher_one_command_speaks_and_writes(launched, run, tmp_path, launcher):
    options = "model=fa", "model.latent_dim=2", "report=false", "trainer.enable_progress_bar=false"
    first, second = launched([TRAIN, *options, "trainer=ddp_cpu"], tmp_path, launcher)
    assert (first.returncode, first.stderr, second.returncode, second.stderr, second.stdout) == (0, "", 0, "", "")
    (folder,) = tmp_path.glob("*/*/*")
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"] and folder.name in first.stdout
    spread, alone = json.loads((folder / "metrics.json").read_text()), run(*options)[1]
    assert spread | {"fit_seconds": 0} == pytest.approx(alone | {"fit_seconds": 0}, abs=1e-8)


def test_two_nodes_of_torchrun_with_their_own_folders_give_the_fit_of_one_process(run, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(3000, 6)).cumsum(1)
    rows[::7, 2] = np.nan
    options = "model=ppca", "data=table", "data.path=x.npy", "data.stream=true", "report=false"
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={find_free_network_port()}"]
    of_nodes, nodes = ("trainer=ddp_cpu", "trainer.devices=1", "trainer.num_nodes=2", "hydra.run.dir=run"), []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    for rank in "01":
        (folder := tmp_path / rank).mkdir()
        np.save(folder / "x.npy", rows)
        nodes.append(subprocess.Popen([*line, f"--node-rank={rank}", TRAIN, *options, *of_nodes], cwd=folder))
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["x.npy"]
    monkeypatch.chdir(tmp_path / "1")
    spread, alone = json.loads((tmp_path / "0/run/metrics.json").read_text()), run(*options)[1]
    assert spread | {"fit_seconds": 0} == pytest.approx(alone | {"fit_seconds": 0}, abs=1e-8)


def test_a_sweep_under_a_launcher_is_refused(launched, tmp_path):
    for result in launched([TRAIN, "-m", "model=ppca,fa", "trainer=ddp_cpu"], tmp_path):
        assert result.returncode == 1 and "Start the sweep once" in result.stderr
    assert not list(tmp_path.iterdir())


def test_slurm_tasks_that_are_not_counted_by_node_are_refused(jobs, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(InputError, match="--ntasks-per-node, equal to trainer.devices"):
        fit(*jobs()["stream"][:2], devices=2)


def test_a_stop_between_the_starts_of_two_processes_leaves_none_behind(jobs, monkeypatch):
    def start_one_only(process):
        if started:
            raise KeyboardInterrupt
        started.append(process)
        start(process)

    started, start = [], SpawnProcess.start
    monkeypatch.setattr(SpawnProcess, "start", start_one_only)
    with pytest.raises(SystemExit):
        fit(*jobs()["stream"][:2], devices=2)
    assert [process.is_alive() for process in started] == [False]
