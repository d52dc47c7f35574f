"""The values that set the scale of a robust fit, which must not follow its outliers however many or large they are."""

from torch import Tensor

_GAP = 5  # times the distance from the median of the value before
_FARTHEST = 50  # times the median distance


def without_outliers(values: Tensor) -> Tensor:
    """Return the observed values (n,) that lie about their median: the nearer half, and all others up to a gap."""
    values = values[~values.isnan()]
    if not len(values):
        return values
    distances = (values - values.quantile(0.5)).abs()
    outer = distances[(distances >= distances.median()) & (distances > 0)].sort().values
    if not len(outer):
        return values
    is_cut = (outer[1:] > _GAP * outer[:-1]) | (outer[1:] > _FARTHEST * outer[0])
    return values[distances <= outer[int((is_cut.cumsum(0) == 0).sum())]]
