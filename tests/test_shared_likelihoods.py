"""Each family takes a likelihood by its name, and agrees with a route that shares no code with it."""

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

import lvm_lightning as lvm
from lvm_lightning.errors import InputError
from lvm_lightning.likelihoods import Likelihood
from lvm_lightning.parts.likelihoods import LIKELIHOODS

GRID = np.linspace(-7, 7, 701)
LOG_PRIOR = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])
WEIGHTS, MEANS = np.array([0.9, 0.6, -0.7, 0.3, 0.5]), np.array([0.5, 2.0, 1.0, -0.5, 3.0])


def joint(log_cells):
    """From (rows, grid, columns) with NaN in the gaps, to log p(x, z) on the grid."""
    return np.nansum(log_cells, 2) + LOG_PRIOR


def with_gaps(x, random):
    return np.where(random.random(x.shape) < 0.1, np.nan, x)


@pytest.fixture(scope="module")
def counts():
    random = np.random.default_rng(0)
    return with_gaps(random.poisson(np.exp(MEANS + random.normal(size=(150, 1)) * WEIGHTS)), random)


def test_poisson_factor_analysis_is_at_the_maximum_of_its_likelihood_on_a_grid(counts):
    def log_joint(weights, means):
        return joint(stats.poisson.logpmf(counts[:, None], np.exp(means + GRID[:, None] * weights)))

    model = lvm.FactorAnalysis(1, likelihood="poisson").fit(counts)
    both = log_joint(model.components_[0], model.mean_)
    np.testing.assert_allclose(model.score_samples(counts), special.logsumexp(both, 1), atol=1e-5)
    posterior = special.softmax(both, 1)
    rates = np.exp(model.mean_ + GRID[:, None] * model.components_[0])
    residuals = np.nan_to_num(counts[:, None] - rates) * posterior[..., None]  # the score equations of the maximum
    assert np.abs([residuals.sum((0, 1)), GRID @ residuals.sum(0)]).max() / len(counts) < 1e-3
    np.testing.assert_allclose(model.components_[0], WEIGHTS, atol=0.2)
    np.testing.assert_allclose(model.transform(counts)[:, 0], posterior @ GRID, atol=1e-5)
    filled, gaps = model.impute(counts), np.isnan(counts)
    assert np.abs(filled - posterior @ rates)[gaps].max() <= 0.5 + 1e-6 and not (filled % 1).any()
    np.testing.assert_allclose(model.sample(20_000, random_state=0).mean(0), np.exp(LOG_PRIOR) @ rates, rtol=0.05)


@pytest.mark.parametrize("name", ["negative_binomial", "student_t"])
def test_factor_analysis_learns_a_likelihoods_further_parameter(name, tmp_path):
    random = np.random.default_rng(1)
    f = MEANS + random.normal(size=(400, 1)) * WEIGHTS
    x = (
        f + 0.4 * random.standard_t(3, f.shape)
        if name == "student_t"
        else random.negative_binomial(3, 3 / (3 + np.exp(f)))
    )
    lvm.FactorAnalysis(1, likelihood=name, tol=1e-6, wild_cells="keep").fit(x).save(tmp_path / "model.ckpt")
    model = lvm.load(tmp_path / "model.ckpt")
    at, further = model.mean_ + GRID[:, None] * model.components_[0], model.module_.gaussian.further[0].numpy()
    if name == "student_t":
        cells = stats.t.logpdf(x[:, None], further, at, model.noise_variance_**0.5)
    else:
        cells = stats.nbinom.logpmf(x[:, None], further, further / (further + np.exp(at)))
    assert model.score(x) == pytest.approx(special.logsumexp(joint(cells), 1).mean(), abs=2e-3)
    assert np.median(further) == pytest.approx(3, rel=0.3)


def ordinal_chances(f, cuts):
    return -np.diff(special.expit(f[:, None] - np.array([-np.inf, *cuts, np.inf])))


def answers_at(f, random):
    return 1 + np.digitize(f + random.logistic(size=len(f)), [-2.0, 0.0, 1.0])


def test_an_ordinal_gp_with_a_linear_kernel_is_the_proportional_odds_model():
    random = np.random.default_rng(0)
    x, new = random.normal(size=(600, 1)), np.linspace(-2, 2, 9)[:, None]
    y = answers_at(1.5 * x[:, 0], random)
    slope, *cuts = optimize.minimize(
        lambda at: -np.log(ordinal_chances(at[0] * x[:, 0], at[1:])[range(len(y)), y - 1]).sum(),
        [1, -2, 0, 1],
        method="Nelder-Mead",
    ).x
    expected = ordinal_chances(slope * new[:, 0], cuts)
    model = lvm.GPRegressor("linear", likelihood="ordinal", hyperparameters="maximum_likelihood", inducing=8).fit(x, y)
    found = np.exp([model.log_likelihood(new, np.full(len(new), level)) for level in (1, 2, 3, 4)]).T
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(found, expected, atol=0.01)
    np.testing.assert_allclose(model.predict(new), expected @ [1, 2, 3, 4], atol=0.02)


