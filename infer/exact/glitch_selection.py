"""Which glitches an analysis samples, and which it marginalises as a sum of fitted components."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from scipy import fft

from chirpsift.infer.compression.merger_search import DETECTION_SNR, Merger, find_merger
from chirpsift.infer.compression.search_bank import CHIRP_MASS_RANGE, load_search_bank
from chirpsift.infer.compression.segment_fit import SegmentFit
from chirpsift.infer.compression.template_search import TemplateSearch, get_template_search
from chirpsift.infer.compression.transients import TRANSIENT_SNR, Transient, get_segment_window, subtract_transients
from chirpsift.infer.exact.component_fit import GlitchFamily
from chirpsift.infer.exact.matching_pursuit import MIN_COMPONENT_SNR, MatchingPursuit, Thresholds
from chirpsift.infer.exact.q_transform import get_q_transform
from chirpsift.infer.exact.signal_separation import SignalSeparator, Template, TemplateFitter, restore_band
from chirpsift.infer.likelihood.glitch_expansion import FittedGlitch, GlitchExpansion, LinearisedGlitch
from chirpsift.infer.likelihood.marginalised_glitch import MarginalisedGlitch
from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.sampling.deadline import allocate_time
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, STRAIN_UNIT, Grid, Observation
from chirpsift.simulator.glitches import GLITCH_WINDOW, SNR_RANGE, AntiGlitch, ComplexGlitchModel, get_glitch_model
from chirpsift.simulator.glitches.scattered_light import ScatteredLight
from chirpsift.simulator.glitches.sine_gaussian import SineGaussian
from chirpsift.simulator.priors.joint import GlitchPrior, get_support
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.types import Array

# The minimum SNR of a component, and the fraction of a signal's SNR that its fit may leave in the residual.
# The bank has no precession or higher modes. A component that it hides is found beside the posterior's best signal.
_BANK_THRESHOLDS, _POSTERIOR_THRESHOLDS = (MIN_COMPONENT_SNR, 0.45), (6.0, 0.1)
_TIME_TOLERANCE = 0.003  # s, for the error of a fit
_MAX_OMITTED_FRACTION, _MAX_OMITTED_SNR = 0.02, 2.0  # of the inspiral, before the interval with that allowance
_MIN_COHERENT_FRACTION = 0.35  # of the components' SNR, in another detector
_SIGNAL_MARGIN = 0.08  # s
_COINCIDENT_SNR = 4.5
_SCREENING_MATCH = 0.93  # of a threshold: a louder tile in the reference fit's residual starts the search
_MERGER_CENTRES = (0.0, -0.22, 0.22, -0.44, 0.44)  # s from the trigger
_MIN_WINDOW_FRACTION = 0.05  # of a component's squared SNR, for it to count as inside the glitch window
_MIN_SIGNAL_OVERLAP = 0.03  # normalised: below it a component outside the window is reported as subtracted
_MAX_LABEL_COUNT = 4  # of one detector's components that have posterior columns
_EXTRA_CHI_SQUARED = 12.0  # that noise adds to a single glitch's fit through its derivatives


@dataclass(frozen=True)
class GlitchSelection:
    marginalised: tuple[MarginalisedGlitch, ...] = ()
    # By detector, whitened: the marginalised glitches' mean given the reference template
    estimates: dict[str, np.ndarray] = field(default_factory=dict)


def select_glitches(
    segment: Segment, fit: SegmentFit, request: AnalysisRequest, deadline: float = math.inf
) -> GlitchSelection:
    """The selection before sampling. It is empty if the reference fit leaves only noise."""
    if not request.config.glitch:
        return GlitchSelection()
    search, reference, rows = _prepare_search(segment, fit, request, deadline)
    cleaned = restore_band(subtract_transients(fit.observation, fit.glitches).numpy()[rows], search.observation)
    glitches = [replace(glitch, detector=rows.index(glitch.detector)) for glitch in fit.glitches]
    if _is_explained(cleaned - reference.signal, reference, glitches, segment.grid):
        return GlitchSelection()
    return search.divide_components(search.separator.find_template(reference))


def reselect_glitches(
    segment: Segment,
    fit: SegmentFit,
    request: AnalysisRequest,
    deadline: float,
    best_signal: Template,
    is_ambiguous: bool,
) -> GlitchSelection:
    """The selection beside a posterior's `best_signal`, unless the search prefers a different signal.

    `is_ambiguous` says that `best_signal` may be part of a glitch, and should not be used if the search finds none.
    """
    search, reference, _ = _prepare_search(segment, fit, request, deadline)
    template = search.separator.find_template(reference)
    overlap = abs(np.vdot(best_signal.signal, template.signal))
    is_same = overlap > 0.7 * math.hypot(*template.snrs) * math.hypot(*best_signal.snrs)
    return search.divide_components(best_signal if is_same or not (is_ambiguous or template.signal.any()) else template)


def has_loud_tile(residual: np.ndarray, template: Template, grid: Grid, match: float = 1.0) -> bool:
    """Whether `residual`, (detectors, frequencies), has a tile above `match` times the threshold for a component."""
    earliest, latest = get_segment_window(grid)
    for series, thresholds in zip(residual, _compute_thresholds(template, grid), strict=True):
        tiles = get_q_transform(grid).find_tiles(series, match * MIN_COMPONENT_SNR)
        is_loud = tiles.snr > match * thresholds.get_detection_snr(tiles.time)
        if (is_loud & (tiles.time > earliest) & (tiles.time < latest)).any():
            return True
    return False


def find_merger_among_glitches(segment: Segment, request: AnalysisRequest) -> Merger:
    """As `find_merger`, whose single AntiGlitch cannot keep a template off a glitch of several pulses."""
    merger, bank_search = find_merger(segment), get_template_search(load_search_bank(), CHIRP_MASS_RANGE)
    deadline = allocate_time(time.monotonic() + request.config.max_time, 0.2)
    search, centre = (
        _ComponentSearch(segment, request, bank_search, _MERGER_CENTRES, deadline),
        merger.gps - segment.gps,
    )
    fitter = search.separator.fitter
    window = fitter.build_segment(search.observation.data[0].numpy()).shift_origin(centre)
    fit = window.fit_jointly(bank_search, window.find_transients(window.data, TRANSIENT_SNR, False), True)
    reference = fitter.convert_fit(fit, centre)
    residual = fitter.convert_fit(fit._replace(signal=window.subtract_transients(fit.glitches)), centre).signal
    if _is_explained(residual - reference.signal, reference, fit.glitches, segment.grid):
        return merger
    template = search.separator.find_template(reference)
    snr, centre = math.hypot(*template.snrs), float(np.average(template.times, weights=template.snrs**2 + 1e-30))
    is_detected = snr >= DETECTION_SNR[len(segment.detectors)]
    return replace(
        merger, gps=round(segment.gps + centre, 3), snr=snr, chirp_mass=template.chirp_mass, detected=is_detected
    )


def subtract_estimates(segment: Segment, estimates: Mapping[str, np.ndarray]) -> Segment:
    """`segment` less the whitened series in `estimates`, by detector."""
    strain = dict(segment.strain)
    for name, series in estimates.items():
        whitening_filter = segment.grid.compute_whitening_filter(segment.psd[name])
        strain[name] = strain[name] - torch.from_numpy(series) * STRAIN_UNIT / whitening_filter
    return replace(segment, strain=strain)


@dataclass(frozen=True)
class _ComponentSearch:
    segment: Segment
    request: AnalysisRequest
    bank_search: TemplateSearch
    centres: tuple[float, ...]
    deadline: float

    @cached_property
    def observation(self) -> Observation:
        return self.segment.whiten(self.segment.detectors)

    @cached_property
    def separator(self) -> SignalSeparator:
        grid, pursuits = self.segment.grid, []
        for name, data, whitening_filter in zip(
            self.segment.detectors, self.observation.data[0], self.observation.whitening_filter[0], strict=True
        ):
            families = _list_families(self.request, name)
            pursuits.append(MatchingPursuit(grid, data.numpy(), whitening_filter, families, self.deadline))
        return SignalSeparator(TemplateFitter(self.observation, self.bank_search, self.centres), pursuits)

    def fit_components(self, template: Template) -> list[GlitchExpansion]:
        """Each detector's components beside `template`, unless they coincide between the detectors as a signal's do."""
        pursuits, thresholds = self.separator.pursuits, _compute_thresholds(template, self.segment.grid)
        expansions = list(map(MatchingPursuit.find_components, pursuits, template.unit_signal, thresholds))
        for i, expansion in enumerate(expansions):
            if expansion.components and self._is_coherent(expansion, i, template):
                expansions[i] = expansion.select_components([])
        loudest = [
            max((fit for fit in e.fits if abs(fit.time - arrival) < 0.1), key=lambda fit: fit.snr, default=None)
            for e, arrival in zip(expansions, template.times, strict=True)
        ]
        for i, fit in enumerate(loudest):
            if fit and any(other and other is not fit and _are_coincident(fit, other) for other in loudest):
                indices = [k for k, other in enumerate(expansions[i].fits) if abs(other.time - fit.time) > 0.15]
                expansions[i] = expansions[i].select_components(indices)
        return expansions

    def _is_coherent(self, expansion: GlitchExpansion, detector: int, template: Template) -> bool:
        """Whether the components' sum also matches another detector's residual, as a template's error does."""
        pursuits, locations = self.separator.pursuits, self.segment.detectors.locations
        own = pursuits[detector]
        series = own.solve_amplitudes(expansion, template.unit_signal[detector]).coefficients[0] @ expansion.basis
        min_snr = max(MIN_COMPONENT_SNR, _MIN_COHERENT_FRACTION * float(np.linalg.norm(series)))
        for i, other in enumerate(pursuits):
            if i != detector:
                unit = series * (other.whitening_filter / own.whitening_filter).numpy()
                product = (other.data - template.signal[i]) * unit.conj() / max(np.linalg.norm(unit), 1e-30)
                lags, power = _compute_power_over_time(product, self.segment.grid)
                is_physical = np.abs(lags) < float((locations[i] - locations[detector]).norm()) + _TIME_TOLERANCE
                if power[is_physical].max() * len(power) > min_snr**2:
                    return True
        return False

    def divide_components(self, template: Template) -> GlitchSelection:
        """Leave the glitch window to a detector's sampled glitch if that describes it, and marginalise the rest."""
        marginalised, estimates, thresholds = [], {}, _compute_thresholds(template, self.segment.grid)
        priors = {prior.detector: prior for prior in self.request.joint_prior.glitches}
        for i, expansion in enumerate(self.fit_components(template)):
            name, pursuit, unit = self.segment.detectors[i], self.separator.pursuits[i], template.unit_signal[i]
            prior, coefficients = priors.get(name), pursuit.solve_amplitudes(expansion, unit).coefficients[0]
            window = get_support(prior.marginals["time"]) if prior else GLITCH_WINDOW
            in_window = np.array([_is_in_window(c, self.segment.grid, window) for c in expansion.components], bool)
            is_sampled = in_window & _is_window_sampled(expansion, coefficients, in_window, prior, thresholds[i])
            if is_sampled.all():
                continue
            is_sampled_row = is_sampled[expansion.component_indices]
            estimates[name] = (coefficients * ~is_sampled_row) @ expansion.basis
            data = pursuit.data - (coefficients * is_sampled_row) @ expansion.basis
            expansion, in_window = expansion.select_components(np.flatnonzero(~is_sampled)), in_window[~is_sampled]
            overlaps = np.array([np.linalg.norm(c.basis @ unit.conj()) for c in expansion.components])
            is_near = in_window | (overlaps > _MIN_SIGNAL_OVERLAP)
            labels = _assign_labels(name, expansion.fits, in_window, is_near, self.request.config.glitch_model)
            coefficients = expansion.estimate_coefficients(data)
            marginalised.append(
                MarginalisedGlitch(name, expansion, coefficients, labels, is_near, bool(in_window.any()))
            )
        return GlitchSelection(tuple(marginalised), estimates)


