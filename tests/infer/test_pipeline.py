"""The pipeline's choice of the window centre, the segment and the prior, through `Model.infer`."""

from dataclasses import replace

import numpy as np
import pytest
from events import SOURCE, build_blip_parameters, covers_truth, get_flag_codes, simulate_event
from scipy import signal, stats

from chirpsift.infer.default_prior import DefaultPrior
from chirpsift.simulator.data.spectra import Spectrum, sample_spectra
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import get_named_prior

EXACT_OPTIONS = {"ess": 100, "seed": 0, "workers": 1}


def get_edge_message(result):
    return " ".join(flag["message"] for flag in result.summary["flags"] if flag["code"] == "prior_edge")


@pytest.mark.parametrize("fast", [True, False])
def test_infer_with_offset_trigger(fast, model):
    injection = simulate_event(20)
    expected, result = (
        model.infer(injection.strain, injection.gps + offset, injection.psd, fast=fast, **EXACT_OPTIONS | {"ess": 400})
        for offset in (0, -0.45)
    )
    assert get_flag_codes(result) == []
    assert result.summary["settings"]["gps"] == injection.gps - 0.45
    assert result.summary["window_centre"] == result.build_request().config.gps == result.segment.gps
    for name in ("chirp_mass", "mass_ratio", "chi_eff", "luminosity_distance", "geocent_time"):
        assert stats.ks_2samp(result.posterior[name], expected.posterior[name]).statistic < 0.12, name


def test_infer_with_strain_ending_two_seconds_after_trigger(model):
    injection = simulate_event(20)
    strain = {
        name: series.slice_samples(0, series.get_index(injection.gps + 2)) for name, series in injection.strain.items()
    }
    result = model.infer(strain, injection.gps, injection.psd, fast=True, seed=0)
    assert get_flag_codes(result) == []
    assert covers_truth(result, injection.truth)


@pytest.mark.parametrize(("chirp_mass", "duration"), [(6.0, 16), (250.0, 8)])
def test_infer_at_extreme_chirp_mass(chirp_mass, duration, model):
    injection = simulate_event(15, chirp_mass=chirp_mass, mass_ratio=0.9)
    result = model.infer(injection.strain, injection.gps, injection.psd, **EXACT_OPTIONS)
    assert get_flag_codes(result) == []
    assert covers_truth(result, injection.truth)
    assert result.segment.duration == duration
    fast_result = model.infer(injection.strain, injection.gps, injection.psd, fast=True, seed=0)
    assert get_flag_codes(fast_result) == []
    assert covers_truth(fast_result, injection.truth)


def test_infer_at_15000_mpc(model):
    rng = np.random.default_rng(0)
    spectra = {
        name: Spectrum(psd.frequencies, psd.psd / 400) for name, psd in sample_spectra(rng, DEFAULT_NETWORK).items()
    }
    source = SOURCE | {"chirp_mass": 70.0, "luminosity_distance": 15000.0}
    injection = Simulator(get_named_prior("bbh"), spectra=spectra).inject(to_parameter_batch(source), {}, rng)
    result = model.infer(injection.strain, injection.gps, injection.psd, **EXACT_OPTIONS)
    assert get_flag_codes(result) == []
    assert covers_truth(result, injection.truth)
    assert result.posterior["luminosity_distance"].max() < 0.8 * result.summary["source_prior"]["distance"][1]
    fast_result = model.infer(injection.strain, injection.gps, injection.psd, prior="bbh", fast=True, seed=0)
    assert "luminosity_distance = 5000" in get_edge_message(fast_result)


def test_infer_widens_truncating_bounds(model, monkeypatch):
    injection = simulate_event(20)
    true_distance = injection.truth["luminosity_distance"]
    narrow_prior = DefaultPrior(injection.gps, (15.0, 28.0), (10.0, round(true_distance, -2)), 0.05)
    monkeypatch.setattr(DefaultPrior, "from_merger", lambda *_: narrow_prior)
    result = model.infer(injection.strain, injection.gps, injection.psd, **EXACT_OPTIONS)
    bounds = result.summary["source_prior"]
    assert get_flag_codes(result) == []
    assert result.summary["prior_widenings"] >= 1
    assert bounds["chirp_mass"] == [15, 45]
    assert result.posterior["luminosity_distance"].quantile(0.99) < 0.9 * bounds["distance"][1]


@pytest.mark.parametrize("offset", [-0.085, 0.35])
def test_infer_with_named_prior_and_offset_trigger(offset, model):
    injection = simulate_event(20)
    result = model.infer(injection.strain, injection.gps + offset, injection.psd, "bbh", fast=True, seed=0)
    assert result.summary["window_centre"] == injection.gps + offset
    assert "geocent_time" in get_edge_message(result)


@pytest.mark.parametrize("fast", [True, False])
def test_infer_without_noise(fast, model):
    injection, noise = simulate_event(20), simulate_event(1e-9)
    strain = {
        name: replace(series, values=series.values - noise.strain[name].values)
        for name, series in injection.strain.items()
    }
    result = model.infer(strain, injection.gps, injection.psd, fast=fast, **EXACT_OPTIONS)
    assert get_flag_codes(result) == []
    assert result.summary["noise_free_detectors"] == ["H1", "L1"]
    assert result.posterior["chirp_mass"].median() == pytest.approx(injection.truth["chirp_mass"], abs=1)


def test_infer_heavy_prior_on_glitch_without_signal(model):
    """Most of this prior is undetectable, so that mode's posterior mass follows from the glitch-only evidence."""
    injection = simulate_event(0.01, {"L1": build_blip_parameters(14, 0.0, frequency=45.0, gamma=3.0)})
    result = model.infer(injection.strain, injection.gps, injection.psd, "bbh_heavy", **EXACT_OPTIONS)
    undetectable_mass = (result.posterior["network_optimal_snr"] < 5).mean()
    assert "no_signal" in get_flag_codes(result)
    assert 0.5 < undetectable_mass * np.exp(result.summary["log_bayes_factor_signal"]) < 1.5


def test_infer_with_high_pass_inside_band(model):
    injection, sections = simulate_event(20), signal.butter(8, 35, "highpass", fs=4096, output="sos")
    strain = {name: replace(s, values=signal.sosfiltfilt(sections, s.values)) for name, s in injection.strain.items()}
    [flag] = model.infer(strain, injection.gps, fast=True, seed=0).summary["flags"]
    assert flag["code"] == "unlike_training"
    assert "a filter has removed 20 to" in flag["message"]
    result = model.infer(strain, injection.gps, **EXACT_OPTIONS)
    assert get_flag_codes(result) == []
    assert set(result.summary["excluded_bands"]) == {"H1", "L1"}
    assert covers_truth(result, injection.truth)
