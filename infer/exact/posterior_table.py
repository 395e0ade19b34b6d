"""The sampler's draws as a table of physical parameters."""

import numpy as np
import pandas as pd

from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.simulator.columns import build_glitch_columns, build_source_columns
from chirpsift.simulator.detectors import compute_arrival_delay
from chirpsift.simulator.glitches import GlitchModel


def build_weighted_table(
    likelihood: JointLikelihood, draws: JointSamples, model: GlitchModel, rng: np.random.Generator
) -> pd.DataFrame:
    """The draws whose log weight is finite, indexed by their rows in `draws`."""
    rows, problem = np.flatnonzero(np.isfinite(draws.log_weight)), likelihood.problem
    draws = draws.take(rows)
    columns = build_source_columns(likelihood.decode_source(draws.points, draws.auxiliary, rng), problem.gps)
    if detector := problem.parameterisation.binary.extrinsic.time_detector:
        delay = compute_arrival_delay(detector, columns["ra"], columns["dec"], problem.gps)
        columns[f"{detector}_time"] = columns["geocent_time"] + delay
    for name in sorted(problem.detectors):  # each has glitch columns, with an SNR of 0 if no glitch is modelled
        columns |= build_glitch_columns(f"{name}_glitch", model.sample((len(rows),), 0, rng), problem.gps)
    glitches = problem.parameterisation.decode_glitches(draws.points)
    for component, glitch in zip(problem.parameterisation.glitch_components, glitches, strict=True):
        columns |= build_glitch_columns(component.label, glitch, problem.gps)
    for name, snrs in zip(problem.detectors, draws.auxiliary.detector_snrs.swapaxes(0, 1), strict=True):
        columns[f"{name}_optimal_snr"], columns[f"{name}_matched_filter_snr"] = snrs.T
    shifts = draws.auxiliary.glitch_shifts
    for marginalised in problem.marginalised_glitches:
        own_shifts, shifts = np.split(shifts, [len(marginalised.labelled_rows)], 1)
        for label, glitch in marginalised.sample_parameters(own_shifts, rng).items():
            columns |= build_glitch_columns(label, glitch, problem.gps)
        columns[f"{marginalised.detector}_glitch"] |= marginalised.fills_window
    columns["network_optimal_snr"] = draws.auxiliary.snr
    columns["log_likelihood"] = draws.auxiliary.log_likelihood
    columns["log_weight"] = draws.log_weight
    return pd.DataFrame(columns, rows)
