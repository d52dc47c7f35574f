"""What a column is: an id, a date, a rating, a label or a word with several spellings."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

import lvm_lightning as lvm
from lvm_lightning.errors import InputError

import test_contract as contract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM, N = np.random.default_rng(0), 120
ROWS = pd.DataFrame(RANDOM.normal(size=(N, 1)) + RANDOM.normal(size=(N, 3)), columns=[*"abf"]) + 10
DAYS = pd.date_range("2021-01-13", periods=N, freq="5D")


def modelled(model):
    return model.module_.schema.inputs.value_names


@pytest.mark.parametrize("name", contract.MODELS)
def test_every_model_leaves_a_respondent_number_out(name):
    model = clone(contract.MODELS[name])
    model.set_params(**{"max_iter": 2} if "max_iter" in model.get_params() else {})
    with pytest.warns(UserWarning, match="'respondent' is not modelled: it is an id"):
        model.fit(*contract.data_for(model, ROWS.assign(respondent=7000 + 13 * np.arange(N))))
    assert "respondent" not in modelled(model) and model.choices_[0].startswith("'respondent' is left out")


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        ("k", np.arange(1, N + 1), True),
        ("k", 5000 + RANDOM.permutation(2 * N)[:N], True),
        ("k", np.where(np.arange(N) % 10, np.arange(N), np.nan), True),
        ("PatientID", np.arange(N) // 4, True),
        ("Unnamed: 0", 17 * np.arange(N), True),
        ("userid", RANDOM.integers(10**6, size=N), True),
        ("dose", np.arange(N), False),
        ("population", np.sort(RANDOM.lognormal(12, 1, N).round()), False),
        ("year", 1900 + np.arange(N), False),
        ("age", RANDOM.integers(18, 80, N), False),
        ("paid", RANDOM.integers(10**6, size=N), False),
        ("site_id", np.arange(N) % 3, False),
        ("index", RANDOM.integers(10**6, size=N), False),
    ],
)
def test_an_id_is_told_from_a_measurement(name, cells, is_id):
    table = ROWS.assign(**{name: cells})
    assert (name not in modelled(lvm.PCA(1).fit(table))) == is_id
    assert name in modelled(lvm.PCA(1, column_types={name: "real"}).fit(table))


@pytest.mark.parametrize(("name", "is_id"), [("patient_id", True), ("subject", True), ("store_id", False)])
def test_a_persons_code_is_an_id_and_a_stores_is_a_category(name, is_id):
    x = ROWS[["a"]].assign(**{name: [f"K{k % 20}" for k in range(N)]})
    schema = lvm.BayesianLinearRegression().fit(x, ROWS["b"]).module_.schema
    assert (name in schema.skipped) == is_id == ("K7" not in str(schema))
    assert name in modelled(lvm.BayesianLinearRegression(column_types={name: "categorical"}).fit(x, ROWS["b"]))


def test_an_input_that_counts_up_is_kept():
    model = lvm.BayesianLinearRegression().fit(ROWS[["a"]].assign(t=np.arange(N)), 0.5 * np.arange(N) + ROWS["b"])
    assert model.coef_[1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y"])
def test_dates_as_text_are_dates(form):
    text, y = ROWS[["a"]].assign(day=DAYS.strftime(form)), np.arange(N) + ROWS["b"]
    ours, expected = (lvm.BayesianLinearRegression().fit(x, y) for x in (text, text.assign(day=DAYS)))
    np.testing.assert_allclose(ours.predict(text[4:5]), expected.predict(text.assign(day=DAYS)[4:5]))
    few = text.assign(day=DAYS[np.arange(N) % 4].strftime(form))
    for held in (few, few.astype({"day": "category"})):
        assert lvm.FiniteMixture(1).fit(held).module_.schema.skipped["day"].startswith("dates")


def test_dates_that_could_be_read_in_two_ways_are_refused_as_an_input():
    x = pd.DataFrame({"day": [f"0{1 + k % 9}/0{1 + k % 7}/2020" for k in range(N)]})
    with pytest.raises(InputError, match="could have the day or the month first; convert it with pandas.to_datetime"):
        lvm.BayesianLinearRegression().fit(x, ROWS["a"])
    assert modelled(lvm.BayesianLinearRegression().fit(x.apply(pd.to_datetime, dayfirst=True), ROWS["a"])) == ["day"]


def test_spellings_of_a_word_are_one_category_and_stay_as_they_were():
    table = ROWS.assign(press=np.resize(["MIT Press", "Wiley", "MIT Press", "mit  press", None], N))
    model = lvm.FiniteMixture(1).fit(table)
    assert model.module_.schema.columns[-1].categories == ("MIT Press", "Wiley")
    assert model.impute(table)["press"].equals(table["press"].fillna("MIT Press"))
    assert "words that differ only in case or spacing count as one category: press" in model.choices_


@pytest.mark.parametrize("as_sparse", [False, True])
def test_numbered_donors_are_labels_and_an_age_is_a_number(as_sparse):
    random = np.random.default_rng(1)
    donor, age = random.integers(24, size=600), random.integers(20, 60, size=600)
    counts = random.poisson(np.exp(2 + random.normal(0, 0.5, (24, 8))[donor] + np.sin(age / 8)[:, None]))
    model = lvm.VAE(2, likelihood="poisson", hidden=[4], max_epochs=1)
    model.fit(scipy.sparse.csr_array(counts) if as_sparse else counts, condition={"donor": 101 + 3 * donor, "age": age})
    assert [len(column.categories) for column in model.module_.schema.conditions] == [24, 0]


@pytest.mark.parametrize("unchosen", [1, 3, 5])
def test_a_level_that_nobody_chose_moves_no_threshold(unchosen):
    random = np.random.default_rng(1)
    z, cuts = random.normal(size=2000), np.array([-2.0, -0.7, 0.7, 2])
    x = pd.DataFrame({f"q{j}": 1 + ((1.3 * z + random.logistic(size=2000))[:, None] > cuts).sum(1) for j in range(4)})
    x["q0"] = x["q0"].replace(unchosen, {1: 2, 3: 2, 5: 4}[unchosen])
    model = lvm.FactorAnalysis(1, column_types="ordinal", tol=1e-6).fit(x)
    expected = {1: [np.nan, 0.7, -0.7, -2], 3: [2, -0.7, -0.7, -2], 5: [2, 0.7, -0.7, np.nan]}[unchosen]
    np.testing.assert_allclose(model.intercepts_[0], expected, atol=0.25)
    assert model.fit_statistics_["bic"] == pytest.approx(19 * np.log(2000) - 4000 * model.score(x))


def test_items_on_other_scales_keep_their_own_levels():
    x = pd.DataFrame(
        {"a": np.arange(N) % 7 + 1, "b": np.arange(N) % 2 + 1, "c": np.arange(N) % 11, "d": np.arange(N) % 5}
    )
    columns = lvm.FiniteMixture(1, column_types="ordinal").fit(x).module_.schema.columns
    assert [len(column.categories) for column in columns] == [7, 2, 11, 5]


@pytest.fixture(scope="module")
def birds():
    """Two species. Sex shifts the sizes too, by less than they alone could show."""
    random = np.random.default_rng(1)
    species, sex = random.integers(2, size=(2, 300))
    sizes = random.normal(size=(300, 2)) + np.outer(species, [5, -5]) + np.outer(sex, [1.3, 1.3])
    table = pd.DataFrame(sizes, columns=["bill", "wing"]).assign(sex=np.array(["f", "m"])[sex])
    return table.assign(year=2007 + random.integers(3, size=300), ringed=random.integers(2, size=300)), species


def test_a_mixture_clusters_on_neither_a_year_nor_a_flag_nor_a_sex(birds):
    table, species = birds
    model = lvm.DPMixture(random_state=0).fit(table)
    assert adjusted_rand_score(species, model.predict(table)) > 0.98 and model.module_.posterior.components_in_use == 4
    assert model.weights_ == pytest.approx(model.predict_proba(table).mean(0), abs=0.02)
    np.testing.assert_allclose(model.means_, table.groupby(model.predict(table))[["bill", "wing"]].mean(), atol=0.05)
    assert (model.impute(table.assign(sex=None))["sex"] == table["sex"]).mean() > 0.75


def test_a_finite_mixture_spends_no_component_on_a_sex():
    random = np.random.default_rng(1)
    species, sex = np.arange(600) % 2, np.arange(600) // 2 % 2
    sizes = random.normal(size=(600, 3)) + np.outer(species, [4, 0, 0]) + np.outer(sex, [0, 2, 2])
    table = pd.DataFrame(sizes).add_prefix("size").assign(sex=sex)
    assert adjusted_rand_score(species, lvm.FiniteMixture(2, random_state=0).fit_predict(table)) > 0.85


def test_a_new_year_counts_as_the_nearest_and_a_far_one_is_refused(birds):
    model, row = lvm.FiniteMixture(2, random_state=0).fit(birds[0]), birds[0][:1]
    assert model.score(row.assign(year=2020)) == model.score(row.assign(year=2009))
    with pytest.raises(InputError, match="1900 is far from the values that the model knows.*'real'"):
        model.score(row.assign(year=1900))


@pytest.mark.parametrize("levels", [2, 5])
def test_answers_give_their_latent_classes(levels):
    random = np.random.default_rng(1)
    classes = random.choice(3, 600, p=[0.5, 0.3, 0.2])
    chances = np.array([[0.9] * 8, [0.9] * 4 + [0.1] * 4, [0.1] * 8])[classes]
    model = lvm.DPMixture(random_state=0).fit(answers := random.binomial(levels - 1, chances))
    assert model.n_clusters_ == 3 and adjusted_rand_score(classes, model.predict(answers)) > 0.8
    assert model.score_samples(answers).max() < 0
