import numpy as np
import pandas as pd
import pytest
from scipy import stats

from chirpsift.infer.diagnostics.prior_edges import check_prior_edges


@pytest.mark.parametrize(("removed_fraction", "is_flagged"), [(0.01, False), (0.06, True), (0.5, True)])
def test_check_prior_edges_on_truncated_gaussian(removed_fraction, is_flagged, rng):
    bound = stats.norm.isf(removed_fraction)
    posterior = pd.DataFrame({"chi_eff": stats.truncnorm(-np.inf, bound).rvs(20000, random_state=rng)})
    assert bool(check_prior_edges(posterior, {"chi_eff": (None, bound)})) == is_flagged
