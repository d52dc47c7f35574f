import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.parts.likelihoods import NegativeBinomial, Poisson
from lvm_lightning.vae.count_matrix import CountMatrix


def exact(count, mean, shape):
    count, mean = mpmath.mpf(count), mpmath.mpf(mean)
    if shape is None:
        return count * mpmath.log(mean) - mean - mpmath.loggamma(count + 1)
    ways = mpmath.loggamma(count + shape) - mpmath.loggamma(shape) - mpmath.loggamma(count + 1)
    return ways + count * mpmath.log(mean / (mean + shape)) + shape * mpmath.log(shape / (mean + shape))


@given(st.integers(0, 9), st.floats(-2, 2), st.sampled_from([None, -3.0, 1.0, 9.0]))
def test_a_row_with_a_large_count_keeps_its_digits_in_float32(digits, error, log_shape):
    likelihood = CountMatrix(
        Schema((4,), tuple(Column(name, "count") for name in "abcd")),
        Poisson if log_shape is None else NegativeBinomial,
    )
    if log_shape is not None:
        likelihood.log_shape.data.fill_(log_shape)
    x = torch.tensor([[10.0**digits, 0, 3, 1]])
    output = (x + torch.tensor([0, 0.5, 0, 0])).log() + torch.tensor([0, 0, error, 0])
    means, shape = x.double().sum() * output.double().softmax(1), log_shape and mpmath.exp(log_shape)
    with mpmath.workdps(40):
        expected = float(
            sum(exact(count, mean, shape) for count, mean in zip(*x.tolist(), *means.tolist(), strict=True))
        )
    assert likelihood.log_prob(x, output).item() == pytest.approx(expected, abs=0.01)
