"""Dates, money and sheets as people write them, and a new file read as the training one was."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import lvm_lightning as lvm
from lvm_lightning.cli.prediction import predict
from lvm_lightning.data.files.options import ReadOptions
from lvm_lightning.data.files.read import read_cells
from lvm_lightning.data.image_folder import image_folder
from lvm_lightning.data.parsing.cells import typed
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LEVEL = "model=kalman", "model.structure=local_level", "model.transition_covariance=1", "model.observation_covariance=1"


@pytest.fixture
def column(tmp_path):
    def column(cells, **options):
        pd.DataFrame({"c": list(cells), "other": 1}).to_csv(tmp_path / "t.csv", index=False)
        options = ReadOptions(footer_rows=0, **options)
        return typed(read_cells(tmp_path / "t.csv", options), {"c": None}, options).frame["c"].tolist()

    return column


@pytest.fixture
def trained(run, configure, tmp_path):
    """Fits on a text, and gives a function from another text and a task to predict.py's output."""

    def trained(text, *options):
        (tmp_path / "train.csv").write_text(text)
        folder, _ = run(*options, "data=table", f"data.path={tmp_path}/train.csv", "report=false")

        def answer(text, task, *more):
            (tmp_path / "new.csv").write_text(text)
            files = f"checkpoint={folder}/model.ckpt", f"input={tmp_path}/new.csv", f"output={tmp_path}/out.parquet"
            predict(**configure("predict", *files, f"task={task}", *more))
            return pd.read_parquet(tmp_path / "out.parquet")

        return answer

    return trained


def test_an_ambiguous_mark_follows_the_training_table_unless_the_sizes_say_otherwise(trained):
    answer = trained("a;b\n1.637,4;1.270,9\n1.502,1;1.390,2\n1.750,0;1.100,5\n", "model=pca")
    for text in ("a\tb\n1.637\t1.270\n", "a;b\n1.637;1.270\n", "a;b\n1,637;1,270\n", "a,b\n1637,1270\n"):
        np.testing.assert_allclose(answer(text, "reconstruct"), [[1637, 1270]])
    np.testing.assert_allclose(answer("a;b\n1.637;1.270\n", "reconstruct", "data.decimal=point"), [[1.637, 1.27]])
    answer = trained("a;b\n1,6;1,2\n1,5;1,3\n1,7;1,15\n", "model=pca")
    for text in ("a,b\n1.637,1.270\n", "a;b\n1,637;1,270\n"):
        np.testing.assert_allclose(answer(text, "reconstruct"), [[1.637, 1.27]])


def test_the_order_of_dates_their_century_and_a_missing_header_are_remembered(trained):
    days = pd.date_range("1958-03-01", periods=20).strftime("%d/%m/%y")
    text = "".join(f"{day},{j % 3}\n" for j, day in enumerate(days))
    answer = trained(text, *LEVEL, "data.time=x0", "data.first_year=1900", "data.header_row=0")
    assert answer("01/04/58,1\n02/04/58,2\n", "forecast", "steps=1")["x0"][0] == pd.Timestamp("1958-04-03")


def test_a_single_column_with_decimal_commas_is_remembered(trained):
    answer = trained("x\n1,5\n2,5\n3,25\n", "model=pca", "data.delimiter=semicolon")
    np.testing.assert_allclose(answer("x\n1,75\n2,5\n", "reconstruct"), [[1.75], [2.5]])


@pytest.mark.parametrize("form", ["%d-%b-%y", "%d/%m/%y %H:%M", "%b-%y", "%B %y", "%m/%Y", "%m.%Y", "%Y/%m", "%YM%m"])
@pytest.mark.parametrize("first", [1958, 1985, 2003])
def test_years_that_show_their_century_and_months_without_a_day(column, form, first):
    months = pd.date_range(str(first), periods=12 * (44 if first < 2000 else 3) - 12 * (first == 1985) * 20, freq="MS")
    assert column(months.strftime(form), dayfirst=True) == list(months)


@pytest.mark.parametrize(
    ("cells", "first_year", "first"),
    [(["15-Mar-58", "15-Apr-60"], 1900, "1958-03-15"), (["Jan-20", "Jan-21", "Jan-22"], 2000, "2020-01-01")],
)
def test_other_two_digit_years_are_asked_about(column, cells, first_year, first):
    with pytest.raises(InputError, match=f"row 2, column 'c': '{cells[0]}' has a two-digit year.*data.first_year"):
        column(cells)
    assert column(cells, first_year=first_year)[0] == pd.Timestamp(first)


@pytest.mark.parametrize(
    ("start", "freq", "periods", "zone"),
    [
        ("2015-01-01", "MS", 15, "Europe/Berlin"),
        ("2015-03-20", "D", 30, "America/Chicago"),
        ("2015-03-28", "h", 60, "Europe/Berlin"),
        ("2015-01-05", "h", 30, "Asia/Kolkata"),
    ],
)
def test_times_with_offsets_keep_them(trained, start, freq, periods, zone):
    times = [time.isoformat() for time in pd.date_range(start, periods=periods + 2, freq=freq, tz=zone)]
    frame = pd.DataFrame({"t": times[:-2], "y": np.arange(periods) % 4})
    ahead = trained(text := frame.to_csv(index=False), *LEVEL, "data.time=t")(text, "forecast", "steps=2")["t"]
    assert [time.isoformat() for time in ahead] == times[-2:]
    ahead = lvm.StateSpaceModel(structure="local_level", time="t", max_iter=1).fit(frame).forecast(2).index
    assert [time.isoformat() for time in ahead] == times[-2:]


