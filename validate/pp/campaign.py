"""The settings of a P-P campaign."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from chirpsift.infer.config import (
    AnalysisConfig,
    AnalysisSettings,
    Detector,
    EffectiveSampleSize,
    PathText,
    SampleCount,
    Seed,
)
from chirpsift.infer.network.checkpoint import ModelMetadata
from chirpsift.infer.request import AnalysisRequest
from chirpsift.simulator.detectors import DEFAULT_NETWORK, DetectorNetwork
from chirpsift.simulator.priors.source import SourcePrior

AbsolutePath = Annotated[PathText, AfterValidator(lambda path: str(Path(path).expanduser().resolve()))]

TRIGGER_GPS = 1126259462.0  # of every injection's trigger; recorded noise is moved there
DEFAULT_PRIORS = ("bbh_light", "bbh_medium", "bbh_heavy")  # adjacent ranges of chirp mass, in increasing order
GIVEN_PRIOR = "given"  # the name under which a campaign's only prior is stored


class Campaign(AnalysisSettings):
    """The analysis options, the noise and the injections.

    Without `prior` it uses DEFAULT_PRIORS, except that the fast mode without `min_snr` uses gw150914.
    """

    injections: int = Field(ge=2, le=1_000_000)
    seed: Seed = 0
    model: PathText = "default"
    ess: EffectiveSampleSize = 300
    samples: SampleCount | None = None  # None: 100 in fast mode, and 1,000 in exact mode

    # The noise: recorded if there is `strain`; else Gaussian, under the spectra given or random ones
    detectors: list[Detector] = Field(default_factory=list)  # by default, those with strain, or both
    asd: dict[Detector, AbsolutePath] = Field(default_factory=dict)
    psd: dict[Detector, AbsolutePath] = Field(default_factory=dict)
    strain: dict[Detector, list[AbsolutePath]] = Field(default_factory=dict)
    channel: dict[Detector, str] = Field(default_factory=dict)
    exclude: list[float] = Field(default_factory=list)  # GPS times in the strain that no segment may contain
    psd_method: Literal["auto", "known", "estimated", "median-mean"] = "auto"  # by default "known" if a prior is given

    # What is injected
    table: AbsolutePath | None = None  # of true values; those that it lacks come from the prior
    min_snr: PositiveFloat | None = None  # select only injections whose reference fit has this network SNR
    inject_approximant: str | None = None
    glitches: Literal["prior", "rate", "none"] | None = None  # by default from the prior, if they are modelled
    glitch_rate: float = Field(default=1 / 16, gt=0, le=4)  # per second and detector
    transient: tuple[Detector, AbsolutePath, float] | None = None  # a recorded glitch and its GPS time

    @model_validator(mode="before")
    @classmethod
    def _resolve_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        is_unselected_fast = values.get("prior") is None and values.get("fast") and not values.get("min_snr")
        prior = "gw150914" if is_unselected_fast else values.get("prior")
        psd_method = values.get("psd_method") or ("auto" if prior is None else "known")
        return {**values, "prior": prior, "psd_method": psd_method}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.transient and self.injected_glitches != "rate":
            raise ValueError(
                f"a recorded transient is added at a rate: omit glitches={self.glitches}, or set it to rate"
            )
        if self.exclude and not self.strain:
            raise ValueError("exclude applies to recorded strain, and there is none")
        if missing := [name for name in self.network if self.strain and name not in self.strain]:
            raise ValueError(f"there is no strain for {missing[0]}")
        if unused := [name for name in [*self.asd, *self.psd] if name not in self.network]:
            raise ValueError(f"a spectrum was given for {unused[0]}, which is not among the detectors")
        return self

    @property
    def priors(self) -> dict[str, str | SourcePrior]:
        """The priors, keyed by their value in the table's `prior` column."""
        return {name: name for name in DEFAULT_PRIORS} if self.prior is None else {GIVEN_PRIOR: self.prior}

    @property
    def network(self) -> DetectorNetwork:
        return DetectorNetwork(sorted(set(self.detectors or self.strain or DEFAULT_NETWORK)))

    @property
    def injected_glitches(self) -> str:
        return self.glitches or ("rate" if self.transient else "prior" if self.glitch else "none")

    @property
    def files(self) -> list[str]:
        """The paths of the input files, in the order of the record's checksums."""
        strain_paths = [path for paths in self.strain.values() for path in paths]
        optional_paths = [self.table, self.transient and self.transient[1]]
        return [*self.asd.values(), *self.psd.values(), *strain_paths, *filter(None, optional_paths)]

    @property
    def block_size(self) -> int:
        """The number of injections that are analysed and saved together."""
        return 50 if self.fast else 2

    @property
    def block_count(self) -> int:
        return -(-self.injections // self.block_size)

    def get_block_injections(self, block_index: int) -> range:
        return range(self.injections)[block_index * self.block_size :][: self.block_size]

    def is_selected(self, reference_snr: ArrayLike) -> Any:
        """Elementwise. A failed fit has the SNR NaN, and is selected so that its error is reported."""
        return ~np.less(reference_snr, self.min_snr or 0)

    def build_config(self, **changes: Any) -> AnalysisConfig:
        """The config of an injection's analysis, with `changes` applied."""
        samples = self.samples or (100 if self.fast else 1000)
        options = self.get_shared_options() | {"gps": TRIGGER_GPS, "seed": self.seed, "workers": 1, "samples": samples}
        options |= changes
        if not options["glitch"]:  # glitch_probability then applies only to the injections
            del options["glitch_probability"]
        return AnalysisConfig.parse(options, "Options")

    def build_requests(self, metadata: ModelMetadata) -> dict[str, AnalysisRequest]:
        """One request for each of `priors`, resolved for the model that `metadata` describes."""
        return {
            name: AnalysisRequest.from_config(self.build_config(prior=prior), self.network, metadata)
            for name, prior in self.priors.items()
        }
