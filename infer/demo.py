"""The demo's event: a merger like GW150914, with a loud blip on its last cycles in L1."""

import numpy as np

from chirpsift.simulator.injection.simulator import Injection, Simulator
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.simulator.waveforms import HIGHER_MODE_APPROXIMANT, WaveformGenerator

DEMO_ESS = 500  # the demo is usually the first run, which also compiles the kernels
_SOURCE = {
    **{"chirp_mass": 30.0, "mass_ratio": 0.8, "luminosity_distance": 500.0, "time": 0.0},
    **{"a_1": 0.3, "a_2": 0.2, "tilt_1": 1.2, "tilt_2": 1.9, "phi_12": 1.0, "phi_jl": 2.0},
    **{"theta_jn": 2.6, "psi": 0.8, "phase": 1.3, "ra": 1.9, "dec": -1.2},
}
_BLIP = {"snr": 70.0, "frequency": 100.0, "gamma": 5.0, "phase": 1.0, "time": -0.03}


def demo_event() -> Injection:
    return Simulator(get_named_prior("bbh"), waveform=WaveformGenerator(approximant=HIGHER_MODE_APPROXIMANT)).inject(
        to_parameter_batch(_SOURCE), {"L1": to_parameter_batch(_BLIP)}, np.random.default_rng(0)
    )
