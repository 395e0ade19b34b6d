import pytest

from chirpsift.simulator.data.spectra import sample_spectra
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.timeseries import sample_gaussian_strain

NOISE_CENTRE_GPS = 1126259462


@pytest.fixture
def spectra(rng):
    return sample_spectra(rng, DEFAULT_NETWORK)


@pytest.fixture
def sample_noise(spectra, rng):
    """A function that returns Gaussian strain by detector, with the PSDs of `spectra`."""

    def sample(duration=32):
        start = NOISE_CENTRE_GPS - duration // 2
        return {name: sample_gaussian_strain(psd, start, duration, 4096, rng) for name, psd in spectra.items()}

    return sample


@pytest.fixture
def write_table(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return str(tmp_path / "table.csv")

    return write
