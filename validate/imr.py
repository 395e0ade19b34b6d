"""The inspiral-merger-ringdown (IMR) test: general relativity predicts one remnant from both frequency bands."""

import json
import time
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import lal
import lalsimulation
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from chirpsift.csv_output import format_csv
from chirpsift.errors import InputError
from chirpsift.infer.config import is_band_usable
from chirpsift.infer.default_prior import CHIRP_MASS_LIMITS, MAX_DISTANCE, DefaultPrior, round_outwards
from chirpsift.infer.diagnostics.flags import CONVERGENCE_CODES
from chirpsift.infer.diagnostics.prior_edges import find_truncating_bounds
from chirpsift.infer.model import Model
from chirpsift.infer.prior_resolution import ResolvedPrior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results import plots
from chirpsift.infer.results.intervals import compute_intervals
from chirpsift.infer.results.result import Result
from chirpsift.output import lock_output_directory, stage_files
from chirpsift.progress import Progress, ignore_progress
from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.remnant import compute_remnant
from chirpsift.types import Array
from chirpsift.validate.imr_reweighting import compute_flat_prior_weights, compute_gr_quantile, resample_indices

FORMAT_VERSION = 2
IMR_FILES = ["imr.json", "imr.png", "imr.csv"]

_MIN_SNR = 6.0  # in each band
_MIN_REWEIGHTING_ESS = 100.0
_MIN_GLITCH_PROBABILITY = 0.05  # in the full band, of a glitch and of its absence
_MASS_SCALE_PREFIXES = ("chirp_mass", "total_mass", "mass_1")  # the bounds that limit the remnant's mass
# On a result's median chirp mass. At a fixed remnant mass, the chirp mass at q = 0.05 is 2.8 times lower than at q = 1.
_CHIRP_MASS_FACTORS = (1 / 4, 2.5)
_DISTANCE_FACTOR = 2.0  # on a result's upper bound
_MAX_WIDENINGS = 2
_PRIOR_SAMPLE_COUNT = 20_000
_PRIOR_PAIRINGS = 25


class _BandAnalysis(NamedTuple):
    """The analysis of the frequencies on one side of the split."""

    request: AnalysisRequest
    result: Result


def compute_isco_frequency(mass: float, spin: float) -> float:
    """The gravitational-wave frequency in Hz at a Kerr black hole's prograde innermost stable circular orbit."""
    return lalsimulation.SimIMRPhenomXfISCO(min(spin, 0.999)) / (mass * lal.MTSUN_SI)


def run_imr_test(
    result: Result,
    model: Model,
    out: str | PathLike[str],
    *,
    split: float | None = None,
    prior: ResolvedPrior | None = None,
    force: bool = False,
    progress: Progress = ignore_progress,
    **options: Any,
) -> dict[str, Any]:
    """Analyse the bands below and above `split` (Hz) in exact mode, write IMR_FILES to `out`, return the summary."""
    with lock_output_directory(Path(out), IMR_FILES, force):
        full_band = compute_remnant(result.posterior)
        low, high = result.segment.band
        if (full_band.std() < 1e-9).any():
            raise InputError("The result's prior fixes the remnant's mass or spin, so there is no deviation to test.")
        split = split or round(compute_isco_frequency(*full_band.median()), 1)
        if not max(low, 20) + 10 <= split <= min(high, 1000) - 10:
            raise InputError(
                f"The split at {split:g} Hz leaves one side under 10 Hz of the band. Choose it with --split."
            )
        is_data_driven = prior is None and result.summary["settings"]["prior"] is None
        analyses, full_request = {}, _fix_glitch_presence(result.build_request(prior, **options, fast=False), result)
        for name, band in {"inspiral": (low, split), "merger_ringdown": (split, high)}.items():
            request, segment = _restrict_band(full_request, result.segment, band)
            analyses[name] = (
                _analyse_with_wide_prior(model, segment, request, result.posterior["chirp_mass"].median(), progress)
                if is_data_driven
                else _BandAnalysis(request, model.analyse_segment(segment, request, progress))
            )
        return _compare_bands(analyses, full_band, split, Path(out))


