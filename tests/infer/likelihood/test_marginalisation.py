"""The integral over the extrinsic parameters."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from events import build_blip_parameters, fit_segment_reference, simulate_event
from scipy.special import i0e, logsumexp, ndtri, softmax

from chirpsift.infer.exact.likelihood_setup import build_likelihood
from chirpsift.infer.exact.problem_setup import build_problem
from chirpsift.infer.likelihood.marginalisation import IntegrationSize
from chirpsift.infer.sampling.proposals import Points
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.detectors import compute_sidereal_time
from chirpsift.simulator.numerics import index_parameters, to_parameter_batch
from chirpsift.simulator.priors.joint import GlitchPrior, JointPrior, NativePrior, Uniform
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior
from chirpsift.simulator.waveforms import WaveformGenerator, project_onto_detectors


@pytest.mark.parametrize(
    ("detectors", "marginalises_phase"),
    [(("H1", "L1"), True), (("H1", "L1", "V1"), False), (("L1",), True)],
)
def test_marginalise_extrinsic_against_monte_carlo(detectors, marginalises_phase, model, rng):
    """For one binary beside a faint glitch, against draws from the prior at full resolution."""
    injection = simulate_event(2.5, {"L1": build_blip_parameters(6, 0.02)}, detectors=detectors)
    prior = get_named_prior("gw151012")
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 4.0, (30.0, 130.0))
    native = NativePrior(prior)
    native.extrinsic = replace(
        native.extrinsic, time=Uniform(0.0, 0.04), phase=None if marginalises_phase else Uniform(0.5, 0.5)
    )
    joint = JointPrior(native, (GlitchPrior.build_default("L1", 1.0),))
    problem = build_problem(segment, fit_segment_reference(model, segment, prior), joint, WaveformGenerator())
    parameterisation = problem.parameterisation
    values = {name: torch.tensor([value]).double() for name, value in injection.truth.items()}
    glitch = {name: torch.tensor([value]).double() for name, value in build_blip_parameters(6, 0.02).items()}
    x = np.zeros((1, parameterisation.latent_prior.dimensions))
    x[:, :9] = torch.special.ndtri(torch.from_numpy(native.encode(values)))
    x[:, -5:] = parameterisation.glitch_components[0].encode(glitch)
    points = Points(np.ones(200, int), x.repeat(200, 0))
    likelihood = build_likelihood(problem, points, 7, 0.01)
    source, _, log_density = parameterisation.decode_source(points.take(slice(1)))
    estimate = logsumexp(likelihood(points, IntegrationSize(500, 5), rng).log_likelihood) - np.log(200) - log_density[0]

    # The distance prior depends on the masses, so the reference draws have masses near the injection's.
    near = {"chirp_mass": (27.5, 28.5), "mass_ratio": (0.58, 0.62)}
    draws = SourcePrior(**prior.model_dump() | near).sample(150_000, rng)
    # Each draw is averaged over 40 times, 1 ms apart.
    draws["time"] = torch.from_numpy(rng.uniform(0, 0.001, len(draws["ra"])))
    frequencies, sidereal_time = segment.grid.frequencies, compute_sidereal_time(segment.gps)
    time_shifts = torch.exp(2j * torch.pi * frequencies[:, None] * torch.arange(40) / 1000).cfloat()
    strain = problem.compute_polarisations(source, frequencies).cfloat()
    glitch_model = problem.compute_glitches([glitch], 1)
    residual, terms = (problem.data - glitch_model[0]).cfloat(), []
    for rows in torch.arange(len(draws["ra"])).split(1000):
        batch = index_parameters(draws, rows)
        signal = project_onto_detectors(strain, batch, frequencies, sidereal_time, problem.detectors)
        signal = signal * problem.whitening_filter.float()
        match = ((residual * signal.conj()).sum(1) @ time_shifts).numpy()
        norm = torch.view_as_real(signal).square().sum((1, 2, 3)).numpy()[:, None]
        terms.append((np.log(i0e(abs(match))) + abs(match) if marginalises_phase else match.real) - norm / 2)
    weights = np.exp(np.concatenate(terms).astype(float)).mean(1)
    error = weights.std() / weights.mean() / np.sqrt(len(weights))
    assert error < 0.08
    assert estimate == pytest.approx(
        np.log(weights.mean()) + float(problem.compute_log_likelihood(glitch_model)), abs=3.5 * error + 0.02
    )


@pytest.mark.parametrize(("theta_jn", "others"), [(0.3, ()), (1.5, ()), (0.3, ("K1", "V1"))])
def test_ring_proposal_against_uniform_sectors(theta_jn, others, model, rng):
    """For a loud signal, the ring proposal has the same mean as uniform draws on each ring, and a lower variance."""
    injection = simulate_event(20 if others else 40, theta_jn=theta_jn, detectors=("H1", "L1", *others))
    prior = get_named_prior("bbh")
    segment, native = condition_strain(injection.strain, injection.gps, injection.psd, 4.0), NativePrior(prior)
    fit = fit_segment_reference(model, segment, prior, glitch=False)
    problem = build_problem(segment, fit, JointPrior(native, ()), WaveformGenerator())
    points = Points(np.zeros(200, int), ndtri(native.encode(to_parameter_batch(injection.truth))).repeat(200, 0))
    likelihood = build_likelihood(problem, points, 40, 0.01)
    coherent = likelihood(points, IntegrationSize(500, 33), rng).log_likelihood
    tables = likelihood.extrinsic.tables
    single_sector = tables.sector_antenna[..., :1].copy()
    likelihood.extrinsic = replace(likelihood.extrinsic, tables=tables._replace(sector_antenna=single_sector))
    uniform = likelihood(points, IntegrationSize(500, 33), rng).log_likelihood
    assert logsumexp(coherent) == pytest.approx(
        logsumexp(uniform), abs=4 * np.hypot(coherent.std(), uniform.std()) / 200**0.5
    )
    assert coherent.std() < uniform.std()


def test_marginalise_extrinsic_with_merger_time_bounds(model, rng):
    injection, prior = simulate_event(15), get_named_prior("bbh")
    segment, native = condition_strain(injection.strain, injection.gps, injection.psd, 4.0), NativePrior(prior)
    problem = build_problem(
        segment, fit_segment_reference(model, segment, prior), JointPrior(native, ()), WaveformGenerator()
    )
    points = Points(np.zeros(200, int), ndtri(native.encode(to_parameter_batch(injection.truth))).repeat(200, 0))

    def compute_integral(bounds):
        likelihood = build_likelihood(replace(problem, merger_time_bounds=bounds), points, 15, 0.01)
        return logsumexp(likelihood(points, IntegrationSize(300, 15), rng).log_likelihood)

    unbounded, near, far = (
        compute_integral(bounds) for bounds in (problem.merger_time_bounds, (-0.03, 0.07), (-1, -0.05))
    )
    assert near == pytest.approx(unbounded, abs=0.05)
    assert far < unbounded - 30


@pytest.mark.parametrize("options", [{}, {"ModeArray": [(2, 2), (2, -2), (3, 3), (3, -3)]}])
def test_phase_grid_against_sampled_phase(options, model, rng):
    """For one unequal, inclined binary beside a glitch."""
    source = {"chirp_mass": 30.0, "mass_ratio": 0.35, "theta_jn": 1.2}
    injection, prior = (
        simulate_event(12, {"L1": build_blip_parameters(8, 0.0)}, approximant="IMRPhenomXPHM", **source),
        get_named_prior("bbh"),
    )
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 4.0, (25.0, 300.0))
    joint = JointPrior(NativePrior(prior), (GlitchPrior.build_default("L1", 1.0),))
    waveform = WaveformGenerator(approximant="IMRPhenomXPHM", options=options)
    with_harmonics = build_problem(segment, fit_segment_reference(model, segment, prior), joint, waveform)
    sampled_phase = replace(with_harmonics, parameterisation=replace(with_harmonics.parameterisation, harmonics={}))
    assert len(with_harmonics.parameterisation.harmonics) == (2 if options else 4)

    x = np.zeros((400, 15))
    x[:, :9] = ndtri(joint.binary.encode(to_parameter_batch(injection.truth)))
    x[:, 9] = ndtri((np.arange(400) + 0.5) / 400)  # the phase
    x[:, 10:] = with_harmonics.parameterisation.glitch_components[0].encode(
        to_parameter_batch(build_blip_parameters(8, 0.0))
    )
    estimates = []
    for problem, columns in ((sampled_phase, x), (with_harmonics, np.delete(x, 9, 1))):
        points = Points(np.ones(400, int), columns)
        likelihood = build_likelihood(problem, points, 12, 0.01)
        values, extrinsic = likelihood(points, IntegrationSize(1000, 31), rng)
        phase = likelihood.decode_source(points, extrinsic, rng)["phase"].numpy()
        estimates.append((logsumexp(values), softmax(values) @ np.exp(1j * phase[:, None] * [1, 2, 4])))
    assert estimates[0][0] == pytest.approx(estimates[1][0], abs=0.05)
    np.testing.assert_allclose(estimates[0][1], estimates[1][1], atol=0.15)
