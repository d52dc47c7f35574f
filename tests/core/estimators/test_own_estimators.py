"""An estimator from a user's module, and the verbs that follow from a module's methods."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris

import lvm_lightning as lvm
from lvm_lightning.core.training import progress
from lvm_lightning.errors import InputError

import own_code

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IRIS = load_iris(as_frame=True).data.set_axis(range(1000, 1150))


def test_a_users_module_becomes_an_estimator_that_clones_pickles_and_loads(tmp_path):
    kind = lvm.estimator_for(own_code.Penalized)
    model = clone(kind(latent_dim=2, hidden=[4], max_epochs=2, random_state=0)).fit(IRIS)
    assert type(model.module_) is own_code.Penalized and model.module_.hparams["hidden"] == [4]
    model.save(tmp_path / "model.ckpt")
    for again in (kind.load(tmp_path / "model.ckpt"), pickle.loads(pickle.dumps(model))):
        assert again.get_params()["latent_dim"] == 2
        np.testing.assert_array_equal(again.transform(IRIS), model.transform(IRIS))
    assert lvm.estimator_for("fa") is lvm.FactorAnalysis
    with pytest.raises(InputError, match="needs a class that extends"):
        lvm.estimator_for(torch.nn.Linear)


@pytest.mark.parametrize(
    "model", [lvm.PCA(2), lvm.FactorAnalysis(1), lvm.VAE(2, max_epochs=2, random_state=0)], ids=repr
)
def test_reconstruct_decodes_each_rows_latent_mean(model):
    rows = clone(model).fit(IRIS)
    expected = rows.inverse_transform(rows.transform(IRIS)).set_axis(IRIS.index)
    pd.testing.assert_frame_equal(rows.reconstruct(IRIS), expected, atol=1e-5)


def test_a_sample_without_noise_is_the_expected_picture():
    images = np.random.default_rng(0).normal(size=(50, 1, 2, 2))
    model = lvm.VAE(1, max_epochs=1, random_state=0).fit(images)
    torch.manual_seed(3)
    np.testing.assert_allclose(model.sample(4, 3, noise=False), model.inverse_transform(torch.randn(4, 1)), atol=1e-6)


@pytest.mark.parametrize("verbose", [False, True])
def test_a_long_estimate_of_scores_shows_its_progress_if_asked(verbose, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    lvm.VAE(max_epochs=1).fit(IRIS).set_params(verbose=verbose).score(IRIS)
    assert ("importance sampling" in (printed := capsys.readouterr().err) and "150/150" in printed) == verbose
