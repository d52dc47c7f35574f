"""Models in a user's own file, and a user's own data modules."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lvm_lightning import load
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.models import GradientModule, PPCAModule, VAEModule
from lvm_lightning.training import datamodules
from lvm_lightning.training.evaluation import evaluate
from lvm_lightning.training.fit import fit

import own_code
from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

X = 3 + torch.randn(90, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64).cumsum(1)
GAPPY = X.masked_fill(torch.rand(90, 3, generator=torch.Generator().manual_seed(0)) < 0.2, torch.nan)


def splits(rows):
    return Splits("rows", Schema.of_tensor(rows), {"train": Part(rows)})


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(1, 3), activation(), nn.Linear(3, 1))


def test_an_em_model_reaches_its_maximum_in_batches_and_loads(tmp_path):
    fit(module := own_code.Diagonal(tol=1e-13), splits(GAPPY), batch_size=16)
    np.testing.assert_allclose(module.variance, np.nanvar(GAPPY, 0), rtol=1e-5)
    module.save(tmp_path / "own.ckpt")
    loaded = own_code.Diagonal.load_from_checkpoint(tmp_path / "own.ckpt")
    assert module.converged and loaded.tol == 1e-13 and loaded(GAPPY).equal(module.log_likelihood(GAPPY))


def test_a_subclass_keeps_its_arguments_and_is_not_loaded_as_its_base(tmp_path):
    path = tmp_path / "own.ckpt"
    fit(module := own_code.Penalized(np.float64(7), hidden=[4]), splits(X), max_epochs=1)
    assert module.history["train/objective"][0] < module.history["train/elbo"][0] - 0.01
    module.save(path)
    for loader in (load, VAEModule.load_from_checkpoint):
        with pytest.raises(InputError, match="named 'Penalized'.*its class's load_from_checkpoint"):
            loader(path)
    loaded = own_code.Penalized.load_from_checkpoint(path)
    assert (type(loaded), loaded.weight) == (own_code.Penalized, 7) and loaded(X).equal(module(X))
    with pytest.raises(InputError, match="fitted with weight=7"):
        own_code.Penalized.load_from_checkpoint(path, weight=1)


def test_a_subclass_may_start_from_its_bases_checkpoint(tmp_path):
    fit(base := VAEModule(hidden=[4]), splits(X), max_epochs=1)
    base.save(tmp_path / "base.ckpt")
    assert own_code.Penalized.load_from_checkpoint(tmp_path / "base.ckpt", weight=2)(X).equal(base(X))


def test_an_own_models_network_is_a_part_that_the_checkpoint_does_not_name(tmp_path):
    (trainer := own_trainer(max_epochs=2)).fit(module := own_code.Warped(network(), lr=0.01), DataLoader(X, 30))
    trainer.save_checkpoint(path := tmp_path / "own.ckpt")
    assert b"Sequential" not in path.read_bytes()
    loaded = own_code.Warped.load_from_checkpoint(path, network=network())
    assert loaded.lr == 0.01 and loaded.log_likelihood(X).equal(module.log_likelihood(X))
    with pytest.raises(InputError, match=r"pass network=\.\.\. again"):
        own_code.Warped.load_from_checkpoint(path)
    with pytest.raises(InputError, match="This network, a Sequential, is not the one"):
        own_code.Warped.load_from_checkpoint(path, network=network(nn.ReLU))


def test_an_own_model_gets_floats_and_is_told_of_gaps():
    images = torch.randint(256, (30, 1, 2, 2), dtype=torch.uint8)
    fit(module := own_code.Warped(network()), splits(images), max_epochs=1)
    torch.testing.assert_close(module.log_likelihood(images), module.log_likelihood(images / 255))
    with pytest.raises(DivergedError, match="The rows have gaps"):
        fit(own_code.Warped(network()), splits(GAPPY), max_epochs=1)


@pytest.mark.parametrize(
    ("result", "message"), [(lambda x: x, r"the shape \(16, 3\)"), (lambda x: {"loss": x}, "'objective'")]
)
def test_an_objective_of_the_wrong_form_is_refused(result, message):
    class Wrong(GradientModule):
        def build(self, shape):
            self.mean = nn.Parameter(torch.zeros(shape))

        def objective(self, x):
            return result(x - self.mean)

    with pytest.raises(InputError, match=message):
        fit(Wrong(), splits(X))


@pytest.mark.parametrize("form", ["tensor", "tuple", "dict"])
def test_a_data_module_is_split_once_and_its_hooks_apply_everywhere(form):
    source, module = own_code.Rows(form), VAEModule(hidden=[4], eval_samples=2)
    parts = datamodules.splits_of(source, module)
    fit(module, parts, seed=5, max_epochs=1)
    assert source.trained_on == set(parts.train.rows[:, 0].tolist()) and len(source.trained_on) == 140
    assert parts.fingerprint() == datamodules.splits_of(own_code.Rows(form), module).fingerprint()
    assert module.history["val/elbo"][0] == pytest.approx(module.elbo(parts.parts["val"].rows, 1).mean().item())


def test_a_large_data_module_is_scored_whole_from_a_sample_in_memory(monkeypatch):
    fit(whole := PPCAModule(latent_dim=1), held := datamodules.splits_of(own_code.Rows(), whole))
    monkeypatch.setattr(datamodules, "_HELD_CELLS", 60)
    monkeypatch.setattr(datamodules, "SAMPLE_ROWS", 0)
    fit(module := PPCAModule(latent_dim=1), streamed := datamodules.splits_of(own_code.Rows(), module))
    assert len(streamed.train) == len(streamed.train.labels) < 40 and streamed.train.size == 140
    assert evaluate(module, streamed).metrics == pytest.approx(evaluate(whole, held).metrics)
