"""The network's posterior as the sampler's initial proposal."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.compression.transients import TRANSIENT_SNR
from chirpsift.infer.likelihood.glitch_component import GlitchComponent, map_from_unit_cube, map_to_unit_cube
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.network.adaptation import adapt_posterior
from chirpsift.infer.network.coordinates import decode_glitches
from chirpsift.infer.network.flow import GLITCH_STATES, Posterior
from chirpsift.infer.sampling.proposals import FactorisedProposal, Points, Proposal, compute_normal_log_density
from chirpsift.infer.sampling.student_t import StudentTMixture
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.glitches import GLITCH_WINDOW, SNR_RANGE, AntiGlitch
from chirpsift.simulator.numerics import TAU, index_parameters
from chirpsift.simulator.priors.coordinates import decode_intrinsic
from chirpsift.simulator.priors.joint import GlitchPrior, NativePrior
from chirpsift.types import Array, Parameters

_PRIOR_STATE_FRACTION = 0.1  # of the draws take their state from its prior, so that extreme odds are measurable
_GLITCH_OCCAM_FACTOR = 14.0  # nats: the log-likelihood of a faint glitch whose Bayes factor is 1
_ADAPTATION_SIZE = 1500  # resampled points
_FIT_SIZE = 6000  # draws from the network, for a prior in other coordinates
_DEFAULT_GLITCH_PRIOR = GlitchPrior.build_default("", 1)
_LOG_UNIFORM_RANGES = {"snr": SNR_RANGE, **AntiGlitch.shape_ranges}
# The default glitch prior is uniform over this volume in the flow's coordinates.
_GLITCH_VOLUME = math.prod(math.log(b / a) for a, b in _LOG_UNIFORM_RANGES.values()) * TAU * np.ptp(GLITCH_WINDOW)


def build_initial_proposal(
    posterior: Posterior,
    anchor_detectors: tuple[str, ...],
    fit: SegmentFit,
    problem: InferenceProblem,
    approximations: list[StudentTMixture],
    rng: np.random.Generator,
) -> Proposal:
    """`posterior` is given the data of `anchor_detectors`, and `fit` is to those of all detectors.

    `approximations` has each glitch component's Laplace approximation.
    """
    parameterisation = problem.parameterisation
    probability = compute_state_probabilities(posterior, anchor_detectors, fit, parameterisation)
    if isinstance(parameterisation.binary, NativePrior):
        return NetworkProposal(posterior, anchor_detectors, parameterisation, approximations, probability)
    densities = [_fit_binary_block(posterior, problem, rng), *approximations]
    return FactorisedProposal.from_independent_blocks(parameterisation.latent_prior, probability, densities)


def compute_state_probabilities(
    posterior: Posterior, anchor_detectors: tuple[str, ...], fit: SegmentFit, parameterisation: Parameterisation
) -> Array:
    """Each state's proposal probability: the network's posterior, mixed with the prior."""
    prior = parameterisation.latent_prior.probability
    indicators = _compute_network_indicators(parameterisation, anchor_detectors)
    network_state = (indicators[:, None] == GLITCH_STATES.numpy()).all(-1).argmax(-1)
    probability = prior * posterior.state_logits[0].double().exp().cpu().numpy()[network_state].clip(min=1e-30)
    is_present = parameterisation.get_glitch_indicators(np.arange(len(prior)))
    for i, component in enumerate(parameterisation.glitch_components):
        if component.prior.detector not in anchor_detectors:
            probability[is_present[:, i]] *= _estimate_glitch_bayes_factor(component, fit)
    probability /= probability.sum()
    # States without a loud glitch of high posterior probability have negligible weight, and are left out of the prior.
    fits = [component.fits for component in parameterisation.glitch_components]
    is_loud = np.array([bool(ranked) and float(ranked[0]["snr"]) > 12 for ranked in fits], bool)
    restricted = prior * is_present[:, is_loud & (probability @ is_present > 0.95)].all(1)
    return (1 - _PRIOR_STATE_FRACTION) * probability + _PRIOR_STATE_FRACTION * restricted / restricted.sum()


def _estimate_glitch_bayes_factor(component: GlitchComponent, fit: SegmentFit) -> float:
    """For a detector that the network does not see. It is limited, because a fitted glitch may be the signal."""
    snr = max((float(glitch["snr"]) for glitch in component.fits), default=0.0)
    is_fitted = any(fit.observation.detectors[glitch.detector] == component.prior.detector for glitch in fit.glitches)
    max_factor = 4 * (snr / TRANSIENT_SNR) ** 4 if is_fitted else 1.0
    return float(np.clip(math.exp(min(snr**2 / 2 - _GLITCH_OCCAM_FACTOR, 50)), 0.01, max(max_factor, 1)))


@dataclass(frozen=True)
class NetworkProposal:
    """The flow as a density over the latent space of a `NativePrior`, whose coordinates are the flow's.

    Each glitch is a mixture of the flow and its Laplace approximation, which also covers the fainter peaks. The phase,
    if it is sampled, is drawn from its prior.
    """

    posterior: Posterior
    anchor_detectors: tuple[str, ...]  # in the roles of the flow's detectors
    parameterisation: Parameterisation
    approximations: list[StudentTMixture]
    probability: Array  # of each state

    @property
    def _binary(self) -> NativePrior:
        assert isinstance(self.parameterisation.binary, NativePrior)
        return self.parameterisation.binary

    @property
    def _detectors(self) -> DetectorNetwork:
        return self.posterior.flow.detectors

    @property
    def _last_coordinate(self) -> str:
        """The flow is autoregressive, and is evaluated only up to this coordinate."""
        return f"{self._detectors[-1]}_phase" if self.parameterisation.glitch_components else "phi_jl"

    def _find_flow_index(self, component: GlitchComponent) -> int | None:
        """The index of the flow's detector whose glitch is `component`, if it has the prior of the training."""
        prior = component.prior
        is_default = isinstance(prior.model, AntiGlitch) and prior.marginals == _DEFAULT_GLITCH_PRIOR.marginals
        is_sampled = is_default and _has_network_indicator(component, self.anchor_detectors)
        return self.anchor_detectors.index(prior.detector) if is_sampled else None

    def _get_laplace_fraction(self, flow_index: int | None) -> float:
        if flow_index is None:
            return 1.0
        return 0.05 if self.posterior.summary.glitch_subtracted[0, flow_index] else 0.6

    def sample(self, count: int, rng: np.random.Generator) -> Points:
        prior = self.parameterisation.latent_prior
        state = rng.choice(len(self.probability), count, p=self.probability)
        x = rng.standard_normal((count, prior.dimensions))
        indicators = torch.from_numpy(
            _compute_network_indicators(self.parameterisation, self.anchor_detectors)[state, None]
        )
        generator = _create_generator(rng, self.posterior)
        coordinates = self.posterior.sample_coordinates([count], generator, self._last_coordinate, indicators)
        coordinates = {name: value[:, 0].double().cpu() for name, value in coordinates.items()}
        x[:, : self._binary.size] = map_from_unit_cube(self._binary.map_to_unit_cube(coordinates))
        for i, component in enumerate(self.parameterisation.glitch_components):
            block, flow_index = prior.blocks[i + 1], self._find_flow_index(component)
            x[:, block] = self.approximations[i].sample(count, rng)
            if len(rows := np.flatnonzero(rng.random(count) >= self._get_laplace_fraction(flow_index))):
                glitches = decode_glitches(coordinates, self._detectors)
                glitch = index_parameters(glitches, (rows, flow_index))
                x[np.ix_(rows, block)] = component.encode(glitch | {"snr": glitch["snr"].clamp(min=1e-9)})
        return Points(state, x)

    def log_prob(self, points: Points) -> Array:
        blocks, binary = self.parameterisation.latent_prior.blocks, self._binary
        terms = self.posterior.compute_log_prob_terms(self._compute_flow_coordinates(points), self._last_coordinate)
        log_terms = {name: value[:, 0].double().cpu().numpy() for name, value in terms.items()}
        # The Jacobian of each block is its standard normal density times its volume in the flow's coordinates.
        log_normal = [compute_normal_log_density(points.x[:, block]).sum(1) for block in blocks]
        with np.errstate(divide="ignore"):
            log_prob = np.log(self.probability)[points.state] + log_normal[0]
        log_prob += sum(log_terms[name] for name in binary.ranges) + np.log(binary.high - binary.low).sum()
        is_present = self.parameterisation.get_glitch_indicators(points.state)
        for i, component in enumerate(self.parameterisation.glitch_components):
            flow_index = self._find_flow_index(component)
            fraction = self._get_laplace_fraction(flow_index)
            log_glitch = math.log(fraction) + self.approximations[i].log_prob(points.x[:, blocks[i + 1]])
            if flow_index is not None:
                prefix = self._detectors[flow_index]
                log_flow = sum(value for name, value in log_terms.items() if name.startswith(prefix))
                log_flow += math.log((1 - fraction) * _GLITCH_VOLUME) + log_normal[i + 1]
                log_glitch = np.logaddexp(log_glitch, log_flow)
            log_prob += np.where(is_present[:, i], log_glitch, 0)
        return log_prob

    def adapt_to_points(self, points: Points, weight: Array, rng: np.random.Generator) -> "NetworkProposal":
        """A copy whose conditioners and state probabilities are fine-tuned on the weighted points."""
        resampled_rows = rng.choice(len(weight), _ADAPTATION_SIZE, p=weight / weight.sum())
        rows, counts = np.unique(resampled_rows, return_counts=True)
        coordinates = self._compute_flow_coordinates(points.take(rows))
        frequency = torch.from_numpy(counts / counts.sum()).to(self.posterior.embedding)
        state_weight = np.bincount(points.state, weight, len(self.probability)) / weight.sum()
        posterior = adapt_posterior(self.posterior, coordinates, frequency, self._last_coordinate)
        return replace(self, posterior=posterior, probability=(state_weight + self.probability) / 2)

    def _compute_flow_coordinates(self, points: Points) -> Parameters:
        """Each of shape (points, 1). Those of a glitch that the flow does not sample are 0."""
        coordinates = self._binary.map_to_coordinates(map_to_unit_cube(points.x[:, : self._binary.size]))
        indicators = _compute_network_indicators(self.parameterisation, self.anchor_detectors)[points.state]
        glitch_names = ("time", "phase", *(f"ln_{name}" for name in _LOG_UNIFORM_RANGES))
        for detector, indicator in zip(self._detectors, indicators.T, strict=True):
            coordinates[f"{detector}_glitch"] = torch.from_numpy(indicator)
            coordinates |= {f"{detector}_{name}": torch.zeros(len(indicator)) for name in glitch_names}
        for i, component in enumerate(self.parameterisation.glitch_components):
            if (flow_index := self._find_flow_index(component)) is not None:
                detector, block = self._detectors[flow_index], self.parameterisation.latent_prior.blocks[i + 1]
                glitch = component.decode(points.x[:, block])
                coordinates |= {f"{detector}_{name}": glitch[name] for name in ("time", "phase")}
                coordinates |= {f"{detector}_ln_{name}": glitch[name].log() for name in _LOG_UNIFORM_RANGES}
        return {name: value.to(self.posterior.embedding)[:, None] for name, value in coordinates.items()}


