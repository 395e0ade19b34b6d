"""The speed of the fast mode, simulation, training and P-P tests on a CPU. Run it on an idle machine.

    git worktree add ../baseline 78bc865
    python benchmarks/speed.py ../baseline

Each measurement runs in a new process, for this checkout and for the baseline, on the same strain files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
GPS, DETECTORS, EVENT_COUNT = 1126259462.0, ("H1", "L1"), 20
PP_COUNT, BASELINE_PP_COUNT = 10_000, 1000  # the baseline's time is scaled up
BATCH_SIZE, WARMUP_STEPS, TIMED_STEPS = 1024, 8, 32
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
TRAINING_CONFIG = f"""
start_from = "default"
simulation = {{ shards = 2, shard_size = 2048, held_out = 64, priors.bbh = {{}} }}
fit = {{ steps = {WARMUP_STEPS + TIMED_STEPS}, batch_size = {BATCH_SIZE}, learning_rate = 1e-4 }}
run = {{ accelerator = "cpu", scored_events = 0 }}
"""

LIGO_PRIORS = {  # the mixture of commit 78bc865's default config
    "bbh": {"share": 0.38, "narrowed": 0.75},
    **{name: {"share": 0.2} for name in ("gw150914", "gw151012", "gw151226")},
}

Figures = dict[str, float]


@contextmanager
def occupy_cores(process_count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def measure_latency(directory: Path) -> Figures:
    import numpy as np
    from gwpy.frequencyseries import FrequencySeries
    from gwpy.timeseries import TimeSeries

    import chirpsift

    model, events = chirpsift.load(), []
    for index in range(EVENT_COUNT):
        stems = {name: directory / "events" / f"{index:04d}-{name}" for name in DETECTORS}
        tables = {name: np.loadtxt(f"{stem}-psd.txt").T for name, stem in stems.items()}
        strain = {name: TimeSeries.read(f"{stem}.hdf5") for name, stem in stems.items()}
        events.append((strain, {name: FrequencySeries(psd, frequencies=f) for name, (f, psd) in tables.items()}))

    def time_events(samples: int, has_psd: bool = True, count: int = EVENT_COUNT) -> float:
        times = []
        for strain, psd in events[:count]:
            start_time = time.perf_counter()
            model.infer(strain, GPS, psd if has_psd else None, fast=True, samples=samples)
            times.append(time.perf_counter() - start_time)
        return 1e3 * median(times)

    time_events(1000, count=2), time_events(1000, has_psd=False, count=2)
    idle_time = time_events(5000)
    figures = {
        "5,000 samples, PSDs given (ms)": idle_time,
        "1,000 samples (ms)": time_events(1000),
        "Added by estimating the PSDs (ms)": time_events(5000, has_psd=False) - idle_time,
    }
    with occupy_cores(2):
        return figures | {"Beside two busy processes (times slower)": time_events(5000, count=9) / idle_time}


def measure_simulation(directory: Path) -> Figures:
    import numpy as np
    import torch
    from threadpoolctl import threadpool_limits

    import chirpsift
    from chirpsift import memory
    from chirpsift.train.config import TrainingConfig
    from chirpsift.train.simulation import ExampleSource

    # A worker's settings. The second name of each function is that of commit 78bc865.
    (getattr(memory, "configure_allocator", None) or memory.keep_freed_memory)()
    torch.set_num_threads(1)
    threadpool_limits(1)
    default, figures = TrainingConfig.read("default").simulation, {}
    ligo_values = {"shards": 1, "priors": LIGO_PRIORS} | (
        {"higher_modes": 0} if hasattr(default, "higher_modes") else {}
    )
    for label, settings in (
        ("IMRPhenomPv2 in H1 and L1", type(default)(**ligo_values)),
        ("own default config", default),
    ):
        source, rng, count = ExampleSource(settings, chirpsift.load().checkpoint.bank), np.random.default_rng(0), 2048
        simulate = getattr(source, "simulate_examples", None) or source.draw
        arguments = [settings.waveform_uses] if hasattr(settings, "waveform_uses") else []
        simulate(64, rng)
        start_time = time.perf_counter()
        simulate(count, rng, *arguments)
        figures[f"Simulations a second on one core, {label}"] = count / (time.perf_counter() - start_time)
    return figures


def measure_training(directory: Path) -> Figures:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from chirpsift.cli import app

    times, run_directory = [], Path(tempfile.mkdtemp(dir=directory))
    (run_directory / "train.toml").write_text(TRAINING_CONFIG)
    with register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter())):
        app(["train", str(run_directory / "train.toml"), "--out", str(run_directory)], standalone_mode=False)
    return {"Training examples a second": TIMED_STEPS * BATCH_SIZE / (times[-1] - times[-1 - TIMED_STEPS])}


MEASUREMENTS = {"latency": measure_latency, "simulation": measure_simulation, "training": measure_training}


def run_python(checkout: Path, *arguments: object, **variables: str) -> tuple[float, float]:
    """The wall time in seconds and the peak memory in MB, of the largest process, with the default threads."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    environment |= {"PYTHONPATH": str(checkout)} | variables
    command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 3):  # 3: finished, with a flag
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed in {checkout}:\n{log.read()}")
    return time.perf_counter() - start_time, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_process(checkout: Path, directory: Path) -> Figures:
    options = [f"--strain={name}:{directory}/events/0000-{name}.hdf5" for name in DETECTORS]
    command = "-m", "chirpsift", "infer", "--fast", "--no-report", *options, "--gps", GPS, "--force", "--out"
    output_directory = tempfile.mkdtemp(dir=directory)
    times, memories = zip(*[run_python(checkout, *command, output_directory) for _ in range(4)][1:], strict=True)
    return {"infer --fast --no-report, whole process (s)": median(times), "Its peak memory (MB)": max(memories)}


