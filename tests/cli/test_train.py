import inspect
import json
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch
from statsmodels.datasets import co2
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lvm_lightning.cli.hydra_app import CONFIGS
from lvm_lightning.data.images import digits
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.models import VAEModule

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.py"
QUICK = ("model=vae", "trainer.max_epochs=2", "model.eval_samples=4", "model.hidden=[16]")


@pytest.fixture(scope="module")
def finished(run):
    return run(*QUICK)


def test_the_checkpoint_alone_reproduces_the_metrics(finished):
    folder, metrics = finished
    module = VAEModule.load_from_checkpoint(folder / "model.ckpt")
    test = digits(module.needs).parts["test"].rows
    assert module.log_likelihood(test).mean().item() == pytest.approx(metrics["test/log_likelihood"])
    assert metrics["test/log_likelihood"] > metrics["test/elbo"]
    assert (metrics["log_likelihood_kind"], metrics["converged"]) == ("importance estimate", False)


def test_tensorboard_has_curves_pictures_projector_and_hparams(finished):
    folder, metrics = finished
    events = EventAccumulator(str(folder)).Reload()
    assert len(events.Scalars("val/elbo")) == len(events.Scalars("train/elbo")) == 2
    assert {"reconstructions", "samples", "traversals"} <= set(events.Tags()["images"])
    assert events.Scalars("final/test/log_likelihood")[0].value == pytest.approx(metrics["test/log_likelihood"])
    assert "hp_metric" not in events.Tags()["scalars"]
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(start).hparams
    assert hparams["model.eval_samples"].number_value == 4 and hparams[min(hparams)].string_value == "vae"
    assert events.Scalars(min(events.Tags()["scalars"]))[0].value == pytest.approx(metrics["test/log_likelihood"])
    points, labels = (next(folder.rglob(file)).read_text().splitlines() for file in ("tensors.tsv", "metadata.tsv"))
    assert len(points) == len(labels) - 1 == 1797 and labels[0] == "label\tpart"


def test_a_resumed_run_gives_the_uninterrupted_runs_metrics(run, finished):
    _, resumed = run(*QUICK, "trainer.max_epochs=3", "report=false", f"ckpt_path={finished[0]}/last.ckpt")
    _, whole = run(*QUICK, "trainer.max_epochs=3", "report=false")
    assert resumed | {"fit_seconds": 0} == whole | {"fit_seconds": 0}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.latent_dim=two", "model.latent_dim cannot be 'two'"),
        ("+model.depth=2", "model.depth is not an option"),
        ("+lr=0.1", "did you mean model.lr"),
        ("data.test_fraction=20", "data.test_fraction cannot be 20"),
        ("data=image_folder", "data.root must be given"),
        ("data.batch_size=0", "batch_size cannot be 0"),
        ("+trainer.epochs=3", "unexpected keyword argument 'epochs'"),
        ("trainer.precision=17", "Precision 17 is invalid"),
        ("trainer.precision=bf16-true", "precision=bf16-true would round"),
        ("+trainer.logger=false", "trainer.logger cannot be set"),
        ("+trainer.seed=1", "trainer.seed cannot be set"),
        ("+trainer.strategy=fsdp", "strategy=fsdp is not supported"),
        ("ckpt_path=nowhere.ckpt", "no checkpoint file at nowhere.ckpt"),
        ("seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
    ],
)
def test_mistakes_are_named(run, override, message):
    with pytest.raises(InputError, match=message):
        run(*QUICK, override)


@pytest.mark.parametrize("option", ["gradient_clip_val", "accumulate_grad_batches"])
def test_an_exact_model_refuses_the_options_of_gradient_descent(run, option):
    with pytest.raises(InputError, match=f"fa takes no steps of gradient descent.*{option}"):
        run("model=fa", f"+trainer.{option}=2")


def test_divergence_names_its_likely_cause(run):
    with pytest.raises(DivergedError, match="learning rate.*nothing was saved"):
        run(*QUICK, "model.lr=1e30")


@pytest.mark.parametrize("name", [path.stem for path in Path(CONFIGS, "model").glob("*.yaml")])
def test_a_config_lists_its_modules_options_and_defaults(configure, name):
    options = configure("train", f"model={name}")["model"]
    parameters = inspect.signature(hydra.utils.get_class(options.pop("_target_"))).parameters
    assert options == {key: p.default for key, p in parameters.items()}


def test_the_fashion_preset_follows_the_learning_rate_and_the_batch_size(run):
    small = "data=digits", "trainer.max_epochs=1", "model.eval_samples=2", "model.latent_dim=3", "report=false"
    folder, metrics = run("experiment=fashion_mnist", *small, "model.lr=0.004", "data.batch_size=500")
    assert metrics["test/log_likelihood"] > -64
    stored = torch.load(folder / "last.ckpt")
    assert stored["lr_schedulers"][0]["total_steps"] == stored["global_step"]
    assert stored["optimizer_states"][0]["param_groups"][0]["max_lr"] == 0.004


def test_the_co2_preset_predicts_the_weeks_that_it_has_not_seen(run, tmp_path):
    co2.load().data.dropna().iloc[::8].to_csv(tmp_path / "co2.csv", index_label="date")
    _, metrics = run("experiment=co2", f"data.path={tmp_path}/co2.csv", "data.test_fraction=0.2", "report=false")
    assert metrics["test/rmse"] < 0.7  # ppm; the season alone swings by 6


def test_a_sweep_goes_on_past_a_mistake_without_noise(command, tmp_path):
    result = command("train", tmp_path, "-m", *QUICK, "model.latent_dim=2,0,8")
    assert result.returncode == 1 and "model.latent_dim cannot be 0" in result.stderr
    for noise in ("Traceback", "HYDRA_FULL_ERROR", "Warning", "GPU available", "Tip"):
        assert noise not in result.stdout + result.stderr
    runs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("multirun/*/*/*/metrics.json"))]
    assert [sum(key.startswith("kl/") for key in metrics) for metrics in runs] == [2, 8]
    assert result.stdout.count("tensorboard --logdir multirun") == 2


@pytest.mark.parametrize("override", ["model.latent=3", "model=nothing", "data=image_folder"])
def test_a_wrong_key_exits_without_a_traceback(command, tmp_path, override):
    result = command("train", tmp_path, override)
    assert result.returncode == 1 and override.split("=")[-1 if "nothing" in override else 0] in result.stderr
    assert "Traceback" not in result.stderr and "HYDRA_FULL_ERROR" not in result.stderr


def test_help_imports_no_torch(tmp_path):
    result = subprocess.run([sys.executable, "-X", "importtime", SCRIPT, "--help"], capture_output=True, text=True)
    assert "latent_dim" in result.stdout and "hydra" in result.stderr and "torch" not in result.stderr
