"""Conditioning of Gaussian noise under the spectra in DATA/asd, as published and with narrow lines added.

python benchmarks/spectral_lines.py DATA [noise] [likelihood]
"""

import sys
from pathlib import Path

import bilby
import numpy as np
import torch
from scipy import fft, ndimage

import chirpsift
from chirpsift.infer.compression.transients import TRANSIENT_SNR, find_transients, get_segment_window
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.injection.timeseries import sample_gaussian_strain
from chirpsift.simulator.io.spectrum_files import read_spectrum

START, TRIGGER, DURATION, RATE = 1130000000, 1130000020.0, 32, 2048
SEGMENT_DURATION, STRETCH_COUNT, SAMPLE_COUNT = 12.0, 25, 60
SOURCE = {"mass_1": 26.0, "mass_2": 17.0, "luminosity_distance": 450.0, "theta_jn": 0.5, "psi": 0.7, "phase": 1.0}
SOURCE |= {"ra": 1.4, "dec": -0.8, "geocent_time": TRIGGER, "a_1": 0.3, "a_2": 0.2}
SOURCE |= {"tilt_1": 1.0, "tilt_2": 2.0, "phi_12": 1.0, "phi_jl": 2.0}


def load_spectrum(path: Path, line_count: int, rng: np.random.Generator) -> Spectrum:
    """With lines of one row and 300 times the local ASD, at frequencies that are log-uniform from 22 to 990 Hz."""
    spectrum = read_spectrum(path, path.name.split("_")[1], True)
    psd = spectrum.psd.copy()
    rows = np.searchsorted(spectrum.frequencies, 22 * 45 ** rng.random(line_count))
    psd[rows] = np.maximum(psd, 300**2 * ndimage.median_filter(psd, 129))[rows]
    return Spectrum(spectrum.frequencies, psd)


def measure_noise(path: Path, line_count: int, rng: np.random.Generator) -> tuple[float, int]:
    """The whitened variance within 1 Hz of a line but outside it, and the number of stretches with a false glitch."""
    powers, false_glitch_count = [], 0
    for _ in range(STRETCH_COUNT):
        spectrum = load_spectrum(path, line_count, rng)
        strain = sample_gaussian_strain(spectrum, START, DURATION, RATE, rng)
        segment = condition_strain({"H1": strain}, TRIGGER, {"H1": spectrum}, SEGMENT_DURATION)
        observation, psd = segment.whiten(("H1",)), segment.psd["H1"].numpy()
        contrast = psd / ndimage.median_filter(psd, 241)
        is_beside_line = ndimage.maximum_filter1d(contrast > 10, 25) & (contrast < 2)
        taper_power = 1 - 1.25 / SEGMENT_DURATION
        powers.append(observation.data[0, 0].abs().numpy()[is_beside_line] ** 2 / 2 / taper_power)
        grid = segment.grid
        [found] = find_transients(
            grid, observation.data, observation.whitening_filter, get_segment_window(grid), TRANSIENT_SNR
        )
        false_glitch_count += bool(found)
    return float(np.concatenate(powers).mean()), false_glitch_count


def measure_likelihood(spectra: dict[str, Spectrum], rng: np.random.Generator) -> tuple[float, float]:
    """The standard deviation over posterior samples of the log-likelihood minus bilby's on 32 s, and the SNR."""
    bilby.core.utils.random.seed(int(rng.integers(2**32)))
    arguments = {"waveform_approximant": "IMRPhenomPv2", "reference_frequency": 20.0, "minimum_frequency": 16.0}
    generator = bilby.gw.WaveformGenerator(
        DURATION, RATE, START, bilby.gw.source.lal_binary_black_hole, waveform_arguments=arguments
    )
    interferometers, strain = bilby.gw.detector.InterferometerList(list(spectra)), {}
    for ifo in interferometers:
        spectrum = spectra[ifo.name]
        ifo.power_spectral_density = bilby.gw.detector.PowerSpectralDensity(
            frequency_array=spectrum.frequencies, psd_array=spectrum.psd
        )
        ifo.minimum_frequency, ifo.maximum_frequency = 16.0, RATE / 2
        ifo.set_strain_data_from_power_spectral_density(RATE, DURATION, START)
        ifo.inject_signal(SOURCE, waveform_generator=generator, raise_error=False)
        strain[ifo.name] = Strain(fft.irfft(ifo.frequency_domain_strain) * RATE, START, RATE)
        ifo.minimum_frequency, ifo.maximum_frequency = 20.0, 1000 - 1 / DURATION
    options = {"prior": "gw151012", "glitch": False, "duration": SEGMENT_DURATION, "ess": 200, "workers": 1}
    posterior = (
        chirpsift.load()
        .infer(strain, TRIGGER, spectra, seed=1, approximant="IMRPhenomPv2", **options)
        .posterior[:SAMPLE_COUNT]
    )
    likelihood = bilby.gw.GravitationalWaveTransient(interferometers, generator)
    expected = [likelihood.log_likelihood_ratio(row) for row in posterior[list(SOURCE)].to_dict("records")]
    return float((posterior.log_likelihood - expected).std()), float(np.sqrt(2 * np.max(expected)))


def main(data_directory: Path, studies: list[str]) -> None:
    torch.set_num_threads(1)
    bilby.core.utils.logger.setLevel("ERROR")
    paths = sorted((data_directory / "asd").glob("*_ASD.txt"))
    for line_count in (0, 3):
        for index, path in enumerate(paths):
            rng, label = np.random.default_rng([index, line_count]), f"{path.stem} with {line_count} added lines"
            if "noise" in studies:
                variance, count = measure_noise(path, line_count, rng)
                print(f"{label}: variance {variance:.3f}, false glitches in {count} of {STRETCH_COUNT}", flush=True)
            if "likelihood" in studies and "_H1_" in path.name:
                pair = {name: path.with_name(path.name.replace("H1", name)) for name in ("H1", "L1")}
                spectra = {name: load_spectrum(pair[name], line_count, rng) for name in pair}
                scatter, snr = measure_likelihood(spectra, rng)
                print(f"{label}, and L1's: log-likelihood scatter {scatter:.3f} nat at SNR {snr:.0f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["noise", "likelihood"])
