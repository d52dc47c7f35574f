"""The remedies of messages about a file, its cells and the options under `data`."""

import numpy as np
import openpyxl
import pandas as pd
import scipy.sparse

from .following import rows
from .samples import (
    ANSWERS,
    COUNTS,
    KIND,
    MIXED,
    PICTURE_NAMES,
    SERIES,
    TABLE,
    N,
    Y,
    pictures,
    with_cell,
)

CSV = TABLE.to_csv(index=False)
BODY = CSV.partition("\n")[2]
DAYS = pd.date_range("2020-01-01", periods=N)
LINES = pd.DataFrame({"file": PICTURE_NAMES, "y": Y[:12]})
DEEP = "train model=gp model.network=[2] data=image_folder data.target=y"
SPARSE = "train model=vae model.likelihood=poisson data.path=counts.npz"
KALMAN = "train model=kalman data.time=t"
CLEAN = "data.path=clean.csv"


def workbook(path, stray=None, copy=None):
    book = openpyxl.Workbook()
    for row in [list(TABLE), *TABLE.to_numpy().tolist()]:
        book.active.append(row)
    if stray:
        book.active[stray] = 1
    if copy:
        sheet = book.copy_worksheet(book.active)
        sheet.title, sheet["A1"] = copy, "e"
    book.save(path)


