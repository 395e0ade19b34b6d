"""A model's importance-sampling efficiency on one simulated event."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from chirpsift.errors import InputError
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.exact.analysis import sample_initial_proposal
from chirpsift.infer.model import Model
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.data.conditioning import condition_strain
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.injection.simulator import Injection, Simulator
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import HIGHER_MODE_APPROXIMANT, WaveformGenerator

_GLITCH_TIME_RANGE = (-0.1, 0.02)  # s from the merger
_MAX_ATTEMPTS = 3000


@dataclass(frozen=True)
class ScoringConfig:
    """The distribution of the scored events. Events without a glitch are analysed without the glitch model."""

    prior: SourcePrior
    draws: int = 50_000  # importance samples per event
    snr: tuple[float, float] = (8.0, 30.0)  # range of the signal's optimal network SNR
    glitch: bool = False  # add one that overlaps the signal, in a random detector
    detectors: tuple[str, ...] = DEFAULT_NETWORK
    spectra: dict[str, Spectrum] = field(default_factory=dict)  # a detector that is absent gets a random O1-style PSD
    seed: int = 0
    approximant: str = HIGHER_MODE_APPROXIMANT

    def simulate_event(self, index: int) -> Injection:
        """Draw event `index` from the prior, by rejection on `snr`."""
        waveform, span = (
            WaveformGenerator.parse({"approximant": self.approximant}, "Waveform"),
            (-max(self.prior.duration, 12), 12),
        )
        simulator = Simulator(self.prior, self.detectors, spectra=self.spectra, waveform=waveform, span=span, rate=2048)
        for attempt in range(_MAX_ATTEMPTS):
            rng = np.random.default_rng([self.seed, index, attempt])
            source, glitch = self.prior.sample(1, rng), AntiGlitch().sample((1,), 1, rng)
            glitch["time"] = source["time"] + rng.uniform(*_GLITCH_TIME_RANGE)
            event = simulator.inject(source, {str(rng.choice(self.detectors)): glitch} if self.glitch else {}, rng)
            if self.snr[0] <= event.truth["snr"] <= self.snr[1]:
                return event
        raise InputError(
            f"None of {_MAX_ATTEMPTS} draws from the prior had an SNR from {self.snr[0]:g} to {self.snr[1]:g}. "
            "Widen --snr, or choose another --prior."
        )


@torch.no_grad()
def score_event(models: Sequence[Model], scoring: ScoringConfig, index: int) -> dict[str, float]:
    """Score each model's initial proposal on event `index`.

    For model i, `efficiency_i` is the effective sample size per draw, and `divergence_i` the Kullback-Leibler
    divergence of the posterior from the proposal, in nats.
    """
    event = scoring.simulate_event(index)
    config = AnalysisConfig(
        gps=event.gps,
        prior=scoring.prior,
        glitch=scoring.glitch,
        seed=index,
        workers=1,
        approximant=scoring.approximant,
    )
    row = {"event": index, "snr": event.truth["snr"], "chirp_mass": event.truth["chirp_mass"]}
    for i, model in enumerate(models):
        request = AnalysisRequest.from_config(config, scoring.detectors, model.metadata)
        segment = condition_strain(event.strain, event.gps, event.psd, request.duration)
        fit = model.fit_references([segment], request)[0]
        samples = sample_initial_proposal(model.checkpoint, segment, fit, request, scoring.draws)
        weights = samples.weight[samples.weight > 0]
        row[f"efficiency_{i}"] = samples.ess / len(samples)
        row[f"divergence_{i}"] = weights @ np.log(weights * len(samples))
    return row
