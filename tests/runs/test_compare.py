import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lvm_lightning as lvm
from lvm_lightning.cli.run import train
from lvm_lightning.cli.sweeper import _Tuning
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Division, Holdout
from lvm_lightning.errors import InputError
from lvm_lightning.runs.comparison import as_text, write_comparison
from lvm_lightning.runs.mean_limits import limits
from lvm_lightning.runs.measure import measure_is_known
from lvm_lightning.runs.ranking import compare
from lvm_lightning.runs.record import Record, job_folder, read_scores

import own_code


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    generator, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "a<b>.csv"
    x = generator.normal(size=(300, 2)) @ generator.normal(size=(2, 6)) + 0.3 * generator.normal(size=(300, 6))
    frame = pd.DataFrame(x.round(4), columns=list("abcdef")).assign(yes=(x[:, 0] > 0).astype(int))
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def fit(run, survey):
    fixed = "data=table", f"data.path='{survey}'", "data.drop=[yes]", "data.test_fraction=0.2", "report=false"
    return lambda *overrides, **where: run(*fixed, *overrides, **where)[0]


@pytest.fixture(scope="module")
def pair(fit):
    return [fit("model=ppca", f"model.latent_dim={size}") for size in (1, 2)]


VAE = "model=vae", "trainer.max_epochs=2", "model.eval_samples=4"


def test_scores_and_errors_against_the_models_themselves(pair, survey):
    (ranking,) = compare(pair).rankings
    rows = pd.read_csv(survey).drop(columns="yes")[Division(300, Needs(), Holdout(None, 0.2)).holds("test", 0, 300)]
    worse, better = (lvm.load(folder / "model.ckpt").score_samples(rows) for folder in pair)
    table = ranking.table
    assert list(table["model.latent_dim"]) == [2, 1] and ranking.settings == ["model.latent_dim"]
    np.testing.assert_allclose(table["log_likelihood"], [better.mean(), worse.mean()])
    np.testing.assert_allclose(table["se_rows"], [stats.sem(better), stats.sem(worse)])
    assert table["behind"][1] / table["se_behind"][1] == pytest.approx(stats.ttest_rel(better, worse).statistic)
    assert ranking.best == pair[1] / "model.ckpt"
    gap = table.loc[1, ["behind_lower_95", "behind_upper_95"]].tolist()
    assert gap == pytest.approx(limits((better - worse).mean(), better - worse))
    assert gap[0] > 0 and "cannot tell" not in str(ranking.notes)


def test_the_limits_are_students_and_welchs_where_the_scores_are_symmetric():
    rows, seeds = np.array([-3.0, -1, 0, 1, 3]), np.array([0.0, 4])
    assert limits(0, rows) == pytest.approx(tuple(stats.ttest_1samp(rows, 0).confidence_interval()))
    welch = stats.ttest_ind(rows, seeds, equal_var=False).confidence_interval()
    assert limits(-2, rows, seeds=[seeds, seeds[:1]]) == pytest.approx(tuple(welch))
    assert limits(2, np.ones(4)) == (2, 2) and np.isnan(limits(2, np.ones(1))).all()


def test_the_limits_hold_for_few_skewed_scores():
    """1.645 standard errors hold 84%."""
    samples = -np.random.default_rng(0).chisquare(1, (1000, 15))
    ends = np.array([limits(rows.mean(), rows, level=0.9) for rows in samples])
    assert 0.87 < np.mean((ends[:, 0] < -1) & (ends[:, 1] > -1)) < 0.93


def test_a_gap_that_may_be_chance_is_named(fit):
    (ranking,) = compare([fit(f"model={name}", "model.latent_dim=2") for name in ("ppca", "fa")]).rankings
    assert ranking.table["behind_lower_95"][1] < 0 and "cannot tell the best line from rank 2" in ranking.notes[0]


