"""From strain time series to a segment in the frequency domain, with its PSDs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.data.filtered_bands import find_filtered_bands
from chirpsift.simulator.data.grid import (
    DEFAULT_BAND,
    POST_TRIGGER_DURATION,
    STRAIN_UNIT,
    Band,
    Grid,
    Observation,
    get_segment_grid,
)
from chirpsift.simulator.data.highpass import compute_highpass_gain
from chirpsift.simulator.data.labels import check_detector_label
from chirpsift.simulator.data.lines import LONG_FIT_INTERVAL, LineSpectrum, transform_segment
from chirpsift.simulator.data.lines import TAPER_DURATION as TAPER_DURATION
from chirpsift.simulator.data.psd_estimation import (
    Periodogram,
    average_periodograms,
    check_estimation_duration,
    smooth_periodogram,
)
from chirpsift.simulator.data.quantiles import compute_quantile
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.spectrogram import Spectrogram
from chirpsift.simulator.data.strain import Interval, Strain
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.types import Array

PSD_SPAN = 256.0  # s on either side of the trigger that a PSD estimate may use
_MAX_DURATION = 128.0  # s, of a segment
_ON_SOURCE = (-1.0, 0.5)  # s from the trigger, excluded from a PSD estimate so that it is independent of the signal
_MAX_SHIFT = 0.125  # s by which time 0 moves without a new cut: a quarter of the ramp of the line fit's mask
EXCLUDED_PSD = 1.0  # 1/Hz, effectively infinite


@dataclass(frozen=True)
class Segment:
    """The Fourier transform of each detector's strain, in 1/Hz with time 0 at the trigger, and its PSD."""

    gps: float
    duration: float
    band: tuple[float, float]
    strain: dict[str, Tensor]  # complex128, on `grid`
    psd: dict[str, Tensor]  # float64, on `grid`
    excluded_bands: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # Hz, filtered out of the input
    quality_issues: list[str] = field(default_factory=list)  # messages for the data_quality flag
    noise_free_detectors: tuple[str, ...] = ()  # whose strain is an injection without noise
    # Hz, of the detectors whose band is narrower than `band`. Outside it, the strain is 0 and the PSD 1 /Hz.
    detector_bands: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def grid(self) -> Grid:
        return get_segment_grid(self.duration, self.band)

    @property
    def detectors(self) -> DetectorNetwork:
        return DetectorNetwork(self.strain)

    def restrict_band(self, band: tuple[float, float]) -> "Segment":
        """The same data over a part of the band."""
        in_band = torch.isin(
            self.grid.frequencies.mul(self.duration).round(),
            get_segment_grid(self.duration, band).frequencies.mul(self.duration).round(),
        )
        strain, psd = ({name: values[in_band] for name, values in table.items()} for table in (self.strain, self.psd))
        return replace(self, band=band, strain=strain, psd=psd)

    def shift_origin(self, gps: float) -> "Segment":
        """The same samples with time 0 at `gps`. The tapers stay where they were, so the shift must be small."""
        ramp = torch.from_numpy(_compute_phase_ramp(self.grid.bands[0], self.gps - gps))
        return replace(self, gps=gps, strain={name: values * ramp for name, values in self.strain.items()})

    def whiten(self, detectors: Sequence[str]) -> Observation:
        """The whitened segment as a batch of one event, in float64. Any of `detectors` without strain gets zeros."""
        grid = self.grid
        whitening_filter = np.zeros((1, len(detectors), len(grid.frequencies)))
        data = np.zeros(whitening_filter.shape, complex)
        for i, name in enumerate(detectors):
            if name in self.strain:
                whitening_filter[0, i] = grid.compute_whitening_filter(self.psd[name]).numpy()
                np.multiply(self.strain[name].numpy(), whitening_filter[0, i] * (1 / STRAIN_UNIT), data[0, i])
        return Observation(grid, torch.from_numpy(data), torch.from_numpy(whitening_filter), DetectorNetwork(detectors))


