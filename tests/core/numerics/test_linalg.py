import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lvm_lightning.core.numerics import linalg
from lvm_lightning.linear.em_steps import Expected, Parameters


@pytest.mark.parametrize("mean", [0, 3, 1e6])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.float32])
def test_a_large_scatter_keeps_its_digits_at_any_origin(mean, layout):
    x = layout(np.random.default_rng(0).normal(mean, 1, (4100, 130)))
    center = x[:200].mean(0, dtype=float)
    total, products = linalg.scatter(torch.from_numpy(x), torch.tensor(center))
    centred = x - center
    np.testing.assert_allclose(total, centred.sum(0), rtol=0, atol=1e-13 * len(x))
    np.testing.assert_allclose(products, centred.T @ centred, rtol=0, atol=1e-13 * len(x))


def test_a_few_top_eigenpairs_equal_those_of_the_whole_decomposition():
    matrix = np.cov(np.random.default_rng(0).normal(size=(210, 300)))
    values, vectors = linalg.top_eigenpairs(torch.tensor(matrix), 5)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix)[:-6:-1])
    np.testing.assert_allclose(matrix @ vectors.numpy(), vectors * values, atol=1e-12)


@given(st.integers(0, 99), st.integers(1, 16), st.sampled_from([1e-3, 1, 30]))
def test_the_sweep_inverts_as_lapack_does(seed, size, scale):
    factors = scale * np.random.default_rng(seed).normal(size=(7, size, 3))
    matrices = np.eye(size) + factors @ factors.transpose(0, 2, 1)
    inverses, log_dets = linalg.swept(torch.tensor(matrices.transpose(1, 2, 0).copy()))
    np.testing.assert_allclose(inverses.permute(2, 0, 1), np.linalg.inv(matrices), rtol=0, atol=1e-11)
    np.testing.assert_allclose(log_dets, np.linalg.slogdet(matrices)[1], rtol=0, atol=1e-10)


@pytest.mark.parametrize(("noise", "is_swept"), [(0.5, True), (1e-6, False)])
@pytest.mark.parametrize("is_uncertain", [False, True])
def test_an_e_step_on_many_rows_with_gaps_equals_that_on_a_few_at_a_time(noise, is_swept, is_uncertain, monkeypatch):
    x, weight = torch.randn(900, 8).double(), torch.randn(8, 3).double()
    x[torch.rand(900, 8) < 0.3], x[0] = torch.nan, torch.nan
    spread = 0.1 * torch.eye(3).double().expand(8, 3, 3) if is_uncertain else None
    model, calls, sweep = Parameters(x.nanmean(0), weight, x.new_full((8,), noise), spread), [], linalg.swept
    monkeypatch.setattr(linalg, "swept", lambda matrices: calls.append(1) or sweep(matrices))
    parts = [Expected.of_rows(rows, model) for rows in x.split(100)]
    assert not calls
    torch.testing.assert_close(vars(Expected.of_rows(x, model)), vars(sum(parts[1:], parts[0])), rtol=1e-10, atol=1e-9)
    assert bool(calls) == is_swept


def test_an_e_step_with_gaps_and_no_component_scores_independent_columns():
    x = torch.randn(900, 8).double()
    x[torch.rand(900, 8) < 0.3] = torch.nan
    expected = Expected.of_rows(x, Parameters(x.new_zeros(8), x.new_zeros(8, 0), x.new_ones(8)))
    assert expected.zz.shape == (8, 0, 0)
    assert expected.log_likelihood == pytest.approx(np.nansum(stats.norm.logpdf(x)), rel=1e-12)


def test_threads_share_a_large_scatter_out_without_changing_it(monkeypatch):
    x = np.random.default_rng(0).normal(1, 1, (4100, 130))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    total, products = linalg.scatter(torch.from_numpy(x), torch.ones(130).double())
    np.testing.assert_allclose(total, (x - 1).sum(0), rtol=0, atol=1e-13 * len(x))
    np.testing.assert_allclose(products, (x - 1).T @ (x - 1), rtol=0, atol=1e-13 * len(x))
