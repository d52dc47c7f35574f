"""Levels that only held-out rows have."""

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.models import VAEModule
from lvm_lightning.runs.record import read_scores

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
VAE = "model=vae", "model.hidden=[4]", "model.latent_dim=1", "model.eval_samples=2", "trainer.max_epochs=1"
DIVISION = Division(40, Needs(), Holdout(0.1, 0.2))
VAL, TEST = (np.flatnonzero(DIVISION.holds(part, 0, 40)) for part in ("val", "test"))


@pytest.fixture
def frame():
    noise = np.random.default_rng(0).normal(size=(40, 2))
    return pd.DataFrame({"a": noise[:, 0], "b": noise[:, 1] + np.tile([0, 3], 20), "site": ["north", "south"] * 20})


@pytest.fixture
def fit(run, tmp_path):
    def fit(frame, *overrides):
        frame.to_csv(tmp_path / "t.csv", index=False)
        folder = run("data=table", f"data.path={tmp_path}/t.csv", "report=false", "logger=none", *overrides)[0]
        return lvm.load(folder / "model.ckpt"), read_scores(folder)[1]

    return fit


def assert_is_average(module, position):
    size = len(module.schema.conditions[0].categories)
    expected = [0.0 if k in module.schema.conditions[0].unchosen else 0.5 for k in range(size)]
    assert module._coded(position, 1).tolist() == [expected] and module._coded(0, 1)[0, 0] == 1


def test_validation_leaves_each_level_a_training_row_and_the_test_rows_stay(frame, fit):
    frame.loc[VAL[0], "site"], frame.loc[TEST[0], "site"] = "west", "zenith"
    model, scores = fit(frame, *VAE, "data.condition=site", "data.val_fraction=0.1", "data.test_fraction=0.2")
    assert model.module_.schema.conditions[0].unchosen == (3,) and "zenith" not in str(model.module_.notes)
    np.testing.assert_allclose(scores["val"], model.score_samples(frame.loc[VAL[1:]]), rtol=1e-5)
    np.testing.assert_allclose(scores["test"], model.score_samples(frame.loc[TEST]), rtol=1e-5)


@pytest.mark.filterwarnings("error:No training row")
def test_an_estimator_trains_on_every_level(frame):
    frame.loc[np.flatnonzero(Division(40, Needs(), Holdout(0.1)).holds("val", 0, 40))[0], "site"] = "west"
    model = lvm.VAE(1, hidden=[4], max_epochs=1).fit(frame, condition="site")
    assert model.module_._fitted_with["rows"] == 37 and not model.module_.schema.conditions[0].unchosen


def test_a_test_file_may_have_a_new_level(frame, fit, tmp_path, capsys):
    frame[:5].assign(site="east").to_csv(tmp_path / "new.csv", index=False)
    model, scores = fit(frame, *VAE, "data.condition=site", f"data.test_path={tmp_path}/new.csv")
    assert "No training row has the level(s) 'east' of the condition 'site', so the 5" in capsys.readouterr().out
    assert len(scores["test"]) == 5
    assert_is_average(model.module_, 2)


def loader(*levels):
    return DataLoader([{"x": torch.randn(3), "condition": torch.tensor(level)} for level in levels * 4], 8)


class Batches(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader(0, 1)

    def val_dataloader(self):
        return loader(0, 2)

    def test_dataloader(self):
        return loader(3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_data_module_may_have_new_levels(run, monkeypatch):
    monkeypatch.setattr("own_code.Batches", Batches, raising=False)
    folder, metrics = run(*VAE, "data._target_=own_code.Batches", "report=false", "logger=none")
    assert metrics["test/rows_scored"] == 4
    assert_is_average(VAEModule.load_from_checkpoint(folder / "model.ckpt"), 3)


def test_a_validation_loader_may_have_a_new_level():
    module = VAEModule(latent_dim=1, hidden=[4])
    trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu")
    with pytest.warns(UserWarning, match=r"No training row has the level\(s\) 2 of the condition"):
        trainer.fit(module, loader(0, 1), loader(1, 2))
    assert_is_average(module, 2)


@pytest.mark.parametrize("name", ["gp", "bayesian_linear"])
def test_a_regression_scores_a_new_category_by_its_prior(frame, fit, name):
    frame.loc[TEST[0], "site"] = "west"
    plain = ["model.hyperparameters=maximum_likelihood"] if name == "gp" else []
    model, scores = fit(frame, f"model={name}", *plain, "data.target=b", "data.test_fraction=0.2")
    np.testing.assert_allclose(scores["test"], model.log_likelihood(frame.loc[TEST, ["a", "site"]], frame["b"][TEST]))
    known, new = model.predict(pd.DataFrame({"a": 0.0, "site": ["north", "west"]}), return_std=True)[1]
    assert new > known


def test_a_series_is_fitted_as_if_the_held_out_steps_were_absent(frame, fit):
    frame = frame.assign(law=(np.arange(40) > 35) * 1)
    frame.loc[38, "site"] = "east"
    options = "model=kalman", "model.structure=local_level", "model.parameter_uncertainty=false", "data.target=b"
    model, scores = fit(frame, *options, "data.test_fraction=0.2")
    alone = fit(frame[:32], *options)[0]
    assert model.coef_names_ == alone.coef_names_ == ["a", "site=south vs north"] and len(scores["test"]) == 8
    np.testing.assert_allclose(model.coef_, alone.coef_)
    np.testing.assert_allclose(scores["test"][:6], alone.score_samples(frame[:38])[32:])
    assert np.isfinite(scores["test"]).all() and "of the input 'law'" in str(model.module_.notes)
