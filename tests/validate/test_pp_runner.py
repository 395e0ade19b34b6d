"""Whole campaigns: running, sharding, merging and replaying."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from events import run_command

from chirpsift import InputError
from chirpsift.validate import pp
from chirpsift.validate.pp import statistics

FAST_OPTIONS = ("--fast", "-n", 110, "--prior", "gw150914", "--seed", 1)


def read_ranks(directory):
    return pd.read_csv(directory / "ranks.csv").drop(columns="seconds")


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    directory = tmp_path_factory.mktemp("campaign")
    assert run_command("pp", *FAST_OPTIONS, "--workers", 2, "--out", directory) == 0
    return directory


def test_run_fast_campaign(campaign):
    summary = json.loads((campaign / "summary.json").read_text())
    assert (summary["injections"], summary["failed"], summary["informative"]) == (110, 0, True)
    assert {
        *statistics.STUDY_PARAMETERS,
        "geocent_time",
        "chirp_mass",
        "chi_eff",
        "L1_glitch",
        "H1_glitch_gamma",
    } <= set(summary["parameters"])
    assert summary["parameters"]["chirp_mass"]["relative_width"] < 0.2
    highest_bin = summary["glitch_reliability"][-1]
    assert highest_bin["present"] == pytest.approx(highest_bin["expected"], abs=2)
    assert np.ptp(read_ranks(campaign)["geocent_time"]) > 0.18
    assert (campaign / "pp.png").stat().st_size > 10000
    assert "Passed" in (campaign / "report.html").read_text()


def test_run_with_shards_dask_and_resume(campaign, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run_command("pp", *FAST_OPTIONS, "--shard", "3/3", "--workers", 1, "--out", first) == 0
    assert run_command("merge", first) == 2
    assert "missing or unfinished: 1/3, 2/3." in capsys.readouterr().err
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, processes=False, protocol="tcp"
    ) as cluster:
        assert (
            run_command(
                "pp", *FAST_OPTIONS, "--shard", "2/3", "--scheduler", cluster.scheduler_address, "--out", second
            )
            == 0
        )
    shutil.copy(campaign / "blocks" / "000000.npz", first / "blocks")
    assert run_command("merge", first, second) == 0
    pd.testing.assert_frame_equal(read_ranks(first), read_ranks(campaign))

    (first / "blocks" / "000002.npz").unlink()
    assert run_command("pp", *FAST_OPTIONS, "--out", first) == 0
    pd.testing.assert_frame_equal(read_ranks(first), read_ranks(campaign))
    assert run_command("pp", *FAST_OPTIONS, "--seed", 2, "--out", first) == 2
    assert "another campaign" in capsys.readouterr().err


def test_replay_worst_injection(campaign):
    [index] = pp.find_worst_injections(campaign, 1)
    status = run_command("replay", campaign, "--worst", 1)
    summary = json.loads((campaign / f"injection-{index}" / "summary.json").read_text())
    assert status == (0 if summary["reliable"] else 3)
    assert summary["reference_snr"] == pytest.approx(read_ranks(campaign)["reference_snr"][index], abs=0.05)


def test_run_with_unmodelled_glitches(tmp_path):
    settings = {"injections": 100, "fast": True, "prior": "gw151012", "glitches": "prior", "glitch_probability": 1}
    joint, signal_only = (
        pp.run(pp.Campaign(**settings, glitch=glitch), tmp_path / str(glitch)) for glitch in (True, False)
    )
    assert joint["passed"]
    widths = [summary["parameters"]["chirp_mass"]["relative_width"] for summary in (joint, signal_only)]
    assert widths[0] < 0.5 < 0.75 < widths[1]
    assert joint["flags"].get("unlike_training", 0) < 10 < 90 < signal_only["flags"]["unlike_training"]


def test_run_exact_campaign_with_table_and_other_approximant(tmp_path):
    (tmp_path / "truths.csv").write_text(
        "mass_1;mass_2;luminosity_distance;geocent_time\r\n50;40;600;0.01\r\n60;45;650;-0.02\r\n"
    )
    (tmp_path / "heavy.prior").write_text("chirp_mass = Uniform(30, 60)\nluminosity_distance = Uniform(300, 1000)")
    settings = {
        "table": tmp_path / "truths.csv",
        "prior": tmp_path / "heavy.prior",
        "inject_approximant": "IMRPhenomXPHM",
    }
    pp.run(pp.Campaign(injections=2, glitch=False, ess=50, detectors=["L1"], **settings), tmp_path / "out")
    table = read_ranks(tmp_path / "out")
    np.testing.assert_allclose(table[["mass_1", "mass_2"]], [[50, 40], [60, 45]])
    assert table["rank_phase"].between(0, 1).all()
    result, truth = pp.replay(tmp_path / "out", 1)
    assert (result.posterior["chirp_mass"] < truth["chirp_mass"]).mean() == pytest.approx(
        table["rank_chirp_mass"][1], abs=0.002
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mass_1,mass_2,distance\n30,20,1\n30,20,1", "unknown column 'distance'"),
        ("mass_1;mass_2\n30;20\n30;2,5", "line 3: mass_2 is '2,5'"),
        ("mass_1,mass_2,dec\n30,20,45\n30,20,0", "line 2: dec"),
        ("mass_1,mass_2\n30,20\n20,30", "line 3: mass_2 exceeds"),
        ("mass_1,mass_2\n30,20", "fewer than"),
    ],
)
def test_run_with_invalid_table(text, message, tmp_path):
    (tmp_path / "truths.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        pp.run(pp.Campaign(injections=2, fast=True, table=tmp_path / "truths.csv"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
