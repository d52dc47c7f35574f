"""What holds for every model. A new model adds a row to MODELS."""

import copy
import inspect
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils.estimator_checks import check_estimator
from torch.utils.data import DataLoader, TensorDataset

import lvm_lightning as lvm
from lvm_lightning.cli.hydra_app import CONFIGS
from lvm_lightning.core import tasks
from lvm_lightning.core.training.all_rows import AllRows
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.passes import PassModule
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.gp.inference import ExactOrSparse
from lvm_lightning.linear import factor_search
from lvm_lightning.lookup import estimator_for

import student
from short_searches import DEFAULTS, put_in_force
from trainers import own_trainer

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("short_searches")]

BRIEF = {"max_epochs": 3, "batch_size": 64}
MODELS = {
    "vae": lvm.VAE(2, hidden=[8], eval_samples=4, **BRIEF),
    "pca": lvm.PCA(),
    "ppca": lvm.PPCA(1),
    "fa": lvm.FactorAnalysis(1, rotation="varimax", tol=1e-6),
    "amortized_ppca": lvm.PPCA(1, inference="amortized", **BRIEF),
    "amortized_fa": lvm.FactorAnalysis(1, inference="amortized", encoder="mlp", **BRIEF),
    "bayesian_pca": lvm.BayesianPCA(),
    "gp": lvm.GPRegressor(restarts=1, ard=False, tol=1e-6),
    "gp_classifier": lvm.GPClassifier(ard=False, restarts=0, tol=1e-5),
    "gplvm": lvm.GPLVM(2, inducing=6, tol=1e-2),
    "bayesian_linear": lvm.BayesianLinearRegression(),
    "knn": lvm.KNNClassifier(),
    "dp_mixture": lvm.DPMixture(4),
    "finite_mixture": lvm.FiniteMixture(2, covariance="diagonal", tol=1e-11),
    "kde": lvm.KernelDensity(),
    "kalman": lvm.StateSpaceModel(1, tol=1e-5),
    "sequence_vae": lvm.SequenceVAE(2, hidden=[8], window=16, eval_samples=4, max_epochs=3, batch_size=128),
}
COMBINED = {
    "clusters of factors": lvm.DPMixture(3, covariance="factor", tol=1e-9),
    "views": lvm.BayesianPCA(views={"first": "*[abc012]", "rest": "*[!abc012]"}),
}
CHECKED = MODELS | COMBINED | eval(f"{{{student.ROW}}}")  # with the manual's example of a new model
INVARIANCES = ["check_methods_sample_order_invariance", "check_methods_subset_invariance"]
SERIES = ["kalman", "sequence_vae"]  # they fail those, because a step's answer depends on the steps around it
FLOAT32 = ["vae"]  # on some CPUs they do too: the rounding follows a row's place in its batch, and 1e-9 is asked
NO_OBJECTIVE = ["pca", "knn", "kde"]
BY_PASSES = [name for name, model in CHECKED.items() if issubclass(model._module_class(), PassModule)]


@pytest.fixture(scope="module", params=[0, 0.15], ids=["complete", "gaps"])
def table(request):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(121, 2)) @ generator.normal(size=(2, 6)) + 0.5 * generator.normal(size=(121, 6))
    x[:, 1:][generator.random((121, 5)) < request.param] = np.nan
    return pd.DataFrame(x * [1, 2, 1, 3, 1, 1] + 10, columns=list("abcdef"))


def infers_by(module, kind):
    return isinstance(getattr(module, "inference", None), kind)


def data_for(model, table):
    """X, and y for a model that predicts. Its gaps are in the target alone."""
    if not (is_regressor(model) or is_classifier(model)):
        return (table,)
    return table.drop(columns="f").fillna(10), table["f"] if is_regressor(model) else np.sign(table["f"] - 10) / 2 + 0.5


@pytest.fixture(scope="module")
def fitted(table):
    models = {}

    def fitted(name):
        if name not in models:
            models[name] = clone(CHECKED[name]).set_params(random_state=0).fit(*data_for(CHECKED[name], table))
        return models[name]

    return fitted


