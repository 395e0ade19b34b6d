import numpy as np
import pandas as pd
import pytest

from chirpsift import InputError
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.diagnostics.prior_edges import check_prior_edges
from chirpsift.infer.request import AnalysisRequest


def create_request(model, tmp_path, prior_text):
    (tmp_path / "user.prior").write_text(prior_text)
    return AnalysisRequest.from_config(
        AnalysisConfig(gps=1e9, prior=tmp_path / "user.prior"), ("H1", "L1"), model.metadata
    )


def test_get_bounds_of_prior_file(model, tmp_path):
    lines = [
        "a_1 = Uniform(0, 0.5)",
        "a_2 = Uniform(0, 0.99)",
        "total_mass = Constraint(20, 90)",
        "psi = Uniform(0, np.pi)",
        "ra = Uniform(1, 2)",
        "dec = 0.3",
    ]
    request = create_request(model, tmp_path, "\n".join(lines))
    bounds = {name: edges for name, edges in request.get_bounds().items() if edges != (None, None)}
    assert set(bounds) == {"a_1", "total_mass", "ra", "chirp_mass", "mass_ratio", "luminosity_distance", "geocent_time"}
    assert bounds["a_1"] == (None, pytest.approx(0.5))
    assert bounds["mass_ratio"] == (pytest.approx(0.05), None)
    samples = request.joint_prior.binary.sample(2000, np.random.default_rng(0))
    [flag] = check_prior_edges(pd.DataFrame(samples), {name: bounds[name] for name in ("a_1", "total_mass")})
    assert "a_1 = 0.5 and total_mass = 90" in flag.message


@pytest.mark.parametrize(
    "line",
    [
        "dec = Uniform(-90, 90)",
        "ra = 197.45",
        "theta_jn = Uniform(0, 180)",
        "tilt_1 = Constraint(0, 90)",
        "cos_tilt_2 = Uniform(-2, 1)",
        "H1_glitch_phase = Uniform(0, 360)",
    ],
)
def test_prior_file_with_angle_out_of_range(line, model, tmp_path):
    with pytest.raises(InputError, match=f"{line.split()[0]} spans .* radians"):
        create_request(model, tmp_path, line).get_bounds()
