"""The solution of a model with diagonal noise, which is rotated and reported alike however it was fitted."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lvm_lightning.linear import rotations
from lvm_lightning.linear.gaussian import LinearGaussian

Rotation = Literal["varimax", "promax", "oblimin", "oblimin_kaiser"] | None


@dataclass(frozen=True)
class FactorSolution:
    """The standardized loadings of a `gaussian`. A confirmatory model has a `mask`, with 1 where a loading is free.

    Parameters
    ----------
    rotation : {"varimax", "promax", "oblimin", "oblimin_kaiser"} or None
        The rotation to simple structure. Varimax is orthogonal, and the others let the factors correlate. The last is
        oblimin with Kaiser's normalisation.
    """

    gaussian: LinearGaussian
    mask: Tensor | None = None
    is_orthogonal: bool = False  # its pattern holds the correlations at 0

    @property
    def general(self) -> int | None:
        """The position of a bifactor model's general factor, on which every column loads."""
        if self.mask is None or not self.is_orthogonal or self.mask.shape[1] == 1:
            return None
        return next((j for j, is_general in enumerate(self.mask.all(0).tolist()) if is_general), None)

    @property
    def free_parameters(self) -> int:
        """The number of loadings and correlations, less those that a rotation could fix."""
        width, factors = self.gaussian.weight.shape
        pairs = factors * (factors - 1) // 2
        return (
            width * factors - pairs
            if self.mask is None
            else int(self.mask.sum()) + (0 if self.is_orthogonal else pairs)
        )

    def scales(self) -> Tensor:
        """Return each factor's items as (columns, factors): 1, or -1 for a reversed one.

        Without a pattern, an item belongs to the factor on which it loads highest. In a bifactor model, its
        loading on the general factor says whether it is reversed.
        """
        sizes = self.loadings.abs()
        belongs = sizes == sizes.amax(1, keepdim=True) if self.mask is None else self.mask.to(sizes)
        return belongs * (self.loadings if self.general is None else self.loadings[:, self.general, None]).sign()

    def implied_variance(self) -> Tensor:
        return self.gaussian.weight.square().sum(1) + self.gaussian.noise

    def _unrotated(self) -> Tensor:
        return self.gaussian.weight / self.implied_variance().sqrt()[:, None]

    @property
    def loadings(self) -> Tensor:
        """The standardized and rotated loadings (columns, factors); for oblique factors, the pattern."""
        loadings = rotations.pattern(self._unrotated(), self.gaussian.axes)
        return loadings if self.mask is None else loadings.where(self.mask.to(loadings) > 0, 0)

    @property
    def uniquenesses(self) -> Tensor:
        return self.gaussian.noise / self.implied_variance()

    @property
    def factor_correlation(self) -> Tensor:
        return self.gaussian.axes.T @ self.gaussian.axes

    @property
    def explained_variance_ratio(self) -> Tensor:
        """Each factor's share of the standardized columns' variance."""
        return rotations.variance_by_factor(self._unrotated(), self.gaussian.axes) / self.gaussian.schema.width

    def rotate(self, rotation: Rotation) -> list[str]:
        """Turn each factor so that its loadings add up to more than 0, and rotate. Return any note."""
        self.gaussian.rotate(torch.diag(1 - 2 * (self._unrotated().sum(0) < 0).double()))
        loadings = self._unrotated()
        if rotation and torch.linalg.svdvals(loadings)[-1] < 1e-4:
            return ["A factor has no loadings, so the solution is not rotated; lower latent_dim."]
        if rotation:
            self.gaussian.axes = rotations.rotate(loadings.cpu(), rotation).to(loadings)
        return []
