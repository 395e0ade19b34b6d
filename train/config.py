"""A training job's settings, as read from a TOML file."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from chirpsift.errors import InputError
from chirpsift.infer.compression.placement import BankSettings
from chirpsift.infer.compression.roles import ROLE_NAMES
from chirpsift.infer.default_prior import CHIRP_MASS_LIMITS
from chirpsift.infer.network.flow import FlowSettings
from chirpsift.settings import Settings
from chirpsift.simulator.data.grid import MIN_CHIRP_MASS
from chirpsift.simulator.priors.source import SourcePrior, get_named_prior
from chirpsift.simulator.waveforms import DOMINANT_MODE_APPROXIMANT, HIGHER_MODE_APPROXIMANT
from chirpsift.toml_input import read_toml

Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[str, AfterValidator(os.path.expanduser)]
DetectorPaths = dict[Literal["H1", "L1", "V1"], list[UserPath]]

SHIPPED_CONFIGS = ("toy", "default", "gpu", "calibrate")


class PriorShare(Settings):
    """A prior that the model will support, and its relative share of the simulations."""

    share: PositiveFloat = 1.0
    bounds: SourcePrior | None = None  # required unless the entry's name is that of a named prior
    narrowed: Fraction = 0.0  # fraction of its simulations with reduced upper bounds, which raise the SNR
    selected: Fraction = 0.0  # fraction of its simulations that are selected for a detection

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if self.narrowed + self.selected > 1:
            raise ValueError(f"narrowed={self.narrowed:g} and selected={self.selected:g} add up to more than 1")
        return self


class NoiseSettings(Settings):
    later_runs: Fraction = 0.3  # fraction of the random PSDs that lie between O1 and design sensitivity
    asd: DetectorPaths = Field(default_factory=dict)  # this and `psd` replace the random PSDs
    psd: DetectorPaths = Field(default_factory=dict)
    recorded: DetectorPaths = Field(default_factory=dict)  # strain files
    recorded_share: Fraction = 1.0  # fraction of the simulations, if `recorded` is set
    segments: list[tuple[float, float]] = Field(default_factory=list)  # GPS intervals to use. Empty means all.
    exclude: list[float] = Field(default_factory=list)  # GPS times of events in the strain files

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if (self.segments or self.exclude) and not self.recorded:
            raise ValueError("segments and exclude require recorded noise, but recorded is empty")
        return self


class SimulationSettings(Settings):
    shards: PositiveInt
    shard_size: PositiveInt = 16384
    held_out: PositiveInt = 8192
    priors: dict[str, PriorShare] = Field(min_length=1)
    noise: NoiseSettings = NoiseSettings()
    one_detector: Fraction = 0.16
    signal_only: Fraction = 0.15  # fraction simulated and summarised without the glitch model
    virgo: Fraction = 0.0  # fraction whose detectors include V1
    higher_modes: Fraction = 0.8  # fraction simulated with IMRPhenomXPHM. The others have IMRPhenomPv2
    second_pulse: Fraction = 0.0  # fraction of the glitches that are accompanied by a sine-Gaussian
    default_prior: float = Field(default=0.0, ge=0)  # the share of the bounds that `DefaultPrior` chooses
    group: PositiveInt = 64  # number of events that share a prior and are fitted as one batch
    waveform_uses: PositiveInt = 1  # training examples that share a waveform, with different sky positions and noise

    @model_validator(mode="after")
    def _check_priors(self) -> Self:
        for name, prior in self.source_priors.items():
            if prior.chirp_mass_range[0] < MIN_CHIRP_MASS:
                raise ValueError(
                    f"prior {name} has a minimum chirp_mass of {prior.chirp_mass_range[0]:g}, "
                    f"below the limit of {MIN_CHIRP_MASS:g}"
                )
        return self

    @model_validator(mode="after")
    def _check_noise_files(self) -> Self:
        noise = self.noise
        for kind, tables in (("recorded noise needs", [noise.recorded]), ("spectra need", [noise.asd, noise.psd])):
            names = {name for table in tables for name, paths in table.items() if paths}
            if names and not names >= set(self.detectors):
                raise ValueError(f"{kind} files for {'H1, L1 and V1' if self.virgo else 'both H1 and L1'}")
        return self

    @property
    def detectors(self) -> tuple[str, ...]:
        return ROLE_NAMES if self.virgo else ROLE_NAMES[:2]

    @property
    def approximants(self) -> tuple[str, ...]:
        shares = {HIGHER_MODE_APPROXIMANT: self.higher_modes, DOMINANT_MODE_APPROXIMANT: 1 - self.higher_modes}
        return tuple(name for name, share in shares.items() if share)

    @property
    def source_priors(self) -> dict[str, SourcePrior]:
        return {name: entry.bounds or get_named_prior(name) for name, entry in self.priors.items()}

    @property
    def chirp_mass_range(self) -> tuple[float, float]:
        ranges = [prior.chirp_mass_range for prior in self.source_priors.values()]
        lows, highs = zip(*ranges, *[CHIRP_MASS_LIMITS] * bool(self.default_prior), strict=True)
        return min(lows), max(highs)


class FitSettings(Settings):
    steps: PositiveInt
    batch_size: PositiveInt = 1024  # summed over devices
    learning_rate: PositiveFloat = 2e-3
    weight_decay: float = Field(default=0.05, ge=0)
    mixed_precision: bool = False  # bfloat16 in the hidden layers
    calibrate: bool = False  # fit only the distance's conditioner, with the calibration loss


class RunSettings(Settings):
    """The hardware and the reporting of a fit. They may change when it resumes."""

    accelerator: str = "auto"
    devices: PositiveInt | Literal["auto"] = "auto"  # per node: every GPU, or one CPU process
    nodes: PositiveInt = 1
    check_every: PositiveInt = 500  # steps between held-out losses and P-P tests
    score_every: PositiveInt = 8  # checks between measurements of the importance-sampling efficiency
    scored_events: NonNegativeInt = 8
    save_every: PositiveFloat = 120.0  # s between saved training states
    wandb: Literal["off", "offline", "online"] = "off"


class TrainingConfig(Settings):
    seed: int = Field(default=0, ge=0)
    start_from: UserPath | None = None  # a model whose bank, sizes and weights initialise the fit
    simulation: SimulationSettings
    bank: BankSettings = BankSettings()
    flow: FlowSettings = FlowSettings()
    fit: FitSettings
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _check_start_from(self) -> Self:
        if self.fit.calibrate and not self.start_from:
            raise ValueError("fit.calibrate=true requires start_from, the model to calibrate")
        return self

    def get_flow_settings(self, initial: FlowSettings) -> FlowSettings:
        """The sizes of the model in start_from, with those that [flow] changes. Raises InputError if it cannot grow."""
        changes = self.flow.model_dump(exclude_defaults=True)
        for name, size in changes.items():
            if size < getattr(initial, name) or (name in ("embedding", "components") and size > getattr(initial, name)):
                raise InputError(
                    f"flow.{name}={size}, but start_from has {getattr(initial, name)}. "
                    "Only blocks, large and small can differ from it, and only by being larger."
                )
        return initial.model_copy(update=changes)

    @property
    def batch_size(self) -> int:
        """fit.batch_size, limited to the size of a shard."""
        return min(self.fit.batch_size, self.simulation.shard_size)

    @classmethod
    def parse_stored(cls, values: Any, source: str) -> "TrainingConfig":
        """Parse the config in a run's directory or a model file, where version 0.1.0 stored simulation.device."""
        if isinstance(values, dict) and isinstance(simulation := values.get("simulation"), dict):
            values = values | {"simulation": {key: value for key, value in simulation.items() if key != "device"}}
        return cls.parse(values, source)

    @classmethod
    def read(cls, config: str) -> "TrainingConfig":
        """Read a TOML file, or the shipped config of that name."""
        path = Path(config)
        if not path.is_file():
            if config not in SHIPPED_CONFIGS:
                raise InputError(f"{config}: no such file. Give a TOML file, or one of {', '.join(SHIPPED_CONFIGS)}.")
            path = Path(str(files("chirpsift.configs") / f"train-{config}.toml"))
        return cls.parse(read_toml(path), config)
