import pytest
from events import fit_segment_reference, simulate_event

from chirpsift.infer.exact.problem_setup import build_problem
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.priors.joint import JointPrior, NativePrior
from chirpsift.simulator.priors.source import get_named_prior, load_named_priors
from chirpsift.simulator.waveforms import WaveformGenerator


@pytest.mark.parametrize("name", load_named_priors())
def test_select_phase_marginalisation_with_higher_modes(name, model):
    injection, prior = simulate_event(12), get_named_prior(name)
    segment = condition_strain(injection.strain, injection.gps, injection.psd, 8.0)
    joint, waveform = JointPrior(NativePrior(prior), ()), WaveformGenerator(approximant="IMRPhenomXPHM")
    problem = build_problem(segment, fit_segment_reference(model, segment, prior), joint, waveform)
    assert len(problem.parameterisation.harmonics) == 4
