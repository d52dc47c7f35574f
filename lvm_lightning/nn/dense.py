"""A linear layer that picks the faster matrix library for the CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.training.internals import has_onednn_product, onednn_has_bfloat16, onednn_product

_LARGE = 100_000  # weights


def _prefers_onednn() -> bool:
    """MKL, torch's default, leaves the AVX-512 of an AMD CPU unused, and is otherwise the faster. SSE4a marks AMD."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases cannot tell
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_onednn_product() and has_avx512 and bool(capabilities.get("sse4a"))


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return onednn_product(x, weight, bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_x = onednn_product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, onednn_product(grad.T, x.T), grad.sum(0)


class Dense(nn.Linear):
    onednn = _prefers_onednn()

    def product(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return a b' + bias, without gradients, by the library that suits this layer."""
        return onednn_product(a, b, bias) if self._suits_onednn() else nn.functional.linear(a, b, bias)

    def _suits_onednn(self) -> bool:
        return self.onednn and self.weight.dtype == torch.float32 and self.weight.numel() >= _LARGE

    def forward(self, x: Tensor) -> Tensor:
        if self._suits_onednn() and x.is_cpu and not torch.compiler.is_compiling():  # which includes exporting
            if not torch.is_autocast_enabled("cpu"):
                return _OneDNNLinear.apply(x, self.weight, self.bias)
            if torch.get_autocast_dtype("cpu") == torch.bfloat16 and onednn_has_bfloat16():
                return _OneDNNLinear.apply(x.bfloat16(), self.weight, self.bias)
        return super().forward(x)
