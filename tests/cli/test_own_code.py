"""A user's own parts, models, data, loggers and callbacks, by `_target_`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lvm_lightning import load
from lvm_lightning.cli.assembly import fitted_model
from lvm_lightning.data.images import digits
from lvm_lightning.data.schema import Needs
from lvm_lightning.errors import InputError
from lvm_lightning.runs import watch
from lvm_lightning.runs.ranking import compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = "model.hidden=[8]", "model.latent_dim=2", "model.eval_samples=4", "trainer.max_epochs=2"
QUICK = (*SMALL, "data=iris", "report=false")
OWN_DATA = ("data._target_=own_code.Rows",)
NETWORK = "{_target_:torch.nn.Sequential,_args_:[{_target_:torch.nn.Linear,in_features:1,out_features:1}]}"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])


def test_parts_are_built_from_the_runs_seed_and_predict_needs_the_config(command, tmp_path):
    parts = "model.prior={_target_:own_code.Wide}", "+model.optimizer={_target_:torch.optim.SGD,lr:0.01}"
    parts += ("+model.scheduler._target_=torch.optim.lr_scheduler.StepLR", "+model.scheduler.step_size=1")
    done = command("train", tmp_path, "-m", *QUICK, *parts, "seed=0,0,1", "hydra.sweep.dir=runs")
    assert done.returncode == 0, done.stderr
    scores = [json.loads(path.read_text())["test/elbo"] for path in sorted(tmp_path.glob("runs/*/metrics.json"))]
    assert len(set(scores)) == 2

    sample = "checkpoint=runs/0/model.ckpt", "task=sample", "output=rows.csv"
    assert "config=<the run>/.hydra/config.yaml" in command("predict", tmp_path, *sample).stderr
    config = tmp_path / "runs/0/.hydra/config.yaml"
    assert command("predict", tmp_path, *sample, f"config={config}").returncode == 0
    assert pd.read_csv(tmp_path / "rows.csv").shape == (100, 4)
    config.write_text(config.read_text().replace("own_code.Wide", "own_code.Wide\n    std: 3"))
    assert "This prior, a Wide, is not the one" in command("predict", tmp_path, *sample, f"config={config}").stderr
    assert "gives no model" in command("predict", tmp_path, *sample, "config=rows.csv").stderr


def test_own_models_on_a_data_module_are_reported_and_ranked_beside_ours(run, configure, tmp_path):
    choices = {
        "ppca": ["model=ppca"],
        "Diagonal": ["model._target_=own_code.Diagonal"],
        "Warped": ["model._target_=own_code.Warped", f"+model.network={NETWORK}", "trainer.max_epochs=2"],
        "Penalized": ["model._target_=own_code.Penalized", *SMALL, "report=false"],
        "vae": ["model.prior={_target_:own_code.Wide}", *SMALL, "report=false"],
    }
    (tmp_path / "config.yaml").write_text(json.dumps(configure("train", *choices["Warped"])))
    for name, options in choices.items():
        (tmp_path / name).mkdir()
        run(*OWN_DATA, *options, folder=tmp_path / name)
    (ranking,) = compare([tmp_path]).rankings
    table = ranking.table.set_index("model")
    assert set(table.index) == set(choices) and table.loc["vae", "model.prior"] == "own_code.Wide"
    assert table["kind"]["Warped"] == "exact" and "Rows: 30 validation rows" in ranking.title
    assert all(title in (tmp_path / "Warped/report.html").read_text() for title in ("Latent space", "Training"))
    loaded = fitted_model(tmp_path / "config.yaml", tmp_path / "Warped/model.ckpt")
    assert loaded.lr == 1e-3  # its base's default, and not the one in the VAE's config


def test_a_model_that_predicts_takes_a_data_modules_targets(run):
    assert run("model=bayesian_linear", *OWN_DATA)[1]["test/rmse"] < 0.01


def test_loggers_and_callbacks_are_groups(run):
    stopper = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/elbo,mode:max,stopping_threshold:-1e9}"
    folder, _ = run(*QUICK, "logger=[tensorboard,csv]", "callbacks=[ema,every_epoch]", f"+callbacks.stop={stopper}")
    logged = pd.read_csv(folder / "csv/version_0/metrics.csv")
    assert logged[["val/elbo", "kl_weight", "final/test/log_likelihood"]].count().tolist() == [1, 1, 1]
    assert "model.name: vae" in (folder / "csv/version_0/hparams.yaml").read_text()
    assert len(list(folder.glob("checkpoints/*.ckpt"))) == 1 and list(folder.glob("events.*"))
    assert not list(run(*QUICK, "logger=none")[0].glob("events.*"))


def test_a_transform_augments_the_training_images_alone(run):
    inverted = "+data.transform={_target_:torchvision.transforms.v2.RandomInvert,p:1}"
    folder, metrics = run(*SMALL, "report=false", "model.lr=0.05", inverted)
    module, rows = load(folder / "model.ckpt").module_, digits(Needs()).parts["test"].rows
    assert module.log_likelihood(255 - rows).mean() > metrics["test/log_likelihood"]
    assert module.log_likelihood(rows).mean() == pytest.approx(metrics["test/log_likelihood"])
    with pytest.raises(InputError, match=r"shape \(1, 8, 8\)"):
        run(*SMALL, "+data.transform={_target_:torchvision.transforms.v2.CenterCrop,size:4}")
    with pytest.raises(InputError, match="data.transform augments images"):
        run(*QUICK, inverted)


def test_pictures_and_the_use_of_z_are_logged_as_the_epochs_go_and_change_nothing(run, monkeypatch):
    monkeypatch.setattr(watch, "_SHARE", np.inf)
    folder, metrics = run(*SMALL, "model.warmup_epochs=3")
    events = EventAccumulator(str(folder)).Reload()
    for tag in ("lr", "active_units", "kl/z2", "reconstructions", "samples"):
        logged = events.Images(tag) if tag in events.Tags()["images"] else events.Scalars(tag)
        assert [event.step for event in logged][:2] == [12, 24], tag
    assert [event.value for event in events.Scalars("kl_weight")] == [0.25, 0.5]
    assert metrics["test/elbo"] == run(*SMALL, "model.warmup_epochs=3", "report=false")[1]["test/elbo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["model.prior={_target_:nowhere.Prior}"], "model.prior._target_=nowhere.Prior cannot be imported"),
        (["model.prior={_target_:own_code.Wide,sd:1}"], "model.prior: .*'sd'"),
        (["~model", "+model={_target_:own_code.Wide}"], "must extend GradientModule or EMModule"),
        ([*OWN_DATA, "+data.rows=5"], "data: .*remove one with ~data"),
        (["~data", "+data={_target_:own_code.Wide}"], "must give a LightningDataModule"),
        (["model=kalman", *OWN_DATA], "use data=table"),
        (["+callbacks.mine._target_=own_code.Wide"], "callbacks.mine gives a Wide"),
        (["+logger.mine.name=x"], "logger.mine needs a _target_"),
    ],
)
def test_mistakes_are_named(run, options, message):
    with pytest.raises(InputError, match=message):
        run(*options)