def answers(model, rows):
    verbs = [v for v in ("score_samples", "transform", "impute", "predict", "predict_proba") if hasattr(model, v)]
    return np.column_stack([getattr(model, verb)(data_for(model, rows)[0]) for verb in verbs])


def splits_for(model, table):
    x, *y = data_for(model, table)
    return model._splits(x, model.module_.needs, **{"targets": model._targets(x, *y)} if y else {})[0]


def refit(model, table, **settings):
    """A new module with the same options, through `fit` with other settings."""
    module = type(model.module_)(**model.module_.hparams)
    settings = {"seed": 0, "batch_size": model.get_params().get("batch_size")} | settings
    fit(module, splits_for(model, table), **settings)
    model = copy.copy(model)
    model._adopt(module)
    return model


def loader_for(model, table):
    rows = TensorDataset(*(torch.tensor(part.to_numpy()) for part in data_for(model, table)))
    return DataLoader(rows, 50)


def test_every_config_has_a_row():
    assert sorted(MODELS) == sorted(path.stem for path in Path(CONFIGS, "model").glob("*.yaml"))


@pytest.mark.parametrize("name", CHECKED)
def test_scikit_learns_checks(name, monkeypatch):
    """They fit the model a hundred times and look only at its interface, so each fit is cut short."""
    model = clone(CHECKED[name])
    brief = {"max_iter": 2} if name in BY_PASSES else {"max_epochs": 1}
    model.set_params(**{key: value for key, value in (brief | {"restarts": 0}).items() if key in model.get_params()})
    model.set_params(**{"views": {"all": "*"}} if name == "views" else {})  # their tables have any width
    monkeypatch.setattr(factor_search, "_MOST_STARTS", factor_search._FEWEST_STARTS)
    results = check_estimator(model, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    expected = (
        INVARIANCES if name in SERIES else [check for check in INVARIANCES if name in FLOAT32 and check in failed]
    )
    assert sorted(failed) == expected, failed


@pytest.mark.parametrize("name", CHECKED)
def test_an_estimator_has_its_modules_defaults(name):
    ours = inspect.signature(type(CHECKED[name])).parameters
    theirs = inspect.signature(CHECKED[name]._module_class()).parameters
    shared = ours.keys() & theirs.keys()
    assert shared and {key: ours[key].default for key in shared} == {key: theirs[key].default for key in shared}


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_alone_and_offline_and_its_checkpoint_loads(name, run, monkeypatch, capfd):
    put_in_force(monkeypatch, DEFAULTS)
    for reach in "socket.socket.connect", "socket.getaddrinfo":
        monkeypatch.setattr(reach, lambda *given, **more: pytest.fail(f"It reached for the network: {given}"))
    with warnings.catch_warnings(action="error"):  # a mark would give way to the module's
        folder, metrics = run(f"model={name}", *([] if name in BY_PASSES else ["trainer.max_epochs=2"]))
    assert not capfd.readouterr().err
    model = lvm.load(folder / "model.ckpt")
    assert (
        type(model) is type(CHECKED[name]) is estimator_for(name)
        and model._module_class() is CHECKED[name]._module_class()
    )
    assert metrics["converged"] == model.converged_ == (name in BY_PASSES)
    assert ("test/log_likelihood" in metrics) == ("score" in tasks.supported(model.module_))
    assert "data:image" in (folder / "report.html").read_text()


@pytest.mark.parametrize("name", CHECKED)
def test_a_loaded_file_gives_the_same_answers(name, fitted, table, tmp_path):
    model = fitted(name)
    model.save(tmp_path / "model.ckpt")
    loaded = lvm.load(tmp_path / "model.ckpt")
    np.testing.assert_array_equal(answers(loaded, table), answers(model, table))
    assert loaded.get_params() == model.get_params()
    for key, value in vars(model).items():
        if key.endswith("_") and key != "module_":
            np.testing.assert_equal(getattr(loaded, key), value)


@pytest.mark.parametrize("name", [name for name in CHECKED if name not in SERIES])
def test_a_row_scores_the_same_alone_and_in_a_batch(name, fitted, table):
    alone = np.concatenate([answers(fitted(name), table.iloc[[row]]) for row in range(6)])
    tolerance = 1e-4 if name in FLOAT32 else 1e-7 if name == "gplvm" else 1e-10  # its K(z, z)^-1 costs six digits
    np.testing.assert_allclose(alone, answers(fitted(name), table)[:6], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CHECKED)
def test_a_checkpoint_from_the_middle_or_the_end_loads_and_resumes_to_the_same_fit(name, fitted, table, tmp_path):
    model, last = fitted(name), tmp_path / "last.ckpt"
    early = 1 if infers_by(model.module_, AllRows | ExactOrSparse) or table.notna().all(axis=None) else 2
    refit(model, table, max_epochs=early, callbacks=[SaveLast(last)])
    for _ in ("middle", "end"):
        assert np.isfinite(answers(lvm.load(last), table)).all()
        epochs = None if name in BY_PASSES else model.max_epochs
        resumed = refit(model, table, max_epochs=epochs, ckpt_path=last, callbacks=[SaveLast(last)])
        np.testing.assert_array_equal(answers(resumed, table), answers(model, table))
        assert resumed.module_.history == model.module_.history


@pytest.mark.parametrize("name", [name for name in BY_PASSES if name not in NO_OBJECTIVE])
def test_the_objective_rises_to_that_of_the_fitted_model(name, fitted, table):
    """A Gaussian process logs its best value so far, so there only the curve's end can be wrong."""
    module, rows = fitted(name).module_, splits_for(fitted(name), table).train.rows
    curve, score = module._curve(), module.log_likelihood(rows).mean().item()
    assert module.converged and curve and (np.diff(curve) > -1e-11).all()
    if module._objective_name == "log_marginal_likelihood":
        reached = module.fit_statistics["log_marginal_likelihood"]
        if hasattr(module, "process"):
            vector = module.process.hyperparameters
            reached += vector.log_prior(vector.theta).item()
        assert curve[-1] == pytest.approx(reached / len(rows), abs=1e-6)
    elif module._objective_name == "elbo":  # it pays for the parameters, which a score takes as fitted
        assert curve[0] < curve[-1] < score
    else:
        assert curve[-1] == pytest.approx(score, abs=1e-6)


@pytest.mark.parametrize("name", BY_PASSES)
def test_one_batch_and_many_agree(name, fitted, table):
    model = fitted(name)
    np.testing.assert_allclose(answers(refit(model, table, batch_size=17), table), answers(model, table), atol=1e-8)


@pytest.mark.parametrize("name", CHECKED)
def test_it_trains_in_a_users_own_trainer(name, fitted, table, scores_of):
    model = fitted(name)
    loader = loader_for(model, table)
    module = type(model.module_)(**model.module_.hparams)
    rows = torch.cat([part.rows for part in splits_for(model, table).parts.values()])
    trainer = own_trainer(max_epochs=200 if name in BY_PASSES else 2)
    trainer.fit(module, loader, loader)
    scores = scores_of(module, rows)
    whole = DataLoader(loader.dataset, len(table))  # a batch of a series would be scored without its past
    tested = trainer.test(module, whole if module.needs.time else loader, verbose=False)[0]
    for key, value in scores.items():  # Lightning averages over batches, which a ratio does not survive
        assert tested[f"test/{key}"] == pytest.approx(value, rel=1e-2 if key == "explained_variance" else 1e-4)
    if name in BY_PASSES:
        assert scores == pytest.approx(scores_of(model.module_, rows), abs=1e-5)


@pytest.mark.parametrize("name", CHECKED)
def test_a_users_trainer_saves_tests_resumes_and_fits_again(name, fitted, table, tmp_path):
    model, after = fitted(name), tmp_path / "after.ckpt"
    kind, loader = type(model.module_), loader_for(model, table)

    def assert_same(module, other):
        torch.testing.assert_close(module.state_dict(), other.state_dict(), atol=1e-7, rtol=0, equal_nan=True)
        assert module.notes == other.notes and module.fit_statistics == pytest.approx(other.fit_statistics)

    def fit_new(rows, epochs=2, module=None, **more):
        torch.manual_seed(0)
        own_trainer(max_epochs=epochs).fit(module := module or kind(**model.module_.hparams), rows, **more)
        return module

    module, saver = kind(**model.module_.hparams), ModelCheckpoint(tmp_path, every_n_train_steps=len(loader))
    torch.manual_seed(0)
    (trainer := own_trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True)).fit(module, loader)
    trainer.save_checkpoint(after)
    finished = copy.deepcopy(module)
    for path in (saver.best_model_path, after):
        assert_same(lvm.load(path).module_, finished)
        trainer.test(module, loader, path, verbose=False)
        assert_same(module, finished)
    resumed, unbroken = fit_new(loader, ckpt_path=after), fit_new(loader)
    assert resumed.history.keys() == unbroken.history.keys()
    for key, values in unbroken.history.items():
        assert resumed.history[key] == pytest.approx(values), key

    if name in BY_PASSES:  # it starts anew, here in other units and with a column less
        other = loader_for(model, 1000 * table.drop(columns="b").sub(10) + 10)
        assert_same(fit_new(other, 1, kind.load_from_checkpoint(after)), fit_new(other, 1))
    else:
        assert len(fit_new(loader, 1, kind.load_from_checkpoint(after)).history["train/objective"]) == 2


