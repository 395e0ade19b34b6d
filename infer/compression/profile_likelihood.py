"""The profile likelihood of aligned-spin binaries near the reference template, along the mass-spin degeneracy.

At each of LN_MASS_RATIOS, the spin and the chirp mass are fitted to the binned data. The chirp mass is then fitted at
each of SPIN_OFFSETS, because a low-SNR signal's likelihood is far from Gaussian.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.bank import TemplateBank
from chirpsift.infer.compression.filters import get_grid_tables
from chirpsift.infer.compression.reference import ReferenceFit
from chirpsift.jit import compile_function, compile_kernel
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.splines import compute_spline_matrix
from chirpsift.simulator.vector_math import ZERO, compute_exp, compute_rotation, scale_complex, square_magnitude
from chirpsift.types import Complex64Array, Float32Array

LN_MASS_RATIOS = torch.linspace(math.log(0.07), 0, 8)
SPINS = torch.linspace(-0.96, 0.96, 13)
CURVE_NODES = torch.linspace(math.log(100), math.log(2e5), 640, dtype=torch.float64)
"""ln(chirp mass * frequency). At a given mass ratio and spin, a waveform's shape depends on nothing else."""
SPIN_OFFSETS = torch.linspace(-3.2, 3.2, 5)
"""Offsets of the spin from its best-fit value, in standard deviations."""
SPIN_PRIOR_WIDTH = 0.33  # approximate standard deviation of the effective spin's prior

# Bin edges as cumulative fractions of the template's squared SNR. The two ends constrain masses and spins most.
BIN_EDGES = (1 - torch.linspace(0, math.pi, 29).cos()) / 2
QUANTILE_EDGES = [2, 5, 9, 14, 19, 23, 26]  # indices of the edges whose frequencies a DataSummary stores

_MASS_STEP, _SPIN_STEP = float(CURVE_NODES[1] - CURVE_NODES[0]), float(SPINS[1] - SPINS[0])
_FIRST_NODE, _FIRST_SPIN = float(CURVE_NODES[0]), float(SPINS[0])
_BIN_COUNT = len(BIN_EDGES) - 1
_PADDED_COUNT = 32  # bins, a multiple of the SIMD width. Those beyond _BIN_COUNT have no power
_POWER_FRACTIONS = np.pad(BIN_EDGES.diff().numpy(), (0, _PADDED_COUNT - _BIN_COUNT))
_BIN_CENTRE_MATRIX = torch.from_numpy(
    compute_spline_matrix(np.array(QUANTILE_EDGES, float), np.arange(_BIN_COUNT) + 0.5, is_natural=True)
).float()
_FIT_STEP_COUNT = 4  # three Gauss-Newton steps fit the reference's phase, which has no 2 pi ambiguity, and one the data
_TURNS_PER_RADIAN = np.float32(1 / math.tau)

# The rows of a binned waveform. The first six are pairs of a phase and a log-amplitude, multiplied by the amplitude,
# with the overall amplitude, phase and time projected out. The amplitude and the time derivative have unit norm.
_DIFFERENCE, _MASS_DERIVATIVE, _SPIN_DERIVATIVE, _RELATIVE_DATA, _AMPLITUDE, _TIME_DERIVATIVE = 0, 2, 4, 6, 8, 9
# The rows of a binned reference template
_PHASE, _LOG_AMPLITUDE, _FREQUENCY, _NODE_POSITION = range(4)


def compute_bin_frequencies(quantiles: Tensor) -> Tensor:
    """Bin centres in Hz, shape (events, bins), from `DataSummary.quantiles`."""
    return (quantiles @ _BIN_CENTRE_MATRIX.to(quantiles.device)).exp().clamp(DEFAULT_BAND[0], DEFAULT_BAND[1] - 1)


