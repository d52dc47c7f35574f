import csv
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm_lightning.data.files.read import MAX_TEXT_BYTES
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

MIXED = Needs(categories=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(contents, name="t.csv", needs=MIXED, **options):
        path = tmp_path_factory.mktemp("table") / name
        if callable(contents):
            contents(path)
        else:
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return table(needs, path=str(path), **options)

    return read


def assert_birds(splits, birds):
    """Against values worked out here, not against another reading."""
    days = (pd.to_datetime(birds["seen"]) - pd.Timestamp("1970-01-01")).dt.days
    island = birds["island"].map({"Biscoe": 0, "Dream": 1, "Ærø": 2})
    expected = np.column_stack(
        [days, island, birds["length"], birds["mass"], birds["sex"].map({"female": 0, "male": 1})]
    )
    np.testing.assert_array_equal(splits.train.rows, expected)
    assert [column.kind for column in splits.schema.columns] == ["date", "categorical", "real", "real", "binary"]
    assert splits.train.keys["ring"].tolist() == birds["ring"].tolist()


def dated(form):
    return lambda birds: birds.assign(seen=pd.to_datetime(birds["seen"]).dt.strftime(form)).to_csv(index=False)


def edited(edit, **options):
    return lambda birds: edit(birds.to_csv(index=False, **options))


def with_line(number, line):
    return edited(lambda text: "\n".join([*text.split("\n")[:number], line, *text.split("\n")[number:]]))


SAME = {
    "clean": edited(str),
    "tabs": edited(str, sep="\t"),
    "decimal commas": edited(str, sep=";", decimal=","),
    "quoted decimal commas": edited(str, decimal=","),
    "bom and crlf": edited(lambda text: "\ufeff" + text, lineterminator="\r\n"),
    "old mac": edited(str, lineterminator="\r"),
    "all quoted": edited(str, quoting=csv.QUOTE_ALL),
    "spaces": edited(lambda text: text.replace(",", " , ")),
    "title": edited(lambda text: "Birds, 2020\n\n" + text),
    "title from a sheet": edited(lambda text: "Birds;;;;;\n;;;;;\n" + text, sep=";", decimal=","),
    "sep line": edited(lambda text: "sep=;\n" + text, sep=";"),
    "trailing separator": edited(lambda text: text.replace("\n", ",\n")),
    "empty row": with_line(5, ""),
    "row of spaces": with_line(110, "   "),
    "row of separators": with_line(121, ",,,,,"),
    "thousands": lambda b: b.assign(mass=b["mass"].map("{:,.0f}".format, na_action="ignore")).to_csv(index=False),
    "pandas index": lambda birds: birds.to_csv(),
    **{f"missing as {word}": edited(str, na_rep=word) for word in ("NA", "n/a", "#N/A", "?", "NULL", ".")},
    **{
        form: dated(form)
        for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d", "%d-%b-%y", "%d %b %y")
    },
}


@pytest.mark.parametrize("way", SAME)
def test_a_file_as_people_save_it_gives_the_clean_result(read, birds, way):
    assert_birds(read(SAME[way](birds), id="ring", date="seen"), birds)


def test_other_formats_give_the_clean_result(read, birds):
    stamped = birds.assign(seen=pd.to_datetime(birds["seen"]))
    options = {"id": "ring", "date": "seen"}
    assert_birds(
        read(lambda path: stamped.to_excel(path, index=False, startrow=2, startcol=1), "t.xlsx", **options), birds
    )
    assert_birds(read(stamped.astype({"island": "category"}).to_parquet, "T.PARQUET", **options), birds)
    assert_birds(read(birds.to_csv(index=False).encode("cp1252"), encoding="cp1252", **options), birds)
    assert_birds(
        read(birds.to_csv(index=False, sep="\t").encode("utf-16"), "t.txt", encoding="utf-16", **options), birds
    )
    numbers = birds[["length", "seen"]].assign(seen=np.arange(120) / 2).to_numpy()
    np.testing.assert_array_equal(read(lambda path: np.save(path, numbers), "t.npy").train.rows, numbers)


LONG = "a,b\n" + "".join(f"{i}.5,{i % 7}\n" for i in range(300))


@pytest.mark.parametrize(
    ("contents", "message", "remedy", "first_row"),
    [
        (
            "d,x\n01/02/2024,1\n03/02/2024,2\n",
            "row 2, column 'd'.*data.dayfirst",
            {"dayfirst": True, "date": "d"},
            [19754, 1],
        ),
        ("é,x\n1,5\n2,6\n".encode("cp1252"), "row 1 is not utf-8.*data.encoding", {"encoding": "cp1252"}, [1, 5]),
        (LONG.encode() + b"\xe9,1\n", "row 302 is not utf-8", None, None),
        ("a,b,a\n1,2,3\n", "columns 1 and 3 are all named 'a'", None, None),
        (LONG + "\n4,oops\n1,2\n", "row 303, column 'b': 'oops'.*data.missing", {"missing": "oops"}, [0.5, 0]),
        (LONG + "1,2,3\n", "row 302 has 3 cells", None, None),
        (LONG + "1\n", "row 302 has 1 cells", None, None),
        (LONG + 'x,"open\n1,2\n', "row 302", None, None),
        (LONG + "-inf,2\n", "row 302, column 'a': -inf", {"missing": "-inf"}, [0.5, 0]),
        (LONG + "45000,897\n", "row 302 holds the totals", {"footer_rows": 1}, [0.5, 0]),
        ("a;b\n1.234;1\n2.500;2\n", "row 2, column 'a'.*data.decimal", {"decimal": "comma"}, [1234, 1]),
        ('a,b\n"1,234",1\n"2,500",2\n', "row 2, column 'a'.*data.decimal", {"decimal": "comma"}, [1.234, 1]),
        ("a;b\n1,5;1\n2,5;2\n3.5;3\n", "row 4, column 'a': '3.5' is no number with ','", None, None),
        ("1.5,2\n3,4\n5,7\n", "data.header_row=0", {"header_row": 0}, [1.5, 2]),
        ("2020,2021\n3,4\n5,7\n", "data.header_row=1", {"header_row": 1}, [3, 4]),
        ("G,H\na,b\n1,2\n3,4\n", "row 2, column 'G'.*data.header_row=2", {"header_row": 2}, [1, 2]),
        ("a,b\nr1,1,2\nr2,3,4\n", "has 2 names, and the rows below have 3", None, None),
        ("x\n1,5\n2,5\n3,25\n", "data.delimiter", {"delimiter": "semicolon"}, [1.5]),
        ("w, kg;h, m\n1,5;2,5\n3,5;4,5\n", "data.delimiter", {"delimiter": ";"}, [1.5, 2.5]),
        ("s\n" + "Aa\nAa\naa\nbb\n" * 2, "row 4, column 's': 'aa'.*'Aa'", {"categorical": "s"}, [0]),
        ("", "is empty", None, None),
        ("a,b\n", "no rows", None, None),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_ambiguous_file_names_the_place_and_the_option_that_settles_it(read, contents, message, remedy, first_row):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read(contents)
    if remedy:
        assert read(contents, **remedy).train.rows[0].tolist() == first_row


@given(
    st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=3, max_size=20, unique=True),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
)
def test_numbers_survive_to_the_last_bit(read, values, dialect):
    frame = pd.DataFrame({"a": values, "b": np.arange(len(values)) + 0.5})
    rows = read(frame.to_csv(index=False, sep=dialect[0], decimal=dialect[1]), footer_rows=0).train.rows
    assert rows[:, 0].tolist() == values


def test_each_odd_column_and_row_has_its_stated_treatment(read):
    rows = "".join(f"{i * i},7,,{i % 2},{i:03d},name {i},2024-01-{i + 1:02d}\n" for i in range(9))
    splits = read("x,fixed,void,flag,zip,name,day\n" + rows + ",,,,,,\nNA,7,,,,,\n")
    assert [(column.name, column.kind) for column in splits.schema.columns] == [("x", "real"), ("flag", "binary")]
    assert splits.schema.constants == {"fixed": 7}
    reasons = {name: re.split("[ ;]", why)[0] for name, why in splits.schema.skipped.items()}
    assert reasons == {"void": "empty", "zip": "text", "name": "text", "day": "dates"}
    assert len(splits.train) == 9 and "row 11" in splits.notes[0] and "row 12" in splits.notes[1]


def test_a_value_past_the_sampled_rows_still_counts(read):
    rows = np.zeros((600_001, 2))
    rows[::2, 1], rows[77] = 1, 0.5
    columns = read(lambda path: np.save(path, rows), "t.npy").schema.columns
    assert [column.kind for column in columns] == ["real", "real"] and columns[0].scale < 0.01


def test_own_spellings_of_missing_replace_the_usual_ones(read):
    splits = read("country,x\nNA,-999\nNA,2\nZA,-999.0\nZA,3\n", missing=[-999])
    assert splits.schema.columns[0].categories == ("NA", "ZA")
    assert splits.train.rows[:, 1].isnan().tolist() == [True, False, True, False]


def test_roles_choices_and_types(read, birds):
    text = birds.to_csv(index=False)
    splits = read(text, label="ISLAND", drop=["sex", "length"], count="mass", time="seen")
    assert [(column.name, column.kind) for column in splits.schema.columns] == [("mass", "count")]
    assert set(splits.train.labels) == set(birds["island"]) and splits.schema.keys == ("seen",)
    assert [column.name for column in read(text, columns=["mass", "length"]).schema.columns] == ["mass", "length"]
    assert "numbers only" in read(text, needs=Needs()).schema.skipped["sex"]
    with pytest.raises(InputError, match="no column 'age', which data.drop needs. Its columns: 'ring'"):
        read(text, drop=["age"])
    with pytest.raises(InputError, match="row 2, column 'length'.*no count"):
        read(text, count="length")
    with pytest.raises(InputError, match="column 'sex' cannot be used"):
        read(text, needs=Needs(), columns=["sex"])
    with pytest.raises(InputError, match="row 2, column 'd': 45000.0 is no date"):
        read("d\n45000\n45001\n", date="d")


def test_a_test_file_is_matched_by_name_and_scaled_by_the_training_rows(read, birds, tmp_path):
    birds.iloc[:10, ::-1].to_csv(tmp_path / "test.csv", index=False, sep=";", decimal=",")
    splits = read(birds.to_csv(index=False), test_path=str(tmp_path / "test.csv"), val_fraction=0.5)
    torch.testing.assert_close(splits.parts["test"].rows, read(birds.to_csv()).train.rows[:10], equal_nan=True)
    assert splits.schema.columns[1].center == pytest.approx(np.nanmean(splits.train.rows[:, 1]))


def test_what_is_too_large_or_damaged_is_refused(read, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 4"):
        table(MIXED, path=str(tmp_path / "huge.csv"))
    with pytest.raises(InputError, match="limits are 20,000 columns"):
        read(lambda path: np.save(path, np.zeros((2, 20_001))), "t.npy")
    for name in ("t.xlsx", "t.parquet", "t.npy", "t.pdf"):
        with pytest.raises(InputError, match=f"{name} (cannot be read|is of no kind)"):
            read("a,b\n1,2\n", name)


def test_a_series_says_how_many_of_its_rows_are_empty(tmp_path):
    (path := tmp_path / "flow.csv").write_text("year,flow\n2001,3\n2002,\n2003,\n2004,5\n2006,4\n")
    notes = table(Needs(time=True), path=str(path), time="year").notes
    assert {"Rows without any value count as missing steps: 2.", "Absent times count as missing steps: 1."} <= set(
        notes
    )


@pytest.mark.parametrize("cover", [[], ["Survey"], ["Survey", "by the station"], [2024]])
def test_data_behind_a_cover_sheet_is_pointed_to_and_read(read, birds, cover):
    def workbook(path):
        with pd.ExcelWriter(path) as book:
            pd.DataFrame(cover).to_excel(book, sheet_name="Cover", index=False, header=False)
            birds.to_excel(book, sheet_name="Birds", index=False)

    options = {"id": "ring", "date": "seen"}
    with pytest.raises(InputError, match=r"t\.xlsx \(sheet 'Cover'; data\.sheet chooses another\)"):
        read(workbook, "t.xlsx", **options)
    with pytest.raises(InputError, match=r"one of \['Cover', 'Birds'\]"):
        read(workbook, "t.xlsx", sheet="Fish", **options)
    assert_birds(read(workbook, "t.xlsx", sheet="Birds", **options), birds)
