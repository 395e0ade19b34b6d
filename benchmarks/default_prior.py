"""The default analysis in Gaussian noise, and on triggers that are offset from the merger."""

import argparse

import numpy as np
import pandas as pd
from astropy.utils import iers

import chirpsift
from chirpsift.infer.compression.merger_search import DETECTION_SNR
from chirpsift.memory import configure_allocator
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator

iers.conf.auto_download = False


def get_flag_codes(result):
    return " ".join(flag["code"] for flag in result.summary["flags"])


def simulate_event(detectors, rng, snr):
    """A binary from `bbh`, rescaled to the distance that gives `snr`, without glitches."""
    simulator = Simulator(
        get_named_prior("bbh"), detectors, waveform=WaveformGenerator(approximant="IMRPhenomXPHM"), rate=2048
    )
    source, seed = simulator.prior.sample(1, rng), rng.integers(2**32)
    source["chirp_mass"][:] = np.exp(rng.uniform(np.log(8), np.log(100)))
    source["mass_ratio"][:] = rng.uniform(0.2, 1)
    source["luminosity_distance"] *= simulator.inject(source, {}, np.random.default_rng(seed)).truth["snr"] / snr
    return simulator.inject(source, {}, np.random.default_rng(seed))


def run_detection(model, arguments):
    """How often `no_signal` is absent, at an optimal SNR; at about 0 that is the false-alarm probability."""
    detectors, rows = tuple(arguments.detectors), []
    for rng in np.random.default_rng(arguments.seed).spawn(arguments.count):
        event = simulate_event(detectors, rng, arguments.snr)
        offset = rng.uniform(-0.4, 0.4)
        options = {"fast": arguments.fast, "samples": 100, "ess": 50, "max_time": 60, "seed": 0}
        result = model.infer(event.strain, event.gps + offset, **options)
        rows.append(
            {
                "search_snr": result.summary["merger_search"]["snr"],
                "reference_snr": result.summary["reference_snr"],
                "log_bayes_factor": result.summary["log_bayes_factor_signal"] or np.nan,
                "search_detected": result.summary["merger_search"]["detected"],
                "centred": abs(result.summary["window_centre"] - event.truth["geocent_time"]) < 0.05,
                "signal_reported": "no_signal" not in get_flag_codes(result),
            }
        )
    print(f"{len(rows)} events, SNR {arguments.snr}, threshold {DETECTION_SNR[len(detectors)]}")
    print(pd.DataFrame(rows).astype(float).describe(percentiles=[0.1, 0.5, 0.9, 0.99]).round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fast", action="store_true")
    commands = parser.add_subparsers(required=True)
    detection = commands.add_parser("detection", help=run_detection.__doc__)
    detection.add_argument("--snr", type=float, default=1e-3)
    detection.add_argument("--count", type=int, default=500)
    detection.add_argument("--detectors", nargs="+", default=["H1", "L1"])
    detection.add_argument("--seed", type=int, default=0)
    detection.set_defaults(run=run_detection)
    arguments = parser.parse_args()
    configure_allocator()
    arguments.run(chirpsift.load(), arguments)
