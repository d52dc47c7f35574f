"""The bounds of conditions, clusters, counts and holes, against quadrature or enumeration, and what they find."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score
from torch import distributions as D
from torch import nn

from lvm_lightning import PPCA, VAE
from lvm_lightning.data import sparse
from lvm_lightning.data.schema import Schema
from lvm_lightning.errors import InputError
from lvm_lightning.mixture.components import Components
from lvm_lightning.parts.likelihoods import NegativeBinomial, Poisson
from lvm_lightning.parts.posteriors import DiagonalNormal
from lvm_lightning.vae import clusters
from lvm_lightning.vae.count_matrix import CountMatrix
from lvm_lightning.vae.stick_breaking import StickBreakingPrior

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Z, STEP = torch.linspace(-10, 10, 4001)[:, None], 0.005
TINY = {"hidden": [16], "lr": 0.02, "random_state": 0, "val_fraction": 0}


def assert_bounds(module, rows, log_px, tolerance=0.03, **given):
    """`log_px` is (grid, rows). Returns the posterior's weights on the grid."""
    with torch.no_grad():
        log_joint, log_q = (
            log_px + module.prior().log_prob(Z)[:, None],
            module.posterior(rows, **given).log_prob(Z[:, None]),
        )
        elbo = (log_q.exp() * (log_joint - log_q)).sum(0) * STEP
        assert module.elbo(rows, 20_000, **given).tolist() == pytest.approx(elbo.tolist(), abs=2 * tolerance)
    module.eval_samples = 20_000
    exact = log_joint.logsumexp(0) + math.log(STEP)
    assert module.log_likelihood(rows, **given).tolist() == pytest.approx(exact.tolist(), abs=tolerance)
    return log_joint.softmax(0)


@pytest.fixture(scope="module")
def sites():
    random = np.random.default_rng(0)
    site, dose, z = random.choice(["north", "south"], 400), random.uniform(0, 10, 400), random.normal(size=400)
    x = np.column_stack([z + 6 * (site == "south"), dose - z, z]) + 0.3 * random.normal(size=(400, 3))
    return pd.DataFrame(x, columns=list("abc")).assign(site=site, dose=dose)


@pytest.fixture(scope="module")
def conditional(sites):
    return VAE(1, patience=12, **TINY).fit(sites, condition=["site", "dose"])


def test_the_conditional_bound_and_score_match_quadrature(conditional, sites):
    module, rows = conditional.module_, torch.tensor(sites[list("abc")].to_numpy()[:4])
    condition = torch.tensor(np.column_stack([sites["site"] == "south", sites["dose"]])[:4])
    log_px = torch.stack([module.observation(Z, c).log_prob(x) for x, c in zip(rows, condition, strict=True)], 1)
    assert_bounds(module, rows, log_px, condition=condition)
    np.testing.assert_array_equal(conditional.score_samples(sites[:4]), module.log_likelihood(rows, condition))


def test_rows_are_drawn_and_redrawn_under_a_condition(conditional, sites):
    drawn = conditional.sample(2000, condition={"site": "south", "dose": 2})
    assert drawn.mean().tolist() == pytest.approx([6, 2, 0], abs=0.4)
    north = sites[sites["site"] == "north"]
    moved = conditional.inverse_transform(conditional.transform(north), north[["dose"]].assign(site="south"))
    assert np.abs(moved.to_numpy() - north[list("abc")].to_numpy() - [6, 0, 0]).mean() < 0.35


def test_every_form_of_a_condition_means_the_same(conditional, sites):
    rows, names = sites[:1], ["site", "dose"]
    forms = names[::-1], pd.Index(names), rows[names[::-1]], rows.loc[0, names], rows.loc[0, names].tolist()
    z = conditional.transform(rows)
    assert all((conditional.transform(rows, condition=form) == z).all() for form in forms)
    beside = conditional.inverse_transform(pd.DataFrame(z).join(rows[names]).rename(columns=str))
    assert beside.equals(conditional.inverse_transform(z, rows[names]))
    assert "site" not in VAE(max_epochs=1).fit(sites, condition=sites["site"]).module_.schema.value_names


