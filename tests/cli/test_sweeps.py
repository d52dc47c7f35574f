import json
import os
import subprocess
import sys
import time
from pathlib import Path

import joblib
import pandas as pd
import pytest

from lvm_lightning.cli.run import train
from lvm_lightning.errors import InputError
from lvm_lightning.runs.record import Record

SCRIPTS = Path(__file__).parents[2] / "scripts"
SWEEP = "-m", "data=wine", "report=false", "trainer=cpu", "hydra.sweep.dir=sweep"
TUNE = *SWEEP, "hydra/sweeper=gp", "model=fa", "model.tol=1e-5", "model.parameter_uncertainty=false"


def test_killed_halfway_and_started_again_a_sweep_ends_in_the_same_table(command, in_background, tmp_path):
    arguments = *SWEEP, "model=ppca,vae", "model.latent_dim=0,2", "seed=0,1", "trainer.max_epochs=12"
    tables = []
    for name in ("whole", "killed"):
        (folder := tmp_path / name).mkdir()
        if name == "killed":
            process, _ = in_background([SCRIPTS / "train.py", *arguments], folder)
            while process.is_alive() and not (folder / "sweep/6/last.ckpt").exists():
                time.sleep(0.005)
            process.kill()
            process.join()
            assert Record.read(folder / "sweep/6").status == "unfinished"
        result = command("train", folder, *arguments)
        assert result.returncode == 1 and result.stdout.count("so skipped") == 2 * (name == "killed")
        compared = command("compare", folder, "sweep")
        assert compared.returncode == 0 and compared.stdout.count("latent_dim cannot be 0") == 4
        tables.append(pd.read_csv(folder / "sweep/comparison.csv").drop(columns="seconds"))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert list(tables[0]["seeds"]) == [2, 2]


def test_a_finished_job_is_not_mistaken_for_one_on_changed_data(configure, birds, tmp_path):
    settings = configure("train", "model=ppca", "data=table", f"data.path={tmp_path}/birds.csv", "report=false")
    birds.to_csv(tmp_path / "birds.csv", index=False)
    assert train(settings, tmp_path, in_sweep=True) == train(settings, tmp_path, in_sweep=True)
    birds.assign(mass=birds["mass"].mask(birds.index == 5, 1)).to_csv(tmp_path / "birds.csv", index=False)
    with pytest.raises(InputError, match="birds.csv has changed"):
        train(settings, tmp_path, in_sweep=True)
    assert Record.read(tmp_path).status == "finished"


def test_joblib_shares_out_the_threads(command, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    options = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "model=ppca", "model.latent_dim=0,1,2"
    result = command("train", tmp_path, *SWEEP, *options, fresh=True)
    records = [Record.read(tmp_path / "sweep" / name) for name in "012"]
    assert [record.status for record in records] == ["failed", "finished", "finished"]
    assert "Traceback" not in result.stderr
    assert records[1].threads <= max(1, joblib.cpu_count() // 2)


def test_the_gp_sweeper_resumes_and_survives_failed_trials(command, tmp_path):
    space = "model.latent_dim=range(1,20)", "model.rotation=null,varimax"  # wine has 13 columns
    for name, counts in {"parts": (4, 8), "whole": (8,)}.items():
        (tmp_path / name).mkdir()
        for count in counts:
            result = command("train", tmp_path / name, *TUNE, *space, f"hydra.sweeper.n_trials={count}")
            assert result.returncode == 0, result.stderr
    parts, whole = (
        pd.read_csv(tmp_path / name / "sweep/trials.csv", keep_default_na=False) for name in ("parts", "whole")
    )
    pd.testing.assert_frame_equal(parts, whole)
    assert len(whole) == 8 and list(whole["value"] == "failed") == list(whole["model.latent_dim"] > 13)
    scores = pd.to_numeric(whole["value"], errors="coerce")
    best = scores.idxmax()
    assert (
        scores.isna().any()
        and f"model.latent_dim={whole['model.latent_dim'][best]} " in result.stdout.split("overrides:")[1]
    )
    metrics = json.loads((tmp_path / f"whole/sweep/{best}/metrics.json").read_text())
    assert metrics["val/log_likelihood"] == pytest.approx(scores[best], abs=1e-12)
    other = command("train", tmp_path / "whole", *TUNE, *space, "seed=1")
    assert other.returncode == 1 and "holds a sweep with other overrides" in other.stderr


def test_the_gp_sweeper_runs_through_submitit(command, tmp_path):
    options = "hydra/launcher=submitit_local", "hydra.sweeper.n_trials=2", "hydra.sweeper.batch_size=2"
    result = command("train", tmp_path, *TUNE, *options, "model.latent_dim=range(1,4)")
    assert result.returncode == 0 and "of 2 trials:" in result.stdout, result.stderr
    assert [Record.read(tmp_path / "sweep" / name).status for name in "01"] == ["finished"] * 2


def test_the_plugin_costs_other_programs_no_import():
    program = "import sys, hydra.core.plugins as p; p.Plugins.instance(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=SCRIPTS, text=True).split()
    assert "hydra_plugins.lvm_gp_sweeper" in modules and not {"torch", "lvm_lightning"} & set(modules)
