import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn import decomposition
from sklearn.datasets import load_digits

from lvm_lightning import PCA, PPCA, BayesianPCA, FactorAnalysis
from lvm_lightning.core.numerics import linalg
from lvm_lightning.errors import InputError
from lvm_lightning.linear import moments


def draw(n=200, d=7, k=2, missing=0.0, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, k)) @ generator.normal(size=(k, d)) + 5
    x += generator.normal(size=(n, d)) * generator.uniform(0.5, 1, d)
    return np.where(generator.random(x.shape) < missing, np.nan, x)


def covariance(model):
    phi = getattr(model, "factor_correlation_", np.eye(model.n_components_))
    return model.components_.T @ phi @ model.components_ + model.noise_variance_ * np.eye(len(model.mean_))


def dense_scores(x, mean, cov):
    scores = np.zeros(len(x))
    for seen in np.unique(~np.isnan(x), axis=0):
        rows = (np.isnan(x) != seen).all(1)
        scores[rows] = multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(x[rows][:, seen])
    return scores


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([PPCA(2), PPCA(3, standardize=True), FactorAnalysis(2, rotation="oblimin")]))
def test_every_answer_matches_a_dense_joint_gaussian(seed, model):
    model.set_params(parameter_uncertainty=False).fit(draw(seed=seed) * np.arange(1, 8))
    x, cov = draw(8, missing=0.3, seed=seed + 1), covariance(model)
    x[:, 0], x[0] = 5, 4
    phi = getattr(model, "factor_correlation_", np.eye(model.n_components_))
    joint = np.block([[cov, model.components_.T @ phi], [phi @ model.components_, phi]])
    (filled, spread), (z, z_std) = model.impute(x, return_std=True), model.transform(x, return_std=True)
    for row, cells in enumerate(x):
        seen = np.flatnonzero(~np.isnan(cells))
        gain = np.linalg.solve(cov[np.ix_(seen, seen)], joint[seen]).T
        mean = np.r_[model.mean_, 0 * z[0]] + gain @ (cells - model.mean_)[seen]
        np.testing.assert_allclose(np.r_[filled[row], z[row]], mean, atol=1e-7)
        np.testing.assert_allclose(np.r_[spread[row], z_std[row]] ** 2, np.diag(joint - gain @ joint[seen]), atol=1e-7)
    np.testing.assert_allclose(model.score_samples(x), dense_scores(x, model.mean_, cov), rtol=1e-8)
    np.testing.assert_allclose(model.inverse_transform(z), model.mean_ + z @ model.components_)


def test_samples_have_the_models_moments():
    model = FactorAnalysis(2, rotation="promax", random_state=0).fit(draw())
    drawn = model.sample(100_000)
    white = np.linalg.solve(np.linalg.cholesky(covariance(model)), (drawn - model.mean_).T)
    np.testing.assert_allclose(white @ white.T / len(drawn), np.eye(7), atol=4 * (2 / len(drawn)) ** 0.5)


@pytest.mark.parametrize(("n", "d", "side"), [(200, 7, 4096), (30, 80, 4096), (90, 60, 50), (1200, 250, 4096)])
def test_pca_and_ppca_match_scikit_learn_on_every_route(n, d, side, monkeypatch):
    monkeypatch.setattr(moments, "LARGEST_SIDE", side)
    if d > min(n, side):
        monkeypatch.setattr(linalg, "scatter", None)  # no d x d matrix
    x = draw(n, d, 3)
    ours, theirs = PCA(3).fit(x), decomposition.PCA(3, svd_solver="full").fit(x)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    np.testing.assert_allclose(ours.transform(x), theirs.transform(x), atol=1e-8)
    ppca, values = PPCA(3).fit(x), np.linalg.eigvalsh(np.cov(x.T, bias=True))
    assert ppca.noise_variance_ == pytest.approx(values[:-3].mean(), rel=1e-10)
    assert ppca.module_.history["train/log_likelihood"] == [pytest.approx(ppca.score(x), rel=1e-11)]
    assert ppca.score(x) == pytest.approx(dense_scores(x, ppca.mean_, covariance(ppca)).mean(), rel=1e-10)


def test_standardized_pca_is_that_of_the_correlation_matrix():
    x = draw() * 10.0 ** np.arange(7)
    model = PCA(standardize=True).fit(x)
    np.testing.assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.corrcoef(x.T))[::-1])
    np.testing.assert_allclose(model.transform(x), (x - x.mean(0)) / x.std(0, ddof=1) @ model.components_.T, atol=1e-10)
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x)


def test_pca_is_the_limit_of_ppca_without_noise():
    x = draw()
    pca, ppca = PCA(2).fit(x), PPCA(2).fit(x)
    ppca.module_.gaussian.noise *= 1e-10
    np.testing.assert_allclose(ppca.transform(x), (x - x.mean(0)) @ np.linalg.pinv(ppca.components_), atol=1e-8)
    np.testing.assert_allclose(ppca.inverse_transform(ppca.transform(x)), pca.inverse_transform(pca.transform(x)))


@pytest.mark.parametrize("model", [PPCA(1), FactorAnalysis(1)], ids=str)
def test_with_gaps_no_optimizer_finds_a_higher_likelihood(model):
    x = draw(120, 4, 1, missing=0.15, seed=3)

    def loss(p):
        return -dense_scores(x, p[:4], np.outer(p[4:8], p[4:8]) + np.eye(4) * np.exp(p[8:])).mean()

    best = minimize(loss, np.r_[np.full(4, 5), np.ones(4), np.zeros(1 if isinstance(model, PPCA) else 4)])
    assert model.fit(x).score(x) == pytest.approx(-best.fun, abs=1e-6)
    np.testing.assert_allclose(model.mean_, best.x[:4], atol=1e-3)


