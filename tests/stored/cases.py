"""Stored models beyond the plain one of each kind: every type of column, prior, network, rotation and clock."""

from pathlib import Path

import numpy as np
import pandas as pd

import lvm_lightning as lvm

HERE = Path(__file__).parent
MIXED = pd.read_csv(HERE / "mixed.csv", parse_dates=["day", "month"])
ROWS = pd.read_csv(HERE / "rows.csv")
PIXELS = np.load(HERE / "pixels.npy")  # (40, 3, 16, 16), 8 bits

SMALL = {"hidden": [4], "max_epochs": 2, "eval_samples": 8}
LEARNED = SMALL | {"prior_components": 3}
TYPES = {"visits": "count", "day": "date"}
TABLE = MIXED[["length", "mass", "site", "ringed", "visits", "day", "planet"]]
INPUTS, GREY = MIXED[["length", "site", "day"]].fillna({"length": 40, "site": "north"}), PIXELS[:, :1, :8, :8]
GAPPY, BRIEF = MIXED[["length", "site", "day"]], {"restarts": 0, "max_iter": 10}
SURVEY, GRADED = ROWS.assign(**(ROWS[[*"abcd"]] / 2).round().clip(4, 6)), dict.fromkeys("abcd", "ordinal")
WHOLE, COUNTED = ROWS.assign(**ROWS[[*"ab"]].abs().round()), dict.fromkeys("ab", "count")
WILD = ROWS.assign(a=ROWS["a"].mask(ROWS.index == 20, 9999))
WEEKDAYS = pd.DataFrame({"mass": MIXED["mass"].to_numpy()}, pd.bdate_range("2024-01-01", periods=len(MIXED)))
GROWING = MIXED[["month"]].assign(sales=np.exp(MIXED["sales"].interpolate() / 3))
AS_IT_COMES = pd.read_csv(HERE / "as_it_comes.csv")  # with an id, a size, a rating, a wild cell and copies

