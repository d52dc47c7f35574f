"""The steps that bring an older checkpoint to the current format, between reading it and building its module.

A change to what is stored, such as a renamed buffer or a new field of the schema, adds a step here. A step sees only
tensors and plain values, never today's classes, so it stays as it was written.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def _from_version_1(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 2 knows wild cells, the range of pixels, calendars and regressors. An older model has none of them."""
    schema = described["schema"]
    schema["pixel_range"] = (0.0, 1.0)
    for column in schema["columns"]:
        column["bulk"] = None
    if schema["timing"] is not None:
        schema["timing"]["inputs"], schema["timing"]["clock"]["slots"] = (), ()
    if described["model"] == "bayesian_linear":
        weights["center_variance"] = torch.zeros((), dtype=torch.float64)
    if described["model"] == "kalman":
        width = len(schema["columns"])
        shapes: dict[str, tuple[int, ...]] = {"system.choice": (0,), "coding.center": (0,), "coding.scale": (0,)}
        shapes |= {"coding.coefficient_mean": (width, 0), "coding.coefficient_root": (width, 0, 0)}
        weights |= {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        weights["coding.logged"] = torch.zeros(width, dtype=torch.bool)
        weights["system.end_mean"] = weights["system.end_mean"][..., None]
    if described["model"] == "gp":
        weights["process.kept_row"] = torch.arange(len(weights["process.y"]))


def _from_version_2(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 3 renames some buffers and fields, and stores a mixture's moves as records and not as text."""
    for old in weights.keys() & {"weight_root", "coding.coefficient_root"}:
        weights[old.replace("_root", "_cov_sqrt")] = weights.pop(old)
    resume = described.get("resume", {})
    if "crawls" in resume:
        resume["uses_lbfgs"] = resume.pop("crawls")
    if search := resume.get("search"):
        texts = search["on_trial"], *search["failed"]
        moves = [dict(zip(("kind", "clusters"), text.split(" ", 1), strict=True)) if text else None for text in texts]
        search["on_trial"], *search["failed"] = moves
        search["costly_passes"], search["learns_prior"] = search.pop("frugal"), search.pop("learning")


def _from_version_3(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 4 knows conditions, and how a user's own parts respond. An older file's are checked by their weights."""
    described["responses"] = {}
    described.setdefault("schema", {})["conditions"] = ()


def _from_version_4(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 5 knows several targets, gaps in the inputs, inducing inputs and latent classes. Older models don't."""
    described["schema"] |= {"target_count": 1, "picture": (), "gappy": (), "log_scales": ()}
    empty = torch.zeros(0, dtype=torch.float64)
    if described["schema"].get("target") is not None:
        weights |= dict.fromkeys(("gaps.mean", "gaps.weight", "gaps.noise"), empty)
    if "process.hyperparameters.theta" in weights:
        weights |= dict.fromkeys(("process.z", "process.site_precision", "process.site_shift"), empty)
    if search := described.get("resume", {}).get("search"):
        for sums in filter(None, map(search.get, ("current", "best"))):
            sums["tallies"] = empty
    if "process.known_noise" in weights:
        weights["process.gap_variance"] = empty.new_zeros(len(weights["process.y"]), 0)
        weights["process.seen"] = empty.bool()


def _from_version_5(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 6 infers more of what a column is, and has other defaults. An older model keeps what it had."""
    schema, options = described["schema"], described.setdefault("options", {})
    schema |= {"inferred": False, "masks_wild_cells": False}
    inputs = schema["timing"]["inputs"] if schema.get("timing") else ()
    for column in (*schema.get("columns", ()), *schema["conditions"], *inputs):
        column |= dict.fromkeys(("log_range", "support", "date_format"))
        column |= dict.fromkeys(("is_declared_count", "is_binned", "is_respelled"), False) | {"unchosen": ()}
    if "points" in weights and "standardizer.unit" in weights:  # a kernel density
        weights["calibration"] = torch.zeros(0, dtype=torch.float64)
    if "gaussian.center" in weights:  # a linear model, whose parameters counted as known
        names = "seen", "mean", "weight", "noise", "axes", "intercepts"
        weights |= {f"uncertainty.{name}": torch.zeros(0, dtype=torch.float64) for name in names}
    if described.get("model") in ("dp_mixture", "finite_mixture"):
        options.setdefault("categories", False)
    if search := described.get("resume", {}).get("search"):
        search["tries_moves"] = True
    if "tallies" in weights:
        weights["cluster_of"] = torch.zeros(0, dtype=torch.int64)
    if described.get("model") in ("gp", "bayesian_linear"):
        options.setdefault("target_transform", None)
    if described.get("model") in ("gp", "gp_classifier"):
        options.setdefault("hyperparameters", "maximum_likelihood")
    if "process.site_shift" in weights and "process.y" in weights:
        drawn = (f"process.drawn_{name}" for name in ("theta", "site_precision", "site_shift"))
        weights |= dict.fromkeys(drawn, torch.zeros(0, dtype=torch.float64))
    if not schema.get("columns") and (shape := schema.get("shape")):  # a VAE, or a subclass, chose by the shape alone
        of_grey = "bernoulli" if math.prod(shape) >= 256 else "gaussian"
        described["pixel_likelihood"] = "discretized" if shape[0] > 1 else of_grey
    elif described.get("model") == "vae" and options.get("likelihood", "auto") in ("auto", "gaussian"):
        options.setdefault("parameter_uncertainty", False)
    if "system.form" in weights:
        _as_one_submodel(weights)


def _as_one_submodel(weights: dict[str, Any]) -> None:
    """A Kalman model is now a list of submodels with draws, and each column has its own choice of structure."""
    logged, choice = weights.pop("coding.logged"), weights.pop("system.choice").view(-1, 2)
    chosen = torch.column_stack([3 * choice[:, 0], choice[:, 1], 0 * choice[:, 0]])
    weights["choice"] = chosen.repeat(len(logged), 1)
    moved = [name for name in weights if name.startswith(("system.", "coding.coef"))]
    own = {name.partition(".")[2]: weights.pop(name) for name in moved}
    own["log_range"] = torch.where(logged, choice.new_tensor([[0], [torch.inf]]), 1)
    weights |= {f"submodels.0.estimates.{name}": value[None].double() for name, value in own.items()}
    weights |= {f"submodels.0.draws.{name}": choice.new_zeros(0) for name in own}
    weights |= {"submodels.0.shared_states": torch.arange(len(own["A"])), "submodels.0.averages": torch.tensor(False)}


# Each step takes a file's description and weights from its version to the next, in place.
STEPS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
    4: _from_version_4,
    5: _from_version_5,
}
FORMAT_VERSION = max(STEPS) + 1


def upgrade(described: dict[str, Any], weights: dict[str, Any]) -> None:
    for version in range(described["format_version"], FORMAT_VERSION):
        STEPS[version](described, weights)
        described["format_version"] = version + 1
