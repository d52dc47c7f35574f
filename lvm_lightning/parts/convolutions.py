"""Convolutions that halve or double an image's sides, in the forms that oneDNN runs fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def channels_last(x: Tensor) -> Tensor:
    """`torch.vmap` refuses the memory format of this name."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class Halving(nn.Conv2d):
    """A 3 x 3 convolution of stride 2. Its output has its channels last in memory, whatever the input has."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        # The stored weight keeps its layout, which Adam's moments in a checkpoint must share.
        return F.conv2d(x, channels_last(self.weight), self.bias, 2, 1)


class Doubling(nn.ConvTranspose2d):
    """A 4 x 4 transposed convolution of stride 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        """A few output channels would leave the CPU's vectors half empty. Then each of the four pixels of a 2 x 2
        square gets channels of its own, in a plain convolution, and they are interleaved afterwards."""
        is_narrow = self.out_channels <= (3 if torch.is_grad_enabled() else 6)
        if not (is_narrow and x.is_cpu) or output_size or torch.compiler.is_compiling():
            return super().forward(x, output_size)
        taps = self.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(2, 4).permute(3, 5, 1, 0, 2, 4)
        bias = None if self.bias is None else self.bias.repeat(4)
        squares = F.conv2d(x, channels_last(taps.flatten(0, 2)), bias, padding=1)
        n, _, height, width = squares.shape
        pixels = squares.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)
        return pixels.reshape(n, 2 * height, 2 * width, self.out_channels)[:, 1:-1, 1:-1].permute(0, 3, 1, 2)
