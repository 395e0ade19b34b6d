"""Relative binning: coarse frequency nodes, and exact inner products of data with cubic splines through them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline
from scipy.sparse import csr_array
from scipy.sparse.linalg import splu
from torch import Tensor

from chirpsift.simulator.numerics import TAU, compute_phasor, compute_power

_BLOCK_SIZE = 128  # consecutive frequencies that share one table of phasors over time
_MAX_CHUNK_VALUES = 2**22  # basis blocks times time samples in one array: 64 MB


@dataclass(frozen=True)
class RelativeBinningGrid:
    full_frequencies: Tensor  # Hz, equally spaced
    node_indices: Tensor  # into `full_frequencies`: increasing, and including both ends

    @property
    def frequencies(self) -> Tensor:
        """Of the nodes."""
        return self.full_frequencies[self.node_indices]

    @cached_property
    def _basis(self) -> csr_array:
        """The B-splines at full resolution, (frequencies, nodes)."""
        knots = make_interp_spline(self.frequencies.numpy(), np.zeros(len(self.node_indices))).t
        return BSpline.design_matrix(self.full_frequencies.numpy(), knots, 3)

    @cached_property
    def _basis_blocks(self) -> tuple[Tensor, Tensor, Tensor]:
        """The non-zero blocks of the basis: each one's block index, B-spline index and _BLOCK_SIZE values."""
        basis, node_count = self._basis.tocoo(), len(self.node_indices)
        keys, rows = np.unique(basis.row // _BLOCK_SIZE * node_count + basis.col, return_inverse=True)
        values = np.zeros((len(keys), _BLOCK_SIZE))
        values[rows, basis.row % _BLOCK_SIZE] = basis.data
        return torch.from_numpy(keys // node_count), torch.from_numpy(keys % node_count), torch.from_numpy(values)

    def _convert_to_nodes(self, functional: np.ndarray) -> np.ndarray:
        """Convert a linear functional of B-spline coefficients, on axis 0, to one of node values."""
        solver = splu(self._basis[self.node_indices.numpy()].T.tocsc())
        return np.ascontiguousarray(solver.solve(np.ascontiguousarray(functional).view(float))).view(functional.dtype)

    def interpolate(self, values: Tensor) -> Tensor:
        """From (n, nodes) to (n, frequencies)."""
        coefficients = make_interp_spline(self.frequencies.numpy(), values.numpy().T).c
        return torch.from_numpy(self._basis @ coefficients).T

    def compute_gram_matrix(self, squared_filter: Tensor) -> Tensor:
        """M, (nodes, nodes), such that v* M v is the sum of `squared_filter` * |spline through v|^2."""
        banded = (self._basis.T @ self._basis.multiply(squared_filter.numpy()[:, None])).toarray()
        gram = torch.from_numpy(self._convert_to_nodes(self._convert_to_nodes(banded).T))
        return gram * (gram.abs() > 1e-18 * gram.abs().max())  # smaller entries give slow subnormals in float32

    def compute_correlations(self, series: Tensor, times: Tensor, carrier: float = 0.0) -> Tensor:
        """C, (nodes, times), such that v C is the sum of spline through v * series * exp(2 pi i (f - carrier) t)."""
        block_index, spline_index, values = self._basis_blocks
        padded = torch.nn.functional.pad(series, (0, -len(series) % _BLOCK_SIZE))
        terms = values * padded.view(-1, _BLOCK_SIZE)[block_index]
        spacing, columns = self.full_frequencies[1] - self.full_frequencies[0], []
        for chunk in times.split(max(_MAX_CHUNK_VALUES // len(terms), 1)):
            sums = terms @ compute_phasor(TAU * spacing * torch.arange(_BLOCK_SIZE)[:, None] * chunk)
            sums *= compute_phasor(TAU * (self.full_frequencies[::_BLOCK_SIZE, None] - carrier) * chunk)[block_index]
            columns.append(sums.new_zeros(len(self.node_indices), len(chunk)).index_add_(0, spline_index, sums))
        return torch.from_numpy(self._convert_to_nodes(torch.cat(columns, 1).numpy()))


def choose_nodes(
    frequencies: Tensor, waveforms: Tensor, whitening_filter: Tensor, max_spacing: float, tolerance: float
) -> RelativeBinningGrid:
    """Start with nodes `max_spacing` apart in ln f, and bisect bins until 90% of `waveforms` are interpolated well.

    `waveforms` is (n, frequencies), heterodyned. `tolerance` bounds the SNR of the interpolation error.
    """
    count = max(int((frequencies[-1] / frequencies[0]).log() / max_spacing), 8) + 2
    initial_nodes = torch.from_numpy(np.geomspace(frequencies[0], frequencies[-1], count))
    indices = torch.searchsorted(frequencies, initial_nodes).clamp(max=len(frequencies) - 1)
    while True:
        indices = indices.unique()
        binning = RelativeBinningGrid(frequencies, indices)
        errors = compute_power((binning.interpolate(waveforms[:, indices]) - waveforms) * whitening_filter)
        totals = errors.sum(-1)
        if totals.quantile(0.9) <= tolerance**2:
            return binning
        # Normalised per waveform, so that no single one determines the refinement.
        bin_errors = (errors / totals.clamp(min=tolerance**2)[:, None]).sum(0).cumsum(0)[indices].diff()
        is_bisected = (bin_errors > 0.7 * bin_errors.mean()) & (indices.diff() > 1)
        if not is_bisected.any():
            return binning
        indices = torch.cat([indices, (indices[:-1] + indices[1:])[is_bisected] // 2])
