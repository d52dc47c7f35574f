import pytest
import torch
from scipy import stats

from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.vae.observation import MIN_STD
from lvm_lightning.vae.pixels import BinaryPixels, DiscretizedPixels, RealPixels

IMAGE = Schema((1, 4, 5))


def test_training_binarizes_afresh_at_the_grey_level():
    grey = torch.linspace(0, 255, 20).to(torch.uint8).view(1, 1, 4, 5).expand(20_000, -1, -1, -1)
    likelihood = BinaryPixels(IMAGE)
    first, second = (likelihood.observe(grey, torch.float32) for _ in range(2))
    assert not torch.equal(first, second)
    assert first[:, 0].max() == 0 and first[:, -1].min() == 1
    torch.testing.assert_close(first.mean(0), grey[0].flatten() / 255, atol=0.015, rtol=0)


def test_evaluation_binarizes_each_image_one_way_and_without_bias():
    grey = torch.randint(256, (5000, 1, 4, 5), dtype=torch.uint8)
    likelihood = BinaryPixels(IMAGE).eval()
    binary = likelihood.observe(grey, torch.float32)
    assert torch.equal(binary[7:9], likelihood.observe(grey[7:9] / 255, torch.float32))
    assert (binary - grey.flatten(1) / 255).mean(0).abs().max() < 0.02


def test_discretized_draws_follow_its_masses():
    likelihood, output = DiscretizedPixels(Schema((1, 1, 1))), torch.tensor([[0.1, -3.0]])
    masses = likelihood.log_prob(torch.arange(256.0)[:, None] / 255, output).exp()
    counts = (likelihood.sample(output.expand(200_000, 2)) * 255).round().long().flatten().bincount(minlength=256)
    assert (counts.cumsum(0) / 200_000 - masses.cumsum(0)).abs().max() < 0.004


@pytest.mark.parametrize("shared", [True, False])
def test_gaussian_matches_scipy(shared):
    likelihood = RealPixels(IMAGE, shared)
    x, output = torch.rand(3, 20), torch.randn(3, likelihood.n_outputs)
    std = (1 if shared else output[:, 20:].exp()) + MIN_STD
    expected = stats.norm.logpdf(x, output[:, :20], std).sum(1)
    assert likelihood.log_prob(x, output).tolist() == pytest.approx(expected, rel=1e-5)


def test_a_floor_that_holds_is_reported():
    likelihood = RealPixels(IMAGE, shared=False)
    output = torch.zeros(1, 40)
    assert likelihood.at_floor(output) == []
    output[0, 20:25] = -20
    assert likelihood.at_floor(output) == ["25.0% of the pixels"]


def test_pixels_out_of_range_are_refused():
    with pytest.raises(InputError, match="from 0 to 1, and the data runs from -1 to -1"):
        BinaryPixels(IMAGE).check(-torch.ones(2, 1, 4, 5))
