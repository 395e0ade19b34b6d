"""The three O1 events compared with 2-OGC: fast mode under the `bbh` prior, and exact mode under 2-OGC's.

2-OGC used its own PSDs. To measure their effect, its samples are also reweighted from their published likelihood
to the likelihood under chirpsift's conditioned data and PSDs, which is computed here with pycbc alone.
"""

import argparse
from pathlib import Path

import numpy as np
from pycbc.detector import Detector
from pycbc.waveform import get_fd_waveform
from scipy.special import i0e

import chirpsift
from chirpsift.infer.diagnostics.ranks import compute_interval_width
from chirpsift.validate.o1_events import O1_EVENTS

FAST_PRIOR = "bbh"  # named, because without a prior exact mode would choose other bounds than fast mode


def format_interval(samples):
    return "{:.4g} [{:.4g}, {:.4g}]".format(*np.quantile(samples, [0.5, 0.05, 0.95]))


def compute_log_likelihood(sample, segment, detectors):
    """The phase-marginalised log-likelihood ratio of one published sample, as 2-OGC defines it."""
    binary = {"distance": sample["distance"], "inclination": sample["inclination"]}
    for i in (1, 2):
        a, polar, azimuth = (sample[f"spin{i}_{name}"] for name in ("a", "polar", "azimuthal"))
        spin = a * np.sin(polar) * np.cos(azimuth), a * np.sin(polar) * np.sin(azimuth), a * np.cos(polar)
        binary |= {f"spin{i}{axis}": value for axis, value in zip("xyz", spin, strict=True)}
        binary[f"mass{i}"] = sample[f"mass{i}"] * (1 + sample["redshift"])
    band = {"delta_f": 1 / segment.duration, "f_lower": 20.0, "f_ref": 20.0, "f_final": 1024.0}
    frequencies = segment.grid.frequencies.numpy()
    bins = np.rint(frequencies * segment.duration).astype(int)
    plus, cross = (h.numpy()[bins] for h in get_fd_waveform(approximant="IMRPhenomPv2", **binary, **band))
    overlap = norm = 0
    for name, detector in detectors.items():
        f_plus, f_cross = detector.antenna_pattern(sample["ra"], sample["dec"], sample["polarization"], sample["tc"])
        arrival = (
            sample["tc"]
            - segment.gps
            + detector.time_delay_from_earth_center(sample["ra"], sample["dec"], sample["tc"])
        )
        signal = (f_plus * plus + f_cross * cross) * np.exp(-2j * np.pi * frequencies * arrival)
        weighted = 4 / segment.duration * signal.conj() / segment.psd[name].numpy()
        overlap, norm = overlap + weighted @ segment.strain[name].numpy(), norm + (weighted @ signal).real
    return np.log(i0e(abs(overlap))) + abs(overlap) - norm / 2


def compute_reweighting(samples, segment, count):
    """The indices of `count` random samples, and their unnormalised importance weights."""
    detectors = {name: Detector(name, reference_time=segment.gps) for name in segment.detectors}
    rows = np.random.default_rng(0).permutation(len(samples["tc"]))[:count]
    log_likelihoods = [
        compute_log_likelihood({name: float(values[row]) for name, values in samples.items()}, segment, detectors)
        for row in rows
    ]
    log_weight = log_likelihoods - samples["loglikelihood"][rows]
    return rows, np.exp(log_weight - log_weight.max())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data")
    parser.add_argument("--estimated-psd", action="store_true", help="instead of the published ones")
    parser.add_argument("--reweight", type=int, default=0, metavar="N", help="that many of 2-OGC's samples")
    parser.add_argument("--widths", type=int, default=0, metavar="ESS", help="also run exact mode under bbh")
    parser.add_argument("--model", default="default")
    arguments = parser.parse_args()
    model = chirpsift.load(arguments.model)
    for event in O1_EVENTS:
        spectra = None if arguments.estimated_psd else event.read_spectra(arguments.data)
        inputs = event.read_strain(arguments.data), event.gps, spectra
        fast = model.infer(*inputs, FAST_PRIOR, fast=True, seed=0)
        exact = model.infer(*inputs, event.prior, seed=0, approximant="IMRPhenomPv2")
        keys = ("seconds", "ess", "log_bayes_factor", "log_bayes_factor_signal", "flags")
        print(event.name, {key: exact.summary[key] for key in keys})
        if arguments.widths:
            exact_bbh = model.infer(*inputs, FAST_PRIOR, ess=arguments.widths, samples=2 * arguments.widths, seed=0)
            tables = event.read_posterior(arguments.data), fast.posterior, exact_bbh.posterior
            widths = np.array([compute_interval_width("chirp_mass", table.chirp_mass.to_numpy()) for table in tables])
            _, fast_ratio, exact_ratio = widths / widths[0]
            print(f"  chirp mass's width over 2-OGC's, {FAST_PRIOR}: fast {fast_ratio:.2f}, exact {exact_ratio:.2f}")
        if arguments.reweight:
            rows, weight = compute_reweighting(event.read_samples(arguments.data), exact.segment, arguments.reweight)
            print(f"  reweighted: {weight.sum() ** 2 / (weight**2).sum():.0f} effective samples")
        for name, published in event.read_posterior(arguments.data).items():
            median = exact.posterior[name].median()
            line = f"  {name}: 2-OGC {format_interval(published)}, fast {format_interval(fast.posterior[name])}"
            line += f", exact {format_interval(exact.posterior[name])}"
            line += f", {(median - published.median()) / published.std():+.2f} sd"
            if arguments.reweight:
                reweighted_median = np.quantile(published[rows], 0.5, weights=weight, method="inverted_cdf")
                line += f", {(median - reweighted_median) / published.std():+.2f} sd from the reweighted"
            print(line, flush=True)
