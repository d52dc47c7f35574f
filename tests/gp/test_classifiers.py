import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.datasets import load_iris
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from lvm_lightning import GPClassifier, KNNClassifier
from lvm_lightning.errors import InputError
from lvm_lightning.gp.laplace import log_expected_sigmoid

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def labelled(n, classes=2):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(n, 2))
    x = (x - x.mean(0)) / x.std(0)
    score = np.sin(2 * x[:, 0]) + x[:, 1] + 0.6 * generator.normal(size=n)
    return x, np.array(["low", "high", "top"])[np.digitize(score, [0, 1][: classes - 1])]


@pytest.mark.parametrize("rows", [50, 420])
def test_laplace_agrees_with_scikit_learn(rows):
    x, y = labelled(rows)
    theirs = GaussianProcessClassifier(sk.ConstantKernel(3) * sk.RBF([0.8, 2]), optimizer=None).fit(x, y)
    ours = GPClassifier("rbf(variance=3, lengthscale=[0.8, 2])").fit(x, y)
    value, gradient = theirs.log_marginal_likelihood(theirs.kernel_.theta, eval_gradient=True)
    assert ours.log_marginal_likelihood_ == pytest.approx(value, abs=1e-8)
    assert list(ours.classes_) == list(theirs.classes_)
    np.testing.assert_allclose(ours.latent_mean_and_variance(x[:9]), theirs.latent_mean_and_variance(x[:9]), atol=1e-7)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)  # theirs is a 5-term fit

    free = GPClassifier("rbf(variance=about(3), lengthscale=about([0.8, 2]))", hyperparameters="mode")
    free.set_params(restarts=0, max_iter=1).fit(x, y)
    theta = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    np.testing.assert_allclose(
        torch.autograd.grad(free.module_.process.log_marginal_likelihood(theta), theta)[0], gradient, atol=1e-7
    )


def test_hyperparameters_reach_scikit_learns_maximum():
    x, y = labelled(80)
    theirs = GaussianProcessClassifier(sk.ConstantKernel() * sk.RBF()).fit(x, y).log_marginal_likelihood_value_
    ours = GPClassifier(ard=False, hyperparameters="maximum_likelihood").fit(3 * x + 5, y)
    assert ours.log_marginal_likelihood_ == pytest.approx(theirs, abs=1e-4)


def test_three_classes_are_each_against_the_rest():
    x, y = labelled(60, classes=3)
    theirs = GaussianProcessClassifier(sk.ConstantKernel(3) * sk.RBF(1.5), optimizer=None).fit(x, y)
    ours = GPClassifier("rbf(variance=3, lengthscale=1.5)").fit(x, y)
    assert ours.log_marginal_likelihood_ == pytest.approx(3 * theirs.log_marginal_likelihood_value_)  # theirs is a mean
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)


def test_separable_classes_fit():
    x, y = load_iris(return_X_y=True)
    model = GPClassifier().fit(x[:100], y[:100])
    assert model.converged_ and model.score(x[:100], y[:100]) == 1


@given(st.floats(-20, 20), st.floats(0.01, 300))
def test_the_probability_is_the_integral(mean, std):
    edge = np.clip((np.array([-40, 0, 40]) - mean) / std, -11.9, 11.9)
    integrand = lambda z: special.expit(mean + std * z) * stats.norm.pdf(z)  # noqa: E731
    expected = integrate.quad(integrand, -12, 12, points=edge, epsabs=1e-14, epsrel=1e-12, limit=200)[0]
    found = log_expected_sigmoid(*torch.tensor([mean, std], dtype=torch.float64)).exp().item()
    assert found == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("model", [GPClassifier(), KNNClassifier()])
def test_one_class_is_refused(model):
    with pytest.raises(InputError, match="only one class"):
        model.fit(labelled(9)[0], ["a"] * 9)


def test_neighbours_agree_with_scikit_learn_and_k_is_the_best_left_out():
    x, y = labelled(40, classes=3)
    model = KNNClassifier().fit(x * [1, 1000], y)
    accuracy = [cross_val_score(KNeighborsClassifier(k), x, y, cv=LeaveOneOut()).mean() for k in (1, 2, 7, model.k_)]
    curve = model.module_.history["leave_one_out/accuracy"]
    assert [curve[k - 1] for k in (1, 2, 7, model.k_)] == pytest.approx(accuracy) and accuracy[-1] == pytest.approx(
        max(curve)
    )
    votes = model.k_ * KNeighborsClassifier(model.k_).fit(x, y).predict_proba(x + 0.1)
    np.testing.assert_allclose(model.predict_proba((x + 0.1) * [1, 1000]), (votes + 1 / 3) / (model.k_ + 1))


def test_copied_rows_do_not_choose_k():
    x, y = labelled(60)
    plain, twice = KNNClassifier().fit(x, y), KNNClassifier().fit(np.tile(x, (2, 1)), np.tile(y, 2))
    assert twice.k_ == plain.k_ > 1
    assert twice.module_.fit_statistics == pytest.approx(plain.module_.fit_statistics)
