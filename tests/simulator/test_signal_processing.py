"""The compiled replacements of SciPy's functions, against the originals."""

import numpy as np
import pytest
from scipy import interpolate, ndimage, signal

from chirpsift.simulator.data.highpass import apply_highpass, compute_highpass_gain
from chirpsift.simulator.data.periodograms import BLACKMAN, HANN, POWER_UNIT, FrameWindow, compute_periodograms
from chirpsift.simulator.data.quantiles import compute_quantile, compute_running_median
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.splines import compute_spline_matrix


@pytest.mark.parametrize(("low", "rate"), [(20, 4096), (10, 16384), (35, 1000)])
def test_highpass_matches_scipy(low, rate, rng):
    values, frequencies = 100 + rng.standard_normal(3 * rate).cumsum(), np.linspace(5, 400)
    sections = signal.butter(8, 0.65 * low, "highpass", fs=rate, output="sos")
    expected = signal.sosfiltfilt(sections, values, padlen=rate // 4)
    np.testing.assert_allclose(apply_highpass(values, low, rate), expected, atol=1e-6)
    expected_gain = np.abs(signal.freqz_sos(sections, frequencies, fs=rate)[1]) ** 2
    np.testing.assert_allclose(compute_highpass_gain(frequencies, low, rate), expected_gain, rtol=1e-6)


@pytest.mark.parametrize(("name", "coefficients", "size"), [("hann", HANN, 4096), ("blackman", BLACKMAN, 82)])
def test_periodograms_match_scipy(name, coefficients, size, rng):
    strain, window = Strain(1e-21 * rng.standard_normal(10 * size), 0, 1000), FrameWindow(coefficients, size)
    frequencies = window.get_frequencies(strain.rate)
    length = 2 * (len(frequencies) - 1)
    expected = signal.spectrogram(strain.values, strain.rate, name, size, size // 2, length, detrend=False)[2][1:-1]
    power = compute_periodograms(strain, np.arange(19) * size // 2, window, slice(1, -1))
    np.testing.assert_allclose(power.astype(float) * POWER_UNIT, expected, atol=2e-5 * expected.mean())
    with pytest.raises(ValueError, match="exceed"):
        compute_periodograms(strain, np.array([9 * size + 1]), window, slice(1, -1))


@pytest.mark.parametrize(("count", "width"), [(500, 25), (500, 81), (60, 81)])
def test_running_median_with_ties(count, width, rng):
    values = 1e-46 * 10.0 ** rng.integers(-8, 8, count)
    expected = ndimage.median_filter(values, width, mode="mirror")
    np.testing.assert_allclose(compute_running_median(values, width), expected, rtol=1e-6)
    assert compute_quantile(values, 0.7) == pytest.approx(np.quantile(values, 0.7), abs=0)


@pytest.mark.parametrize("condition", ["natural", "not-a-knot"])
def test_spline_matrix_matches_scipy(condition, rng):
    knots, values, points = rng.uniform(0.5, 2, 9).cumsum(), rng.standard_normal(9), np.linspace(0, 16)
    expected = interpolate.CubicSpline(knots, values, bc_type=condition)(points)
    np.testing.assert_allclose(values @ compute_spline_matrix(knots, points, condition == "natural"), expected)
