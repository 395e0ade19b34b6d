"""Calibration errors: bilby's cubic splines, with Gaussian priors from envelopes or from a prior file."""

import tempfile
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from bilby.core.prior import DeltaFunction, Gaussian
from bilby.gw.detector.calibration import CubicSpline
from bilby.gw.prior import CalibrationPriorDict
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.simulator.io.envelope_files import parse_envelope
from chirpsift.types import Parameters

_NODE_COUNT = 10  # for an envelope
_MIN_NODE_COUNT = 4
_KINDS = ("amplitude", "phase")
# Virgo's envelopes are of a correction to the template. The others' are of its inverse, a correction to the data.
_TEMPLATE_CONVENTION_DETECTORS = ("V1",)


class DetectorCalibration:
    """One detector's errors in amplitude and phase, at nodes that are equally spaced in ln f."""

    def __init__(self, detector: str, entries: Mapping[str, Any], band: tuple[float, float], origin: str):
        """`entries` has bilby's priors of `recalib_{detector}_*`. Without node frequencies, the nodes span `band`."""
        prefix = f"recalib_{detector}_"
        count = max(sum(name.startswith(f"{prefix}amplitude_") for name in entries), _MIN_NODE_COUNT)
        names = [f"{prefix}{kind}_{i}" for kind in _KINDS for i in range(count)]
        frequency_names = [f"{prefix}frequency_{i}" for i in range(count)]
        if missing := [name for name in names if name not in entries]:
            raise InputError(f"{origin}: {missing[0]} is missing. Give an amplitude and a phase at {count} nodes.")
        if unknown := [name for name in entries if name not in names + frequency_names]:
            raise InputError(f"{origin}: unknown parameter {unknown[0]}, beside {count} calibration nodes.")
        self.priors = {name: entries[name] for name in names}
        if invalid := [name for name in names if not isinstance(entries[name], Gaussian | DeltaFunction)]:
            raise InputError(f"{origin}: {invalid[0]} must be Gaussian or fixed.")
        if any(name in entries for name in frequency_names):
            nodes = np.array([getattr(entries.get(name), "peak", np.nan) for name in frequency_names], float)
            if not (0 < nodes[0] < nodes[-1] and np.allclose(nodes, np.geomspace(nodes[0], nodes[-1], count), 1e-3)):
                raise InputError(
                    f"{origin}: {frequency_names[0]} to {frequency_names[-1]} must be fixed, increasing, and "
                    "equally spaced in their logarithm."
                )
            band = nodes[0], nodes[-1]
        self.spline = CubicSpline(prefix, *band, count)
        moments = [(prior.peak, 0) if prior.is_fixed else (prior.mu, prior.sigma) for prior in self.priors.values()]
        self.mean, self.sigma = torch.tensor(moments, dtype=torch.float64).T  # of the amplitudes, then the phases

    @classmethod
    def from_envelope(cls, detector: str, text: str, band: tuple[float, float]) -> Self:
        """From the text of an envelope file in the LVK's format, under that detector's convention."""
        convention = "template" if detector in _TEMPLATE_CONVENTION_DETECTORS else "data"
        with tempfile.TemporaryDirectory() as directory:  # bilby takes only a path
            np.savetxt(path := f"{directory}/envelope.txt", parse_envelope(text, detector, band))
            priors = CalibrationPriorDict.from_envelope_file(
                path, *band, _NODE_COUNT, detector, correction_type=convention
            )
        return cls(detector, priors, band, f"{detector}'s calibration envelope")

    def compute_basis(self, frequencies: Tensor) -> Tensor:
        """The cardinal spline of each node, shape (nodes, frequencies)."""
        zeros = dict.fromkeys(self.priors, 0.0)
        unit_vectors = [zeros | {name: 1.0} for name in self.priors if "amplitude" in name]
        factors = [self.spline.get_calibration_factor(frequencies.numpy(), **vector) for vector in unit_vectors]
        return torch.from_numpy(np.real(factors) - 1)

    @staticmethod
    def compute_factor(errors: Tensor, basis: Tensor) -> Tensor:
        """The complex factor on the signal, (samples, frequencies), from `errors` in the order of `priors`."""
        amplitude, phase = (values @ basis for values in errors.chunk(2, -1))
        scale = (1 + amplitude) / (4 + phase.square())  # the factor is (1 + amplitude) (2 + i phase) / (2 - i phase)
        return torch.complex(scale * (4 - phase.square()), 4 * scale * phase)

    def stack_errors(self, values: Parameters) -> Tensor:
        """This detector's parameters among `values`, (samples, priors)."""
        return torch.stack([values[name] for name in self.priors], -1)


Calibration = Mapping[str, DetectorCalibration]
"""By detector. A detector that is absent has no calibration errors."""
