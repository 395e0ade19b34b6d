"""Training examples: events sampled from a config's mixture of priors, detectors and noise, and their summaries."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from chirpsift.infer.compression.bank import TemplateBank
from chirpsift.infer.compression.filters import DetectorFilter
from chirpsift.infer.compression.roles import ROLE_NAMES, assign_roles
from chirpsift.infer.compression.summary import compress_observation
from chirpsift.simulator.data.grid import Observation
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.glitches.sine_gaussian import SineGaussian
from chirpsift.simulator.injection.event_batch import EventBatch, share_waveforms
from chirpsift.simulator.injection.noise import GaussianNoise, RecordedNoise
from chirpsift.simulator.io.spectrum_files import read_spectrum_lists
from chirpsift.simulator.io.strain_files import read_recordings
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import DOMINANT_MODE_APPROXIMANT, HIGHER_MODE_APPROXIMANT, WaveformGenerator
from chirpsift.train.config import SimulationSettings
from chirpsift.train.prior_variants import narrow_prior, sample_default_prior, sample_snr_factor
from chirpsift.train.selection import SelectedSources, Selection
from chirpsift.types import Parameters

Examples = dict[str, Tensor]
"""float32 tensors named summary.*, source.* and glitch.*, with events first, and the signal's `snr` by role."""

_Paths = dict[str, list[str]]
_ALL_DETECTORS_FRACTION = 0.6  # of the networks with Virgo
_SECOND_PULSE_SNR, _SECOND_PULSE_DELAY = (4.0, 12.0), 0.1  # its range, and s on either side of the glitch


