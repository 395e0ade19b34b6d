"""Matched-filter search for a merger near a trigger, in the presence of glitches.

The reference fit spans 0.25 s. It is run on the overlapping windows that pass a cheaper test, and the fit of highest
penalised likelihood is selected.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from chirpsift.infer.compression.reference import GLITCH_PENALTY, is_in_search_window, project_series
from chirpsift.infer.compression.search_bank import CHIRP_MASS_RANGE, load_search_bank
from chirpsift.infer.compression.segment_fit import JointFit, WhitenedSegment
from chirpsift.infer.compression.template_search import TemplateSearch, get_template_search
from chirpsift.infer.compression.transients import TRANSIENT_SNR, Transient
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.grid import coarsen_data
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE
from chirpsift.types import Complex64Array, Float32Array

SEARCH_DURATION = 8.0  # s, of the segment that is searched
SEARCH_RANGE = 0.56  # s on either side of the trigger
DETECTION_SNR = {1: 6.5, 2: 7.5, 3: 8.0, 4: 8.5}  # by the number of detectors
_OUTER_CENTRES = (-0.22, 0.22, -0.44, 0.44)  # s from the trigger, of the windows other than the central one
_MAX_TIME_ERROR = 0.03  # s between two windows' fits to one merger
_RIVAL_MARGIN = 60.0  # in twice the log-likelihood
_COINCIDENT_SNR = 4.5  # in the second-loudest detector
# The reduced bank costs a quarter of the whole. It recovers 70% of the fitted SNR for 99% of the light binaries near
# the threshold, and noise exceeds 70% of the threshold in about a tenth of the windows.
_SCREENED_TEMPLATE_COUNT, _SCREENING_RANK, _SEARCH_MATCH = 256, 56, 0.7


@dataclass(frozen=True)
class Merger:
    """The best template near a trigger. If `detected` is false, it is the best within 0.125 s of the trigger."""

    gps: float  # mean of the arrival times, weighted by squared SNR
    snr: float
    chirp_mass: float
    detected: bool
    filter_on_knots: Float32Array  # the squared whitening filter, summed over the detectors

    def compute_horizon(self, chirp_mass: tuple[float, float], snr: float) -> float:
        """The distance in Mpc beyond which no template within the range `chirp_mass` has an optimal SNR of `snr`."""
        arrays = load_search_bank().arrays
        amplitudes = arrays.amplitude[(arrays.chirp_mass >= chirp_mass[0]) & (arrays.chirp_mass <= chirp_mass[1])]
        return REFERENCE_DISTANCE * math.sqrt((amplitudes**2 @ self.filter_on_knots).max()) / snr


def find_merger(segment: Segment) -> Merger:
    """Search within SEARCH_RANGE of the segment's trigger."""
    (windows, fits), threshold = _fit_windows(segment), DETECTION_SNR[len(segment.detectors)]
    central = windows[0.0]
    detected = [centre for centre, fit in fits.items() if _compute_network_snr(fit) >= threshold]
    # A real glitch can match a template better than an AntiGlitch. So coincident candidates take precedence over the
    # score, as does an independent candidate at the trigger.
    candidates = [centre for centre in detected if _is_coincident(fits[centre])] or detected or [0.0]
    best = candidates[0]
    if len(candidates) > 1:
        best = max(candidates, key=lambda centre: _compute_score(windows[centre], fits[centre]))
        best_signal = replace(central, data=fits[best].signal).shift_origin(-best).data
        if 0.0 in candidates and _are_separate(fits[0.0].signal, best_signal, threshold):
            best = 0.0
    return Merger(
        round(segment.gps + best + _compute_merger_time(fits[best]), 3),
        _compute_network_snr(fits[best]),
        float(load_search_bank().arrays.chirp_mass[fits[best].reference.candidate.template]),
        bool(detected),
        np.sum([fitter.squared_on_knots for fitter in central.fitters], 0),
    )


def has_rival_merger(segment: Segment, glitch_detectors: Collection[str]) -> bool:
    """Whether a merger elsewhere within SEARCH_RANGE may explain the data as well as the one at the trigger.

    Only `glitch_detectors` have a glitch model. In any other, a merger may be the best fit to a glitch.
    """
    windows, fits = _fit_windows(segment)
    glitches = fits[0.0].glitches + fits[0.0].out_of_window_glitches
    if any(segment.detectors[glitch.detector] not in glitch_detectors for glitch in glitches):
        return True
    score, time = _compute_score(windows[0.0], fits[0.0]), _compute_merger_time(fits[0.0])
    for centre, fit in fits.items():
        is_same = abs(centre + _compute_merger_time(fit) - time) < _MAX_TIME_ERROR
        is_detected = _compute_network_snr(fit) >= DETECTION_SNR[len(segment.detectors)]
        if is_detected and not is_same and _compute_score(windows[centre], fit) > score - _RIVAL_MARGIN:
            return True
    return False


