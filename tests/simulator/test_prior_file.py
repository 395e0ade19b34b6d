import bilby
import numpy as np
import pytest

from chirpsift import InputError
from chirpsift.simulator.priors.prior_file import read_priors
from chirpsift.simulator.priors.prior_text import PriorText


def test_read_priors_untrusted_against_trusted():
    text = """
    chirp_mass = bilby.gw.prior.UniformInComponentsChirpMass(name='chirp_mass', minimum=25, maximum=100)
    mass_1 = Constraint(name='mass_1', minimum=5, maximum=1e2)  # a comment
    chi_1 = bilby.gw.prior.AlignedSpin(name='chi_1', a_prior=Uniform(minimum=0, maximum=0.99))
    luminosity_distance = bilby.gw.prior.UniformSourceFrame(name='luminosity_distance', minimum=1e2, maximum=5e3)
    psi = Uniform(name='psi', minimum=-np.pi / 2, maximum=np.pi / 2, boundary='periodic')
    ra = 1.2
    """
    actual, expected = (read_priors(PriorText(text, "test", trusted)) for trusted in (False, True))
    assert list(map(type, actual.values())) == list(map(type, expected.values()))
    for name in actual.keys() - {"mass_1"}:
        assert actual[name].rescale(0.3) == pytest.approx(expected[name].rescale(0.3))


def assert_same_priors(actual, expected):
    assert {name: type(prior) for name, prior in actual.items()} == {name: type(p) for name, p in expected.items()}
    for name, prior in expected.items():
        assert (actual[name].minimum, actual[name].maximum) == pytest.approx((prior.minimum, prior.maximum))
        if not isinstance(prior, bilby.core.prior.Constraint):
            assert actual[name].rescale(0.3) == pytest.approx(prior.rescale(0.3))


def test_read_priors_untrusted_with_to_file_output(tmp_path):
    expected = {
        "chi_1": bilby.gw.prior.AlignedSpin(name="chi_1", num_interp=100000),
        "psi": bilby.core.prior.Uniform(np.float64(0.5), np.float64(1.5), latex_label=r"$\psi$"),
    }
    bilby.core.prior.PriorDict(dict(expected)).to_file(str(tmp_path), "saved")
    text = (tmp_path / "saved.prior").read_text()
    assert "num_interp=100000" in text
    assert_same_priors(read_priors(PriorText(text, "test", trusted=False)), expected)


def test_read_priors_untrusted_with_latex_and_integers():
    priors = read_priors(PriorText("ra = 1\na_1 = Uniform(0, 1, latex_label='$\\xi$')", "test", trusted=False))
    assert (priors["ra"].peak, priors["a_1"].maximum) == (1, 1)
    with pytest.raises(InputError, match="line 1"):
        read_priors(PriorText("chi_1 = AlignedSpin(num_interp=10000000000)", "test", trusted=False))


def test_read_priors_untrusted_with_published_files(data):
    paths = sorted((data / "bilby").glob("*.prior"))
    assert paths
    for path in paths:
        actual = read_priors(PriorText(path.read_text(), path.name, trusted=False))
        assert_same_priors(actual, bilby.core.prior.PriorDict(filename=str(path)))