def test_pca_with_gaps_takes_ppcas_covariance_and_says_so():
    x = draw(missing=0.1)
    with pytest.warns(UserWarning, match="those of PPCA"):
        pca = PCA(2).fit(x)
    values = np.linalg.eigvalsh(covariance(PPCA(2).fit(x)))[::-1]
    np.testing.assert_allclose(pca.explained_variance_ratio_, values[:2] / values.sum())
    np.testing.assert_allclose(pca.transform(x), (pca.impute(x) - pca.mean_) @ pca.components_.T, atol=1e-10)


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("model", [PPCA(2), FactorAnalysis(2), BayesianPCA(), BayesianPCA(noise="column")], ids=str)
def test_units_and_origin_change_only_the_jacobian(model, missing):
    x = draw(missing=missing)
    unit = np.full(7, 1e-3) if np.ndim(model.fit(x).noise_variance_) == 0 else 10.0 ** np.arange(-3, 4)
    z, score, moved = model.transform(x), model.score(x), (x + 1e7) * unit
    np.testing.assert_allclose(np.abs(model.fit(moved).transform(moved)), np.abs(z), atol=1e-5)
    assert model.score(moved) == pytest.approx(score - (~np.isnan(x) @ np.log(unit)).mean(), abs=1e-6)


def test_wide_data_fits_like_any_other(monkeypatch):
    x = draw(60, 12)
    expected = FactorAnalysis(2).fit(x).score(x), BayesianPCA(5).fit(x).elbo_
    monkeypatch.setattr(moments, "LARGEST_SIDE", 5)
    assert (FactorAnalysis(2).fit(x).score(x), BayesianPCA(5).fit(x).elbo_) == pytest.approx(expected, abs=1e-7)


def test_attributes_line_up_with_columns_that_are_not_modelled():
    frame = pd.DataFrame(draw()).add_prefix("x")
    frame.insert(1, "same", 4.0)
    model = FactorAnalysis(2).fit(frame)
    np.testing.assert_array_equal(model.loadings_, np.insert(model.module_.loadings.numpy(), 1, 0, axis=0))
    assert (model.mean_[1], model.noise_variance_[1], model.uniquenesses_[1]) == (4, 0, 1)


def test_what_cannot_be_fitted_is_named():
    with pytest.raises(InputError, match="n_components=9 is more than 200 rows of 7"):
        PPCA(9).fit(draw())
    with pytest.raises(InputError, match="No column varies"):
        PPCA(1).fit(np.full((7, 3), 0.1))
    with pytest.warns(UserWarning, match="noise is at its floor"):
        PPCA(2).fit(draw()[:, :2] @ np.arange(10.0).reshape(2, 5))
    with pytest.warns(UserWarning, match="did not converge; raise max_iter"):
        assert FactorAnalysis(2, max_iter=3).fit(draw()).n_iter_ == 3


def test_images():
    images = torch.tensor(load_digits().images[:300] * 15, dtype=torch.uint8)
    flat = images.flatten(1).numpy() / 255
    model = PPCA(5).fit(images)
    assert model.score(images) == pytest.approx(PPCA(5).fit(flat).score(flat)) and model.sample(2).shape == (2, 1, 8, 8)


@pytest.mark.parametrize(("kind", "missing", "encoder"), [(PPCA, 0, "linear"), (FactorAnalysis, 0.05, "mlp")])
def test_amortized_models_reach_the_maximum_and_know_their_gap(kind, missing, encoder, scores_of):
    x = draw(400, missing=missing)
    model = kind(2, inference="amortized", encoder=encoder, batch_size=100, random_state=0).fit(x)
    assert 0 <= kind(2).fit(x).score(x) - model.score(x) < 0.02
    module, rows = model.module_, torch.tensor(x)
    scores = scores_of(module, rows)
    assert 0 < scores["amortization_gap"] < 0.05
    assert scores["elbo"] == pytest.approx(max(module.history["train/elbo"]))
    with torch.no_grad():  # the closed form against the estimate that training uses
        estimate = module.train().objective(rows.repeat(300, 1))["objective"].item()
    assert scores["elbo"] == pytest.approx(
        estimate - (~np.isnan(x) @ module.gaussian.unit.log().numpy()).mean(), abs=0.015
    )
    assert (module.encode(rows)[0] - module.embed(rows)[0]).abs().mean() < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_rounding_does_not_decide_which_steps_em_keeps(seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(121, 2)) @ generator.normal(size=(2, 6)) + 0.5 * generator.normal(size=(121, 6))
    x[:, 1:][generator.random((121, 5)) < 0.15] = np.nan
    scores = [PPCA(1).fit(generator.permutation(x)).score_samples(x) for _ in range(3)]
    assert np.ptp(scores, axis=0).max() < 1e-11


def test_a_module_refuses_an_infinite_cell():
    x = torch.randn(30, 3, dtype=torch.float64)
    module, x[4, 1] = PPCA(1).fit(x).module_, -torch.inf
    with pytest.raises(InputError, match="A cell is infinite"):
        module.log_likelihood(x)
