import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from lvm_lightning.parts.likelihoods import Gaussian, NegativeBinomial, Poisson, StudentT
from lvm_lightning.supervised.mixture import PredictiveMixture
from lvm_lightning.supervised.outcomes import GaussianOutcome, LogGaussianOutcome, outcome_of
from lvm_lightning.supervised.predictive import TargetPredictive


def cell(value):
    return torch.tensor([[value]], dtype=torch.float64)


PAIRS = {  # ours, and scipy's distribution of y given f
    "student_t": (outcome_of(StudentT(cell(0.04), cell(3.0)[0, 0])), lambda f: (stats.t, 3, f, 0.2)),
    "poisson": (outcome_of(Poisson()), lambda f: (stats.poisson, np.exp(f))),
    "negative_binomial": (
        outcome_of(NegativeBinomial(cell(2.5)[0, 0])),
        lambda f: (stats.nbinom, 2.5, 2.5 / (2.5 + np.exp(f))),
    ),
    "log": (LogGaussianOutcome(Gaussian(cell(0.09))), lambda f: (stats.lognorm, 0.3, 0, np.exp(f))),
}


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=12)
@given(st.floats(-2, 6), st.floats(-3, 0.3), st.floats(0.01, 0.99))
def test_the_predictive_distribution_against_a_fine_grid(name, mean, log_std, p):
    outcome, std = PAIRS[name][0], 10**log_std
    f = mean + std * np.linspace(-9, 13, 20_001)
    family, *arguments = PAIRS[name][1](f)

    def expected(values):
        return integrate.simpson(values * stats.norm.pdf(f, mean, std), x=f)

    predictive = TargetPredictive.independent(outcome, cell(mean), cell(std**2))
    y = outcome.quantile(p, predictive.mean, predictive.variance)
    below = expected(family.cdf(y.item(), *arguments))
    density = expected((family.pmf if outcome.is_discrete else family.pdf)(y.item(), *arguments))
    assert predictive.log_prob(y).item() == pytest.approx(np.log(density), abs=1e-5)
    assert predictive.cdf(y).item() == pytest.approx(below, abs=1e-5)
    assert below - density * outcome.is_discrete - 1e-5 < p < below + 1e-5
    first, spread = family.stats(*arguments)
    moments = expected(first), np.sqrt(expected(spread + (first - expected(first)) ** 2))
    assert [part.item() for part in predictive.mean_and_std()] == pytest.approx(moments, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("name", ["student_t", "poisson", "negative_binomial"])
def test_the_expected_log_likelihood_against_adaptive_quadrature(name):
    outcome, given_f = PAIRS[name]

    def log_prob(f):
        family, *arguments = given_f(f)
        return (family.logpmf if outcome.is_discrete else family.logpdf)(2, *arguments)

    expected = integrate.quad(lambda f: log_prob(f) * stats.norm.pdf(f, 1.5, 0.3), -2, 5)[0]
    assert outcome.likelihood.expected_log_prob(cell(2), cell(1.5), cell(0.09)).item() == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("std", [6, 20])
def test_a_counts_limits_under_a_very_wide_function_are_those_of_its_mean(name, std):
    outcome = PAIRS[name][0]
    lower, upper = TargetPredictive.independent(outcome, cell(-2), cell(std**2)).interval(0.95)
    assert str(lower.item()) == "0.0" and upper.log().item() == pytest.approx(-2 + 1.96 * std, abs=0.25)


@given(st.integers(0, 10**14), st.integers(0, 14), st.floats(-3, 3), st.floats(-2, 30))
def test_a_counts_mass_keeps_its_digits(count, dropped, distance, log_shape):
    y, shape = count // 10**dropped, 10**log_shape
    log_mean = np.log(y + 0.5) + distance * (1 / (y + 1) + min(1, 1 / shape)) ** 0.5
    with mpmath.workdps(60):
        mean, r = mpmath.exp(log_mean), mpmath.mpf(shape)
        poisson = y * mpmath.log(mean) - mean - mpmath.loggamma(y + 1)
        ways = mpmath.loggamma(y + r) - mpmath.loggamma(r) - mpmath.loggamma(y + 1)
        expected = poisson, ways + y * mpmath.log(mean / (mean + r)) + r * mpmath.log(r / (mean + r))
    for cells, value in zip((Poisson(), NegativeBinomial(cell(shape))), expected, strict=True):
        found = cells.log_prob(cell(y), cell(log_mean)).item()
        assert found == pytest.approx(float(value), rel=1e-6, abs=1e-6)


@given(st.floats(-3, 6), st.floats(-2, 1))
def test_a_log_targets_moments_below_a_ceiling(mean, log_std):
    z = mean + np.hypot(std := 10**log_std, 0.3) * np.linspace(-9, 9, 200_001)
    weights, y = special.softmax(-0.5 * np.linspace(-9, 9, len(z)) ** 2), np.exp(z).clip(max=50)
    bounds = torch.tensor([[0.0], [50.0]], dtype=torch.float64)
    found = TargetPredictive.independent(PAIRS["log"][0], cell(mean), cell(std**2)).within(bounds).mean_and_std()
    expected = weights @ y, np.sqrt(weights @ (y - weights @ y) ** 2)
    assert [part.item() for part in found] == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=5)
@given(st.floats(0, 4), st.floats(-3, 0.5), st.floats(0.5, 0.99))
def test_a_mixtures_limits_leave_their_tails(name, apart, log_std, level):
    outcome = PAIRS[name][0]
    parts = [
        TargetPredictive.independent(outcome, cell(m), cell(s**2)) for m, s in ((1.0, 0.2), (1 + apart, 10**log_std))
    ]
    for limit, p in zip(PredictiveMixture.of(parts).interval(level), (0.5 - level / 2, 0.5 + level / 2), strict=True):
        below = np.mean([part.cdf(limit).item() for part in parts])
        step = np.mean([part.log_prob(limit).exp().item() for part in parts]) * outcome.is_discrete
        assert below - step - 1e-6 < p < below + 1e-6


@given(st.floats(1e-6, 0.99), st.floats(-30, 30))
def test_heavy_tails_of_several_targets_are_a_multivariate_t_of_the_same_covariance(share, first):
    covariance, y = np.array([[2, 0.6, 0], [0.6, 1, 0], [0, 0, 1]]), np.array([first, 1, np.nan])
    outcome, seen = GaussianOutcome(Gaussian(cell(0.5)), share), covariance[:2, :2] + 0.5 * np.eye(2)
    found = TargetPredictive(outcome, torch.zeros(1, 3).double(), torch.tensor(covariance)[None])
    parts = stats.multivariate_normal(cov=seen).logpdf(y[:2]), stats.multivariate_t(shape=seen / 3, df=3).logpdf(y[:2])
    assert found.log_prob(torch.tensor(y)[None]).item() == pytest.approx(special.logsumexp(parts, b=[1 - share, share]))
