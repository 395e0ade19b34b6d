"""Signals beside real glitches, beside two AntiGlitches, and alone. Each case is saved, and a repeated run resumes.

A result is correct if its chirp mass, mass ratio, chi_eff and distance are each inside the central 99.8%. `prior_edge`
does not count as a flag. A suite's cases cycle through its glitches in a fixed order, so `--count` favours none.
"""

import argparse
import functools
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import fft

import chirpsift
from chirpsift.output import write_text
from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.data.psd_estimation import estimate_psd
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.timeseries import add_glitch, add_signal, compute_optimal_snr
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.io.strain_files import read_strain
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.validate import pp
from chirpsift.validate.pp.statistics import run_uniformity_tests
from chirpsift.validate.studies.o1 import build_glitch_settings

CHECKED_PARAMETERS = ("chirp_mass", "mass_ratio", "chi_eff", "luminosity_distance")
DETECTORS = ("H1", "L1")
GPS, DURATION, RATE = 1256000000.0, 32, 2048
MIN_RECOVERED_SNR = 10
INJECTION_PRIORS = (
    get_named_prior("bbh"),
    SourcePrior(chirp_mass=(20, 45), mass_ratio=(0.05, 1), distance=(50, 5000)),
    SourcePrior(chirp_mass=(10, 20), mass_ratio=(0.05, 1), distance=(50, 2500)),
)
MULTIPLE_PULSE_GPS = 1266281982.656
MULTIPLE_PULSE_OFFSETS = (-1.5, -0.8, -0.4, -0.15, 0.0, 0.1, 0.3, 0.6, 1.0, 2.0, 4.0, 8.0)  # s, of the trigger


def get_injection_prior(index):
    """Detected signals from `bbh` are mostly heavy, so two cases in three come from its lighter parts."""
    return INJECTION_PRIORS[index % len(INJECTION_PRIORS)]


