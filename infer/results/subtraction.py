"""The Fourier transforms of a result's glitches, and their subtraction from strain."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.infer.likelihood.glitch_expansion import FittedGlitch, GlitchExpansion
from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.signals import compute_signals
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION, STRAIN_UNIT
from chirpsift.simulator.data.labels import check_detector_label
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.glitches import AntiGlitch, GlitchModel, get_glitch_model
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.injection.timeseries import add_transform, compute_glitch_transform, get_simulated_frequencies
from chirpsift.simulator.numerics import TAU, compute_phasor

_MEDIAN_SAMPLE_COUNT = 201
_MEAN_SAMPLE_COUNT = 100
_PADDING = 4.0  # s beyond each end of the segment, in which a glitch decays


def list_sampled_glitches(result: ResultData, detector: str) -> dict[str, GlitchModel]:
    """The model of each of a detector's sampled glitches, by the prefix of its posterior columns."""
    model = get_glitch_model(result.summary["settings"].get("glitch_model", AntiGlitch.name))
    prefixes = [
        name.removesuffix("_snr")
        for name in result.posterior
        if name.startswith(f"{detector}_glitch") and name.endswith("_snr")
    ]
    labels = [entry["label"] for entry in list_component_entries(result, detector)]
    return {p: model if p == f"{detector}_glitch" else AntiGlitch() for p in prefixes if p not in labels}


def list_component_entries(result: ResultData, detector: str) -> list[dict[str, Any]]:
    return [entry for entry in result.summary["glitch_components"] if entry["detector"] == detector]


def restore_expansion(result: ResultData, detector: str) -> GlitchExpansion:
    """The linear model of a detector's marginalised glitches. It has no component if there are none."""
    segment = result.segment
    fits = [FittedGlitch.from_summary_entry(entry, segment.gps) for entry in list_component_entries(result, detector)]
    whitening_filter = segment.grid.compute_whitening_filter(segment.psd[detector])
    return GlitchExpansion.from_fits(fits, segment.grid.frequencies, whitening_filter)


def compute_marginalised_glitches(
    result: ResultData, detector: str, frequencies: Tensor, row_index: int | None
) -> Tensor:
    """Their summed transform: a draw given the posterior's row `row_index`, or else their posterior mean."""
    segment, expansion, first_row = result.segment, restore_expansion(result, detector), row_index or 0
    samples = result.posterior[first_row : first_row + (_MEAN_SAMPLE_COUNT if row_index is None else 1)]
    signals = compute_signals(result, samples)[:, segment.detectors.index(detector)]
    residual = segment.strain[detector] - STRAIN_UNIT * signals.mean(0)
    for prefix, model in list_sampled_glitches(result, detector).items():
        residual -= compute_sampled_glitch(result, samples, prefix, model, segment.grid.frequencies).mean(0)
    whitening_filter = segment.grid.compute_whitening_filter(segment.psd[detector])
    coefficients = expansion.estimate_coefficients((residual * whitening_filter / STRAIN_UNIT).numpy())
    if row_index is not None:
        coefficients += expansion.sample_deviations(1, np.random.default_rng(row_index))[0]
    # The grid's frequencies determine the waveforms' normalisation.
    extended = torch.cat([segment.grid.frequencies, frequencies])
    band = torch.nn.functional.pad(find_analysed(whitening_filter), (0, len(frequencies)))
    total = sum(
        coefficients[expansion.component_indices == i] @ c.to_basis @ c.fit.compute_derivatives(extended, band)
        for i, c in enumerate(expansion.components)
    )
    return STRAIN_UNIT * torch.as_tensor(total)[len(whitening_filter) :]


def compute_sampled_glitch(
    result: ResultData, samples: pd.DataFrame, prefix: str, model: GlitchModel, frequencies: Tensor
) -> Tensor:
    """One glitch's transform for each posterior sample, shape (samples, frequencies), with time 0 at `segment.gps`."""
    segment = result.segment
    if not samples[f"{prefix}_snr"].any():
        return torch.zeros(len(samples), len(frequencies), dtype=torch.cdouble)
    glitch = {name: torch.tensor(samples[f"{prefix}_{name}"].to_numpy()) for name in model.parameters}
    glitch["time"] -= segment.gps
    return compute_glitch_transform(glitch, frequencies, segment.grid, segment.psd[prefix[:2]], model)


def compute_subtracted_glitches(result: ResultData, detector: str, frequencies: Tensor) -> Tensor:
    """The summed transform of the AntiGlitches that were subtracted at their fit, shape (frequencies,)."""
    band, total = result.segment.band, torch.zeros(len(frequencies), dtype=torch.cdouble)
    # Their SNRs are defined in the band of the reference fit.
    segment = result.segment.restrict_band((max(band[0], DEFAULT_BAND[0]), min(band[1], DEFAULT_BAND[1])))
    for entry in result.summary["subtracted_glitches"]:
        if entry["detector"] == detector and entry not in result.summary["glitch_components"]:
            glitch = {name: torch.tensor(entry[name], dtype=torch.float64) for name in AntiGlitch().parameters}
            glitch["time"] -= segment.gps
            total += compute_glitch_transform(glitch, frequencies, segment.grid, segment.psd[detector], AntiGlitch())
    return total


def subtract_glitches(result: ResultData, row_index: int | None, strain: Mapping[str, Any]) -> dict[str, Strain]:
    """Subtract the glitches of one posterior sample, or their median if `row_index` is None."""
    segment, posterior = result.segment, result.posterior
    if not strain:
        raise InputError("This result stores no time series. Give the strain with --strain.")
    if row_index is not None and not 0 <= row_index < len(posterior):
        raise InputError(f"The posterior has no row {row_index}. Its rows are 0 to {len(posterior) - 1}.")
    samples = posterior[:_MEDIAN_SAMPLE_COUNT] if row_index is None else posterior[row_index : row_index + 1]
    cleaned_strain = {}
    for detector, value in strain.items():
        series = Strain.from_series(value, f"{detector}'s strain")
        check_detector_label(series.detector, detector, series.origin)
        if detector not in segment.detectors or not series.start < segment.gps < series.end:
            raise InputError(
                f"{series.origin} does not match this result, of {', '.join(segment.detectors)} at GPS {segment.gps}."
            )
        band = segment.detector_bands.get(detector, segment.band)
        frequencies = get_simulated_frequencies(segment.duration + 2 * _PADDING, series.rate, band)
        total = compute_subtracted_glitches(result, detector, frequencies)
        if list_component_entries(result, detector):
            total += compute_marginalised_glitches(result, detector, frequencies, row_index)
        for prefix, model in list_sampled_glitches(result, detector).items():
            # The median is taken at each frequency, with time 0 at the glitch's median time.
            time_shift = compute_phasor(TAU * frequencies * (samples[f"{prefix}_time"].median() - segment.gps))
            transforms = compute_sampled_glitch(result, samples, prefix, model, frequencies) * time_shift
            median = np.median(torch.view_as_real(transforms).numpy(), 0)
            total += torch.view_as_complex(torch.from_numpy(median)) / time_shift
        cleaned_strain[detector] = add_transform(
            series, -total, frequencies, segment.gps, POST_TRIGGER_DURATION + _PADDING, band
        )
    return cleaned_strain
