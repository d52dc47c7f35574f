import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import kernels as sk

import lvm_lightning as lvm
from lvm_lightning import GPClassifier, GPRegressor
from lvm_lightning.core.numerics import memory, threads
from lvm_lightning.core.training.fit import fit
from lvm_lightning.core.training.save_last import SaveLast
from lvm_lightning.errors import InputError
from lvm_lightning.gp import exact_inference, sparse_inference
from lvm_lightning.gp import sparse as sparse_gp
from lvm_lightning.gp.inducing_search import InducingSearch, SparseState

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

HELD = "rbf(variance=1.5, lengthscale=0.8)"


def wavy(n, d=2, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, d))
    return x, np.sin(2 * x[:, 0]) + 0.3 * x.sum(1) + 0.2 * generator.normal(size=n)


X, Y = wavy(60)
NEW = wavy(7, seed=1)[0]
TWO = np.column_stack([Y, np.where(X[:, 0] > 1, np.nan, 500 - 80 * Y + 20 * X[:, 1] ** 2 + wavy(60, seed=2)[1])])


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({"hyperparameters": "posterior", "restarts": 0}, (X[:30], Y[:30])),
        ({}, (X, Y)),
        ({"kernel": "rbf + linear", "mean": "zero"}, (X, Y)),
        ({"kernel": "matern12", "mean": "linear", "noise_variance": 0.05}, (X, Y)),
        ({"target_transform": "log"}, (X, np.exp(Y))),
        ({}, (X, Y, np.linspace(0.1, 0.4, 60))),
        ({}, (np.where(X > 1.5, np.nan, X), Y)),
        ({"restarts": 0}, (X, TWO)),
    ],
)
def test_with_every_row_as_an_inducing_input_it_is_the_exact_process(options, data):
    options = {"hyperparameters": "mode"} | options
    exact, sparse = (GPRegressor(inducing=count, **options).fit(*data) for count in (None, 120))
    assert sparse.module_.process.is_sparse and not exact.module_.process.is_sparse
    assert sparse.log_marginal_likelihood_ == pytest.approx(exact.log_marginal_likelihood_, abs=1e-6)
    for option in ("return_std", "return_cov"):
        for a, b in zip(sparse.predict(NEW, **{option: True}), exact.predict(NEW, **{option: True}), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-6)
    rows = sparse._splits(data[0], sparse.module_.needs, targets=sparse._targets(*data))[0].train.rows
    left_out = (torch.cat(model.module_._left_out(rows)[1].mean_and_std()) for model in (sparse, exact))
    torch.testing.assert_close(*left_out, atol=1e-6, rtol=1e-6)


@settings(max_examples=10)
@given(st.integers(1, 25), st.integers(0, 99))
def test_the_bound_and_the_posterior_are_those_of_titsias(count, seed):
    x, y = wavy(40, seed=seed)
    model = GPRegressor(HELD, mean="zero", noise_variance=0.1, inducing=count, max_iter=2).fit(x, y)
    process, k = model.module_.process, 1.5 * sk.RBF(0.8)
    z = (process.z + process.inputs.center).numpy()
    nystrom = k(x, z) @ np.linalg.solve(k(z), k(z, x))
    bound = multivariate_normal(cov=nystrom + 0.1 * np.eye(40)).logpdf(y) - np.trace(k(x) - nystrom) / 0.2
    assert model.log_marginal_likelihood_ == pytest.approx(bound, abs=1e-5)
    assert bound < multivariate_normal(cov=k(x) + 0.1 * np.eye(40)).logpdf(y)
    inner = np.linalg.inv(k(z) + k(z, x) @ k(x, z) / 0.1)
    covariance = k(NEW) - k(NEW, z) @ (np.linalg.inv(k(z)) - inner) @ k(z, NEW)
    mean, found = model.predict(NEW, return_cov=True, noise=False)
    np.testing.assert_allclose(mean, k(NEW, z) @ inner @ k(z, x) @ y / 0.1, atol=1e-6)
    np.testing.assert_allclose(found, covariance, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (GPRegressor(mean="linear"), Y),
        (GPRegressor("rbf(lengthscale=about(30))"), Y),  # K(z, z) is all but singular
        (GPRegressor(), TWO),
        (GPRegressor(likelihood="student_t"), Y),
        (GPRegressor(likelihood="poisson"), np.exp(Y + 1).round()),
        (GPRegressor(likelihood="negative_binomial"), np.exp(Y + 1).round()),
        (GPClassifier(), np.digitize(Y, [-0.5, 0.5])),
    ],
)
def test_the_gradient_that_adds_over_rows_is_the_bounds(model, y):
    x = np.where(X > 1.8, np.nan, X)
    module = model.set_params(inducing=8, restarts=0, max_iter=1).fit(x, y).module_
    process, state = module.process, SparseState()
    cells = module._cells(model._splits(x, module.needs, targets=model._targets(x, y))[0].train.rows)
    process.set_theta(0 * process.hyperparameters.theta)
    InducingSearch.prepare(process, state, process.z, moves_z=True)
    search, point = InducingSearch(process, state, process.z, 1, 0, 1, print), state.ascent.point

    def fitted(at):
        return sparse_gp.run_on(
            cells, sparse_gp.PosteriorSearch(search._projection(at), process.is_gaussian, None, 1e-13)
        )

    posterior, step = fitted(point).posterior, 1e-4 * torch.randn_like(point)
    gradient = search._gradient_by_rows(point, posterior, cells)
    gradient += search._gradient(point, lambda moving: sparse_gp.stand_in_for_divergence(posterior, moving))
    assert (fitted(point + step).bound - fitted(point - step).bound) / 2 == pytest.approx(
        float(gradient @ step), rel=1e-3
    )