def compute_profile_likelihood(
    bank: TemplateBank, fits: Sequence[ReferenceFit], residuals: np.ndarray, quantiles: Float32Array
) -> dict[str, np.ndarray]:
    """The `ridge*` fields of a DataSummary, from the reference templates and their binned `residuals`."""
    arrays, frequencies = bank.arrays, get_grid_tables(bank.domain.grid).frequencies
    if arrays.curves.shape != (2, len(LN_MASS_RATIOS), len(SPINS), len(CURVE_NODES)):
        raise ValueError(f"The template bank's curves have the unexpected shape {arrays.curves.shape}.")
    indices, snrs = [fit.candidate.template for fit in fits], np.array([math.hypot(*fit.snrs) for fit in fits])
    nodes = np.searchsorted(frequencies[:-1], compute_bin_frequencies(torch.from_numpy(quantiles)).numpy())
    amplitudes = np.array([fit.amplitude[row] for fit, row in zip(fits, nodes, strict=True)])
    references = np.zeros((len(fits), 4, _PADDED_COUNT), np.float32)
    references[:, _PHASE, :_BIN_COUNT] = [fit.phase[row] for fit, row in zip(fits, nodes, strict=True)]
    references[:, _LOG_AMPLITUDE, :_BIN_COUNT] = np.log(
        np.maximum(amplitudes, 1e-6 * amplitudes[:, :1]).clip(min=1e-30)
    )
    references[:, _FREQUENCY, :_BIN_COUNT] = frequencies[nodes]
    scaled_frequencies = frequencies[nodes] * arrays.chirp_mass[indices, None]
    references[:, _NODE_POSITION, :_BIN_COUNT] = (np.log(scaled_frequencies) - _FIRST_NODE) / _MASS_STEP
    data = np.zeros((len(fits), _PADDED_COUNT), np.complex64)
    data[:, :_BIN_COUNT] = residuals + snrs[:, None] * np.sqrt(_POWER_FRACTIONS[:_BIN_COUNT])
    if not np.isfinite(data).all():  # the kernel derives indices from these values
        raise ValueError("The reference fit is not finite: the whitened data contain a NaN or an infinity.")

    spins = np.empty((len(fits), 2, len(LN_MASS_RATIOS)), np.float32)
    ridges = np.empty((*spins.shape, len(SPIN_OFFSETS)), np.float32)
    best_residuals, waveform = np.zeros_like(data), np.zeros((_TIME_DERIVATIVE + 1, _PADDED_COUNT), np.float32)
    constants = arrays.curves, _POWER_FRACTIONS, SPIN_OFFSETS.numpy(), waveform, np.empty(_PADDED_COUNT, np.complex64)
    for i, (spin, snr) in enumerate(zip(arrays.chi_eff[indices].tolist(), snrs.tolist(), strict=True)):
        _fit_profile(*constants, references[i], data[i], spin, snr, spins[i], ridges[i], best_residuals[i])
    return {"ridge_spin": spins, "ridge": ridges, "ridge_residual": best_residuals[:, :_BIN_COUNT]}


@compile_function
def _compute_overlaps(rows: Float32Array, target: int) -> tuple[float, ...]:
    """The overlaps of the pair at `target` with the time, mass and spin derivatives, and the last two's metric."""
    target_time = target_mass = target_spin = mass_mass = mass_spin = spin_spin = ZERO
    for i in range(rows.shape[1]):
        phase, log_amplitude = rows[target, i], rows[target + 1, i]
        mass_phase, mass_amplitude = rows[_MASS_DERIVATIVE, i], rows[_MASS_DERIVATIVE + 1, i]
        spin_phase, spin_amplitude = rows[_SPIN_DERIVATIVE, i], rows[_SPIN_DERIVATIVE + 1, i]
        target_time += phase * rows[_TIME_DERIVATIVE, i]
        target_mass += phase * mass_phase + log_amplitude * mass_amplitude
        target_spin += phase * spin_phase + log_amplitude * spin_amplitude
        mass_mass += mass_phase * mass_phase + mass_amplitude * mass_amplitude
        mass_spin += mass_phase * spin_phase + mass_amplitude * spin_amplitude
        spin_spin += spin_phase * spin_phase + spin_amplitude * spin_amplitude
    return target_time, target_mass, target_spin, mass_mass, mass_spin, spin_spin


