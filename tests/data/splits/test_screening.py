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
from lvm_lightning.data.tables import table
from lvm_lightning.functional import wild_cells

import test_contract as contract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GENERATOR = np.random.default_rng(0)
GEYSER = pd.DataFrame(
    np.array([[2, 55], [4.3, 80]])[np.arange(200) % 2] + GENERATOR.normal(size=(200, 2)) * [0.3, 6], columns=["a", "b"]
)


def mistyped(frame, value):
    return frame.assign(a=frame["a"].mask(frame.index == 5, value))


@pytest.mark.parametrize("name", contract.MODELS)
def test_every_model_names_a_wild_cell(name):
    model = clone(contract.MODELS[name])
    frame = pd.DataFrame(np.random.default_rng(0).normal(10, 1, (40, 3)), columns=list("abf"))
    with pytest.warns(UserWarning, match=r"wild cells.*'a' in row 5 \(999\)"):
        model.set_params(**{"max_iter": 5} if "max_iter" in model.get_params() else {})
        model.fit(*contract.data_for(model, mistyped(frame, 999)))


@pytest.mark.parametrize("value", [999, -99999, 1e12])
@pytest.mark.parametrize("model", [lvm.KernelDensity(), lvm.DPMixture(random_state=0)], ids=["kde", "dp_mixture"])
def test_a_wild_cell_leaves_the_density_of_the_other_rows(model, value):
    others = GEYSER.drop(index=5)
    assert model.fit(mistyped(GEYSER, value)).score(others) == pytest.approx(model.fit(GEYSER).score(others), abs=0.02)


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
        lvm.DPMixture(random_state=0).fit(mistyped(GEYSER, 999))


def test_a_column_of_few_values_that_takes_over_is_named():
    assert not lvm.DPMixture(random_state=0).fit(GEYSER).module_.notes
    with pytest.warns(UserWarning, match="follow single values of 'year', as"):
        lvm.DPMixture(random_state=0).fit(GEYSER.assign(year=2007 + np.arange(200) % 3))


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
def test_a_correlation_matrix_is_named(matrix):
    wine = load_wine(as_frame=True).data
    with pytest.warns(UserWarning, match="looks like a correlation or covariance matrix"):
        lvm.PPCA(2).fit(matrix(wine))
    assert not lvm.PPCA(2).fit(wine[:13]).module_.notes


def test_a_spike_within_the_range_of_a_trend_is_named_and_a_lasting_jump_is_not():
    t, model = np.arange(200), lvm.StateSpaceModel(structure="local_trend", max_iter=2)
    y = 5 * t + np.random.default_rng(0).normal(size=200)
    with pytest.warns(UserWarning, match=r"beyond the steps around them: 'x0' in row 90 \(850\)\. One"):
        model.fit(np.where(t == 90, 850, y)[:, None])
    assert not any("wild" in note for note in model.fit((y + 400 * (t > 90))[:, None]).module_.notes)


def test_a_vae_on_few_rows_warns_of_its_intervals():
    with pytest.warns(UserWarning, match="36 rows are few for a network"):
        lvm.VAE(1, hidden=[4], max_epochs=1).fit(GEYSER[:40])
