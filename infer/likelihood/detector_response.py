"""Each detector's response to a drawn signal: the templates' coefficients, the arrival time and the SNRs."""

from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples
from chirpsift.infer.likelihood.harmonics import Harmonics, compute_phase_factors
from chirpsift.infer.likelihood.kernels import KernelTables
from chirpsift.simulator.detectors import DetectorNetwork, rotate_sky
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Array

QUINTIC_SPLINE = BSpline.basis_element(np.arange(-3, 4))
SPLINE_OFFSETS = np.arange(-2, 4)  # of the coefficients that contribute between indices 0 and 1


class DetectorResponse(NamedTuple):
    """At REFERENCE_DISTANCE, and without an overall phase that is marginalised analytically."""

    coefficients: Tensor  # (points, detectors, templates)
    arrival_times: Tensor  # (points, detectors), in s from the trigger

    @classmethod
    def from_samples(
        cls, samples: ExtrinsicSamples, detectors: DetectorNetwork, harmonics: Harmonics, tables: KernelTables
    ) -> Self:
        sky = rotate_sky(*map(torch.from_numpy, (samples.longitude, samples.latitude, tables.sky_rotation)))
        coefficients = torch.view_as_real(detectors.compute_antenna_patterns(*sky, torch.from_numpy(samples.psi)))
        if harmonics:
            factors = compute_phase_factors(harmonics, torch.from_numpy(samples.phase))
            coefficients = (factors[:, None, :, None] * coefficients[:, :, None]).flatten(2)
        return cls(coefficients, torch.from_numpy(samples.time)[:, None] + detectors.compute_delays(*sky))

    def compute_interpolation(self, samples: ExtrinsicSamples, tables: KernelTables) -> tuple[Tensor, Tensor]:
        """The indices and weights, (points, detectors, 6), that evaluate an SNR series at the drawn time and phase."""
        position = (self.arrival_times[..., None] - tables.start_time) / tables.time_step
        indices = position.floor().long() + torch.from_numpy(SPLINE_OFFSETS)
        overall_phase = torch.from_numpy(samples.phase)[:, None] * tables.has_analytic_phase
        phasor = compute_phasor(TAU * tables.carrier * self.arrival_times - overall_phase)
        return indices, torch.from_numpy(QUINTIC_SPLINE((position - indices).numpy())) * phasor[..., None]

    def compute_snrs(self, samples: ExtrinsicSamples, series: Tensor, gram: Tensor, tables: KernelTables) -> Array:
        """sqrt(<h|h>) and Re <h|d - g> / sqrt(<h|h>) for the signal h and the glitches g, (points, detectors, 2).

        `series` is (points, detectors, templates, times), and `gram` is (points, detectors, templates, templates).
        """
        coefficients, (indices, weights) = self.coefficients.to(gram), self.compute_interpolation(samples, tables)
        taps = indices[:, :, None].clamp(0, series.shape[-1] - 1).expand(*series.shape[:-1], -1)
        match = (coefficients.conj() * (series.gather(-1, taps) * weights[:, :, None]).sum(-1)).sum(-1).real.numpy()
        squared_norm = (coefficients.conj()[..., None] * gram * coefficients[:, :, None]).real.sum((-2, -1))
        norm = squared_norm.clamp(min=1e-60).sqrt().numpy()
        return np.stack([norm / samples.relative_distance.clip(min=1e-30)[:, None], match / norm], -1)
