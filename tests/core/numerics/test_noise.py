import torch
from scipy import stats

from lvm_lightning.core.numerics.noise import fresh_uniform, keyed_normal, keyed_uniform, row_keys


def test_a_key_depends_on_its_row_alone():
    rows = (torch.rand(500, 40) < 0.5).float()
    keys = row_keys(rows)
    assert torch.equal(keys, torch.cat([row_keys(row[None]) for row in rows]))
    assert torch.equal(keys, row_keys(rows.double()))
    assert len(keys.unique()) >= 495


def test_equal_values_with_other_bits_share_a_key():
    nan = float("nan")
    assert row_keys(torch.tensor([[0.0, nan]])) == row_keys(-torch.tensor([[0.0, nan]]))


def test_keyed_draws_follow_their_laws():
    keys = row_keys(torch.rand(2000, 3))
    normal = keyed_normal(keys, 2, 3)
    assert stats.kstest(normal[1, :, 2], "norm").pvalue > 0.01
    assert stats.kstest(keyed_uniform(keys, 5)[:, 4], "uniform").pvalue > 0.01
    together = torch.cat([*normal, *keyed_normal(keys, 2, 3, stream=1)], 1)
    assert (torch.corrcoef(together.T) - torch.eye(12)).abs().max() < 0.1


def test_fresh_draws_follow_the_seed():
    like = torch.empty(4, 6)
    torch.manual_seed(1)
    first, second = fresh_uniform(like), fresh_uniform(like)
    torch.manual_seed(1)
    assert torch.equal(fresh_uniform(like), first) and not torch.equal(first, second)
