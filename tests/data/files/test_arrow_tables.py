import numpy as np
import pandas as pd
import pytest
import torch

from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table

VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
STEPS = np.delete(np.arange(33), [4, 5, 20])
SERIES = Needs(time=True)


def read(frame, path, needs=Needs(), **options):  # noqa: B008
    frame.to_feather(path) if path.suffix == ".feather" else frame.to_parquet(path, row_group_size=7)
    return table(needs, path=str(path), **options)


@pytest.mark.parametrize(("name", "stream"), [("t.parquet", False), ("t.parquet", True), ("t.feather", False)])
@pytest.mark.parametrize("index", [pd.Index(np.arange(30) ** 2 / 4), pd.RangeIndex(100, 160, 2)])
def test_a_named_index_is_fitted_only_if_asked_for(tmp_path, name, stream, index):
    frame = VALUES.set_axis(index.rename("depth"))
    splits = read(frame, tmp_path / name, stream=stream)
    np.testing.assert_array_equal(torch.cat(list(splits.train.blocks())), VALUES)
    assert "index" in splits.schema.skipped["depth"]
    asked = read(frame, tmp_path / name, stream=stream, columns=["depth", "a"])
    np.testing.assert_array_equal(torch.cat(list(asked.train.blocks()))[:, 0], index)


def test_a_resumed_fit_keeps_the_index_that_it_had_as_a_column(tmp_path):
    frame = VALUES.set_axis(pd.Index(STEPS / 4, name="depth"))
    assert read(frame, tmp_path / "t.parquet", Needs(infers=False)).schema.value_names == ["a", "b", "depth"]


@pytest.mark.parametrize("name", ["t.parquet", "t.feather"])
@pytest.mark.parametrize(
    ("index", "time"),
    [
        (pd.date_range("2020-01-01", periods=33)[STEPS], "date"),
        (pd.period_range("2020-01", periods=33, freq="M", name="when")[STEPS], "when"),
        (pd.Index(1990 + STEPS, name="Year"), "Year"),
    ],
)
def test_a_series_model_takes_its_time_from_the_index(tmp_path, name, index, time):
    splits = read(VALUES.set_axis(index), tmp_path / name, SERIES)
    assert (splits.schema.timing.time, splits.schema.value_names) == (time, ["a", "b"])
    assert splits.train.sequences.starts.shape == (33,)


def test_the_other_level_of_a_panel_tells_its_series_apart(tmp_path):
    index = pd.MultiIndex.from_product([[7, 9], range(2000, 2015)], names=["firm", "year"])
    timing = read(VALUES.set_axis(index), tmp_path / "t.parquet", SERIES).schema.timing
    assert (timing.time, timing.group, timing.groups) == ("year", "firm", ("7", "9"))


def test_the_index_is_copied_into_results(tmp_path, run, predicted):
    VALUES.set_axis(pd.Index(STEPS, name="plot")).to_parquet(path := tmp_path / "t.parquet")
    folder, _ = run("model=ppca", "model.latent_dim=1", "data=table", f"data.path={path}", "report=false")
    assert predicted(folder, "embed", path)["plot"].tolist() == STEPS.tolist()