@dataclass(frozen=True)
class DetectorStrain:
    """One detector's validated strain around a trigger. Intervals are in GPS seconds."""

    detector: str
    gps: float
    band: Interval
    coverage: Interval  # of the input, gaps included
    filtered: Strain  # high-passed, between the gaps on either side of the trigger
    gates: list[Interval]
    transients: list[Interval]
    given_spectrum: Spectrum | None
    is_noise_free: bool

    @cached_property
    def ungated(self) -> Strain:
        """The part of `filtered` between the gates on either side of the trigger."""
        self._check_gates((self.gps, self.gps))
        return next(part for part in self.filtered.exclude(self.gates) if part.end >= self.gps)

    @cached_property
    def periodogram(self) -> Periodogram:
        if self.given_spectrum is None:
            check_estimation_duration(self.filtered.exclude(self.gates), self.filtered.origin)
        on_source = self.gps + _ON_SOURCE[0], self.gps + _ON_SOURCE[1]
        overlap_count = 4 if self.given_spectrum is None else 2  # the search for filtered bands needs less precision
        return average_periodograms(self.filtered, self.gates, [*self.transients, on_source], self.band, overlap_count)

    @cached_property
    def excluded_bands(self) -> list[Interval]:
        bands = [] if self.is_noise_free else find_filtered_bands(self.periodogram, self.band, self.given_spectrum)
        if bands == [self.band]:
            raise InputError(
                f"{self.filtered.origin} has been filtered over all of {self.band[0]:g} to {self.band[1]:g} Hz. "
                "Give unfiltered strain."
            )
        return bands

    @cached_property
    def spectrum(self) -> Spectrum:
        """The given or estimated PSD, interpolated across the excluded bands."""
        spectrum = self.given_spectrum or smooth_periodogram(self.periodogram, self.filtered.origin)
        is_excluded = self._is_excluded(spectrum.frequencies)
        if is_excluded.all() or not is_excluded.any():
            return spectrum
        is_source = ~is_excluded & (spectrum.frequencies >= self.band[0]) & (spectrum.frequencies <= self.band[1])
        is_excluded |= self._is_excluded(spectrum.frequencies.clip(*self.band))
        interpolated = np.interp(
            spectrum.frequencies, spectrum.frequencies[is_source], spectrum.psd[is_source].clip(max=1)
        )
        return replace(spectrum, psd=np.where(is_excluded, interpolated, spectrum.psd))

    @cached_property
    def line_spectrum(self) -> LineSpectrum:
        return LineSpectrum(self.spectrum, self.band)

    def check_coverage(self, gps: float, duration: float) -> None:
        """Raise InputError if the segment extends beyond the input, or overlaps a gap or a gate."""
        strain, (start, end) = self.filtered, _get_segment_interval(gps, duration)
        if not math.isclose(duration * strain.rate, round(duration * strain.rate), abs_tol=1e-3):
            raise InputError(
                f"{strain.origin}: duration={duration:g} s at sample_rate={strain.rate:g} Hz "
                f"is not an integer number of samples."
            )
        first, stop = _get_segment_indices(strain, gps, duration)
        if first < strain.get_index(self.coverage[0]) or stop > strain.get_index(self.coverage[1]):
            raise _build_coverage_error(strain.origin, self.coverage, f"GPS {start:.2f} to {end:.2f}")
        if first < 0 or stop > len(strain.values):
            raise _build_gap_error(strain.origin, f"within GPS {start:.2f} to {end:.2f}")
        self._check_gates((start + 1 / strain.rate, end - 1 / strain.rate))

    def compute_psd(self, grid: Grid) -> Tensor:
        frequencies = get_segment_grid(grid.bands[0].duration, self.band).frequencies
        psd = self.spectrum.interpolate_psd(frequencies).numpy()
        psd[self._is_excluded(frequencies.numpy())] = EXCLUDED_PSD
        return self._pad_to_grid(psd, grid, EXCLUDED_PSD)

    def compute_transform(self, gps: float, grid: Grid) -> Tensor:
        """On a segment's `grid`, in 1/Hz, with time 0 at `gps`."""
        strain, duration = self.filtered, grid.bands[0].duration
        first, stop = _get_segment_indices(strain, gps, duration)
        transform = transform_segment(strain, first, stop, self.line_spectrum, self.gates + self.transients)
        band = get_segment_grid(duration, self.band).bands[0]
        in_band = _compute_phase_ramp(band, strain.start - gps + first / strain.rate)
        in_band *= transform[round(band.low * duration) :][: band.size]
        in_band *= _compute_transform_scale(duration, self.band, strain.rate)
        return self._pad_to_grid(in_band, grid, 0)

    def list_quality_issues(self, gps: float, duration: float) -> list[str]:
        start, end = _get_segment_interval(gps, duration)
        return [
            f"{self.detector} {veto.reason} from GPS {veto.start:.0f} to {veto.end:.0f}, which overlaps the segment."
            for veto in self.filtered.vetoes
            if veto.start < end and veto.end > start
        ]

    def _pad_to_grid(self, values: np.ndarray, grid: Grid, fill_value: float) -> Tensor:
        """Extend `values` from this detector's band to a segment's `grid`."""
        outer = grid.bands[0]
        inner = get_segment_grid(outer.duration, self.band).bands[0]
        count_below = round((inner.low - outer.low) * outer.duration)
        if inner != outer:
            values = np.pad(values, (count_below, outer.size - inner.size - count_below), constant_values=fill_value)
        return torch.from_numpy(values)

    def _is_excluded(self, frequencies: np.ndarray) -> np.ndarray:
        is_excluded = np.zeros(len(frequencies), bool)
        for low, high in self.excluded_bands:
            is_excluded |= (frequencies >= low) & (frequencies <= high)
        return is_excluded

    def _check_gates(self, interval: Interval) -> None:
        for start, end in self.gates:
            if start <= interval[1] and end >= interval[0]:
                raise InputError(
                    f"{self.filtered.origin} is gated or zero from GPS {start:.2f} to {end:.2f}, tapers included, "
                    "which overlaps the analysed segment. Give ungated strain, set a --duration that avoids the gate, "
                    "or omit this detector. A noise-free injection needs --asd or --psd."
                )


