"""Analyses of real LIGO strain, compared with published posteriors."""

import numpy as np
import pytest
import torch
from events import SOURCE, covers_truth, get_flag_codes

from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.data.psd_estimation import estimate_psd
from chirpsift.simulator.injection.timeseries import add_glitch, add_signal
from chirpsift.simulator.io.strain_files import read_strain
from chirpsift.validate.o1_events import GW170814, O1_EVENTS

GW150914 = O1_EVENTS[0]
REAL_GLITCH_GPS = 1266281982.656


def compute_interval(samples):
    return np.quantile(samples, [0.05, 0.95])


@pytest.mark.parametrize("published_psd", [True, False])
@pytest.mark.parametrize("event", O1_EVENTS, ids=lambda event: event.name)
def test_fast_mode_agrees_with_2_ogc(event, published_psd, model, data):
    psd = event.read_spectra(data) if published_psd else None
    result, published = (
        model.infer(event.read_strain(data), event.gps, psd, fast=True, seed=0),
        event.read_posterior(data),
    )
    for name in ("chirp_mass", "luminosity_distance"):
        low, high = compute_interval(published[name])
        assert low < result.posterior[name].median() < high
    assert result.summary["flags"] == []


XFAIL_INTERVAL_WIDTH = pytest.mark.xfail(reason="1.4 times as wide as the exact mode's")


@pytest.mark.parametrize(
    "event",
    [GW150914, pytest.param(O1_EVENTS[1], marks=XFAIL_INTERVAL_WIDTH), O1_EVENTS[2]],
    ids=lambda event: event.name,
)
def test_fast_mode_chirp_mass_width_against_exact(event, model, data):
    inputs = event.read_strain(data), event.gps, event.read_spectra(data)
    fast, exact = (
        np.ptp(compute_interval(model.infer(*inputs, fast=fast, ess=500, seed=0).posterior["chirp_mass"]))
        for fast in (True, False)
    )
    assert 1 / 1.3 < fast / exact < 1.3


@pytest.mark.parametrize("lead_time", [0.2, 0.02])
def test_fast_mode_with_blip_on_gw150914(lead_time, model, data):
    strain, psd = GW150914.read_strain(data), GW150914.read_spectra(data)
    merger = 1126259462.416 - GW150914.gps  # in L1
    blip = {"snr": 70.0, "frequency": 100.0, "gamma": 5.0, "phase": 1.0, "time": merger - lead_time}
    strain["L1"] = add_glitch(strain["L1"], blip, GW150914.gps, psd["L1"])
    result = model.infer(strain, GW150914.gps, psd, fast=True, seed=0)
    assert result.summary["glitch"]["L1"]["probability"] > 0.99
    assert result.summary["glitch"]["H1"]["probability"] < 0.5
    assert result.posterior["L1_glitch_snr"].median() == pytest.approx(70, abs=5)
    assert result.posterior["L1_glitch_time"].median() - GW150914.gps == pytest.approx(blip["time"], abs=1e-3)
    low, high = compute_interval(GW150914.read_posterior(data)["chirp_mass"])
    assert low < result.posterior["chirp_mass"].median() < high


def test_exact_mode_agrees_with_2_ogc_on_gw150914(model, data):
    result = model.infer(GW150914.read_strain(data), GW150914.gps, prior=GW150914.prior, seed=0)
    assert result.summary["flags"] == []
    for name, published in GW150914.read_posterior(data).items():
        assert abs(result.posterior[name].median() - published.median()) < 0.3 * published.std(), name


def test_exact_mode_agrees_with_2_ogc_on_gw170814(model, data):
    strain, spectra = GW170814.read_strain(data), GW170814.read_spectra(data)
    result = model.infer(strain, GW170814.gps, spectra, GW170814.prior, glitch=False, ess=1200, seed=0, workers=1)
    sky = {name: GW170814.read_samples(data)[name] for name in ("ra", "dec")}
    for name, published in GW170814.read_posterior(data).assign(**sky).items():
        assert abs(result.posterior[name].median() - published.median()) < 0.5 * published.std(), name


@pytest.mark.parametrize("delay", [1.0, 3.0])
def test_exact_mode_with_signal_after_real_glitch(delay, model, data):
    noise = {"H1": read_strain(list((data / "glitches").glob("*.gwf")), "H1")}
    source = {
        name: torch.tensor([value], dtype=torch.float64)
        for name, value in (SOURCE | {"luminosity_distance": 400}).items()
    }
    gps = REAL_GLITCH_GPS + delay
    strain, snr = add_signal(noise, source, gps, {"H1": estimate_psd(noise["H1"])})
    assert snr["H1"] > 10
    result = model.infer(strain, gps, seed=0, ess=300, approximant="IMRPhenomPv2")
    assert get_flag_codes(result) == []
    assert covers_truth(result, {name: value[0] for name, value in build_source_columns(source, gps).items()})
    assert max(glitch["snr"] for glitch in result.summary["subtracted_glitches"]) > 200
    assert result.summary["glitch"]["H1"]["probability"] == pytest.approx(float(delay < 2), abs=0.2)  # it lasts 1.6 s


@pytest.mark.parametrize(
    "name",
    [
        "H-H1_LOSC_4_V2-1126259446-32.gwf",
        "H-H1_GWOSC_4KHZ_R1-1126259447-32.txt.gz",
        "H-H1_LOSC_16_V1-1126259446-32.hdf5",
    ],
)
def test_fast_mode_with_each_published_file_format(name, model, data):
    """The last two are other releases of the data, so the agreement is approximate."""
    strain, psd = GW150914.read_strain(data), GW150914.read_spectra(data)
    first, second = (
        model.infer(strain | replacement, GW150914.gps, psd, fast=True, seed=0).posterior[
            ["chirp_mass", "mass_ratio", "luminosity_distance"]
        ]
        for replacement in ({}, {"H1": read_strain([data / "formats" / name], "H1")})
    )
    assert ((first.median() - second.median()).abs() <= (0 if name.endswith("gwf") else 0.3) * first.std()).all()
