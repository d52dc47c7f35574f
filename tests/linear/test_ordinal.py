import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import lvm_lightning as lvm
from lvm_lightning import FactorAnalysis
from lvm_lightning.errors import InputError
from lvm_lightning.linear import items
from lvm_lightning.parts import graded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

WORDS, CUTS = ["never", "at times", "often", "always"], np.array([1.5, 0, -1.2])


def answers(n, slopes, seed=0):
    z = (generator := np.random.default_rng(seed)).normal(size=(n, slopes.shape[1]))
    responses = z @ slopes.T + generator.logistic(size=(n, len(slopes)))
    return z, 1.0 + (responses[..., None] + CUTS > 0).sum(2)


@pytest.fixture(scope="module")
def survey():
    z, x = answers(600, np.array([[2.0], [1.2], [-1.5], [0.8]]))
    x[::7, 0] = x[::5, 2] = np.nan
    table = pd.DataFrame({"a": x[:, 0], "b": np.array(WORDS)[x[:, 1].astype(int) - 1], "c": x[:, 2], "d": x[:, 3] > 2})
    table["score"] = np.where(np.arange(600) % 9, 50 + 8 * z[:, 0] + np.random.default_rng(1).normal(0, 8, 600), np.nan)
    types = {"a": "ordinal", "b": WORDS, "c": "ordinal", "d": "ordinal"}
    return table, types, FactorAnalysis(1, column_types=types, parameter_uncertainty=False).fit(table)


@given(st.lists(st.floats(-30, 30), min_size=2, max_size=6))
def test_the_levels_probabilities_are_differences_of_logistic_curves(numbers):
    eta, raw = torch.tensor(numbers, dtype=torch.float64).tensor_split([1])
    intercepts = graded.intercepts_of(torch.cat([raw, raw[:1]])[None], torch.tensor([len(numbers)]))
    expected = -np.diff([1, *special.expit((eta + intercepts[0, :-1]).numpy()), 0, 0])
    np.testing.assert_allclose(graded.log_chances(eta, intercepts)[0].exp(), expected, atol=1e-12)


def test_scores_posteriors_and_imputations_against_a_plain_sum(survey):
    table, _, model = survey
    z, slopes, cuts = (
        np.linspace(-8, 8, 801),
        model.discriminations_[:4, 0],
        np.nan_to_num(model.intercepts_[:4], nan=-99),
    )
    above = special.expit(z[:, None, None] * slopes[:, None] + cuts)
    chances = -np.diff(np.pad(above, ((0, 0), (0, 0), (1, 1)), constant_values=((0, 0), (0, 0), (1, 0))))
    line = model.mean_[4] + model.components_[0, 4] * z
    for row in (0, 1, 5):
        cells, weights = table.iloc[row], 0.02 * stats.norm.pdf(z)
        for j, level in enumerate([cells["a"] - 1, WORDS.index(cells["b"]), cells["c"] - 1, cells["d"]]):
            weights = weights * (1 if np.isnan(level) else chances[:, j, int(level)])
        weights = weights * np.nan_to_num(stats.norm(line, model.noise_variance_[4] ** 0.5).pdf(cells["score"]), nan=1)
        assert model.score_samples(table.iloc[[row]])[0] == pytest.approx(np.log(weights.sum()), abs=1e-8)
        mean = (weights := weights / weights.sum()) @ z
        found = np.ravel(model.transform(table.iloc[[row]], return_std=True))
        assert found == pytest.approx([mean, (weights @ (z - mean) ** 2) ** 0.5], abs=1e-7)
    (filled, spread), of_c = model.impute(table.iloc[[5]], return_std=True), weights @ chances[:, 2]
    median = np.searchsorted(of_c.cumsum(), 0.5)
    assert (filled["c"].item(), spread["c"].item()) == pytest.approx((median + 1, of_c[median]))


def test_it_recovers_the_slopes_and_samples_valid_answers(survey):
    table, _, model = survey
    np.testing.assert_allclose(model.discriminations_[:4, 0], [2, 1.2, -1.5, 0.8], atol=0.35)
    np.testing.assert_allclose(model.intercepts_[:3], np.tile(CUTS, (3, 1)), atol=0.35)
    np.testing.assert_allclose(model.loadings_[:4], (a := model.discriminations_[:4]) / np.hypot(a, 1.702))
    assert model.converged_ and model.module_._curve()[-1] == pytest.approx(model.score(table))
    shares = (rows["b"].value_counts(normalize=True)[WORDS] for rows in (model.sample(5000, 0), table))
    np.testing.assert_allclose(*shares, atol=0.025)


def test_an_ordered_categorical_batches_and_the_encoder_give_that_fit(survey):
    table, types, model = survey
    ordered = table.assign(b=pd.Categorical(table["b"], WORDS, ordered=True))
    again = FactorAnalysis(1, column_types=types | {"b": "ordinal"}, batch_size=170).fit(ordered)
    np.testing.assert_allclose(again.loadings_, model.loadings_, atol=1e-7)
    amortized = FactorAnalysis(1, column_types=types, inference="amortized", random_state=0).fit(table)
    assert model.score(table) - 0.01 < amortized.score(table) < model.score(table)
    bound = amortized.module_.elbo(amortized._read(table)[1]).mean().item()
    assert bound == pytest.approx(amortized.score(table), abs=0.05)


