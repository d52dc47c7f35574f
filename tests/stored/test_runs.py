"""The run folders of earlier releases still rank, resume and rerun. `runs/<format>/command.txt` made each sweep."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from lvm_lightning.cli.run import train
from lvm_lightning.runs.ranking import compare
from lvm_lightning.runs.record import Record, named_settings
from lvm_lightning.runs.upgrades import upgraded_config

HERE = Path(__file__).parent
JOBS = sorted(str(path.parent.relative_to(HERE / "runs")) for path in HERE.glob("runs/*/*/run.json"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(HERE / "runs", tmp_path, dirs_exist_ok=True)
    shutil.copy(HERE / "rows.csv", tmp_path)
    monkeypatch.chdir(tmp_path)


def config_of(job):
    return yaml.safe_load(Path(job, ".hydra/config.yaml").read_text())


def metrics_of(job):
    return json.loads(Path(job, "metrics.json").read_text())


@pytest.mark.parametrize("release", ["1", "5"])
def test_a_stored_sweep_ranks_as_it_did(release, stored):
    (ranking,), expected = compare([Path(release)]).rankings, pd.read_csv(f"{release}/comparison.csv")
    assert list(ranking.table["model"]) == list(expected["model"]) and len(expected) >= 3
    assert list(ranking.table["log_likelihood"]) == pytest.approx(list(expected["log_likelihood"]))


@pytest.mark.parametrize("job", JOBS)
def test_a_record_states_every_option_that_a_config_has_today(job, stored, configure):
    record = Record.read(Path(job))
    today = configure("train", f"model={record.model}", "data=table", "data.path=rows.csv")
    assert named_settings(today).keys() - named_settings(record.settings).keys() == {"logger.tensorboard"}


@pytest.mark.parametrize("job", JOBS)
def test_a_stored_run_resumes_from_its_own_config(job, stored):
    config = config_of(job)
    if "optimizer" in config["model"] and config["model"]["optimizer"]:
        assert config["model"]["optimizer"]["_target_"] != upgraded_config(config)["model"]["optimizer"]["_target_"]
    found = train(config | {"ckpt_path": f"{job}/last.ckpt"}, Path("again"))
    assert found["test/log_likelihood"] == pytest.approx(metrics_of(job)["test/log_likelihood"], abs=1e-3)


@pytest.mark.parametrize("release", ["1", "5"])
def test_a_stored_config_reruns_from_the_command_line(release, stored, command):
    folder = Path.cwd()
    result = command(
        "train", folder, f"--config-path={folder / release}/0/.hydra", "--config-name=config", "hydra.run.dir=again"
    )
    assert result.returncode == 0, result.stderr
    assert metrics_of("again")["test/log_likelihood"] == pytest.approx(
        metrics_of(f"{release}/0")["test/log_likelihood"]
    )
    assert list(Path("again").glob("**/events.out.*"))


@pytest.mark.parametrize("release", ["1", "5"])
def test_a_stored_sweep_keeps_its_finished_jobs(release, stored, command):
    line = [word for word in shlex.split(Path(release, "command.txt").read_text()) if not word.startswith("model=")]
    result = command("train", Path.cwd(), *line, "model=fa", "model.parameter_uncertainty=false")
    assert result.returncode == 0 and f"skipped: {release}/1" in result.stdout, result.stdout + result.stderr
