import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader

from lvm_lightning import DPMixture, FiniteMixture, KernelDensity
from lvm_lightning.cli.prediction import predict
from lvm_lightning.core.training import base
from lvm_lightning.errors import InputError
from lvm_lightning.mixture import inference, predictive
from lvm_lightning.mixture.components import ComponentPrior, Components
from lvm_lightning.mixture.fitting import CoordinateAscent
from lvm_lightning.mixture.inference import Mixture
from lvm_lightning.mixture.module import MixtureModule
from lvm_lightning.mixture.weights import Dirichlet, Sticks
from lvm_lightning.models import DPMixtureModule

from trainers import own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CENTERS = [[0, 0, 0], [7, 0, 3], [0, 8, -4]]


def blobs(sizes=(120, 60, 30), missing=0.0, seed=0):
    x, y = make_blobs(sizes, centers=CENTERS[: len(sizes)], random_state=seed)
    x = x @ np.array([[1, 0.5, 0], [0, 1, 0.5], [0, 0, 1]])
    return np.where(np.random.default_rng(seed).random(x.shape) < missing, np.nan, x), y


@pytest.mark.parametrize("weights", [Sticks(None, 2, 3), Sticks(0.7), Dirichlet(0.7, 3)])
def test_the_elbo_is_the_expectation_that_defines_it(weights):
    """By Monte Carlo, with SciPy's densities, on rows with a gap."""
    x = torch.tensor([[0.1, 0.3], [-1, -0.5], [1.2, np.nan], [0.9, 1.1], [-0.7, -1.3]], dtype=torch.float64)
    model, rng, n = Mixture(ComponentPrior(0.3, 0.5), weights, diagonal=False), np.random.default_rng(0), 4000
    sums = model.sums_of(x.nan_to_num(), torch.tensor([0, 1, 0, 0, 1]))
    for _ in range(300):
        sums = model.e_step(x, sums)
    q, counts, total = Components.given(sums.moments, model.prior), sums.count.numpy(), np.zeros(n)
    if isinstance(weights, Dirichlet):
        posterior = stats.dirichlet(0.7 + np.append(counts, 0))
        pi = posterior.rvs(n, rng)
        total += stats.dirichlet([0.7] * 3).logpdf(pi.T) - posterior.logpdf(pi.T)
    else:
        alpha = mean = model.weights(sums.count).alpha
        if weights.alpha is None:
            alpha = stats.gamma(4, scale=mean / 4).rvs((n, 1), rng)
            total += (stats.gamma(2, scale=1 / 3).logpdf(alpha) - stats.gamma(4, scale=mean / 4).logpdf(alpha))[:, 0]
        posterior = stats.beta(1 + counts, mean + np.array([counts[1], 0]))
        v = posterior.rvs((n, 2), rng)
        total += (stats.beta(1, alpha).logpdf(v) - posterior.logpdf(v)).sum(1)
        pi = np.column_stack([v[:, 0], v[:, 1] * (1 - v[:, 0])])

    def log_normal(point, center, precision):
        return 0.5 * (
            np.linalg.slogdet(precision / (2 * np.pi))[1]
            - np.einsum("ni,nij,nj->n", point - center, precision, point - center)
        )

    logits = np.zeros((5, 2))
    for k in range(2):
        wishart, m, kappa = (
            stats.wishart(q.nu[k, 0].item(), np.linalg.inv(q.scatter[k, 0])),
            q.mean[k, 0].numpy(),
            q.kappa[k, 0].item(),
        )
        precision = wishart.rvs(n, rng)
        mu = m + (np.linalg.cholesky(np.linalg.inv(kappa * precision)) @ rng.normal(size=(n, 2, 1)))[..., 0]
        total += stats.wishart(4, np.eye(2) / 1.2).logpdf(precision.T) - wishart.logpdf(precision.T)
        total += log_normal(mu, 0, 0.5 * precision) - log_normal(mu, m, kappa * precision)
        grid = np.linspace(-6, 6, 61)
        for i, row in enumerate(x.numpy()):
            points = [[row[0], value] for value in grid] if np.isnan(row[1]) else [row]
            expected = [log_normal(np.array(point), mu, precision).mean() for point in points]
            logits[i, k] = np.log(pi[:, k]).mean() + special.logsumexp(expected) + np.log(0.2) * np.isnan(row[1])
    assert model.elbo(sums) == pytest.approx(total.mean() + special.logsumexp(logits, 1).sum(), abs=0.15)


