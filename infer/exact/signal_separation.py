"""The signal template that best explains data with glitches of any complexity.

A template and a sum of glitch components can each absorb the other. So every detector's data are first fitted with
components alone. Templates are then ranked by what they add to those fits, by the components that they make redundant,
and by their coincidence between the detectors.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from chirpsift.infer.compression.segment_fit import JointFit, WhitenedSegment
from chirpsift.infer.compression.template_search import TemplateSearch
from chirpsift.infer.exact.matching_pursuit import MIN_COMPONENT_SNR, MatchingPursuit, Thresholds, fit_templates
from chirpsift.infer.likelihood.glitch_expansion import GlitchExpansion
from chirpsift.simulator.data.grid import Observation
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Array

_COMPONENT_PENALTY = 35.0  # in chi-squared, as are the next three
_CLUSTER_PENALTY = 22.0
_MAX_REFIT_PENALTY = 80.0
_MAX_BONUS, _LOUD_COINCIDENCE_BONUS = 80.0, 130.0  # for the squared SNR in the second-loudest detector
_MIN_STATISTIC, _COINCIDENCE_ALLOWANCE = 48.0, 12.0  # the second is the bonus that noise gives
_CLUSTER_GAP = 0.15  # s between consecutive components of different glitches
_MERGER_DURATION = 0.06  # s
_REFINED_COUNT, _MAX_REFIT_COUNT = 4, 3  # candidates, and refits of each
_MIN_SQUARED_OVERLAP, _MIN_EXPLAINED_FRACTION = 0.01, 0.65
_CERTAIN_SNR, _LOUD_SNR = 6.0, 7.5  # in the second-loudest detector
_RESTORED_SNRS = (12.0, 24.0, 60.0, math.inf)  # a candidate is searched for with the fainter components restored
_SHIFT_STEP, _SHIFT_MARGIN = 0.0005, 0.002  # s
_MAX_SHIFT_FREQUENCY = 400.0  # Hz: the scan over arrival times omits higher frequencies


class Template(NamedTuple):
    signal: np.ndarray  # (detectors, frequencies), whitened
    times: Array  # of the merger in each detector, in s from the trigger
    chirp_mass: float = math.nan
    is_exact: bool = False  # whether it is a posterior sample rather than one of the bank's templates

    @property
    def snrs(self) -> Array:
        return np.linalg.norm(self.signal, axis=1)

    @property
    def unit_signal(self) -> np.ndarray:
        return self.signal / self.snrs.clip(min=1e-30)[:, None]


@dataclass(frozen=True)
class TemplateFitter:
    """A bank search on any band of frequencies, in a window around each of `centres`."""

    observation: Observation  # of one event
    search: TemplateSearch
    centres: Sequence[float] = (0.0,)  # s from the trigger

    def fit_windows(self, data: np.ndarray) -> list[Template]:
        """Each window's best template for whitened `data`, without a glitch model."""
        segment = self.build_segment(data)
        fits = (segment.shift_origin(time).fit_with_transients(self.search, [], False) for time in self.centres)
        return list(map(self.convert_fit, fits, self.centres))

    def build_segment(self, data: np.ndarray) -> WhitenedSegment:
        observation = replace(self.observation, data=torch.from_numpy(data[None])).to_default_band()
        return WhitenedSegment.from_observation(observation, self.search.bank.domain)

    def convert_fit(self, fit: JointFit, centre: float) -> Template:
        signal = restore_band(fit.signal, self.observation)
        signal *= compute_phasor(-TAU * centre * self.observation.grid.frequencies).numpy()
        index, times = fit.reference.candidate
        return Template(signal, centre + np.array(times), float(self.search.bank.arrays.chirp_mass[index]))