def _prepare_search(
    segment: Segment, fit: SegmentFit, request: AnalysisRequest, deadline: float
) -> tuple[_ComponentSearch, Template, list[int]]:
    """Also returns the template of `fit`, and the index in `fit` of each of the segment's detectors."""
    bank_search = get_template_search(fit.bank, request.enclosing_prior.chirp_mass_range)
    search = _ComponentSearch(segment, request, bank_search, (0.0,), deadline)
    rows = [fit.observation.detectors.index(name) for name in segment.detectors]
    signal = restore_band(fit.signal.numpy()[rows], search.observation)
    return search, Template(signal, fit.summary.time[0, rows].numpy(force=True)), rows


def _is_explained(residual: np.ndarray, template: Template, glitches: list[Transient], grid: Grid) -> bool:
    """Whether a reference fit of `template` and `glitches`, which leaves `residual`, needs no further search."""
    is_coincident = (template.snrs > _COINCIDENT_SNR).sum() > 1
    if not is_coincident and any(glitch.detector == template.snrs.argmax() for glitch in glitches):
        return False  # the template may be a second glitch
    # The full allowance for the bank's error would hide a glitch of several pulses behind its own template.
    allowed = template._replace(signal=template.signal * (1 if is_coincident and not glitches else 0.3))
    return not has_loud_tile(residual, allowed, grid, _SCREENING_MATCH)


