"""Picture grids for a model of images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from lvm_lightning._docstrings import is_ours
from lvm_lightning.core import tasks
from lvm_lightning.core.abilities import mean_and_std_of, takes_rows
from lvm_lightning.core.reports.common import under_conditions_of
from lvm_lightning.core.reports.section import Section
from lvm_lightning.core.training.global_state import seeded
from lvm_lightning.data.splits.parts import Part

_COLUMNS = 12
_TILE = 56  # pixels; smaller images are enlarged by a whole factor


def reconstructions_and_samples(module: Any, part: Part) -> Iterator[Section]:
    as_shown, few = module.schema.as_shown, part.thinned(_COLUMNS)
    if takes_rows(module, "reconstruct"):
        grid = picture_grid(
            torch.cat([as_shown(few.rows), as_shown(module.reconstruct(few.rows, **few.given))]), len(few)
        )
        caption = "Images above, and the model's version of each below."
        yield Section("reconstructions", "Reconstructions", caption, grid)
    if (has_prior := hasattr(module, "sample_latent")) or (hasattr(module, "sample") and not is_ours(type(module))):
        given = under_conditions_of(module, part, count := 6 * _COLUMNS)
        with seeded(0, module.device):
            drawn = given.decode(given.sample_latent(count)) if has_prior else given.sample(count)
        caption = "The expected image at draws from the prior, without pixel noise." if has_prior else ""
        yield Section("samples", "Samples", caption, picture_grid(as_shown(drawn), _COLUMNS))


def filled_holes(module: Any, part: Part) -> Iterator[Section]:
    holed = part.take(np.flatnonzero(part.rows.isnan().flatten(1).any(1))).thinned(_COLUMNS)
    if len(holed) and takes_rows(module, "impute"):
        filled, std = map(torch.from_numpy, tasks.impute_images(tasks.given(module, holed.conditions), holed.rows))
        (black, white), as_shown = module.schema.pixel_range, module.schema.as_shown
        grid = picture_grid(torch.cat([as_shown(holed.rows), as_shown(filled), 2 * std / (white - black)]), len(holed))
        caption = "Images with their holes in grey, then filled, then the standard deviation: white is half the range."
        yield Section("holes", "Filled holes", caption, grid)


def image_sections(module: Any, part: Part) -> Iterator[Section]:
    yield from reconstructions_and_samples(module, part)
    yield from filled_holes(module, part)
    if hasattr(module, "decode") and takes_rows(module, "embed") and getattr(module, "latent_dim", None):
        some = part.thinned(1000)
        z = mean_and_std_of(module.embed(some.rows, **some.given))[0]
        points = _traversals(z.reshape(len(z), -1)).view(-1, *z.shape[1:])
        images = tasks.given(module, None if some.conditions is None else some.conditions[:1]).decode(points)
        grid = picture_grid(module.schema.as_shown(images), _COLUMNS)
        caption = "Each row moves one latent dimension over the range that the data takes, the most used one first."
        yield Section("traversals", "Latent traversals", caption, grid)


def _traversals(z: Tensor) -> Tensor:
    dimensions = z.var(0, correction=0).argsort(descending=True)[:8]
    points = z.mean(0).repeat(len(dimensions), _COLUMNS, 1)
    for row, dimension in enumerate(dimensions):
        low, high = z[:, dimension].quantile(z.new_tensor([0.005, 0.995]))
        points[row, :, dimension] = low + (high - low) * torch.linspace(0, 1, _COLUMNS).to(z)
    return points.flatten(0, 1)


def picture_grid(images: Tensor, columns: int, is_exact: bool = False) -> Image.Image:
    """With `is_exact`, pixels are enlarged to squares of their own 8-bit value, and not smoothed."""
    zoom = max(1, _TILE // max(images.shape[2:]))
    images = images if images.shape[1] in (1, 3) else images.mean(1, keepdim=True)
    images = images.float().cpu().nan_to_num(0.5) + is_exact * 0.5 / 255  # `to_pil_image` rounds down
    images = F.interpolate(images, scale_factor=zoom, mode="nearest-exact" if is_exact else "bicubic").clamp(0, 1)
    return to_pil_image(make_grid(images, nrow=columns, pad_value=0.5))
