"""Sampling the detectable events of a prior in which most signals are too faint, without changing any posterior.

Selecting events by a function b of the data leaves each one's posterior as it was. To avoid simulating the rest,
sources are accepted with a probability a that predicts b, and each example is then repeated b / a times on average.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import expit, ndtr
from torch import Tensor

from chirpsift.infer.compression.bank import TemplateBank
from chirpsift.infer.compression.filters import DetectorFilter
from chirpsift.infer.compression.merger_search import DETECTION_SNR
from chirpsift.infer.compression.reference import GLITCH_PENALTY
from chirpsift.infer.compression.summary import DataSummary
from chirpsift.simulator.binary import compute_effective_spins
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.injection.event_batch import WAVEFORM_INDEPENDENT_PARAMETERS
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE
from chirpsift.types import Array, Parameters

_CANDIDATE_COUNT = 2048  # sources that are drawn at a time
_SKY_CANDIDATE_COUNT = 24  # for each further use of a waveform
_UNSELECTED_RATIO, _MIN_FLOOR = 0.12, 1e-3  # the floor of a and b: relative to the mean of a, and at least
_MEAN_REPEAT_FACTOR, _MAX_REPEAT_COUNT = 1.15, 16


@dataclass(frozen=True)
class Selection:
    """b rises from its floor at `snr_factor` times the detection threshold."""

    snr_factor: float = 1.0
    mass_taper: tuple[float, float] = (1.0, math.inf)  # a chirp mass at which b halves, and the scale in its logarithm

    def compute_taper(self, chirp_mass: Array, scatter: Array | float = 0.0) -> Array:
        """`scatter` is the uncertainty of ln `chirp_mass`."""
        centre, scale = self.mass_taper
        return (
            expit(-np.log(chirp_mass / centre) / np.hypot(scale, scatter))
            if math.isfinite(scale)
            else np.ones_like(chirp_mass)
        )


class SelectedSources:
    """Sources from `prior` times a, for detectors with the whitening filters `filters`, (detectors, frequencies)."""

    def __init__(
        self, prior: SourcePrior, selection: Selection, bank: TemplateBank, detectors: DetectorNetwork, filters: Tensor
    ):
        self.prior, self.selection, self.bank, self.detectors = prior, selection, bank, detectors
        on_knots = np.array([DetectorFilter(bank.domain.grid, row).squared_on_knots for row in filters.numpy()])
        self.template_powers = bank.arrays.amplitude**2 @ on_knots.T
        self.detector_count = int(on_knots.any(1).sum())
        self.floor = math.nan

    def sample(self, count: int, waveform_uses: int, rng: np.random.Generator) -> Parameters:
        """Each run of `waveform_uses` sources differs only in WAVEFORM_INDEPENDENT_PARAMETERS."""
        distinct_count = -(-count // waveform_uses)
        accepted: list[Parameters] = []
        while sum(len(part["time"]) for part in accepted) < distinct_count:
            candidates = self.prior.sample(_CANDIDATE_COUNT, rng)
            probability = self._predict_detection(candidates)
            if not accepted:
                self.floor = max(_UNSELECTED_RATIO * float(probability.mean()), _MIN_FLOOR)
            is_accepted = rng.random(_CANDIDATE_COUNT) < self._add_floor(probability)
            accepted.append(index_parameters(candidates, torch.from_numpy(is_accepted)))
        rows = torch.arange(count) // waveform_uses
        source = {name: torch.cat([part[name] for part in accepted])[rows] for name in accepted[0]}
        return self._resample_sky(source, rng) if waveform_uses > 1 else source

    def count_repeats(self, source: Parameters, summary: DataSummary, rng: np.random.Generator) -> Tensor:
        """b / a, rounded at random. A transient that a glitch explains as well does not count as a detection."""
        threshold, factor = DETECTION_SNR[self.detector_count], self.selection.snr_factor
        glitch_gain = ((summary.transient_snr**2 - GLITCH_PENALTY).clamp(min=0) * (1 - summary.glitch_subtracted)).sum(
            1
        )
        significance = ((summary.network_snr**2 - glitch_gain - threshold**2 + 10) / 12).clamp(0, 1)
        detection = (summary.network_snr / factor - threshold).clamp(0, 1) * significance
        selected = self._add_floor(detection.numpy() * self.selection.compute_taper(summary.chirp_mass.numpy()))
        ratio = _MEAN_REPEAT_FACTOR * selected / self._add_floor(self._predict_detection(source))
        return torch.from_numpy(ratio.clip(max=_MAX_REPEAT_COUNT) + rng.random(len(ratio))).long()

    def _add_floor(self, probability: Array) -> Array:
        return self.floor + (1 - self.floor) * probability

    def _predict_detection(self, source: Parameters) -> Array:
        """From the optimal SNR of the nearest template at the source's distance and orientation."""
        chi_eff = compute_effective_spins(source)[0]
        nearest = _index_templates(self.bank).query(
            _get_template_axes(source["chirp_mass"], source["mass_ratio"], chi_eff), eps=1
        )[1]
        antenna = self.detectors.compute_antenna_patterns(source["ra"], source["dec"], source["psi"])
        cosine = source["theta_jn"].cos()[:, None]
        response = (antenna.real * (1 + cosine**2) / 2) ** 2 + (antenna.imag * cosine) ** 2
        scale = (REFERENCE_DISTANCE / source["luminosity_distance"].numpy()) ** 2
        snr = np.sqrt((response.numpy() * self.template_powers[nearest]).sum(1) * scale)
        recovered = np.sqrt(snr**2 + 3 + 4 * self.detector_count)  # the fit's parameters absorb noise
        threshold = self.selection.snr_factor * (DETECTION_SNR[self.detector_count] + 0.3)
        mass = source["chirp_mass"].numpy()  # a heavy binary's template is lighter, and loosely related to it
        taper = self.selection.compute_taper(mass / (1 + (mass / 220) ** 1.5), 0.2 * np.tanh(mass / 110))
        return ndtr((recovered - threshold) / (0.6 + 0.08 * threshold)) * taper

    def _resample_sky(self, source: Parameters, rng: np.random.Generator) -> Parameters:
        """One step of conditional importance resampling, which preserves the distribution of `source`."""
        count, size = len(source["time"]), _SKY_CANDIDATE_COUNT
        fresh = self.prior.sample(count * size, rng)
        candidates = {name: values.repeat_interleave(size) for name, values in source.items()}
        for name in WAVEFORM_INDEPENDENT_PARAMETERS:
            fresh[name][::size] = source[name]
            candidates[name] = fresh[name]
        cumulative = self._add_floor(self._predict_detection(candidates)).reshape(count, size).cumsum(1)
        columns = (cumulative < rng.random((count, 1)) * cumulative[:, -1:]).sum(1)
        return index_parameters(candidates, torch.from_numpy(np.arange(count) * size + columns))


def _get_template_axes(chirp_mass: Tensor, mass_ratio: Tensor, chi_eff: Tensor) -> Array:
    """Scaled so that a unit step along any of them changes the SNR similarly."""
    return torch.stack([chirp_mass.log(), 0.3 * mass_ratio.log(), 0.5 * chi_eff], 1).numpy()


@lru_cache(1)
def _index_templates(bank: TemplateBank) -> KDTree:
    return KDTree(_get_template_axes(bank.chirp_mass, bank.mass_ratio, bank.chi_eff))
