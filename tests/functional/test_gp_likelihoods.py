import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from lvm_lightning.functional.gp_likelihoods import Counts, LogGaussian, Predictive, StudentT


def cell(value):
    return torch.tensor([[value]], dtype=torch.float64)


PAIRS = {  # ours, and scipy's distribution of y given f
    "student_t": (StudentT(cell(0.04), cell(3.0)[0, 0]), lambda f: (stats.t, 3, f, 0.2)),
    "poisson": (Counts(cell(0.5)[0, 0]), lambda f: (stats.poisson, np.exp(f + 0.5))),
    "negative_binomial": (
        Counts(cell(0.0)[0, 0], cell(1 / 2.5)[0, 0]),
        lambda f: (stats.nbinom, 2.5, 2.5 / (2.5 + np.exp(f))),
    ),
    "log": (LogGaussian(cell(0.09)), lambda f: (stats.lognorm, 0.3, 0, np.exp(f))),
}


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=12)
@given(st.floats(-2, 6), st.floats(-3, 0.3), st.floats(0.01, 0.99))
def test_the_predictive_distribution_against_a_fine_grid(name, mean, log_std, p):
    likelihood, std = PAIRS[name][0], 10**log_std
    f = mean + std * np.linspace(-9, 13, 20_001)
    family, *arguments = PAIRS[name][1](f)

    def expected(values):
        return integrate.simpson(values * stats.norm.pdf(f, mean, std), x=f)

    predictive = Predictive.independent(likelihood, cell(mean), cell(std**2))
    y = likelihood.quantile(p, predictive.mean, predictive.variance)
    below = expected(family.cdf(y.item(), *arguments))
    density = expected((family.pmf if likelihood.is_discrete else family.pdf)(y.item(), *arguments))
    assert predictive.log_prob(y).item() == pytest.approx(np.log(density), abs=1e-5)
    assert predictive.cdf(y).item() == pytest.approx(below, abs=1e-5)
    assert below - density * likelihood.is_discrete - 1e-5 < p < below + 1e-5
    first, spread = family.stats(*arguments)
    moments = expected(first), np.sqrt(expected(spread + (first - expected(first)) ** 2))
    assert [part.item() for part in predictive.mean_and_std()] == pytest.approx(moments, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("name", ["student_t", "poisson", "negative_binomial"])
def test_the_expected_log_likelihood_against_adaptive_quadrature(name):
    likelihood, given_f = PAIRS[name]

    def log_prob(f):
        family, *arguments = given_f(f)
        return (family.logpmf if likelihood.is_discrete else family.logpdf)(2, *arguments)

    expected = integrate.quad(lambda f: log_prob(f) * stats.norm.pdf(f, 1.5, 0.3), -2, 5)[0]
    assert likelihood.expected_log_prob(cell(2), cell(1.5), cell(0.09)).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("std", [6, 20])
def test_a_counts_limits_under_a_very_wide_function_are_those_of_its_mean(name, std):
    likelihood = PAIRS[name][0]
    lower, upper = Predictive.independent(likelihood, cell(-2), cell(std**2)).interval(0.95)
    assert str(lower.item()) == "0.0" and upper.log().item() == pytest.approx(
        likelihood.offset.item() - 2 + 1.96 * std, abs=0.25
    )
