"""Orthogonal matching pursuit: one detector's data as a signal template and as many glitch components as they need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from chirpsift.infer.compression.transients import get_segment_window
from chirpsift.infer.exact.component_fit import GlitchFamily, LocalData
from chirpsift.infer.exact.q_transform import Tiles, get_q_transform
from chirpsift.infer.likelihood.glitch_expansion import FittedGlitch, GlitchExpansion, LinearisedGlitch
from chirpsift.infer.sampling.deadline import is_past
from chirpsift.simulator.data.grid import Grid
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Array

MIN_COMPONENT_SNR = 6.4  # of an isolated component
_COMPANION_SNR = 4.7  # of a component that is near a detected one
_COMPANION_DISTANCE = 0.1  # s, plus the tile's duration
_TILE_MATCH = 0.88  # the fraction of a component's SNR that its loudest tile recovers
_MAX_COMPONENT_COUNT = 160
_MAX_BASIS_VALUES = 2**22  # components times frequencies
_MAX_REFINED_COUNT = 12  # with more components, their shapes are not refitted jointly
_ROUND_SIZE = 10  # tiles that are fitted between two linear solutions
_TEMPLATE_PRECISION = 1e-4  # of the prior on the template's complex SNR


class Thresholds(NamedTuple):
    """The minimum SNR of a component, raised by the error that a template may leave within `signal_interval`."""

    min_snr: float = MIN_COMPONENT_SNR
    template_error: float = 0.0  # as an SNR
    signal_interval: tuple[float, float] = (0.0, 0.0)  # s from the trigger

    def get_detection_snr(self, time: Array | float) -> Array:
        return np.hypot(self.min_snr, self._get_error(time))

    def get_companion_snr(self, time: Array | float, min_snr: float = _COMPANION_SNR) -> Array:
        """Beside a glitch, absorbing some of the template's error costs less than missing part of the glitch."""
        return np.hypot(min_snr, np.maximum(0.5 * self._get_error(time) - 2, 0))

    def _get_error(self, time: Array | float) -> Array:
        return self.template_error * np.logical_and(time > self.signal_interval[0], time < self.signal_interval[1])


class TemplateFit(NamedTuple):
    """The joint solution for a template's amplitude and the glitch coefficients, for each of n templates."""

    amplitude: np.ndarray  # (n,)
    snr_squared: Array  # (n,): of the part of the template that the glitches cannot absorb
    coefficients: np.ndarray  # (n, coefficients)
    significance: Array  # (n, components): the increase in chi-squared if only that component were removed


def fit_templates(
    expansion: GlitchExpansion, data: np.ndarray, matches: np.ndarray, overlaps: np.ndarray
) -> TemplateFit:
    """For unit templates h with `matches` = <h|data>, (n,), and `overlaps` = <basis|h>, (n, rank)."""
    coefficients, responses = expansion.estimate_coefficients(data), overlaps @ expansion.covariance.T
    norm = 1 + _TEMPLATE_PRECISION - (overlaps.conj() * responses).real.sum(1)
    amplitude = (matches - overlaps.conj() @ coefficients) / norm
    coefficients = coefficients - amplitude[:, None] * responses
    is_member = expansion.component_indices[:, None] == np.arange(len(expansion.components))
    # The template's amplitude adds one rank to each component's covariance: the Sherman-Morrison formula.
    values, directions = (x @ expansion.component_whitening.T for x in (coefficients, responses))
    absorbed = np.abs((directions.conj() * values) @ is_member) ** 2
    significance = np.abs(values) ** 2 @ is_member - absorbed / (norm[:, None] + np.abs(directions) ** 2 @ is_member)
    return TemplateFit(amplitude, np.abs(amplitude) ** 2 * norm, coefficients, significance)