@pytest.fixture(scope="module")
def spread(fitted, table, in_two_processes):
    jobs = {}
    for name in CHECKED:
        model = fitted(name)
        settings = {"seed": 0, "batch_size": 40, "max_epochs": None if name in BY_PASSES else 3}
        jobs[name] = type(model.module_)(**model.module_.hparams), splits_for(model, table), settings
    return in_two_processes(jobs)


@pytest.mark.parametrize("name", CHECKED)
def test_two_processes_agree_with_each_other_and_with_one(name, fitted, table, spread):
    model, (first, second) = copy.copy(fitted(name)), spread[name]
    if infers_by(model.module_, AllRows):
        assert first == second == f"{name} needs all rows in one process, so it cannot be spread; use one device."
        return
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first.history == second.history
    assert first.history.keys() == ({"train/elbo"} if infers_by(first, ExactOrSparse) else model.module_.history.keys())
    if infers_by(first, ExactOrSparse):  # inducing inputs take over
        assert any("took over" in note for note in first.notes)
        model._adopt(first)
        alone = clone(model).set_params(inducing=512).fit(*data_for(model, table))
        np.testing.assert_allclose(answers(model, table), answers(alone, table), atol=1e-8, rtol=0)
    elif name in BY_PASSES:
        model._adopt(first)
        np.testing.assert_allclose(answers(model, table), answers(fitted(name), table), atol=1e-8, rtol=0)


