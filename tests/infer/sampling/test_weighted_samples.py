import numpy as np
import pytest
from sampling_problems import UNIMODAL

from chirpsift.infer.sampling.weighted_samples import NoAuxiliary, WeightedSamples


def test_weighted_samples_with_zero_weights(rng):
    draws = WeightedSamples(UNIMODAL.prior.sample(4, rng), np.array([-np.inf, 0, -np.inf, np.log(3)]), NoAuxiliary())
    assert draws.log_evidence == pytest.approx(0)
    assert np.bincount(draws.resample(400, rng)).tolist() == [0, 100, 0, 300]
