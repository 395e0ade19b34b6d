"""Stochastic template placement: sample binaries, and accept each whose match with the bank is too low."""

import math

import lal
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from chirpsift.infer.compression.bank import (
    BANK_DETECTORS,
    DEFAULT_DOMAIN,
    GLITCH_LIKE_CHIRP_MASS,
    FitDomain,
    TemplateBank,
)
from chirpsift.infer.compression.filters import KNOTS, DetectorFilter
from chirpsift.infer.compression.profile_likelihood import CURVE_NODES, LN_MASS_RATIOS, SPINS
from chirpsift.settings import Settings
from chirpsift.simulator.data.grid import STRAIN_UNIT, select_coarse_grid
from chirpsift.simulator.injection.noise import GaussianNoise
from chirpsift.simulator.numerics import TAU, compute_phasor, compute_power
from chirpsift.simulator.splines import compute_spline_matrix
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Parameters

_MASS_MARGINS = (0.97, 1.1)  # by which the templates exceed a range of chirp mass
_MAX_TOTAL_MASS = 720.0  # solar masses: heavier binaries have almost no power above 20 Hz
_MAX_SEARCH_FREQUENCY = 320.0  # Hz, of the basis with which templates are correlated over time


class BankSettings(Settings):
    candidates: int = Field(default=16000, ge=100, le=32000)
    match: float = Field(default=0.99, gt=0, lt=1)  # minimal match of a candidate with the bank
    searched: int = Field(default=640, ge=2)  # number of templates that are matched-filtered over time
    max_searched: int = Field(default=DEFAULT_DOMAIN.max_searched, ge=2)  # of those, under one prior
    neighbours: int = Field(default=32, ge=2)
    basis_loss: float = Field(default=0.035, gt=0, lt=1)  # fraction of the squared SNR that the SVD basis may lose


def build_bank(
    chirp_mass: tuple[float, float],
    settings: BankSettings,
    rng: np.random.Generator,
    later_runs: float = 0.0,
    initial: TemplateBank | None = None,
) -> TemplateBank:
    """A bank for the range `chirp_mass`. It keeps the templates of `initial`, and adds others outside their range."""
    if initial:
        low, high = (float(mass) for mass in initial.chirp_mass.aminmax())
        chirp_mass = min(chirp_mass[0], low / _MASS_MARGINS[0] + 0.01), max(chirp_mass[1], high / _MASS_MARGINS[1])
    source = sample_candidates(chirp_mass, settings.candidates, rng)
    min_matches = torch.full_like(source["chirp_mass"], settings.match)
    if initial:
        min_matches[(source["chirp_mass"] > low) & (source["chirp_mass"] < high)] = 0
        kept = _build_face_on_source(initial.chirp_mass.double(), initial.mass_ratio.double(), initial.chi_eff.double())
        source = {name: torch.cat([kept[name], values]) for name, values in source.items()}
        min_matches = torch.cat([torch.full_like(kept["chirp_mass"], 2), min_matches])
    domain = FitDomain(select_coarse_grid(chirp_mass[0]), max_searched=settings.max_searched)
    return place_templates(source, min_matches, settings, rng, later_runs, domain)


