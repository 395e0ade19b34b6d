"""The output of the fast or the exact mode for one segment."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pandas as pd

from chirpsift.infer.diagnostics.flags import Flag


class GlitchEvidence(NamedTuple):
    """The evidence for a glitch in one detector."""

    probability: float  # posterior
    log_bayes_factor: float | None = None  # of a glitch in this detector, against none
    log_bayes_factor_err: float | None = None
    bound: Literal["lower", "upper"] | None = None  # set if the Bayes factor is only a bound of that kind


@dataclass(frozen=True, kw_only=True)
class ExactStatistics:
    """The exact mode's entries of summary.json. The field names are the stored keys. Logarithms are natural."""

    ess: float  # effective sample size
    draws: int  # number of weighted samples
    pareto_k: float | None  # tail index of the importance weights
    efficiency: float  # ESS per sample of the initial proposal
    efficiency_draws: int  # number of samples on which `efficiency` was measured
    likelihood_evaluations: int
    failed_waveforms: int
    rescues: list[str]  # the proposal adaptation stages that ran, in order
    nodes: int  # number of relative-binning frequencies
    log_likelihood_err: float  # relative binning against the full-resolution likelihood
    log_bayes_factor: float  # against Gaussian noise
    log_bayes_factor_err: float
    distinct_samples: int  # distinct rows of the resampled posterior
    log_bayes_factor_signal: float  # against noise and glitches without a signal
    log_bayes_factor_signal_err: float
    sampled_glitches: dict[str, list[float]]  # the GPS interval of each glitch component, by column prefix
    glitch_components: list[dict[str, Any]]  # those that were marginalised


@dataclass(frozen=True)
class InferenceOutput:
    posterior: pd.DataFrame  # equal weights
    glitch: dict[str, GlitchEvidence]  # by detector
    flags: list[Flag]
    statistics: ExactStatistics | None = None  # None in fast mode
    weighted_samples: pd.DataFrame | None = None  # the exact mode's samples, with a `log_weight` column
    reference_snr: float | None = None  # set if the reference was refitted to data less the marginalised glitches