def test_a_level_that_was_declared_and_not_given_can_be_scored_and_a_repeated_item_is_named(survey):
    table, types, model = survey
    wider = FactorAnalysis(1, column_types=types | {"b": [*WORDS, "more"], "a": "ordinal"})
    wider.fit(table.assign(a=table["a"].astype("Int64").astype("string")))
    np.testing.assert_allclose(wider.loadings_, model.loadings_, atol=1e-3)
    assert -99 < wider.score(table.assign(b="more")) < model.score(table) - 5
    with pytest.raises(InputError, match="'more' is none of this column's ordered levels"):
        model.score(table.assign(b="more"))
    with pytest.warns(UserWarning, match="The slope of 'c', 'again' is over 10"):
        FactorAnalysis(1, column_types="ordinal", tol=1e-5).fit(table[["a", "c", "d"]].assign(again=table["c"]))


def test_points_around_the_mode_agree_with_the_grid(survey, monkeypatch):
    table, types, _ = survey
    model = FactorAnalysis(2, column_types=types, max_iter=8).fit(table)
    expected = model.score_samples(table[:30]), model.transform(table[:30])
    monkeypatch.setattr(items, "GRIDS", {})
    np.testing.assert_allclose(model.score_samples(table[:30]), expected[0], atol=0.01)
    np.testing.assert_allclose(model.transform(table[:30]), expected[1], atol=0.02)


def test_the_encoder_finds_four_factors():
    slopes = np.kron(np.eye(4), [[1.8], [1.5], [2.2], [1.2]])
    x = answers(1500, slopes)[1]
    options = {"inference": "amortized", "rotation": "varimax", "max_epochs": 12, "random_state": 0}
    found = FactorAnalysis(4, column_types="ordinal", **options).fit(x).loadings_
    truth = slopes / np.hypot(slopes.sum(1, keepdims=True), 1.702)
    assert ((truth / np.linalg.norm(truth, axis=0)).T @ (found / np.linalg.norm(found, axis=0))).max(1).min() > 0.98


def test_a_vaes_answers_have_probabilities_that_sum_to_one_and_keep_their_order():
    x = answers(200, np.array([[2.0], [1.5]]))[1]
    model = lvm.VAE(1, column_types="ordinal", hidden=[8], max_epochs=5, eval_samples=2000, random_state=0).fit(x)
    every = np.array([[a, b] for a in range(1, 5) for b in range(1, 5)], float)
    assert np.exp(model.score_samples(every)).sum() == pytest.approx(1, abs=0.01)
    assert set(model.impute([[np.nan, 1], [4, np.nan]]).ravel()) <= {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"b": "ordinal"}, "'b' is text, whose order cannot be guessed"),
        ({"b": WORDS[:3]}, "column 'b': 'always' is none of this column's ordered levels"),
        ({"b": [*WORDS, "Never"]}, "names a level twice"),
        ({"score": "ordinal"}, "533 different values"),
    ],
)
def test_a_column_that_cannot_be_ordinal_is_named(survey, types, message):
    with pytest.raises(InputError, match=message):
        FactorAnalysis(1, column_types=types).fit(survey[0])


def test_from_a_file_to_a_report_whole_and_streamed(survey, run, tmp_path, capsys):
    table, _, model = survey
    table.to_parquet(tmp_path / "survey.parquet")
    data = "model=fa", "model.latent_dim=1", "data=table", f"data.path={tmp_path / 'survey.parquet'}"
    run(*data, "report=false")
    assert "look like ordered answers, which data.ordinal would model as such: a, c" in capsys.readouterr().out
    ordinal = "data.ordinal={a:null,b:[never,at times,often,always],c:null,d:null}"
    folder, metrics = run(*data, ordinal, "data.stream=true")
    assert metrics["train/log_likelihood"] == pytest.approx(model.score(table), abs=1e-7)
    page = (folder / "report.html").read_text()
    assert (
        page.index("One factor accounts")
        < page.index("<h2>Loadings")
        < page.index("Item curves")
        < page.index("<h2>Data")
    )
    with pytest.raises(InputError, match="applies only to the columns that fa, vae and the mixtures model"):
        lvm.PPCA(1, column_types={"a": "ordinal"}).fit(table[["a", "c", "score"]])


def test_a_threshold_is_the_normal_quantile_of_the_share_of_answers_below_it():
    x = answers(3000, np.array([[1.5], [1.0], [2.0], [0.7]]))[1]
    model = FactorAnalysis(1, column_types="ordinal", parameter_uncertainty=False).fit(x)
    np.testing.assert_allclose(model.thresholds_, stats.norm.ppf((x[..., None] <= [1, 2, 3]).mean(0)), atol=0.04)
