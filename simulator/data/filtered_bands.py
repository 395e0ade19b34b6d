"""Finding the frequency bands that a high-pass, low-pass or notch filter has removed from strain.

A filter attenuates the signal but not the templates, so the likelihood is wrong wherever it acts, under any PSD.
The tests use the shape that every detector's noise has: a floor that rises towards both ends of the band, and lines
that only add to it.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from chirpsift.simulator.data.psd_estimation import Periodogram
from chirpsift.simulator.data.quantiles import compute_quantile, compute_running_median
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Interval, find_runs

_REFERENCE_FREQUENCIES = np.geomspace(40, 400, 64)  # Hz
_STOP_BAND_RATIO = 0.01  # of the floor in a stop band to the reference level
_HIGH_PASS_RATIO = 0.1  # of the floor at the band's lower edge to its maximum below _MAX_HIGH_PASS_CORNER
_MAX_HIGH_PASS_CORNER = 100.0  # Hz
_NOTCH_RATIO = 0.1  # of the PSD in a notch to the floor on both sides
_FALSE_ALARM_PROBABILITY = 1e-9  # per bin, in Gaussian noise
_MIN_LOW_PASS_STEPS = 4  # of 5% in frequency: broad lines can hide the slope of a low-pass filter's transition band
_FLOOR_WIDTH = 25  # bins of the running median that removes lines
_NOTCH_SIDE_WIDTH = 81  # bins on either side that a notch is compared with


def find_filtered_bands(periodogram: Periodogram, band: Interval, given: Spectrum | None) -> list[Interval]:
    """The disjoint intervals of `band`, in Hz, that a filter has attenuated, transition bands included."""
    in_band = (periodogram.frequencies >= band[0]) & (periodogram.frequencies <= band[1])
    frequencies, psd = periodogram.frequencies[in_band], periodogram.psd[in_band]
    floor = compute_running_median(psd, _FLOOR_WIDTH)
    is_filtered = _find_stop_bands(frequencies, floor) | _find_high_pass(frequencies, floor, periodogram.average_count)
    is_filtered |= _find_notches(psd, periodogram.average_count)
    if given is not None:
        given_psd = np.interp(frequencies, given.frequencies, given.psd.clip(max=1))
        is_filtered |= _find_high_pass_against(psd, given_psd)
    edges = np.r_[band[0], (frequencies[1:] + frequencies[:-1]) / 2, band[1]]
    return [(float(edges[first]), float(edges[stop])) for first, stop in find_runs(is_filtered)]


def _find_high_pass(
    frequencies: NDArray[np.float64], floor: NDArray[np.float64], average_count: float
) -> NDArray[np.bool_]:
    """If the floor falls towards the lower edge, up to 1.2 times its peak's frequency: the filter's corner is near."""
    peak = floor[: max(np.searchsorted(frequencies, _MAX_HIGH_PASS_CORNER), 1)].argmax()
    is_attenuated = floor[0] < _HIGH_PASS_RATIO * min(1, average_count / 4) * floor[peak]
    return is_attenuated & (frequencies < 1.2 * frequencies[peak])


def _find_high_pass_against(psd: NDArray[np.float64], given_psd: NDArray[np.float64]) -> NDArray[np.bool_]:
    """If the strain falls far below a given PSD at the lower edge, up to where the two agree again."""
    if not ((given_psd > 0).all() and given_psd[:_FLOOR_WIDTH].max() < 1e-36):  # invalid, or already excluded
        return np.zeros(len(psd), bool)
    ratio = compute_running_median(psd / given_psd, _FLOOR_WIDTH)
    ratio /= compute_quantile(ratio[: len(ratio) // 4 + 1], 0.5)
    return (ratio[0] < _HIGH_PASS_RATIO) & np.logical_and.accumulate(ratio < 0.9)


def _find_stop_bands(frequencies: NDArray[np.float64], floor: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Where the floor is far below the reference level, extended on both sides until it no longer rises."""
    reference = compute_quantile(np.interp(_REFERENCE_FREQUENCIES, frequencies, floor), 0.7)
    is_stopped = np.zeros(len(floor), bool)

    def get_local_floor(frequency: float) -> float:
        """A low quantile, which the violin modes do not raise."""
        index = np.searchsorted(frequencies, frequency).clip(max=len(floor) - 1)
        half_width = int(0.05 * frequency / (frequencies[1] - frequencies[0]))
        return compute_quantile(floor[max(index - half_width, 0) : index + half_width + 1], 0.2)

    for first, stop in find_runs(floor < _STOP_BAND_RATIO * reference):
        edges = []
        for edge, step in ((frequencies[first], 1 / 1.05), (frequencies[stop - 1], 1.05)):
            step_count = _MIN_LOW_PASS_STEPS if step < 1 and stop == len(floor) else 0
            while get_local_floor(edge * step ** (step_count + 1)) > 1.1 * get_local_floor(edge * step**step_count):
                step_count += 1
            edges.append(edge * step ** (1.4 * step_count + 1))  # a filter of low order has a long tail
        is_stopped |= (frequencies >= edges[0]) & (frequencies <= edges[1])
    return is_stopped


def _find_notches(psd: NDArray[np.float64], average_count: float) -> NDArray[np.bool_]:
    """Narrow dips below the floor on both sides, with twice their half-depth width again on either side."""
    side_floor = np.pad(compute_running_median(psd, _NOTCH_SIDE_WIDTH), _NOTCH_SIDE_WIDTH // 2, "edge")
    ratio = psd / np.minimum(side_floor[: len(psd)], side_floor[-len(psd) :])
    threshold = min(_NOTCH_RATIO, special.gammaincinv(average_count, _FALSE_ALARM_PROBABILITY) / average_count)
    is_notched = np.zeros(len(psd), bool)
    if ratio.min() < threshold:
        for first, stop in find_runs(ratio < 0.5):
            if ratio[first:stop].min() < threshold:
                is_notched[max(first - 2 * (stop - first), 0) : stop + 2 * (stop - first)] = True
    return is_notched
