"""Sources of whitened noise on the coarse grid: Gaussian, or sampled from recorded strain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.data.conditioning import TAPER_DURATION, condition_strain
from chirpsift.simulator.data.grid import (
    COARSE_GRID,
    DEFAULT_BAND,
    POST_TRIGGER_DURATION,
    Grid,
    Observation,
    coarsen_whitening_filter,
    get_segment_grid,
)
from chirpsift.simulator.data.psd_estimation import MIN_PSD_DURATION, estimate_psd
from chirpsift.simulator.data.spectra import Spectrum, sample_psd_drift, sample_psds
from chirpsift.simulator.data.spectrogram import Spectrogram
from chirpsift.simulator.data.strain import Interval, Strain
from chirpsift.simulator.detectors import DetectorNetwork

_SEGMENT_DURATION = 12.0  # s, of the segments whose coarse-grid projection is simulated


def sample_white_noise(shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Complex Gaussian noise with unit variance in the real and in the imaginary part."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    return torch.view_as_complex(torch.randn(*shape, 2, generator=generator))


class GaussianNoise:
    """Stationary Gaussian noise. Each realisation uses one entry of a pool of network PSDs."""

    def __init__(self, psds: Tensor, detectors: Sequence[str], coarse_grid: Grid = COARSE_GRID):
        """`psds` has shape (pool_size, detectors, frequencies), on the grid of a 12 s segment."""
        grid = get_segment_grid(_SEGMENT_DURATION)
        self.detectors, self.grid = DetectorNetwork(detectors), coarse_grid
        whitening_filters = grid.compute_whitening_filter(psds).numpy()
        self.whitening_filters = torch.from_numpy(coarsen_whitening_filter(grid, whitening_filters, coarse_grid))

    @classmethod
    def from_random_psds(
        cls,
        pool_size: int,
        rng: np.random.Generator,
        later_runs: float = 0.0,
        *,
        detectors: Sequence[str],
        grid: Grid = COARSE_GRID,
    ) -> "GaussianNoise":
        """Fill the pool with `sample_psds`, which defines `later_runs`."""
        frequencies = get_segment_grid(_SEGMENT_DURATION).frequencies
        return cls(sample_psds(frequencies, pool_size, rng, later_runs, detectors=detectors), detectors, grid)

    @classmethod
    def from_spectra(
        cls,
        spectra: Mapping[str, Sequence[Spectrum]],
        pool_size: int,
        rng: np.random.Generator,
        grid: Grid = COARSE_GRID,
    ) -> "GaussianNoise":
        """Fill the pool with each detector's `spectra` times a random drift. The detectors are sorted by name."""
        frequencies, detectors = get_segment_grid(_SEGMENT_DURATION).frequencies, sorted(spectra)
        psd_tables = [
            torch.stack([spectrum.interpolate_psd(frequencies) for spectrum in spectra[detector]])
            for detector in detectors
        ]
        psds = torch.stack([table[rng.integers(len(table), size=pool_size)] for table in psd_tables], 1)
        return cls(psds * sample_psd_drift(frequencies, pool_size, rng, detectors), detectors, grid)

    def sample_observation(self, count: int, rng: np.random.Generator) -> Observation:
        whitening_filter = self.whitening_filters[rng.integers(len(self.whitening_filters), size=count)]
        noise = sample_white_noise(whitening_filter.shape, rng)
        return Observation(self.grid, noise, whitening_filter, self.detectors)


class TriggerRange(NamedTuple):
    """A GPS interval of valid trigger times, with the strain that contains it and that strain's PSD estimate."""

    strain: Strain
    spectrum: Spectrum
    start: float
    end: float


