import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import null_space
from scipy.special import softmax
from scipy.stats import halfcauchy, invgamma, linregress, norm
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.preprocessing import PolynomialFeatures, scale
from statsmodels.api import OLS, add_constant
from torch.utils.data import DataLoader, TensorDataset

from lvm_lightning import BayesianLinearRegression, GPRegressor
from lvm_lightning.errors import InputError
from lvm_lightning.models import BayesianLinearModule

from trainers import own_trainer

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(50, 3)) * [1, 10, 100] + 5
Y = X @ [1, 0.1, 0] + 0.3 * X[:, 0] ** 2 + GENERATOR.normal(size=50)


@pytest.mark.parametrize("rows", [50, 3])
def test_it_is_the_gp_with_a_linear_kernel(rows):
    x, y = X[:rows], Y[:rows]
    ours = BayesianLinearRegression(weight_variance=2, noise_variance=0.5).fit(x, y)
    process = GPRegressor(f"linear(variance=2, lengthscale={x.std(0).tolist()})", noise_variance=0.5).fit(x, y)
    assert ours.log_marginal_likelihood_ == pytest.approx(process.log_marginal_likelihood_, abs=1e-9)
    np.testing.assert_allclose(ours.predict(X, return_std=True), process.predict(X, return_std=True), atol=1e-9)
    rows = ours._splits(x, ours.module_.needs, targets=ours._targets(x, y))[0].train.rows
    left_out = torch.cat(ours.module_._left_out(rows)[1].mean_and_std(), 1).T
    np.testing.assert_allclose(left_out, process.leave_one_out(), atol=1e-9)


def test_both_reach_the_same_evidence():
    ours = BayesianLinearRegression().fit(X, Y)
    process = GPRegressor("linear", ard=False, hyperparameters="maximum_likelihood", tol=1e-13).fit(X, Y)
    assert ours.log_marginal_likelihood_ == pytest.approx(process.log_marginal_likelihood_, abs=1e-8)