class ExampleSource:
    """Simulates training examples, and summarises them with `bank`."""

    def __init__(self, settings: SimulationSettings, bank: TemplateBank):
        self.settings, self.bank = settings, bank

    @cached_property
    def spectra(self) -> dict[str, list[Spectrum]]:
        return read_spectrum_lists(cast(_Paths, self.settings.noise.asd), cast(_Paths, self.settings.noise.psd))

    @cached_property
    def recorded_noise(self) -> RecordedNoise:
        noise = self.settings.noise
        strain = {str(name): read_recordings(paths, name) for name, paths in noise.recorded.items()}
        return RecordedNoise(strain, noise.exclude, noise.segments)

    def read_noise_files(self) -> None:
        """Raises InputError if one is invalid."""
        rng = np.random.default_rng(0)
        for is_recorded in {False, bool(self.settings.noise.recorded)}:
            self._sample_noise(1, list(self.settings.detectors), is_recorded, rng)

    @torch.inference_mode()
    def simulate_examples(self, count: int, rng: np.random.Generator, waveform_uses: int = 1) -> Examples:
        """`waveform_uses` examples share each waveform. A selection repeats some examples."""
        groups, total = [], 0
        while total < count:
            groups.append(self._simulate_group(min(self.settings.group, count), rng, waveform_uses))
            total += len(groups[-1]["snr"])
        return {name: torch.cat([group[name] for group in groups])[:count] for name in groups[0]}

    def _simulate_group(self, count: int, rng: np.random.Generator, waveform_uses: int) -> Examples:
        """The events share their prior, detectors, approximant and, in Gaussian noise, their PSDs."""
        settings = self.settings
        is_recorded = bool(settings.noise.recorded) and rng.random() < settings.noise.recorded_share
        background = self._sample_noise(count, self._sample_detectors(rng), is_recorded, rng)
        prior, selection = self._sample_prior(background, rng)
        glitches, has_higher_modes = rng.random() >= settings.signal_only, rng.random() < settings.higher_modes
        waveform = WaveformGenerator(
            approximant=HIGHER_MODE_APPROXIMANT if has_higher_modes else DOMINANT_MODE_APPROXIMANT
        )
        if selection:
            sources = SelectedSources(prior, selection, self.bank, background.detectors, background.whitening_filter[0])
            source = sources.sample(count, waveform_uses, rng)
        else:
            source = share_waveforms(prior.sample(count, rng), waveform_uses)
        glitch = AntiGlitch().sample((count, len(ROLE_NAMES)), 0.5 * glitches, rng)
        role_count, padding = len(background.detectors), (0, len(ROLE_NAMES) - len(background.detectors))
        glitch["snr"] *= torch.nn.functional.pad(background.is_observing, padding)
        events = EventBatch(
            source, index_parameters(glitch, (..., slice(role_count))), waveform_uses=waveform_uses, waveform=waveform
        )
        observation, snr = events.inject(background)
        if not selection:  # a selection assumes that glitches are rarely mistaken for signals
            observation = self._add_second_pulses(observation, events.glitch, rng)
        is_valid = snr.isfinite().all(1)  # the exact mode also gives no weight to a waveform that LAL fails to generate
        observation = replace(observation, data=observation.data.where(is_valid[:, None, None], background.data))
        summary = compress_observation(self.bank, observation, prior, glitches, has_higher_modes).pad_detectors()
        repeat_counts = is_valid * (sources.count_repeats(source, summary, rng) if selection else 1)
        parts = {"summary": summary.get_tensors(), "source": source, "glitch": glitch}
        examples = {f"{part}.{name}": value.float() for part in parts for name, value in parts[part].items()}
        rows = torch.arange(count).repeat_interleave(repeat_counts)
        return index_parameters({"snr": torch.nn.functional.pad(snr, padding)} | examples, rows)

    def _sample_detectors(self, rng: np.random.Generator) -> list[str]:
        ligo, has_virgo = [str(rng.choice(ROLE_NAMES[:2]))], rng.random() < self.settings.virgo
        if rng.random() < self.settings.one_detector:
            return [ROLE_NAMES[2]] if has_virgo and rng.random() < 0.5 else ligo
        if not has_virgo:
            return list(ROLE_NAMES[:2])
        return list(ROLE_NAMES) if rng.random() < _ALL_DETECTORS_FRACTION else [*ligo, ROLE_NAMES[2]]

    def _sample_noise(
        self, count: int, detectors: list[str], is_recorded: bool, rng: np.random.Generator
    ) -> Observation:
        grid = self.bank.domain.grid
        if is_recorded:
            observation = self.recorded_noise.sample_observation(count, rng, detectors, grid)
        elif self.spectra:
            spectra = {name: self.spectra[name] for name in detectors}
            observation = GaussianNoise.from_spectra(spectra, 1, rng, grid).sample_observation(count, rng)
        else:
            noise = GaussianNoise.from_random_psds(
                1, rng, self.settings.noise.later_runs, detectors=detectors, grid=grid
            )
            observation = noise.sample_observation(count, rng)
        return observation.select_detectors(assign_roles(detectors))

    def _sample_prior(self, background: Observation, rng: np.random.Generator) -> tuple[SourcePrior, Selection | None]:
        entries = self.settings.priors
        shares = np.array([*(entry.share for entry in entries.values()), self.settings.default_prior])
        index = rng.choice(len(shares), p=shares / shares.sum())
        if index == len(entries):
            filters = [DetectorFilter(background.grid, row) for row in background.whitening_filter[0].numpy()]
            on_knots = np.sum([detector.squared_on_knots for detector in filters], 0)
            return sample_default_prior(on_knots, int(background.is_observing[0].sum()), rng)
        name, u = list(entries)[index], rng.random()
        prior = self.settings.source_priors[name]
        if u < entries[name].selected:
            return prior, Selection(sample_snr_factor(2.5, rng))
        return (narrow_prior(prior, rng) if u < entries[name].selected + entries[name].narrowed else prior), None

    def _add_second_pulses(self, observation: Observation, glitch: Parameters, rng: np.random.Generator) -> Observation:
        """Add a sine-Gaussian to some glitches. The network is not told, and so learns to allow for it."""
        shape, model = glitch["snr"].shape, SineGaussian()
        rows = (
            ((glitch["snr"] > 0) & torch.from_numpy(rng.random(shape) < self.settings.second_pulse)).nonzero().unbind(1)
        )
        pulse = model.sample((len(rows[0]),), 1, rng)
        pulse["snr"] = torch.from_numpy(rng.uniform(*_SECOND_PULSE_SNR, len(rows[0])))
        pulse["time"] = glitch["time"][rows] + torch.from_numpy(rng.uniform(-1, 1, len(rows[0]))) * _SECOND_PULSE_DELAY
        observation.data[rows] += model.compute_whitened(
            pulse, observation.grid.frequencies, observation.whitening_filter[rows]
        )
        return observation