@pytest.mark.parametrize("diagonal", [False, True])
def test_one_clusters_evidence_is_the_product_of_its_predictives(diagonal):
    x, total = blobs((9,))[0], 0
    for block in [[0], [1], [2]] if diagonal else [[0, 1, 2]]:
        size = len(block)
        mean, kappa, nu, scatter = np.zeros(size), 0.5, size + 2, (size + 2) * 0.3 * np.eye(size)
        for row in x[:, block]:
            freedom = nu - size + 1
            total += stats.multivariate_t(mean, scatter * (kappa + 1) / (kappa * freedom), freedom).logpdf(row)
            scatter = scatter + kappa / (kappa + 1) * np.outer(row - mean, row - mean)
            mean, kappa, nu = (kappa * mean + row) / (kappa + 1), kappa + 1, nu + 1
    model = Mixture(ComponentPrior(0.3, 0.5), Dirichlet(1, 1), diagonal)
    sums = model.e_step(torch.tensor(x), model.sums_of(torch.tensor(x[:2]), torch.zeros(2)))
    assert model.elbo(sums) == pytest.approx(total, abs=1e-10)


def test_the_expected_log_weights_are_the_means_of_draws():
    counts, generator = np.array([4.0, 0.5, 1.5]), np.random.default_rng(0)
    sticks = generator.beta(1 + counts, 0.7 + np.array([2, 1.5, 0]), (200_000, 3))
    broken = sticks * np.cumprod(1 - sticks, 1) / (1 - sticks)
    for prior, draws in ((Sticks(0.7), broken), (Dirichlet(0.7, 3), generator.dirichlet(0.7 + counts, 200_000))):
        np.testing.assert_allclose(prior.update(counts).expected_log, np.log(draws).mean(0), atol=0.01)


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_rows_predictive_density_is_what_it_adds_to_the_evidence(diagonal):
    x, model = torch.tensor(blobs((5,))[0]), Mixture(ComponentPrior(0.3, 0.5), Dirichlet(1, 1), diagonal)
    before, after = (model.sums_of(rows, torch.zeros(len(rows))) for rows in (x[:4], x))
    (predicted,) = predictive.StudentPredictive(Components.given(before.moments, model.prior)).predicted(x[4:])
    assert predicted.log_density.item() == pytest.approx(
        (model.log_evidence(after) - model.log_evidence(before)).item()
    )


