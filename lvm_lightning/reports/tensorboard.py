"""What a run shows in TensorBoard."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from lvm_lightning.data.splits.parts import Part, Splits
from lvm_lightning.functional.sampling import thin
from lvm_lightning.reports.exhibit import Exhibit, as_pixels
from lvm_lightning.runs.record import shown_settings
from lvm_lightning.training import internals, tasks
from lvm_lightning.training.base import LatentModule

_PROJECTED_ROWS = 2000
_THUMBNAIL = 32


class RunLogger(TensorBoardLogger):
    """Writes its events straight into the run's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)
        self.step = 0

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self.step = step or self.step
        super().log_metrics(metrics, step)

    def save(self) -> None:
        """Write no hparams.yaml, as Hydra has stored the config."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        with suppress(OSError):  # it has been raised once already
            self.finalize("")

    def log_exhibits(self, module: LatentModule, splits: Splits, shown: list[Exhibit]) -> None:
        for exhibit in shown:
            if exhibit.picture is not None:
                self.experiment.add_image(exhibit.name, as_pixels(exhibit.picture), self.step, dataformats="HWC")
        if "embed" in tasks.supported(module) and splits.schema.timing is None:
            self._log_embedding(module, splits.shown)

    def log_hparams(self, settings: dict[str, Any], metrics: dict[str, Any]) -> None:
        numbers = {f"final/{key}": value for key, value in metrics.items() if not isinstance(value, str)}
        # Without the first summary TensorBoard takes its columns from all runs, and not from one of them.
        _, start, end = hparams(shown_settings(settings), numbers)
        for summary in (start, end):
            internals.write_summary(self.experiment, summary)
        for key, value in numbers.items():
            if not key.startswith("final/kl/"):
                self.experiment.add_scalar(key, float(value), self.step)

    def _log_embedding(self, module: Any, part: Part) -> None:
        rows, labels, thumbnails = thin(part.rows, _PROJECTED_ROWS), None, None
        if part.labels is not None:  # a tab, a newline or an empty label would shift the projector's rows
            labels = [" ".join(str(label).split()) or "(none)" for label in thin(part.labels, _PROJECTED_ROWS)]
        if module.schema.is_image:
            thumbnails = module.schema.flatten(rows, torch.float32).view(-1, *module.schema.shape).cpu()
            thumbnails = F.interpolate(thumbnails, size=(_THUMBNAIL, _THUMBNAIL), mode="area")
        self.experiment.add_embedding(module.embed(rows)[0].cpu(), labels, thumbnails, tag="latent")
