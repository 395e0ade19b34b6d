import numpy as np
import oracles
import pytest
from events import build_blip_parameters, covers_truth, simulate_event

from chirpsift import InputError
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.priors.bilby_adapter import FilePrior, FlowCoordinateFilePrior
from chirpsift.simulator.priors.source import SourcePrior

GPS = 1126259462.0


@pytest.fixture
def write_prior_file(tmp_path):
    def write(*lines):
        (tmp_path / "event.prior").write_text("\n".join(lines))
        return tmp_path / "event.prior"

    return write


def run_inference(model, injection, **kwargs):
    return model.infer(injection.strain, injection.gps, injection.psd, **{"seed": 0, "ess": 300} | kwargs)


def test_file_prior_posterior_against_native_prior(model, write_prior_file):
    path = write_prior_file(
        "mass_1_source = Uniform(minimum=15, maximum=60)",
        "mass_2_source = Uniform(minimum=8, maximum=50)  # a comment",
        "luminosity_distance = bilby.gw.prior.UniformComovingVolume("
        "name='luminosity_distance', minimum=100, maximum=3000)",
    )
    native = SourcePrior(mass_frame="source", mass_1=(15, 60), mass_2=(8, 50), distance=(100, 3000))
    injection = simulate_event(12, {"L1": build_blip_parameters(30, -0.1)})
    actual, expected = (run_inference(model, injection, prior=prior, ess=800, duration=8) for prior in (path, native))
    error = np.hypot(actual.summary["log_bayes_factor_err"], expected.summary["log_bayes_factor_err"])
    assert abs(actual.summary["log_bayes_factor"] - expected.summary["log_bayes_factor"]) < 3.5 * error
    for name in ("chirp_mass", "mass_ratio", "chi_eff", "luminosity_distance", "L1_glitch_gamma"):
        assert (
            abs(actual.posterior[name].median() - expected.posterior[name].median())
            < 0.2 * expected.posterior[name].std()
        )


def build_binary_prior(model, path):
    config = AnalysisConfig(gps=GPS, prior=path)
    return AnalysisRequest.from_config(config, ("H1", "L1"), model.metadata).joint_prior.binary


@pytest.mark.parametrize(
    "lines",
    [
        ["chirp_mass = Uniform(10, 60)", "mass_ratio = Uniform(0.2, 1)", "a_1 = Uniform(0, 0.99)", "tilt_1 = Sine()"],
        ["chirp_mass = Constraint(20, 50)", "mass_1 = Constraint(5, 60)", "chi_eff = Constraint(-0.1, 1)"],
    ],
)
def test_flow_coordinate_prior_density_against_samples(lines, model, write_prior_file, rng):
    prior = build_binary_prior(model, write_prior_file(*lines))
    assert isinstance(prior, FlowCoordinateFilePrior)
    source, _, log_density = prior.decode(rng.random((200_000, prior.size)))
    weight, samples = np.exp(log_density), prior.sample(50_000, rng)
    assert weight.mean() == pytest.approx(1, abs=0.01)
    for name in ("chirp_mass", "mass_ratio", "a_1", "tilt_2"):
        levels = [np.average(source[name] < q, weights=weight) for q in np.quantile(samples[name], [0.1, 0.5, 0.9])]
        np.testing.assert_allclose(levels, [0.1, 0.5, 0.9], atol=0.012)


@pytest.mark.parametrize(
    "line",
    [
        "a_2 = Uniform(0, 0.8)",
        "tilt_1 = Uniform(0, np.pi)",
        "chi_1 = Uniform(-0.5, 0.5)",
        "theta_jn = 0.3",
        "mass_1 = Uniform(20, 50)",
        "redshift = Constraint(0, 0.5)",
    ],
)
def test_build_joint_prior_with_non_default_marginals(line, model, write_prior_file):
    assert isinstance(build_binary_prior(model, write_prior_file(line)), FilePrior)


def test_flow_coordinate_prior_evidence_against_file_prior(model, write_prior_file):
    injection, lines = (
        simulate_event(12, {"L1": build_blip_parameters(30, -0.1)}),
        ["chirp_mass = Uniform(20, 40)", "L1_f = Uniform(50, 200)"],
    )
    actual, expected = (
        run_inference(
            model,
            injection,
            prior=write_prior_file(*lines, *extra_lines),
            duration=4,
            fmax=400,
            glitch_probability={"H1": 0},
        )
        for extra_lines in ([], ["cos_theta_jn = Uniform(-1, 1)"])
    )
    error = np.hypot(actual.summary["log_bayes_factor_err"], expected.summary["log_bayes_factor_err"])
    assert abs(actual.summary["log_bayes_factor"] - expected.summary["log_bayes_factor"]) < 3.5 * error


