import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal, norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import lvm_lightning as lvm
from lvm_lightning import GPRegressor
from lvm_lightning.data.statistics.copies import distinct_rows
from lvm_lightning.errors import InputError
from lvm_lightning.gp.cycles import strongest_cycles
from lvm_lightning.kernels import Kernel, Stationary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def wavy(n, d, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(n, d))
    x -= x.mean(0)
    return x, np.sin(2 * x[:, 0]) + 0.3 * x.sum(1) + 0.1 * generator.normal(size=n)


C = sk.ConstantKernel
LENGTHS = [0.7, 1.5, 3.0]
PAIRS = {  # @ marks a hyperparameter. scikit-learn orders them as they are written here.
    "rbf(variance=@(2), lengthscale=@([0.7, 1.5, 3]))": (3, C(2) * sk.RBF(LENGTHS)),
    "matern12(variance=@(2), lengthscale=@([0.7, 1.5, 3]))": (3, C(2) * sk.Matern(LENGTHS, nu=0.5)),
    "matern32(variance=@(2), lengthscale=@([0.7, 1.5, 3]))": (3, C(2) * sk.Matern(LENGTHS, nu=1.5)),
    "matern52(variance=@(2), lengthscale=@(1.2), ard=false)": (3, C(2) * sk.Matern(1.2, nu=2.5)),
    "rq(variance=@(2), lengthscale=@(1.2), alpha=0.6, ard=false)": (
        3,
        C(2) * sk.RationalQuadratic(1.2, 0.6, alpha_bounds="fixed"),
    ),
    "rq(variance=@(2), lengthscale=1.2, alpha=@(0.6))": (3, C(2) * sk.RationalQuadratic(1.2, 0.6, "fixed")),
    "linear(variance=@(2), lengthscale=1) + constant(variance=@(3))": (3, C(2) * sk.DotProduct(0, "fixed") + C(3)),
    "rbf(variance=@(2), lengthscale=@(3)) + 0.5 * periodic(period=@(1.7), lengthscale=0.8) * rbf(lengthscale=@(2))": (
        1,
        C(2) * sk.RBF(3) + C(0.5, "fixed") * sk.ExpSineSquared(0.8, 1.7, "fixed") * sk.RBF(2),
    ),
    "(rbf(variance=@(2), lengthscale=@(3)) + white(variance=@(0.2))) * periodic(period=2, lengthscale=@(0.8))": (
        1,
        (C(2) * sk.RBF(3) + sk.WhiteKernel(0.2)) * sk.ExpSineSquared(0.8, 2, periodicity_bounds="fixed"),
    ),
}


@pytest.mark.parametrize("rows", [40, 450])  # the gradient takes another route above 400
@pytest.mark.parametrize("expression", PAIRS)
def test_everything_agrees_with_scikit_learn(expression, rows):
    inputs, kernel = PAIRS[expression]
    (x, y), new = wavy(rows, inputs), wavy(7, inputs, seed=1)[0]
    theirs = GaussianProcessRegressor(kernel + sk.WhiteKernel(0.05), alpha=0, optimizer=None).fit(x, y)
    ours = GPRegressor(expression.replace("@", ""), mean="zero", noise_variance=0.05).fit(x, y)
    for option in ("return_std", "return_cov"):
        for a, b in zip(ours.predict(new, **{option: True}), theirs.predict(new, **{option: True}), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-8, rtol=0)
    value, gradient = theirs.log_marginal_likelihood(theirs.kernel_.theta, eval_gradient=True)
    assert ours.log_marginal_likelihood_ == pytest.approx(value, abs=1e-8)

    free = GPRegressor(expression.replace("@", "about"), mean="zero", noise_variance="about(0.05)")
    free.set_params(hyperparameters="mode", restarts=0, max_iter=1)
    process = free.fit(x, y).module_.process
    theta = torch.zeros_like(process.hyperparameters.theta, requires_grad=True)
    np.testing.assert_allclose(
        torch.autograd.grad(process.log_marginal_likelihood(theta), theta)[0], gradient, atol=1e-8, rtol=0
    )


