"""The signals of a result's posterior samples."""

import pandas as pd
import torch
from torch import Tensor

from chirpsift.infer.results.result_data import ResultData
from chirpsift.simulator.waveforms import compute_detector_signals

_SOURCE_PARAMETERS = (
    *("chirp_mass", "mass_ratio", "a_1", "a_2", "tilt_1", "tilt_2", "phi_12", "phi_jl", "theta_jn"),
    *("psi", "ra", "dec", "luminosity_distance"),
)


def compute_signals(result: ResultData, samples: pd.DataFrame) -> Tensor:
    """The unwhitened signal of each posterior sample, shape (samples, detectors, frequencies)."""
    segment, request = result.segment, result.build_request()
    names = [*_SOURCE_PARAMETERS, *samples.filter(regex="^recalib_|^phase$")]
    source = {name: torch.tensor(samples[name].to_numpy()) for name in names}
    source["time"] = torch.tensor(samples["geocent_time"].to_numpy()) - segment.gps
    source.setdefault("phase", torch.zeros_like(source["time"]))
    return compute_detector_signals(
        request.config.waveform, source, segment.grid, segment.gps, segment.detectors, request.calibration
    )
