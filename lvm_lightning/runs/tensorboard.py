"""What a finished run shows in TensorBoard."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from lvm_lightning.core import tasks
from lvm_lightning.core.reports.common import embedded, labels_of
from lvm_lightning.core.reports.section import Section, as_pixels
from lvm_lightning.core.reports.summary import PARTS
from lvm_lightning.core.training import private_api
from lvm_lightning.data.splits.parts import Splits

_PROJECTED_ROWS = 2000
_THUMBNAIL = 32


class RunLogger(TensorBoardLogger):
    """Writes its events straight into the run's folder, and often enough to be watched."""

    def __init__(self, save_dir: str | Path) -> None:
        super().__init__(save_dir, name="", version="", default_hp_metric=False, flush_secs=5)
        self.step = 0

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self.step = step or self.step
        super().log_metrics(metrics, step)

    def save(self) -> None:
        """Write no hparams.yaml, as Hydra has stored the config."""


def log_sections(writer: Any, shown: list[Section], step: int | None) -> None:
    for section in shown:
        if section.picture is not None:
            writer.add_image(section.name, as_pixels(section.picture), step, dataformats="HWC")


def log_hparams(writer: Any, settings: dict[str, Any], final: dict[str, float], step: int | None) -> None:
    # HParams shows its first five settings and scores in alphabetical order, and an underscore comes before any letter.
    settings, scores = {"_model": settings["model.name"]} | settings, [f"final/{part}/log_likelihood" for part in PARTS]
    final = {f"_log_likelihood/{key.split('/')[1]}": final[key] for key in scores if key in final} | final
    # Without the first summary TensorBoard takes its columns from all runs, and not from one of them.
    _, start, end = hparams(settings, final)
    for summary in (start, end):
        private_api.write_summary(writer, summary)
    for key, value in final.items():
        if not key.startswith("final/kl/"):
            writer.add_scalar(key, value, step)


@torch.no_grad()
def log_embedding(writer: Any, module: Any, splits: Splits) -> None:
    """Give the projector rows of all parts, each in proportion to its size."""
    if "embed" not in tasks.supported(module) or splits.schema.timing is not None:
        return
    total, schema = sum(map(len, splits.parts.values())), splits.schema
    parts = [p.thinned(math.ceil(_PROJECTED_ROWS * len(p) / total)) for p in splits.parts.values()]
    rows, thumbnails = torch.cat([part.rows for part in parts]), None
    columns = {"part": np.repeat(list(splits.parts), list(map(len, parts))).tolist()}
    if (labels := labels_of(parts)) is not None:  # a tab, a newline or an empty label would shift the projector's rows
        columns = {"label": [" ".join(str(label).split()) or "(none)" for label in labels]} | columns
    if schema.can_be_drawn and schema.shape[0] in (1, 3):
        thumbnails = schema.as_shown(rows).nan_to_num(0.5)
        thumbnails = F.interpolate(thumbnails, size=(_THUMBNAIL, _THUMBNAIL), mode="area")
    metadata = list(zip(*columns.values(), strict=True)) if len(columns) > 1 else columns["part"]
    header = list(columns) if len(columns) > 1 else None
    writer.add_embedding(embedded(module, parts), metadata, thumbnails, tag="latent", metadata_header=header)