@dataclass(frozen=True)
class PreparedStrain:
    """Validated strain around a trigger. Segments cut from it share one PSD estimate per detector."""

    detectors: dict[str, DetectorStrain]

    @property
    def band(self) -> Interval:
        """The smallest band that contains every detector's."""
        lows, highs = zip(*(strain.band for strain in self.detectors.values()), strict=True)
        return min(lows), max(highs)

    @property
    def span(self) -> Interval:
        """The GPS interval around the trigger in which no detector has a gap or a gate."""
        parts = [strain.ungated for strain in self.detectors.values()]
        return max(ungated.start for ungated in parts), min(ungated.end for ungated in parts)

    def move_segment(self, segment: Segment, gps: float) -> Segment:
        """A segment like `segment`, with time 0 at `gps`."""
        is_near = abs(gps - segment.gps) <= _MAX_SHIFT
        return segment.shift_origin(gps) if is_near else self.cut_segment(gps, segment.duration)

    def cut_segment(self, gps: float, duration: float) -> Segment:
        """The segment of `duration` seconds that ends POST_TRIGGER_DURATION seconds after `gps`."""
        detectors, grid = self.detectors, get_segment_grid(duration, self.band)
        for strain in detectors.values():
            strain.check_coverage(gps, duration)
        _check_distinct([strain.filtered for strain in detectors.values()], gps)
        psds = {name: strain.compute_psd(grid) for name, strain in detectors.items()}
        return Segment(
            gps,
            duration,
            self.band,
            {name: strain.compute_transform(gps, grid) for name, strain in detectors.items()},
            psds,
            {name: strain.excluded_bands for name, strain in detectors.items() if strain.excluded_bands},
            [issue for strain in detectors.values() for issue in strain.list_quality_issues(gps, duration)],
            tuple(name for name, strain in detectors.items() if strain.is_noise_free),
            {name: strain.band for name, strain in detectors.items() if strain.band != self.band},
        )


def prepare_strain(
    strain: Mapping[str, Strain],
    gps: float,
    spectra: Mapping[str, Spectrum],
    band: Interval | Mapping[str, Interval] = DEFAULT_BAND,
    max_duration: float = _MAX_DURATION,
) -> PreparedStrain:
    """Validate the strain for segments of up to `max_duration` s. A detector without a spectrum gets an estimate.

    `band`, in Hz, is common to the detectors, or a mapping with an entry for each.
    """
    bands = band if isinstance(band, Mapping) else dict.fromkeys(strain, band)
    return PreparedStrain(
        {
            name: _prepare_detector(name, strain[name], gps, spectra.get(name), bands[name], max_duration)
            for name in DetectorNetwork(sorted(strain))
        }
    )


def condition_strain(
    strain: Mapping[str, Strain],
    gps: float,
    spectra: Mapping[str, Spectrum],
    duration: float,
    band: Interval | Mapping[str, Interval] = DEFAULT_BAND,
) -> Segment:
    """Prepare the strain and cut one segment from it."""
    return prepare_strain(strain, gps, spectra, band, duration).cut_segment(gps, duration)


