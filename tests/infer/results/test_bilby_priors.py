import json
import sys

import bilby
import numpy as np
import pandas as pd
import pytest
from bilby.core.prior import PriorDict
from bilby.core.utils import decode_bilby_json
from events import simulate_event
from exact_runs import run_exact

from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_priors import BilbyPriors
from chirpsift.simulator.columns import build_source_columns
from chirpsift.simulator.priors.prior_text import PriorText

GPS = 1126259462.0
FILE = """
total_mass = Uniform(40, 90)
mass_2 = Constraint(15, 100)
cos_theta_jn = Uniform(-1, 1)
phase = Uniform(-np.pi, np.pi)
zenith = Uniform(0.5, 1)
a_2 = 0.0
a_1 = Constraint(0, 0.5)
"""


@pytest.mark.parametrize("prior", ["bbh", "gw150914", "file"])
def test_log_prior_against_bilby(model, prior, rng):
    text = PriorText(FILE, "test.prior", trusted=True) if prior == "file" else None
    request = AnalysisRequest.from_config(AnalysisConfig(gps=GPS, prior=prior), ("H1", "L1"), model.metadata, text)
    posterior = pd.DataFrame(build_source_columns(request.joint_prior.binary.sample(50, rng), GPS))
    priors = BilbyPriors.from_request(request)
    posterior = posterior.assign(**priors.build_columns(posterior))
    decoded = PriorDict._get_from_json_dict(json.loads(priors.to_json(), object_hook=decode_bilby_json))
    np.testing.assert_allclose(posterior["log_prior"], decoded.ln_prob(dict(posterior), axis=0), atol=0.05)


def test_reweight_with_result_as_loaded(model, tmp_path, monkeypatch):
    result = run_exact(model, simulate_event(15), approximant="IMRPhenomPv2", ess=30, samples=200, duration=4)
    result.save(tmp_path, report=False)
    loaded = bilby.read_in_result(str(tmp_path / "result.hdf5"))
    prior = loaded.priors.copy()
    prior["a_1"] = bilby.core.prior.Uniform(0, 0.5)
    reweighted = bilby.core.result.reweight(loaded, new_prior=prior)
    is_kept = result.posterior["a_1"] < 0.5
    assert reweighted.posterior["chi_eff"].tolist() == result.posterior["chi_eff"][is_kept].tolist()
    expected = result.summary["log_bayes_factor"] + loaded.log_noise_evidence + np.log(is_kept.mean() * 0.99 / 0.5)
    assert reweighted.log_evidence == pytest.approx(expected, abs=0.05)

    reweighted.save_to_file(str(tmp_path / "reweighted.hdf5"), extension="hdf5")
    monkeypatch.setitem(sys.modules, type(prior).__module__, None)  # as if chirpsift were not installed
    for name in ("result.hdf5", "reweighted.hdf5"):
        assert set(bilby.read_in_result(str(tmp_path / name)).priors) == set(prior)
