"""The products and convolutions that a VAE's work needs, with nothing between them but Adam."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from lvm_lightning.core.training.private_api import bypass_adam_checks
from lvm_lightning.parts.dense import Dense


def adam_over(weights: list[nn.Parameter]) -> torch.optim.Adam:
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    bypass_adam_checks(optimizer := torch.optim.Adam(weights, lr=1e-9, fused=True))
    return optimizer


def mlp_epoch(rows: int, batch: int, pixels: int, hidden: int) -> Callable[[], None]:
    """The five large products: each large layer's output and weights' gradient, and the last one's input's gradient."""
    first, last, x = Dense(pixels, hidden), Dense(hidden, pixels), torch.randn(batch, pixels)
    optimizer = adam_over([first.weight, last.weight])

    @torch.no_grad()
    def epoch() -> None:
        for _ in range(0, rows, batch):
            logits = last.product(units := first.product(x, first.weight), last.weight)
            optimizer.zero_grad()
            last.weight.grad = last.product(logits.T, units.T)
            first.weight.grad = first.product(last.product(logits, last.weight.T).T, x.T)
            optimizer.step()

    return epoch


def mlp_scores(draws: int, pixels: int, hidden: int) -> Callable[[], None]:
    """The decoder's last product, for every draw."""
    last, units = Dense(hidden, pixels), torch.randn(2000, hidden)

    @torch.no_grad()
    def scores() -> None:
        for _ in range(0, draws, len(units)):
            last.product(units, last.weight)

    return scores


def conv_epoch(networks: nn.Module, run: Callable[[], object], steps: int) -> Callable[[], None]:
    """Each layer with weights that `run` calls, forward and backward, on inputs that keep their channels last."""
    calls = []
    layers = [part for part in networks.modules() if isinstance(part, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
    hooks = [layer.register_forward_hook(lambda *call: calls.append(call)) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()
    calls = [(copy.deepcopy(layer), *rest) for layer, *rest in calls]  # the model's own weights must stay
    optimizer, work = adam_over([layer.weight for layer, *_ in calls]), []
    for layer, (x,), y in calls:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        inputs, gradient = (torch.randn_like(each, memory_format=layout) for each in (x, y))
        work.append((layer, inputs.requires_grad_(x.requires_grad), gradient))

    def epoch() -> None:
        for _ in range(steps):
            for layer, inputs, gradient in work:
                torch.autograd.grad(layer(inputs), [layer.weight, inputs][: 1 + inputs.requires_grad], gradient)
            optimizer.step()

    return epoch
