"""Rows that were entered more than once, as against measurements that were repeated."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse.csgraph
import torch
from torch import Tensor

_FEWEST_DISTINCT = 10  # with fewer inputs than this, a table is a design, and its repeats are its sample


def joined(codes: Sequence[np.ndarray]) -> np.ndarray | None:
    """Number from 0 the sets of rows that are linked by equal codes in any of the arrays. None says that none are."""
    codes = [own for own in map(_first_alike, codes) if (own != np.arange(len(own))).any()]
    if not codes:
        return None
    size, to = len(codes[0]), np.concatenate(codes)
    links = scipy.sparse.coo_array((np.ones(len(to), bool), (np.arange(len(to)) % size, to)), (size, size))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def _first_alike(codes: np.ndarray) -> np.ndarray:
    _, first, own = np.unique(codes, return_index=True, return_inverse=True)
    return first[own]


def distinct_rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions of the rows to keep, and for every row the place of its original among them.

    Repeated measurements at one input differ by noise, and tie only through rounding. Where they tie more often than
    that explains, the ties are copies. Otherwise every row is kept.
    """
    every = torch.arange(len(y), device=y.device)
    x = ((x - x.mean(0)) / x.std(0, correction=0).clamp(min=1e-300)).round(decimals=4)  # copies may be rounded anew
    site, row = (part.unique(dim=0, return_inverse=True)[1] for part in (x, torch.column_stack([x, y])))
    count = int(row.max()) + 1
    if count == len(y) or site.max() + 1 < _FEWEST_DISTINCT:
        return every, every
    at_site, same = site.bincount(), row.bincount()
    pairs, ties = (float((sizes * (sizes - 1)).sum()) / 2 for sizes in (at_site, same))
    if ties < 0.9 * pairs:
        if count > 0.95 * len(y):  # the repeats that differ hold the noise up against so few
            return every, every
        means = y.new_zeros(len(at_site)).index_add_(0, site, y) / at_site
        usual_difference = ((at_site[site] * (y - means[site]).square()).sum() / (pairs - ties)).sqrt()
        # Gaussian noise ties in 0.4 of this share of the pairs.
        if ties / pairs <= y.unique().diff().min() / usual_difference:
            return every, every
    original = row.new_zeros(count).scatter_reduce(0, row, every, "amin", include_self=False)[row]
    return original.unique(return_inverse=True)
