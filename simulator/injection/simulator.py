"""Injections as strain time series with their PSDs and true parameters, and the files that store them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from chirpsift.csv_output import format_csv
from chirpsift.output import lock_output_directory, refuse_overwrite, stage_files, starts_with_text
from chirpsift.simulator.columns import build_glitch_columns, build_source_columns
from chirpsift.simulator.data.grid import Grid, get_segment_grid
from chirpsift.simulator.data.spectra import Spectrum, sample_spectra
from chirpsift.simulator.data.strain import Strain
from chirpsift.simulator.detectors import DEFAULT_NETWORK
from chirpsift.simulator.glitches import AntiGlitch, GlitchModel
from chirpsift.simulator.injection.noise import RecordedNoise
from chirpsift.simulator.injection.timeseries import add_glitch, add_signal, sample_gaussian_strain
from chirpsift.simulator.io.strain_files import write_strain
from chirpsift.simulator.numerics import index_parameters
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import WaveformGenerator
from chirpsift.types import Parameters

TRUTH_FILE, EVENTS_FILE = "truth.csv", "events.csv"
_PSD_HEADER = "frequency PSD"


@dataclass(frozen=True)
class Injection:
    gps: float  # the trigger
    strain: dict[str, Strain]
    psd: dict[str, Spectrum]
    truth: dict[str, float]  # by posterior column name, plus the network `snr` and each `{detector}_snr`
    noise_gps: dict[str, float] = field(default_factory=dict)  # the trigger's original GPS time in recorded noise


@dataclass(frozen=True)
class Simulator:
    """Injects into `recorded_noise` if it is set, and otherwise into Gaussian noise with `spectra` or random PSDs."""

    prior: SourcePrior
    detectors: tuple[str, ...] = DEFAULT_NETWORK
    glitch_probability: float = 0.5
    spectra: Mapping[str, Spectrum] = field(default_factory=dict)
    recorded_noise: RecordedNoise | None = None
    waveform: WaveformGenerator = field(default_factory=WaveformGenerator)
    gps: float = 1126259462.0
    span: tuple[float, float] = (-16.0, 16.0)  # s from the trigger
    rate: float = 4096.0  # Hz
    glitch_model: GlitchModel = field(default_factory=AntiGlitch)
    analysis_window: tuple[float, tuple[float, float]] | None = None  # the duration and band that define SNRs
    detector_bands: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # parts of that band

    @property
    def grid(self) -> Grid:
        return get_segment_grid(*self.analysis_window or (self.prior.duration,))

    def get_detector_grid(self, detector: str) -> Grid:
        """The part of `grid` that defines this detector's SNRs."""
        band = self.detector_bands.get(detector)
        return get_segment_grid(self.grid.bands[0].duration, band) if band else self.grid

    def sample_injection(self, rng: np.random.Generator) -> Injection:
        source = self.prior.sample(1, rng)
        glitches = {name: self.glitch_model.sample((1,), self.glitch_probability, rng) for name in self.detectors}
        return self.inject(source, glitches, rng)

    def inject(self, source: Parameters, glitches: Mapping[str, Parameters], rng: np.random.Generator) -> Injection:
        """Inject one binary, and glitches by detector, into new noise. Each parameter has shape (1,)."""
        noise, psd, noise_gps = self._sample_noise(rng)
        strain, snr = add_signal(
            noise, source, self.gps, psd, self.waveform, self.grid.bands[0][:2], self.detector_bands
        )
        columns = build_source_columns(source, self.gps)
        for name, glitch in glitches.items():
            columns |= build_glitch_columns(f"{name}_glitch", glitch, self.gps)
            if glitch["snr"] > 0:
                values = {key: float(value) for key, value in index_parameters(glitch, 0).items()}
                grid = self.get_detector_grid(name)
                strain[name] = add_glitch(strain[name], values, self.gps, psd[name], self.glitch_model, grid)
        truth = {name: value.item() for name, value in columns.items()} | {f"{name}_snr": snr[name] for name in snr}
        return Injection(self.gps, strain, psd, truth | {"snr": float(np.linalg.norm(list(snr.values())))}, noise_gps)

    def _sample_noise(
        self, rng: np.random.Generator
    ) -> tuple[dict[str, Strain], dict[str, Spectrum], dict[str, float]]:
        """The strain, the PSD and, for recorded noise, the original GPS time, each by detector."""
        spectra = dict(self.spectra)
        if not self.recorded_noise and not set(self.detectors) <= set(spectra):
            # Including DEFAULT_NETWORK gives L1 the same PSD for a seed whether or not H1 is simulated.
            spectra = sample_spectra(rng, list(dict.fromkeys([*DEFAULT_NETWORK, *self.detectors]))) | spectra
        start, end = self.span
        strain, psd, noise_gps = {}, {}, {}
        for name in self.detectors:
            if self.recorded_noise:
                [(recording, estimate, gps)] = self.recorded_noise.sample_triggers(name, 1, rng)
                part = recording.slice_samples(recording.get_index(gps + start), recording.get_index(gps + end))
                strain[name] = replace(part, start=self.gps - part.get_index(gps) / part.rate)
                psd[name], noise_gps[name] = spectra.get(name, estimate), gps
            else:
                strain[name] = sample_gaussian_strain(spectra[name], self.gps + start, end - start, self.rate, rng)
                psd[name] = spectra[name]
        return strain, psd, noise_gps


