"""The grids and windows that define a model's coordinates and features."""

from dataclasses import dataclass
from typing import ClassVar

from chirpsift.infer.compression.profile_likelihood import LN_MASS_RATIOS, SPIN_OFFSETS
from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.simulator.priors.source import MERGER_WINDOW


@dataclass(frozen=True)
class FlowDomain:
    """Kernels are compiled for one domain. A grid is uniform, and has as many nodes as the summary's field."""

    detectors: ClassVar[DetectorNetwork] = ROLE_NAMES
    merger_window: tuple[float, float] = (-MERGER_WINDOW, MERGER_WINDOW)  # s from the trigger, as is the next
    glitch_window: tuple[float, float] = GLITCH_WINDOW
    min_ln_mass_ratio: float = float(LN_MASS_RATIOS[0])  # the grid of `DataSummary.ridge` ends at 0
    max_spin_offset: float = float(SPIN_OFFSETS[-1])  # standard deviations: that grid is symmetric about 0

    @property
    def indicator_names(self) -> tuple[str, ...]:
        """The names of the binary coordinates that are 1 if a detector has a glitch."""
        return tuple(f"{detector}_glitch" for detector in self.detectors)