def test_summer_times_follow_a_model_that_has_seen_only_winter():
    times = [time.isoformat() for time in pd.date_range("2014-11-01", periods=7, freq="MS", tz="Europe/Berlin")]
    frame = pd.DataFrame({"t": times, "y": np.arange(7.0) % 3})
    model = lvm.StateSpaceModel(structure="local_level", time="t", max_iter=1).fit(frame[:5])
    model.update(frame[5:])
    assert model.forecast(1).index[0].date() == datetime.date(2015, 6, 1)


@pytest.mark.parametrize(
    "cells",
    [
        ["$1,200.50", "-$1.50", "$-2.27"],
        ["1200.50", "(1.50)", "(2.27)"],
        ["$ 1,200.50", "($1.50)", "$ (2.27)"],
        ["1.200,50 €", "-1,50 €", "2,27- €"],
    ],
)
def test_money_is_numbers(column, cells):
    assert column(cells) == [1200.5, -1.5, -2.27]


def test_codes_in_brackets_stay_text_and_two_currencies_are_refused(column):
    assert column(["(1)", "(2)"]) == ["(1)", "(2)"]
    with pytest.raises(InputError, match="is a number with a unit"):
        column([f"-{'$€'[j % 2]}{j}.50" for j in range(20)])


@pytest.mark.parametrize("length", [200_000, 5_000_000])
def test_a_very_long_cell(column, length):
    assert [len(cell) for cell in column(["a", "b c," * (length // 4), "d"])] == [1, length, 1]


def test_a_sheets_durations_and_early_dates_are_read_and_written_back(run, configure, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["when", "took", "x"])
    rows = [[datetime.datetime(1871 + 12 * j, 3, 4), datetime.timedelta(hours=12 * j), j % 3] for j in range(6)]
    rows[4][1] = None
    for row in rows:
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    found = table(Needs(), path=str(path), date="when").train.rows
    assert found[:, 0].tolist() == [(row[0] - datetime.datetime(1970, 1, 1)).days for row in rows]
    np.testing.assert_array_equal(found[:, 1], [0, 0.5, 1, 1.5, np.nan, 2.5])
    folder, _ = run("model=ppca", "data=table", f"data.path={path}", "report=false")
    files = f"checkpoint={folder}/model.ckpt", f"input={path}", f"output={tmp_path}/out.xlsx"
    predict(**configure("predict", *files, "task=impute"))
    when, took = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_cols(min_row=2, values_only=True))[:2]
    assert list(map(pd.Timestamp, when)) == [row[0] for row in rows]
    assert took[3] == rows[3][1] and isinstance(took[4], datetime.timedelta)


@pytest.mark.parametrize("cell", ["XFD1048576", "ALL90000"])
def test_one_far_cell_in_a_sheet_is_named(tmp_path, cell):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2], [3, 5]):
        book.active.append(row)
    book.create_sheet("far")[cell] = "oops"
    book.save(tmp_path / "t.xlsx")
    assert len(table(Needs(), path=str(tmp_path / "t.xlsx")).train) == 2
    with pytest.raises(InputError, match=f"t.xlsx .sheet 'far'.* reaching {cell}. Delete the stray cell"):
        table(Needs(), path=str(tmp_path / "t.xlsx"), sheet="far")


def test_folders_behind_links_are_read_and_a_broken_link_is_named(tmp_path):
    for name in ("root/here", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / name / "a.png")
        pd.DataFrame({"x": [1.0, 2]}).to_parquet(tmp_path / name / "a.parquet")
    (tmp_path / "root" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root" / "here" / "loop").symlink_to(tmp_path / "root")
    assert list(image_folder(Needs(), root=str(tmp_path / "root")).train.labels) == ["here", "linked"]
    assert len(table(Needs(), path=str(tmp_path / "root")).train) == 4
    (tmp_path / "root" / "gone").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match="gone is a link that leads nowhere"):
        image_folder(Needs(), root=str(tmp_path / "root"))


@pytest.mark.parametrize("year", [2124, 2025, 1924])
def test_a_mistyped_year_names_its_row(year):
    frame = pd.DataFrame({"t": pd.date_range("2024-03-01", periods=200, freq="h"), "y": np.arange(200.0) % 7})
    frame.loc[57, "t"] = frame["t"][57].replace(year=year)
    with pytest.raises(InputError, match=f"row 57, column 't': {year}-03-03 09:00:00 lies .* look for a mistyped time"):
        lvm.StateSpaceModel(time="t").fit(frame)


def test_a_mistyped_year_that_is_quick_to_fit_is_named_too():
    frame = pd.DataFrame({"t": [*range(1950, 2000), 2100], "y": np.arange(51.0) % 7})
    with pytest.warns(UserWarning, match="row 50 lies 101 steps from all other times"):
        lvm.StateSpaceModel(structure="local_level", time="t", max_iter=1).fit(frame)