def place_templates(
    source: Parameters,
    min_match: Tensor,
    settings: BankSettings,
    rng: np.random.Generator,
    later_runs: float = 0.0,
    domain: FitDomain = DEFAULT_DOMAIN,
) -> TemplateBank:
    """Build a bank that matches each candidate in `source` to at least its `min_match`.

    Matches use the mean whitening filter of random PSDs, of which the fraction `later_runs` are more sensitive than
    O1's.
    """
    amplitude, phase = _evaluate_on_knots(source)
    noise = GaussianNoise.from_random_psds(16, rng, later_runs, detectors=BANK_DETECTORS, grid=domain.grid)
    whitening_filter = noise.whitening_filters.mean((0, 1))
    knot_filter = torch.from_numpy(DetectorFilter(domain.grid, whitening_filter.numpy()).squared_on_knots).sqrt()
    normalised = torch.nn.functional.normalize(amplitude * knot_filter, dim=-1)
    shapes = torch.stack([normalised, phase], 1).double()

    accepted = _select_covering_subset(shapes, min_match)
    matches, lag = _compute_matches(shapes[accepted], shapes[accepted])
    neighbours = matches.topk(min(settings.neighbours, len(accepted))).indices
    population = shapes[min_match <= 1]  # the others are kept from an initial bank
    population = population[:: max(len(population) // 8000, 1)]
    population_matches = _compute_matches(shapes[accepted], population)[0].float()
    searched, counts = _select_searched_templates(population_matches, settings.searched)
    is_heavy = source["chirp_mass"][accepted][searched] > GLITCH_LIKE_CHIRP_MASS
    nodes = domain.grid.frequencies[domain.grid.frequencies < _MAX_SEARCH_FREQUENCY]
    spline_matrix = torch.from_numpy(compute_spline_matrix(np.log(KNOTS), nodes.log().numpy(), False)).float()
    node_amplitude = (amplitude[accepted][searched] @ spline_matrix).clamp(min=0)
    templates = node_amplitude * compute_phasor(phase[accepted][searched] @ spline_matrix)
    basis, coefficients = _build_svd_basis(templates, is_heavy, whitening_filter[: len(nodes)], settings.basis_loss)
    return TemplateBank(
        {
            **{name: source[name][accepted].float() for name in ("chirp_mass", "mass_ratio", "chi_eff")},
            "amplitude": amplitude[accepted],
            "phase": phase[accepted],
            "neighbours": neighbours.short(),
            "lag": lag.gather(1, neighbours).half(),
            "searched": searched,
            "log_share": (counts / counts.max()).log(),
            "basis": torch.view_as_real(basis.conj_physical()).contiguous(),
            "mixing": torch.view_as_real(coefficients.conj_physical()).contiguous(),
            "curves": _tabulate_curves(),
        },
        domain,
    )


def sample_candidates(chirp_mass: tuple[float, float], count: int, rng: np.random.Generator) -> Parameters:
    """Sample aligned-spin binaries, roughly by decreasing prior density, so that placement prefers typical ones."""
    low, high = np.log(np.multiply(_MASS_MARGINS, chirp_mass))
    masses = np.exp(rng.uniform(low, high, count))
    ratios, spins = rng.uniform(0.05**0.5, 1, count) ** 2, rng.normal(0, 0.33, count).clip(-0.95, 0.95)
    order = np.argsort(np.abs(spins) + 0.3 * (1 - ratios) + rng.random(count))
    order = order[(masses * (1 + ratios) ** 1.2 / ratios**0.6)[order] < _MAX_TOTAL_MASS]
    return _build_face_on_source(*(torch.from_numpy(x[order]) for x in (masses, ratios, spins)))


def _build_face_on_source(chirp_mass: Tensor, mass_ratio: Tensor, spin: Tensor) -> Parameters:
    return {
        "chirp_mass": chirp_mass,
        "mass_ratio": mass_ratio,
        "chi_eff": spin,
        **dict.fromkeys(("a_1", "a_2"), spin.abs()),
        **dict.fromkeys(("tilt_1", "tilt_2"), math.pi * (spin < 0).double()),
        **dict.fromkeys(("theta_jn", "phi_jl", "phi_12", "phase"), torch.zeros_like(chirp_mass)),
    }


def _evaluate_on_knots(source: Parameters) -> tuple[Tensor, Tensor]:
    nodes, node_indices = np.unique(np.concatenate([KNOTS, np.geomspace(20, 1000, 400)]), return_inverse=True)
    amplitude, phase = _compute_amplitude_and_phase(source, torch.from_numpy(nodes))
    return amplitude[:, node_indices[: len(KNOTS)]], phase[:, node_indices[: len(KNOTS)]]


def _tabulate_curves() -> Tensor:
    """Phase and ln amplitude, shape (2, LN_MASS_RATIOS, SPINS, CURVE_NODES)."""
    ln_q, spin = torch.cartesian_prod(LN_MASS_RATIOS, SPINS).double().T
    mass = torch.full_like(spin, 10.0)
    source = _build_face_on_source(mass, ln_q.exp(), spin)
    amplitude, phase = _compute_amplitude_and_phase(source, CURVE_NODES.exp() / mass[0])
    log_amplitude = (amplitude / amplitude[:, :1]).clamp(min=1e-8).log()
    return torch.stack([phase, log_amplitude]).unflatten(1, (len(LN_MASS_RATIOS), -1))


def _compute_amplitude_and_phase(source: Parameters, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Amplitude in STRAIN_UNIT and unwrapped phase. Subtracting the Newtonian term makes unwrapping reliable."""
    strain = WaveformGenerator().compute_polarisations(source, frequencies)[:, 0] / STRAIN_UNIT
    newtonian = -3 / 128 * (math.pi * lal.MTSUN_SI * source["chirp_mass"][:, None] * frequencies) ** (-5 / 3)
    phase = torch.from_numpy(np.unwrap((strain * compute_phasor(-newtonian)).angle())) + newtonian
    phase = phase - phase[:, :1]
    last = (strain != 0).sum(-1, keepdim=True) - 1  # the waveform is 0 after the ringdown: hold the phase constant
    phase = phase.gather(-1, torch.arange(len(frequencies)).minimum(last)) - phase.gather(-1, last)
    return strain.abs().float(), phase.float()


def _compute_matches(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the match and the time lag of `second`, in seconds, for all pairs of `first` and `second`.

    Both have shape (templates, 2, knots): normalised whitened amplitude, and phase. The lag is the slope of the phase
    difference. A pair whose phase difference the knots cannot resolve has a match of 0.
    """
    (a, p), (b, q), f = first.unbind(1), second.unbind(1), torch.from_numpy(KNOTS)
    total = a @ b.T
    mean_f, mean_difference = (a * f) @ b.T / total, ((a * p) @ b.T - a @ (b * q).T) / total
    variance_f = (a * f * f) @ b.T / total - mean_f**2
    slope = (((a * p * f) @ b.T - a @ (b * q * f).T) / total - mean_f * mean_difference) / variance_f
    mean_square_difference = ((a * p * p) @ b.T - 2 * (a * p) @ (b * q).T + a @ (b * q * q).T) / total
    match = torch.zeros_like(total)
    for pairs in (mean_square_difference - mean_difference**2 - slope**2 * variance_f < 2).nonzero().split(4096):
        i, j = pairs.T
        match[i, j] = (a[i] * b[j] * compute_phasor(p[i] - q[j] - slope[i, j, None] * f)).sum(-1).abs()
    return match, -slope / TAU


def _select_covering_subset(shapes: Tensor, min_match: Tensor) -> list[int]:
    """Indices of a subset of `shapes` that matches every shape to at least its `min_match`."""
    accepted: list[int] = []
    for block in torch.arange(len(shapes)).split(256):
        if accepted:
            block = block[_compute_matches(shapes[block], shapes[accepted])[0].amax(-1) < min_match[block]]
        is_matched = (_compute_matches(shapes[block], shapes[block])[0] >= min_match[block, None]).numpy()
        block_accepted: list[int] = []
        for i in range(len(block)):
            if not is_matched[i, block_accepted].any():
                block_accepted.append(i)
        accepted += block[block_accepted].tolist()
    return accepted


def _select_searched_templates(match: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Greedily select `count` rows of `match` that maximise the squared match summed over its columns.

    Returns their indices, and the number of columns that each matches best.
    """
    row, column = match.nonzero().T
    match_squared, best, selected = match[row, column] ** 2, torch.zeros(match.shape[1]), []
    for _ in range(min(count, len(match))):
        gains = torch.zeros(len(match)).index_add_(0, row, (match_squared - best[column]).clamp(min=0))
        selected.append(int(gains.argmax()))
        best = best.maximum(match[selected[-1]] ** 2)
    column_counts = match[selected].argmax(0)[best > 0].bincount(minlength=len(selected))
    return torch.tensor(selected), column_counts.clamp(min=1).float()


def _build_svd_basis(
    templates: Tensor, is_heavy: Tensor, whitening_filter: Tensor, loss: float
) -> tuple[Tensor, Tensor]:
    """A basis and coefficients whose product is `templates`, up to a fraction `loss` of the whitened power.

    The templates with `is_heavy` use only the first few basis vectors, which makes a search of them alone cheap.
    """
    norm = compute_power(templates * whitening_filter).sum(-1, keepdim=True).sqrt()
    normalised = templates * whitening_filter / norm

    def compute_leading_vectors(rows: Tensor, loss: float) -> Tensor:
        _, singular_values, vectors = torch.linalg.svd(rows, full_matrices=False)
        return vectors[(singular_values**2).flip(0).cumsum(0).flip(0) > loss * len(rows)]

    heavy_basis = compute_leading_vectors(normalised[is_heavy], loss / 3)
    residual = normalised[~is_heavy] - normalised[~is_heavy] @ heavy_basis.mH @ heavy_basis
    basis = torch.cat([heavy_basis, compute_leading_vectors(residual, loss)])
    coefficients = normalised @ basis.mH * norm
    coefficients[is_heavy, len(heavy_basis) :] = 0
    return basis / whitening_filter, coefficients
