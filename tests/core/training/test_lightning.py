"""A module does what Lightning's users expect of any other."""

from functools import partial

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from lvm_lightning import PPCA, models
from lvm_lightning.core.training.global_state import quiet_lightning
from lvm_lightning.errors import InputError
from lvm_lightning.models import AmortizedPPCAModule, VAEModule

from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

X = 1e6 + torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64).cumsum(1)


def fit(module, val=None, rows=X, ckpt_path=None, **options):
    trainer = own_trainer(**{"max_epochs": 3} | options)
    torch.manual_seed(0)
    with quiet_lightning():
        trainer.fit(module, DataLoader(rows, 15), val, ckpt_path=ckpt_path)
    return trainer


def small(**options):
    return VAEModule(**{"hidden": [8], "latent_dim": 2, "eval_samples": 4} | options)


@pytest.mark.parametrize(
    "kind",
    [optim.SGD, optim.RMSprop, optim.Adagrad, partial(optim.LBFGS, max_iter=1), partial(optim.SGD, momentum=0.5)],
)
@pytest.mark.parametrize("model", [small, AmortizedPPCAModule])
def test_any_optimizer_trains(kind, model):
    trainer = fit(module := model(optimizer=partial(kind, lr=0.01)), max_epochs=5)
    assert type(trainer.optimizers[0]) is getattr(kind, "func", kind)
    assert module.history["train/elbo"][-1] > module.history["train/elbo"][0]


def test_a_schedule_takes_the_place_of_the_halving():
    fit(module := small(scheduler=partial(optim.lr_scheduler.ExponentialLR, gamma=0.9), lr=0.01))
    assert module.history["lr"] == pytest.approx([0.01, 0.009, 0.0081])
    trainer = fit(small(scheduler=partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)))
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 12


def test_one_cycle_without_a_length_spans_the_fit_and_resumes(tmp_path):
    cycle = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1)
    fit(counted := small(scheduler=partial(cycle, total_steps=12)))
    trainer = fit(
        whole := small(scheduler=cycle),
        callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)],
        enable_checkpointing=True,
    )
    assert trainer.lr_scheduler_configs[0].scheduler.total_steps == 12 and whole.history["lr"] == counted.history["lr"]
    fit(resumed := small(scheduler=cycle), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert resumed.history == whole.history
    with pytest.raises(InputError, match="set max_steps"):
        fit(small(scheduler=cycle), max_epochs=-1)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_schedule_on_a_plateau_knows_which_way_is_better(mode):
    scheduler = partial(optim.lr_scheduler.ReduceLROnPlateau, mode=mode, patience=0, threshold=0)
    trainer = fit(module := small(scheduler=scheduler), DataLoader(X, 60))
    best = trainer.lr_scheduler_configs[0].scheduler.best
    assert best == pytest.approx(max(module.history["val/objective"]) * (-1 if mode == "min" else 1))


def test_a_fit_with_an_optimizer_and_a_schedule_resumes_and_refuses_others(tmp_path):
    own = {"optimizer": partial(optim.RMSprop, lr=0.01), "scheduler": partial(optim.lr_scheduler.StepLR, step_size=3)}
    fit(small(**own), max_epochs=2).save_checkpoint(path := tmp_path / "last.ckpt")
    fit(resumed := small(**own), max_epochs=5, ckpt_path=path), fit(whole := small(**own), max_epochs=5)
    assert resumed.history == whole.history and VAEModule.load_from_checkpoint(path).schema == whole.schema
    slower = partial(optim.lr_scheduler.StepLR, step_size=4)
    for other in ({}, own | {"optimizer": partial(optim.RMSprop, lr=0.02)}, own | {"scheduler": slower}):
        with pytest.raises(InputError, match=r"trained by RMSprop\(lr=0.01.*with StepLR"):
            fit(small(**other), ckpt_path=path)


def test_what_is_no_optimizer_and_a_rate_that_it_would_not_use_are_refused():
    with pytest.raises(InputError, match="gave a list"):
        fit(small(optimizer=list))
    with pytest.raises(InputError, match="lr=0.5 applies only without your own optimizer"):
        PPCA(1, inference="amortized", optimizer=optim.SGD, lr=0.5, max_epochs=1).fit(X)


class Weights(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *others):
        self.seen.append(next(module.decoder.parameters()).detach().clone())


@pytest.mark.parametrize("val", [None, DataLoader(X, 60)], ids=["alone", "validated"])
@pytest.mark.parametrize("model", [small, AmortizedPPCAModule, lambda: small(decoder=nn.Linear(2, 3))])
def test_a_fit_with_weight_averaging_ends_with_the_average(model, val, tmp_path):
    weights, saver = Weights(), ModelCheckpoint(tmp_path)
    fit(module := model(), val, callbacks=[EMAWeightAveraging(decay=0.8), weights, saver], enable_checkpointing=True)
    average = weights.seen[0]
    for weight in weights.seen[1:]:
        average = 0.8 * average + 0.2 * weight
    torch.testing.assert_close(next(module.decoder.parameters()), average)
    parts = {name: nn.Linear(2, 3) for name in module._own_parts()}
    loaded = type(module).load_from_checkpoint(saver.best_model_path, **parts)
    torch.testing.assert_close(loaded.log_likelihood(X), module.log_likelihood(X))


@pytest.mark.parametrize(
    ("options", "epochs", "checks"),
    [({}, 7, 7), ({"val_check_interval": 1}, 7, 7), ({"check_val_every_n_epoch": 3}, 9, 3)],
)
def test_patience_counts_epochs_however_often_the_trainer_validates(options, epochs, checks):
    """So low a rate makes no progress after the first check."""
    fit(module := small(lr=1e-9, patience=6, parameter_uncertainty=False), DataLoader(X, 60), max_epochs=50, **options)
    assert module.converged and (len(module.history["lr"]), len(module.history["val/elbo"])) == (epochs, checks)


@pytest.mark.parametrize("how", ["frozen", "eval"])
def test_a_pretrained_networks_statistics_stay(how):
    body, head = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)), nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    body.requires_grad_(False) if how == "frozen" else body.eval()
    module = small(encoder=nn.Sequential(body, head))
    for _ in range(1 + (how == "frozen")):
        fit(module, DataLoader(X, 60))
    assert not body[1].running_mean.any() and head[1].running_mean.all()


