"""The activation that a user's network ends in, read from its autograd graph so that a function counts as a layer."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

# The range of each activation's values.
BOUNDED = {
    "sigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "relu": (0.0, torch.inf),
    "softplus": (0.0, torch.inf),
    "exp": (0.0, torch.inf),
}
_REARRANGES = re.compile(
    r"(Unsafe)?View|Reshape|Permute|T(ranspose)?$|(Uns|S)queeze|Slice|Select|Expand|Clone|ToCopy|Alias|Clamp"
)


def last_activation(network: Callable[[Tensor], object], inputs: Tensor) -> str | None:
    """Name the bounded activation that all of the network's outputs come from, if there is one."""
    with torch.inference_mode(False), torch.enable_grad():
        node = getattr(network(inputs.clone().requires_grad_()), "grad_fn", None)
    while node is not None and _REARRANGES.match(name := node.name().partition("Backward")[0]):
        node = node.next_functions[0][0]
    return name.lower() if node is not None and name.lower() in BOUNDED else None
