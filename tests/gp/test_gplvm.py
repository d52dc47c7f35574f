import numpy as np
import pytest
import torch
from scipy import special, stats

from lvm_lightning import GPLVM, PPCA
from lvm_lightning.gp import lvm_bound
from lvm_lightning.gp.kernels import RBF

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")


def curve(n, seed=0, share=0.0):
    t = (generator := np.random.default_rng(seed)).normal(size=n)
    x = np.column_stack([t, np.sin(t), np.cos(1.5 * t), np.tanh(2 * t), t**2 / 3]) + 0.08 * generator.normal(
        size=(n, 5)
    )
    return np.where(generator.random(x.shape) < share, np.nan, 10 + 3 * x), 10 + 3 * x, t


@pytest.fixture(scope="module")
def model():
    return GPLVM(3, inducing=14, tol=1e-3).fit(curve(150, share=0.1)[0])


def test_the_kernels_expectations_against_quadrature_and_their_sums_gradient():
    mean, variance, z = torch.randn(4, 2).double(), torch.rand(4, 2).double(), torch.randn(3, 2).double()
    nodes, weights = (torch.tensor(part) for part in np.polynomial.hermite_e.hermegauss(60))
    points = mean[:, None] + variance.sqrt()[:, None] * torch.cartesian_prod(nodes, nodes)
    k, weights = (
        2 * RBF().between(points.flatten(0, 1), z).view(4, -1, 3),
        weights.outer(weights).flatten() / (2 * np.pi),
    )
    found = lvm_bound.rbf_expectations(mean, variance, z, size := torch.tensor(2.0).double(), None)
    torch.testing.assert_close(found.psi1, weights @ k)
    torch.testing.assert_close(lvm_bound._unpacked(found.psi2, 3), (k.mT * weights) @ k)
    counted, leaves = torch.rand(4, 2).round().double(), [part.requires_grad_() for part in (mean, variance, z, size)]
    torch.testing.assert_close(lvm_bound.rbf_expectations(*leaves, counted).psi2, counted.T @ found.psi2)
    assert torch.autograd.gradcheck(lambda *parts: lvm_bound.rbf_expectations(*parts, counted).psi2, leaves)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "matern32 + linear"])
def test_at_known_inputs_the_bound_is_each_columns_exact_marginal_likelihood(kernel):
    x = curve(12, share=0.15)[0]
    module = GPLVM(2, kernel=kernel, inducing=12, max_iter=1).fit(x).module_
    process, rows, z = module.process, module._standardized(torch.tensor(x)), 2 * torch.randn(12, 2).double()
    theta = 0 * process.hyperparameters.theta
    bound = process._collapsed(rows, torch.cat([theta, z.flatten(), torch.cat([z, 0 * z - 60], 1).flatten()])).bound
    covariance = process.covariance.between(process.hyperparameters(theta), z, z) + 0.03 * torch.eye(12)
    columns = ((y[seen], covariance[seen][:, seen]) for y, seen in zip(rows.T, ~rows.T.isnan(), strict=True))
    assert bound == pytest.approx(sum(stats.multivariate_normal(cov=c).logpdf(y) for y, c in columns), rel=1e-3)


def test_a_new_rows_score_is_a_close_bound_on_its_density_by_quadrature():
    model, (new, *_) = GPLVM(1, inducing=12, tol=1e-3).fit(curve(150)[0]), curve(30, seed=1, share=0.1)
    module, grid = model.module_, torch.linspace(-5, 5, 2001).double()[:, None]
    mean, variance = module.process.at(grid)
    cells = stats.norm(
        module.standardizer.undo(mean), module.standardizer.unit * (variance + module.process.noise_variance()).sqrt()
    )
    logs = np.nansum(cells.logpdf(new[:, None]), 2) + stats.norm.logpdf(grid[:, 0]) + np.log(0.005)
    lost = special.logsumexp(logs, 1) - model.score_samples(new)
    assert lost.min() > 0 and np.median(lost) < 0.2
    weights, (z, std) = special.softmax(logs, 1), model.transform(new, return_std=True)
    assert np.median(np.abs(weights @ grid.numpy() - z) / std) < 0.1
    assert np.median((weights * (grid.numpy().T - z) ** 2).sum(1) / std[:, 0] ** 2) == pytest.approx(1, abs=0.1)


def test_a_curve_takes_one_dimension_and_beats_ppca(model):
    new, _, t = curve(200, seed=1)
    z = model.transform(new)[:, model.relevance_.argmax()]
    assert model.n_active_ == 1 and np.sort(model.relevance_)[-2] < 1e-3 and abs(stats.spearmanr(z, t)[0]) > 0.99
    assert model.score(new) > PPCA(3).fit(new).score(new) + 1
    assert model.noise_variance_ == pytest.approx(0.24**2, rel=0.25)


def test_imputations_hold_the_truth_and_samples_resemble_the_rows(model):
    new, truth, _ = curve(400, seed=1, share=0.15)
    filled, std = model.impute(new, return_std=True)
    assert 0.85 < (np.abs(filled - truth) < 1.645 * std)[np.isnan(new)].mean() < 0.95
    quartiles = (np.quantile(rows, [0.25, 0.5, 0.75], 0) for rows in (model.sample(2000, 0), truth))
    np.testing.assert_allclose(*quartiles, atol=0.7)
    assert model.score_samples(np.full((1, 5), np.nan)) == pytest.approx(0, abs=1e-6)


def test_a_linear_kernel_finds_bishops_four_dimensions():
    rows = np.random.default_rng(0).normal(size=(100, 10)) * [5, 4, 3, 2, 1, 1, 1, 1, 1, 1]
    model = GPLVM(9, kernel="linear", inducing=9).fit(rows)
    assert model.n_active_ == (model.relevance_ > 1e-3).sum() == 4