@pytest.mark.parametrize("rows", [60, 450])
def test_the_fit_is_as_good_as_scikit_learns_and_its_kernel_reproduces_it(rows):
    x, y = wavy(rows, 2)
    ours = GPRegressor("rbf", mean="zero", hyperparameters="maximum_likelihood").fit(x, y)
    theirs = GaussianProcessRegressor(C() * sk.RBF([1, 1]) + sk.WhiteKernel(0.1)).fit(x, y)
    assert ours.log_marginal_likelihood_ > theirs.log_marginal_likelihood_value_ - 1e-3
    again = GPRegressor(ours.kernel_, mean="zero", noise_variance=ours.noise_variance_).fit(x, y)
    assert again.log_marginal_likelihood_ == pytest.approx(ours.log_marginal_likelihood_, abs=1e-6)


def test_a_linear_mean_is_generalized_least_squares():
    x, y = wavy(30, 2)
    model = GPRegressor("rbf(variance=1, lengthscale=0.5)", mean="linear", noise_variance=0.1).fit(x, y)
    covariance, basis = sk.RBF(0.5)(x) + 0.1 * np.eye(30), np.column_stack([np.ones(30), x])
    beta = np.linalg.solve(basis.T @ np.linalg.solve(covariance, basis), basis.T @ np.linalg.solve(covariance, y))
    assert model.log_marginal_likelihood_ == pytest.approx(multivariate_normal(basis @ beta, covariance).logpdf(y))
    assert model.predict([[100, 50]])[0] == pytest.approx(beta @ [1, 100, 50])


def test_leave_one_out_equals_refitting_and_known_noise_equals_scikit_learns_alpha():
    (x, y), noise_std = wavy(12, 2), np.linspace(0.05, 0.6, 12)
    model = GPRegressor("rbf(variance=1, lengthscale=1)", mean="zero").fit(x, y, noise_std)
    for i, (mean, std) in enumerate(zip(*model.leave_one_out(), strict=True)):
        others = np.arange(12) != i
        theirs = GaussianProcessRegressor(sk.RBF(1), alpha=noise_std[others] ** 2, optimizer=None)
        expected, spread = theirs.fit(x[others], y[others]).predict(x[[i]], return_std=True)
        assert (mean, std) == pytest.approx((expected[0], np.hypot(spread[0], noise_std[i])))
    mean, std = model.predict(x, return_std=True, noise=False)
    np.testing.assert_allclose(model.log_likelihood(x, y, noise_std), norm(mean, np.hypot(std, noise_std)).logpdf(y))


def test_a_prior_gives_the_posterior_mode():
    x, y = wavy(15, 1)
    kernel = "rbf(variance=1, lengthscale=lognormal(3, 0.2))"
    model = GPRegressor(kernel, mean="zero", noise_variance=0.1, hyperparameters="mode").fit(x, y)
    grid = np.exp(np.linspace(-1.5, 1.5, 601))
    posterior = [
        multivariate_normal(cov=sk.RBF(length)(x) + 0.1 * np.eye(15)).logpdf(y)
        + norm(np.log(3), 0.2).logpdf(np.log(length))
        for length in grid
    ]
    assert model.module_.process.hyperparameters()[1].item() == pytest.approx(grid[np.argmax(posterior)], rel=0.005)


@pytest.mark.parametrize("prior", [False, True])
def test_samples_have_the_right_moments(prior):
    (x, y), new = wavy(10, 1), np.array([[0.0], [0.0], [0.5], [3.0]])
    model = GPRegressor("rbf(variance=1, lengthscale=1)", mean="zero", noise_variance=0.1).fit(x, y)
    mean, covariance = (np.zeros(4), sk.RBF(1)(new)) if prior else model.predict(new, return_cov=True, noise=False)
    draws = model.sample_y(new, 40_000, random_state=0, prior=prior)
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.03)


