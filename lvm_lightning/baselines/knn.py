"""Nearest neighbours, the classifiers' baseline."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from lvm_lightning._options import checked
from lvm_lightning.baselines.neighbours import nearest
from lvm_lightning.core.training.all_rows import AllRows
from lvm_lightning.core.training.inference import Inference
from lvm_lightning.core.training.means import means_of, prefixed
from lvm_lightning.data.statistics.copies import distinct_rows
from lvm_lightning.errors import InputError
from lvm_lightning.parts.inputs import Inputs
from lvm_lightning.supervised.base import Classifier, class_scores

_MOST_NEIGHBOURS = 50
_JUDGED_ROWS = 5000


class KNNModule(Classifier):
    """Classifies by the vote of the k nearest rows in standardized inputs.

    One more vote is shared among the classes, so that none has probability 0.

    Parameters
    ----------
    k : int or None
        The number of neighbours. None takes the one up to 50 with the fewest leave-one-out errors.

    Examples
    --------
    >>> import lightning, torch
    >>> x = torch.linspace(0, 6, 40)[:, None]
    >>> rows = torch.utils.data.TensorDataset(x, (x > 3).long())
    >>> module = KNNModule(k=3)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 100))
    >>> module.predict_log_proba(x).shape
    torch.Size([40, 2])
    """

    name = "knn"
    title = "Nearest neighbours"
    report_sections = (*Classifier.report_sections, "neighbours")
    needs = replace(Classifier.needs, all_rows=True)
    scored_training_rows = 10_000  # each is compared with every training row

    x: Tensor
    y: Tensor

    @checked
    def __init__(self, *, k: PositiveInt | None = None) -> None:
        super().__init__()
        self.save_hyperparameters()

    @property
    def k(self) -> int:
        return int(self.fit_statistics["k"])

    def _build(self) -> None:
        self.inputs, self.classes = Inputs(self.schema), len(self.schema.columns[-1].categories)
        self.register_buffer("x", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("y", torch.zeros(0, dtype=torch.int64))

    def _new_inference(self) -> Inference:
        return AllRows(self)

    def _fit(self, rows: Tensor) -> None:
        self._require_classes(rows[:, -1])
        k, n = self.hparams["k"], len(rows)
        if k is not None and k > n:
            raise InputError(f"k={k} is more than the {n:,} training rows; lower it.")
        order = torch.randperm(n, generator=torch.Generator().manual_seed(0))  # ties must not follow a sorted file
        has_units = self._units is not None and self._units.any()
        rows, units = rows[order], (torch.tensor(self._units)[order] if has_units else order).to(rows.device)
        self.x, self.y = self.gaps.averaged(self.inputs.standardized, self._inputs_of(rows)), rows[:, -1].long()
        kept = distinct_rows(self.x, rows[:, -1])[0]  # beside its own copy, a row would always favour k = 1
        x, y = self.x[kept], self.y[kept]
        truth = y[:_JUDGED_ROWS]
        others = len(x) - int(units[kept].bincount().max())
        labels = y[nearest(x[:_JUDGED_ROWS], x, min(k or _MOST_NEIGHBOURS, others), units[kept])]
        choices = [k] if k else range(1, labels.shape[1] + 1)
        scores = {k: means_of(class_scores(self._vote(labels[:, :k]), truth)) for k in choices}
        best = max(scores, key=lambda k: (scores[k]["accuracy"], scores[k]["log_likelihood"]))
        self.fit_statistics = {"k": best} | prefixed("leave_one_out", scores[best])
        self.history["leave_one_out/accuracy"], self.converged = [s["accuracy"] for s in scores.values()], True

    def _held_data(self) -> str:
        return "the training rows"

    def _vote(self, labels: Tensor) -> Tensor:
        return ((F.one_hot(labels, self.classes).sum(1).double() + 1 / self.classes) / (labels.shape[1] + 1)).log()

    def _log_proba(self, x: Tensor) -> Tensor:
        parts = self.inputs.standardized(x).split(4096)
        return torch.cat([self._vote(self.y[nearest(part, self.x, self.k)]) for part in parts])