def _fix_glitch_presence(request: AnalysisRequest, result: Result) -> AnalysisRequest:
    """Where the full band decides whether there is a glitch, neither band searches under the other hypothesis."""
    if not request.config.glitch:
        return request
    probabilities = {}
    for name, evidence in result.summary["glitch"].items():
        prior, posterior = request.config.get_glitch_probability(name), evidence["probability"]
        is_decided = prior > 0 and min(posterior, 1 - posterior) < _MIN_GLITCH_PROBABILITY
        probabilities[name] = round(posterior) if is_decided else prior
    return request.with_config(glitch_probability=probabilities)


def _restrict_band(
    request: AnalysisRequest, segment: Segment, band: tuple[float, float]
) -> tuple[AnalysisRequest, Segment]:
    """The request and the data within `band`, without any detector whose own band leaves too little of it."""
    bands = {name: (max(low, band[0]), min(high, band[1])) for name, (low, high) in request.bands.items()}
    bands = {name: overlap for name, overlap in bands.items() if is_band_usable(overlap)}
    if not bands:
        raise InputError(f"No detector's band has 10 Hz from {band[0]:g} to {band[1]:g} Hz. Choose another --split.")
    fmin, fmax = ({name: overlap[i] for name, overlap in bands.items()} for i in (0, 1))
    request = replace(request.with_config(fmin=fmin, fmax=fmax), detectors=DetectorNetwork(bands))
    strain, psd = ({name: table[name] for name in bands} for table in (segment.strain, segment.psd))
    narrower = {name: overlap for name, overlap in bands.items() if overlap != request.band}
    return request, replace(segment, strain=strain, psd=psd, detector_bands=narrower).restrict_band(request.band)


def _analyse_with_wide_prior(
    model: Model, segment: Segment, request: AnalysisRequest, chirp_mass: float, progress: Progress
) -> _BandAnalysis:
    """Bounds that were chosen for the full band would truncate the much wider posterior of one band."""
    full_band_prior, deadline = request.enclosing_prior, time.monotonic() + request.config.max_time
    low, high = (chirp_mass * factor for factor in _CHIRP_MASS_FACTORS)
    (lightest, heaviest), (nearest, farthest) = full_band_prior.chirp_mass, full_band_prior.distance
    # `widen_bounds` rounds in the same way, so it changes only a bound that truncates the posterior.
    prior = DefaultPrior(
        segment.gps,
        round_outwards(min(low, lightest), max(high, heaviest), CHIRP_MASS_LIMITS),
        round_outwards(nearest, _DISTANCE_FACTOR * farthest, (0, MAX_DISTANCE)),
        full_band_prior.mass_ratio[0],
    )
    for _ in range(_MAX_WIDENINGS + 1):
        start_time = time.monotonic()
        request = replace(request, prior=prior.source_prior).with_config(max_time=deadline - start_time)
        result = model.analyse_segment(segment, request, progress)
        prior = prior.widen_bounds(result.posterior)
        if prior.source_prior == request.prior or deadline - time.monotonic() < time.monotonic() - start_time:
            break
    return _BandAnalysis(request, result)