def test_a_users_kernel_is_a_few_lines(tmp_path):
    class Cauchy(Stationary):
        name = "cauchy"

        def of_squared_distance(self, r2):
            return 1 / (1 + r2 / 2)

    class Inner(Kernel):
        name = "inner"
        starts = {"offset": 1.0}  # noqa: RUF012

        def between(self, a, b, offset):
            return a @ b.T + offset

    x, y = wavy(40, 2)
    for own, shipped in (("cauchy", "rq(alpha=1)"), ("inner(lengthscale=1)", "linear(lengthscale=1) + constant")):
        options = {"mean": "zero", "hyperparameters": "maximum_likelihood", "tol": 1e-12}
        ours, known = (GPRegressor(kernel, **options).fit(x, y + 2) for kernel in (own, shipped))
        ours.save(tmp_path / "own.ckpt")
        found = lvm.load(tmp_path / "own.ckpt").predict(x, return_std=True)
        np.testing.assert_allclose(found, known.predict(x, return_std=True), atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("__import__('os').getcwd()", "is no kernel"),
        ("rbf - rbf", "is no kernel"),
        ("rbf +", "write it like"),
        ("gauss", "there is no kernel 'gauss', only rbf"),
        ("rbf(period=2)", "no option 'period'"),
        ("rbf(lengthscale=-1)", "not a positive number"),
        ("rbf(lengthscale=[1, 2, 3])", "has 3 values; give one, or 2"),
        ("rbf(columns=[depth])", "'depth', and the inputs are x0, x1"),
        ("+".join(["rbf"] * 3000), "kernel cannot be"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_kernel_is_named(kernel, message):
    with pytest.raises(InputError, match=message):
        GPRegressor(kernel).fit(*wavy(5, 2))


def test_chosen_columns_dates_and_categories():
    generator = np.random.default_rng(0)
    days, site = generator.integers(0, 300, 30), generator.choice(["a", "b", "c"], 30)
    frame = pd.DataFrame(
        {"junk": 1.0 * days[::-1], "site": site, "when": pd.Timestamp("2020") + pd.to_timedelta(days, "D")}
    )
    y = generator.normal(size=30)
    kernel = "rbf(variance=1, lengthscale=[40, 2], columns=[when, site])"
    model = GPRegressor(kernel, mean="zero", noise_variance=0.1).fit(frame, y)
    r2 = ((days[:, None] - days) / 40) ** 2 + (site[:, None] != site) / 4
    expected = multivariate_normal(cov=np.exp(-r2 / 2) + 0.1 * np.eye(30)).logpdf(y)
    assert model.log_marginal_likelihood_ == pytest.approx(expected, abs=1e-9)


def test_a_season_is_found_and_continued():
    t = np.arange(150.0)
    truth = 0.05 * t + np.sin(2 * np.pi * t / 12.5)
    y = truth + 0.05 * np.random.default_rng(0).normal(size=150)
    model = GPRegressor("rbf + periodic * rbf").fit(t[:120, None], y[:120])
    np.testing.assert_allclose(model.predict(t[120:, None]), truth[120:], atol=0.15)


def test_repeated_inputs_without_noise():
    x = np.repeat(np.linspace(0, 1, 8), 3)[:, None]
    with pytest.warns(UserWarning, match="noise variance was raised"):
        model = GPRegressor("rbf", noise_variance=0).fit(x, np.sin(4 * x[:, 0]))
    mean, std = model.predict(x, return_std=True)
    np.testing.assert_allclose(mean, np.sin(4 * x[:, 0]), atol=1e-5)
    assert (std < 1e-3).all()
    with pytest.warns(UserWarning, match="No function of this kernel passes through all targets"):
        GPRegressor("rbf", noise_variance=0).fit(x, np.arange(24.0))


@pytest.mark.parametrize("rows", [1, 20])
def test_a_constant_target_and_one_row(rows):
    x = wavy(20, 2)[0]
    mean, std = GPRegressor().fit(x[:rows], np.full(rows, 7.0)).predict(x, return_std=True)
    larger = GPRegressor().fit(x[:rows], np.full(rows, 7000.0)).predict(x, return_std=True)[1]
    np.testing.assert_allclose(mean, 7)
    np.testing.assert_allclose(larger, 1000 * std, rtol=1e-3)
    assert (std > 0).all()


@pytest.mark.parametrize("model", [GPRegressor(), lvm.BayesianLinearRegression("polynomial", degree=3)])
def test_units_and_origins_change_nothing(model):
    steps, y = np.arange(40.0)[:, None] / 4, wavy(40, 1)[1] / 5 + np.sin(np.arange(40) / 4)
    mean, std = model.fit(steps, y).predict(steps + 0.125, return_std=True)
    moved, wider = model.fit(1.7e9 + steps, 1000 * y + 1e6).predict(1.7e9 + steps + 0.125, return_std=True)
    np.testing.assert_allclose((moved - 1e6) / 1000, mean, atol=1e-6)
    np.testing.assert_allclose(wider, 1000 * std, rtol=1e-6)


@given(st.sampled_from(["rbf", "matern12", "matern52", "rq"]), st.floats(-3, 4), st.integers(0, 100))
def test_no_variance_is_negative(kernel, log_length, seed):
    x, y = wavy(25, 2, seed)
    x[1], given = x[0], f"variance=1, lengthscale={10**log_length}" + (", alpha=1" if kernel == "rq" else "")
    model = GPRegressor(f"{kernel}({given})", noise_variance=0).fit(x, y)
    assert (model.predict(x, return_std=True, noise=False)[1] >= 0).all()
    assert (model.predict(x, return_cov=True, noise=False)[1].diagonal() >= 0).all()
    assert (model.leave_one_out()[1] > 0).all()


def test_rows_without_a_target_are_counted():
    x, y = wavy(20, 2)
    y[[3, 4]], x[3, 0] = np.nan, np.nan
    with pytest.warns(UserWarning, match="without a target are set aside: 2 of train, the first at row 3"):
        model = GPRegressor().fit(x, y)
    assert len(model.leave_one_out()[0]) == 18


def test_the_factor_is_kept_but_not_stored():
    x, y = wavy(300, 1)
    model = GPRegressor("rbf(variance=1, lengthscale=1)", noise_variance=0.1).fit(x, y)
    factor = model.module_.process.posterior[0].cholesky
    model.predict(x, return_std=True)
    assert model.module_.process.posterior[0].cholesky is factor and len(pickle.dumps(model)) < factor.nbytes / 10


@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_the_means_uncertainty_is_that_of_a_wide_prior_on_it(mean):
    (x, y), new = wavy(15, 2), 3 * wavy(5, 2, seed=1)[0]
    ours = GPRegressor("rbf(variance=1, lengthscale=1)", mean=mean, noise_variance=0.1).fit(x, y)
    wide = sk.RBF(1) + C(1e6) * (sk.DotProduct(1) if mean == "linear" else C(1)) + sk.WhiteKernel(0.1)
    theirs = GaussianProcessRegressor(wide, alpha=0, optimizer=None)
    for option in ("return_std", "return_cov"):
        for a, b in zip(
            ours.predict(new, **{option: True}), theirs.fit(x, y).predict(new, **{option: True}), strict=True
        ):
            np.testing.assert_allclose(a, b, atol=1e-5)
    refits = [theirs.fit(np.delete(x, i, 0), np.delete(y, i)).predict(x[[i]], return_std=True) for i in range(15)]
    np.testing.assert_allclose(ours.leave_one_out(), np.array(refits)[..., 0].T, atol=1e-5)


@pytest.mark.parametrize(
    ("period", "shape"), [(2.7, np.sin), (0.9, np.sin), (5.3, lambda phase: 0.4 * np.sin(phase) + np.sin(2 * phase))]
)
@pytest.mark.parametrize("seed", [0, 2])
def test_irregular_times_show_a_period_below_their_spacing(period, shape, seed):
    generator = np.random.default_rng(seed)
    t, new = generator.uniform(0, 200, (2, 90))
    model = GPRegressor("periodic", hyperparameters="mode" if seed else "posterior")
    model.fit(t[:, None], shape(2 * np.pi * t / period) + 0.1 * generator.normal(size=90))
    assert model.module_.process.hyperparameters()[1].item() == pytest.approx(period, rel=1e-3)
    np.testing.assert_allclose(model.predict(new[:, None]), shape(2 * np.pi * new / period), atol=0.15)


def test_a_long_regular_series_shows_its_short_period_and_no_alias():
    t = np.arange(3000.0)
    y = np.sin(2 * np.pi * t / 4.3) + np.random.default_rng(0).normal(size=3000)
    assert strongest_cycles(t, y, np.zeros((3000, 0)), count=1) == pytest.approx([4.3], rel=1e-4)


def test_copied_rows_count_once_and_are_left_out_together():
    x, y = wavy(60, 2)
    y, again = (2 * y + np.random.default_rng(1).normal(size=60)).round(), np.r_[:60, :25]
    with pytest.warns(UserWarning, match="25 repeated rows are exact copies"):
        copied = GPRegressor(hyperparameters="mode").fit(x[again], y[again])
    plain = GPRegressor(hyperparameters="mode").fit(x, y)
    assert copied.noise_variance_ == pytest.approx(plain.noise_variance_, rel=1e-2) and plain.noise_variance_ > 0.5
    np.testing.assert_allclose(copied.leave_one_out(), np.array(plain.leave_one_out())[:, again], atol=1e-2)


def test_repeated_measurements_that_tie_by_rounding_all_count():
    x = np.repeat(np.linspace(0, 3, 15), 6)[:, None]
    model = GPRegressor(hyperparameters="mode").fit(
        x, (3 * np.sin(x[:, 0]) + np.random.default_rng(0).normal(size=90)).round()
    )
    assert len(model.module_.process.y) == 90 and not model.module_.notes


def test_a_weak_function_keeps_a_band_that_holds_it():
    inside = []
    for seed in range(6):
        x, noise = np.random.default_rng(seed).normal(size=(2, 32))
        model = GPRegressor(restarts=0).fit(x[:, None], 0.15 * x + noise)
        mean, std = model.predict(np.linspace(-2, 2, 9)[:, None], return_std=True, noise=False)
        inside.append(abs(mean - 0.15 * np.linspace(-2, 2, 9)) < 1.645 * std)
        assert min(std[0], std[-1]) > 1.1 * (model.noise_variance_ / 32) ** 0.5  # the mean's alone would be flat
    assert np.mean(inside) > 0.85 and not model.module_.notes


def test_few_rows_for_hyperparameters_that_are_taken_as_known_are_named():
    x = wavy(20, 5)[0]
    with pytest.warns(UserWarning, match="20 rows are few for 7 hyperparameters"):
        GPRegressor(hyperparameters="mode").fit(x, np.sin(x[:, 0]) + x[:, 1])


@pytest.mark.parametrize(("copies", "differing", "kept"), [(3, 0, 100), (3, 3, 106), (20, 5, 105)])
def test_a_few_copies_beside_repeats_that_differ_are_kept(copies, differing, kept):
    x, y = map(torch.tensor, wavy(100, 2))
    again = np.r_[:100, :copies, 50 : 50 + differing]
    assert len(distinct_rows(x[again], y[again] + (torch.arange(len(again)) >= 100 + copies))[0]) == kept
