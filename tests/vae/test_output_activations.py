"""A user's decoder that ends in a bounded activation is used rightly, or refused."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from lvm_lightning import VAE, load
from lvm_lightning.errors import InputError
from lvm_lightning.vae.output_activations import last_activation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GREY = (load_digits().images[:100, None] / 16).astype(np.float32)
BRIEF = {"hidden": [8], "max_epochs": 3, "eval_samples": 4, "random_state": 0}


def decoder(*ending, outputs=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, outputs), *ending)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (lambda z: z.sigmoid().T.reshape(2, 1, 2).double()[:, 0].clamp(0.1, 0.9), "sigmoid"),
        (nn.Softplus(), "softplus"),
        (lambda z: 3 * z.tanh(), None),
        (lambda z: torch.cat([z.sigmoid(), z], 1), None),
        (nn.LogSoftmax(1), None),
        (lambda z: z, None),
    ],
)
def test_the_last_activation_is_found_behind_changes_of_shape(network, expected):
    assert last_activation(network, torch.zeros(2, 2)) == expected


@pytest.mark.parametrize("likelihood", ["auto", "bernoulli"])
def test_a_sigmoid_gives_the_fit_of_its_logits_and_loads(likelihood, tmp_path):
    logits = VAE(2, decoder=decoder(), likelihood="bernoulli", **BRIEF).fit(GREY)
    chances = VAE(2, decoder=decoder(nn.Sigmoid()), likelihood=likelihood, **BRIEF).fit(GREY)
    np.testing.assert_allclose(chances.score_samples(GREY), logits.score_samples(GREY), rtol=1e-4)
    assert any("ends in a sigmoid" in choice for choice in chances.choices_)
    chances.save(tmp_path / "model.ckpt")
    assert load(tmp_path / "model.ckpt", decoder=decoder(nn.Sigmoid())).score(GREY) == chances.score(GREY)


def test_means_may_be_bounded_as_the_pixels_are():
    model = VAE(2, decoder=decoder(nn.Tanh()), **BRIEF).fit(2 * GREY - 1)
    expected = model.module_.decoder(torch.ones(1, 2)).detach()
    np.testing.assert_allclose(model.inverse_transform(np.ones((1, 2))).reshape(1, -1), expected)


@pytest.mark.parametrize(
    ("x", "likelihood", "ending"),
    [
        (GREY, "censored", nn.Sigmoid()),
        (GREY, "bernoulli", nn.ReLU()),
        (2 * GREY - 1, "gaussian", nn.Sigmoid()),
        (16 * GREY.reshape(100, -1), "poisson", nn.Softmax(1)),
        (np.random.default_rng(0).random((50, 64)), "auto", nn.Sigmoid()),
    ],
)
def test_any_other_bound_is_refused_and_the_remedy_works(x, likelihood, ending):
    with pytest.raises(InputError, match=f"leave the {type(ending).__name__.lower()} out"):
        VAE(2, decoder=decoder(ending), likelihood=likelihood, **BRIEF).fit(x)
    assert np.isfinite(VAE(2, decoder=decoder(), likelihood=likelihood, **BRIEF).fit(x).score(x))
