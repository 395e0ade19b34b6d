"""Simulating a campaign's injections, each seeded by the campaign's seed and its own index."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from chirpsift.errors import InputError
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.data.conditioning import TAPER_DURATION, Segment, condition_strain
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION, Grid
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.glitches import get_glitch_model
from chirpsift.simulator.injection.noise import RecordedNoise
from chirpsift.simulator.injection.simulator import Injection, Simulator
from chirpsift.simulator.injection.timeseries import add_glitch, compute_glitch_transform, compute_optimal_snr
from chirpsift.simulator.injection.transient import RecordedTransient
from chirpsift.simulator.io.spectrum_files import read_spectra
from chirpsift.simulator.io.strain_files import read_recordings
from chirpsift.simulator.numerics import to_parameter_batch
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Parameters
from chirpsift.validate.pp.campaign import TRIGGER_GPS, Campaign
from chirpsift.validate.pp.study_psd import MedianMeanPsdEstimator
from chirpsift.validate.pp.truth_table import read_truths

if TYPE_CHECKING:
    from chirpsift.simulator.priors.joint import JointPrior

_PSD_HALF_SPAN = 16.0  # s of strain on either side of the trigger, if the PSD is estimated from it


@dataclass(frozen=True)
class Trial:
    """One attempt at an injection. Without min_snr the first attempt is the injection."""

    index: int
    attempt: int
    prior_name: str
    seed: int  # of its analysis
    event: Injection  # with the PSDs that it was simulated under
    glitches: dict[str, Parameters]
    analysis_psd: dict[str, Spectrum]  # a detector that is absent gets an estimate from the strain

    @property
    def noise_columns(self) -> dict[str, float]:
        return {f"noise_{name}": gps for name, gps in self.event.noise_gps.items()}


class Injector:
    def __init__(self, campaign: Campaign, requests: dict[str, AnalysisRequest]):
        """`requests` has one entry for each of `campaign.priors`."""
        self.campaign = campaign
        self.requests = requests
        self.glitch_model = get_glitch_model(campaign.glitch_model)
        self.spectra = read_spectra(dict(campaign.asd.items()), dict(campaign.psd.items()))
        recordings = {
            str(name): read_recordings(paths, name, campaign.channel.get(name))
            for name, paths in campaign.strain.items()
            if name in campaign.network
        }
        self.truths = None
        if campaign.table:
            self.truths = read_truths(campaign.table, campaign.injections, self.glitch_model, campaign.network)
        self.transient = RecordedTransient.read(*campaign.transient) if campaign.transient else None
        self.priors, self.simulators, self.psd_estimators = {}, {}, {}
        for name, request in requests.items():
            config = campaign.build_config(prior=campaign.priors[name], glitch=True, duration=request.duration)
            self.priors[name] = replace(request, config=config).joint_prior
            self.simulators[name] = simulator = self._build_simulator(request, recordings)
            add_glitches = partial(self._add_poisson_glitches, simulator.grid)
            self.psd_estimators[name] = MedianMeanPsdEstimator(simulator, campaign.seed, add_glitches)
        for index in range(campaign.injections) if campaign.table else ():
            self.get_prior_name(index)  # raises for a row that no prior covers

    def _build_simulator(self, request: AnalysisRequest, recordings: dict[str, list[Strain]]) -> Simulator:
        campaign, config, duration = self.campaign, request.config, request.duration
        is_psd_estimated = campaign.psd_method in ("auto", "estimated")
        end_offset = _PSD_HALF_SPAN if is_psd_estimated else POST_TRIGGER_DURATION + TAPER_DURATION
        start_offset = -max(end_offset, duration - POST_TRIGGER_DURATION + TAPER_DURATION)
        recorded_noise = None
        if recordings:
            recorded_noise = RecordedNoise(recordings, campaign.exclude, duration=duration, band=request.band)
        waveform = config.waveform
        if campaign.inject_approximant:
            values = {"approximant": campaign.inject_approximant, "reference_frequency": config.reference_frequency}
            waveform = WaveformGenerator.parse(values, "inject_approximant")
        return Simulator(
            request.enclosing_prior,
            campaign.network,
            spectra=self.spectra,
            recorded_noise=recorded_noise,
            waveform=waveform,
            gps=TRIGGER_GPS,
            span=(start_offset, end_offset),
            rate=2.0 ** math.ceil(math.log2(2.04 * max(request.band[1], 1000))),
            glitch_model=self.glitch_model,
            analysis_window=(duration, request.band),
            detector_bands=request.bands,
        )

    def get_prior_name(self, index: int) -> str:
        """Priors are assigned round-robin, except that a table's row gets the one that covers its chirp mass."""
        names = list(self.requests)
        if self.truths is None or len(names) == 1:
            return names[index % len(names)]
        chirp_mass = self.truths[index][0]["chirp_mass"]
        for name, request in self.requests.items():
            if request.enclosing_prior.chirp_mass[0] <= chirp_mass <= request.enclosing_prior.chirp_mass[1]:
                return name
        raise InputError(
            f"{self.campaign.table}: injection {index} has chirp_mass={chirp_mass:g}, outside the priors "
            f"{', '.join(names)}. Give the prior that the rows follow with --prior."
        )

    def inject(self, index: int, attempt: int = 0) -> Trial:
        prior_name = self.get_prior_name(index)
        prior, simulator = self.priors[prior_name], self.simulators[prior_name]
        rng = np.random.default_rng([self.campaign.seed, index, *([attempt] if attempt else [])])
        seed = int(rng.integers(2**32))
        source = prior.binary.sample(1, rng)
        glitches = self._sample_glitches(prior, rng)
        if self.truths is not None:
            given_source, given_glitches = self.truths[index]
            source |= to_parameter_batch(given_source)
            glitches = {
                name: glitch | to_parameter_batch(given_glitches.get(name, {})) for name, glitch in glitches.items()
            }
        event = simulator.inject(source, glitches, rng)
        for name, series in event.strain.items():
            grid = simulator.get_detector_grid(name)
            event.strain[name] = self._add_poisson_glitches(grid, series, event.psd[name], rng)
        if self.campaign.psd_method == "median-mean":
            analysis_psd = {name: self.psd_estimators[prior_name](name, event, rng) for name in event.strain}
        else:
            analysis_psd = {"known": event.psd, "auto": self.spectra, "estimated": {}}[self.campaign.psd_method]
        return Trial(index, attempt, prior_name, seed, event, glitches, analysis_psd)

    def build_request(self, trial: Trial, **changes: Any) -> AnalysisRequest:
        """The request that `trial` is analysed under, with `changes` applied to its config."""
        return self.requests[trial.prior_name].with_config(**{"seed": trial.seed} | changes)

    def condition_trial(self, trial: Trial) -> Segment:
        event, request = trial.event, self.requests[trial.prior_name]
        return condition_strain(event.strain, event.gps, trial.analysis_psd, request.duration, request.bands)

    def get_truth(self, trial: Trial, segment: Segment) -> dict[str, float]:
        """The true values, with each glitch's SNR recomputed under the analysis PSD, as in its posterior."""
        truth, grid, simulator = dict(trial.event.truth), segment.grid, self.simulators[trial.prior_name]
        for name, glitch in trial.glitches.items():
            if glitch["snr"] > 0 and self.campaign.psd_method != "known":
                own_grid = simulator.get_detector_grid(name)
                true_psd = trial.event.psd[name].interpolate_psd(own_grid.frequencies)
                transform = compute_glitch_transform(glitch, grid.frequencies, own_grid, true_psd, self.glitch_model)
                truth[f"{name}_glitch_snr"] = compute_optimal_snr(transform, grid.frequencies, segment.psd[name])
        return truth

    def _sample_glitches(self, joint_prior: JointPrior, rng: np.random.Generator) -> dict[str, Parameters]:
        glitches = {name: self.glitch_model.sample((1,), 0, rng) for name in self.campaign.network}
        for prior in joint_prior.glitches if self.campaign.injected_glitches == "prior" else ():
            glitch = {
                name: torch.from_numpy(marginal.rescale(rng.random(1))) for name, marginal in prior.marginals.items()
            }
            glitches[prior.detector] = glitch | {"snr": glitch["snr"] * (rng.random() < prior.probability)}
        return glitches

    def _add_poisson_glitches(self, grid: Grid, series: Strain, psd: Spectrum, rng: np.random.Generator) -> Strain:
        """Add glitches at `campaign.glitch_rate`, if the campaign injects them at a rate."""
        if self.campaign.injected_glitches != "rate":
            return series
        for time in rng.uniform(series.start, series.end, rng.poisson(self.campaign.glitch_rate * series.duration)):
            if self.transient:
                series = self.transient.inject_into(series, time, psd, rng)
            else:
                glitch = {name: float(value) for name, value in self.glitch_model.sample((1,), 1, rng).items()}
                series = add_glitch(series, glitch | {"time": 0}, time, psd, self.glitch_model, grid)
        return series
