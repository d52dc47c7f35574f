import pytest
import torch
from torch import distributions as D

from lvm_lightning.parts.posteriors import DiagonalNormal
from lvm_lightning.parts.priors import GaussianMixture, VampPrior


@pytest.fixture
def mixtures():
    logits, mean, log_var = torch.randn(4).double(), torch.randn(4, 3).double(), torch.randn(4, 3).double()
    reference = D.MixtureSameFamily(D.Categorical(logits=logits), D.Independent(D.Normal(mean, (log_var / 2).exp()), 1))
    return GaussianMixture(logits, mean, log_var), reference


def test_mixture_density_and_draws_match_torch(mixtures):
    ours, reference = mixtures
    z = torch.randn(5, 7, 3).double()
    torch.testing.assert_close(ours.log_prob(z), reference.log_prob(z))
    draws = ours.sample((100_000,))
    torch.testing.assert_close(draws.mean(0), reference.mean, atol=0.03, rtol=0)
    torch.testing.assert_close(draws.var(0), reference.variance, atol=0, rtol=0.03)


def test_shares_of_the_kl_add_up_to_it(mixtures):
    ours, reference = mixtures
    q = D.Normal(torch.randn(6, 3).double(), torch.rand(6, 3).double() + 0.1)
    z = q.sample((10,))
    expected = -q.entropy().sum(1) - reference.log_prob(z).mean(0)
    for by_dimension in (True, False):
        torch.testing.assert_close(
            ours.kl_from(DiagonalNormal(q.mean, q.variance.log()), z, by_dimension).sum(1), expected
        )


def test_vamp_prior_is_the_mean_of_its_posteriors():
    prior = VampPrior(2, 5, (2,))
    with torch.no_grad():
        prior.initialize(torch.randn(50, 2))
    z = torch.randn(9, 2)
    posteriors = D.Normal(2 * prior.pseudo_inputs, (prior.pseudo_inputs / 2).exp())
    expected = posteriors.log_prob(z[:, None]).sum(2).exp().mean(1).log()
    prior.encode = lambda u: DiagonalNormal(2 * u, u)
    torch.testing.assert_close(prior().log_prob(z), expected)
