"""The term that marginalised glitches add to the log-likelihood: half the squared SNR that they absorb of a signal.

That term depends on the arrival time. The extrinsic integral interpolates it between Gram matrices around each sample's
likeliest time. At other times, and in its proposal, it uses that time's matrix and a scalar function of time. The draw
that it selects is weighted by the ratio of the exact likelihood to the approximation, which leaves no bias.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.nn.functional import max_pool1d

from chirpsift.infer.likelihood.detector_response import QUINTIC_SPLINE, SPLINE_OFFSETS, DetectorResponse
from chirpsift.infer.likelihood.extrinsic import ExtrinsicTables
from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples
from chirpsift.infer.likelihood.marginalised_glitch import MarginalisedGlitch
from chirpsift.infer.likelihood.norm_tables import GRAM_STRIDE, NormTables
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.likelihood.relative_binning import RelativeBinningGrid
from chirpsift.simulator.numerics import compute_power
from chirpsift.types import Array

_TIME_STRIDE = 2 * GRAM_STRIDE  # samples of the SNR series for each value of the absorbed fraction
_GRAM_COUNT = 48  # around the likeliest time: 23 ms on either side
_TEST_WAVEFORM_COUNT = 12
_MAX_OMITTED_SNR_SQUARED = 0.01  # of a test waveform, in the directions that are left out of the tables
_MAX_ABSORBED_FRACTION = 0.995  # in the approximation, so that its Gram matrix stays positive definite


class InnerProducts(NamedTuple):
    series: Tensor  # (samples, detectors, templates, times): spline coefficients of <template|data>
    gram: Tensor  # (samples, detectors, templates, templates)


@dataclass(frozen=True)
class _OverlapTables:
    """<template|u> for the directions u of one detector's projection basis that a signal can overlap."""

    fine: Tensor  # (times, nodes, directions): spline coefficients, as for the SNR series
    values: Tensor  # (nodes, times / GRAM_STRIDE, directions)
    coarse: Tensor  # (nodes, times / _TIME_STRIDE, directions): every second of those
    coefficient_response: Tensor  # (directions, labelled coefficients)

    @classmethod
    def from_glitch(
        cls,
        glitch: MarginalisedGlitch,
        binning: RelativeBinningGrid,
        extrinsic: ExtrinsicTables,
        kernel: Tensor,
        test_signals: Tensor,
    ) -> Self:
        basis, frequencies = glitch.expansion.projection_basis, binning.full_frequencies
        times = extrinsic.tables.time_step * torch.tensor(extrinsic.time_indices).double()
        cycles = (times * (frequencies[1] - frequencies[0])).numpy()
        rotation = _find_overlapping_directions(basis, test_signals.numpy(), cycles)
        fine = torch.zeros(len(times), len(binning.node_indices), len(rotation), dtype=torch.cfloat)
        for k, direction in enumerate(torch.from_numpy(rotation @ basis)):
            fine[..., k] = binning.compute_correlations(direction * kernel, times, extrinsic.tables.carrier).T
        fine *= fine.abs() > 1e-12  # smaller entries give slow subnormals
        indices = torch.arange(0, len(times), GRAM_STRIDE)
        values = torch.zeros_like(fine[indices])
        for offset in SPLINE_OFFSETS.tolist():
            values += float(QUINTIC_SPLINE(offset)) * fine[(indices + offset).clamp(0, len(times) - 1)]
        response = torch.from_numpy(rotation @ glitch.coefficient_response.T)
        values = values.transpose(0, 1).contiguous()
        return cls(fine, values, values[:, ::2].contiguous(), response)

    def compute_retained_fraction(self, template: Tensor, norm: Tensor) -> Tensor:
        """The fraction of `template`'s squared SNR `norm` that is not absorbed, (samples, coarse times)."""
        overlaps = template.conj().resolve_conj() @ self.coarse.flatten(1)
        absorbed = compute_power(overlaps).unflatten(1, self.coarse.shape[1:]).sum(2) / norm[:, None]
        return 1 - _MAX_ABSORBED_FRACTION * absorbed.clamp(max=1)

    def project_grams(self, gram: Tensor, templates: Tensor, coarse_index: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """`gram` less the absorbed part at `count` times around each sample's, then at that time; and their start."""
        (sample_count, template_count, _), direction_count = templates.shape, self.values.shape[-1]
        first_indices = (2 * coarse_index - count // 2).clamp(0, self.values.shape[1] - count)
        overlaps = templates.new_zeros(sample_count, template_count, count * direction_count)
        for first in first_indices.unique().tolist():
            rows = first_indices == first
            overlaps[rows] = templates[rows].conj() @ self.values[:, first : first + count].flatten(1)
        overlaps = overlaps.view(sample_count, template_count, count, direction_count).transpose(1, 2)
        at_peak = overlaps[torch.arange(sample_count), 2 * coarse_index - first_indices].to(gram)
        values, vectors = torch.linalg.eigh(gram - at_peak @ at_peak.mH)  # rounding can make one negative
        peak_gram = torch.lerp(gram, vectors * values.clamp(min=0)[:, None] @ vectors.mH, _MAX_ABSORBED_FRACTION)
        grams = gram.to(overlaps)[:, None] - _MAX_ABSORBED_FRACTION * overlaps @ overlaps.mH
        return torch.cat([grams.to(gram), peak_gram[:, None]], 1), first_indices

    def compute_overlaps(self, signal: Tensor, first_index: Tensor, weights: Tensor) -> Tensor:
        """<signal|u>, (samples, directions), interpolated with `weights` over the times from `first_index`."""
        overlaps = signal.new_zeros(*weights.shape, self.fine.shape[-1])
        first_index = first_index.clamp(0, len(self.fine) - len(SPLINE_OFFSETS))
        for index in first_index.unique():
            rows = first_index == index
            overlaps[rows] = (signal[rows].conj() @ self.fine[index : index + len(SPLINE_OFFSETS)]).transpose(0, 1)
        return (overlaps * weights[..., None]).sum(1)


class GlitchProjection:
    """`templates` has each detector's, (samples, templates, nodes)."""

    def __init__(
        self,
        problem: InferenceProblem,
        binning: RelativeBinningGrid,
        extrinsic: ExtrinsicTables,
        kernel: Tensor,
        waveforms: Tensor,
    ):
        """`kernel` multiplies each detector's data in its SNR series. `waveforms` are typical signals at time 0."""
        self.tables, self.overlaps = extrinsic.tables, dict[int, _OverlapTables]()
        for glitch in problem.marginalised_glitches:
            i = problem.detectors.index(glitch.detector)
            signals = waveforms[:_TEST_WAVEFORM_COUNT] * problem.whitening_filter[i]
            self.overlaps[i] = _OverlapTables.from_glitch(glitch, binning, extrinsic, kernel[i], signals)
        max_delay = float(torch.cdist(problem.detectors.locations, problem.detectors.locations).max())
        self.max_lag = math.ceil(max_delay / (_TIME_STRIDE * self.tables.time_step))

    def approximate_products(
        self, templates: list[Tensor], products: InnerProducts
    ) -> tuple[InnerProducts, NormTables]:
        """The Gram matrices at the coincident peak of each sample's loudest template, and the series to match."""
        series, gram = products.series.clone(), products.gram.clone()
        rows, norms = torch.arange(len(gram)), gram.diagonal(dim1=2, dim2=3).real.float().clamp(min=1e-30)
        loudest = norms.sum(1).argmax(1)
        power, norms = compute_power(series[rows, :, loudest]), norms[rows, :, loudest]
        snr_squared = max_pool1d(power, _TIME_STRIDE + 1, _TIME_STRIDE, _TIME_STRIDE // 2) / norms[..., None]
        retained = {}
        for i, overlaps in self.overlaps.items():
            retained[i] = overlaps.compute_retained_fraction(templates[i][rows, loudest], norms[:, i])
            snr_squared[:, i] /= retained[i]
        pooled = max_pool1d(snr_squared, 2 * self.max_lag + 1, 1, self.max_lag)
        peak_indices = (snr_squared + pooled.sum(1, keepdim=True) - pooled).argmax(-1)
        position = (torch.arange(series.shape[-1]) / _TIME_STRIDE).clamp(max=snr_squared.shape[-1] - 1)
        scales = torch.ones(*gram.shape[:2], len(position))
        count = min(_GRAM_COUNT, math.ceil(len(position) / GRAM_STRIDE))
        grams = series.new_zeros(*gram.shape[:2], count + 1, *gram.shape[2:])
        first_indices = torch.full(gram.shape[:2], -1)
        for i, overlaps in self.overlaps.items():
            projected, first_indices[:, i] = overlaps.project_grams(gram[:, i], templates[i], peak_indices[:, i], count)
            grams[:, i], gram[:, i] = projected, projected[:, -1]
            scale = (retained[i] / retained[i].gather(1, peak_indices[:, i, None])).sqrt()
            scales[:, i] = torch.lerp(scale[:, position.long()], scale[:, position.ceil().long()], position.frac())
            series[:, i] *= scales[:, i, None].reciprocal()
        return InnerProducts(series, gram), NormTables(scales.numpy(), grams.numpy(), first_indices.numpy())

    def correct_samples(
        self, samples: ExtrinsicSamples, response: DetectorResponse, templates: list[Tensor]
    ) -> ExtrinsicSamples:
        """`samples` were drawn under the approximation, and their `detector_snrs` are from the exact inner products."""
        snrs, shifts = samples.detector_snrs.copy(), []
        indices, weights = response.compute_interpolation(samples, self.tables)
        is_drawn = samples.relative_distance > 0
        amplitude = torch.from_numpy(is_drawn / samples.relative_distance.clip(min=1e-30))
        log_correction = (snrs[..., 0] * (snrs[..., 1] - snrs[..., 0] / 2)).sum(1) - samples.log_likelihood
        for i, overlaps in self.overlaps.items():
            signal = (response.coefficients[:, i, :, None].to(templates[i]) * templates[i]).sum(1)
            absorbed = overlaps.compute_overlaps(signal, indices[:, i, 0], weights[:, i]) * amplitude[:, None]
            absorbed_snr_squared = compute_power(absorbed).sum(1).numpy()
            log_correction += absorbed_snr_squared / 2
            snrs[:, i, 1] += absorbed_snr_squared / snrs[:, i, 0]  # the glitches' mean given the signal is subtracted
            shifts.append(absorbed.conj() @ overlaps.coefficient_response)
        return replace(
            samples,
            snr=np.linalg.norm(snrs[..., 0], axis=1) * is_drawn,
            detector_snrs=snrs,
            glitch_shifts=torch.cat(shifts, 1).to(torch.cfloat).numpy(),
            log_correction=log_correction * is_drawn,
            log_likelihood=samples.log_likelihood + log_correction * is_drawn,
        )


def _find_overlapping_directions(basis: np.ndarray, signals: np.ndarray, times: Array) -> np.ndarray:
    """Orthonormal combinations of `basis` that span its overlap with `signals` at `times`, in segment durations."""
    size, single = fft.next_fast_len(basis.shape[1]), basis.astype(np.complex64)
    indices = np.unique(np.rint(times * size).astype(int))
    overlaps = np.hstack(
        [fft.ifft(single * signal.conj().astype(np.complex64), size, norm="forward")[:, indices] for signal in signals]
    ).astype(complex)
    rotation = np.linalg.eigh(overlaps @ overlaps.conj().T)[1].conj().T  # by increasing overlap
    omitted = np.cumsum(np.abs(rotation @ overlaps) ** 2, axis=0).max(1)
    return rotation[omitted > _MAX_OMITTED_SNR_SQUARED]
