"""The reference fit: a joint maximum-likelihood fit of one template and of one glitch per detector.

A loud merger can match the glitch model, and a blip a template. Where a detector's loudest transient is ambiguous, the
bank is searched under both hypotheses, and the one of higher penalised likelihood is selected.
"""

import cmath
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chirpsift.infer.compression.bank import FitDomain, TemplateBank
from chirpsift.infer.compression.glitch_fit import PIVOT_FREQUENCY, GlitchFit, GlitchFitter, has_diverged
from chirpsift.infer.compression.template_search import Candidate, TemplateSearch, refine_template
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.types import Complex64Array, Float32Array

GLITCH_PENALTY = 27.0  # minimum squared SNR of a subtracted glitch
_BANK_MISMATCH = 0.012  # fraction of a signal's squared SNR that the template may leave in the residual
_FIT_MARGIN = 0.01  # s beyond the glitch window that is scanned
_AMBIGUOUS_MARGIN = 0.02  # s beyond the search window in which a transient may be the signal
_NO_GLITCH = GlitchFit(0.0, PIVOT_FREQUENCY, 2.0, 0.0, 0.0)


class DetectorFit:
    """One detector's part of a reference fit. Series are whitened, on the grid of the bank's domain."""

    template: Complex64Array  # at unit SNR
    amplitude: complex  # the template's SNR
    sensitivity: float  # the template's SNR at the reference distance

    def __init__(self, fitter: GlitchFitter, data: Complex64Array, glitch: GlitchFit):
        self.fitter, self.data = fitter, data
        self.glitch = glitch  # the best candidate, subtracted or not
        self.unit_glitch = fitter.compute_unit_glitch(glitch)  # at unit SNR and zero phase
        self.transient_snr = 0.0  # of the loudest glitch fit to the data, before any template is subtracted
        self.set_subtraction(None)

    def set_subtraction(self, glitch_amplitude: complex | None) -> None:
        """Set `cleaned` to the data minus the glitch at this complex SNR, or to the data."""
        self.is_subtracted = glitch_amplitude is not None
        self.cleaned = self.data if glitch_amplitude is None else self.data - glitch_amplitude * self.unit_glitch

    def refit_glitch(self, rescan_window: tuple[float, float] | None) -> None:
        """Refine the glitch on the template's residual, and update whether it is subtracted."""
        fitter, template_snr = self.fitter, project_series(self.data, self.template)
        amplitude = self._solve_amplitudes(template_snr)[0] if self.is_subtracted else template_snr
        residual, glitch = self.data - amplitude * self.template, self.glitch
        if rescan_window and not self.is_subtracted and self.sensitivity > 0:
            glitch = fitter.refine_on_knots(fitter.scan_shapes(residual, rescan_window), residual, 4)
        glitch = fitter.refine_on_grid(glitch, residual, 1)
        self.unit_glitch = fitter.compute_unit_glitch(glitch)
        joint_amplitude, glitch_amplitude, orthogonal_fraction = self._solve_amplitudes(template_snr)
        threshold = GLITCH_PENALTY + _BANK_MISMATCH * min(abs(joint_amplitude), abs(amplitude)) ** 2
        is_subtracted = abs(glitch_amplitude) ** 2 * orthogonal_fraction > threshold
        self.set_subtraction(glitch_amplitude if is_subtracted else None)
        self.amplitude = joint_amplitude if is_subtracted else template_snr
        snr = abs(glitch_amplitude) * (1 if is_subtracted else orthogonal_fraction)
        self.glitch = GlitchFit(snr, glitch.frequency, glitch.gamma, cmath.phase(glitch_amplitude), glitch.time)

    def _solve_amplitudes(self, template_snr: complex) -> tuple[complex, complex, float]:
        """The least-squares amplitudes of the template and the glitch, and 1 - |overlap|^2."""
        glitch_snr, overlap = (
            project_series(self.data, self.unit_glitch),
            project_series(self.unit_glitch, self.template),
        )
        orthogonal_fraction = max(1 - abs(overlap) ** 2, 0.03)
        amplitude = (template_snr - overlap * glitch_snr) / orthogonal_fraction
        return amplitude, glitch_snr - overlap.conjugate() * amplitude, orthogonal_fraction


@dataclass
class ReferenceFit:
    """One event's fit. Scores are relative to their peak."""

    candidate: Candidate
    network: DetectorNetwork
    detectors: list[DetectorFit]
    template_scores: Float32Array  # the maximum for each template of the search
    time_scores: Float32Array
    amplitude: Float32Array  # the template's on the grid, not whitened
    phase: Float32Array

    @property
    def snrs(self) -> list[float]:
        return [abs(detector.amplitude) for detector in self.detectors]


def project_series(series: Complex64Array, unit_vector: Complex64Array) -> complex:
    """The sum of series * conj(unit_vector)."""
    return complex(np.vdot(unit_vector, series))


def is_in_search_window(domain: FitDomain, time: float) -> bool:
    """Whether a transient at `time` may be a merger that the search would find."""
    return domain.search_window[0] - _AMBIGUOUS_MARGIN < time < domain.search_window[1] + _AMBIGUOUS_MARGIN