def test_a_network_that_a_callback_releases_trains_at_the_rate_that_it_sets():
    class Release(BaseFinetuning):
        def freeze_before_training(self, module):
            module.encoder.requires_grad_(False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.encoder, optimizer, lr=1e-9)

    encoder = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    before = encoder[0].weight.detach().clone()
    fit(small(encoder=encoder), callbacks=[Release()])
    assert encoder[1].num_batches_tracked == 8 and (encoder[0].weight - before).abs().max() < 1e-6


@pytest.mark.parametrize("model", [small, partial(models.PPCAModule, latent_dim=2)])
def test_a_users_logger_gets_the_hyperparameters_and_curves_and_callbacks_can_monitor(model, tmp_path):
    logger, key = CSVLogger(tmp_path, "", ""), "train/elbo" if model is small else "train/log_likelihood"
    stopper = EarlyStopping(key, mode="max", stopping_threshold=-1e9)
    assert fit(model(), logger=logger, callbacks=[stopper]).current_epoch == 1
    assert yaml.safe_load((tmp_path / "hparams.yaml").read_text())["latent_dim"] == 2
    assert key in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize("model", [small, AmortizedPPCAModule])
def test_a_float64_fit_reloads_as_float64(model, tmp_path):
    fit(module := model(), precision="64-true")
    module.save(tmp_path / "model.ckpt")
    loaded = type(module).load_from_checkpoint(tmp_path / "model.ckpt")
    assert loaded.dtype == torch.float64 and loaded.elbo(X).equal(module.elbo(X))


@pytest.mark.parametrize(("model", "score"), [(small, "elbo"), (models.PPCAModule, "log_likelihood")])
def test_several_loaders_are_scored_apart(model, score):
    loaders = [DataLoader(X[:20], 7), DataLoader(X[20:] + 3, 7)]
    trainer = fit(module := model(), loaders)
    assert trainer.callback_metrics[f"val/{score}"] > trainer.callback_metrics[f"val/{score}/dataloader_idx_1"]
    for run, key in ((trainer.validate, f"val/{score}"), (trainer.test, "test/log_likelihood")):
        both = {k: v for scores in run(module, loaders, verbose=False) for k, v in scores.items()}
        alone = [run(module, loader, verbose=False)[0][key] for loader in loaders]
        assert [both[key], both[f"{key}/dataloader_idx_1"]] == pytest.approx(alone)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (VAEModule, lambda m: m.embed(X)[0]),
        (models.FactorAnalysisModule, lambda m: m.embed(X)[0]),
        (models.StateSpaceModule, lambda m: m.embed(X)[0]),
        (models.DPMixtureModule, lambda m: m.cluster_probabilities(X)),
        (models.KDEModule, lambda m: m.log_likelihood(X)),
        (models.BayesianLinearModule, lambda m: m.predict(X)[0]),
        (models.KNNModule, lambda m: m.predict_log_proba(X).exp()),
    ],
)
def test_predict_and_forward_give_the_main_answer(kind, answer):
    trainer = fit(module := kind(), rows=[{"x": x, "label": j % 2} for j, x in enumerate(X)], max_epochs=1)
    torch.testing.assert_close(module(X), answer(module))
    for rows in (X, TensorDataset(X, torch.full((60,), torch.nan))):
        torch.testing.assert_close(torch.cat(trainer.predict(module, DataLoader(rows, 60))), answer(module))


def test_a_batch_whose_rows_are_unclear_is_refused():
    with pytest.raises(InputError, match=r"\['left', 'right'\]; call the one that holds the rows 'x'"):
        fit(small(), rows=[{"left": x, "right": x} for x in X])


def test_a_fitted_model_trains_on_inside_a_larger_one():
    class Larger(lightning.LightningModule):
        def __init__(self, vae):
            super().__init__()
            self.vae, self.head = vae.train(), nn.Linear(2, 1)

        def training_step(self, x):
            return self.head(self.vae.posterior(x).rsample()).square().mean() - self.vae.elbo(x).mean()

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), 0.01)

    fit(vae := small(eval_samples=100), DataLoader(X, 60), max_epochs=1)
    before = vae.elbo(X).mean()
    fit(Larger(vae), max_epochs=10)
    assert vae.eval().elbo(X).mean() > before + 1
