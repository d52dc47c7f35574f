"""What a VAE's prior learns between the gradient steps. A stick-breaking prior finds its clusters so."""

import math
from typing import Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from lvm_lightning.core.training import processes
from lvm_lightning.core.training.means import add_to_history, announce
from lvm_lightning.core.training.preparation import has_callback
from lvm_lightning.errors import InputError
from lvm_lightning.parts.posteriors import draw
from lvm_lightning.vae.importance import ImportanceSampler
from lvm_lightning.vae.stick_breaking import ClusterMixture, StickBreakingPrior

_FIRST_STEPS = 360  # under N(0, I), so that z means something before it is clustered
_STEPS_BETWEEN_SEARCHES = 120
_DRAWS = 32


class PriorUpdates:
    """Those of a prior that gradients alone train: there are none."""

    is_by_gradients = is_settled = True
    n_clusters: Any
    probabilities: Any

    def __init__(self, prior: Any) -> None:
        self.prior = prior

    def shared_kl(self, z: Tensor, is_fitting: bool) -> float:
        """Given a training batch's draws, return a row's share of the KL of any variables that all rows share."""
        return 0.0

    def start_epoch(self, model: Any) -> None:
        pass

    def end_epoch(self, model: Any) -> None:
        pass

    def end_training(self, model: Any) -> None:
        """This comes before the model goes back to its best weights."""

    def notes(self) -> list[str]:
        return []

    def figures(self) -> dict[str, float]:
        return {}

    def sample_of(self, cluster: int, n: int) -> Tensor:
        raise InputError("Only a model with prior=stick_breaking has clusters; leave cluster out.")


class ClusterUpdates(PriorUpdates):
    """An epoch keeps each row's draw of z, and ends with an update of the prior from all of them."""

    is_by_gradients = False
    prior: StickBreakingPrior

    def __init__(self, prior: StickBreakingPrior) -> None:
        super().__init__(prior)
        self._draws: list[Tensor] = []

    @property
    def is_settled(self) -> bool:  # type: ignore[override]
        return bool(self.prior.count.any())

    @property
    def n_clusters(self) -> int:  # type: ignore[override]
        return self.prior.n_clusters

    def shared_kl(self, z: Tensor, is_fitting: bool) -> float:
        if is_fitting:
            self._draws.append(z.detach())
        return self.prior.cost_per_row()

    def start_epoch(self, model: Any) -> None:
        if has_callback(model.trainer, WeightAveraging | StochasticWeightAveraging):
            raise InputError(
                "The clusters of prior=stick_breaking change places, so cannot be averaged; leave weight averaging out."
            )
        self._draws = []

    def end_epoch(self, model: Any) -> None:
        if self.is_settled or (model.global_step >= _FIRST_STEPS and model.current_epoch >= model.warmup_epochs):
            interval = math.ceil(_STEPS_BETWEEN_SEARCHES / len(self._draws or [0]))
            self._update(model, with_moves=(model.current_epoch + 1) % interval == 0)
        add_to_history(model, {"clusters": self.n_clusters})
        announce(model, {"clusters": self.n_clusters}, model.global_step)

    def _update(self, model: Any, with_moves: bool) -> None:
        if draws := [z for share in processes.gathered(self._draws, model.trainer) for z in share]:
            self.prior.update(torch.cat(draws), with_moves, seed=model.current_epoch)

    def end_training(self, model: Any) -> None:
        if not self.is_settled:
            self._update(model, with_moves=True)
            model.notes.append("The fit ended before the networks were trained with the clusters; raise max_epochs.")
        self._draws = []

    def notes(self) -> list[str]:
        if self.n_clusters == (most := len(self.prior.count)) > 1:
            return [f"All {most} clusters are in use; raise prior_components to allow more."]
        return []

    def figures(self) -> dict[str, float]:
        return {"n_clusters": self.n_clusters}

    @torch.no_grad()
    def probabilities(self, sampler: ImportanceSampler, x: Tensor, condition: Any = None) -> Tensor:
        if not isinstance(prior := self.prior(), ClusterMixture):
            return self.prior.count.new_ones(len(x), 1, dtype=torch.float64)
        joints = (prior.log_joint(draw(chunk.q, chunk.noise(_DRAWS))) for chunk in sampler.encoded(x, condition))
        return torch.cat([joint[..., : self.n_clusters].double().softmax(-1).mean(0) for joint in joints])

    def sample_of(self, cluster: int, n: int) -> Tensor:
        if cluster not in range(self.n_clusters):
            raise InputError(f"There is no cluster {cluster}; the model has 0 to {self.n_clusters - 1}.")
        if not isinstance(prior := self.prior(), ClusterMixture):
            return prior.sample((n,))
        return prior.sample_of(torch.full((n,), cluster, device=self.prior.count.device))


def updates_of(prior: Any) -> PriorUpdates:
    return ClusterUpdates(prior) if isinstance(prior, StickBreakingPrior) else PriorUpdates(prior)
