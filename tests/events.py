"""Test helpers: simulated events with a specified SNR, and functions that analyse them and check the results."""

import sys

import numpy as np
import pytest

from chirpsift.cli import main
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator

SOURCE = {
    **{"chirp_mass": 28.0, "mass_ratio": 0.6, "luminosity_distance": 500.0, "time": 0.02},
    **{"a_1": 0.5, "a_2": 0.3, "tilt_1": 1.0, "tilt_2": 2.0, "phi_12": 1.0, "phi_jl": 4.0},
    **{"theta_jn": 0.7, "psi": 2.1, "phase": 0.4, "ra": 1.2, "dec": -0.9},
}


def build_blip_parameters(snr, time, frequency=90.0, gamma=4.0):
    return {"snr": snr, "frequency": frequency, "gamma": gamma, "phase": 2.0, "time": time}


def simulate_event(snr, glitches=None, seed=0, detectors=("H1", "L1"), approximant="IMRPhenomPv2", **source):
    """An injection of SOURCE, updated with `source`, at the distance that gives a network SNR of `snr`."""
    simulator = Simulator(get_named_prior("bbh"), detectors, waveform=WaveformGenerator(approximant=approximant))

    def inject_source(values):
        glitch_batches = {name: to_parameter_batch(glitch) for name, glitch in (glitches or {}).items()}
        return simulator.inject(to_parameter_batch(values), glitch_batches, np.random.default_rng(seed))

    values = SOURCE | source
    return inject_source(
        values | {"luminosity_distance": values["luminosity_distance"] * inject_source(values).truth["snr"] / snr}
    )


def write_envelope(path, amplitude_error, phase_error):
    """A calibration envelope with constant 1 sigma errors, about a magnitude of 1.02 and a phase of 0.01 rad."""
    frequencies, medians, errors = np.geomspace(5, 5000, 50), np.array([1.02, 0.01]), [amplitude_error, phase_error]
    values = np.concatenate([medians, medians - errors, medians + errors])
    np.savetxt(path, np.column_stack([frequencies, np.tile(values, (50, 1))]), header="Frequency Median mag ...")
    return path


def fit_segment_reference(model, segment, prior, glitch=True):
    """The reference fit of a segment."""
    config = AnalysisConfig(gps=segment.gps, prior=prior, glitch=glitch)
    return model.fit_references([segment], AnalysisRequest.from_config(config, segment.detectors, model.metadata))[0]


def run_command(*arguments):
    """The exit status of a command."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["chirpsift", *map(str, arguments)])
        main()
    return exit_info.value.code


def covers_truth(result, truth, names=("chirp_mass", "mass_ratio", "chi_eff", "luminosity_distance", "geocent_time")):
    """Whether each true value is inside the central 99.8% of the posterior."""
    return all(0.001 < (result.posterior[name] < truth[name]).mean() < 0.999 for name in names)


def get_flag_codes(result):
    return [flag["code"] for flag in result.summary["flags"]]
