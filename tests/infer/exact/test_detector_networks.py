"""The exact mode with Virgo and KAGRA, a band per detector, calibration errors and detector-frame priors."""

from dataclasses import replace
from types import SimpleNamespace

import bilby
import numpy as np
import oracles
import pytest
from events import build_blip_parameters, covers_truth, run_command, simulate_event, write_envelope
from scipy.special import logsumexp, ndtri

from chirpsift import InputError
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.exact.anchors import build_anchors
from chirpsift.infer.exact.initialisation import build_initial_state
from chirpsift.infer.exact.likelihood_setup import build_likelihood
from chirpsift.infer.exact.posterior_table import build_weighted_table
from chirpsift.infer.likelihood.marginalisation import IntegrationSize
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.result import Result
from chirpsift.infer.sampling.proposals import Points
from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.simulator import write_injections
from chirpsift.simulator.numerics import to_parameter_batch

HLV = ("H1", "L1", "V1")


def fit_injection(model, injection, **options):
    config = AnalysisConfig(**{"gps": injection.gps, "prior": "bbh", "duration": 4, "fmax": 300} | options)
    request = AnalysisRequest.from_config(config, tuple(injection.strain), model.metadata)
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 4.0, request.bands)
    return request, segment, model.fit_references([segment], request)[0]


def set_up_likelihood(model, injection, rng, **options):
    """The likelihood, points from the initial proposal, and the part of a result that the oracle reads."""
    request, segment, fit = fit_injection(model, injection, **options)
    state = build_initial_state(model.checkpoint, segment, fit, request, rng)
    result = SimpleNamespace(segment=segment, summary={"settings": request.config.model_dump()})
    return build_likelihood(state.problem, state.typical_points, state.snr, 0.01), state.typical_points, result


def select_likeliest_rows(likelihood, points, rng):
    points = points.take(slice(60))
    log_likelihood, extrinsic = likelihood(points, IntegrationSize(100, 15), rng)
    draws = WeightedSamples(points=points, log_weight=log_likelihood, auxiliary=extrinsic)
    return build_weighted_table(likelihood, draws, AntiGlitch(), rng).nlargest(6, "log_likelihood")


@pytest.mark.parametrize(
    ("detectors", "options"),
    [
        (HLV, {}),
        (("L1", "V1"), {}),
        (("H1", "V1"), {"fmin": {"V1": 50}, "fmax": {"H1": 200, "others": 300}}),
        (("H1", "K1", "L1", "V1"), {"reference_frequency": 50}),
    ],
)
def test_log_likelihood_with_virgo_glitch_against_bilby_antiglitch(detectors, options, model, rng, tmp_path):
    source = {"chirp_mass": 40.0, "approximant": "IMRPhenomXPHM"}
    injection = simulate_event(18, {"V1": build_blip_parameters(60, -0.03, 45)}, detectors=detectors, **source)
    calibration = {"V1": write_envelope(tmp_path / "envelope.txt", 0.1, 0.1)} if options else {}
    options = options | {"approximant": "IMRPhenomXPHM", "calibration": calibration}
    likelihood, points, result = set_up_likelihood(model, injection, rng, **options)
    rows = select_likeliest_rows(likelihood, points, rng)
    np.testing.assert_allclose(rows["log_likelihood"], oracles.compute_log_likelihoods(result, rows), rtol=0, atol=0.1)
    assert (rows["V1_glitch_snr"] > 30).all()
    assert (rows["network_optimal_snr"] > 12).all()


@pytest.mark.parametrize("approximant", ["IMRPhenomPv2", "IMRPhenomXPHM"])
def test_conditional_calibration_errors_against_prior_draws(approximant, model, rng, tmp_path):
    """At the true binary and glitch, both estimates have one mean, and the conditional one has less variance."""
    glitch = build_blip_parameters(20, 0.0)
    injection = simulate_event(25, {"L1": glitch}, detectors=("L1", "V1"), approximant=approximant)
    calibration = dict.fromkeys(injection.strain, write_envelope(tmp_path / "envelope.txt", 0.06, 0.06))
    options = {"approximant": approximant, "calibration": calibration, "glitch_probability": {"L1": 1, "V1": 0}}
    likelihood, _, _ = set_up_likelihood(model, injection, rng, **options)
    parameterisation, count = likelihood.parameterisation, 1200
    binary = ndtri(parameterisation.binary.encode(to_parameter_batch(injection.truth)))
    x = np.column_stack([binary, parameterisation.glitch_components[0].encode(to_parameter_batch(glitch))])
    points = Points(np.ones(count, int), x.repeat(count, 0))
    assert likelihood.calibration.is_conditional
    conditional = likelihood(points, IntegrationSize(500, 21), rng).log_likelihood
    likelihood.calibration.is_conditional = False
    unconditional = likelihood(points, IntegrationSize(500, 21), rng).log_likelihood
    assert conditional.std() < 0.6 * unconditional.std()
    assert logsumexp(conditional) == pytest.approx(logsumexp(unconditional), abs=0.4)


