import subprocess
import sys
from subprocess import PIPE

import events
import numpy as np
import pandas as pd
import pytest
from events import simulate_event
from training_runs import TINY, run_train_command

import chirpsift
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.train.config import TrainingConfig
from chirpsift.train.shards import Shards

FINE_TUNING = """
start_from = "default"
[simulation]
shards = 2
shard_size = 128
held_out = 128
priors.heavy.bounds = {{ chirp_mass = [40, 80], distance = [500, 3000] }}
noise.asd = {{ H1 = ["{asd}"], L1 = ["{asd}"] }}
[fit]
steps = 2
batch_size = 64
learning_rate = 1e-5
mixed_precision = true
[run]
scored_events = 1
wandb = "offline"
"""
LOCK_SCRIPT = """
import pathlib, sys
from chirpsift.output import lock_output_directory
with lock_output_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_train_model_loads_and_infers(run):
    model, injection = chirpsift.load(run), simulate_event(20)
    assert model.metadata.priors == {"gw150914": get_named_prior("gw150914")}
    assert (model.metadata.training["steps"], model.metadata.training["simulations"]) == (25, 512)
    result = model.infer(injection.strain, injection.gps, injection.psd, "gw150914", fast=True, seed=0)
    assert result.posterior["chirp_mass"].median() == pytest.approx(28, rel=0.3)


def test_train_fine_tuning_in_separate_jobs(tmp_path, capsys, monkeypatch):
    frequencies, config, output_directory = np.geomspace(10, 2048, 200), tmp_path / "mine.toml", tmp_path / "run"
    np.savetxt(tmp_path / "asd.txt", np.column_stack([frequencies, 6e-24 * (1 + (35 / frequencies) ** 4)]))
    config.write_text(FINE_TUNING.format(asd=tmp_path / "asd.txt"))
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert events.run_command("train", config, "--out", output_directory, "--only", "simulate", "--shard", "1/2") == 0
    assert events.run_command("train", config, "--out", output_directory, "--only", "fit") == 2
    assert "lacks 1 shards: 00000" in capsys.readouterr().err
    assert events.run_command("train", config, "--out", output_directory, "--only", "simulate", "--shard", "2/2") == 0
    subprocess.run(
        [sys.executable, "-m", "chirpsift", "train", config, "--out", output_directory, "--only", "fit"], check=True
    )

    metadata = chirpsift.load(output_directory).metadata
    assert list(metadata.priors) == ["heavy"]
    assert metadata.stages[:-1] == chirpsift.load().metadata.stages
    assert metadata.training["efficiency"] > 0.01
    assert list(output_directory.glob("wandb/offline-run-*/*.wandb"))
    examples = Shards(TrainingConfig.read(str(config)), output_directory / "shards").read_shard(0)
    tilt = examples["summary.psd_shape"][examples["summary.present"] > 0].diff()[..., 0]
    assert tilt.mean() == pytest.approx(0.9, abs=0.1)  # of that ASD, from 20-27 Hz to 27-38 Hz


def test_score_against_trained_model(run, tmp_path):
    arguments = "--prior", "gw150914", "-n", 2, "--draws", 500, "--out", tmp_path / "scores.csv"
    assert events.run_command("score", "default", "--against", run, *arguments) == 0
    table = pd.read_csv(tmp_path / "scores.csv")
    assert table["snr"].between(8, 30).all()
    assert (table["efficiency_0"] > 3 * table["efficiency_1"]).all()


@pytest.mark.parametrize("arguments", [[], ["--only", "fit"], ["--only", "simulate", "--shard", "1/2"]])
def test_train_with_locked_output_directory(arguments, tmp_path, capsys):
    with subprocess.Popen([sys.executable, "-c", LOCK_SCRIPT, tmp_path], stdin=PIPE, stdout=PIPE) as lock_holder:
        lock_holder.stdout.readline()
        assert run_train_command(TINY, tmp_path, *arguments) == 2
    assert "locked by another chirpsift command" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_train_output_permissions(run):
    modes = {path.stat().st_mode for path in run.rglob("*") if path.is_file()}
    assert modes == {(run / "config.json").stat().st_mode}
