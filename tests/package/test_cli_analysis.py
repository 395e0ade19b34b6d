"""The infer, demo and simulate commands."""

import json

import bilby
import numpy as np
import pandas as pd
import pytest
from events import run_command

from chirpsift.infer.results.result import RESULT_FILES, Result

COLUMNS = """mass_1 mass_2 chirp_mass mass_ratio a_1 a_2 tilt_1 tilt_2 phi_12 phi_jl theta_jn psi ra dec
luminosity_distance geocent_time
chi_eff chi_p redshift mass_1_source mass_2_source chirp_mass_source H1_glitch L1_glitch L1_glitch_snr
L1_glitch_frequency L1_glitch_gamma L1_glitch_phase L1_glitch_time"""


@pytest.fixture(scope="module")
def simulation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    assert run_command("simulate", "--out", directory, "-n", 2, "--seed", 0, "--approximant", "IMRPhenomPv2") == 0
    return directory


@pytest.fixture
def event_arguments(simulation_directory):
    strain = [f"--strain={name}:{simulation_directory}/0000-{name}.hdf5" for name in ("H1", "L1")]
    return [*strain, "--gps", "1126259462", "--prior", "gw150914"]


def test_infer_recovers_simulated_event(simulation_directory, event_arguments, tmp_path):
    assert (
        run_command(
            "infer",
            *event_arguments,
            f"--psd=H1:{simulation_directory}/0000-H1-psd.txt",
            "--fast",
            "--seed",
            0,
            "--out",
            tmp_path,
        )
        == 0
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(RESULT_FILES)
    truth = pd.read_csv(simulation_directory / "truth.csv").iloc[0]
    posterior = bilby.read_in_result(str(tmp_path / "result.hdf5")).posterior
    assert set(COLUMNS.split()) <= set(posterior) & set(truth.index)
    for name in ("chirp_mass", "luminosity_distance", "geocent_time"):
        assert posterior[name].min() < truth[name] < posterior[name].max()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["mode"], summary["log_bayes_factor"]) == ("fast", None)
    assert all(round(summary["glitch"][name]["probability"]) == truth[f"{name}_glitch"] for name in ("H1", "L1"))


def test_demo_exact_result_round_trip(tmp_path, capsys):
    assert run_command("demo", "--out", tmp_path) == 0
    assert "Exact mode" in capsys.readouterr().out
    result, bilby_result = Result.read(tmp_path), bilby.read_in_result(str(tmp_path / "result.hdf5"))
    pd.testing.assert_frame_equal(result.posterior, bilby_result.posterior, check_like=True)
    assert {"phase", "log_likelihood", *COLUMNS.split()} <= set(result.posterior)
    assert bilby_result.log_bayes_factor == result.summary["log_bayes_factor"]
    assert bilby_result.meta_data["likelihood"]["waveform_arguments"]["reference_frequency"] == 20
    assert result.summary["ess"] >= result.summary["settings"]["ess"] == 500
    assert result.summary["glitch"]["L1"]["probability"] > 0.99
    assert np.quantile(result.posterior["chirp_mass"], 0.005) < 30 < np.quantile(result.posterior["chirp_mass"], 0.995)
    html = (tmp_path / "report.html").read_text()
    assert "passed its checks" in html
    assert "http" not in html.replace("base64,", " ").split("<img")[0]

    result.summary["settings"]["prior"] = "<script>"
    result.save(tmp_path / "copy")
    assert "<script>" not in (tmp_path / "copy" / "report.html").read_text()
    pd.testing.assert_frame_equal(Result.read(tmp_path / "copy").weighted, result.weighted)


def test_infer_with_flagged_result(event_arguments, tmp_path):
    assert run_command("infer", *event_arguments, "--gps", "1126259470", "--fast", "--out", tmp_path) == 3
    assert "no_signal" in (tmp_path / "summary.json").read_text()


