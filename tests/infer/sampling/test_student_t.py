import numpy as np
from scipy import stats

from chirpsift.infer.sampling.student_t import StudentTMixture


def test_student_t_mixture_fit_with_outliers(rng):
    inliers, outliers = rng.normal(0, 0.01, (2000, 4)), rng.normal(0, 1, (40, 4))
    mixture = StudentTMixture.fit(np.concatenate([inliers, outliers]), np.ones(2040), 1, rng)
    assert np.mean(stats.norm.logpdf(inliers, 0, 0.01).sum(1) - mixture.log_prob(inliers)) < 0.3
    assert np.median(mixture.log_prob(outliers)) > -25
