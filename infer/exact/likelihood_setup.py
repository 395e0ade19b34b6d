"""From an `InferenceProblem` to a relative-binning likelihood that meets a tolerance."""

import math

import torch
from torch import Tensor

from chirpsift.infer.likelihood.extrinsic import build_extrinsic_tables
from chirpsift.infer.likelihood.joint import LOUD_GLITCH_SNR, JointLikelihood
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.likelihood.relative_binning import choose_nodes
from chirpsift.infer.sampling.deadline import allocate_time, compute_rows_until
from chirpsift.infer.sampling.proposals import Points
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.numerics import compute_phasor, compute_power, index_parameters
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Parameters

BINNING_TOLERANCE = 0.01  # the SNR of a waveform's interpolation error, which is also the error in ln L
TEST_WAVEFORM_TIME_FRACTION = 0.15  # of the remaining time, at most, for each set of test waveforms
_TEST_WAVEFORM_COUNT = 32
_MAX_NODE_SPACING = 0.06  # in ln f


def build_likelihood(
    problem: InferenceProblem,
    typical_points: Points,
    snr: float,
    tolerance: float,
    deadline: float = math.inf,
) -> JointLikelihood:
    """With nodes that resolve, to `tolerance`, the waveforms of `typical_points` at `snr` and the prior's glitches."""
    parameterisation, frequencies = problem.parameterisation, problem.grid.frequencies
    source = parameterisation.decode_allowed_sources(typical_points, _TEST_WAVEFORM_COUNT)
    heterodyne = _compute_heterodyne(source, frequencies)
    mean_filter = problem.whitening_filter.square().mean(0).sqrt()
    polarisations = heterodyne.conj() * compute_rows_until(
        lambda rows: problem.compute_polarisations(index_parameters(source, rows), frequencies),
        len(source["phase"]),
        allocate_time(deadline, TEST_WAVEFORM_TIME_FRACTION),
    )
    polarisations = polarisations[polarisations.isfinite().all(-1).all(-1)]
    waveforms = polarisations[:, 0] + 0.7 * polarisations[:, 1]
    waveforms *= snr / compute_power(waveforms * mean_filter).sum(-1, keepdim=True).sqrt().clamp(min=1e-30)
    max_spacing = _choose_node_spacing(parameterisation, typical_points, snr, tolerance)
    binning = choose_nodes(frequencies, waveforms, mean_filter, max_spacing, tolerance)

    # The SNR series are critically sampled only if the signal has decayed by fmax. A low fmax needs oversampling.
    fmax = problem.grid.bands[0].high
    extrinsic = build_extrinsic_tables(
        prior=parameterisation.binary.extrinsic,
        merger_time_bounds=problem.merger_time_bounds,
        detectors=problem.detectors,
        gps=problem.gps,
        max_frequency=max(fmax, min(4 * fmax, DEFAULT_BAND[1])),
        snr=snr,
        has_analytic_phase=parameterisation.phase_multiplier != 0,
    )
    return JointLikelihood(problem, binning, heterodyne, extrinsic, waveforms)


def _choose_node_spacing(
    parameterisation: Parameterisation, typical_points: Points, snr: float, tolerance: float
) -> float:
    """The largest spacing in ln f that resolves every glitch component."""
    spacing, glitches = _MAX_NODE_SPACING, parameterisation.decode_glitches(typical_points)
    for component, glitch in zip(parameterisation.glitch_components, glitches, strict=True):
        width = component.prior.min_feature_width
        if glitch["snr"].min() > LOUD_GLITCH_SNR:  # then the data constrain its shape
            ranges = {name: (float(values.min()), float(values.max())) for name, values in glitch.items()}
            width = max(width, component.prior.model.narrowest(ranges) / 2)
        max_snr = max([snr, *(float(fit["snr"]) for fit in component.fits)])
        # A cubic spline's relative error is about (spacing / width)^4 / 300.
        spacing = min(spacing, width * min((300 * tolerance / max_snr) ** 0.25, 0.5))
    return spacing


def _compute_heterodyne(source: Parameters, frequencies: Tensor) -> Tensor:
    """The unit phasor of the binary of median chirp mass, face-on and without precession or higher modes."""
    reference = index_parameters(source, source["chirp_mass"].argsort()[len(source["chirp_mass"]) // 2, None])
    for i in (1, 2):
        aligned_spin = reference[f"a_{i}"] * reference[f"tilt_{i}"].cos()
        reference |= {f"a_{i}": aligned_spin.abs(), f"tilt_{i}": math.pi * (aligned_spin < 0).double()}
    reference["theta_jn"] = 0 * reference["theta_jn"]
    strain = WaveformGenerator().compute_polarisations(reference, frequencies)[0, 0]
    last_index = max(int((strain.nan_to_num() != 0).sum()) - 1, 0)  # the waveform is 0 above the ringdown
    return compute_phasor(strain.angle().nan_to_num()[torch.arange(len(strain)).clamp(max=last_index)])
