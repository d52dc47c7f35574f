import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.data.batches import Batches
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.errors import InputError


def divide(n, needs, *holdout):
    division = Division(n, needs, Holdout(*holdout))
    parts = division.parts_of(Part(torch.arange(n)))
    return {name: part.rows.numpy() for name, part in parts.items()}, division.notes


@given(st.integers(10, 500), st.floats(0, 0.4), st.floats(0.01, 0.4), st.integers(0, 99))
def test_parts_cover_every_row_once_and_test_rows_ignore_validation(n, val, test, seed):
    parts, _ = divide(n, Needs(), val, test, seed)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(n))
    assert np.array_equal(parts["test"], divide(n, Needs(val_fraction=0.1), None, test, seed)[0]["test"])


def test_data_is_fitted_whole_unless_the_model_stops_early_and_says_so():
    parts, notes = divide(50, Needs(), None, None, 0)
    assert list(parts) == ["train"] and not notes
    parts, notes = divide(50, Needs(val_fraction=0.1), None, None, 0)
    assert len(parts["val"]) == 5 and notes[0].startswith("5 rows are held out")


def test_nothing_left_to_train_on():
    with pytest.raises(InputError, match="lower val_fraction or test_fraction"):
        divide(10, Needs(), 0.5, 0.5, 0)


@given(st.integers(1, 50), st.integers(1, 60))
def test_an_epoch_has_each_row_once(n, size):
    batches = Batches(Part(torch.arange(n)), None, size, shuffle=True)
    epoch = list(batches)
    assert len(epoch) == len(batches) and sorted(torch.cat(epoch).tolist()) == list(range(n))