FILES = {
    "clean.xlsx": workbook,
    "stray.xlsx": lambda path: workbook(path, "XFD1048576"),
    "western.csv": CSV.replace("a,", "é,", 1).encode("cp1252"),
    "accent.csv": CSV.replace("a,", "é,", 1),
    "short_header.csv": "a,b,c\n" + BODY,
    "both_delimiters.csv": "a;b,c\n" + "".join(f"{a};x{j},{b}\n" for j, (a, b) in enumerate(COUNTS[:, :2])),
    "ragged.csv": with_cell(MIXED, "kind", "low, or so").to_csv(index=False).replace('"', ""),
    "quoted.csv": with_cell(MIXED, "kind", "low, or so"),
    "nameless.csv": BODY,
    "one_column.csv": TABLE.a.abs().to_csv(index=False, sep=";", decimal=","),
    "same_names.csv": "x,x,z,z\n" + CSV,
    "table.doc": CSV,
    "broken.parquet": CSV,
    "broken.xlsx": CSV,
    "two_sheets.xlsx": lambda path: workbook(path, copy="second"),
    "mistyped_parts": {"1.parquet": TABLE[:12], "2.parquet": TABLE[12:].assign(a="x")},
    "broken.npz": CSV,
    "too_wide.npy": np.zeros((2, 20_001), "f4"),
    "cube.npy": np.zeros((4, 3, 2)),
    "no_parquet": {"a.csv": TABLE},
    "parts": {"1.parquet": TABLE[:12], "2.parquet": TABLE[12:]},
    "unlike_parts": {"1.parquet": TABLE[:12], "2.parquet": MIXED[12:]},
    "unit.csv": TABLE.assign(mass=[f"{3 + j}.5 kg" for j in range(N)]),
    "two_marks.csv": with_cell(TABLE.round(2), "a", "1,5").to_csv(index=False, sep=";"),
    "thousands.csv": pd.DataFrame(COUNTS[:, :2], columns=["a", "b"]).map("1,23{}".format).to_csv(index=False, sep="\t"),
    "day_or_month.csv": TABLE.assign(day=[f"{1 + j % 7}/{1 + j % 5}/2020" for j in range(N)]),
    "short_years.csv": TABLE.assign(day=[f"{13 + j % 7}/03/{4 * j + 1:02d}" for j in range(N)]),
    "recent_years.csv": TABLE.assign(day=[f"{13 + j % 7}/03/{10 + j % 5}" for j in range(N)]),
    "dates.csv": TABLE.assign(day=DAYS),
    "word.csv": with_cell(TABLE, "a", "lost"),
    "units_row.csv": "a,b,c,d\nkg,m,s,K\n" + BODY,
    "footer.csv": CSV + "Source: a survey,,,\n",
    "totals.csv": pd.concat([TABLE.abs(), TABLE.abs().sum().round(3).to_frame().T]),
    "infinite.csv": with_cell(TABLE, "a", np.inf),
    "wild.csv": with_cell(TABLE, "a", 99999),
    "ids.csv": TABLE.assign(id=range(N)),
    "spaced.csv": TABLE.assign(**{"how good, now (1)?": KIND}),
    "names.csv": TABLE.assign(word=[f"w{7 * j % N}x" for j in range(N)]),
    "respelled.csv": TABLE.assign(gene=["Aa", "aa", "aa"] * (N // 3)),
    "answers.csv": ANSWERS,
    "correlations.csv": TABLE.corr().round(2),
    "one_site.csv": MIXED.assign(site="north"),
    "noisy.csv": TABLE.assign(y=Y, error=0.1),
    "blank.csv": TABLE[:2].assign(a="NA", b="NA", c="NA", d="NA"),
    "cells.csv": pd.DataFrame({"kind": KIND}),
    "transposed.npz": scipy.sparse.csr_array(COUNTS.T),
    "scaled.npz": scipy.sparse.csr_array(COUNTS / 7),
    "twice.csv": pd.concat([SERIES[:12].assign(shop="a"), SERIES[:12].assign(shop="b")]),
    "uneven.csv": with_cell(SERIES, "t", 6.5),
    "mistyped.csv": with_cell(SERIES, "t", 2400000),
    "far.csv": with_cell(SERIES, "t", 70),
    "timeless.csv": with_cell(SERIES, "t", None),
    "shopless.csv": with_cell(SERIES.assign(shop="a"), "shop", None),
    "one_shop.csv": SERIES.assign(shop="a"),
    "gappy_input.csv": with_cell(SERIES.assign(u=TABLE.b), "u", None),
    "input.csv": SERIES.assign(u=TABLE.b),
    "ends_early.csv": SERIES.assign(y=SERIES.y[:20]),
    "empty_folder": {},
    "damaged": pictures(*PICTURE_NAMES) | {"x.png": "no picture"},
    "labelled": {"cat": pictures(*PICTURE_NAMES[:6]), "dog": {"a.png": pictures("a", "b")["b"]}},
    "lines.csv": LINES,
    "extra_line.csv": pd.concat([LINES, pd.DataFrame({"file": ["gone.png"], "y": [1]})]),
    "double_line.csv": pd.concat([LINES, LINES[:1]]),
    "absent_line.csv": LINES[1:],
    "empty_target.csv": with_cell(LINES, "y", None, row=0),
}


@rows(
    ("train data.path=absent.csv", "check the path", CLEAN),
    (
        "train data.path=table.doc",
        r"save it as (\.csv), .*(\.xlsx), (\.parquet), .*(\.npy)",
        *(rf"data.path=clean\{group}" for group in "1234"),
    ),
    ("train data.path=broken.parquet", "save it again", "data.path=clean.parquet"),
    ("train data.path=two_sheets.xlsx data.drop=e", r"\(sheet 'Sheet'; (data.sheet) chooses another", r"\1=second"),
    ("train data.path=too_wide.npy", "save a part of it", "data.path=clean.npy"),
    ("train data.path=broken.xlsx", "save it again", "data.path=clean.xlsx"),
    ("train data.path=mistyped_parts", "save them alike", "data.path=parts"),
    ("train data.path=two_sheets.xlsx", r"only 'Sheet' is read; (data.sheet) chooses another", r"\1=second"),
    ("train data.path=cube.npy", r"save numbers as \(rows, columns\)", "data.path=clean.npy"),
    ("train data.path=no_parquet", "name a table's file, or a folder of those", CLEAN, "data.path=parts"),
    ("train data.path=unlike_parts", "give all the same columns", "data.path=parts"),
    ("train data.path=western.csv data.encoding=western", "try (cp1252) or", r"data.encoding=\1"),
    (
        "train data.path=western.csv",
        r"Set (data.encoding): (cp1252) for.* Or save the file as 'CSV UTF-8'",
        r"\1=\2",
        "data.path=accent.csv",
    ),
    ("train data.path=short_header.csv", "Give each column a name, or set data.header_row", CLEAN),
    ("train data.path=both_delimiters.csv", "set (data.delimiter)", r"\1=semicolon", r"\1=comma"),
    (
        "train data.path=ragged.csv",
        "Remove the row .* put quotes around",
        "data.path=mixed.csv",
        "data.path=quoted.csv",
    ),
    ("train data.path=clean.xlsx data.sheet=other", r"set (data.sheet) to one of \W*(\w+)", r"\1=\2"),
    ("train data.path=stray.xlsx", "Delete the stray cell", "data.path=clean.xlsx"),
    ("train data.header_row=99", "correct (data.header_row)", r"\1=1"),
    ("train data.path=nameless.csv", r"names set (\S+);.* if the file has none set (\S+)\.", r"\1", r"\2"),
    ("train data.path=one_column.csv", r"decimal commas, set (\S+)\.", r"\1"),
    ("train data.path=same_names.csv", "Rename them.* in another row, set (data.header_row)", CLEAN, r"\1=2"),
    ("train data.sheet=one", r"(data.sheet) does not apply to a file such as clean.csv; leave it out", r"-\1"),
    ("train data.stream=true", r"(data.stream)=true needs a .npy.*; leave it out", r"-\1", "data.path=clean.npy"),
    ("train model=kde data.path=clean.npy data.stream=true", "(data.stream)=true cannot serve.*leave it out", r"-\1"),
)
def test_reading_a_file(follow, row):
    follow(row)


@rows(
    ("train data.path=unit.csv", "Remove the unit .* leave the column out with ('.*')", CLEAN, r"\1"),
    ("train data.path=two_marks.csv", "Write the whole column one way", CLEAN),
    ("train data.path=thousands.csv", r"set (data.decimal=point) or (\S+)\.", r"\1", r"\2"),
    ("train data.path=day_or_month.csv data.date=day", r"set (data.dayfirst=true) or (\S+)\.", r"\1", r"\2"),
    (
        "train data.path=short_years.csv data.date=day",
        "Write the years in full, or set (data.first_year)",
        "data.path=dates.csv",
        r"\1=1900",
    ),
    (
        "train data.path=word.csv",
        r"'(\w+)' stands among.* Correct it, or list it in (data.missing), or fit a model .* with ('.*')",
        CLEAN,
        r"\2=[\1]",
        r"model=dp_mixture \3",
    ),
    ("train data.decimal=comma", "one way, or set (data.decimal)", r"\1=point"),
    (
        "train data.path=recent_years.csv data.date=day",
        "as 2010 to 2014; (data.first_year) chooses another century",
        r"\1=1900",
    ),
    ("train data.path=units_row.csv", r"set (data.header_row=\d+); if it holds units.* set (\S+)\.", r"\1", r"\2"),
    ("train data.path=footer.csv", r"last row is no data, set (\S+)\.", r"\1"),
    ("train data.path=totals.csv", r"Set (\S+) to skip it, or (\S+) if it is data", r"\1", r"\2"),
    ("train data.path=infinite.csv", r"(\w+) is infinite.* Correct it, or list it in (\S+)", CLEAN, r"\2=[\1]"),
    ("train data.path=wild.csv", r"(wild_cells=keep) fits them as they are", r"data.\1"),
)
def test_typing_the_cells(follow, row):
    follow(row)


@rows(
    ("train data.path=ids.csv", "a row number; ('.*') models it", r"\1"),
    ("train data.path=dates.csv", "dates; ('.*') models them as days", r"\1"),
    ("train model=vae data.path=names.csv", "like names or ids; ('.*') models it", r"\1"),
    ("train model=vae data.path=respelled.csv", "Correct it, or keep them apart with ('.*')", CLEAN, r"\1"),
    ("train model=fa data.path=mixed.csv data.ordinal=kind", "Give that of .*, as in ('.*')", r"\1"),
    (
        "train model=fa data.path=spaced.csv 'data.ordinal=\"how good, now (1)?\"'",
        "Give that of .* as in ('.*')",
        r"\1",
    ),
    (
        "train model=fa data.path=mixed.csv data.ordinal={kind:[low,high,Low]}",
        "name each once",
        "data.ordinal={kind:[low,high]}",
    ),
    ("train model=fa data.path=answers.csv", "which (data.ordinal) would model as such: (.*)\\.", r"'\1=[\2]'"),
    ("train data.path=correlations.csv", "give those.* give all columns the type real", CLEAN, "data.real=[a,b,c,d]"),
    ("train data.drop=e", "Its columns: '(a)'", r"data.drop=\1"),
    ("train data.path=mixed.csv data.categorical=kind", "Leave the type out", "-data.categorical"),
    (
        "train data.path=answers.csv data.ordinal=a",
        "fa, vae and the mixtures model; leave it out",
        "-data.ordinal",
        "model=fa",
        "model=vae",
        "model=dp_mixture",
    ),
    (
        "train data.target=a",
        r"(data.target) .*; leave it out. To keep '(a)' .* in (data.drop) instead",
        r"-\1",
        r"-\1 \3=\2",
    ),
    (
        "train model=knn data.target=kind data.path=mixed.csv data.noise_std=a",
        r"(data.noise_std) .* '(a)' out .* in (data.drop) instead",
        r"-\1 \3=\2",
    ),
    ("train data.path=mixed.csv data.condition=kind", "only to (vae); leave it out", "-data.condition", r"model=\1"),
    (
        "train model=vae data.path=one_site.csv data.condition=site",
        "give the name of a column that varies",
        "data.condition=kind",
    ),
    ("train model=bayesian_linear", r"name it with (data.target)=<column>", r"\1=a"),
    (
        "train model=bayesian_linear data.target=[a,b]",
        "only (gp) takes several; name one",
        "data.target=a",
        r"model=\1",
    ),
    ("train model=gp data.path=mixed.csv data.target=kind", "for classes, use a classifier", "model=knn"),
    (
        "train model=gp data.path=noisy.csv data.target=y data.noise_std=y",
        "name another column",
        "data.noise_std=error",
    ),
)
def test_choosing_the_columns(follow, row):
    follow(row)


@rows(
    (
        "train data.test_path=clean.csv data.test_fraction=0.2",
        "set one of them",
        "-data.test_path",
        "-data.test_fraction",
    ),
    ("train data.test_path=blank.csv", r"leave (data.test_path) out", r"-\1"),
    ("train data.split_seed=1", "(data.split_seed) applies only .*; leave it out", r"-\1", "data.test_fraction=0.2"),
    ("train data.time_step=2", "(data.time_step) applies only .*; leave it out", r"-\1"),
    ("train data.transpose=true", r"with a model of counts; leave them out", "-data.transpose"),
    ("train data.val_fraction=0.5 data.test_fraction=0.5", r"lower (\w+) or (\w+)", r"data.\1=0.2", r"data.\2=0.2"),
    (
        "train data.path=one_site.csv data.group=site data.test_fraction=0.2",
        "name a column with more values, or hold no rows out",
        "data.group=kind",
        "-data.test_fraction",
    ),
    ("train model=vae", r"(val_fraction=0) fits them too", r"data.\1"),
    (
        "train model=vae data.path=clean.parquet data.condition=d data.stream=true",
        "cannot serve data.condition; leave one of them out",
        "-data.stream",
        "-data.condition",
    ),
    ("train model=kde data.batch_size=8", "(data.batch_size) does not apply to .*; leave it out", r"-\1"),
    ("train model=bayesian_linear data=seasons", "has no target; choose other data", "data=diabetes"),
    ("train model=knn data=diabetes", "this model predicts; choose other data", "data=iris"),
)
def test_dividing_the_rows(follow, row):
    follow(row)


@rows(
    ("train data.path=counts.npz", r"needs (model=vae) with (\S+=)(\w+) or (\w+)", r"\1 \2\3", r"\1 \2\4"),
    (f"{SPARSE} data.path=absent.npz", "check the path", "data.path=counts.npz"),
    (f"{SPARSE} data.path=broken.npz", "save it with scipy.sparse.save_npz", "data.path=counts.npz"),
    (f"{SPARSE} data.path=scaled.npz", "give raw counts", "data.path=counts.npz"),
    (f"{SPARSE} data.drop=a", "(data.drop) does not apply to a sparse matrix without names; leave it out", r"-\1"),
    (f"{SPARSE} data.label=kind", "in a table, as (data.row_table)=<file>", r"\1=cells.csv"),
    (f"{SPARSE} data.path=transposed.npz data.row_table=cells.csv", r"as columns, set (\S+)\.", r"\1"),
)
def test_sparse_counts(follow, row):
    follow(row)


@rows(
    (f"{KALMAN} data.path=twice.csv", r"tells them apart in (data.group)", r"\1=shop", "data.path=series.csv"),
    (
        f"{KALMAN} data.path=uneven.csv",
        r"Correct it, or set (data.time_step), or leave (data.time) out",
        "data.path=series.csv",
        r"\1=0.5",
        r"-\2",
    ),
    (f"{KALMAN} data.path=mistyped.csv", "look for a mistyped time, or remove the row", "data.path=series.csv"),
    (f"{KALMAN} data.path=far.csv", "of its series; look for a mistyped time", "data.path=series.csv"),
    (f"{KALMAN} data.path=timeless.csv", "time is missing; fill it in", "data.path=series.csv"),
    (f"{KALMAN} data.path=shopless.csv data.group=shop", "group is missing; fill it in", "data.path=one_shop.csv"),
    (
        f"{KALMAN} data.path=gappy_input.csv data.target=y",
        "Fill the gap, or leave out the column",
        "data.path=input.csv",
        "data.drop=u",
    ),
    (
        f"{KALMAN} data.path=ends_early.csv data.test_fraction=0.1",
        "change val_fraction or (test_fraction)",
        r"data.\1=0.4",
    ),
    (
        f"{KALMAN} data.path=series.csv data.test_path=series.csv",
        "(data.test_fraction) continues the training ones",
        r"-data.test_path \1=0.2",
    ),
)
def test_series(follow, row):
    follow(row)


@rows(
    ("train data=image_folder data.root=absent", "point it at the folder", "data.root=pictures"),
    ("train data=image_folder data.root=empty_folder", "check (data.root)", r"\1=pictures"),
    ("train data=image_folder data.root=damaged", "repair it or move it away", "data.root=pictures"),
    ("train data=image_folder data.size=100000", "lower (data.size)", r"\1=4"),
    ("train model=vae data=image_folder data.condition=label", "put each kind in a subfolder", "data.root=labelled"),
    (
        "train model=vae data=image_folder +data.transform={_target_:torch.nn.Flatten}",
        "must keep an image a tensor of shape",
        "+data.transform={_target_:torch.nn.Identity}",
    ),
    ("train model=kalman data=image_folder", r"this model takes a table; use (data=table)\.", r"\1"),
    (
        "train model=gp model.network=[2] data=image_folder",
        "or data=image_folder with (data.row_table) and (data.target)",
        r"\1=lines.csv \2=y",
    ),
    (
        "train data=image_folder data.target=y",
        r"(data.row_table) and data.target go together, and with (model=gp) and a (model.network)",
        r"\1=lines.csv \2 \3=[2]",
    ),
    (f"{DEEP} data.row_table=extra_line.csv", "correct or remove it", "data.row_table=lines.csv"),
    (f"{DEEP} data.row_table=double_line.csv", "remove one of its lines", "data.row_table=lines.csv"),
    (f"{DEEP} data.row_table=absent_line.csv", "add one, with an empty target", "data.row_table=empty_target.csv"),
)
def test_pictures(follow, row):
    follow(row)
