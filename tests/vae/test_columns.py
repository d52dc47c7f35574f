import numpy as np
import pytest
import torch
from scipy import special, stats

from lvm_lightning.data.schema import Column, Schema
from lvm_lightning.vae.columns import Columns
from lvm_lightning.vae.observation import MIN_STD

COLUMNS = (
    Column("colour", "categorical", categories=("b", "g", "r")),
    Column("time", "real", center=1.7e9, scale=2.0),
    Column("visits", "count", center=3.0, scale=2.0),
    Column("ill", "binary", categories=(0, 1)),
)
OUTPUT = np.array([0.2, -1.0, 0.5, 0.3, -0.4, 1.1, 0.1, 0.9])


@pytest.fixture
def likelihood():
    return Columns(Schema((4,), COLUMNS), shared=False).float()


@pytest.fixture
def laws():
    shape = np.exp(2.0)
    return (
        stats.rv_discrete(values=(range(3), special.softmax(OUTPUT[:3]))),
        stats.norm(1.7e9 + 2 * 0.3, 2 * (np.exp(-0.4) + MIN_STD)),
        stats.nbinom(shape, shape / (shape + np.exp(1.1))),
        stats.bernoulli(special.expit(0.9 - 0.1)),
    )


@pytest.mark.parametrize("gap", [None, 0, 1, 2, 3])
def test_a_row_scores_the_sum_over_its_observed_cells(likelihood, laws, gap):
    row = [2, 1.7e9 + 1.25, 7, 1]
    terms = [
        law.logpdf(cell) if j == 1 else law.logpmf(cell) for j, (law, cell) in enumerate(zip(laws, row, strict=True))
    ]
    if gap is not None:
        row[gap], terms[gap] = np.nan, 0
    observed = likelihood.observe(torch.tensor([row], dtype=torch.float64), torch.float32)
    assert likelihood.log_prob(observed, torch.tensor(OUTPUT[None]).float()).item() == pytest.approx(
        sum(terms), rel=1e-5
    )
    assert likelihood.features(observed).isfinite().all()


@torch.no_grad()
def test_draws_and_summaries_follow_the_laws(likelihood, laws):
    output = torch.tensor(OUTPUT).float()
    draws = likelihood.sample(output.expand(100_000, -1))
    assert draws.mean(0).tolist() == pytest.approx([law.mean() for law in laws], abs=0.03)
    assert draws.std(0).tolist() == pytest.approx([law.std() for law in laws], rel=0.02)
    value, spread = likelihood.mixture(None, output[None, None], torch.ones(1, 1))
    assert value[0].tolist() == pytest.approx([2, laws[1].mean(), 3, 1], abs=1e-5)
    assert spread[0].tolist() == pytest.approx([laws[0].pmf(2), laws[1].std(), laws[2].std(), laws[3].pmf(1)], rel=1e-5)
