import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lvm_lightning.bayesopt import Optimizer
from lvm_lightning.bayesopt.report import effect
from lvm_lightning.cli.laboratory import propose
from lvm_lightning.errors import InputError

SPACE = "heat: {low: 20, high: 80, step: 0.5}\ndose: {low: 1e-2, high: 10, log: true}\nsolvent: [no, é, =1+1]\n"
ROWS = """\
heat,dose,solvent,yield,note
25.5,0.1,no,12.5,"cloudy, smelt"
70,2.5,é,40.25,
50,1,=1+1,61.5,<b>best</b>
79,9.5,no,failed,boiled
35,0.5,é,44.5,
60,0.02,no,30.5,
45,3,é,,
"""


@pytest.fixture
def optimize(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def optimize(contents, *overrides, space=SPACE):
        Path("space.yaml").write_text(space, "utf-8")
        if contents is not None:
            Path("runs.csv").write_bytes(contents)
        fixed = "space=space.yaml", "experiments=runs.csv", "objective=yield", "goal=maximize", "n=2"
        propose(**configure("optimize", *fixed, *overrides))
        return Path("runs.csv").read_bytes()

    return optimize


@pytest.fixture
def _without_report(monkeypatch):
    monkeypatch.setattr("lvm_lightning.cli.laboratory.write_optimization", lambda *contents: None)


def test_a_laboratory_starts_from_nothing_and_climbs(optimize):
    contents = None
    for _ in range(6):
        frame = pd.read_csv(io.BytesIO(optimize(contents, "n=3")))
        frame["yield"] = (
            90 - (frame["heat"] - 55) ** 2 / 20 - 5 * np.log10(frame["dose"]) ** 2 - 9 * (frame["solvent"] != "é")
        )
        contents = frame.to_csv(index=False).encode()
    assert len(frame) == 18 and frame["yield"].max() > 89.5


def test_rows_are_only_added_and_text_stays_text(optimize, capsys):
    after = optimize(ROWS.encode())
    assert after.startswith(ROWS.encode()) and after.count(b"\n") == 10 and b"\r" not in after
    assert "5 with a result, 1 failed, 3 pending" in capsys.readouterr().out
    page = Path("runs-report.html").read_text()
    assert page.count("data:image") == 2 and "<b>" not in page
    assert b",'=1+1," in optimize(b"", "n=6") and b",=1+1" not in Path("runs.csv").read_bytes()


@pytest.mark.parametrize(
    ("saved", "reading", "overrides"),
    [
        ({"encoding": "utf-8-sig"}, {"encoding": "utf-8-sig"}, []),
        ({"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}, []),
        ({"sep": "\t", "encoding": "utf-16"}, {"sep": "\t", "encoding": "utf-16"}, ["data.encoding=utf-16"]),
        ({"encoding": "cp1252"}, {"encoding": "cp1252"}, ["data.encoding=cp1252"]),
    ],
)
@pytest.mark.usefixtures("_without_report")
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_rows(optimize, saved, reading, overrides):
    expected = pd.read_csv(io.BytesIO(optimize(ROWS.encode())))
    frame, file = pd.read_csv(io.StringIO(ROWS)), io.BytesIO()
    frame["yield"] = frame["yield"].str.replace(".", saved.get("decimal", "."))
    frame.iloc[:, ::-1].to_csv(file, index=False, lineterminator="\r\n", **saved)
    after = optimize(file.getvalue(), *overrides)
    assert after.startswith(file.getvalue())
    names = ["heat", "dose", "solvent"]
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(after), **reading)[names], expected[names])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("61.5", "61.5 g", "row 4, column 'yield': '61.5 g' is no number"),
        ("35,0.5,é", "35,0.5,oil", "row 6, column 'solvent': 'oil' is not one of"),
        ("35,0.5", "35,", "row 6, column 'dose' is empty"),
        ("35,0.5", "35,0", "0.0 is not a positive number"),
        ("heat,", "warmth,", "no column 'heat'"),
        ('note\n25.5,0.1,no,12.5,"cloudy, smelt"', "format_version\n25.5,0.1,no,12.5,2", "upgrade"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_the_file_kept(optimize, old, new, message):
    contents = ROWS.replace(old, new).encode()
    with pytest.raises(InputError, match=message):
        optimize(contents)
    assert Path("runs.csv").read_bytes() == contents


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("a: [1, 5]", "line 1: Two numbers could be a range or two choices"),
        ("a: [x, y]\na: [z, y]", "line 2: a is there twice"),
        ("a: {low: 0,5, high: 2}", "decimal point"),
        ("a: {min: 0, max: 2}", "write {low: 20"),
        ("a: {low: cold, high: 2}", "low cannot be 'cold'"),
        ("a: 20-80", "line 1: A parameter is written as"),
        ("a: {low: 1", "is not YAML"),
        ("", "a line for each parameter"),
    ],
)
def test_a_mistake_in_the_space_is_named(optimize, space, message):
    with pytest.raises(InputError, match=message):
        optimize(None, space=space)


def test_the_effect_curve_follows_the_function():
    optimizer = Optimizer({"x": (0.0, 3.0), "y": (0.0, 1.0)}, maximize=True, n_initial=30)
    for params in optimizer.ask(30):
        optimizer.tell(params, 100 + 10 * np.sin(2 * params["x"]) + params["y"])
    curve = effect(optimizer, optimizer._model(), optimizer.best, 0)
    truth = 100 + 10 * np.sin(2 * curve.index) + optimizer.best.params["y"]
    assert (
        np.abs(curve["expected"] - truth).max() < 0.5 and curve["expected"].between(curve["low"], curve["high"]).all()
    )


def test_a_log_of_format_1_opens(tmp_path):
    log = shutil.copy(Path(__file__).parents[1] / "stored" / "1" / "trials.csv", tmp_path)
    trials = Optimizer({"x": (0.0, 1.0), "kind": ["a", "=b"]}, log=log).trials
    assert [(*t.params.values(), str(t.value)) for t in trials] == [
        (0.25, "a", "1.5"),
        (0.5, "=b", "nan"),
        (1, "a", "None"),
    ]


def test_a_constraint_is_a_column_that_is_filled_in(optimize, capsys):
    limit, frame = "constraints={impurity:{high:2.5}}", pd.read_csv(io.StringIO(ROWS), dtype=str)
    with pytest.raises(InputError, match="no column for the constraint 'impurity'; add one"):
        optimize(ROWS.encode(), limit)
    contents = frame.assign(Impurity=[1, 2.5, 4, None, None, 0.5, None]).to_csv(index=False).encode()
    assert optimize(contents, limit, "noisy=false").startswith(contents)
    said = capsys.readouterr().out
    assert "3 meet them, and 1 lack a measurement" in said and "row 3, yield 40.25" in said
    assert "impurity at most 2.5" in Path("runs-report.html").read_text()
