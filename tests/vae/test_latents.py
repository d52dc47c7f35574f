"""Flows, conditional priors, the total correlation, and latents that are shaped, discrete or of several levels."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributions as D
from scipy import stats
from torch import nn

import lvm_lightning as lvm
from lvm_lightning.distributions import Levels
from lvm_lightning.errors import InputError
from lvm_lightning.parts.flow import FlowPrior
from lvm_lightning.parts.posteriors import DiagonalNormal, total_correlation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
GROUP = RANDOM.integers(3, size=300)
X = (
    RANDOM.normal(0, 2, (3, 4))[GROUP]
    + RANDOM.normal(size=(300, 2)) @ RANDOM.normal(0, 0.5, (2, 4))
    + RANDOM.normal(0, 0.6, (300, 4))
)
ROWS = torch.tensor(X[:20])
BRIEF = {"hidden": [8], "max_epochs": 8, "lr": 0.02, "random_state": 0}


def grid_of(size):
    line = torch.linspace(-9, 9, 241)
    return torch.cartesian_prod(*[line] * size).view(-1, size), size * np.log(18 / 240)


@torch.no_grad()
def by_summing(module, z, log_prior, condition=None):
    """Return log p(x) of each of ROWS, as a sum over the points z."""
    return (module.observation(z, condition).log_prob(ROWS[:, None]).double() + log_prior).logsumexp(1).numpy()


@pytest.mark.parametrize("size", [1, 2])
def test_a_flows_score_is_that_of_quadrature_and_its_draws_follow_its_density(size, tmp_path):
    lvm.VAE(size, prior="flow", **BRIEF | {"max_epochs": 15}).fit(X).save(tmp_path / "model.ckpt")
    model, (z, log_cell) = lvm.load(tmp_path / "model.ckpt", eval_samples=20_000), grid_of(size)
    log_prior = model.module_.prior().log_prob(z).detach() + log_cell
    assert log_prior.logsumexp(0).item() == pytest.approx(0, abs=2e-3)
    assert (log_prior - log_cell - D.Normal(0, 1).log_prob(z).sum(1))[z.norm(dim=1) < 2].abs().max() > 0.3
    assert np.abs(model.score_samples(X[:20]) - by_summing(model.module_, z, log_prior)).mean() < 0.02
    drawn, chances = model.module_.sample_latent(20_000), log_prior.exp()
    for power in (1, 2):
        torch.testing.assert_close((drawn**power).mean(0), chances @ z**power, atol=0.06, rtol=0)


def test_the_flows_library_leaves_torchs_checks_on():
    FlowPrior(2, 1)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        D.Normal(0, -1)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Linear(3, 2)

    def forward(self, condition):
        return D.Independent(D.Laplace(self.means(condition), 0.7), 1)


@pytest.mark.parametrize("prior", ["conditional", Shifted()], ids=["built-in", "own"])
def test_a_conditional_prior_scores_and_samples_under_each_condition(prior):
    model = lvm.VAE(2, prior=prior, eval_samples=20_000, **BRIEF).fit(X, condition=GROUP)
    (z, log_cell), module, own = grid_of(2), model.module_, GROUP[:20] == 1
    first, second = (module.prior(torch.eye(3)[[k]]) for k in (0, 1))
    assert (first.mean - second.mean).abs().max() > 0.1
    exact = by_summing(module, z, second.log_prob(z).detach() + log_cell, 1)
    assert np.abs(model.score_samples(X[:20], GROUP[:20]) - exact)[own].mean() < 0.03
    torch.testing.assert_close(module.sample_latent(20_000, condition=1).mean(0), second.mean[0], atol=0.04, rtol=0)
    gappy = np.where(np.eye(20, 4), np.nan, X[:20])
    assert np.isfinite(
        [*model.impute(gappy, True, GROUP[:20]), *model.impute(gappy, condition=GROUP[:20], draws=1)]
    ).all()
    with pytest.raises(InputError, match="give data.condition"):
        lvm.VAE(2, prior=prior).fit(X)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_the_total_correlation_of_a_gaussian(correlation):
    means = D.MultivariateNormal(torch.zeros(2), torch.tensor([[1, correlation], [correlation, 1]])).sample((1500,))
    q = DiagonalNormal(means, torch.full_like(means, np.log(0.25)))
    expected = -0.5 * np.log(1 - (correlation / 1.25) ** 2)
    assert total_correlation(q, q.sample(), 10**5).item() == pytest.approx(expected, abs=0.04)


def test_its_weight_enters_the_objective_and_is_not_passed_over_by_the_written_gradient():
    images = RANDOM.normal(size=(60, 1, 2, 2))
    plain, same, heavy = (
        lvm.VAE(2, beta=2, total_correlation=weight, **BRIEF | {"max_epochs": 2}).fit(images) for weight in (None, 2, 6)
    )
    np.testing.assert_allclose(same.transform(images), plain.transform(images), atol=1e-4)
    terms = heavy.module_.objective(torch.tensor(images))
    torch.testing.assert_close(
        terms["objective"], terms["reconstruction"] - 2 * terms["kl"] - 4 * terms["total_correlation"]
    )
    assert np.abs(heavy.transform(images) - plain.transform(images)).max() > 1e-2
    with pytest.raises(InputError, match="applies only with importance_samples=1"):
        lvm.VAE(total_correlation=6, importance_samples=2).fit(images)


class Encoder(nn.Module):
    def __init__(self, kind, *shape):
        super().__init__()
        self.kind, self.layer = kind, nn.Sequential(nn.Linear(8, int(np.prod(shape))), nn.Unflatten(1, shape))

    def forward(self, x):
        out = self.layer(x)
        if self.kind is D.Normal:
            return D.Independent(D.Normal(out[:, 0], out[:, 1].exp()), 2)
        return D.Independent(self.kind(logits=out), 1)


class Uniform(nn.Module):
    def __init__(self, kind, *shape):
        super().__init__()
        self.kind, self.logits = kind, nn.Parameter(torch.zeros(shape))

    def forward(self):
        return D.Independent(self.kind(logits=self.logits), 1)


class Decoder(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape, self.layer = shape, nn.Linear(int(np.prod(shape)), 4)

    def forward(self, z):
        assert z.shape[1:] == self.shape
        return self.layer(z.flatten(1))


def test_a_latent_with_two_axes_reaches_the_decoder_so_and_scores_as_a_linear_gaussian(tmp_path):
    parts = {"encoder": Encoder(D.Normal, 2, 1, 2), "decoder": Decoder(1, 2)}
    lvm.VAE(**parts, **BRIEF | {"hidden": None}).fit(X).save(tmp_path / "model.ckpt")
    model, (z, log_cell) = lvm.load(tmp_path / "model.ckpt", **parts, eval_samples=20_000), grid_of(2)
    exact = by_summing(model.module_, z, D.Normal(0, 1).log_prob(z).sum(1) + log_cell)
    assert np.abs(model.score_samples(X[:20]) - exact).mean() < 0.03 and model.transform(X).shape == (300, 2)


DISCRETE = {  # the kind, the shape of its logits, and all its values
    "bits": (D.Bernoulli, (3,), torch.tensor([*itertools.product([0.0, 1.0], repeat=3)])),
    "one-hot": (D.OneHotCategorical, (2, 3), torch.eye(3)[torch.tensor([*itertools.product(range(3), repeat=2)])]),
    "numbers": (D.Categorical, (2, 3), torch.tensor([*itertools.product([0.0, 1.0, 2.0], repeat=2)])),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_latents_gradient_and_score_are_those_of_a_sum_over_its_values(name):
    kind, shape, values = DISCRETE[name]
    parts = {"encoder": Encoder(kind, *shape), "prior": Uniform(kind, *shape), "decoder": Decoder(*values.shape[1:])}
    model = lvm.VAE(
        **parts, eval_samples=5000, parameter_uncertainty=False, **BRIEF | {"hidden": None, "max_epochs": 2}
    ).fit(X)
    module, z = model.module_, values.flatten(1)
    log_prior = module.prior().log_prob(values)
    assert np.abs(model.score_samples(X[:20]) - by_summing(module, z, log_prior.detach())).mean() < 0.03
    assert np.isfinite(model.transform(X, True)).all() and model.sample(3).shape == (3, 4)

    log_q = module.posterior(ROWS).log_prob(z[:, None]).T
    elbo = (log_q.exp() * (module.observation(z).log_prob(ROWS[:, None]) + log_prior - log_q)).sum(1).mean()
    weights, module._masks_cells = [module.encoder.layer[0].weight, module.prior.logits], False
    estimate = module.train().objective(ROWS.repeat(2000, 1))["objective"]
    torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (estimate, elbo)), atol=0.02, rtol=0)


def test_two_gaussian_levels_are_a_joint_gaussian():
    top = D.Independent(D.Normal(torch.ones(3, 1), 2.0), 1)
    levels, joint = (
        Levels(top, lambda a: D.Independent(D.Normal(0.5 * a, 1.0), 1)),
        stats.multivariate_normal([1, 0.5], [[4, 2], [2, 2]]),
    )
    for z in (levels.rsample((20_000,)), levels.from_noise(torch.randn(20_000, 3, 2))):
        np.testing.assert_allclose(levels.log_prob(z[:5]), joint.logpdf(z[:5]), rtol=1e-5)
        np.testing.assert_allclose(np.cov(z.flatten(0, 1).T), joint.cov, atol=0.1)


class Chain(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.layer, self.slope = nn.Linear(inputs or 1, 2), nn.Parameter(torch.tensor(0.5))

    def levels(self, means, std):
        top = D.Independent(D.Normal(means[..., :1], std), 1)
        return Levels(top, lambda above: D.Independent(D.Normal(means[..., 1:] + self.slope * above, std), 1))


class ChainPrior(Chain):
    def forward(self):
        return self.levels(self.layer.bias, 1.0)


class ChainEncoder(Chain):
    def forward(self, x):
        return self.levels(self.layer(x), 0.8)


def test_a_model_of_two_levels_scores_as_quadrature_does_in_any_batch():
    model = lvm.VAE(prior=ChainPrior(0), encoder=ChainEncoder(8), eval_samples=20_000, **BRIEF).fit(X)
    (z, log_cell), scores = grid_of(2), model.score_samples(X[:20])
    exact = by_summing(model.module_, z, model.module_.prior().log_prob(z).detach() + log_cell)
    assert np.abs(scores - exact).mean() < 0.03
    np.testing.assert_allclose(model.score_samples(X[3:5]), scores[3:5], atol=1e-4)
