"""A glitch's terms in the log-likelihood: <d|g> - <g|g> / 2, and its overlap <g|h> with the signal over time."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chirpsift.infer.likelihood.glitch_component import GlitchComponent
from chirpsift.infer.likelihood.relative_binning import RelativeBinningGrid
from chirpsift.jit import compile_with_cache
from chirpsift.simulator.glitches.base import find_analysed
from chirpsift.simulator.numerics import TAU, compute_phasor, index_parameters, multiply_by_real_matrix
from chirpsift.types import Parameters

_MAX_CHUNK_VALUES = 2**18  # glitches times nodes in one array
_MAX_OUT_OF_BAND = 100.0  # of a glitch's peak within its detector's band: larger values would ring into that band


class GlitchTerms:
    """A glitch is a spline on the nodes times exp(-2 pi i f t), where t is its time rounded to `time_step`."""

    def __init__(
        self,
        component: GlitchComponent,
        binning: RelativeBinningGrid,
        data: Tensor,
        whitening_filter: Tensor,
        time_step: float,
    ):
        self.model, self.frequencies, self.time_step = component.prior.model, binning.frequencies, time_step
        self.first_index = math.floor(component.window[0] / time_step)
        self.last_index = math.ceil(component.window[1] / time_step)
        self.in_band = find_analysed(whitening_filter)[binning.node_indices]
        self.gram = binning.compute_gram_matrix(whitening_filter.square())
        times = time_step * torch.arange(self.first_index, self.last_index + 1).double()
        self.correlations = binning.compute_correlations(data * whitening_filter, times).T

    def evaluate_on_nodes(self, glitch: Parameters) -> tuple[Tensor, Tensor]:
        """The spline's values, (n, nodes), and t / `time_step`, (n,)."""
        time_index = (glitch["time"] / self.time_step).round()
        shifted = glitch | {"time": glitch["time"] - time_index * self.time_step}
        spectrum = self.model.compute_spectrum(glitch, self.frequencies, self.in_band).clamp_(max=_MAX_OUT_OF_BAND)
        values = spectrum * self.model.compute_carrier(shifted, self.frequencies)
        norm = (multiply_by_real_matrix(values, self.gram) * values.conj()).real.sum(-1).clamp(min=1e-200).sqrt()
        return values * (glitch["snr"] / norm)[:, None], time_index.long()

    def compute_log_likelihood(self, glitch: Parameters, values: Tensor, time_index: Tensor) -> Tensor:
        """<d|g> - <g|g> / 2, from the output of `evaluate_on_nodes`."""
        match = (self.correlations[time_index - self.first_index] * values.conj()).real.sum(-1)
        return match - glitch["snr"] ** 2 / 2

    def compute_glitch_only_log_likelihood(self, glitch: Parameters) -> Tensor:
        """<d|g> - <g|g> / 2 for any number of glitches, in bounded memory."""
        chunk_rows = torch.arange(len(glitch["snr"])).split(_MAX_CHUNK_VALUES // len(self.frequencies))
        chunks = (index_parameters(glitch, rows) for rows in chunk_rows)
        return torch.cat([self.compute_log_likelihood(chunk, *self.evaluate_on_nodes(chunk)) for chunk in chunks])


class GlitchSignalOverlap:
    """<g|h> as a function of the signal's arrival time, in the representation of the likelihood's SNR series."""

    def __init__(
        self, terms: GlitchTerms, binning: RelativeBinningGrid, kernel: Tensor, time_indices: range, carrier: float
    ):
        """`kernel` multiplies the glitch and the template at each frequency. `time_indices` are the series' times."""
        self.terms, self.carrier, self.time_count = terms, carrier, len(time_indices)
        lag_indices = torch.arange(time_indices.start - terms.last_index, time_indices.stop - terms.first_index)
        correlations = binning.compute_correlations(kernel, lag_indices.double() * terms.time_step, carrier)
        self.correlations = torch.view_as_real(correlations).mT.float().contiguous()

    def _demodulate_values(self, values: Tensor, time_index: Tensor) -> Tensor:
        phasor = compute_phasor(-TAU * self.carrier * self.terms.time_step * time_index.double())
        return (values * phasor[:, None]).to(torch.cfloat)

    def build_node_table(self, values: Tensor, time_index: Tensor) -> Tensor:
        """For one glitch, the matrix (nodes, times) that maps a template's conjugate node values to <g|h>."""
        first_lag = self.terms.last_index - int(time_index)
        real, imaginary = self.correlations[..., first_lag:][..., : self.time_count].unbind(1)
        return self._demodulate_values(values, time_index).T * torch.complex(real, imaginary)

    def compute_node_terms(self, values: Tensor, time_index: Tensor, series_index: Tensor) -> Tensor:
        """For each glitch, the column `series_index` of its `build_node_table`, (glitches, nodes)."""
        real, imaginary = self.correlations[..., self.terms.last_index - time_index + series_index].unbind(1)
        return self._demodulate_values(values, time_index) * torch.complex(real, imaginary).T

    def subtract_from_series(
        self, series: Tensor, rows: Tensor, templates: Tensor, values: Tensor, time_index: Tensor
    ) -> None:
        """Subtract <g|h> in place from `rows` of one detector's `series`, (samples, 2, times)."""
        products = self._demodulate_values(values, time_index)[:, None] * templates[rows].conj()
        first_lags = self.terms.last_index - time_index
        real_series = torch.view_as_real(series).numpy()
        _subtract_overlaps(real_series, rows.numpy(), products.numpy(), self.correlations.numpy(), first_lags.numpy())


@compile_with_cache(fastmath=True)
def _subtract_overlaps(
    series: NDArray[np.float32],
    rows: NDArray[np.int64],
    products: NDArray[np.complex64],
    correlations: NDArray[np.float32],
    first_lags: NDArray[np.int64],
) -> None:
    """series[rows[i]] -= products[i] @ correlations[:, first_lags[i]:], in real arithmetic.

    `series` is (samples, 2, times, real and imaginary), `products` is (rows, 2, nodes), and `correlations` is
    (nodes, real and imaginary, lags).
    """
    time_count = series.shape[2]
    for i, row in enumerate(rows):
        total = np.zeros((4, time_count), np.float32)
        plus_real, plus_imag, cross_real, cross_imag = total[0], total[1], total[2], total[3]
        for node in range(len(correlations)):
            plus, cross = products[i, 0, node], products[i, 1, node]
            real = correlations[node, 0, first_lags[i] : first_lags[i] + time_count]
            imag = correlations[node, 1, first_lags[i] : first_lags[i] + time_count]
            for j in range(time_count):
                plus_real[j] += plus.real * real[j] - plus.imag * imag[j]
                plus_imag[j] += plus.real * imag[j] + plus.imag * real[j]
            for j in range(time_count):
                cross_real[j] += cross.real * real[j] - cross.imag * imag[j]
                cross_imag[j] += cross.real * imag[j] + cross.imag * real[j]
        for k in range(4):
            for j in range(time_count):
                series[row, k // 2, j, k % 2] -= total[k, j]
