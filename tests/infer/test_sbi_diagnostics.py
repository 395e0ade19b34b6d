"""The network under sbi's own diagnostics."""

from scipy import stats


def test_sbi_posterior_with_sbc_and_tarp(model):
    from sbi.diagnostics import check_tarp, run_sbc, run_tarp

    posterior = model.to_sbi()
    theta, x = posterior.simulate(128, seed=0)
    ranks, _ = run_sbc(theta, x, posterior, 50, show_progress_bar=False)
    assert min(stats.kstest((column + 0.5) / 51, "uniform").pvalue for column in ranks.T) > 1e-4
    assert check_tarp(*run_tarp(theta, x, posterior, num_posterior_samples=50, show_progress_bar=False), 128)[1] > 1e-3
    matched, mismatched = posterior.log_prob(theta[:2], x[0])
    assert matched > mismatched
    assert posterior.parameters(posterior.sample((5,), x[0])).shape[0] == 5
