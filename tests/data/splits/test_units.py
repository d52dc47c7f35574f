"""The rows of a unit, and the copies of a row, stay on one side of every split."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lvm_lightning as lvm
from lvm_lightning.data.images import split_images
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.data.splits.parts import Part
from lvm_lightning.data.tables import table
from lvm_lightning.errors import InputError
from lvm_lightning.gp import deep_kernel
from lvm_lightning.supervised import left_out

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
UNIT = np.arange(150) % 30
# A patient's rows are nearly alike, and the target is the patient's own, so new patients cannot be predicted.
VISITS = pd.DataFrame(RANDOM.normal(size=(30, 3))[UNIT] + 0.02 * RANDOM.normal(size=(150, 3)), columns=[*"aby"])
VISITS["who"] = [f"p{k}" for k in UNIT]


def parts_of(frame, folder, needs=None, **options):
    frame.to_parquet(path := folder / "rows.parquet")
    splits = table(needs or Needs(), path=str(path), val_fraction=0.2, test_fraction=0.2, **options)
    return [np.asarray(part.keys.index) - 1 for part in splits.parts.values()]


def assert_apart(units, parts):
    assert sum(len(set(units[rows])) for rows in parts) == len(set(units)) and len(parts) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["id", "group"])
def test_a_unit_stays_on_one_side(role, stream, tmp_path):
    parts = parts_of(VISITS, tmp_path, stream=stream, **{role: "who"})
    assert_apart(UNIT, parts)
    assert list(map(len, parts)) == [90, 30, 30]


@pytest.mark.parametrize("ids", [UNIT, VISITS["who"]], ids=["numbers", "text"])
def test_an_id_that_was_found_keeps_its_rows_together_too(ids, tmp_path):
    assert_apart(UNIT, parts_of(VISITS.assign(who=0, patient_id=ids), tmp_path))


@pytest.mark.parametrize("options", [{}, {"id": "user_id"}])
def test_crossed_ids_do_not_link_all_rows(options, tmp_path):
    assert_apart(UNIT, parts_of(VISITS.assign(item_id=np.arange(150) % 17, user_id=UNIT), tmp_path, **options))


def test_every_level_of_a_condition_is_trained_on(tmp_path):
    needs = Needs(categories=True, conditions=True)
    train, *_ = parts_of(VISITS.assign(who=0, donor_id=UNIT), tmp_path, needs, condition="donor_id")
    assert len(set(UNIT[train])) >= 29


@pytest.mark.parametrize("stream", [False, True])
def test_copies_stay_on_one_side_whatever_their_ids_and_the_models_columns(stream, tmp_path):
    random = np.random.default_rng(1)
    source = random.integers(150, size=250)
    copied = VISITS.iloc[source].assign(who=[f"entry {k}" for k in range(250)], number=np.arange(250))
    assert_apart(source, parts := parts_of(copied, tmp_path, stream=stream))
    for other in (
        {"columns": ["a"]},
        {"drop": ["a", "y"]},
        {"needs": Needs(categories=True, target="real"), "target": "y"},
    ):
        np.testing.assert_array_equal(parts_of(copied, tmp_path, **other)[2], parts[2])


@pytest.mark.parametrize(("columns", "levels", "dependence"), [(5, 2, 0), (12, 2, 2), (10, 5, 3), (2, 40, 1)])
def test_ties_by_chance_are_not_copies(columns, levels, dependence, tmp_path):
    random = np.random.default_rng(1)
    latent = dependence * random.normal(size=(1000, 1)) + random.normal(size=(1000, columns))
    answers = pd.DataFrame((stats.norm.cdf(latent / latent.std()) * levels).astype(int)).add_prefix("q")
    plain = np.flatnonzero(Division(1000, Needs(), Holdout(0.2, 0.2)).holds("test", 0, 1000))
    assert answers.duplicated().sum() > 100
    np.testing.assert_array_equal(parts_of(answers, tmp_path)[2], plain)


@given(st.lists(st.integers(1, 40), min_size=3, max_size=30), st.integers(0, 99))
def test_each_part_gets_whole_units_and_the_test_rows_do_not_depend_on_the_validation(sizes, seed):
    units = np.repeat(np.arange(len(sizes)), sizes)
    both, alone = (Division(len(units), Needs(), Holdout(share, 0.1, seed), units) for share in (0.1, 0))
    assert_apart(units, [np.flatnonzero(both.holds(part, 0, len(units))) for part in both.sizes])
    assert all(both.sizes.values()) and (both.holds("test", 0, len(units)) == alone.holds("test", 0, len(units))).all()


def test_too_few_units_are_refused(tmp_path):
    with pytest.raises(InputError, match="form only 1 unit.*hold no rows out"):
        parts_of(VISITS.assign(who="all"), tmp_path, group="who")


def test_a_test_file_with_the_training_units_is_named(tmp_path):
    for name, rows in (("train", VISITS[:120]), ("test", VISITS[120:])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    (warning,) = table(Needs(), path=f"{tmp_path}/train.csv", test_path=f"{tmp_path}/test.csv", id="who").warnings
    assert warning.startswith("30 rows of") and "not those of new units" in warning


def test_a_vae_validates_on_no_copy_of_a_training_row():
    random = np.random.default_rng(1)
    source, model = np.arange(200) % 50, lvm.VAE(likelihood="poisson")
    counts = random.poisson(5, (50, 30))[source]
    images = split_images("X", Part(torch.tensor(counts).view(-1, 1, 5, 6)), Needs(val_fraction=0.1), Holdout())
    needs = lvm.models.VAEModule(likelihood="poisson").needs
    for splits in (images, *(model._splits(x, needs)[0] for x in (counts, scipy.sparse.csr_array(counts)))):
        train, val = ({tuple(row.flatten().tolist()) for row in part.rows} for part in splits.parts.values())
        assert len(val) == 5 and not train & val


@pytest.fixture(scope="module")
def metrics_of(run, tmp_path_factory):
    VISITS.assign(sick=VISITS["y"] > 0).to_csv(path := tmp_path_factory.mktemp("units") / "visits.csv", index=False)
    return lambda *options: run("data=table", f"data.path={path}", "report=false", *options)[1]


@pytest.mark.parametrize(
    ("options", "key", "leaked", "honest"),
    [
        (("model=gp", "model.restarts=0", "data.target=y", "data.columns=[a,b]"), "rmse", (0, 0.2), (0.8, 2)),
        (
            (
                "model=bayesian_linear",
                "model.features=radial",
                "model.width=0.2",
                "data.target=y",
                "data.columns=[a,b]",
            ),
            "rmse",
            (0, 0.2),
            (0.8, 9),
        ),
        (("model=knn", "data.target=sick", "data.columns=[a,b]"), "accuracy", (0.95, 1), (0, 0.75)),
        (("model=kde", "data.columns=[a,b,y]"), "log_likelihood", (1, 9), (-6, -3)),
    ],
    ids=["gp", "bayesian_linear", "knn", "kde"],
)
def test_a_row_is_left_out_with_its_unit(options, key, leaked, honest, metrics_of):
    assert leaked[0] <= metrics_of(*options)[f"leave_one_out/{key}"] <= leaked[1]
    assert honest[0] <= metrics_of(*options, "data.id=who")[f"leave_one_out/{key}"] <= honest[1]


def test_a_deep_kernel_stops_on_other_units(metrics_of, monkeypatch):
    divisions = []
    monkeypatch.setattr(deep_kernel, "Division", lambda *given: divisions.append(Division(*given)) or divisions[0])
    metrics_of("model=gp", "model.network=[2]", "model.max_iter=1", "data.target=y", "data.drop=sick", "data.id=who")
    is_held_out = divisions[0].holds("val", 0, 150)
    assert is_held_out.any() and not set(UNIT[is_held_out]) & set(UNIT[~is_held_out])


def test_the_closed_forms_equal_conditioning_on_the_other_units():
    random = np.random.default_rng(1)
    units, x, y = random.integers(6, size=20), random.normal(size=(20, 3)), random.normal(size=20)
    covariance, expected = x @ x.T + np.eye(20), np.empty((2, 20))
    for own in (units == unit for unit in set(units)):
        gain = np.linalg.solve(covariance[~own][:, ~own], covariance[~own][:, own]).T
        expected[:, own] = (
            y[own] - gain @ y[~own],
            (covariance[own][:, own] - gain @ covariance[~own][:, own]).diagonal(),
        )
    precision = torch.tensor(np.linalg.inv(covariance))
    root, alpha = torch.tensor(x @ np.linalg.cholesky(np.linalg.inv(x.T @ x + np.eye(3)))), precision @ torch.tensor(y)
    np.testing.assert_allclose(left_out.given_precision(precision.tril(), alpha, units), expected)
    np.testing.assert_allclose(left_out.given_leverage(root, alpha, units), expected)
