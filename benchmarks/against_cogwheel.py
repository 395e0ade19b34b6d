"""cogwheel and chirpsift on GW150914 with IMRPhenomXPHM and no glitch model, each on one core.

Both get the same conditioned data and PSDs, and use their own default priors.
It needs `pip install cogwheel-pe`, and OMP_NUM_THREADS=1.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cogwheel import data, posterior, sampling, utils

import chirpsift
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.validate.o1_events import O1_EVENTS


def build_event_data(segment):
    """cogwheel's frequencies start at 0, and its time 0 is the segment's start."""
    band_frequencies = segment.grid.frequencies.numpy()
    trigger_offset = segment.duration - POST_TRIGGER_DURATION
    frequencies = np.arange(int(1024 * segment.duration) + 1) / segment.duration
    bins = np.rint(band_frequencies * segment.duration).astype(int)
    strain, whitening_filter = np.zeros((2, len(frequencies)), complex), np.zeros((2, len(frequencies)))
    for i, name in enumerate(segment.detectors):
        strain[i, bins] = segment.strain[name].numpy() * np.exp(-2j * np.pi * band_frequencies * trigger_offset)
        whitening_filter[i, bins] = segment.psd[name].numpy() ** -0.5
    return data.EventData("GW150914", frequencies, strain, whitening_filter, "HL", segment.gps, trigger_offset)


def run_cogwheel(segment, output_directory):
    problem = posterior.Posterior.from_event(build_event_data(segment), 30.0, "IMRPhenomXPHM", "IntrinsicLVCPrior")
    sampling.Nautilus(problem, run_kwargs={"n_live": 300, "n_eff": 2000, "verbose": False}).run(output_directory)
    return pd.read_feather(output_directory / sampling.SAMPLES_FILENAME)


def print_result(name, cpu_seconds, ess, chirp_mass):
    print(f"{name}: {cpu_seconds:.0f} CPU s, {ess:.0f} effective samples, chirp mass {chirp_mass:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data")
    data_directory, event, model = parser.parse_args().data, O1_EVENTS[0], chirpsift.load()
    inputs = event.read_strain(data_directory), event.gps, event.read_spectra(data_directory)
    start_time = time.process_time()
    result = model.infer(*inputs, glitch=False, approximant="IMRPhenomXPHM", duration=8, workers=1, seed=0)
    chirpsift_seconds = time.process_time() - start_time
    chirpsift_ess, median = result.summary["ess"], result.posterior["chirp_mass"].median()
    print_result("chirpsift", chirpsift_seconds, chirpsift_ess, median)
    with tempfile.TemporaryDirectory() as temporary_directory:
        start_time = time.process_time()
        samples = run_cogwheel(result.segment, Path(temporary_directory))
        cogwheel_seconds = time.process_time() - start_time
    cogwheel_ess = utils.n_effective(samples["weights"])
    print_result("cogwheel", cogwheel_seconds, cogwheel_ess, utils.quantile(samples["mchirp"], 0.5, samples["weights"]))
    speedup = cogwheel_seconds / cogwheel_ess / (chirpsift_seconds / chirpsift_ess)
    print(f"chirpsift is {speedup:.1f} times as fast per effective sample")


if __name__ == "__main__":
    main()