def test_detector_frame_prior_against_bilby(model, rng, tmp_path):
    injection = simulate_event(15, detectors=HLV)
    start, prior_path = injection.gps + 0.01, tmp_path / "frame.prior"
    prior_path.write_text(f"zenith = 1.1\nazimuth = 4.0\nL1_time = Uniform({start}, {start + 0.004})")
    likelihood, points, result = set_up_likelihood(model, injection, rng, prior=str(prior_path), glitch=False)
    rows = select_likeliest_rows(likelihood, points, rng)
    np.testing.assert_allclose(rows["log_likelihood"], oracles.compute_log_likelihoods(result, rows), rtol=0, atol=0.1)
    draws = likelihood.parameterisation.binary.sample(20, rng)
    ra, dec = (np.append(rows[name], draws[name]) for name in ("ra", "dec"))
    times = np.append(rows["geocent_time"], injection.gps + draws["time"].numpy())
    interferometers = bilby.gw.detector.InterferometerList(["H1", "L1"])
    for *sky, time in zip(ra, dec, times, strict=True):
        assert sky == pytest.approx(bilby.gw.utils.zenith_azimuth_to_ra_dec(1.1, 4.0, time, interferometers), abs=1e-6)
        assert -1e-6 < time + interferometers[1].time_delay_from_geocenter(*sky, time) - start < 0.004001
    assert rows["L1_time"].between(start - 1e-6, start + 0.004001).all()


def test_build_anchors_with_source_in_ligo_blind_spot(model):
    injection = simulate_event(14, detectors=HLV, ra=0.1, dec=-0.8)
    assert injection.truth["V1_snr"] > 12
    request, _, fit = fit_injection(model, injection, glitch=False)
    assert [anchor.detectors for anchor in build_anchors(model.checkpoint, fit, request.joint_prior, False)] == [HLV]
    ligo_only = replace(model.checkpoint, metadata=model.metadata.model_copy(update={"detectors": HLV[:2]}))
    anchors = build_anchors(ligo_only, fit, request.joint_prior, False)
    assert [anchor.detectors for anchor in anchors] == [("H1", "L1"), ("V1",)]
    assert anchors[1].share > anchors[0].share
    assert float(anchors[1].fit.summary.network_snr) == pytest.approx(injection.truth["V1_snr"], abs=3)


def test_commands_with_virgo_and_detector_band(tmp_path):
    injection = simulate_event(20, {"V1": build_blip_parameters(40, -0.3)}, detectors=HLV)
    write_injections([injection], tmp_path)
    out, options = tmp_path / "out" / "0000", ["--events", tmp_path / "events.csv", "--out", tmp_path / "out"]
    assert run_command("infer", *options, "--fast") == 0
    assert covers_truth(Result.read(out), injection.truth, ["chirp_mass", "ra", "dec", "V1_glitch_time"])
    options += ["--prior", "bbh", "--ess", 20, "--workers", 1, "--seed", 0, "--duration", 4, "--fmax", 300]
    assert run_command("infer", *options, "--fmin", "v1:50", "--reference-frequency", 30, "--force") == 0
    result = Result.read(out)
    assert result.summary["detectors"] == list(HLV)
    assert result.segment.detector_bands == {"V1": (50, 300)}
    assert covers_truth(result, injection.truth, ["chirp_mass", "ra", "dec", "V1_glitch_time"])
    assert "V1" in (out / "report.html").read_text()
    assert run_command("subtract", out) == 0
    cleaned = condition_strain(result.subtract(), injection.gps, injection.psd, 4.0, (50, 300)).whiten(["V1"])
    assert float(cleaned.data.abs().square().sum()) < 2 * 1000 + injection.truth["V1_snr"] ** 2 + 250


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fmin": {"V1": 30}}, "fmin was given for V1, but no strain"),
        ({"fmin": {"L1": 995}}, "fmin=995 and fmax=1000 in L1"),
        ({"fmin": {"L1": 2}}, "within 5 to 8192 Hz"),
        ({"fmin": {"L1": 30}, "fast": True}, "only the band"),
        ({"reference_frequency": 50, "fast": True}, "only a reference frequency of 20 Hz"),
    ],
)
def test_request_with_bad_frequency(options, expected, model):
    with pytest.raises(InputError, match=expected):
        AnalysisRequest.from_config(AnalysisConfig.parse(options | {"gps": 1e9}, "Options"), HLV[:2], model.metadata)
