import contextlib
import logging
import random
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from torch import nn

from lvm_lightning.core.training import checkpoints, save_last
from lvm_lightning.core.training.cuda_graph import GraphedStep
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.plateau import is_collapse
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.data.images import digits
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.models import VAEModule


@pytest.fixture(scope="module")
def splits():
    return digits(VAEModule.needs, test_fraction=0.7)


def fitted(splits, options=None, **settings):
    module = VAEModule(
        **{"hidden": [16], "latent_dim": 3, "lr": 0.05, "patience": 6, "likelihood": "bernoulli"} | (options or {})
    )
    fit(module, splits, **{"seed": 0, "batch_size": 100} | settings)
    return module


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first.history == second.history and first.converged == second.converged


def test_a_seed_repeats_exactly_and_another_does_not(splits):
    first = fitted(splits, max_epochs=2)
    assert_same(first, fitted(splits, max_epochs=2))
    assert first.history != fitted(splits, max_epochs=2, seed=1).history


def test_a_fit_prints_nothing_and_leaves_global_state(splits, tmp_path, monkeypatch, capfd, recwarn):
    def state():
        level = logging.getLogger("lightning.pytorch").level
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(), level

    monkeypatch.chdir(tmp_path)
    before = state()
    fitted(splits, max_epochs=1, seed=None)
    assert state() == before
    assert capfd.readouterr() == ("", "") and not list(recwarn) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("curve", "since_best", "expected"),
    [
        ([-30, -20, -15, -14, -14.5], 2, False),
        ([-30, -20, -15, -26, -25], 2, True),
        ([-3.0, -3.1, -3.4], 2, False),  # noise, with nothing to learn
        ([680, 1500, -6e4, -4e8, -4e8], 1, True),  # the validation rows chose a collapsed epoch
        ([], 0, False),
    ],
)
def test_a_collapse_is_told_from_noise(curve, since_best, expected):
    assert is_collapse(curve, since_best) == expected


