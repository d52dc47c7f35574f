"""What brings the settings that an earlier release stored, in a config or a run's record, up to date."""

from typing import Any

FORMAT_VERSION = 2

_MOVED = {
    "lvm_lightning.reports.tensorboard.RunLogger": "lvm_lightning.runs.tensorboard.RunLogger",
    "lvm_lightning.training.muon.Muon": "lvm_lightning.parts.muon.Muon",
}
_LOGGER = {"tensorboard": {"_target_": "lvm_lightning.runs.tensorboard.RunLogger"}}

# The options that a record of format 1 may lack, with the values that say what its run did without them.
_KNOWN_PARAMETERS = {"parameter_uncertainty": False}
_BY_GRADIENTS = {"optimizer": None, "scheduler": None} | _KNOWN_PARAMETERS
_ONE_PROCESS = {"hyperparameters": "maximum_likelihood", "inducing": None}
_OF_A_TABLE = "condition", "positive", "ordinal", "wild_cells", "row_table", "first_year", "skip_rows", "layer"
_ADDED: dict[str, dict[str, Any]] = {
    "models.AmortizedFactorAnalysisModule": _BY_GRADIENTS,
    "models.AmortizedPPCAModule": _BY_GRADIENTS,
    "models.BayesianLinearModule": {"target_transform": None},
    "models.BayesianPCAModule": {"views": None},
    "models.DPMixtureModule": {"categories": False, "max_factors": None},
    "models.FactorAnalysisModule": {"pattern": None, "orthogonal": False, "likelihood": "gaussian"} | _KNOWN_PARAMETERS,
    "models.FiniteMixtureModule": {"categories": False, "max_factors": None},
    "models.GPClassifierModule": _ONE_PROCESS,
    "models.GPModule": {"likelihood": "gaussian", "target_transform": None, "network": None} | _ONE_PROCESS,
    "models.PCAModule": _KNOWN_PARAMETERS,
    "models.PPCAModule": _KNOWN_PARAMETERS,
    "models.StateSpaceModule": _KNOWN_PARAMETERS,
    "models.VAEModule": {"encoder": None, "decoder": None, "proposal": "encoder", "total_correlation": None}
    | _BY_GRADIENTS,
    "data.bundled.bundled": {"condition": None},
    "data.image_folder.image_folder": dict.fromkeys(("condition", "row_table", "target")),
    "data.images.digits": {"condition": None},
    "data.images.torchvision_images": {"condition": None},
    "data.tables.table": dict.fromkeys(_OF_A_TABLE) | {"transpose": False, "factors": None},
}


def upgraded_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a training run's settings under today's names. A config states no format, so this suits any."""
    return {"logger": _LOGGER, "callbacks": {}, "evaluate": {}} | with_moved_targets(settings)


def with_moved_targets(node: Any) -> Any:
    if isinstance(node, list):
        return [with_moved_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: with_moved_targets(value) for key, value in node.items()}
    return moved | {"_target_": _MOVED[old]} if (old := str(node.get("_target_"))) in _MOVED else moved


def upgraded_record(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    settings = with_moved_targets(stored["settings"])
    for group in ("model", "data"):
        if isinstance(node := settings.get(group), dict):
            added = _ADDED.get(str(node.get("_target_")).removeprefix("lvm_lightning."), {})
            settings[group] = node | {key: value for key, value in added.items() if key not in node}
    return stored | {"settings": settings, "format_version": FORMAT_VERSION}
