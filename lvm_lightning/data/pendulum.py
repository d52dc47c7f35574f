"""`data=pendulum`: simulated sensors on a pendulum, so that a model of nonlinear series runs without a download."""

import numpy as np

from lvm_lightning._options import Fraction, checked
from lvm_lightning.data.schema import Needs
from lvm_lightning.data.series_arrays import SeriesArray
from lvm_lightning.data.splits.division import Holdout
from lvm_lightning.data.splits.parts import Splits

_SUBSTEPS = 10


def angles(series: int, steps: int, generator: np.random.Generator) -> np.ndarray:
    """Return the angles (series, steps) of pendulums that are pushed at random. A small swing takes 21 steps."""
    angle, speed, path = generator.uniform(-2, 2, series), generator.uniform(-0.7, 0.7, series), []
    for _ in range(steps):
        path.append(angle)
        for _ in range(_SUBSTEPS):
            speed = speed - 0.03 * (np.sin(angle) + 0.01 * speed) + generator.normal(0, 0.005, series)
            angle = angle + 0.03 * speed
    return np.stack(path, 1)


def sensors(angle: np.ndarray) -> np.ndarray:
    """Return the readings of eight sensors along the arc, each of which answers most when the bob is before it."""
    return np.exp(2 * (np.cos(angle[..., None] - np.linspace(-2.1, 2.1, 8)) - 1))


@checked
def pendulum(needs: Needs, *, val_fraction: Fraction | None = None, test_fraction: Fraction | None = 0.2) -> Splits:
    """Simulate 40 series of 60 steps, of which three in ten are missing."""
    generator = np.random.default_rng(0)
    readings = sensors(angles(40, 60, generator))
    readings += generator.normal(0, 0.05, readings.shape)
    readings[generator.random(readings.shape[:2]) < 0.3] = np.nan
    return SeriesArray.of(readings, "pendulum").splits(needs, Holdout(val_fraction, test_fraction))
