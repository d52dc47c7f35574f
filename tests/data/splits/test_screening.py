"""No single cell, and no array of the wrong kind, decides a fit without a word."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

import lvm_lightning as lvm
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.statistics import wild_cells
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

import test_contract as contract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GENERATOR = np.random.default_rng(0)
GEYSER = pd.DataFrame(
    np.array([[2, 55], [4.3, 80]])[np.arange(200) % 2] + GENERATOR.normal(size=(200, 2)) * [0.3, 6], columns=["a", "b"]
)


def mistyped(frame, value):
    return frame.assign(a=frame["a"].mask(frame.index == 5, value))


@pytest.mark.parametrize("name", contract.MODELS)
def test_every_model_names_a_wild_cell_and_answers_as_if_it_were_missing(name):
    model = clone(contract.MODELS[name]).set_params(random_state=0)
    model.set_params(**{"max_iter": 5} if "max_iter" in model.get_params() else {})
    cells = np.random.default_rng(0).normal(size=(40, 4))
    x, *y = contract.data_for(model, pd.DataFrame(10 + cells[:, :3] + cells[:, 3:], columns=list("abf")))
    wild, blank = ((mistyped(x, value), *y) for value in (999, np.nan))
    with pytest.warns(UserWarning, match=r"wild cells.*'a' in row 5 \(999\)\. They are taken for missing"):
        model.fit(*wild)
    expected = clone(model).fit(*blank)
    for verb in (verb for verb in ("transform", "predict", "predict_proba") if hasattr(model, verb)):
        np.testing.assert_allclose(getattr(model, verb)(wild[0]), getattr(expected, verb)(blank[0]), atol=1e-5)
    if hasattr(model, "impute"):
        filled, std = model.impute(wild[0], return_std=True)
        assert filled.equals(wild[0]) and not std.any(axis=None)
    if hasattr(model, "score_samples"):  # that is how one looks for such a cell
        assert model.score_samples(wild[0]).argmin() == 5


def test_keep_fits_a_wild_cell_as_it_is(recwarn):
    wild = mistyped(GEYSER, 999)
    assert lvm.PCA(wild_cells="keep").fit(wild).mean_[0] == pytest.approx(wild["a"].mean()) and not recwarn
    assert lvm.PCA().fit(wild).mean_[0] == pytest.approx(GEYSER["a"].mean(), abs=0.01)
    with pytest.raises(InputError, match="wild_cells cannot be 'drop'"):
        lvm.PCA(wild_cells="drop").fit(wild)


@pytest.mark.parametrize("model", [lvm.BayesianLinearRegression(), lvm.GPRegressor(restarts=0)], ids=["linear", "gp"])
def test_a_wild_target_is_set_aside(model):
    wild, blank = (mistyped(GEYSER[:60], value) for value in (-999, np.nan))
    found, expected = (clone(model).fit(rows[["b"]], rows["a"]).predict(GEYSER[["b"]]) for rows in (wild, blank))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_code_among_ratings_is_no_level_of_a_mixture():
    rated = GEYSER.assign(rating=np.where(np.arange(200) == 7, 999, 1 + np.arange(200) % 5))
    model = lvm.FiniteMixture(2, random_state=0).fit(rated)
    assert model.module_.schema.columns[2].categories == (1, 2, 3, 4, 5) and model.impute(rated).equals(rated)


@pytest.mark.parametrize("draw", ["standard_cauchy", "pareto", "lognormal"])
def test_a_heavy_tail_is_not_wild(draw):
    arguments = {"standard_cauchy": (), "pareto": (0.8,), "lognormal": (0, 3)}[draw]
    columns = getattr(np.random.default_rng(0), draw)(*arguments, size=(300, 400))
    assert len(wild_cells.fences([columns])) <= 4  # 1% of the columns; the gap alone would mark a quarter of them


@pytest.mark.parametrize(("members", "columns"), [(2, 3), (3, 1), (8, 2)])
def test_a_rare_cluster_is_not_wild_and_a_cell_beyond_it_is(members, columns):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    x[:members, :columns] += 60
    assert not wild_cells.fences_of_rows([x])
    x[500, 0] = 1e6
    ((column, (_, high)),) = wild_cells.fences_of_rows([x]).items()
    assert column == 0 and (x[:, 0] > high).sum() == 1


def test_a_mixture_finds_a_rare_cluster():
    x = np.random.default_rng(0).normal(size=(500, 2)) + 50 * (np.arange(500) < 4)[:, None]
    assert np.flatnonzero(lvm.DPMixture(3, random_state=0).fit_predict(x)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("model", [lvm.KernelDensity(), lvm.DPMixture(random_state=0)], ids=["kde", "dp_mixture"])
def test_a_wild_cell_leaves_the_density_of_the_other_rows(model):
    others = GEYSER.drop(index=5)
    clean = model.fit(GEYSER).score(others)
    for value in 999, -99999, 1e12:
        assert model.fit(mistyped(GEYSER, value)).score(others) == pytest.approx(clean, abs=0.02), value


def test_a_vae_trains_as_if_a_wild_cell_were_missing():
    model = lvm.VAE(1, hidden=[8], max_epochs=5, random_state=0)
    scores = [model.fit(mistyped(GEYSER, value)).score(GEYSER) for value in (99999, np.nan)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_a_wild_input_leaves_the_neighbours():
    y = np.arange(200) % 2
    frame = GEYSER.assign(b=np.random.default_rng(1).normal(size=200))
    assert lvm.KNNClassifier(5).fit(mistyped(frame, 99999), y).score(frame, y) > 0.99


def test_a_cluster_of_one_row_is_an_outlier():
    with pytest.warns(UserWarning, match=r"an outlier, not a group: cluster 2 \(row 5\). The other rows form 2"):
        lvm.DPMixture(random_state=0).fit(mistyped(GEYSER, 12))


def test_a_value_that_takes_over_the_clusters_is_named():
    assert not lvm.DPMixture(random_state=0).fit(GEYSER).module_.notes
    with pytest.warns(UserWarning, match="follow single values of 'year', which"):
        lvm.DPMixture(random_state=0, column_types={"year": "real"}).fit(GEYSER.assign(year=2007 + np.arange(200) % 3))


@given(st.integers(0, 1000), st.sampled_from([30, 300, 3000]), st.floats(1.7, 12), st.integers(1, 3), st.booleans())
def test_planted_cells_are_found_and_no_others(seed, rows, magnitude, count, negative):
    generator = np.random.default_rng(seed)
    x = np.where(generator.random((rows, 3)) < 0.1 * (rows > 30), np.nan, generator.normal(size=(rows, 3)))
    at = generator.choice(rows, count, replace=False)
    x[at, 1] = (-1) ** negative * 10**magnitude * generator.uniform(1, 50, count)
    ((column, (low, high)),) = wild_cells.fences([x[: rows // 3], x[rows // 3 :]]).items()
    assert column == 1 and sorted(np.flatnonzero((x[:, 1] < low) | (x[:, 1] > high))) == sorted(at)


def test_a_code_for_missing_is_wild_and_skewed_or_sparse_columns_are_not():
    x = np.random.default_rng(0).normal(size=(2000, 1))
    assert list(wild_cells.fences([np.where(np.arange(2000)[:, None] % 14, x, -999)])) == [0]
    for ordinary in (np.exp(x), load_breast_cancer().data, load_wine().data, load_digits().data):
        assert not wild_cells.fences([ordinary])


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_names_the_row_in_memory_streamed_and_among_the_test_rows(stream, tmp_path):
    x = np.random.default_rng(0).normal(size=(50_000, 2))
    np.save(tmp_path / "clean.npy", x)
    x[31_416, 1] = 5000
    np.save(tmp_path / "wild.npy", x)
    splits = table(Needs(), path=str(tmp_path / "wild.npy"), stream=stream)
    assert splits.schema.columns[1].robust.scale == pytest.approx(1, abs=0.05)
    assert sum(int(block.isnan().sum()) for block in splits.train.blocks()) == 1
    tested = table(Needs(), path=str(tmp_path / "clean.npy"), test_path=str(tmp_path / "wild.npy"), stream=stream)
    for (warning,) in (splits.warnings, tested.warnings):
        assert "wild.npy has wild cells" in warning and "'x1' in row 31417 (5000)" in warning


@pytest.mark.parametrize("white", [16, 255, 65535])
def test_the_range_of_float_pixels_changes_only_the_jacobian(white):
    images = (load_digits().images[:200] / 16).astype(np.float32)
    plain, scaled = (lvm.VAE(max_epochs=2, random_state=0).fit(images * unit) for unit in (1, white))
    assert scaled.score(images * white) + 64 * np.log(white) == pytest.approx(plain.score(images), abs=1e-3)
    np.testing.assert_allclose(scaled.sample(3) / white, plain.sample(3), atol=1e-4)
    whole = (images * min(white, 255)).round()
    assert scaled.score(whole.astype(np.uint8)) == scaled.score(whole)


def test_sequences_are_not_taken_for_pictures_in_silence():
    x = np.random.default_rng(0).normal(size=(20, 30, 3))
    with pytest.warns(UserWarning, match="taken for 20 grey pictures.*sequences"):
        lvm.PPCA(2).fit(x)
    assert not lvm.PPCA(2).fit(x[:, None]).module_.notes and not lvm.PPCA(2).fit(load_digits().images).module_.notes


@pytest.mark.parametrize(
    "matrix", [pd.DataFrame.corr, pd.DataFrame.cov, lambda x: x.corr().round(2).where(np.tri(13, dtype=bool))]
)
def test_a_correlation_matrix_is_refused(matrix):
    wine = load_wine(as_frame=True).data
    for model in (lvm.PCA(2), lvm.FactorAnalysis(2)):
        with pytest.raises(InputError, match="looks like a correlation or covariance matrix"):
            model.fit(matrix(wine))
    assert lvm.PCA(2, column_types="real").fit(matrix(wine)).n_components_ == 2
    assert not lvm.PPCA(2).fit(wine[:13]).module_.notes


def test_a_correlation_matrix_is_refused_with_the_means_beside_it():
    wine = load_wine(as_frame=True).data
    for printed in (
        wine.corr().assign(mean=wine.mean(), sd=wine.std()),
        pd.concat([wine.describe()[1:3], wine.corr()]),
    ):
        with pytest.raises(InputError, match="looks like a correlation or covariance matrix"):
            lvm.FactorAnalysis(2).fit(printed)


@pytest.mark.parametrize(("name", "code"), [("price", -1), ("price", -999), ("kids", -9), ("age", -9)])
def test_a_negative_code_is_wild_although_it_lies_near(name, code):
    random = np.random.default_rng(1)
    clean = GEYSER.assign(price=random.lognormal(8, 1.3, 200), kids=random.poisson(1.5, 200))
    clean = clean.assign(age=random.integers(18, 80, 200))
    coded, blank = (clean.assign(**{name: clean[name].mask(clean.index % 40 == 3, cell)}) for cell in (code, np.nan))
    model = lvm.FactorAnalysis(1, random_state=0).fit(coded)
    np.testing.assert_allclose(model.components_, clone(model).fit(blank).components_, rtol=1e-4)
    assert model.sample(2000)[name].min() >= 0 and model.impute(coded)[name][3] == code


@given(st.integers(0, 10**6), st.sampled_from([3, 6, 10]), st.sampled_from([50, 300]))
def test_a_frost_among_whole_degrees_is_no_code(seed, spread, n):
    degrees = np.random.default_rng(seed).normal(2.3 * spread, spread, n).round()
    assert not wild_cells.fences([degrees[:, None]])


def test_a_wild_answer_is_no_level_of_an_ordinal_item():
    answers = pd.DataFrame(np.random.default_rng(1).integers(1, 6, (200, 3)), columns=[*"abc"])
    model = lvm.FactorAnalysis(1, column_types="ordinal", max_iter=5, random_state=0)
    with pytest.warns(UserWarning, match="wild cells, numbers far from the other answers: 'a' outside 1 to 5"):
        model.fit(coded := mistyped(answers, 99))
    np.testing.assert_allclose(model.intercepts_, clone(model).fit(mistyped(answers, np.nan)).intercepts_)
    assert model.impute(coded)["a"][5] == 99 == model.impute(coded, draws=1)[0]["a"][5]
    assert model.set_params(wild_cells="keep").fit(coded).module_.schema.columns[0].categories[-1] == 99


@pytest.mark.parametrize(("step", "value"), [(90, 850), (90, 1e6), (199, 1e6)])
def test_a_spike_does_not_move_a_forecast(step, value):
    t, model = np.arange(200), lvm.StateSpaceModel(structure="local_trend", max_iter=20)
    y = 5 * t + np.random.default_rng(0).normal(size=200)
    wild, blank = (np.where(t == step, cell, y)[:, None] for cell in (value, np.nan))
    expected = clone(model).fit(blank).forecast(3)
    with pytest.warns(UserWarning, match=rf"beyond the steps around them: 'x0' in row {step} \({value:.0f}\)\. They"):
        np.testing.assert_allclose(model.fit(wild).forecast(3), expected)
    np.testing.assert_allclose(model.forecast(3, wild), expected)
    assert model.impute(wild)[step, 0] == value


@pytest.mark.parametrize("start", [90, 195, 198])
def test_a_level_shift_is_not_wild(start):
    y = np.random.default_rng(0).normal(size=(200, 1)) + 400 * (np.arange(200) >= start)[:, None]
    model = lvm.StateSpaceModel(structure="local_level").fit(y)
    assert model.forecast(1)[0, 0] == pytest.approx(400, abs=5) and not any("wild" in n for n in model.module_.notes)


def test_a_step_that_an_input_explains_is_not_wild():
    is_event = np.arange(100) == 40
    y = np.random.default_rng(0).normal(size=100) + 500 * is_event
    assert lvm.StateSpaceModel(structure="local_level").fit(y, inputs=is_event * 1.0).coef_[0] == pytest.approx(
        500, abs=4
    )


def test_a_vae_that_takes_its_parameters_as_known_warns_of_its_intervals():
    with pytest.warns(UserWarning, match="36 rows are few for a network"):
        lvm.VAE(1, hidden=[4], max_epochs=1, parameter_uncertainty=False).fit(GEYSER[:40])