@pytest.fixture(scope="module", params=["gaussian", "poisson", "classes"])
def many(request):
    """More rows than the sample holds, so that the fit goes on in passes."""
    x, y = wavy(21_000, 1)
    options = {"inducing": 6, "max_iter": 3, "restarts": 0, "tol": 1e-5}
    if request.param == "classes":
        return GPClassifier(**options).fit(x, y > 0), x, y > 0
    y = np.random.default_rng(0).poisson(np.exp(y)) if request.param == "poisson" else y
    return GPRegressor(likelihood=request.param, **options).fit(x, y), x, y


def job(model, x, y):
    module = type(model.module_)(**model.module_.hparams)
    return module, model._splits(x, module.needs, targets=model._targets(x, y))[0]


def assert_same_fit(module, model, tolerance):
    (other := copy.copy(model))._adopt(module)
    verb = "predict_proba" if hasattr(model, "classes_") else "predict"
    np.testing.assert_allclose(
        getattr(other, verb)(NEW[:, :1]), getattr(model, verb)(NEW[:, :1]), atol=tolerance, rtol=0
    )
    assert module._curve() == pytest.approx(model.module_._curve(), abs=tolerance) and len(module._curve()) > 1


def test_batches_processes_and_a_resumed_fit_agree(many, in_two_processes, tmp_path):
    model, last = many[0], tmp_path / "last.ckpt"
    assert not len(model.module_.process.x) and (np.diff(model.module_._curve()) > 0).all()
    first, second = in_two_processes({"gp": (*job(*many), {"batch_size": 8000})})["gp"]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert_same_fit(first, model, 1e-7)
    fit(*job(*many), max_epochs=4, callbacks=[SaveLast(last)])
    assert np.isfinite(lvm.load(last).predict(NEW[:, :1])).all()
    module, splits = job(*many)
    fit(module, splits, ckpt_path=last)
    assert_same_fit(module, model, 0)


def test_threads_sum_what_one_does():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert threads.sum_of(torch.square, torch.arange(10.0).unbind()) == 285 and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_it_takes_over_where_memory_would_not_hold_the_exact_fit(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1e8)
    monkeypatch.setattr(sparse_inference, "DEFAULT_INDUCING", 30)
    x, y = wavy(3000, 1)
    with pytest.warns(UserWarning, match="0.2 GB of its memory, so inducing=30 took over.* lower bound"):
        model = GPRegressor(restarts=0).fit(x, y)
    assert model.noise_variance_ == pytest.approx(0.04, rel=0.1) and len(model.module_.notes) == 1
    with pytest.warns(UserWarning, match="inducing=30 took over"):
        assert GPClassifier(restarts=0, max_iter=5).fit(x, y > 0).score(x, y > 0) > 0.9
    with pytest.raises(InputError, match="does not keep its rows"):
        model.leave_one_out()


def test_a_long_exact_fit_says_so_before_it_starts(monkeypatch):
    monkeypatch.setattr(exact_inference, "_LONG", 0)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match="3,001 rows will take.*inducing=512"),
    ):
        GPRegressor().fit(*wavy(3001, 1))


@pytest.mark.parametrize(("count", "is_too_few"), [(5, True), (15, True), (80, False)])
def test_too_few_inducing_inputs_are_named_also_where_they_hide_in_the_noise(count, is_too_few):
    x, noise = np.random.default_rng(0).uniform(0, 1, (2, 300))
    notes = GPRegressor("rbf", inducing=count, restarts=1).fit(x[:, None], np.sin(70 * x) + 0.3 * noise).module_.notes
    assert any(f"Try inducing={2 * count}" in note for note in notes) == is_too_few


def test_the_sparse_classifier_is_close_to_the_exact_one():
    x, y = wavy(200)
    exact, sparse = (GPClassifier(inducing=count, restarts=0).fit(x, y + x[::-1, 0] > 0) for count in (None, 30))
    np.testing.assert_allclose(sparse.predict_proba(x), exact.predict_proba(x), atol=0.04)
    assert sparse.log_marginal_likelihood_ == pytest.approx(exact.log_marginal_likelihood_, abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inducing": 0}, "inducing cannot be 0"),
        ({"inducing": 5, "kernel": "rbf + white"}, "cannot carry the kernel white"),
        ({"likelihood": "poisson"}, "row 0, column 'y': .* is no count"),
        ({"likelihood": "poisson", "noise_variance": 1}, "has no noise_variance"),
        ({"target_transform": "log"}, "column 'y': -.* has no logarithm"),
        ({"target_transform": "log", "likelihood": "student_t"}, "would leave y without a mean"),
        ({"network": torch.nn.Linear(3, 2)}, r"cannot take inputs of shape \(rows, 2\)"),
        ({"network": [2], "mean": "linear"}, "does not go with a network"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        GPRegressor(**options).fit(X, Y)
