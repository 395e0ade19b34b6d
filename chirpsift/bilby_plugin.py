"""The sampler behind `bilby.run_sampler(likelihood, priors, sampler="chirpsift")`."""

import copy
import math
from typing import Any, ClassVar

import bilby
import numpy as np
import pandas as pd
from bilby.core.likelihood import _safe_likelihood_call
from bilby.core.utils import logger
from bilby.gw.likelihood import GravitationalWaveTransient
from scipy.special import logsumexp

import chirpsift
from chirpsift.errors import InputError
from chirpsift.infer.bilby_inputs import build_segment, convert_waveform_arguments, format_priors
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_priors import convert_posterior
from chirpsift.infer.results.result import Result
from chirpsift.infer.sampling.weights import compute_ess, resample_systematically
from chirpsift.simulator.priors.bilby_adapter import ANTIGLITCH_NAMES, get_antiglitch_factor
from chirpsift.simulator.priors.detector_frame import check_reference_frame

_MIN_REWEIGHTING_EFFICIENCY = 0.2
_ORIGIN = "The priors"


class Chirpsift(bilby.core.sampler.Sampler):
    """Exact inference for a GravitationalWaveTransient, or for bilby-antiglitch's subclass.

    The samples are reweighted by the given likelihood. `ess`, `samples`, `max_time`, `seed` and `model` are as in
    `chirpsift infer`, and `npool` is its `--workers`.
    """

    sampler_name = "chirpsift"
    sampling_seed_key = "seed"
    default_kwargs: ClassVar[dict[str, Any]] = {
        **{name: AnalysisConfig.get_default(name) for name in ("ess", "samples", "max_time", "seed")},
        "model": "default",
    }

    def __init__(self, *arguments: Any, **keywords: Any):
        super().__init__(*arguments, **keywords | {"use_ratio": True})

    @classmethod
    def get_expected_outputs(cls, outdir: str | None = None, label: str | None = None) -> tuple[list, list]:
        return [], []  # no checkpoints for a scheduler to transfer

    def run_sampler(self) -> bilby.core.result.Result:
        likelihood, rng = self.likelihood, np.random.default_rng(self.kwargs["seed"])
        if not isinstance(likelihood, GravitationalWaveTransient):
            raise InputError(f"chirpsift needs a GravitationalWaveTransient, not a {type(likelihood).__name__}.")
        if likelihood.calibration_marginalization:
            raise InputError("chirpsift cannot use calibration_marginalization. Give recalib_* priors instead.")
        priors = {name: prior for name, prior in self.priors.items() if name != "time_jitter"}
        priors |= {name: likelihood.priors[name] for name in likelihood.marginalized_parameters}
        result = _run_analysis(likelihood, priors, self.kwargs, self.npool or 1, int(rng.integers(2**32)))
        for flag in result.summary["flags"]:
            logger.warning(f"chirpsift: not reliable ({flag['code']}): {flag['message']}")

        distinct = result.posterior.groupby(list(result.posterior), sort=False, as_index=False).size()
        samples = _convert_samples(distinct, likelihood, priors, rng)
        unmarginalised = copy.copy(likelihood)
        for name in ("time_marginalization", "distance_marginalization", "phase_marginalization", "jitter_time"):
            setattr(unmarginalised, name, False)
        log_likelihood = _evaluate_likelihood(unmarginalised, samples.drop(columns="time_jitter", errors="ignore"))
        log_ratio, counts = log_likelihood - distinct["log_likelihood"].to_numpy(), distinct["size"].to_numpy()
        weight = np.exp(log_ratio - log_ratio.max())
        efficiency = compute_ess(weight.repeat(counts)) / counts.sum()
        if not efficiency >= _MIN_REWEIGHTING_EFFICIENCY:
            raise InputError(
                f"The likelihood differs too much from chirpsift's to reweight: the efficiency is {efficiency:.2g}, "
                f"below {_MIN_REWEIGHTING_EFFICIENCY}. Its waveform or glitch model is probably not that of "
                f"{result.summary['settings']['approximant']} from LALSimulation, with AntiGlitch."
            )
        samples = samples[self.search_parameter_keys]
        if likelihood.marginalized_parameters:
            log_likelihood = _evaluate_likelihood(likelihood, samples.assign(**self.parameters))

        rows = resample_systematically(counts * weight, counts.sum(), rng)
        self.result.samples, self.result.log_likelihood_evaluations = samples.to_numpy()[rows], log_likelihood[rows]
        self.result.log_evidence = result.summary["log_bayes_factor"] + logsumexp(log_ratio, b=counts / counts.sum())
        reweighting_error = math.sqrt(max(1 / efficiency - 1, 0) / min(result.summary["ess"], counts.sum()))
        self.result.log_evidence_err = math.hypot(result.summary["log_bayes_factor_err"], reweighting_error)
        self.result.num_likelihood_evaluations = result.summary["likelihood_evaluations"]
        self.result.meta_data["chirpsift"] = {
            "reliable": result.summary["reliable"],
            "flags": " ".join(flag["code"] for flag in result.summary["flags"]),
            "ess": result.summary["ess"],
            "reweighting_efficiency": efficiency,
        }
        return self.result


