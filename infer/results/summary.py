"""The typed record of summary.json. docs/formats.md describes its keys."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

import chirpsift
from chirpsift.infer.compression.merger_search import Merger
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.diagnostics.flags import Flag
from chirpsift.infer.results.inference_output import ExactStatistics, GlitchEvidence
from chirpsift.infer.results.intervals import HEADLINE_PARAMETERS, compute_intervals
from chirpsift.infer.results.segment_analysis import SegmentAnalysis
from chirpsift.simulator.priors.source import SourcePrior

FORMAT_VERSION = 3

# The fields of `ExactStatistics` that a fast result stores as null. It omits the others.
_NULL_IN_FAST_MODE = (
    "pareto_k",
    "ess",
    "draws",
    "efficiency",
    "log_bayes_factor",
    "log_bayes_factor_err",
    "log_bayes_factor_signal",
)


class MergerSearchSummary(NamedTuple):
    detected: bool
    gps: float
    snr: float
    chirp_mass: float  # of the best template, in detector-frame solar masses

    @classmethod
    def from_merger(cls, merger: Merger) -> Self:
        return cls(merger.detected, merger.gps, merger.snr, merger.chirp_mass)


class InputChecksums(NamedTuple):
    """Of one detector's conditioned data."""

    strain_sha256: str
    psd_sha256: str


@dataclass(frozen=True, kw_only=True)
class ResultSummary:
    mode: Literal["fast", "exact"]
    flags: list[Flag]
    parameters: dict[str, dict[str, float]]  # the median and the 90% interval of each headline parameter
    glitch: dict[str, GlitchEvidence]  # by detector
    subtracted_glitches: list[dict[str, Any]]  # fitted and subtracted before sampling
    reference_snr: float
    statistics: ExactStatistics | None  # None in fast mode
    seconds: float  # wall time
    settings: AnalysisConfig  # as requested, but with the duration that was used
    excluded_bands: dict[str, list[list[float]]]  # Hz, by detector
    noise_free_detectors: list[str]
    window_centre: float  # GPS time on which the merger and glitch windows are centred
    merger_search: MergerSearchSummary | None
    prior_widenings: int
    source_prior: SourcePrior | None  # None for a prior file
    model_sha256: str
    inputs: dict[str, InputChecksums]  # by detector

    @classmethod
    def from_analysis(
        cls,
        analysis: SegmentAnalysis,
        config: AnalysisConfig,
        model_sha256: str,
        elapsed_time: float,
        merger: Merger | None = None,
    ) -> Self:
        """`config` is the caller's, before the pipeline moved the window centre. `elapsed_time` is in seconds."""
        segment, output, prior = analysis.segment, analysis.output, analysis.request.prior
        if output.statistics:
            subtracted_glitches = [entry for entry in output.statistics.glitch_components if not entry["near_signal"]]
        else:
            detectors = analysis.fit.observation.detectors
            transients = analysis.fit.out_of_window_glitches
            subtracted_glitches = [transient.to_summary_entry(segment.gps, detectors) for transient in transients]
        return cls(
            mode="fast" if config.fast else "exact",
            flags=output.flags,
            parameters=compute_intervals(output.posterior, list(HEADLINE_PARAMETERS)),
            glitch=output.glitch,
            subtracted_glitches=subtracted_glitches,
            reference_snr=analysis.reference_snr,
            statistics=output.statistics,
            seconds=elapsed_time,
            settings=config.model_copy(update={"duration": segment.duration}),
            excluded_bands={name: [list(band) for band in bands] for name, bands in segment.excluded_bands.items()},
            noise_free_detectors=list(segment.noise_free_detectors),
            window_centre=segment.gps,
            merger_search=MergerSearchSummary.from_merger(merger) if merger else None,
            prior_widenings=analysis.widening_count,
            source_prior=prior if isinstance(prior, SourcePrior) else None,
            model_sha256=model_sha256,
            inputs={
                name: InputChecksums(_hash_tensor(segment.strain[name]), _hash_tensor(segment.psd[name]))
                for name in segment.detectors
            },
        )

    def to_dict(self) -> dict[str, Any]:
        """The content of summary.json, in JSON's types."""
        return {
            "format_version": FORMAT_VERSION,
            "mode": self.mode,
            "detectors": list(self.inputs),
            "reliable": not self.flags,
            "flags": [flag._asdict() for flag in self.flags],
            "parameters": self.parameters,
            "glitch": {name: evidence._asdict() for name, evidence in self.glitch.items()},
            "subtracted_glitches": self.subtracted_glitches,
            "glitch_components": [],
            "reference_snr": self.reference_snr,
            **(asdict(self.statistics) if self.statistics else dict.fromkeys(_NULL_IN_FAST_MODE)),
            "seconds": self.seconds,
            "settings": {"gps": self.settings.gps} | self.settings.model_dump(mode="json"),
            "excluded_bands": self.excluded_bands,
            "noise_free_detectors": self.noise_free_detectors,
            "window_centre": self.window_centre,
            "merger_search": self.merger_search and self.merger_search._asdict(),
            "prior_widenings": self.prior_widenings,
            "source_prior": self.source_prior and self.source_prior.model_dump(mode="json"),
            "versions": {"chirpsift": chirpsift.__version__, "model_sha256": self.model_sha256},
            "inputs": {name: checksums._asdict() for name, checksums in self.inputs.items()},
        }


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 had no marginalised glitches."""
    if summary["format_version"] == 1:
        summary = _migrate_summary_v1(summary)
    return {"glitch_components": []} | summary | {"format_version": FORMAT_VERSION}


def _migrate_summary_v1(summary: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a fixed prior around the trigger, and used the whole band."""
    return summary | {
        "detectors": list(summary["glitch"]),
        "window_centre": summary["settings"]["gps"],
        "merger_search": None,
        "prior_widenings": 0,
        "excluded_bands": {},
        "noise_free_detectors": [],
        "pareto_k": None,
    }


def _hash_tensor(values: Tensor) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()
