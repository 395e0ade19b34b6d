"""Batched injections into whitened noise: one signal per event, and at most one glitch per detector."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from chirpsift.simulator.data.grid import STRAIN_UNIT, Observation
from chirpsift.simulator.glitches import AntiGlitch, GlitchModel
from chirpsift.simulator.numerics import compute_power, index_parameters
from chirpsift.simulator.waveforms import WaveformGenerator, project_onto_detectors
from chirpsift.types import Parameters

WAVEFORM_INDEPENDENT_PARAMETERS = ("ra", "dec", "psi", "time")


def share_waveforms(source: Parameters, waveform_uses: int) -> Parameters:
    """Give each run of `waveform_uses` events the waveform and the distance of its first.

    Each event remains a draw from the prior, since the other parameters are independent of these.
    """
    first = torch.arange(len(source["time"])) // waveform_uses * waveform_uses
    return {name: value if name in WAVEFORM_INDEPENDENT_PARAMETERS else value[first] for name, value in source.items()}


@dataclass(frozen=True)
class EventBatch:
    """The true parameters of a batch of events."""

    source: Parameters  # each of shape (events,)
    glitch: Parameters  # each of shape (events, detectors)
    glitch_model: GlitchModel = AntiGlitch()  # noqa: RUF009 - stateless
    waveform_uses: int = 1  # consecutive events that differ only in WAVEFORM_INDEPENDENT_PARAMETERS
    waveform: WaveformGenerator = field(default_factory=WaveformGenerator)

    def compute_signal(self, background: Observation, sidereal_time: float = 0.0) -> Tensor:
        """The whitened signals, with the grid, shape and dtype of `background.data`."""
        frequencies, distinct = (
            background.grid.frequencies,
            index_parameters(self.source, slice(None, None, self.waveform_uses)),
        )
        polarisations = (self.waveform.compute_polarisations(distinct, frequencies) * (1 / STRAIN_UNIT)).to(
            background.data
        )
        polarisations = polarisations[torch.arange(len(self.source["time"])) // self.waveform_uses]
        signal = project_onto_detectors(polarisations, self.source, frequencies, sidereal_time, background.detectors)
        return signal * background.whitening_filter

    def inject(self, background: Observation, sidereal_time: float = 0.0) -> tuple[Observation, Tensor]:
        """`background` plus the signals and glitches, and the signals' optimal SNRs, shape (events, detectors)."""
        signal = self.compute_signal(background, sidereal_time)
        frequencies = background.grid.frequencies
        glitch = self.glitch_model.compute_whitened(self.glitch, frequencies, background.whitening_filter)
        observation = replace(background, data=background.data + signal + glitch)
        return observation, torch.sqrt(compute_power(signal).sum(-1))
