"""Each callback that Lightning ships has its effect on a gradient model."""

import datetime

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as shipped
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader

from lvm_lightning.core.training.global_state import quiet_lightning
from lvm_lightning.errors import InputError
from lvm_lightning.models import AmortizedPPCAModule, PPCAModule, VAEModule

import own_code
from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).cumsum(1)
EFFECTS = {}


def effect_of(*names):
    return lambda check: EFFECTS.update(dict.fromkeys(names, check))


def small(kind=VAEModule, **options):
    return kind(**{"hidden": [8], "latent_dim": 2, "eval_samples": 2, "parameter_uncertainty": False} | options)


def fit(module, *callbacks, data=None, **options):
    trainer = own_trainer(callbacks=list(callbacks), **{"max_epochs": 3, "num_sanity_val_steps": 0} | options)
    torch.manual_seed(0)
    with quiet_lightning():
        trainer.fit(module, *data or (DataLoader(X, 15), DataLoader(X + 5, 60)))
    return trainer


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def noting(hook, seen, read=flat):
    return shipped.LambdaCallback(**{hook: lambda trainer, module, *others: seen.append(read(module))})


class Memory(Logger):
    name, version = "", 0

    def __init__(self):
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.values.setdefault(key, []).append(value)

    def log_hyperparams(self, *args, **kwargs):
        pass


@effect_of("Callback", "LambdaCallback")
def _(kind, **fixtures):
    losses = []
    hook = shipped.LambdaCallback(on_train_batch_end=lambda _, __, outputs, *batch: losses.append(outputs["loss"]))
    fit(module := small(), hook)
    assert -torch.stack(losses[-4:]).mean().item() == pytest.approx(module.history["train/objective"][-1])


@effect_of("StochasticWeightAveraging")
def _(kind, **fixtures):
    """The first epoch has the best validation score, and patience would end the fit in the second."""
    for module in small(patience=1, lr=0.1), AmortizedPPCAModule(latent_dim=1, patience=1):
        starts = []
        fit(module, kind(0.02, 3, annealing_epochs=1), noting("on_train_epoch_start", starts), max_epochs=6)
        torch.testing.assert_close(flat(module), torch.stack(starts[2:6]).mean(0))
        assert module.history["lr"][-1] == pytest.approx(0.02)
    torch.testing.assert_close(module.gaussian.mean.float(), module.decoder.bias)


@effect_of("WeightAveraging", "EMAWeightAveraging")
def _(kind, **fixtures):
    steps, is_plain = [], kind is shipped.WeightAveraging
    fit(module := small(patience=None), kind() if is_plain else kind(decay=0.5), noting("on_train_batch_end", steps))
    shares = torch.full((12,), 1 / 12) if is_plain else 0.5 ** torch.tensor([11, *range(11, 0, -1)])
    torch.testing.assert_close(flat(module), shares @ torch.stack(steps))


@effect_of("ModelPruning")
def _(kind, tmp_path, **fixtures):
    for is_permanent in True, False:
        pruning = kind("l1_unstructured", parameter_names=["weight"], amount=0.5, make_pruning_permanent=is_permanent)
        saver = shipped.ModelCheckpoint(tmp_path / str(is_permanent))
        fit(module := small(patience=1, lr=0.1), pruning, saver, enable_checkpointing=True)
        module.save(tmp_path / "model.ckpt")
        for path in tmp_path / "model.ckpt", saver.best_model_path:
            loaded = VAEModule.load_from_checkpoint(path)
            weights = torch.cat([weight.flatten() for weight in loaded.parameters() if weight.ndim == 2])
            assert (weights == 0).double().mean().item() == pytest.approx(7 / 8)
            torch.testing.assert_close(loaded.log_likelihood(X), module.log_likelihood(X))


@effect_of("BaseFinetuning")
def _(kind, **fixtures):
    seen = []
    fit(small(), own_code.Release(), noting("on_train_epoch_start", seen, lambda module: flat(module.encoder)))
    assert seen[0].equal(seen[1]) and not seen[1].equal(seen[2])


@effect_of("BackboneFinetuning")
def _(kind, **fixtures):
    class WithBackbone(VAEModule):
        backbone = property(lambda self: self.encoder)

    seen = []
    fit(small(WithBackbone), kind(1), noting("on_train_epoch_start", seen, lambda module: flat(module.encoder)))
    assert seen[0].equal(seen[1]) and not seen[1].equal(seen[2])


@effect_of("GradientAccumulationScheduler")
def _(kind, **fixtures):
    assert fit(small(), kind({1: 2, 2: 4})).global_step == 4 + 2 + 1


@effect_of("EarlyStopping")
def _(kind, **fixtures):
    fit(module := small(), kind("val/loss", min_delta=1e9, patience=1))
    assert len(module.history["lr"]) == 2


@effect_of("Timer")
def _(kind, **fixtures):
    assert fit(small(), kind(datetime.timedelta(0), "epoch")).current_epoch < 2


