import numpy as np
import pytest
import torch

from chirpsift.infer.exact.matching_pursuit import fit_templates
from chirpsift.infer.likelihood.glitch_expansion import FittedGlitch, GlitchExpansion
from chirpsift.simulator.glitches import get_glitch_model

FREQUENCIES = torch.arange(20, 220).double()
FILTER = FREQUENCIES / 100
PULSE = {"snr": 20.0, "frequency": 60.0, "gamma": 4.0, "phase": 1.0, "time": 0.1}
FITS = [
    FittedGlitch(get_glitch_model("antiglitch"), PULSE),
    FittedGlitch(
        get_glitch_model("sine-gaussian"), {"snr": 9, "frequency": 90, "quality": 6, "phase": 0, "time": 0.11}
    ),
]
EXPANSION = GlitchExpansion.from_fits(FITS, FREQUENCIES, FILTER)


def compute_dense_covariance(expansion):
    scaled = np.vstack([component.basis * component.prior_scales[:, None] for component in expansion.components])
    return np.eye(len(FREQUENCIES)) + scaled.T @ scaled.conj()


def test_projection_basis_against_dense_covariance(rng):
    series, basis = rng.standard_normal(2 * len(FREQUENCIES)).view(complex), EXPANSION.projection_basis
    expected = np.linalg.solve(compute_dense_covariance(EXPANSION), series)
    np.testing.assert_allclose(series - (basis.conj() @ series) @ basis, expected, atol=1e-9)
    np.testing.assert_allclose(series - EXPANSION.estimate_series(series), expected, atol=1e-9)


def test_linearised_glitch_spans_nearby_waveforms():
    nearby = {name: torch.tensor(value) for name, value in (PULSE | {"frequency": 62.0, "time": 0.1003}).items()}
    series, basis = FITS[0].model.compute_whitened(nearby, FREQUENCIES, FILTER).numpy(), EXPANSION.components[0].basis
    assert np.linalg.norm(series - (basis[:1].conj() @ series) @ basis[:1]) > 1
    assert np.linalg.norm(series - (basis.conj() @ series) @ basis) < 0.1


def test_fit_templates_significance_against_refit(rng):
    template = np.exp(-2j * np.pi * 0.105 * FREQUENCIES.numpy()) / np.sqrt(len(FREQUENCIES))
    data = 12 * template + 15 * EXPANSION.basis[0] + rng.standard_normal(2 * len(FREQUENCIES)).view(complex)

    def compute_chi_squared(expansion):
        covariance = compute_dense_covariance(expansion) + 1e4 * np.outer(template, template.conj())
        return np.vdot(data, np.linalg.solve(covariance, data)).real

    fit = fit_templates(
        EXPANSION, data, np.array([np.vdot(template, data)]), EXPANSION.compute_overlaps(template[None])
    )
    expected = [compute_chi_squared(EXPANSION.select_components([i])) - compute_chi_squared(EXPANSION) for i in (1, 0)]
    assert fit.significance[0] == pytest.approx(expected, rel=1e-5)
