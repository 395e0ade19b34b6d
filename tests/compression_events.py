"""Constants and helpers shared by the tests of infer/compression."""

from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.injection.event_batch import EventBatch
from chirpsift.simulator.priors.source import get_named_prior

GPS = 1126259462.43
PRIOR = get_named_prior("gw151012")


def scale_to_snr(source, background, snr):
    """`source` with the distances at which its network SNR is `snr`."""
    initial_snr = EventBatch(source, {}).compute_signal(background, compute_sidereal_time(GPS)).flatten(1).norm(dim=-1)
    return source | {"luminosity_distance": source["luminosity_distance"] * initial_snr / snr}
