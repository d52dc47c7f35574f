"""The measures, on codes and samples whose values are known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lvm_lightning.errors import InputError
from lvm_lightning.evaluations import dci, mig, nearness, sample_auc

GRID = np.tile(np.indices((4, 4, 2)).reshape(3, -1).T, (20, 1)).astype(float)
A, B, IDLE = GRID.T
FACTORS = GRID[:, :2]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((A, B, IDLE), 1),
        ((A, A, B), 0.5),  # the first factor's two dimensions tie
        ((A // 2, B // 2), 0.5),  # each has one of its factor's two bits
        ((A, A // 2, B), 0.75),
        ((4 * A + B, 4 * B + A), 0),
        ((IDLE, 0 * A), 0),
        ((A,), 0.5),
    ],
)
def test_the_mutual_information_gap_of_known_codes(codes, expected):
    assert mig(np.column_stack(codes), FACTORS) == pytest.approx(expected, abs=1e-12)


@settings(max_examples=10)
@given(st.permutations(range(3)), st.floats(0.01, 100), st.floats(-10, 10))
def test_the_gap_ignores_the_dimensions_order_and_units_and_takes_words(order, unit, origin):
    factors = pd.DataFrame({"kind": np.take([*"abcd"], A.astype(int)), "b": B})
    assert mig(origin + unit * np.column_stack([A, A // 2, B])[:, order], factors) == pytest.approx(0.75)


def test_a_rotation_entangles_continuous_factors():
    factors = np.random.default_rng(0).uniform(size=(3000, 2))
    turned = factors @ [[1, 1], [1, -1]]
    assert mig(factors, factors) > 0.85 and mig(turned, factors) < 0.02
    assert dci(turned[:2000], factors[:2000], turned[2000:], factors[2000:]) == pytest.approx((0, 0, 1), abs=0.02)


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((A, B, IDLE), (1, 1, 1)),
        ((4 * A + B, IDLE), (0, 1, 1)),  # one dimension serves both factors
        ((A // 2, A % 2, B), (1, 1 - stats.entropy([0.8, 0.2], base=3) / 2, 1)),  # the two bits have 4/5 and 1/5 of A
    ],
)
def test_dci_of_known_codes(codes, expected):
    z = np.column_stack(codes)
    assert dci(z, FACTORS, z, FACTORS) == pytest.approx(expected, abs=0.02)
    assert dci(z, FACTORS, z, FACTORS[:, ::-1]).informativeness == pytest.approx(-1, abs=0.02)


def test_a_factor_that_does_not_vary_is_refused():
    with pytest.raises(InputError, match="'b' has fewer than two values"):
        mig(GRID, pd.DataFrame({"a": A, "b": 1}))


@pytest.mark.parametrize("shift", [0, 2])
def test_the_auc_is_near_that_of_the_best_classifier(shift):
    real, drawn = np.random.default_rng(0).normal(size=(2, 1000, 1))
    assert sample_auc(real, drawn + shift) == pytest.approx(stats.norm.cdf(shift / 2**0.5), abs=0.03)


@pytest.mark.parametrize("copied", [0, 0.5, 1])
def test_copying_shows_in_the_nearness(copied):
    train, held_out, drawn = np.random.default_rng(0).normal(size=(3, 1000, 3)) * [1, 1e3, 1e-3]
    drawn[: int(1000 * copied)] = train[: int(1000 * copied)]
    assert nearness(train, held_out, drawn) == pytest.approx(0.5 + copied / 2, abs=0.03)
