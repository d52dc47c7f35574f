import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from lvm_lightning.core.numerics import densities

LEVELS = torch.arange(256, dtype=torch.float64) / 255


def double(value):
    return torch.tensor(value, dtype=torch.float64)


@given(st.floats(-50, 50), st.floats(-50, 50), st.floats(-5, 5))
def test_normal_matches_scipy(x, mean, log_std):
    ours = densities.normal_log_prob(double(x), double(mean), double(log_std))
    assert ours.item() == pytest.approx(stats.norm.logpdf(x, mean, np.exp(log_std)), rel=1e-12, abs=1e-12)


@given(st.floats(-3, 3), st.floats(-4, 2))
def test_kl_matches_quadrature(mean, log_var):
    q = stats.norm(mean, np.exp(log_var / 2))
    grid = np.linspace(*q.interval(1 - 1e-14), 4001)
    expected = integrate.simpson(q.pdf(grid) * (q.logpdf(grid) - stats.norm.logpdf(grid)), x=grid)
    assert densities.kl_to_standard_normal(double(mean), double(log_var)).item() == pytest.approx(expected, abs=1e-9)


@given(st.floats(-1, 2), st.floats(-9, 3))
def test_discretized_masses_are_differences_of_the_cdf(mean, log_scale):
    edges = np.concatenate([[-np.inf], (np.arange(255) + 0.5) / 255, [np.inf]])
    expected = np.diff(stats.logistic.cdf(edges, mean, np.exp(log_scale)))
    masses = densities.discretized_logistic_log_prob(LEVELS, double(mean), double(log_scale)).exp()
    np.testing.assert_allclose(masses, expected, atol=1e-11)


def test_discretized_is_finite_far_in_the_tail():
    mean = torch.tensor(-5.0, requires_grad=True)
    log_mass = densities.discretized_logistic_log_prob(LEVELS.float(), mean, torch.tensor(-9.0))
    log_mass.sum().backward()
    assert log_mass.isfinite().all() and mean.grad > 0


@given(st.integers(1, 40), st.sampled_from([0.1, 5.0, 30.0, 300.0]))
def test_log_sigmoids_that_share_a_logarithm_add_up_also_where_their_product_underflows(width, scale):
    t = scale * torch.randn(3, width, generator=torch.Generator().manual_seed(width))
    total, chances = densities.summed_log_sigmoid(t)
    np.testing.assert_allclose(total, special.log_expit(t.double().numpy()).sum(1), rtol=1e-6, atol=1e-7 * width)
    np.testing.assert_allclose(chances, special.expit(t.numpy()), atol=2e-7)
