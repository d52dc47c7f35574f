"""The hyperparameters' weak priors, and the average over their posterior."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk

import lvm_lightning as lvm
from lvm_lightning import GPClassifier, GPRegressor
from lvm_lightning.errors import InputError
from lvm_lightning.gp import draws as gp_draws
from lvm_lightning.gp import metropolis
from lvm_lightning.kernels import Stationary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(10, 1))
Y = np.sin(2 * X[:, 0]) + 0.3 * RANDOM.normal(size=10)
NEW = np.array([[-1.0], [0.2], [2.5]])


def dense(kernel, noise, x, y, new):
    """Return the log evidence, and the mean and covariance of new rows. A wide prior stands for the mean's flat one."""
    both = kernel(np.r_[x, new]) + 1e5 + noise * np.eye(len(x) + len(new))
    seen, cross, asked = both[: len(x), : len(x)], both[: len(x), len(x) :], both[len(x) :, len(x) :]
    gain = np.linalg.solve(seen, np.column_stack([y, cross]))
    evidence = -0.5 * (y @ gain[:, 0] + np.linalg.slogdet(seen)[1])
    return evidence, cross.T @ gain[:, 0], asked - cross.T @ gain[:, 1:]


@pytest.fixture(scope="module")
def small():
    model = GPRegressor("rbf", restarts=0, random_state=0).fit(X, Y)
    values = (process.hyperparameters().tolist() for process in model.module_.process.components)
    _, means, covariances = zip(*(dense(v * sk.RBF(length), s, X, Y, NEW) for v, length, s in values), strict=True)
    return model, np.array(means), np.array(covariances)


def test_every_answer_is_that_of_the_mixture(small):
    model, means, covariances = small
    stds, share = covariances.diagonal(axis1=1, axis2=2) ** 0.5, model.fit_statistics_["heavy_tail_share"]

    def mixed(method, y):
        gaussian, t = (getattr(kind, method)(y) for kind in (stats.norm(means, stds), stats.t(3, means, stds / 3**0.5)))
        return ((1 - share) * gaussian + share * t).mean(0)

    covariance = covariances.mean(0) + np.cov(means.T, ddof=0)
    assert len(means) == model.fit_statistics_["hyperparameter_draws"] == 32 and not model.module_.notes
    np.testing.assert_allclose(model.predict(NEW), means.mean(0), atol=1e-4)
    np.testing.assert_allclose(model.predict(NEW, return_std=True)[1], covariance.diagonal() ** 0.5, atol=1e-4)
    np.testing.assert_allclose(model.predict(NEW, return_cov=True)[1], covariance, atol=1e-4)
    np.testing.assert_allclose(model.log_likelihood(NEW, Y[:3]), np.log(mixed("pdf", Y[:3])), atol=1e-3)
    below = [mixed("cdf", limit) for limit in model.predict_interval(NEW, 0.9)]
    np.testing.assert_allclose(below, [[0.05] * 3, [0.95] * 3], atol=1e-4)
    draws, (mean, of_function) = model.sample_y(NEW, 100_000), model.predict(NEW, return_cov=True, noise=False)
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(draws), of_function, atol=0.03 * of_function.max())


def test_many_draws_give_the_posterior_that_a_grid_gives(monkeypatch):
    """The prior is written out again here. A left-out row is predicted from a posterior that has not seen it."""
    monkeypatch.setattr(gp_draws, "GAUSSIAN", gp_draws.GAUSSIAN._replace(draws=300))
    model = GPRegressor("rbf(variance=1)", restarts=0).fit(X, Y)
    grid = [(length, noise) for length in np.linspace(-4, 6, 26) for noise in np.linspace(-9, 4, 20)]
    log_prior = np.array([-np.hypot(1, length) - np.hypot(1, noise / 1.5) for length, noise in grid])

    def exact(x, y, new):
        def rbf(log_length):
            return lambda rows: np.exp(-0.5 * ((rows - rows.T) / (2 * X.std() * np.exp(log_length))) ** 2)

        fits = (dense(rbf(length), 0.2 * Y.var() * np.exp(noise), x, y, new) for length, noise in grid)
        evidence, means, covariances = map(np.array, zip(*fits, strict=True))
        mean = (weights := special.softmax(evidence + log_prior)) @ means
        return mean, np.sqrt(weights @ (covariances.diagonal(axis1=1, axis2=2) + (means - mean) ** 2))

    for found, (mean, std) in (
        (model.predict(NEW, return_std=True), exact(X, Y, NEW)),
        ([part[:1] for part in model.leave_one_out()], exact(X[1:], Y[1:], X[:1])),
    ):
        np.testing.assert_allclose((found[0] - mean) / std, 0, atol=0.06)
        np.testing.assert_allclose(found[1], std, rtol=0.06)


def test_the_chains_reach_a_skewed_density_of_unlike_scales():
    shapes, scales = torch.tensor([2.0, 3, 5, 50] * 3).double(), torch.logspace(-4, 0, 12).double()

    def log_density(z):  # of the logarithms of Gamma variables
        return (shapes * z / scales - (z / scales).exp()).sum(-1)

    mode = shapes.log() * scales
    draws = metropolis.sample(log_density, mode, metropolis.laplace_root(log_density, mode), 2000, 40) / scales
    std = shapes.polygamma(1).sqrt()
    assert ((draws.mean(0) - shapes.digamma()) / std).abs().max() < 0.15
    assert (draws.std(0) / std - 1).abs().max() < 0.15


