import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import lvm_lightning as lvm
from lvm_lightning.cli.prediction import predict
from lvm_lightning.core import imputations
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(150, 1)) * [1, 2, -1, 1] + 0.5 * RANDOM.normal(size=(150, 4))
ANSWERS = np.digitize(ROWS, [-1, 0, 1]).astype(float)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (lvm.PCA(1, parameter_uncertainty=False), ROWS),
        (lvm.FactorAnalysis(1, parameter_uncertainty=False), ROWS),
        (
            lvm.FactorAnalysis(1, column_types={"x3": "ordinal"}, parameter_uncertainty=False),
            np.column_stack([ROWS[:, :3], ANSWERS[:, 3]]),
        ),
        (lvm.FiniteMixture(2), ROWS),
        (lvm.FiniteMixture(3, covariance="diagonal"), ROWS),
        (lvm.KernelDensity(), ROWS),
        (lvm.GPLVM(1, inducing=6, max_iter=40), ROWS),
        (lvm.VAE(1, hidden=[8], lr=0.01, max_epochs=15, parameter_uncertainty=False), ROWS),
    ],
)
def test_draws_have_the_moments_of_the_imputation_and_vary_together(model, rows, monkeypatch):
    monkeypatch.setattr(imputations, "_can_refit", lambda module: False)
    row = np.where([True, True, False, False], np.nan, rows[0])
    mean, std = model.set_params(random_state=0).fit(rows).impute([row], return_std=True)
    (drawn,) = model.impute(np.tile(row, (1500, 1)), draws=1)
    np.testing.assert_array_equal(drawn[:, 2:], np.tile(row[2:], (1500, 1)))
    np.testing.assert_allclose((drawn.mean(0) - mean[0])[:2] / std[0, :2], 0, atol=0.1)
    np.testing.assert_allclose(drawn.std(0)[:2], std[0, :2], rtol=0.08)
    assert np.corrcoef(drawn[:, :2].T)[0, 1] > 0.08


def test_a_series_gaps_are_drawn_as_one_path():
    walk = RANDOM.normal(size=(80, 1)).cumsum(0)
    walk[30:40] = np.nan
    model = lvm.StateSpaceModel(structure="local_level", observation_covariance=1e-6, transition_covariance=1.0).fit(
        walk
    )
    with pytest.warns(UserWarning, match="take its parameters as known"):
        paths = np.array(model.impute(walk, draws=200, random_state=0))[:, 30:40, 0]
    steps = np.arange(1, 11)
    bridge = np.minimum.outer(steps, steps) - np.outer(steps, steps) / 11
    np.testing.assert_allclose(np.cov(paths.T), bridge, atol=0.6)


def test_the_parameters_uncertainty_reaches_the_pooled_error():
    """With most of a column missing, the pooled error of its mean is that of the observed rows, not of all."""
    x = RANDOM.normal(size=(200, 2))
    x[40:, 1] = np.nan
    tables = np.array(lvm.PPCA(1).fit(x).impute(x, draws=60, random_state=0))[..., 1]
    pooled = np.sqrt(tables.var(1, ddof=1).mean() / 200 + (1 + 1 / 60) * tables.mean(1).var(ddof=1))
    assert pooled == pytest.approx(stats.sem(x[:40, 1]), rel=0.2)


def test_a_positive_column_is_modelled_by_its_logarithm():
    plain = np.where(RANDOM.random(ROWS.shape) < [0.2, 0, 0, 0], np.nan, ROWS)
    x = np.column_stack([np.exp(plain[:, 0]), plain[:, 1:]])
    ours, logs = lvm.FactorAnalysis(1, column_types={"x0": "positive"}).fit(x), lvm.FactorAnalysis(1).fit(plain)
    assert ours.fit_statistics_["bic"] == pytest.approx(12 * np.log(150) - 300 * ours.score(x))
    np.testing.assert_allclose(ours.score_samples(x), logs.score_samples(plain) - np.nan_to_num(plain[:, 0]), rtol=1e-5)
    gaps = np.isnan(x[:, 0])
    mean, std = (part[gaps, 0] for part in logs.impute(plain, return_std=True))
    found = [part[gaps, 0] for part in ours.impute(x, return_std=True)]
    np.testing.assert_allclose(found, [np.exp(mean), stats.lognorm(std, scale=np.exp(mean)).std()], rtol=1e-5)
    assert ours.sample(100)[:, 0].min() > 0
    with pytest.raises(InputError, match="column 'x0': -.* has no logarithm"):
        ours.fit(plain)
    with pytest.raises(InputError, match="cannot share a unit with the other columns; set standardize"):
        lvm.PPCA(1, standardize=False, column_types={"x0": "positive"}).fit(x)
    assert lvm.PPCA(1, column_types={"x0": "positive"}).fit(x).standardize_


