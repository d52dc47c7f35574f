import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from lvm_lightning.data.schema import Needs
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError

AGREE = dict(enumerate(["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"], 1))
GERMAN = dict(enumerate(["nie", "selten", "manchmal", "oft", "immer"], 1))
REGIONS = {1: "1. North", 2: "2. East", 3: "3. South"}
ITEMS = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (60, 3)), columns=["q1", "q2", "q3"]).astype(float)
SURVEY = ITEMS.assign(region=np.arange(60) % 3 + 1)
MIXED = Needs(categories=True, ordinal=True, conditions=True)


def saved(path, frame, labels, **about):
    write = pyreadstat.write_sav if path.suffix == ".sav" else pyreadstat.write_dta
    write(frame, str(path), variable_value_labels=labels, **about)
    return str(path)


@pytest.fixture(params=["t.sav", "t.dta"])
def survey(request, tmp_path):
    """The first answer is a refusal that the file declares missing, and the second region is missing."""
    frame = SURVEY.astype(object)
    is_spss = request.param == "t.sav"
    frame.loc[0, "q1"] = code = 9 if is_spss else "a"
    frame.loc[1, "region"] = np.nan
    labels = {"q1": AGREE | {code: "Would not tell"}, "q2": AGREE, "q3": {1: "cold", 5: "hot"}, "region": REGIONS}
    declared = {"missing_ranges" if is_spss else "missing_user_values": {"q1": [code]}}
    return saved(tmp_path / request.param, frame.infer_objects(), labels, **declared)


def test_ratings_are_numbers_and_nominal_codes_are_not(survey):
    splits = table(Needs(), path=survey)
    expected = ITEMS.to_numpy().copy()
    expected[0, 0] = np.nan
    np.testing.assert_array_equal(splits.train.rows, expected)
    assert "categories, unless data.real names them: region" in " ".join(splits.notes)
    assert table(MIXED, path=survey).schema.columns[3].categories == tuple(REGIONS.values())
    assert table(Needs(), path=survey, real="region").train.rows[2:5, 3].tolist() == [3, 1, 2]


def test_a_role_or_a_type_chooses_between_codes_and_labels(survey):
    splits = table(MIXED, path=survey, label="q2", ordinal="region", categorical="q1", test_path=survey)
    for part in splits.parts.values():
        assert part.labels.tolist() == ITEMS["q2"].map(AGREE).tolist()
    categories = {column.name: column.categories for column in splits.schema.columns}
    assert categories == {"q1": tuple(sorted(AGREE.values())), "q3": (), "region": (1, 2, 3)}
    by_label = table(MIXED, path=survey, ordinal={"q2": list(AGREE.values())})
    assert by_label.train.rows[:, 1].tolist() == (ITEMS["q2"] - 1).tolist()


@pytest.mark.parametrize(
    ("labelled", "measures", "numbers"),
    [
        (["q1", "q2", "q3"], ["nominal"] * 4, ["q1", "q2", "q3"]),
        (["q1", "q2"], ["scale"] * 4, ["q3"]),
        (["q1"], ["ordinal"] * 3 + ["nominal"], ["q1", "q2", "q3"]),
        (["q1", "q2", "q3"], ["nominal"] * 3 + ["scale"], ["region"]),
    ],
)
def test_labels_in_any_language_are_judged_by_their_battery_or_measure(tmp_path, labelled, measures, numbers):
    labels = dict.fromkeys(labelled, GERMAN) | {"region": REGIONS}
    path = saved(tmp_path / "t.sav", SURVEY, labels, variable_measure=dict(zip(SURVEY, measures, strict=True)))
    assert table(Needs(), path=path).schema.value_names == numbers


def test_an_undeclared_dont_know_is_no_point_on_the_scale(tmp_path):
    frame = ITEMS.copy()
    frame.loc[:9, "q1"] = 6
    path = saved(tmp_path / "t.sav", frame, {"q1": AGREE | {6: "Don't know"}, "q2": AGREE | {3: "Don't know"}})
    splits = table(Needs(), path=path)
    assert splits.train.rows.isnan().sum(0).tolist() == [10, 0, 0]
    assert "'data.missing=[]' keeps them" in " ".join(splits.notes)
    np.testing.assert_array_equal(table(Needs(), path=path, missing=[]).train.rows, frame)
    gaps = table(Needs(), path=path, missing=["Agree"]).train.rows.isnan().sum(0)
    assert gaps.tolist() == [*(frame[["q1", "q2"]] == 4).sum(), 0]


def test_codes_that_share_a_label_stay_apart(tmp_path):
    path = saved(tmp_path / "t.sav", SURVEY, {"region": {1: "Other", 2: "Other", 3: "Wales"}})
    assert table(MIXED, path=path).schema.columns[3].categories == ("Other (1)", "Other (2)", "Wales")


def test_gaps_are_filled_in_the_terms_of_the_other_cells(tmp_path, run, predicted):
    frame = SURVEY.astype(float).assign(id=np.arange(60) + 100.0)
    frame.loc[1, "region"] = np.nan
    path = saved(tmp_path / "t.sav", frame, {"q1": AGREE, "region": REGIONS})
    folder, _ = run("model=vae", "data=table", f"data.path={path}", "trainer.max_epochs=1", "report=false")
    filled = predicted(folder, "impute", path, "uncertainty=false")
    assert set(filled["region"]) == set(REGIONS.values())
    assert filled["q1"].tolist() == ITEMS["q1"].tolist()
    assert filled["id"].dtype == int


def test_a_damaged_file_and_a_missing_library_are_named(tmp_path, monkeypatch):
    (tmp_path / "t.sav").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match="t.sav cannot be read as a .sav file"):
        table(Needs(), path=str(tmp_path / "t.sav"))
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match="pip install pyreadstat"):
        table(Needs(), path=str(tmp_path / "t.sav"))
