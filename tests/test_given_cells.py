"""No output changes a cell that was given, by rounding either."""

import csv
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import lvm_lightning as lvm
from lvm_lightning.cli.prediction import predict
from lvm_lightning.data import sparse
from lvm_lightning.data.files import blocks
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
TINY = {"hidden": [4], "max_epochs": 1, "eval_samples": 2, "random_state": 0}
START, BIG = pd.Timestamp("2020-01-01"), 2**60

CELLS = {
    "real": st.floats(-3, 3),
    "single": st.floats(-3, 3, width=32),
    "size": st.floats(1e-3, 1e3),
    "big": st.integers(BIG - 10**15, BIG + 10**15),
    "money": st.integers(10**19, 2 * 10**19).map(lambda cents: Decimal(cents).scaleb(-4)),
    "day": st.integers(0, 10**13).map(lambda microseconds: START + pd.Timedelta(microseconds=microseconds)),
    "word": st.sampled_from(["low", "high", " Low "]),
}
TYPES = {"real": "f8", "single": "f4", "size": "f8", "big": "Int64", "day": "M8[us]", "word": "str"}
TYPES["money"] = pd.ArrowDtype(pa.decimal128(22, 4))
AWKWARD = [0.1 + 0.2, 0.1, 1 / 3, BIG + 1, Decimal("1234567890123456.7891"), START + pd.Timedelta("1us"), " Low "]


def table_of(rows):
    """Add a row of gaps, with one cell, and a note that is not modelled."""
    rows = [*rows, [0.5] + [None] * 6, [None, *AWKWARD[1:]]]
    frame = pd.DataFrame(rows, columns=list(CELLS), dtype=object)
    frame = pd.DataFrame({name: pd.Series(frame[name].tolist(), dtype=TYPES[name]) for name in frame})
    return frame.assign(note=["1.1"] + ["1.10"] * (len(frame) - 1))


tables = st.lists(st.tuples(*(st.none() | cells for cells in CELLS.values())), min_size=1, max_size=4).map(table_of)


def assert_kept(result, frame):
    for name in frame:
        is_given = frame[name].notna().to_numpy()
        assert result[name][is_given].tolist() == frame[name][is_given].tolist(), name
    assert result[["real", "single", "size", "big", "money", "day"]].notna().all(axis=None)


@pytest.fixture(scope="module")
def models():
    noise = np.random.default_rng(0).normal(size=(7, 40))
    columns = [*noise[:2], np.exp(noise[2]), BIG + 1e15 * noise[3], 1.5e15 + 1e14 * noise[4]]
    frame = pd.DataFrame(dict(zip(CELLS, columns, strict=False)))
    frame["day"] = START + pd.to_timedelta(50 + 20 * noise[5], "D")
    types = {"size": "positive", "day": "date", "big": "real", "money": "real"}
    worded = frame.assign(word=np.where(noise[6] > 0, "low", "high"))
    return {
        "ppca": lvm.PPCA(1, standardize=True, parameter_uncertainty=False, column_types=types).fit(frame),
        "vae": lvm.VAE(1, column_types=types, parameter_uncertainty=False, **TINY).fit(worded),
        "mixture": lvm.FiniteMixture(1, column_types=types, random_state=0).fit(worded),
        "kde": lvm.KernelDensity(column_types=types).fit(frame),
    }


@pytest.fixture
def use(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defaults = configure("predict", "checkpoint=m.ckpt", "task=impute", "output=o.csv")
    return lambda data=(), **options: predict(**defaults | options | {"data": defaults["data"] | dict(data)})


@pytest.mark.parametrize("name", ["ppca", "vae", "mixture", "kde"])
def test_estimators_and_modules_keep_the_given_cells(models, name):
    @settings(max_examples=5)
    @example(table_of([AWKWARD]))
    @given(tables)
    def check(frame):
        model = models[name]
        assert_kept(model.impute(frame), frame)
        assert_kept(model.impute(pa.table(frame).replace_schema_metadata()), frame)
        if name == "vae":
            assert_kept(model.impute(frame, draws=1)[0], frame)
        rows = model._read(frame)[1]
        assert model.module_.impute(rows)[0][~rows.isnan()].equal(rows[~rows.isnan()])

    check()


def as_text(frame):
    return frame.astype(object).map(str, na_action="ignore").fillna("")


@pytest.mark.parametrize("route", ["parquet", "stream", "draws", "csv", "csv to parquet", "xlsx"])
def test_predict_keeps_the_given_cells(models, use, monkeypatch, route):
    models["vae"].save("m.ckpt")
    monkeypatch.setattr(blocks.BlockFile.blocks, "__defaults__", (16,))

    @settings(max_examples=3)
    @example(table_of([AWKWARD]))
    @given(tables)
    def check(frame):
        parquet.write_table(pa.table(frame).replace_schema_metadata(), "in.parquet", row_group_size=1)
        as_text(frame).to_csv("in.csv", index=False)
        if route == "csv":
            use(input="in.csv")
            with open("o.csv", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
                assert_kept(pd.DataFrame(csv.DictReader(file)), as_text(frame).where(frame.notna()))
        elif route == "xlsx":
            use(input="in.parquet", output="o.xlsx")
            names, *rows = openpyxl.load_workbook("o.xlsx").active.values
            sheet = pd.DataFrame(rows, columns=names).assign(day=START)  # a sheet's times end at milliseconds
            assert_kept(
                sheet.assign(big=sheet["big"].map(int), money=sheet["money"].map(str).map(Decimal)),
                frame.drop(columns="day"),
            )
        else:
            source = "in.csv" if route == "csv to parquet" else "in.parquet"
            use({"stream": route == "stream"}, input=source, output="o.parquet", draws=1 if route == "draws" else None)
            result = pd.DataFrame(parquet.read_table("o.parquet").to_pydict(), dtype=object)
            result["money"] = result["money"].map(str).map(Decimal)
            assert_kept(result, frame)

    check()


def test_an_array_of_large_integers_keeps_them():
    cells = BIG + np.random.default_rng(0).integers(10**15, size=(30, 3))
    model = lvm.PPCA(1, parameter_uncertainty=False, column_types="real").fit(cells)
    filled = model.impute(np.ma.masked_array(cells, np.eye(30, 3)))
    assert (filled == cells)[3:].all() and (model.impute(cells) == cells).all()
    assert np.abs(filled.diagonal() - BIG).max() < 2 * 10**15


def test_an_array_that_would_round_integers_is_refused(use):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3))).add_prefix("x")
    lvm.PCA(1).fit(frame).save("m.ckpt")
    frame.assign(serial=BIG + 1).to_parquet("in.parquet")
    with pytest.raises(InputError, match="would round 'serial'; write .csv or .parquet"):
        use(input="in.parquet", output="o.npy")
    use(input="in.parquet", output="o.parquet")
    assert set(pd.read_parquet("o.parquet")["serial"]) == {BIG + 1}


