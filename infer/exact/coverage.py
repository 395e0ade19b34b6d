"""Whether the network's proposal can be assumed to cover the posterior."""

import math

from chirpsift.infer.compression.merger_search import SEARCH_RANGE, has_rival_merger
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.exact.anchors import list_detector_groups
from chirpsift.infer.network.checkpoint import Checkpoint
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.priors.joint import JointPrior, get_support
from chirpsift.simulator.priors.source import MERGER_WINDOW

DOMINANT_SNR = 10.0  # above it, no noise peak competes with a signal
_GLITCH_LIKE_CHIRP_MASS = 110.0
_UNAMBIGUOUS_SNR = 8.0  # in each of two detectors: above it, the signal is not a pair of glitches
# A signal that is significant only with the other detectors may be a minor mode of the anchor's posterior.
_MIN_ANCHOR_SNR, _MIN_OTHER_SNR = 7.0, 4.0


def bound_merger_time(segment: Segment, fit: SegmentFit, request: AnalysisRequest) -> tuple[float, float]:
    """Under a prior on the time that exceeds the flow's window, the part that has the posterior, if that is known."""
    prior, summary = request.joint_prior, fit.summary
    (earliest, latest), time = get_support(prior.binary.extrinsic.time), float(summary.time[0, summary.snr[0].argmax()])
    is_searchable = _exceeds_window(prior) and -SEARCH_RANGE < earliest < time < latest < SEARCH_RANGE
    is_dominant = summary.network_snr > DOMINANT_SNR and abs(time) < MERGER_WINDOW
    if is_searchable and is_dominant and not has_rival_merger(segment, [glitch.detector for glitch in prior.glitches]):
        return time - MERGER_WINDOW, time + MERGER_WINDOW
    return -math.inf, math.inf


def _exceeds_window(prior: JointPrior) -> bool:
    return max(map(abs, get_support(prior.binary.extrinsic.time))) > 1.01 * MERGER_WINDOW


def needs_prior_search(
    checkpoint: Checkpoint, fit: SegmentFit, request: AnalysisRequest, is_time_bounded: bool
) -> bool:
    """Whether the posterior may have a mode outside the masses, times or band that the flow covers."""
    enclosing, summary = request.enclosing_prior, fit.summary
    searched_masses = fit.bank.chirp_mass
    exceeds_bank = not fit.bank.covers_mass_range(enclosing.chirp_mass_range) or enclosing.mass_ratio[0] < 0.049
    is_inside_bank = 1.1 * searched_masses.min() < summary.chirp_mass < 0.8 * searched_masses.max()
    is_dominant = summary.network_snr > DOMINANT_SNR and is_inside_bank
    exceeds_window = _exceeds_window(request.joint_prior) and not is_time_bounded
    has_narrow_band = request.band[0] > 2 * DEFAULT_BAND[0] or request.band[1] < DEFAULT_BAND[1] / 4
    anchor_snr = max(list_detector_groups(checkpoint, fit).values())
    has_faint_anchor = anchor_snr < _MIN_ANCHOR_SNR and summary.network_snr**2 - anchor_snr**2 > _MIN_OTHER_SNR**2
    return bool(exceeds_window or has_narrow_band or has_faint_anchor or (exceeds_bank and not is_dominant))


def may_be_glitch_only(fit: SegmentFit, prior: JointPrior) -> bool:
    """Whether the reference template may be a glitch, under a prior with very heavy binaries.

    They resemble glitches, and the network's odds between the two are not reliable.
    """
    has_heavy_binaries = prior.binary.enclosing_prior.chirp_mass_range[1] > _GLITCH_LIKE_CHIRP_MASS
    is_coincident = (fit.summary.snr >= _UNAMBIGUOUS_SNR).sum() > 1
    return bool(prior.glitches and has_heavy_binaries and not is_coincident)
