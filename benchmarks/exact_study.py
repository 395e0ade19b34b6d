"""Exact mode on simulated events: its failures, coverage, glitch probabilities and speed. It resumes.

Events come from the three O1-study priors round-robin, in Gaussian noise under random PSDs, and half have a
glitch. They are selected by the reference fit's SNR, which is a cut on the data and so leaves coverage intact.
"""

import argparse
import itertools
import json
import math
import resource
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import chirpsift
from chirpsift.memory import configure_allocator
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator

PRIORS = ("gw150914", "gw151012", "gw151226")
GLITCH_PROBABILITY = 1 - math.sqrt(0.5)
SOURCE_PARAMETERS = (
    *("chirp_mass", "mass_ratio", "chi_eff", "a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl"),
    *("theta_jn", "psi", "phase", "ra", "dec", "luminosity_distance", "geocent_time"),
)
SUMMARY_KEYS = (
    *("seconds", "ess", "efficiency", "likelihood_evaluations"),
    *("rescues", "nodes", "reference_snr", "log_likelihood_err"),
)
GLITCH_PARAMETERS = ("snr", "frequency", "gamma", "phase", "time")


def sample_event(model, index, arguments):
    name = PRIORS[index % len(PRIORS)]
    prior, waveform = get_named_prior(name), WaveformGenerator(approximant=arguments.approximant)
    simulator = Simulator(prior, glitch_probability=GLITCH_PROBABILITY, waveform=waveform, span=(-12, 12), rate=2048)
    for attempt in itertools.count():
        event = simulator.sample_injection(np.random.default_rng([arguments.seed, index, attempt]))
        snr = model.infer(event.strain, event.gps, event.psd, prior, fast=True, samples=10).summary["reference_snr"]
        if arguments.snr[0] < snr < arguments.snr[1]:
            return name, event


def analyse_event(model, index, arguments):
    prior, event = sample_event(model, index, arguments)
    settings = {"approximant": arguments.approximant, "workers": arguments.workers, "max_time": arguments.max_time}
    settings |= {"ess": arguments.ess, "seed": index, "glitch_probability": GLITCH_PROBABILITY}
    result = model.infer(event.strain, event.gps, event.psd, prior, **settings)
    summary, posterior, truth = result.summary, result.posterior, event.truth
    ranks = {name: [float((posterior[name] < truth[name]).mean())] for name in SOURCE_PARAMETERS}
    for detector, name in itertools.product(event.strain, GLITCH_PARAMETERS):
        column, glitch_samples = f"{detector}_glitch_{name}", posterior[posterior[f"{detector}_glitch"] == 1]
        if truth[f"{detector}_glitch"] and len(glitch_samples):
            ranks.setdefault(f"glitch_{name}", []).append(float((glitch_samples[column] < truth[column]).mean()))
    return {
        **{"number": index, "prior": prior, "true_snr": truth["snr"], "ranks": ranks},
        **{key: summary[key] for key in SUMMARY_KEYS},
        "flags": [flag["code"] for flag in summary["flags"]],
        "glitches": [[entry["probability"], truth[f"{name}_glitch"]] for name, entry in summary["glitch"].items()],
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def print_report(table):
    is_failed = table["flags"].map(lambda flags: bool(set(flags) - {"prior_edge", "no_signal"}))
    has_glitch = table["glitches"].map(lambda pairs: any(is_present for _, is_present in pairs))
    print(f"{len(table)} events, {has_glitch.sum()} with a glitch; {is_failed.sum()} failed a diagnostic")
    print("flags:", table["flags"].explode().value_counts().to_dict())
    print("true SNR, minimum and maximum:", table["true_snr"].quantile([0, 1]).round(1).tolist())
    print("seconds, median and 95%:", table["seconds"].quantile([0.5, 0.95]).round(1).tolist())
    print(f"peak memory {table['megabytes'].max():.0f} MB; largest ln L error {table['log_likelihood_err'].max():.3f}")
    print("median efficiency:", table.groupby("prior")["efficiency"].median().round(3).to_dict())
    step_counts = {kind: sum(kind in steps for steps in table["rescues"]) for kind in ("refit", "anneal", "screen")}
    print("events with each adaptation step:", step_counts)
    ranks = pd.DataFrame(table["ranks"][~is_failed].tolist())
    for name in ranks:
        values = ranks[name].dropna().explode().astype(float)
        coverage = [np.mean(abs(values - 0.5) < level / 2) for level in (0.5, 0.9)]
        p_value = stats.kstest(values, "uniform").pvalue
        print(f"{name:20} n={len(values):3}  in 50%: {coverage[0]:.2f}  in 90%: {coverage[1]:.2f}  KS p={p_value:.3f}")
    probabilities, is_present = np.concatenate(table["glitches"][~is_failed].tolist()).T
    for low, high in itertools.pairwise([-1, 0.01, 0.1, 0.9, 0.99, 1]):
        rows = (probabilities > low) & (probabilities <= high)
        counts = f"{rows.sum()} detectors, {probabilities[rows].sum():.1f} expected, {is_present[rows].sum():.0f} true"
        print(f"P(glitch) up to {high}: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="one JSON line per event; several processes may share it")
    parser.add_argument("--events", type=int, nargs=3, default=(0, 200, 1), metavar=("FIRST", "STOP", "STEP"))
    parser.add_argument("--snr", type=float, nargs=2, default=(8, 50))
    parser.add_argument("--approximant", default="IMRPhenomPv2")
    parser.add_argument("--model", default="default")
    for flag, default in (("--seed", 5), ("--ess", 2000), ("--workers", 2), ("--max-time", 600)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    configure_allocator()
    model = chirpsift.load(arguments.model)
    arguments.log.touch()
    for index in range(*arguments.events):
        if index not in {json.loads(line)["number"] for line in arguments.log.read_text().splitlines()}:
            line = json.dumps(analyse_event(model, index, arguments))
            with arguments.log.open("a") as log:
                print(line, file=log)
    print_report(pd.read_json(arguments.log, lines=True))
