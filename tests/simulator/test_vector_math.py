import numpy as np
from numba import njit

from chirpsift.simulator.vector_math import compute_exp, compute_log, compute_rotation


@njit
def evaluate_functions(x, exponentials, logarithms, rotations):
    for i in range(len(x)):
        exponentials[i] = compute_exp(x[i])
        logarithms[i], rotations[i] = compute_log(exponentials[i]), compute_rotation(x[i])


def test_vector_math_matches_numpy(rng):
    x = np.r_[rng.uniform(-80, 80, 5000), rng.uniform(-1, 1, 5000), 0, 0.5].astype(np.float32)
    exponentials, logarithms, rotations = np.empty_like(x), np.empty_like(x), np.empty(len(x), np.complex64)
    evaluate_functions(x, exponentials, logarithms, rotations)
    x = x.astype(float)
    assert (abs(exponentials / np.exp(x) - 1) < 1e-7 * (3 + abs(x))).all()
    assert (abs(logarithms - np.log(exponentials.astype(float))) < 2e-7 * (1 + abs(x))).all()
    np.testing.assert_allclose(rotations, np.exp(2j * np.pi * x), atol=2e-6, rtol=0)
