"""A folder describes one run, and no finished run is lost."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import lvm_lightning as lvm
from lvm_lightning.cli.hydra_app import command as as_command
from lvm_lightning.errors import InputError
from lvm_lightning.runs.folder import new_folder, set_earlier_run_aside
from lvm_lightning.runs.ranking import run_folders

VAE = "model=vae", "data=wine", "model.hidden=[4]", "model.eval_samples=2", "report=false"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_run_moves_the_first_aside_whole_and_so_does_one_that_fails(command, tmp_path):
    folder, where = tmp_path / "run", "hydra.run.dir=run"
    assert command("train", tmp_path, "model=fa", "model.latent_dim=1", where).returncode == 0
    first = {path: data for path, data in contents(folder).items() if path.name != ".lock"}
    (folder / "my notes.txt").write_text("mine")
    assert "is now in" in command("train", tmp_path, "model=kde", where, "report=false").stdout
    assert contents(tmp_path / "run-earlier") == first and Path("results/loadings.csv") in first
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith((".", "events")))
    assert names == ["last.ckpt", "metrics.json", "model.ckpt", "my notes.txt", "run.json", "scores.npz", "train.log"]

    assert command("train", tmp_path, "model=ppca", "model.latent_dim=99", where).returncode == 1
    assert json.loads((folder / "run.json").read_text())["status"] == "failed" and not list(folder.glob("*.ckpt"))
    assert isinstance(lvm.load(tmp_path / "run-earlier-2" / "model.ckpt"), lvm.KernelDensity)
    assert "model=kde" in (tmp_path / "run-earlier-2" / ".hydra" / "overrides.yaml").read_text()


def test_a_finished_run_goes_on_in_its_own_folder_and_is_kept(run, tmp_path):
    run(*VAE, "trainer.max_epochs=1", folder=(folder := tmp_path / "run"))
    run(*VAE, "trainer.max_epochs=2", f"ckpt_path={folder}/last.ckpt", folder=folder)
    epochs = [len(lvm.load(own / "model.ckpt").module_.history["lr"]) for own in (folder, tmp_path / "run-earlier")]
    assert epochs == [2, 1]


def test_the_working_folder_keeps_its_earlier_run_inside(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(*VAE, "trainer.max_epochs=1", folder=tmp_path)
    assert set_earlier_run_aside(Path(), []) == tmp_path / "earlier" and (tmp_path / "earlier" / "model.ckpt").exists()


@pytest.mark.parametrize(("mode", "option"), [([], "run"), (["-m"], "sweep")])
def test_runs_of_the_same_second_get_folders_of_their_own(command, tmp_path, mode, option):
    new_folder(tmp_path / "noon")
    result = command(
        "train", tmp_path, *mode, "model=ppca", "report=false", f"hydra.{option}.dir=${{unused_folder:noon}}"
    )
    assert result.returncode == 0 and sorted(path.name for path in tmp_path.iterdir()) == ["noon", "noon-2"]
    assert not contents(tmp_path / "noon") and len(list((tmp_path / "noon-2").rglob("model.ckpt"))) == 1


def test_a_folder_in_use_is_refused(command, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another run is writing into" in command("train", tmp_path, "model=ppca", "hydra.run.dir=.").stderr


def test_runs_behind_a_link_are_found_once(tmp_path):
    for name in ("elsewhere/a", "sweep/b"):
        (tmp_path / name / ".hydra").mkdir(parents=True)
    (tmp_path / "sweep" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path / "sweep")
    assert [folder.name for folder in run_folders([tmp_path / "sweep"])] == ["b", "a"]


def test_a_console_without_unicode_prints_what_it_can(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    as_command(lambda: print("é 温…", flush=True))()
    assert written.getvalue().decode("cp1252").strip() == "é \\u6e29…"


def test_under_slurm_a_stray_checkpoint_is_not_resumed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job's")
    assert run("model=ppca", "report=false")[1]["converged"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lvm.PPCA(1).fit(x).sample(10**13), "n=10,000,000,000,000 rows would need"),
        (lambda x: lvm.StateSpaceModel(structure="local_level", max_iter=1).fit(x).sample(10**12), "would need"),
        (lambda x: lvm.GPRegressor(restarts=0).fit(x, x[0]).sample_y(x, 10**12), "functions at 20 rows would need"),
        (
            lambda x: lvm.StateSpaceModel(1, noise="full").fit(np.tile(x[:3], 50_000)),
            "noise of 100,000 columns would need",
        ),
        (lambda x: lvm.VAE(10**9).fit(x), "n_components=1000000000, .* would need"),
        (lambda x: lvm.VAE(hidden=[10**7] * 2).fit(x), r"hidden=\[10000000, 10000000\].* would need"),
        (lambda x: lvm.VAE(prior="vamp", prior_components=10**11).fit(x), "would need"),
        (lambda x: lvm.VAE(eval_samples=10**11).fit(x), "would need"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_no_memory_holds_is_refused(call, message, birds):
    with pytest.raises(InputError, match=message):
        call(birds[["length", "mass"]].dropna()[:20].set_axis([0, 1], axis=1))
