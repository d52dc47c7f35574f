"""The remedies of messages that an estimator gives, about its data, its options and its fit."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import scipy.sparse

from lvm_lightning import (
    GPLVM,
    PCA,
    PPCA,
    VAE,
    BayesianLinearRegression,
    BayesianPCA,
    DPMixture,
    FactorAnalysis,
    GPClassifier,
    GPRegressor,
    KNNClassifier,
    SequenceVAE,
    StateSpaceModel,
)

from .following import rows
from .samples import ANSWERS, COUNTS, IMAGES, INPUTS, KIND, MIXED, SERIES, TABLE, WIDE, N, Y, fit, use, with_cell

linear = partial(fit, BayesianLinearRegression, y=Y)
gp = partial(fit, GPRegressor, y=Y)
factors = partial(fit, FactorAnalysis)
kalman = partial(fit, StateSpaceModel, X=SERIES, time="t")

RANDOM = np.random.default_rng(1)
COUNT, SIZE = pd.Series(COUNTS[:, 0], name="y"), np.exp(Y / 3)
SIZES = pd.DataFrame({"y": SIZE, "z": np.exp(TABLE.c)})
DAYS = [f"{1 + j % 7}/{1 + j % 5}/2020" for j in range(N)]
FLAGS = pd.Series([1, np.nan] * (N // 2))
COPIES = {"X": pd.concat([TABLE, TABLE], ignore_index=True), "y": pd.concat([Y, Y], ignore_index=True)}
WAVE = {"X": np.linspace(0, 12, 60)[:, None], "y": np.sin(np.linspace(0, 12, 60)) + RANDOM.normal(0, 0.05, 60)}
MANY = {"X": RANDOM.normal(size=(120, 1)), "y": RANDOM.normal(size=120)}
RANK_ONE = pd.DataFrame(np.outer(TABLE.a, [1, 2, 3, 4]) + np.outer(TABLE.b, [1, -1, 1, -1]))
SHARP = pd.DataFrame((3 * RANDOM.normal(size=(80, 1)) + 0.1 * RANDOM.normal(size=(80, 8))).round().clip(-5, 5))
BLOBS = RANDOM.normal(size=(60, 2)) + 20 * (np.arange(60) % 3)[:, None]
STARS = TABLE.assign(k=[0, 1] * (N // 2), stars=[1, 2, 3] * (N // 3))
SHUFFLED = KIND.sample(frac=1, random_state=0)
SPARSE = scipy.sparse.csr_array(COUNTS)
SEQUENCES = RANDOM.normal(size=(3, 8, 2))
LONG = pd.DataFrame(SEQUENCES.reshape(-1, 2), columns=["a", "b"]).assign(series=np.repeat([0, 1, 2], 8))
AS_LONG_TABLE = fit(StateSpaceModel, LONG, group="series")
ONE_FACTOR = {"f": list("abcd")}
DATED = TABLE.assign(day=pd.date_range("2020", periods=N))
SATURDAY = pd.DataFrame({"t": pd.to_datetime(["2024-01-05", "2024-01-06", "2024-01-08"]), "y": [1.0, 2.0, 1.5]})


@rows(
    (fit(PCA, TABLE.assign(id=range(N))), r"a row number; (column_types=.*\}) models it", r"\1"),
    (fit(PCA, DATED), r"dates; (column_types=.*\}) models them", r"\1"),
    (fit(VAE, TABLE.assign(e=[1, "x"] * (N // 2))), r"(column_types=.*\}) makes them categories", r"\1"),
    (
        fit(PCA, TABLE.assign(day=DAYS), column_types={"day": "date"}),
        "convert it with pandas.to_datetime",
        {"X": TABLE.assign(day=pd.to_datetime(DAYS, dayfirst=True))},
    ),
    (factors(MIXED), "numbers only unless they are declared ordinal", {"column_types": {"kind": ["low", "high"]}}),
    (fit(DPMixture, MIXED, categories=False), "numbers only unless (categories=true)", r"\1"),
    (factors(MIXED, column_types={"kind": "ordinal"}), r"as in (column_types=.*\})", r"\1"),
    (factors(WIDE, column_types={"a": "ordinal"}), "leave it as a number", "-column_types"),
    (
        fit(PCA, with_cell(TABLE, "a", np.inf)),
        "Correct it, or replace it by NaN",
        {"X": TABLE},
        {"X": with_cell(TABLE, "a", np.nan)},
    ),
    (fit(PCA, with_cell(TABLE, "a", 99999)), "(wild_cells=keep) fits them as they are", r"\1"),
    (fit(PPCA, np.exp(3 * WIDE)), "The type '(real)' overrules that", r"column_types=\1"),
    (fit(PCA, TABLE.corr()), "give all columns the type (real)", r"column_types=\1"),
    (fit(PPCA, TABLE.assign(a=SIZE), column_types={"a": "positive"}, standardize=False), r"set (\S+)\.", r"\1"),
    (fit(PCA, pd.concat([TABLE, TABLE.a], axis=1)), r"Rename them\.", {"X": TABLE.assign(e=TABLE.a)}),
    (fit(PCA, IMAGES, column_types="real"), "(column_types) applies only to a table.*; leave it out", r"-\1"),
    (
        fit(PCA, np.tile(IMAGES, (1, 3, 2, 2)).transpose(0, 2, 3, 1)),
        r"with X.transpose\(0, 3, 1, 2\)",
        {"X": np.tile(IMAGES, (1, 3, 2, 2))},
    ),
    (
        fit(PCA, SEQUENCES),
        r"give X\[:, None\].* give them to SequenceVAE",
        {"X": SEQUENCES[:, None]},
        fit(SequenceVAE, SEQUENCES, max_epochs=1),
    ),
    (fit(PCA, TABLE.a.to_numpy()), r"using array.reshape\(-1, 1\)", {"X": TABLE.a.to_numpy().reshape(-1, 1)}),
    (use("of_images", "impute", X=IMAGES, draws=2), "(draws) needs a table, .*; leave it out", r"-\1"),
    (use("ppca", "transform", X=with_cell(TABLE, "a", "x")), "is no number; correct it", {"X": TABLE}),
    (
        use("dated", "transform", X=TABLE.assign(day="soon")),
        "dates as (2024-01-31)",
        {"X": TABLE.assign(day="2024-01-31")},
    ),
    (
        use("mixture", "predict", X=with_cell(STARS, "k", 900)),
        r"Correct it, or fit with column_types=\{'k': 'real'\}",
        {"X": STARS},
        lambda: fit(DPMixture, STARS, column_types={"k": "real"})().predict(with_cell(STARS, "k", 900)),
    ),
    (use("pca", "transform", X=TABLE, return_std=True), "use PPCA", use("ppca", "transform", X=TABLE, return_std=True)),
    (use("ppca", "impute", X=TABLE, random_state=1), "(random_state) applies only beside draws; leave it out", r"-\1"),
    (use("ppca", "impute", X=TABLE, return_std=True, draws=2), r"Ask for (\w+) or for (\w+),", r"-\1", r"-\2"),
)
def test_tables(follow, row):
    follow(row)


@rows(
    (fit(PPCA, n_components=9), r"(n_components)=9 is more .* set it to (\d+) or less", r"\1=\2"),
    (fit(PCA, n_components=9), r"(n_components)=9 is more .* set it to (\d+) or", r"\1=\2"),
    (fit(PPCA, RANK_ONE, n_components=2, max_iter=50), "likelihood is arbitrary; lower (n_components)", r"\1=1"),
    (fit(PPCA, with_cell(TABLE, "a", np.nan), n_components=1), "did not converge; raise (max_iter)", r"\1=500"),
    (fit(PPCA, inference="quick"), r"it should be ('exact') or", r"inference=\1"),
    (fit(PPCA, lr=0.1), r"(lr)=0.1 applies only to (inference=\S+); leave it out", r"-\1"),
    (
        fit(BayesianPCA, WIDE.assign(g=WIDE.a + 0.1 * WIDE.b), n_components=1, max_iter=30),
        "raise (n_components)",
        r"\1=6",
    ),
    (factors(n_components=3), "would fit as well; lower (n_components)", r"\1=1"),
    (factors(WIDE.assign(g=WIDE.a + WIDE.b), n_components=1), "leave one of them out", {"X": WIDE}),
    (factors(pattern=ONE_FACTOR, rotation="varimax"), r"leave (rotation) out", r"-\1"),
    (factors(pattern=ONE_FACTOR, n_components=2), r"leave (n_components) out", r"-\1"),
    (
        fit(FactorAnalysis, pattern=ONE_FACTOR, inference="amortized"),
        "needs inference='exact'; leave one of them out",
        "-pattern",
        "-inference -max_epochs",
    ),
    (
        factors(ANSWERS, pattern=ONE_FACTOR, column_types={"a": "categorical"}),
        "declare them ordinal, or leave them out",
        {"column_types": {"a": "ordinal"}},
        {"pattern": {"f": list("bcd")}, "column_types": None},
    ),
    (factors(pattern={"f": list("aabcd")}), "name each once", {"pattern": ONE_FACTOR}),
    (factors(pattern={"f": list("abc"), "g": ["d"]}), "give it more", {"pattern": {"f": list("ab"), "g": list("cd")}}),
    (factors(pattern={"f": list("ab")}), "add columns, or free fewer", {"pattern": ONE_FACTOR}),
    (
        factors(WIDE, pattern={"f": list("abcdef"), "g": list("abcdef")}),
        "give each of them columns that it alone has",
        {"pattern": {"f": list("abc"), "g": list("def")}},
    ),
    (
        factors(WIDE, pattern={"f": list("ad"), "g": list("be"), "h": list("cf")}, max_iter=300),
        "merge some",
        {"pattern": {"f": list("abcdef")}},
    ),
    (factors(orthogonal=True), "(orthogonal) applies only beside a pattern; leave it out", r"-\1"),
    (factors(WIDE, pattern={"f": list("abcdef"), "g": list("abc")}), "set orthogonal=true", "orthogonal=True"),
    (fit(DPMixture, BLOBS, n_components=2, max_iter=30), "are in use; raise (n_components)", r"\1=6"),
    (fit(GPLVM, kernel="rbf + white", inducing=4), "leave white out of the kernel", "kernel=rbf"),
    (
        factors(SHARP, n_components=1, column_types="ordinal", max_iter=20),
        r"in Python is (\S+), has no grid",
        fit(FactorAnalysis, SHARP, n_components=1, column_types="ordinal", inference="amortized"),
    ),
)
def test_models_of_a_table(follow, row):
    follow(row)


@rows(
    (linear(y=Y[:5]), "give one target for each row", {"y": Y}),
    (linear(TABLE.assign(z=Y), y=Y.rename("z")), "drop that column", {"X": TABLE}),
    (linear(IMAGES, y=Y[:12]), "flatten", {"X": IMAGES.reshape(12, -1)}),
    (linear(column_types={"a": "count"}, X=TABLE.assign(a=COUNT)), "or a class; leave it out", "-column_types"),
    (linear(column_types={"y": "categorical"}), "a regression's target; leave it out", "-column_types"),
    (linear(features="polynomial", degree=20), "lower (degree)", r"\1=2"),
    (
        linear(RANDOM.normal(size=(N, 5100))),
        "use gp with kernel=linear",
        gp(RANDOM.normal(size=(N, 5100)), kernel="linear"),
    ),
    (linear(**COPIES), "if they are not separate measurements, remove them", {"X": TABLE, "y": Y}),
    (fit(KNNClassifier, y=KIND, k=99), "lower it", "k=3"),
    (fit(KNNClassifier, MANY["X"], y=np.arange(120)), "use a regression model", linear(MANY["X"], y=np.arange(120))),
    (gp(noise_std=[0.1, 0.2]), "give one number, or one for each row", {"noise_std": 0.1}, {"noise_std": [0.1] * N}),
    (
        gp(y=SIZES, column_types={"y": "positive"}),
        "call all of them positive, or none",
        "-column_types",
        {"column_types": dict.fromkeys(SIZES, "positive")},
    ),
    (
        gp(y=SIZE, column_types={"y": "positive"}, likelihood="student_t"),
        "needs the Gaussian likelihood .*; leave one of them out",
        "-column_types",
        "-likelihood",
    ),
    (
        gp(y=COUNT + 1, likelihood="poisson", column_types={"y": "positive"}),
        "target has; leave it out",
        "-column_types",
    ),
    (gp(y=COUNT + 1, likelihood="poisson", target_transform="log"), "choose one", "-likelihood", "-target_transform"),
    (gp(y=COUNT, likelihood="poisson", noise_variance=1.0), "has no (noise_variance); leave it out", r"-\1"),
    (gp(network=[2], hyperparameters="mode"), "(hyperparameters)=mode does not .*; leave it out", r"-\1"),
    (gp(network=[2], mean="linear"), "add linear to the kernel instead", gp(network=[2], kernel="matern52 + linear")),
    (gp(y=SIZES, likelihood="student_t"), "fit each on its own", {"y": SIZES.z}),
    (gp(y=SIZE, target_transform="log", noise_std=0.1), "(noise_std) is for one target .*; leave it out", r"-\1"),
    (gp(y=SIZES.assign(z=1.0)), "would flatten the others; leave it out", {"y": SIZE}),
    (gp(kernel="rbf + white", inducing=4), "kernel white; leave it out", "kernel=rbf"),
    (gp(kernel="rbf(columns=[a, a])"), "name each once", "kernel='rbf(columns=[a])'"),
    (gp(kernel="rbf(columns=[e])"), r"the inputs are '?(\w+)", r"kernel='rbf(columns=[\1])'"),
    (gp(kernel="rbf(lengthscale=[1, 2])"), "give one, or 4", "kernel='rbf(lengthscale=[1, 2, 3, 4])'"),
    (gp(kernel="rbf - linear"), r"with options such as (rbf\(.*\))", r"kernel='\1'"),
    (gp(TABLE.rename(columns={"a": "a b"}), kernel="rbf +"), r"write it like (.*)\.", r'kernel="\1"'),
    (
        gp(kernel="rbf(lengthscale=-1)"),
        r"about\(start\) or lognormal\(median, sd\)",
        "kernel='rbf(lengthscale=about(1))'",
        "kernel='rbf(lengthscale=lognormal(1, 1))'",
    ),
    (gp(kernel="rbf(ard=2)"), "ard is true or (false)", r"kernel='rbf(ard=\1)'"),
    (gp(TABLE[:9], y=Y[:9], network=[2]), "needs 10 rows or more", {"X": TABLE[:10], "y": Y[:10]}),
    (gp(noise_std=-1), "must be a number, 0 or more", "noise_std=0"),
    (gp(kernel="smooth"), r"there is no kernel \S+ only (\w+)", r"kernel=\1"),
    (gp(kernel="rbf(width=2)"), r"has no option \S+ only (\w+)", r"kernel='rbf(\1=2)'"),
    (
        gp(TABLE.rename(columns={"a": "a-b"}), kernel="rbf(columns=[a-b])"),
        "put a name with unusual characters in quotes",
        {"kernel": "rbf(columns=['a-b'])"},
    ),
    (gp(**WAVE, inducing=6, max_iter=20), r"Try (inducing=\d+)", r"\1"),
    (
        gp(TABLE[:9], y=Y[:9], ard=False, max_iter=20),
        r"Give more rows, or fit with (hyperparameters=\w+)",
        {"X": TABLE, "y": Y},
        r"\1",
    ),
    (gp(**COPIES), "separate measurements, give (noise_variance)", r"\1=0.5"),
    (gp(kernel="linear", noise_variance=0.0), "let (noise_variance) be learned", r"-\1"),
    (use("gp", "predict", X=TABLE, return_std=True, return_cov=True), r"Ask for (\w+) or for (\w+),", r"-\1", r"-\2"),
    (use("gp", "log_likelihood", X=TABLE, y=Y, noise_std=0.1), "only if, it was given to fit", "-noise_std"),
    (use("sparse_gp", "leave_one_out"), "score held-out rows", use("sparse_gp", "log_likelihood", X=TABLE, y=Y)),
    (use("knn", "predict", X=IMAGES[..., :2, :2]), "flatten images first", {"X": IMAGES[..., :2, :2].reshape(12, 4)}),
    (fit(GPClassifier, IMAGES, y=KIND[:12]), "flatten", {"X": IMAGES.reshape(12, -1)}),
)
def test_models_that_predict(follow, row):
    follow(row)


@rows(
    (fit(VAE, likelihood="censored"), r"takes images, and the data is a table; use (likelihood=auto)", r"\1"),
    (fit(VAE, IMAGES, likelihood="poisson"), r"the data is images; use (likelihood=auto)", r"\1"),
    (fit(VAE, MIXED, likelihood="bernoulli"), r"cannot model the column 'kind'; use (likelihood=auto)", r"\1"),
    (
        fit(VAE, IMAGES.astype(float), likelihood="bernoulli"),
        r"dividing 0 to 255 by 255, or use (likelihood=gaussian)",
        {"X": IMAGES / 255},
        r"\1",
    ),
    (fit(VAE, COUNTS / 2, likelihood="poisson"), r"is no count \(0, 1, 2, ...\); correct it", {"X": COUNTS}),
    (fit(VAE, network="conv"), r"use (network=mlp)", r"\1"),
    (fit(VAE, SPARSE), r"needs (likelihood=)('\w+') or ('\w+'); else give X.toarray", r"\1\2", r"\1\3", {"X": COUNTS}),
    (fit(VAE, SPARSE, likelihood="poisson", column_types="real"), "holds counts; leave it out", "-column_types"),
    (fit(VAE, lr=100, max_epochs=2), r"too high: try (lr=\S+)\.", r"\1"),
    (
        fit(VAE, condition={"u": [1, 2], "v": KIND}),
        "must have one value, or one for each row",
        {"condition": {"v": KIND}},
    ),
    (fit(VAE, condition="kind"), "a column's name, or a value for each row", "condition=a", {"condition": KIND}),
    (fit(VAE, condition=KIND[:5]), "give one value, or one for each of the 24 rows", {"condition": KIND}),
    (
        fit(VAE, with_cell(MIXED, "kind", None), condition="kind"),
        "Fill it in, perhaps as a category of its own, or leave those rows out",
        {"X": with_cell(MIXED, "kind", "unknown")},
        {"X": MIXED.drop(5)},
    ),
    (
        fit(VAE, condition=SHUFFLED),
        r"give condition.loc\[X.index\] .* or condition.to_numpy\(\)",
        {"condition": SHUFFLED.loc[TABLE.index]},
        {"condition": SHUFFLED.to_numpy()},
    ),
    (use("vae", "sample", condition="low"), "leave (condition) out", r"-\1"),
    (use("vae", "sample", cluster=0), "leave (cluster) out", r"-\1"),
    (use("conditional", "sample"), "give (condition=)", r"\1low"),
    (
        use("twice_conditional", "sample", condition="low"),
        "give a dictionary or a data frame",
        {"condition": {"kind": "low", "d": 0.5}},
        {"condition": MIXED[["kind", "d"]][:1]},
    ),
)
def test_autoencoders(follow, row):
    follow(row)


@rows(
    (fit(StateSpaceModel, SEQUENCES), "as one long table, and name their `group`", AS_LONG_TABLE),
    (kalman(y=INPUTS), r"call fit\(y, inputs=X\)", kalman(inputs=INPUTS)),
    (fit(StateSpaceModel, SERIES, time_step=1), "name that, or leave (time_step) out", "time=t", r"-\1"),
    (kalman(X=SERIES.assign(b=TABLE.b), inputs=INPUTS), "keep it in one of them", {"X": SERIES}, "-inputs"),
    (kalman(inputs=INPUTS.assign(c=1)), "it is constant. Leave it out", {"inputs": INPUTS}),
    (kalman(inputs=INPUTS.assign(c=2 * INPUTS.b)), "could take its place. Leave it out", {"inputs": INPUTS}),
    (
        kalman(inputs=INPUTS.assign(e=FLAGS)),
        "fill them in; else leave the column out",
        {"inputs": INPUTS.assign(e=FLAGS.fillna(0))},
        {"inputs": INPUTS},
    ),
    (kalman(inputs=INPUTS[:5]), "give one row for each of X's", {"inputs": INPUTS}),
    (
        kalman(X=SERIES[::-1], inputs=INPUTS.sample(frac=1, random_state=0)),
        r"inputs.loc\[X.index\]",
        {"inputs": INPUTS.loc[SERIES[::-1].index]},
    ),
    (kalman(X=with_cell(SERIES, "t", 6.5)), r"or set (time_step), or leave (time) out", r"\1=0.5", r"-\2"),
    (kalman(n_components=1), r"(n_components) does not .*; leave it out, or use (\w+)\.", r"-\1", r"structure=\2"),
    (
        kalman(structure="drift", n_components=1),
        r"structure=drift; leave it out, or use (\w+)\.",
        "-n_components",
        r"structure=\1",
    ),
    (
        kalman(structure="drift", observation_covariance=[[1.0]]),
        r"leave it out, or use (\w+), (\w+) or (\w+)",
        "-observation_covariance",
        r"structure=\1",
        r"structure=\2",
        r"structure=\3",
    ),
    (
        kalman(structure="dynamic_factor", season=4),
        r"(season) does not apply .*; leave it out, or use (\w+) or (\w+)",
        r"-\1",
        r"structure=\2",
        r"structure=\3",
    ),
    (
        kalman(structure="auto", n_components=1, season=4),
        r"(season) does not apply .*; leave it out, or leave out n_components and use local_level or",
        r"-\1",
        kalman(structure="local_level", season=4),
    ),
    (
        kalman(X=SERIES.assign(y=SERIES.t % 2 + TABLE.a / 99), season=5),
        "The default structure may do better",
        kalman(X=SERIES.assign(y=SERIES.t % 2 + TABLE.a / 99), structure="auto"),
    ),
    (kalman(structure="dynamic_factor", n_components=1, offset=[1, 2]), r"column\(s\) need \(1,\)", "offset=[1]"),
    (kalman(observation_covariance=[[-1.0]]), "without a negative eigenvalue", "observation_covariance=[[1.0]]"),
    (kalman(inputs=with_cell(INPUTS, "b", 99999)), "fitted as missing; (wild_cells=keep) fits them", r"\1"),
    (kalman(harmonics=1), "(harmonics)=1 applies only with a season; leave it out", r"-\1", "season=4"),
    (
        kalman(X=SERIES.assign(y=SERIES.y[SERIES.t % 4 > 0]), season=4),
        "or lower (harmonics)",
        r"\1=1",
    ),
    (
        kalman(structure="dynamic_factor", transition_matrix=[[1, 0], [1]]),
        r"differ in length; make it \(2, 2\)",
        {"transition_matrix": np.eye(2) / 2},
    ),
    (use("level", "forecast", steps=1, inputs=INPUTS[:1]), "fitted without (inputs); leave them out", r"-\1"),
    (
        use("level", "filter", X=SERIES, return_std=True, return_cov=True),
        r"Ask for (\w+) or for (\w+),",
        r"-\1",
        r"-\2",
    ),
    (use("driven", "forecast", steps=1), "give them as inputs=", {"inputs": INPUTS[:1]}),
    (use("driven", "smooth", X=SERIES), "give their values for X's rows as inputs=", {"inputs": INPUTS}),
    (
        use("logged", "score", X=pd.DataFrame({"y": [1.0, 0.0, 2.0]})),
        "has no logarithm; it must be a number above 0",
        {"X": pd.DataFrame({"y": [1.0, 0.5, 2.0]})},
    ),
    (
        use("weekdays", "score", X=SATURDAY),
        "remove the row, or fit again with a time_step",
        {"X": SATURDAY.drop(1)},
        lambda: kalman(X=SERIES.assign(t=pd.bdate_range("2024", periods=N)), time_step=1)().score(SATURDAY),
    ),
)
def test_series(follow, row):
    follow(row)


@rows(
    (fit(DPMixture, RANDOM.normal(size=(4, 500)), covariance="full"), "use (covariance=factor)", r"\1"),
    (use("gp", "predict", X=np.zeros((4000, 4)), return_cov=True), "ask for fewer at once", {"X": TABLE}),
    (use("gp", "sample_y", X=TABLE, n_samples=10**7), "draw fewer at a time", "n_samples=2"),
    (fit(GPLVM, inducing=1000, X=RANDOM.normal(size=(1000, 2))), "lower (inducing), or use vae", r"\1=2"),
    (
        fit(
            StateSpaceModel,
            RANDOM.normal(size=(N, 700)),
            structure="dynamic_factor",
            n_components=1,
            noise="full",
            max_iter=2,
        ),
        "learn it with (noise=diagonal)",
        r"\1",
    ),
    (kalman(season=200, harmonics=99), "states would need .*; use fewer of either", "season=4, harmonics=2"),
    (fit(VAE, hidden=[4000, 4000]), "(hidden)=.* lower the largest of these", r"\1=[4]"),
)
def test_too_little_memory(follow, row, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**26))
    follow(row)
