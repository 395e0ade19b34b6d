"""Sequential Monte Carlo over the whole prior, for posteriors that the network's proposal may not cover.

Its particles only serve to fit a proposal, so an approximate likelihood suffices.
"""

import math
from dataclasses import replace

import numpy as np

from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.exact.coverage import DOMINANT_SNR
from chirpsift.infer.exact.likelihood_setup import build_likelihood
from chirpsift.infer.exact.phase_marginalisation import select_phase_marginalisation
from chirpsift.infer.likelihood.evaluator import BatchCounts, open_evaluator
from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.joint import LOUD_GLITCH_SNR
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.sampling.proposals import FactorisedProposal, Mixture, Proposal
from chirpsift.infer.sampling.smc import run_multistart_smc
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.infer.sampling.target import Target
from chirpsift.progress import Progress
from chirpsift.simulator.waveforms import WaveformGenerator

_BINNING_TOLERANCE = 0.3  # in ln L
_TIME_MARGIN = 0.02  # s


def compute_merger_time_bounds(particles: JointSamples, fit: SegmentFit) -> tuple[float, float]:
    """Bounds on the particles' times and that of a reference fit of comparable SNR. A faint signal is unbounded."""
    times, min_snr = particles.auxiliary.time, particles.auxiliary.snr.min()
    if min_snr < DOMINANT_SNR:
        return -math.inf, math.inf
    margin = _TIME_MARGIN + np.ptp(times) / 2
    if fit.summary.network_snr > 0.7 * min_snr:
        times = np.append(times, fit.summary.time[0].cpu())
    return times.min() - margin, times.max() + margin


def run_prior_smc(
    problem: InferenceProblem,
    proposal: Proposal,
    snr: float,
    worker_count: int,
    rng: np.random.Generator,
    deadline: float,
    progress: Progress,
) -> tuple[JointSamples | None, list[BatchCounts]]:
    """Particles from an approximate posterior, or None at the deadline; and the counts of likelihood evaluations.

    A waveform with harmonics is replaced by the default approximant, which costs a fifth as much.
    """
    if problem.parameterisation.harmonics:
        problem = replace(problem, waveform=WaveformGenerator(reference_frequency=problem.waveform.reference_frequency))
        problem = replace(problem, parameterisation=select_phase_marginalisation(problem, deadline))
    prior, components = problem.parameterisation.latent_prior, problem.parameterisation.glitch_components
    typical_points = Mixture([proposal, prior], [0.6, 0.4]).sample(5000, rng)
    likelihood = build_likelihood(problem, typical_points, snr, _BINNING_TOLERANCE, deadline)
    starts: list[Proposal] = [prior]
    # From the prior, the signal can converge on a loud glitch before the glitch model does, and conversely.
    if loud := [c for c in components if any(fit["snr"] > LOUD_GLITCH_SNR for fit in c.fits)]:
        densities = [StudentTMixture.build_standard(len(prior.blocks[0])), *problem.build_glitch_approximations()]
        fitted = FactorisedProposal.from_independent_blocks(prior, prior.probability, densities)
        is_certain = all(component.prior.probability == 1 for component in loud)
        starts = [fitted] if is_certain else [fitted, prior]
    with open_evaluator(likelihood, snr, worker_count, deadline) as evaluator:
        return run_multistart_smc(Target(prior, evaluator, deadline, progress), starts, rng), evaluator.batches