def test_a_rare_answer_may_be_absent_from_a_bootstraps_rows():
    x = np.column_stack([np.arange(150) > 0, np.where(np.arange(150) % 9, ANSWERS[:, 1], np.nan), ANSWERS[:, 2:]])
    tables = lvm.FactorAnalysis(1, column_types="ordinal", tol=1e-4).fit(x).impute(x, draws=6, random_state=0)
    assert set(np.ravel(tables)) == {0, 1, 2, 3}


def test_predict_writes_the_draws_one_below_the_other(birds, run, configure, tmp_path):
    birds.to_csv(path := tmp_path / "birds.csv", index=False)
    data = "data=table", f"data.path={path}", "data.id=ring", "data.positive=[mass]", "report=false"
    folder, metrics = run("model=finite_mixture", "model.n_components=1", "model.categories=true", *data)
    assert metrics["train/log_likelihood"] == pytest.approx(lvm.load(folder / "model.ckpt").score(birds))
    options = f"checkpoint={folder / 'model.ckpt'}", f"input={path}", f"output={tmp_path / 'out.csv'}", "draws=3"
    predict(**configure("predict", "task=impute", *options))
    long = pd.read_csv(tmp_path / "out.csv", dtype={"ring": str})
    assert (
        list(long) == ["draw", *birds]
        and list(long["draw"].value_counts()) == [120] * 3
        and long.notna().all(axis=None)
    )
    assert long.groupby("ring")["mass"].nunique().loc[lambda count: count > 1].index.tolist() == ["0007", "0050"]
    with pytest.raises(InputError, match="draws applies only to task=impute"):
        predict(**configure("predict", "task=score", *options))


def clinic(seed, n=600):
    """Return a table whose relations no few factors hold, and the same with a third of two columns missing."""
    generator = np.random.default_rng(seed)
    age, smoker, bmi = generator.normal(55, 12, n), (generator.random(n) < 0.3) * 1.0, generator.normal(27, 4, n)
    pressure = 90 + 0.5 * age + 8 * smoker + 0.8 * bmi + generator.normal(0, 10, n)
    full = pd.DataFrame({"pressure": pressure, "age": age, "smoker": smoker, "bmi": bmi})
    full["cholesterol"] = 4 + 0.05 * age + generator.normal(0, 0.5, n)
    return full, full.mask(generator.random(full.shape) < [0, 0, 0.35, 0.35, 0])


def regression(table):
    return sm.OLS(table["pressure"], sm.add_constant(table[["age", "smoker", "bmi"]].astype(float))).fit()


@pytest.mark.parametrize(
    "model",
    [
        lvm.PCA(),
        lvm.PPCA(),
        lvm.FactorAnalysis(),
        lvm.BayesianPCA(),
        lvm.FiniteMixture(2),
        lvm.VAE(hidden=[16], max_epochs=3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_pooled_slopes_agree_with_the_complete_tables(model):
    """Gaps alone move a slope by 0.7 of its standard error, so four tables are averaged."""
    misses = []
    for full, gappy in map(clinic, range(4)):
        tables = model.set_params(random_state=0).fit(gappy).impute(gappy, draws=5)
        complete = regression(full)
        misses.append((np.mean([regression(table).params for table in tables], 0) - complete.params) / complete.bse)
    assert np.abs(np.mean(misses, 0)).max() < 1


def test_the_draws_keep_a_curve_that_the_model_has_learned():
    x = RANDOM.uniform(-2, 2, 400)
    full = np.column_stack([x, x**2 + 0.1 * RANDOM.normal(size=400)])
    gappy = np.where(np.outer(np.arange(400) % 3 == 0, [0, 1]), np.nan, full)
    (drawn,) = lvm.FiniteMixture(6, random_state=0).fit(gappy).impute(gappy, draws=1)
    assert (drawn[::3, 1] - x[::3] ** 2).std() == pytest.approx(0.1, abs=0.05)


def test_the_draws_keep_the_effect_of_a_category():
    site = RANDOM.integers(3, size=900)
    full = pd.DataFrame({"site": np.array([*"abc"])[site], "y": np.array([0, 1, 0.3])[site] + RANDOM.normal(size=900)})
    gappy = full.assign(site=full["site"].mask(np.arange(900) % 2 == 0))
    tables = lvm.FiniteMixture(1, random_state=0).fit(gappy).impute(gappy, draws=10)
    means = np.mean([table.groupby("site")["y"].mean() for table in tables], 0)
    np.testing.assert_allclose(means, full.groupby("site")["y"].mean(), atol=0.12)