class Collapse(lightning.Callback):
    """After the third epoch it kills the decoder's units, as one step that is far too long can."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 3:
            module.decoder[0].bias.data.fill_(-1e4)
            module.decoder[-1].bias.data.fill_(30)


def test_a_fit_that_collapses_goes_back_and_ends_as_well_as_an_unbroken_one(splits):
    options = {"lr": 0.02, "activation": "relu"}
    unbroken, mended = (fitted(splits, options, callbacks=callbacks) for callbacks in ([], [Collapse()]))
    best, scores = max(unbroken.history["val/objective"]), mended.history["val/objective"]
    assert max(scores[:3]) < best - 1.5 and scores[3] < best - 100
    assert mended.converged and max(scores) > best - 0.75


def test_under_an_optimizer_of_ones_own_it_has_not_converged_and_says_why(splits):
    module = fitted(splits, {"lr": 0.02, "optimizer": partial(torch.optim.Adam, lr=0.02)}, callbacks=[Collapse()])
    assert not module.converged and any("collapsed after epoch 3" in note for note in module.notes)


def test_early_stopping_ends_with_the_best_weights(splits):
    module = fitted(splits)
    scores = module.history["val/objective"]
    assert module.converged and scores[-1] < max(scores)
    assert module.history["lr"][-1] <= 0.05 / 4
    assert module.objective(splits.parts["val"].rows)["objective"].item() == pytest.approx(max(scores))


@pytest.mark.parametrize(("stop", "end"), [(2, 5), (5, 5), (12, 1000), (1000, 1000)])
def test_resumed_equals_uninterrupted(splits, tmp_path, stop, end):
    options = {"warmup_epochs": 3, "prior": "vamp", "prior_components": 4}
    fitted(splits, options, max_epochs=stop, callbacks=[SaveLast(tmp_path / "last.ckpt")])
    resumed = fitted(splits, options, max_epochs=end, ckpt_path=tmp_path / "last.ckpt", seed=5)
    assert_same(resumed, fitted(splits, options, max_epochs=end))


def test_resuming_something_else_is_refused(splits, tmp_path):
    last = tmp_path / "last.ckpt"
    fitted(splits, max_epochs=2, callbacks=[SaveLast(last)]).save(tmp_path / "model.ckpt")
    with pytest.raises(InputError, match=r"resume it with model.latent_dim=3\."):
        fitted(splits, {"latent_dim": 4}, ckpt_path=last)
    with pytest.raises(InputError, match="resume from the run's last.ckpt"):
        fitted(splits, ckpt_path=tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="has run 2 epochs"):
        fitted(splits, max_epochs=1, ckpt_path=last)


class Poison(lightning.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.current_epoch == 2 and index == self.batch:
            module.decoder[0].weight.data.fill_(float("nan"))


@pytest.mark.parametrize("batch", [0, 3])
def test_nan_stops_the_fit_and_keeps_the_last_good_epoch(splits, tmp_path, batch):
    with pytest.raises(DivergedError, match="epoch 3.*learning rate"):
        fitted(splits, callbacks=[Poison(batch), SaveLast(tmp_path / "last.ckpt")])
    kept = VAEModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert len(kept.history["train/elbo"]) == 2 and kept.log_likelihood(splits.train.rows[:5]).isfinite().all()


def test_the_step_that_a_graph_replays_equals_lightnings_own(splits, monkeypatch):
    class Uncaptured:
        failure = "no device"

        def __init__(self, step, optimizer):
            self.step = step

        def __call__(self, batch):
            return self.step(batch)

    monkeypatch.setattr(VAEModule, "_backpropagation", lambda self: None)
    expected = fitted(splits, max_epochs=3)
    monkeypatch.setattr("lvm_lightning.core.training.steps.GraphedStep", Uncaptured)
    monkeypatch.setattr(VAEModule, "_can_capture", lambda self: True)
    module = fitted(splits, max_epochs=3)
    assert_same(module, expected)
    assert module.notes == ["The step ran without a CUDA graph: no device"]


@pytest.fixture
def graph_losses(monkeypatch):
    """The losses of the steps that were replayed."""
    losses, call = [], GraphedStep.__call__

    def noted(step, batch):
        replays, loss = step.replays, call(step, batch)
        losses.extend([loss] if step.replays > replays else [])
        return loss

    monkeypatch.setattr(GraphedStep, "__call__", noted)
    return losses


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"prior": "vamp", "importance_samples": 3, "warmup_epochs": 2}], ids=str)
def test_a_cuda_graph_trains_as_well_as_the_cpu(splits, options, graph_losses):
    module = fitted(splits, options, accelerator="cuda")
    assert len({loss.item() for loss in graph_losses}) > 20 and not module.notes
    assert -torch.stack(graph_losses[-6:]).mean().item() == pytest.approx(module.history["train/objective"][-1], abs=1)
    best = max(fitted(splits, options).history["val/objective"])
    assert max(module.history["val/objective"]) == pytest.approx(best, abs=0.7)
    rows = splits.train.rows
    torch.testing.assert_close(module.log_likelihood(rows).cpu(), module.cpu().log_likelihood(rows), atol=1e-3, rtol=0)


@pytest.mark.cuda
def test_a_users_network_runs_at_every_step(splits, graph_losses):
    class Counting(nn.Linear):
        def forward(self, z):
            calls.append(self.training)
            return super().forward(z)

    calls = []
    fitted(splits, {"decoder": Counting(3, 64)}, accelerator="cuda", max_epochs=10, batch_size=splits.train.size // 4)
    assert sum(calls) >= 40 and not graph_losses


def test_a_schedulers_milestones_wait_in_memory_as_they_were(splits, tmp_path):
    options = {"scheduler": partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[3], gamma=0.5)}
    fitted(splits, options, max_epochs=2, callbacks=[SaveLast(tmp_path / "last.ckpt")])
    resumed = fitted(splits, options, max_epochs=5, ckpt_path=tmp_path / "last.ckpt")
    assert resumed.history["lr"] == [0.05, 0.05, 0.05, 0.025, 0.025]


@pytest.mark.parametrize("ending", ["failure", "limit"])
def test_quick_epochs_wait_in_memory_and_are_written_as_they_were(splits, tmp_path, monkeypatch, ending):
    class Fail(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            on_disk.add(last.exists() and checkpoints.read(last)["epoch"])
            if (trainer.current_epoch, index, ending) == (3, 2, "failure"):
                raise ZeroDivisionError

    last, on_disk = tmp_path / "last.ckpt", set()
    monkeypatch.setattr(save_last, "_BETWEEN_WRITES", 1e6)
    with contextlib.suppress(ZeroDivisionError):
        fitted(splits, max_epochs=5 if ending == "failure" else 3, callbacks=[Fail(), SaveLast(last)])
    assert on_disk == {0} and checkpoints.read(last)["epoch"] == 2
    alike = {"max_epochs": 5, "callbacks": [lightning.Callback()]}
    assert_same(fitted(splits, ckpt_path=last, **alike), fitted(splits, **alike))
