"""A proposal for the sky position and time of one waveform.

Arrival times are drawn from two detectors' SNR series. A row of the sky table is then drawn from the ring with that
delay, favouring the sectors in which the two complex SNRs are coherent.

The phase of a further detector turns too fast around the ring for the sectors to resolve. So a sector is drawn with
that phase maximised, and then one of a few rows within the sector, with every detector coherent.
"""

import cmath
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chirpsift.infer.likelihood.kernels import (
    KernelTables,
    approximate_negative_exp,
    compute_response_terms,
    compute_squared_modulus,
    draw_sky_position,
    evaluate_spline,
    jit,
    jit_inline,
    jit_without_allocation,
    select_bin,
    select_maximum,
)
from chirpsift.types import Array

TEMPERING = 0.4  # the coefficient of squared SNR in the log proposal for times. In ln L it is 0.5
_UNIFORM_FRACTION = 0.03  # of that proposal, relative to the rest
_RING_UNIFORM_FRACTION = 0.12  # the same for the proposal over the sectors of a ring
_CANDIDATE_COUNT = 8  # rows of a sector, with three or more detectors
_LINEAR_GAIN = 0.93  # the ratio of a spline to the linear interpolation of its coefficients, near 100 Hz
_MAX_LINEAR_SNR = 4.0  # above it, the ripple of linear interpolation matters to a proposal
MAX_SECTOR_COUNT = 512
# The ring's work array has 7 rows of response terms and 6 of one detector's inputs. With a stride that is known at
# compile time, loops over several rows are vectorised.
_STRIDE = MAX_SECTOR_COUNT + 8
RING_WORK_SIZE = 13 * _STRIDE


@jit_inline
def _orthonormalise_polarisations(gram: Array, d: int) -> tuple[float, float, float]:
    """(a, b, c) for which a h+ and b h+ + c hx are orthonormal in detector `d`, with a regularised Gram matrix."""
    regularisation = 0.002 * (gram[d, 0] + gram[d, 1]) + 1e-30
    plus = gram[d, 0] + regularisation
    c = 1 / math.sqrt(gram[d, 1] + regularisation - gram[d, 2] ** 2 / plus)
    return 1 / math.sqrt(plus), -c * gram[d, 2] / plus, c


@jit_inline
def _compute_coherent_score(p_real: Any, p_imag: Any, q_real: Any, q_imag: Any) -> Any:
    """Twice the squared SNR of the best real combination of two orthonormal templates, from their complex SNRs."""
    first, second = p_real * p_real + p_imag * p_imag, q_real * q_real + q_imag * q_imag
    overlap = p_real * q_real + p_imag * q_imag
    return first + second + np.sqrt((first - second) * (first - second) + (overlap + overlap) * (overlap + overlap))


