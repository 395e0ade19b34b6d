import gc
import time

import numpy as np
import pytest
from events import build_blip_parameters, covers_truth, get_flag_codes, simulate_event
from exact_runs import run_exact

from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.simulator.waveforms import WaveformGenerator


def test_infer_reproducibility_across_worker_counts(model):
    injection = simulate_event(12, {"H1": build_blip_parameters(30, -0.1)})
    one, two = (run_exact(model, injection, workers=workers, ess=100) for workers in (1, 2))
    np.testing.assert_allclose(one.posterior, two.posterior, rtol=1e-6)
    assert one.summary["distinct_samples"] == len(one.posterior.drop_duplicates())
    weight = np.exp(one.weighted["log_weight"] - one.weighted["log_weight"].max())
    assert weight.sum() ** 2 / (weight**2).sum() == pytest.approx(one.summary["ess"])


def test_infer_with_glitch_on_early_inspiral(model):
    injection = simulate_event(25, {"H1": build_blip_parameters(60, -0.7, 45, 12)}, chirp_mass=9.5)
    result = run_exact(model, injection)
    assert result.summary["flags"] == []
    assert covers_truth(result, injection.truth | {"H1_glitch2_snr": 60}, ("chirp_mass", "chi_eff", "H1_glitch2_snr"))


def test_infer_with_slow_waveforms_meets_max_time(model, monkeypatch):
    """Each waveform advances the clock by 10 s, so the usual set-up alone would take 540 s."""
    compute_polarisations, monotonic, delays = WaveformGenerator.compute_polarisations, time.monotonic, []

    def generate_slowly(self, source, frequencies, spacing=None):
        delays.append(10 * len(source["phase"]) * (spacing is not None))
        return compute_polarisations(self, source, frequencies, spacing)

    injection = simulate_event(12)
    monkeypatch.setattr(WaveformGenerator, "compute_polarisations", generate_slowly)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(delays))
    result = model.infer(injection.strain, injection.gps, injection.psd, "bbh", seed=0, workers=1, max_time=500)
    assert 300 < sum(delays) <= 520
    assert result.summary["draws"] > 10
    assert "low_ess" in get_flag_codes(result)


def test_infer_releases_likelihood_without_garbage_collection(model):
    """A campaign's memory would otherwise grow between the rare collections that the command line allows."""
    injection = simulate_event(15)
    gc.collect()
    count_before = sum(type(value) is JointLikelihood for value in gc.get_objects())
    gc.disable()
    try:
        model.infer(injection.strain, injection.gps, injection.psd, "bbh", ess=20, samples=50, seed=0, workers=1)
        assert sum(type(value) is JointLikelihood for value in gc.get_objects()) == count_before
    finally:
        gc.enable()
