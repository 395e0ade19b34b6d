import numpy as np
import pytest
import torch

from chirpsift.simulator.injection.noise import RecordedNoise
from chirpsift.simulator.io.strain_files import read_strain

GPS = 1126259462.43


def test_recorded_noise_with_excluded_event(spectra, rng, sample_noise):
    recordings = {name: [strain] for name, strain in sample_noise(duration=96).items()}
    source = RecordedNoise(recordings, exclude=[GPS])
    hanford, livingston = (np.array([time for *_, time in source.sample_triggers(name, 300, rng)]) for name in spectra)
    assert abs(np.corrcoef(hanford, livingston)[0, 1]) < 0.2
    assert not ((hanford > GPS - 2) & (hanford < GPS + 10)).any()
    assert torch.view_as_real(source.sample_observation(12, rng).data).var() == pytest.approx(1, abs=0.05)


def test_recorded_noise_variance_with_real_strain(data, rng):
    paths = {name: next((data / "noise").glob(f"*{name}*1128678840*")) for name in ("H1", "L1")}
    source = RecordedNoise({name: [read_strain([path], name)] for name, path in paths.items()}, [1128678900.45])
    assert torch.view_as_real(source.sample_observation(20, rng).data).var() == pytest.approx(1, abs=0.05)
