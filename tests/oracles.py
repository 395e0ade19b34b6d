"""Reference values from bilby and bilby-antiglitch, which share no code with chirpsift."""

import bilby
import numpy as np
from bilby_antiglitch.likelihood import GravitationalWaveTransientPlusGlitch

bilby.core.utils.logger.setLevel("ERROR")

SOURCE_NAMES = (
    "mass_1 mass_2 a_1 a_2 tilt_1 tilt_2 phi_12 phi_jl theta_jn phase psi ra dec luminosity_distance geocent_time"
)


def build_waveform_generator(duration, start, approximant="IMRPhenomPv2", band=(20, 1000), reference_frequency=20.0):
    arguments = {
        "waveform_approximant": approximant,
        "reference_frequency": reference_frequency,
        "minimum_frequency": band[0],
    }
    if "PhenomXP" in approximant:
        arguments |= {"PhenomXHMThresholdMband": 0, "PhenomXPHMThresholdMband": 0}
    return bilby.gw.WaveformGenerator(
        duration, 4096, start, bilby.gw.source.lal_binary_black_hole, waveform_arguments=arguments
    )


def build_interferometers(segment):
    """A chirpsift segment as bilby's detectors, whose time 0 is the segment's start."""
    start, duration = segment.gps + 2 - segment.duration, segment.duration
    grid_frequencies = segment.grid.frequencies.numpy()
    frequencies, bins = np.arange(int(2048 * duration) + 1) / duration, np.rint(grid_frequencies * duration).astype(int)
    detectors = bilby.gw.detector.InterferometerList(list(segment.detectors))
    for detector in detectors:
        strain, psd = np.zeros(len(frequencies), complex), np.full(len(frequencies), np.inf)
        strain[bins] = segment.strain[detector.name].numpy() * np.exp(
            -2j * np.pi * grid_frequencies * (segment.gps - start)
        )
        psd[bins] = segment.psd[detector.name].numpy()
        low, high = segment.detector_bands.get(detector.name, segment.band)
        psd[(frequencies < low) | (frequencies >= high)] = np.inf
        detector.minimum_frequency, detector.maximum_frequency = frequencies[np.isfinite(psd)][[0, -1]]
        detector.set_strain_data_from_frequency_domain_strain(strain, 4096, duration, start)
        detector.power_spectral_density = bilby.gw.detector.PowerSpectralDensity(
            frequency_array=frequencies[np.isfinite(psd)], psd_array=psd[np.isfinite(psd)]
        )
    return detectors


def build_likelihood(result, rows):
    segment, settings = result.segment, result.summary["settings"]
    detectors = build_interferometers(segment)
    generator = build_waveform_generator(
        segment.duration,
        detectors.start_time,
        settings["approximant"],
        segment.band,
        settings.get("reference_frequency", 20),
    )
    for detector in detectors:
        if f"recalib_{detector.name}_phase_0" in rows:
            detector.calibration_model = bilby.gw.calibration.CubicSpline(
                f"recalib_{detector.name}_", *segment.detector_bands.get(detector.name, segment.band), 10
            )
    return GravitationalWaveTransientPlusGlitch(detectors, generator)


def compute_log_likelihoods(result, rows):
    """bilby-antiglitch's full-resolution log-likelihood ratio at rows of a posterior."""
    segment, likelihood, values = result.segment, build_likelihood(result, rows), []
    for _, row in rows.iterrows():
        parameters = {name: row[name] for name in [*SOURCE_NAMES.split(), *rows.filter(like="recalib_")]}
        for name in segment.detectors:
            parameters |= {
                f"{name}_A": row[f"{name}_glitch_snr"] * np.sqrt(segment.duration) / 2,
                f"{name}_f": row[f"{name}_glitch_frequency"],
                f"{name}_gamma": row[f"{name}_glitch_gamma"],
                f"{name}_phi": row[f"{name}_glitch_phase"] / 2,
                f"{name}_tc": row[f"{name}_glitch_time"],
            }
        with np.errstate(divide="ignore", invalid="ignore"):
            values.append(likelihood.log_likelihood_ratio(parameters))
    return np.array(values)
