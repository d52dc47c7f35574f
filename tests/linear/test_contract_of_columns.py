"""The contract of test_contract.py, for linear models that need columns of their own kinds."""

import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import lvm_lightning as lvm
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.save_last import SaveLast

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("short_searches")]

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.normal(size=(150, 1)) + RANDOM.normal(size=(150, 2)).repeat(3, 1) + RANDOM.normal(size=(150, 6))
TABLE = pd.DataFrame((NUMBERS / 2 + 1).round().clip(0, 3), columns=[*"abcdef"]).mask(RANDOM.random((150, 6)) < 0.05)
KINDS = {"a": "count", "b": "categorical", "c": "ordinal"}
MODELS = {
    "ordinal pattern": lvm.FactorAnalysis(pattern={"one": [*"abc"], "two": [*"def"]}, column_types="ordinal", tol=1e-5),
    "every kind": lvm.FactorAnalysis(1, column_types=KINDS, tol=1e-4),
    "count view": lvm.BayesianPCA(views={"one": "[abc]", "two": "[def]"}, column_types=dict.fromkeys("abc", "count")),
}


@cache
def fitted(name):
    """Further iterations would only repeat the same operations."""
    return clone(MODELS[name]).set_params(random_state=0, max_iter=12).fit(TABLE)


@pytest.fixture(params=MODELS)
def model(request):
    return fitted(request.param)


def answers(model, rows=TABLE[:20]):
    return np.column_stack([model.score_samples(rows), model.transform(rows), *model.impute(rows, return_std=True)])


def job(model):
    module = type(model.module_)(**model.module_.hparams)
    return module, model._splits(TABLE, module.needs, column_types=model.column_types)[0]


def adopted(model, module):
    (other := copy.copy(model))._adopt(module)
    return other


def test_a_loaded_file_and_a_row_alone_give_the_same_answers(model, tmp_path):
    model.save(tmp_path / "model.ckpt")
    np.testing.assert_array_equal(answers(lvm.load(tmp_path / "model.ckpt")), answers(model))
    np.testing.assert_allclose(answers(model, TABLE[3:4]), answers(model)[3:4], atol=1e-9)


def test_resumed_in_batches_equals_uninterrupted(model, tmp_path):
    fit(*job(model), seed=0, batch_size=70, max_epochs=3, callbacks=[SaveLast(tmp_path / "last.ckpt")])
    fit(*(resumed := job(model)), seed=0, batch_size=70, ckpt_path=tmp_path / "last.ckpt")
    np.testing.assert_allclose(answers(adopted(model, resumed[0])), answers(model), atol=1e-7)


def test_a_gpus_routes_give_the_cpus_fit(model, as_on_a_gpu):
    expected = answers(model)
    as_on_a_gpu(type(model.module_.inference), "statistics")
    fit(*(own := job(model)), seed=0)
    np.testing.assert_allclose(answers(adopted(model, own[0])), expected, atol=1e-7)


def test_two_processes_agree_with_one(in_two_processes):
    models = {name: fitted(name) for name in MODELS}
    jobs = {name: (*job(model), {"seed": 0, "batch_size": 40}) for name, model in models.items()}
    for name, (first, _) in in_two_processes(jobs).items():
        np.testing.assert_allclose(answers(adopted(models[name], first)), answers(models[name]), atol=1e-7)


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(model):
    np.testing.assert_allclose(
        answers(clone(model).set_params(accelerator="cuda").fit(TABLE)), answers(model), atol=1e-6
    )
