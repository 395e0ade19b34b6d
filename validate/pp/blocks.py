"""Selecting and analysing a block of a campaign's injections, which gives one table row for each."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from chirpsift.errors import InputError
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.diagnostics.ranks import compute_interval_width, compute_rank
from chirpsift.infer.model import Model
from chirpsift.infer.results.inference_output import InferenceOutput
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.types import Array
from chirpsift.validate.pp.injector import Injector, Trial
from chirpsift.validate.pp.statistics import RANKED_PARAMETERS, TARP_PARAMETERS, TARP_SAMPLE_COUNT, Block

# A campaign whose trials reach min_snr at this rate is stopped with at most this probability.
_MIN_ACCEPTANCE, _FALSE_STOP_PROBABILITY = 0.01, 1e-3
_ANALYSIS_ERRORS = (InputError, ArithmeticError, ValueError, RuntimeError, IndexError)


@dataclass(frozen=True)
class _AnalysisState:
    """A trial and the outputs of the stages that it has passed."""

    trial: Trial
    segment: Segment | None = None
    fit: SegmentFit | None = None
    output: InferenceOutput | None = None
    columns: dict[str, Array] = field(default_factory=dict)  # of the posterior: pandas is slow to index
    error: str = ""

    @property
    def reference_snr(self) -> float:
        return float(self.fit.summary.network_snr) if self.fit else math.nan


_Stage = Callable[[list[_AnalysisState]], list[_AnalysisState]]


@dataclass(frozen=True)
class BlockAnalyser:
    """The picklable task of a worker: maps a block's index to that index and the analysed block."""

    model: Model
    injector: Injector

    @torch.no_grad()
    def __call__(self, block_index: int) -> tuple[int, Block]:
        campaign, start_time = self.injector.campaign, time.perf_counter()
        indices = campaign.get_block_injections(block_index)
        analyses = {
            analysis.trial.index: analysis
            for batch in self._split_batches(indices)
            for analysis in self._analyse_batch(batch)
        }
        table = pd.DataFrame([self._build_row(analyses[index]) for index in indices])
        samples = np.full((len(indices), TARP_SAMPLE_COUNT, len(TARP_PARAMETERS)), np.nan, np.float32)
        for row, index in enumerate(indices):
            if columns := analyses[index].columns:
                samples[row] = np.resize(_stack_tarp_samples(columns), samples.shape[1:])
        return block_index, Block(table.assign(seconds=(time.perf_counter() - start_time) / len(table)), samples)

    @torch.no_grad()
    def load_kernels(self) -> None:
        """Analyse one trial in fast mode, so that forked workers inherit the kernels and do not each compile them."""
        if self.injector.campaign.fast:
            [analysis] = _run_stage(self._fit_references, [_AnalysisState(self.injector.inject(0))])
            _run_stage(self._sample_posteriors, [analysis] if analysis.fit else [])

    def _split_batches(self, indices: range) -> list[list[int]]:
        """Fast mode batches the injections that share a prior; exact mode has batches of one."""
        batches: dict[str | int, list[int]] = {}
        for index in indices:
            key = self.injector.get_prior_name(index) if self.injector.campaign.fast else index
            batches.setdefault(key, []).append(index)
        return list(batches.values())

    def _analyse_batch(self, indices: list[int]) -> list[_AnalysisState]:
        selected: list[_AnalysisState] = []
        skipped: list[_AnalysisState] = []
        for analysis in self._select_trials(indices):
            is_selected = not analysis.error and self.injector.campaign.is_selected(analysis.reference_snr)
            (selected if is_selected else skipped).append(analysis)
        return skipped + _run_stage(self._sample_posteriors, selected)

    def _select_trials(self, indices: list[int]) -> Iterator[_AnalysisState]:
        """Each injection's first trial that reaches min_snr or fails, with its reference fit.

        A trial redraws everything: the binary, the glitches, the PSD and the noise. A table's row has one trial,
        because redrawing only its noise would not be a selection on the data alone.
        """
        campaign, rejected_count = self.injector.campaign, 0
        max_rejected_count = math.log(campaign.injections / _FALSE_STOP_PROBABILITY) / _MIN_ACCEPTANCE
        for attempt in itertools.count():
            trials = [_AnalysisState(self.injector.inject(index, attempt)) for index in indices]
            indices = []
            for analysis in _run_stage(self._fit_references, trials):
                if campaign.table or campaign.is_selected(analysis.reference_snr):
                    rejected_count = 0
                    yield analysis
                else:
                    rejected_count += 1
                    indices.append(analysis.trial.index)
            if not indices:
                return
            if rejected_count > max_rejected_count:
                raise InputError(
                    f"None of {rejected_count} consecutive trials reached min_snr={campaign.min_snr:g}, so under "
                    f"{_MIN_ACCEPTANCE:.0%} of the prior does. Lower --min-snr or the prior's maximum distance."
                )

    def _fit_references(self, batch: list[_AnalysisState]) -> list[_AnalysisState]:
        segments = [self.injector.condition_trial(analysis.trial) for analysis in batch]
        fits = self.model.fit_references(segments, self.injector.build_request(batch[0].trial))
        return [
            _AnalysisState(analysis.trial, segment, fit)
            for analysis, segment, fit in zip(batch, segments, fits, strict=True)
        ]

    def _sample_posteriors(self, batch: list[_AnalysisState]) -> list[_AnalysisState]:
        segments = [analysis.segment for analysis in batch if analysis.segment]
        fits = [analysis.fit for analysis in batch if analysis.fit]
        outputs = self.model.sample_posteriors(segments, fits, self.injector.build_request(batch[0].trial))
        analyses = []
        for analysis, output in zip(batch, outputs, strict=True):
            columns = dict(zip(output.posterior.columns.tolist(), output.posterior.to_numpy().T, strict=True))
            if not np.isfinite(_stack_tarp_samples(columns)).all():
                raise FloatingPointError("the posterior has non-finite samples")
            analyses.append(replace(analysis, output=output, columns=columns))
        return analyses

    def _build_row(self, analysis: _AnalysisState) -> dict[str, Any]:
        trial, fit, output = analysis.trial, analysis.fit, analysis.output
        truth = self.injector.get_truth(trial, analysis.segment) if analysis.segment else trial.event.truth
        return {
            "injection": trial.index,
            "seed": trial.seed,
            "prior": trial.prior_name,
            "trials": trial.attempt + 1,
            "gps": trial.event.gps,
            **truth,
            "flags": " ".join(flag.code for flag in output.flags) if output else "",
            "error": analysis.error,
            **trial.noise_columns,
            "reference_snr": analysis.reference_snr,
            "reference_chirp_mass": float(fit.summary.chirp_mass) if fit else math.nan,
            **(self._rank_truth(output, analysis.columns, truth, np.random.default_rng(trial.seed)) if output else {}),
        }

    def _rank_truth(
        self, output: InferenceOutput, columns: dict[str, Array], truth: dict[str, float], rng: np.random.Generator
    ) -> dict[str, float]:
        """The `rank_*`, `width_*` and `*_glitch_probability` columns of one injection."""
        campaign, row = self.injector.campaign, {}
        samples = {name: columns[name] for name in RANKED_PARAMETERS if name in columns}
        for detector in campaign.network if campaign.glitch and campaign.injected_glitches != "rate" else ():
            indicator = f"{detector}_glitch"
            row[f"{indicator}_probability"] = output.glitch[detector].probability
            samples[indicator] = columns[indicator]
            if truth[indicator]:  # a glitch's parameters exist only where it does
                samples |= {
                    f"{indicator}_{name}": columns[f"{indicator}_{name}"][columns[indicator] > 0]
                    for name in self.injector.glitch_model.parameters
                }
        row |= {f"rank_{name}": float(compute_rank(name, values, truth[name], rng)) for name, values in samples.items()}
        return row | {
            f"width_{name}": compute_interval_width(name, values)
            for name, values in samples.items()
            if len(values) >= 10
        }


def _stack_tarp_samples(columns: dict[str, Array]) -> Array:
    return np.column_stack([columns[name] for name in TARP_PARAMETERS])


def _run_stage(stage: _Stage, batch: list[_AnalysisState]) -> list[_AnalysisState]:
    """Apply `stage`, and record any error on the injections that raise it alone, or else on the whole batch."""
    try:
        return stage(batch) if batch else []
    except _ANALYSIS_ERRORS as error:
        message = f"{type(error).__name__}: {error}"
    if len(batch) == 1:
        return [replace(batch[0], error=message)]
    singles = [_run_stage(stage, [analysis])[0] for analysis in batch]
    if any(single.error == message for single in singles):
        return singles
    batch_error = f"{message} (in a batch of {len(batch)})"
    if not any(single.error for single in singles):
        return [replace(analysis, error=batch_error) for analysis in batch]
    return [replace(single, error=f"{single.error}; {batch_error}") if single.error else single for single in singles]
