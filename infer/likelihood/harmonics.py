"""A waveform with higher modes as a sum of harmonics, of which the m-th is proportional to exp(i m phase).

LAL generates the harmonics at little more than the cost of their sum. They give the likelihood on a grid of phases.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chirpsift.infer.likelihood.kernels import (
    KernelTables,
    approximate_negative_exp,
    compute_response_terms,
    evaluate_spline,
    jit_inline,
    locate_arrival,
    select_bin,
    select_maximum,
)
from chirpsift.simulator.numerics import TAU, compute_phasor
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Array

Harmonics = dict[int, WaveformGenerator]
"""The generator of each harmonic, by m."""

_DEFAULT_MODES = [(ell, sign * m) for ell, m in ((2, 2), (2, 1), (3, 3), (3, 2), (4, 4)) for sign in (1, -1)]


class PhaseGrid(NamedTuple):
    """The inner products that give each sample's likelihood at equally spaced phases."""

    series: NDArray[np.complex64]  # (samples, detectors * harmonics, 2, times)
    gram: Array  # (samples, detectors, 3, phases)
    factors: Array  # (harmonics, 2, phases): cos m phase and sin m phase


def split_into_harmonics(waveform: WaveformGenerator) -> Harmonics:
    """Group the modes by |m|. This is valid for IMRPhenomXHM and IMRPhenomXPHM, and must be verified for others."""
    modes = waveform.options.get("ModeArray", _DEFAULT_MODES)
    assert isinstance(modes, list)
    return {
        m: waveform.model_copy(
            update={"options": waveform.options | {"ModeArray": [mode for mode in modes if abs(mode[1]) == m]}}
        )
        for m in sorted({abs(m) for _, m in modes})
    }


def compute_phase_factors(harmonics: Harmonics, phases: Tensor) -> Tensor:
    """exp(i m phase), with m on a new last axis."""
    return compute_phasor(phases[..., None] * torch.tensor(list(harmonics)))


def build_proposal_waveforms(harmonics: Harmonics, count: int, series: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """The summed waveform's series and norms at `count` equally spaced phases, on a new axis 1.

    `series` is (samples, detectors, n, times) and `gram` is (samples, detectors, n, n), where n = 2 * harmonics.
    Without harmonics the new axis has length 1.
    """
    if not harmonics:
        return series[:, None], _select_norms(gram)[:, None]
    factors = _compute_grid_factors(harmonics, count)
    sample_count, detector_count = series.shape[:2]
    by_harmonic = series.view(sample_count, detector_count, len(harmonics), -1).transpose(1, 2).flatten(2)
    summed = factors.conj().resolve_conj().to(series) @ by_harmonic
    norms = _compute_summed_norms(factors, gram).movedim(2, 1).contiguous()
    return summed.view(sample_count, count, detector_count, 2, -1), norms


def build_phase_grid(harmonics: Harmonics, count: int, series: Tensor, gram: Tensor) -> PhaseGrid:
    """`series` and `gram` are as in `build_proposal_waveforms`. Without harmonics the grid has no phases."""
    by_harmonic = series.view(len(series), -1, 2, series.shape[-1]).numpy()
    if not harmonics:
        return PhaseGrid(by_harmonic, np.empty((len(series), 0, 3, 0)), np.empty((0, 2, 0)))
    factors = _compute_grid_factors(harmonics, count)
    norms, real_factors = _compute_summed_norms(factors, gram).mT, torch.view_as_real(factors).movedim(0, -1)
    return PhaseGrid(by_harmonic, norms.contiguous().numpy(), real_factors.contiguous().numpy())


def _compute_grid_factors(harmonics: Harmonics, count: int) -> Tensor:
    return compute_phase_factors(harmonics, torch.arange(count).double() * (TAU / count))


def _select_norms(gram: Tensor) -> Tensor:
    return gram.real[..., [0, 1, 0], [0, 1, 1]].contiguous()


def _compute_summed_norms(factors: Tensor, gram: Tensor) -> Tensor:
    """<h+|h+>, <hx|hx> and <h+|hx> of the summed waveform, (samples, detectors, phases, 3)."""
    by_harmonic = gram.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    products = factors.conj()[:, :, None] * factors[:, None]
    return _select_norms(torch.einsum("jmn,sdmanb->sdjab", products, by_harmonic))


@jit_inline
def draw_phase(
    phase_inputs: tuple, tables: KernelTables, responses: Array, time: float, u: float, work: Array
) -> tuple[float, float, tuple]:
    """Draw one of the grid's phases, in proportion to an approximate likelihood maximised over psi and distance.

    `phase_inputs` is one sample's `PhaseGrid` fields, then its approximate squared SNR. Returns the phase, its
    prior-to-proposal ratio, and the response terms at that phase (see `compute_response_terms`).
    """
    series, gram, factors, snr_squared = phase_inputs
    phase_count, harmonic_count = factors.shape[-1], len(factors)
    masses, a, b, p, q, r = work[0, 1:], work[1], work[2], work[3], work[4], work[5]
    work[1:, :phase_count] = 0
    for d in range(len(gram)):
        x, y = responses[d, 0], responses[d, 1]
        position, phasor = locate_arrival(tables, time + responses[d, 2])
        for m in range(harmonic_count):
            plus, cross = evaluate_spline(series, d * harmonic_count + m, position)
            match_terms = compute_response_terms(x, y, plus * phasor, cross * phasor, (0.0, 0.0, 0.0))
            _add_harmonic(a, match_terms[0], factors[m])
            _add_harmonic(b, match_terms[1], factors[m])
        norms = gram[d]
        for j in range(phase_count):
            norm_terms = compute_response_terms(x, y, 0j, 0j, (norms[0, j], norms[1, j], norms[2, j]))
            p[j], q[j], r[j] = p[j] + norm_terms[2], q[j] + norm_terms[3], r[j] + norm_terms[4]
    # The regularisation approximates the distance prior, which disfavours amplitudes far above the typical one.
    peak, regularisation = -1e300, 1 / (snr_squared + 10)
    for j in range(phase_count):
        diagonal = regularisation * (p[j] + q[j]) + 1e-30
        first, second = p[j] + diagonal, q[j] + diagonal
        numerator = second * a[j] * a[j] + first * b[j] * b[j] - 2 * r[j] * a[j] * b[j]
        masses[j] = numerator / (2 * (first * second - r[j] * r[j]))
    for j in range(phase_count):
        peak = select_maximum(peak, masses[j])
    for j in range(phase_count):
        masses[j] = approximate_negative_exp(peak - masses[j]) + 1e-4
    for j in range(phase_count):
        work[0, j + 1] += work[0, j]
    j, probability, _ = select_bin(work, 0, 0, phase_count, u)
    return TAU * j / phase_count, 1 / (phase_count * probability), (complex(a[j]), complex(b[j]), p[j], q[j], r[j])


@jit_inline
def _add_harmonic(matches: Array, match: complex, factors: Array) -> None:
    """Add Re(match * exp(-i m phase)) at each phase."""
    cosine, sine = factors[0], factors[1]
    for j in range(len(cosine)):
        matches[j] += match.real * cosine[j] + match.imag * sine[j]