def test_unused_dimensions_hold_no_trace_of_the_condition(sites):
    z = VAE(3, max_epochs=60, **TINY | {"lr": 0.01}).fit_transform(sites[["a", "c", "site"]], condition="site")
    assert (np.ptp(z, axis=0) == 0).any() and z.var(0).max() > 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: m.sample(3), "conditioned on 'site', 'dose'; give condition="),
        (lambda m, t: m.sample(3, condition="north"), "give a dictionary or a data frame"),
        (
            lambda m, t: m.sample(3, condition={"site": "west", "dose": 1}),
            "'west' is a category that the model has not seen",
        ),
        (lambda m, t: m.transform(t.assign(dose=t["dose"].mask(t.index == 7))), "row 7, column 'dose' is missing"),
        (lambda m, t: m.score(t, condition=t[["site", "dose"]][:5]), "condition has 5 rows"),
        (lambda m, t: m.module_.sample(1, [2, 1.0]), "a category's position, 0 to 1"),
        (lambda m, t: m.sample(3, condition=t[:3][["site", "dose"]], cluster=0), "prior=stick_breaking"),
        (lambda m, t: VAE().fit(t, condition="place"), "no column 'place'"),
        (lambda m, t: VAE().fit(t, condition=["site", "does"]), "no column 'does'"),
        (lambda m, t: VAE().fit(t, condition=["place"]), "is 'place' in every row"),
        (lambda m, t: m.score(t, condition=t[["site", "dose"]][::-1]), "index of X in another order"),
        (lambda m, t: VAE(max_epochs=1).fit(t).transform(t, condition=1), "fitted without a condition"),
        (lambda m, t: VAE(1, decoder=nn.Linear(1, 4)).fit(t, condition="site"), r"condition, \(n, 2\), as a second"),
    ],
)
def test_mistakes_with_conditions_are_named(conditional, sites, call, message):
    with pytest.raises(InputError, match=message):
        call(conditional, sites)


def two_groups(size=1):
    prior = StickBreakingPrior(size, 4).double()
    z = torch.cat([torch.randn(20, size) / 3 - 2, torch.randn(12, size) / 3 + 2]).double()
    prior.update(z, True, 0)
    return prior, z


def test_the_stick_breaking_bound_is_the_expectation_that_defines_it():
    """Draws of the sticks, the concentration and the components give the bound's terms in z, cluster by cluster."""
    (prior, z), draws = two_groups(), 200_000
    model, counts, random = prior.mixture, prior.sums.count.numpy(), np.random.default_rng(0)
    q, alpha = Components.given(prior.sums.moments, model.prior), model.weights(prior.sums.count).alpha
    mean, scatter, kappa, nu = (part.flatten().numpy() for part in (q.mean, q.scatter, q.kappa, q.nu))
    q_sticks, q_alpha = stats.beta(1 + counts, alpha + np.array([counts[1], 0])), stats.gamma(3, scale=alpha / 3)
    q_precision = stats.gamma(nu / 2, scale=2 / scatter)
    v, a, precision = (
        q_sticks.rvs((draws, 2), random),
        q_alpha.rvs((draws, 1), random),
        q_precision.rvs((draws, 2), random),
    )
    q_mean, v = stats.norm(mean, (kappa * precision) ** -0.5), v.clip(max=1 - 1e-16)
    mu = q_mean.rvs(random_state=random)
    log_prior = stats.beta(1, a).logpdf(v) + stats.norm(0, (model.prior.kappa * precision) ** -0.5).logpdf(mu)
    log_prior += stats.gamma(1.5, scale=2 / (3 * model.prior.variance)).logpdf(precision)
    log_q = q_sticks.logpdf(v) + q_precision.logpdf(precision) + q_mean.logpdf(mu)
    kl = (log_q - log_prior).sum(1).mean() + (q_alpha.logpdf(a) - stats.gamma(1).logpdf(a)).mean()
    assert prior.n_clusters == 2 and 32 * prior.cost_per_row() == pytest.approx(kl, abs=0.05)
    log_pi = np.log(v) + np.column_stack([np.zeros(draws), np.log1p(-v[:, 0])])
    terms = [special.logsumexp((log_pi + stats.norm(mu, precision**-0.5).logpdf(x)).mean(0)) for x in z[::8, 0].numpy()]
    assert prior.train()().log_prob(z[::8]).tolist() == pytest.approx(terms, abs=0.01)
    bound = prior().log_prob(z).sum().item() - 32 * prior.cost_per_row()
    assert bound == pytest.approx(model.elbo(model.e_step(z, prior.sums)), abs=1e-3)