# The estimator, X, and y for one that predicts, or a series' inputs.
CASES = {
    "vae-columns": (lvm.VAE(2, column_types=TYPES, **SMALL), TABLE),
    "vae-mixture-prior": (lvm.VAE(2, prior="mixture", variance="decoder", column_types=TYPES, **LEARNED), TABLE),
    "vae-vamp-prior": (lvm.VAE(2, prior="vamp", activation="tanh", column_types=TYPES, **LEARNED), TABLE),
    "vae-wild-cell": (lvm.VAE(2, **SMALL), WILD),
    "vae-censored-images": (lvm.VAE(2, **SMALL), GREY),
    "vae-gaussian-images": (lvm.VAE(2, likelihood="gaussian", **SMALL), GREY),
    "vae-float-images": (lvm.VAE(2, **SMALL), GREY.astype(np.float32)),
    "vae-bernoulli-images": (lvm.VAE(2, likelihood="bernoulli", prior="vamp", **LEARNED), PIXELS[:, :1]),
    "vae-conv-discretized": (lvm.VAE(2, network="conv", **SMALL), PIXELS),
    "vae-conditional-clusters": (
        lvm.VAE(2, prior="stick_breaking", column_types=TYPES, **LEARNED),
        TABLE.fillna({"site": "north"}),
    ),
    "vae-negative-binomial": (lvm.VAE(2, likelihood="negative_binomial", **SMALL), ROWS.abs().round()),
    "vae-poisson": (lvm.VAE(2, likelihood="poisson", **SMALL), ROWS.abs().round()),
    "ppca-images": (lvm.PPCA(2), GREY),
    "pca-standardized": (lvm.PCA(2, standardize=True), ROWS.assign(constant=1.0)),
    "fa-pattern": (lvm.FactorAnalysis(pattern={"first": [*"abc"], "second": [*"def"]}, max_iter=20), ROWS),
    "fa-ordinal": (lvm.FactorAnalysis(2, rotation="oblimin_kaiser", column_types=GRADED, max_iter=20), SURVEY),
    "amortized_fa-ordinal": (lvm.FactorAnalysis(4, inference="amortized", column_types=GRADED, max_epochs=2), SURVEY),
    "vae-ordinal": (lvm.VAE(2, column_types=GRADED, **SMALL), SURVEY),
    "ppca-positive": (
        lvm.PPCA(1, standardize=True, column_types={"mass": "positive"}),
        MIXED[["length", "mass", "visits"]],
    ),
    "dp_mixture-categories": (lvm.DPMixture(4, categories=True, column_types=TYPES), TABLE),
    "finite_mixture-classes": (lvm.FiniteMixture(2, column_types="ordinal"), SURVEY[[*"abcd"]]),
    "ppca-as-it-comes": (lvm.PPCA(), AS_IT_COMES),
    "vae-as-it-comes": (lvm.VAE(2, **SMALL), AS_IT_COMES),
    "dp_mixture-as-it-comes": (lvm.DPMixture(4), AS_IT_COMES),
    "bayesian_linear-as-it-comes": (lvm.BayesianLinearRegression(), AS_IT_COMES[["id", "a", "b"]], AS_IT_COMES["size"]),
    "fa-promax": (lvm.FactorAnalysis(2, rotation="promax"), ROWS),
    "fa-oblimin": (lvm.FactorAnalysis(2, rotation="oblimin"), ROWS.dropna()),
    "fa-varimax": (lvm.FactorAnalysis(2, rotation="varimax"), ROWS),
    "bayesian_pca-column-noise": (lvm.BayesianPCA(noise="column"), ROWS),
    "bayesian_pca-views": (lvm.BayesianPCA(views={"first": "[abc]", "rest": "[def]"}), ROWS),
    "bayesian_pca-count-view": (
        lvm.BayesianPCA(views={"counts": "[ab]", "rest": "[c-f]"}, column_types=COUNTED),
        WHOLE,
    ),
    "fa-mixed-columns": (lvm.FactorAnalysis(1, column_types=TYPES | {"site": "categorical"}, max_iter=9), TABLE),
    "fa-bifactor-ordinal": (
        lvm.FactorAnalysis(
            pattern={"g": [*"abcdef"], "own": [*"abc"]}, orthogonal=True, column_types=GRADED, max_iter=9
        ),
        SURVEY,
    ),
    "dp_mixture-factors": (lvm.DPMixture(3, covariance="factor"), ROWS),
    "sequence_vae-gp": (
        lvm.SequenceVAE(2, dynamics="gp", window=16, time="month", **SMALL),
        MIXED[["month", "sales", "mass"]],
    ),
    "kalman-partly-held": (lvm.StateSpaceModel(1, observation_matrix=[[1.0], [np.nan]]), MIXED[["length", "mass"]]),
    "gp-composed": (
        lvm.GPRegressor("rbf(columns=[length, site]) + periodic(period=21, columns=[day]) * rq + linear", restarts=0),
        INPUTS,
        MIXED["mass"],
    ),
    "vae-flow-prior": (lvm.VAE(2, prior="flow", total_correlation=3, **SMALL), ROWS),
    "vae-extended": (lvm.VAE(2, prior="conditional", **SMALL), MIXED[["length", "mass", "site"]].dropna()),
    "vae-calibrated": (lvm.VAE(2, **SMALL), pd.concat([ROWS, ROWS + 1]).reset_index(drop=True)),
    "fa-negative-binomial": (lvm.FactorAnalysis(1, likelihood="negative_binomial", max_iter=9), ROWS.abs().round()),
    "gp-ordinal": (lvm.GPRegressor(likelihood="ordinal", inducing=8, **BRIEF), INPUTS, SURVEY["a"]),
    "gp-zero-mean": (lvm.GPRegressor("matern32 + white", mean="zero", restarts=0), INPUTS, MIXED["mass"]),
    "gp-linear-mean": (lvm.GPRegressor("matern12", mean="linear", restarts=0), INPUTS, MIXED["mass"]),
    "gp-repeated-rows": (lvm.GPRegressor(restarts=0), pd.concat([INPUTS] * 2), pd.concat([MIXED["mass"]] * 2)),
    "gp-inducing-log": (lvm.GPRegressor(inducing=8, target_transform="log", **BRIEF), GAPPY, MIXED["mass"]),
    "gp-student-t": (lvm.GPRegressor(likelihood="student_t", **BRIEF), GAPPY, MIXED["mass"]),
    "gp-poisson": (lvm.GPRegressor(likelihood="poisson", inducing=8, **BRIEF), GAPPY, MIXED["visits"]),
    "gp-negative-binomial": (lvm.GPRegressor(likelihood="negative_binomial", **BRIEF), INPUTS, MIXED["visits"]),
    "gp-two-targets": (lvm.GPRegressor(**BRIEF), MIXED[["site", "day"]], MIXED[["length", "mass"]]),
    "gp-network": (lvm.GPRegressor(network=[4, 2], max_iter=2), GAPPY, MIXED["mass"]),
    "gp-network-images": (lvm.GPRegressor(network=[2], inducing=8, max_iter=2), GREY, ROWS["a"][:40]),
    "gp_classifier-inducing": (lvm.GPClassifier(inducing=8, **BRIEF), MIXED[["length", "day"]], MIXED["site"]),
    "gplvm-matern": (lvm.GPLVM(2, kernel="matern52", inducing=6, standardize=True, max_iter=30), ROWS),
    "knn-gaps": (lvm.KNNClassifier(3), MIXED[["length", "day"]], MIXED["site"]),
    "bayesian_linear-log-gaps": (lvm.BayesianLinearRegression(target_transform="log"), GAPPY, MIXED["mass"]),
    "gp_classifier-three-classes": (lvm.GPClassifier(restarts=0), MIXED[["visits", "day"]], MIXED["site"]),
    "knn-three-classes": (lvm.KNNClassifier(), MIXED[["visits", "day"]], MIXED["site"]),
    "knn-wild-cell": (lvm.KNNClassifier(3), WILD.fillna(10), MIXED["site"]),
    "bayesian_linear-categories": (lvm.BayesianLinearRegression(), INPUTS, MIXED["mass"]),
    "bayesian_linear-polynomial": (lvm.BayesianLinearRegression("polynomial"), INPUTS, MIXED["mass"]),
    "bayesian_linear-radial": (lvm.BayesianLinearRegression("radial", centers=5), INPUTS, MIXED["mass"]),
    "dp_mixture-diagonal": (lvm.DPMixture(covariance="diagonal", alpha=2), ROWS),
    "finite_mixture-full": (lvm.FiniteMixture(2), ROWS),
    "kde-wild-cell": (lvm.KernelDensity("scott"), WILD),
    "kalman-season": (lvm.StateSpaceModel(structure="local_trend", season=12, time="month"), MIXED[["month", "sales"]]),
    "kalman-groups": (
        lvm.StateSpaceModel(structure="local_level", noise="full", group="ringed"),
        MIXED[["ringed", "length", "mass"]],
    ),
    "kalman-weekdays": (lvm.StateSpaceModel(structure="local_level"), WEEKDAYS),
    "kalman-auto": (lvm.StateSpaceModel(structure="auto", time="month"), GROWING),
    "kalman-columns": (lvm.StateSpaceModel(season=4), MIXED[["length", "mass"]]),
    "kalman-inputs": (lvm.StateSpaceModel(structure="local_level"), MIXED[["mass"]], INPUTS[["length", "site"]]),
}


