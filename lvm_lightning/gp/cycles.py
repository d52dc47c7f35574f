"""The cycles in values at regular or irregular times, from the Lomb-Scargle periodogram."""

import numpy as np
import scipy.optimize
import scipy.signal

_OVERSAMPLING = 6  # frequencies for each cycle over the whole span
_MOST_PRODUCTS = 5e7  # of times and frequencies


def strongest_cycles(times: np.ndarray, y: np.ndarray, others: np.ndarray, count: int) -> list[float]:
    """Return the periods of the periodogram's peaks, once y is cleared of a quadratic trend and of the `others`.

    Irregular times show periods far below their mean spacing: down to twice the shortest gap that is common.
    """
    span, distinct = np.ptp(times), np.unique(times)
    t = (times - times.mean()) / span
    trend = np.column_stack([t[:, None] ** np.arange(3), others / others.std(0).clip(1e-300)])
    left = y - trend @ np.linalg.lstsq(trend, y)[0]  # a trend would pass for the longest cycle
    most = min(span / (2 * np.quantile(np.diff(distinct), 0.03)), 20 * len(distinct))
    most = min(most, max(len(distinct) / 2, _MOST_PRODUCTS / (_OVERSAMPLING * len(t))))
    cycles = np.arange(1.5, max(2, most + 1e-6), 1 / _OVERSAMPLING)

    def power(cycles: np.ndarray) -> np.ndarray:
        return np.atleast_1d(scipy.signal.lombscargle(t, left, 2 * np.pi * np.atleast_1d(cycles)))

    def sharpened(peak: float) -> float:
        bounds = peak - 1 / _OVERSAMPLING, min(peak + 1 / _OVERSAMPLING, cycles[-1])
        return scipy.optimize.minimize_scalar(lambda c: -power(c)[0], bounds=bounds).x

    powers = np.concatenate([power(part) for part in np.array_split(cycles, 1 + len(cycles) * len(t) // 200_000)])
    peaks = scipy.signal.find_peaks(np.pad(np.nan_to_num(powers), 1, constant_values=-1))[0] - 1
    return [float(span / sharpened(cycles[j])) for j in peaks[np.argsort(-powers[peaks], kind="stable")[:count]]]