def _list_families(request: AnalysisRequest, detector: str) -> list[GlitchFamily]:
    """The analysis's own model, which is preferred, and the built-in ones."""
    model = get_glitch_model(request.config.glitch_model)
    ranges = dict(model.shape_ranges)
    for prior in request.joint_prior.glitches if isinstance(request.prior, PriorText) else ():
        if prior.detector == detector:
            supports = {name: (*get_support(prior.marginals[name]), *bounds) for name, bounds in ranges.items()}
            ranges = {name: (min(bounds), max(bounds)) for name, bounds in supports.items()}
    built_in = [
        GlitchFamily(AntiGlitch(), AntiGlitch.shape_ranges, 8.0),
        GlitchFamily(SineGaussian(), {"frequency": request.bands[detector], "quality": (1.5, 60.0)}, 8.0),
        GlitchFamily(ScatteredLight(), ScatteredLight.shape_ranges, 12.0),
    ]
    # A sine-Gaussian's default prior is narrower than its range here.
    others = [family for family in built_in if (family.model.name, family.shape_ranges) != (model.name, ranges)]
    return [GlitchFamily(model, ranges, 0.0), *others]


def _compute_thresholds(template: Template, grid: Grid) -> list[Thresholds]:
    """A template that is far louder in one detector than in the others may be a glitch, and gets less allowance."""
    snrs, (min_snr, error) = template.snrs, _POSTERIOR_THRESHOLDS if template.is_exact else _BANK_THRESHOLDS
    limit, thresholds = 4 * np.sort(snrs)[-2] if len(snrs) > 1 else math.inf, []
    for snr, unit, merger_time in zip(snrs, template.unit_signal, template.times, strict=True):
        times, power = _compute_power_over_time(unit, grid)
        omitted_fraction = min(_MAX_OMITTED_FRACTION, (_MAX_OMITTED_SNR / max(snr, 1)) ** 2)
        start = min(times[np.searchsorted(power.cumsum(), omitted_fraction * power.sum())], merger_time)
        interval = start - _SIGNAL_MARGIN, merger_time + _SIGNAL_MARGIN
        thresholds.append(Thresholds(min_snr, error * min(snr, limit), interval))
    return thresholds


