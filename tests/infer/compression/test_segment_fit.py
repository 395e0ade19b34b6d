import pytest
import torch
from compression_events import PRIOR
from events import fit_segment_reference

from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.priors.source import get_named_prior


def test_fit_segments_with_out_of_window_glitch(model, rng):
    injection = Simulator(get_named_prior("gw150914"), glitch_probability=0).sample_injection(rng)
    expected = {"snr": 300.0, "frequency": 60.0, "gamma": 4.0, "phase": 1.0, "time": -1.3}
    glitched = injection.strain | {
        "L1": add_glitch(injection.strain["L1"], expected, injection.gps, injection.psd["L1"])
    }
    clean, contaminated = (
        fit_segment_reference(model, condition_strain(strain, injection.gps, injection.psd, 12), PRIOR)
        for strain in (injection.strain, glitched)
    )
    assert clean.out_of_window_glitches == []
    [entry] = (transient.to_summary_entry(0, DEFAULT_NETWORK) for transient in contaminated.out_of_window_glitches)
    assert entry.pop("detector") == "L1"
    assert entry == pytest.approx(expected, rel=0.02)
    torch.testing.assert_close(contaminated.summary.snr, clean.summary.snr, atol=0, rtol=0.01)
