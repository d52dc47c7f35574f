"""A fitted model is ordinary torch: it has second derivatives, and `torch.func` takes it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import lvm_lightning as lvm
from lvm_lightning.gp.kernels import Matern12

import test_contract as contract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORED = Path(__file__).parent / "stored"
TABLE = pd.read_csv(STORED / "rows.csv").dropna()[:40]
PIXELS = np.load(STORED / "pixels.npy")[:, :, :8, :8]
MIXED = TABLE.assign(b=TABLE["b"].round().abs(), c=np.where(TABLE["c"] > 10, "x", "y"), d=TABLE["d"].round() % 3)
SMALL = {"hidden": [4], "max_epochs": 1, "eval_samples": 2, "random_state": 0}

# A search or a count of neighbours has no derivative, and the VAEs' answers without one are tested apart.
LINEAR = ["ppca", "fa", "amortized_ppca", "amortized_fa", "bayesian_pca", "kalman"]
METHODS = {name: ["log_likelihood", "embed", "reconstruct", "decode"] for name in LINEAR}
METHODS |= {"dp_mixture": ["log_likelihood"], "finite_mixture": ["log_likelihood", "cluster_probabilities"]}
METHODS |= {name: ["log_likelihood", "predict"] for name in ("gp", "bayesian_linear")}
METHODS |= {"pca": ["embed", "decode"], "gp_classifier": ["forward"], "gplvm": ["decode"], "kde": ["log_likelihood"]}
METHODS |= {"vae": ["forward"], "knn": [], "sequence_vae": []}
VARIANTS = {
    "kalman": {"noise": "full"},
    "gp": {"kernel": "matern12 + rbf", "ard": True},
    "gp_classifier": {"inducing": 5},
    "bayesian_linear": {"features": "radial", "centers": 4},
}
AUTOENCODERS = {
    "bernoulli": ({"likelihood": "bernoulli"}, PIXELS[:, :1]),
    "censored": ({"likelihood": "censored", "prior": "vamp", "prior_components": 2}, PIXELS[:, :1]),
    "discretized": ({"likelihood": "discretized", "network": "conv"}, PIXELS),
    "gaussian": ({"likelihood": "gaussian", "variance": "decoder"}, PIXELS),
    "poisson": ({"likelihood": "poisson"}, TABLE.abs().round()),
    "negative_binomial": ({"likelihood": "negative_binomial", "prior": "mixture"}, TABLE.abs().round()),
    "columns": ({"column_types": {"b": "count", "d": "ordinal"}}, MIXED),
}


def differences(function, x, step=1e-5):
    steps = step * torch.eye(x.numel()).to(x).view(-1, *x.shape)
    return torch.stack([(function(x + each) - function(x - each)) / (2 * step) for each in steps], -1)


def assert_ordinary(answer, start):
    """`answer` gives one number. It is followed in two random directions."""
    directions, x = torch.randn(*start.shape, 2).to(start), start.new_zeros(2)

    def function(x):
        return answer(start + directions @ x)

    gradient, size = torch.func.jacrev(function), x.numel()
    expected = differences(function, x)
    close = {"atol": 1e-5 * max(expected.abs().max().item(), 1e-3), "rtol": 1e-5}
    assert expected.any()
    torch.testing.assert_close(gradient(x).flatten(), expected, **close)
    expected = differences(gradient, x).view(size, size)
    for hessian in torch.func.hessian(function)(x), torch.autograd.functional.hessian(function, x):
        torch.testing.assert_close(hessian.view(size, size), expected, **close)
    both = torch.stack([x, x + 0.1])
    torch.testing.assert_close(torch.vmap(function)(both), torch.stack(list(map(function, both))))


def test_every_model_is_listed():
    assert METHODS.keys() == contract.MODELS.keys()


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name, methods in METHODS.items() if methods), *VARIANTS.items()], ids=str
)
def test_an_answer_has_the_derivatives_of_its_differences(name, options):
    model = clone(contract.MODELS[name]).set_params(random_state=0, **options)
    model.set_params(**{"max_iter": 3} if name in ("gp", "gp_classifier", "gplvm", "kalman") else {})
    module = model.fit(*contract.data_for(model, TABLE)).module_.double()
    rows = torch.tensor(TABLE[: 2 if name == "kalman" else 1].to_numpy()) + 0.3

    for method in METHODS[name]:
        x = rows[:, :-1] if module.schema.target and method != "log_likelihood" else rows
        x = torch.full((1, module.latent_dim), 0.3).double() if method == "decode" else x

        def answer(x, method=method):
            found = getattr(module, method)(x)
            return (found[0] if isinstance(found, tuple) else found).flatten()[-1].add(1).sin()

        assert_ordinary(answer, x)


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_so_has_each_likelihood_and_prior_of_a_vae(name):
    options, x = AUTOENCODERS[name]
    model = lvm.VAE(2, **SMALL | options).fit(x)
    module, row = model.module_.double(), model._splits(x, model.module_.needs)[0].train.rows[:1]
    assert_ordinary(lambda z: module.observation(z).log_prob(row).sum(), torch.tensor([[0.3, -0.2]]).double())

    def bound(weights, rows):
        return torch.func.functional_call(Bound(module), weights, rows[None])

    weights, rows = {"module.encoder.2.bias": torch.zeros(4).double()}, torch.cat([row, row.flip(-1)])
    if name in ("bernoulli", "censored", "gaussian"):  # a gradient for each row, as private training takes them
        each = torch.vmap(torch.func.grad(bound), (None, 0))(weights, rows)
        for j, own in enumerate(rows):
            torch.testing.assert_close({key: v[j] for key, v in each.items()}, torch.func.grad(bound)(weights, own))


def test_so_has_the_score_of_numbers_beside_ordinal_answers():
    module = lvm.FactorAnalysis(1, column_types={"d": "ordinal"}, max_iter=2).fit(MIXED[[*"aed"]]).module_
    assert_ordinary(
        lambda x: module.log_likelihood(torch.cat([x, x.new_ones(1)])[None])[0], torch.full((2,), 9.0).double()
    )


class Bound(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module.elbo(x).sum()


def test_a_rough_kernel_keeps_its_distances_and_gradients_at_equal_rows():
    a = 100 + torch.randn(5, 3, dtype=torch.float64)
    a[1], a[2] = a[0], a[0] + 1e-7

    def by_differences(scale):
        return torch.exp(-torch.linalg.vector_norm(scale * (a[:, None] - a), dim=2)).sum()

    def ours(scale):
        return Matern12().between(scale * a, scale * a).sum()

    scale = torch.ones(3).double()
    torch.testing.assert_close(ours(scale), by_differences(scale), atol=1e-12, rtol=0)
    torch.testing.assert_close(torch.func.grad(ours)(scale), torch.func.grad(by_differences)(scale), atol=1e-4, rtol=0)