def test_draws_of_a_sparse_matrix_of_several_blocks_are_those_of_the_dense_one(use, monkeypatch):
    counts = np.random.default_rng(0).poisson(1.0, (11, 4)).astype(float)
    model = lvm.VAE(1, likelihood="poisson", **TINY).fit(scipy.sparse.csr_array(counts))
    counts[[0, 9], 1], counts[5, 0] = np.nan, 2**24 + 1
    monkeypatch.setattr(sparse, "_BLOCK_CELLS", 16)
    matrix, is_given = scipy.sparse.csr_array(counts), ~np.isnan(counts)
    expected = np.array(model.impute(counts, draws=2, random_state=0))
    np.testing.assert_array_equal(model.impute(matrix, draws=2, random_state=0), expected)
    assert (expected[:, is_given] == counts[is_given]).all() and (model.impute(matrix) == counts)[is_given].all()
    model.save("m.ckpt")
    scipy.sparse.save_npz("in.npz", matrix)
    use(input="in.npz", draws=2)
    np.testing.assert_array_equal(pd.read_csv("o.csv").drop(columns="draw"), expected.reshape(22, 4))


def test_pictures_keep_their_pixels(use):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 1, 8, 8), dtype="u1")
    model, hole = lvm.PPCA(1, parameter_uncertainty=False).fit(pixels), np.eye(8, dtype=bool)
    model.save("m.ckpt")
    Image.fromarray(hole.astype("u1") * 255).save("hole.png")
    np.save("in.npy", pixels[:1] / 255)
    use(input="in.npy", mask="hole.png", output="o.npy")
    assert (np.load("o.npy") == pixels[:1] / 255)[0, 0, ~hole].all()
    np.testing.assert_array_equal(model.impute(np.ma.masked_array(pixels[:1], hole)), np.load("o.npy"))
    use(input="in.npy", mask="hole.png", output="o.png")
    assert (np.array(Image.open("o.png").convert("L"))[::7, ::7] == pixels[0, 0])[~hole].all()


def test_a_mask_is_refused_where_pictures_are_the_inputs(use):
    pixels = torch.randint(256, (12, 1, 4, 4), dtype=torch.uint8).numpy()
    lvm.GPRegressor(network=[2], max_iter=1).fit(pixels, np.arange(12.0)).save("m.ckpt")
    np.save("in.npy", pixels)
    with pytest.raises(InputError, match="predicts from whole pictures, and cannot fill holes; leave mask out"):
        use(task="predict", input="in.npy", mask="hole.png")
    use(task="predict", input="in.npy")
    assert len(pd.read_csv("o.csv")) == 12


def test_conditions_and_constants_come_back_as_they_were_given(use):
    frame = pd.DataFrame(np.random.default_rng(0).lognormal(size=(20, 3)), columns=["a", "b", "dose"]).assign(rate=0.1)
    model = lvm.VAE(1, column_types={"dose": "positive", "rate": "positive"}, **TINY).fit(frame, condition="dose")
    model.save("m.ckpt")
    frame.assign(dose=10 * frame["dose"]).to_parquet("in.parquet")
    use(task="reconstruct", input="in.parquet", output="o.parquet")
    assert pd.read_parquet("o.parquet")[["dose", "rate"]].equals(pd.read_parquet("in.parquet")[["dose", "rate"]])
    use(task="sample", condition=0.1, output="o.parquet")
    assert set(pd.read_parquet("o.parquet")["dose"]) == {0.1}