class CaseGenerator:
    """Each `build_*` method returns a case's description, the arguments of `infer`, and the true source."""

    def __init__(self, data_directory, approximant):
        self.data_directory, self.waveform = data_directory, WaveformGenerator(approximant=approximant)
        self.spectra = read_spectra({name: data_directory / "asd" / f"O3_{name}_ASD.txt" for name in DETECTORS}, {})

    def colour_noise(self, white, detector):
        """Strain under the detector's O3 spectrum, from a series of unit variance that is centred on GPS."""
        spectrum, frequencies = self.spectra[detector], fft.rfftfreq(len(white), 1 / RATE)
        psd = np.interp(frequencies.clip(min=15), spectrum.frequencies, spectrum.psd) * (frequencies > 10)
        return Strain(fft.irfft(fft.rfft(white) * np.sqrt(psd * RATE / 2)), GPS - DURATION / 2, RATE)

    def sample_noise(self, rng):
        return {name: self.colour_noise(rng.standard_normal(DURATION * RATE), name) for name in DETECTORS}

    def sample_source(self, min_snr, prior, rng):
        """A draw from `prior` whose approximate optimal SNR exceeds `min_snr`, and that SNR."""
        frequencies = torch.arange(20, 512, 2.0).double()
        psds = [spectrum.interpolate_psd(frequencies) for spectrum in self.spectra.values()]
        while True:
            source = prior.sample(1, rng)
            [signals] = self.waveform.compute_projected_strain(
                source, frequencies, compute_sidereal_time(GPS), list(self.spectra), spacing=2.0
            )
            snr = np.linalg.norm([compute_optimal_snr(h, frequencies, p) for h, p in zip(signals, psds, strict=True)])
            if snr > min_snr:
                return source, snr

    def sample_detected_source(self, noise, prior, rng):
        """A source whose recovered SNR in `noise` is MIN_RECOVERED_SNR or more."""
        while True:
            source = self.sample_source(MIN_RECOVERED_SNR - 3.5, prior, rng)[0]
            strain = add_signal(noise, source, GPS, self.spectra, self.waveform)[0]
            result = chirpsift.load().infer(strain, GPS, self.spectra, "bbh", glitch=False, fast=True, samples=10)
            if result.summary["reference_snr"] >= MIN_RECOVERED_SNR:
                return source

    def build_o3_case(self, index, rng, half):
        """The glitch's 12 s replace Gaussian noise, with its centre from 0.3 s before to 0.1 s after the merger."""
        glitches = np.load(self.data_directory / "glitches" / "o3_whitened.npz")
        name = glitches.files[half::2][index % 20]
        noise, white = self.sample_noise(rng), rng.standard_normal(DURATION * RATE)
        source, offset, detector = (
            self.sample_detected_source(noise, get_injection_prior(index), rng),
            rng.uniform(-0.3, 0.1),
            name.split("-")[2],
        )
        first = round((DURATION / 2 + float(source["time"]) + offset - 6) * RATE)
        white[first : first + len(glitches[name])] = glitches[name]
        noise[detector] = self.colour_noise(white, detector)
        strain = add_signal(noise, source, GPS, self.spectra, self.waveform)[0]
        return {"glitch": name, "offset": offset, "noise_index": index % 20}, (strain, GPS, self.spectra), source

    def build_two_antiglitch_case(self, index, rng):
        """Both are in L1's glitch window, with SNRs of 5 to 100."""
        noise, descriptions = self.sample_noise(rng), []
        source = self.sample_detected_source(noise, get_injection_prior(index), rng)
        strain = add_signal(noise, source, GPS, self.spectra, self.waveform)[0]
        for _ in range(2):
            glitch = {name: float(value) for name, value in AntiGlitch().sample((1,), 1, rng).items()}
            glitch["snr"] = 5 * 20 ** rng.random()
            strain["L1"] = add_glitch(strain["L1"], glitch, GPS, self.spectra["L1"])
            descriptions.append(f"SNR {glitch['snr']:.0f} at {glitch['time'] - float(source['time']):+.2f} s")
        return {"glitch": ", ".join(descriptions)}, (strain, GPS, self.spectra), source

    @functools.cached_property
    def multiple_pulse_strain(self):
        return read_strain(list((self.data_directory / "glitches").glob("*.gwf")), "H1")

    def build_multiple_pulse_case(self, index, rng):
        """H1 alone, with its PSD estimated from the data."""
        noise = {"H1": self.multiple_pulse_strain}
        spectra, offset = {"H1": estimate_psd(noise["H1"])}, MULTIPLE_PULSE_OFFSETS[index % len(MULTIPLE_PULSE_OFFSETS)]
        gps, snr = MULTIPLE_PULSE_GPS + offset, {"H1": 0.0}
        while not 10 < snr["H1"] < 30:
            source = get_named_prior("gw151012").sample(1, rng)
            strain, snr = add_signal(noise, source, gps, spectra, self.waveform)
        return {"glitch": "multiple pulses", "offset": -offset}, (strain, gps), source

    def build_multiple_pulse_network_case(self, index, rng):
        """The same recording, moved to GPS, replaces H1's noise after the signal has been selected."""
        noise, offset = self.sample_noise(rng), MULTIPLE_PULSE_OFFSETS[index % len(MULTIPLE_PULSE_OFFSETS)]
        source, recording = (
            self.sample_detected_source(noise, get_injection_prior(index), rng),
            self.multiple_pulse_strain,
        )
        trigger_index = recording.get_index(MULTIPLE_PULSE_GPS + offset)
        noise["H1"] = replace(recording, start=GPS - trigger_index / recording.rate, vetoes=())
        strain = {
            name: add_signal({name: noise[name]}, source, GPS, self.spectra, self.waveform)[0][name] for name in noise
        }
        return {"glitch": "multiple pulses", "offset": -offset}, (strain, GPS, {"L1": self.spectra["L1"]}), source

    def build_clean_case(self, index, rng):
        """The SNR is log-uniform from 8 to 80. Rescaled sources are not draws from a prior, so ranks test nothing."""
        source, snr = self.sample_source(4, get_injection_prior(index), rng)
        source["luminosity_distance"] *= snr / (8 * 10 ** rng.random())
        strain = add_signal(self.sample_noise(rng), source, GPS, self.spectra, self.waveform)[0]
        return {"glitch": "none"}, (strain, GPS, self.spectra), source


SUITES = {  # the number of cases, and their builder
    "o3-development": (100, functools.partial(CaseGenerator.build_o3_case, half=0)),
    "o3-held-out": (100, functools.partial(CaseGenerator.build_o3_case, half=1)),
    "two-antiglitches": (48, CaseGenerator.build_two_antiglitch_case),
    "multiple-pulses": (24, CaseGenerator.build_multiple_pulse_case),
    "clean": (300, CaseGenerator.build_clean_case),
    "multiple-pulses-hl": (24, CaseGenerator.build_multiple_pulse_network_case),
}


def build_case(generator, suite, index):
    return SUITES[suite][1](generator, index, np.random.default_rng([list(SUITES).index(suite), index]))


