"""A loss that calibrates the marginal posterior of the distance.

Maximum likelihood fits the distance conditional on the true masses and sky position. Inference conditions it on sampled
ones, which fit the data slightly worse, and so bias the distance upwards by about 2%.
"""

import torch
from torch import Tensor, nn

from chirpsift.infer.compression.summary import DataSummary
from chirpsift.infer.network.flow import Flow, Posterior
from chirpsift.infer.network.mixture import LogisticMixture
from chirpsift.types import Parameters

_COORDINATE = "ln_distance"
_SAMPLE_COUNT = 12
_THRESHOLD_COUNT = 4
_BRIER_WEIGHT = 4000  # the Brier score is about 50 times less sensitive to a shift than the log-density


def get_calibrated_conditioner(flow: Flow) -> nn.Module:
    return flow.get_conditioner(_COORDINATE)


def compute_calibration_loss(flow: Flow, summary: DataSummary, truth: Parameters, generator: torch.Generator) -> Tensor:
    """The conditional's negative log-density, plus the marginal's Brier score at thresholds sampled from it."""
    posterior = flow(summary)
    samples = posterior.sample_coordinates([_SAMPLE_COUNT + _THRESHOLD_COUNT], generator, last_name=_COORDINATE)
    thresholds = samples[_COORDINATE][_SAMPLE_COUNT:]
    mixtures = _build_conditional(posterior, {name: values[:_SAMPLE_COUNT] for name, values in samples.items()})
    brier_score = estimate_brier_score(mixtures.cdf(thresholds[:, None, None]), truth[_COORDINATE] < thresholds)
    return _BRIER_WEIGHT * brier_score - _build_conditional(posterior, truth).log_prob(truth[_COORDINATE]).mean()


def estimate_brier_score(probabilities: Tensor, outcomes: Tensor) -> Tensor:
    """Of the mean of `probabilities`, (thresholds, samples, events), over samples. `outcomes` is (thresholds, events).

    Products of distinct samples' errors give an unbiased estimate of the squared mean error.
    """
    errors, sample_count = probabilities - outcomes[:, None].float(), probabilities.shape[1]
    return (errors.sum(1).square() - errors.square().sum(1)).mean() / (sample_count * (sample_count - 1))


def _build_conditional(posterior: Posterior, coordinates: Parameters) -> LogisticMixture:
    count, matrix = posterior.count_steps(_COORDINATE), posterior.compute_step_matrix(coordinates)
    steps = posterior.features.steps
    return posterior.flow.build_mixtures(posterior.contexts, matrix, steps, slice(count - 1, count))[0]
