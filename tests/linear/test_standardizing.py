"""standardize="auto", and the default fits that must not break."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris, load_wine

import lvm_lightning as lvm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
WINE = load_wine().data
SHARED_NOISE = {
    "ppca": lvm.PPCA(),
    "amortized_ppca": lvm.PPCA(inference="amortized", max_epochs=3, random_state=0),
    "bayesian_pca": lvm.BayesianPCA(),
    "gplvm": lvm.GPLVM(2, inducing=6, max_iter=5),
}
PEAKS = np.exp(-0.5 * ((np.linspace(0, 1, 120) - np.array([[0.3], [0.5], [0.8]])) / 0.06) ** 2)
LIKE_SCALE = {
    "iris": load_iris().data,
    "pixels": load_digits().data[:400],
    "spectra": RANDOM.normal(5, 1, (50, 3)) @ PEAKS + RANDOM.normal(size=(50, 120)) * (0.01 + 0.1 * PEAKS.sum(0)),
    "bishop": RANDOM.normal(size=(300, 10)) * np.repeat([1, 0.5], [3, 7]),
    "shared noise": RANDOM.normal(size=(300, 1)) * [30, 20, 10, 1, 0.5] + RANDOM.normal(size=(300, 5)),
}


@pytest.mark.parametrize("name", SHARED_NOISE)
def test_a_columns_unit_changes_only_the_jacobian(name):
    random = np.random.default_rng(1)
    model, units = SHARED_NOISE[name], 10.0 ** random.integers(-3, 4, 13)
    given, rescaled, told = clone(model), clone(model), clone(model).set_params(standardize=True)
    assert given.fit(WINE).score(WINE) == pytest.approx(told.fit(WINE).score(WINE), abs=1e-9)
    assert rescaled.fit(WINE * units).score(WINE * units) + np.log(units).sum() == pytest.approx(
        given.score(WINE), abs=1e-4
    )
    assert "the columns differ in scale, so each is standardized (standardize=true)" in given.choices_


@pytest.mark.parametrize("model", [lvm.PPCA(), lvm.BayesianPCA()], ids=["ppca", "bayesian_pca"])
def test_the_default_beats_independent_gaussians_with_a_constant_column_too(model):
    x = np.column_stack([WINE, np.full(178, 7.0)])
    assert model.fit(x).score(x) > stats.norm(WINE.mean(0), WINE.std(0)).logpdf(WINE).sum(1).mean() + 2
    assert model.standardize_ and set(model.sample(20)[:, -1]) == {7}


@pytest.mark.parametrize("model", [lvm.PPCA(), lvm.BayesianPCA(max_iter=20)], ids=["ppca", "bayesian_pca"])
@pytest.mark.parametrize("name", LIKE_SCALE)
def test_columns_of_like_scale_keep_the_textbook_fit(name, model):
    x = LIKE_SCALE[name]
    ours, textbook = clone(model).fit(x), clone(model).set_params(standardize=False).fit(x)
    assert not ours.standardize_ and ours.score(x) == textbook.score(x)


def test_bishops_example_has_its_components():
    random = np.random.default_rng(1)
    assert lvm.BayesianPCA().fit(random.normal(size=(100, 10)) * [5, 4, 3, 2, 1, 1, 1, 1, 1, 1]).n_components_ == 4


def test_pca_keeps_the_units():
    assert lvm.PCA(1).fit(WINE).explained_variance_ratio_[0] > 0.99


@pytest.mark.parametrize("as_images", [False, True])
def test_bayesian_pca_keeps_some_noise_on_the_digits(as_images):
    digits = load_digits()
    x = (digits.images if as_images else digits.data)[np.random.default_rng(1).permutation(1797)] / 16
    assert lvm.BayesianPCA().fit(x[:1437]).score(x[1437:]) > lvm.PPCA().fit(x[:1437]).score(x[1437:])


def test_constant_columns_are_no_proof_that_there_is_no_noise():
    random = np.random.default_rng(1)
    x = random.normal(size=(200, 2)) @ random.normal(size=(2, 6)) + random.normal(size=(200, 6))
    x[random.random(x.shape) < 0.05] = np.nan
    padded, plain = (lvm.BayesianPCA(4, standardize=False).fit(own) for own in (np.c_[x, np.ones((200, 3))], x))
    assert padded.n_components_ == plain.n_components_ == 2
    assert padded.noise_variance_ == pytest.approx(plain.noise_variance_, rel=1e-3)


def test_bayesian_pca_finds_more_components_than_it_starts_from():
    random = np.random.default_rng(1)
    x = random.normal(size=(600, 70)) @ random.normal(size=(70, 140)) + 0.3 * random.normal(size=(600, 140))
    assert lvm.BayesianPCA(tol=1e-3).fit(x).n_components_ == 70


def test_factor_analysis_fits_a_panel_with_totals_and_differences():
    """A change exists only in the second year, and is the difference of two other columns."""
    random = np.random.default_rng(1)
    first, is_second = random.normal(size=(100, 3)) + random.normal(size=(100, 1)), np.arange(100) % 2
    table = pd.DataFrame(first + 3 * is_second[:, None], columns=[*"abc"]).assign(
        second=is_second, year=80 + 10 * is_second
    )
    table = table.assign(total=table["a"] + table["b"], change=(table["a"] - table["c"]).where(is_second == 1))
    model = lvm.FactorAnalysis(random_state=0).fit(table)
    assert np.isfinite(model.score(table)) and (model.sample(2000).std() / table.std()).max() < 3
