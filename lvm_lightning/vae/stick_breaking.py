"""A Dirichlet-process mixture as a VAE's prior, with the sticks, statistics and moves of the mixture model.

With q(weights) q(components) q(z | x) q(cluster | z), and the last at its optimum, the bound on all N rows is

    sum_n E_q [log p(x_n | z) + log sum_k exp(E log pi_k + E log N(z; mu_k, Sigma_k)) - log q(z | x_n)] - KL_global

Gradient steps raise it in the networks. After each epoch, coordinate ascent and moves raise it in the mixture.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from lvm_lightning.core.numerics.densities import LOG_2PI
from lvm_lightning.data.statistics.sampling import thin
from lvm_lightning.mixture import components, moves, predictive
from lvm_lightning.mixture.inference import Mixture, Sums
from lvm_lightning.mixture.search import MoveSearch, Setting
from lvm_lightning.mixture.weights import Sticks
from lvm_lightning.parts.priors import PRIORS, MixtureDistribution, Prior

# kappa is held low. The networks can widen the gaps between clusters at will, so a new one must pay more for its mean.
_START = components.ComponentPrior(variance=0.3, kappa=0.01)
_PROPOSAL_ROWS = 10_000
_SEARCH_STEPS = 300
_TOL = 1e-3  # nats per row; the draws change by more from one epoch to the next


class ClusterMixture(MixtureDistribution):
    """sum_k weight_k times a Student-t with the scale matrix scale_k, or without `dof` a Gaussian."""

    def __init__(self, log_weight: Tensor, mean: Tensor, scale: Tensor, dof: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(log_weight.to(dtype), mean.to(dtype))
        cholesky = torch.linalg.cholesky(scale)
        whitening = torch.linalg.solve_triangular(cholesky, torch.eye(mean.shape[1]).to(mean), upper=False)
        self.cholesky, self.whitening = cholesky.to(dtype), whitening.to(dtype)
        self.shift, self.dof = (whitening @ mean[..., None])[..., 0].to(dtype), dof
        self.log_dets = 2 * self.cholesky.diagonal(dim1=1, dim2=2).log().cumsum(1)

    def _squares(self, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            whitened = (z.to(self.shift) @ self.whitening.flatten(0, 1).T).unflatten(-1, self.shift.shape)
        return (whitened - self.shift).square()

    def _log_joint(self, distance: Tensor, log_det: Tensor, size: Tensor | int) -> Tensor:
        if self.dof is None:
            return self.log_weights[:, None] - 0.5 * (distance + log_det + size * LOG_2PI)
        return self.log_weights[:, None] + predictive.log_t(distance, log_det, self.dof[:, None], size).to(distance)

    def log_joint(self, z: Tensor) -> Tensor:
        """Return log p(z, cluster): (..., latent) -> (..., clusters)."""
        return self._log_joint(self._squares(z).sum(-1, keepdim=True), self.log_dets[:, -1:], z.shape[-1])[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_joint(value).logsumexp(-1)

    def log_prob_up_to(self, z: Tensor) -> Tensor:
        """The first j whitened values give the density of z_1 to z_j."""
        sizes = torch.arange(1, z.shape[-1] + 1, device=z.device)
        return self._log_joint(self._squares(z).cumsum(-1), self.log_dets, sizes).logsumexp(-2)

    def sample_of(self, clusters: Tensor) -> Tensor:
        noise = (self.cholesky[clusters] @ torch.randn_like(self.means[clusters])[..., None])[..., 0]
        if self.dof is not None:
            noise *= (self.dof[clusters] / torch.distributions.Chi2(self.dof[clusters]).sample()).sqrt()[..., None]
        return self.means[clusters] + noise


@PRIORS.named("stick_breaking")
class StickBreakingPrior(Prior):
    """It is N(0, I) until `update` is first called. Its buffers have room for every cluster of the truncation.

    In training mode it gives the bound's term, whose mass is below 1. Otherwise it gives the posterior predictive.
    """

    has_components = True
    count: Tensor
    moments: Tensor
    scales: Tensor  # the variance and kappa of the components' prior

    def __init__(self, latent_dim: int, components: int, input_shape: tuple[int, ...] = ()) -> None:
        super().__init__(latent_dim)
        self.register_buffer("count", torch.zeros(components, dtype=torch.float64))
        self.register_buffer("moments", torch.zeros(components, 1, latent_dim + 1, latent_dim + 1, dtype=torch.float64))
        self.register_buffer("scales", torch.tensor([_START.variance, _START.kappa], dtype=torch.float64))
        self._known: dict[Any, Any] = {}
        self.register_load_state_dict_post_hook(_forget)

    @property
    def mixture(self) -> Mixture:
        return Mixture(components.ComponentPrior(*self.scales.tolist()), Sticks(None), diagonal=False)

    @property
    def sums(self) -> Sums:
        used = self.count > 0
        return Sums(
            self.count[used].double(), self.moments[used].double(), self.count.new_zeros((), dtype=torch.float64)
        )

    @property
    def n_clusters(self) -> int:
        return max(1, int((self.count >= 1).sum()))

    def forward(self) -> Distribution:
        if (key := (self.training, self.origin.device, self.origin.dtype)) not in self._known:
            with torch.inference_mode(False):
                self._known[key] = self._distribution(self.training) if self.count.any() else super().forward()
        return self._known[key]

    def _distribution(self, for_bound: bool) -> ClusterMixture:
        model, sums, dtype = self.mixture, self.sums, self.origin.dtype
        if for_bound:
            log_weight, mean, offset, precision = model.expected_log_joint(sums)
            normalizer = 0.5 * (precision[:, 0].logdet() - mean.shape[-1] * LOG_2PI)
            return ClusterMixture(
                log_weight + offset[:, 0] - normalizer, mean[:, 0], precision[:, 0].inverse(), None, dtype
            )
        weights, students = model.predictive(sums.count, sums.moments)
        assert isinstance(students, predictive.StudentPredictive)
        dof, factor = predictive.student(posterior := students.components)
        scale = factor[..., None] * posterior.scatter[:, 0]
        return ClusterMixture(weights.clamp(min=1e-30).log(), posterior.mean[:, 0], scale, dof[:, 0], dtype)

    def cost_per_row(self) -> float:
        """Return KL_global / N."""
        if "cost" not in self._known:
            self._known["cost"] = (
                self.mixture.divergence(self.sums) / float(self.count.sum()) if self.count.any() else 0.0
            )
        return self._known["cost"]

    @torch.no_grad()
    def update(self, z: Tensor, with_moves: bool, seed: int) -> None:
        """Raise the bound in the mixture, given a draw of z for every training row."""
        z, most, model = z.double(), len(self.count), self.mixture
        setting = Setting(model, ("variance",), most, thin(z, _PROPOSAL_ROWS), _TOL)
        if self.count.any():
            sums = model.e_step(z, self.sums)
        else:
            sums, with_moves = model.e_step(z, moves.start(model, setting.sample, most, seed)), True
        search = MoveSearch(sums, sums, model.prior, len(z) > _PROPOSAL_ROWS, learns_prior=bool(self.count.any()))
        for _ in range(_SEARCH_STEPS if with_moves else 1):
            search.observe(search.model(setting).e_step(z, search.current), setting)
            if search.done:
                break
        size = len(search.best.count)
        self.count.zero_()[:size], self.moments.zero_()[:size] = search.best.count, search.best.moments
        self.scales.copy_(self.scales.new_tensor([search.prior.variance, search.prior.kappa]))
        _forget(self)


def _forget(prior: StickBreakingPrior, *others: Any) -> None:
    prior._known = {}
