"""The subsets of a detector network on which the flow is conditioned.

An anchor is those of the model's detectors that have data, or one other detector in the role of the first:
the intrinsic posterior from a single detector does not depend on where it is. More data narrow a posterior, so an
anchor's posterior covers that of the whole network.
"""

from dataclasses import dataclass, replace

import torch

from chirpsift.infer.compression.roles import ROLE_NAMES, assign_roles
from chirpsift.infer.compression.segment_fit import SegmentFit, fit_segments
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.simulator.data.grid import Observation
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.priors.joint import JointPrior

_MIN_ABSENCE_PROBABILITY = 0.01  # of a fitted glitch, by the flow: above it a fit without that glitch is tried
_MIN_SNR_RATIO = 0.9  # of another detector to the flow's own: above it that detector is also an anchor
_SECURE_SNR = 8.0  # in the flow's own detectors: above it, a transient elsewhere cannot be the only signal
_MIN_SHARE = 0.2  # of an anchor in the proposal, relative to the loudest


@dataclass(frozen=True)
class Anchor:
    detectors: tuple[str, ...]  # in the roles of the flow's leading detectors
    fit: SegmentFit  # to their data alone
    share: float = 1.0  # of the proposal, not normalised
    signal_detectors: tuple[str, ...] = ()  # in which the loudest transient was assumed to be the signal


def list_detector_groups(checkpoint: Checkpoint, fit: SegmentFit) -> dict[tuple[str, ...], float]:
    """The detectors of each possible anchor, with their SNR in the whole network's `fit`."""
    observation = fit.observation
    snr = dict(zip(observation.detectors, fit.summary.snr[0].tolist(), strict=True))
    observing = [name for name, flag in zip(observation.detectors, observation.is_observing[0], strict=True) if flag]
    groups: dict[tuple[str, ...], float] = {}
    if own := [name for name in observing if name in checkpoint.detectors]:
        groups[assign_roles(own)] = sum(snr[name] ** 2 for name in own) ** 0.5
    return groups | {(name,): snr[name] for name in observing if name not in own}


def build_anchors(checkpoint: Checkpoint, fit: SegmentFit, prior: JointPrior, glitches: bool) -> list[Anchor]:
    """The anchors for the whole network's `fit`, each under one or two hypotheses about its glitches."""
    groups = list_detector_groups(checkpoint, fit)
    own_snr = sum(snr for detectors, snr in groups.items() if len(detectors) > 1)
    max_snr = max(*groups.values(), 1e-3)
    with_glitch = {fit.observation.detectors[glitch.detector] for glitch in fit.glitches}
    anchors = []
    for detectors, snr in groups.items():
        may_be_signal = detectors[0] in with_glitch and own_snr < _SECURE_SNR
        if snr >= _MIN_SNR_RATIO * own_snr or may_be_signal:
            anchor_fit = fit
            if fit.observation.detectors != detectors:
                anchor_fit = refit_reference(fit, _select_detectors(fit.observation, detectors), prior, glitches)
            anchor = Anchor(detectors, anchor_fit, max((snr / max_snr) ** 4, _MIN_SHARE))
            anchors += _split_glitch_hypotheses(checkpoint, anchor, prior)
    return anchors


def select_network_fit(fit: SegmentFit, anchors: list[Anchor], prior: JointPrior) -> SegmentFit:
    """The whole network's fit under the likeliest anchor's hypothesis."""
    likeliest = max(anchors, key=lambda anchor: anchor.share)
    if not likeliest.signal_detectors:
        return fit
    if fit.observation.detectors == likeliest.fit.observation.detectors:
        return likeliest.fit
    indices = tuple(map(fit.observation.detectors.index, likeliest.signal_detectors))
    return refit_reference(fit, fit.observation, prior, True, indices)


def _select_detectors(observation: Observation, detectors: tuple[str, ...]) -> Observation:
    if len(detectors) > 1:
        return observation.select_detectors(DetectorNetwork(detectors))
    single, roles = observation.select_detectors(DetectorNetwork(detectors)), assign_roles(ROLE_NAMES[:1])
    return replace(single, detectors=DetectorNetwork(roles[:1])).select_detectors(roles)


def refit_reference(
    fit: SegmentFit, observation: Observation, prior: JointPrior, glitches: bool, signal_indices: tuple[int, ...] = ()
) -> SegmentFit:
    options = glitches, signal_indices, prior.allows_narrowband, bool(fit.summary.higher_modes)
    return fit_segments(fit.bank, [observation], prior.binary.enclosing_prior, *options)[0]


def _split_glitch_hypotheses(checkpoint: Checkpoint, anchor: Anchor, prior: JointPrior) -> list[Anchor]:
    """If a fitted glitch may be absent, a second fit treats it as signal."""
    summary = anchor.fit.summary
    glitch_probability = checkpoint.flow(summary).compute_glitch_probabilities()[0, : summary.present.shape[1]]
    absence_probability = (1 - glitch_probability).cpu() * summary.glitch_subtracted[0]
    if indices := tuple(torch.nonzero(absence_probability > _MIN_ABSENCE_PROBABILITY)[:, 0].tolist()):
        alternative = refit_reference(anchor.fit, anchor.fit.observation, prior, True, indices)
        if alternative.summary.network_snr > summary.network_snr + 0.5:
            share = anchor.share * float(absence_probability.max().clamp(0.2, 0.8))
            signal_detectors = tuple(anchor.detectors[i] for i in indices)
            return [
                replace(anchor, share=anchor.share - share),
                Anchor(anchor.detectors, alternative, share, signal_detectors),
            ]
    return [anchor]
