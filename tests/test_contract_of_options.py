"""The contract of test_contract.py, for the VAE's options that need data of their own, alone and combined."""

import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.vae import clusters

from trainers import own_trainer

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("short_searches")]

RANDOM = np.random.default_rng(0)
BATCH = np.arange(120) % 3
TABLE = RANDOM.normal(size=(120, 2)) @ RANDOM.normal(size=(2, 6)) + BATCH[:, None] + RANDOM.normal(size=(120, 6))
GAPS = np.where(RANDOM.random(TABLE.shape) < 0.03, np.nan, 0)
COUNTS, IMAGES = RANDOM.poisson(np.abs(TABLE) * 3), (1 / (1 + np.exp(-TABLE)) + GAPS).reshape(120, 1, 2, 3)
CASES = {  # options, rows, conditions
    "condition": ({}, TABLE + GAPS, np.column_stack([BATCH, TABLE[:, 0]])),
    "stick_breaking": ({"prior": "stick_breaking"}, TABLE + GAPS, None),
    "negative_binomial": ({"likelihood": "negative_binomial"}, COUNTS, None),
    "poisson": ({"likelihood": "poisson", "prior": "vamp"}, COUNTS + GAPS, BATCH),
    "holes": ({"likelihood": "bernoulli"}, IMAGES, None),
    "all of counts": ({"likelihood": "negative_binomial", "prior": "stick_breaking"}, COUNTS + GAPS, BATCH),
    "all of images": ({"likelihood": "discretized", "prior": "stick_breaking", "network": "conv"}, IMAGES, BATCH),
}
SETTINGS = {"seed": 0, "batch_size": 36, "max_epochs": 4}


@pytest.fixture(scope="module", autouse=True)
def _early_clusters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "_FIRST_STEPS", 3)
        patch.setattr(clusters, "_STEPS_BETWEEN_SEARCHES", 6)
        yield


def unfitted(name):
    small = {"hidden": [4], "eval_samples": 4, "batch_size": 36, "max_epochs": 4}
    small |= {"prior_components": 5} if "prior" in CASES[name][0] else {}
    return lvm.VAE(2, random_state=0, **small | CASES[name][0])


@pytest.fixture(scope="module", params=CASES)
def case(request):
    _, x, condition = CASES[request.param]
    return unfitted(request.param).fit(x, condition=condition), x, condition


def answers(model, x, condition, rows=slice(12)):
    verbs = [verb for verb in ("score_samples", "transform", "impute", "predict_proba") if hasattr(model, verb)]
    given = None if condition is None else condition[rows]
    return np.column_stack([getattr(model, v)(x[rows], condition=given).reshape(len(x[rows]), -1) for v in verbs])


def new_module_and_splits(model, x, condition):
    module = type(model.module_)(**model.module_.hparams)
    return module, model._splits(x, module.needs, condition=condition)[0]


def test_a_loaded_file_a_copy_and_a_clone_give_the_same_answers(case, tmp_path):
    model, x, condition = case
    model.save(tmp_path / "model.ckpt")
    for other in (lvm.load(tmp_path / "model.ckpt"), copy.deepcopy(model), clone(model).fit(x, condition=condition)):
        np.testing.assert_array_equal(answers(other, x, condition), answers(*case))
        assert other.get_params() == model.get_params()


def test_a_row_scores_the_same_alone_and_in_a_batch(case):
    rows = [0, int(np.isnan(GAPS).any(1).argmax())]
    alone = np.concatenate([answers(*case, [row]) for row in rows])
    np.testing.assert_allclose(alone, answers(*case, slice(40))[rows], atol=1e-4, rtol=0)


def test_resumed_equals_uninterrupted(case, tmp_path):
    fit(*new_module_and_splits(*case), **SETTINGS | {"max_epochs": 2}, callbacks=[SaveLast(tmp_path / "last.ckpt")])
    module, splits = new_module_and_splits(*case)
    fit(module, splits, **SETTINGS, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(module.state_dict(), case[0].module_.state_dict(), atol=0, rtol=0)
    assert module.history == case[0].module_.history


def test_it_trains_tests_and_predicts_in_a_users_own_trainer(case):
    module, splits = new_module_and_splits(*case)
    rows, given = splits.train.rows, splits.train.given
    loader = DataLoader([{"x": row} | {key: v[j] for key, v in given.items()} for j, row in enumerate(rows)], 54)
    (trainer := own_trainer(max_epochs=3)).fit(module, loader, loader)
    tested = trainer.test(module, loader, verbose=False)[0]["test/log_likelihood"]
    assert tested == pytest.approx(module.log_likelihood(rows, **given).mean().item(), rel=1e-4)
    torch.testing.assert_close(torch.cat(trainer.predict(module, loader)), module(rows, **given))


def test_a_gpus_routes_give_the_cpus_fit(case, monkeypatch):
    expected, (module, splits) = answers(*case), new_module_and_splits(*case)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    fit(module, splits, **SETTINGS)
    (model := copy.copy(case[0]))._adopt(module)
    np.testing.assert_allclose(answers(model, *case[1:]), expected, atol=1e-3, rtol=0)


def test_two_processes_agree(in_two_processes):
    jobs = {}
    for name, (options, x, condition) in CASES.items():
        module = lvm.models.VAEModule(latent_dim=2, hidden=[4], **options)
        jobs[name] = module, unfitted(name)._splits(x, module.needs, condition=condition)[0], SETTINGS
    for name, (first, second) in in_two_processes(jobs).items():
        torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0, msg=name)
        assert not hasattr(first, "n_clusters") or first.prior.count.sum().item() == pytest.approx(108)


@pytest.mark.cuda
def test_it_fits_on_cuda(case):
    model, x, condition = case
    on_gpu = clone(model).set_params(accelerator="cuda").fit(x, condition=condition)
    assert on_gpu.score(x, condition=condition) == pytest.approx(model.score(x, condition=condition), rel=0.2)
