"""A detector's glitches as a linear model: each fitted waveform and its derivatives, with Gaussian coefficients.

With the whitened basis B and the prior variances V, integrating the coefficients out gives noise of covariance
C = 1 + B V B*. The coefficients are complex, so the marginalisation over the signal's phase remains exact.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.linalg import solve_triangular
from torch import Tensor

from chirpsift.simulator.glitches import GlitchModel, get_glitch_model
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.types import Array, Indices

_DIFFERENCE_STEP = 1e-5  # in the logarithm of a shape parameter
_MIN_EIGENVALUE = 1e-5  # of the derivatives' correlation matrix: smaller ones are linear dependences
_MIN_PRIOR_SCALE = 4.0  # the SNR below which a coefficient's prior does not narrow further
_DERIVATIVE_SCALE = 0.5  # of a derivative's prior, relative to the waveform's


class FittedGlitch(NamedTuple):
    model: GlitchModel
    parameters: dict[str, float]  # those of `model.parameters`, with `time` in seconds from the trigger

    @property
    def snr(self) -> float:
        return self.parameters["snr"]

    @property
    def time(self) -> float:
        return self.parameters["time"]

    @classmethod
    def from_summary_entry(cls, entry: Mapping[str, Any], gps: float) -> Self:
        model = get_glitch_model(entry["model"])
        return cls(model, {name: entry[name] for name in model.parameters} | {"time": entry["time"] - gps})

    def to_summary_entry(self, gps: float) -> dict[str, Any]:
        return {"model": self.model.name, **self.parameters, "time": gps + self.time}

    def compute_derivatives(self, frequencies: Tensor, band: Tensor) -> np.ndarray:
        """The unnormalised waveform at phase 0, then its derivatives by each ln shape parameter and by time."""
        names = self.model.shape_ranges
        steps = _DIFFERENCE_STEP * torch.eye(len(names) + 1, dtype=torch.float64)[1:]
        shapes = {name: self.parameters[name] * step.exp() for name, step in zip(names, steps, strict=True)}
        spectra = self.model.compute_spectrum(shapes, frequencies, band)
        carrier = compute_phasor(-TAU * self.time * frequencies).numpy()
        rows = torch.cat([spectra[:1], (spectra[1:] - spectra[0]) / _DIFFERENCE_STEP]).numpy() * carrier
        return np.vstack([rows, -1j * TAU * frequencies.numpy() * rows[0]])


@dataclass(frozen=True)
class LinearisedGlitch:
    """An orthonormal basis of a glitch's whitened waveform, which is its first row, and of its derivatives."""

    fit: FittedGlitch
    basis: np.ndarray  # (rank, frequencies)
    to_basis: np.ndarray  # (rank, derivatives): from the whitened rows of `fit.compute_derivatives`
    from_basis: np.ndarray  # (derivatives, rank): the inverse

    @classmethod
    def from_fit(cls, fit: FittedGlitch, frequencies: Tensor, whitening_filter: Tensor) -> Self:
        rows = fit.compute_derivatives(frequencies, find_analysed(whitening_filter)) * whitening_filter.numpy()
        gram = rows @ rows.conj().T
        orthogonalisation = np.eye(len(rows), dtype=complex)
        orthogonalisation[1:, 0] = -gram[1:, 0] / gram[0, 0]
        orthogonal_gram = orthogonalisation @ gram @ orthogonalisation.conj().T
        scale = (orthogonal_gram.diagonal().real + 1e-10 * gram.diagonal().real + 1e-300) ** -0.5
        values, vectors = np.linalg.eigh((scale[:, None] * orthogonal_gram * scale)[1:, 1:])
        is_independent, normalised = values > _MIN_EIGENVALUE, scale[:, None] * orthogonalisation
        rotation = (vectors[:, is_independent] / np.sqrt(values[is_independent])).conj().T
        to_basis = np.vstack([normalised[0], rotation @ normalised[1:]])
        return cls(fit, to_basis @ rows, to_basis, gram @ to_basis.conj().T)

    @property
    def prior_scales(self) -> Array:
        """The standard deviation of the real and of the imaginary part of each coefficient."""
        scales = self.fit.snr * np.where(np.arange(len(self.basis)), _DERIVATIVE_SCALE, 1)
        return scales.clip(min=_MIN_PRIOR_SCALE)


