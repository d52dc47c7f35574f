import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.data.statistics.sampling import one_in


@given(st.integers(1, 30), st.integers(0, 300), st.integers(0, 300))
def test_each_run_gives_one_row_however_the_rows_are_batched(step, first, second):
    whole = one_in(step, first + second)
    assert whole.equal(torch.cat([one_in(step, first), first + one_in(step, second, first)]))
    assert (whole // step).tolist() == list(range(len(whole))) and len(whole) >= (first + second) // step


@given(st.integers(2, 24), st.integers(2, 24))
def test_groups_that_take_turns_get_equal_shares(step, groups):
    counts = (one_in(step, 2000 * step * groups) % groups).bincount(minlength=groups)
    assert counts.tolist() == pytest.approx([2000] * groups, rel=0.02)
