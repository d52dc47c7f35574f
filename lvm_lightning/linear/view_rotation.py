"""The change of z's coordinates that raises the bound of a model with views, and so sorts shared from private factors.

Under W R and R^-1 z, with C = sum E[z z'] and M_v = E[W'W] of view v, the bound changes as (Klami et al., 2015)

    -tr(R^-1 C R^-T) / 2 + (d - n) log |R| - sum_v,i (shape + d_v / 2) log(rate + r_i' M_v r_i / 2)
"""

import torch
from torch import Tensor

_STEPS = 8
_LENGTHS = 1.0, 0.3, 0.1, 0.02, 0.0
_MOST_COUPLING = 0.99


def improving_map(second: Tensor, rows: int, grams: Tensor, sizes: Tensor, shape: float, rate: float) -> Tensor:
    """Take Newton's steps in R = I + E. Near a white z, the Hessian couples only E_ij with E_ji."""
    identity, excess = torch.eye(len(second)).to(second), sizes.sum() - rows
    total, weights, lengths = identity, shape + sizes / 2, second.new_tensor(_LENGTHS)[:, None, None]
    for _ in range(_STEPS if len(second) else 0):
        norms, own = grams.diagonal(dim1=1, dim2=2), second.diagonal()
        alpha = weights / (rate + norms / 2)
        gradient = second + excess * identity - (grams * alpha[:, None]).sum(0)
        curvature = own + norms.T @ alpha
        most = _MOST_COUPLING * (curvature * curvature.T).sqrt()
        coupling = (own + own[:, None] + excess).clamp(-most, most)
        step = (curvature.T * gradient - coupling * gradient.T) / (curvature * curvature.T - coupling.square())
        step = step.diagonal_scatter(gradient.diagonal() / (2 * own.clamp(min=rows)))

        maps = identity + lengths * step
        inverses = torch.linalg.inv_ex(maps).inverse
        values = excess * torch.linalg.slogdet(maps).logabsdet - (inverses @ second * inverses).sum((1, 2)) / 2
        values -= (weights * (rate + (grams @ maps[:, None] * maps[:, None]).sum(2) / 2).log()).sum((1, 2))
        values = values.nan_to_num(-torch.inf)
        best = (values > values.max() - 1e-9 * rows).byte().argmax()  # the longest of those that tie within rounding
        total, second, grams = (
            total @ maps[best],
            inverses[best] @ second @ inverses[best].T,
            maps[best].T @ grams @ maps[best],
        )
    return total