@compile_function
def _interpolate_waveform(
    curves: Float32Array,
    ratio: int,
    shift: float,
    spin: float,
    reference: Float32Array,
    power_fractions: Float32Array,
    rows: Float32Array,
) -> None:
    """Fill `rows` for the mass ratio at index `ratio`, `spin`, and the reference's ln chirp mass plus `shift`."""
    spin_position, mean_difference = (spin - _FIRST_SPIN) / _SPIN_STEP, ZERO
    column = np.uint64(min(max(spin_position, 0.0), curves.shape[2] - 2.0))
    node_shift, last_node = np.float32(shift / _MASS_STEP), np.float32(curves.shape[3] - 2)
    for part in range(2):
        lower, upper = curves[part, ratio, column], curves[part, ratio, column + np.uint64(1)]
        for i in range(_BIN_COUNT):
            position = min(max(reference[_NODE_POSITION, i] + node_shift, ZERO), last_node)
            node = min(np.uint32(np.int32(position)), np.uint32(len(lower) - 2))  # also for a NaN
            mass_change, spin_change = lower[node + np.uint32(1)] - lower[node], upper[node] - lower[node]
            change = mass_change * (position - np.float32(node)) + spin_change * np.float32(spin_position - column)
            rows[_DIFFERENCE + part, i] = lower[node] - reference[part, i] + change
            rows[_MASS_DERIVATIVE + part, i] = mass_change * np.float32(1 / _MASS_STEP)
            rows[_SPIN_DERIVATIVE + part, i] = spin_change * np.float32(1 / _SPIN_STEP)

    amplitude, time_derivative, log_ratio = rows[_AMPLITUDE], rows[_TIME_DERIVATIVE], rows[_DIFFERENCE + 1]
    for i in range(len(amplitude)):
        mean_difference += log_ratio[i] * power_fractions[i]
    total = total_frequency = variance = ZERO
    for i in range(len(amplitude)):
        log_ratio[i] = min(max(log_ratio[i] - mean_difference, np.float32(-4)), np.float32(1.5))
        value = compute_exp(log_ratio[i]) * math.sqrt(power_fractions[i])
        amplitude[i], total = value, total + value * value
        total_frequency += value * value * reference[_FREQUENCY, i]
    for i in range(len(amplitude)):
        amplitude[i] /= math.sqrt(total)
        time_derivative[i] = (reference[_FREQUENCY, i] - total_frequency / total) * amplitude[i]
        variance += time_derivative[i] * time_derivative[i]
    for i in range(len(amplitude)):
        time_derivative[i] /= math.sqrt(max(variance, np.float32(1e-9)))
    for index in range(_RELATIVE_DATA):
        row, is_phase = rows[index], index % 2 == 0
        limit, amplitude_part, time_part = np.float32(1e30 if is_phase else 8), ZERO, ZERO
        for i in range(len(row)):
            row[i] = min(max(row[i], -limit), limit) * amplitude[i]
            amplitude_part, time_part = amplitude_part + row[i] * amplitude[i], time_part + row[i] * time_derivative[i]
        time_part = time_part if is_phase else ZERO
        for i in range(len(row)):
            row[i] -= amplitude_part * amplitude[i] + time_part * time_derivative[i]


