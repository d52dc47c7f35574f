import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.parts.muon import Muon, orthogonalized


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1000))
def test_orthogonalizing_maps_the_singular_values_and_keeps_their_vectors(rows, columns, seed):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / (values.norm() + 1e-9)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalized(matrix), left * values @ right)


def moved(make, shape, gradients):
    weight = torch.nn.Parameter(torch.ones(shape))
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = gradient.view(shape).clone()
        optimizer.step()
    return weight.detach().flatten() - 1


def test_a_vector_follows_adamw():
    gradients, options = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)), {"lr": 0.1, "weight_decay": 0.2}
    theirs = moved(lambda weights: torch.optim.AdamW(weights, betas=(0.9, 0.99), **options), (7,), gradients)
    torch.testing.assert_close(moved(lambda weights: Muon(weights, **options), (7,), gradients), theirs)


@pytest.mark.parametrize("shape", [(6, 36), (6, 4, 3, 3)])
def test_a_matrix_or_a_kernel_follows_torchs_muon_to_the_precision_of_bfloat16(shape):
    gradients = torch.randn(5, 216, generator=torch.Generator().manual_seed(0))
    options = {"lr": 0.1, "weight_decay": 0.02}
    theirs = moved(
        lambda weights: torch.optim.Muon(weights, adjust_lr_fn="match_rms_adamw", **options), (6, 36), gradients
    )
    ours = moved(lambda weights: Muon(weights, **options), shape, gradients)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