def _compute_power_over_time(series: np.ndarray, grid: Grid) -> tuple[Array, Array]:
    """The segment's times, and the share of a whitened series' squared SNR at each."""
    duration, size = grid.bands[0].duration, fft.next_fast_len(len(series))
    first_index = round((POST_TRIGGER_DURATION - duration) * size / duration)
    indices = np.arange(first_index, first_index + size)
    return indices * duration / size, np.abs(fft.ifft(series, size, norm="ortho")[indices]) ** 2


def _are_coincident(first: FittedGlitch, second: FittedGlitch) -> bool:
    return abs(first.time - second.time) < 0.03 and 0.5 < first.snr / second.snr < 2


def _is_in_window(component: LinearisedGlitch, grid: Grid, window: tuple[float, float]) -> bool:
    times, power = _compute_power_over_time(component.basis[0], grid)
    is_inside = (times > window[0]) & (times < window[1])
    return _is_within(component.fit.time, window) or power[is_inside].sum() > _MIN_WINDOW_FRACTION


def _is_window_sampled(
    expansion: GlitchExpansion,
    coefficients: np.ndarray,
    in_window: np.ndarray,
    prior: GlitchPrior | None,
    thresholds: Thresholds,
) -> bool:
    """Whether the components `in_window` are left to one glitch from `prior`, which is None at a probability of 0."""
    if prior is None or not in_window.any():
        return True
    if isinstance(prior.model, ComplexGlitchModel):
        return False
    if prior.marginals != GlitchPrior.build_default(prior.detector, 1, model=prior.model).marginals:
        return True  # a prior file defines the window's glitch
    fits = [fit for fit, is_inside in zip(expansion.fits, in_window, strict=True) if is_inside]
    loudest = max(fits, key=lambda fit: fit.snr)
    derivatives = coefficients[expansion.component_indices == expansion.fits.index(loudest)][1:]
    misfit = sum(fit.snr**2 for fit in fits if fit is not loudest) + np.sum(np.abs(derivatives) ** 2)
    is_in_prior = loudest.model.name == prior.model.name and loudest.snr < SNR_RANGE[1]
    is_in_prior &= _is_within(loudest.time, GLITCH_WINDOW)
    if any(f.snr > thresholds.get_companion_snr(f.time, thresholds.min_snr) for f in fits if f is not loudest):
        return False
    limit = thresholds.get_companion_snr(loudest.time, thresholds.min_snr) ** 2 + _EXTRA_CHI_SQUARED
    return bool(misfit + loudest.snr**2 * (not is_in_prior) < limit)


def _is_within(time: float, window: tuple[float, float]) -> bool:
    return window[0] - _TIME_TOLERANCE < time < window[1] + _TIME_TOLERANCE


def _assign_labels(
    detector: str, fits: list[FittedGlitch], in_window: np.ndarray, is_near: np.ndarray, model_name: str
) -> dict[int, str]:
    """Column prefixes by component index. That without a number is for the analysis's own model, in the window."""
    order = sorted(map(int, np.flatnonzero(is_near)), key=lambda i: -fits[i].snr)
    first = [i for i in order if in_window[i] and fits[i].model.name == get_glitch_model(model_name).name][:1]
    others = [i for i in order if i not in first][: _MAX_LABEL_COUNT - 1]
    return dict.fromkeys(first, f"{detector}_glitch") | {i: f"{detector}_glitch{n}" for n, i in enumerate(others, 2)}
