"""What a user's own Trainer and DataLoader can get wrong."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lvm_lightning import load, models
from lvm_lightning.core.training import checkpoints
from lvm_lightning.core.training.global_state import quiet_lightning
from lvm_lightning.errors import InputError

from trainers import own_trainer

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64).cumsum(1)
CLASSES = torch.arange(60) % 3


def fit(module, data=X, ckpt_path=None, shuffle=None, **options):
    trainer = own_trainer(**{"max_epochs": 2} | options)
    with quiet_lightning():
        trainer.fit(module, DataLoader(data, 20, shuffle), ckpt_path=ckpt_path)
    return trainer


@pytest.fixture
def path(tmp_path):
    fit(models.PPCAModule(latent_dim=2)).save_checkpoint(tmp_path / "ppca.ckpt")
    return tmp_path / "ppca.ckpt"


def test_a_checkpoint_of_another_model_or_other_options_is_refused(path):
    with pytest.raises(InputError, match="another model; use it with model=ppca"):
        fit(models.FactorAnalysisModule(latent_dim=2), ckpt_path=path)
    with pytest.raises(InputError, match="other options; resume it with model.latent_dim=2"):
        fit(models.PPCAModule(latent_dim=1), ckpt_path=path)
    with pytest.raises(InputError, match="fitted with latent_dim=2; to change it, fit again"):
        load(path, latent_dim=1)
    assert load(path, latent_dim=2, max_iter=7).max_iter == 7


@pytest.mark.parametrize("fault", ["flipped", "foreign", "newer"])
def test_so_is_one_that_lightning_would_take(path, fault):
    checkpoint = checkpoints.read(path)
    if fault == "flipped":
        contents = bytearray(path.read_bytes())
        contents[contents.index(checkpoint["state_dict"]["gaussian.weight"].numpy().tobytes())] ^= 1
        path.write_bytes(contents)
    else:
        del checkpoint[checkpoints.KEY]
        checkpoints.write(checkpoint | ({checkpoints.KEY: {"format_version": 99}} if fault == "newer" else {}), path)
    with pytest.raises(InputError, match="upgrade" if fault == "newer" else "damaged or is not a checkpoint"):
        fit(models.PPCAModule(latent_dim=2), ckpt_path=path)


def test_the_last_checkpoint_of_a_converged_network_loads_with_its_best_weights(tmp_path):
    module, saver = (
        models.VAEModule(hidden=[4], lr=0.1, patience=2, parameter_uncertainty=False),
        ModelCheckpoint(tmp_path),
    )
    fit(module, X.float(), max_epochs=100, callbacks=[saver], enable_checkpointing=True)
    last = checkpoints.read(tmp_path / saver.best_model_path)["state_dict"]
    assert module.converged and not all(value.equal(last[key]) for key, value in module.state_dict().items())
    torch.testing.assert_close(load(saver.best_model_path).module_.state_dict(), module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("rest", [[torch.eye(3)[CLASSES]], [CLASSES, torch.ones(60)]], ids=["one-hot", "weights"])
def test_a_batch_with_more_than_one_target_a_row_is_refused(rest):
    with pytest.raises(InputError, match="one target for each row"):
        fit(models.KNNModule(), TensorDataset(X, *rest))


def test_a_class_that_training_never_saw_is_named():
    fit(module := models.KNNModule(), TensorDataset(X, CLASSES % 2))
    with pytest.raises(InputError, match="class 2, and the training rows had only 0 to 1"):
        module.log_likelihood(torch.column_stack([X, CLASSES]))


def test_whole_series_may_be_shuffled_and_steps_may_not():
    fit(module := models.StateSpaceModule(latent_dim=1, max_iter=2), X.view(3, 20, 3), shuffle=True)
    assert len(module.schema.timing.ends) == 3
    with pytest.raises(InputError, match="shuffle=False"):
        fit(models.StateSpaceModule(latent_dim=1), shuffle=True)


@pytest.mark.parametrize("kind", [models.PPCAModule, models.VAEModule])
def test_a_data_set_that_can_be_read_only_once_is_refused(kind):
    class Once(IterableDataset):
        rows = iter(X.float())

        def __iter__(self):
            return self.rows

    with pytest.raises(InputError, match="only once"):
        fit(kind(latent_dim=1), Once())


def test_a_module_that_is_not_fitted_says_so():
    with pytest.raises(AttributeError, match="fit it first"):
        models.PPCAModule().embed(X)
    with pytest.raises(InputError, match="use load_from_checkpoint"):
        models.PPCAModule().load_state_dict({"gaussian.mean": X[0]})


def test_save_knows_the_home_folder(path, tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda name: name.replace("~", str(tmp_path / "home")))
    monkeypatch.chdir(tmp_path)
    load(path).module_.save("~/model.ckpt")
    assert (tmp_path / "home/model.ckpt").is_file()
