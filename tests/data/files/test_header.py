import csv
import json

import pandas as pd
import pytest

from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

ANSWERS = [[1 + i % 5, 1 + i * i % 4] for i in range(120)]
NAMES = ["StartDate", "Duration (in seconds)", "ResponseId", "Q1", "Q2"]
TEXTS = ["Start Date", "Duration (in seconds)", "Response ID", "Read this,\n" * 150 + "and answer", "Why?"]
IMPORT_IDS = [json.dumps({"ImportId": name}, separators=(",", ":")) for name in NAMES]
RESPONSES = [["2025-03-01 10:00:00", 60 + i % 7, f"R_{i}k", *answers] for i, answers in enumerate(ANSWERS)]


def read(path, rows, **options):
    if path.suffix == ".xlsx":
        pd.DataFrame(dict(enumerate(row)) for row in rows).to_excel(path, header=False, index=False)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return table(Needs(), path=str(path), **options)


@pytest.mark.parametrize(("name", "header"), [("q.csv", [NAMES, TEXTS, IMPORT_IDS]), ("q.xlsx", [NAMES, TEXTS])])
def test_a_qualtrics_export_gives_its_answers_alone(tmp_path, name, header):
    splits = read(tmp_path / name, header + RESPONSES)
    assert splits.train.rows.tolist() == ANSWERS
    assert splits.train.row_numbers[0] == len(header) + 1
    assert "Qualtrics" in splits.schema.skipped["Duration (in seconds)"]
    timed = table(Needs(), path=str(tmp_path / name), real=NAMES[1])
    assert timed.schema.value_names == [NAMES[1], "Q1", "Q2"]


def test_rows_keep_their_numbers_below_a_header_with_line_breaks(tmp_path):
    rows = [NAMES, TEXTS, IMPORT_IDS, *RESPONSES, [" "], [*RESPONSES[0][:4], "oops"]]
    with pytest.raises(InputError, match="row 125, column 'Q2'"):
        read(tmp_path / "q.csv", rows)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_rows_of_units_are_skipped_as_the_message_advises(tmp_path, name):
    rows = [["a", "b"], ["length", "mass"], ["mm", "g"], *ANSWERS]
    with pytest.raises(InputError, match="row 2, column 'a'.*data.skip_rows=2"):
        read(tmp_path / name, rows)
    assert read(tmp_path / name, rows, skip_rows=2).train.rows.tolist() == ANSWERS
    with pytest.raises(InputError, match="lower data.skip_rows"):
        read(tmp_path / name, rows, skip_rows=122)


def test_skip_rows_is_refused_where_there_is_no_header(tmp_path):
    pd.DataFrame(ANSWERS, columns=["a", "b"]).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="data.skip_rows does not apply"):
        table(Needs(), path=str(tmp_path / "t.parquet"), skip_rows=1)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("names", [["1960", "1961", "1962"], ["gdp", "debt"]])
def test_titles_as_the_world_bank_writes_them_give_the_clean_result(tmp_path, name, names):
    titles = [["Data Source", "World Development Indicators", ""], [], ["Last Updated Date", "2024-06-28", ""], []]
    values = [[i / 2, i * i % 7, i % 3][: len(names)] for i in range(9)]
    rows = [["Country Name", *names, ""], *([f"Country {i}", *row, ""] for i, row in enumerate(values))]
    splits = read(tmp_path / name, titles + rows)
    assert splits.schema.value_names == names
    assert splits.train.rows.tolist() == values


def test_numbers_that_are_no_run_of_years_are_not_taken_for_names(tmp_path):
    with pytest.raises(InputError, match="data.header_row=0"):
        read(tmp_path / "t.csv", [["Ann", 1960, 1984, 2001], ["Bob", 1971, 1990, 2011]])
