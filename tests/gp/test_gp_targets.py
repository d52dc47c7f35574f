"""Targets that are not one Gaussian number: with outliers, counts, positive, or several."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.gaussian_process import kernels as sk

import lvm_lightning as lvm
from lvm_lightning import GPRegressor
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn(likelihood, f, generator):
    if likelihood == "student_t":
        return f + 0.3 * generator.standard_t(3, f.shape)
    if likelihood == "gaussian":
        return np.exp(f + 0.4 * generator.normal(size=f.shape))
    return generator.poisson(np.exp(f + 1) * (1 if likelihood == "poisson" else generator.gamma(3, 1 / 3, f.shape)))


@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "negative_binomial"])
def test_the_posterior_and_its_bound_against_long_sampling(likelihood):
    """Importance sampling from the prior, which a smooth function of few rows allows."""
    generator, x, k = np.random.default_rng(0), np.linspace(0, 2, 25)[:, None], sk.RBF(2)
    y = drawn(likelihood, 0.5 * np.sin(2 * x[:, 0]), generator)
    model = GPRegressor("rbf(variance=1, lengthscale=2)", mean="zero", likelihood=likelihood, hyperparameters="mode")
    model.fit(x, y)
    values, vectors = np.linalg.eigh(k(x))
    f, found = generator.normal(size=(200_000, 25)) @ (vectors * values.clip(0) ** 0.5).T, model.fit_statistics_
    if likelihood == "student_t":
        logs, expected = stats.t.logpdf(y, found["degrees_of_freedom"], f, model.noise_variance_**0.5), f
    elif likelihood == "poisson":
        logs = stats.poisson.logpmf(y, expected := np.exp(f))
    else:
        logs = stats.nbinom.logpmf(y, found["shape"], found["shape"] / (found["shape"] + (expected := np.exp(f))))
    evidence, weights = special.logsumexp(logs.sum(1)) - np.log(len(f)), special.softmax(logs.sum(1))
    assert evidence - 0.15 < model.log_marginal_likelihood_ < evidence + 0.05  # the sampling's error is about 0.02
    mean, std = model.predict(x, return_std=True, noise=False)
    np.testing.assert_allclose((weights @ expected - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose((weights @ (expected - mean) ** 2) ** 0.5, std, rtol=0.1)


@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "negative_binomial", "gaussian"])
def test_intervals_hold_new_rows(likelihood):
    inside = []
    for seed in range(3):
        x = (generator := np.random.default_rng(seed)).uniform(0, 6, (500, 1))
        y = drawn(likelihood, 2 + np.sin(x[:, 0]), generator)
        options = {"target_transform": "log"} if likelihood == "gaussian" else {"likelihood": likelihood}
        model = GPRegressor("rbf", restarts=0, tol=1e-6, **options).fit(x[:100], y[:100])
        lower, upper = model.predict_interval(x[100:], 0.9)
        inside.append((lower <= y[100:]) & (y[100:] <= upper))
    assert 0.85 < np.mean(inside) < 0.95 and (likelihood == "student_t" or lower.min() >= 0)


def test_students_t_is_not_drawn_to_outliers():
    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    y = np.sin(2 * x) + 0.1 * noise + 8 * (np.arange(80) % 10 == 0)
    options = {"hyperparameters": "mode", "restarts": 0}
    plain, robust = (GPRegressor(likelihood=name, **options).fit(x[:, None], y) for name in ("gaussian", "student_t"))
    errors = [np.abs(model.predict(x[:, None]) - np.sin(2 * x)).mean() for model in (plain, robust)]
    assert errors[1] < 0.06 < 0.5 < errors[0]


@pytest.mark.parametrize("kind", [GPRegressor, lvm.BayesianLinearRegression])
def test_a_log_target_is_the_fit_to_its_logarithm_in_its_own_units(kind):
    x = (generator := np.random.default_rng(0)).normal(size=(50, 2))
    y = 300 * drawn("gaussian", x[:, 0], generator)
    options = {"hyperparameters": "maximum_likelihood"} if kind is GPRegressor else {}
    ours, plain = kind(target_transform="log", **options).fit(x, y), kind(**options).fit(x, np.log(y))
    mean, std = plain.predict(x, return_std=True)
    truth = stats.lognorm(std, scale=np.exp(mean))
    np.testing.assert_allclose(ours.predict(x, return_std=True), (truth.mean(), truth.std()), rtol=1e-6)
    np.testing.assert_allclose(ours.predict_interval(x, 0.8), truth.interval(0.8), rtol=1e-6)
    np.testing.assert_allclose(ours.log_likelihood(x, y), truth.logpdf(y), rtol=1e-6)
    assert ours.log_marginal_likelihood_ == pytest.approx(plain.log_marginal_likelihood_ - np.log(y).sum())
    assert ours.module_._curve()[-1] == pytest.approx(ours.log_marginal_likelihood_ / 50, abs=1e-6)


def test_draws_of_a_log_targets_function_have_its_covariance():
    x = (generator := np.random.default_rng(0)).normal(size=(15, 1))
    model = GPRegressor("rbf(variance=1, lengthscale=1)", target_transform="log").fit(
        x, drawn("gaussian", x[:, 0], generator)
    )
    (mean, covariance), draws = model.predict(x[:3], return_cov=True, noise=False), model.sample_y(x[:3], 50_000, 0)
    np.testing.assert_allclose(draws.mean(1), mean, rtol=0.01)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.03 * covariance.max())


@pytest.fixture(scope="module")
def pair():
    x = (generator := np.random.default_rng(0)).uniform(0, 12, (90, 1))
    shared = np.sin(2 * x) + np.sin(0.7 * x)
    truth = np.column_stack([shared, 3e4 - 8e3 * shared + 500 * np.cos(1.3 * x)])
    y = pd.DataFrame(truth + generator.normal(0, [0.1, 800], truth.shape), columns=["flow", "level"])
    y.loc[np.abs(x[:, 0] - 6) < 2, "level"] = y.loc[[0, 5], "flow"] = np.nan
    return (
        GPRegressor("rbf", mean="zero", hyperparameters="mode").fit(x, y - [0, 3e4]),
        x,
        y - [0, 3e4],
        truth - [0, 3e4],
    )


def test_several_targets_are_one_dense_gaussian(pair):
    model, x, y, _ = pair
    first, length, *noise, relative = model.module_.process.hyperparameters()[:5].tolist()
    coupling = first * model.target_correlation_ * np.sqrt(np.outer([1, relative], [1, relative]))
    both = np.concatenate([x, new := np.array([[0.3], [6.0]])])
    joint = np.kron(sk.RBF(length)(both), coupling) + np.diag(noise * len(both))
    seen, asked = np.flatnonzero(y.notna().to_numpy().ravel()), np.arange(180, 184)
    known, unit = y.to_numpy().ravel()[seen], np.sqrt(joint.diagonal()[seen])
    dense = stats.multivariate_normal(cov=joint[np.ix_(seen, seen)] / np.outer(unit, unit)).logpdf(known / unit)
    assert model.log_marginal_likelihood_ == pytest.approx(dense - np.log(unit).sum(), abs=1e-6)
    gain = np.linalg.solve(joint[np.ix_(seen, seen)], joint[np.ix_(seen, asked)]).T
    mean, covariance = gain @ known, joint[np.ix_(asked, asked)] - gain @ joint[np.ix_(seen, asked)]
    found = model.predict(new, return_cov=True)
    np.testing.assert_allclose([found[0].ravel(), np.ravel(model.predict(new))], [mean, mean], rtol=1e-6)
    sparse = GPRegressor(inducing=30, restarts=0, max_iter=3).fit(x, y)
    np.testing.assert_allclose(sparse.predict(new), sparse.predict(new, return_std=True)[0], rtol=1e-6)
    np.testing.assert_allclose(found[1].reshape(4, 4), covariance, rtol=1e-4, atol=1e-8)
    given = pd.DataFrame({"level": [-5e3, 900], "flow": [0.7, np.nan]})
    expected = stats.multivariate_normal(mean[:2], covariance[:2, :2]).logpdf([0.7, -5e3])
    expected = [expected, stats.norm(mean[3], covariance[3, 3] ** 0.5).logpdf(900)]
    np.testing.assert_allclose(model.log_likelihood(new, given), expected, rtol=1e-6)
    assert (np.isnan(model.leave_one_out()[0]) == y.dropna(how="all").isna()).all(axis=None)


def test_a_hidden_stretch_is_recovered_through_a_correlated_target(pair):
    model, x, y, truth = pair
    hidden, alone = y["level"].isna(), GPRegressor("rbf", hyperparameters="mode").fit(x, y["level"])
    errors = [
        np.square(guess - truth[:, 1])[hidden].mean() ** 0.5 for guess in (model.predict(x)[:, 1], alone.predict(x))
    ]
    assert errors[0] < errors[1] / 2 and model.target_correlation_[0, 1] < -0.95


def test_r_squared_leaves_missing_targets_out(pair):
    model, x, y, _ = pair
    errors = (y - model.predict(x)).pow(2).mean() / y.var(ddof=0)
    assert model.score(x, y[["level", "flow"]]) == pytest.approx(1 - errors.mean())


def test_targets_that_say_nothing_are_named():
    x, noise, other = np.random.default_rng(0).normal(size=(3, 60))
    with pytest.warns(UserWarning, match="'y1' is nearly all noise"):
        model = GPRegressor(hyperparameters="mode").fit(
            x[:, None], np.column_stack([np.sin(2 * x) + 0.1 * noise, other])
        )
    assert abs(model.target_correlation_[0, 1]) < 0.8
    with pytest.raises(InputError, match="'y1' never varies"):
        GPRegressor().fit(x[:, None], np.column_stack([x, 0 * x]))
    with pytest.raises(InputError, match="Every count of 'y' is 0"):
        GPRegressor(likelihood="poisson").fit(x[:, None], 0 * x)
    assert not any("too few" in note for note in GPRegressor(inducing=10).fit(x[:, None], 0 * x + 3).module_.notes)


def test_students_t_minds_neither_the_outliers_size_nor_the_origin():
    x = (generator := np.random.default_rng(0)).uniform(-3, 3, (50, 1))
    y, outliers = np.sin(2 * x[:, 0]) + generator.normal(0, 0.1, 50), np.r_[generator.uniform(0.5, 2, 5), [0] * 45]

    def answers(size, origin):
        model = GPRegressor(likelihood="student_t", hyperparameters="mode", restarts=0, wild_cells="keep")
        model.fit(x, y + size * outliers + origin)
        return *(limit - origin for limit in model.predict_interval(x)), model.log_likelihood(x, y + origin)

    lower, upper, _ = expected = answers(1e4, 0)
    assert np.sqrt(np.mean(((lower + upper) / 2 - np.sin(2 * x[:, 0])) ** 2)) < 0.1 and np.mean(upper - lower) < 1
    for size, origin in (1e12, 0), (1e4, 1e12):
        np.testing.assert_allclose(answers(size, origin), expected, atol=0.02)


def test_students_t_follows_a_noiseless_function_and_does_not_call_it_chance():
    x = np.random.default_rng(1).uniform(-3, 3, (10, 1))
    model = GPRegressor(likelihood="student_t", hyperparameters="mode", restarts=0, tol=1e-3).fit(x, np.sin(x[:, 0]))
    assert all(note.startswith("10 rows are few") for note in model.module_.notes)
    assert model.score(x + 0.1, np.sin(x[:, 0] + 0.1)) > 0.999


@pytest.mark.parametrize(
    ("likelihood", "mean", "shape"),
    [("negative_binomial", 1e8, None), ("negative_binomial", 1e8, 1e6), ("poisson", 1e11, None)],
)
def test_intervals_of_large_counts_are_as_wide_as_the_counts_vary(likelihood, mean, shape):
    x = (generator := np.random.default_rng(0)).uniform(0, 6, (180, 1))
    means = mean * (1 + 3 * (1 / mean + 1 / (shape or np.inf)) ** 0.5 * np.sin(x[:, 0]))
    truth = stats.poisson(means) if shape is None else stats.nbinom(shape, shape / (shape + means))
    y = truth.rvs(random_state=generator)
    model = GPRegressor("rbf", likelihood=likelihood, restarts=0, tol=1e-6).fit(x[:150], y[:150])
    lower, upper = model.predict_interval(x[150:], 0.9)
    truth = stats.norm(means[150:], truth.std()[150:])  # as such counts all but are
    assert 0.85 < np.mean(truth.cdf(upper) - truth.cdf(lower)) < 0.95
    assert np.mean((upper - lower) / np.diff(truth.interval(0.9), axis=0)) == pytest.approx(1, abs=0.15)


def test_an_ordinal_target_of_over_thirty_levels_is_refused():
    with pytest.raises(InputError, match="has 31 value"):
        GPRegressor(likelihood="ordinal").fit(np.linspace(0, 1, 62)[:, None], np.arange(62) // 2)
