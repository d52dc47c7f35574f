"""A linear layer that picks the faster matrix library for the CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from lvm_lightning.core.numerics.tracing import is_concrete
from lvm_lightning.core.training.private_api import has_onednn_product, onednn_product

_LARGE = 100_000  # weights


def _prefers_onednn() -> bool:
    """MKL, torch's default, leaves the AVX-512 of an AMD CPU unused, and is otherwise the faster. SSE4a marks AMD."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases cannot tell
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_onednn_product() and has_avx512 and bool(capabilities.get("sse4a"))


class Dense(nn.Linear):
    onednn = _prefers_onednn()

    def product(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return a b' + bias, without gradients, by the library that suits this layer."""
        return onednn_product(a, b, bias) if self._suits_onednn() else nn.functional.linear(a, b, bias)

    def _suits_onednn(self) -> bool:
        return self.onednn and self.weight.dtype == torch.float32 and self.weight.numel() >= _LARGE

    def forward(self, x: Tensor) -> Tensor:
        """oneDNN's product has no derivatives, so it serves only where none can be asked for."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        is_plain = x.is_cpu and is_concrete(x) and is_concrete(self.weight)
        return self.product(x, self.weight, self.bias) if is_plain else super().forward(x)
