import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.distributions import MultivariateNormal

from lvm_lightning.errors import DivergedError, InputError
from lvm_lightning.functional import (
    gp_log_marginal_likelihood,
    gp_posterior,
    kalman_filter,
    kalman_log_likelihood,
    kalman_sample,
    kalman_smoother,
)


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


def dense_states(x, A, Q, C, R):
    """The states of one series with matrices by step, given its cells: (steps, states), and one covariance of all."""
    k, seen = A.shape[1], ~x.isnan().flatten()
    moves = torch.linalg.inv(torch.eye(len(x) * k) - F.pad(torch.block_diag(*A[:-1]), (0, k, k, 0)))
    prior, reads = moves @ torch.block_diag(torch.eye(k), *Q[:-1]) @ moves.T, torch.block_diag(*C)[seen]
    gain = torch.linalg.solve(reads @ prior @ reads.T + torch.block_diag(*R)[seen][:, seen], reads @ prior).T
    return (gain @ x.flatten()[seen]).view(-1, k), prior - gain @ reads @ prior


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(2, 6))
def test_the_smoother_of_matrices_by_series_and_step_has_a_dense_gaussians_states_and_gradients(seed, steps):
    torch.manual_seed(seed)
    inputs = x, A, q, C, r = leaves((3, steps, 2), (steps, 2, 2), (3, steps, 2, 1), (3, 1, 2, 2), (steps, 2, 3))
    mask, Q, R = torch.rand(3, steps, 2) < 0.7, q @ q.mT, r @ r.mT
    ours = kalman_smoother(x, A / 2, Q, C, R, mask=mask)
    each = [dense_states(x[j].where(mask[j], torch.nan), A / 2, Q[j], C[j].expand(steps, 2, 2), R) for j in range(3)]
    mean, whole = map(torch.stack, zip(*each, strict=True))
    theirs = mean, torch.einsum("stitj->stij", whole.view(3, steps, 2, steps, 2))
    torch.testing.assert_close(ours[:2], theirs)
    slopes = [
        torch.autograd.grad(m.sin().sum() + c.sin().sum(), inputs, retain_graph=True) for m, c in (ours[:2], theirs)
    ]
    torch.testing.assert_close(*slopes, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(kalman_filter(x, A / 2, Q, C, R, mask=mask).mean[:, -1], mean[:, -1])


def test_the_sampler_draws_whole_paths_from_the_posterior():
    x, A, C = leaves((4, 1), (4, 2, 2), (4, 1, 2))
    Q, R, mask = torch.ones(4, 2, 2).double(), torch.ones(4, 1, 1).double(), torch.tensor([True, False, True, True])
    mean, covariance = dense_states(x.where(mask[:, None], torch.nan), A / 2, Q, C, R)
    paths = kalman_sample(x.expand(20_000, -1, -1), A / 2, Q, C, R, mask=mask.expand(20_000, -1))
    torch.testing.assert_close(paths.mean(0), mean, atol=0.05, rtol=0)
    torch.testing.assert_close(paths.flatten(1).T.cov(), covariance, atol=0.05, rtol=0.04)

    def path(*tensors):
        torch.manual_seed(0)
        return kalman_sample(tensors[0], tensors[1], tensors[2].square() + 0.1, C, R)

    assert torch.autograd.gradcheck(path, (x, A, *leaves(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_batch_of_gps_has_scikit_learns_posteriors(dtype):
    x, y, mask = torch.rand(3, 9, 1, dtype=dtype), torch.randn(3, 9, dtype=dtype), torch.rand(3, 9) < 0.7
    found = gp_posterior(torch.exp(-8 * (x - x.mT).square()), y, 0.1, mask=mask)
    assert {part.dtype for part in found} == {dtype}
    for j in range(3):
        theirs = GaussianProcessRegressor(RBF(0.25), alpha=0.1, optimizer=None).fit(
            x[j, mask[j]].double(), y[j, mask[j]]
        )
        expected = *theirs.predict(x[j].double(), return_cov=True), theirs.log_marginal_likelihood_value_
        for ours, value in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[j], value, atol=1e-4 if dtype == torch.float32 else 1e-10)


def test_the_gps_posterior_has_the_derivatives_of_its_differences():
    mask = torch.tensor([[True, False, True], [True, True, True]])
    assert torch.autograd.gradcheck(
        lambda x, y: tuple(gp_posterior((x @ x.mT)[None], y, 0.3, mask=mask)), leaves((3, 2), (2, 3, 2))
    )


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
