"""The graded-response likelihood (Samejima, 1969): P(x > k | z) = sigmoid(eta + d_k), with falling intercepts d_k.

An answer is its position from 0. Intercepts are (columns, most levels - 1), with -FAR beyond a column's own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FAR = 200.0  # a logit that stands for infinity, and keeps all gradients finite
PROBIT_VARIANCE = 1.702**2  # of the normal noise whose curve is closest to the logistic one


def intercepts_of(raw: Tensor, levels: Tensor) -> Tensor:
    """Turn free numbers into falling intercepts: the first itself, then each gap through a softplus."""
    falling = torch.cat([raw[:, :1], -F.softplus(raw[:, 1:]) - 1e-6], 1).cumsum(1)
    return falling.where(torch.arange(1, raw.shape[1] + 1, device=raw.device) < levels[:, None], -FAR)


def raw_for(cells: Tensor, levels: Tensor, stretch: Tensor | float = 1.0) -> Tensor:
    """Return the free numbers under which answers have their observed shares at eta = 0, times `stretch`."""
    counts = (cells[..., None] == torch.arange(int(levels.max()), device=cells.device)).sum(0) + 0.5
    counts = counts.to(cells) * (torch.arange(counts.shape[1], device=cells.device) < levels[:, None])
    above = 1 - counts.cumsum(1)[:, :-1] / counts.sum(1, keepdim=True)
    logits = above.logit(1e-6) * stretch
    return torch.cat([logits[:, :1], (-logits.diff(dim=1)).clamp(1e-3, 20).expm1().log()], 1)


def _edges(intercepts: Tensor) -> Tensor:
    far = intercepts.new_full((len(intercepts), 1), FAR)
    return torch.cat([far, intercepts, -far], 1)


def _between(upper: Tensor, lower: Tensor, eta: Tensor) -> Tensor:
    """sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which cancels nothing."""
    return F.logsigmoid(eta + upper) + F.logsigmoid(-eta - lower) + (-(lower - upper).clamp(max=-1e-30).expm1()).log()


def edges_of(cells: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intercepts on either side of each answer. Cells (n, columns) have no gaps."""
    edges, places = _edges(intercepts).T, cells.long()
    return edges.gather(0, places), edges.gather(0, places + 1)


def log_prob(cells: Tensor, eta: Tensor, intercepts: Tensor) -> Tensor:
    """Return log P(cell) for eta (..., n, columns)."""
    return _between(*edges_of(cells, intercepts), eta)


def log_chances(eta: Tensor, intercepts: Tensor) -> Tensor:
    """Return log P of every level: (..., columns) -> (..., columns, levels)."""
    edges = _edges(intercepts)
    return _between(edges[:, :-1], edges[:, 1:], eta[..., None])


def sample(eta: Tensor, intercepts: Tensor) -> Tensor:
    return ((eta + torch.rand_like(eta).logit(1e-12))[..., None] + intercepts > 0).sum(-1).double()


def median_and_chance(chances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median answer, which respects the order as the likeliest does not, and its probability."""
    median = (chances.cumsum(-1) < 0.5).sum(-1, keepdim=True).clamp(max=chances.shape[-1] - 1)
    return median[..., 0].double(), chances.gather(-1, median)[..., 0].clamp(max=1)
