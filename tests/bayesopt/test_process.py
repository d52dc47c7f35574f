"""The optimizer's own Gaussian process, against the general one with the same priors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.bayesopt.process import TrialProcess
from lvm_lightning.bayesopt.space import Space
from lvm_lightning.gp.kernel_syntax import Given, parse_kernel
from lvm_lightning.gp.regression import Regression

SPACE = Space({"a": (0.0, 1.0), "kind": ["x", "y", "z"], "b": (-3.0, 2.0), "c": (1.0, 9.0)})


def points(count, seed):
    return SPACE.of_uniform(torch.rand(count, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64))


def both(noisy, seed=0):
    x = points(25, seed)
    y = (5 * x[:, 0]).sin() + x[:, 1] * x[:, 2] - 1
    noise = Given((0.03,), True, 2.0) if noisy else Given((1e-8,), True, 5.0)
    kernel = parse_kernel("matern52(variance=lognormal(1, 1.5), lengthscale=lognormal(0.5, 0.8))")
    general = Regression(SPACE.schema(), kernel, ard=True, mean="constant", noise=noise)
    general.observe(x, y)
    return TrialProcess(SPACE, x, y, noisy), general


@given(st.booleans(), st.lists(st.floats(-2, 2), min_size=6, max_size=6), st.sampled_from([0, -20]))
def test_the_written_gradient_is_autograds(noisy, theta, below_the_floor):
    own, general = both(noisy)
    theta = torch.tensor([*theta[:-1], theta[-1] + below_the_floor], dtype=torch.float64, requires_grad=True)
    expected = general.log_marginal_likelihood(theta) + general.hyperparameters.log_prior(theta)
    value, gradient = own.log_posterior(theta.detach())
    assert value.item() == pytest.approx(expected.item(), rel=1e-7)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, theta)[0], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("noisy", [False, True])
def test_its_posterior_is_the_general_ones(noisy):
    own, general = both(noisy)
    general.set_theta(own.theta)
    mean, covariance = general.moments(new := points(9, 1))
    torch.testing.assert_close(own.marginals(new, held_mean=False), (mean[:, 0], covariance[:, 0, 0]))


def test_its_sample_paths_have_the_posteriors_moments():
    own, generator = both(noisy=True)[0], torch.Generator().manual_seed(0)
    paths = torch.stack([own.sample_path(generator)(points(9, 1)) for _ in range(600)])
    mean, variance = own.marginals(points(9, 1))
    assert ((paths.mean(0) - mean).abs() < 4 * (variance / 600).sqrt()).all()
    torch.testing.assert_close(paths.var(0), variance, rtol=0.25, atol=0)
