"""Tabulated noise spectra, and the distribution of PSDs that the network trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.data.labels import get_series_detector
from chirpsift.simulator.splines import compute_spline_matrix


@dataclass(frozen=True)
class Spectrum:
    """A one-sided power spectral density, in 1/Hz, at increasing frequencies."""

    frequencies: NDArray[np.float64]
    psd: NDArray[np.float64]
    origin: str = "The spectrum"  # its name in error messages
    detector: str | None = None  # that the series' name or channel states

    @classmethod
    def from_series(cls, series: Any, origin: str) -> "Spectrum":
        """From a gwpy or a pycbc frequency series."""
        if isinstance(series, Spectrum):
            return series
        if hasattr(series, "frequencies"):
            frequencies, psd = series.frequencies.to_value("Hz"), series.value
        elif hasattr(series, "sample_frequencies"):
            frequencies, psd = series.sample_frequencies.numpy(), series.numpy()
        else:
            raise InputError(f"{origin} is a {type(series).__name__}. Give a gwpy or pycbc FrequencySeries.")
        return cls(
            np.asarray(frequencies, dtype=float), np.asarray(psd, dtype=float), origin, get_series_detector(series)
        )

    def interpolate_psd(self, frequencies: Tensor) -> Tensor:
        """The PSD interpolated linearly, as bilby does, after validating its range and units."""
        requested = frequencies.numpy()
        low, high = requested.min(), requested.max()
        if low < self.frequencies[0] - 1e-9 or high > self.frequencies[-1] + 1e-9:
            raise InputError(
                f"{self.origin} covers {self.frequencies[0]:g} to {self.frequencies[-1]:g} Hz, "
                f"but {low:g} to {high:g} Hz are needed. "
                "Give a wider spectrum, or change --fmin or --fmax."
            )
        is_invalid = ~(self.psd > 0)  # an infinite value is valid, and excludes that frequency
        if is_invalid.any() and (is_affected := np.interp(requested, self.frequencies, is_invalid) > 1e-6).any():
            remedy = "Write inf there to exclude those frequencies, or change --fmin or --fmax."
            raise InputError(f"{self.origin} is zero, negative or NaN near {requested[is_affected][0]:g} Hz. {remedy}")
        psd = np.interp(requested, self.frequencies, np.where(is_invalid, 0, self.psd).clip(max=1.0))
        if not 1e-53 < psd.min() < 1e-36:
            cause = "an ASD given as a PSD" if psd.min() > 1e-36 else "a PSD given as an ASD"
            raise InputError(
                f"{self.origin} gives a minimum PSD of {psd.min():.1e} /Hz. Is it {cause}? "
                "Use --asd for 1/sqrt(Hz), and --psd for 1/Hz."
            )
        return torch.from_numpy(psd)


# ln(ASD / 1e-23) between the lines. LIGO's rows are the means of published O1, O3 and O4 spectra, and the design curve.
# Virgo's are those of O2, O3 twice, and its design curve.
_KNOT_FREQUENCIES = np.array([20, 24, 30, 38, 50, 70, 100, 150, 220, 350, 600, 1000])
_LIGO_LOG_ASDS = np.array(
    [
        [3.34, 2.42, 1.48, 0.86, 0.55, 0.25, -0.04, -0.21, -0.22, -0.10, 0.20, 0.50],
        [2.50, 1.60, 0.80, 0.27, -0.13, -0.51, -0.67, -0.75, -0.77, -0.71, -0.45, -0.05],
        [1.50, 1.00, 0.40, -0.07, -0.42, -0.67, -0.83, -0.97, -1.08, -1.12, -0.99, -0.70],
        [0.73, 0.35, -0.07, -0.43, -0.70, -0.86, -0.94, -0.99, -1.02, -1.01, -0.89, -0.65],
    ]
)
_VIRGO_LOG_ASDS = np.array(
    [
        [3.98, 3.30, 2.59, 2.05, 1.40, 0.86, 0.69, 0.66, 0.70, 1.10, 1.45, 1.57],
        *[[3.23, 2.56, 1.61, 1.03, 0.60, 0.22, 0.18, 0.20, 0.25, 0.58, 0.89, 1.35]] * 2,
        [1.92, 1.37, 0.68, 0.09, -0.37, -0.64, -0.74, -0.85, -1.00, -0.98, 0.02, 0.93],
    ]
)
_EUROPEAN_MAINS_RATIO = 50 / 60
_LOG_ASD_STD = np.array([0.45, 0.4, 0.33, 0.28, 0.25, 0.22, 0.16, 0.1, 0.08, 0.1, 0.1, 0.12])
_CORRELATION_CHOLESKY = np.linalg.cholesky(np.exp(-np.abs(np.log(_KNOT_FREQUENCIES[:, None] / _KNOT_FREQUENCIES)) / 2))

# O1's spectral lines: minimum and maximum frequency, line count, and maximum Lorentzian wing width in Hz,
# which is the offset at which a line doubles the PSD. The last row is for unidentified lines.
_LINES = [
    (34.5, 37.5, 2, 1.5),  # calibration
    (40.8, 41.0, 1, 0.5),  # suspension roll mode
    (60.0, 60.0, 1, 1.8),  # mains, and its harmonics
    (120.0, 120.0, 1, 0.4),
    (180.0, 180.0, 1, 1.2),
    (299.0, 335.0, 3, 1.5),  # beam splitter violin modes
    (497.0, 517.0, 3, 6.0),  # test mass violin modes
    (990.0, 1000.0, 1, 5.0),
    (20.0, 700.0, 4, 0.8),
]


def sample_spectra(rng: np.random.Generator, detectors: Sequence[str]) -> dict[str, Spectrum]:
    """One O1-style PSD for each detector, from 10 to 2048 Hz."""
    frequencies = torch.cat([torch.arange(10, 1024, 1 / 16), torch.arange(1024, 2049, 4)]).double()
    psds = sample_psds(frequencies, 1, rng, detectors=detectors)[0].numpy()
    return {name: Spectrum(frequencies.numpy(), psd) for name, psd in zip(detectors, psds, strict=True)}


def _sample_log_asd_offsets(count: int, detector_count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    return _LOG_ASD_STD * (
        rng.standard_normal((count, detector_count, len(_KNOT_FREQUENCIES))) @ _CORRELATION_CHOLESKY.T
    )


def _interpolate_knots(values: NDArray[np.float64], frequencies: Tensor) -> Tensor:
    return torch.from_numpy(values @ _get_spline_matrix(frequencies.double().numpy().tobytes()))


@lru_cache(4)
def _get_spline_matrix(frequency_bytes: bytes) -> NDArray[np.float64]:
    points = np.log(np.frombuffer(frequency_bytes).clip(*_KNOT_FREQUENCIES[[0, -1]]))
    return compute_spline_matrix(np.log(_KNOT_FREQUENCIES), points, is_natural=True)


def sample_psd_drift(frequencies: Tensor, count: int, rng: np.random.Generator, detectors: Sequence[str]) -> Tensor:
    """Smooth factors on PSDs, shape (count, detectors, frequencies), with half of O1's scatter in ln PSD."""
    return _interpolate_knots(_sample_log_asd_offsets(count, len(detectors), rng), frequencies).exp()