def restore_band(series: np.ndarray, observation: Observation) -> np.ndarray:
    """Whitened `series`, from the grid of `observation.to_default_band()` to that of `observation`."""
    default_band, band = observation.to_default_band().grid.bands[0], observation.grid.bands[0]
    bins = np.arange(band.size) + round((band.low - default_band.low) * band.duration)
    is_analysed = find_analysed(observation.whitening_filter[0]).numpy() & (bins >= 0) & (bins < default_band.size)
    return series.take(bins, -1, mode="clip").astype(complex) * is_analysed


class _DetectorScore(NamedTuple):
    gain: float  # in penalised chi-squared, from adding the template
    snr_squared: float  # of the part of the template that the remaining components cannot absorb
    glitch: np.ndarray  # their sum
    is_isolated_signal: bool = False  # see `_score_isolated_signal`


class _Candidate(NamedTuple):
    template: Template
    anchor: int  # the detector that determines its time
    scores: list[_DetectorScore]  # by detector
    optimistic_scores: list[_DetectorScore]  # if the template also replaces components that fit somewhat better

    @property
    def second_snr_squared(self) -> float:
        return sorted([0.0, *(score.snr_squared for score in self.scores)])[-2]

    @property
    def is_isolated_signal(self) -> bool:
        return any(score.is_isolated_signal for score in self.scores)

    @property
    def is_loud_coincidence(self) -> bool:
        """Whether it describes a transient in one detector, and is also loud in another, perhaps beside a glitch."""
        snrs_squared = sorted([0.0, *(score.snr_squared for score in self.optimistic_scores)])
        return self.is_isolated_signal and snrs_squared[-2] > max(_LOUD_SNR**2, snrs_squared[-1] / 16)

    @property
    def statistic(self) -> float:
        bonus = _LOUD_COINCIDENCE_BONUS if self.is_loud_coincidence else min(self.second_snr_squared, _MAX_BONUS)
        return sum(score.gain for score in self.scores) + bonus

    @property
    def potential(self) -> float:
        """Ranks the candidates that a refit may improve."""
        return self.statistic + 0.3 * min(sum(score.snr_squared for score in self.optimistic_scores), 150)


