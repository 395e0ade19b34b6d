"""Features of a sample's masses and spins, from the summary's profile likelihood and binned residual."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.profile_likelihood import BIN_EDGES, SPIN_PRIOR_WIDTH, compute_bin_frequencies
from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.network.complex_pairs import Complex
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.event_fields import Event, EventMatrix
from chirpsift.simulator.priors.coordinates import compute_model_precession, estimate_peak_frequency
from chirpsift.simulator.splines import compute_spline_matrix

SUBDIVISION_COUNT = 3  # spline subdivisions of each cell of the profile likelihood's grid


@cache
def _get_refinement_matrix(size: int, device: torch.device) -> Tensor:
    points = np.linspace(0, size - 1, SUBDIVISION_COUNT * (size - 1) + 1)
    matrix = compute_spline_matrix(np.arange(size, dtype=float), points, is_natural=False).T
    return torch.from_numpy(matrix).float().to(device)


def tabulate_events(summary: DataSummary, domain: FlowDomain) -> EventMatrix:
    """The summary's fields, and its profile likelihood on a finer grid and marginalised over the spin."""
    rows, columns = (_get_refinement_matrix(size, summary.ridge.device) for size in summary.ridge.shape[-2:])
    profile, spin_grid = rows @ (summary.ridge @ columns.T), summary.ridge_spin @ rows.T
    offsets = torch.linspace(-domain.max_spin_offset, domain.max_spin_offset, len(columns), device=columns.device)
    central_spin, ln_error = spin_grid.unbind(1)
    # Events are the innermost axis: the others are too short for SIMD instructions.
    spins = torch.addcmul(central_spin.T.contiguous(), ln_error.T.contiguous().exp(), offsets[:, None, None])
    log_density = profile[:, 0].permute(2, 1, 0).contiguous().sub_((spins / SPIN_PRIOR_WIDTH).square_()).div_(2)
    peak = log_density.amax(0)
    density = log_density.sub_(peak).clamp_(min=-30).exp_()
    total = density.sum(0)
    mean = (density * spins).sum(0) / total
    variance = spins.sub_(mean).square_().mul_(density).sum(0) / total
    log_evidence = total.log() + peak + ln_error.T
    tables = {
        "network_snr": summary.network_snr,
        "profile": profile,  # as `ridge`
        "peak_gain": 2 * peak.amax(0),  # the maximum of the squared SNR in `profile`, with the spin's prior
        "log_evidence": (log_evidence - log_evidence.amax(0)).T,  # by mass ratio, as are the next three
        "spin_mean": mean.T,
        "spin_deviation": (variance + 0.01**2).sqrt().T,
        "spin_grid": spin_grid,  # as `ridge_spin`
        "bin_frequency": compute_bin_frequencies(summary.quantiles),
        "bin_power": BIN_EDGES.diff().to(profile).expand(len(profile), -1),
    }
    return EventMatrix.from_fields(summary.get_tensors() | tables)


def locate_on_grid(fraction: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """The index of the cell at this fraction of a uniform grid, and the position within it. Both are clamped."""
    position = fraction.clamp(0, 1) * (node_count - 1)
    index = position.floor().clamp(max=node_count - 2)
    return index, position - index


class ProfileSlice:
    """An event's profile likelihood, interpolated at a sample's mass ratio."""

    def __init__(self, event: Event, ln_q: Tensor, domain: FlowDomain):
        self.event, self.domain = event, domain
        self.row, self.weight = locate_on_grid(1 - ln_q / domain.min_ln_mass_ratio, len(event.spin_mean))
        self.spin_mean, self.spin_deviation, self.central_spin, self.ln_error = (
            table[self.row].lerp(table[self.row + 1], self.weight)
            for table in (event.spin_mean, event.spin_deviation, *event.spin_grid)
        )

    def _interpolate_column(self, table: int, column: Tensor | int) -> Tensor:
        values = self.event.profile[table]
        return values[self.row][column].lerp(values[self.row + 1][column], self.weight)

    def interpolate_spin(self, spin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared SNR minus its maximum, and the best-fit ln chirp mass minus the template's."""
        position = (spin - self.central_spin) / self.ln_error.exp() / self.domain.max_spin_offset
        column_count = self.event.profile.shape[-1]
        column, weight = locate_on_grid((position + 1) / 2, column_count)
        gain, shift = (
            self._interpolate_column(table, column).lerp(self._interpolate_column(table, column + 1), weight)
            for table in (0, 1)
        )
        span = self._interpolate_column(1, column_count - 1) - self._interpolate_column(1, 0)
        return gain - self.event.peak_gain, shift + (span / 2 * (position - position.clamp(-1, 1))).clamp(-0.3, 0.3)


def compute_precession_sidebands(
    event: Event, chirp_mass: Tensor, q: Tensor, spins: Sequence[Sequence[Tensor]]
) -> list[Complex]:
    """Three complex values, with phases relative to the frequency `estimate_peak_frequency`.

    The first two are the residual's SNR one precession frequency above and below the best-fit waveform. The third is
    such a sideband's overlap with that waveform.
    """
    peak_frequency = estimate_peak_frequency(chirp_mass)

    def compute_bin_terms(index: Tensor) -> list[Tensor]:
        frequencies = peak_frequency, event.bin_frequency[index]
        angle = compute_model_precession(chirp_mass, q, spins, frequencies, event.higher_modes)
        phasor, power = Complex.from_angle(angle), event.bin_power[index]
        residual = Complex(*event.ridge_residual[index]) * power.sqrt()
        terms = residual * phasor, residual * phasor.conj(), phasor * power
        return [part for term in terms for part in (term.real, term.imag)]

    sums = event.sum_terms(len(event.bin_frequency), compute_bin_terms)
    return [Complex(real, imag) for real, imag in zip(sums[::2], sums[1::2], strict=True)]
