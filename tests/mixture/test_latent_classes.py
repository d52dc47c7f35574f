import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

from lvm_lightning import DPMixture, FiniteMixture
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TYPES = {"visits": "count", "mood": ["low", "mid", "high"]}


def mixed(n, classes=3, seed=0, share=0.1):
    labels = (generator := np.random.default_rng(seed)).integers(0, classes, n)

    def category(names, shift):
        return np.array(names)[
            np.where(generator.random(n) < 0.8, labels + shift, generator.integers(0, 9, n)) % len(names)
        ]

    columns = {
        "site": category([*"abcd"], 0),
        "size": 3.0 * labels + generator.normal(size=n),
        "mood": category(TYPES["mood"], 1),
    }
    columns |= {
        "visits": generator.poisson(2.0 * 2**labels),
        "mass": generator.normal(labels % 2, 0.5),
        "job": category([*"xyz"], 0),
    }
    return pd.DataFrame(columns).mask(generator.random((n, 6)) < share), labels


def test_one_clusters_elbo_is_the_exact_evidence():
    x = mixed(40)[0][["site", "visits"]].dropna(how="all")
    model = FiniteMixture(1, categories=True, column_types={"visits": "count"}).fit(x)
    levels, counts = x["site"].value_counts().to_numpy(), x["visits"].dropna().to_numpy()
    of_site = special.gammaln(levels + 0.5).sum() - len(levels) * special.gammaln(0.5)
    of_site += special.gammaln(len(levels) / 2) - special.gammaln(levels.sum() + len(levels) / 2)
    rates = np.linspace(1e-6, 20, 20_001)
    logs = stats.poisson.logpmf(counts[:, None], rates).sum(0) + stats.expon.logpdf(rates, scale=counts.mean())
    assert model.elbo_ * len(x) == pytest.approx(of_site + special.logsumexp(logs) + np.log(0.001), abs=1e-4)


@pytest.mark.parametrize(("classes", "covariance"), [(1, "full"), (3, "full"), (4, "diagonal")])
def test_the_number_of_classes_in_a_mixed_table_is_found(classes, covariance):
    x, labels = mixed(500, classes)
    model = DPMixture(10, categories=True, covariance=covariance, column_types=TYPES, random_state=0).fit(x)
    assert model.n_clusters_ == classes and adjusted_rand_score(labels, model.predict(x)) > 0.9
    assert (np.diff(model.module_._curve()) > -1e-11).all() and model.means_.shape == (classes, 2)


def test_its_answers_follow_from_its_own_probabilities():
    x = mixed(300)[0]
    model = FiniteMixture(3, categories=True, column_types=TYPES, random_state=0).fit(x)
    row = x.iloc[[0]].assign(site=None, visits=np.nan, size=2.0)
    filled, spread = model.impute(row, return_std=True)

    def chances(name, values):
        return np.exp(model.score_samples(row.iloc[[0] * len(values)].assign(**{name: values})) - model.score(row))

    of_site, of_visits = chances("site", [*"abcd"]), chances("visits", counts := np.arange(200))
    assert (of_site.sum(), of_visits.sum()) == pytest.approx((1, 1))
    assert (filled["site"].item(), spread["site"].item()) == ("abcd"[of_site.argmax()], pytest.approx(of_site.max()))
    assert spread["visits"].item() == pytest.approx((of_visits @ (counts - of_visits @ counts) ** 2) ** 0.5)
    drawn = model.sample(5000, 0)
    assert (drawn["site"] == "a").mean() == pytest.approx(model.profiles_.loc["site = a"] @ model.weights_, abs=0.02)
    assert drawn["visits"].mean() == pytest.approx(x["visits"].mean(), rel=0.05)


def test_categories_are_taken_beside_numbers_unless_that_is_turned_off():
    x = mixed(200)[0]
    assert FiniteMixture(2).fit(x[["site", "size"]]).module_.schema.value_names == ["site", "size"]
    assert FiniteMixture(2, categories=False).fit(x[["site", "job"]]).module_.schema.value_names == ["site", "job"]
    assert FiniteMixture(2, categories=False).fit(x[["site", "size"]]).module_.schema.value_names == ["size"]
    ratings = 1 + (x[["size", "mass"]] > 1).astype(int)
    assert [c.categories for c in FiniteMixture(2).fit(ratings).module_.schema.columns] == [(1, 2)] * 2
    with pytest.raises(InputError, match="is a category that the model has not seen"):
        FiniteMixture(2).fit(x[["site", "job"]]).predict(x.assign(site="e"))


def test_batches_and_processes_agree(in_two_processes):
    x, model = mixed(200)[0], FiniteMixture(3, categories=True, column_types=TYPES, random_state=0)
    module = type(model.fit(x).module_)(**model.module_.hparams)
    splits = model._splits(x, module.needs, column_types=TYPES)[0]
    first, _ = in_two_processes({"mixed": (module, splits, {"seed": 0, "batch_size": 50})})["mixed"]
    torch.testing.assert_close(first.state_dict(), model.module_.state_dict(), atol=1e-7, rtol=0)


def test_the_report_describes_the_clusters_and_crosses_them_with_the_label(run, tmp_path):
    x, labels = mixed(300)
    x.assign(kind=np.array(["<b>", "two", "three"])[labels]).to_csv(tmp_path / "rows.csv", index=False)
    data = "data=table", f"data.path={tmp_path / 'rows.csv'}", "data.label=kind", "data.count=visits"
    folder, _ = run("model=finite_mixture", "model.categories=true", *data)
    page, crossed = (folder / "report.html").read_text(), pd.read_csv(folder / "results" / "labels.csv", index_col=0)
    assert "The rows form 3 clusters" in page and "<b>" not in page and crossed.max(axis=1).sum() > 280
    assert "job = x" in pd.read_csv(folder / "results" / "traits.csv")["set apart by"][crossed["<b>"].idxmax()]
