"""Every option that a user gives is used, or refused."""

import numpy as np
import pandas as pd
import pytest
from hydra.utils import get_object

import lvm_lightning as lvm
from lvm_lightning.cli.hydra_app import build
from lvm_lightning.cli.prediction import predict
from lvm_lightning.core.training.storage import MODULES
from lvm_lightning.data.schema import COUNTS
from lvm_lightning.errors import InputError

PREDICTS = {"gp", "gp_classifier", "bayesian_linear", "knn"}
ALL = {"vae", "pca", "ppca", "fa", "amortized_ppca", "amortized_fa", "bayesian_pca", "kalman", "kde", *PREDICTS}
MIXTURES = {"dp_mixture", "finite_mixture"}
ALL |= MIXTURES
# Each role's value, the models that use it, and how its use shows.
ROLES = {
    "id": ("t", ALL, lambda s: "t" in s.schema.keys and "t" not in columns_of(s)),
    "label": ("site", ALL, lambda s: s.train.labels is not None and "site" not in columns_of(s)),
    "target": ("y", {*PREDICTS, "kalman"}, lambda s: s.schema.value_names[-1] == "y" and "a" in columns_of(s)),
    "noise_std": ("sd", {"gp"}, lambda s: s.schema.noise_std == "sd"),
    "time": ("t", ALL, lambda s: "t" in s.schema.keys and ("t" in columns_of(s)) == bool(s.schema.target)),
    "group": (
        "site",
        ALL,
        lambda s: (
            len(s.schema.timing.groups if s.schema.timing else {u for p in s.parts.values() for u in p.units}) == 2
        ),
    ),
    "time_step": (0.5, set(), None),
    "columns": (["a", "sd"], ALL, lambda s: "n" not in columns_of(s)),
    "drop": (["a"], ALL, lambda s: "a" not in columns_of(s)),
    "real": (["y"], ALL, lambda s: "y" in columns_of(s)),
    "count": (["n"], ALL - PREDICTS, lambda s: any(c.kind == "count" or c.support == COUNTS for c in s.schema.columns)),
    "positive": (["sd"], ALL - PREDICTS, lambda s: any(c.logged or c.kind == "positive" for c in s.schema.columns)),
    "ordinal": (["n"], {"vae", "fa", "amortized_fa", *MIXTURES}, lambda s: columns_of(s)["n"] == "ordinal"),
    "wild_cells": ("keep", ALL, lambda s: not s.schema.masks_wild_cells),
    "categorical": (["n"], {*PREDICTS, "vae", "fa", *MIXTURES}, lambda s: columns_of(s)["n"] == "categorical"),
    "date": (["day"], ALL, lambda s: columns_of(s)["day"] == "date"),
    "val_fraction": (0.25, ALL, lambda s: len(s.parts["val"]) == 10),
    "test_fraction": (0.25, ALL, lambda s: len(s.parts["test"]) == 10),
    "split_seed": (3, {"vae"}, lambda s: "val" in s.parts),
    "sheet": ("other", set(), None),
}


def columns_of(splits):
    inputs = splits.schema.timing.inputs if splits.schema.timing else ()
    return {column.name: column.kind for column in (*splits.schema.columns, *inputs)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    generator, t = np.random.default_rng(0), np.arange(40)
    frame = pd.DataFrame({"t": t, "day": pd.date_range("2020", periods=40), "site": np.repeat(["x", "y"], 20)})
    frame = frame.assign(a=generator.normal(size=40), sd=generator.uniform(1, 2, 40), n=t % 4, y=t % 3 // 2)
    frame.to_csv(path := tmp_path_factory.mktemp("roles") / "table.csv", index=False)
    return path


@pytest.mark.parametrize("name", sorted(ALL))
def test_each_role_is_used_or_refused(name, path, configure):
    settings = configure("train", f"model={name}", "data=table", f"data.path={path}")
    assert get_object(settings["model"]["_target_"]) is MODULES[name]
    needs = build("model", settings["model"]).needs
    base = {key: value for key, value in settings["data"].items() if key != "batch_size"}
    base |= {"target": "y"} if name in PREDICTS else {}
    assert not build("data", base, needs).warnings
    for role, (value, users, shows) in ROLES.items():
        if name in users:
            splits = build("data", base | {role: value}, needs)
            assert shows(splits) and not splits.warnings, role
        else:
            with pytest.raises(InputError, match=f"data.{role}"):
                build("data", base | {role: value}, needs)


def test_the_summary_and_the_report_give_what_was_chosen_and_found(path, run, configure, capsys):
    folder, _ = run("model=fa", "data=table", f"data.path={path}", "model.latent_dim=1")
    printed, page = capsys.readouterr().out, (folder / "report.html").read_text()
    assert "factors: 1\n" in printed and "Factors: 1." in page
    for choice in ("skipped: t (an id or a row number", "results are kept to the values that occur: n, y"):
        assert choice in printed and choice in page
    output = f"output={folder}/out.csv"
    with pytest.raises(InputError, match="steps applies only to task=forecast"):
        predict(
            **configure("predict", f"checkpoint={folder}/model.ckpt", "task=score", f"input={path}", output, "steps=3")
        )
    with pytest.raises(InputError, match="data.batch_size does not apply to kde"):
        run("model=kde", "data.batch_size=10")
    metrics = run("model=dp_mixture", "report=false")[1]
    assert f"clusters: {metrics['n_clusters']}\n" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "option"),
    [
        (lvm.BayesianLinearRegression(degree=3), "degree=3"),
        (lvm.BayesianLinearRegression("polynomial", centers=5), "centers=5"),
        (lvm.VAE(prior_components=4, max_epochs=1), "prior_components=4"),
        (lvm.DPMixture(alpha=2, alpha_rate=3), "alpha_rate=3.0"),
        (lvm.PPCA(1, lr=0.1), "lr=0.1"),
        (lvm.FactorAnalysis(1, inference="amortized", max_epochs=1, tol=0.1), "tol=0.1"),
        (lvm.StateSpaceModel(structure="local_level", harmonics=2, max_iter=3), "harmonics=2"),
        (lvm.BayesianPCA(noise="column", standardize=False), "standardize=False"),
        (lvm.StateSpaceModel(time_step=2), "time_step"),
    ],
)
def test_an_option_without_effect_is_refused_and_leaving_it_out_helps(model, option):
    x = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.raises(InputError, match=f"^{option} applies only .*leave (it|time_step) out"):
        model.fit(x[:, :2], x[:, 2])
    name = option.partition("=")[0]
    assert model.set_params(**{name: type(model)().get_params()[name]}).fit(x[:, :2], x[:, 2]).n_features_in_ == 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_max_iter_limits_the_epochs_of_amortized_inference():
    assert (
        lvm.PPCA(1, inference="amortized", max_iter=3).fit(np.random.default_rng(0).normal(size=(30, 3))).n_iter_ == 3
    )


def test_a_type_for_a_column_that_is_left_out_is_refused(path, run):
    with pytest.raises(InputError, match=r"'data.real=\[a\]' cannot be used: that column is in data.drop"):
        run("model=fa", "data=table", f"data.path={path}", "data.drop=a", "data.real=a")


def test_a_series_is_not_given_as_y_in_silence():
    x = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.warns(UserWarning, match="^y is not used"):  # a Pipeline passes it on, so it cannot be refused
        lvm.StateSpaceModel(structure="local_level", max_iter=3).fit(x[:, :2], x[:, 2])