def _compare_bands(
    analyses: dict[str, _BandAnalysis], full_band: pd.DataFrame, split: float, directory: Path
) -> dict[str, Any]:
    inspiral, ringdown = (compute_remnant(analysis.result.posterior) for analysis in analyses.values())
    ringdown = ringdown.sample(frac=1, random_state=0).reset_index(drop=True)  # both were resampled with one seed
    deviations = _compute_deviations(inspiral, ringdown)
    prior_deviations = sample_prior_deviations(*(analysis.request for analysis in analyses.values()))
    weights, reweighting_ess = compute_flat_prior_weights(deviations.to_numpy(), prior_deviations)
    reweighted = deviations.iloc[resample_indices(weights)]
    quantile = compute_gr_quantile(deviations.to_numpy(), weights)
    reasons = [
        f"{name}: {reason}" for name, analysis in analyses.items() for reason in _list_unreliable_reasons(analysis)
    ]
    if reweighting_ess < _MIN_REWEIGHTING_ESS:
        reasons.append(f"reweighting_ess={reweighting_ess:.0f} is under {_MIN_REWEIGHTING_ESS:g}")
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "split_frequency": split,
        "gr_quantile": quantile,
        "consistent": quantile < 0.9,
        "reliable": not reasons,
        "unreliable_reasons": reasons,
        "reweighting_ess": reweighting_ess,
        "deviations": compute_intervals(reweighted, list(full_band)),
    }
    for (name, analysis), remnants in zip(analyses.items(), (inspiral, ringdown), strict=True):
        summary[name] = compute_intervals(remnants, list(full_band)) | {"snr": _get_snr(analysis)}
        summary[name] |= {key: analysis.result.summary[key] for key in ("ess", "flags", "source_prior")}
    tables = {"inspiral": inspiral, "merger_ringdown": ringdown, "deviation": deviations}
    samples = pd.concat([table.add_prefix(f"{name}_") for name, table in tables.items()], axis=1)
    figure = _plot_remnants(
        {"Inspiral": inspiral, "Merger and ringdown": ringdown, "Whole": full_band},
        reweighted,
    )
    with stage_files(directory, marker="imr.json") as staging_directory:
        (staging_directory / "imr.json").write_text(json.dumps(summary, indent=2) + "\n")
        (staging_directory / "imr.csv").write_text(format_csv(samples.assign(weight=weights)), "utf-8")
        figure.savefig(staging_directory / "imr.png", dpi=100)
    return summary


def _compute_deviations(inspiral: pd.DataFrame, ringdown: pd.DataFrame) -> pd.DataFrame:
    return 2 * (inspiral - ringdown) / (inspiral + ringdown)


def sample_prior_deviations(inspiral_request: AnalysisRequest, ringdown_request: AnalysisRequest) -> Array:
    """Draws of the two deviations under the prior that the bands' independent priors induce, shape (draws, 2)."""
    rng, requests = np.random.default_rng(0), (inspiral_request, ringdown_request)
    sources = [request.joint_prior.binary.sample(_PRIOR_SAMPLE_COUNT, rng) for request in requests]
    inspiral, ringdown = (compute_remnant(pd.DataFrame(build_source_columns(source, 0))) for source in sources)
    shifts = range(_PRIOR_PAIRINGS)
    return np.concatenate([_compute_deviations(inspiral, np.roll(ringdown, shift, 0)) for shift in shifts])


def _get_snr(analysis: _BandAnalysis) -> float:
    return float(analysis.result.posterior["network_optimal_snr"].median())


def _list_unreliable_reasons(analysis: _BandAnalysis) -> list[str]:
    """Of the bounds behind `prior_edge`, only those on the mass scale count: they force the two remnants together."""
    reasons = [flag["code"] for flag in analysis.result.summary["flags"] if flag["code"] in CONVERGENCE_CODES]
    if _get_snr(analysis) < _MIN_SNR:
        reasons.append(f"snr={_get_snr(analysis):.1f} is under {_MIN_SNR:g}")
    truncated = {name for name, _ in find_truncating_bounds(analysis.result.posterior, analysis.request.get_bounds())}
    return reasons + [
        f"the prior truncates {name}" for name in sorted(truncated) if name.startswith(_MASS_SCALE_PREFIXES)
    ]


def _plot_remnants(remnants: dict[str, pd.DataFrame], deviations: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 4.5), layout="tight")
    left, right = figure.subplots(1, 2)
    for table, colour in zip(remnants.values(), plots.COLOURS, strict=False):
        plots.plot_credible_regions(left, table["final_mass"], table["final_spin"], colour, filled=False)
    plots.add_legend(left, list(remnants))
    plots.plot_credible_regions(right, deviations["final_mass"], deviations["final_spin"], plots.COLOURS[0])
    right.plot(0, 0, "k+", markersize=14)
    left.set(xlabel="Remnant mass, detector frame (solar masses)", ylabel="Remnant spin")
    right.set(xlabel="Fractional difference in mass", ylabel="Fractional difference in spin")
    right.use_sticky_edges = False
    return figure
