"""The linear models' standard deviations and draws include the uncertainty of their parameters."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes
from scipy.stats import norm, sem
from sklearn.base import clone

from lvm_lightning import PCA, PPCA, BayesianPCA, FactorAnalysis, load
from lvm_lightning.linear import factor_gibbs
from lvm_lightning.linear.factor_errors import Draws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATTERN = {"a": ["x0", "x2", "x4"], "b": ["x1", "x3", "x5"]}


def table(rows, weight, seed, missing=0.1):
    """Return the factors, the complete rows, and those with gaps."""
    generator, weight = np.random.default_rng(seed), np.array(weight, float)
    z = generator.normal(size=(rows, weight.shape[1]))
    x = z @ weight.T + generator.normal(size=(rows, len(weight)))
    return z, x, np.where((generator.random(x.shape) < missing) & (np.arange(len(weight)) > 0), np.nan, x)


def metropolis(x, mask, isotropic, is_confirmatory):
    """Return the posterior means of the covariance and of the mean, under the priors that the sampler states."""
    generator, (d, k), chains = np.random.default_rng(0), mask.shape, 120
    center, scatter, noises = x.mean(0), np.cov(x.T) * (len(x) - 1), 1 if isotropic else d

    def log_density(point):
        ratios, lower, log_noise, log_psi = np.split(point, np.cumsum([d * k, 1, noises]), 1)
        ratios, psi, std = ratios.reshape(-1, d, k), np.exp(log_psi[:, 0]), np.exp(log_noise / 2)
        prior = log_psi[:, 0] * (1 + k * (k + 1) / 2) - psi - lower[:, 0] ** 2 / 2
        if is_confirmatory:  # the loadings are u_j sqrt(Phi_ff D_j), and the spare entries hold log Phi_ff
            log_phi, rho = ratios[:, [1, 0], [0, 1]], np.tanh(lower[:, 0])
            spare = 1 - mask - np.pad([[0, 1], [1, 0]], [(0, d - 2), (0, 0)])
            squares = ((ratios * mask) ** 2 / np.exp(log_phi)[:, None]).sum((1, 2)) + ((ratios * spare) ** 2).sum(
                (1, 2)
            )
            prior += lower[:, 0] ** 2 / 2 - squares / 2 - log_phi @ (mask.sum(0) + 3) / 2 - 2 * np.log1p(-(rho**2))
            prior -= psi * np.exp(-log_phi).sum(1) / (2 - 2 * rho**2)
            common = (ratios * mask) @ (np.eye(2) + rho[:, None, None] * (1 - np.eye(2))) @ (ratios * mask).mT
        else:  # Phi is integrated out
            prior -= (k + 1 + d) / 2 * np.linalg.slogdet(psi[:, None, None] * np.eye(k) + ratios.mT @ ratios)[1]
            common = ratios @ ratios.mT
        cov = (common + np.eye(d)) * std[:, :, None] * std[:, None]
        fit = (len(x) - 1) * np.linalg.slogdet(cov)[1] + np.linalg.solve(cov, scatter).trace(0, 1, 2)
        return prior - fit / 2, cov

    point = 0.3 * generator.normal(size=(chains, d * k + noises + 2))
    point[:, : d * k] += mask.ravel()
    (density, cov), kept = log_density(point), []
    for _ in range(1500):
        steps = point[generator.permutation(chains)] - point[generator.permutation(chains)]  # differential evolution
        trial = point + 0.5 * steps * (generator.random(point.shape) < generator.random((chains, 1)))
        new, new_cov = log_density(trial)
        moves = np.log(generator.random(chains)) < new - density
        point[moves], density[moves], cov[moves] = trial[moves], new[moves], new_cov[moves]
        kept.append(cov.copy())
    return np.mean(kept[600:], (0, 1)), center


@pytest.mark.parametrize(
    ("mask", "isotropic", "is_confirmatory"),
    [(np.ones((3, 1)), False, False), (np.ones((4, 2)), True, False), (np.tile(np.eye(2), (2, 1)), False, True)],
    ids=["fa", "ppca", "pattern"],
)
def test_the_sampler_agrees_with_metropolis_on_the_dense_likelihood(mask, isotropic, is_confirmatory, monkeypatch):
    monkeypatch.setattr(factor_gibbs, "_MOST_CHAINS", 200)
    monkeypatch.setattr(factor_gibbs, "_MOST_DRAWS", 4000)
    x, d = table(14, mask, 1)[1], len(mask)
    problem = factor_gibbs.Problem(x, mask, np.ones(d), np.zeros(d), mask if is_confirmatory else None, isotropic, 0)
    mean, weight, noise, *_ = factor_gibbs.sample(problem)
    expected, center = metropolis(x, mask, isotropic, is_confirmatory)
    unit = np.outer(*[expected.diagonal() ** 0.5] * 2)
    np.testing.assert_allclose(
        ((weight @ weight.mT).mean(0) + np.diag(noise.mean(0))) / unit, expected / unit, atol=0.04
    )
    np.testing.assert_allclose(mean.mean(0), center, atol=0.03)
    np.testing.assert_allclose(mean.var(0), expected.diagonal() / len(x), rtol=0.12)


@settings(max_examples=3)
@given(st.integers(0, 99), st.sampled_from([PPCA(2), FactorAnalysis(2, rotation="oblimin")]))
def test_a_standard_deviation_is_the_error_of_the_fitted_answer_over_the_draws(seed, model):
    x = table(25, np.tile(np.eye(2), (3, 1)), seed, missing=0.2)[2]
    module = model.fit(x).module_
    (z, z_std), (filled, std) = module.embed(rows := torch.tensor(x[:4])), module.impute(rows)
    for found, expected in zip((z, filled), (module(rows), module.gaussian.impute(rows)[0]), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)
    part, squares = module.gaussian, []
    stated = torch.cat([part.standardizer(filled), z], 1).numpy()
    target = (part.weight / (part.weight.square().sum(1) + part.noise).sqrt()[:, None]).numpy()
    for mean, weight, noise in zip(*(getattr(module.uncertainty, n).numpy() for n in Draws._fields[:3]), strict=True):
        cov = weight @ weight.T + np.diag(noise)
        axes = orthogonal_procrustes(weight / cov.diagonal()[:, None] ** 0.5, target)[0] @ part.axes.numpy()
        joint = np.block([[cov, weight @ axes], [axes.T @ weight.T, axes.T @ axes]])
        for cells, own in zip(part.standardizer(rows).numpy(), stated, strict=True):
            seen = np.flatnonzero(~np.isnan(cells))
            gain = np.linalg.solve(cov[np.ix_(seen, seen)], joint[seen]).T
            error = np.r_[mean, 0, 0] + gain @ (cells - mean)[seen] - own
            squares.append(np.diag(joint - gain @ joint[seen]) + error**2)
    found = torch.cat([std / part.unit, z_std], 1).square()
    np.testing.assert_allclose(found, np.reshape(squares, (-1, 4, 8)).mean(0), atol=1e-8)


@pytest.mark.parametrize("kind", ["real", "ordinal"])
def test_intervals_of_weak_scores_hold(kind):
    """With the parameters taken as known they hold under 75%."""
    shares = []
    for seed in range(6):
        z, _, x = table(130, np.full((8, 1), 0.5), seed)
        x = np.round(x).clip(-1, 1) if kind == "ordinal" else x
        mean, std = FactorAnalysis(1, column_types=kind, tol=1e-4).fit(x[:30]).transform(x, return_std=True)
        shares.append(np.mean(np.abs(z * np.sign(z.T @ mean) - mean) < norm.ppf(0.95) * std))
    assert 0.85 < np.mean(shares) < 0.95


@pytest.mark.parametrize(("rows", "width"), [(10, 30), (60, 600)], ids=["draws", "first order"])
def test_all_components_of_a_wide_table_leave_no_noise_and_its_imputations_still_hold(rows, width):
    _, x, gappy = table(rows + 50, np.ones((width, 1)), 0, missing=0.2)
    filled, std = PCA().fit(x[:rows]).impute(gappy[rows:], return_std=True)
    assert 0.85 < np.mean((np.abs(filled - x[rows:]) < norm.ppf(0.95) * std)[np.isnan(gappy[rows:])]) < 0.95


def test_the_first_order_term_is_what_the_draws_give_on_many_rows(monkeypatch):
    """On so many columns, the origin and the scale of the rows are most of a score's error."""
    x, new = (
        table(rows, np.full((120, 1), 2), seed, missing)[2] for rows, seed, missing in ((100, 0, 0), (20, 1, 0.1))
    )
    models = [PPCA(1).fit(x), PPCA(1, parameter_uncertainty=False).fit(x)]
    monkeypatch.setattr(factor_gibbs, "is_small", lambda rows, width: False)
    models += [PPCA(1).fit(x), BayesianPCA(1).fit(x)]
    drawn, known, first_order, bayesian = (model.transform(new, return_std=True)[1] for model in models)
    assert [model.module_.uncertainty.has_draws for model in models] == [True, False, False, False]
    np.testing.assert_allclose([first_order, bayesian], [drawn, drawn], rtol=0.15)
    assert (known < drawn / 2).all()
    drawn, known, first_order = (model.impute(new, return_std=True)[1].sum() for model in models[:3])
    assert first_order - known == pytest.approx(drawn - known, rel=0.4)


