"""Picture grids for a model of images."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from lvm_lightning._docstrings import is_ours
from lvm_lightning.functional.sampling import thin
from lvm_lightning.reports.exhibit import Exhibit
from lvm_lightning.training.abilities import mean_and_std_of
from lvm_lightning.training.global_state import seeded

_COLUMNS = 12
_TILE = 56  # pixels; smaller images are enlarged by a whole factor


def reconstructions_and_samples(module: Any, rows: Tensor) -> Iterator[Exhibit]:
    as_shown = module.schema.as_shown
    if hasattr(module, "reconstruct"):
        shown = thin(rows, _COLUMNS)
        grid = picture_grid(torch.cat([as_shown(shown), as_shown(module.reconstruct(shown))]), len(shown))
        caption = "Images above, and the model's version of each below."
        yield Exhibit("reconstructions", "Reconstructions", caption, grid)
    if (has_prior := hasattr(module, "sample_latent")) or (hasattr(module, "sample") and not is_ours(type(module))):
        with seeded(0, module.device):
            drawn = module.decode(module.sample_latent(6 * _COLUMNS)) if has_prior else module.sample(6 * _COLUMNS)
        caption = "The expected image at draws from the prior, without pixel noise." * has_prior
        yield Exhibit("samples", "Samples", caption, picture_grid(as_shown(drawn), _COLUMNS))


def image_exhibits(module: Any, rows: Tensor) -> Iterator[Exhibit]:
    yield from reconstructions_and_samples(module, rows)
    if hasattr(module, "decode") and hasattr(module, "embed") and getattr(module, "latent_dim", None):
        images = module.decode(_traversals(mean_and_std_of(module.embed(thin(rows, 1000)))[0]))
        grid = picture_grid(module.schema.as_shown(images), _COLUMNS)
        caption = "Each row moves one latent dimension over the range that the data takes, the most used one first."
        yield Exhibit("traversals", "Latent traversals", caption, grid)


def _traversals(z: Tensor) -> Tensor:
    dimensions = z.var(0, correction=0).argsort(descending=True)[:8]
    points = z.mean(0).repeat(len(dimensions), _COLUMNS, 1)
    for row, dimension in enumerate(dimensions):
        low, high = z[:, dimension].quantile(z.new_tensor([0.005, 0.995]))
        points[row, :, dimension] = low + (high - low) * torch.linspace(0, 1, _COLUMNS).to(z)
    return points.flatten(0, 1)


def picture_grid(images: Tensor, columns: int) -> Image.Image:
    zoom = max(1, _TILE // max(images.shape[2:]))
    images = images if images.shape[1] in (1, 3) else images.mean(1, keepdim=True)
    images = F.interpolate(images.float().cpu(), scale_factor=zoom, mode="bicubic").clamp(0, 1)
    return to_pil_image(make_grid(images, nrow=columns, pad_value=0.5))
