"""The joint likelihood, built on bilby's waveform and detector code at full frequency resolution."""

import math
import zipfile
from pathlib import Path
from typing import Any

import bilby
import numpy as np
import torch

from chirpsift.infer.request import AnalysisRequest
from chirpsift.infer.results.bilby_prior_dict import convert_to_waveform_parameters
from chirpsift.infer.results.result import Result
from chirpsift.infer.results.subtraction import compute_subtracted_glitches, restore_expansion
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, get_segment_grid
from chirpsift.simulator.numerics import TAU
from chirpsift.simulator.priors.detector_frame import select_frame_detectors
from chirpsift.validate.crosscheck.priors import SampledGlitch

_SINGLE_MODE_APPROXIMANTS = ("IMRPhenomPv2", "IMRPhenomD", "IMRPhenomXAS")  # the phase is an overall factor


class _AnalysisBand:
    """The analysed frequencies of one of bilby's interferometers."""

    def __init__(self, interferometer: Any, projection_basis: np.ndarray):
        """`projection_basis` is that of the marginalised glitches, on the interferometer's frequencies."""
        first, last = np.flatnonzero(interferometer.frequency_mask)[[0, -1]]
        self.bins = slice(first, last + 1)
        self.frequencies = interferometer.frequency_array[self.bins]
        self.data = interferometer.frequency_domain_strain[self.bins]
        self.weights = 4 / interferometer.duration / interferometer.power_spectral_density_array[self.bins]
        self.projection = projection_basis[:, self.bins].conj() * np.sqrt(self.weights)

    def compute_inner_product(self, first: np.ndarray, second: np.ndarray) -> complex:
        return np.vdot(first * self.weights, second) - np.vdot(self.projection @ first, self.projection @ second)


