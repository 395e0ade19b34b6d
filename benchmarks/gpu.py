"""Training on one CUDA GPU: agreement with the CPU, host synchronisations, throughput and utilisation.

    python benchmarks/gpu.py

Every fit is a `chirpsift train` command. Exits with status 1 if a check fails or the throughput target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from chirpsift.cli import app
from chirpsift.train.config import TrainingConfig

TARGET_EXAMPLES_PER_SECOND = 500_000
LOSS_TOLERANCE, MIXED_PRECISION_LOSS_TOLERANCE = 0.01, 0.05  # nat
SHARD_SIZE, WARMUP_STEPS = 16384, 100
LARGE_FLOW = TrainingConfig.read("gpu").flow.model_dump()

CONFIG_TEMPLATE = """
seed = 11
{model}
[simulation]
shards = 8
shard_size = {shard_size}
held_out = 2048
priors.bbh = {{ share = 0.4, narrowed = 0.75 }}
priors.gw150914 = {{ share = 0.3 }}
priors.gw151226 = {{ share = 0.3 }}
[fit]
steps = {steps}
batch_size = {batch_size}
learning_rate = 2e-4
mixed_precision = {mixed}
calibrate = {calibrate}
[run]
accelerator = "{accelerator}"
devices = 1
check_every = {check_every}
scored_events = 0
"""


def run_training(
    base_directory: Path,
    steps: int,
    batch_size: int,
    accelerator: str = "gpu",
    check_every: int = 10**6,
    mixed: bool = False,
    calibrate: bool = False,
    large: bool = False,
) -> pd.DataFrame:
    """Continue the shipped model, or fit the `gpu` config's network, on shared shards. Returns metrics.csv."""
    sizes = "\n".join(f"flow.{name} = {value}" for name, value in LARGE_FLOW.items())
    output_directory = Path(tempfile.mkdtemp(dir=base_directory))
    (base_directory / "shards").mkdir(exist_ok=True)
    (output_directory / "shards").symlink_to(base_directory / "shards")
    config = CONFIG_TEMPLATE.format(
        model=sizes if large else 'start_from = "default"',
        shard_size=SHARD_SIZE,
        steps=steps,
        batch_size=batch_size,
        mixed=str(mixed).lower(),
        calibrate=str(calibrate).lower(),
        accelerator=accelerator,
        check_every=check_every,
    )
    (output_directory / "train.toml").write_text(config)
    app(["train", str(output_directory / "train.toml"), "--out", str(output_directory)], standalone_mode=False)
    return pd.read_csv(output_directory / "logs" / "version_0" / "metrics.csv")


@contextmanager
def call_after_steps(callbacks: dict[int, Callable[[], object]]) -> Iterator[None]:
    """Call `callbacks[n]` after the n-th optimiser step."""
    step_count = 0

    def count_step(*_: object) -> None:
        nonlocal step_count
        step_count += 1
        if step_count in callbacks:
            callbacks[step_count]()

    with register_optimizer_step_post_hook(count_step):
        yield


def compare_losses(base_directory: Path) -> dict[str, float]:
    """The largest difference from the CPU's training and held-out losses, at steps 10, 20 and 30."""

    def fit_losses(accelerator: str, mixed: bool = False) -> np.ndarray:
        metrics = run_training(base_directory, 30, 1024, accelerator, check_every=10, mixed=mixed)
        return np.concatenate([metrics["loss"].dropna(), metrics["held_out_loss"].dropna()])

    expected = fit_losses("cpu")
    return {
        name: np.abs(fit_losses("gpu", mixed) - expected).max()
        for name, mixed in (("float32", False), ("bfloat16", True))
    }


def count_synchronisations(base_directory: Path) -> int:
    """Of the training thread with the device, over 40 steps between two logged losses."""
    threads: list[threading.Thread] = []

    def start_recording() -> None:
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_, **__: threads.extend(  # type: ignore[assignment]
            [threading.current_thread()] * ("called a synchronizing" in str(message))
        )
        torch.cuda.set_sync_debug_mode("warn")
        torch.zeros((), device="cuda").item()  # a control: the count is -1 if synchronisations go undetected

    callbacks = {55: start_recording, 95: lambda: torch.cuda.set_sync_debug_mode("default")}
    with warnings.catch_warnings(), call_after_steps(callbacks):
        run_training(base_directory, 100, SHARD_SIZE)
    return threads.count(threading.main_thread()) - 1


def measure_throughput(base_directory: Path, steps: int, batch_size: int, **options: bool) -> tuple[float, float]:
    """Examples a second after the warm-up, with data loading; and the percentage of that time with a kernel running."""
    times, utilisations = [], []

    def record_time() -> None:
        torch.cuda.synchronize()
        times.append(time.monotonic())

    gpu_id = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = ["nvidia-smi", gpu_id, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:

        def read_utilisations() -> None:
            for line in monitor.stdout or []:
                if len(times) == 1:
                    utilisations.append(float(line))

        reader = threading.Thread(target=read_utilisations)
        reader.start()
        try:
            with call_after_steps({WARMUP_STEPS: record_time, steps: record_time}):
                run_training(base_directory, steps, batch_size, **options)  # type: ignore[arg-type]
        finally:
            monitor.terminate()
            reader.join()
    return (steps - WARMUP_STEPS) * batch_size / (times[1] - times[0]), float(np.mean(utilisations))


def check_losses(base_directory: Path) -> Iterator[tuple[str, bool]]:
    differences = compare_losses(base_directory)
    for precision, tolerance in (("float32", LOSS_TOLERANCE), ("bfloat16", MIXED_PRECISION_LOSS_TOLERANCE)):
        difference = differences[precision]
        yield f"Loss against the CPU's, {precision}: {difference:.1e} nat", difference < tolerance


def check_synchronisations(base_directory: Path) -> Iterator[tuple[str, bool]]:
    count = count_synchronisations(base_directory)
    yield f"Host synchronisations in 40 steps: {count}", count == 0


def check_throughput(
    base_directory: Path, steps: int, batch_size: int, target: float = 0, **options: bool
) -> Iterator[tuple[str, bool]]:
    rate, utilisation = measure_throughput(base_directory, steps, batch_size, **options)
    label = ", ".join([f"Batch of {batch_size}", *options])
    yield f"{label}: {rate:,.0f} examples a second, GPU {utilisation:.0f}% busy", rate >= target


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.device_count():
        sys.exit("This benchmark needs a CUDA GPU.")
    check_large_batch = partial(check_throughput, steps=400, batch_size=SHARD_SIZE, target=TARGET_EXAMPLES_PER_SECOND)
    checks = [
        check_losses,
        check_synchronisations,
        check_large_batch,
        partial(check_large_batch, mixed=True),
        partial(check_large_batch, mixed=True, large=True),
        partial(check_throughput, steps=600, batch_size=1024),
        partial(check_throughput, steps=130, batch_size=512, calibrate=True),
    ]
    start_time, results = time.monotonic(), []
    with tempfile.TemporaryDirectory() as name:
        for check in checks:
            try:
                for description, passed in check(Path(name)):
                    results.append((description, passed))
                    print(f"{time.monotonic() - start_time:.0f} s: {description}", flush=True)
            except Exception as error:  # the remaining checks still run
                traceback.print_exc()
                results.append((f"{type(error).__name__}: {error}", False))

    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, {time.monotonic() - start_time:.0f} s")
    for description, passed in results:
        print(description + "  FAILED" * (not passed))
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
