import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lvm_lightning as lvm
from lvm_lightning.cli.prediction import predict
from lvm_lightning.errors import InputError
from lvm_lightning.linear import em_steps, view_rotation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ACTIVE = np.array([[1, 1, 0], [1, 0, 1]])  # a shared factor, and one for each view
VIEWS = {"gene": "gene_*", "lipid": "lipid_*"}


def study(seed=0, second="real", n=250):
    z = (generator := np.random.default_rng(seed)).normal(size=(n, 3))
    first, f = (z @ (generator.normal(size=(3, d)) * on[:, None]) for on, d in zip(ACTIVE, (16, 12), strict=True))
    cells = {
        "real": lambda: 100 * (f + generator.normal(size=f.shape)),
        "count": lambda: generator.poisson(np.exp(0.3 + f / 2)),
        "binary": lambda: 1 * (2 * f > generator.logistic(size=f.shape)),
    }[second]()
    gene = pd.DataFrame(first + generator.normal(size=first.shape) * generator.uniform(0.4, 1.2, 16))
    return gene.add_prefix("gene_").join(pd.DataFrame(cells, dtype=float).add_prefix("lipid_"))


def factors_of(model):
    return sorted((model.view_variance_ratio_ > 0.01).T.tolist())


@pytest.mark.parametrize("second", ["real", "count", "binary"])
def test_shared_factors_are_told_from_private_ones_and_fill_a_missing_view(second):
    x, lipids = (whole := study(second=second)).copy(), [f"lipid_{j}" for j in range(12)]
    x.loc[200:, lipids] = np.nan
    model = lvm.BayesianPCA(views=VIEWS).fit(x)
    assert factors_of(model) == sorted(ACTIVE.T.tolist()) and model.view_names_ == [*VIEWS]
    assert {column.kind for column in model.module_.schema.columns[16:]} == {second}
    given_genes = model.score(whole[200:]) - model.score(x[200:])
    assert given_genes > model.score(whole[200:].assign(**dict.fromkeys(x.columns[:16], np.nan)))
    assert model.impute(x).notna().all(axis=None)


def test_the_shares_of_variance_are_those_of_the_weights_and_the_bound_rises():
    model = lvm.BayesianPCA(views=VIEWS).fit(study())
    shares = model.components_**2 / ((model.components_**2).sum(0) + model.noise_variance_)
    np.testing.assert_allclose(model.view_variance_ratio_, [shares[:, :16].mean(1), shares[:, 16:].mean(1)])
    assert (np.diff(model.module_._curve()) > 0).all()


def test_one_view_is_bayesian_factor_analysis():
    ours, plain = (
        lvm.BayesianPCA(3, tol=1e-12, **own).fit(study()) for own in ({"views": {"all": "*"}}, {"noise": "column"})
    )
    assert ours.elbo_ == pytest.approx(plain.elbo_, abs=1e-4)


@given(st.integers(0, 1000))
def test_the_change_of_coordinates_never_lowers_the_bound(seed):
    torch.manual_seed(seed)
    second, *grams = (roots := torch.randn(3, 4, 9).double()) @ roots.mT
    second, grams, sizes = 5 * second, torch.stack(grams), torch.tensor([[6.0], [20.0]]).double()

    def bound(r):
        norms = (r.T @ grams @ r).diagonal(dim1=1, dim2=2)
        of_z = (26 - 40) * r.det().abs().log() - (r.inverse() @ second @ r.inverse().T).trace() / 2
        return of_z - ((0.1 + sizes / 2) * (0.2 + norms / 2).log()).sum()

    assert bound(view_rotation.improving_map(second, 40, grams, sizes, 0.1, 0.2)) > bound(torch.eye(4).double())


def test_rows_that_lack_a_whole_view_give_the_sums_of_any_rows_with_gaps(monkeypatch):
    x, root = torch.randn(60, 7).double(), torch.randn(7, 2, 2).double()
    x[:25, 4:] = x[30, 1] = torch.nan
    model = em_steps.Parameters(x.new_ones(7), torch.randn(7, 2).double(), torch.rand(7).double() + 1, root @ root.mT)
    one_by_one = em_steps.Expected.of_rows(x, model)
    monkeypatch.setattr(em_steps, "_BLOCK_WORK", 1)
    assert len(em_steps._with_common_gaps(x, 2)[0]) == 1
    torch.testing.assert_close(vars(em_steps.Expected.of_rows(x, model)), vars(one_by_one))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": {"gene": "gene_*", "all": "*"}}, "'gene_0'.* in several views"),
        ({"views": {"gene": "gene_*", "protein": "protein_*"}}, "has no column 'protein_"),
        ({"views": VIEWS, "noise": "shared"}, "leave noise=shared out"),
    ],
)
def test_views_that_cannot_be_used_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        lvm.BayesianPCA(**options).fit(study(n=30))


@pytest.fixture
def files(tmp_path):
    """The two views, with the same names for their columns, in other orders, and one without its last rows."""
    x = study().set_axis([f"{j:04d}" for j in range(250)]).rename_axis("sample")
    x.iloc[230:, 16:] = np.nan
    x.iloc[:, :16].rename(columns=lambda name: name.replace("gene_", "f")).to_csv(tmp_path / "gene.csv")
    lipid = x.iloc[:230, 16:].rename(columns=lambda name: name.replace("lipid_", "f"))
    lipid[::-1].to_csv(tmp_path / "lipid.csv", sep=";", decimal=",")
    return x, ("model=bayesian_pca", "data=table", f"data.path=[{tmp_path / 'gene.csv'},{tmp_path / 'lipid.csv'}]")


def test_files_are_joined_on_their_id_and_new_rows_may_lack_one(files, run, configure, tmp_path):
    x, line = files
    folder, _ = run(*line, "data.id=sample", "data.test_fraction=0", "data.val_fraction=0")
    model, direct = lvm.load(folder / "model.ckpt"), lvm.BayesianPCA(views=VIEWS).fit(x.reset_index(drop=True))
    np.testing.assert_allclose(model.view_variance_ratio_, direct.view_variance_ratio_, atol=1e-5)
    assert model.view_names_ == ["gene", "lipid"] and "each view" in (folder / "report.html").read_text()

    overrides = f"checkpoint={folder / 'model.ckpt'}", f"output={tmp_path / 'z.csv'}", "task=embed", "uncertainty=false"
    predict(**configure("predict", *overrides, f"input=[{tmp_path / 'gene.csv'}]"))
    with pytest.raises(InputError, match="apply only to one file"):
        predict(**configure("predict", *overrides, f"input=[{tmp_path / 'gene.csv'}]", "data.transpose=true"))
    found = pd.read_csv(tmp_path / "z.csv", dtype={"sample": str}, index_col="sample")
    assert found.index.tolist() == x.index.tolist()
    x.iloc[:, 16:] = np.nan
    np.testing.assert_allclose(found, direct.transform(x.reset_index(drop=True)), atol=1e-4)


def test_a_join_needs_an_id_that_is_given_once(files, run, tmp_path):
    with pytest.raises(InputError, match="name that column with data.id"):
        run(*files[1])
    lines = (path := tmp_path / "gene.csv").read_text().splitlines()
    path.write_text("\n".join([*lines, lines[3]]))
    with pytest.raises(InputError, match="gene.csv.*252.*repeats an earlier id"):
        run(*files[1], "data.id=sample")
