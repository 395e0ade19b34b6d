import numpy as np
import pytest
from scipy import stats

from chirpsift.infer.reweighting import compute_prior_weights, find_reweighting_limit
from chirpsift.simulator.priors.bilby_adapter import build_joint_prior
from chirpsift.simulator.priors.joint import GlitchPrior, JointPrior
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import SourcePrior

GPS = 1126259462.0
SKY_AND_SPINS = f"""
chirp_mass = Uniform(20, 40)
mass_ratio = Uniform(0.3, 1)
a_1 = Uniform(0, 0.7)
cos_tilt_2 = Uniform(-0.5, 1)
phi_jl = Uniform(-2, 3)
luminosity_distance = PowerLaw(1, 400, 1500)
azimuth = Uniform(0, 4)
zenith = Sine()
H1_time = Uniform({GPS - 0.07}, {GPS + 0.07})
"""
SOURCE_MASSES = """
mass_1_source = Uniform(25, 40)
mass_2_source = Uniform(15, 25)
luminosity_distance = bilby.gw.prior.UniformSourceFrame(400, 1500, name="luminosity_distance")
"""


def build_prior(text):
    glitches = [GlitchPrior.build_default(name, 0.5) for name in ("H1", "L1")]
    binary, glitches = build_joint_prior(PriorText(text, "test", True), glitches, GPS, None)
    return JointPrior(binary, tuple(glitches))


@pytest.mark.parametrize("text", [SKY_AND_SPINS, SOURCE_MASSES])
def test_prior_weights_reproduce_file_prior(text, rng):
    prior = build_prior(text)
    assert find_reweighting_limit(prior) is None
    source = SourcePrior(chirp_mass=(15, 42), mass_ratio=(0.28, 1), distance=(300, 1600)).sample(15000, rng)
    weights, expected = compute_prior_weights(prior, source), prior.binary.sample(3000, rng)
    expected["phi_jl"] %= 2 * np.pi
    rows = rng.choice(len(weights), 500, replace=True, p=weights / weights.sum())
    for name in source.keys() - {"phase"}:
        assert stats.ks_2samp(source[name][rows], expected[name]).statistic < 0.1, name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chi_1 = Uniform(-0.5, 0.5)", "precessing"),
        ("psi = 1", "fixed"),
        ("chirp_mass = Uniform(3, 9)", "chirp_mass"),
        (f"geocent_time = Uniform({GPS - 0.2}, {GPS})", "times"),
        ("L1_glitch_snr = Uniform(5, 50)", "glitch"),
    ],
)
def test_reweighting_limit_with_prior_outside_training(text, message):
    assert message in find_reweighting_limit(build_prior(text))
