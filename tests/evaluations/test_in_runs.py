"""Evaluations and logged metrics, from a run to its files and to a sweep's table."""

import json

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lvm_lightning as lvm
from lvm_lightning.errors import InputError
from lvm_lightning.runs.comparison import as_text, write_comparison
from lvm_lightning.runs.ranking import compare

from own_code import Counting

BRIEF = "model.hidden=[4]", "model.eval_samples=2", "report=false"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Two factors, of which each moves two columns. The label follows the first."""
    random = np.random.default_rng(0)
    u, v = random.uniform(-1, 1, (2, 400))
    frame = pd.DataFrame(np.column_stack([3 * u, 3 * u, v, v]) + random.normal(0, 0.02, (400, 4)), columns=[*"abcd"])
    frame = frame.assign(u=u, v=v, side=np.where(u + random.normal(0, 0.3, 400) > 0, "right", "left"))
    frame.to_csv(path := tmp_path_factory.mktemp("table") / "table.csv", index=False)
    return "data=table", f"data.path='{path}'", "data.factors=[u,v]", "data.label=side", "data.test_fraction=0.4"


def test_pca_is_probed_and_its_factors_are_found(run, table):
    folder, metrics = run("model=pca", "model.latent_dim=2", *table, "evaluate=[probe,disentanglement]")
    listed = pd.read_csv(folder / "results/embedding.csv")
    train, test = (listed[listed["part"] == part] for part in ("train", "test"))
    probe = make_pipeline(StandardScaler(), LogisticRegression()).fit(train[["z1", "z2"]], train["label"])
    assert metrics["test/probe_accuracy"] == pytest.approx(probe.score(test[["z1", "z2"]], test["label"]))
    assert metrics["test/mig"] > 0.55 and metrics["test/dci_disentanglement"] > 0.9
    assert lvm.load(folder / "model.ckpt").module_.schema.value_names == [*"abcd"]
    page = (folder / "report.html").read_text()
    assert "Labels read from the latent space" in page and "Known factors" in page


def test_labels_that_measure_something_get_a_regression(run, table):
    metrics = run(
        "model=pca", "model.latent_dim=2", *table, "data.factors=v", "data.label=u", "evaluate=probe", "report=false"
    )[1]
    assert metrics["test/probe_r2"] > 0.99


def test_a_narrow_kernel_density_is_caught_copying(run, table):
    folder, copies = run("model=kde", "model.bandwidth=0.001", *table, "evaluate=samples")
    blurred = run("model=ppca", "model.latent_dim=1", *table, "evaluate=samples", "report=false")[1]
    assert copies["test/sample_nearness"] > 0.99 and blurred["test/sample_nearness"] < 0.3
    assert blurred["test/sample_auc"] > 0.8 and "Samples beside real rows" in (folder / "report.html").read_text()


def test_gaps_do_not_give_real_rows_away(run, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(800, 3))
    pd.DataFrame(np.where(random.random(x.shape) < 0.3, np.nan, x), columns=[*"abc"]).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = "data=table", f"data.path='{tmp_path}/t.csv'", "data.test_fraction=0.5"
    metrics = run("model=ppca", "model.latent_dim=1", *data, "evaluate=samples", "report=false")[1]
    assert [metrics["test/sample_auc"], metrics["test/sample_nearness"]] == pytest.approx([0.5, 0.5], abs=0.07)


def test_a_users_function_is_an_evaluation(run):
    own = "+evaluate.spread._target_=own_code.latent_spread"
    folder, metrics = run("model=pca", "data=shapes", "data.count=200", "model.latent_dim=2", own)
    assert metrics["test/spread_rows"] == 40 and metrics["val/spread_rows"] == 20
    assert "Your own evaluation" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("wrong", "message", "remedy"),
    [
        (["data.test_fraction=null", "evaluate=probe"], "needs held-out rows", "data.test_fraction=0.2"),
        (["data.label=null", "evaluate=probe"], "name a column of them with data.label", "data.label=side"),
        (["data.factors=null", "evaluate=disentanglement"], "with data.factors", "data.factors=[u,v]"),
        (["evaluate=samples"], "can sample independent rows, which pca cannot", "evaluate=none"),
        (["data.stream=true"], "cannot serve data.factors", "data.stream=auto"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_the_fit(run, table, tmp_path, wrong, message, remedy):
    with pytest.raises(InputError, match=message):
        run("model=pca", *table, *wrong, folder=tmp_path)
    assert not (tmp_path / "model.ckpt").exists()
    run("model=pca", *table, *wrong, remedy, "report=false")


def test_a_data_module_gives_its_factors_in_its_batches(run):
    metrics = run(
        "model=pca", "model.latent_dim=2", "data._target_=own_code.Factored", "evaluate=disentanglement", "report=false"
    )[1]
    assert metrics["val/dci_disentanglement"] > 0.9


def test_a_logged_metric_has_the_value_of_the_epoch_that_is_kept(run):
    own = "+callbacks.counting._target_=own_code.Counting"
    folder, metrics = run(*BRIEF, "data=iris", "model.lr=0.2", "model.patience=2", own)
    curves = lvm.load(folder / "model.ckpt").module_.history
    best = int(np.argmax(curves["val/objective"]))
    assert metrics["mine/epoch"] == best < len(curves["lr"]) - 1 and metrics["mine/at_the_end"] == 7
    assert metrics["val/kl"] == pytest.approx(curves["val/kl"][best])
    assert json.loads((folder / "run.json").read_text())["added"] == ["mine/size", "mine/epoch", "mine/at_the_end"]
    assert EventAccumulator(str(folder)).Reload().Scalars("final/mine/epoch")[0].value == best


def test_a_model_that_takes_passes_keeps_its_callbacks_metrics_too():
    module = lvm.models.PPCAModule(latent_dim=2)
    trainer = lightning.Trainer(max_epochs=9, callbacks=[Counting()], logger=False, enable_checkpointing=False)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(30, 4), 30))
    assert module._logged.kept["mine/size"] == 2


def test_a_sweep_is_ranked_and_tuned_by_a_metric_that_only_a_callback_logs(command, tmp_path):
    line = "-m", "model=pca", "data=wine", "report=false", "+callbacks.counting._target_=own_code.Counting"
    done = command("train", tmp_path, *line, "model.latent_dim=3,1,2", "seed=0,1", "hydra.sweep.dir=grid")
    assert done.returncode == 0, done.stderr
    for flags, sizes in (([], [3, 2, 1]), (["--minimize"], [1, 2, 3])):
        assert (done := command("compare", tmp_path, "grid", "--metric", "mine/size", *flags)).returncode == 0, (
            done.stderr
        )
        table = pd.read_csv(tmp_path / "grid/comparison.csv")
        assert list(table["mine/size"]) == list(table["model.latent_dim"]) == sizes and set(table["seeds"]) == {2}
    assert "one of" in command("compare", tmp_path, "grid", "--metric", "mine/sise").stderr
    tuning = (
        "hydra/sweeper=gp",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.metric=mine/size",
        "hydra.sweeper.maximize=false",
    )
    assert (
        "Best mine/size of 3 trials: 2" in command("train", tmp_path, *line, *tuning, "model.latent_dim=4,2,3").stdout
    )


def test_seeds_give_a_mean_and_its_standard_error_beside_the_likelihood(run, tmp_path):
    data = "data=wine", "data.val_fraction=0.2", "data.test_fraction=0.3", "evaluate=probe"
    found = [
        run(*BRIEF, *data, "model.latent_dim=1", "trainer.max_epochs=1", f"seed={s}", folder=tmp_path / str(s))[1]
        for s in range(3)
    ]
    run("model=ppca", *data, "report=false", folder=tmp_path / "ppca")
    accuracy = pd.Series([metrics["test/probe_accuracy"] for metrics in found])
    for metric in (None, "test/probe_accuracy"):
        (ranking,) = (comparison := compare([tmp_path], metric)).rankings
        line = ranking.table.set_index("model").loc["vae"]
        assert [line["test/probe_accuracy"], line["test/probe_accuracy_se"]] == pytest.approx(
            [accuracy.mean(), accuracy.sem()]
        )
        assert f"{accuracy.mean():.3f} ± {accuracy.sem():.3f}" in as_text(comparison) and accuracy.sem() > 0
        assert {"log_likelihood", "test/log_likelihood"} & set(ranking.table)
        write_comparison(comparison, tmp_path)
    with pytest.raises(InputError, match="only beside --metric"):
        compare([tmp_path], minimize=True)