def fit_reference(
    search: TemplateSearch,
    data: Sequence[Complex64Array],
    fitters: Sequence[GlitchFitter],
    network: DetectorNetwork,
    glitches: bool,
    signal_detectors: Sequence[int] = (),
) -> ReferenceFit:
    """Fit one event's whitened `data`, on the grid of the bank's domain.

    If `glitches` is false, no glitch is fitted. In the detectors whose indices are in `signal_detectors`, the loudest
    transient is assumed to be the signal.
    """
    bank = search.bank
    window = bank.domain.glitch_window[0] - _FIT_MARGIN, bank.domain.glitch_window[1] + _FIT_MARGIN
    detectors, ambiguous_gains = [], {}
    for i, (series, fitter) in enumerate(zip(data, fitters, strict=True)):
        detector = DetectorFit(fitter, series, _fit_loudest_glitch(fitter, series, window) if glitches else _NO_GLITCH)
        detectors.append(detector)
        amplitude = project_series(series, detector.unit_glitch)
        detector.transient_snr = abs(amplitude) * glitches
        if glitches and abs(amplitude) ** 2 > GLITCH_PENALTY and i not in signal_detectors:
            detector.set_subtraction(amplitude)
            if is_in_search_window(bank.domain, detector.glitch.time):
                ambiguous_gains[i] = abs(amplitude) ** 2 - GLITCH_PENALTY

    candidate, *scores = _select_hypothesis(search, detectors, network, ambiguous_gains)
    for iteration in range(3):
        candidate, *waveform = _fit_signal(bank, candidate, detectors)
        if not glitches:
            break
        snr_change = 0.0
        for detector in detectors:
            previous_amplitude = detector.amplitude
            detector.refit_glitch(window if iteration == 0 else None)
            snr_change = max(snr_change, abs(project_series(detector.cleaned, detector.template) - previous_amplitude))
        if snr_change <= 0.3:
            break
    return ReferenceFit(candidate, network, detectors, *scores, *waveform)


def _fit_loudest_glitch(fitter: GlitchFitter, data: Complex64Array, window: tuple[float, float]) -> GlitchFit:
    start = fitter.scan_shapes(data, window)
    glitch = fitter.refine_on_knots(start, data, 6)
    if start.snr**2 > 2 * GLITCH_PENALTY and has_diverged(start, glitch):
        return max(glitch, fitter.refit_from_shape_grid(start.time, data), key=lambda fit: fit.snr)
    return glitch


def _fit_signal(
    bank: TemplateBank, candidate: Candidate, detectors: list[DetectorFit]
) -> tuple[Candidate, Float32Array, Float32Array]:
    """Refine `candidate`, and set each detector's template. Also returns its amplitude and phase on the grid."""
    fitters = [detector.fitter for detector in detectors]
    candidate, _ = refine_template(bank, candidate, [detector.cleaned for detector in detectors], fitters)
    amplitude = fitters[0].tables.interpolate_spline(bank.arrays.amplitude[candidate.template])
    phase = fitters[0].tables.interpolate_spline(bank.arrays.phase[candidate.template])
    for detector, time in zip(detectors, candidate.times, strict=True):
        detector.template, detector.sensitivity = detector.fitter.compute_unit_waveform(amplitude, time, phase)
        detector.amplitude = project_series(detector.cleaned, detector.template)
    return candidate, amplitude, phase


def _select_hypothesis(
    search: TemplateSearch, detectors: list[DetectorFit], network: DetectorNetwork, ambiguous_gains: dict[int, float]
) -> tuple[Candidate, Float32Array, Float32Array]:
    """Search with and without each ambiguous transient, and restore those that the best hypothesis takes as signal.

    `ambiguous_gains` has the score that each one's subtraction adds, by detector index. Returns the best candidate,
    the scores by template and the scores by time.
    """
    fitters, cleaned = [detector.fitter for detector in detectors], [detector.cleaned for detector in detectors]
    snr_squared = search.compute_snr_series(cleaned, fitters)
    candidate, template_scores, time_scores = search.find_coincidence(snr_squared, network)
    candidate, refined = refine_template(search.bank, candidate, cleaned, fitters)

    if ambiguous_gains and (heavy := search.heavy_search):
        is_coincident = sum(fitter.is_observing for fitter in fitters) > 1
        best_statistic, best_restored = _compute_ranking_statistic(refined, is_coincident), []
        ambiguous = sorted(ambiguous_gains)
        raw = heavy.compute_snr_series([detectors[i].data for i in ambiguous], [fitters[i] for i in ambiguous])
        for mask in itertools.islice(itertools.product((False, True), repeat=len(ambiguous)), 1, None):
            restored, heavy_series = (
                list(itertools.compress(ambiguous, mask)),
                snr_squared[..., search.light_count :].copy(),
            )
            heavy_series[restored] = raw[list(mask)]
            coincidence = heavy.find_coincidence(heavy_series, network)
            series = [detector.data if i in restored else detector.cleaned for i, detector in enumerate(detectors)]
            alternative, refined = refine_template(search.bank, coincidence.candidate, series, fitters)
            statistic = _compute_ranking_statistic(refined, is_coincident) - sum(ambiguous_gains[i] for i in restored)
            if statistic > best_statistic:
                best_statistic, best_restored, candidate = statistic, restored, alternative
                template_scores[search.light_count :], time_scores = coincidence[1:]
        for i in best_restored:
            detectors[i].set_subtraction(None)
    peak = time_scores.max()
    return candidate, template_scores - peak, time_scores - peak


def _compute_ranking_statistic(snr_squared: list[float], is_coincident: bool) -> float:
    """The squared network SNR, plus an allowance for the bank's mismatch that favours coincident signals."""
    return sum(snr_squared) + (0.08 * sorted(snr_squared)[-2] if is_coincident else 0.02 * max(snr_squared))