@pytest.mark.parametrize("most_rows", [1000, 0], ids=["draws", "first order"])
def test_the_draws_pool_to_the_error_of_the_observed_cells(most_rows, monkeypatch):
    """Twelve cells are too few for chained equations, so these are the model's own draws."""
    monkeypatch.setattr(factor_gibbs, "MOST_ROWS", most_rows)
    x = table(60, [[1], [1], [1], [0]], 0)[1]
    x[12:, 3] = np.nan
    module, rows = PCA(1, standardize=True).fit(x).module_, torch.tensor(x)
    torch.manual_seed(0)
    tables = np.array([module._draw_gaps(rows).where(rows.isnan(), rows)[:, 3] for _ in range(200)])
    pooled = np.sqrt(tables.var(1, ddof=1).mean() / 60 + tables.mean(1).var(ddof=1))
    assert module._draws_its_parameters and pooled == pytest.approx(sem(x[:12, 3]), rel=0.25)


@pytest.mark.parametrize(
    "model",
    [
        FactorAnalysis(pattern=PATTERN),
        FactorAnalysis(1, column_types={"x0": "ordinal"}, tol=1e-4),
        FactorAnalysis(1, inference="amortized", max_epochs=2, random_state=0),
    ],
    ids=["pattern", "ordinal", "amortized"],
)
def test_the_sampler_waits_for_an_interval_and_nothing_stored_holds_the_rows(model, tmp_path):
    x = table(30, np.tile(np.eye(2), (3, 1)) + 0.3, 0)[2]
    x[:, 0] = x[:, 0].round().clip(-1, 1)
    model.fit(x).transform(x)
    model.impute(x)
    waiting, pickled = model.module_.uncertainty._problem, pickle.dumps(model)
    assert waiting is not None and waiting.rows.tobytes("A") not in pickled
    assert pickle.loads(pickled).module_.uncertainty._problem is None
    model.save(tmp_path / "model.ckpt")
    unit = np.r_[1, 10.0 ** np.arange(-2, 3)]
    moved = (x + 7 * (unit != 1)) * unit
    z_std, std = model.transform(x, return_std=True)[1], model.impute(x, return_std=True)[1]
    others = [
        (pickle.loads(pickled), x, 1),
        (load(tmp_path / "model.ckpt"), x, 1),
        (clone(model).fit(moved), moved, unit),
    ]
    for other, rows, scale in others:
        np.testing.assert_allclose(other.transform(rows[:1], return_std=True)[1], z_std[:1], rtol=1e-3)
        np.testing.assert_allclose(other.impute(rows, return_std=True)[1] / scale, std, rtol=1e-3)
