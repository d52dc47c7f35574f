"""Models in a user's own file, and a user's own data modules."""

from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lvm_lightning import load
from lvm_lightning.core.evaluation import evaluate
from lvm_lightning.core.reports.contents import sections
from lvm_lightning.core.training import datamodules
from lvm_lightning.core.training.fit import fit
from lvm_lightning.data.loaders import tensors_of
from lvm_lightning.data.schema import Schema
from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.models import GradientModule, PPCAModule, VAEModule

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


class Views(lightning.LightningDataModule):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def train_dataloader(self):
        return DataLoader(range(90), batch_size=30, collate_fn=lambda rows: self.form(X[rows], X[rows, :2].flip(1) + 1))

    test_dataloader = train_dataloader


FORMS = {
    "a pair of views, and labels": lambda a, b: ((a, b), torch.arange(len(a)) % 2),
    "named views": lambda a, b: {"left": a, "right": b},
    "an object": lambda a, b: SimpleNamespace(left=a, right=b),
    "text first": lambda a, b: (["row"] * len(a), a, b),
}


class TwoViews(GradientModule):
    whole_batches, latent_dim = True, 2

    def build(self, shape):
        self.mean = nn.Parameter(torch.zeros(shape[0] + 2))

    def objective(self, views):
        return self.log_likelihood(views)

    def embed(self, batch):
        return [view for view in tensors_of(batch) if view.ndim == 2][1]

    def log_likelihood(self, batch):
        return -(torch.cat([view for view in tensors_of(batch) if view.ndim == 2], 1) - self.mean).square().sum(1)


@pytest.mark.parametrize("form", FORMS)
def test_a_whole_batch_of_any_form_is_trained_on_scored_and_embedded_with_all_its_views(form):
    source, module, right = Views(FORMS[form]), TwoViews(), X[:, :2].flip(1) + 1
    fit(module, parts := datamodules.splits_of(source, module), max_epochs=1)
    expected = -(torch.cat([X, right], 1) - module.mean).square().sum(1).mean().item()
    assert module.mean.all() and evaluate(module, parts).metrics["test/log_likelihood"] == pytest.approx(expected)
    tested = own_trainer().test(module, source.test_dataloader(), verbose=False)[0]
    assert tested["test/log_likelihood"] == pytest.approx(expected)
    assert torch.cat(own_trainer().predict(module, source.test_dataloader())).equal(right)
    table = next(shown.table for shown in sections(module, parts) if shown.name == "embedding")
    np.testing.assert_array_equal(table[["z1", "z2"]], right.repeat(2, 1))


def test_whole_batches_of_tokens_stay_integers():
    class Tokens(GradientModule):
        whole_batches = True

        def build(self, shape):
            self.logits = nn.Embedding(5, 1)

        def objective(self, tokens):
            return self.logits(tokens).sum((1, 2))

    own_trainer(max_epochs=2).fit(module := Tokens(), DataLoader(torch.randint(5, (20, 3)), 10))
    assert module.history["train/objective"][1] > module.history["train/objective"][0]


@pytest.mark.parametrize("shape", [(5, 3), (1, 4, 4)], ids=["series", "pictures"])
def test_an_embedding_for_each_step_or_place_is_reported_flat(shape):
    class Stepwise(own_code.Spare):
        latent_dim = 2

        def embed(self, x):
            return x[..., :2]

        def decode(self, z):
            return z.repeat_interleave(2, -1)[..., : shape[-1]]

    rows, module = torch.rand(20, *shape), Stepwise()
    parts = datamodules.splits_of(
        lightning.LightningDataModule.from_datasets(TensorDataset(rows), batch_size=10), module
    )
    fit(module, parts, max_epochs=1)
    table = next(shown.table for shown in sections(module, parts) if shown.name == "embedding")
    np.testing.assert_allclose(np.sort(table.filter(like="z"), 0), np.sort(rows[..., :2].flatten(1), 0))


def test_a_method_that_cannot_take_the_condition_is_refused_and_the_remedy_works():
    class Mended(VAEModule):
        def objective(self, x, condition=None):
            return self.elbo(x, condition=condition)

    loader = DataLoader([{"x": x, "condition": j % 2} for j, x in enumerate(X)], 30)
    with pytest.raises(InputError, match=r"Define it as objective\(self, x, condition=None\), and pass condition="):
        own_trainer(max_epochs=1).fit(own_code.Penalized(hidden=[4]), loader)
    own_trainer(max_epochs=2).fit(module := Mended(hidden=[4]), loader)
    assert module.history["train/objective"][1] > module.history["train/objective"][0]
