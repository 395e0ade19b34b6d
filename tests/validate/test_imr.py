"""The inspiral-merger-ringdown test."""

import json

import lalsimulation
import numpy as np
import pandas as pd
import pytest
from events import run_command, simulate_event

from chirpsift.infer.default_prior import round_outwards
from chirpsift.infer.model import Model
from chirpsift.simulator.remnant import compute_remnant
from chirpsift.validate.imr import compute_isco_frequency


def test_compute_remnant_known_values():
    nonspinning = pd.DataFrame([dict.fromkeys(("a_1", "a_2", "tilt_1", "tilt_2", "chi_p"), 0.0)])
    remnant = compute_remnant(nonspinning.assign(mass_1=50, mass_2=50, mass_ratio=1))
    assert remnant.iloc[0].tolist() == pytest.approx([95.16, 0.6864], rel=1e-3)


def test_compute_isco_frequency_known_values():
    assert compute_isco_frequency(10, 0) == pytest.approx(439.7, rel=1e-3)
    radius = lalsimulation.SimRadiusKerrISCO(0.7)
    assert compute_isco_frequency(10, 0.7) == pytest.approx(439.7 * 6**1.5 / (radius**1.5 + 0.7), rel=1e-3)


def test_imr_with_default_prior(model, tmp_path, monkeypatch):
    injection = simulate_event(20, detectors=("L1",))
    result = model.infer(injection.strain, injection.gps, injection.psd, glitch=False, ess=50, seed=0, duration=4)
    result.save(tmp_path, report=False)
    monkeypatch.setattr("chirpsift.infer.sampling.smc.PARTICLE_COUNT", 250)
    priors, analyse = [], Model.analyse_segment
    monkeypatch.setattr(Model, "analyse_segment", lambda *args: priors.append(args[2].prior) or analyse(*args))
    assert run_command("imr", tmp_path, "--ess", 100) == 0
    for bounds in (priors[0].chirp_mass, priors[0].distance):  # rounding them later would look like a widening
        assert round_outwards(*bounds, (0, np.inf)) == bounds
    summary, samples = json.loads((tmp_path / "imr.json").read_text()), pd.read_csv(tmp_path / "imr.csv")
    assert 100 < summary["split_frequency"] < 170
    assert summary["gr_quantile"] < 0.99
    full_band_snr = result.posterior["network_optimal_snr"].median()
    assert np.hypot(summary["inspiral"]["snr"], summary["merger_ringdown"]["snr"]) == pytest.approx(
        full_band_snr, abs=1
    )
    wide, narrow = (entry["source_prior"]["chirp_mass"] for entry in (summary["merger_ringdown"], result.summary))
    assert wide[0] < narrow[0] < narrow[1] <= wide[1]
    for name, interval in summary["deviations"].items():
        assert samples["weight"] @ (samples[f"deviation_{name}"] < interval["high"]) == pytest.approx(0.95, abs=0.01)
