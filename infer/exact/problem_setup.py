"""From a segment and its reference fit to an `InferenceProblem`, with the glitch components to sample."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from chirpsift.infer.compression.reference import GLITCH_PENALTY
from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.exact.glitch_search import find_glitch_peaks
from chirpsift.infer.exact.phase_marginalisation import select_phase_marginalisation
from chirpsift.infer.likelihood.glitch_component import GlitchComponent
from chirpsift.infer.likelihood.marginalised_glitch import MarginalisedGlitch
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.glitches import ComplexGlitchModel
from chirpsift.simulator.priors.joint import GlitchPrior, JointPrior
from chirpsift.simulator.waveforms import WaveformGenerator

if TYPE_CHECKING:
    from chirpsift.simulator.calibration import Calibration


def build_problem(
    segment: Segment,
    fit: SegmentFit,
    prior: JointPrior,
    waveform: WaveformGenerator,
    calibration: "Calibration | None" = None,
    deadline: float = math.inf,
    marginalised_glitches: tuple[MarginalisedGlitch, ...] = (),
) -> InferenceProblem:
    """`fit` is to the data less `marginalised_glitches`, and `segment` has the data themselves."""
    observation = segment.whiten(fit.observation.detectors)
    data, rows = observation.data[0], [observation.detectors.index(name) for name in segment.detectors]
    for glitch in marginalised_glitches:
        data[observation.detectors.index(glitch.detector)] -= torch.from_numpy(
            glitch.coefficients @ glitch.expansion.basis
        )
    if len(rows) > 2:  # the sky proposal draws the arrival times in the first two
        rows.sort(key=lambda row: -float(fit.summary.snr[0, row]))
    filled = [glitch.detector for glitch in marginalised_glitches if glitch.fills_window]
    components = tuple(
        _build_glitch_component(fit, glitch)
        for glitch in prior.glitches
        if glitch.detector not in filled and not isinstance(glitch.model, ComplexGlitchModel)
    )
    problem = InferenceProblem(
        gps=segment.gps,
        detectors=DetectorNetwork(observation.detectors[row] for row in rows),
        grid=segment.grid,
        data=data[rows],
        whitening_filter=observation.whitening_filter[0, rows],
        waveform=waveform,
        parameterisation=Parameterisation(prior.binary, components),
        calibration=calibration,
        marginalised_glitches=marginalised_glitches,
    )
    return replace(problem, parameterisation=select_phase_marginalisation(problem, deadline))


def _build_glitch_component(fit: SegmentFit, prior: GlitchPrior) -> GlitchComponent:
    observation, row = fit.observation, fit.observation.detectors.index(prior.detector)
    data, whitening_filter = observation.data[0, row], observation.whitening_filter[0, row]
    fits = find_glitch_peaks(observation.grid, data - fit.signal[row], whitening_filter, prior)
    if observation.detectors != ROLE_NAMES[:2] and fit.summary.snr[0, row] ** 2 > GLITCH_PENALTY / 2:
        # The template's amplitude is free in each detector, so it may have absorbed a glitch that no anchor sees.
        fits += find_glitch_peaks(observation.grid, data, whitening_filter, prior)[:1]
    return GlitchComponent.from_fits(prior, f"{prior.detector}_glitch", fits)
