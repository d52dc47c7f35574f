"""One gradient step on one batch: the terms of its objective, and the ways around autograd's usual route."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lvm_lightning.core.training import own_models
from lvm_lightning.core.training.cuda_graph import GraphedStep
from lvm_lightning.data.loaders import given_beside
from lvm_lightning.errors import DivergedError, InputError, LVMError

# It sets each weight's `grad` for a batch and returns the terms of `objective`, or None to leave the batch to autograd.
Backpropagation = Callable[[Tensor], dict[str, float] | None]


def terms_of(module: Any, batch: Any) -> dict[str, Tensor]:
    """Return the batch's mean of each term."""
    try:
        if module.whole_batches:
            terms = module.objective(batch)
        else:
            terms = module.objective(module._rows_of(batch), **given_beside(batch, module.schema))
    except ValueError as error:  # torch's distributions have no error of their own for an invalid value
        if not isinstance(error, LVMError):
            has_overflowed = module.global_step > 0 and str(error).startswith("Expected parameter")
            require_finite(module, {}, has_overflowed or "nan" in str(error))
        raise
    terms = terms if isinstance(terms, dict) else {"objective": terms}
    if not isinstance(terms.get("objective"), Tensor):
        raise InputError(f"{module.name}.objective must return a tensor, or a dictionary with one as 'objective'.")
    if terms["objective"].ndim > 1:
        shape = tuple(terms["objective"].shape)
        raise InputError(f"{module.name}.objective gives the shape {shape}; sum it to one value a row, {shape[:1]}.")
    like = terms["objective"]
    terms = {name: torch.as_tensor(term, dtype=like.dtype, device=like.device) for name, term in terms.items()}
    return {name: term.mean() if term.ndim else term for name, term in terms.items()}


def require_finite(module: Any, means: dict[str, float], met_nan: bool = False) -> None:
    largest_weight = torch.stack([w.abs().max() for w in module.parameters() if w.numel()]).max().item()
    if not met_nan and math.isfinite(sum(means.values()) + largest_weight):
        return
    if own_models.is_from_scratch(type(module)) and module._sample.isnan().any():
        cause = f"The rows have gaps, as NaN, which {module.name}.objective must leave out"
    else:
        lower = "a lower one" if module._optimization.optimizer else f"lr={min(module.lr / 10, 0.01):g}"
        cause = f"The likely cause is a learning rate that is too high: try {lower}"
    raise DivergedError(
        f"The objective became NaN or infinite in epoch {module.current_epoch + 1}. {cause}. "
        "Otherwise look for extreme values in the data."
    )


def graphed(module: Any) -> GraphedStep:
    """Return the module's whole step, with its update and its running means, as a CUDA graph."""
    optimizer, kind = module.trainer.optimizers[0], module.device.type

    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        # A cached cast of the weights would freeze them inside the graph.
        with torch.autocast(kind, torch.bfloat16, module.trainer.precision == "bf16-mixed", cache_enabled=False):
            terms = terms_of(module, batch)
        with torch.autocast(kind, enabled=False):
            (loss := -terms["objective"]).backward()
            module._optimization.clip_spike(module.parameters())
            optimizer.step()
        module._train_means.add_means(terms, len(batch))
        return loss.detach()

    return GraphedStep(step, optimizer)


class FrozenParts:
    """A part whose weights are all frozen stays in evaluation mode, so that its BatchNorm statistics stay too."""

    def __init__(self) -> None:
        self._held: list[torch.nn.Module] = []

    def hold(self, module: torch.nn.Module) -> None:
        if not module.training:
            return
        for part in self._held:
            part.train()
        candidates = () if all(weight.requires_grad for weight in module.parameters()) else list(module.modules())[1:]
        self._held = [
            part for part in candidates if part.training and {w.requires_grad for w in part.parameters()} == {False}
        ]
        for part in self._held:
            part.eval()