def measure_table(checkout: Path, directory: Path) -> Figures:
    command = "-m", "chirpsift", "infer", "--fast", "--events", directory / "events" / "events.csv", "--out"
    return {
        f"infer --fast --events, {EVENT_COUNT} rows, {label} (s)": run_python(
            checkout, *command, tempfile.mkdtemp(dir=directory), *options
        )[0]
        for label, options in {"with reports": [], "without": ["--no-report"]}.items()
    }


def measure_first_run(checkout: Path, directory: Path) -> Figures:
    cache, output_directory = (tempfile.mkdtemp(dir=directory) for _ in range(2))
    seconds, memory = run_python(checkout, "-m", "chirpsift", "demo", "--out", output_directory, NUMBA_CACHE_DIR=cache)
    return {"demo, compiling every kernel (s)": seconds, "Its peak memory while compiling (MB)": memory}


def measure_pp(checkout: Path, directory: Path) -> Figures:
    options = "--prior=gw150914", "--approximant=IMRPhenomPv2"
    count, output_directory = PP_COUNT if checkout == ROOT else BASELINE_PP_COUNT, Path(tempfile.mkdtemp(dir=directory))
    run_python(checkout, "-m", "chirpsift", "pp", "--fast", *options, "-n", count, "--out", output_directory)
    seconds = json.loads((output_directory / "summary.json").read_text())["seconds"]
    return {f"{PP_COUNT:,} fast P-P injections, without start-up and report (s)": seconds * PP_COUNT / count}


def measure_checkout(name: str, checkout: Path, directory: Path) -> Figures:
    if name not in MEASUREMENTS:
        return COMMAND_MEASUREMENTS[name](checkout, directory)
    run_python(checkout, Path(__file__).resolve(), "--only", name, "--worker", directory)
    return json.loads((directory / "figures.json").read_text())


COMMAND_MEASUREMENTS = {
    "process": measure_process,
    "table": measure_table,
    "pp": measure_pp,
    "first-run": measure_first_run,
}


def main() -> None:
    names = [*MEASUREMENTS, *COMMAND_MEASUREMENTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", nargs="?", type=Path, help="A checkout to compare with.")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if directory := arguments.worker:
        (directory / "figures.json").write_text(json.dumps(MEASUREMENTS[arguments.only[0]](directory)))
        return
    if arguments.baseline and not (arguments.baseline / "chirpsift" / "__init__.py").is_file():
        parser.error(f"{arguments.baseline} is not a checkout of chirpsift.")
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as temporary:
        directory, options = Path(temporary), ("--prior=gw151012", "--seed=2024", f"--gps={GPS}", "-n", EVENT_COUNT)
        run_python(ROOT, "-m", "chirpsift", "simulate", *options, "--out", directory / "events")
        print("| | Baseline | This checkout |\n|---|---|---|")
        for name in arguments.only:
            has_baseline = arguments.baseline and name != "first-run"
            baseline = measure_checkout(name, arguments.baseline.resolve(), directory) if has_baseline else {}
            for label, value in measure_checkout(name, ROOT, directory).items():
                print(f"| {label} | {f'{baseline[label]:,.1f}' if baseline else ''} | {value:,.1f} |", flush=True)
    print(f"\nThe baseline's P-P time is scaled from {BASELINE_PP_COUNT:,} injections." * bool(arguments.baseline))
    print(f"{os.cpu_count()} cores, {time.perf_counter() - start_time:.0f} s in all.")


if __name__ == "__main__":
    main()
