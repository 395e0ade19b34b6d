"""The flags of the exact mode."""

from dataclasses import replace

import numpy as np
from events import build_blip_parameters, get_flag_codes, simulate_event
from exact_runs import run_exact
from sampling_problems import build_draws
from scipy import stats

from chirpsift.infer.diagnostics.exact import check_sampler_output, check_waveform_failures
from chirpsift.infer.likelihood.evaluator import BatchCounts
from chirpsift.infer.sampling.importance_sampler import SamplerOutput
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import WaveformGenerator


def test_check_sampler_output_with_timeout(rng):
    heavy = build_draws(stats.pareto.ppf((np.arange(4000) + 0.5) / 4000, 1.1), rng)
    output = SamplerOutput(heavy, heavy.log_evidence_error, heavy, [], stop_reason="deadline")
    assert [flag.code for flag in check_sampler_output(output, 10)] == ["low_ess", "heavy_tail"]
    light = replace(output, draws=build_draws(1 + rng.random(4000), rng))
    assert [flag.code for flag in check_sampler_output(light, 10)] == ["low_ess"]


def test_check_waveform_failures_under_one_proposal():
    assert check_waveform_failures([BatchCounts(100, 1), BatchCounts(50_000, 20)]) == []
    [flag] = check_waveform_failures([BatchCounts(1000, 100), BatchCounts(50_000, 0)])
    assert "100 of 1000" in flag.message


def test_residual_flag_with_unmodelled_glitch(model):
    assert get_flag_codes(
        run_exact(model, simulate_event(15, {"L1": build_blip_parameters(10, -0.25)}), glitch=False)
    ) == ["residual"]


def test_residual_flag_with_wrong_psd(model):
    injection = simulate_event(15)
    injection.psd["H1"] = Spectrum(injection.psd["H1"].frequencies, 2 * injection.psd["H1"].psd)
    assert get_flag_codes(run_exact(model, injection)) == ["residual"]


def test_prior_edge_flag_with_truncating_prior(model):
    result = run_exact(model, simulate_event(15), prior=SourcePrior(chirp_mass=(15, 26), distance=(100, 3000)))
    assert get_flag_codes(result) == ["prior_edge"]
    assert result.posterior["chirp_mass"].max() <= 26


def test_low_ess_flag_with_timeout(model):
    assert "low_ess" in get_flag_codes(run_exact(model, simulate_event(15), ess=100_000, max_time=0.01))


def test_likelihood_error_flag_with_inspiral_longer_than_segment(model):
    result = run_exact(
        model, simulate_event(30, chirp_mass=9.0, a_1=0.1, a_2=0.1), duration=4, glitch=False, ess=30, max_time=3
    )
    assert any("precedes the segment" in flag["message"] for flag in result.summary["flags"])


def test_infer_with_failing_waveforms(model, monkeypatch):
    compute_polarisations, failure_counts = WaveformGenerator.compute_polarisations, []

    def fail_at_high_spin(self, source, frequencies, spacing=None):
        strain, fails = compute_polarisations(self, source, frequencies, spacing), source["a_1"] > 0.9
        if spacing is not None:
            strain[fails] = np.nan
            failure_counts.append(int(fails.sum()))
        return strain

    injection = simulate_event(12)
    monkeypatch.setattr(WaveformGenerator, "compute_polarisations", fail_at_high_spin)
    result = model.infer(injection.strain, injection.gps, injection.psd, "bbh", False, ess=50, seed=0, workers=1)
    set_up_waveform_count = 2 * 11 + 32
    assert 0 <= sum(failure_counts) - result.summary["failed_waveforms"] <= set_up_waveform_count
    assert result.summary["failed_waveforms"] > result.summary["draws"] - len(result.weighted)
    assert "likelihood_error" in get_flag_codes(result)