def analyse_case(generator, suite, index, options):
    row, event, source = build_case(generator, suite, index)
    truth, start_time = build_source_columns(source, event[1]), time.process_time()
    injection_prior = "gw151012" if suite == "multiple-pulses" else get_injection_prior(index)
    options = options | {"prior": injection_prior if options["prior"] == "injected" else None}
    result = chirpsift.load().infer(*event, seed=0, workers=1, **options)
    summary, posterior = result.summary, result.posterior
    row |= {"index": index, "cpu_seconds": time.process_time() - start_time, "efficiency": summary["efficiency"]}
    row["flags"] = [flag["code"] for flag in summary["flags"] if flag["code"] != "prior_edge"]
    row |= {"components": len(summary["glitch_components"]), "snr": posterior["network_optimal_snr"].median()}
    for name in CHECKED_PARAMETERS:
        samples, value = posterior[name], truth[name].item()
        rank = ((samples < value).sum() + 0.5) / (len(samples) + 1)
        width = samples.quantile(0.95) - samples.quantile(0.05)
        row |= {name: value, f"rank_{name}": rank, f"width_{name}": width}
        row[f"deviation_{name}"] = (samples.median() - value) / samples.std()
    return row | {"correct": all(0.001 < row[f"rank_{name}"] < 0.999 for name in CHECKED_PARAMETERS)}


def summarise_suite(table):
    """The P-P test counts the cases that share a glitch's noise as one cluster."""
    is_flagged, samples = table["flags"].map(bool), get_named_prior("bbh").sample(10000, np.random.default_rng(0))
    is_silent_failure = ~table["correct"] & ~is_flagged
    columns = build_source_columns(samples, GPS)
    prior_widths = {name: np.ptp(np.quantile(columns[name], [0.05, 0.95])) for name in CHECKED_PARAMETERS}
    tests = run_uniformity_tests(table.assign(prior="bbh", error=None), {"bbh": prior_widths})["parameters"]
    return {
        "cases": len(table),
        "correct and unflagged": int((table["correct"] & ~is_flagged).sum()),
        "flagged": int(is_flagged.sum()),
        "incorrect and unflagged": int(is_silent_failure.sum()),
        "their largest deviation": table[is_silent_failure].filter(regex="^deviation_").abs().to_numpy().max(initial=0),
        "with components": int((table["components"] > 0).sum()),
        "median CPU seconds": round(table["cpu_seconds"].median(), 1),
        "P-P p-values": {name: round(test["p_value"], 3) for name, test in tests.items()},
    }


def run_o1_glitch_test(arguments):
    """The O1 study's P-P test with GW170817's glitch, one per 16 s, in exact mode with the glitch model."""
    asd_files = {name: arguments.data / "asd" / f"GW150914_{name}_ASD.txt" for name in DETECTORS}
    options = {name: getattr(arguments, name) for name in ("ess", "max_time", "approximant")}
    settings = build_glitch_settings(asd_files, arguments.data)
    campaign = pp.Campaign(injections=arguments.count or 200, **settings, **options)
    summary = pp.run(campaign, arguments.out / "o1-glitch", workers=1)
    return {name: summary[name] for name in ("injections", "passed", "p_value_of_p_values", "flags", "failed")}


def run_suite(suite, arguments):
    generator, rows = CaseGenerator(arguments.data, arguments.approximant), []
    options = {name: getattr(arguments, name) for name in ("prior", "approximant", "ess", "max_time")}
    directory = arguments.out / "-".join([suite, *map(str, options.values())])
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(arguments.count or SUITES[suite][0]):
        if not (path := directory / f"{index}.json").exists():
            write_text(path, json.dumps(analyse_case(generator, suite, index, options)))
        rows.append(row := json.loads(path.read_text()))
        outcome = "correct" if row["correct"] else "INCORRECT"
        cost = f"{row['components']} components, {row['cpu_seconds']:.1f} s"
        print(f"{index} {row['glitch']}: {outcome}, {cost}", *row["flags"], flush=True)
    return summarise_suite(pd.DataFrame(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data")
    parser.add_argument("out", type=Path)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "o1-glitch"])
    parser.add_argument("--count", type=int, help="of each suite's leading cases; by default, all")
    parser.add_argument(
        "--prior", choices=["injected", "default"], default="injected", help="ranks are uniform only under the first"
    )
    parser.add_argument("--approximant", default="IMRPhenomPv2")
    parser.add_argument("--ess", type=int, default=2000)
    parser.add_argument("--max-time", type=float, default=600)
    arguments = parser.parse_args()
    for suite in arguments.suites:
        summary = run_o1_glitch_test(arguments) if suite == "o1-glitch" else run_suite(suite, arguments)
        print(suite, json.dumps(summary), flush=True)