@effect_of("Checkpoint", "ModelCheckpoint")
def _(kind, tmp_path, **fixtures):
    saver = shipped.ModelCheckpoint(tmp_path, monitor="val/objective", mode="max")
    fit(module := small(lr=0.1), saver, enable_checkpointing=True)
    assert saver.best_model_score.item() == pytest.approx(max(module.history["val/objective"]))
    assert flat(VAEModule.load_from_checkpoint(saver.best_model_path)).equal(flat(module))


@effect_of("OnExceptionCheckpoint")
def _(kind, tmp_path, **fixtures):
    failure = shipped.LambdaCallback(on_train_epoch_start=lambda trainer, _: 1 / (trainer.current_epoch - 2))
    with pytest.raises(ZeroDivisionError):
        fit(module := small(), kind(tmp_path), failure, enable_checkpointing=True, default_root_dir=tmp_path)
    assert flat(VAEModule.load_from_checkpoint(tmp_path / "on_exception.ckpt")).equal(flat(module))


@effect_of("LearningRateMonitor")
def _(kind, **fixtures):
    fit(small(lr=1e-9, patience=3), kind("epoch"), logger=(logger := Memory()))
    assert logger.values["lr-Adam"] == [1e-9, 1e-9, 5e-10]


@effect_of("DeviceStatsMonitor")
def _(kind, **fixtures):
    fit(small(), kind(), logger=(logger := Memory()), log_every_n_steps=1)
    assert len(logger.values["DeviceStatsMonitor.on_train_batch_end/cpu_percent"]) == 12


@effect_of("ThroughputMonitor")
def _(kind, **fixtures):
    fit(small(), kind(batch_size_fn=len), logger=(logger := Memory()), log_every_n_steps=1, max_epochs=1)
    assert logger.values["train/samples"] == [15, 30, 45, 60]


@effect_of("ModelSummary", "RichModelSummary")
def _(kind, monkeypatch, **fixtures):
    counts = []
    monkeypatch.setattr(kind, "summarize", staticmethod(lambda table, total, *others, **named: counts.append(total)))
    fit(module := small(), kind(), enable_model_summary=True)
    assert counts == [len(flat(module))]


@effect_of("ProgressBar", "TQDMProgressBar", "RichProgressBar")
def _(kind, capsys, **fixtures):
    fit(
        module := small(),
        shipped.TQDMProgressBar() if kind is shipped.ProgressBar else kind(),
        enable_progress_bar=True,
    )
    shown = capsys.readouterr().out
    assert "4/4" in shown and "Epoch 2" in shown and len(module.history["lr"]) == 3


@effect_of("BasePredictionWriter")
def _(kind, **fixtures):
    class Writer(kind):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            written.extend(predictions)

    written = []
    fit(module := small(), Writer("epoch")).predict(module, DataLoader(X, 25))
    torch.testing.assert_close(torch.cat(written), module(X))


@effect_of("SpikeDetection")
def _(kind, tmp_path, **fixtures):
    rows = torch.cat([X.repeat(4, 1), X[:15] + 20])
    detection = kind(window=5, warmup=5, atol=50, exclude_batches_path=tmp_path / "skipped.json")
    fit(module := small(), data=(DataLoader(X, 15),))
    with pytest.raises(RuntimeError, match="spike detected in batch 16"):
        fit(module, detection, data=(DataLoader(rows, 15),), max_epochs=1)


@effect_of("LearningRateFinder")
def _(kind, tmp_path, **fixtures):
    finder, starts = kind(1e-4, 1, num_training_steps=20, early_stop_threshold=None), []
    fit(module := small(), finder, noting("on_train_start", starts), default_root_dir=tmp_path, max_epochs=6)
    assert module.history["lr"] == [finder.optimal_lr.suggestion()] * 6 and module.lr == module.history["lr"][0]
    assert starts[-1].equal(starts[0]) and len(module.history["val/elbo"]) == 6


@effect_of("BatchSizeFinder")
def _(kind, tmp_path, **fixtures):
    class Rows(lightning.LightningDataModule):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(X, self.batch_size)

        val_dataloader = train_dataloader

    rows, starts = Rows(), []
    finder = kind(max_trials=3, init_val=2, margin=0)
    trainer = fit(module := small(), finder, noting("on_train_start", starts), data=(rows,), default_root_dir=tmp_path)
    assert rows.batch_size > 2 and trainer.num_training_batches == len(rows.train_dataloader())
    assert len(module.history["lr"]) == 3 and starts[0].equal(starts[-1])


@pytest.mark.parametrize("name", sorted(shipped.__all__))
def test_a_callback_has_its_effect(name, tmp_path, monkeypatch, capsys):
    EFFECTS[name](getattr(shipped, name), tmp_path=tmp_path, monkeypatch=monkeypatch, capsys=capsys)


@pytest.mark.parametrize(
    "callback",
    [shipped.EMAWeightAveraging(), shipped.StochasticWeightAveraging(0.1), shipped.ModelPruning("l1_unstructured")],
    ids=lambda callback: type(callback).__name__,
)
def test_a_model_without_gradient_steps_refuses_those_that_change_weights(callback):
    with pytest.raises(InputError, match=f"leave out {type(callback).__name__}"):
        fit(PPCAModule(latent_dim=1), callback)