@dataclass(frozen=True)
class MatchingPursuit:
    """A `template` has unit norm and a free complex amplitude, or is 0."""

    grid: Grid
    data: np.ndarray
    whitening_filter: torch.Tensor
    families: Sequence[GlitchFamily]
    deadline: float = math.inf

    def build_expansion(self, fits: Sequence[FittedGlitch]) -> GlitchExpansion:
        return GlitchExpansion.from_fits(fits, self.grid.frequencies, self.whitening_filter)

    def solve_amplitudes(self, expansion: GlitchExpansion, template: np.ndarray) -> TemplateFit:
        matches = np.array([np.vdot(template, self.data)])
        return fit_templates(expansion, self.data, matches, expansion.compute_overlaps(template[None]))

    def find_components(self, template: np.ndarray, thresholds: Thresholds) -> GlitchExpansion:
        """Add components in rounds, loudest first, until the residual has none above `thresholds`."""
        expansion = self.build_expansion([])
        max_count = min(_MAX_COMPONENT_COUNT, _MAX_BASIS_VALUES // len(self.data))
        while len(expansion.components) < max_count and not is_past(self.deadline):
            residual = self._compute_residual(expansion, template)[0]
            if not (components := self._fit_loudest_tiles(residual, expansion.fits, thresholds)):
                break
            expansion = expansion.add_components(components)
            if len(expansion.components) <= _MAX_REFINED_COUNT:
                expansion = self._refine_shapes(self._refine_shapes(expansion, template), template)
        times = np.array([fit.time for fit in expansion.fits])
        return self.prune_components(expansion, template, thresholds.get_companion_snr(times) ** 2)

    def prune_components(
        self, expansion: GlitchExpansion, template: np.ndarray, penalty: Array | float
    ) -> GlitchExpansion:
        """Backward elimination of the components whose significance is below their `penalty`."""
        penalties = np.broadcast_to(penalty, len(expansion.components))
        while expansion.components:
            margin = self.solve_amplitudes(expansion, template).significance[0] - penalties
            times, is_removed = np.array([fit.time for fit in expansion.fits]), np.zeros(len(margin), bool)
            for i in np.argsort(margin)[: (margin < 0).sum()]:
                # Removing a component can make its neighbours significant.
                is_removed[i] = (np.abs(times[is_removed] - times[i]) > _COMPANION_DISTANCE).all()
            if not is_removed.any():
                break
            expansion, penalties = expansion.select_components(np.flatnonzero(~is_removed)), penalties[~is_removed]
        return expansion

    def _compute_residual(self, expansion: GlitchExpansion, template: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residual of the joint solution, and its glitch coefficients."""
        solution = self.solve_amplitudes(expansion, template)
        [amplitude], [coefficients] = solution.amplitude, solution.coefficients
        return self.data - amplitude * template - coefficients @ expansion.basis, coefficients

    def _localise_data(self, family: GlitchFamily, time: float, series: np.ndarray) -> LocalData:
        return LocalData.from_series(family, time, self.grid.frequencies.numpy(), series, self.whitening_filter.numpy())

    def _fit_loudest_tiles(
        self, residual: np.ndarray, fits: list[FittedGlitch], thresholds: Thresholds
    ) -> list[LinearisedGlitch]:
        tiles = get_q_transform(self.grid).find_tiles(
            residual, _TILE_MATCH * (_COMPANION_SNR if fits else thresholds.min_snr)
        )
        duration, (earliest, latest) = tiles.quality / (TAU * tiles.frequency), get_segment_window(self.grid)
        min_snr = thresholds.get_detection_snr(tiles.time)
        for fit in fits:
            if fit.snr > thresholds.get_detection_snr(fit.time):
                is_near = np.abs(tiles.time - fit.time) < _COMPANION_DISTANCE + duration
                min_snr[is_near] = thresholds.get_companion_snr(tiles.time[is_near])
        is_open = (tiles.snr > _TILE_MATCH * min_snr) & (tiles.time > earliest) & (tiles.time < latest)
        components: list[LinearisedGlitch] = []
        for _ in range(_ROUND_SIZE):
            if not is_open.any() or (components and tiles.snr[is_open.argmax()] < 0.4 * components[0].fit.snr):
                break
            i = int(is_open.argmax())
            fit = self._fit_tile(residual, tiles, i)
            if fit.snr > min_snr[i] * tiles.noise_level[i]:
                components.append(LinearisedGlitch.from_fit(fit, self.grid.frequencies, self.whitening_filter))
                basis = components[-1].basis
                residual = residual - (basis.conj() @ residual) @ basis
            is_simultaneous = np.abs(tiles.time - tiles.time[i]) < 2 * (duration + duration[i])
            distance = np.abs(np.log(tiles.frequency / tiles.frequency[i]))
            is_open &= ~(is_simultaneous & (distance < 3 / tiles.quality + 3 / tiles.quality[i]))
        return components

    def _fit_tile(self, residual: np.ndarray, tiles: Tiles, index: int) -> FittedGlitch:
        """The fit of the family with the highest penalised likelihood."""
        time, frequency, quality = tiles.time[index], tiles.frequency[index], tiles.quality[index]
        candidates = [
            (fit.snr**2 - family.penalty, fit)
            for family in self.families
            if all(map(len, family.model.propose_shapes(frequency, quality).values()))
            and (fit := self._localise_data(family, time, residual).fit_tile(frequency, quality))
        ]
        return max(candidates, key=lambda candidate: candidate[0])[1]

    def _refine_shapes(self, expansion: GlitchExpansion, template: np.ndarray) -> GlitchExpansion:
        """Refit each component to the residual plus its own part of the joint solution."""
        (residual, coefficients), fits = self._compute_residual(expansion, template), []
        for i, component in enumerate(expansion.components):
            family = next(family for family in self.families if family.model is component.fit.model)
            series = residual + coefficients[expansion.component_indices == i] @ component.basis
            fits.append(self._localise_data(family, component.fit.time, series).refine_fit(component.fit))
        return self.build_expansion(fits)
