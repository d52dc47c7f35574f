import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from lvm_lightning.parts import likelihoods as L


def double(value):
    return torch.tensor(value, dtype=torch.float64)


def levels(chances):
    return stats.rv_discrete(values=(range(len(chances)), chances))


PAIRS = {  # ours, and scipy's distribution of y given f
    "gaussian": (L.Gaussian(double(0.25)), lambda f: stats.norm(f, 0.5)),
    "student_t": (L.StudentT(double(0.25), double(5.0)), lambda f: stats.t(5, f, 0.5)),
    "poisson": (L.Poisson(), lambda f: stats.poisson(np.exp(f))),
    "negative_binomial": (L.NegativeBinomial(double(2.5)), lambda f: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(f)))),
    "bernoulli": (L.Bernoulli(), lambda f: stats.bernoulli(special.expit(f))),
    "ordinal": (L.Ordinal(double([[1.0, -0.5]])), lambda f: levels(-np.diff([1, *special.expit([f + 1, f - 0.5]), 0]))),
}


def log_prob(distribution, y):
    return (distribution.logpmf if hasattr(distribution, "pmf") else distribution.logpdf)(y)


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=8)
@given(st.floats(-3, 3), st.sampled_from([0.0, 1.0]))
def test_a_likelihood_is_scipys(name, f, y):
    (ours, theirs), cell, at = PAIRS[name], double([[y]]), double([[f]])
    assert ours.log_prob(cell, at).item() == pytest.approx(log_prob(theirs(f), y))
    assert ours.distribution(at).log_prob(cell).item() == pytest.approx(log_prob(theirs(f), y))
    slope = (log_prob(theirs(f + 1e-5), y) - log_prob(theirs(f - 1e-5), y)) / 2e-5
    assert ours.slope_and_curvature(cell, at)[0].item() == pytest.approx(slope, abs=1e-5)
    if name != "ordinal":
        assert [part.item() for part in ours.moments(at)] == pytest.approx(theirs(f).stats())


@pytest.mark.parametrize("name", PAIRS)
def test_its_draws_and_its_expectation_under_a_gaussian(name):
    ours, theirs = PAIRS[name]
    drawn = ours.sample(double([[0.7]]).expand(40_000, 1)).double()
    assert [drawn.mean().item(), drawn.var().item()] == pytest.approx(theirs(0.7).stats(), rel=0.06)
    expected = integrate.fixed_quad(
        np.vectorize(lambda f: log_prob(theirs(f), 1) * stats.norm.pdf(f, 0.4, 0.3)), -1.7, 2.5, n=40
    )
    assert ours.expected_log_prob(double([[1.0]]), double([[0.4]]), double([[0.09]])).item() == pytest.approx(
        expected[0], abs=1e-6
    )


@given(st.sampled_from([0.0, 1.0]), st.floats(-500, 500))
def test_a_bernoulli_keeps_its_digits_far_out(y, logit):
    expected = stats.logistic.logcdf(logit) if y else stats.logistic.logsf(logit)
    assert L.Bernoulli().log_prob(double(y), double(logit)).item() == pytest.approx(expected, abs=1e-12)


def test_a_categorical_is_a_softmax():
    logits = torch.randn(4, 3, dtype=torch.float64)
    found = L.Categorical().log_prob(double([0, 2, 1, 1]), logits)
    np.testing.assert_allclose(found, special.log_softmax(logits.numpy(), 1)[range(4), [0, 2, 1, 1]])


@pytest.mark.parametrize(("dtype", "shape"), [(torch.float32, 1e4), (torch.float64, 3.0), (torch.float64, 1e30)])
def test_a_counts_slope_keeps_its_digits_at_a_large_shape(dtype, shape):
    y, log_mean = torch.tensor([0, 1, 7], dtype=dtype), torch.full((3,), 0.7, dtype=dtype, requires_grad=True)
    L.NegativeBinomial(y.new_tensor(shape)).log_prob(y, log_mean).sum().backward()
    mean = log_mean.detach().exp()
    torch.testing.assert_close(log_mean.grad, (y - mean) / (1 + mean / shape))
