"""The likelihood marginalised over sky position, psi, time, distance and phase, for given polarisations.

The integral is an unbiased importance-sampling estimate, so the outer sampler is pseudo-marginal and remains exact.
Each draw has a sky position and time; then a phase, if the waveform has harmonics; then psi; then a distance near
its best fit. Reservoir sampling selects one draw in proportion to its weight.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples
from chirpsift.infer.likelihood.harmonics import PhaseGrid, draw_phase
from chirpsift.infer.likelihood.kernels import (
    KernelTables,
    compute_response_terms,
    compute_squared_modulus,
    evaluate_spline,
    jit_inline,
    jit_without_allocation,
    locate_arrival,
    select_bin,
)
from chirpsift.infer.likelihood.norm_tables import NormTables, compute_norm_changes, scale_responses
from chirpsift.infer.likelihood.sky_time_proposal import (
    RING_WORK_SIZE,
    TEMPERING,
    draw_sky_and_time,
    fill_time_proposal,
    fill_time_scores,
)
from chirpsift.jit import compile_with_cache
from chirpsift.simulator.numerics import TAU
from chirpsift.types import Array

# Increments of a seven-dimensional Kronecker sequence. With a random start, each of its points is uniform.
_SEQUENCE_INCREMENTS = 1.0969815577985598 ** -np.arange(1.0, 8.0)


class IntegrationSize(NamedTuple):
    """The resolution of one sample's extrinsic integral."""

    draw_count: int  # of sky position and time, on average
    psi_count: int  # for each draw


@jit_inline
def _compute_scaled_bessel(x: float) -> float:
    """exp(-x) I0(x), to 1e-5."""
    if x > 8:
        return (1 + (1 / 8 + (9 / 128 + (75 / 1024 + 0.125 / x) / x) / x) / x) / math.sqrt(2 * math.pi * x)
    total = term = 1.0
    for k in range(1, 16):
        term *= (x / (2 * k)) ** 2
        total += term
    return total * math.exp(-x)


@jit_inline
def _interpolate_distance_prior(tables: KernelTables, log_distance: float) -> tuple[float, float]:
    """The prior's CDF and density in ln distance."""
    position = (log_distance - tables.log_min_distance) / tables.log_distance_step
    cell = min(max(int(position), 0), tables.distance_cdf.shape[1] - 2)
    mass = tables.distance_cdf[0, cell + 1] - tables.distance_cdf[0, cell]
    return tables.distance_cdf[0, cell] + mass * (position - cell), mass / tables.log_distance_step


@jit_inline
def _draw_amplitude(
    tables: KernelTables, match: float, norm: float, limits: tuple[float, float, float, float], u: float
) -> tuple[float, float]:
    """An amplitude, REFERENCE_DISTANCE / distance, and its prior-to-proposal ratio.

    The proposal mixes the prior with a truncated logistic at the best fit, `match / norm`. `limits` is the minimum and
    maximum amplitude, then the prior's CDF at the minimum and maximum distance.
    """
    min_amplitude, max_amplitude, cdf_near, cdf_far = limits
    if min_amplitude >= max_amplitude or cdf_far <= cdf_near:
        return max_amplitude, 1.0
    centre = min(max(match / norm, min_amplitude), max_amplitude)
    scale = 0.62 / (math.sqrt(norm) + 0.6 * abs(match - centre * norm))
    low = 1 / (1 + math.exp(min((centre - min_amplitude) / scale, 50)))
    high = 1 / (1 + math.exp((centre - max_amplitude) / scale))
    prior_fraction = 0.5 if match * match < 36 * norm else 0.02  # below SNR 6 the prior dominates
    if u < prior_fraction:
        quantile = cdf_near + (cdf_far - cdf_near) * u / prior_fraction
        cell, _, cell_offset = select_bin(tables.distance_cdf, 0, 0, tables.distance_cdf.shape[1] - 1, quantile)
        amplitude = math.exp(-tables.log_min_distance - (cell + cell_offset) * tables.log_distance_step)
    else:
        quantile = min(low + (high - low) * (u - prior_fraction) / (1 - prior_fraction), 1 - 1e-16)
        amplitude = centre + scale * math.log(quantile / (1 - quantile))
    amplitude = min(max(amplitude, min_amplitude), max_amplitude)
    prior = _interpolate_distance_prior(tables, -math.log(amplitude))[1] / (amplitude * (cdf_far - cdf_near))
    tail = math.exp(-abs(amplitude - centre) / scale)
    logistic = tail / ((1 + tail) ** 2 * scale * (high - low))
    return amplitude, prior / (prior_fraction * prior + (1 - prior_fraction) * logistic + 1e-300)


