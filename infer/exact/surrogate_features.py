"""The surrogate's inputs: the combinations of parameters on which the likelihood depends most simply."""

import math

import lal
import numpy as np
import torch

from chirpsift.infer.exact.glitch_search import compute_residual
from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.glitch_component import map_to_unit_cube
from chirpsift.infer.likelihood.glitch_terms import GlitchTerms
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.sampling.proposals import Points
from chirpsift.infer.sampling.surrogate import FeatureFunction
from chirpsift.simulator.binary import (
    compute_chi_eff,
    compute_chi_p,
    compute_phase_coefficients,
    compute_precession_angle,
)
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.priors.coordinates import estimate_peak_frequency
from chirpsift.simulator.waveforms import compute_euler_angles
from chirpsift.types import Array

_EULER_ANGLE_FREQUENCIES = torch.tensor([20.0, 28, 40, 56, 80, 120, 180])  # Hz


def build_feature_function(
    likelihood: JointLikelihood, samples: list[JointSamples], rng: np.random.Generator
) -> FeatureFunction:
    """The baseline is the binary's log prior density, plus each glitch's log-likelihood on `compute_residual`."""
    problem, parameterisation, terms = likelihood.problem, likelihood.parameterisation, []
    if parameterisation.glitch_components:
        residual, time_step = compute_residual(likelihood, samples, rng), likelihood.extrinsic.tables.time_step
        terms = [
            GlitchTerms(component, likelihood.binning, residual[row], problem.whitening_filter[row], time_step)
            for component, row in zip(parameterisation.glitch_components, problem.glitch_detector_indices, strict=True)
        ]

    def compute_features(points: Points) -> tuple[list[Array], Array]:
        *groups, baseline = _compute_binary_features(parameterisation, points, problem.waveform.reference_frequency)
        for i, glitch in enumerate(parameterisation.decode_glitches(points)):
            u = map_to_unit_cube(points.x[:, parameterisation.latent_prior.blocks[i + 1]])
            groups.append(np.where(glitch["snr"][:, None] > 0, u, np.nan))
            if len(rows := glitch["snr"].nonzero()[:, 0]):
                log_likelihood = terms[i].compute_glitch_only_log_likelihood(index_parameters(glitch, rows))
                baseline[rows.numpy()] += log_likelihood.numpy()
        return groups, baseline

    return compute_features


def _compute_binary_features(
    parameterisation: Parameterisation, points: Points, reference_frequency: float
) -> tuple[Array, Array, Array]:
    """Features of the phase evolution, features of the precession and orientation, and the log prior density."""
    double_source, log_distance_bounds, log_density = parameterisation.decode_source(points)
    source = {name: values.float() for name, values in double_source.items()}
    chirp_mass, q, theta_jn = source["chirp_mass"], source["mass_ratio"], source["theta_jn"]
    aligned, in_plane = ([source[f"a_{i}"] * f(source[f"tilt_{i}"]) for i in (1, 2)] for f in (torch.cos, torch.sin))
    eta, chi_eff, chi_p = q / (1 + q) ** 2, compute_chi_eff(q, *aligned), compute_chi_p(q, *in_plane)
    phasing = [chirp_mass.log(), q.log(), eta, *aligned, chi_eff, *compute_phase_coefficients(q, *aligned)]

    secondary_xy = [q * in_plane[1] * f(source["phi_12"]) for f in (torch.cos, torch.sin)]
    total_in_plane = torch.hypot(in_plane[0] + q * secondary_xy[0], q * secondary_xy[1])
    peak_frequency = estimate_peak_frequency(chirp_mass)
    velocity = (math.pi * lal.MTSUN_SI * chirp_mass * eta**-0.6 * peak_frequency) ** (1 / 3)
    parallel_momentum = q / velocity + aligned[0] + q**2 * aligned[1]
    opening_angles = [torch.atan2(spin, parallel_momentum) for spin in (chi_p, total_in_plane)]
    geometry = [in_plane[0], q * in_plane[1], *secondary_xy, chi_p, total_in_plane, *opening_angles]
    geometry += [theta_jn.cos(), theta_jn.sin()]
    # The orbital axis at the reference frequency, and below, above and at the peak frequency
    frequencies = peak_frequency * torch.tensor([[0.6], [1.7], [1.0]])
    precession_angle = compute_precession_angle(chirp_mass, q, chi_eff, chi_p, reference_frequency, frequencies)
    azimuth = source["phi_jl"] + torch.cat([0 * precession_angle[:1], precession_angle])
    x, y = (f(azimuth) * opening_angles[0].sin() for f in (torch.cos, torch.sin))
    geometry += [*x, *y, x[-1] * theta_jn.sin(), y[-1] * theta_jn.sin(), x[-1] ** 2 - y[-1] ** 2, x[-1] * y[-1]]
    if parameterisation.harmonics:  # IMRPhenomXPHM's Euler angles vary rapidly at nearly equal masses
        alpha, gamma, cos_beta = (
            compute_euler_angles(double_source, _EULER_ANGLE_FREQUENCIES, reference_frequency).float().movedim(0, -1)
        )
        x, y = (f(alpha) * (1 - cos_beta.square()).clamp(min=0).sqrt() for f in (torch.cos, torch.sin))
        geometry += [*x, *y, *(x * theta_jn.sin() + cos_beta * theta_jn.cos())]
        phasing += [*(alpha + gamma).diff(dim=0)]
    geometry.append(torch.from_numpy(log_distance_bounds[:, 1]).float())
    if parameterisation.samples_phase:
        geometry += [f(m * source["phase"]) for f in (torch.cos, torch.sin) for m in (1, 2)]
    groups = [torch.stack(group).nan_to_num(0, 0, 0).double().numpy().T for group in (phasing, geometry)]
    return groups[0], groups[1], log_density
