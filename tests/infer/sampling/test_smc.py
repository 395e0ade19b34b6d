import numpy as np
from sampling_problems import BIMODAL, assert_matches_posterior, run_sampler

from chirpsift.infer.sampling.proposal_fitting import fit_proposal
from chirpsift.infer.sampling.smc import run_multistart_smc
from chirpsift.infer.sampling.target import Target


def test_run_multistart_smc_with_mode_missing_from_one_start(rng):
    particles = run_multistart_smc(
        Target(BIMODAL.prior, BIMODAL), [BIMODAL.build_proposal(0.98, 0.17), BIMODAL.prior], rng
    )
    output = run_sampler(BIMODAL, fit_proposal(BIMODAL.prior, particles.points, np.ones(len(particles)), rng), seed=0)
    assert_matches_posterior(BIMODAL, output.draws, output.log_evidence_error)
