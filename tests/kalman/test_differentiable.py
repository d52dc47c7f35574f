import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from torch.distributions import MultivariateNormal

from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.functional import gp_log_marginal_likelihood, kalman_log_likelihood


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("n", "targets"), [(7, ()), (7, (3,)), (450, ())])
def test_the_gp_has_autograds_value_and_gradients(n, targets):
    x, y, noise = leaves((n, 2), (n, *targets), (n,))
    found = []
    for ours in (True, False):
        kernel, variances = torch.exp(-(x[:, None] - x).square().sum(2)), 0.1 + noise.square()
        theirs = MultivariateNormal(torch.zeros(n).double(), kernel + variances.diag())
        value = gp_log_marginal_likelihood(kernel, y, variances) if ours else theirs.log_prob(y.t()).sum()
        found.append((value, torch.autograd.grad(-2 * value, (x, y, noise))))
    torch.testing.assert_close(*found)


def test_the_gp_leaves_out_rows_without_a_target():
    kernel, y = torch.eye(3) + 1, torch.tensor([1.0, torch.nan, -2], requires_grad=True)
    (value := gp_log_marginal_likelihood(kernel, y)).backward()
    assert value.item() == pytest.approx(multivariate_normal(cov=[[2, 1], [1, 2]]).logpdf([1, -2]))
    assert value.dtype == torch.float32 and y.grad.tolist() == pytest.approx([-4 / 3, 0, 5 / 3])


def dense(x, A, Q, C, R, mean, covariance):
    """All cells of one series as one Gaussian."""
    n, zero = len(x), torch.zeros_like(A)
    moves = torch.cat([torch.cat([A.matrix_power(t - s) if s <= t else zero for s in range(n)], 1) for t in range(n)])
    cells, seen = torch.block_diag(*[C] * n) @ moves, ~x.isnan().flatten()
    joint = cells @ torch.block_diag(covariance, *[Q] * (n - 1)) @ cells.T + torch.block_diag(*[R] * n)
    return MultivariateNormal((cells[:, : len(A)] @ mean)[seen], joint[seen][:, seen]).log_prob(x.flatten()[seen])


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_the_kalman_filter_has_a_dense_gaussians_value_and_gradients(seed, k, steps, diagonal):
    torch.manual_seed(seed)
    inputs = rows, A, q, C, r, mean, p = leaves((3, steps, 2), (k, k), (k, 1), (2, k), (2, 3), (k,), (k, k))
    gaps, weights, found = torch.rand(3, steps, 2) < 0.3, torch.tensor([0.5, -2, 0.5]).double(), []
    gaps[:, 0, 0] = False
    for ours in (True, False):
        x, R = rows.masked_fill(gaps, torch.nan), r.square().sum(1).diag() if diagonal else r @ r.T
        if ours:
            values = kalman_log_likelihood(x, A / 2, q @ q.T, C, R.diagonal() if diagonal else R, mean, p @ p.T)
        else:
            values = torch.stack([dense(series, A / 2, q @ q.T, C, R, mean, p @ p.T) for series in x])
        found.append((values, torch.autograd.grad(values @ weights, inputs, materialize_grads=True)))
    torch.testing.assert_close(*found, atol=1e-7, rtol=1e-7)


def test_one_series_gives_one_value_from_a_standard_start():
    x, one = torch.tensor([[0.5], [2.0]]), torch.ones(1, 1)
    value = kalman_log_likelihood(x, one, one, one, one)
    assert value.shape == () and np.isclose(value, multivariate_normal(cov=[[2, 1], [1, 3]]).logpdf([0.5, 2]))


def test_mistakes_are_named():
    one = torch.ones(1, 1)
    with pytest.raises(InputError, match=r"observation_matrix has shape \(1, 1\); it must be \(2, 1\)"):
        kalman_log_likelihood(torch.ones(4, 2), one, one, one, torch.ones(2))
    with pytest.raises(InputError, match="transition_covariance has a negative variance"):
        kalman_log_likelihood(torch.ones(4, 1), one, -one, one, one)
    with pytest.raises(InputError, match=r"covariance has shape \(1, 1\); it must be \(2, 2\)"):
        gp_log_marginal_likelihood(one, torch.ones(2))
    with pytest.raises(DivergedError, match="raise noise_variance"):
        gp_log_marginal_likelihood(torch.ones(2, 2), torch.ones(2))
