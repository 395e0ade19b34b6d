"""One glitch's block of the latent coordinates, and Laplace approximations around its maximum-likelihood fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import ndtr, ndtri
from scipy.stats import qmc
from torch import Tensor

from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.simulator.numerics import TAU, compute_inner_product, index_parameters
from chirpsift.simulator.priors.joint import GlitchPrior, get_support
from chirpsift.types import Array, Parameters

_CUBE_MARGIN = 1e-10  # the minimum distance from a face of the unit cube
_DIFFERENCE_STEP = 1e-7  # in latent coordinates, for finite differences


def map_to_unit_cube(x: Array) -> Array:
    return ndtr(x).clip(_CUBE_MARGIN, 1 - _CUBE_MARGIN)


def map_from_unit_cube(u: Array) -> Array:
    return ndtri(u.clip(_CUBE_MARGIN, 1 - _CUBE_MARGIN))


@dataclass(frozen=True)
class GlitchComponent:
    prior: GlitchPrior
    label: str  # the prefix of its posterior columns
    fits: Sequence[Parameters] = ()  # the best first
    phase_offset: float = 0.0  # a cyclic shift of the phase's quantile, which puts the best fit at 0.5

    @classmethod
    def from_fits(cls, prior: GlitchPrior, label: str, fits: Sequence[Parameters]) -> "GlitchComponent":
        component = cls(prior, label, fits)
        if not fits:
            return component
        quantile = prior.marginals["phase"].cdf(component._wrap_phase(fits[0]["phase"].double().numpy()[None]))
        return replace(component, phase_offset=float(quantile[0]) - 0.5)

    @property
    def size(self) -> int:
        return len(self.prior.marginals)

    @property
    def window(self) -> tuple[float, float]:
        """The prior's range of times, in seconds from the trigger."""
        return get_support(self.prior.marginals["time"])

    def _wrap_phase(self, phase: Array) -> Array:
        lower_bound = get_support(self.prior.marginals["phase"])[0]
        return lower_bound + (phase - lower_bound) % TAU

    def decode(self, x: Array) -> Parameters:
        """Physical parameters from latent coordinates of shape (n, size)."""
        glitch = {}
        for (name, marginal), u in zip(self.prior.marginals.items(), map_to_unit_cube(x).T, strict=True):
            glitch[name] = torch.from_numpy(marginal.rescale((u + self.phase_offset) % 1 if name == "phase" else u))
        return glitch

    def encode(self, glitch: Parameters) -> Array:
        """The inverse of `decode`."""
        columns = []
        for name, marginal in self.prior.marginals.items():
            values = glitch[name].double().numpy().reshape(-1)
            if name == "phase":
                columns.append((marginal.cdf(self._wrap_phase(values)) - self.phase_offset) % 1)
            else:
                columns.append(marginal.cdf(values))
        return map_from_unit_cube(np.column_stack(columns))

    def build_laplace_approximation(self, frequencies: Tensor, whitening_filter: Tensor) -> StudentTMixture:
        """A mixture of the prior and a Laplace approximation at each fit, weighted by its approximate evidence."""
        components, log_evidences = [StudentTMixture.build_standard(self.size)], []
        for fit in self.fits:
            margin = min(0.1 / max(float(fit["snr"]), 1), 0.02)  # moves a fit outside the prior to just inside it
            mean = ndtri(map_to_unit_cube(self.encode(fit)).clip(margin, 1 - margin))
            displaced = self.decode(mean + _DIFFERENCE_STEP * np.eye(self.size + 1, self.size, -1))
            strain = self.prior.model.compute_whitened(displaced, frequencies, whitening_filter)
            jacobian = (strain[1:] - strain[0]) / _DIFFERENCE_STEP
            covariance = np.linalg.inv((jacobian @ jacobian.mH).real.numpy() + np.eye(self.size))
            components.append(StudentTMixture(np.ones(1), mean, 1.1 * np.linalg.cholesky(covariance)[None]))
            log_evidences.append(float(fit["snr"]) ** 2 / 2 + np.linalg.slogdet(covariance)[1] / 2)
        if not self.fits:
            return components[0]
        weight = np.exp(np.array(log_evidences) - max(log_evidences)) + 0.05
        prior_fraction = 0.02 if max(log_evidences) > 5 else 0.3
        fractions = [prior_fraction, *((1 - prior_fraction) * weight / weight.sum())]
        return StudentTMixture.from_mixtures(components, fractions)


def fit_glitch_model(
    prior: GlitchPrior, time: float, frequencies: Tensor, data: Tensor, whitening_filter: Tensor
) -> Parameters:
    """A maximum-likelihood glitch of any model near `time`: Nelder-Mead from the best of 128 shapes from the prior."""
    names = list(prior.model.shape_ranges)

    def maximise_amplitude(x: Array) -> Parameters:
        """`x` has the shape's latent coordinates, then the offset from `time` in ms."""
        glitch = {name: prior.marginals[name].rescale(u) for name, u in zip(names, map_to_unit_cube(x).T, strict=False)}
        glitch |= {"time": time + x[:, -1] / 1000, "snr": np.ones(len(x)), "phase": np.zeros(len(x))}
        values = {name: torch.from_numpy(value) for name, value in glitch.items()}
        amplitude = compute_inner_product(data, prior.model.compute_whitened(values, frequencies, whitening_filter))
        return values | {"snr": amplitude.abs(), "phase": amplitude.angle()}

    def compute_loss(x: Array) -> float:
        return -float(maximise_amplitude(x[None])["snr"] ** 2)

    shapes = np.pad(map_from_unit_cube(qmc.Sobol(len(names), rng=0).random_base2(7)), ((0, 0), (0, 1)))
    start = shapes[int(maximise_amplitude(shapes)["snr"].argmax())]
    options = {"initial_simplex": start + 0.3 * np.eye(len(start) + 1, len(start)), "xatol": np.inf, "fatol": 1e-3}
    optimum = minimize(compute_loss, start, method="Nelder-Mead", options=options).x
    return index_parameters(maximise_amplitude(optimum[None]), 0)