def sample_psds(
    frequencies: Tensor,
    count: int,
    rng: np.random.Generator,
    later_runs: float = 0.0,
    *,
    detectors: Sequence[str],
) -> Tensor:
    """Random PSDs in 1/Hz, shape (count, detectors, frequencies).

    Every detector's PSD scatters around LIGO's O1 mean. For a fraction `later_runs` of the draws, the mean is
    the detector's own, uniformly distributed along the sequence of runs, to somewhat beyond the design curve.
    """
    from scipy.interpolate import make_interp_spline  # slow to import

    shape = count, len(detectors), 1
    design_fraction = rng.uniform(0, 1.15, (count, 1, 1)) * (rng.random((count, 1, 1)) < later_runs)
    offsets = _sample_log_asd_offsets(count, len(detectors), rng)
    level = rng.normal(0, 0.08, shape) * (1 + 2 * design_fraction)
    is_virgo = (design_fraction > 0) & (np.array(detectors) == "V1")[:, None]
    ligo, virgo = (
        make_interp_spline(np.linspace(0, 1, len(table)), table, 1)(design_fraction[..., 0])
        for table in (_LIGO_LOG_ASDS, _VIRGO_LOG_ASDS)
    )
    mean = np.where(is_virgo, virgo, ligo)
    log_asd = _interpolate_knots(mean + offsets + level, frequencies)

    line_factor = torch.ones(log_asd.shape)
    for low, high, line_count, max_wing_width in _LINES:
        for _ in range(line_count):
            centre = np.exp(rng.uniform(np.log(low), np.log(high), shape))
            centre *= np.where(is_virgo & (low == high), _EUROPEAN_MAINS_RATIO, 1)
            wing_width = max_wing_width * rng.random(shape) * (rng.random(shape) < 0.85)
            offset = frequencies.float() - torch.from_numpy(centre).float()
            line_factor += torch.from_numpy(wing_width**2).float() / offset.square_().add_(0.04**2)
    return 1e-46 * (2 * log_asd).exp() * line_factor
