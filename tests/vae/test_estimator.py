import pickle
import subprocess
import sys

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import lvm_lightning
from lvm_lightning import VAE
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUICK = {"hidden": [16], "lr": 0.02, "batch_size": 60, "random_state": 0}


@pytest.fixture(scope="module")
def frame(birds):
    return birds[["island", "length", "mass", "sex"]].assign(site=3.0).set_index(birds["ring"])


@pytest.fixture(scope="module")
def model(frame):
    return VAE(1, max_epochs=150, val_fraction=0, eval_samples=20_000, parameter_uncertainty=False, **QUICK).fit(frame)


def test_gaps_are_filled_from_the_other_columns_and_nothing_else_changes(model, frame):
    filled, spread = model.impute(frame, return_std=True)
    assert not filled.isna().any(axis=None)
    pd.testing.assert_frame_equal(filled.mask(frame.isna()), frame)
    assert filled["mass"].iloc[7] == pytest.approx(100 * frame["length"].iloc[7], abs=200)
    assert spread["mass"].iloc[7] < spread["mass"].iloc[50] and spread["mass"].iloc[0] == 0
    assert 0.5 <= spread["sex"].iloc[9] < 1 == spread["sex"].iloc[0]


@torch.no_grad()
def test_imputation_and_score_match_quadrature_also_for_unseen_patterns(model, frame):
    module, new = (
        model.module_,
        frame.iloc[:6].assign(mass=np.nan, sex=None, island=None, length=np.linspace(33, 47, 6)),
    )
    z = torch.linspace(-8, 8, 3201)[:, None]
    observed = module.likelihood.observe(model._read(new)[1], torch.float32)
    output = module.decoder(z)[:, None].expand(-1, 6, -1)
    log_joint = module.likelihood.log_prob(observed, output) + torch.distributions.Normal(0, 1).log_prob(z)
    value, spread = module.likelihood.mixture(None, output, log_joint.double().softmax(0))
    filled, std = model.impute(new, return_std=True)
    np.testing.assert_allclose(filled["mass"], value[:, 2], atol=10)
    np.testing.assert_allclose(std[["mass", "sex"]], spread[:, 2:], rtol=0.03)
    np.testing.assert_allclose(model.score_samples(new), log_joint.logsumexp(0) + np.log(0.005), atol=0.05)


def test_units_and_origin_change_only_the_jacobian(frame):
    whole = frame.dropna()
    moved = whole.assign(mass=whole["mass"] * 1024 + 2**32)
    first, second = (VAE(2, max_epochs=3, eval_samples=2000, val_fraction=0, **QUICK).fit(f) for f in (whole, moved))
    np.testing.assert_allclose(first.transform(whole), second.transform(moved), atol=1e-4)
    assert first.score(whole) - second.score(moved) == pytest.approx(np.log(1024), abs=0.01)


def test_columns_are_matched_by_name(model, frame):
    expected = model.transform(frame)
    np.testing.assert_array_equal(model.transform(frame.iloc[:, ::-1].assign(extra="x")), expected)
    with pytest.raises(InputError, match="no column 'mass'"):
        model.transform(frame.drop(columns="mass"))
    with pytest.raises(InputError, match="row 0000, column 'island': 'Mars' is a category that the model has not seen"):
        model.transform(frame.assign(island="Mars"))


def test_samples_come_in_the_users_columns(model, frame):
    drawn = model.sample(500)
    assert list(drawn) == list(frame) and set(drawn["island"]) == set(frame["island"]) and (drawn["site"] == 3).all()
    assert drawn["mass"].mean() == pytest.approx(frame["mass"].mean(), rel=0.05)
    assert drawn.equals(model.sample(500)) and not drawn.equals(model.sample(500, random_state=1))
    assert model.inverse_transform(model.transform(frame))["length"].corr(frame["length"].reset_index(drop=True)) > 0.9


@pytest.mark.parametrize(
    "types",
    [{"sex": "category", "mass": "Int64"}, {"sex": "string", "mass": "float32"}, {"sex": object, "mass": object}],
)
def test_other_dtypes_are_imputed_alike(model, frame, types):
    filled = model.impute(frame.iloc[:12].astype(types))
    assert filled["sex"].tolist() == model.impute(frame.iloc[:12])["sex"].tolist()
    assert filled["mass"].tolist() == pytest.approx(model.impute(frame.iloc[:12])["mass"].tolist())


def test_save_load_pickle_and_clone_without_a_trainer(model, frame, tmp_path, monkeypatch):
    monkeypatch.setattr(lightning.Trainer, "__init__", None)
    model.save(tmp_path / "model.ckpt")
    for copy in (lvm_lightning.load(tmp_path / "model.ckpt"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params() == model.get_params() == clone(copy).get_params()
        pd.testing.assert_frame_equal(copy.impute(frame), model.impute(frame))


def test_pipeline_grid_search_and_pandas_output(frame):
    x, y = frame.drop(columns="length"), frame["length"].fillna(40)
    pipeline = make_pipeline(VAE(max_epochs=25, **QUICK), LinearRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"vae__n_components": np.array([1, 2])}, cv=2, error_score="raise").fit(x, y)
    z = search.best_estimator_[0].transform(x)
    assert search.best_score_ > 0.5 and z.columns[0] == "z1" and z.index.equals(x.index)


def test_tensors_and_images():
    images = torch.rand(30, 1, 4, 4)
    model = VAE(2, max_epochs=1, **QUICK).fit(images)
    assert model.sample(3).shape == (3, 1, 4, 4)
    np.testing.assert_array_equal(model.transform(images), model.transform(images.flatten(1).numpy()))


def test_what_goes_wrong_is_said_in_scikit_learns_words(birds):
    with pytest.warns(UserWarning) as caught:
        VAE(max_epochs=1, **QUICK).fit(birds)
    assert "'ring' is not modelled" in str(caught[0].message) and caught[-1].category is ConvergenceWarning
    with pytest.raises(InputError, match="n_components cannot be -1"):
        VAE(-1).fit(birds)


def test_importing_the_package_is_lazy():
    subprocess.run([sys.executable, "-c", "import lvm_lightning, sys; assert 'torch' not in sys.modules"], check=True)