def test_the_predictive_prior_is_a_density_that_its_draws_follow():
    predictive, grid = two_groups()[0].eval()(), torch.linspace(-400, 400, 160_001).double()[:, None]
    density = predictive.log_prob(grid).exp() * 0.005
    assert density.sum().item() == pytest.approx(1, abs=1e-4)
    draws = predictive.sample((100_000,))
    for limit in (-2.5, -2, 0, 2.3):
        assert (draws < limit).double().mean().item() == pytest.approx(
            density[grid[:, 0] < limit].sum().item(), abs=0.006
        )


@pytest.mark.parametrize("training", [False, True])
def test_its_shares_of_the_kl_add_up(training):
    prior, q = two_groups(3)[0].train(training)(), DiagonalNormal(*torch.randn(2, 5, 3).double())
    z = q.sample((7,))
    torch.testing.assert_close(prior.kl_from(q, z).sum(1), -q.entropy() - prior.log_prob(z).mean(0))


@pytest.mark.parametrize("groups", [1, 3])
def test_the_stick_breaking_prior_finds_the_groups_and_scores_as_quadrature_does(groups, monkeypatch):
    monkeypatch.setattr(clusters, "_FIRST_STEPS", 50)
    random, labels = np.random.default_rng(0), np.arange(300) % groups
    x = (8 * labels + random.normal(size=300))[:, None] * [1, -1, 2] + 0.3 * random.normal(size=(300, 3))
    model = VAE(1, prior="stick_breaking", max_epochs=40, **TINY | {"hidden": []}).fit(x)
    assert model.n_clusters_ == groups and adjusted_rand_score(labels, model.predict(x)) == 1
    assert (model.predict(model.sample(200, cluster=groups - 1)) == groups - 1).mean() > 0.95
    module, rows = model.module_, torch.tensor(x[:3])
    assert_bounds(module, rows, module.observation(Z).log_prob(rows[:, None]).T.detach())
    assert not hasattr(VAE(), "predict") and not hasattr(VAE(max_epochs=1).fit(x).module_, "n_clusters")


def scipy_counts(likelihood, x, output):
    """log p(x | output) for rows (n, d) and outputs (..., 1, d), and the cells' means."""
    x, shares = x.numpy(), np.exp(output.detach().double().numpy())
    mean = np.nansum(x, 1, keepdims=True) * shares / (shares * ~np.isnan(x)).sum(-1, keepdims=True)
    shape = likelihood.log_shape.detach().double().exp().numpy() if hasattr(likelihood, "log_shape") else None
    law = stats.poisson(mean) if shape is None else stats.nbinom(shape, shape / (shape + mean))
    return torch.tensor(np.nansum(law.logpmf(x), -1)), torch.tensor(mean)