class RecordedNoise:
    """Recorded noise. Each detector's time is drawn independently, which is a random time slide."""

    def __init__(
        self,
        recordings: Mapping[str, Sequence[Strain]],
        exclude: Sequence[float] = (),
        segments: Sequence[Interval] = (),
        duration: float = _SEGMENT_DURATION,
        band: Interval = DEFAULT_BAND,
    ):
        """Find the triggers whose segment of `duration` s contains no gap, gate, veto or GPS time in `exclude`.

        If GPS intervals `segments` are given, only strain within them is used. The detectors are sorted by name.
        """
        self.detectors = DetectorNetwork(sorted(recordings))
        self.trigger_ranges: dict[str, list[TriggerRange]] = {}
        for detector, strains in recordings.items():
            self.trigger_ranges[detector] = []
            for strain in strains:
                selected = [strain.slice_samples(*map(strain.get_index, span)) for span in segments] or [strain]
                for part in (part for selection in selected for part in _split_valid_strain(selection, band)):
                    if intervals := _find_trigger_intervals(part, exclude, duration):
                        spectrum = estimate_psd(part, band)
                        self.trigger_ranges[detector] += [TriggerRange(part, spectrum, *span) for span in intervals]
            if not self.trigger_ranges[detector]:
                raise InputError(
                    f"The noise files contain no {MIN_PSD_DURATION:g} s of {detector} strain without gaps, gates, "
                    "data-quality vetoes, hardware injections and excluded events, within any selected segments."
                )

    def sample_triggers(
        self, detector: str, count: int, rng: np.random.Generator
    ) -> list[tuple[Strain, Spectrum, float]]:
        """GPS times drawn uniformly from one detector's valid triggers, each with its strain and PSD."""
        ranges = self.trigger_ranges[detector]
        durations = np.array([end - start for *_, start, end in ranges])
        selected = [ranges[index] for index in rng.choice(len(ranges), count, p=durations / durations.sum())]
        return [(strain, spectrum, rng.uniform(start, end)) for strain, spectrum, start, end in selected]

    def sample_observation(
        self, count: int, rng: np.random.Generator, detectors: Sequence[str] = (), grid: Grid = COARSE_GRID
    ) -> Observation:
        """`count` stretches on the multiband `grid` in each of `detectors`, by default all."""
        network = DetectorNetwork(detectors or self.detectors)
        observations = [
            condition_strain({name: strain}, gps, {name: spectrum}, _SEGMENT_DURATION)
            .whiten([name])
            .to_coarse_grid(grid)
            for name in network
            for strain, spectrum, gps in self.sample_triggers(name, count, rng)
        ]

        def stack_by_event(rows: list[Tensor]) -> Tensor:
            return torch.cat(rows).view(len(network), count, -1).transpose(0, 1).contiguous()

        data = stack_by_event([observation.data for observation in observations])
        whitening_filter = stack_by_event([observation.whitening_filter for observation in observations])
        return Observation(grid, data, whitening_filter, network)


def _split_valid_strain(strain: Strain, band: Interval) -> list[Strain]:
    """The parts of at least MIN_PSD_DURATION seconds between gaps, vetoes and gates."""
    vetoed = [(veto.start, veto.end) for veto in strain.vetoes]
    # An injection shifts the strain to another GPS time, at which the file's vetoes would not apply.
    parts = [part for finite in replace(strain, vetoes=()).split_finite() for part in finite.exclude(vetoed)]
    return [
        ungated
        for part in parts
        if part.duration >= MIN_PSD_DURATION
        for ungated in part.exclude(Spectrogram.compute(part, band).find_gates())
        if ungated.duration >= MIN_PSD_DURATION
    ]


def _find_trigger_intervals(strain: Strain, excluded_times: Sequence[float], duration: float) -> list[Interval]:
    """The GPS intervals of triggers whose segment lies within `strain` and contains none of `excluded_times`."""
    pre_trigger_duration = duration - POST_TRIGGER_DURATION
    start, intervals = strain.start + pre_trigger_duration + TAPER_DURATION, []
    for gps in sorted(excluded_times):
        intervals.append((start, min(gps, strain.end - TAPER_DURATION) - POST_TRIGGER_DURATION))
        start = max(start, gps + pre_trigger_duration)
    intervals.append((start, strain.end - TAPER_DURATION - POST_TRIGGER_DURATION))
    return [(start, end) for start, end in intervals if start < end]
