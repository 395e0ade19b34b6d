"""The commands' handling of output directories, signals and failures."""

import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from events import run_command
from matplotlib.figure import Figure

from chirpsift.infer.results.result import RESULT_FILES

COMMAND = [sys.executable, "-m", "chirpsift"]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module")
def infer_arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated")
    assert run_command("simulate", "--out", directory, "--seed", 0, "--glitch-probability", 1) == 0
    strain = [f"--strain={name}:{directory}/0000-{name}.hdf5" for name in ("H1", "L1")]
    return ["infer", *strain, "--gps", 1126259462, "--fast", "--no-report", "--seed", 0, "--samples", 300]


def test_infer_force_removes_only_owned_files(infer_arguments, tmp_path):
    assert run_command(*infer_arguments, "--out", tmp_path) == 0
    for options in ([], ["--format", "gwf"], ["--format", "hdf", "--draw"]):
        assert run_command("subtract", tmp_path, *options) == 0
    shutil.copy(tmp_path / "H1-subtracted.hdf5", tmp_path / "H1-subtracted-copy.hdf5")
    (tmp_path / "L1-subtracted.hdf5").write_text("the user's")
    (tmp_path / "crosscheck.json").write_text('{"format_version": 1, "exact": {"largest_excess": 0}}')
    (tmp_path / "classical.json").write_text('{"cpu_seconds": 1}')
    (tmp_path / "imr.csv").write_text("mass,spin\n")
    Figure().savefig(tmp_path / "imr.png")
    assert run_command(*infer_arguments, "--out", tmp_path, "--force") == 0
    user_files = {"H1-subtracted-copy.hdf5", "L1-subtracted.hdf5", "imr.csv", "imr.png"}
    assert list_names(tmp_path) == sorted(set(RESULT_FILES) - {"report.html"} | user_files)


def test_simulate_force_with_fewer_events(tmp_path):
    assert run_command("simulate", "--out", tmp_path, "-n", 2, "--duration", 24) == 0
    (tmp_path / "0007-H1.hdf5").write_text("the user's")
    assert run_command("simulate", "--out", tmp_path, "--detector", "L1", "--duration", 24, "--force") == 0
    assert list_names(tmp_path) == ["0000-L1-psd.txt", "0000-L1.hdf5", "0007-H1.hdf5", "events.csv", "truth.csv"]


@pytest.mark.parametrize(
    ("command", "name"),
    [("simulate", "0000-H1.hdf5"), ("study o1", "table.csv"), ("study glitch-paper", "subtraction.png")],
)
def test_command_with_user_file_in_output_directory(command, name, tmp_path, capsys):
    (tmp_path / name).write_text("the user's")
    data_option = ["--data", tmp_path] * command.startswith("study")
    assert run_command(*command.split(), *data_option, "--out", tmp_path) == 2
    assert f"{name} exists" in capsys.readouterr().err
    assert list_names(tmp_path) == [name] and (tmp_path / name).read_text() == "the user's"


def test_paths_with_tilde(infer_arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text('out = "~/result"\nsamples = 2e2\nfast = true\n')
    assert run_command(*infer_arguments[:-2], "--config=~/config.toml") == 0
    assert run_command("subtract", "~/result", "--out=~/cleaned") == 0
    assert list_names(tmp_path) == ["cleaned", "config.toml", "result"]
    assert '"samples": 200,' in (tmp_path / "result" / "summary.json").read_text()


def test_command_with_killed_worker(tmp_path, monkeypatch, capsys):
    arguments = ["pp", "--fast", "-n", 4, "--prior", "gw150914", "--workers", 1, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr("chirpsift.parallel.call_on_one_core", lambda *_: signal.raise_signal(signal.SIGKILL))
        assert run_command(*arguments) == 1
    assert capsys.readouterr().err.count("Error: A worker process was killed by signal 9") == 1
    assert run_command(*arguments) == 0
    assert pd.read_csv(tmp_path / "ranks.csv")["injection"].tolist() == [0, 1, 2, 3]


def test_command_locked_out_then_terminated(tmp_path, capsys):
    directory = tmp_path / "out"
    command = [*COMMAND, "simulate", "-n", "1000", "--out", directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not list(directory.glob(".partial-*/files/*")):
                time.sleep(0.05)
            assert run_command("demo", "--fast", "--out", directory, "--force") == 2
        finally:
            process.terminate()
        assert process.stderr.read() == "Error: Stopped by SIGTERM. Run the same command again to continue.\n"
    assert process.returncode == 128 + signal.SIGTERM
    assert "is locked by another chirpsift command" in capsys.readouterr().err
    assert list_names(tmp_path) == []


def test_command_with_write_limit(infer_arguments, tmp_path):
    """RLIMIT_FSIZE makes a write fail as a full disk does."""
    assert run_command(*infer_arguments, "--out", tmp_path) == 0
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    script = "import resource, chirpsift.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); "
    command = [sys.executable, "-Bc", f"{script}chirpsift.cli.main()", *map(str, infer_arguments)]
    process = subprocess.run([*command, "--out", tmp_path, "--force"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, f"Error: {tmp_path}: File too large.\n")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