@given(st.integers(0, 999), st.booleans(), st.sampled_from([0.2, 5, 3000]))
def test_a_count_likelihood_is_scipys_at_the_rows_total(seed, overdispersed, depth):
    torch.manual_seed(seed)
    x = torch.poisson(depth * torch.rand(6, 4)).double().masked_fill(torch.rand(6, 4) < 0.2 * (seed % 2), math.nan)
    likelihood, output = (
        CountMatrix(Schema.of_tensor(x), NegativeBinomial if overdispersed else Poisson).double(),
        torch.randn(2, 1, 4).double(),
    )
    found = likelihood.log_prob(x, output.expand(2, 6, 4).requires_grad_())
    torch.testing.assert_close(found, scipy_counts(likelihood, x, output)[0], atol=1e-8, rtol=1e-9)


@pytest.fixture(scope="module")
def counts():
    random = np.random.default_rng(0)
    shares = special.softmax(random.normal(size=(200, 1)) * [1, 0, -1, 0.5], 1)
    return random.poisson(random.uniform(3, 30, (200, 1)) * shares)


@pytest.mark.parametrize("likelihood", ["negative_binomial", "poisson"])
def test_the_bound_and_imputations_of_counts_match_quadrature(counts, likelihood):
    module = VAE(1, likelihood=likelihood, max_epochs=20, **TINY).fit(counts).module_
    rows = torch.tensor(counts[:4]).double()
    rows[0, 1] = rows[1, 0] = math.nan
    log_px, means = scipy_counts(module.likelihood, rows, module.decoder(Z)[:, None])
    weights = assert_bounds(module, rows, log_px.float(), 0.06)
    expected = (weights[..., None] * means).sum(0)[rows.isnan()]
    assert (module.impute(rows)[0][rows.isnan()] - expected).abs().max() < 0.5 + 0.1 * expected.max()
    torch.testing.assert_close(module.embed(10 * rows[2:])[0], module.embed(rows[2:])[0])
    torch.testing.assert_close(module.reconstruct(rows[2:]).sum(1).double(), rows[2:].sum(1), atol=1e-3, rtol=0)
    filled, std = module.impute(torch.tensor([[math.nan, 0, 0, 0], [math.nan] * 4]))
    assert std[0, 0] > 0.1 and filled[1].sum().item() == pytest.approx(
        module.likelihood.log_totals[0].exp().item(), abs=2
    )
    assert np.median(module.sample(2000).sum(1)) == pytest.approx(np.median(counts.sum(1)), rel=0.2)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.csc_array])
def test_a_sparse_matrix_gives_the_dense_fit_a_batch_at_a_time(counts, kind, monkeypatch):
    counts, batch = counts[counts.sum(1) > 0], np.arange((counts.sum(1) > 0).sum()) % 2
    dense, largest = VAE(2, likelihood="negative_binomial", max_epochs=2, random_state=0), []
    expected = dense.fit(counts, condition=batch).score_samples(counts, condition=batch)
    monkeypatch.setattr(sparse, "_HELD_CELLS", 0)
    monkeypatch.setattr(sparse, "_BLOCK_CELLS", 200)
    monkeypatch.setattr(
        sparse.SparseRows, "at", lambda s, p, at=sparse.SparseRows.at: largest.append(len(p)) or at(s, p)
    )
    model = VAE(**dense.get_params()).fit(kind(counts), condition=batch)
    np.testing.assert_allclose(model.score_samples(kind(counts), condition=batch), expected, atol=1e-4)
    assert max(largest) <= 100 and model.transform(kind(counts), True, batch)[1].shape == (len(counts), 2)


@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("value", [-1, 2.5])
def test_what_is_no_count_is_refused_by_row_and_column(counts, kind, value):
    model, wrong = VAE(likelihood="poisson", max_epochs=1), counts.astype(float)
    wrong[17, 2] = value
    for method in (model.fit, model.fit(counts).transform):
        with pytest.raises(InputError, match=f"row 17, column 'x2': {value}.* is no count"):
            method(kind(wrong))


