"""Whether the orbital phase is marginalised analytically, marginalised on a grid of harmonics, or sampled."""

import cmath
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chirpsift.errors import InputError
from chirpsift.infer.exact.likelihood_setup import TEST_WAVEFORM_TIME_FRACTION
from chirpsift.infer.likelihood.harmonics import compute_phase_factors, split_into_harmonics
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.sampling.deadline import allocate_time, compute_rows_until
from chirpsift.simulator.numerics import index_parameters

_TEST_WAVEFORM_COUNT = 11
# Relative errors. IMRPhenomXPHM amplifies rounding in the spins to over 1e-5 for one waveform in fifteen.
_MAX_MEDIAN_ERROR, _MAX_ERROR = 1e-5, 3e-3


def select_phase_marginalisation(problem: InferenceProblem, deadline: float = math.inf) -> Parameterisation:
    """Marginalise the phase if its prior is uniform and it only rotates the waveform, or each harmonic.

    The test predicts the waveforms of prior draws at phase 1 from those at phase 0.
    """
    sampled_phase = replace(problem.parameterisation, phase_multiplier=0, harmonics={})
    problem, approximant = replace(problem, parameterisation=sampled_phase), problem.waveform.approximant
    points = sampled_phase.latent_prior.sample(20000, np.random.default_rng(0))
    source = sampled_phase.decode_allowed_sources(points, _TEST_WAVEFORM_COUNT)
    has_in_plane_spin = any((source[f"a_{i}"] * source[f"tilt_{i}"].sin() > 1e-9).any() for i in (1, 2))
    if has_in_plane_spin and not problem.waveform.supports_precession:
        raise InputError(
            f"approximant={approximant} needs aligned spins, but the prior has in-plane spins. "
            "Set --prior to a file with chi_1 and chi_2."
        )
    frequencies = problem.grid.frequencies[:: len(problem.grid.frequencies) // 50]
    sources = [source | {"phase": 0 * source["phase"] + phase} for phase in (0, 1)]

    def generate_pairs(rows: slice) -> Tensor:
        batches = [index_parameters(phase_source, rows) for phase_source in sources]
        return torch.stack([problem.compute_polarisations(batch, frequencies) for batch in batches], 1)

    test_deadline = allocate_time(deadline, TEST_WAVEFORM_TIME_FRACTION)
    strain_0, strain_1 = compute_rows_until(generate_pairs, len(source["phase"]), test_deadline).unbind(1)
    is_valid = (strain_0 + strain_1).isfinite().all(-1).all(-1)
    if not is_valid.any():
        raise InputError(
            f"LALSimulation failed for all {len(is_valid)} test waveforms of approximant={approximant}. "
            "Check --prior, --fmin and --fmax."
        )
    if sampled_phase.binary.extrinsic.phase is not None:
        return sampled_phase

    def is_accurate(predicted: Tensor) -> bool:
        norms = strain_0[is_valid].flatten(1).norm(dim=1).clamp(min=1e-30)
        errors = (strain_1 - predicted)[is_valid].flatten(1).norm(dim=1) / norms
        return bool(errors.median() < _MAX_MEDIAN_ERROR and errors.max() < _MAX_ERROR)

    for multiplier in (2, -2):
        if is_accurate(strain_0 * cmath.exp(1j * multiplier)):
            return replace(sampled_phase, phase_multiplier=multiplier)
    if "PhenomX" in approximant:
        candidate = replace(sampled_phase, harmonics=split_into_harmonics(problem.waveform))
        source_0 = index_parameters(sources[0], slice(len(strain_0)))
        harmonics = replace(problem, parameterisation=candidate).compute_harmonics(source_0, frequencies)
        factors = compute_phase_factors(candidate.harmonics, sources[1]["phase"][0])
        if is_accurate(harmonics.unflatten(1, (-1, 2)).movedim(1, -1) @ factors):
            return candidate
    return sampled_phase