def _fit_windows(segment: Segment) -> tuple[dict[float, WhitenedSegment], dict[float, JointFit]]:
    """By their centre: the window at the trigger, and the others that may have a rival to its fit."""
    search = get_template_search(load_search_bank(), CHIRP_MASS_RANGE)
    central = WhitenedSegment.from_observation(segment.whiten(segment.detectors).to_default_band(), search.bank.domain)
    transients, threshold = (
        central.find_transients(central.data, TRANSIENT_SNR, False),
        DETECTION_SNR[len(segment.detectors)],
    )
    windows, fits = {0.0: central}, {0.0: central.fit_jointly(search, transients, True)}
    # Only a louder signal replaces a candidate at the trigger, unless the candidate lacks coincidence.
    has_precedence = _is_coincident(fits[0.0]) or len(segment.detectors) == 1
    min_snr = max(threshold, _compute_network_snr(fits[0.0]) * has_precedence)
    for centre, snr in zip(_OUTER_CENTRES, _screen_windows(central, transients), strict=True):
        shifted = [replace(t, fit=t.fit._replace(time=t.fit.time - centre)) for t in transients]
        has_ambiguous = any(is_in_search_window(central.domain, transient.fit.time) for transient in shifted)
        if snr >= _SEARCH_MATCH * min_snr or has_ambiguous:
            window = windows[centre] = central.shift_origin(centre)
            if snr >= _SEARCH_MATCH * min_snr or _may_contain_heavy_merger(search, window, shifted, threshold):
                fits[centre] = window.fit_jointly(search, shifted, True)
    return windows, fits


@cache
def _get_screening_search() -> TemplateSearch:
    bank = load_search_bank()
    selected = bank.select_templates(CHIRP_MASS_RANGE)
    return TemplateSearch(bank, selected[selected < _SCREENED_TEMPLATE_COUNT], _SCREENING_RANK)


def _screen_windows(segment: WhitenedSegment, transients: list[Transient]) -> list[float]:
    """The highest coincident SNR of a reduced bank at each of _OUTER_CENTRES, in the data less `transients`."""
    search, tables = _get_screening_search(), segment.fitters[0].tables
    grid = segment.domain.grid.truncate(search.basis.shape[1])
    cleaned = segment.subtract_transients(transients)[:, : tables.frequencies.searchsorted(grid.bands[-1].high)]
    windows = np.array([[tables.heterodyne(row, centre) for row in cleaned] for centre in _OUTER_CENTRES])
    series = (
        search.compute_snr_series(list(data), segment.coarse_fitters)
        for data in coarsen_data(segment.grid, windows, grid)
    )
    return [
        math.sqrt(search.find_coincidence(s, segment.detectors, uses_prior=False).time_scores.max()) for s in series
    ]


def _may_contain_heavy_merger(
    search: TemplateSearch, window: WhitenedSegment, transients: list[Transient], threshold: float
) -> bool:
    """Whether the heavy templates alone explain a transient as a merger. Light ones only add to its rival's score."""
    assert search.heavy_search
    return _compute_network_snr(window.fit_with_transients(search.heavy_search, transients, True)) >= threshold


def _compute_network_snr(fit: JointFit) -> float:
    return math.hypot(*fit.reference.snrs)


def _compute_merger_time(fit: JointFit) -> float:
    """The mean of the arrival times in s from the window's centre, weighted by squared SNR."""
    weights = np.square(fit.reference.snrs)
    return float(weights @ fit.reference.candidate.times / max(weights.sum(), 1e-30))


def _is_coincident(fit: JointFit) -> bool:
    return sum(snr > _COINCIDENT_SNR for snr in fit.reference.snrs) > 1


def _compute_score(segment: WhitenedSegment, fit: JointFit) -> float:
    """Twice the log-likelihood of the template and the glitches, up to a constant, minus GLITCH_PENALTY per glitch."""
    glitches = fit.out_of_window_glitches + fit.glitches
    residual = (segment.subtract_transients(glitches) - fit.signal).view(np.float32)
    return -float(np.square(residual).sum(dtype=float)) - GLITCH_PENALTY * len(glitches)


def _are_separate(signal: Complex64Array, other_signal: Complex64Array, threshold: float) -> bool:
    """Whether `signal` overlaps `other_signal` little, and has an SNR above `threshold` after its subtraction."""
    snrs = np.linalg.norm(signal, axis=1)
    overlaps = np.array(list(map(project_series, other_signal, signal))) / snrs.clip(min=1e-12)
    return bool(np.linalg.norm(snrs - overlaps) >= threshold and np.linalg.norm(overlaps) < threshold / 2)
