"""A Trainer's limits fall between batches, and an M-step needs a whole pass."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lvm_lightning.core.training.global_state import quiet_lightning
from lvm_lightning.errors import InputError
from lvm_lightning.models import DPMixtureModule, KDEModule, PPCAModule

from trainers import own_trainer

GENERATOR = np.random.default_rng(0)
ROWS = torch.tensor(GENERATOR.normal(size=(100, 1)) * [1, 2, 3] + GENERATOR.normal(size=(100, 3)))
ROWS[50:] += 9
WITH_GAPS = ROWS.where(torch.arange(300).view(100, 3) % 7 > 0, torch.nan)
MODULES = {"ppca": lambda: PPCAModule(latent_dim=1), "kde": KDEModule, "mixture": DPMixtureModule}


def fitted(name, rows, ckpt_path=None, validates=False, **options):
    """In five batches a pass."""
    torch.manual_seed(0)
    module, loader = MODULES[name](), DataLoader(rows, 20, generator=torch.Generator())
    with quiet_lightning():
        own_trainer(**{"max_epochs": 4} | options).fit(
            module, loader, loader if validates else None, ckpt_path=ckpt_path
        )
    return module


def assert_same(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), atol=0, rtol=0)
    assert (module.history, module.converged) == (other.history, other.converged)


def stop_at(step):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == step

    return [LambdaCallback(on_train_batch_end=stop)]


@pytest.mark.parametrize("name", MODULES)
def test_the_first_pass_is_finished_when_time_runs_out(name):
    assert_same(fitted(name, ROWS, max_time={"microseconds": 1}), fitted(name, ROWS, max_epochs=1))


@pytest.mark.parametrize(("step", "passes"), [(2, 1), (5, 1), (12, 2)])
def test_a_stop_leaves_the_fit_of_whole_passes(step, passes):
    assert_same(fitted("ppca", WITH_GAPS, callbacks=stop_at(step)), fitted("ppca", WITH_GAPS, max_epochs=passes))


def test_so_does_a_limit_of_steps():
    assert_same(fitted("ppca", WITH_GAPS, max_steps=12), fitted("ppca", WITH_GAPS, max_epochs=2))


@pytest.mark.parametrize("limit", [{"max_steps": 4}, {"limit_train_batches": 0}], ids=str)
def test_a_limit_that_leaves_no_pass_is_refused(limit):
    with pytest.raises(InputError, match="before one whole pass"):
        fitted("ppca", ROWS, **limit)


@pytest.mark.parametrize(("limit", "rows"), [({"fast_dev_run": True}, 20), ({"limit_train_batches": 2}, 40)])
def test_a_pass_over_fewer_batches_fits_their_rows(limit, rows):
    torch.testing.assert_close(fitted("ppca", ROWS, **limit).decode(ROWS.new_zeros(1, 1))[0], ROWS[:rows].mean(0))
    assert fitted("mixture", ROWS, **limit).count.sum().item() == pytest.approx(rows)


def test_validation_inside_the_first_pass_waits_for_parameters():
    assert_same(fitted("ppca", WITH_GAPS, validates=True, val_check_interval=2), fitted("ppca", WITH_GAPS))


def test_a_pass_that_a_checkpoint_falls_into_is_taken_again(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = fitted("ppca", WITH_GAPS, callbacks=[saver], enable_checkpointing=True)
    for step in (2, 12):
        assert_same(fitted("ppca", WITH_GAPS, tmp_path / f"step={step}.ckpt", max_epochs=5), whole)
    with pytest.raises(InputError, match="stopped at its start"):
        PPCAModule.load_from_checkpoint(tmp_path / "step=2.ckpt")