def test_intervals_hold_on_few_rows_of_many_inputs():
    inside = []
    for seed in range(6):
        x = (generator := np.random.default_rng(seed)).normal(size=(225, 10))
        y = np.sin(2 * x[:, 0]) + 0.3 * x[:, 1:5].sum(1) + 0.3 * generator.normal(size=225)
        lower, upper = GPRegressor(restarts=0).fit(x[:25], y[:25]).predict_interval(x[25:], 0.9)
        inside.append((lower < y[25:]) & (y[25:] < upper))
    assert 0.85 < np.mean(inside) < 0.95


def test_the_draws_fade_with_the_rows_and_with_what_is_held():
    assert [gp_draws.GAUSSIAN.at(rows)[0] for rows in (20, 80, 160, 320, 321)] == [32, 32, 16, 8, 0]
    held = GPRegressor("rbf(variance=1, lengthscale=1)", noise_variance=0.1).fit(X, Y)
    assert "hyperparameter_draws" not in held.fit_statistics_


def test_noiseless_targets_are_interpolated_although_some_tie():
    x, new = np.arange(-12, 13)[:, None] / 4, np.linspace(-2.9, 2.9, 30)[:, None]
    mean, std = GPRegressor("rbf", restarts=0).fit(x, np.cos(x[:, 0])).predict(new, return_std=True)
    assert np.abs(mean - np.cos(new[:, 0])).max() < 1e-4 and std.max() < 1e-4


def test_a_rule_without_an_exception_so_far_leaves_room_for_one():
    """Without a floor, the ties would take the noise to 0."""
    x = np.column_stack([np.arange(40) % 2, np.random.default_rng(0).normal(size=40)])
    model = GPRegressor(restarts=0).fit(x, x[:, 0])
    assert model.log_likelihood(x[:1], [0])[0] > stats.norm.logpdf(
        0, 0.5, 0.5
    ) + 1 and model.noise_variance_ == pytest.approx(1 / 40, rel=0.1)


def test_one_exception_to_an_exact_relation_does_not_lose_to_the_mean():
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = x.sum(1) + (np.arange(60) == 59)
    model = GPRegressor(restarts=0).fit(x[:40], y[:40])
    assert model.log_likelihood(x[40:], y[40:]).mean() > stats.norm(y.mean(), y.std()).logpdf(y[40:]).mean()


def test_the_share_of_heavy_tails_follows_the_left_out_errors():
    x = (generator := np.random.default_rng(0)).normal(size=(350, 1))
    noises = generator.normal(size=350), generator.standard_t(3, 350)
    light, heavy = (GPRegressor(restarts=0).fit(x, x[:, 0] + noise).fit_statistics_ for noise in noises)
    assert light["heavy_tail_share"] == pytest.approx(1 / 352) and heavy["heavy_tail_share"] > 0.5


def test_a_chosen_logarithm_does_not_blow_up_far_from_the_rows():
    x = (generator := np.random.default_rng(0)).uniform(0, 6, (40, 1))
    y = np.exp(2.5 * np.sin(x[:, 0]) + 0.2 * generator.normal(size=40))
    model = GPRegressor(restarts=0).fit(x, y)
    mean, std = model.predict([[100.0]], return_std=True)
    assert model.target_transform_ == "log" and 0 < mean[0] < y.max()  # the log-normal's own mean is at the ceiling
    assert model.predict([[100.0]], return_cov=True)[1][0, 0] == pytest.approx(std[0] ** 2)


def test_a_kernel_that_branches_on_its_values_gives_the_same_draws(small):
    class Branching(Stationary):
        name = "branching"

        def of_squared_distance(self, r2):
            return (-0.5 * r2).exp() if r2.min() >= 0 else r2

    found = GPRegressor("branching", restarts=0).fit(X, Y).predict(NEW, return_std=True)
    np.testing.assert_allclose(found, small[0].predict(NEW, return_std=True), atol=1e-5)


def test_a_classifier_averages_the_probabilities_of_its_draws():
    model = GPClassifier(restarts=0).fit(X, Y > 0)
    values = [process.hyperparameters().tolist() for process in model.module_.process.components]
    each = [GaussianProcessClassifier(v * sk.RBF(length), optimizer=None).fit(X, Y > 0) for v, length in values]
    assert len(values) == 12
    np.testing.assert_allclose(
        model.predict_proba(NEW), np.mean([own.predict_proba(NEW) for own in each], 0), atol=1e-3
    )


def test_a_variational_fit_stores_a_posterior_for_each_draw(tmp_path, monkeypatch):
    monkeypatch.setattr(gp_draws, "OTHER", gp_draws.OTHER._replace(steps=2))
    counts = np.exp(Y + 2).round()
    model = GPRegressor("rbf", likelihood="poisson", restarts=0).fit(X, counts)
    model.save(tmp_path / "gp.ckpt")
    component = lvm.load(tmp_path / "gp.ckpt").module_.process.components[3]
    variance, length = component.hyperparameters().tolist()
    alone = GPRegressor(f"rbf(variance={variance}, lengthscale={length})", likelihood="poisson").fit(X, counts)
    expected = alone.module_.process.moments(torch.tensor(NEW))
    torch.testing.assert_close(component.moments(torch.tensor(NEW)), expected, atol=0.01, rtol=0.01)


def test_a_network_takes_no_mode():
    with pytest.raises(InputError, match="hyperparameters=mode does not go with a network"):
        GPRegressor(network=[2], hyperparameters="mode").fit(X, Y)
