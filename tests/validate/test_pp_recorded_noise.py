"""Campaigns with recorded noise and glitches, and the median-mean PSD."""

import numpy as np
import pandas as pd
import pytest
import torch
from events import build_blip_parameters

from chirpsift.infer.model import Model
from chirpsift.simulator.data.spectra import sample_spectra
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.injection.timeseries import add_glitch, sample_gaussian_strain
from chirpsift.simulator.injection.transient import RecordedTransient
from chirpsift.simulator.io.strain_files import write_strain
from chirpsift.validate import pp
from chirpsift.validate.pp.injector import Injector


def read_ranks(directory):
    return pd.read_csv(directory / "ranks.csv").drop(columns="seconds")


@pytest.fixture
def recording(tmp_path, rng):
    spectrum = sample_spectra(rng, DEFAULT_NETWORK)["H1"]
    strain = add_glitch(
        sample_gaussian_strain(spectrum, 1e9, 80, 2048, rng), build_blip_parameters(200, 0), 1e9 + 40, spectrum
    )
    write_strain(strain, tmp_path / "noise.hdf5", "H1:STRAIN")
    return tmp_path / "noise.hdf5", spectrum


def test_recorded_transient_time_and_snr(recording, rng):
    path, spectrum = recording
    negligible_noise = sample_gaussian_strain(spectrum, 0, 32, 2048, rng)
    negligible_noise.values[:] *= 1e-6
    added = RecordedTransient.read("H1", path, 1e9 + 40).inject_into(
        negligible_noise, 15.7, spectrum, np.random.default_rng(0)
    )
    frequencies, transform = np.fft.rfftfreq(len(added.values), 1 / 2048), np.fft.rfft(added.values) / 2048
    in_band = (frequencies >= 20) & (frequencies < 1000)
    psd = np.interp(frequencies[in_band], spectrum.frequencies, spectrum.psd)
    snr = np.sqrt(4 / 32 * np.sum(np.abs(transform[in_band]) ** 2 / psd))
    assert snr == pytest.approx(200 * np.random.default_rng(0).random(), rel=0.05)
    assert np.abs(added.values).argmax() / 2048 == pytest.approx(15.7, abs=0.01)


def test_median_mean_psd_in_any_order(recording, model, tmp_path):
    path, spectrum = recording
    np.savetxt(tmp_path / "psd.txt", np.column_stack([spectrum.frequencies, spectrum.psd]))

    def compute_psd_ratios(indices, **settings):
        """The median ratio of each injection's estimate to the true PSD."""
        campaign = pp.Campaign(
            injections=9, prior="gw150914", detectors=["H1"], psd_method="median-mean", glitch=False, **settings
        )
        injector = Injector(campaign, campaign.build_requests(model.metadata))
        band = torch.arange(70, 110, 1 / 8).double()
        estimates = [injector.inject(index).analysis_psd["H1"].interpolate_psd(band) for index in indices]
        return [float((estimate / spectrum.interpolate_psd(band)).median()) for estimate in estimates]

    psd_settings = {"psd": {"H1": tmp_path / "psd.txt"}}
    first, second = compute_psd_ratios([0, 1], **psd_settings)
    assert first != second
    assert compute_psd_ratios([1, 0], **psd_settings) == [second, first] == pytest.approx([1, 1], abs=0.05)
    assert compute_psd_ratios([0], strain={"H1": [path]}) == pytest.approx([1], abs=0.2)
    assert compute_psd_ratios([0], glitches="rate", glitch_rate=0.25, **psd_settings)[0] > 1.3


@pytest.mark.usefixtures("forked_workers")
def test_run_in_recorded_noise_with_failures(recording, tmp_path, monkeypatch):
    fit, path = Model.fit_references, recording[0]

    def fail_for_some_seeds(self, segments, request):
        if len(segments) > 1 or request.config.seed % 4 == 0:
            raise RuntimeError("<broken>")
        return fit(self, segments, request)

    monkeypatch.setattr(Model, "fit_references", fail_for_some_seeds)
    noise = {"strain": {"H1": [path]}, "exclude": [1e9 + 40], "psd_method": "median-mean"}
    summary = pp.run(pp.Campaign(injections=16, fast=True, transient=("H1", path, 1e9 + 40), **noise), tmp_path / "out")
    table = read_ranks(tmp_path / "out")
    assert len(table) == 16
    assert not summary["passed"]
    assert 0 < summary["failed"] == (table["seed"] % 4 == 0).sum()
    assert not table["noise_H1"].between(1e9 + 38, 1e9 + 46).any()
    assert 8 < summary["distinct_seconds"]["H1"] < 80
    assert "&lt;broken&gt;" in (tmp_path / "out" / "report.html").read_text()
