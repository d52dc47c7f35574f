import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from lvm_lightning import load
from lvm_lightning.cli.prediction import predict
from lvm_lightning.data import streams
from lvm_lightning.data.batches import Batches
from lvm_lightning.data.files.blocks import BlockFile
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

N = 1501
HELD_OUT = {"val_fraction": 0.1, "test_fraction": 0.2}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(BlockFile, "rows_in", lambda self, cells: 230 if cells > 2**18 else 40)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Whatever a sample could miss comes late and once."""
    folder, generator = tmp_path_factory.mktemp("streams"), np.random.default_rng(0)
    x = (
        generator.normal(size=(N, 1)) * [1, 2, -1, 1]
        + generator.normal(size=(N, 4))
        + 6 * generator.integers(2, size=(N, 1))
    )
    np.save(folder / "complete.npy", x.astype("f4"))
    x[generator.random(N) < 0.1, 1] = x[[700, 1400]] = np.nan
    np.save(folder / "gaps.npy", np.asfortranarray(x))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(id=np.arange(N) + 2**60, same=7, rare=0, flag=x[:, 0] > 3)
    frame = frame.assign(kind=generator.choice(["x", "y"], N), n=pd.array(generator.integers(5, size=N), "Int64"))
    frame = frame.astype({"flag": "boolean"})
    frame.loc[1203, "rare"], frame.loc[1307, "kind"], frame.loc[1411, ["n", "flag"]] = 2, "z", None
    (folder / "parts").mkdir()
    for number, start in enumerate(range(0, N, 140)):
        frame.iloc[start : start + 140, :: (-1) ** number].to_parquet(
            folder / f"parts/part-{number}.parquet", row_group_size=90
        )
    (folder / "parts" / "_SUCCESS").touch()
    frame.to_parquet(folder / "one.parquet")
    return folder


@pytest.mark.parametrize("name", ["complete.npy", "gaps.npy", "parts"])
@pytest.mark.parametrize("needs", [Needs(), Needs(categories=True)])
def test_a_stream_has_the_rows_and_the_schema_of_the_table_read_whole(files, name, needs, monkeypatch):
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 30)
    options = HELD_OUT | ({"id": "id"} if name == "parts" else {})
    whole = table(needs, path=str(files / name.replace("parts", "one.parquet")), **options)
    streamed = table(needs, path=str(files / name), stream=True, **options)
    assert streamed.is_streamed and not whole.is_streamed and len(streamed.train) < 50
    assert [(c.name, c.kind, c.categories) for c in streamed.schema.columns] == [
        (c.name, c.kind, c.categories) for c in whole.schema.columns
    ]
    assert (streamed.schema.constants, streamed.schema.skipped) == (whole.schema.constants, whole.schema.skipped)
    assert set(streamed.notes) == {*whole.notes, streams.STREAMED}
    for part, expected in zip(streamed.parts.values(), whole.parts.values(), strict=True):
        np.testing.assert_array_equal(torch.cat(list(part.blocks())), expected.rows)
        for least in (30, 70, N):
            np.testing.assert_array_equal(part.sample(least), expected.sample(least))
        assert part.size == len(expected) and list(part.stream.missing) == expected.rows.isnan().sum(0).tolist()


@pytest.mark.parametrize("name", ["complete.npy", "parts"])
def test_a_shuffled_epoch_has_each_row_once_and_mixes_the_file(files, name):
    splits = table(Needs(), path=str(files / name), stream=True)
    in_order = torch.cat(list(splits.train.blocks()))[:, 0].nan_to_num()
    batches = Batches(splits.train, splits.schema, 64, shuffle=True)
    first, second = (torch.cat(list(batches))[:, 0].nan_to_num() for _ in range(2))
    assert torch.equal(first.sort().values, in_order.sort().values) and not torch.equal(first, second)
    assert np.flatnonzero(np.isin(in_order, first[:64])).std() > N / 5


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("ppca", "complete.npy"),
        ("fa", "complete.npy"),
        ("fa", "gaps.npy"),
        ("bayesian_pca", "gaps.npy"),
        ("dp_mixture", "gaps.npy"),
    ],
)
def test_a_streamed_fit_equals_one_in_memory(run, files, model, name):
    options = f"model={model}", "data=table", f"data.path={files / name}", "data.test_fraction=0.2"
    options += ("model.latent_dim=1",) * (model in ("ppca", "fa"))
    reports = model in ("ppca", "dp_mixture")  # one of each family
    folder, streamed = run(*options, "data.stream=true", f"report={reports}")
    whole = run(*options, "report=false")[1]
    for key in streamed.keys() - {"fit_seconds"}:
        assert streamed[key] == pytest.approx(whole[key], abs=1e-8), key
    if reports:
        assert f"{N - 2 * (name == 'gaps.npy'):,} rows" in (folder / "report.html").read_text()
        assert not {"embedding.csv", "assignments.csv"} & {path.name for path in (folder / "results").iterdir()}


@pytest.fixture(scope="module")
def vae(run, files):
    options = "model=vae", "trainer.max_epochs=1", "model.eval_samples=4", "report=false", "data.stream=true"
    return run(*options, "data=table", f"data.path={files / 'parts'}", "data.id=id")[0] / "model.ckpt"


@pytest.mark.parametrize(
    ("task", "suffix"), [("impute", "parquet"), ("impute", "csv"), ("embed", "npy"), ("score", "xlsx")]
)
def test_streamed_predictions_equal_those_in_memory(configure, files, vae, tmp_path, task, suffix):
    read = {
        "parquet": pd.read_parquet,
        "csv": pd.read_csv,
        "xlsx": lambda p: pd.read_excel(p, engine="openpyxl"),
        "npy": lambda p: pd.DataFrame(np.load(p)),
    }
    source = files / "parts"
    if suffix == "npy":  # its floats could not hold the large ids
        pd.read_parquet(source).assign(id=np.arange(N)).to_parquet(source := tmp_path / "small_ids.parquet")
    for stream in ("true", "false"):
        paths = f"checkpoint={vae}", f"input={source}", f"output={tmp_path}/{stream}.{suffix}"
        predict(**configure("predict", *paths, f"task={task}", f"data.stream={stream}"))
    streamed, whole = (read[suffix](tmp_path / f"{stream}.{suffix}") for stream in ("true", "false"))
    assert len(streamed) == N
    pd.testing.assert_frame_equal(streamed, whole, atol=1e-4, rtol=0)


def test_partition_folders_become_columns(tmp_path, birds):
    birds.to_parquet(tmp_path / "birds", partition_cols=["island"])
    splits = table(Needs(categories=True), path=str(tmp_path / "birds"), columns=["mass", "island"], stream=True)
    assert splits.schema.columns[1].categories == ("Biscoe", "Dream", "Ærø")
    assert splits.train.rows[:, 1].long().bincount().tolist() == birds.groupby("island").size().tolist()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (pd.DataFrame({"a": [1, np.inf]}), r"2.parquet, row 2, column 'a': inf is infinite"),
        (pd.DataFrame({"a": [1.0], "b": [2]}), "Only one of .*2.parquet and .*1.parquet has 'b'"),
        (pd.DataFrame({"a": ["one"]}), "2.parquet differs from the files before it"),
        (None, "2.parquet cannot be read"),
    ],
)
def test_a_wrong_file_in_a_folder_is_named(tmp_path, stream, second, message):
    pd.DataFrame({"a": [1, 2, 3]}).to_parquet(tmp_path / "1.parquet")
    (tmp_path / "2.parquet").write_bytes(b"PAR1" if second is None else second.to_parquet())
    with pytest.raises(InputError, match=message):
        table(Needs(), path=str(tmp_path), stream=stream)


def test_a_large_file_streams_by_itself_unless_the_model_needs_all_rows(files, monkeypatch):
    monkeypatch.setattr(streams, "_MANY_CELLS", N)
    path = str(files / "complete.npy")
    assert table(Needs(), path=path, test_path=path).parts["test"].stream.size == N
    assert not table(Needs(all_rows=True), path=path).is_streamed
    with pytest.raises(InputError, match="needs all rows in memory"):
        table(Needs(all_rows=True), path=path, stream=True)


@pytest.mark.parametrize("stream", [True, False])
def test_a_column_that_the_sample_misses_has_the_centre_and_scale_of_its_values(run, tmp_path, monkeypatch, stream):
    x, values = np.random.default_rng(0).normal(size=(N, 3)), [98_000, 101_000, 99_500, 103_000]
    x[:, 2] = np.nan
    x[[1102, 1104, 1106, 1390], 2] = values
    np.save(tmp_path / "rare.npy", x)
    for owner in ("data.streams", "core.training.base"):
        monkeypatch.setattr(f"lvm_lightning.{owner}.SAMPLE_ROWS", 30)
    data = "data=table", f"data.path={tmp_path}/rare.npy", f"data.stream={stream}", "data.val_fraction=0"
    for model in ("vae model.eval_samples=2", "amortized_fa", "finite_mixture model.n_components=1"):
        folder = run(*f"model={model}".split(), *data, "trainer.max_epochs=1", "report=false")[0]
        fitted = load(folder / "model.ckpt")
        column = fitted.module_.schema.columns[2]
        assert (column.center, column.scale) == pytest.approx((np.mean(values), np.std(values)))
        np.testing.assert_allclose(fitted.impute(x[:5])[:, 2], np.mean(values), rtol=0.05)


def test_codes_for_missing_do_not_make_a_column_look_constant(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "SAMPLE_ROWS", 30)
    frame = pd.DataFrame({"a": np.arange(N) % 9, "k": 5})
    frame.loc[[3, 4, 1301], "k"] = -999, -998, 6
    frame.to_parquet(tmp_path / "k.parquet")
    splits = table(Needs(), path=str(tmp_path / "k.parquet"), missing=["-999", "-998"], stream=True)
    assert splits.schema.value_names == ["a", "k"]


@pytest.mark.parametrize("stream", [True, False])
def test_parquets_own_types_pass_through(run, configure, tmp_path, stream):
    def column(kind, value):
        return pa.array([None] * 20 + [value(i) for i in range(40)], kind)  # its first row group shows no type

    x = np.random.default_rng(0).normal(size=(60, 3)).cumsum(1)
    kept = {
        "id": column(pa.uint64(), lambda i: 2**63 + i),
        "cost": column(pa.decimal128(8, 2), lambda i: Decimal(i) / 4),
        "hour": column(pa.time64("us"), lambda i: datetime.time(1, i)),
        "shape": column(pa.binary(), lambda i: bytes([255, i])),
        "uuid": column(pa.uuid(), lambda i: bytes([255, i]) * 8),
        "tags": column(pa.list_(pa.int64()), lambda i: [i, 2]),
        "place": column(pa.struct({"k": pa.int64()}), lambda i: {"k": i}),
    }
    given = pa.table(dict(zip("abc", x.T, strict=True)) | kept | {"price": kept["cost"]})
    parquet.write_table(given, path := tmp_path / "in.parquet", row_group_size=20)
    data = "data=table", f"data.path={path}", "data.id=id", "data.drop=cost", "data.label=shape"
    folder = run("model=ppca", "model.latent_dim=1", *data, f"data.stream={stream}", "report=false")[0]
    for suffix in ("parquet", "csv", "xlsx"):
        paths = f"checkpoint={folder}/model.ckpt", f"input={path}", f"output={tmp_path}/out.{suffix}"
        predict(**configure("predict", *paths, "task=impute", f"data.stream={stream}"))
    filled = parquet.read_table(tmp_path / "out.parquet")
    assert filled.select(list(kept)).equals(parquet.read_table(path, columns=list(kept)))
    price = pd.read_parquet(tmp_path / "out.parquet")["price"]
    assert price.dtype == float and price.notna().all() and price[20:].tolist() == [i / 4 for i in range(40)]
    sheet = pd.read_excel(tmp_path / "out.xlsx", dtype=str, engine="openpyxl")
    for text in (pd.read_csv(tmp_path / "out.csv", dtype=str), sheet):
        assert text.loc[21, ["id", "shape", "tags", "cost"]].tolist() == [str(2**63 + 1), "ff01", "[1, 2]", "0.25"]
