"""An analysis config with its prior and files resolved, and validated against the detectors and the model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chirpsift.errors import InputError
from chirpsift.infer.compression.merger_search import SEARCH_DURATION
from chirpsift.infer.config import AnalysisConfig
from chirpsift.infer.default_prior import (
    CHIRP_MASS_LIMITS,
    MAX_TRAINED_MIN_MASS_RATIO,
    MIN_TRAINED_DISTANCE_RANGE,
    compute_segment_duration,
)
from chirpsift.infer.network.checkpoint import ModelMetadata
from chirpsift.infer.prior_resolution import ResolvedPrior, resolve_prior
from chirpsift.simulator.data.conditioning import TAPER_DURATION
from chirpsift.simulator.data.grid import DEFAULT_BAND, POST_TRIGGER_DURATION
from chirpsift.simulator.detectors import DetectorNetwork, check_detectors
from chirpsift.simulator.glitches import AntiGlitch, get_glitch_model
from chirpsift.simulator.io.tables import read_text
from chirpsift.simulator.priors.prior_text import PriorText
from chirpsift.simulator.priors.source import MERGER_WINDOW, Bounds, SourcePrior
from chirpsift.simulator.waveforms import REFERENCE_FREQUENCY, WaveformGenerator

if TYPE_CHECKING:
    from chirpsift.simulator.calibration import Calibration
    from chirpsift.simulator.priors.joint import JointPrior


@dataclass(frozen=True)
class AnalysisRequest:
    """All that an analysis needs other than the data and the model. It opens no file after its construction."""

    config: AnalysisConfig
    detectors: tuple[str, ...]  # those with strain, sorted
    prior: ResolvedPrior
    calibration_envelopes: dict[str, str]  # the text of each detector's envelope file
    has_adaptive_prior: bool = False  # whether the pipeline chooses the prior's bounds from the data

    @classmethod
    def from_config(
        cls,
        config: AnalysisConfig,
        detectors: tuple[str, ...],
        metadata: ModelMetadata,
        prior_text: PriorText | None = None,
    ) -> AnalysisRequest:
        """`prior_text` is used instead of reading the file `config.prior`."""
        check_detectors(detectors)
        for option in ("glitch_probability", "calibration", "fmin", "fmax"):
            names = value if isinstance(value := getattr(config, option), dict) else ()
            if missing := [name for name in names if name not in (*detectors, "others")]:
                raise InputError(f"{option} was given for {missing[0]}, but no strain.")
        envelopes = {str(name): read_text(Path(path).expanduser()) for name, path in config.calibration.items()}
        prior = prior_text or resolve_prior("bbh" if config.prior is None else config.prior, metadata.priors)
        is_adaptive = config.prior is None and not prior_text and (metadata.serves_default_prior or not config.fast)
        config = config.resolve_approximant(metadata.approximants)
        request = cls(config, DetectorNetwork(sorted(detectors)), prior, envelopes, is_adaptive)
        if config.fast and (limit := request.find_fast_mode_limit(metadata)):
            raise InputError(f"In fast mode this model {limit}. The exact mode, without --fast, has no such limit.")
        return request

    def with_config(self, **changes: Any) -> AnalysisRequest:
        """A copy with these fields of `config` replaced. They are not validated."""
        return replace(self, config=self.config.model_copy(update=changes))

    def get_bounds(self) -> Bounds:
        """The prior's bounds on the binary that are not physical limits."""
        prior = self.prior if isinstance(self.prior, SourcePrior) else self.joint_prior.binary
        return prior.get_bounds(self.config.gps)

    def find_fast_mode_limit(self, metadata: ModelMetadata) -> str | None:
        """A description of the first limit of the fast mode that this request exceeds, or None."""
        config, prior = self.config, self.prior
        if unknown := [name for name in self.detectors if name not in metadata.detectors]:
            return f"supports only {', '.join(metadata.detectors)}, not {unknown[0]}: omit it, as with --detector"
        if isinstance(prior, PriorText) and metadata.serves_default_prior:
            from chirpsift.infer.reweighting import find_reweighting_limit  # imports bilby

            if limit := find_reweighting_limit(self.joint_prior):
                return limit
        elif not (self.has_adaptive_prior or prior in metadata.priors.values()):
            return f"supports only the priors {', '.join(metadata.priors)}"
        waveforms = [WaveformGenerator(approximant=name) for name in metadata.approximants]
        has_other_band = set(self.bands.values()) != {DEFAULT_BAND}
        has_other_reference = config.reference_frequency != REFERENCE_FREQUENCY
        min_duration = 0 if self.has_adaptive_prior else self.enclosing_prior.duration
        limits = {
            f"supports only the band {DEFAULT_BAND[0]:g} to {DEFAULT_BAND[1]:g} Hz": has_other_band,
            f"supports only a reference frequency of {REFERENCE_FREQUENCY:g} Hz": has_other_reference,
            f"supports only {' and '.join(metadata.approximants)}, without options": config.waveform not in waveforms,
            "supports only the AntiGlitch model": not isinstance(get_glitch_model(config.glitch_model), AntiGlitch),
            "knows no calibration errors": bool(self.calibration_envelopes or self.calibration),
            f"needs a segment of at least {min_duration:g} s for this prior": self.duration < min_duration,
        }
        return next((description for description, is_exceeded in limits.items() if is_exceeded), None)

    @property
    def bands(self) -> dict[str, tuple[float, float]]:
        """Each detector's band, in Hz."""
        return self.config.get_bands(self.detectors)

    @property
    def band(self) -> tuple[float, float]:
        """The smallest band that contains every detector's."""
        lows, highs = zip(*self.bands.values(), strict=True)
        return min(lows), max(highs)

    @property
    def merger_window(self) -> tuple[float, float]:
        """The prior's support for the merger time, as GPS times."""
        gps = self.config.gps
        if isinstance(self.prior, SourcePrior):
            return gps - MERGER_WINDOW, gps + MERGER_WINDOW
        earliest, latest = self.joint_prior.binary.extrinsic.get_geocentric_window()
        return gps + earliest, gps + latest

    @property
    def enclosing_prior(self) -> SourcePrior:
        """The prior on which the network is conditioned: `prior` itself, or one that encloses a prior file's."""
        if isinstance(self.prior, SourcePrior):
            return self.prior
        prior = self.joint_prior.binary.enclosing_prior
        if not self.config.fast:
            return prior
        # As in training, the upper mass ratio is 1 and the lower bounds are loose. Reweighting applies the file's.
        (min_distance, max_distance), min_ratio = prior.distance, min(prior.mass_ratio[0], MAX_TRAINED_MIN_MASS_RATIO)
        distance = min(min_distance, max_distance / MIN_TRAINED_DISTANCE_RANGE), max_distance
        return SourcePrior.model_validate(prior.model_dump() | {"mass_ratio": (min_ratio, 1), "distance": distance})

    @property
    def duration(self) -> float:
        """The segment's duration, in seconds."""
        return self.config.duration or self.enclosing_prior.duration

    @property
    def max_duration(self) -> float:
        """The longest segment that the merger search or the analysis may cut, in seconds."""
        if self.has_adaptive_prior and not self.config.duration:
            return compute_segment_duration(CHIRP_MASS_LIMITS[0], self.band[0])
        return max(self.duration, SEARCH_DURATION)

    @cached_property
    def joint_prior(self) -> JointPrior:
        """The exact mode's prior on the binary and the glitches."""
        from chirpsift.simulator.priors.joint import GlitchPrior, JointPrior, NativePrior, get_support

        config, glitch_model = self.config, get_glitch_model(self.config.glitch_model)
        higher_modes = config.waveform.has_higher_modes
        glitches = [
            GlitchPrior.build_default(name, config.get_glitch_probability(name), model=glitch_model)
            for name in self.detectors
        ]
        if isinstance(self.prior, PriorText):
            from chirpsift.simulator.priors.bilby_adapter import build_joint_prior  # bilby is slow to import

            binary, glitches = build_joint_prior(
                self.prior, glitches, config.gps, config.duration, config.reference_frequency, higher_modes
            )
        else:
            binary = NativePrior(self.prior, config.reference_frequency, higher_modes)
        joint = JointPrior(binary, tuple(glitch for glitch in glitches if glitch.probability > 0))
        earliest = POST_TRIGGER_DURATION - (config.duration or binary.enclosing_prior.duration) + TAPER_DURATION
        latest = POST_TRIGGER_DURATION - TAPER_DURATION
        for marginal in (binary.extrinsic.time, *(glitch.marginals["time"] for glitch in joint.glitches)):
            if get_support(marginal)[0] < earliest or get_support(marginal)[1] > latest:
                span = f"from {earliest:g} to {latest:+g} s from the trigger"
                raise InputError(f"{config.prior}: times must lie {span}, clear of the tapers.")
        return joint

    @cached_property
    def calibration(self) -> Calibration:
        """The priors of the calibration errors, from the envelopes and from a prior file's `recalib_*` entries."""
        if not (self.calibration_envelopes or isinstance(self.prior, PriorText)):
            return {}
        from chirpsift.simulator.calibration import DetectorCalibration  # bilby is slow to import
        from chirpsift.simulator.priors.bilby_adapter import build_calibration

        calibration = build_calibration(self.prior, self.bands) if isinstance(self.prior, PriorText) else {}
        for name, text in self.calibration_envelopes.items():
            if name in calibration:
                raise InputError(f"{name} has both a calibration envelope and recalib_{name}_* priors. Remove one.")
            if name in self.detectors:
                calibration[name] = DetectorCalibration.from_envelope(name, text, self.bands[name])
        return calibration
