"""The reference fit of a full-resolution segment, including glitches that the coarse grid cannot represent.

Glitches outside the glitch window are subtracted at full resolution. Those inside it are replaced by their coarse-grid
model: a loud glitch rings for seconds at the PSD's lines, which the training simulations omit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.bank import FitDomain, TemplateBank
from chirpsift.infer.compression.glitch_fit import DEFAULT_STEP_LIMITS, GlitchFitter
from chirpsift.infer.compression.reference import ReferenceFit, fit_reference
from chirpsift.infer.compression.summary import DataSummary, summarise_fits
from chirpsift.infer.compression.template_search import TemplateSearch, get_template_search
from chirpsift.infer.compression.transients import (
    TRANSIENT_SNR,
    Transient,
    fit_transients,
    get_segment_window,
)
from chirpsift.simulator.data.grid import Grid, Observation, coarsen_data, coarsen_whitening_filter
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.types import Complex64Array

_TEMPLATE_MISMATCH = 0.15  # the fraction of a signal's SNR that the template may leave in the residual


@dataclass(frozen=True)
class SegmentFit:
    """One event's reference fit. Whitened series have shape (detectors, frequencies), on the grid of `observation`."""

    bank: TemplateBank  # contains the reference template
    observation: Observation
    summary: DataSummary
    signal: Tensor  # the reference template
    glitches: list[Transient]  # inside the glitch window, that the reference fit subtracted
    out_of_window_glitches: list[Transient]  # subtracted before `summary` was computed


class JointFit(NamedTuple):
    """The fields of a SegmentFit that need no summary."""

    reference: ReferenceFit
    signal: Complex64Array
    out_of_window_glitches: list[Transient]

    @property
    def glitches(self) -> list[Transient]:
        return [Transient(i, fit.glitch) for i, fit in enumerate(self.reference.detectors) if fit.is_subtracted]


@dataclass(frozen=True)
class WhitenedSegment:
    """One event's data, shape (detectors, frequencies), with its filters on the segment's and the domain's grid."""

    domain: FitDomain
    detectors: DetectorNetwork
    data: Complex64Array
    fitters: list[GlitchFitter]
    coarse_fitters: list[GlitchFitter]

    @classmethod
    def from_observation(cls, observation: Observation, domain: FitDomain) -> Self:
        """`observation` has one event, on a segment's grid over DEFAULT_BAND."""
        grid, whitening_filter = observation.grid, observation.whitening_filter.numpy()[0]
        return cls(
            domain,
            observation.detectors,
            np.ascontiguousarray(observation.data.numpy()[0], np.complex64),
            [GlitchFitter(grid, row) for row in whitening_filter],
            [GlitchFitter(domain.grid, row) for row in coarsen_whitening_filter(grid, whitening_filter, domain.grid)],
        )

    @property
    def grid(self) -> Grid:
        return self.fitters[0].tables.grid

    def shift_origin(self, time: float) -> Self:
        """The same data with time 0 at `time`."""
        return replace(self, data=np.array([self.fitters[0].tables.heterodyne(row, time) for row in self.data]))

    def subtract_transients(self, transients: Iterable[Transient]) -> Complex64Array:
        data = self.data.copy()
        for transient in transients:
            data[transient.detector] -= transient.compute_series(self.fitters[transient.detector])
        return data

    def find_transients(self, data: Complex64Array, threshold: float, narrow: bool) -> list[Transient]:
        window = get_segment_window(self.grid)
        return [
            Transient(i, fit)
            for i, fitter in enumerate(self.fitters)
            for fit in fit_transients(fitter, data[i], window, threshold, narrow=narrow)
        ]

    def fit_jointly(
        self,
        search: TemplateSearch,
        transients: list[Transient],
        glitches: bool,
        signal_detectors: Sequence[int] = (),
        narrow: bool = False,
    ) -> JointFit:
        """Fit the template and the glitches, given the data's `transients`. The options are as in `fit_segments`."""
        fit = self.fit_with_transients(search, transients, glitches, signal_detectors)
        if fit.out_of_window_glitches:
            # Parts of a loud inspiral also match the glitch model. Search again with the template subtracted.
            threshold = max(_TEMPLATE_MISMATCH * max(fit.reference.snrs), TRANSIENT_SNR)
            transients = self.find_transients(self.data - fit.signal, threshold, narrow)
            fit = self.fit_with_transients(search, transients, glitches, signal_detectors)
        return fit

    def fit_with_transients(
        self, search: TemplateSearch, transients: list[Transient], glitches: bool, signal_detectors: Sequence[int] = ()
    ) -> JointFit:
        """As `fit_jointly`, without a second search for transients."""
        data, unmodelled = coarsen_data(self.grid, self.subtract_transients(transients), self.domain.grid), []
        for transient in transients:
            if transient.is_within(self.domain.glitch_window) and transient.fit.gamma <= DEFAULT_STEP_LIMITS.max_gamma:
                data[transient.detector] += transient.compute_series(self.coarse_fitters[transient.detector])
            else:
                unmodelled.append(transient)
        reference = fit_reference(search, list(data), self.coarse_fitters, self.detectors, glitches, signal_detectors)
        arrays, (template, times) = search.bank.arrays, reference.candidate
        amplitude, phase = (
            self.fitters[0].tables.interpolate_spline(x[template]) for x in (arrays.amplitude, arrays.phase)
        )
        signal = np.empty_like(self.data)
        for fitter, time, fit, row in zip(self.fitters, times, reference.detectors, signal, strict=True):
            np.multiply(fitter.compute_unit_waveform(amplitude, time, phase)[0], fit.amplitude, row)
        return JointFit(reference, signal, unmodelled)


def fit_segments(
    bank: TemplateBank,
    observations: Sequence[Observation],
    prior: SourcePrior,
    glitches: bool,
    signal_detectors: Sequence[int] = (),
    narrow: bool = False,
    higher_modes: bool = False,
) -> list[SegmentFit]:
    """Fit and summarise `observations`, each of one event on a segment's grid over DEFAULT_BAND.

    They must have equally many detectors. `glitches` and `signal_detectors` are as in `fit_reference`. With `narrow`,
    glitches of a lower bandwidth than the network's training range are fitted, and subtracted even inside the glitch
    window. Such a glitch can absorb part of a loud inspiral.
    """
    search, fits = get_template_search(bank, prior.chirp_mass_range), []
    for observation in observations:
        segment = WhitenedSegment.from_observation(observation, bank.domain)
        transients = segment.find_transients(segment.data, TRANSIENT_SNR, narrow) if glitches else []
        fits.append(segment.fit_jointly(search, transients, glitches, signal_detectors, narrow))
    summary = summarise_fits(search, [fit.reference for fit in fits], prior, glitches, higher_modes)
    summaries = [summary] if len(fits) == 1 else map(summary.select_event, range(len(fits)))
    return [
        SegmentFit(bank, observation, summary, torch.from_numpy(fit.signal), fit.glitches, fit.out_of_window_glitches)
        for observation, summary, fit in zip(observations, summaries, fits, strict=True)
    ]
