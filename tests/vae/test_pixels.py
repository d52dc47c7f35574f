import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import lvm_lightning as lvm
from lvm_lightning.core.numerics.densities import censored_logistic_log_prob, censored_logistic_moments
from lvm_lightning.data.schema import Schema
from lvm_lightning.vae.pixels import suited_likelihood

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DIGITS = load_digits()
GREY = torch.tensor(DIGITS.images[:60, None] / 16)
PHOTOS = torch.randint(256, (20, 3, 5, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@given(st.floats(-2, 3), st.floats(0.01, 2), st.sampled_from([(0, 1), (0, math.inf), (-math.inf, 0.5)]))
def test_the_censored_logistic_matches_scipy(location, scale, ends):
    law, x = stats.logistic(location, scale), torch.tensor([-0.3, 0, 0.2, 0.5, 1, 1.4], dtype=torch.float64)
    mean, spread, low, high = torch.tensor([location, scale, *ends], dtype=torch.float64)
    expected = np.where(x <= low, law.logcdf(x), np.where(x >= high, law.logsf(x), law.logpdf(x)))
    np.testing.assert_allclose(censored_logistic_log_prob(x, mean, spread.log(), low, high), expected, atol=1e-9)
    t = np.linspace(-30, 30, 60_001)
    values, weights = (location + scale * t).clip(*ends), stats.logistic.pdf(t) / 1000
    moments = weights @ values, weights @ (values - weights @ values) ** 2
    np.testing.assert_allclose(censored_logistic_moments(mean, spread, low, high), moments, atol=1e-6)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (GREY, "censored"),
        ((255 * GREY).to(torch.uint8), "censored"),
        (GREY * 65535, "censored"),
        (2 * GREY - 1, "censored"),
        (GREY.masked_fill(GREY == 0.5, math.nan), "censored"),
        (GREY.round(), "bernoulli"),
        ((255 * GREY.round()).to(torch.uint8), "bernoulli"),
        (GREY + torch.randn(GREY.shape, generator=torch.Generator().manual_seed(0)), "gaussian"),
        (PHOTOS, "discretized"),
        (PHOTOS / 255, "discretized"),
        (PHOTOS / 256, "censored"),
        ((255 * GREY).to(torch.uint8).repeat(1, 3, 1, 1), "censored"),
    ],
)
def test_the_pixels_decide_the_likelihood(images, expected):
    assert suited_likelihood(Schema.of_images(images), images, has_own_decoder=False) == expected


@pytest.fixture(scope="module")
def ones():
    """A model of the 1s and 7s, which have more background than other digits."""
    images = DIGITS.images[np.isin(DIGITS.target, (1, 7))] / 16
    model = lvm.VAE(hidden=[64], lr=0.01, max_epochs=30, eval_samples=20, random_state=0)
    return model.fit(images[::2]), images[1::2]


def test_grey_pictures_are_drawn_and_filled_within_their_range(ones):
    model, new = ones
    drawn = model.sample(500)
    assert drawn.min() == 0 and drawn.max() == 1
    assert [(drawn == end).mean() for end in (0, 1)] == pytest.approx([(new == end).mean() for end in (0, 1)], abs=0.04)
    holes = np.random.default_rng(0).random(new.shape) < 0.3
    filled, std = model.impute(np.where(holes, np.nan, new), return_std=True)
    assert np.mean(std[holes] ** 2) ** 0.5 == pytest.approx(np.mean((filled - new)[holes] ** 2) ** 0.5, rel=0.2)


def test_emptier_and_fuller_pictures_both_rank_as_anomalies(ones):
    model, new = ones
    for others in (DIGITS.images[DIGITS.target == 0] / 16, np.where(new > 0.8, 1.0, 0).transpose(0, 2, 1)):
        scores = model.score_samples(np.concatenate([new, others]))
        assert roc_auc_score(np.arange(len(scores)) >= len(new), -scores) > 0.95


def test_the_depth_of_the_pixels_changes_only_the_unit(tmp_path):
    deep = (GREY.numpy() * 16 * 4095).astype(np.uint16)
    first, second = (lvm.VAE(hidden=[8], max_epochs=2, random_state=0).fit(x) for x in (GREY, deep))
    second.save(tmp_path / "deep.ckpt")
    second, unit = lvm.load(tmp_path / "deep.ckpt"), 16 * 4095
    np.testing.assert_allclose(second.score_samples(deep) + 64 * math.log(unit), first.score_samples(GREY), atol=0.01)
    np.testing.assert_allclose(second.sample(5) / unit, first.sample(5), atol=1e-4)
