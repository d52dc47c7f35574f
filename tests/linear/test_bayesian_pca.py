import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Gamma, MultivariateNormal, Normal

from lvm_lightning import PPCA, BayesianPCA
from lvm_lightning.linear import em_steps, variational_pca


def draw(seed, n=100, scales=(5, 4, 3, 2, 1, 1, 1, 1, 1, 1), missing=0.0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, len(scales))) * scales
    x = x @ np.linalg.qr(generator.normal(size=(len(scales), len(scales))))[0]
    return np.where(generator.random(x.shape) < missing, np.nan, x)


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_it_finds_the_four_strong_directions(unit):
    assert [BayesianPCA().fit(unit * draw(seed)).n_components_ for seed in range(5)] == [4] * 5


def test_noise_alone_has_no_component_and_too_few_are_named(run, tmp_path):
    x = draw(0, scales=[1] * 5, missing=0.05)
    with pytest.warns(UserWarning, match="No component"):
        model = BayesianPCA().fit(x)
    assert model.transform(x).shape == (100, 0) and model.noise_variance_ == pytest.approx(np.nanvar(x), rel=0.02)
    np.save(tmp_path / "x.npy", x)
    assert run("model=bayesian_pca", "data=table", f"data.path={tmp_path}/x.npy")[1]["n_components"] == 0
    with pytest.warns(UserWarning, match="All 2 components are in use.*raise n_components"):
        BayesianPCA(2).fit(draw(0))


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(5, 40), st.sampled_from([0, 0.3]), st.sampled_from(["shared", "column"]))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_step_lowers_the_elbo(seed, n, missing, noise):
    model = BayesianPCA(noise=noise, max_iter=30).fit(draw(seed, n, missing=missing))
    assert np.diff(model.module_.history["train/elbo"]).min() > -1e-9


@pytest.mark.parametrize(("missing", "noise"), [(0, "shared"), (0.2, "shared"), (0.2, "column")])
def test_the_elbo_and_the_imputations_match_draws_from_the_posterior(missing, noise):
    shape, rate, beta, draws = 0.5, 0.05, 0.3, 20_000
    x = draw(1, 30, (6, 4, 1, 1, 1), missing)
    model = BayesianPCA(noise=noise, prior_shape=shape, prior_rate=rate, mean_precision=beta, tol=1e-10).fit(x)
    gaussian, k = model.module_.gaussian, model.n_components_
    rows = gaussian.standardizer(torch.tensor(x))
    seen, posterior = ~rows.isnan(), em_steps.posterior(rows, gaussian.get(), True)
    counts = seen.sum(0) if noise == "column" else seen.sum()[None]
    norms = gaussian.weight.square().sum(0) + gaussian.weight_cov.expand(5, k, k).sum(0).diagonal()
    factors = [
        MultivariateNormal(posterior.mean, posterior.cov),
        MultivariateNormal(gaussian.weight, gaussian.weight_cov),
        Normal(gaussian.mean, gaussian.mean_var.sqrt()),
        Gamma(shape + 2.5, rate + norms / 2),
        Gamma(shape + counts.double() / 2, (shape + counts / 2) * gaussian.noise[: len(counts)]),
    ]
    z, w, mu, alpha, tau = values = [factor.sample((draws,)) for factor in factors]
    cells = Normal(z @ w.mT + mu[:, None], tau[:, None] ** -0.5)
    terms = [
        (cells.log_prob(rows.nan_to_num()) - gaussian.unit.log()) * seen,
        Normal(0, 1).log_prob(z),
        Normal(0, alpha[:, None] ** -0.5).log_prob(w),
        Normal(0, beta**-0.5).log_prob(mu),
        Gamma(shape, rate).log_prob(torch.cat([alpha, tau], 1)),
        *(-factor.log_prob(value) for factor, value in zip(factors, values, strict=True)),
    ]
    estimates = sum(term.flatten(1).sum(1) for term in terms).numpy()
    assert k > 0 and 30 * model.elbo_ == pytest.approx(estimates.mean(), abs=4 * estimates.std() / draws**0.5)
    expected = (gaussian.unit * (cells.mean.var(0) + gaussian.noise).sqrt()).where(~seen, 0)
    np.testing.assert_allclose(model.impute(x, return_std=True)[1], expected, rtol=0.02)


def test_without_components_the_elbo_is_the_evidence_of_a_gaussian_mean():
    """The rows are not centred, so that the mean's prior counts. So sharp a prior on tau makes q exact."""
    x, beta = 3 + torch.randn(6, 2, dtype=torch.float64), 0.7
    model = em_steps.Parameters(x.new_zeros(2), x.new_zeros(2, 0), x.new_ones(2), x.new_zeros(1, 0, 0))
    priors = variational_pca.Priors(1e7, 1e7, beta)
    found = variational_pca.update(
        em_steps.Expected.of_rows(x, model), model, x.new_zeros(0), priors, variational_pca.Layout(True)
    )
    evidence = MultivariateNormal(x.new_zeros(6), torch.eye(6).to(x) + 1 / beta).log_prob(x.T).sum()
    assert found.elbo.item() == pytest.approx(evidence.item(), abs=1e-4)


def test_with_many_rows_it_becomes_ppca():
    x = draw(0, 20_000)
    np.testing.assert_allclose(BayesianPCA().fit(x).components_, PPCA(4).fit(x).components_, atol=0.01)
