"""Records seeded outputs through the public interface, or compares with a record, to check a refactoring.

Sums round differently on other processors, so make the record and the comparison on one machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from chirpsift.infer.results.result import Result

TRAINING_CONFIG = """
simulation = { shards = 2, shard_size = 128, held_out = 64, priors = { gw150914 = { share = 1 } } }
bank = { candidates = 200, match = 0.95, searched = 16, neighbours = 8 }
flow = { embedding = 24, blocks = 1, large = 12, small = 8 }
fit = { steps = 20, batch_size = 32 }
run = { check_every = 10, scored_events = 0 }
"""
PRIOR_FILE = "chirp_mass = Uniform(15, 70)\nmass_ratio = Uniform(0.3, 1)\na_2 = 0.1\n"
EVENT = "--gps 1126259462 --strain L1:events/0000-L1.hdf5 --seed 1 --samples 500 --workers 1"
BOTH = f"{EVENT} --strain H1:events/0000-H1.hdf5"
COMMANDS = {
    "events": "simulate --seed 1 --prior gw151012 --glitch-probability 1",
    "fast": f"infer {BOTH} --fast",
    "exact": f"infer {BOTH} --ess 200 --no-report",
    "prior_file": f"infer {BOTH} --ess 100 --prior user.prior --no-report",
    "higher_modes": f"infer {BOTH} --ess 30 --approximant IMRPhenomXPHM --no-report",
    "campaign": "pp --fast -n 50 --seed 1 --workers 1",
    "model": "train train.toml --workers 1",
}


def flatten_numbers(value, prefix):
    if isinstance(value, dict):
        return {k: v for key, item in value.items() for k, v in flatten_numbers(item, f"{prefix}/{key}").items()}
    return {prefix: np.array(value, float)} if isinstance(value, int | float) and "seconds" not in prefix else {}


def compute_outputs(directory, names):
    (directory / "train.toml").write_text(TRAINING_CONFIG)
    (directory / "user.prior").write_text(PRIOR_FILE)
    outputs = {}
    for name in ["events", *names]:
        command = [sys.executable, "-m", "chirpsift", *COMMANDS[name].split(), "--out", name]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if process.returncode not in (0, 3):
            sys.exit(process.stderr)
        if name == "model":
            arrays = load_file(directory / "model/model.safetensors")
        elif name in ("events", "campaign"):
            table = pd.read_csv(directory / name / ("truth.csv" if name == "events" else "ranks.csv"))
            arrays = table.select_dtypes("number").drop(columns="seconds", errors="ignore")
        else:
            arrays = Result.read(directory / name).posterior
            outputs |= flatten_numbers(json.loads((directory / name / "summary.json").read_text()), f"{name}/summary")
        outputs |= {f"{name}/{key}": np.asarray(values, float) for key, values in arrays.items()}
    return outputs


def compare_outputs(outputs, record):
    """Print each output's largest difference, relative to its scatter. Returns whether all are within rounding."""
    differences = {}
    for key in (key for key in record if any(name.split("/")[0] == key.split("/")[0] for name in outputs)):
        expected, actual = np.nan_to_num(record[key]), np.nan_to_num(outputs.get(key, np.empty(0)))
        scale = expected.std() or np.abs(expected).max() or 1
        difference = np.abs(actual - expected).max() / scale if actual.shape == expected.shape else np.inf
        differences.setdefault(key.split("/")[0], []).append((difference, key))
    for entries in differences.values():
        print("{1}: {0:.1e}".format(*max(entries)))
    return all(max(entries)[0] < 1e-3 for entries in differences.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path", type=Path, help="an .npz file")
    parser.add_argument("--only", nargs="+", choices=list(COMMANDS)[1:], default=list(COMMANDS)[1:])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        outputs = compute_outputs(Path(name), arguments.only)
    if arguments.action == "record":
        np.savez(arguments.path, **outputs)
    else:
        sys.exit(0 if compare_outputs(outputs, dict(np.load(arguments.path))) else 1)