def _prepare_detector(
    detector: str, strain: Strain, gps: float, spectrum: Spectrum | None, band: Interval, max_duration: float
) -> DetectorStrain:
    check_detector_label(strain.detector, detector, strain.origin)
    if spectrum is not None:
        check_detector_label(spectrum.detector, detector, spectrum.origin)
    before = PSD_SPAN if spectrum is None else max(max_duration + TAPER_DURATION, -LONG_FIT_INTERVAL[0])
    after = PSD_SPAN if spectrum is None else LONG_FIT_INTERVAL[1]
    finite = _select_finite_part(strain, gps, (gps - before, gps + after), band)
    spectrogram = Spectrogram.compute(finite, band)
    is_noise_free = spectrum is not None and spectrogram.is_noise_free(spectrum)
    gates = [] if is_noise_free else spectrogram.find_gates()
    coverage, transients = (strain.start, strain.end), spectrogram.find_transients()
    return DetectorStrain(
        detector, gps, band, coverage, spectrogram.filtered, gates, transients, spectrum, is_noise_free
    )


def _select_finite_part(strain: Strain, gps: float, interval: Interval, band: Interval) -> Strain:
    """The finite strain within `interval` that contains `gps`."""
    if strain.rate < 2 * band[1]:
        raise InputError(
            f"{strain.origin} has sample_rate={strain.rate:g} Hz, below 2 * fmax = {2 * band[1]:g} Hz. "
            f"Set --fmax {strain.rate / 2:g} or lower, or give strain with a higher sample rate."
        )
    if not strain.start <= gps <= strain.end - 1:
        raise _build_coverage_error(
            strain.origin, (strain.start, strain.end), f"{POST_TRIGGER_DURATION:g} s after {gps:.2f}"
        )
    parts = strain.slice_samples(*map(strain.get_index, interval)).split_finite()
    finite = next((part for part in parts if part.start <= gps <= part.end - 1), None)
    if finite is None:
        raise _build_gap_error(strain.origin, f"near GPS {gps:.2f}")
    near_trigger = finite.slice_samples(
        finite.get_index(gps - POST_TRIGGER_DURATION), finite.get_index(gps + POST_TRIGGER_DURATION)
    ).values
    if not near_trigger.any():
        raise InputError(
            f"{strain.origin} is zero for {POST_TRIGGER_DURATION:g} s on either side of GPS {gps:.2f}: "
            "it is gated or missing. Check the trigger time, or omit this detector."
        )
    if (level := compute_quantile(np.abs(near_trigger[::16]), 0.5)) > 1e-12:
        raise InputError(f"{strain.origin} has values near {level:.1g}. Give calibrated strain, not whitened.")
    return finite


def _check_distinct(strains: list[Strain], gps: float) -> None:
    """Raise InputError if two detectors have the same samples within 1 s of `gps`."""
    for pair in itertools.combinations(strains, 2):
        first, second = (strain.values[strain.get_index(gps - 1) : strain.get_index(gps + 1)] for strain in pair)
        if first.shape == second.shape and (abs(first - second) <= 1e-3 * abs(second)).all():
            raise InputError(
                f"{pair[0].origin} and {pair[1].origin} are the same data. Give a different file for each detector."
            )


def _build_coverage_error(origin: str, coverage: Interval, required: str) -> InputError:
    return InputError(
        f"{origin} covers GPS {coverage[0]:.2f} to {coverage[1]:.2f}, but the analysis needs {required}. "
        "Check the trigger time, or give more data."
    )


def _build_gap_error(origin: str, location: str) -> InputError:
    return InputError(f"{origin} has NaNs or a gap {location}. Give contiguous strain, or omit this detector.")


def _get_segment_interval(gps: float, duration: float) -> Interval:
    return gps + POST_TRIGGER_DURATION - duration, gps + POST_TRIGGER_DURATION


def _get_segment_indices(strain: Strain, gps: float, duration: float) -> tuple[int, int]:
    stop = strain.get_index(gps + POST_TRIGGER_DURATION)
    return stop - round(duration * strain.rate), stop


def _compute_phase_ramp(band: Band, delay: float) -> np.ndarray:
    """exp(-2 pi i f delay) on `band`, as the outer product of a coarse and a fine ramp."""
    steps = np.arange(math.isqrt(band.size) + 1) / band.duration
    coarse, fine = np.exp(-2j * np.pi * delay * np.array([band.low + len(steps) * steps, steps]))
    return np.outer(coarse, fine).ravel()[: band.size]


@cache
def _compute_transform_scale(duration: float, band: Interval, rate: float) -> Array:
    """The high-pass filter attenuates the band by up to 0.1%: one standard deviation for a glitch of SNR 1000."""
    return STRAIN_UNIT / compute_highpass_gain(get_segment_grid(duration, band).frequencies.numpy(), band[0], rate)
