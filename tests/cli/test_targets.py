import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lvm_lightning as lvm
from lvm_lightning.cli.prediction import predict
from lvm_lightning.errors import InputError


@pytest.fixture
def files(birds, tmp_path):
    table = birds.dropna(subset="length").assign(error=50.0)
    table.to_csv(tmp_path / "birds.csv", index=False)
    table.drop(columns=["mass", "error"]).iloc[::-1, ::-1].to_csv(tmp_path / "new.csv", index=False)
    return table, ["data=table", f"data.path={tmp_path / 'birds.csv'}", "data.id=ring"]


def test_regression_from_file_to_file(files, run, configure, tmp_path, capsys):
    table, data = files
    folder, metrics = run("model=gp", *data, "data.target=mass", "data.noise_std=error", "data.drop=sex")
    assert "without a target are set aside: 1 of train, the first at row 8" in capsys.readouterr().out
    assert metrics["leave_one_out/rmse"] < 100 and metrics["train/rows_scored"] == 117

    def answer(task, name):
        options = [f"checkpoint={folder / 'model.ckpt'}", f"input={tmp_path / name}", f"output={tmp_path / 'out.csv'}"]
        predict(**configure("predict", f"task={task}", *options))
        return pd.read_csv(tmp_path / "out.csv", dtype={"ring": str})

    result, model = answer("predict", "new.csv"), lvm.load(folder / "model.ckpt")
    assert list(result) == ["ring", "mass_predicted", "mass_std", "mass_function_std", "mass_lower_95", "mass_upper_95"]
    assert list(result["ring"]) == list(table["ring"][::-1])
    np.testing.assert_allclose(result.iloc[::-1, 1:3].T, model.predict(table, return_std=True))
    scores = answer("score", "birds.csv")["log_likelihood"]
    assert scores.isna().sum() == 1 and scores.mean() == pytest.approx(metrics["train/log_likelihood"])
    with pytest.raises(InputError, match="has no column 'error'"):
        answer("score", "new.csv")


def test_two_positive_targets_with_gaps_from_file_to_file(birds, run, configure, tmp_path):
    birds.to_csv(tmp_path / "birds.csv", index=False)
    data = "data=table", f"data.path={tmp_path / 'birds.csv'}", "data.target=[mass,length]", "data.columns=[sex]"
    folder, metrics = run("model=gp", *data, "model.target_transform=log", "model.inducing=4", "model.restarts=0")
    assert metrics["inducing"] == 4 and "log_marginal_likelihood_lower_bound" in metrics
    assert metrics["leave_one_out/rmse_length"] < 4 < metrics["leave_one_out/rmse_mass"]
    assert pd.read_csv(folder / "results" / "target_correlations.csv")["length"][0] > 0.9
    options = [
        f"checkpoint={folder / 'model.ckpt'}",
        f"input={tmp_path / 'birds.csv'}",
        f"output={tmp_path / 'out.csv'}",
    ]
    predict(**configure("predict", "task=predict", *options))
    result, limits = pd.read_csv(tmp_path / "out.csv"), lvm.load(folder / "model.ckpt").predict_interval(birds)
    np.testing.assert_allclose(result[["mass_lower_95", "length_lower_95"]], limits[0])
    assert result["mass_std"][9] > 1.3 * result["mass_std"][8]  # its sex is missing


def test_pictures_with_their_targets_from_file_to_file(run, configure, tmp_path):
    (root := tmp_path / "pictures").mkdir()
    levels = np.random.default_rng(0).integers(20, 230, 30)
    for j, level in enumerate(levels):
        Image.new("L", (4, 4), int(level)).save(root / f"{j:02d}.png")
    lines = pd.DataFrame({"file": [f"{j:02d}.png" for j in range(30)], "grey": levels})[::-1]
    lines.to_csv(tmp_path / "grey.csv", index=False)
    data = "data=image_folder", f"data.root={root}", "data.size=4", f"data.row_table={tmp_path / 'grey.csv'}"
    options = "model=gp", "model.network=[4,2]", "model.max_iter=3", *data, "data.target=grey"
    model = f"checkpoint={run(*options)[0] / 'model.ckpt'}"
    predict(**configure("predict", "task=predict", model, f"input={root}", f"output={tmp_path / 'out.csv'}"))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["grey_predicted"], levels, atol=10)
    for faulty, message in (
        (lines[1:], "has no line for '29.png'"),
        (pd.concat([lines, lines[:1]]), "'29.png' is there twice"),
        (pd.concat([lines, lines[:1].assign(file="Total")]), "'Total' is no picture below data.root"),
    ):
        faulty.to_csv(tmp_path / "grey.csv", index=False)
        with pytest.raises(InputError, match=message):
            run(*options)


def test_text_classes_from_a_file(files, run):
    folder, metrics = run(
        "model=gp_classifier", *files[1], "data.target=sex", "data.columns=length", "data.test_fraction=0.3"
    )
    listed = pd.read_csv(folder / "results" / "predictions.csv").query("part == 'test'")
    assert (listed["sex"] == listed["sex_predicted"]).mean() == pytest.approx(metrics["test/accuracy"])
    assert metrics["test/accuracy"] > 0.85 and "sex_probability_female" in listed
    assert pd.read_csv(folder / "results" / "confusion.csv").iloc[:, 1:].to_numpy().sum() == len(listed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "name it with data.target"),
        (["data.target=island"], "holds no numbers; for classes, use a classifier"),
        (["data.target=length", "model.likelihood=poisson"], "row 2, column 'length': 40.6 is no count"),
        (["data.target=[length,mass]", "model.likelihood=student_t"], "takes one target"),
        (["data.target=[length,mass]", "model=bayesian_linear"], "only gp takes several"),
    ],
)
def test_mistakes_are_named(files, run, options, message):
    with pytest.raises(InputError, match=message):
        run(*["model=gp"] * ("model=bayesian_linear" not in options), *files[1], *options)
