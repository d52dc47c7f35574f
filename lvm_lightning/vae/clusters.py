"""How a VAE trains a stick-breaking prior between its gradient steps, and the clusters that this gives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from lvm_lightning.errors import InputError
from lvm_lightning.parts.posteriors import draw
from lvm_lightning.vae.importance import Answers
from lvm_lightning.vae.stick_breaking import Clusters, StickBreakingPrior

_FIRST_STEPS = 360  # under N(0, I), so that z means something before it is clustered
_STEPS_BETWEEN_SEARCHES = 120
_DRAWS = 32


class Clustering(Answers):
    """An epoch keeps each row's draw of z, and ends with an update of the prior from all of them."""

    warmup_epochs: int

    def __init__(self, **training: Any) -> None:
        super().__init__(**training)
        self._draws: list[Tensor] = []

    @property
    def _sticks(self) -> StickBreakingPrior | None:
        return prior if isinstance(prior := getattr(self, "prior", None), StickBreakingPrior) else None

    def _shared_kl(self, z: Tensor) -> float:
        if (sticks := self._sticks) is None:
            return 0.0
        if self._is_fitting():
            self._draws.append(z.detach())
        return sticks.cost_per_row()

    def _can_capture(self) -> bool:
        return super()._can_capture() and self._sticks is None

    def _objective_is_final(self) -> bool:
        return self.current_epoch >= self.warmup_epochs and (self._sticks is None or bool(self._sticks.count.any()))

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._sticks is not None and self._has_callback(WeightAveraging | StochasticWeightAveraging):
            raise InputError(
                "The clusters of prior=stick_breaking change places, so cannot be averaged; leave weight averaging out."
            )

    def on_train_epoch_start(self) -> None:
        self._draws = []

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if (sticks := self._sticks) is None:
            return
        if sticks.count.any() or (self.global_step >= _FIRST_STEPS and self.current_epoch >= self.warmup_epochs):
            interval = math.ceil(_STEPS_BETWEEN_SEARCHES / len(self._draws or [0]))
            self._update_clusters(sticks, with_moves=(self.current_epoch + 1) % interval == 0)
        self._add_to_history({"clusters": sticks.n_clusters})
        self._announce({"clusters": sticks.n_clusters}, self.global_step)

    def _update_clusters(self, sticks: StickBreakingPrior, with_moves: bool) -> None:
        if draws := [z for share in self._gathered(self._draws) for z in share]:
            sticks.update(torch.cat(draws), with_moves, seed=self.current_epoch)

    def on_fit_end(self) -> None:
        if (sticks := self._sticks) is not None and not sticks.count.any():
            self._update_clusters(sticks, with_moves=True)
            self.notes.append("The fit ended before the networks were trained with the clusters; raise max_epochs.")
        self._draws = []
        super().on_fit_end()
        if sticks is not None and sticks.n_clusters == len(sticks.count) > 1:
            self.notes.append(f"All {len(sticks.count)} clusters are in use; raise prior_components to allow more.")

    # These exist only with that prior, as a model's tasks follow from its methods.

    @property
    def n_clusters(self) -> int:
        """The number of clusters that hold at least one row."""
        if self._sticks is None:
            raise AttributeError
        return self._sticks.n_clusters

    @property
    def cluster_probabilities(self) -> Callable[..., Tensor]:
        """The method that gives E_q p(cluster | z) for each row, as (n, n_clusters). The largest comes first."""
        if self._sticks is None:
            raise AttributeError
        return self._cluster_probabilities

    @torch.no_grad()
    def _cluster_probabilities(self, x: Tensor, condition: Any = None) -> Tensor:
        if not isinstance(prior := self._prior(), Clusters):
            return torch.ones(len(x), 1, dtype=torch.float64, device=self.device)
        joints = (prior.log_joint(draw(chunk.q, chunk.noise(_DRAWS))) for chunk in self._encoded(x, condition))
        return torch.cat([joint[..., : self.n_clusters].double().softmax(-1).mean(0) for joint in joints])

    @torch.no_grad()
    def sample_latent(self, n: int, cluster: int | None = None) -> Tensor:
        """Draw from the prior, or from one of its clusters: (n, latent)."""
        if cluster is None or self._sticks is None:
            return super().sample_latent(n, cluster)
        if cluster not in range(self.n_clusters):
            raise InputError(f"There is no cluster {cluster}; the model has 0 to {self.n_clusters - 1}.")
        prior = self._prior()
        return (
            prior.sample_of(torch.full((n,), cluster, device=self.device))
            if isinstance(prior, Clusters)
            else prior.sample((n,))
        )

    def _figures(self, x: Tensor, condition: Any = None) -> dict[str, float]:
        return super()._figures(x, condition) | ({} if self._sticks is None else {"n_clusters": self.n_clusters})
