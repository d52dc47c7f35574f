"""First scores for the levels of unordered categories, by which they can stand among numbers."""

import torch
from torch import Tensor

from lvm_lightning.data.statistics.scaling import center_and_scale

_COMPONENTS = 3


def category_scores(rows: Tensor, columns: list[int], levels: int) -> Tensor:
    """Return (columns, levels): the scores of variance 1 that the other columns' principal components explain best."""
    if not columns:
        return rows.new_zeros(0, levels)
    indicators = (rows[:, columns, None] == torch.arange(levels)).to(rows)
    shares = (indicators.sum(0) + 0.5) / (indicators.sum((0, 2))[:, None] + 0.5 * levels)
    coded = (indicators - shares * indicators.sum(2, keepdim=True)) / shares.sqrt()
    numbers = rows[:, [j for j in range(rows.shape[1]) if j not in columns]]
    center, scale = center_and_scale(numbers)
    table = torch.cat([((numbers - center) / scale).nan_to_num(0, 0, 0), coded.flatten(1)], 1)
    components = torch.linalg.svd(table, full_matrices=False).U[:, :_COMPONENTS]
    others = table @ (table.T @ components) - coded.transpose(0, 1) @ (coded.permute(1, 2, 0) @ components)
    axes = torch.linalg.svd(coded.permute(1, 2, 0) @ others, full_matrices=False).U[..., 0]
    return axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign() / shares.sqrt()