def write_injections(injections: Iterable[Injection], output_directory: Path, force: bool = False) -> None:
    """Write event n as nnnn-DET.hdf5 in gwpy's layout, nnnn-DET-psd.txt, and a row of truth.csv and events.csv.

    With `force`, all the files of an earlier call are replaced or deleted.
    """
    with lock_output_directory(output_directory, [TRUTH_FILE, EVENTS_FILE], force):
        previous_names = _list_injection_files(output_directory)
        with stage_files(output_directory, marker=EVENTS_FILE, remove=previous_names, force=force) as staging_directory:
            truth_rows, event_rows = [], []
            for index, injection in enumerate(injections):
                event = f"{index:04d}"
                truth_rows.append({"event": event, "gps": injection.gps, **injection.truth})
                event_rows.append({"event": event, "gps": injection.gps})
                for detector, strain in injection.strain.items():
                    strain_name, psd_name = f"{event}-{detector}.hdf5", f"{event}-{detector}-psd.txt"
                    refuse_overwrite(output_directory, [strain_name, psd_name], force)
                    write_strain(strain, staging_directory / strain_name, f"{detector}:STRAIN")
                    psd_table = np.column_stack([injection.psd[detector].frequencies, injection.psd[detector].psd])
                    np.savetxt(staging_directory / psd_name, psd_table, "%.9g", header=_PSD_HEADER)
                    event_rows[-1] |= {detector: strain_name, f"{detector}_psd": psd_name}
            (staging_directory / TRUTH_FILE).write_text(format_csv(pd.DataFrame(truth_rows)), "utf-8")
            (staging_directory / EVENTS_FILE).write_text(format_csv(pd.DataFrame(event_rows)), "utf-8")


def _list_injection_files(directory: Path) -> list[str]:
    """The strain and PSD files that `write_injections` wrote to `directory`, as its event table lists them."""
    if not starts_with_text(directory / EVENTS_FILE, "event,gps,"):
        return []
    table_text = (directory / EVENTS_FILE).read_text("utf-8", "replace")
    return [
        name
        for stem in re.findall(r",(\d{4,}-[A-Z]\d)\.hdf5,\1-psd\.txt", table_text)
        if starts_with_text(directory / f"{stem}-psd.txt", f"# {_PSD_HEADER}\n")
        for name in (f"{stem}.hdf5", f"{stem}-psd.txt")
    ]