def test_an_ordinal_gp_with_every_default_finds_a_wave():
    random = np.random.default_rng(1)
    x, new = random.uniform(-3, 3, (150, 1)), random.uniform(-3, 3, (500, 1))
    y, later = (answers_at(3 * np.sin(2 * at[:, 0]), random) for at in (x, new))
    best = np.log(ordinal_chances(3 * np.sin(2 * new[:, 0]), [-2, 0, 1])[range(len(new)), later - 1]).mean()
    model = lvm.GPRegressor(likelihood="ordinal", random_state=0).fit(x, y)
    assert best - 0.08 < np.mean(model.log_likelihood(new, later)) < best + 0.02


def test_a_student_t_vae_scores_as_quadrature_does_and_resists_outliers():
    random = np.random.default_rng(0)
    x = MEANS + random.normal(size=(1300, 1)) * WEIGHTS + 0.2 * random.standard_t(2.5, (1300, 5))
    x, new = x[:1200], with_gaps(x[1200:], random)
    options = {
        "hidden": [16],
        "max_epochs": 25,
        "lr": 0.01,
        "eval_samples": 4000,
        "random_state": 0,
        "wild_cells": "keep",
    }
    model = lvm.VAE(1, likelihood="student_t", **options).fit(x)
    block = model.module_.likelihood.blocks[0]
    with torch.no_grad():
        scale = (block.raw_log_std.exp() + 1e-3) * block.standardizer.unit
        dof = 2.1 + block.log_degrees_of_freedom.exp()
    cells = stats.t.logpdf(new[:, None], dof, model.inverse_transform(GRID[:, None]), scale)
    assert np.median(np.abs(model.score_samples(new) - special.logsumexp(joint(cells), 1))) < 0.02
    assert model.score(new) > lvm.VAE(1, likelihood="gaussian", **options).fit(x).score(new) + 0.2


@pytest.fixture
def logistic():
    class Logistic(Likelihood):
        name = "logistic"

        def distribution(self, f):
            steps = [
                torch.distributions.SigmoidTransform().inv,
                torch.distributions.AffineTransform(f, self.noise_variance.sqrt()),
            ]
            return torch.distributions.TransformedDistribution(torch.distributions.Uniform(0 * f, 1), steps)

        def log_prob(self, y, f):
            z = (y - f).abs() / self.noise_variance.sqrt()
            return -z - 2 * torch.nn.functional.softplus(-z) - self.noise_variance.log() / 2

        def moments(self, f):
            return f, (self.noise_variance * np.pi**2 / 3).expand_as(f)

    yield "logistic"
    del LIKELIHOODS["logistic"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_users_likelihood_serves_three_families(logistic):
    random = np.random.default_rng(0)
    z = random.normal(size=(300, 1))
    x = MEANS + z * WEIGHTS + 0.2 * random.logistic(size=(300, 5))
    factors = lvm.FactorAnalysis(1, likelihood=logistic, tol=1e-6).fit(x)
    cells = stats.logistic.logpdf(
        x[:, None], factors.mean_ + GRID[:, None] * factors.components_[0], factors.noise_variance_**0.5
    )
    exact = special.logsumexp(joint(cells), 1).mean()
    assert factors.score(x) == pytest.approx(exact, abs=1e-3)
    vae = lvm.VAE(1, likelihood=logistic, hidden=[8], max_epochs=60, lr=0.01, random_state=0).fit(x)
    assert vae.score(x) == pytest.approx(exact, abs=0.15)
    process = lvm.GPRegressor("linear", likelihood=logistic, hyperparameters="maximum_likelihood", inducing=8)
    truth = stats.logistic.logpdf(x[:, 0], MEANS[0] + WEIGHTS[0] * z[:, 0], 0.2).mean()
    assert np.mean(process.fit(z, x[:, 0]).log_likelihood(z, x[:, 0])) == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lvm.FactorAnalysis(1, likelihood="poisson"), [[1.5, 2, 3], [0, 1, 1], [4, 0, 2]], "1.5 is no count"),
        (lvm.FactorAnalysis(1, likelihood="poison"), np.eye(3), "should be 'gaussian', 'student_t', 'poisson'"),
        (lvm.FactorAnalysis(1, likelihood="poisson", inference="amortized"), np.eye(3), "needs inference='exact'"),
    ],
)
def test_what_a_likelihood_cannot_serve_is_refused(model, x, message):
    with pytest.raises(InputError, match=message):
        model.fit(x)