@jit_inline
def _sum_response_terms(
    series: NDArray[np.complex64], gram: Array, tables: KernelTables, responses: Array, time: float
) -> tuple:
    """The sum of `compute_response_terms` over the detectors."""
    a = b = 0j
    p = q = r = 0.0
    for d in range(len(series)):
        position, phasor = locate_arrival(tables, time + responses[d, 2])
        plus, cross = evaluate_spline(series, d, position)
        norms = gram[d, 0], gram[d, 1], gram[d, 2]
        terms = compute_response_terms(responses[d, 0], responses[d, 1], plus * phasor, cross * phasor, norms)
        a, b, p, q, r = a + terms[0], b + terms[1], p + terms[2], q + terms[3], r + terms[4]
    return a, b, p, q, r


@jit_without_allocation
def _integrate_one(
    series: NDArray[np.complex64],
    gram: Array,
    norm_tables: tuple,
    phase_inputs: tuple,
    log_distance_bounds: Array,
    tables: KernelTables,
    cumulative: Array,
    draw_count: int,
    psi_count: int,
    u: Array,
    buffers: tuple[Array, Array, Array],
    selected: Array,
) -> float:
    """One sample's log marginal likelihood ratio, or -1e300 if no draw has a positive weight.

    `u` is the start of the Kronecker sequence. `buffers` is as in `draw_sky_and_time`; its first has more columns than
    there are values of psi or phases. `selected` receives one draw, as `marginalise_extrinsic` unpacks it.
    """
    work, _, responses = buffers
    near, far = log_distance_bounds[0], log_distance_bounds[1]
    cdf_near, cdf_far = _interpolate_distance_prior(tables, near)[0], _interpolate_distance_prior(tables, far)[0]
    limits = math.exp(-far), math.exp(-near), cdf_near, cdf_far
    stride = len(tables.psi) / psi_count
    max_peak, log_scale, total = -1e300, -1e300, 0.0
    for _ in range(draw_count):
        for i in range(len(_SEQUENCE_INCREMENTS)):
            u[i] += _SEQUENCE_INCREMENTS[i]
            u[i] -= u[i] >= 1
        longitude, sin_latitude, time, weight = draw_sky_and_time(
            series, gram, tables, cumulative, limits[:2], u, buffers
        )
        if weight <= 0:
            continue
        scale_responses(responses, norm_tables[0], tables, time)
        if phase_inputs[2].shape[-1]:
            phase, ratio, (a, b, p, q, r) = draw_phase(phase_inputs, tables, responses, time, u[6], work)
            weight *= ratio
        else:
            phase, (a, b, p, q, r) = 0.0, _sum_response_terms(series, gram, tables, responses, time)
        factors = phase_inputs[2]
        phase_index = int(phase * factors.shape[-1] / TAU + 0.5)
        changes = compute_norm_changes(responses, norm_tables, tables, time, factors, phase_index)
        peak, p, q, r = -1e300, p + changes[0], q + changes[1], r + changes[2]
        for k in range(psi_count):
            row = int((k + u[3]) * stride)
            c, s = tables.psi[row, 1], tables.psi[row, 2]
            z, norm = c * a + s * b, max(c * c * p + s * s * q + 2 * c * s * r, 1e-20)
            match = math.sqrt(compute_squared_modulus(z)) if tables.has_analytic_phase else z.real
            amplitude = min(max(match / norm, limits[0]), limits[1])
            work[0, k + 1], work[1, k], work[2, k] = amplitude * (match - amplitude * norm / 2), match, norm
            peak = max(peak, work[0, k + 1])
        psi_quantile = u[4]
        if peak < max_peak - 11:  # Russian roulette: 1 in 10 negligible draws continues, with 10 times the weight
            if psi_quantile >= 0.1:
                continue
            weight, psi_quantile = 10 * weight, 10 * psi_quantile
        max_peak = max(max_peak, peak)
        for k in range(psi_count):
            mass = math.exp(work[0, k + 1] - peak) if work[0, k + 1] > peak - 9 else 1e-4
            work[0, k + 1] = work[0, k] + mass
        k, probability, _ = select_bin(work, 0, 0, psi_count, psi_quantile)
        match, norm = work[1, k], work[2, k]
        amplitude, ratio = _draw_amplitude(tables, match, norm, limits, u[5])
        exponent = amplitude * (match - amplitude * norm / 2)
        if exponent > log_scale:
            total, log_scale = total * math.exp(max(log_scale - exponent, -700)), exponent
        weight *= ratio / (psi_count * probability) * math.exp(max(exponent - log_scale, -700))
        weight *= _compute_scaled_bessel(amplitude * match) if tables.has_analytic_phase else 1
        total += weight
        if np.random.random() * total < weight:
            row = int((k + u[3]) * stride)
            z = amplitude * (tables.psi[row, 1] * a + tables.psi[row, 2] * b)
            selected[0], selected[1], selected[2], selected[3] = longitude, sin_latitude, tables.psi[row, 0], time
            selected[4], selected[5], selected[6], selected[7] = z.real, z.imag, amplitude**2 * norm, phase
            selected[8] = 1 / amplitude
    return log_scale + math.log(total / draw_count) if total > 0 else -1e300


