import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lvm_lightning as lvm
from lvm_lightning.data.schema import Schema
from lvm_lightning.evaluations import nearness, sample_auc
from lvm_lightning.vae.calibration import Marginals, _without_single_cells

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def households(n, seed):
    random = np.random.default_rng(seed)
    z = random.choice([-1.5, 1.5], n) + random.normal(0, 0.3, n)
    columns = {"rent": np.maximum(0, z + random.normal(size=n)), "wait": z + random.exponential(2, n)}
    return pd.DataFrame(columns | {"age": 3 * z + random.uniform(-2, 2, n), "visits": random.poisson(np.exp(z / 2))})


def test_calibrated_samples_have_the_tables_heaps_and_skew_and_do_not_copy(tmp_path):
    train, test = households(600, 0), households(600, 1)
    model = lvm.VAE(hidden=[16], lr=0.01, max_epochs=25, column_types={"visits": "count"}, random_state=0).fit(train)
    drawn, plain = model.sample(600), model.sample(600, calibrated=False)
    assert sample_auc(test, drawn) < sample_auc(test, plain) - 0.05 and nearness(train, test, drawn) < 0.54
    many = model.sample(5000)
    assert all(stats.ks_2samp(many[name], train[name]).statistic < 0.05 for name in train)
    assert not (many["visits"] % 1).any() and many["wait"].value_counts().max() < 3  # no heap; float32 noise can tie
    model.save(tmp_path / "model.ckpt")
    pd.testing.assert_frame_equal(lvm.load(tmp_path / "model.ckpt").sample(600), drawn)


def test_gaps_that_hide_large_cells_do_not_shrink_a_model_that_is_right():
    z = torch.randn(4000, 1, dtype=torch.float64)
    rows = (z + 0.3 * torch.randn(4000, 1)).masked_fill(z > 0.5, torch.nan)
    marginals = Marginals.of(schema := Schema.of_tensor(rows), rows, z + 0.3 * torch.randn(4, 4000, 1))
    points = torch.tensor([[-2.0], [0], [1], [2]]).double()
    torch.testing.assert_close(marginals.applied(schema, points), points, atol=0.15, rtol=0)


@given(st.integers(0, 30), st.integers(0, 2**16))
def test_no_cell_of_a_single_row_is_stored(singles, seed):
    own = np.random.default_rng(seed).normal(size=singles)
    cells = _without_single_cells(np.concatenate([own, np.zeros(50)]))
    assert not np.isin(cells, own).any() and (cells == 0).sum() >= 50 and (np.diff(cells) >= 0).all()
