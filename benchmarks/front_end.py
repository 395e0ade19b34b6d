"""CPU time of each stage before the network, and the rate of simulation. Run it on an idle machine."""

import time

import numpy as np
import torch

import chirpsift
from chirpsift.infer.compression.merger_search import find_merger
from chirpsift.infer.compression.segment_fit import fit_segments
from chirpsift.memory import configure_allocator
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.injection.simulator import Simulator
from chirpsift.simulator.priors.source import get_named_prior
from chirpsift.train.config import TrainingConfig
from chirpsift.train.simulation import ExampleSource

EVENT_COUNT, EXAMPLE_COUNT = 30, 1024


def measure_stages(model, event, spectra):
    """Milliseconds for conditioning, the merger search, and the reference fit with its summary."""
    prior, times = get_named_prior("bbh"), [time.process_time()]
    segment = condition_strain(event.strain, event.gps, spectra, prior.duration)
    times.append(time.process_time())
    find_merger(segment)
    times.append(time.process_time())
    fit_segments(model.checkpoint.bank, [segment.whiten(segment.detectors).to_default_band()], prior, True)
    return 1e3 * np.diff([*times, time.process_time()])


if __name__ == "__main__":
    configure_allocator()  # as the commands do
    torch.set_num_threads(1)
    model, rng = chirpsift.load(), np.random.default_rng(2024)
    events = [Simulator(get_named_prior("gw151012")).sample_injection(rng) for _ in range(EVENT_COUNT)]
    measure_stages(model, events[0], events[0].psd)
    for label in ("given", "estimated"):
        medians = np.median(
            [measure_stages(model, event, event.psd if label == "given" else {}) for event in events], 0
        )
        print("PSDs {}: conditioning {:.1f} ms, merger search {:.1f} ms, fit {:.1f} ms".format(label, *medians))

    source = ExampleSource(TrainingConfig.read("default").simulation, model.checkpoint.bank)
    for waveform_uses in (1, 4):
        start_time = time.process_time()
        source.simulate_examples(EXAMPLE_COUNT, np.random.default_rng(1), waveform_uses)
        print(
            f"waveform_uses={waveform_uses}: {EXAMPLE_COUNT / (time.process_time() - start_time):.0f} examples a second"
        )
