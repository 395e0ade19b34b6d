"""The joint likelihood ratio of a signal and glitches against noise, with relative binning.

A waveform is represented as a cubic spline through its values on the nodes, times the phasor of a reference waveform.
All inner products are exact for that spline, so the error in ln L is of first order in the interpolation error.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.likelihood.calibration import CalibrationSampler, Coordinates, LinearResponse
from chirpsift.infer.likelihood.detector_response import DetectorResponse
from chirpsift.infer.likelihood.extrinsic import ExtrinsicTables
from chirpsift.infer.likelihood.extrinsic_samples import ExtrinsicSamples
from chirpsift.infer.likelihood.glitch_projection import GlitchProjection, InnerProducts
from chirpsift.infer.likelihood.glitch_terms import GlitchSignalOverlap, GlitchTerms
from chirpsift.infer.likelihood.harmonics import build_phase_grid, build_proposal_waveforms
from chirpsift.infer.likelihood.marginalisation import IntegrationSize, marginalise_extrinsic
from chirpsift.infer.likelihood.parameterisation import Parameterisation
from chirpsift.infer.likelihood.problem import InferenceProblem
from chirpsift.infer.likelihood.relative_binning import RelativeBinningGrid
from chirpsift.infer.sampling.deadline import compute_rows_until
from chirpsift.infer.sampling.proposals import Points
from chirpsift.infer.sampling.target import LikelihoodOutput
from chirpsift.simulator.numerics import TAU, compute_phasor, compute_power, index_parameters
from chirpsift.simulator.waveforms import REFERENCE_DISTANCE
from chirpsift.types import Array, Indices, Parameters

LOUD_GLITCH_SNR = 10.0  # above it a glitch's fit is first subtracted at full resolution
_PILOT_DRAW_FRACTION = 0.3  # of the extrinsic draws, for the fit about which calibration errors are linearised


class JointLikelihood:
    def __init__(
        self,
        problem: InferenceProblem,
        binning: RelativeBinningGrid,
        heterodyne: Tensor,
        extrinsic: ExtrinsicTables,
        waveforms: Tensor,
    ):
        """`heterodyne` is the reference waveform's unit phasor on the problem's grid.

        `waveforms`, (n, frequencies), are typical signals as a detector would record them, divided by `heterodyne`.
        """
        self.problem, self.binning, self.extrinsic = problem, binning, extrinsic
        self.conjugate_heterodyne = heterodyne[binning.node_indices].conj()
        tables, filters = extrinsic.tables, problem.whitening_filter
        # Dividing by the B-spline's Fourier transform makes the series the coefficients of a quintic spline in time.
        spline_transform = ((binning.full_frequencies - tables.carrier) * tables.time_step).sinc() ** 6
        kernel = filters * heterodyne.conj() / spline_transform
        times = tables.time_step * torch.tensor(extrinsic.time_indices).double()

        components, rows = self.parameterisation.glitch_components, problem.glitch_detector_indices
        loud_fits = {
            i: component.decode(component.encode(component.fits[0]))
            for i, component in enumerate(components)
            if component.fits and component.fits[0]["snr"] > LOUD_GLITCH_SNR
        }
        loud_strain = {
            i: components[i].prior.model.compute_whitened(fit, binning.full_frequencies, filters[rows[i]])[0]
            for i, fit in loud_fits.items()
        }
        data = problem.data.clone()
        for i, strain in loud_strain.items():
            data[rows[i]] -= strain
        correlations = [
            binning.compute_correlations(product, times, tables.carrier) for product in map(torch.mul, data, kernel)
        ]

        self.glitch_terms, self.overlaps = [], []
        for i, (component, row) in enumerate(zip(components, rows, strict=True)):
            terms = GlitchTerms(component, binning, problem.data[row], filters[row], tables.time_step)
            overlap_kernel = kernel[row] * filters[row]
            overlap = GlitchSignalOverlap(terms, binning, overlap_kernel, extrinsic.time_indices, tables.carrier)
            if i in loud_fits:  # restored as a spline, so that its interpolation error cancels that of a sample
                correlations[row] += overlap.build_node_table(*terms.evaluate_on_nodes(loud_fits[i]))
            self.glitch_terms.append(terms)
            self.overlaps.append(overlap)
        self.correlations = torch.stack(correlations).to(torch.cfloat)
        self.gram = torch.stack([binning.compute_gram_matrix(row.square()) for row in filters]).float()
        power = (
            compute_power(waveforms[:, binning.node_indices]).mean(0) / len(filters) * self.gram.sum(-1).clamp(min=0)
        )
        calibrations = [(problem.calibration or {}).get(name) for name in problem.detectors]
        self.calibration = CalibrationSampler(calibrations, binning.frequencies, power)
        self.projection = None
        if problem.marginalised_glitches:
            self.projection = GlitchProjection(problem, binning, extrinsic, kernel, waveforms * heterodyne)

    def build_zero_samples(self, count: int) -> ExtrinsicSamples:
        shift_count = sum(len(glitch.labelled_rows) for glitch in self.problem.marginalised_glitches)
        return ExtrinsicSamples.build_zeros(count, self.calibration.size, len(self.gram), shift_count)

    @property
    def parameterisation(self) -> Parameterisation:
        return self.problem.parameterisation

    def __call__(
        self,
        points: Points,
        size: IntegrationSize,
        rng: np.random.Generator,
        log_prior_proposal_ratio: Array | None = None,
        deadline: float = math.inf,
    ) -> LikelihoodOutput[ExtrinsicSamples]:
        """ln(marginal likelihood * the binary prior's density in the unit cube), and each point's extrinsic draw.

        The value is NaN at points whose waveforms could not be generated before `deadline`.
        """
        source, log_distance_bounds, log_density = self.parameterisation.decode_source(points)
        count = len(log_density)
        log_likelihood, samples = np.full(count, -np.inf), self.build_zero_samples(count)
        if self.parameterisation.harmonics:  # a random origin makes the sum over the phase grid unbiased
            source["phase"] = torch.from_numpy(TAU * rng.random(count))
        is_state_allowed = self.parameterisation.latent_prior.probability[points.state] > 0
        rows = np.flatnonzero(np.isfinite(log_density) & is_state_allowed)
        templates = self._generate_templates(source, rows, deadline)
        log_likelihood[rows[len(templates) :]] = np.nan
        rows = rows[: len(templates)]
        is_valid = torch.view_as_real(templates).sum((1, 2, 3)).isfinite()
        samples.waveform_failed[rows] = ~is_valid.numpy()
        if not len(rows := rows[is_valid.numpy()]):
            return LikelihoodOutput(log_likelihood, samples)

        templates = (templates[is_valid] * self.conjugate_heterodyne).to(torch.cfloat)
        points, log_distance_bounds = points.take(rows), log_distance_bounds[rows] - math.log(REFERENCE_DISTANCE)
        errors, log_errors_ratio = self._sample_calibration(templates, points, log_distance_bounds, size, rng)
        detector_templates = self.calibration.apply_errors(templates, errors, len(self.gram))
        products, glitch_log_likelihood = self._compute_inner_products(detector_templates, points)
        log_factor, log_weight_offset = glitch_log_likelihood + log_density[rows] + log_errors_ratio, np.empty(0)
        if log_prior_proposal_ratio is not None:
            log_weight_offset = log_prior_proposal_ratio[rows] + log_factor
        signal_log_likelihood, drawn = self._marginalise_signal(
            detector_templates, products, log_distance_bounds, log_weight_offset, size, rng
        )
        log_likelihood[rows] = signal_log_likelihood + log_factor
        samples.assign_rows(rows, replace(drawn, calibration=errors))
        samples.log_likelihood[rows] += glitch_log_likelihood
        if self.parameterisation.harmonics:
            samples.phase[rows] += source["phase"].numpy()[rows]
        return LikelihoodOutput(log_likelihood, samples)

    def _generate_templates(self, source: Parameters, rows: Indices, deadline: float) -> Tensor:
        """The harmonics on the nodes, for as many leading `rows` as fit before `deadline`."""

        def generate_batch(batch: slice) -> Tensor:
            batch_source = index_parameters(source, torch.from_numpy(rows[batch]))
            return self.problem.compute_harmonics(batch_source, self.binning.frequencies)

        return compute_rows_until(generate_batch, len(rows), deadline)

    def _sample_calibration(
        self,
        templates: Tensor,
        points: Points,
        log_distance_bounds: Array,
        size: IntegrationSize,
        rng: np.random.Generator,
    ) -> tuple[Coordinates, Array]:
        """One draw of the calibration errors for each point, and its log prior-to-proposal ratio."""
        calibration, count = self.calibration, len(templates)
        if not calibration.is_conditional:
            return calibration.sample_prior(count, rng), np.zeros(count)
        mean_templates = calibration.apply_errors(
            templates, np.zeros((1, calibration.size), np.float32), len(self.gram)
        )
        products, _ = self._compute_inner_products(mean_templates, points)
        pilot_size = size._replace(draw_count=math.ceil(_PILOT_DRAW_FRACTION * size.draw_count))
        _, pilot = self._marginalise_signal(mean_templates, products, log_distance_bounds, np.empty(0), pilot_size, rng)
        coefficients, arrival_times = self._compute_detector_response(pilot)
        glitches, responses = self.parameterisation.decode_glitches(points), []
        for i in calibration.detectors:
            signal = (coefficients[:, i, :, None].to(templates) * mean_templates[i]).sum(1)
            responses.append(self._compute_linear_response(i, signal, arrival_times[:, i], glitches))
        return calibration.sample_conditional(responses, rng)

    def _compute_detector_response(self, samples: ExtrinsicSamples) -> DetectorResponse:
        harmonics = self.parameterisation.harmonics
        return DetectorResponse.from_samples(samples, self.problem.detectors, harmonics, self.extrinsic.tables)

    def _compute_linear_response(
        self, detector: int, signal: Tensor, time: Tensor, glitches: list[Parameters]
    ) -> LinearResponse:
        """About `signal`, (points, nodes), arriving at `time`, with its complex amplitude fitted in this detector."""
        tables = self.extrinsic.tables
        index = ((time - tables.start_time) / tables.time_step).round().long().clamp(0, self.correlations.shape[-1] - 1)
        correlation = self.correlations[detector].T[index]
        for i, glitch in enumerate(glitches):
            if self.problem.glitch_detector_indices[i] == detector and len(rows := glitch["snr"].nonzero()[:, 0]):
                on_nodes = self.glitch_terms[i].evaluate_on_nodes(index_parameters(glitch, rows))
                correlation[rows] -= self.overlaps[i].compute_node_terms(*on_nodes, index[rows])
        # Each node's term is narrow in frequency, so a phasor moves it from the series' sample to `time`.
        frequencies, offset = self.binning.frequencies, time - tables.start_time - index.double() * tables.time_step
        spline_transform = ((frequencies - tables.carrier) * tables.time_step).sinc() ** 6
        match = signal.conj() * correlation * spline_transform * compute_phasor(TAU * offset[:, None] * frequencies)
        norm = signal.conj() * (signal @ self.gram[detector].to(signal))
        amplitude = match.sum(-1, keepdim=True) / norm.real.sum(-1, keepdim=True)
        return LinearResponse(amplitude.conj() * (match - amplitude * norm), (amplitude.conj() * match).real.sum(-1))

    def _compute_inner_products(self, templates: list[Tensor], points: Points) -> tuple[InnerProducts, Array]:
        """<d - g|h> over time, the Gram matrices of the templates, and the glitches' terms <d|g> - <g|g> / 2."""
        series = torch.stack(
            [h.conj().resolve_conj() @ matrix for h, matrix in zip(templates, self.correlations, strict=True)], 1
        )
        gram = torch.stack([_compute_template_gram(*pair) for pair in zip(templates, self.gram, strict=True)], 1)
        log_likelihood = torch.zeros(len(series), dtype=torch.float64)
        for i, glitch in enumerate(self.parameterisation.decode_glitches(points)):
            if len(rows := glitch["snr"].nonzero()[:, 0]):
                glitch, detector = index_parameters(glitch, rows), self.problem.glitch_detector_indices[i]
                values, time_index = self.glitch_terms[i].evaluate_on_nodes(glitch)
                log_likelihood[rows] += self.glitch_terms[i].compute_log_likelihood(glitch, values, time_index)
                by_harmonic = zip(series[:, detector].split(2, 1), templates[detector].split(2, 1), strict=True)
                for harmonic_series, h in by_harmonic:
                    self.overlaps[i].subtract_from_series(harmonic_series, rows, h, values, time_index)
        return InnerProducts(series, gram), log_likelihood.numpy()

    def _marginalise_signal(
        self,
        templates: list[Tensor],
        products: InnerProducts,
        log_distance_bounds: Array,
        log_weight_offset: Array,
        size: IntegrationSize,
        rng: np.random.Generator,
    ) -> tuple[Array, ExtrinsicSamples]:
        harmonics, tables = self.parameterisation.harmonics, self.extrinsic.tables
        approximation, norm_tables = products, None
        if self.projection:
            approximation, norm_tables = self.projection.approximate_products(templates, products)
        # With an odd number of phases, exp(2 i phase) takes a distinct value at each.
        phases = build_phase_grid(harmonics, 2 * size.psi_count + 1, *approximation)
        series, norms = build_proposal_waveforms(harmonics, int(np.clip(size.psi_count / 12, 3, 12)), *approximation)
        log_likelihood, samples = marginalise_extrinsic(
            series.numpy(),
            norms.numpy(),
            phases,
            log_distance_bounds,
            log_weight_offset,
            tables,
            size,
            rng,
            norm_tables,
        )
        response = self._compute_detector_response(samples)
        samples = replace(samples, detector_snrs=response.compute_snrs(samples, *products, tables))
        if self.projection:
            samples = self.projection.correct_samples(samples, response, templates)
        return log_likelihood + samples.log_correction, samples

    def decode_source(self, points: Points, samples: ExtrinsicSamples, rng: np.random.Generator) -> Parameters:
        """All 15 parameters of the binary, and any calibration errors."""
        source = self.parameterisation.decode_source(points)[0]
        extrinsic, gps = self.parameterisation.binary.extrinsic, self.problem.gps
        values = {
            **extrinsic.convert_sky(samples.longitude, samples.latitude, gps, samples.time),
            "psi": samples.psi,
            "time": samples.time,
            "luminosity_distance": REFERENCE_DISTANCE * samples.relative_distance,
        }
        source |= self.calibration.decode(samples.calibration)
        if multiplier := self.parameterisation.phase_multiplier:
            branch = rng.integers(abs(multiplier), size=len(samples.phase))
            values["phase"] = (samples.phase + TAU * branch) / multiplier % TAU
        elif self.parameterisation.harmonics:
            values["phase"] = samples.phase % TAU
        return source | {name: torch.from_numpy(np.array(value)) for name, value in values.items()}


def _compute_template_gram(templates: Tensor, node_gram: Tensor) -> Tensor:
    """The complex inner products among each sample's templates, (samples, templates, templates)."""
    stacked = torch.cat([templates.real, templates.imag], 1)
    real, imag = (stacked.double() @ (stacked @ node_gram).double().mT).unflatten(2, (2, -1)).chunk(2, 1)
    return torch.complex(real[:, :, 0] + imag[:, :, 1], real[:, :, 1] - imag[:, :, 0])
