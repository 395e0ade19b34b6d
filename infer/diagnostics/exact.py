"""Checks of the exact mode, which need the likelihood or the importance weights."""

import numpy as np
import torch

from chirpsift.infer.diagnostics.flags import Flag
from chirpsift.infer.diagnostics.residuals import find_residual_anomalies
from chirpsift.infer.likelihood.evaluator import BatchCounts
from chirpsift.infer.likelihood.extrinsic_samples import JointSamples
from chirpsift.infer.likelihood.joint import JointLikelihood
from chirpsift.infer.sampling.deadline import compute_rows_until
from chirpsift.infer.sampling.importance_sampler import MAX_DRAW_COUNT, SamplerOutput
from chirpsift.infer.sampling.pareto import MAX_PARETO_K, estimate_pareto_k, has_heavy_tail
from chirpsift.simulator.binary import compute_time_to_merger
from chirpsift.simulator.data.conditioning import TAPER_DURATION
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.simulator.numerics import compute_inner_product, index_parameters

LOG_LIKELIHOOD_TOLERANCE = 0.1  # of relative binning against full resolution
_MIN_SIGNAL_LOG_BAYES_FACTOR = 3.0
_GLITCH_LOG_BAYES_FACTOR = 20.0  # is also required of a signal that lies entirely under glitch components
_MAX_FAILURE_RATE = 0.005  # of waveforms
_MIN_FAILURE_COUNT = 5  # in one batch, for its rate to be tested separately

UNFINISHED_SEARCH = Flag(
    "low_ess", "The SMC search of the prior timed out, so a mode may be missing. Raise --max-time."
)


def check_sampler_output(output: SamplerOutput, target_ess: int) -> list[Flag]:
    flags, draws = [], output.draws
    remedy = "Raise --max-time or lower --ess."
    if output.stop_reason == "draw_limit":
        remedy = f"The sampler stores at most {MAX_DRAW_COUNT:,} draws. Lower --ess."
    if draws.ess < target_ess:
        flags.append(
            Flag("low_ess", f"Sampling reached ess={draws.ess:.0f}, below the target of {target_ess}. {remedy}")
        )
    elif output.stop_reason != "converged":
        message = f"Sampling stopped at ess={draws.ess:.0f}, before independent draws had verified it."
        flags.append(Flag("low_ess", f"{message} {remedy}"))
    if has_heavy_tail(draws) and (pareto_k := estimate_pareto_k(draws.weight)) is not None:
        message = (
            f"The importance weights have pareto_k={pareto_k:.2f}, above {MAX_PARETO_K}, and one draw holds "
            f"{draws.weight.max():.1%} of the posterior. The ESS and the evidence's error may be too optimistic."
        )
        option = "--max-time" if output.stop_reason == "deadline" else "--ess"
        flags.append(Flag("heavy_tail", f"{message} Raise {option}."))
    if output.missed_fraction:
        message = (
            f"An independently adapted replicate put {output.missed_fraction:.0%} of the posterior where the "
            "proposal rarely draws, and adaptation ended without agreement. A mode may be missing."
        )
        flags.append(Flag("halves_disagree", message))
    return flags


def check_waveform_failures(batches: list[BatchCounts]) -> list[Flag]:
    """Each batch is also tested, because adaptation moves later proposals away from where waveforms fail."""
    total = BatchCounts(*map(sum, zip(*batches, strict=True)))
    for counts in (total, *(batch for batch in batches if batch.failed >= _MIN_FAILURE_COUNT)):
        if counts.failed > _MAX_FAILURE_RATE * counts.evaluated:
            scope = "" if counts is total else " from one proposal"
            message = f"LALSimulation failed to generate {counts.failed} of {counts.evaluated} waveforms{scope}"
            return [Flag("likelihood_error", f"{message}, so part of the prior is missing.")]
    return []


class FullResolutionCheck:
    """The likeliest of 200 posterior samples, and 11 others, evaluated without relative binning."""

    def __init__(self, likelihood: JointLikelihood, draws: JointSamples, rng: np.random.Generator, deadline: float):
        self.problem = problem = likelihood.problem
        rows = draws.resample(200, rng)
        draws = draws.take(np.append(rows[np.argmax(draws.auxiliary.log_likelihood[rows])], rows[:11]))
        source = likelihood.decode_source(draws.points, draws.auxiliary, rng)
        signal = compute_rows_until(
            lambda rows: problem.compute_signal(index_parameters(source, rows)), len(draws), deadline
        )
        draws = draws.take(slice(len(signal)))
        model = signal + problem.compute_glitches(problem.parameterisation.decode_glitches(draws.points), len(draws))
        absorbed = problem.compute_absorbed_signal(signal)
        absorbed_power = compute_inner_product(signal, absorbed).real.sum(-1)
        exact = problem.compute_log_likelihood(model) + absorbed_power / 2
        errors = exact - torch.from_numpy(draws.auxiliary.log_likelihood)
        self.log_likelihood_error = float(errors.abs().max())
        self.signal, self.residual = signal[0], problem.data - model[0] + absorbed[0]
        self.absorbed_fraction = float(absorbed_power[0] / signal[0].norm().square().clamp(min=1e-30))
        self.merger_time = float(source["time"][0])
        available_time = problem.grid.bands[0].duration - POST_TRIGGER_DURATION - TAPER_DURATION / 2
        is_before_segment = compute_time_to_merger(source["chirp_mass"][0], problem.grid.frequencies) > available_time
        self.missing_snr = float(self.signal[:, is_before_segment].norm())

    def get_flags(self, noise_free_detectors: tuple[str, ...]) -> list[Flag]:
        problem, flags = self.problem, []
        if not self.log_likelihood_error <= LOG_LIKELIHOOD_TOLERANCE:
            message = (
                f"Relative binning has log_likelihood_err={self.log_likelihood_error:.2f}, above the tolerance of "
                f"{LOG_LIKELIHOOD_TOLERANCE}."
            )
            flags.append(Flag("likelihood_error", message))
        if self.missing_snr > 1:
            message = f"An SNR of {self.missing_snr:.1f} of the inspiral precedes the segment."
            flags.append(Flag("likelihood_error", f"{message} Raise --duration or --fmin."))
        batch = self.residual[None], self.signal[None], problem.whitening_filter[None]
        [anomalies] = find_residual_anomalies(
            problem.grid, problem.detectors, *batch, noise_free=[noise_free_detectors]
        )
        if anomalies:
            message = f"The best fit's residual is inconsistent with Gaussian noise: {'; '.join(anomalies)}."
            flags.append(Flag("residual", message))
        return flags


def check_signal(log_bayes_factor: float, absorbed_fraction: float = 0.0) -> list[Flag]:
    """`absorbed_fraction` of the signal's squared SNR lies under glitch components, whose errors can mimic a signal."""
    threshold = _MIN_SIGNAL_LOG_BAYES_FACTOR + round(_GLITCH_LOG_BAYES_FACTOR * absorbed_fraction)
    message = f"No significant signal: log_bayes_factor_signal={log_bayes_factor:.1f} is below {threshold:g}. "
    if threshold > _MIN_SIGNAL_LOG_BAYES_FACTOR:
        message += f"Glitch components cover {absorbed_fraction:.0%} of the best fit's squared SNR. "
    return [Flag("no_signal", f"{message}Check the trigger time, --gps.")] if log_bayes_factor < threshold else []