def test_seeds_make_one_line_and_a_repeat_counts_once(fit, pair):
    seeds = [fit(*VAE, f"seed={seed}") for seed in (0, 1, 2, 2)]
    (ranking,) = compare([*seeds, *pair]).rankings
    line = ranking.table.set_index("model").loc["vae"]
    scores = [read_scores(folder)[0]["test/log_likelihood"] for folder in seeds[:3]]
    assert (line["seeds"], line["kind"]) == (3, "importance estimate")
    assert (line["log_likelihood"], line["se_seeds"]) == pytest.approx((np.mean(scores), stats.sem(scores)))
    assert "60 test rows" in ranking.title and "share no validation rows" in ranking.notes[-2]


def test_validation_ranks_where_all_have_it(fit):
    folders = [fit(f"model={name}", "model.latent_dim=2", "data.val_fraction=0.1") for name in ("ppca", "fa")]
    (ranking,) = compare(folders).rankings
    metrics = sorted((read_scores(folder)[0] for folder in folders), key=lambda m: -m["val/log_likelihood"])
    assert list(ranking.table["log_likelihood"]) == [m["val/log_likelihood"] for m in metrics]
    assert list(ranking.table["test_log_likelihood"]) == [m["test/log_likelihood"] for m in metrics]
    assert "30 validation rows" in ranking.title and not ranking.settings


def test_other_rows_columns_or_measures_get_their_own_tables(fit, pair):
    others = [fit("model=ppca", change) for change in ("data.split_seed=1", "data.drop=[yes,a]", "data.drop=[]")]
    comparison = compare([*pair, *others, fit(*VAE, "data.drop=[]"), fit("model=ppca", "data.columns=[f,e,d,c,b,a]")])
    assert [len(ranking.table) for ranking in comparison.rankings] == [3, 1, 1, 1, 1]
    assert comparison.rankings[-1].title.endswith("density, and probability for yes")


def test_what_cannot_be_ranked_is_named(fit, pair, tmp_path):
    with pytest.raises(InputError):
        fit("model=ppca", "model.latent_dim=99", folder=tmp_path / "failed")
    fit("model=pca", folder=tmp_path / "pca")
    fit("model=ppca", "data.test_fraction=null", folder=tmp_path / "whole")
    for name in ("lost", "newer", "good"):
        shutil.copytree(pair[0], tmp_path / name)
    (tmp_path / "lost" / "scores.npz").write_bytes(b"PK")
    (tmp_path / "newer" / "run.json").write_text(json.dumps({"format_version": 3}))
    Record({"seed": 0}).write(tmp_path / "killed")
    comparison = compare([tmp_path])
    write_comparison(comparison, tmp_path)
    page = (tmp_path / "comparison.html").read_text()
    for reason in ("latent_dim=99 is more", "no likelihood", "no held-out", "has lost", "upgrade", "or stopped"):
        assert reason in as_text(comparison) and reason in page
    assert "<b>" not in page and len(pd.read_csv(tmp_path / "comparison.csv")) == 1


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        compare([tmp_path])


def test_a_job_keeps_its_folder_as_the_sweep_grows(tmp_path):
    Record({"seed": 5}).write(tmp_path / "0")
    assert job_folder(tmp_path, 3, {"seed": 5}) == "0" and job_folder(tmp_path, 3, {"seed": 6}) == "3"
    assert job_folder(tmp_path, 0, {"seed": 6}).startswith("0-")


def test_one_run_alone_wins_nothing(pair, tmp_path):
    assert "Best checkpoint" in as_text(compare(pair))
    write_comparison(alone := compare(pair[:1]), tmp_path)
    for shown in (as_text(alone), (tmp_path / "comparison.html").read_text()):
        assert "there is no comparison" in shown and "Best checkpoint" not in shown and "best run" not in shown


def with_settings(folder, target, change):
    """Copy a run, as if it had had other settings."""
    shutil.copytree(folder, target)
    record = json.loads((target / "run.json").read_text())
    change(record)
    (target / "run.json").write_text(json.dumps(record))
    return target