@compile_with_cache()
def _integrate_all(
    series: NDArray[np.complex64],
    gram: Array,
    norms: NormTables,
    phases: PhaseGrid,
    log_distance_bounds: Array,
    log_weight_offset: Array,
    tables: KernelTables,
    draw_count: int,
    psi_count: int,
    seed: int,
) -> tuple[Array, Array]:
    np.random.seed(seed)  # numba's own generator, not NumPy's global one
    count, waveform_count, time_count = len(series), series.shape[1], series.shape[-1]
    scores = np.zeros((count, waveform_count, 2, 2, time_count), np.float32)
    peaks, snr_squared = np.empty((count, waveform_count)), np.empty(count)
    for i in range(count):
        for g in range(waveform_count):
            fill_time_scores(series[i, g], gram[i, g], tables, scores[i, g])
            peaks[i, g] = (scores[i, g, 0, 0] + scores[i, g, 0, 1]).max()
        snr_squared[i] = peaks[i].max() / TEMPERING
    # Samples with a larger expected weight get more draws. The counts are fixed in advance, so they add no bias.
    allocation = np.ones(count)
    if len(log_weight_offset):
        expected = log_weight_offset + snr_squared / 2
        allocation = np.exp(0.7 * np.minimum(expected - np.quantile(expected, 0.95), 1.0))
        allocation = 0.15 + 0.85 * allocation / allocation.mean()
    # Nearly linear polarisation fits only near the detectors' nulls, which few draws reach.
    plus, cross, overlap = gram[:, 0, 0, 0], gram[:, 0, 0, 1], gram[:, 0, 0, 2]
    allocation *= np.minimum(0.4 * (plus + cross) / np.sqrt(np.abs(plus * cross - overlap**2) + 1e-60), 4.0)

    log_likelihood, selected = np.full(count, -np.inf), np.zeros((count, 9))
    cumulative = np.zeros((2, time_count * tables.bins_per_step + 1))
    work = np.zeros((6, max(psi_count, tables.sector_antenna.shape[2], phases.factors.shape[-1]) + 1))
    buffers = work, np.zeros(RING_WORK_SIZE), np.zeros((series.shape[2], 3))
    for i in range(count):
        fill_time_proposal(series[i], gram[i], scores[i], peaks[i], tables, cumulative)
        size, bounds = max(int(draw_count * allocation[i]), 1), log_distance_bounds[i]
        u, g = np.random.random(len(_SEQUENCE_INCREMENTS)), peaks[i].argmax()
        phase_inputs = phases.series[i], phases.gram[i], phases.factors, snr_squared[i]
        inputs = series[i, g], gram[i, g], (norms.scales[i], norms.grams[i], norms.first_indices[i]), phase_inputs
        value = _integrate_one(*inputs, bounds, tables, cumulative, size, psi_count, u, buffers, selected[i])
        if value > -1e299:
            log_likelihood[i] = value
    return log_likelihood, selected


def marginalise_extrinsic(
    series: NDArray[np.complex64],
    gram: Array,
    phases: PhaseGrid,
    log_distance_bounds: Array,
    log_weight_offset: Array,
    tables: KernelTables,
    size: IntegrationSize,
    rng: np.random.Generator,
    norms: NormTables | None = None,
) -> tuple[Array, ExtrinsicSamples]:
    """Each sample's log marginal likelihood ratio, and one draw of its extrinsic parameters.

    `series` is <d|h> over time, (samples, proposal waveforms, detectors, 2, times). `gram` is <h+|h+>, <hx|hx> and
    <h+|hx>, (samples, proposal waveforms, detectors, 3). If `phases` is not empty, the proposal waveforms are the
    waveform at a few phases and affect only the proposal. Otherwise there is one, the waveform itself.

    `log_distance_bounds` is (samples, 2). `log_weight_offset` is each sample's log importance weight less its result
    here, and allocates the draws among the samples. If it is empty, the allocation ignores the weights.
    """
    seed = int(rng.integers(2**32))
    norms = norms or NormTables.build_empty(len(series))
    log_likelihood, selected = _integrate_all(
        series, gram, norms, phases, log_distance_bounds, log_weight_offset, tables, *size, seed
    )
    longitude, sin_latitude, psi, time, match_real, match_imag, snr_squared, phase, distance = selected.T
    match = match_real + 1j * match_imag
    if tables.has_analytic_phase:
        phase = rng.vonmises(np.angle(match), np.abs(match))
        match *= np.exp(-1j * phase)
    return log_likelihood, replace(
        ExtrinsicSamples.build_zeros(len(selected)),
        longitude=longitude,
        latitude=np.arcsin(sin_latitude),
        psi=psi,
        time=time,
        relative_distance=distance,
        phase=phase,
        snr=np.sqrt(snr_squared),
        log_likelihood=match.real - snr_squared / 2,
    )
