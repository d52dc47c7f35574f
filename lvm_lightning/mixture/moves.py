"""Proposals that change the clusters: each gives sums to take the next E-step from."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.cluster import kmeans_plusplus
from torch import Tensor

from lvm_lightning.core.numerics.linalg import squared_distances
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.statistics.sampling import one_in
from lvm_lightning.mixture.inference import Mixture, Sums

_SPLIT_ROWS = 2000
_HALVED_ROWS = 200  # fewer are all needed to find a cut
_CUT_AXES = 30
_SPLIT_STEPS = 25
_HOPELESS = -20  # nats; a split may make up a smaller loss once the other clusters give way


class _Split(NamedTuple):
    gain: float
    halves: Sums


def start(model: Mixture, x: Tensor, most: int, seed: int) -> Sums:
    """Start with too many clusters, around k-means++ centres, because merging is easier than finding a split."""
    x = model.filled(x, x.new_zeros(model.reals(x).shape[1]))
    count, points = min(most, max(2, len(x) // 10), len(x)), model.points(x)
    centers = x.new_tensor(kmeans_plusplus(points.cpu().numpy(), count, random_state=seed)[0])
    # Rounded, so that a change of units cannot tip a tie.
    return model.sums_of(x, squared_distances(points, centers).round(decimals=8).argmin(1))


def merge_gains(model: Mixture, sums: Sums) -> list[tuple[float, int, int]]:
    """Return (gain in the ELBO, j, k) for merging each pair, the best first. The gain omits the lost entropy.

    Where sums cannot be pooled, the clusters' divergence stands in for the loss.
    """
    pairs = torch.triu_indices(len(sums.count), len(sums.count), 1)
    if not model.pools_sums:
        losses = model.divergences(sums).cpu()[*pairs].round(decimals=6)
        return sorted(zip((-losses).tolist(), *pairs.tolist(), strict=True), reverse=True)
    own = model.log_evidence(sums)
    found: list[tuple[float, int, int]] = []
    for j, k in pairs.to(own.device).split(max(1, 2**22 // (sums.moments[0].numel() + sums.tallies.shape[1])), 1):
        a, b = sums.count[j], sums.count[k]
        sizes = (1 + a + b).lgamma() - (1 + a).lgamma() - (1 + b).lgamma() + (1 + a + b).log()
        gains = model.log_evidence(sums.take(j) + sums.take(k)) - own[j] - own[k] + sizes
        found += zip(gains.round(decimals=6).tolist(), j.tolist(), k.tolist(), strict=True)
    return sorted(found, reverse=True)


def without(sums: Sums, *clusters: int) -> Sums:
    return sums.take([k for k in range(len(sums.count)) if k not in clusters])


def merged(sums: Sums, j: int, k: int) -> Sums:
    return joined(without(sums, j, k), sums.take([j]) + sums.take([k]))


def restarted(model: Mixture, sums: Sums, rows: Tensor, *clusters: int) -> Sums | None:
    """Put one cluster in the place of these, and start it from their rows in the sample, if they have any."""
    if not len(rows):
        return None
    filled = model.filled(rows, model.reals(rows).nanmean(0).nan_to_num())
    fresh = model.improved(model.e_step(rows, model.sums_of(filled, rows.new_zeros(len(rows)))))
    return joined(without(sums, *clusters), fresh.times(sums.count[list(clusters)].sum() / len(rows)))


def joined(a: Sums, b: Sums) -> Sums:
    return Sums(
        torch.cat([a.count, b.count]), torch.cat([a.moments, b.moments]), a.entropy, torch.cat([a.tallies, b.tallies])
    )


def split(model: Mixture, cluster: Sums, rows: Tensor, is_sample: bool) -> Sums | None:
    """Return the sums of the best split of a cluster's rows in two, or None if no split promises to raise the ELBO.

    Each candidate is refined on some of the rows. A new cluster has a fixed cost in the ELBO that only many rows can
    repay, so the gain per row on the others is extrapolated to all of the cluster's rows.
    """
    if len(rows) < 4:
        return None
    most = max(_SPLIT_ROWS, 3 * cluster.moments.numel() if model.pools_sums else 0)
    step = max(math.ceil(len(rows) / most), 2 if is_sample and len(rows) >= _HALVED_ROWS else 1)
    chosen = torch.zeros(len(rows), dtype=torch.bool).index_fill_(0, one_in(step, len(rows)), True)
    some, others = rows[chosen], rows[~chosen]
    filled = model.filled(some, model.means(cluster.moments)[0])
    whole = model.improved(model.e_step(some, cluster))
    found = [
        _refine(model, some, model.sums_of(filled, side), model.elbo(whole)) for side in _cuts(model.points(filled))
    ]
    found = [cut for cut in found if cut.halves.count.min() > 0.5 and len(cut.halves.count) == 2]
    if found and len(others):
        whole_bound = model.elbo(whole + model.e_step(others, cluster))
        for place, (gain, halves) in enumerate(found):
            halves += model.e_step(others, halves)
            gain_per_row = max(0.0, _elbo_by_size(model, halves) - whole_bound - gain) / len(others)
            found[place] = _Split(gain + gain_per_row * (float(cluster.count[0]) - len(some)), halves)
    best = max(found, key=lambda cut: round(cut.gain, 6), default=None)
    return best.halves.times(cluster.count[0] / len(rows)) if best and best.gain > _HOPELESS else None


def are_apart(model: Mixture, rows: Tensor, halves: Sums) -> bool:
    """Say whether two clusters, refined on their rows, have a higher ELBO than one does."""
    whole = halves.take([0]) + halves.take([1])
    if _elbo_by_size(model, halves) > model.elbo(whole):
        return True
    return not len(rows) or _refine(model, rows, halves, model.elbo(model.e_step(rows, whole))).gain > 0


def _elbo_by_size(model: Mixture, sums: Sums) -> float:
    return model.elbo(sums.take(sums.count.argsort(descending=True)))


def _cuts(rows: Tensor) -> list[Tensor]:
    """Cut the rows in two along the principal axis, and along the directions of least and of most kurtosis.

    Two groups of equal size show as low kurtosis, and a small group beside a large one as high kurtosis.
    """
    centred = rows - rows.mean(0)
    if min(rows.shape) > 10 * _CUT_AXES:  # all axes would cost the square of the columns
        with seeded(0, rows.device):
            left, lengths, _ = torch.svd_lowrank(centred, _CUT_AXES + 10)
    else:
        left, lengths, _ = torch.linalg.svd(centred, full_matrices=False)
    white = left[:, lengths > 1e-7][:, : min(_CUT_AXES, len(rows) // 3)]
    if not white.shape[1]:
        return []
    axes = torch.linalg.eigh((white * white.square().sum(1, keepdim=True)).T @ white).eigenvectors
    lines = [white[:, 0], _flattest(white, axes), white @ axes[:, -1]] if len(axes) > 1 else [white[:, 0]]
    cuts = []
    for line in lines:
        ordered, below = line.sort().values, torch.arange(1, len(line), device=line.device)
        between = ordered.cumsum(0)[:-1].square() / (below * (len(line) - below))  # two-means, in one dimension
        cuts.append(line > ordered[between.argmax() :][:2].mean())
    return cuts


def _flattest(white: Tensor, axes: Tensor) -> Tensor:
    """Project the rows on the direction of least kurtosis, found by FastICA's fixed point from each of the axes."""
    for _ in range(10):
        axes = F.normalize(3 * axes - len(white) * white.T @ (white @ axes) ** 3, dim=0)
    lines = white @ axes
    return lines[:, lines.pow(4).sum(0).round(decimals=12).argmin()]


def _refine(model: Mixture, rows: Tensor, halves: Sums, whole: float) -> _Split:
    gain = -math.inf
    for step in range(_SPLIT_STEPS):
        halves, before = model.improved(model.e_step(rows, halves)), gain
        gain = _elbo_by_size(model, halves) - whole
        if gain - before < 0.02 or gain + (_SPLIT_STEPS - step) * (gain - before) < _HOPELESS:
            break
    return _Split(gain, halves)
