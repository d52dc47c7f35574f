"""Conditions, clusters, count matrices, holes and decoding, from file to file."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from PIL import Image
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lvm_lightning import load
from lvm_lightning.cli.prediction import predict as run_prediction
from lvm_lightning.data import sparse
from lvm_lightning.errors import InputError
from lvm_lightning.runs.ranking import compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = "model.hidden=[8]", "model.latent_dim=2", "model.eval_samples=4", "trainer.max_epochs=2"


@pytest.fixture
def predict(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def predict(folder, *options, output="out.csv"):
        run_prediction(**configure("predict", f"checkpoint={folder}/model.ckpt", f"output={output}", *options))
        return pd.read_csv(output) if output.endswith(".csv") else np.load(output)

    return predict


def pictures_of(folder):
    return set(EventAccumulator(str(folder)).Reload().Tags()["images"])


def test_a_conditional_table(run, predict, birds, tmp_path):
    birds.to_csv("birds.csv", index=False)
    data = "data=table", "data.path=birds.csv", "data.id=ring", "data.test_fraction=0.2", *SMALL
    folder, _ = run(*data, "data.condition=island")
    model = load(folder / "model.ckpt")
    assert "conditions" in pictures_of(folder) and "island (3 categories)" in (folder / "report.html").read_text()
    np.testing.assert_allclose(
        predict(folder, "task=score", "input=birds.csv")["log_likelihood"], model.score_samples(birds)
    )
    assert predict(folder, "task=impute", "input=birds.csv")["mass"].tolist() == pytest.approx(
        model.impute(birds)["mass"]
    )
    assert set(predict(folder, "task=sample", "condition=Dream")["island"]) == {"Dream"}
    redrawn = predict(folder, "task=reconstruct", "input=birds.csv", "condition={island:Dream}")
    assert redrawn["mass"].tolist() == pytest.approx(model.inverse_transform(model.transform(birds), "Dream")["mass"])
    predict(folder, "task=embed", "input=birds.csv", output="z.csv")
    pd.testing.assert_frame_equal(predict(folder, "task=decode", "input=z.csv", "condition=Dream"), redrawn)
    with pytest.raises(InputError, match="conditioned on 'island'"):
        predict(folder, "task=sample")
    with pytest.raises(InputError, match="has its own 'island'"):
        predict(folder, "task=score", "input=birds.csv", "condition=Dream")
    plain, _ = run(*data, "data.drop=island", "report=false")
    assert sorted("given island" in ranking.title for ranking in compare([folder, plain]).rankings) == [False, True]
    with pytest.raises(InputError, match="data.condition applies only to vae"):
        run("model=ppca", *data[:3], "data.condition=length", "report=false")


@pytest.mark.parametrize("options", [SMALL, ("model=ppca", "model.latent_dim=2")], ids=["vae", "ppca"])
def test_a_data_modules_holes_and_conditions_have_their_figures(run, options):
    shown = pictures_of(run("data._target_=own_code.holed_digits", *options)[0])
    assert "holes" in shown and ("samples_by_condition" in shown) == (options is SMALL)


def test_arrays_keep_their_layout_beside_a_condition(run, predict):
    rows = np.random.default_rng(0).normal(size=(60, 4))
    np.save("rows.npy", rows)
    folder, _ = run("data=table", "data.path=rows.npy", "data.condition=x1", *SMALL, "report=false")
    model = load(folder / "model.ckpt")
    drawn = predict(folder, "task=sample", "condition=1", "n=5", output="drawn.npy")
    z = predict(folder, "task=embed", "input=drawn.npy", "condition=1", output="z.npy")[:, :2]
    np.testing.assert_allclose(z, model.transform(drawn, condition=1))
    np.save("whole.npy", np.insert(drawn, 1, 1, axis=1))
    np.testing.assert_allclose(predict(folder, "task=embed", "input=whole.npy")[["z1", "z2"]], z, atol=1e-6)
    decoded = predict(folder, "task=decode", "input=z.npy", "condition=1", output="decoded.npy")
    np.testing.assert_allclose(decoded, model.inverse_transform(z, 1))


def test_a_pictures_subfolder_is_its_label(run, predict, tmp_path):
    for j, name in enumerate(["01", "02"] * 6):
        (tmp_path / "pictures" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 20 * j).save(f"pictures/{name}/{j}.png")
    folder, _ = run(
        "data=image_folder", "data.root=pictures", "data.size=4", "data.condition=label", *SMALL, "report=false"
    )
    assert predict(folder, "task=score", "input=pictures")["label"].tolist() == [1] * 6 + [2] * 6
    (tmp_path / "pictures/new").mkdir()
    Image.new("L", (4, 4)).save("pictures/new/0.png")
    with pytest.raises(InputError, match="'new' is a category that the model has not seen"):
        predict(folder, "task=reconstruct", "input=pictures", "condition=02", output="redrawn.npy")


def test_labels_clusters_and_holes_of_images(run, predict):
    folder, metrics = run(*SMALL, "data.condition=label", "model.prior=stick_breaking")
    model, images = load(folder / "model.ckpt"), load_digits().images[:5] / 16
    assert {"conditions", "samples_by_condition", "clusters", "samples_by_cluster"} <= pictures_of(folder)
    assert len(pd.read_csv(folder / "results/assignments.csv")) == 1797 and metrics["n_clusters"] == model.n_clusters_
    np.save("images.npy", images)
    found = predict(folder, "task=cluster", "input=images.npy", "condition=3")
    assert found["cluster"].tolist() == model.predict(images, 3).tolist()
    drawn = predict(folder, "task=sample", "condition=3", "cluster=0", "n=4", output="drawn.npy")
    np.testing.assert_array_equal(drawn, model.sample(4, 0, condition=3, cluster=0))

    hole = np.zeros((8, 8), bool)
    hole[2:5, 3:6] = True
    Image.fromarray(hole).save("hole.png"), np.save("hole.npy", hole)
    expected = model.impute(np.where(hole, np.nan, images.astype("float32"))[:, None], True, condition=3)
    for mask in ("hole.png", "hole.npy"):
        filled = predict(folder, "task=impute", "input=images.npy", f"mask={mask}", "condition=3", output="filled.npy")
        np.testing.assert_array_equal((filled, np.load("filled_std.npy")), expected)
    with pytest.raises(InputError, match="have no holes"):
        predict(folder, "task=impute", "input=images.npy", "condition=3", output="filled.npy")


@pytest.mark.parametrize("name", ["counts.npz", "genes.mtx"])
def test_a_count_matrix_with_a_table_of_its_rows(run, predict, name, monkeypatch):
    monkeypatch.setattr(sparse, "_HELD_CELLS", 0)
    monkeypatch.setattr(sparse, "_BLOCK_CELLS", 500)
    counts = scipy.sparse.csr_array(np.random.default_rng(0).poisson(1.0, (150, 9)))
    scipy.sparse.save_npz("counts.npz", counts), scipy.io.mmwrite("genes.mtx", counts.T)
    cells = pd.DataFrame({"cell": [f"c{j}" for j in range(150)], "batch": ["a", "b", "c"] * 50})
    cells.to_csv("cells.csv", index=False)
    data = "data=table", f"data.path={name}", f"data.transpose={name == 'genes.mtx'}", "data.row_table=cells.csv"
    with pytest.raises(InputError, match="needs model=vae with model.likelihood=negative_binomial"):
        run(*data)
    folder, metrics = run(
        *data,
        *SMALL,
        "model.likelihood=poisson",
        "data.id=cell",
        "data.condition=batch",
        f"report={name == 'genes.mtx'}",
    )
    assert name == "counts.npz" or "counts" in pictures_of(folder)
    z = predict(folder, "task=embed", f"input={name}", "data.row_table=cells.csv")
    assert z[["cell", "batch"]].equals(cells) and metrics["val/rows_scored"] == 15
    np.testing.assert_allclose(
        z[["z1", "z2"]], load(folder / "model.ckpt").transform(counts, condition=cells["batch"]), atol=1e-6
    )
    assert predict(folder, "task=impute", f"input={name}", "data.row_table=cells.csv").shape == (150, 11)


@pytest.mark.parametrize("name", ["pca", "fa", "bayesian_pca", "kalman"])
def test_every_model_with_a_latent_space_decodes(run, predict, name):
    folder, _ = run(f"model={name}", "report=false", "model.max_iter=2")
    model = load(folder / "model.ckpt")
    np.save("z.npy", z := np.random.default_rng(0).normal(size=(4, model.n_components_)))
    np.testing.assert_allclose(predict(folder, "task=decode", "input=z.npy"), model.inverse_transform(z))
    pd.DataFrame({"z1": [0.5, None], "other": 1}).to_csv("z.csv", index=False)
    with pytest.raises(InputError, match="has no column 'z2'|row 3, column 'z1' is missing"):
        predict(folder, "task=decode", "input=z.csv")