@compile_function
def _correlate_data(data: Complex64Array, rows: Float32Array, heterodyned: Complex64Array) -> np.complex64:
    """Return the complex SNR, and fill the rows whose overlap with a derivative is half the gradient of ln SNR^2."""
    snr, amplitude = np.complex64(0), rows[_AMPLITUDE]
    for i in range(len(data)):
        turns = -rows[_DIFFERENCE, i] * _TURNS_PER_RADIAN / max(amplitude[i], np.float32(1e-20))
        heterodyned[i] = data[i] * compute_rotation(turns)
        snr += scale_complex(heterodyned[i], amplitude[i])
    factor = scale_complex(snr.conjugate(), np.float32(1 / max(square_magnitude(snr), 9.0)))
    for i in range(len(data)):
        relative = heterodyned[i] * factor
        rows[_RELATIVE_DATA, i], rows[_RELATIVE_DATA + 1, i] = relative.imag, relative.real
    return snr


@compile_kernel
def _fit_profile(
    curves: Float32Array,
    power_fractions: Float32Array,
    spin_offsets: Float32Array,
    rows: Float32Array,
    heterodyned: Complex64Array,
    reference: Float32Array,
    data: Complex64Array,
    reference_spin: float,
    snr: float,
    spins: Float32Array,
    ridge: Float32Array,
    residual: Complex64Array,
) -> None:
    """Write one event's `spins`, `ridge` and `residual`. `rows` and `heterodyned` are scratch space."""
    scaled_width, best_score = SPIN_PRIOR_WIDTH * max(snr, 4.0), -1e30
    prior_precision = 1 / (scaled_width * scaled_width)
    for ratio in range(curves.shape[1]):
        spin, shift, slope, error = reference_spin, 0.0, 0.0, 0.0
        for iteration in range(_FIT_STEP_COUNT + len(spin_offsets)):
            column = iteration - _FIT_STEP_COUNT
            offset = spin_offsets[column] * error if column >= 0 else 0.0
            _interpolate_waveform(
                curves, ratio, shift - slope * offset, spin + offset, reference, power_fractions, rows
            )
            complex_snr = _correlate_data(data, rows, heterodyned) if column >= -1 else np.complex64(0)
            target, sign = (_RELATIVE_DATA, 1.0) if column >= -1 else (_DIFFERENCE, -1.0)
            overlaps = _compute_overlaps(rows, target)
            time_gradient, mass_overlap, spin_overlap, mass_metric, cross_metric, spin_precision = overlaps
            mass_gradient, mass_precision = sign * mass_overlap, mass_metric + 0.05
            mass_step = mass_gradient / mass_precision
            if column < 0:
                slope = cross_metric / mass_precision
                precision = max(spin_precision - slope * slope * mass_precision, 0.0) + prior_precision
                gradient = sign * spin_overlap - slope * mass_gradient
                step = min(max((gradient - prior_precision * spin) / precision, -0.5), 0.5)
                step = min(max(spin + step, -1.0), 1.0) - spin
                spin, shift = spin + step, shift + min(max(mass_step - slope * step, -0.5), 0.5)
                error = min(max(1 / (math.sqrt(precision) * max(snr, 4.0)), 0.01), 0.25)
                spins[0, ratio], spins[1, ratio] = spin, math.log(error)
                continue
            power = square_magnitude(complex_snr)
            snr_squared = power + max(power, 9.0) * (time_gradient * time_gradient + mass_step * mass_gradient)
            ridge[0, ratio, column] = snr_squared - snr * snr
            ridge[1, ratio, column] = shift - slope * offset + min(max(mass_step, -0.3), 0.3)
            score = snr_squared - (spin + offset) * (spin + offset) / (SPIN_PRIOR_WIDTH * SPIN_PRIOR_WIDTH)
            if score > best_score:
                best_score, phase = score, math.atan2(complex_snr.imag, complex_snr.real)
                for i in range(_BIN_COUNT):
                    step = time_gradient * rows[_TIME_DERIVATIVE, i] + mass_step * rows[_MASS_DERIVATIVE, i]
                    rotation = compute_rotation(-(phase + step / rows[_AMPLITUDE, i]) / math.tau)
                    residual[i] = heterodyned[i] * rotation - np.float32(math.sqrt(snr_squared) * rows[_AMPLITUDE, i])