class SignalGlitchLikelihood(bilby.gw.GravitationalWaveTransient):
    """bilby's likelihood of the glitch-subtracted data, for which its marginalisations remain exact."""

    def __init__(
        self,
        *arguments: Any,
        glitches: list[SampledGlitch],
        trigger_offset: float,
        projection_bases: dict[str, np.ndarray],
        time_window: tuple[float, float] | None = None,
        **keywords: Any,
    ):
        super().__init__(*arguments, **keywords)
        self.time_window = time_window  # of the geocentric time, if a detector's is sampled
        self.glitches = glitches
        self.trigger_offset = trigger_offset  # s from the segment's start
        self.bands = {ifo.name: _AnalysisBand(ifo, projection_bases[ifo.name]) for ifo in self.interferometers}
        self.residuals = {name: band.data for name, band in self.bands.items()}

    def get_sky_frame_parameters(self, parameters: dict[str, float]) -> dict[str, float]:
        """Wrapping the geocentric time into its window keeps its prior uniform there."""
        sky_parameters = super().get_sky_frame_parameters(parameters)
        if self.time_window:
            first, last = self.time_window
            sky_parameters["geocent_time"] = first + (sky_parameters["geocent_time"] - first) % (last - first)
        return sky_parameters

    def _subtract_glitches(self, parameters: dict[str, float]) -> float:
        """Update `residuals`, and return the log-likelihood ratio of the glitches alone."""
        log_ratio = 0.0
        for name, band in self.bands.items():
            if glitches := [glitch for glitch in self.glitches if glitch.prior.detector == name]:
                model = np.sum([self._compute_glitch(glitch, parameters, band) for glitch in glitches], axis=0)
                self.residuals[name] = band.data - model
                log_ratio += band.compute_inner_product(model, band.data - model / 2).real
        return log_ratio

    def _compute_glitch(self, glitch: SampledGlitch, parameters: dict[str, float], band: _AnalysisBand) -> np.ndarray:
        values = glitch.get_parameters(parameters)
        shape = {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
        log_shape = glitch.prior.model.log_spectrum(shape, torch.from_numpy(band.frequencies)).numpy()
        phase = values["phase"] - TAU * band.frequencies * (self.trigger_offset + values["time"])
        model = np.exp(log_shape - log_shape.max() + 1j * phase)
        return model * (values["snr"] / math.sqrt(np.vdot(model * band.weights, model).real))

    def calculate_snrs(
        self, waveform_polarizations: dict[str, np.ndarray], interferometer: Any, **keywords: Any
    ) -> Any:
        """Uses the cached band: bilby's method masks the data and interpolates the PSD for every inner product."""
        band = self.bands[interferometer.name]
        modes = {name: values[band.bins] for name, values in waveform_polarizations.items()}
        signal = interferometer.get_detector_response(modes, keywords["parameters"], band.frequencies)
        return self._CalculatedSNRs(
            band.compute_inner_product(signal, self.residuals[interferometer.name]),
            band.compute_inner_product(signal, signal).real,
        )

    def log_likelihood_ratio(self, parameters: dict[str, float]) -> float:
        return self._subtract_glitches(parameters) + super().log_likelihood_ratio(parameters)

    def generate_posterior_sample_from_marginalized_likelihood(self, parameters: dict[str, float]) -> dict[str, float]:
        self._subtract_glitches(parameters)
        sample = super().generate_posterior_sample_from_marginalized_likelihood(parameters)
        return sample | self.get_sky_frame_parameters(sample)


def _reparameterise_sky(priors: Any, detectors: tuple[str, ...]) -> dict[str, Any]:
    """Replace an isotropic sky and a uniform time in `priors` by the less correlated detector-frame coordinates.

    Returns the likelihood's keywords for that frame, which are empty if `priors` has another form.
    """
    core, time = bilby.core.prior, priors["geocent_time"]
    sky = type(priors["ra"]), priors["ra"].width, type(priors["dec"]), priors["dec"].width
    if len(detectors) < 2 or type(time) is not core.Uniform or sky != (core.Uniform, TAU, core.Cosine, TAU / 2):
        return {}
    del priors["ra"], priors["dec"], priors["geocent_time"]
    priors["zenith"], priors["azimuth"] = core.Sine(), core.Uniform(0, TAU, boundary="periodic")
    priors[f"{detectors[0]}_time"] = core.Uniform(time.minimum, time.maximum, boundary="periodic")
    return {
        "reference_frame": list(detectors[:2]),
        "time_reference": detectors[0],
        "time_window": (time.minimum, time.maximum),
    }


def _choose_frames(priors: Any, request: AnalysisRequest) -> dict[str, Any]:
    """The likelihood's keywords for the frames of the sky position and time: a prior file's own, if it has any."""
    time_detector = request.joint_prior.binary.extrinsic.time_detector
    keywords: dict[str, Any] = {"time_reference": time_detector} if time_detector else {}
    if "zenith" in priors:
        keywords["reference_frame"] = list(select_frame_detectors(request.detectors))
    return keywords or _reparameterise_sky(priors, request.detectors)


def build_likelihood(
    result: Result,
    request: AnalysisRequest,
    glitches: list[SampledGlitch],
    priors: Any = None,
    work_directory: Path = Path(),
) -> SignalGlitchLikelihood:
    """With `priors`, marginalise phase and distance and reparameterise the sky where valid, modifying `priors`."""
    segment, waveform = result.segment, request.config.waveform
    rate, trigger_offset = 2 ** math.ceil(math.log2(2 * segment.band[1])), segment.duration - POST_TRIGGER_DURATION
    start, frequencies = segment.gps - trigger_offset, segment.grid.frequencies
    bins = np.rint(frequencies.numpy() * segment.duration).astype(int)
    interferometers = bilby.gw.detector.InterferometerList(list(segment.detectors))
    time_shift, projection_bases = np.exp(-1j * TAU * frequencies.numpy() * trigger_offset), {}
    for ifo in interferometers:
        strain = np.zeros(round(rate * segment.duration) // 2 + 1, complex)
        cleaned = segment.strain[ifo.name] - compute_subtracted_glitches(result, ifo.name, frequencies)
        strain[bins] = cleaned.numpy() * time_shift
        basis = restore_expansion(result, ifo.name).projection_basis
        projection_bases[ifo.name] = np.zeros((len(basis), len(strain)), complex)
        projection_bases[ifo.name][:, bins] = basis * time_shift
        own_grid = get_segment_grid(segment.duration, segment.detector_bands.get(ifo.name, segment.band))
        ifo.minimum_frequency, ifo.maximum_frequency = own_grid.frequencies[[0, -1]].tolist()
        ifo.set_strain_data_from_frequency_domain_strain(strain, rate, segment.duration, start)
        ifo.power_spectral_density = bilby.gw.detector.PowerSpectralDensity(
            frequency_array=ifo.frequency_array[bins], psd_array=segment.psd[ifo.name].numpy()
        )
        if ifo.name in request.calibration:
            ifo.calibration_model = request.calibration[ifo.name].spline
    arguments = {"mode_array" if name == "ModeArray" else name: value for name, value in waveform.full_options.items()}
    arguments |= {"waveform_approximant": waveform.approximant, "reference_frequency": waveform.reference_frequency}
    arguments |= {
        "minimum_frequency": min(segment.band[0], waveform.reference_frequency),
        "catch_waveform_errors": True,
    }
    if waveform.approximant in _SINGLE_MODE_APPROXIMANTS:  # otherwise multibanding depends on this limit
        arguments["maximum_frequency"] = segment.band[1] + 1
    generator = bilby.gw.WaveformGenerator(
        duration=segment.duration,
        sampling_frequency=rate,
        start_time=start,
        frequency_domain_source_model=bilby.gw.source.lal_binary_black_hole,
        parameter_conversion=convert_to_waveform_parameters,
        waveform_arguments=arguments,
    )
    needs_sampled_distance = priors is None or any(
        name.endswith(("_source", "redshift", "limited_luminosity_distance")) for name in priors
    )
    lookup_table = work_directory / "distance.npz"
    if lookup_table.exists() and not zipfile.is_zipfile(lookup_table):  # bilby does not write it atomically
        lookup_table.unlink(missing_ok=True)
    return SignalGlitchLikelihood(
        interferometers,
        generator,
        glitches=glitches,
        trigger_offset=trigger_offset,
        projection_bases=projection_bases,
        priors=priors,
        **(_choose_frames(priors, request) if priors else {}),
        phase_marginalization=bool(priors)
        and waveform.approximant in _SINGLE_MODE_APPROXIMANTS
        and request.joint_prior.binary.extrinsic.phase is None,
        distance_marginalization=not needs_sampled_distance and not priors["luminosity_distance"].is_fixed,
        distance_marginalization_lookup_table=str(lookup_table),
    )