@given(st.integers(0, 1000))
def test_the_three_routes_of_the_e_step_agree(seed):
    x, y = map(torch.tensor, blobs(seed=seed))
    model = Mixture(ComponentPrior(0.3, 0.5), Sticks(1.0), diagonal=False)
    start, labels = (
        model.sums_of(x, torch.where(torch.arange(len(y)) % 3 == seed % 4, 0, y)),
        torch.empty(2, 210).long(),
    )
    by_features = model.e_step(x, start, labels[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference, "_WIDEST_QUADRATIC", 0)
        patch.setattr(inference, "_MEMBER_ROWS", 100)
        by_members = inference._by_members
        for route, is_cpu in ((by_members, True), (by_members, False), (inference._by_rows, True)):
            patch.setattr(inference, "_by_members", route)
            patch.setattr(torch.Tensor, "is_cpu", is_cpu)
            by_route = model.e_step(x, start, labels[1].fill_(-1))
            torch.testing.assert_close(vars(by_route), vars(by_features), atol=1e-9, rtol=1e-10)
            assert labels[0].equal(labels[1])


@pytest.mark.parametrize(("seed", "missing"), [(0, 0), (1, 0), (2, 0.1)])
def test_it_finds_the_clusters_in_order_of_size_in_any_units(seed, missing):
    x, y = blobs(missing=missing, seed=seed)
    model = DPMixture(random_state=seed).fit(x)
    assert model.n_clusters_ == 3 and (model.predict(x) == y).mean() > 0.95
    other = x * [1e-6, -1e3, 1] + [0, 5, 1e6]
    np.testing.assert_array_equal(DPMixture(random_state=seed).fit_predict(other), model.predict(x))


def test_one_blob_is_one_cluster_and_a_full_truncation_is_named():
    assert DPMixture(random_state=0).fit(blobs((300,))[0]).n_clusters_ == 1
    with pytest.warns(UserWarning, match="truncation is reached"):
        DPMixture(2, random_state=0).fit(blobs()[0])


def test_a_split_parts_two_parallel_lumps(monkeypatch):
    monkeypatch.setattr("lvm_lightning.mixture.moves.kmeans_plusplus", lambda x, *a, **k: (x[:1], None))
    x = np.random.default_rng(0).normal(size=(300, 2)) * [10, 0.2] + np.resize([[0, 0], [0, 2]], (300, 2))
    model = DPMixture().fit(x @ np.array([[1, 1], [-1, 1]]))
    assert model.n_clusters_ == 2 and model.module_.history["moves/split"]


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_more_rows_than_the_sample_give_the_same_fit(covariance, monkeypatch):
    x = make_blobs([900, 600, 300], centers=CENTERS, cluster_std=1.5, random_state=0)[0]
    options = {"covariance": covariance, "prior_variance": 0.2, "mean_precision": 0.1, "tol": 1e-10, "random_state": 0}
    whole = DPMixture(8, **options).fit(x)
    monkeypatch.setattr(base, "SAMPLE_ROWS", 300)
    for settings in ({}, {"batch_size": 250}, {"batch_size": 250, "memoized": True}):
        model = DPMixture(8, **options, **settings).fit(x)
        assert model.converged_ and (np.diff(model.module_.history["train/elbo"]) > -1e-12).all()
        np.testing.assert_allclose(model.means_, whole.means_, atol=1e-3)


@pytest.mark.parametrize("seed", [0, 2])
def test_a_cluster_that_only_all_rows_pay_for_is_found_and_no_pass_tries_a_fourth(seed, monkeypatch):
    generator, passes, e_step = np.random.default_rng(seed), [], CoordinateAscent._e_step
    y = generator.integers(3, size=30_000)
    x = (np.array([0, 3.2, 20])[y, None] * np.eye(12)[0] + generator.normal(size=(len(y), 12))) @ np.tri(12)
    monkeypatch.setattr(base, "SAMPLE_ROWS", 300)
    assert DPMixture(5, random_state=0).fit(x[::100]).n_clusters_ < 3
    monkeypatch.setattr(CoordinateAscent, "_e_step", lambda *given: passes.append(e_step(*given)) or passes[-1])
    model = DPMixture(5, tol=1e-4, random_state=0).fit(x)
    assert model.n_clusters_ == max(len(sums.count) for sums in passes) == 3
    assert adjusted_rand_score(y, model.predict(x)) > 0.85


@pytest.mark.parametrize(
    ("covariance", "missing", "widest"), [("full", 0, 30), ("full", 0, 1), ("diagonal", 0.1, 30), ("full", 0.2, 30)]
)
def test_a_pass_on_a_gpu_reads_no_batch_back(covariance, missing, widest, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(inference, "_WIDEST_QUADRATIC", widest)
    x, model = blobs(missing=missing)[0], DPMixture(5, covariance=covariance, random_state=0)
    monkeypatch.setattr(base, "SAMPLE_ROWS", 60)
    monkeypatch.setattr(DPMixtureModule, "_sample_size", lambda *_: 60)
    expected, reads = model.fit(x).score_samples(x), as_on_a_gpu(CoordinateAscent, "statistics")
    np.testing.assert_allclose(model.fit(x).score_samples(x), expected, atol=1e-8, rtol=0)
    assert len(model.module_.history["train/elbo"]) > 1 and not reads


@pytest.mark.parametrize(
    "model", [DPMixture(5, alpha=2.0), DPMixture(5), FiniteMixture(3)], ids=["held", "learned", "finite"]
)
def test_a_memoized_pass_on_a_gpu_reads_no_batch_back(model, as_on_a_gpu, monkeypatch):
    x, swaps, swap = blobs(missing=0.1)[0], [], CoordinateAscent._swap_in
    model.set_params(memoized=True, random_state=0, tol=1e-12)
    monkeypatch.setattr(MixtureModule, "_sample_size", lambda *_: 60)
    monkeypatch.setattr(MixtureModule, "_default_batch_size", lambda *_: 50)
    expected, reads = model.fit(x).score_samples(x), as_on_a_gpu(CoordinateAscent, "statistics")
    monkeypatch.setattr(CoordinateAscent, "_swap_in", lambda *given: swaps.append(given[0]._memory[:1]) or swap(*given))
    np.testing.assert_allclose(model.fit(x).score_samples(x), expected, atol=1e-5, rtol=0)
    assert any(swaps) and not reads


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=6))
def test_the_weights_on_a_device_are_those_on_the_host(counts):
    for prior in (Sticks(None), Sticks(0.3), Dirichlet(0.5, 8)):
        weights = prior.update(np.array(counts))
        found = prior.expected_log(torch.tensor(counts, dtype=torch.float64), weights.alpha)
        np.testing.assert_allclose(found, weights.expected_log, atol=1e-9)


