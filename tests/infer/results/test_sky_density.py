import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from chirpsift.infer.results.sky_density import compute_sky_areas

SQUARE_DEGREES = np.degrees(1) ** 2
# Each case: a sampler of (ra, sin dec), whose area element is 1, and the exact area in steradians at a credible level.
CASES = {
    "ellipse_across_ra_0": (
        lambda rng: (rng.normal(0, 0.02, 5000), rng.normal(0, 0.005, 5000)),
        lambda level: -2 * np.pi * np.log(1 - level) * 0.02 * 0.005,
    ),
    "ring": (
        lambda rng: (rng.uniform(0, 2 * np.pi, 5000), rng.normal(0.7, 0.005, 5000)),
        lambda level: 4 * np.pi * 0.005 * norm.ppf(0.5 + level / 2),
    ),
    "arc": (
        lambda rng: (rng.normal(0, 0.4, 5000), rng.normal(0.7, 0.01, 5000)),
        lambda level: -2 * np.pi * np.log(1 - level) * 0.4 * 0.01,
    ),
}


def build_posterior(ra, sin_dec):
    return pd.DataFrame({"ra": ra % (2 * np.pi), "dec": np.arcsin(sin_dec), "luminosity_distance": 500.0})


@pytest.mark.parametrize("case", CASES)
def test_compute_sky_areas_against_known_areas(case, rng):
    sample_positions, compute_area = CASES[case]
    areas = compute_sky_areas(build_posterior(*sample_positions(rng)))
    for level in (50, 90):
        assert 0.95 < areas[str(level)] / (compute_area(level / 100) * SQUARE_DEGREES) < 1.3


def test_compute_sky_areas_with_repeated_samples(rng):
    posterior = build_posterior(*CASES["arc"][0](rng))
    assert compute_sky_areas(pd.concat([posterior] * 3)) == pytest.approx(compute_sky_areas(posterior))


def test_compute_sky_areas_with_fixed_position():
    assert compute_sky_areas(build_posterior(np.ones(100), np.zeros(100))) is None
