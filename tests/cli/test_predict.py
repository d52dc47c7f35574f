import csv
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import lvm_lightning
from lvm_lightning.cli.prediction import predict
from lvm_lightning.errors import InputError

QUICK = ("model=vae", "trainer.max_epochs=3", "model.hidden=[16]", "model.latent_dim=2")


@pytest.fixture(scope="module")
def checkpoint(run, birds, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "birds.csv"
    birds.assign(site="north").to_csv(path, index=False)
    return run(*QUICK, "data=table", f"data.path={path}", "data.id=ring", "report=false")[0] / "model.ckpt"


@pytest.fixture
def use(configure, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: predict(**configure("predict", f"checkpoint={checkpoint}", *overrides))


def cells_of(path, delimiter=","):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_impute_changes_only_the_gaps_and_keeps_the_dialect(use):
    Path("in.csv").write_text(
        'note;sex;mass;length;island;ring;site\nNA; male ;4,0e3;n/a;Dream;007;\n"a;b";;-;40,50;Dream;008;north\n'
    )
    use("task=impute", "input=in.csv", "output=out.csv")
    header, first, second = cells_of("out.csv", ";")
    assert header == [*cells_of("in.csv", ";")[0], "length_std", "mass_std", "sex_probability"]
    assert first[:3] + first[4:7] == ["NA", " male ", "4,0e3", "Dream", "007", "north"] and second[0:4:3] == [
        "a;b",
        "40,50",
    ]
    assert 20 < float(first[3].replace(",", ".")) < 60 and "," in first[3] and second[1] in ("male", "female")


@pytest.mark.parametrize("source", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("target", ["tsv", "xlsx", "parquet"])
def test_every_format_gives_the_estimators_answer(use, birds, checkpoint, source, target):
    getattr(birds, {"xlsx": "to_excel"}.get(source, f"to_{source}"))(f"in.{source}", index=False)
    use("task=impute", f"input=in.{source}", f"output=out.{target}", "uncertainty=false")
    readers = {
        "tsv": lambda: pd.read_csv("out.tsv", sep="\t", dtype={"ring": str}),
        "xlsx": lambda: pd.read_excel("out.xlsx", engine="openpyxl", dtype={"ring": str}),
        "parquet": lambda: pd.read_parquet("out.parquet"),
    }
    pd.testing.assert_frame_equal(readers[target](), lvm_lightning.load(checkpoint).impute(birds), check_dtype=False)


def test_the_other_tasks_keep_ids_and_agree_with_the_estimator(use, birds, checkpoint):
    birds[::-1].to_csv("in.csv", index=False)
    for task in ("embed", "score", "reconstruct"):
        use(f"task={task}", "input=in.csv", f"output={task}.csv")
        assert [row[0] for row in cells_of(f"{task}.csv")] == ["ring", *birds["ring"][::-1]]
    model = lvm_lightning.load(checkpoint)
    np.testing.assert_allclose(
        pd.read_csv("embed.csv").iloc[:, 1:], np.hstack(model.transform(birds[::-1], True)), 1e-6
    )
    np.testing.assert_allclose(pd.read_csv("score.csv")["log_likelihood"], model.score_samples(birds[::-1]))
    use("task=sample", "n=5", "output=new.csv")
    pd.testing.assert_frame_equal(pd.read_csv("new.csv"), model.sample(5), check_dtype=False)


def test_formulas_stay_text(use, birds):
    notes = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "{=A1}", "-4.5", "-", "http://example.org", "a\rb"]
    birds[:10].assign(**{"=head": notes}).to_csv("in.csv", index=False, quoting=csv.QUOTE_ALL)
    for target in ("out.csv", "out.xlsx"):
        use("task=impute", "input=in.csv", f"output={target}")
    assert [row[6] for row in cells_of("out.csv")] == ["'=head", *("'" + note for note in notes[:5]), *notes[5:]]
    column = openpyxl.load_workbook("out.xlsx").active["G"]
    assert [cell.value for cell in column][:-1] == ["=head", *notes[:-1]] and {cell.data_type for cell in column} == {
        "s"
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("task=forecast", "input=in.csv"), "It can: embed, reconstruct, impute, score, sample"),
        (("task=embed",), "needs input="),
        (("task=embed", "input=absent.csv"), "no file at absent.csv"),
        (("task=impute", "input=in.csv", "output=./link.csv"), "would overwrite in.csv"),
        (("task=embed", "input=in.csv", "output=out.doc"), "must end in"),
        (("task=embed", "input=in.csv"), "in.csv, row 2, column 'island': 'Mars'.*'Biscoe', 'Dream', 'Ærø'"),
    ],
)
def test_mistakes_are_named_and_write_nothing(use, birds, tmp_path, overrides, message):
    birds.assign(island="Mars").to_csv("in.csv", index=False)
    Path("link.csv").symlink_to("in.csv")
    with pytest.raises(InputError, match=message):
        use("output=out.csv", *overrides)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_model_of_pictures(run, use):
    Path("pictures").mkdir()
    for number in range(12):
        Image.new("RGB", (20 + number, 30), (20 * number, 0, 0)).save(f"pictures/{number:02d}.png")
    model = f"checkpoint={run(*QUICK, 'data=image_folder', 'data.root=pictures', 'data.size=8')[0]}/model.ckpt"
    use(model, "task=score", "input=pictures", "output=scores.csv")
    use(model, "task=reconstruct", "input=pictures", "output=again.npy")
    use(model, "task=sample", "n=4", "output=new.png")
    assert pd.read_csv("scores.csv")["file"][11] == "11.png" and np.load("again.npy").shape == (12, 3, 8, 8)
    with Image.open("new.png") as grid:
        assert grid.width == grid.height


def test_the_command_leaves_only_its_output(checkpoint, command, tmp_path):
    result = command("predict", tmp_path, f"checkpoint={checkpoint}", "task=sample", "output=new.csv", fresh=True)
    assert (result.returncode, result.stderr) == (0, "") and [path.name for path in tmp_path.iterdir()] == ["new.csv"]