def test_groups_that_take_turns_are_all_in_the_sample():
    x = torch.randn(40_000, 3, dtype=torch.float64) + 20 * torch.eye(4, 3)[torch.arange(40_000) % 4]
    own_trainer(max_epochs=50).fit(module := DPMixtureModule(n_components=5), DataLoader(x.split(5000), None))
    for fitted in (module, DPMixture(5, random_state=0).fit(x).module_):
        assert fitted.n_clusters == 4
        np.testing.assert_allclose(fitted.standardizer.center, x.mean(0), atol=0.5)  # it is the sample's


DENSITIES = [
    DPMixture(random_state=0),
    FiniteMixture(random_state=0),
    DPMixture(covariance="diagonal", random_state=0),
    KernelDensity(),
]


@pytest.fixture(scope="module", params=DENSITIES, ids=["dp", "finite", "diagonal", "kde"])
def density(request):
    return request.param.fit(blobs((40, 25), missing=0.1)[0][:, :2] * [1000, 1])


def test_a_density_integrates_to_one_and_gaps_are_integrated_out(density):
    t = np.linspace(-8, 8, 4001)

    def along(row, column, unit):
        points = np.tile(row, (len(t), 1))
        points[:, column] = unit * np.sinh(t)
        return points[:, column], np.exp(density.score_samples(points)) * unit * np.cosh(t) * (t[1] - t[0])

    assert along([0, np.nan], 0, 1000)[1].sum() == pytest.approx(1, abs=1e-6)
    values, mass = along([2500.0, 0], 1, 1)
    assert np.log(mass.sum()) == pytest.approx(density.score_samples([[2500, np.nan]])[0], abs=1e-6)
    if isinstance(density, KernelDensity):  # it imputes by kernel regression
        return
    filled, std = density.impute([[2500, np.nan]], return_std=True)
    assert filled[0].tolist() == pytest.approx([2500, np.average(values, weights=mass)], abs=1e-5)
    assert std[0].tolist() == pytest.approx(
        [0, np.average((values - filled[0, 1]) ** 2, weights=mass) ** 0.5], rel=2e-3
    )


def test_samples_follow_the_density(density):
    grid = np.sinh(np.linspace(-8, 8, 4001))
    heights = np.exp(density.score_samples(np.column_stack([grid * np.nan, grid])))
    below = integrate.cumulative_trapezoid(heights, grid, initial=0)
    assert stats.kstest(density.sample(20_000, 0)[:, 1], lambda v: np.interp(v, grid, below)).pvalue > 0.01


