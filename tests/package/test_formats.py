"""Files of format 1, written by commit 78bc865, are read completely, and the follow-up commands accept them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from events import run_command
from gwpy.timeseries import TimeSeries

import chirpsift
from chirpsift.infer.results.result import Result
from chirpsift.validate import pp

V1 = Path(__file__).parents[1] / "formats" / "v1"


def read_json(path):
    return json.loads(path.read_text())


EXPECTED = read_json(V1 / "expected.json")


@pytest.fixture
def v1_copy(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_result_read_format_1(mode):
    result, expected, summary = Result.read(V1 / mode), EXPECTED[mode], read_json(V1 / mode / "summary.json")
    assert summary.pop("format_version") == 1
    assert {key: result.summary[key] for key in summary} == summary
    assert len(result.posterior) == 100
    assert result.posterior.mean().to_dict() == pytest.approx(expected["posterior_means"], rel=1e-13)
    if mode == "exact":
        assert result.weighted.mean().to_dict() == pytest.approx(expected["weighted_means"], rel=1e-13)
        assert (result.prior_text, result.envelopes) == (expected["prior_text"], {"L1": expected["envelope"]})
    else:
        assert (result.weighted, result.prior_text, result.envelopes) == (None, None, {})
    assert set(result.segment.detectors) == set(result.strain) == set(expected["strain"])
    for name, strain in result.strain.items():
        actual = [strain.start, strain.rate, len(strain.values), strain.values.std()]
        np.testing.assert_allclose(actual, expected["strain"][name], rtol=1e-13)
        for kind in ("strain", "psd"):
            content = getattr(result.segment, kind)[name].numpy().tobytes()
            assert hashlib.sha256(content).hexdigest() == summary["inputs"][name][f"{kind}_sha256"]


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_subtract_format_1(mode, tmp_path):
    """The injected glitch has an SNR of 30."""
    assert run_command("subtract", V1 / mode, "--out", tmp_path) == 0
    result = Result.read(V1 / mode)
    strain, segment = result.strain["L1"], result.segment
    glitch = strain.values - TimeSeries.read(tmp_path / "L1-subtracted.hdf5").value
    frequencies = np.fft.rfftfreq(len(glitch), 1 / strain.rate)
    psd = np.interp(frequencies, segment.grid.frequencies, segment.psd["L1"], left=np.inf, right=np.inf)
    snr = np.sqrt(4 * frequencies[1] * np.sum(abs(np.fft.rfft(glitch) / strain.rate) ** 2 / psd))
    assert snr == pytest.approx(result.posterior["L1_glitch_snr"].median(), abs=1)


def test_crosscheck_format_1(tmp_path):
    """The likelihood, the prior file and the envelope reproduce the stored evidence."""
    status = run_command("crosscheck", V1 / "exact", "--against", V1 / "exact" / "classical.json", "--out", tmp_path)
    stored, repeated = (read_json(directory / "crosscheck.json") for directory in (V1 / "exact", tmp_path))
    # With 100 samples, one parameter's divergence can exceed the verdict's limit by chance. Their mean is tested.
    assert status == (0 if repeated["agrees"] else 3)
    assert repeated["exact"]["mean_excess"] <= 0.002
    assert abs(repeated["evidence"]["in_errors"]) <= 3
    assert (repeated["samples"], repeated["evidence"]["classical"]) == (100, stored["evidence"]["classical"])
    assert repeated["evidence"]["exact"] == pytest.approx(stored["evidence"]["exact"], abs=0.5)
    assert set(repeated["exact"]["parameters"]) == set(stored["exact"]["parameters"])


def test_imr_format_1(v1_copy, monkeypatch):
    monkeypatch.setattr("chirpsift.infer.sampling.smc.PARTICLE_COUNT", 250)
    directory, stored = v1_copy / "exact", read_json(V1 / "exact" / "imr.json")
    assert run_command("imr", directory) == 2
    assert run_command("imr", directory, "--ess", 30, "--workers", 1, "--force") == 0
    repeated = read_json(directory / "imr.json")
    assert (repeated["format_version"], repeated["split_frequency"]) == (2, stored["split_frequency"])
    assert repeated.keys() >= stored.keys()
    assert set(pd.read_csv(directory / "imr.csv")) >= set(pd.read_csv(V1 / "exact" / "imr.csv"))
    for part in ("inspiral", "merger_ringdown"):
        assert repeated[part]["snr"] == pytest.approx(stored[part]["snr"], abs=0.5)
        assert repeated[part]["final_mass"]["median"] == pytest.approx(stored[part]["final_mass"]["median"], abs=2.5)


def test_load_model_format_1():
    model, result = chirpsift.load(V1 / "model.safetensors"), Result.read(V1 / "fast")
    assert (list(model.metadata.priors), model.metadata.training["steps"]) == (["gw150914"], 25)
    actual = model.analyse_segment(result.segment, result.build_request(samples=5000)).summary["parameters"]
    for name, interval in EXPECTED["model"].items():
        assert actual[name] == pytest.approx(interval, abs=0.05 * (interval["high"] - interval["low"]))


def test_merge_campaign_format_1(v1_copy):
    stored, summary = read_json(V1 / "campaign" / "summary.json"), pp.merge(v1_copy / "campaign")
    for key in ("injections", "passed", "informative", "failed", "flags", "p_value_of_p_values", "breakdown"):
        assert summary[key] == stored[key]
    for name, test in stored["parameters"].items():
        assert summary["parameters"][name] == pytest.approx(test)
    assert summary["format_1_injections"] == 52
    stored_table = pd.read_csv(V1 / "campaign" / "ranks.csv")
    pd.testing.assert_frame_equal(pd.read_csv(v1_copy / "campaign" / "ranks.csv")[stored_table.columns], stored_table)


def test_replay_campaign_format_1():
    row = pd.read_csv(V1 / "campaign" / "ranks.csv").iloc[51]
    result, truth = pp.replay(V1 / "campaign", 51)
    assert truth == pytest.approx(row[list(truth)].to_dict(), rel=1e-3)
    assert result.summary["reference_snr"] == pytest.approx(row["reference_snr"], rel=0.02)


def test_resume_campaign_format_1(v1_copy, model):
    directory = v1_copy / "campaign"
    record = read_json(directory / "campaign.json")  # it ran with 0.1.0's weights, which are not in the repository
    (directory / "campaign.json").write_text(json.dumps(record | {"model_sha256": model.sha256}))
    (directory / "blocks" / "000001.npz").unlink()
    summary = pp.run(
        pp.Campaign(injections=52, prior="gw150914", fast=True, glitch=False, seed=1), directory, workers=1
    )
    assert (summary["injections"], summary["format_1_injections"]) == (52, 50)
    assert read_json(directory / "campaign.json")["format_version"] == 2
    resumed, stored = (pd.read_csv(path / "ranks.csv") for path in (directory, V1 / "campaign"))
    np.testing.assert_allclose(resumed["chirp_mass"], stored["chirp_mass"])