def _run_analysis(likelihood: Any, priors: dict[str, Any], options: dict[str, Any], workers: int, seed: int) -> Result:
    interferometers, arguments = likelihood.interferometers, likelihood.waveform_generator.waveform_arguments
    detectors, time_name = tuple(ifo.name for ifo in interferometers), f"{likelihood.time_reference}_time"
    if time_name not in priors:
        raise InputError(f"{_ORIGIN} have no {time_name}.")
    if likelihood.reference_frame != "sky":
        check_reference_frame(_ORIGIN, priors, [ifo.name for ifo in likelihood.reference_frame], detectors)
    bands = {}
    for ifo in interferometers:
        frequencies = ifo.frequency_array[ifo.frequency_mask]
        # bilby's waveforms are zero outside these limits. Its bands include their upper edges.
        highest = min(frequencies[-1], arguments.get("maximum_frequency") or math.inf)
        bands[ifo.name] = max(frequencies[0], arguments.get("minimum_frequency", 20.0)), highest + 0.5 / ifo.duration
    glitches = {name: 1.0 for name in getattr(likelihood, "detectors_glitch", ()) if f"{name}_A" in priors}
    fields = convert_waveform_arguments(arguments)[0]  # the reweighting accounts for any other argument
    fields |= {"glitch_probability": glitches | {"others": 0.0}} if glitches else {"glitch": False}
    fields |= {name: options[name] for name in ("ess", "samples", "max_time")} | {"seed": seed, "workers": workers}
    fields |= {key: {name: band[i] for name, band in bands.items()} for i, key in enumerate(("fmin", "fmax"))}
    fields |= {"gps": float(priors[time_name].rescale(0.5)), "duration": interferometers.duration, "prior": _ORIGIN}
    config, model = AnalysisConfig.parse(fields, "The likelihood"), chirpsift.load(options["model"])
    request = AnalysisRequest.from_config(config, detectors, model.metadata, format_priors(priors, _ORIGIN))
    result = model.analyse_segment(build_segment(interferometers, config.gps, request.bands), request)
    if extra := [entry["detector"] for entry in result.summary["glitch_components"] if entry["near_signal"]]:
        raise InputError(f"{extra[0]} has a second glitch on the inspiral, which this likelihood does not model.")
    return result


def _convert_samples(
    posterior: pd.DataFrame, likelihood: Any, priors: dict[str, Any], rng: np.random.Generator
) -> pd.DataFrame:
    """A column for each of `priors` that is not a constraint, and `time_jitter`."""
    interferometers, glitch_columns = likelihood.interferometers, {}
    for detector in [ifo.name for ifo in interferometers]:
        for suffix, name in ANTIGLITCH_NAMES.items():
            factor = get_antiglitch_factor(suffix, interferometers.duration)
            glitch_columns[f"{detector}_{suffix}"] = posterior[f"{detector}_glitch_{name}"] / factor
    marginals = {name: prior for name, prior in priors.items() if not isinstance(prior, bilby.core.prior.Constraint)}
    frame = [] if likelihood.reference_frame == "sky" else [ifo.name for ifo in likelihood.reference_frame]
    sampled = {name: prior for name, prior in marginals.items() if not prior.is_fixed}
    samples = pd.DataFrame(convert_posterior(posterior.assign(**glitch_columns), sampled, frame, rng))
    if likelihood.jitter_time:  # the offset from the nearest time of bilby's marginalisation grid
        spacing = 2 / likelihood.waveform_generator.sampling_frequency
        offsets = posterior["geocent_time"].to_numpy() - interferometers.start_time
        samples["time_jitter"] = (offsets + spacing / 2) % spacing - spacing / 2
    return samples.assign(**{name: prior.peak for name, prior in marginals.items() if prior.is_fixed})


def _evaluate_likelihood(likelihood: Any, samples: pd.DataFrame) -> np.ndarray:
    return np.array([_safe_likelihood_call(likelihood, row, use_ratio=True) for row in samples.to_dict("records")])