@dataclass(frozen=True)
class SignalSeparator:
    fitter: TemplateFitter
    pursuits: Sequence[MatchingPursuit]  # of each detector

    def find_template(self, reference: Template) -> Template:
        """The best of `reference` and of the bank's fits to partly cleaned data, refitted without the glitches.

        Its signal is 0 if it is no better than the best template in noise or in a glitch of many pulses.
        """
        first = self._score_candidate(reference, int(reference.snrs.argmax()))
        candidates = [first, *itertools.starmap(self._score_candidate, self._generate_templates())]
        candidates += map(self._refine_candidate, sorted(candidates, key=lambda c: -c.potential)[:_REFINED_COUNT])
        best = max(candidates, key=lambda candidate: candidate.statistic)
        is_separate = abs(best.template.times.mean() - reference.times.mean()) > _CLUSTER_GAP
        if is_separate and (
            first.second_snr_squared > _CERTAIN_SNR**2 or first.is_loud_coincidence
        ):  # there are two signals
            best = first
        if best.statistic < _MIN_STATISTIC + _COINCIDENCE_ALLOWANCE * (len(self.pursuits) > 1):
            if not (isolated := [candidate for candidate in candidates if candidate.is_isolated_signal]):
                return best.template._replace(signal=0 * best.template.signal)
            best = max(isolated, key=lambda candidate: candidate.statistic)
        return self._refit_template(best.template, best.optimistic_scores if best.is_loud_coincidence else best.scores)

    def _refit_template(self, template: Template, scores: list[_DetectorScore]) -> Template:
        cleaned = np.array([pursuit.data - score.glitch for pursuit, score in zip(self.pursuits, scores, strict=True)])
        centre = min(self.fitter.centres, key=lambda time: abs(time - template.times.mean()))
        return replace(self.fitter, centres=[centre]).fit_windows(cleaned)[0]

    def _refine_candidate(self, candidate: _Candidate) -> _Candidate:
        """Alternate between the bank search and the glitches' coefficients while that improves the candidate."""
        for _ in range(_MAX_REFIT_COUNT):
            template = self._refit_template(candidate.template, candidate.optimistic_scores)
            refitted = self._score_candidate(template, candidate.anchor)
            if refitted.potential < candidate.potential + 1:
                return max(refitted, candidate, key=lambda c: c.statistic)
            candidate = refitted
        return candidate

    @cached_property
    def _expansions(self) -> list[GlitchExpansion]:
        """Each detector's fit without a signal."""
        return [
            pursuit.prune_components(
                pursuit.find_components(0 * pursuit.data, Thresholds()), 0 * pursuit.data, _COMPONENT_PENALTY
            )
            for pursuit in self.pursuits
        ]

    @cached_property
    def _max_delays(self) -> Array:
        locations = self.fitter.observation.detectors.locations.numpy()
        return np.linalg.norm(locations[:, None] - locations, axis=-1)

    @cached_property
    def _shifts(self) -> tuple[Array, np.ndarray]:
        """Time shifts, and their phasors at the leading frequencies, (frequencies, shifts)."""
        count, frequencies = math.ceil(2 * self._max_delays.max() / _SHIFT_STEP), self.pursuits[0].grid.frequencies
        shifts = _SHIFT_STEP * torch.arange(-count, count + 1)
        frequencies = frequencies[frequencies < max(_MAX_SHIFT_FREQUENCY, 2 * float(frequencies[0]))].float()
        return shifts.double().numpy(), compute_phasor(-TAU * frequencies[:, None] * shifts).numpy()

    def _generate_templates(self) -> Iterator[tuple[Template, int]]:
        """Templates, each with the index of the detector that determines its time."""
        pairs = list(zip(self.pursuits, self._expansions, strict=True))
        coefficients = [expansion.estimate_coefficients(pursuit.data) for pursuit, expansion in pairs]
        cleaned = np.array([p.data - c @ e.basis for (p, e), c in zip(pairs, coefficients, strict=True)])
        variants: list[tuple[np.ndarray, int | None]] = [(cleaned, None)]
        latest = max(self.fitter.centres) + self.fitter.search.bank.domain.search_window[1] + 0.02
        earliest = min(self.fitter.centres) + self.fitter.search.bank.domain.search_window[0] - _CLUSTER_GAP
        for i, expansion in enumerate(self._expansions):
            snrs = np.array([fit.snr if earliest < fit.time < latest else np.inf for fit in expansion.fits])
            for is_restored in np.unique([snrs < limit for limit in _RESTORED_SNRS], axis=0):
                if is_restored.any():
                    variants.append((cleaned.copy(), i))
                    variants[-1][0][i] += (coefficients[i] * is_restored[expansion.component_indices]) @ expansion.basis
        for data, anchor in variants:
            templates = self.fitter.fit_windows(data)
            for index in {0, int(np.argmax([np.linalg.norm(template.snrs) for template in templates]))}:
                yield templates[index], int(templates[index].snrs.argmax()) if anchor is None else anchor

    def _score_candidate(self, template: Template, anchor: int) -> _Candidate:
        scores, optimistic_scores = [], []
        for i, (pursuit, expansion) in enumerate(zip(self.pursuits, self._expansions, strict=True)):
            unit = template.unit_signal[i]
            if i != anchor and expansion.components:  # they may have hidden the signal from the bank search
                unit = self._align_template(unit, i, template.times[i] - template.times[anchor], anchor)
            pruned, alternatives = expansion, []
            for extra_penalty in (0, _CLUSTER_PENALTY, _MAX_REFIT_PENALTY):  # the template may replace a whole cluster
                is_near = np.array([abs(fit.time - template.times[i]) < _MERGER_DURATION for fit in pruned.fits])
                pruned = pursuit.prune_components(pruned, unit, _COMPONENT_PENALTY + extra_penalty * is_near)
                solution = pursuit.solve_amplitudes(pruned, unit)
                snr_squared = float(solution.snr_squared[0])
                gain = snr_squared + _score_expansion(pruned, pursuit.data) - _score_expansion(expansion, pursuit.data)
                # Sources of SNR rho have a density of rho^-4: one that is mostly hidden in a loud glitch is improbable.
                gain -= 4 * math.log(max(abs(solution.amplitude[0]) ** 2 / max(snr_squared, 50), 1))
                alternatives.append(_DetectorScore(gain, snr_squared, solution.coefficients[0] @ pruned.basis))
            score = max(alternatives, key=lambda score: score.gain)
            scores.append(_score_isolated_signal(pursuit, expansion, unit, template.times[i], score))
            optimistic_scores.append(scores[-1] if scores[-1].is_isolated_signal else alternatives[-1])
        return _Candidate(template, anchor, scores, optimistic_scores)

    def _align_template(self, unit: np.ndarray, detector: int, delay: float, anchor: int) -> np.ndarray:
        """`unit`, which arrives `delay` after the template in `anchor`, moved to its best physical arrival time."""
        pursuit, expansion, (shifts, phasors) = self.pursuits[detector], self._expansions[detector], self._shifts
        bins = slice(len(phasors))
        series = np.vstack([pursuit.data[bins], expansion.basis[:, bins]]).conj() * unit[bins]
        products = series.astype(np.complex64) @ phasors / max(np.linalg.norm(unit[bins]), 1e-30)
        fit = fit_templates(expansion, pursuit.data, products[0].conj(), products[1:].T)
        scores = fit.snr_squared + (_COMPONENT_PENALTY - fit.significance).clip(min=0).sum(1)
        is_physical = np.abs(delay + shifts) < self._max_delays[detector, anchor] + _SHIFT_MARGIN
        return unit * compute_phasor(-TAU * shifts[np.argmax(scores * is_physical)] * pursuit.grid.frequencies).numpy()