def test_polynomial_weights_are_bayesian_ridges_at_its_variances():
    features = PolynomialFeatures(2, include_bias=False).fit(scale(X))
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    theirs = BayesianRidge(tol=1e-12, **flat).fit(features.transform(scale(X)), Y)
    given = {"weight_variance": 1 / theirs.lambda_, "noise_variance": 1 / theirs.alpha_}
    ours = BayesianLinearRegression("polynomial", **given).fit(X, Y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    np.testing.assert_allclose(ours.coef_covariance_, theirs.sigma_, atol=1e-6)
    assert ours.intercept_ == pytest.approx(theirs.intercept_)
    assert [name.replace(" * ", " ") for name in ours.coef_names_] == list(features.get_feature_names_out())


@pytest.mark.parametrize("given", [{}, {"weight_variance": 0.3}, {"noise_variance": 0.7}])
@pytest.mark.parametrize(("rows", "slope"), [(32, 0), (12, 2)])
def test_the_posterior_is_the_integral_over_the_variances(rows, slope, given):
    generator = np.random.default_rng(0)
    x = scale(generator.normal(size=(rows, 2)))
    y = scale(slope * x[:, 0] + generator.normal(size=rows))
    axes = {"weight_variance": np.logspace(-4, 6, 300), "noise_variance": np.logspace(-3, 3, 300)}
    weight, noise = (part.ravel() for part in np.meshgrid(*(given.get(name, axis) for name, axis in axes.items())))
    contrasts = null_space(np.ones((1, rows))).T  # what a flat prior on the intercept leaves of y
    values, vectors = np.linalg.eigh(contrasts @ x @ x.T @ contrasts.T)
    log_density = norm.logpdf(vectors.T @ contrasts @ y, 0, (np.outer(weight, values) + noise[:, None]) ** 0.5).sum(1)
    log_density += (
        invgamma(0.5, scale=0.25).logpdf(weight) + halfcauchy.logpdf(noise**0.5) + np.log(weight * noise**0.5)
    )
    covariances = np.linalg.inv(x.T @ x / noise[:, None, None] + np.eye(2) / weight[:, None, None])
    means, chance = covariances @ x.T @ y / noise[:, None], softmax(log_density)
    model = BayesianLinearRegression(**given).fit(x, y)
    np.testing.assert_allclose(model.coef_, chance @ means, atol=1e-6)
    expected = np.tensordot(chance, covariances, 1) + np.cov(means.T, aweights=chance, ddof=0)
    np.testing.assert_allclose(model.coef_covariance_, expected, atol=1e-6)
    assert model.noise_variance_ == pytest.approx(chance @ noise, rel=1e-5)


@pytest.mark.parametrize("given", [{}, {"weight_variance": 0.3}, {"noise_variance": 0.7}])
@pytest.mark.parametrize(("rows", "inputs", "size"), [(8, 1, 1), (9, 12, 1), (12, 2, 3)])
def test_leaving_a_unit_out_is_the_integral_without_it(rows, inputs, size, given):
    """The first row is far off, so the others' noise variance is not that of all rows."""
    generator = np.random.default_rng(0)
    x = scale(generator.normal(size=(rows, inputs)))
    y, units = scale(x[:, 0] + generator.normal(size=rows) + 6 * (np.arange(rows) == 0)), np.arange(rows) // size
    axes = {"weight_variance": np.logspace(-4, 6, 100), "noise_variance": np.logspace(-8, 4, 150)}
    weight, noise = (part.ravel() for part in np.meshgrid(*(given.get(name, axis) for name, axis in axes.items())))
    prior = (
        invgamma(0.5, scale=0.5 / inputs).logpdf(weight) + halfcauchy.logpdf(noise**0.5) + np.log(weight * noise**0.5)
    )
    module = BayesianLinearRegression(wild_cells="keep", **given).fit(x, y).module_
    found = torch.cat(module._left_out(torch.tensor(np.column_stack([x, y])), units)[1].mean_and_std(), 1)
    for row in (0, rows - 1):
        others = units != units[row]
        contrasts, new = null_space(np.ones((1, others.sum()))).T, x[row] - x[others].mean(0)
        left, lengths, _ = np.linalg.svd(contrasts @ x[others])
        along, spread = left.T @ contrasts @ y[others], np.pad(lengths, (0, len(left) - len(lengths))) ** 2
        variances = np.outer(weight, spread) + noise[:, None]
        chance, reach = (
            softmax(norm.logpdf(along, 0, variances**0.5).sum(1) + prior),
            left.T @ contrasts @ x[others] @ new,
        )
        means = y[others].mean() + weight * (reach * along / variances).sum(1)
        within = weight * (new @ new) - weight**2 * (reach**2 / variances).sum(1) + noise * (1 + 1 / others.sum())
        expected = chance @ means, (chance @ (within + (means - chance @ means) ** 2)) ** 0.5
        np.testing.assert_allclose(found[row], expected, rtol=2e-3, atol=1e-3)


def test_a_weak_slope_keeps_the_error_bar_of_least_squares():
    for seed in range(20):
        x, noise = np.random.default_rng(seed).normal(size=(2, 32))
        model, fitted = BayesianLinearRegression().fit(x[:, None], 0.15 * x + noise), linregress(x, 0.15 * x + noise)
        assert model.coef_covariance_.item() ** 0.5 == pytest.approx(fitted.stderr, rel=0.05)
        assert model.coef_.item() == pytest.approx(fitted.slope, rel=0.1)


def test_the_band_and_leave_one_out_are_those_of_least_squares_under_a_wide_prior():
    model, fitted = (
        BayesianLinearRegression(weight_variance=1e10, noise_variance=2).fit(X, Y),
        OLS(Y, add_constant(X)).fit(),
    )
    at_mean = model.predict(X.mean(0, keepdims=True), return_std=True, noise=False)[1]
    assert at_mean == pytest.approx((2 / 50) ** 0.5)
    band = fitted.get_prediction().se_mean * (2 / fitted.scale) ** 0.5
    np.testing.assert_allclose(model.predict(X, return_std=True, noise=False)[1], band, rtol=1e-7)
    left_out = model.module_._left_out(torch.tensor(np.column_stack([X, Y])))[1].mean[:, 0]
    np.testing.assert_allclose(Y - left_out.numpy(), fitted.get_influence().resid_press, atol=1e-7)


def test_contrasts_are_the_treatment_effects_of_least_squares():
    frame = pd.DataFrame({"a": X[:, 0], "site": np.resize(["n", "s", "w"], 50), "wet": np.resize(["yes", "no"], 50)})
    y = Y + 3 * (frame["site"] == "s") + 2 * (frame["wet"] == "yes")
    fitted = OLS.from_formula("y ~ a + site + wet", frame.assign(y=y)).fit()
    found = BayesianLinearRegression(weight_variance=1e7, noise_variance=fitted.scale).fit(frame, y).contrasts_
    assert found.iloc[:, :3].to_numpy().tolist() == [["site", "s", "n"], ["site", "w", "n"], ["wet", "yes", "no"]]
    names = ["site[T.s]", "site[T.w]", "wet[T.yes]"]
    np.testing.assert_allclose(found[["difference", "sd"]].T, [fitted.params[names], fitted.bse[names]], rtol=1e-5)


def test_a_table_entered_twice_is_named():
    with pytest.warns(UserWarning, match="50% of the rows are exact copies"):
        BayesianLinearRegression().fit(np.tile(X, (2, 1)), np.tile(Y, 2))


def test_linear_weights_are_in_the_users_units():
    frame = pd.DataFrame(X, columns=list("abc")).assign(site=np.resize(["n", "s", "w"], 50))
    model = BayesianLinearRegression().fit(frame, Y + 3 * (frame["site"] == "s"))
    assert model.coef_names_ == ["a", "b", "c", "site=n", "site=s", "site=w"]
    np.testing.assert_allclose(
        pd.get_dummies(frame, dtype=float) @ model.coef_ + model.intercept_, model.predict(frame)
    )


def test_radial_features_are_ridge_regression_on_bumps():
    model = BayesianLinearRegression("radial", centers=8, width=1.5, weight_variance=2, noise_variance=0.5).fit(X, Y)
    bumps = np.exp(-((scale(X)[:, None] - model.module_.features.centers.numpy()) ** 2).sum(2) / (2 * 1.5**2))
    np.testing.assert_allclose(model.predict(X), Ridge(0.25).fit(bumps, Y).predict(bumps))


def test_an_exact_fit_and_too_many_features_are_named():
    with pytest.warns(UserWarning, match="explain the target exactly"):
        model = BayesianLinearRegression().fit(X[:, [0, 0, 1]], 2 * X[:, 0] + 1)
    np.testing.assert_allclose(model.coef_, [1, 1, 0], atol=1e-9)
    with pytest.raises(InputError, match="184,755 features.*lower degree"):
        BayesianLinearRegression("polynomial", degree=10).fit(np.tile(X, 4)[:, :10], Y)


def test_a_gpu_gives_a_stray_gap_a_second_pass_and_names_an_infinite_input(as_on_a_gpu, monkeypatch):
    x = np.tile(X, (4, 1)) + GENERATOR.normal(size=(200, 3))
    y, x[150, 1] = x @ [1, 0.1, 0] + GENERATOR.normal(size=200), np.nan
    look_at = BayesianLinearModule._look_at
    monkeypatch.setattr(BayesianLinearModule, "_look_at", lambda *given: ((own := look_at(*given))[0], own[1][:100]))
    expected = BayesianLinearRegression().fit(x, y)
    as_on_a_gpu(type(expected.module_.inference), "update")
    found = BayesianLinearRegression().fit(x, y)
    assert found.converged_ and not found.module_.schema.gappy
    without = BayesianLinearRegression().fit(np.delete(x, 150, 0), np.delete(y, 150))
    assert found.log_marginal_likelihood_ == pytest.approx(expected.log_marginal_likelihood_, abs=0.5)
    assert found.log_marginal_likelihood_ < without.log_marginal_likelihood_ - 1  # the row counts
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=0.02)
    x[150, 1] = np.inf
    rows = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 50)
    with pytest.raises(InputError, match="Input 'x1' is inf"), np.errstate(invalid="ignore"):
        own_trainer().fit(BayesianLinearModule(), rows)
