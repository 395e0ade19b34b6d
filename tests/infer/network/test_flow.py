import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from chirpsift.infer.fast import sample_parameters
from chirpsift.infer.network import flow as flow_module
from chirpsift.infer.network.domain import FlowDomain
from chirpsift.infer.network.flow import Flow, FlowSettings, Layout
from chirpsift.simulator.numerics import index_parameters, select_by_prefix
from chirpsift.simulator.priors.source import Support
from chirpsift.train.config import NoiseSettings, TrainingConfig
from chirpsift.train.features import unpack_examples
from chirpsift.train.simulation import ExampleSource


@pytest.fixture(scope="module")
def examples(model):
    """Events in the model's own detectors and waveforms."""
    settings = TrainingConfig.parse_stored(model.metadata.training["config"], "model").simulation
    changes = {"group": 16, "higher_modes": settings.higher_modes * (len(model.metadata.approximants) > 1)}
    settings = settings.model_copy(update=changes | {"noise": NoiseSettings(later_runs=settings.noise.later_runs)})
    return ExampleSource(settings, model.checkpoint.bank).simulate_examples(768, np.random.default_rng(12345))


def test_flow_as_lazy_distribution(model, examples):
    summary, _ = unpack_examples(examples)
    posterior = model.checkpoint.flow(summary)
    samples = posterior.sample((3,))
    assert samples.shape == (3, 768, len(model.checkpoint.flow.names))
    assert posterior.log_prob(samples).isfinite().all()


def test_flow_samples_within_prior_support(model, examples):
    summary, _ = unpack_examples(examples)
    source, glitch = sample_parameters(model.checkpoint.flow(summary), 20, torch.Generator().manual_seed(0))
    support, mass, q = Support(summary.prior.double()), source["chirp_mass"], source["mass_ratio"]
    for value, (low, high) in (
        (mass, support.compute_chirp_mass_range(q)),
        (source["luminosity_distance"], support.compute_distance_range(mass, q)),
    ):
        assert ((value > low * 0.999) & (value < high * 1.001)).all()
    assert not glitch["snr"][:, summary.present * summary.glitches[:, None] == 0].any()


def test_shipped_flow_calibration_and_precision(model, examples):
    summary, _ = unpack_examples(examples)
    source, glitch = sample_parameters(model.checkpoint.flow(summary), 100, torch.Generator().manual_seed(0))
    truth, jitter = select_by_prefix(examples, "source"), np.random.default_rng(0).random(768)
    for name, samples in source.items():
        ranks = ((samples < truth[name]).sum(0).numpy() + jitter) / 101
        assert stats.kstest(ranks, "uniform").pvalue > 1e-3 / len(source), name
    is_loud = summary.network_snr > 12
    assert source["chirp_mass"].log().std(0)[is_loud].median() < 0.05  # up to 0.5 under the priors
    probability, present = (glitch["snr"] > 0).double().mean(0), examples["glitch.snr"] > 0
    assert (probability - present.double()).abs().mean() < 0.06


def compute_torch_terms(posterior, coordinates):
    """Coordinates that require a gradient bypass every kernel of the steps."""
    terms = posterior.compute_log_prob_terms({name: v.clone().requires_grad_() for name, v in coordinates.items()})
    return {name: term.detach() for name, term in terms.items()}


def test_kernel_density_matches_torch(model, examples):
    rows = (examples["snr"].norm(dim=1) < 60).nonzero()[::16, 0]  # float32 rounding grows with the squared SNR
    summary, _ = unpack_examples(index_parameters(examples, rows))
    posterior = model.checkpoint.flow(summary)
    coordinates = posterior.sample_coordinates([21], torch.Generator().manual_seed(0))
    actual, expected = posterior.compute_log_prob_terms(coordinates), compute_torch_terms(posterior, coordinates)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
    assert (sum(actual.values()) - sum(expected.values())).abs().median() < 1e-4


def test_kernel_samples_follow_conditionals(model, examples):
    """Each conditional CDF, evaluated in torch, must make the samples uniform and independent."""
    flow = model.checkpoint.flow
    posterior = flow(unpack_examples(index_parameters(examples, slice(0, None, 96)))[0])
    coordinates = posterior.sample_coordinates([2000], torch.Generator().manual_seed(0))
    matrix = posterior.compute_step_matrix(coordinates)
    mixtures, steps = flow.build_mixtures(posterior.contexts, matrix, posterior.features.steps)
    is_bounded, is_present = steps.is_periodic[:, 0, 0, 0] == 0, steps.is_present.flatten(1) > 0
    quantiles = mixtures.cdf(steps.value).flatten(1)
    for values, rows in zip(quantiles[is_bounded], is_present[is_bounded], strict=True):
        assert not rows.any() or stats.kstest(values[rows], "uniform").pvalue > 1e-3 / len(quantiles)
    correlations = quantiles[is_bounded & is_present.all(1)].corrcoef().triu(1)
    assert correlations.abs().max() < 4.5 / quantiles.shape[1] ** 0.5


def test_flow_samples_with_threads_and_after_pickling(model, examples, monkeypatch):
    posterior = model.checkpoint.flow(unpack_examples(examples)[0].select_event(0))
    expected = posterior.sample_coordinates([1000], torch.Generator().manual_seed(0))
    monkeypatch.setattr(flow_module, "count_threads", lambda task_count: 3)
    actual = pickle.loads(pickle.dumps(posterior)).sample_coordinates([1000], torch.Generator().manual_seed(0))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_flow_with_three_detectors_and_other_windows(model):
    settings = TrainingConfig.read("default").simulation.model_copy(update={"virgo": 1, "group": 4})
    examples = ExampleSource(settings, model.checkpoint.bank).simulate_examples(32, np.random.default_rng(0))
    rows = (examples["summary.present"].all(1) & (examples["summary.glitches"] > 0)).nonzero()[:4, 0]
    summary, domain = unpack_examples(index_parameters(examples, rows))[0], FlowDomain((-0.5, 0.5), (-1.0, 0.5))
    settings = FlowSettings(embedding=8, blocks=1, large=7, small=5, components=3)
    posterior = Flow(settings, Layout.from_summary(summary, domain), domain).eval().requires_grad_(False)(summary)
    coordinates = posterior.sample_coordinates([50], torch.Generator().manual_seed(0))
    assert len(coordinates) == 14 + 3 * 6
    assert 0.1 < coordinates["time"].abs().max() <= 0.5
    assert coordinates["V1_glitch"].any()
    expected = compute_torch_terms(posterior, coordinates)
    # The mean, because an untrained flow samples glitch times at which the phase's anchor loses float32 digits.
    for name, term in posterior.compute_log_prob_terms(coordinates).items():
        assert (term - expected[name]).abs().mean() < 2e-3, name
