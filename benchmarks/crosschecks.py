"""Cross-checks against bilby and dynesty. Each takes about an hour of CPU time, and resumes.

OUT/CASE.json holds up to 1,000 of dynesty's samples, as tests/references does.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import chirpsift
from chirpsift.infer.results.result import Result
from chirpsift.simulator.glitches import get_glitch_model
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.injection.timeseries import add_glitch
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.validate.crosscheck import crosscheck
from chirpsift.validate.crosscheck.reference import BilbyReferenceResult
from chirpsift.validate.o1_events import GW170814, O1_EVENTS

ANALYSIS_OPTIONS = {"approximant": "IMRPhenomPv2", "duration": 4, "fmax": 300, "seed": 0}
HEAVY_PRIOR = SourcePrior(chirp_mass=(25, 36), mass_ratio=(0.25, 1), distance=(100, 1500))
LIGHT_PRIOR = SourcePrior(chirp_mass=(16, 22), mass_ratio=(0.25, 1), distance=(100, 1500))
# dynesty's cost grows with the prior's volume, so the joint cases also bound the glitch's parameters.
JOINT_PRIOR_TEMPLATE = """
chirp_mass = bilby.gw.prior.UniformInComponentsChirpMass{chirp_mass}
mass_ratio = bilby.gw.prior.UniformInComponentsMassRatio(0.25, 1)
luminosity_distance = PowerLaw(2, 100, 1500)
geocent_time = Uniform({merger} - 0.04, {merger} + 0.04)
{detector}_glitch_snr = Uniform{snr}
{detector}_glitch_frequency = Uniform{frequency}
{detector}_glitch_gamma = Uniform{gamma}
{detector}_glitch_phase = Uniform{phase}
{detector}_glitch_time = Uniform({time} - {margin}, {time} + {margin})
"""
BLIP = {"snr": 70.0, "frequency": 100.0, "gamma": 5.0, "phase": 1.0}
ARCH = {"snr": 25.0, "frequency": 45.0, "modulation": 0.3, "phase": 1.0, "time": -0.1}
SOURCE = {
    **{"chirp_mass": 18.0, "mass_ratio": 0.6, "luminosity_distance": 450.0, "time": 0.01},
    **{"a_1": 0.4, "a_2": 0.3, "tilt_1": 1.0, "tilt_2": 2.0, "phi_12": 1.0, "phi_jl": 4.0},
    **{"theta_jn": 0.7, "psi": 2.1, "phase": 0.4, "ra": 1.2, "dec": -0.9},
}


def analyse_gw150914(model, data_directory, _):
    event = O1_EVENTS[0]
    return model.infer(
        event.read_strain(data_directory),
        event.gps,
        event.read_spectra(data_directory),
        HEAVY_PRIOR,
        glitch=False,
        **ANALYSIS_OPTIONS,
    )


def analyse_gw150914_blip(model, data_directory, prior_path):
    event = O1_EVENTS[0]
    strain, spectra = event.read_strain(data_directory), event.read_spectra(data_directory)
    strain["L1"] = add_glitch(strain["L1"], BLIP | {"time": -0.05}, event.gps, spectra["L1"])
    ranges = {"snr": (60, 80), "frequency": (85, 115), "gamma": (3, 7), "phase": (0.5, 1.5), "margin": 0.0005}
    times = {"merger": event.gps, "time": event.gps - 0.05}
    prior_path.write_text(JOINT_PRIOR_TEMPLATE.format(chirp_mass=(25, 36), detector="L1", **times, **ranges))
    return model.infer(strain, event.gps, spectra, prior_path, **ANALYSIS_OPTIONS)


def analyse_lighter(model, _, prior_path):
    glitch = to_parameter_batch(BLIP | {"snr": 25.0, "time": -0.01})
    event = Simulator(LIGHT_PRIOR).inject(to_parameter_batch(SOURCE), {"H1": glitch}, np.random.default_rng(0))
    ranges = {"snr": (15, 35), "frequency": (60, 140), "gamma": (1, 9), "phase": (0, 2.2), "margin": 0.0015}
    times = {"merger": event.gps, "time": event.gps - 0.01}
    prior_path.write_text(JOINT_PRIOR_TEMPLATE.format(chirp_mass=(16, 22), detector="H1", **times, **ranges))
    return model.infer(event.strain, event.gps, event.psd, prior_path, **ANALYSIS_OPTIONS)


def analyse_with_components(glitch_model, glitches, model, data_directory, _):
    """GW150914 with `glitches` in L1, which both samplers marginalise."""
    event = O1_EVENTS[0]
    strain, spectra = event.read_strain(data_directory), event.read_spectra(data_directory)
    for glitch in glitches:
        strain["L1"] = add_glitch(strain["L1"], glitch, event.gps, spectra["L1"], get_glitch_model(glitch_model))
    return model.infer(strain, event.gps, spectra, HEAVY_PRIOR, **ANALYSIS_OPTIONS)


def analyse_gw170814(model, data_directory, _):
    prior = SourcePrior(chirp_mass=(23, 32), mass_ratio=(0.25, 1), distance=(100, 1500))
    strain, spectra = GW170814.read_strain(data_directory), GW170814.read_spectra(data_directory)
    return model.infer(strain, GW170814.gps, spectra, prior, glitch=False, **ANALYSIS_OPTIONS)


def thin_reference(reference, names):
    samples = reference.posterior[names].sample(min(1000, len(reference.posterior)), random_state=0)
    return replace(reference, posterior=samples.round({name: 7 if name.endswith("time") else 4 for name in names}))


CASES = {
    "gw150914": analyse_gw150914,
    "gw150914_blip": analyse_gw150914_blip,
    "lighter": analyse_lighter,
    "two_components": partial(
        analyse_with_components, "antiglitch", [BLIP | {"time": -0.1}, BLIP | {"snr": 30.0, "time": -0.04}]
    ),
    "scattered_light": partial(analyse_with_components, "scattered-light", [ARCH]),
    "gw170814": analyse_gw170814,
}
# Where they differ from those of `crosscheck`.
SAMPLER_OPTIONS = {name: {"nlive": 300, "dlogz": 0.3} for name in ("two_components", "scattered_light", "gw170814")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    model = chirpsift.load()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        directory = arguments.out / name
        if not (directory / "summary.json").exists():
            CASES[name](model, arguments.data, arguments.out / f"{name}.prior").save(directory)
        summary = crosscheck(
            Result.read(directory),
            model,
            directory,
            sampler_options=SAMPLER_OPTIONS.get(name),
            workers=arguments.workers,
            work=arguments.out,
            force=True,
        )
        print(name, json.dumps(summary, indent=1))
        reference = thin_reference(
            BilbyReferenceResult.read(directory / "classical.json"), list(summary["exact"]["parameters"])
        )
        (arguments.out / f"{name}.json").write_text(reference.to_json() + "\n")
