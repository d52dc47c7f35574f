"""The networks and parameters that a user's kernel holds. Their weights are searched with the hyperparameters."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.gp.hyperparameters import Hyperparameters
from lvm_lightning.gp.kernels import Kernel


class KernelNetworks(nn.Module):
    """Gives a kernel float64 copies of what it or its class holds, and calls it with weights from the vector."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        held = {name: v for owner in (*type(kernel).__mro__[::-1], kernel) for name, v in vars(owner).items()}
        if isinstance(kernel, nn.Module):
            held |= dict(kernel.named_children()) | dict(kernel.named_parameters(recurse=False))
        for name, value in held.items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, copy.deepcopy(value))
        self._kernel = (kernel,)  # not as a submodule
        self.double().eval()
        self.shapes = {name: weight.shape for name, weight in self.named_parameters()}
        self.learned = [torch.full((weight.numel(),), weight.requires_grad) for weight in self.parameters()]
        self.requires_grad_(False)
        self.at = slice(0)

    @property
    def is_empty(self) -> bool:
        return not [*self.children(), *self.parameters()]

    def join(self, vector: Hyperparameters) -> None:
        if self.shapes:
            self.at = vector.add_weights(
                torch.cat([weight.flatten() for weight in self.parameters()]), torch.cat(self.learned)
            )

    def call(self, method: str, values: Tensor, *inputs: Tensor, **keywords: Tensor) -> Tensor:
        flat, weights = values[self.at], {}
        if len(flat):  # else the kernel keeps its weights, which the search has not learned
            pieces = flat.split([shape.numel() for shape in self.shapes.values()])
            weights = {
                name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
            }
        return torch.func.functional_call(self.to(values.device), weights, (method, *inputs), keywords)

    def forward(self, method: str, *inputs: Tensor, **keywords: Any) -> Tensor:
        kernel = self._kernel[0]
        vars(kernel).update(dict(self.named_children()) | dict(self.named_parameters(recurse=False)))
        return getattr(kernel, method)(*inputs, **keywords)
