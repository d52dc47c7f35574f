"""Convolutions in the layout of memory that a CPU runs fastest."""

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
