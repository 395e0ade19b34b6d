"""Exact analyses whose glitches are marginalised as sums of fitted components."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest
from events import build_blip_parameters, covers_truth, get_flag_codes, simulate_event
from exact_runs import run_exact

from chirpsift.cli.terminal import show_result
from chirpsift.infer.exact.analysis import sample_initial_proposal
from chirpsift.infer.exact.glitch_selection import select_glitches
from chirpsift.infer.results.result import Result
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.glitches import ComplexGlitchModel, get_glitch_model
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.numerics import compute_phasor
from chirpsift.validate.crosscheck.likelihood import build_likelihood

OPTIONS = {"approximant": "IMRPhenomPv2", "ess": 100, "samples": 2000, "workers": 1, "duration": 4}
BLIPS = build_blip_parameters(60, -0.06), build_blip_parameters(30, 0.03, 150, 6)
ARCH = {"snr": 30.0, "frequency": 45.0, "modulation": 0.25, "phase": 2.0, "time": -0.2}


class Chirplet(ComplexGlitchModel):
    name = "chirplet"
    shape_ranges: ClassVar = {"frequency": (100.0, 400.0), "dispersion": (1.0, 4.0)}

    def compute_waveform(self, glitch, frequencies):
        squared_offset = (6 * (frequencies / glitch["frequency"][..., None] - 1)) ** 2
        return (-squared_offset).exp() * compute_phasor(glitch["dispersion"][..., None] * squared_offset)


def add_glitches(injection, glitches, model_name="antiglitch"):
    strain = injection.strain["L1"]
    for glitch in glitches:
        strain = add_glitch(strain, glitch, injection.gps, injection.psd["L1"], get_glitch_model(model_name))
    return replace(injection, strain=injection.strain | {"L1": strain})


def covers_glitch(result, label, glitch):
    truth = {f"{label}_{name}": value + (name == "time") * result.segment.gps for name, value in glitch.items()}
    return covers_truth(result, truth, truth)


def compute_subtraction_error(result, clean, **options):
    """The SNR of the difference between L1's glitch-subtracted strain and the strain without glitches."""
    subtracted, expected = (
        condition_strain({"L1": strain["L1"]}, clean.gps, clean.psd, 8).whiten(["L1"]).data
        for strain in (result.subtract(**options), clean.strain)
    )
    return float((subtracted - expected).norm())


@pytest.fixture(scope="module")
def clean():
    return simulate_event(18)


@pytest.fixture(scope="module")
def two_blip_result(model, clean):
    return run_exact(model, add_glitches(clean, BLIPS), **OPTIONS)


def test_infer_with_two_antiglitches(two_blip_result, clean):
    summary = two_blip_result.summary
    assert get_flag_codes(two_blip_result) == []
    assert covers_truth(two_blip_result, clean.truth)
    assert covers_glitch(two_blip_result, "L1_glitch", BLIPS[0])
    assert covers_glitch(two_blip_result, "L1_glitch2", BLIPS[1])
    assert summary["glitch"]["L1"]["probability"] == 1
    assert summary["glitch"]["H1"]["probability"] < 0.5
    assert list(summary["sampled_glitches"]) == ["H1_glitch"]


def test_marginal_log_likelihood_against_bilby(two_blip_result):
    rows = two_blip_result.posterior.query("H1_glitch == 0").drop_duplicates()[:10]
    likelihood = build_likelihood(two_blip_result, two_blip_result.build_request(), [])
    expected = [likelihood.log_likelihood_ratio(dict(row)) for _, row in rows.iterrows()]
    np.testing.assert_allclose(rows["log_likelihood"], expected, rtol=0, atol=0.1)


@pytest.mark.parametrize("approximant", ["IMRPhenomPv2", "IMRPhenomXPHM"])
def test_extrinsic_integral_approximates_marginal_likelihood_with_precession(approximant, model, two_blip_result):
    source = {"mass_ratio": 0.15, "theta_jn": 1.3, "a_1": 0.9, "tilt_1": 1.4, "approximant": approximant}
    injection = add_glitches(simulate_event(20, **source), BLIPS)
    request = two_blip_result.build_request(approximant=approximant)
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 4)
    draws = sample_initial_proposal(
        model.checkpoint, segment, model.fit_references([segment], request)[0], request, 200
    )
    corrections = draws.auxiliary.log_correction[np.argsort(-draws.log_weight)[:50]]
    assert 0 < corrections.std() < 0.3


def test_saved_components_subtraction_and_report(two_blip_result, clean, tmp_path, capsys):
    two_blip_result.save(tmp_path)
    result = Result.read(tmp_path)
    # Eight complex coefficients absorb noise of SNR 4, and a draw adds as much again in quadrature.
    assert compute_subtraction_error(result, clean) < 6.5
    assert compute_subtraction_error(result, clean) < compute_subtraction_error(result, clean, draw=3) < 9
    reconstruction = result.reconstruct(20)["L1"]
    assert reconstruction.snr["glitch"][1] == pytest.approx(np.hypot(60, 30), abs=4)
    assert reconstruction.q_scan((-0.5, 0.2))["energy"].max() > 200
    assert reconstruction.q_scan((-0.5, 0.2), cleaned=True)["energy"].max() < 100
    show_result(result.summary, tmp_path)
    assert "L1_glitch2" in (tmp_path / "report.html").read_text()
    assert "+0.030" in capsys.readouterr().out


def test_infer_with_scattered_light_by_default(model, clean):
    result = run_exact(model, add_glitches(clean, [ARCH], "scattered-light"), **OPTIONS | {"duration": 8})
    loudest = max(result.summary["glitch_components"], key=lambda component: component["snr"])
    assert loudest["model"] == "scattered-light"
    assert get_flag_codes(result) == []
    assert covers_truth(result, clean.truth)
    assert covers_glitch(result, loudest["label"], ARCH)
    assert compute_subtraction_error(result, clean) < 6.5


def test_infer_with_complex_plugin_model(model, clean):
    glitch = {"snr": 40.0, "frequency": 200.0, "dispersion": 2.5, "phase": 2.0, "time": -0.1}
    result = run_exact(model, add_glitches(clean, [glitch], "chirplet"), glitch_model="chirplet", **OPTIONS)
    assert get_flag_codes(result) == []
    assert covers_glitch(result, "L1_glitch", glitch)
    assert result.posterior[["H1_glitch", "L1_glitch"]].mean().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("snr", "glitches", "source"),
    [
        (80, {}, {"chirp_mass": 60.0}),
        (60, {}, {"mass_ratio": 0.2, "theta_jn": 1.4, "a_1": 0.8}),
        (45, {}, {"mass_ratio": 0.2, "theta_jn": 1.4, "a_1": 0.8, "detectors": ("L1",)}),
        (70, {}, {"chirp_mass": 15.0, "mass_ratio": 0.06, "theta_jn": 1.2, "a_1": 0.62, "tilt_1": 1.46}),
        (15, {"L1": build_blip_parameters(500, -0.05)}, {}),
    ],
)
def test_select_glitches_without_extra_components(snr, glitches, source, model, two_blip_result):
    injection = simulate_event(snr, glitches, **source)
    request = replace(two_blip_result.build_request(duration=8), detectors=tuple(injection.strain))
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 8)
    assert select_glitches(segment, model.fit_references([segment], request)[0], request).marginalised == ()
