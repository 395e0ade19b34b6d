import numpy as np
import pytest

from chirpsift.simulator.vector_fft import compute_fft, compute_ifft, compute_rfft


@pytest.mark.parametrize("length", [77, 1021 * 2, 7 * 256, 13 * 864, 8 * 2 * 9 * 25, 24576])
def test_fft_matches_numpy(length, rng):
    series = rng.standard_normal((2, 2 * length)).astype(np.float32).view(np.complex64)
    expected = series.astype(complex)
    np.testing.assert_allclose(compute_fft(series), np.fft.fft(expected), atol=3e-6 * length**0.5)
    np.testing.assert_allclose(compute_ifft(series), np.fft.ifft(expected), atol=3e-6 / length**0.5)


@pytest.mark.parametrize(("length", "bin_count"), [(4800, 100), (4800, 2401), (4800, 3000), (75, 50), (154, 10)])
def test_rfft_with_cropping_and_padding(length, bin_count, rng):
    series = rng.standard_normal(length).astype(np.float32)
    expected = np.pad(np.fft.rfft(series.astype(float)), (0, bin_count))[:bin_count]
    np.testing.assert_allclose(compute_rfft(series, bin_count), expected, atol=3e-6 * length**0.5)