def test_infer_with_existing_result(event_arguments, tmp_path, capsys):
    (tmp_path / "summary.json").write_text("user data")
    assert run_command("infer", *event_arguments, "--fast", "--out", tmp_path) == 2
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "summary.json").read_text() == "user data"
    assert run_command("infer", *event_arguments, "--fast", "--force", "--out", tmp_path) == 0
    assert run_command("infer", *event_arguments, "--fast", "--force", "--no-report", "--out", tmp_path) == 0
    assert {path.name for path in tmp_path.iterdir()} == set(RESULT_FILES) - {"report.html"}
    Result.read(tmp_path).save(tmp_path, force=True)
    assert "<img" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strain", "G1:file.hdf5"], "not supported"),
        (["--strain", "file.hdf5"], "name the detector first"),
        (["--gps", "1126259000"], "0000-H1.hdf5 covers GPS"),
        (["--asd", "H1:missing.txt"], "missing.txt"),
        (["--model", "missing"], "no such model"),
        (["--approximant", "Nothing"], "no approximant"),
        (["--samples", "2000000"], "samples"),
        (["--glitch", "L1", "--no-glitch"], "switched off"),
        (["--waveform-option", "PhenomXPrecVersion"], "NAME=NUMBER"),
    ],
)
def test_infer_with_bad_input(arguments, message, event_arguments, tmp_path, capsys):
    assert run_command("infer", *event_arguments, *arguments, "--out", tmp_path / "out") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_infer_with_config_file_and_override(simulation_directory, tmp_path, capsys):
    config = tmp_path / "event.toml"
    strain = f"strain = 'L1:{simulation_directory}/0000-L1.hdf5'"
    config.write_text(f"{strain}\ngps = 1126259462\nfast = true\nsamples = 50\nglitch-probability = 0.1")
    assert run_command("infer", "--config", config, "--samples", 70, "--seed", 0, "--out", tmp_path) == 0
    settings = Result.read(tmp_path).summary["settings"]
    assert (settings["samples"], settings["glitch_probability"], settings["fast"]) == (70, 0.1, True)
    config.write_text("sample = 50")
    assert run_command("infer", "--config", config) == 2
    assert "unknown key sample" in capsys.readouterr().err


def test_simulate_with_recorded_noise(simulation_directory, tmp_path):
    assert (
        run_command("simulate", f"--noise=L1:{simulation_directory}/0001-L1.hdf5", "--seed", 1, "--out", tmp_path) == 0
    )
    expected = ["0000-L1-psd.txt", "0000-L1.hdf5", "events.csv", "truth.csv"]
    assert sorted(path.name for path in tmp_path.iterdir()) == expected
    strain = f"--strain=L1:{tmp_path}/0000-L1.hdf5"
    # The signal has an SNR of 5.8, under a glitch of SNR 900, so its posterior extends to the prior's bounds.
    assert run_command("infer", strain, "--gps", 1126259462, "--fast", "--seed", 0, "--out", tmp_path / "out") == 3


def test_infer_table_with_one_bad_event(simulation_directory, tmp_path, capsys):
    table = pd.read_csv(simulation_directory / "events.csv", dtype=str)
    bad_row = table[:1].assign(event="bad", H1="missing.hdf5")
    pd.concat([bad_row, table]).to_csv(simulation_directory / "mixed.csv", sep=";", index=False)
    arguments = (
        "infer",
        "--events",
        simulation_directory / "mixed.csv",
        "--fast",
        "--prior",
        "gw150914",
        "--out",
        tmp_path,
    )
    for _ in range(2):  # the second run reuses the results
        assert run_command(*arguments) == 2
        results_table = pd.read_csv(tmp_path / "results.csv", dtype={"event": str})
        assert dict(zip(results_table["event"], results_table["status"] == "error", strict=True)) == {
            "0000": 0,
            "0001": 0,
            "bad": 1,
        }
    assert "missing.hdf5: no such file" in capsys.readouterr().err
    np.testing.assert_allclose(
        results_table["chirp_mass_median"][:2], pd.read_csv(simulation_directory / "truth.csv")["chirp_mass"], rtol=0.3
    )
