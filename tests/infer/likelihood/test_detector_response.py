"""Each detector's SNRs against bilby's."""

import numpy as np
import oracles
import pytest
from events import simulate_event
from exact_runs import run_exact


@pytest.mark.parametrize("approximant", ["IMRPhenomPv2", "IMRPhenomXPHM"])
def test_detector_snrs_against_bilby(approximant, model):
    injection = simulate_event(20, approximant=approximant, chirp_mass=40.0)
    result = run_exact(model, injection, approximant=approximant, glitch=False, ess=10, duration=4)
    rows = result.posterior.drop_duplicates()[:8]
    likelihood = oracles.build_likelihood(result, rows)
    for row in rows.to_dict("records"):
        source = {name: row[name] for name in oracles.SOURCE_NAMES.split()}
        polarisations = likelihood.waveform_generator.frequency_domain_strain(source)
        for detector in likelihood.interferometers:
            signal = detector.get_detector_response(polarisations, source)
            expected = np.sqrt(detector.optimal_snr_squared(signal)).real, detector.matched_filter_snr(signal).real
            actual = row[f"{detector.name}_optimal_snr"], row[f"{detector.name}_matched_filter_snr"]
            assert actual == pytest.approx(expected, abs=0.01)
