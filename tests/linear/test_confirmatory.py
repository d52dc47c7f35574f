import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from statsmodels.multivariate.factor_rotation import rotate_factors
from statsmodels.tools.numdiff import approx_hess

from lvm_lightning import FactorAnalysis
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATTERN = {"speed": ["a", "b", "c"], "memory": ["c", "d", "e", "f"]}
LOADINGS = np.array([[0.8, 0], [-0.6, 0], [0.5, 0.3], [0, 0.7], [0, 0.8], [0, 0.6]]) * np.array([[1, 2, 1, 3, 1, 1]]).T
UNITS = np.array([1, 2, 1, 3, 1, 1])


def table(n=300, seed=0, share=0.0):
    z = (generator := np.random.default_rng(seed)).multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], n)
    x = 5 + z @ LOADINGS.T + 0.6 * UNITS * generator.normal(size=(n, 6))
    x[generator.random(n) < share, 0] = x[generator.random(n) < share, 4] = np.nan
    return pd.DataFrame(x, columns=[*"abcdef"])


@pytest.mark.parametrize("share", [0, 0.25])
def test_the_fit_and_its_standard_errors_against_a_dense_gaussian(share):
    x, free = table(share=share), LOADINGS != 0
    groups = [(~np.array(gaps), rows.to_numpy()) for gaps, rows in x.groupby([x[name].isna() for name in x])]

    def log_likelihood(vector):
        (loadings := np.zeros((6, 2)))[free] = vector[:7]
        covariance = loadings @ [[1, vector[7]], [vector[7], 1]] @ loadings.T + np.diag(vector[8:14])
        parts = (stats.multivariate_normal(vector[14:][s], covariance[s][:, s]).logpdf(r[:, s]) for s, r in groups)
        return sum(map(np.sum, parts))

    model = FactorAnalysis(pattern=PATTERN).fit(x.assign(other="ignored", age=range(300)))
    found = [
        model.components_.T[:6][free],
        [model.factor_correlation_[0, 1]],
        model.noise_variance_[:6],
        model.mean_[:6],
    ]
    point = np.concatenate(found)
    assert model.score(x) * 300 == pytest.approx(log_likelihood(point)) and not model.components_.T[:6][~free].any()
    np.testing.assert_allclose(optimize.approx_fprime(point, log_likelihood), 0, atol=0.02)
    errors = np.linalg.inv(-approx_hess(point, log_likelihood)).diagonal() ** 0.5
    np.testing.assert_allclose(model.components_std_.T[:6][free], errors[:7], rtol=1e-3)
    assert model.module_.factor_correlation_std[0, 1].item() == pytest.approx(errors[7], rel=1e-3)
    assert model.fit_statistics_["dof"] == 7 and list(model.get_feature_names_out()) == list(PATTERN)


def test_the_loadings_intervals_hold():
    inside, free = [], LOADINGS != 0
    for seed in range(30):
        model = FactorAnalysis(pattern=PATTERN, tol=1e-5).fit(table(seed=seed))
        inside.append((np.abs(model.components_.T - LOADINGS) < 1.645 * model.components_std_.T)[free])
    assert 0.85 < np.mean(inside) < 0.95


def test_reliability_reverses_what_loads_negatively():
    x = table(3000)[[*"abc"]]
    model, turned = FactorAnalysis(1).fit(x), x * [1, -1, 1]
    line, total = model.reliability_.loc["z1"], turned.sum(axis=1).var(ddof=0)
    assert line["reversed"] == "b" and line["alpha"] == pytest.approx(1.5 * (1 - turned.var(ddof=0).sum() / total))
    assert line["omega"] == pytest.approx(1 - model.noise_variance_.sum() / total, abs=1e-5)


def test_oblimin_with_kaisers_normalisation_against_statsmodels():
    plain, ours = (FactorAnalysis(2, rotation=rotation).fit(table()) for rotation in (None, "oblimin_kaiser"))
    lengths = np.linalg.norm(plain.loadings_, axis=1, keepdims=True)
    theirs = lengths * rotate_factors(plain.loadings_ / lengths, "quartimin")[0]
    np.testing.assert_allclose(np.sort(np.abs(ours.loadings_)), np.sort(np.abs(theirs)), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": {"one": [*"abc"], "two": ["d"]}}, "not identified: 'two' has one column"),
        ({"pattern": {"one": [*"ab"]}}, "2 loadings and correlations to fit from 1 covariance"),
        ({"pattern": {"one": [*"abcdef"], "two": [*"abc"]}}, "cannot be told apart if they correlate; set orth"),
        ({"pattern": {"one": [*"abcdef"], "two": [*"abcdef"]}}, "other loadings on .*'two' would fit any data as well"),
        ({"pattern": {"one": [*"abz"]}}, "has no column 'z'"),
        ({"pattern": {"one": [*"abca"]}}, "names a column twice"),
        ({"pattern": PATTERN, "rotation": "varimax"}, "leave rotation out"),
        ({"pattern": PATTERN, "n_components": 3}, "leave n_components out"),
        ({"pattern": PATTERN, "inference": "amortized"}, "needs inference='exact'"),
    ],
)
def test_a_pattern_that_cannot_be_fitted_is_refused_with_the_reason(options, message):
    with pytest.raises(InputError, match=message):
        FactorAnalysis(**options).fit(table())
