"""One detector's marginalised glitch components, and draws of their parameters given a signal."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from chirpsift.infer.likelihood.glitch_expansion import GlitchExpansion, LinearisedGlitch
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Indices, Parameters


@dataclass(frozen=True)
class MarginalisedGlitch:
    detector: str
    expansion: GlitchExpansion
    coefficients: np.ndarray  # their mean without a signal
    labels: dict[int, str]  # by component index, the prefix of its posterior columns, if it has any
    is_near_signal: NDArray[np.bool_]  # for each component: whether it overlaps the signal or the glitch window
    fills_window: bool  # whether the components take the place of this detector's sampled glitch

    @cached_property
    def labelled_rows(self) -> Indices:
        """The coefficients of the components that have a label."""
        return np.flatnonzero(np.isin(self.expansion.component_indices, list(self.labels)))

    @cached_property
    def coefficient_response(self) -> np.ndarray:
        """M such that a signal h lowers the mean of the labelled coefficients by M @ <projection basis|h>."""
        factor = self.expansion.cholesky_factor
        return solve_triangular(factor.conj().T, np.eye(len(factor)))[self.labelled_rows]

    def sample_parameters(self, shifts: np.ndarray, rng: np.random.Generator) -> dict[str, Parameters]:
        """Each labelled component's parameters, for signals that lower its coefficients by the rows of `shifts`."""
        rows, expansion = self.labelled_rows, self.expansion
        coefficients = self.coefficients[rows] - shifts + expansion.sample_deviations(len(shifts), rng, rows)
        return {
            label: _convert_to_parameters(
                expansion.components[i], coefficients[:, expansion.component_indices[rows] == i]
            )
            for i, label in self.labels.items()
        }

    def to_summary_entries(self, gps: float) -> list[dict[str, Any]]:
        """The entries of `glitch_components` in summary.json."""
        return [
            {"detector": self.detector, "label": self.labels.get(i), "near_signal": bool(self.is_near_signal[i])}
            | fit.to_summary_entry(gps)
            for i, fit in enumerate(self.expansion.fits)
        ]


def _convert_to_parameters(component: LinearisedGlitch, coefficients: np.ndarray) -> Parameters:
    """The least-squares parameters for each row of `coefficients`, to first order about the component's fit."""
    fit, names = component.fit, list(component.fit.model.shape_ranges)
    amplitude = fit.snr * np.exp(1j * fit.parameters["phase"])
    derivatives = component.from_basis / component.from_basis[0, 0]
    unit, tangents = derivatives[0], derivatives[1:] - derivatives[1:, :1].real * derivatives[0]
    jacobian = amplitude * np.vstack([unit, tangents[:-1], 1j * unit, tangents[-1]])  # as `model.parameters`
    regularisation = np.diag([0, *np.ones(len(names)), 0, 0])  # limits a shape parameter that the data leave free
    gradient = (jacobian.conj() @ (coefficients - amplitude * unit).T).real
    offsets = np.linalg.solve((jacobian.conj() @ jacobian.T).real + regularisation, gradient)
    values = {name: fit.parameters[name] + offset for name, offset in zip(fit.model.parameters, offsets, strict=True)}
    values |= {name: fit.parameters[name] * np.exp(offset) for name, offset in zip(names, offsets[1:], strict=False)}
    values |= {"snr": fit.snr * np.abs(1 + offsets[0]), "phase": values["phase"] % TAU}
    return {name: torch.from_numpy(value) for name, value in values.items()}
