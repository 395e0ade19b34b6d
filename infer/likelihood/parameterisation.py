"""The map from the sampler's latent points to physical parameters."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from chirpsift.infer.likelihood.glitch_component import GlitchComponent, map_to_unit_cube
from chirpsift.infer.likelihood.harmonics import Harmonics
from chirpsift.infer.sampling.proposals import LatentPrior, Points
from chirpsift.simulator.numerics import TAU, index_parameters
from chirpsift.simulator.priors.joint import BinaryPrior, Uniform
from chirpsift.types import Array, Indices, Parameters

_GPS_STEP = 2.0**-22  # s between float64 GPS times. Rounding a loud glitch's time later would change ln L by 0.1


@dataclass(frozen=True)
class Parameterisation:
    """Block 0 has the binary's coordinates, with the phase last if it is sampled. Block i + 1 has glitch i's.

    Bit i of a state says whether glitch i is present.
    """

    binary: BinaryPrior
    glitch_components: tuple[GlitchComponent, ...]
    phase_multiplier: int = 0  # if not 0, the signal is exp(i phase_multiplier phase) times that at phase 0
    harmonics: Harmonics = field(default_factory=dict)  # if not empty, the signal is their sum

    @property
    def samples_phase(self) -> bool:
        return not (self.phase_multiplier or self.harmonics)

    @cached_property
    def latent_prior(self) -> LatentPrior:
        sizes = [self.binary.size + self.samples_phase, *(component.size for component in self.glitch_components)]
        is_present = self.get_glitch_indicators(np.arange(2 ** len(self.glitch_components)))
        probability = np.array([component.prior.probability for component in self.glitch_components])
        active = np.repeat(np.column_stack([np.ones(len(is_present), bool), is_present]), sizes, 1)
        blocks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        return LatentPrior(np.where(is_present, probability, 1 - probability).prod(1), active, tuple(blocks))

    def get_glitch_indicators(self, state: Indices) -> NDArray[np.bool_]:
        """Whether each glitch is present, (n, glitch components)."""
        return (state[:, None] >> np.arange(len(self.glitch_components))) & 1 == 1

    def decode_source(self, points: Points) -> tuple[Parameters, Array, Array]:
        """As `BinaryPrior.decode`, with a phase, which is 0 if it is marginalised."""
        u = map_to_unit_cube(points.x[:, self.latent_prior.blocks[0]])
        source, log_distance_bounds, log_density = self.binary.decode(u[:, : self.binary.size])
        phase = (self.binary.extrinsic.phase or Uniform(0, TAU)).rescale(u[:, -1]) * self.samples_phase
        return source | {"phase": torch.from_numpy(phase)}, log_distance_bounds, log_density

    def decode_allowed_sources(self, points: Points, max_count: int) -> Parameters:
        """The binaries of the first `max_count` points whose prior density is positive."""
        source, _, log_density = self.decode_source(points)
        return index_parameters(source, torch.from_numpy(np.flatnonzero(np.isfinite(log_density))[:max_count]))

    def decode_glitches(self, points: Points) -> list[Parameters]:
        """Each component's parameters, with an SNR of 0 where it is absent."""
        glitches, is_present = [], self.get_glitch_indicators(points.state)
        for i, component in enumerate(self.glitch_components):
            glitch = component.decode(points.x[:, self.latent_prior.blocks[i + 1]])
            time = (glitch["time"] / _GPS_STEP).round() * _GPS_STEP
            glitches.append(glitch | {"snr": glitch["snr"] * torch.from_numpy(is_present[:, i]), "time": time})
        return glitches