@pytest.mark.parametrize("name", CHECKED)
def test_a_gpus_routes_give_the_cpus_fit_and_read_no_batch_back(name, fitted, table, as_on_a_gpu):
    model = fitted(name)
    expected, reads = (
        answers(model, table),
        as_on_a_gpu(type(model.module_.inference), "statistics")
        if name in BY_PASSES
        else as_on_a_gpu(type(model.module_), "objective"),
    )
    again = refit(model, table, max_epochs=None if name in BY_PASSES else model.max_epochs)
    np.testing.assert_allclose(answers(again, table), expected, atol=1e-8 if name in BY_PASSES else 1e-4, rtol=0)
    assert not reads


@pytest.mark.cuda
@pytest.mark.parametrize("name", BY_PASSES)
def test_cuda_agrees_with_the_cpu(name, fitted, table):
    on_gpu = clone(fitted(name)).set_params(accelerator="cuda").fit(*data_for(fitted(name), table))
    np.testing.assert_allclose(answers(on_gpu, table), answers(fitted(name), table), atol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CHECKED)
def test_a_checkpoint_from_a_gpu_holds_nothing_of_it(name, fitted, table, tmp_path):
    on_gpu = clone(fitted(name)).set_params(accelerator="cuda").fit(*data_for(fitted(name), table))
    on_gpu.save(tmp_path / "model.ckpt")
    assert not any(value.is_cuda for value in torch.load(tmp_path / "model.ckpt")["state_dict"].values())
    assert np.isfinite(answers(lvm.load(tmp_path / "model.ckpt"), table)).all()
