import itertools
from typing import ClassVar

import numpy as np
import pytest
import torch
from bilby_antiglitch.source import antiglitch
from scipy import signal, stats

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.grid import get_segment_grid
from chirpsift.simulator.data.spectra import sample_psds
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import GLITCH_WINDOW, SNR_RANGE, AntiGlitch, find_glitch_models, get_glitch_model
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.numerics import TAU, index_parameters

GPS, DURATION = 1126259462.0, 12.0
GRID = get_segment_grid(DURATION)
FREQUENCIES = GRID.frequencies.numpy()


def test_antiglitch_against_bilby_antiglitch(rng):
    psd = sample_psds(GRID.frequencies, 1, rng, detectors=DEFAULT_NETWORK)[0, 0]
    glitches = AntiGlitch().sample((30,), 1, rng)
    whitened = AntiGlitch().compute_whitened(glitches, GRID.frequencies, GRID.compute_whitening_filter(psd))
    actual = whitened / (4 / DURATION / psd).sqrt()
    for i in range(30):
        glitch = {name: float(value) for name, value in index_parameters(glitches, i).items()}
        amplitude = glitch["snr"] * np.sqrt(DURATION) / 2
        expected = antiglitch(
            FREQUENCIES,
            psd.numpy(),
            0,
            amplitude,
            glitch["frequency"],
            glitch["phase"] / 2,
            glitch["time"],
            glitch["gamma"],
        )
        assert np.linalg.norm(actual[i].numpy() - expected) / np.linalg.norm(expected) < 1e-3


class BroadAntiGlitch(AntiGlitch):
    """An indirect subclass of GlitchModel."""

    name = "broad-antiglitch"
    shape_ranges: ClassVar = {"frequency": (30.0, 200.0), "gamma": (0.5, 2.0)}


@pytest.fixture(params=find_glitch_models())
def glitch_model(request):
    return get_glitch_model(request.param)


def test_get_glitch_model_with_indirect_subclass():
    class UnnamedAntiGlitch(AntiGlitch):
        pass

    assert type(get_glitch_model("Broad_AntiGlitch")) is BroadAntiGlitch
    assert type(get_glitch_model("antiglitch")) is AntiGlitch
    with pytest.raises(InputError, match=r"Unknown glitch model 'blip'.* antiglitch.* sine-gaussian"):
        get_glitch_model("blip")


def test_glitch_model_sample_distribution(glitch_model, rng):
    samples = glitch_model.sample((2000, 2), 0.25, rng)
    assert tuple(samples) == glitch_model.parameters
    assert all(value.shape == (2000, 2) and value.dtype == torch.float64 for value in samples.values())
    is_present = samples["snr"] > 0
    assert is_present.double().mean() == pytest.approx(0.25, abs=0.03)
    priors = {name: stats.loguniform(*bounds) for name, bounds in glitch_model.shape_ranges.items()}
    priors["snr"] = stats.loguniform(*SNR_RANGE)
    priors["phase"] = stats.uniform(0, TAU)
    priors["time"] = stats.uniform(GLITCH_WINDOW[0], np.ptp(GLITCH_WINDOW))
    for name, prior in priors.items():
        values = samples[name][is_present].numpy()
        assert (prior.pdf(values) > 0).all(), name
        assert stats.kstest(values, prior.cdf).pvalue > 1e-4, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_glitch_model_norm_equals_snr(glitch_model, dtype, rng):
    glitches = glitch_model.sample((10, 2), 0.7, rng)
    psd = sample_psds(GRID.frequencies, 1, rng, detectors=DEFAULT_NETWORK)
    whitened = glitch_model.compute_whitened(glitches, GRID.frequencies, GRID.compute_whitening_filter(psd).to(dtype))
    assert (whitened.shape, whitened.real.dtype) == ((10, 2, len(FREQUENCIES)), dtype)
    np.testing.assert_allclose(whitened.norm(dim=-1), glitches["snr"], rtol=1e-4)


def test_glitch_model_phase_and_time_convention(glitch_model, rng):
    glitches = glitch_model.sample((10,), 1, rng)
    whitened = glitch_model.compute_whitened(glitches, GRID.frequencies, torch.ones_like(GRID.frequencies))
    sign = glitch_model.compute_spectrum(glitches, GRID.frequencies).sgn()  # an arch's h0 oscillates
    expected_phase = glitches["phase"][:, None] - TAU * glitches["time"][:, None] * GRID.frequencies
    torch.testing.assert_close(whitened, torch.polar(whitened.abs(), expected_phase) * sign)


def test_glitch_model_time_series_against_whitened(glitch_model, spectra):
    glitch = {name: (low * high) ** 0.5 for name, (low, high) in glitch_model.shape_ranges.items()}
    glitch |= {"snr": 50.0, "phase": 1.0, "time": -0.2}
    strain = add_glitch(Strain(np.zeros(16 * 2048), GPS - 12, 2048), glitch, GPS, spectra["H1"], glitch_model, GRID)
    observation = condition_strain({"H1": strain}, GPS, spectra, DURATION).whiten(["H1"])
    parameters = {name: torch.tensor(value, dtype=torch.float64) for name, value in glitch.items()}
    expected = glitch_model.compute_whitened(parameters, GRID.frequencies, observation.whitening_filter[0, 0])
    assert (observation.data[0, 0] - expected).norm() < 0.01 * glitch["snr"]


@pytest.mark.parametrize(("frequency", "modulation"), [(35.0, 0.2), (110.0, 0.08), (25.0, 0.9)])
def test_scattered_light_against_time_domain_formula(frequency, modulation):
    """The real time series of one arch, with its phase at 0."""
    half_count = round(4096 / (4 * modulation))
    time = np.arange(-half_count, half_count + 1) / 4096
    series = signal.windows.tukey(len(time), 0.2) * np.cos(frequency / modulation * np.sin(TAU * modulation * time))
    padded = np.roll(np.pad(series, (0, int(DURATION) * 4096 - len(series))), -half_count)
    expected = np.fft.rfft(padded)[np.rint(FREQUENCIES * DURATION).astype(int)]
    shape = {"frequency": torch.tensor(frequency), "modulation": torch.tensor(modulation)}
    actual = get_glitch_model("scattered-light").compute_spectrum(shape, GRID.frequencies).numpy()
    np.testing.assert_allclose(actual, expected / np.abs(expected).max(), atol=0.01)  # the negative-frequency term


@pytest.mark.parametrize("name", ["antiglitch", "sine-gaussian", "broad-antiglitch"])
def test_glitch_model_narrowest_against_measured_width(name):
    """The width is half the range of ln f over which h0 is within exp(-1/2) of its peak: a Gaussian's sigma."""
    glitch_model = get_glitch_model(name)
    ranges, step = glitch_model.shape_ranges, 1e-3
    corners = torch.tensor(list(itertools.product(*ranges.values())), dtype=torch.float64)
    frequencies = torch.arange(0, 10, step, dtype=torch.float64).exp()
    amplitude = glitch_model.compute_spectrum(dict(zip(ranges, corners.T, strict=True)), frequencies)
    min_width = int((amplitude > np.exp(-0.5)).sum(-1).min()) * step / 2
    assert 0.5 * min_width < glitch_model.narrowest(ranges) < 1.05 * min_width
