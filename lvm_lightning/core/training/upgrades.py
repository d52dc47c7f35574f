"""The steps that bring an older checkpoint to the current format, between reading it and building its module.

A change to what is stored, such as a renamed buffer or a new field of the schema, adds a step here. A step sees only
tensors and plain values, never today's classes, so it stays as it was written.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def _from_version_1(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Version 5 knows more kinds of data and of fit, none of which an older model has."""
    described["responses"] = {}  # a user's own parts are then checked by their weights alone
    if "plateau" in (resume := described.get("resume", {})):
        resume["recipe"] = None  # it had the default optimizer
    _without_regressors(described, weights)
    _with_new_names(described, weights)
    _with_one_complete_target(described, weights)


def _without_regressors(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Nor has it conditions, wild cells, a calendar or pixels beyond the unit range."""
    schema = described["schema"]
    schema |= {"pixel_range": (0.0, 1.0), "conditions": ()}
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


def _with_new_names(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Some buffers and fields are renamed, and a mixture's moves are records and not text."""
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


def _with_one_complete_target(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """Nor has it gaps in its inputs, inducing inputs or latent classes."""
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
    described["logged"] = {}
    schema |= {"inferred": False, "masks_wild_cells": False}
    inputs = schema["timing"]["inputs"] if schema.get("timing") else ()
    for column in (*schema.get("columns", ()), *schema["conditions"], *inputs):
        column |= dict.fromkeys(("log_range", "support", "date_format"))
        column |= dict.fromkeys(("is_declared_count", "is_binned", "is_respelled"), False) | {
            "unchosen": (),
            "later": (),
        }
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
    _with_parts(described, weights)


def _with_parts(described: dict[str, Any], weights: dict[str, Any]) -> None:
    """A standardizer now holds the units, an observation model the noise, and each inference only its own state."""
    moved = {f"gaussian.{name}": f"gaussian.standardizer.{name}" for name in ("center", "unit")}
    if "decoder.weight" in weights and "gaussian.center" in weights:
        moved |= {name: f"likelihood.{name}" for name in ("raw_log_std", "raw_intercepts")}
    if "process.posteriors" in weights:
        moved |= {name: f"standardizer.{name}" for name in ("center", "unit")}
    resume = described.get("resume", {})
    for own in (weights, resume.get("plateau", {}).get("best_weights", {})):
        own.update({new: own.pop(old) for old, new in moved.items() if old in own})
    if "gaussian.standardizer.center" in weights and "has_gaps" in resume:
        for name in ("has_gaps", "jacobian", "accelerator", "trial") if "gaussian.levels" in weights else ("ascent",):
            resume.pop(name, None)


def _as_one_submodel(weights: dict[str, Any]) -> None:
    """A Kalman model is now a list of submodels with draws, and each column has its own choice of structure."""
    logged, choice = weights.pop("coding.logged"), weights.pop("system.choice").view(-1, 2)
    chosen = torch.column_stack([3 * choice[:, 0], choice[:, 1], 0 * choice[:, 0]])
    weights["choice"] = chosen.repeat(len(logged), 1)
    moved = [name for name in weights if name.startswith(("system.", "coding.coef"))]
    own = {name.partition(".")[2]: weights.pop(name) for name in moved}
    is_diagonal, own["diffuse"] = own.pop("form")
    own["R"] = own["R"].diagonal()[:, None] if is_diagonal else own["R"]
    own["log_range"] = torch.where(logged, choice.new_tensor([[0], [torch.inf]]), 1)
    weights |= {f"submodels.0.estimates.{name}": value[None].double() for name, value in own.items()}
    weights |= {f"submodels.0.draws.{name}": choice.new_zeros(0) for name in own}
    weights |= {"submodels.0.shared_states": torch.arange(len(own["A"])), "submodels.0.averages": torch.tensor(False)}


FORMAT_VERSION = 6
# Each step takes a file's description and weights, in place, from a released version to the next one.
STEPS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {1: _from_version_1, 5: _from_version_5}


def upgrade(described: dict[str, Any], weights: dict[str, Any]) -> None:
    for version, step in STEPS.items():
        if described["format_version"] <= version:
            step(described, weights)
    described["format_version"] = FORMAT_VERSION
