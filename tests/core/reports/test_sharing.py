"""The report and the checkpoint can be passed on without the rows."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
import torch

import lvm_lightning as lvm

RANDOM = np.random.default_rng(0)
STAFF = pd.DataFrame({"name": [f"person{k}x" for k in range(120)], "age": RANDOM.normal(45, 10, 120).round(2)})
STAFF["salary"] = (3e4 + 500 * STAFF["age"] + RANDOM.normal(0, 4e3, 120)).round()
STAFF.loc[17, "salary"], STAFF.loc[40, ["age", "salary"]] = 987654, (20.37, 111222)


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        (["model=fa", "data.label=name"], None),
        (["model=dp_mixture", "data.id=name"], "the sums of clusters of one or two rows"),
        (["model=bayesian_linear", "data.id=name", "data.target=salary"], None),
        (["model=gp", "model.restarts=0", "data.id=name", "data.target=salary"], "the training rows"),
        (["model=kde"], "the training rows"),
        (["model=kalman", "model.structure=local_level", "model.max_iter=5"], "the name and the last state"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_only_the_terminal_quotes_a_cell(options, holds, run, tmp_path, capsys):
    STAFF.to_csv(tmp_path / "staff.csv", index=False)
    folder, _ = run("data=table", f"data.path={tmp_path / 'staff.csv'}", "logger=none", *options)
    printed, page = capsys.readouterr().out, (folder / "report.html").read_text()
    assert "'salary' in row 19 (987654)" in printed and "1 in &#39;salary&#39;" in page
    assert re.findall("The checkpoints hold (.{17})", printed) == ([holds[:17]] if holds else [])
    figures = [base64.b64decode(svg).decode() for svg in re.findall(r"svg\+xml;base64,([\w+/=]+)", page)]
    for figure in figures:  # neither a marker nor a vertex for each row
        assert figure.count("<use ") < 100 and all(
            path.count("L ") < 100 for path in re.findall(r' d="([^"]*)"', figure)
        )
    stored = [str(torch.load(folder / name)["lvm_lightning"]) for name in ("model.ckpt", "last.ckpt")]
    words = " ".join(re.findall(r">([^<]+)</text>", " ".join(figures)))
    text = " ".join([re.sub(r"base64,[\w+/=]+", "", page), words, *stored]).replace(",", "")
    assert (
        figures
        and "person" not in text
        and not set(re.findall(r"\b\d{5,6}(?=\.0\b|[^.\d])", re.sub(r"\.\d{3,}", ".1", text)))
        & {f"{cell:.0f}" for cell in STAFF["salary"]}
    )


def test_an_estimators_index_stays_out_of_its_file(tmp_path):
    with pytest.warns(UserWarning, match=r"row person17x \(987654\)"):
        lvm.PPCA(1).fit(STAFF.set_index("name")).save(tmp_path / "model.ckpt")
    (note,) = lvm.load(tmp_path / "model.ckpt").module_.notes
    assert "1 in 'salary'" in note and b"person" not in (tmp_path / "model.ckpt").read_bytes()
