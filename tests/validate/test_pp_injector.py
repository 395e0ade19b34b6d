"""The default campaign's priors and injections, and their selection on the recovered SNR."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from chirpsift import InputError
from chirpsift.infer.model import Model
from chirpsift.simulator.data.spectra import sample_spectra
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.validate import pp
from chirpsift.validate.pp import blocks
from chirpsift.validate.pp.injector import Injector


def build_injector(model, **settings):
    campaign = pp.Campaign(**settings)
    return Injector(campaign, campaign.build_requests(model.metadata))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (["bbh_light", "bbh_medium", "bbh_heavy"], "auto")),
        ({"fast": True}, (["gw150914"], "known")),
        ({"prior": "bbh"}, (["bbh"], "known")),
        ({"psd_method": "known"}, (["bbh_light", "bbh_medium", "bbh_heavy"], "known")),
    ],
)
def test_campaign_defaults(settings, expected):
    campaign = pp.Campaign(injections=2, **settings)
    assert (list(campaign.priors.values()), campaign.psd_method) == expected


def test_injector_default_campaign(model, rng, tmp_path):
    spectrum = sample_spectra(rng, DEFAULT_NETWORK)["H1"]
    np.savetxt(tmp_path / "psd.txt", np.column_stack([spectrum.frequencies, spectrum.psd]))
    injector = build_injector(model, injections=6, psd={"H1": tmp_path / "psd.txt"})
    for index, (low, high) in enumerate([(6, 20), (20, 60), (60, 250)] * 2):
        trial = injector.inject(index, attempt=index)
        request = injector.build_request(trial)
        assert low < trial.event.truth["chirp_mass"] < high
        assert request.prior == get_named_prior(request.config.prior)
        assert request.prior.chirp_mass == (low, high)
        assert request.config.glitch
        assert not request.config.fast
    segment = injector.condition_trial(trial)
    given, estimated = (
        segment.psd[name] / trial.event.psd[name].interpolate_psd(segment.grid.frequencies) for name in ("H1", "L1")
    )
    torch.testing.assert_close(given, torch.ones_like(given))
    assert 0.01 < (estimated - 1).abs().median() < 0.3


def test_injector_default_campaign_with_table(model, tmp_path):
    (tmp_path / "rows.csv").write_text("chirp_mass,mass_ratio\n100,1\n10,1\n30,1\n300,1\n")
    injector = build_injector(model, injections=3, table=tmp_path / "rows.csv")
    assert [injector.get_prior_name(index) for index in range(3)] == ["bbh_heavy", "bbh_light", "bbh_medium"]
    with pytest.raises(InputError, match="injection 3 has chirp_mass=300"):
        build_injector(model, injections=4, table=tmp_path / "rows.csv")


def test_run_with_min_snr(model, tmp_path):
    settings = {"injections": 12, "fast": True, "prior": "gw151012", "glitch": False, "min_snr": 14}
    summary = pp.run(pp.Campaign(**settings), tmp_path, workers=1)
    table = pd.read_csv(tmp_path / "ranks.csv")
    assert len(table) == summary["injections"] == 12
    assert table["reference_snr"].min() >= 14
    assert summary["trials"] == table["trials"].sum() > 12

    row = table.loc[table["trials"].idxmax()]
    injector = build_injector(model, **settings)
    trials = [injector.inject(row["injection"], attempt) for attempt in range(row["trials"])]
    fits = model.fit_references(
        [injector.condition_trial(trial) for trial in trials], injector.build_request(trials[0])
    )
    assert [float(fit.summary.network_snr) >= 14 for fit in fits] == [False] * (len(fits) - 1) + [True]
    result, truth = pp.replay(tmp_path, row["injection"])
    assert truth["chirp_mass"] == pytest.approx(row["chirp_mass"])
    assert result.summary["reference_snr"] == pytest.approx(row["reference_snr"], abs=0.05)

    widths = json.loads((tmp_path / "campaign.json").read_text())["priors"]["given"]["widths"]
    assert widths["a_1"] == pytest.approx(0.9 * 0.99, abs=0.02)
    expected = table["width_luminosity_distance"].median() / widths["luminosity_distance"]
    assert summary["parameters"]["luminosity_distance"]["relative_width"] == pytest.approx(expected)


def test_run_with_min_snr_and_table(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "mass_1,mass_2,luminosity_distance\n" + "".join(f"35,30,{d}\n" for d in (60, 50000, 70, 50000, 80))
    )
    campaign = pp.Campaign(
        injections=5, prior="gw150914", fast=True, glitch=False, table=tmp_path / "rows.csv", min_snr=9
    )
    summary = pp.run(campaign, tmp_path / "out", workers=1)
    assert (summary["injections"], summary["trials"], summary["failed"]) == (3, 5, 0)
    assert list(pd.read_csv(tmp_path / "out" / "ranks.csv")["injection"]) == [0, 2, 4]
    assert sorted(pp.find_worst_injections(tmp_path / "out", 5)) == [0, 2, 4]


def test_block_analyser_with_unreachable_min_snr(model, monkeypatch):
    monkeypatch.setattr(blocks, "_MIN_ACCEPTANCE", 0.5)
    injector = build_injector(model, injections=4, prior="gw150914", fast=True, glitch=False, min_snr=1e5)
    with pytest.raises(InputError, match="None of 20 consecutive trials reached min_snr=100000"):
        blocks.BlockAnalyser(model, injector)(0)


def test_block_analyser_with_error_only_in_batch(model, monkeypatch):
    sample_posteriors = Model.sample_posteriors

    def fail_in_batch(self, segments, *arguments):
        if len(segments) > 1:
            raise IndexError("batch axis")
        return sample_posteriors(self, segments, *arguments)

    monkeypatch.setattr(Model, "sample_posteriors", fail_in_batch)
    _, block = blocks.BlockAnalyser(model, build_injector(model, injections=3, fast=True, glitch=False))(0)
    assert list(block.table["error"]) == ["IndexError: batch axis (in a batch of 3)"] * 3
