"""Peak memory of the commands at their documented limits, on Linux: python benchmarks/memory_limits.py [CASE ...]"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from chirpsift.infer.demo import demo_event
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.injection.simulator import Simulator, write_injections
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import get_named_prior

INFER = "infer --strain H1:0000-H1.hdf5 --strain L1:0000-L1.hdf5 --psd H1:0000-H1-psd.txt --psd L1:0000-L1-psd.txt "
INFER += "--gps 1126259462 --seed 0 --out result --force"
CASES = {
    "duration": f"{INFER} --duration 128 --fmax 2048 --ess 50 --workers 1",
    "fmax": f"{INFER} --duration 32 --fmax 8192 --ess 50 --workers 1",
    "samples-fast": f"{INFER} --samples 1000000 --fast",
    "samples-exact": f"{INFER} --samples 1000000 --ess 50 --workers 1",
    "ess": f"{INFER} --ess 200000 --workers 1",
    "workers": f"{INFER} --workers 1024 --no-report",
    "simulate-duration": "simulate --duration 4096 --glitch-probability 1 --out simulated --force",
    "score-draws": "score -n 1 --glitch --draws 1000000 --workers 1",
}


def write_event(directory: Path) -> None:
    """A merger and a blip in 160 s of noise at 16 kHz."""
    demo = demo_event()
    frequencies = np.geomspace(1, 8192, 4000)
    spectra = {
        name: Spectrum(frequencies, np.interp(frequencies, psd.frequencies, psd.psd)) for name, psd in demo.psd.items()
    }
    simulator = Simulator(get_named_prior("gw150914"), spectra=spectra, span=(-144, 16), rate=16384)
    rng = np.random.default_rng(0)
    source = simulator.prior.sample(1, rng) | to_parameter_batch({"luminosity_distance": 400.0})
    blip = to_parameter_batch({"snr": 70.0, "frequency": 100.0, "gamma": 5.0, "phase": 1.0, "time": -0.2})
    write_injections([simulator.inject(source, {"L1": blip}, rng)], directory)


def measure_command(command: str, directory: Path) -> tuple[int, float]:
    """The exit status, and the peak in GB of the process's resident memory plus its workers' private memory."""
    arguments = [sys.executable, "-m", "chirpsift", *command.split()]
    process, peak_bytes = psutil.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):  # it has just exited
            parent_bytes = 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
            worker_bytes = sum(worker.memory_full_info().uss for worker in process.children())
            peak_bytes = max(peak_bytes, parent_bytes + worker_bytes)
        time.sleep(0.5)
    return process.returncode, peak_bytes / 1e9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_event(Path(name))
        for case in sys.argv[1:] or CASES:
            status, peak = measure_command(CASES[case], Path(name))
            print(f"{case}: {peak:.2f} GB, exit status {status}", flush=True)