AWKWARD = {
    "repeated": np.repeat(blobs((5, 5))[0], 10, axis=0),
    "constant": np.column_stack([blobs()[0], np.full(210, 3.0)]),
    "wide": np.random.default_rng(0).normal(size=(12, 45)),
    "two rows": np.array([[0.0, 1], [1, 3]]),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("kind", [DPMixture, FiniteMixture, KernelDensity])
def test_awkward_tables_fit(kind, name):
    model = kind(random_state=0).fit(AWKWARD[name])
    assert model.converged_ and np.isfinite(model.score_samples(AWKWARD[name])).all()


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_kde_agrees_with_scipy(rule):
    x = 1000 * blobs()[0][:, :1]
    theirs = stats.gaussian_kde(x.T, rule)
    theirs.set_bandwidth(theirs.factor * np.sqrt(209 / 210))  # it divides the variance by n - 1
    np.testing.assert_allclose(KernelDensity(rule).fit(x).score_samples(x + 50), theirs.logpdf(x.T + 50), atol=1e-10)


def test_the_chosen_bandwidth_is_the_best_left_out_and_ignores_copies():
    x = blobs((30, 20))[0][:, :2] * [1, 100]
    z, grid = x / x.std(0), np.linspace(0.1, 0.6, 251)
    kernels = stats.norm.pdf((z[:, None] - z)[None], scale=grid[:, None, None, None]).prod(3) * (1 - np.eye(50))
    best = grid[np.log(kernels.sum(2)).sum(1).argmax()]
    for copies in (1, 3):
        np.testing.assert_allclose(KernelDensity().fit(np.tile(x, (copies, 1))).bandwidth_, best * x.std(0), rtol=0.01)
    with pytest.raises(InputError, match="constant"):
        KernelDensity().fit(np.ones((5, 2)))


@pytest.mark.parametrize("bandwidth", [0.4, 0.01])
def test_kde_imputes_from_the_rows_that_have_the_cell(bandwidth):
    """The narrow kernels' weights lie thousands of nats apart."""
    x = blobs((20, 15), missing=0.2)[0]
    x = x[~np.isnan(x).all(1)]
    z, filled = (x - np.nanmean(x, 0)) / np.nanstd(x, 0), KernelDensity(bandwidth).fit(x).impute(x)
    for i, j in np.argwhere(np.isnan(x)):
        donors = ~np.isnan(x[:, j])
        kernels = stats.norm.logpdf(z[i], np.nan_to_num(z[donors]), np.hypot(np.isnan(z[donors]), bandwidth))
        assert filled[i, j] == pytest.approx(special.softmax(np.nansum(kernels, 1)) @ x[donors, j])


@pytest.mark.parametrize(("rows", "columns"), [(30, 3), (200, 3), (100, 15)])
def test_kdes_intervals_hold(rows, columns):
    generator, inside = np.random.default_rng(0), []
    for _ in range(1800 // rows):
        x = 3 * generator.integers(2, size=(rows, 1)) + generator.normal(size=(rows, columns))
        gaps = (generator.random(x.shape) < 0.2) & (np.arange(columns) > 0)
        filled, std = KernelDensity().fit(seen := np.where(gaps, np.nan, x)).impute(seen, return_std=True)
        inside.extend((np.abs(filled - x) < stats.norm.ppf(0.95) * std)[gaps])
    assert 0.86 < np.mean(inside) < 0.94


def test_clusters_from_file_to_file(run, configure, tmp_path):
    x, y = blobs(missing=0.03)
    pd.DataFrame(x, columns=list("abc")).rename_axis("id").to_csv(path := tmp_path / "in.csv")
    folder, metrics = run("model=dp_mixture", "data=table", f"data.path={path}", "data.id=id")
    predict(
        **configure(
            "predict", f"checkpoint={folder}/model.ckpt", "task=cluster", f"input={path}", f"output={tmp_path}/out.csv"
        )
    )
    result = pd.read_csv(tmp_path / "out.csv")
    assert list(result) == ["id", "cluster", "probability_0", "probability_1", "probability_2"]
    assert metrics["n_clusters"] == 3 and adjusted_rand_score(y, result["cluster"]) > 0.95
    profiles = pd.read_csv(folder / "results" / "profiles.csv")
    np.testing.assert_allclose(profiles["mean 1"], np.nanmean(x[y == 1], 0), atol=0.1)
