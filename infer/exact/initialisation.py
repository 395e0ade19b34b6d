"""From an event's reference fit to the sampler's starting point: a problem and an initial proposal."""

import math
from dataclasses import dataclass, replace

import numpy as np

from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.exact.anchors import Anchor, build_anchors, refit_reference, select_network_fit
from chirpsift.infer.exact.coverage import bound_merger_time, may_be_glitch_only
from chirpsift.infer.exact.glitch_search import build_no_signal_proposal
from chirpsift.infer.exact.glitch_selection import GlitchSelection, select_glitches, subtract_estimates
from chirpsift.infer.exact.network_proposal import build_initial_proposal
from chirpsift.infer.exact.prior_search import compute_merger_time_bounds
from chirpsift.infer.exact.problem_setup import build_problem
from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.sampling.proposal_fitting import fit_proposal
from chirpsift.infer.sampling.proposals import Mixture, Points, Proposal
from chirpsift.simulator.data.conditioning import Segment

_NO_SIGNAL_SHARE = 0.25


@dataclass(frozen=True)
class InitialState:
    fit: SegmentFit  # the likeliest reference fit
    problem: InferenceProblem
    proposal: Proposal
    typical_points: Points  # from the expected posterior: the relative-binning nodes must resolve their waveforms
    snr: float  # the signal's expected SNR

    def include_particles(self, particles: JointSamples, rng: np.random.Generator) -> "InitialState":
        """A copy whose proposal is mostly a fit to the equally weighted particles of a prior search."""
        prior = self.problem.parameterisation.latent_prior
        fitted = fit_proposal(prior, particles.points, np.ones(len(particles)), rng)
        return replace(
            self,
            problem=replace(self.problem, merger_time_bounds=compute_merger_time_bounds(particles, self.fit)),
            proposal=Mixture([fitted, self.proposal], [0.8, 0.2]),
            typical_points=particles.points,
            snr=max(self.snr, float(np.median(particles.auxiliary.snr))),
        )

    def include_posterior(self, draws: JointSamples, snr: float, rng: np.random.Generator) -> "InitialState":
        """A copy for another sampling pass, whose nodes are chosen from the posterior in `draws`."""
        fitted = fit_proposal(self.problem.parameterisation.latent_prior, draws.points, draws.weight, rng)
        return replace(
            self,
            proposal=Mixture([fitted, self.proposal], [0.7, 0.3]),
            typical_points=draws.points.take(draws.resample(100, rng)),
            snr=max(self.snr, snr),
        )


def build_initial_state(
    checkpoint: Checkpoint,
    segment: Segment,
    fit: SegmentFit,
    request: AnalysisRequest,
    rng: np.random.Generator,
    deadline: float = math.inf,
    glitches: GlitchSelection | None = None,
) -> InitialState:
    """Without `glitches`, they are selected here."""
    glitches, prior = glitches or select_glitches(segment, fit, request, deadline), request.joint_prior
    if glitches.marginalised:
        cleaned = subtract_estimates(segment, glitches.estimates).whiten(fit.observation.detectors).to_default_band()
        fit = refit_reference(fit, cleaned, prior, True)
    anchors = build_anchors(checkpoint, fit, prior, request.config.glitch)
    fit = select_network_fit(fit, anchors, prior)
    problem = build_problem(
        segment, fit, prior, request.config.waveform, request.calibration, deadline, glitches.marginalised
    )
    if not glitches.marginalised:  # the merger search has only AntiGlitches
        problem = replace(problem, merger_time_bounds=bound_merger_time(segment, fit, request))
    proposal = _build_network_proposal(checkpoint, anchors, fit, problem, rng)
    typical_points = Mixture([proposal, problem.parameterisation.latent_prior], [0.999, 0.001]).sample(500, rng)
    if may_be_glitch_only(fit, prior):
        proposal = Mixture([proposal, build_no_signal_proposal(problem)], [1 - _NO_SIGNAL_SHARE, _NO_SIGNAL_SHARE])
    return InitialState(fit, problem, proposal, typical_points, max(float(fit.summary.network_snr), 7.0))


def _build_network_proposal(
    checkpoint: Checkpoint, anchors: list[Anchor], fit: SegmentFit, problem: InferenceProblem, rng: np.random.Generator
) -> Proposal:
    approximations = problem.build_glitch_approximations()
    components = [
        build_initial_proposal(checkpoint.flow(anchor.fit.summary), anchor.detectors, fit, problem, approximations, rng)
        for anchor in anchors
    ]
    total_share = sum(anchor.share for anchor in anchors)
    return components[0] if len(anchors) == 1 else Mixture(components, [a.share / total_share for a in anchors])