@jit
def fill_time_scores(
    series: NDArray[np.complex64], gram: Array, tables: KernelTables, scores: NDArray[np.float32]
) -> None:
    """Fill `scores`, (2 timing detectors, 2, times), with tempered single-detector log-likelihoods.

    `scores[i, 0]` is detector i's own. `scores[i, 1]` is the other detector's maximum within the light travel time.
    """
    size = series.shape[-1]
    values = np.empty((2, 2 * size - 8), np.float32)  # of the splines at their knots, real and imaginary interleaved
    plus, cross = values[0], values[1]
    for i, d in enumerate((0, tables.second_detector)):
        for k in range(2):
            x, v = series[d, k].view(np.float32), values[k]
            for j in range(len(v)):
                v[j] = np.float32(66) * x[j + 4] + np.float32(26) * (x[j + 2] + x[j + 6]) + x[j] + x[j + 8]
        scale = np.float32(math.sqrt(TEMPERING / 2) / 120)
        a, b, c = np.array(_orthonormalise_polarisations(gram, d), np.float32) * scale
        interior = scores[i, 0, 2:]
        for j in range(size - 4):
            real, imag = plus[2 * j], plus[2 * j + 1]
            q_real, q_imag = b * real + c * cross[2 * j], b * imag + c * cross[2 * j + 1]
            interior[j] = _compute_coherent_score(a * real, a * imag, q_real, q_imag)
    if tables.second_detector:
        stop_lag = (tables.min_lag + len(tables.lag_starts)) // tables.bins_per_step + 2
        for lag in range(tables.min_lag // tables.bins_per_step - 1, stop_lag):
            first, stop = max(0, -lag), min(size, size - lag)
            _update_maximum(scores[0, 1, first:stop], scores[1, 0, first + lag : stop + lag])
            _update_maximum(scores[1, 1, first + lag : stop + lag], scores[0, 0, first:stop])


@jit_inline
def _update_maximum(values: NDArray[np.float32], candidates: NDArray[np.float32]) -> None:
    for j in range(len(values)):
        values[j] = select_maximum(candidates[j], values[j])


@jit_without_allocation
def fill_time_proposal(
    series: NDArray[np.complex64],
    gram: Array,
    scores: NDArray[np.float32],
    peaks: Array,
    tables: KernelTables,
    cumulative: Array,
) -> None:
    """Fill `cumulative`, (2, bins + 1), with the unnormalised CDF of each timing detector's arrival-time proposal.

    It is a mixture over the proposal waveforms on the first axis of `series`. Their scores are maximised over an
    overall phase that the signal may not have, so those with lower `peaks` retain some probability.
    """
    bin_count, max_peak = cumulative.shape[1] - 1, -1e300
    for peak in peaks:
        max_peak = max(max_peak, peak)
    for i, d in enumerate((0, tables.second_detector)):
        cumulative[i], total = 0, 0.0
        for g, peak in enumerate(peaks):
            (a, b, c), log_scale = _orthonormalise_polarisations(gram[g], d), peak + math.log1p(max_peak - peak)
            for j in range(3, series.shape[-1] - 4):
                if scores[g, i, 0, j] + scores[g, i, 1, j] > 0.9 * peak - 9:
                    for sub_bin in range(tables.bins_per_step):
                        score = scores[g, i, 0, j]
                        if tables.bins_per_step > 1:
                            position = j + (sub_bin + 0.5) / tables.bins_per_step - 0.5
                            plus, cross = evaluate_spline(series[g], d, position)
                            p, q = a * plus, b * plus + c * cross
                            score = _compute_coherent_score(p.real, p.imag, q.real, q.imag) * (TEMPERING / 2)
                        mass = math.exp(min(score + scores[g, i, 1, j] - log_scale, 600))
                        cumulative[i, j * tables.bins_per_step + sub_bin + 1] += mass
                        total += mass
        uniform_mass, running_sum = (_UNIFORM_FRACTION * total + 1e-300) / bin_count, 0.0
        for j in range(1, bin_count + 1):
            running_sum += cumulative[i, j] + uniform_mass
            cumulative[i, j] = running_sum


@jit_inline
def _compute_pair_terms(ring: Array, j: int, first: tuple, second: tuple) -> tuple:
    """The response terms of the first two detectors in sector `j`."""
    a_0, b_0, p_0, q_0, r_0 = compute_response_terms(ring[0, j], ring[1, j], *first)
    a_1, b_1, p_1, q_1, r_1 = compute_response_terms(ring[2, j], ring[3, j], *second)
    return a_0 + a_1, b_0 + b_1, p_0 + p_1, q_0 + q_1, r_0 + r_1


@jit_inline
def _store_terms(ring_work: Array, j: int, terms: tuple) -> None:
    a, b, p, q, r = terms
    ring_work[j], ring_work[j + _STRIDE] = a.real, a.imag
    ring_work[j + 2 * _STRIDE], ring_work[j + 3 * _STRIDE] = b.real, b.imag
    ring_work[j + 4 * _STRIDE], ring_work[j + 5 * _STRIDE], ring_work[j + 6 * _STRIDE] = p, q, r


@jit_inline
def _load_complex(ring_work: Array, index: int) -> complex:
    return complex(ring_work[index], ring_work[index + _STRIDE])


@jit_inline
def _load_terms(ring_work: Array, j: int) -> tuple:
    a, b = _load_complex(ring_work, j), _load_complex(ring_work, j + 2 * _STRIDE)
    return a, b, ring_work[j + 4 * _STRIDE], ring_work[j + 5 * _STRIDE], ring_work[j + 6 * _STRIDE]


@jit_inline
def _add_other_detector(
    series: NDArray[np.complex64],
    gram: Array,
    d: int,
    responses: NDArray[np.float32],
    position: float,
    rows: tuple[float, float, int],
    is_phase_maximised: bool,
    ring_work: Array,
) -> None:
    """Add detector `d`'s response terms at equally spaced `rows` of the sky table: (first, step, count).

    `responses` is (rows, 5): F+, Fx, the delay from detector 0 in time steps, and the carrier's phasor over that delay.
    """
    (first, step, count), norms, last = rows, (gram[d, 0], gram[d, 1], gram[d, 2]), series.shape[-1] - 4
    max_linear_power = _MAX_LINEAR_SNR**2 * (norms[0] + norms[1])
    for j in range(count):
        row = int(first + j * step)
        arrival = min(max(position + responses[row, 2], 2), last)
        index = int(arrival)
        after = _LINEAR_GAIN * (arrival - index)
        plus = (_LINEAR_GAIN - after) * series[d, 0, index] + after * series[d, 0, index + 1]
        cross = (_LINEAR_GAIN - after) * series[d, 1, index] + after * series[d, 1, index + 1]
        if compute_squared_modulus(plus) + compute_squared_modulus(cross) > max_linear_power:
            plus, cross = evaluate_spline(series, d, arrival)
        if not is_phase_maximised:
            phasor = complex(responses[row, 3], responses[row, 4])
            plus, cross = plus * phasor, cross * phasor
        ring_work[j + 7 * _STRIDE], ring_work[j + 8 * _STRIDE] = responses[row, 0], responses[row, 1]
        ring_work[j + 9 * _STRIDE], ring_work[j + 10 * _STRIDE] = plus.real, plus.imag
        ring_work[j + 11 * _STRIDE], ring_work[j + 12 * _STRIDE] = cross.real, cross.imag
    for j in range(count):
        plus, cross = _load_complex(ring_work, j + 9 * _STRIDE), _load_complex(ring_work, j + 11 * _STRIDE)
        added = compute_response_terms(ring_work[j + 7 * _STRIDE], ring_work[j + 8 * _STRIDE], plus, cross, norms)
        a, b, p, q, r = _load_terms(ring_work, j)
        overlap = a * added[0].conjugate() + b * added[1].conjugate()
        rotation = (
            overlap * (1 / math.sqrt(compute_squared_modulus(overlap) + 1e-200)) if is_phase_maximised else 1 + 0j
        )
        a, b = a + rotation * added[0], b + rotation * added[1]
        _store_terms(ring_work, j, (a, b, p + added[2], q + added[3], r + added[4]))


@jit_inline
def _score_terms(terms: tuple, amplitude_bounds: tuple[float, float]) -> tuple[float, float, float, float]:
    """The log-likelihood at its peak over psi and at the psi-averaged match, the peak's width, and the response.

    The squared SNR at the peak is the larger root of a quadratic.
    """
    a, b, p, q, r = terms
    a_power, b_power = compute_squared_modulus(a), compute_squared_modulus(b)
    trace, product, total = p + q + 1e-30, a * b.conjugate(), a_power + b_power
    determinant = abs(p * q - r * r) + 1e-9 * trace * trace
    root_mean = (q * a_power + p * b_power - 2 * r * product.real) / (2 * determinant)
    root_offset = math.sqrt(abs(root_mean * root_mean - product.imag * product.imag / determinant))
    snr_squared, area = abs(root_mean + root_offset), math.sqrt(determinant)
    max_response = math.sqrt(trace / 2 + math.sqrt(abs(trace * trace / 4 - determinant)))
    # The SNR by which the distance bounds miss the best-fitting amplitude
    snr = math.sqrt(snr_squared)
    deficit = select_maximum(snr - amplitude_bounds[1] * max_response, amplitude_bounds[0] * area / max_response - snr)
    penalty = select_maximum(deficit, 0.0) * deficit
    curvature = abs(snr_squared * trace - total) * math.sqrt(1 + math.pi * root_offset) + 1e-30
    return (snr_squared - penalty) / 2, (total / trace - penalty) / 2, 2 * root_offset * area / curvature, max_response


@jit_inline
def _select_scored(work: Array, count: int, u: float) -> tuple[int, float, float]:
    """As `select_bin`, among `count` outputs of `_score_terms` in work[1:5].

    Each has the Laplace approximation to its integral over psi, or the value at the psi-averaged match if larger.
    """
    masses, peaks, means, widths, responses = work[0, 1:], work[1], work[2], work[3], work[4]
    max_peak, total = -1e300, 0.0
    for j in range(count):
        max_peak = select_maximum(max_peak, peaks[j])
    for j in range(count):
        laplace = approximate_negative_exp(max_peak - peaks[j]) / select_maximum(1 / widths[j], 1.0)
        masses[j] = responses[j] * select_maximum(laplace, approximate_negative_exp(abs(max_peak - means[j])))
        total += masses[j]
    uniform_mass, running_sum = (_RING_UNIFORM_FRACTION * total + 1e-300) / count, 0.0
    for j in range(count):
        running_sum += masses[j] + uniform_mass
        masses[j] = running_sum
    return select_bin(work, 0, 0, count, u)


@jit_without_allocation
def _select_with_other_detectors(
    series: NDArray[np.complex64],
    gram: Array,
    tables: KernelTables,
    position: float,
    rows: tuple[float, float, int],
    is_phase_maximised: bool,
    amplitude_bounds: tuple[float, float],
    u: float,
    buffers: tuple[Array, Array, Array],
) -> tuple[int, float, float]:
    """As `select_bin`, among `rows`, for which the ring's work array holds the first two detectors' response terms."""
    work, ring_work, _ = buffers
    for d in range(2, len(series)):
        responses = tables.other_responses[d - 2]
        _add_other_detector(series, gram, d, responses, position, rows, is_phase_maximised, ring_work)
    peaks, means, widths, max_responses = work[1], work[2], work[3], work[4]
    for j in range(rows[2]):
        peaks[j], means[j], widths[j], max_responses[j] = _score_terms(_load_terms(ring_work, j), amplitude_bounds)
    return _select_scored(work, rows[2], u)


@jit_without_allocation
def _draw_on_ring(
    series: NDArray[np.complex64],
    gram: Array,
    tables: KernelTables,
    position: float,
    lag: int,
    amplitude_bounds: tuple[float, float],
    u: float,
    buffers: tuple[Array, Array, Array],
) -> tuple[float, float]:
    """A quantile of a lag's rows and its proposal density, given the index `position` of the first arrival."""
    shift, last = (lag + tables.min_lag) / tables.bins_per_step, series.shape[-1] - 4
    plus, cross = evaluate_spline(series, 0, min(max(position, 2), last))
    second_plus, second_cross = evaluate_spline(series, 1, min(max(position + shift, 2), last))
    phasor = cmath.exp(2j * math.pi * tables.carrier * tables.time_step * shift)
    first = plus, cross, (gram[0, 0], gram[0, 1], gram[0, 2])
    second = second_plus * phasor, second_cross * phasor, (gram[1, 0], gram[1, 1], gram[1, 2])
    ring, sector_count, (work, ring_work, _) = tables.sector_antenna[lag], tables.sector_antenna.shape[2], buffers
    if len(series) == 2:
        peaks, means, widths, responses = work[1], work[2], work[3], work[4]
        for j in range(sector_count):
            terms = _compute_pair_terms(ring, j, first, second)
            peaks[j], means[j], widths[j], responses[j] = _score_terms(terms, amplitude_bounds)
        sector, probability, offset = _select_scored(work, sector_count, u)
        return (sector + offset) / sector_count, probability * sector_count

    for j in range(sector_count):
        _store_terms(ring_work, j, _compute_pair_terms(ring, j, first, second))
    first_row, row_count = tables.lag_starts[lag], tables.lag_starts[lag + 1] - tables.lag_starts[lag]
    rows = first_row + 0.5 * row_count / sector_count, row_count / sector_count, sector_count
    sector, probability, offset = _select_with_other_detectors(
        series, gram, tables, position, rows, True, amplitude_bounds, u, buffers
    )
    terms = _compute_pair_terms(ring, sector, first, second)
    for j in range(_CANDIDATE_COUNT):
        _store_terms(ring_work, j, terms)
    step = 1 / (sector_count * _CANDIDATE_COUNT)
    start = sector / sector_count + 0.999999 * np.random.random() * step
    rows = first_row + start * row_count, step * row_count, _CANDIDATE_COUNT
    candidate, conditional, _ = _select_with_other_detectors(
        series, gram, tables, position, rows, False, amplitude_bounds, offset, buffers
    )
    return start + candidate * step, probability * conditional / step


@jit_inline
def draw_sky_and_time(
    series: NDArray[np.complex64],
    gram: Array,
    tables: KernelTables,
    cumulative: Array,
    amplitude_bounds: tuple[float, float],
    u: Array,
    buffers: tuple[Array, Array, Array],
) -> tuple[float, float, float, float]:
    """Longitude, sin latitude, a geocentric time and their prior-to-proposal ratio, from the uniform numbers u[:3].

    `buffers` is a work array of 6 rows and more columns than sectors; one of RING_WORK_SIZE; and the `responses` that
    `draw_sky_position` fills.
    """
    sky_count, bin_count, responses = len(tables.cell_corners), cumulative.shape[1] - 1, buffers[2]
    bin_width = tables.time_step / tables.bins_per_step
    if len(tables.time_density) == 0:
        longitude, sin_latitude, delay = draw_sky_position(tables, int(u[0] * sky_count), responses)
        return longitude, sin_latitude, tables.time_quantiles[int(u[1] * len(tables.time_quantiles))] - delay, 1.0
    first_bin, probability, bin_offset = select_bin(cumulative, 0, 0, bin_count, u[2])
    lag = 0
    if tables.second_detector:
        first = max(first_bin + tables.min_lag, 0)
        stop = min(first_bin + tables.min_lag + len(tables.lag_starts) - 1, bin_count)
        if first >= stop:
            return 0.0, 0.0, 0.0, 0.0
        second_bin, conditional, _ = select_bin(cumulative, 1, first, stop, u[1])
        lag, probability = second_bin - first_bin - tables.min_lag, probability * conditional
    row_count = tables.lag_starts[lag + 1] - tables.lag_starts[lag]
    if row_count == 0:
        return 0.0, 0.0, 0.0, 0.0
    position, ring_quantile = (first_bin + bin_offset) / tables.bins_per_step - 0.5, u[0]
    if tables.second_detector:
        ring_quantile, density = _draw_on_ring(series, gram, tables, position, lag, amplitude_bounds, u[0], buffers)
        probability *= density
    row = tables.lag_starts[lag] + min(int(ring_quantile * row_count), row_count - 1)
    longitude, sin_latitude, delay = draw_sky_position(tables, row, responses)
    time = tables.start_time + position * tables.time_step - responses[0, 2]
    earliest, latest = tables.time_quantiles[0], tables.time_quantiles[-1]
    cell = (time + delay - earliest) / (latest - earliest) * len(tables.time_density)
    if not 0 <= cell < len(tables.time_density):
        return 0.0, 0.0, 0.0, 0.0
    return (
        longitude,
        sin_latitude,
        time,
        tables.time_density[int(cell)] * bin_width * row_count / (sky_count * probability),
    )
