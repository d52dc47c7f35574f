import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lvm_lightning as lvm
from lvm_lightning import GPRegressor
from lvm_lightning.errors import InputError
from lvm_lightning.gp import deep_kernel

from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
PLACES = RANDOM.integers(0, 6, 80)
IMAGES = (RANDOM.integers(0, 40, (80, 1, 6, 6)) + 200 * np.eye(6, dtype=int)[PLACES][:, None, None]).astype(np.uint8)


def convolution(activation=nn.Tanh):
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), activation(), nn.Dropout(0.05), nn.Flatten(), nn.Linear(32, 2)
    )


def test_it_beats_the_plain_kernel_on_a_step():
    generator = np.random.default_rng(2)
    x = generator.uniform(-1, 1, (1100, 1))
    y = np.sign(x[:, 0]) + 0.05 * generator.normal(size=len(x))
    plain, deep = (GPRegressor(network=widths, random_state=0).fit(x[:100], y[:100]) for widths in (None, [32, 32, 2]))
    assert deep.converged_ and deep.score(x[100:], y[100:]) > plain.score(x[100:], y[100:])
    assert deep.log_likelihood(x[100:], y[100:]).mean() > plain.log_likelihood(x[100:], y[100:]).mean() + 0.2


def test_what_is_kept_is_the_best_on_held_out_rows(monkeypatch):
    monkeypatch.setattr(deep_kernel, "_PATIENCE", 8)
    x, y = RANDOM.normal(size=(60, 10)), RANDOM.normal(size=60)  # which the network can only learn by heart
    model = GPRegressor(network=[32, 2], random_state=0).fit(x, y)
    best = int(np.argmax(scores := model.module_.history["val/log_likelihood"]))
    assert len(scores) <= best + 9 and scores[-1] < scores[best] - 0.1
    np.testing.assert_array_equal(clone(model).set_params(max_iter=best + 1).fit(x, y).predict(x), model.predict(x))


@pytest.mark.parametrize("options", [{}, {"inducing": 10, "likelihood": "poisson"}])
def test_a_users_network_takes_images_and_is_recognized_on_loading(options, tmp_path):
    network = convolution()
    before = network[0].weight.clone()
    model = GPRegressor(network=network, max_iter=5, random_state=0, **options).fit(IMAGES[:60], 10 * PLACES[:60])
    assert model.score(IMAGES[60:], 10 * PLACES[60:]) > 0.9 and torch.equal(before, network[0].weight)
    model.save(path := tmp_path / "deep.ckpt")
    np.testing.assert_array_equal(lvm.load(path, network=convolution()).predict(IMAGES), model.predict(IMAGES))
    np.testing.assert_allclose(model.predict(IMAGES[:3] / 255), model.predict(IMAGES)[:3], atol=1e-3)
    with pytest.raises(InputError, match="is not the one that"):
        lvm.load(path, network=convolution(nn.ReLU))
    with pytest.raises(InputError, match="trained with your own network"):
        lvm.load(path)


def test_images_and_two_targets_from_a_users_own_loader():
    y = torch.tensor(np.column_stack([PLACES, -2.0 * PLACES]) + 0.1 * RANDOM.normal(size=(80, 2)))
    loader, module = (
        DataLoader(TensorDataset(torch.tensor(IMAGES), y), 32),
        lvm.models.GPModule(network=[8, 2], max_iter=4),
    )
    (trainer := own_trainer(max_epochs=2)).fit(module, loader)
    torch.testing.assert_close(torch.cat(trainer.predict(module, loader)), y, atol=0.6, rtol=0)


def test_images_need_a_network():
    with pytest.raises(InputError, match="only gp with a network takes"):
        GPRegressor().fit(IMAGES, PLACES)
