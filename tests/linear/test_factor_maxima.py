"""Factor analysis finds its best maximum, and counts only what the gaps leave to be known."""

import numpy as np
import pytest
import scipy.optimize
from sklearn import decomposition

from lvm_lightning import PPCA, FactorAnalysis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = [(1, 3), (14, 2), (29, 2), (35, 3)]  # seeds, and numbers of factors


def near_heywood(seed):
    generator = np.random.default_rng(seed)
    rows, width, factors = generator.integers([25, 6, 1], [120, 21, 7])
    noise = generator.uniform(0.03, 1, width) * generator.normal(size=(rows, width))
    weight = generator.normal(size=(factors, width)) * (generator.random((factors, width)) < 0.6)
    return generator.normal(size=(rows, factors)) @ weight + noise


def maxima(x, factors, starts=20):
    """Of the profile likelihood, by L-BFGS-B."""
    correlation, width = np.corrcoef(x.T), x.shape[1]

    def deviance(log_noise):
        values, vectors = np.linalg.eigh(correlation * np.exp(-np.add.outer(log_noise, log_noise) / 2))
        kept = (np.arange(width) >= width - factors) & (values > 1)
        total = log_noise.sum() + (np.log(values[kept]) + 1).sum() + values[~kept].sum()
        return total, vectors[:, ~kept] ** 2 @ (1 - values[~kept])

    options = {"jac": True, "bounds": [(np.log(1e-6), 0)] * width, "tol": 1e-11}
    logs = np.log(np.random.default_rng(1).uniform(0.02, 1, (starts, width)))
    least = np.array([scipy.optimize.minimize(deviance, start, **options).fun for start in logs])
    return -0.5 * (least + width * np.log(2 * np.pi)) - np.log(x.std(0)).sum()


@pytest.mark.parametrize(("seed", "factors"), CASES)
def test_it_reaches_the_best_of_many_starts_where_one_start_does_not(seed, factors):
    x = near_heywood(seed)
    model, best = FactorAnalysis(factors).fit(x), maxima(x, factors).max()
    assert model.converged_ and model.score(x) > best - 1e-4
    assert decomposition.FactorAnalysis(factors, tol=1e-4, svd_method="lapack").fit(x).score(x) < best - 0.02
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.02, np.nan, x)
    assert FactorAnalysis(factors).fit(gappy).score(gappy) > model.score(gappy)


def test_amortized_training_that_stops_short_says_by_how_much():
    x = near_heywood(CASES[0][0])
    with pytest.warns(UserWarning, match="nats per row below the best solution") as caught:
        model = FactorAnalysis(CASES[0][1], inference="amortized", patience=5, random_state=0).fit(x)
    shortfall = FactorAnalysis(CASES[0][1]).fit(x).score(x) - model.score(x)
    assert any(f"stopped {shortfall:.3f} nats" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("factors", [1, 2, 3])
def test_columns_never_seen_together_add_no_factor_and_no_degree_of_freedom(factors):
    generator = np.random.default_rng(factors)
    x = generator.normal(size=(400, factors))[:, np.arange(12) % factors] + 0.6 * generator.normal(size=(400, 12))
    x[:200, :4] = x[200:, 4:8] = np.nan
    with pytest.warns(
        UserWarning, match="16 pair.s. of columns are never observed together, the first being 'x0', 'x4'"
    ):
        model = FactorAnalysis().fit(x)
    parameters = 12 * factors - factors * (factors - 1) // 2 + 12
    assert model.n_components_ == PPCA().fit(x).n_components_ == factors
    assert model.fit_statistics_["dof"] == 78 - 16 - parameters == {1: 38, 2: 27, 3: 17}[factors]
    assert model.fit_statistics_["bic"] == pytest.approx((parameters + 12) * np.log(400) - 800 * model.score(x))


def test_columns_seldom_seen_together_add_no_factor():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 1)) + 0.6 * generator.normal(size=(400, 12))
    x[:190, :4] = x[210:, 4:8] = np.nan
    model = FactorAnalysis().fit(x)
    assert (model.n_components_, model.fit_statistics_["dof"]) == (1, 54)
    x[:200, :4] = x[200:, 4:8] = np.nan
    assert FactorAnalysis().fit(x[:, :8]).n_components_ == 1  # no column links the two halves
