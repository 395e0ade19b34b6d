"""The bank of aligned-spin templates from which the reference signal is chosen."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from chirpsift.simulator.data.grid import COARSE_GRID, Grid
from chirpsift.simulator.detectors import DetectorNetwork
from chirpsift.simulator.glitches import GLITCH_WINDOW
from chirpsift.types import Float32Array, Indices

BANK_DETECTORS = DetectorNetwork(("H1", "L1"))  # whose PSDs placement assumes
GLITCH_LIKE_CHIRP_MASS = 18.0  # solar masses: above it, a glitch model can absorb most of a signal
_IN_BAND_CHIRP_MASS = 300.0  # solar masses: heavier binaries have almost no power above 20 Hz, and no templates


@dataclass(frozen=True)
class FitDomain:
    """The grid and the windows of a model's reference fit and summary. Times are in seconds from the trigger."""

    grid: Grid = COARSE_GRID
    glitch_window: tuple[float, float] = GLITCH_WINDOW
    search_window: tuple[float, float] = (-0.125, 0.125)  # the merger-time prior plus the delay from the geocentre
    search_rate: float = 400.0  # Hz: the 10 ms light travel time between H1 and L1 is four samples
    max_searched: int = 192  # templates that one search correlates over time


DEFAULT_DOMAIN = FitDomain()


class BankArrays(NamedTuple):
    """The buffers of a TemplateBank, for the kernels."""

    chirp_mass: Float32Array
    mass_ratio: Float32Array
    chi_eff: Float32Array
    amplitude: Float32Array
    phase: Float32Array
    neighbours: Indices
    lag: Float32Array
    searched: Indices
    log_share: Float32Array
    basis: Float32Array
    mixing: Float32Array
    curves: Float32Array


class TemplateBank(nn.Module):
    """Templates on KNOTS, face-on at the reference distance, with the merger at time 0.

    The buffers' names are keys of model files.
    """

    chirp_mass: Tensor  # (templates,), as are the next two
    mass_ratio: Tensor
    chi_eff: Tensor
    amplitude: Tensor  # (templates, knots), in STRAIN_UNIT
    phase: Tensor  # (templates, knots)
    neighbours: Tensor  # (templates, n), indices of the best-matching templates, starting with the template itself
    lag: Tensor  # (templates, n), s: each neighbour's merger-time offset at the maximum match
    searched: Tensor  # (searched,), indices of the matched-filtered templates, by decreasing coverage
    log_share: Tensor  # (searched,), ln of the population fraction that each covers, relative to the largest
    basis: Tensor  # (rank, leading nodes of the domain's grid, 2), complex: an SVD basis of the searched templates
    mixing: Tensor  # (searched, rank, 2), complex: their coefficients in that basis
    curves: Tensor  # (2, mass ratios, spins, nodes): phase and ln amplitude on the grid of `profile_likelihood`

    def __init__(self, tensors: dict[str, Tensor], domain: FitDomain = DEFAULT_DOMAIN):
        super().__init__()
        self.domain = domain
        for name in BankArrays._fields:
            self.register_buffer(name, tensors[name])
        buffers = (tensors[name] for name in BankArrays._fields)
        self.arrays = arrays = BankArrays(
            *(np.ascontiguousarray((t.float() if t.is_floating_point() else t.long()).numpy()) for t in buffers)
        )
        # The kernels do not check their indices.
        indices = np.concatenate([arrays.neighbours.ravel(), arrays.searched])
        shapes_agree = arrays.amplitude.shape == arrays.phase.shape and arrays.neighbours.shape == arrays.lag.shape
        if not (shapes_agree and indices.min() >= 0 and indices.max() < len(arrays.amplitude)):
            raise ValueError("the template bank's shapes or indices are inconsistent")

    def covers_mass_range(self, chirp_mass: tuple[float, float]) -> bool:
        """Whether the templates span the range `chirp_mass`, with a tolerance of 1% at its lower bound."""
        masses = self.arrays.chirp_mass
        return bool(0.99 * masses.min() <= chirp_mass[0] and min(chirp_mass[1], _IN_BAND_CHIRP_MASS) <= masses.max())

    def select_templates(self, chirp_mass: tuple[float, float]) -> Indices:
        """Indices into `searched` of the templates that best cover the range `chirp_mass`, by increasing mass."""
        masses = self.arrays.chirp_mass[self.arrays.searched]
        excess_factor = np.maximum(0.95 * chirp_mass[0] / masses, masses / (1.1 * chirp_mass[1])).clip(min=1)
        count = min(max(int((excess_factor == 1).sum()), 2), self.domain.max_searched)
        selected = excess_factor.argsort(stable=True)[:count]
        return selected[masses[selected].argsort()]
