"""Every feature's wall time through the command line and through Python, at a small size and at ten times that.

Run it on an idle machine. Each argument selects the features whose names contain it.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import chirpsift
from chirpsift.infer.efficiency import ScoringConfig
from chirpsift.infer.event_files import EventFiles
from chirpsift.infer.event_table import infer_table
from chirpsift.infer.results.result import Result
from chirpsift.simulator.injection.simulator import Simulator, write_injections
from chirpsift.simulator.io.strain_files import write_strain
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.train import job
from chirpsift.train.config import TrainingConfig
from chirpsift.validate import pp
from chirpsift.validate.crosscheck import crosscheck
from chirpsift.validate.crosscheck.reference import BilbyReferenceResult
from chirpsift.validate.imr import run_imr_test
from chirpsift.validate.score import score_models

GPS, PRIOR, SEED = 1126259462.0, "gw151012", 2027
TRAINING_CONFIG = """
start_from = "default"
simulation = {{ shards = {0}, shard_size = 512, held_out = 256, priors.gw151012 = {{}} }}
fit = {{ steps = {0}0, batch_size = 256 }}
run.scored_events = 0
"""


def simulate_events(count, output_directory, span=(-16, 16)):
    simulator = Simulator(get_named_prior(PRIOR), span=span)
    write_injections(map(simulator.sample_injection, np.random.default_rng(SEED).spawn(count)), Path(output_directory))


def get_event_files(directory):
    """The first simulated event in `directory`, and its --strain options."""
    paths = {detector: Path(directory, f"0000-{detector}.hdf5") for detector in ("H1", "L1")}
    options = " ".join(f"--strain {detector}:{path}" for detector, path in paths.items())
    return EventFiles(None, GPS, {detector: [path] for detector, path in paths.items()}), options


def build_cases(model, size):
    """By name: the command's arguments, and a function that does the same in Python. Each writes to `out`."""
    simulate_events(2 * size, "events")
    simulate_events(1, "long", (-16 * size, 16 * size))
    scoring = ScoringConfig(get_named_prior(PRIOR), snr=(15, 25), glitch=True, seed=SEED)
    write_injections([scoring.simulate_event(0)], Path("one"))
    event, strain_options = get_event_files("one")
    long_event, long_strain_options = get_event_files("long")
    infer = f"infer --gps {GPS} --prior {PRIOR} --seed 0"
    infer_events = f"infer --events events/events.csv --fast --prior {PRIOR}"

    def analyse_event(files, output_directory="out", **options):
        model.infer(*files.read(), PRIOR, seed=0, **options).save(output_directory)

    def analyse_table(**options):
        for _, result in infer_table(model, "events/events.csv", "out", fast=True, prior=PRIOR, **options):
            if isinstance(result, Exception):
                raise result

    def subtract_glitches():
        Path("out").mkdir()
        for detector, strain in Result.read("result").subtract(strain=long_event.read()[0]).items():
            write_strain(strain, Path("out", f"{detector}.hdf5"), f"{detector}:STRAIN-SUBTRACTED")

    def score_model():
        rows = score_models([model], ScoringConfig(get_named_prior(PRIOR), 2000 * size), 2, 2)
        pd.DataFrame(rows).to_csv("out")

    def train_model():
        job.simulate_shards(TrainingConfig.read("train.toml"), Path("out"), 2)
        job.fit_flow(TrainingConfig.read("train.toml"), Path("out"))

    analyse_event(event, "result", ess=300)
    Path("reference.json").write_text(BilbyReferenceResult(Result.read("result").posterior[: 200 * size]).to_json())
    Path("train.toml").write_text(TRAINING_CONFIG.format(size))
    return {
        "fast, 5,000 samples": (
            f"{infer} {strain_options} --fast --samples {5000 * size}",
            lambda: analyse_event(event, fast=True, samples=5000 * size),
        ),
        "fast, 32 s files": (f"{infer} {long_strain_options} --fast", lambda: analyse_event(long_event, fast=True)),
        "exact, 500 effective samples": (
            f"{infer} {strain_options} --ess {500 * size}",
            lambda: analyse_event(event, ess=500 * size),
        ),
        "table of 2 events, fast": (infer_events, analyse_table),
        "the same without reports": (f"{infer_events} --no-report", lambda: analyse_table(report=False)),
        "simulate 5 events": (
            f"simulate -n {5 * size} --prior {PRIOR} --seed {SEED}",
            lambda: simulate_events(5 * size, "out"),
        ),
        "subtract from 32 s": (f"subtract result {long_strain_options}", subtract_glitches),
        "imr, 50 effective samples": (
            f"imr result --ess {50 * size}",
            lambda: run_imr_test(Result.read("result"), model, "out", ess=50 * size),
        ),
        "crosscheck against 200 samples": (
            "crosscheck result --against reference.json",
            lambda: crosscheck(Result.read("result"), model, "out", against="reference.json"),
        ),
        "pp, 100 fast": (
            f"pp --fast -n {100 * size} --prior {PRIOR} --seed {SEED}",
            lambda: pp.run(pp.Campaign(injections=100 * size, fast=True, prior=PRIOR, seed=SEED), "out"),
        ),
        "pp, 2 exact": (
            f"pp -n {2 * size} --prior {PRIOR} --seed {SEED}",
            lambda: pp.run(pp.Campaign(injections=2 * size, prior=PRIOR, seed=SEED), "out"),
        ),
        "score 2 events at 2,000 draws": (f"score -n 2 --draws {2000 * size} --prior {PRIOR}", score_model),
        "train on 512 simulations for 10 steps": ("train train.toml", train_model),
    }


def run_command(arguments):
    command = [sys.executable, "-m", "chirpsift", *arguments.split(), "--out", "out"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode not in (0, 3):  # 3: finished, with a flag
        sys.exit(process.stderr)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        function(*arguments)
    elapsed = time.perf_counter() - start_time
    if Path("out").exists():
        Path("out").rename(f"out-{start_time}")
    return elapsed


if __name__ == "__main__":
    model, times, patterns = chirpsift.load(), {}, sys.argv[1:]
    for size in (1, 10):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for name, (command_line, function) in build_cases(model, size).items():
                if patterns and not any(pattern in name for pattern in patterns):
                    continue
                row = times.setdefault(name, {})
                row[f"command x{size}"] = measure_seconds(run_command, command_line)
                row[f"Python x{size}"] = measure_seconds(function)
                print(name, times[name], file=sys.stderr)
    print(pd.DataFrame(times).T.round(1).to_string())
