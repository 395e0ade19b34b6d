"""The analysis options, with their defaults and limits."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from chirpsift.parallel import count_available_cores
from chirpsift.settings import Settings
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.detectors import SUPPORTED_DETECTORS
from chirpsift.simulator.glitches import AntiGlitch
from chirpsift.simulator.priors.source import SourcePrior
from chirpsift.simulator.waveforms import HIGHER_MODE_APPROXIMANT, WaveformGenerator

Probability = Annotated[float, Field(ge=0, le=1)]
PathText = Annotated[str, BeforeValidator(lambda value: fspath(value) if isinstance(value, PathLike) else value)]
Detector = Literal["H1", "K1", "L1", "V1"]
GlitchProbability = Probability | dict[Literal[Detector, "others"], Probability]
Frequency = float | dict[Literal[Detector, "others"], float]
SampleCount = Annotated[int, Field(ge=10, le=1_000_000)]
EffectiveSampleSize = Annotated[int, Field(ge=10, le=200_000)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

DEFAULT_GLITCH_PROBABILITY = 0.5
MAX_FREQUENCY_BINS = 2**18  # limits an analysis and its report to 8 GB
_FREQUENCY_LIMITS = (5.0, 8192.0)  # Hz
_MIN_BANDWIDTH = 10.0  # Hz, of the part of the band that lies inside DEFAULT_BAND


def is_band_usable(band: tuple[float, float]) -> bool:
    """Whether the reference fit, which is limited to DEFAULT_BAND, has enough of `band`."""
    return min(band[1], DEFAULT_BAND[1]) - max(band[0], DEFAULT_BAND[0]) >= _MIN_BANDWIDTH


def _select_value(option: float | Mapping[Any, float], detector: str, default: float) -> float:
    """One detector's value of an option that is a number, or a mapping by detector with an optional key "others"."""
    return option.get(detector, option.get("others", default)) if isinstance(option, Mapping) else option


class AnalysisSettings(Settings):
    """The options that do not depend on the event. An analysis and a P-P campaign both extend them."""

    prior: PathText | SourcePrior | None = None  # a name, or the path of a bilby prior file. None: the default prior
    glitch: bool = True  # False: the signal-only hypothesis
    glitch_probability: GlitchProbability = DEFAULT_GLITCH_PROBABILITY  # prior probability, per detector
    glitch_model: str = AntiGlitch.name
    fast: bool = False
    ess: EffectiveSampleSize = 2000
    approximant: str | None = None  # None: the first that the model was trained on
    waveform_options: dict[str, int | float | list[tuple[int, int]]] = Field(default_factory=dict)
    reference_frequency: float = Field(default=WaveformGenerator().reference_frequency, ge=5, le=1000)  # Hz
    fmin: Frequency = DEFAULT_BAND[0]  # Hz
    fmax: Frequency = DEFAULT_BAND[1]  # Hz
    duration: float | None = Field(default=None, ge=4, le=128, multiple_of=0.25)  # s. None: set by the prior
    max_time: PositiveFloat = 600.0  # s

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        for detector, (fmin, fmax) in self.get_bands(SUPPORTED_DETECTORS).items():
            scope = f" in {detector}" if isinstance(self.fmin, dict) or isinstance(self.fmax, dict) else ""
            if fmin < _FREQUENCY_LIMITS[0] or fmax > _FREQUENCY_LIMITS[1]:
                limits = "{:g} to {:g} Hz".format(*_FREQUENCY_LIMITS)
                raise ValueError(f"fmin={fmin:g} and fmax={fmax:g}{scope} must lie within {limits}")
            if not is_band_usable((fmin, fmax)):
                raise ValueError(
                    f"fmin to fmax must include {_MIN_BANDWIDTH:g} Hz or more between {DEFAULT_BAND[0]:g} and "
                    f"{DEFAULT_BAND[1]:g} Hz, but fmin={fmin:g} and fmax={fmax:g}{scope}"
                )
            if self.duration and self.duration * fmax > MAX_FREQUENCY_BINS:
                raise ValueError(
                    f"duration * fmax = {self.duration * fmax:.0f} is above the limit of {MAX_FREQUENCY_BINS} "
                    f"frequency bins. With duration={self.duration:g} s, set fmax to "
                    f"{MAX_FREQUENCY_BINS // self.duration:g} Hz or lower"
                )
        return self

    @property
    def waveform(self) -> WaveformGenerator:
        values = {"approximant": self.approximant or HIGHER_MODE_APPROXIMANT, "options": self.waveform_options}
        return WaveformGenerator.parse(values | {"reference_frequency": self.reference_frequency}, "Waveform")

    def resolve_approximant(self, model_approximants: Sequence[str]) -> Self:
        return self if self.approximant else self.model_copy(update={"approximant": model_approximants[0]})

    def get_bands(self, detectors: Iterable[str]) -> dict[str, tuple[float, float]]:
        """Each detector's fmin and fmax."""
        return {
            name: (_select_value(self.fmin, name, DEFAULT_BAND[0]), _select_value(self.fmax, name, DEFAULT_BAND[1]))
            for name in detectors
        }

    def get_shared_options(self) -> dict[str, Any]:
        """The values of the fields of `AnalysisSettings`, without those of a subclass."""
        return {name: getattr(self, name) for name in AnalysisSettings.model_fields}

    def get_glitch_probability(self, detector: str) -> float:
        """The prior probability of a glitch in `detector`. It is 0 under the signal-only hypothesis."""
        return self.glitch * _select_value(self.glitch_probability, detector, DEFAULT_GLITCH_PROBABILITY)


class AnalysisConfig(AnalysisSettings):
    """The options of one event's analysis. `Model.infer` takes them as keywords."""

    gps: float = Field(gt=0, lt=2**31)  # the trigger time
    calibration: dict[Detector, PathText] = Field(default_factory=dict)  # paths of envelope files
    samples: SampleCount = 5000
    seed: Seed | None = None
    workers: int = Field(default_factory=count_available_cores, ge=1, le=1024)

    @model_validator(mode="after")
    def _check_glitch_options(self) -> Self:
        if not self.glitch and self.glitch_probability != DEFAULT_GLITCH_PROBABILITY:
            raise ValueError(
                f"glitch_probability={self.glitch_probability} was given with the glitch model switched off. "
                "Remove --no-glitch, or --glitch and --glitch-probability"
            )
        return self
