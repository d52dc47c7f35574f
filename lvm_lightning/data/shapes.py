"""Small pictures whose causes are known, for measuring disentanglement."""

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeFloat, PositiveInt

from lvm_lightning._options import Fraction, Seed, checked
from lvm_lightning.data.images import ByLabel, conditioned_on_labels, split_images
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Part, Splits

_SIDE = 16
_SHAPES = np.array(["disc", "square", "cross"])


def draw_shapes(factors: pd.DataFrame) -> np.ndarray:
    """Return pictures (n, side, side) of one shape each, whose edges are a pixel wide."""
    shape, size, x, y, brightness = (factors[name].to_numpy()[:, None, None] for name in factors)
    middles = np.arange(_SIDE) + 0.5
    across, down = np.abs(middles - x), np.abs(middles[:, None] - y)
    longer, shorter = np.maximum(across, down), np.minimum(across, down)
    outside = np.select(
        [shape == "disc", shape == "square"],
        [np.hypot(across, down) - size, longer - 0.9 * size],
        np.maximum(longer - 1.1 * size, shorter - 0.4 * size),
    )
    return brightness * np.clip(0.5 - outside, 0, 1)


@checked
def shapes(
    needs: Needs,
    *,
    count: PositiveInt = 6000,
    noise: NonNegativeFloat = 0.1,
    val_fraction: Fraction | None = 0.1,
    test_fraction: Fraction | None = 0.2,
    split_seed: Seed = 0,
    condition: ByLabel = None,
) -> Splits:
    """Draw pictures from five independent factors, and add Gaussian noise to each pixel. The label is the shape."""
    random = np.random.default_rng(0)
    factors = pd.DataFrame({"shape": random.choice(_SHAPES, count), "size": random.uniform(2.5, 4.5, count)})
    factors[["x", "y"]] = random.uniform(5, _SIDE - 5, (count, 2))
    factors["brightness"] = random.uniform(0.5, 1, count)
    pixels = draw_shapes(factors) + random.normal(0, noise, (count, _SIDE, _SIDE))
    images = Part(torch.from_numpy(pixels).float()[:, None], factors["shape"].to_numpy(object), factors=factors)
    splits = split_images("shapes", images, needs, Holdout(val_fraction, test_fraction, split_seed))
    return conditioned_on_labels(splits, condition, needs)
