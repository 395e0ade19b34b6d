"""The extrinsic parameters that the marginalised likelihood draws for each point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from chirpsift.infer.sampling.proposals import Rows
from chirpsift.infer.sampling.weighted_samples import WeightedSamples
from chirpsift.types import Array


@dataclass(frozen=True, kw_only=True)
class ExtrinsicSamples:
    """One draw from each point's conditional posterior, on the first axis. It is 0 for a point of zero weight."""

    longitude: Array  # ra and dec, unless the prior has a `sky_frame`
    latitude: Array
    psi: Array
    time: Array  # s from the trigger, at the geocentre
    relative_distance: Array  # luminosity distance / REFERENCE_DISTANCE
    phase: Array  # the signal's overall phase if that is marginalised analytically; with harmonics, the orbital phase
    snr: Array  # the network's optimal SNR
    detector_snrs: Array  # (n, detectors, 2): optimal, and matched-filter in the data less the glitches
    calibration: NDArray[np.float32]  # (n, coordinates): of the likelihood's `CalibrationSampler`
    glitch_shifts: NDArray[np.complex64]  # (n, coefficients): see `MarginalisedGlitch.sample_parameters`
    log_correction: Array  # the part of the marginal log-likelihood that `GlitchProjection` applied after the draw
    log_likelihood: Array  # at these values, not marginalised
    waveform_failed: NDArray[np.bool_]  # whether LALSimulation failed at this point

    @classmethod
    def build_zeros(cls, count: int, calibration_size: int = 0, detector_count: int = 0, shift_count: int = 0) -> Self:
        return cls(
            longitude=np.zeros(count),
            latitude=np.zeros(count),
            psi=np.zeros(count),
            time=np.zeros(count),
            relative_distance=np.zeros(count),
            phase=np.zeros(count),
            snr=np.zeros(count),
            detector_snrs=np.zeros((count, detector_count, 2)),
            calibration=np.zeros((count, calibration_size), np.float32),
            glitch_shifts=np.zeros((count, shift_count), np.complex64),
            log_correction=np.zeros(count),
            log_likelihood=np.zeros(count),
            waveform_failed=np.zeros(count, bool),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(**{name: np.concatenate([vars(batch)[name] for batch in batches]) for name in vars(batches[0])})

    def take(self, rows: Rows) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def assign_rows(self, rows: Rows, samples: Self) -> None:
        for name, values in vars(self).items():
            values[rows] = vars(samples)[name]


JointSamples = WeightedSamples[ExtrinsicSamples]
"""Importance samples of the intrinsic and glitch parameters, each with its extrinsic parameters."""