def fitted(name):
    model, *data = CASES[name]
    if name == "vae-extended":
        known = data[0][data[0]["site"] != "north"]
        return model.set_params(random_state=0).fit(known, condition="site").extend(data[0])
    if name == "kalman-inputs":
        return model.fit(data[0], inputs=data[1])
    return model.set_params(random_state=0).fit(*data, **{"condition": "site"} if "conditional" in name else {})


def answers(model, name):
    """Arrays of numbers, and of text for what is no number."""
    x, found, future = CASES[name][1][:6], {}, {}
    if name in ("kalman-season", "kalman-auto"):  # six steps cannot locate thirteen diffuse states
        x = CASES[name][1]
    if name == "kalman-inputs":
        x, future = x.join(CASES[name][2]), {"inputs": CASES[name][2][:6]}
    for verb in ("score_samples", "transform", "predict", "predict_proba"):
        if hasattr(model, verb):
            found[verb] = getattr(model, verb)(x)
    if hasattr(model, "impute") and isinstance(x, pd.DataFrame):
        filled, spread = model.impute(x, return_std=True)
        found |= {"impute": filled.select_dtypes("number"), "impute_spread": spread.fillna(0)}
        found["impute_text"] = filled.select_dtypes(exclude="number").astype(str)
    if hasattr(model, "inverse_transform") and not isinstance(x, pd.DataFrame):
        found["inverse_transform"] = model.inverse_transform(np.ones((1, 2))).ravel()[:20]
    if hasattr(model, "log_marginal_likelihood_") and not hasattr(model, "classes_"):
        found["predict_std"] = model.predict(x, return_std=True)[1]
    if hasattr(model, "forecast"):
        found["forecast"], found["forecast_std"] = mean, _ = model.forecast(6, return_std=True, **future)
        found["forecast_times"] = [str(time) for time in mean.index]
    for attribute in (
        "loadings_",
        "factor_correlation_",
        "coef_",
        "coef_covariance_",
        "weights_",
        "bandwidth_",
        "components_std_",
    ):
        if np.size(getattr(model, attribute, ())):
            found[attribute] = getattr(model, attribute)
    return {key: np.asarray(values).tolist() for key, values in found.items()}