def _create_generator(rng: np.random.Generator, posterior: Posterior) -> torch.Generator:
    return torch.Generator(posterior.embedding.device).manual_seed(int(rng.integers(2**63)))


def _has_network_indicator(component: GlitchComponent, anchor_detectors: tuple[str, ...]) -> bool:
    """The network models one glitch per anchor detector, and not the extra ones outside the window."""
    return component.label in [f"{detector}_glitch" for detector in anchor_detectors]


def _compute_network_indicators(parameterisation: Parameterisation, anchor_detectors: tuple[str, ...]) -> Array:
    """The network's glitch indicators in each state, (states, the flow's detectors)."""
    is_present = parameterisation.get_glitch_indicators(np.arange(len(parameterisation.latent_prior.probability)))
    indicators = np.zeros((len(is_present), GLITCH_STATES.shape[1]))
    for i, component in enumerate(parameterisation.glitch_components):
        if _has_network_indicator(component, anchor_detectors):
            indicators[:, anchor_detectors.index(component.prior.detector)] = is_present[:, i]
    return indicators


def _fit_binary_block(posterior: Posterior, problem: InferenceProblem, rng: np.random.Generator) -> StudentTMixture:
    """A fit to the network's draws, in the latent coordinates of a prior other than a `NativePrior`."""
    coordinates = posterior.sample_coordinates([_FIT_SIZE], _create_generator(rng, posterior))
    coordinates = {name: value[:, 0].double().cpu() for name, value in coordinates.items()}
    higher_modes = float(posterior.summary.higher_modes)
    source = decode_intrinsic(coordinates, problem.waveform.reference_frequency, higher_modes)
    source["luminosity_distance"] = coordinates["ln_distance"].exp()
    parameterisation = problem.parameterisation
    u = np.nan_to_num(parameterisation.binary.encode(source), nan=0.5)
    # Draws outside the prior are scattered just inside it. The axis of a fixed parameter is filled uniformly.
    is_outside = (u <= 0) | (u >= 1)
    uniform = rng.random(u.shape)
    scattered = np.abs(u.clip(0, 1) - 0.1 * rng.random(u.shape))
    u = np.where(is_outside.all(0), uniform, np.where(is_outside, scattered, u))
    phase = rng.standard_normal((len(u), len(parameterisation.latent_prior.blocks[0]) - u.shape[1]))
    return StudentTMixture.fit(np.column_stack([map_from_unit_cube(u), phase]), np.ones(len(u)), 16, rng)
