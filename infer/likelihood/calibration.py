"""An importance-sampling estimate of the integral over calibration errors, with one draw for each point.

A draw from the prior costs nothing, but its weight varies by the SNR of the error that it causes. For a loud signal the
errors are instead drawn from their Gaussian conditional in the linearised likelihood. An overall amplitude, phase and
delay in each detector keep their prior, since the extrinsic parameters absorb those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chirpsift.types import Array, Parameters

if TYPE_CHECKING:
    from chirpsift.simulator.calibration import DetectorCalibration

Coordinates = NDArray[np.float32]

_MIN_INFORMATION = 0.4  # the variance of ln L under the prior above which conditioning repays its cost
_PRIOR_FRACTION = 0.05  # of conditional draws: it bounds their weights


class LinearResponse(NamedTuple):
    """One detector's best fit h at each point, as terms on the relative-binning nodes."""

    residual: Tensor  # (points, nodes), complex: a factor 1 + x at each node adds Re(conj(x) residual) to ln L
    snr_squared: Tensor  # (points,)


@dataclass(frozen=True)
class _DetectorErrors:
    """Coordinates that are standard normal under the prior, and in which the Fisher matrix is diagonal."""

    calibration: "DetectorCalibration"
    basis: Tensor  # (spline nodes, binning nodes)
    to_errors: Tensor  # (coordinates, errors)
    to_gradient: Tensor  # (real, then imaginary parts of a residual; coordinates)
    information: Tensor  # (coordinates,): at unit SNR

    @classmethod
    def from_power(cls, calibration: "DetectorCalibration", frequencies: Tensor, power: Tensor) -> "_DetectorErrors":
        """`power` is the fraction of a typical signal's squared SNR at each of the nodes' `frequencies`."""
        basis, weight = calibration.compute_basis(frequencies), power.sqrt()
        absorbed = torch.stack([torch.ones_like(frequencies), frequencies], 1)
        projected = []
        for sigma, functions in zip(calibration.sigma.chunk(2), (absorbed[:, :1], absorbed), strict=True):
            responses = basis.T * sigma
            coefficients = torch.linalg.pinv(functions * weight[:, None]) @ (responses * weight[:, None])
            projected.append(responses - functions @ coefficients)
        response = torch.block_diag(*projected)
        information, axes = torch.linalg.eigh(response.T @ (response * power.repeat(2)[:, None]))
        return cls(calibration, basis, axes.T * calibration.sigma, response @ axes, information.clamp(min=0))

    def decode(self, coordinates: Tensor) -> Tensor:
        return self.calibration.mean + coordinates.double() @ self.to_errors


class CalibrationSampler:
    """Coordinates have the shape (points, `size`), in the order of the detectors."""

    def __init__(self, calibrations: Sequence["DetectorCalibration | None"], frequencies: Tensor, power: Tensor):
        """`power`, (detectors, nodes), is a typical signal's squared SNR at the nodes' `frequencies`."""
        snr_squared = power.sum(-1).clamp(min=1e-30)
        self.detectors = {
            i: _DetectorErrors.from_power(calibration, frequencies, power[i] / snr_squared[i])
            for i, calibration in enumerate(calibrations)
            if calibration
        }
        self.sizes = [len(errors.information) for errors in self.detectors.values()]
        information = sum(float(errors.information.sum() * snr_squared[i]) for i, errors in self.detectors.items())
        self.is_conditional = information > _MIN_INFORMATION

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def sample_prior(self, count: int, rng: np.random.Generator) -> Coordinates:
        return rng.standard_normal((count, self.size), np.float32)

    def sample_conditional(
        self, responses: Sequence[LinearResponse], rng: np.random.Generator
    ) -> tuple[Coordinates, Array]:
        """Coordinates and their log prior-to-proposal ratios. `responses` are those of `detectors`, at zero."""
        gradients, precisions = [], []
        for errors, response in zip(self.detectors.values(), responses, strict=True):
            gradients.append(torch.cat([response.residual.real, response.residual.imag], 1) @ errors.to_gradient)
            precisions.append(1 + response.snr_squared[:, None] * errors.information)
        precision = torch.cat(precisions, 1).nan_to_num(1, 1).numpy()
        mean = torch.cat(gradients, 1).nan_to_num(0, 0, 0).numpy() / precision
        normal, uses_prior = self.sample_prior(len(mean), rng), rng.random((len(mean), 1)) < _PRIOR_FRACTION
        coordinates = np.where(uses_prior, normal, mean + normal / np.sqrt(precision)).astype(np.float32)
        log_ratio = (np.log(precision) - precision * (coordinates - mean) ** 2 + coordinates**2.0).sum(1) / 2
        return coordinates, -np.logaddexp(math.log(_PRIOR_FRACTION), math.log(1 - _PRIOR_FRACTION) + log_ratio)

    def apply_errors(self, templates: Tensor, coordinates: Coordinates, detector_count: int) -> list[Tensor]:
        """Each detector's copy of `templates`, (points, polarisations, nodes)."""
        detector_templates = [templates] * detector_count
        for (i, errors), values in zip(self.detectors.items(), self._split(coordinates), strict=True):
            factor = errors.calibration.compute_factor(errors.decode(values).float(), errors.basis.float())
            detector_templates[i] = templates * factor[:, None]
        return detector_templates

    def decode(self, coordinates: Coordinates) -> Parameters:
        """The `recalib_*` parameters."""
        parameters: Parameters = {}
        for errors, values in zip(self.detectors.values(), self._split(coordinates), strict=True):
            parameters |= zip(errors.calibration.priors, errors.decode(values).T, strict=True)
        return dict(sorted(parameters.items()))

    def _split(self, coordinates: Coordinates) -> Sequence[Tensor]:
        return torch.from_numpy(coordinates).split(self.sizes, 1) if self.sizes else ()