def _score_isolated_signal(
    pursuit: MatchingPursuit, expansion: GlitchExpansion, unit: np.ndarray, time: float, score: _DetectorScore
) -> _DetectorScore:
    """`score`, marked if the template describes most of an isolated cluster of components.

    A loud precessing signal has a low gain, because the components fit it better than any template of the bank.
    """
    times = np.array([fit.time for fit in expansion.fits])
    overlaps = np.bincount(expansion.component_indices, np.abs(expansion.compute_overlaps(unit)) ** 2, len(times))
    is_near = (np.abs(times - time) < _MERGER_DURATION) | (overlaps > _MIN_SQUARED_OVERLAP)
    if not is_near.any() or (np.abs(times[~is_near] - time) < _CLUSTER_GAP).any():
        return score
    others = expansion.select_components(np.flatnonzero(~is_near))
    solution = pursuit.solve_amplitudes(others, unit)
    cluster_snr_squared = _compute_reduction(expansion, pursuit.data) - _compute_reduction(others, pursuit.data)
    if solution.snr_squared[0] < max(_MIN_EXPLAINED_FRACTION * cluster_snr_squared, _CERTAIN_SNR**2):
        return score
    return _DetectorScore(score.gain, float(solution.snr_squared[0]), solution.coefficients[0] @ others.basis, True)


def _compute_reduction(expansion: GlitchExpansion, data: np.ndarray) -> float:
    """Of chi-squared."""
    return float(np.vdot(expansion.compute_overlaps(data), expansion.estimate_coefficients(data)).real)


def _score_expansion(expansion: GlitchExpansion, data: np.ndarray) -> float:
    """Its reduction of chi-squared, less the penalties."""
    times = sorted(fit.time for fit in expansion.fits if fit.snr > MIN_COMPONENT_SNR)
    cluster_count = sum(later - earlier > _CLUSTER_GAP for earlier, later in itertools.pairwise([-math.inf, *times]))
    penalty = _COMPONENT_PENALTY * len(expansion.components) + _CLUSTER_PENALTY * cluster_count
    return _compute_reduction(expansion, data) - penalty
