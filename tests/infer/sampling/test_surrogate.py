import numpy as np
from sampling_problems import UNIMODAL, compute_identity_features

from chirpsift.infer.sampling.surrogate import LikelihoodSurrogate


def test_likelihood_surrogate_accuracy_near_mode(rng):
    training_points, test_points = (
        UNIMODAL.build_proposal(0.5, width).sample(count, rng) for width, count in ((0.07, 8000), (0.05, 500))
    )
    surrogate = LikelihoodSurrogate.from_points(compute_identity_features, training_points, np.ones(8000)).fit_values(
        training_points, UNIMODAL(training_points, rng).log_likelihood, rng
    )
    expected = UNIMODAL(test_points, rng).log_likelihood
    assert np.std(surrogate(test_points) - expected) < 0.25 * np.std(expected)
