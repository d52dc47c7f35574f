"""Rows whose cells all but determine each other, as those of a spectrum do."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import lvm_lightning as lvm
from lvm_lightning.core.training import steadying
from lvm_lightning.core.training.steadying import SpikeClipper, steady_pace
from lvm_lightning.errors import InputError
from lvm_lightning.models import AmortizedPPCAModule, VAEModule

from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spectra(seed, rows=48, channels=400):
    generator, at = np.random.default_rng(seed), np.linspace(0, 1, channels)
    peaks = np.exp(-(((at - np.linspace(0, 1, 6)[:, None]) / 0.2) ** 2))
    baseline = generator.standard_t(4, size=(rows, 1))
    return baseline + 0.2 * generator.normal(size=(rows, 6)) @ peaks + 0.02 * generator.normal(size=(rows, channels))


@pytest.mark.parametrize("seed", [3, 4])
def test_the_default_fit_of_a_spectrum_does_not_blow_up(seed):
    """With plain Adam, these fall from about -1,400 to below -40,000,000."""
    curve = lvm.VAE(max_epochs=15, random_state=seed).fit(spectra(seed)).module_.history["train/objective"]
    assert curve[-1] > curve[0] and min(curve) > 10 * curve[0]


@pytest.mark.parametrize("kind", [lvm.PPCA, lvm.FactorAnalysis])
def test_nor_does_an_amortized_models(kind):
    model = kind(4, inference="amortized", parameter_uncertainty=False, max_epochs=10, random_state=0)
    curve = model.fit(spectra(3, 200)).module_.history["train/objective"]
    assert curve[-1] > curve[0] > -2000 and min(curve) > -2000


def test_nor_does_that_of_a_series_of_spectra():
    x = spectra(0, 300, 200).cumsum(0)
    curve = lvm.SequenceVAE(max_epochs=4, random_state=0).fit(x).module_.history["train/objective"]
    assert curve[-1] > curve[0] > -50_000


@pytest.mark.parametrize(("side", "network"), [(28, "mlp"), (40, "conv")])
def test_pictures_that_differ_mostly_in_brightness_are_fitted_better_than_by_plain_adam(side, network, monkeypatch):
    pictures = spectra(1, 100, side**2).reshape(-1, 1, side, side)
    model = lvm.VAE(network=network, max_epochs=12, eval_samples=2, random_state=1)
    steadied = model.fit(pictures).score(pictures)
    monkeypatch.setattr(steadying, "_TOLERATED_PACE", 0)
    assert steadied > model.fit(pictures).score(pictures) + 50


def test_ordinary_pictures_get_plain_adam():
    pictures = load_digits().images[:200, None] / 16
    assert lvm.VAE(max_epochs=1).fit(pictures).module_._optimization.steadying() is None


@pytest.mark.parametrize("module", [AmortizedPPCAModule, VAEModule])
def test_an_infinite_cell_is_named_as_such(module):
    rows = torch.randn(20, 3).index_put((torch.tensor(3), torch.tensor(1)), torch.tensor(torch.inf))
    with pytest.raises(InputError, match="is infinite"):
        own_trainer(max_epochs=1).fit(module(latent_dim=1), DataLoader(rows, 10))


@pytest.mark.parametrize(("copies", "expected"), [(4, 1), (32, 1), (320, 0.1)])
def test_a_step_moves_a_unit_no_further_for_more_copies_of_a_column(copies, expected):
    column = torch.tensor([-1.0, 1.0]).repeat(10)[:, None]
    with_idle_flags = torch.cat([column.expand(-1, copies), torch.zeros(20, copies)], 1)
    assert steady_pace(with_idle_flags) == pytest.approx(expected)


def test_only_a_spike_is_shortened_and_an_overflow_is_forgotten():
    clipper, weight, lengths = SpikeClipper(torch.zeros(())), torch.zeros(2, requires_grad=True), []
    for length in (torch.inf, 2, 2, 2e6, 3):
        weight.grad = length * torch.tensor([0.6, 0.8])
        clipper([weight])
        lengths.append(weight.grad.norm().item())
    assert lengths[1:] == pytest.approx([2, 2, 4, 3], rel=1e-5)