@pytest.mark.parametrize(
    ("group", "option", "values", "column"),
    [
        ("model", "pattern", [{"g": [*"abcdef"]}, {"x": [*"abc"], "y": [*"def"]}], "model.pattern"),
        ("model", "pattern", [{"general": [*"abcdefghij", last]} for last in "kl"], "model.pattern"),
        ("data", "ordinal", [None, {"a": None}], "data.ordinal"),
        ("model", "optimizer", [{"_target_": "SGD"}, {"_target_": "SGD", "momentum": 0.9}], "model.optimizer.momentum"),
    ],
)
def test_a_nested_option_tells_its_lines_apart(pair, tmp_path, group, option, values, column):
    for j, value in enumerate(values):
        with_settings(pair[0], tmp_path / str(j), lambda record, v=value: record["settings"][group].update({option: v}))
    comparison = compare([tmp_path])
    (ranking,) = comparison.rankings
    assert ranking.settings == [column] and len(set(ranking.table[column])) == 2
    first, second = (line.partition("ppca")[2].partition(" -")[0] for line in as_text(comparison).splitlines()[2:4])
    assert first.strip() != second.strip()


def test_an_own_model_is_ranked_only_with_those_of_its_declared_measure(configure, survey, pair, tmp_path, monkeypatch):
    data = "data=table", f"data.path='{survey}'", "data.drop=[yes]", "data.test_fraction=0.2"
    settings = configure("train", "model._target_=own_code.Diagonal", *data, "report=false", "logger=none")

    def tables(measure):
        monkeypatch.setattr("own_code.Diagonal.log_likelihood_measure", measure)
        train(settings, tmp_path, in_sweep=True)  # so it is fitted only once
        return compare([*pair, tmp_path]).rankings

    ours, own = tables(None)
    assert list(own.table["model"]) == ["Diagonal"] and "log_likelihood_measure" in own.notes[0]
    ours, own = tables("probability")
    assert own.title.endswith("rows, probability") and ours.title.endswith("rows, density") and not own.notes
    (together,) = tables("density")
    assert len(together.table) == 3 and "measure" not in str(together.notes)
    with pytest.raises(InputError, match="log_likelihood_measure cannot be True"):
        tables(True)


def test_a_subclass_keeps_its_bases_measure_unless_it_scores_for_itself():
    class Rescored(own_code.Penalized):
        def log_likelihood(self, x):
            return x.sum(1)

    assert measure_is_known(own_code.Penalized()) and not measure_is_known(Rescored())


def test_the_sweeper_tunes_an_undeclared_measure_only_against_itself(pair, tmp_path):
    tuning = object.__new__(_Tuning)
    tuning.folder, tuning.metric = tmp_path, "test/log_likelihood"
    for j, folder in enumerate(pair):
        with_settings(folder, tmp_path / str(j), lambda record: record.update(model="Mine", measure_is_known=False))
    tuning._require_comparable()
    shutil.copytree(pair[0], tmp_path / "2")
    with pytest.raises(InputError, match="Mine does not say what its log-likelihood is of"):
        tuning._require_comparable()


def test_runs_of_an_earlier_release_are_ranked_and_an_assumed_measure_is_named(pair, tmp_path):
    def of_own_model(record):
        del record["measure_is_known"]
        record["model"], record["settings"]["model"]["_target_"] = "Mine", "my.Mine"

    ours = with_settings(pair[0], tmp_path / "ours", lambda record: record.pop("measure_is_known"))
    (ranking,) = compare([ours, pair[1]]).rankings
    assert "measure" not in str(ranking.notes)
    (ranking,) = compare([with_settings(pair[0], tmp_path / "own", of_own_model), pair[1]]).rankings
    assert "The runs of Mine are from a release that assumed their measure" in ranking.notes[0]
