import numpy as np
import pycbc.psd
import pycbc.types
import pytest
import torch

from chirpsift.simulator.data.psd_estimation import estimate_median_mean_psd, estimate_psd
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.injection.timeseries import sample_gaussian_strain
from chirpsift.validate.psd import measure_filter_variance


def test_estimate_median_mean_psd_against_pycbc(sample_noise):
    strain = sample_noise(duration=30)["H1"]
    series = pycbc.types.TimeSeries(strain.values, 1 / strain.rate)
    expected = pycbc.psd.welch(series, 4 * 4096, 2 * 4096, avg_method="median-mean")
    np.testing.assert_allclose(estimate_median_mean_psd(strain).psd[80:4000], expected.numpy()[80:4000], rtol=1e-6)


@pytest.mark.parametrize("glitch", [False, True])
def test_estimate_psd_matched_filter_variance(glitch):
    predicted, independent, _ = measure_filter_variance(25, seed=0, glitch=glitch).mean(0)
    assert predicted == pytest.approx(1, abs=0.015)  # the standard error is 0.005
    assert independent == pytest.approx(1, abs=0.04)


def test_estimate_psd_with_line(rng):
    frequencies = np.arange(10, 2048, 1 / 16)
    spectrum = Spectrum(frequencies, 1e-46 * (1 + 1 / ((frequencies - 60) ** 2 + 0.03**2)))
    estimate = estimate_psd(sample_gaussian_strain(spectrum, 0, 32, 4096, rng))
    psd = estimate.interpolate_psd(torch.tensor([50.0, 60.0, 70.0]).double()) / 1e-46
    assert psd[1] > 100
    np.testing.assert_allclose(psd[[0, 2]], 1, rtol=0.35)
