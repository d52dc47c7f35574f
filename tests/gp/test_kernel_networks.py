"""Gradients reach all that a Gaussian process's kernel is computed from."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lvm_lightning import GPRegressor, load
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.schema import Schema
from lvm_lightning.functional import gp_log_marginal_likelihood
from lvm_lightning.gp.kernel_syntax import parse_kernel
from lvm_lightning.gp.regression import Regression
from lvm_lightning.kernels import Kernel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Projected(Kernel):
    def between(self, a, b):
        return torch.exp(-0.5 * (self.project(a) - self.project(b).T).square())


class InInit(Projected):
    name = "in_init"

    def __init__(self):
        self.project = nn.Linear(4, 1, bias=False)


class OfClass(Projected):
    name = "of_class"
    with seeded(0, torch.device("cpu")):  # this runs on import, before any test's seed
        project = nn.Linear(4, 1, bias=False)


class AsModule(Projected, nn.Module):
    name = "as_module"

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 1, bias=False)


class Frozen(Projected):
    name = "frozen"

    def __init__(self):
        self.project = nn.Linear(4, 1, bias=False).requires_grad_(False)


@pytest.mark.parametrize("name", ["in_init", "of_class", "as_module", "frozen"])
def test_a_network_in_a_kernel_is_trained_unless_frozen_and_is_stored(name, tmp_path):
    """The target follows one oblique direction, which lengthscales alone cannot find."""
    generator, before = np.random.default_rng(0), OfClass.project.weight.clone()
    x = generator.normal(size=(160, 4))
    y = np.tanh(x @ [1, -1, 1, -1]) + 0.02 * generator.normal(size=160)
    estimate = "posterior" if name == "in_init" else "mode"
    model = GPRegressor(name, ard=False, hyperparameters=estimate, restarts=1, random_state=1).fit(x[:60], y[:60])
    assert (model.score(x[60:], y[60:]) > 0.99) == (name != "frozen") and OfClass.project.weight.equal(before)
    model.save(tmp_path / "gp.ckpt")
    np.testing.assert_array_equal(load(tmp_path / "gp.ckpt").predict(x), model.predict(x))


@pytest.mark.parametrize("n", [30, 450])
def test_the_marginal_likelihood_has_a_gradient_in_the_inputs_at_any_size(n):
    rows = torch.randn(n, 3, dtype=torch.float64)
    kernel, x = parse_kernel("rbf(variance=1, lengthscale=1)"), rows[:, :2].clone().requires_grad_()
    process = Regression(replace(Schema.of_tensor(rows), target="x2"), kernel, False, "zero", None)
    process.observe(x, rows[:, 2])
    ours = process.log_marginal_likelihood(process.hyperparameters.theta)
    covariance = torch.exp(-0.5 * (x[:, None] - x).square().sum(2))
    theirs = gp_log_marginal_likelihood(covariance, rows[:, 2], process.hyperparameters()[-1])
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))