@dataclass(frozen=True)
class GlitchExpansion:
    """Series are whitened, with frequencies on the last axis. Coefficients have the basis on their last axis."""

    components: tuple[LinearisedGlitch, ...]
    basis: np.ndarray  # (coefficients, frequencies): the components' bases, stacked
    gram: np.ndarray  # conj(basis) @ basis.T

    @classmethod
    def from_fits(cls, fits: Iterable[FittedGlitch], frequencies: Tensor, whitening_filter: Tensor) -> Self:
        empty = cls((), np.empty((0, len(frequencies)), complex), np.empty((0, 0), complex))
        return empty.add_components([LinearisedGlitch.from_fit(fit, frequencies, whitening_filter) for fit in fits])

    def add_components(self, components: Sequence[LinearisedGlitch]) -> Self:
        basis, size = np.vstack([self.basis, *(component.basis for component in components)]), len(self.basis)
        rows = basis[size:].conj() @ basis.T
        gram = np.vstack([np.hstack([self.gram, rows[:, :size].conj().T]), rows])
        return type(self)((*self.components, *components), basis, gram)

    def select_components(self, indices: Sequence[int] | Indices) -> Self:
        rows = np.flatnonzero(np.isin(self.component_indices, indices))
        components = tuple(self.components[i] for i in sorted(indices))
        return type(self)(components, self.basis[rows], self.gram[np.ix_(rows, rows)])

    @property
    def fits(self) -> list[FittedGlitch]:
        return [component.fit for component in self.components]

    @cached_property
    def component_indices(self) -> Indices:
        """The component to which each coefficient belongs."""
        return np.repeat(np.arange(len(self.components)), [len(component.basis) for component in self.components])

    @cached_property
    def precision(self) -> np.ndarray:
        """Of the coefficients' conditional posterior."""
        scales = np.concatenate([np.empty(0), *(component.prior_scales for component in self.components)])
        return self.gram + np.diag(scales**-2.0)

    @cached_property
    def cholesky_factor(self) -> np.ndarray:
        return np.linalg.cholesky(self.precision)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.linalg.inv(self.precision)

    @cached_property
    def component_whitening(self) -> np.ndarray:
        """The block-diagonal matrix that gives each component's own coefficients a unit covariance."""
        is_in_block = self.component_indices[:, None] == self.component_indices
        return np.linalg.inv(np.linalg.cholesky(self.covariance * is_in_block))

    @cached_property
    def projection_basis(self) -> np.ndarray:
        """U, (coefficients, frequencies), such that C^-1 r = r - sum_k U_k <U_k|r>."""
        return solve_triangular(self.cholesky_factor.conj(), self.basis, lower=True)

    def compute_overlaps(self, series: np.ndarray) -> np.ndarray:
        return (series.conj() @ self.basis.T).conj()

    def estimate_coefficients(self, residual: np.ndarray) -> np.ndarray:
        """Their conditional mean, given the data less everything but these glitches."""
        return self.compute_overlaps(residual) @ self.covariance.T

    def estimate_series(self, residual: np.ndarray) -> np.ndarray:
        """The conditional mean of the summed glitches."""
        return self.estimate_coefficients(residual) @ self.basis

    def sample_deviations(
        self, count: int, rng: np.random.Generator, rows: Indices | slice = slice(None)
    ) -> np.ndarray:
        """Draws of the coefficients `rows` less their conditional mean, (count, rows)."""
        factor = np.linalg.cholesky(self.covariance[rows][:, rows])
        return rng.standard_normal((count, 2 * len(factor))).view(complex) @ factor.T
