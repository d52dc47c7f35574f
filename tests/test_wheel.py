"""The commands, from a wheel installed outside the checkout, with no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Reached for the network:", arguments, file=sys.stderr)
        raise OSError("offline")

sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    install = "install", "--quiet", "--no-deps", "--no-index", "--target", folder / "site", *folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (folder / "site/sitecustomize.py").write_text(OFFLINE)
    return folder / "site"


@pytest.fixture
def installed(site, tmp_path):
    def installed(name, *arguments):
        line, environment = [site / "bin" / name, *arguments], os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return installed


def test_it_holds_every_file_of_the_package_and_every_config(site):
    def files(folder):
        found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(folder) for path in found}

    configs = {"configs" / path for path in files(ROOT / "configs")}
    assert files(site / "lvm_lightning") == files(ROOT / "lvm_lightning") | configs


def test_a_sweep_of_a_users_own_configs_and_code_runs_and_is_compared(installed, site, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    sweep = "-m", "experiment=flow,student_t,semi_supervised", "hydra.sweep.dir=all"
    brief = "trainer.max_epochs=1", "trainer.enable_progress_bar=false", "report=false"
    installed("lvm-train", "--config-dir", "configs", *sweep, *brief)
    assert [json.loads(path.read_text())["status"] for path in tmp_path.glob("all/*/run.json")] == ["finished"] * 3
    assert str(site / "lvm_lightning/configs") in (tmp_path / "all/0/.hydra/hydra.yaml").read_text()
    assert "comparison.html" in installed("lvm-compare", "all/0", "all/1")


def test_the_gp_sweeper_comes_with_it(installed):
    assert "GPSweeper" in installed("lvm-train", "--info", "plugins")
    assert "n_trials: 20" in installed("lvm-train", "hydra/sweeper=gp", "--cfg", "hydra")


@pytest.mark.parametrize("name", ["lvm-predict", "lvm-optimize"])
def test_the_other_commands_find_their_configs(installed, name):
    assert f"{name} " in installed(name, "--help")
