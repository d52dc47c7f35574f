import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sklearn.metrics import adjusted_rand_score

from lvm_lightning import DPMixture, FactorAnalysis, FiniteMixture
from lvm_lightning.errors import InputError
from lvm_lightning.mixture.components import ComponentPrior
from lvm_lightning.mixture.factors import PRIOR_DOF, Factors, FactorSums

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def clusters(n, width, ranks, seed=0):
    generator = np.random.default_rng(seed)
    labels, in_use = np.arange(n) % len(ranks), np.arange(max(ranks)) < np.array(ranks)[:, None]
    weights = generator.normal(size=(*in_use.shape, width)) * in_use[..., None]
    x = np.einsum("nk,nkd->nd", generator.normal(size=(n, max(ranks))), weights[labels])
    x += generator.normal(size=(len(ranks), width))[labels]
    return x + generator.normal(size=x.shape) * generator.uniform(0.4, 0.8, width), labels


def test_the_evidence_of_a_cluster_against_a_dense_student_t():
    x, z = torch.randn(9, 3).double(), torch.randn(9, 2).double()
    u, relevance, prior = torch.column_stack([torch.ones(9), z]), x.new_tensor([0.7, 0.2]), ComponentPrior(0.4, 0.05)
    parts = u.T @ u, x.T @ u, x.square().sum(0), relevance, x.new_zeros(())
    found = Factors.given(FactorSums(*(part[None] for part in parts)), prior).log_evidence()
    scale = prior.variance * (torch.eye(9) + 1 / prior.kappa + (z * relevance) @ z.T)
    assert found.item() == pytest.approx(stats.multivariate_t(np.zeros(9), scale, PRIOR_DOF).logpdf(x.T).sum())


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_wide_table_gets_factors_by_default_and_each_cluster_its_own_rank(share):
    x, labels = clusters(300, 24, (1, 3))
    gappy = np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)
    model = DPMixture(4, random_state=0).fit(gappy)
    assert model.covariance_ == "factor" and sorted(model.ranks_) == [1, 3]
    assert adjusted_rand_score(labels, model.predict(gappy)) > 0.98 and (np.diff(model.module_._curve()) > -1e-9).all()
    if share:
        filled, spread = model.impute(gappy, return_std=True)
        assert 0.86 < (np.abs(filled - x) < 1.645 * spread)[np.isnan(gappy)].mean() < 0.94


def test_one_cluster_is_factor_analysis():
    x = clusters(4000, 10, (2,))[0] * np.arange(1, 11)
    ours, exact = FiniteMixture(1, covariance="factor").fit(x), FactorAnalysis(2).fit(x)
    covariance, scales = exact.components_.T @ exact.components_ + np.diag(exact.noise_variance_), x.std(0)
    np.testing.assert_allclose((ours.covariances_[0] - covariance) / np.outer(scales, scales), 0, atol=0.005)
    assert ours.ranks_.tolist() == [2] and ours.score(x) == pytest.approx(exact.score(x), abs=0.005)


def test_the_score_is_close_under_a_density_and_samples_follow_it():
    x = clusters(400, 3, (1,))[0]
    model = FiniteMixture(1, covariance="factor", random_state=0).fit(x)
    line = x[:, 0].mean() + x[:, 0].std() * np.linspace(-8, 8, 400)
    margin = np.exp(model.score_samples(np.column_stack([line, np.full((400, 2), np.nan)])))
    assert 0.98 < integrate.trapezoid(margin, line) <= 1
    np.testing.assert_allclose(np.cov(model.sample(20_000).T), model.covariances_[0], rtol=0.06, atol=0.02)


def test_max_factors_is_kept_to_and_refused_where_it_is_idle():
    x = clusters(200, 12, (3,))[0]
    assert FiniteMixture(1, covariance="factor", max_factors=2).fit(x).ranks_.tolist() == [2]
    with pytest.raises(InputError, match="max_factors"):
        DPMixture(covariance="full", max_factors=2).fit(x)


def test_from_a_file_to_a_report(run, tmp_path):
    np.save(tmp_path / "x.npy", clusters(150, 22, (1, 2))[0])
    folder, _ = run("model=finite_mixture", "model.n_components=2", "data=table", f"data.path={tmp_path / 'x.npy'}")
    assert "factors" in (folder / "report.html").read_text()
