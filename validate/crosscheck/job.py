"""The cross-check of one result, behind `chirpsift crosscheck`."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from chirpsift.errors import InputError
from chirpsift.infer.model import Model
from chirpsift.infer.prior_resolution import ResolvedPrior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results import page, plots
from chirpsift.infer.results.result import Result
from chirpsift.infer.results.storage import SAMPLED_PARAMETERS
from chirpsift.output import lock_output_directory, stage_files
from chirpsift.parallel import count_available_cores
from chirpsift.validate.crosscheck.comparison import compare_posteriors, is_within_limits
from chirpsift.validate.crosscheck.priors import SampledGlitch
from chirpsift.validate.crosscheck.reference import BilbyReferenceResult, run_reference_sampler

FORMAT_VERSION = 1
CROSSCHECK_FILES = ["crosscheck.json", "crosscheck.html", "classical.json"]

_MAX_ESS = 10000


def crosscheck(
    result: Result,
    model: Model,
    out: str | PathLike[str],
    *,
    glitches: Sequence[str] | None = None,
    against: str | PathLike[str] | None = None,
    sampler: str = "dynesty",
    sampler_options: dict[str, Any] | None = None,
    prior: ResolvedPrior | None = None,
    workers: int | None = None,
    work: Path | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Compare `result` with bilby's analysis, write CROSSCHECK_FILES to `out`, and return the summary.

    Both analyses have a glitch in exactly the detectors `glitches`: by default, those where its probability in
    `result` exceeds 0.5. `against` is a bilby result to use instead of a new run. `work` holds the checkpoints.
    """
    with lock_output_directory(Path(out), CROSSCHECK_FILES, force):
        glitch_detectors = _select_glitch_detectors(result, glitches)
        overrides: dict[str, Any] = {"fast": False, "workers": 1}
        if result.summary["settings"]["glitch"] or glitch_detectors:
            probabilities = {name: float(name in glitch_detectors) for name in result.summary["glitch"]}
            overrides |= {"glitch": True, "glitch_probability": probabilities}

        def build_request(**changes: Any) -> AnalysisRequest:
            return result.build_request(prior, **overrides | changes)

        if against:
            reference = BilbyReferenceResult.read(Path(against))
        else:
            # A minimal run determines which glitches are marginalised and which are sampled.
            pilot_result = model.analyse_segment(result.segment, build_request(ess=10, samples=10))
            request = build_request(workers=workers or count_available_cores())
            sampled_glitches = _list_sampled_glitches(pilot_result, request)
            reference = run_reference_sampler(
                pilot_result, request, sampled_glitches, sampler, sampler_options or {}, work
            )

        target_ess, start_time = min(len(reference.posterior), _MAX_ESS), time.process_time()
        exact_request = build_request(ess=target_ess, samples=5 * target_ess)
        results = {"exact": model.analyse_segment(result.segment, exact_request)}
        cpu_seconds = {"exact": time.process_time() - start_time}
        if not (fast_request := build_request(fast=True, samples=5000)).find_fast_mode_limit(model.metadata):
            start_time = time.process_time()
            results["fast"] = model.analyse_segment(result.segment, fast_request)
            cpu_seconds["fast"] = time.process_time() - start_time

        summary = {
            "format_version": FORMAT_VERSION,
            "sampler": str(against or sampler),
            "glitches": glitch_detectors,
            "samples": len(reference.posterior),
            "cpu_seconds": cpu_seconds | {"classical": reference.cpu_seconds},
            "evidence": _compare_evidence(results["exact"].summary, reference),
            "flags": results["exact"].summary["flags"],
        }
        for mode, mode_result in results.items():
            ess = round(mode_result.summary["ess"] or len(mode_result.posterior))
            names = _list_shared_parameters(mode_result.posterior, reference.posterior, glitch_detectors)
            summary[mode] = compare_posteriors(mode_result.posterior, ess, reference.posterior, names)
        summary["agrees"] = is_within_limits(summary["exact"], (summary["evidence"] or {}).get("in_errors", 0))

        _write_outputs(summary, results, reference, Path(out), force)
    return summary


def _select_glitch_detectors(result: Result, requested: Sequence[str] | None) -> list[str]:
    entries = result.summary["glitch"]
    if requested is None:
        return [name for name in entries if entries[name]["probability"] > 0.5]
    if absent := [name for name in requested if name not in entries]:
        raise InputError(f"The result has no detector {absent[0]}. Give --glitch one of {', '.join(entries)}.")
    return list(requested)


def _write_outputs(
    summary: dict[str, Any], results: dict[str, Result], reference: BilbyReferenceResult, directory: Path, force: bool
) -> None:
    posteriors = {mode: result.posterior for mode, result in results.items()}
    figure = plots.plot_corner({"bilby": reference.posterior, **posteriors})
    with stage_files(directory, marker="crosscheck.json", force=force) as staging_directory:
        (staging_directory / "crosscheck.json").write_text(json.dumps(summary, indent=2) + "\n")
        (staging_directory / "classical.json").write_text(reference.to_json())
        html = page.render_template(
            "chirpsift.validate.crosscheck", "crosscheck.html", summary=summary, modes=list(results), corner=figure
        )
        (staging_directory / "crosscheck.html").write_text(html, "utf-8")


def _list_sampled_glitches(pilot_result: Result, request: AnalysisRequest) -> list[SampledGlitch]:
    """The glitches in the analysis window, except where marginalised components replace them."""
    priors = {f"{prior.detector}_glitch": prior for prior in request.joint_prior.glitches}
    return [
        SampledGlitch(label, replace(priors[label], probability=1))
        for label in pilot_result.summary["sampled_glitches"]
    ]


def _list_shared_parameters(posterior: pd.DataFrame, reference: pd.DataFrame, glitch_detectors: list[str]) -> list[str]:
    """The compared parameters: those that vary in both posteriors."""
    glitch_prefixes = tuple(f"{detector}_glitch_" for detector in glitch_detectors)
    names = [*SAMPLED_PARAMETERS, "chi_eff", "chi_p", *(name for name in posterior if name.startswith(glitch_prefixes))]
    names = [name for name in names if name in posterior and name in reference]
    shared = [name for name in names if min(posterior[name].std(), reference[name].std()) > 1e-9]
    if not shared:
        raise InputError("The two posteriors have no varying parameter in common. The file must use bilby's names.")
    return shared


def _compare_evidence(summary: dict[str, Any], reference: BilbyReferenceResult) -> dict[str, float] | None:
    if reference.log_bayes_factor is None:
        return None
    difference = summary["log_bayes_factor"] - reference.log_bayes_factor
    error = math.hypot(summary["log_bayes_factor_err"], reference.log_evidence_err or 0)
    values = {"exact": summary["log_bayes_factor"], "classical": reference.log_bayes_factor}
    return values | {"difference": difference, "error": error, "in_errors": difference / error}