def test_infer_with_fixed_parameters_aligned_spins_and_wide_glitch_prior(model, write_prior_file):
    aligned = {"tilt_1": 0.0, "tilt_2": 0.0}
    injection = simulate_event(15, {"L1": build_blip_parameters(70, -0.2, 150, 200)}, **aligned)
    path = write_prior_file(
        *(f"{name} = {injection.truth[name]!r}" for name in ("ra", "dec", "luminosity_distance")),
        *(f"chi_{i} = Uniform(minimum=-0.9, maximum=0.9)" for i in (1, 2)),
        "chi_eff = Constraint(minimum=0.3, maximum=1)",
        "H1_glitch = 0",
        "L1_A = Uniform(minimum=0, maximum=500)",
        "L1_f = Uniform(minimum=15, maximum=1000)",
        "L1_gamma = Uniform(minimum=0, maximum=1000)",
    )
    result = run_inference(model, injection, prior=path, approximant="IMRPhenomD", fmin=25, fmax=512, duration=4)
    posterior, rows = result.posterior, result.posterior.drop_duplicates()[:10]
    [flag] = result.summary["flags"]
    assert flag["code"] == "prior_edge"
    assert "chi_1 = 0.9" in flag["message"]  # the mass near chi_eff = 0.3 is at the flag's threshold
    assert result.build_request().get_bounds()["chi_eff"][0] == 0.3 <= posterior["chi_eff"].min()
    assert covers_truth(result, injection.truth, ("chirp_mass", "chi_eff", "L1_glitch_gamma", "L1_glitch_frequency"))
    for name in ("ra", "dec", "luminosity_distance"):
        np.testing.assert_allclose(posterior[name], injection.truth[name])
    assert posterior["chi_eff"].min() >= 0.3
    assert posterior["chi_p"].max() < 1e-9
    assert not posterior["H1_glitch"].any()
    np.testing.assert_allclose(rows["log_likelihood"], oracles.compute_log_likelihoods(result, rows), atol=0.1)


def test_infer_with_wide_time_prior_and_no_rival_merger(model, write_prior_file):
    injection, log_bayes_factors = simulate_event(16), []
    for half_width in (0.1, 0.4):
        time_prior = f"geocent_time = Uniform(minimum={GPS - half_width}, maximum={GPS + half_width})"
        result = run_inference(model, injection, prior=write_prior_file(time_prior), fmax=256, duration=4)
        assert "anneal" not in result.summary["rescues"]
        log_bayes_factors.append(result.summary["log_bayes_factor"])
    assert log_bayes_factors[0] - log_bayes_factors[1] == pytest.approx(np.log(4), abs=0.3)


def test_infer_with_signal_outside_training_range(model, write_prior_file):
    injection = simulate_event(14, chirp_mass=150.0, time=0.25)
    path = write_prior_file(
        "chirp_mass = Uniform(minimum=20, maximum=250)",
        f"geocent_time = Uniform(minimum={GPS - 0.3}, maximum={GPS + 0.3})",
    )
    result = run_inference(model, injection, prior=path, glitch=False, fmax=256, duration=4)
    assert "anneal" in result.summary["rescues"]
    assert result.summary["flags"] == []
    assert covers_truth(result, injection.truth)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["chirpmass = Uniform(minimum=20, maximum=40)"], "unknown parameter chirpmass"),
        (["L1_glitch_freq = Uniform(minimum=20, maximum=40)"], "cannot use L1_glitch_freq"),
        (["chirp_mass = Uniform(20,"], "at line 1"),
        (["# spins", "a_1 = 0.2", "a_2"], "at line 3: it is not of the form"),
        (
            ["mass_1 = 30", "mass_2 = 20", "mass_ratio = Uniform(minimum=0.1, maximum=1)"],
            "two mass parameters",
        ),
        (["geocent_time = Uniform(minimum=-0.1, maximum=0.1)"], "GPS time near the trigger"),
        (["mass_1 = Constraint(minimum=1, maximum=2)"], "leave almost none"),
    ],
)
def test_build_joint_prior_with_invalid_file(lines, message, write_prior_file, model):
    with pytest.raises(InputError, match=message):
        build_binary_prior(model, write_prior_file(*lines))


def test_infer_with_aligned_approximant_and_precessing_prior(model):
    with pytest.raises(InputError, match="needs aligned spins"):
        run_inference(model, simulate_event(15), approximant="IMRPhenomD")
