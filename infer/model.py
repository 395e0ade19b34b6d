"""A trained model: the Python interface to the analysis pipeline."""

from __future__ import annotations

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chirpsift.compilation import report_compilation
from chirpsift.errors import InputError
from chirpsift.infer import pipeline
from chirpsift.infer.batch import map_analyses
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.network.checkpoint import MODEL_FILE, Checkpoint, ModelMetadata
from chirpsift.infer.prior_resolution import ResolvedPrior
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.inference_output import InferenceOutput
from chirpsift.infer.results.result import Result
from chirpsift.infer.results.summary import ResultSummary
from chirpsift.progress import Progress, ignore_progress
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.threads import limit_library_threads

if TYPE_CHECKING:
    from chirpsift.infer.sbi_posterior import SbiPosterior

_EVENT_KEYS = {"strain", "gps", "psd"}


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    sha256: str  # of the checkpoint file

    @classmethod
    def load(cls, model: str | PathLike[str]) -> Model:
        """`model` is the name of a shipped model, a checkpoint file, or the output directory of a training run."""
        shipped_path = Path(str(files("chirpsift.checkpoints") / f"{fspath(model)}.safetensors"))
        is_shipped = isinstance(model, str) and model.isidentifier() and shipped_path.is_file()
        path = shipped_path if is_shipped else Path(model)
        if path.is_dir():
            path /= MODEL_FILE
        if not path.is_file():
            raise InputError(f"{path}: no such model. Give a .safetensors file, or 'default'.")
        return cls(Checkpoint.read(path), hashlib.sha256(path.read_bytes()).hexdigest())

    @property
    def metadata(self) -> ModelMetadata:
        return self.checkpoint.metadata

    def infer(
        self,
        strain: Mapping[str, Any],
        gps: float,
        psd: Mapping[str, Any] | None = None,
        prior: str | PathLike[str] | ResolvedPrior | None = None,
        glitch: bool = AnalysisConfig.get_default("glitch"),
        fast: bool = AnalysisConfig.get_default("fast"),
        samples: int = AnalysisConfig.get_default("samples"),
        ess: int = AnalysisConfig.get_default("ess"),
        seed: int | None = None,
        *,
        progress: Progress = ignore_progress,
        **options: Any,
    ) -> Result:
        """The joint posterior of the merger near `gps` and of any glitch near it.

        `strain` and `psd` map any of H1, L1, V1 and K1 to gwpy or pycbc series. A missing PSD is estimated from the
        strain. Without a `prior`, the merger may be 0.5 s from `gps`, and the bounds are chosen from the data.
        `options` are the other fields of `AnalysisConfig`.
        """
        prior_text = prior if isinstance(prior, PriorText) else None
        options |= {"gps": gps, "glitch": glitch, "fast": fast, "samples": samples, "ess": ess}
        options["prior"] = prior_text.origin if prior_text else prior
        options["seed"] = secrets.randbits(32) if seed is None else seed
        config = AnalysisConfig.parse(options, "Options")
        series, spectra = _convert_inputs(strain, psd or {})
        request = AnalysisRequest.from_config(config, tuple(series), self.metadata, prior_text)
        with limit_library_threads(), report_compilation(progress, "Fitting the reference") as report:
            return pipeline.analyse_event(self.checkpoint, self.sha256, series, spectra, request, report)

    def infer_batch(
        self, events: Sequence[Mapping[str, Any]], *, progress: Progress = ignore_progress, **options: Any
    ) -> list[Result]:
        """For each of `events`, the result of `infer` with `options`. An event has `strain`, `gps` and perhaps `psd`.

        The fast mode divides the events among `workers` processes. The exact mode uses them for one event at a time.
        """
        _check_events(events)
        if misplaced := _EVENT_KEYS & set(options):
            raise InputError(f"{min(misplaced)} belongs in each of events, and not among the options.")
        config = AnalysisConfig.parse(options | {"gps": 1, "prior": None}, "Options")
        results: dict[int, Result] = {}

        def infer_event(index: int, report: Progress) -> Result:
            try:
                return self.infer(**events[index], **options, progress=report)
            except InputError as error:
                raise InputError(f"events[{index}]: {error}") from None

        with closing(
            map_analyses(infer_event, range(len(events)), config.workers if config.fast else 1, progress)
        ) as outputs:
            for index, result in outputs:
                results[index] = result
                progress("Analysing events", len(results) / len(events))
        return [results[index] for index in range(len(events))]

    def analyse_segment(
        self, segment: Segment, request: AnalysisRequest, progress: Progress = ignore_progress
    ) -> Result:
        """The result for a conditioned segment under `request.prior`, without a merger search."""
        start_time = time.perf_counter()
        with limit_library_threads(), report_compilation(progress, "Fitting the reference") as report:
            analysis = pipeline.analyse_segment(self.checkpoint, segment, request, report)
        summary = ResultSummary.from_analysis(analysis, request.config, self.sha256, time.perf_counter() - start_time)
        return Result.from_analysis(analysis, summary, {})

    def fit_references(self, segments: list[Segment], request: AnalysisRequest) -> list[SegmentFit]:
        """The first stage of `analyse_segment`, for a batch of segments of one duration."""
        return pipeline.fit_references(self.checkpoint, segments, request)

    def sample_posteriors(
        self,
        segments: list[Segment],
        fits: list[SegmentFit],
        request: AnalysisRequest,
        progress: Progress = ignore_progress,
    ) -> list[InferenceOutput]:
        """The second stage of `analyse_segment`, for the same batch."""
        return pipeline.sample_posteriors(self.checkpoint, segments, fits, request, progress)

    def to_sbi(self) -> SbiPosterior:
        """The network as a posterior for sbi's diagnostics."""
        from chirpsift.infer.sbi_posterior import SbiPosterior  # sbi is slow to import

        return SbiPosterior(self.checkpoint)


def _check_events(events: Any) -> None:
    if not isinstance(events, Sequence):
        raise InputError(f"events must be a sequence of dicts, but is a {type(events).__name__}.")
    for index, event in enumerate(events):
        if not isinstance(event, Mapping) or not {"strain", "gps"} <= set(event) <= _EVENT_KEYS:
            found = f"the keys {list(event)}" if isinstance(event, Mapping) else f"a {type(event).__name__}"
            raise InputError(f"events[{index}] must be a dict with strain, gps and perhaps psd. Found {found}.")


def _convert_inputs(strain: Mapping[str, Any], psd: Mapping[str, Any]) -> tuple[dict[str, Strain], dict[str, Spectrum]]:
    if not isinstance(strain, Mapping) or not isinstance(psd, Mapping):
        raise InputError('strain and psd must be mappings by detector: {"H1": ..., "L1": ...}.')
    if missing := [name for name in psd if name not in strain]:
        raise InputError(f"A spectrum was given for {missing[0]}, but no strain.")
    series = {name: Strain.from_series(value, f"{name}'s strain") for name, value in strain.items()}
    return series, {name: Spectrum.from_series(value, f"{name}'s PSD") for name, value in psd.items()}
