import numpy as np
import pandas as pd
import pycbc.types
import pytest
from events import build_blip_parameters, covers_truth, get_flag_codes, simulate_event
from gwpy.frequencyseries import FrequencySeries
from gwpy.timeseries import TimeSeries

from chirpsift import InputError
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.priors.prior_text import PriorText


def infer_fast(model, injection, **options):
    return model.infer(injection.strain, injection.gps, injection.psd, **{"seed": 0, "fast": True} | options)


@pytest.mark.parametrize(
    "detectors", [("H1", "L1"), ("H1",), ("L1",), ("V1",), ("L1", "V1"), ("H1", "V1"), ("H1", "L1", "V1")]
)
def test_fast_inference_recovers_signal_and_glitch(detectors, model):
    name = detectors[-1]
    injection = simulate_event(18, {name: build_blip_parameters(60, -0.05)}, detectors=detectors)
    result = infer_fast(model, injection)
    assert result.summary["flags"] == []
    assert covers_truth(result, injection.truth)
    # In H1 alone this noise puts the true frequency at the exact posterior's 0.05% quantile.
    for column in [f"{name}_glitch_{k}" for k in ("snr", "frequency", "gamma", "phase", "time")]:
        low, median, high = result.posterior[column].quantile([0.16, 0.5, 0.84])
        assert abs(median - injection.truth[column]) < 4 * (high - low) / 2, column
    assert result.summary["glitch"].keys() == set(detectors)
    assert result.summary["glitch"][name]["probability"] > 0.99
    assert result.summary["ess"] is None
    assert (result.posterior["mass_1"] >= result.posterior["mass_2"]).all()
    assert np.isfinite(result.posterior).all(axis=None)


def test_fast_inference_with_gwpy_and_pycbc_series(model):
    injection = simulate_event(15)
    strain, psd = injection.strain.items(), injection.psd.items()
    gwpy_series = (
        {name: TimeSeries(s.values, t0=s.start, sample_rate=s.rate) for name, s in strain},
        {name: FrequencySeries(p.psd, frequencies=p.frequencies) for name, p in psd},
    )
    pycbc_series = (
        {name: pycbc.types.TimeSeries(s.values, 1 / s.rate, epoch=s.start) for name, s in strain},
        {name: pycbc.types.FrequencySeries(np.pad(p.psd, (160, 0)), 1 / 16) for name, p in psd},
    )
    first, second = (
        model.infer(s, injection.gps, p, fast=True, seed=1).posterior for s, p in (gwpy_series, pycbc_series)
    )
    pd.testing.assert_frame_equal(first, second)
    assert not first.equals(infer_fast(model, injection).posterior)


def test_fast_inference_with_glitch_probability(model):
    injection = simulate_event(15)
    assert not infer_fast(model, injection, glitch=False).posterior[["H1_glitch", "L1_glitch_snr"]].any(axis=None)
    posterior = infer_fast(model, injection, glitch_probability={"H1": 1, "L1": 0}).posterior
    assert posterior["H1_glitch"].all()
    assert not posterior["L1_glitch"].any()


@pytest.mark.parametrize(
    "options",
    [
        {"fmin": 30},
        {"approximant": "IMRPhenomXP"},
        {"duration": 4, "prior": "bbh"},
        {"prior": PriorText("chi_1 = 0", "test", True)},
    ],
)
def test_fast_inference_with_exact_only_options(options, model):
    with pytest.raises(InputError, match="exact mode"):
        infer_fast(model, simulate_event(15), **options)


@pytest.mark.parametrize(
    "options", [{"samples": 0}, {"sample": 10}, {"prior": "bns"}, {"glitch": False, "glitch_probability": 1}]
)
def test_fast_inference_with_invalid_options(options, model):
    with pytest.raises(InputError):
        infer_fast(model, simulate_event(15), **options)


def test_fast_inference_without_signal(model):
    assert "no_signal" in get_flag_codes(infer_fast(model, simulate_event(0.1)))


def test_fast_inference_with_signal_outside_prior(model):
    assert "prior_edge" in get_flag_codes(
        infer_fast(model, simulate_event(20, chirp_mass=85.0, mass_ratio=0.9), prior="gw150914")
    )


def test_fast_inference_with_second_glitch(model):
    injection = simulate_event(15, {"L1": build_blip_parameters(80, -0.2)})
    injection.strain["L1"] = add_glitch(
        injection.strain["L1"], build_blip_parameters(20, -0.35), injection.gps, injection.psd["L1"]
    )
    assert get_flag_codes(infer_fast(model, injection)) == ["unlike_training"]


def test_fast_inference_with_psd_outside_training_range(model):
    injection = simulate_event(15)
    frequencies, psd = injection.psd["H1"].frequencies, injection.psd["H1"].psd
    injection.psd["H1"] = Spectrum(frequencies, psd * np.where(frequencies > 450, 1e3, 1))
    assert get_flag_codes(infer_fast(model, injection)) == ["unlike_training"]


def test_fast_inference_with_short_segment_for_light_binary(model):
    result = infer_fast(model, simulate_event(20, chirp_mass=7.0, mass_ratio=0.8), duration=8)
    assert "this signal needs 12 s" in result.summary["flags"][0]["message"]


def test_fast_inference_with_prior_file(model):
    injection = simulate_event(15)
    text = "chirp_mass = Uniform(20, 40)\na_1 = Uniform(0, 0.6)\nL1_glitch = 0\n"
    text += "luminosity_distance = LogUniform(100, 3000)"
    weighted, unweighted = (
        infer_fast(model, injection, prior=prior) for prior in (PriorText(text, "test", True), None)
    )
    assert covers_truth(weighted, injection.truth)
    assert weighted.posterior["a_1"].max() <= 0.6
    assert weighted.summary["glitch"]["L1"]["probability"] == 0
    assert weighted.posterior["luminosity_distance"].mean() < unweighted.posterior["luminosity_distance"].mean()


@pytest.mark.usefixtures("default_approximant")
def test_both_modes_with_default_settings(model):
    injection = simulate_event(13, approximant="IMRPhenomXPHM", detectors=("H1", "L1", "V1"))
    for fast in (True, False):
        result = infer_fast(model, injection, fast=fast, ess=30)
        assert result.summary["settings"]["approximant"] == "IMRPhenomXPHM"
        assert covers_truth(result, injection.truth)
