"""The manual's examples run as they stand, except blocks without a language, which need the user's own files."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from lvm_lightning import load
from lvm_lightning.lookup import estimator_for

import student

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text("utf-8"), re.MULTILINE | re.DOTALL)


def succeeds(folder, *line):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        line, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, tmp_path, monkeypatch, request):
    if page != "README.md":  # whose network converges with every default
        request.getfixturevalue("little_patience")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def printed_by_commands(page, command, folder):
    text = "\n".join(blocks(page, "bash")).replace("\\\n", "")
    steps, printed = re.findall(r"(.*?)^python scripts/(\w+)\.py ([^\n]*)\n", text, re.MULTILINE | re.DOTALL), []
    assert text.endswith(steps[-1][-1] + "\n")
    for preparation, script, arguments in steps:
        succeeds(folder, "bash", "-ec", preparation)
        result = command(script, folder, *shlex.split(arguments))
        assert result.returncode == 0, result.stderr
        printed.append(result.stdout + result.stderr)
    return printed


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash") and page != "scaling.md"])
def test_the_commands_run(page, command, tmp_path):
    assert all(printed_by_commands(page, command, tmp_path))


def test_the_commands_on_scaling_run_and_spawned_processes_leave_one_folder(command, run, tmp_path):
    printed = printed_by_commands("scaling.md", command, tmp_path)
    folders = sorted(tmp_path.glob("outputs/*/*"))
    assert len(folders) == len(printed) and printed[0].count("Scoring") == 1 and "lightning/" not in printed[0]
    assert "ddp_cpu" in (folders[0] / ".hydra/overrides.yaml").read_text()
    spread, alone = json.loads((folders[0] / "metrics.json").read_text()), run("model=fa", "report=false")[1]
    assert spread | {"fit_seconds": 0} == pytest.approx(alone | {"fit_seconds": 0}, abs=1e-8)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_what_the_architecture_page_points_to_is_there():
    places = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", PAGES["architecture.md"].read_text("utf-8"))
    assert len(places) > 20
    for name, file in places:
        source = (ROOT / "lvm_lightning" / file).read_text("utf-8")
        assert re.search(rf"^ *(class |def )?{name}\b", source, re.MULTILINE), (name, file)


def test_the_example_of_a_new_model_runs_from_its_config(command, tmp_path):
    """test_contract.py checks the rest of it."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/student.yaml").write_text(student.CONFIG.replace("lvm_lightning.models.", "student."))
    result = command("train", tmp_path, "--config-dir", tmp_path, "model=student", "hydra.run.dir=run")
    assert result.returncode == 0 and "data:image" in (tmp_path / "run/report.html").read_text(), result.stderr
    assert type(load(tmp_path / "run/model.ckpt")) is estimator_for("student")


def test_the_example_of_a_new_model_has_the_maximum_likelihood():
    x = stats.t(4, 3, 20).rvs(300, random_state=0)
    ours = estimator_for("student")().fit(x[:, None]).score_samples(x[:, None])
    np.testing.assert_allclose(ours, stats.t(*stats.t.fit(x, fdf=4)).logpdf(x), atol=1e-3)
