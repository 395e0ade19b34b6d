"""Maximum-likelihood glitch fits in residual data, on which the glitch proposals are centred."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from chirpsift.infer.compression.reference import GLITCH_PENALTY
from chirpsift.infer.compression.transients import find_transients
from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.glitch_component import GlitchComponent, fit_glitch_model
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.sampling.proposals import FactorisedProposal, Proposal
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.simulator.data.grid import Grid
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.priors.joint import GlitchPrior, get_support
from chirpsift.types import Parameters

_MIN_PEAK_SNR = 3.3  # Gaussian noise often reaches it
_MAX_PEAK_COUNT = 4
_SIGNIFICANT_PEAK_ODDS = 20.0  # multiplies the prior odds of a glitch where the data have a peak
_WINDOW_MARGIN = 0.002  # s


def find_glitch_peaks(grid: Grid, data: Tensor, whitening_filter: Tensor, prior: GlitchPrior) -> list[Parameters]:
    """The loudest glitch fits to one detector's whitened `data`, within the prior's time window."""
    earliest, latest = get_support(prior.marginals["time"])
    window = earliest - _WINDOW_MARGIN, latest + _WINDOW_MARGIN
    batch = data[None, None], whitening_filter[None, None]
    [transients] = find_transients(grid, *batch, window, _MIN_PEAK_SNR, _MAX_PEAK_COUNT, prior.allows_narrowband)
    if isinstance(prior.model, AntiGlitch):
        return [transient.glitch for transient in transients]
    times = [float(transient.glitch["time"]) for transient in transients]
    return [fit_glitch_model(prior, time, grid.frequencies, data, whitening_filter) for time in times]


def build_residual_glitch_proposals(
    likelihood: JointLikelihood, samples: list[JointSamples], rng: np.random.Generator
) -> list[StudentTMixture]:
    """Each glitch component's Laplace approximation at the peaks of `compute_residual`.

    The residual of a poor reference fit can hide a faint glitch from the initial search.
    """
    problem, residual = likelihood.problem, compute_residual(likelihood, samples, rng)
    return _build_approximations(problem, _refit_components(problem, residual))


def build_no_signal_proposal(problem: InferenceProblem) -> Proposal:
    """For the mode in which glitches explain the data: each at the data's own peaks, and the binary from its prior."""
    parameterisation, components = problem.parameterisation, _refit_components(problem, problem.data)
    prior = parameterisation.latent_prior
    is_significant = np.array([any(fit["snr"] ** 2 > GLITCH_PENALTY for fit in c.fits[:1]) for c in components], bool)
    is_present = parameterisation.get_glitch_indicators(np.arange(len(prior.probability)))
    probability = prior.probability * np.where(is_present & is_significant, _SIGNIFICANT_PEAK_ODDS, 1.0).prod(1)
    blocks = [StudentTMixture.build_standard(len(prior.blocks[0])), *_build_approximations(problem, components)]
    return FactorisedProposal.from_independent_blocks(prior, probability / probability.sum(), blocks)


def _refit_components(problem: InferenceProblem, data: Tensor) -> list[GlitchComponent]:
    """The problem's glitch components, with the fits to whitened `data` in place of their own."""
    components = []
    for component, row in zip(problem.parameterisation.glitch_components, problem.glitch_detector_indices, strict=True):
        fits = find_glitch_peaks(problem.grid, data[row], problem.whitening_filter[row], component.prior)
        components.append(replace(component, fits=fits))
    return components


def _build_approximations(problem: InferenceProblem, components: list[GlitchComponent]) -> list[StudentTMixture]:
    parameterisation = replace(problem.parameterisation, glitch_components=tuple(components))
    return replace(problem, parameterisation=parameterisation).build_glitch_approximations()


def compute_residual(likelihood: JointLikelihood, samples: list[JointSamples], rng: np.random.Generator) -> Tensor:
    """The data less the likeliest signal of 100 posterior draws, from the sample with the highest likelihood."""
    draws = max(samples, key=lambda sample: sample.auxiliary.log_likelihood[sample.weight > 0].max())
    rows = draws.resample(100, rng)
    best = draws.take(rows[[np.argmax(draws.auxiliary.log_likelihood[rows])]])
    signal = likelihood.problem.compute_signal(likelihood.decode_source(best.points, best.auxiliary, rng))
    signal = signal[0].nan_to_num()
    return likelihood.problem.data - signal + likelihood.problem.compute_absorbed_signal(signal)
