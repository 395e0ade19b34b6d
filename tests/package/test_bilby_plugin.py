"""bilby.run_sampler(sampler="chirpsift"), on bilby's own simulated data."""

import bilby
import numpy as np
import pytest
from bilby.core.prior import Uniform
from bilby_antiglitch.likelihood import GravitationalWaveTransientPlusGlitch
from bilby_antiglitch.source import antiglitch

from chirpsift import InputError

GPS = 1126259462.0
SOURCE = {
    **{"chirp_mass": 30.0, "mass_ratio": 0.8, "luminosity_distance": 2200.0, "geocent_time": GPS},
    **{"a_1": 0.3, "a_2": 0.2, "tilt_1": 1.0, "tilt_2": 2.0, "phi_12": 1.0, "phi_jl": 4.0},
    **{"theta_jn": 0.5, "psi": 2.1, "phase": 0.4, "ra": 1.4, "dec": -1.2},
}


def build_inputs(source_model=bilby.gw.source.lal_binary_black_hole):
    bilby.core.utils.random.seed(0)
    arguments = {"waveform_approximant": "IMRPhenomPv2", "reference_frequency": 50.0, "minimum_frequency": 20.0}
    generator = bilby.gw.WaveformGenerator(4, 512, GPS - 2.5, source_model, waveform_arguments=arguments)
    interferometers = bilby.gw.detector.InterferometerList(["H1", "L1"])
    interferometers.set_strain_data_from_power_spectral_densities(512, 4, GPS - 2.5)
    interferometers[1].minimum_frequency = 25
    interferometers.inject_signal(waveform_generator=generator, parameters=SOURCE, raise_error=False)
    priors = bilby.gw.prior.BBHPriorDict()
    priors["chirp_mass"] = bilby.gw.prior.UniformInComponentsChirpMass(20, 45, name="chirp_mass")
    priors["luminosity_distance"] = bilby.core.prior.PowerLaw(2, 100, 6000, name="luminosity_distance")
    priors["geocent_time"] = Uniform(GPS - 0.1, GPS + 0.1)
    return interferometers, generator, priors


def run_sampler(likelihood, priors, directory):
    options = {"ess": 200, "samples": 200, "seed": 0, "save": False}
    return bilby.run_sampler(likelihood, priors, sampler="chirpsift", outdir=str(directory), **options)


def build_scaled_model(factor):
    def compute_polarisations(
        frequency_array, mass_1, mass_2, luminosity_distance, a_1, tilt_1, phi_12, a_2, tilt_2, phi_jl, theta_jn, phase,
        **kwargs,
    ):  # fmt: skip
        arguments = mass_1, mass_2, luminosity_distance / factor, a_1, tilt_1, phi_12, a_2, tilt_2, phi_jl, theta_jn
        return bilby.gw.source.lal_binary_black_hole(frequency_array, *arguments, phase, **kwargs)

    return compute_polarisations


@pytest.fixture(scope="module")
def plain_result(tmp_path_factory):
    interferometers, generator, priors = build_inputs()
    likelihood = bilby.gw.GravitationalWaveTransient(interferometers, generator)
    return run_sampler(likelihood, priors, tmp_path_factory.mktemp("bilby"))


def test_run_sampler_with_plain_likelihood(plain_result):
    assert plain_result.meta_data["chirpsift"]["reweighting_efficiency"] > 0.99
    assert not any("glitch" in name for name in plain_result.posterior)
    for name in ("chirp_mass", "luminosity_distance", "geocent_time"):
        assert plain_result.posterior[name].min() < SOURCE[name] < plain_result.posterior[name].max()


def test_run_sampler_with_marginalisation_and_detector_frame(plain_result, tmp_path):
    interferometers, generator, priors = build_inputs()
    del priors["ra"], priors["dec"]
    priors |= {"zenith": bilby.core.prior.Sine(), "azimuth": Uniform(-np.pi, np.pi)}
    likelihood = bilby.gw.GravitationalWaveTransient(
        interferometers,
        generator,
        priors=priors,
        phase_marginalization=True,
        time_marginalization=True,
        reference_frame="L1H1",
    )
    result = run_sampler(likelihood, priors, tmp_path)
    assert result.meta_data["chirpsift"]["reweighting_efficiency"] > 0.99
    assert result.log_bayes_factor == pytest.approx(plain_result.log_bayes_factor, abs=0.4)
    row = result.posterior.iloc[0].to_dict()
    assert row["log_likelihood"] == pytest.approx(likelihood.log_likelihood_ratio(row))
    assert np.isfinite(result.posterior["log_prior"]).all()


def test_run_sampler_with_antiglitch_likelihood(tmp_path):
    interferometers, generator, priors = build_inputs()
    glitch, livingston = {"A": 30.0, "f": 80.0, "gamma": 4.0, "phi": 4.0, "tc": GPS - 0.3}, interferometers[1]
    psd = np.where(livingston.frequency_mask, livingston.power_spectral_density_array, np.inf)
    livingston.power_spectral_density = bilby.gw.detector.PowerSpectralDensity(livingston.frequency_array, psd)
    livingston.strain_data.frequency_domain_strain += antiglitch(
        frequency_array=livingston.frequency_array, psd=psd, tstart=GPS - 2.5, **glitch
    )
    ranges = {"A": (5, 100), "f": (30, 200), "gamma": (1, 15), "phi": (0, 2 * np.pi), "tc": (GPS - 0.4, GPS - 0.2)}
    priors |= {f"L1_{name}": Uniform(*bounds) for name, bounds in ranges.items()}
    result = run_sampler(GravitationalWaveTransientPlusGlitch(interferometers, generator), priors, tmp_path)
    assert result.meta_data["chirpsift"]["reweighting_efficiency"] > 0.95
    assert 0.3 < np.mean(result.posterior["L1_phi"] > np.pi) < 0.7  # the model has period pi
    for name in ("A", "f", "tc"):
        assert result.posterior[f"L1_{name}"].min() < glitch[name] < result.posterior[f"L1_{name}"].max()


def test_run_sampler_with_slightly_different_waveform(plain_result, tmp_path):
    """Under a prior uniform in volume, a waveform that is louder by a factor multiplies the evidence by its cube."""
    interferometers, generator, priors = build_inputs()
    generator.frequency_domain_source_model = build_scaled_model(1.04)
    result = run_sampler(bilby.gw.GravitationalWaveTransient(interferometers, generator), priors, tmp_path)
    assert result.meta_data["chirpsift"]["reweighting_efficiency"] < 0.9
    assert result.log_bayes_factor - plain_result.log_bayes_factor == pytest.approx(3 * np.log(1.04), abs=0.1)


def test_run_sampler_with_very_different_waveform(tmp_path):
    interferometers, generator, priors = build_inputs()
    generator.frequency_domain_source_model = build_scaled_model(2)
    with pytest.raises(InputError, match="differs too much"):
        run_sampler(bilby.gw.GravitationalWaveTransient(interferometers, generator), priors, tmp_path)
