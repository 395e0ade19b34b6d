import pytest
from bilby.gw.prior import CalibrationPriorDict
from events import write_envelope

from chirpsift import InputError
from chirpsift.simulator.calibration import DetectorCalibration
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.priors.bilby_adapter import build_calibration, build_joint_prior
from chirpsift.simulator.priors.joint import GlitchPrior
from chirpsift.simulator.priors.prior_text import PriorText

BANDS = {"H1": (20.0, 1000.0), "V1": (20.0, 1000.0)}
GLITCHES = [GlitchPrior.build_default(name, 0.5, model=AntiGlitch()) for name in BANDS]


def format_priors(detector):
    priors = CalibrationPriorDict.constant_uncertainty_spline(0.05, 0.02, 25, 400, 5, detector)
    return "".join(f"{name} = {prior}\n" for name, prior in priors.items())


@pytest.mark.parametrize(("detector", "sign"), [("H1", -1), ("L1", -1), ("K1", -1), ("V1", 1)])
def test_from_envelope_with_detector_convention(detector, sign, tmp_path):
    """bilby_pipe's defaults: Virgo's envelope multiplies the template, and the others' divide it."""
    text = write_envelope(tmp_path / "envelope.txt", 0.05, 0.04).read_text()
    expected = [1.02**sign - 1] * 10 + [0.01 * sign] * 10
    assert DetectorCalibration.from_envelope(detector, text, (20, 1000)).mean.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("trusted", [True, False])
def test_build_calibration_with_recalib_entries(trusted):
    file = PriorText(format_priors("V1") + format_priors("L1"), "file", trusted)
    [(detector, calibration)] = build_calibration(file, BANDS).items()
    assert detector == "V1"
    assert calibration.sigma.tolist() == [0.05] * 5 + [0.02] * 5
    assert (calibration.spline.minimum_frequency, calibration.spline.maximum_frequency) == pytest.approx((25, 400))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recalib_V1_phase_1 = Uniform(-0.1, 0.1)", "must be Gaussian or fixed"),
        ("recalib_V1_frequency_1 = 30", "equally spaced"),
        ("recalib_V1_amplitude_5 = 0", "recalib_V1_phase_5 is missing"),
        ("recalib_V1_gain = 0", "unknown parameter recalib_V1_gain"),
    ],
)
def test_build_calibration_with_bad_entry(line, expected):
    with pytest.raises(InputError, match=expected):
        build_calibration(PriorText(format_priors("V1") + line, "file", True), BANDS)


def test_build_joint_prior_with_isotropic_detector_frame():
    text = "azimuth = Uniform(0, 2 * np.pi)\nzenith = Sine()\nH1_time = Uniform(99.9, 100.1)\n" + format_priors("V1")
    binary, _ = build_joint_prior(PriorText(text, "file", True), GLITCHES[1:], 100.0, None)
    assert (binary.extrinsic.sky_frame, binary.extrinsic.time_detector) == (None, "H1")
    assert binary.get_bounds(100.0)["H1_time"] == pytest.approx((99.9, 100.1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("zenith = Sine()\nra = 1", "not ra with those"),
        ("zenith = Uniform(0, 180)", "outside its range"),
        ("zenith = 1", "need two detectors"),
        ("H1_time = 100\ngeocent_time = 100", "only one of"),
    ],
)
def test_build_joint_prior_with_bad_detector_frame(text, expected):
    with pytest.raises(InputError, match=expected):
        build_joint_prior(PriorText(text, "file", True), GLITCHES[1:], 100.0, None)
