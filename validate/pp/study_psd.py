"""The O1 study's PSD: a median-mean Welch estimate from the noise around each injection."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from chirpsift.simulator.data.conditioning import PSD_SPAN
from chirpsift.simulator.data.psd_estimation import estimate_median_mean_psd
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.injection.simulator import Injection, Simulator
from chirpsift.simulator.injection.timeseries import sample_gaussian_strain

_PERIODOGRAM_DURATION = 8.0  # s
_NOISE_DURATION = 4 * PSD_SPAN  # s of Gaussian noise, as in the study
_MAX_CACHED_ESTIMATES = 600


@dataclass(frozen=True)
class MedianMeanPsdEstimator:
    """As in the study, injections share one long noise realisation, so many of them share an estimate."""

    simulator: Simulator
    seed: int
    add_glitches: Callable[[Strain, Spectrum, np.random.Generator], Strain]
    noise_cache: dict[tuple[str, float], Strain] = field(default_factory=dict)  # with glitches; by detector and start
    psd_cache: dict[tuple[str, float, int], Spectrum] = field(default_factory=dict)

    def __call__(self, detector: str, event: Injection, rng: np.random.Generator) -> Spectrum:
        spectrum = event.psd[detector]
        if self.simulator.recorded_noise:
            time = event.noise_gps[detector]
            recordings = self.simulator.recorded_noise.trigger_ranges[detector]
            noise = next(recording for recording, _, first, last in recordings if first <= time <= last)
        elif detector in self.simulator.spectra:
            noise, time = None, rng.uniform(PSD_SPAN, _NOISE_DURATION - PSD_SPAN)
        else:  # a random spectrum, which no other injection shares
            noise = sample_gaussian_strain(spectrum, 0, 2 * PSD_SPAN, self.simulator.rate, rng)
            return estimate_median_mean_psd(self.add_glitches(noise, spectrum, rng), _PERIODOGRAM_DURATION)
        return self._estimate_psd(detector, self._get_noise(detector, noise, spectrum), time)

    def _get_noise(self, detector: str, recorded: Strain | None, spectrum: Spectrum) -> Strain:
        start = recorded.start if recorded else 0.0
        if (detector, start) not in self.noise_cache:
            rng = np.random.default_rng([self.seed, int(start), *detector.encode()])
            noise = recorded or sample_gaussian_strain(spectrum, start, _NOISE_DURATION, self.simulator.rate, rng)
            self.noise_cache[detector, start] = self.add_glitches(noise, spectrum, rng)
        return self.noise_cache[detector, start]

    def _estimate_psd(self, detector: str, noise: Strain, time: float) -> Spectrum:
        """The estimate centred on the start of the periodogram that is nearest to `time`."""
        stride = _PERIODOGRAM_DURATION / 2
        centre = time - ((time - noise.start + stride / 2) % stride - stride / 2)
        window = noise.slice_samples(noise.get_index(centre - PSD_SPAN), noise.get_index(centre + PSD_SPAN))
        if (key := (detector, window.start, len(window.values))) not in self.psd_cache:
            if len(self.psd_cache) == _MAX_CACHED_ESTIMATES:
                self.psd_cache.clear()
            self.psd_cache[key] = estimate_median_mean_psd(window, _PERIODOGRAM_DURATION)
        return self.psd_cache[key]
