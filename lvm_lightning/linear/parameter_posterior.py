"""What a linear model knows of its parameters' uncertainty, and the answers that include it."""

from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics import threads
from lvm_lightning.linear import factor_errors, factor_gibbs
from lvm_lightning.linear.factor_errors import Draws
from lvm_lightning.linear.gaussian import LinearGaussian


class ParameterPosterior(nn.Module):
    """Draws of the parameters, or where those would cost too much, only each column's number of observed cells.

    With neither, the parameters count as known. A standard deviation is the root mean squared error about the fitted
    model's own answer.

    The sampler runs when an answer, a checkpoint or a copy first needs its draws, and the rows are then let go. It
    does not depend on the fit's progress, so the draws are the same whenever that is.
    """

    seen: Tensor

    def __init__(self, isotropic: bool) -> None:
        super().__init__()
        self._isotropic = isotropic
        self._problem: factor_gibbs.Problem | None = None
        for name in ("seen", *Draws._fields):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def observe(self, seen: Tensor, problem: factor_gibbs.Problem | None = None) -> None:
        """Begin anew, from the training rows' counts and the problem that the draws are to come from."""
        self.seen, self._problem = seen.to(self.seen), problem
        for name in Draws._fields:
            setattr(self, name, self.seen.new_zeros(0))

    @property
    def is_known(self) -> bool:
        return not len(self.seen)

    @property
    def has_draws(self) -> bool:
        return self._problem is not None or bool(len(self.get_buffer("weight")))

    def _draws(self) -> Draws:
        if (problem := self._problem) is not None:
            with threads.only("none"), torch.inference_mode(False):
                for name, values in zip(Draws._fields, factor_gibbs.sample(problem), strict=True):
                    setattr(self, name, torch.tensor(values, dtype=self.seen.dtype, device=self.seen.device))
            self._problem = None
        return Draws(*map(self.get_buffer, Draws._fields))

    def scores(self, part: LinearGaussian, x: Tensor, is_confirmatory: bool) -> tuple[Tensor, Tensor]:
        mean, std = part.posterior(x)
        if self.has_draws:
            center, variance = part.scores_under(self._draws().turned_to(part.get(), part.axes, is_confirmatory), x)
            return mean, (variance + (center - mean).square()).sqrt()
        if self.is_known:
            return mean, std
        return mean, (std.square() + factor_errors.score_error(mean, std.square(), self.seen)).sqrt()

    def impute(self, part: LinearGaussian, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.has_draws:
            return part.impute_under(self._draws(), x)
        if self.is_known or len(part.weight_cov):  # a Bayesian model's imputations have it already
            return part.impute(x)
        if (noise := self._unspanned_noise(part)) is not None:
            return part.impute(x, noise / part.noise)
        return part.impute(x, factor_errors.cell_inflation(self.seen, part.weight.shape[1], self._isotropic))

    def drawn(self, part: LinearGaussian) -> LinearGaussian:
        """Return the model at a random draw of its parameters."""
        if self.has_draws:
            draws = self._draws()
            return part.at(draws, int(torch.randint(len(draws.mean), ())))
        if self.is_known:
            return part
        if (noise := self._unspanned_noise(part)) is not None:
            return part.moved_to(part.get()._replace(noise=noise))
        return part.moved_to(factor_errors.perturbed(part.get(), self.seen, self._isotropic))

    def _unspanned_noise(self, part: LinearGaussian) -> Tensor | None:
        """All the components of a wide table leave a fitted noise of 0, which no factor could widen."""
        (width, size), rows = part.weight.shape, int(self.seen.max())
        if not (self._isotropic and 0 < rows - 1 <= size and rows <= width):
            return None
        return part.noise.maximum(factor_errors.unspanned_noise(part.weight, rows))

    def __getstate__(self) -> dict[str, Any]:
        self._draws()  # a pickle must not carry the rows
        return super().__getstate__()

    def _save_to_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        self._draws()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, weights: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """The weights that training keeps of its best epoch leave this part out, as training does not change it."""
        if f"{prefix}seen" in weights:
            self._problem = None
            for name, own in list(self.named_buffers()):
                setattr(self, name, own.new_empty(weights.get(prefix + name, own).shape))
            super()._load_from_state_dict(weights, prefix, *args)
