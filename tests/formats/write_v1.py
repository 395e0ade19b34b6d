"""Writes v1/ from simulated data. Run it in an empty directory, with commit 78bc865 on PYTHONPATH.

The files in v1/ are never regenerated with later code. expected.json has values from before they were saved.
HTML pages and figures are left out for their size: nothing reads them back.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import chirpsift
from chirpsift.simulator.injection import Simulator
from chirpsift.simulator.numerics import tensors
from chirpsift.simulator.priors import named_prior
from chirpsift.train import job
from chirpsift.train.config import TrainingConfig
from chirpsift.validate import pp
from chirpsift.validate.crosscheck import crosscheck
from chirpsift.validate.imr import imr

SOURCE = {
    **{"chirp_mass": 30.0, "mass_ratio": 0.7, "luminosity_distance": 550.0, "time": 0.02},
    **{"a_1": 0.0, "a_2": 0.0, "tilt_1": 0.0, "tilt_2": 0.0, "phi_12": 0.0, "phi_jl": 0.0},
    **{"theta_jn": 0.7, "psi": 2.1, "phase": 0.4, "ra": 1.2, "dec": -0.9},
}
GLITCH = {"snr": 30.0, "frequency": 90.0, "gamma": 4.0, "phase": 2.0, "time": -0.2}
PRIOR = "chirp_mass = Uniform(15, 50)\nluminosity_distance = Uniform(100, 2000)\n" + "".join(
    f"{name} = {SOURCE[name]}\n" for name in ("a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl", "theta_jn")
)


def simulate_event(detectors, span, rate):
    simulator = Simulator(named_prior("bbh"), detectors, span=span, rate=rate, analysed=(4.0, (20.0, 400.0)))
    return simulator.inject(tensors(SOURCE), {"L1": tensors(GLITCH)}, np.random.default_rng(1))


def describe_result(result):
    return {
        "posterior_means": result.posterior.mean().to_dict(),
        "weighted_means": None if result.weighted is None else result.weighted.mean().to_dict(),
        "strain": {
            name: [strain.start, strain.rate, len(strain.values), strain.values.std()]
            for name, strain in result.strain.items()
        },
    }


model, expected = chirpsift.load(), {}

Path("event.prior").write_text(PRIOR)
envelope = [[frequency, 1.01, 0.0, 0.96, -0.03, 1.06, 0.03] for frequency in np.geomspace(5, 5000, 8)]
np.savetxt("envelope.txt", envelope, "%.5g")
event = simulate_event(("H1", "L1"), (-3, 3), 1024.0)
options = {"calibration": {"L1": "envelope.txt"}, "glitch_probability": {"H1": 0, "L1": 1}, "duration": 4, "fmax": 400}
exact, other = (
    model.infer(event.strain, event.gps, event.psd, "event.prior", samples=100, ess=50, seed=seed, workers=1, **options)
    for seed in (0, 1)
)
exact.save("v1/exact", report=False)
expected["exact"] = describe_result(exact) | {"prior_text": PRIOR, "envelope": Path("envelope.txt").read_text()}
# A second seed's posterior stands in for a classical sampler's.
other.save("other", report=False)
crosscheck(exact, model, "v1/exact", against="other/result.hdf5")
imr(exact, model, "v1/exact", ess=30, samples=100, workers=1)

event = simulate_event(("L1",), (-10, 2), 2048.0)
fast = model.infer(event.strain, event.gps, event.psd, "gw150914", fast=True, samples=100, seed=0)
fast.save("v1/fast", report=False)
expected["fast"] = describe_result(fast)

toy = TrainingConfig.read("toy").model_dump()
toy["simulation"] |= {"shards": 2, "shard_size": 256, "held_out": 128}
toy["bank"] |= {"candidates": 100, "searched": 16}
toy["flow"] |= {"embedding": 8, "large": 8, "small": 4}
toy["fit"] |= {"steps": 25, "batch_size": 64}
config = TrainingConfig.parse(toy, "toy")
job.simulate(config, Path("run"), workers=1)
job.fit(config, Path("run"))
shutil.copy("run/model.safetensors", "v1")
toy_result = chirpsift.load("v1").analyse(fast.segment, fast.request(samples=5000))
expected["model"] = toy_result.summary["parameters"]

pp.run(pp.Campaign(injections=52, fast=True, glitch=False, seed=1), "v1/campaign", workers=1)
for name in ("exact/crosscheck.html", "exact/imr.png", "campaign/report.html", "campaign/pp.png"):
    Path("v1", name).unlink()
Path("v1/expected.json").write_text(json.dumps(expected, indent=1) + "\n")
