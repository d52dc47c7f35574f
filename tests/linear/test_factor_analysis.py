import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import chi2, multivariate_normal, ncx2
from sklearn import decomposition
from sklearn.datasets import load_iris, load_wine
from statsmodels.multivariate.factor_rotation import rotate_factors

from lvm_lightning import FactorAnalysis
from lvm_lightning.linear.factor_fit import saturated_fit


@pytest.fixture(scope="module")
def wine():
    return load_wine(as_frame=True).data


@pytest.fixture(scope="module")
def plain(wine):
    return FactorAnalysis(3).fit(wine)


def assert_same_factors(ours, theirs, atol):
    match = np.abs((ours / np.linalg.norm(ours, axis=0)).T @ (theirs / np.linalg.norm(theirs, axis=0))).argmax(1)
    np.testing.assert_allclose(ours, theirs[:, match] * np.sign(theirs[:, match].sum(0)), atol=atol)


def test_the_maximum_is_scikit_learns(wine, plain):
    x = ((wine - wine.mean()) / wine.std(ddof=0)).to_numpy()
    theirs = decomposition.FactorAnalysis(3, tol=1e-10, max_iter=50_000, svd_method="lapack").fit(x)
    assert plain.score(wine) == pytest.approx(theirs.score(x) - np.log(wine.std(ddof=0)).sum(), abs=1e-7)
    np.testing.assert_allclose(plain.uniquenesses_, theirs.noise_variance_, atol=1e-4)
    assert_same_factors(plain.loadings_, theirs.components_.T, 1e-3)


@pytest.mark.parametrize("rotation", ["varimax", "promax", "oblimin"])
def test_rotations_match_statsmodels_and_leave_the_model(wine, plain, rotation):
    model, size = FactorAnalysis(3, rotation=rotation).fit(wine), np.linalg.norm(plain.loadings_, axis=1)[:, None]
    expected = rotate_factors(plain.loadings_ / size, "varimax", tol=1e-8)[0] * size
    if rotation == "promax":
        fitted = np.linalg.lstsq(expected, np.sign(expected) * expected**4)[0]
        expected = expected @ fitted * np.sqrt(np.diag(np.linalg.inv(fitted.T @ fitted)))
    if rotation == "oblimin":
        expected = rotate_factors(plain.loadings_, "quartimin", tol=1e-7)[0]
    assert_same_factors(model.loadings_, expected, 1e-5)
    common = model.loadings_ @ model.factor_correlation_ @ model.loadings_.T
    np.testing.assert_allclose(common, plain.loadings_ @ plain.loadings_.T, atol=1e-10)
    assert model.explained_variance_ratio_.sum() == pytest.approx(1 - plain.uniquenesses_.mean())
    assert (np.diff(model.explained_variance_ratio_) < 0).all()


def test_fit_indices_match_the_discrepancy_function(wine, plain):
    (n, d), observed = wine.shape, wine.corr().to_numpy()
    ratio = np.linalg.solve(plain.loadings_ @ plain.loadings_.T + np.diag(plain.uniquenesses_), observed)
    statistic = (n - 1 - 31 / 6 - 2) * (np.trace(ratio) - np.linalg.slogdet(ratio)[1] - d)
    null = -(n - 1 - 31 / 6) * np.linalg.slogdet(observed)[1] / 78
    expected = {
        "dof": 42,
        "chi_square": statistic,
        "p_value": chi2.sf(statistic, 42),
        "rmsea": np.sqrt((statistic - 42) / (42 * (n - 1))),
        "tli": (null - statistic / 42) / (null - 1),
        "bic": (13 + 13 + 39 - 3) * np.log(n) - 2 * n * plain.score(wine),
    }
    implied = plain.loadings_ @ plain.loadings_.T + np.diag(plain.uniquenesses_)
    partial = np.linalg.inv(observed) / np.sqrt(np.outer(*[np.linalg.inv(observed).diagonal()] * 2))
    squares = [np.square(np.tril(matrix, -1)).sum() for matrix in (observed, partial, observed - implied)]
    expected |= {"cfi": 1 - (statistic - 42) / (78 * null - 78), "kmo": squares[0] / sum(squares[:2])}
    expected["srmr"] = np.sqrt(squares[2] / 91)
    assert {key: plain.fit_statistics_[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    limits = np.square([plain.fit_statistics_[f"rmsea_{end}"] for end in ("lower", "upper")]) * 42 * (n - 1)
    assert ncx2.cdf(statistic, 42, limits) == pytest.approx([0.95, 0.05], abs=1e-4)


def test_one_gap_hardly_moves_the_fit_indices(wine, plain):
    gappy = wine.copy()
    gappy.iloc[0, 0] = np.nan
    for key, value in FactorAnalysis(3).fit(gappy).fit_statistics_.items():
        assert key == "p_value" or value == pytest.approx(plain.fit_statistics_[key], rel=0.02)


def test_the_saturated_likelihood_with_gaps_is_the_maximum():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(80, 3)) @ generator.normal(size=(3, 3))
    x[:10, 0] = x[5:20, 2] = np.nan

    def loss(p):
        root, total = np.zeros((3, 3)), 0
        root[np.tril_indices(3)] = p[3:]
        for seen in np.unique(~np.isnan(x), axis=0):
            rows = x[(np.isnan(x) != seen).all(1)][:, seen]
            total += multivariate_normal(p[:3][seen], root[seen] @ root[seen].T).logpdf(rows).sum()
        return -total / len(x)

    found = saturated_fit(torch.tensor(x), torch.zeros(3).double(), torch.eye(3).double())[0]
    assert found == pytest.approx(-minimize(loss, [0, 0, 0, 1, 0, 1, 0, 0, 1]).fun, abs=1e-7)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_parallel_analysis_finds_the_number_of_factors(missing):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 3)).repeat(4, axis=1) + generator.normal(size=(400, 12))
    x[generator.random(x.shape) < missing] = np.nan
    model = FactorAnalysis().fit(x)
    table = model.parallel_analysis(x)
    assert model.n_components_ == table["keep"].sum() == 3
    correlation = pd.DataFrame(x).fillna(pd.DataFrame(x).mean()).corr()
    np.testing.assert_allclose(table["eigenvalue"], np.linalg.eigvalsh(correlation)[::-1])


def test_a_heywood_case_is_named_and_reaches_the_boundary():
    iris = load_iris(as_frame=True).data
    with pytest.warns(UserWarning, match=r"Heywood.*for 'petal length \(cm\)'\."):
        model = FactorAnalysis(1).fit(iris)
    # There the factor is that column, and the others are regressions on it.
    variances = iris.var(ddof=0) * (1 - iris.corr().iloc[2] ** 2).mask(np.arange(4) == 2, 1)
    assert model.score(iris) == pytest.approx(-0.5 * np.log(2 * np.pi * np.e * variances).sum(), abs=1e-4)


def test_small_true_uniquenesses_are_no_heywood_case(recwarn):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(300, 1)) + 0.02 * generator.normal(size=(300, 6))
    np.testing.assert_allclose(FactorAnalysis(1).fit(x).noise_variance_, 0.02**2, rtol=0.3)
    assert not list(recwarn)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_collinear_columns_and_too_many_factors_are_named(wine):
    notes = FactorAnalysis(2).fit(wine.assign(total=wine["ash"] + 2 * wine["hue"])).module_.notes
    assert "exactly collinear: 'ash', 'hue', 'total'." in notes[-1]
    assert "more than 4 columns can determine" in FactorAnalysis(2).fit(wine.iloc[:, :4]).module_.notes[0]