@pytest.mark.parametrize("shape", [(200, 10**9), (10**10, 50)])
def test_a_sparse_matrix_past_the_limits_is_refused_before_anything_has_its_size(shape):
    with pytest.raises(InputError, match="the limits are 100,000,000 and 1,000,000"):
        VAE(likelihood="poisson").fit(scipy.sparse.coo_array(([1], ([0], [0])), shape=shape))


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", "discretized"])
def test_holes_are_integrated_out_and_filled(likelihood):
    random = np.random.default_rng(0)
    pixels = special.expit(random.normal(size=(300, 1)) * np.linspace(-2, 2, 6) + random.normal(size=(300, 6)))
    pixels = pixels.round() if likelihood == "bernoulli" else (255 * pixels).round() / 255
    images = np.where(random.random(pixels.shape) < 0.15, np.nan, pixels).reshape(-1, 2, 3)
    model = VAE(1, likelihood=likelihood, max_epochs=25, **TINY).fit(images)
    module, whole = model.module_, torch.tensor(pixels[:3]).float()
    rows = whole.index_fill(1, torch.tensor([5]), math.nan).view(3, 1, 2, 3)
    # The last pixel is summed or integrated out of the complete image's density.
    levels, width = {"bernoulli": (torch.arange(2.0), 1), "discretized": (torch.arange(256) / 255, 1)}.get(
        likelihood, (torch.linspace(-1, 2, 151), 0.02)
    )
    completed = torch.stack([whole.index_fill(1, torch.tensor([5]), level) for level in levels])
    with torch.no_grad():
        by_level = module.observation(Z).log_prob(completed.view(-1, 3, 1, 1, 2, 3)).permute(2, 1, 0) + math.log(width)
    assert_bounds(module, rows, by_level.logsumexp(2))
    chances = (by_level + D.Normal(0, 1).log_prob(Z)[..., None]).logsumexp(0).softmax(1)
    mean, (filled, std) = chances @ levels, model.impute(rows.numpy(), return_std=True)
    np.testing.assert_allclose(filled[:, 0, 1, 2], mean, atol=0.03)
    np.testing.assert_allclose(std[:, 0, 1, 2], (chances @ levels.square() - mean.square()).sqrt(), atol=0.02)
    assert (filled.reshape(3, 6)[:, :5] == whole[:, :5].numpy()).all() and not std.reshape(3, 6)[:, :5].any()


def test_the_intervals_of_holes_hold_where_the_model_is_right_though_training_had_none():
    random = np.random.default_rng(0)
    pixels = (
        0.5 + 0.1 * random.normal(size=(1500, 2)) @ random.normal(size=(2, 16)) + 0.05 * random.normal(size=(1500, 16))
    )
    train, test = np.split(pixels.reshape(-1, 1, 4, 4), [1000])
    holes = random.random(test.shape) < 0.3
    filled, std = VAE(2, hidden=[], lr=0.01, random_state=0).fit(train).impute(np.where(holes, np.nan, test), True)
    assert 0.85 < (np.abs(filled - test) < 1.645 * std)[holes].mean() < 0.95


def test_an_exact_model_fills_holes_as_it_fills_cells():
    x = np.random.default_rng(0).normal(size=(60, 6)).cumsum(1) / 6
    x[::4, 2] = np.nan
    filled = PPCA(2).fit(x.reshape(-1, 1, 2, 3)).impute(x.reshape(-1, 1, 2, 3))
    np.testing.assert_allclose(filled.reshape(x.shape), PPCA(2).fit(x).impute(x), atol=1e-6)


def test_a_sparse_matrix_uses_the_types_of_its_conditions_and_refuses_others():
    counts = scipy.sparse.csr_array(np.random.default_rng(0).poisson(2, (40, 5)))
    model, site = VAE(2, likelihood="poisson", max_epochs=1, random_state=0), pd.DataFrame({"site": np.arange(40) % 3})
    assert (
        model.set_params(column_types={"site": "real"}).fit(counts, condition=site).module_.schema.conditions[0].kind
        == "real"
    )
    with pytest.raises(InputError, match="column_types does not apply to a sparse matrix"):
        model.set_params(column_types={"x0": "real"}).fit(counts, condition=site)
