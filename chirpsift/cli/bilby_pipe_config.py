"""A bilby_pipe configuration as the options of `chirpsift infer`. bilby_pipe, an optional dependency, parses it."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from chirpsift.cli import arguments
from chirpsift.errors import InputError
from chirpsift.infer.bilby_inputs import convert_waveform_arguments, format_priors
from chirpsift.infer.event_files import EventFiles
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.priors.detector_frame import check_reference_frame
from chirpsift.simulator.priors.prior_text import PriorText

# The parser's groups of keys that configure jobs and their outputs, and not the posterior.
_IGNORED_GROUPS = ("Job submission", "Output", "Post processing", "positional", "options")
_USED_KEYS = """trigger_time data_dict channel_dict detectors duration psd_dict sampling_frequency minimum_frequency
maximum_frequency calibration_model spline_calibration_envelope_dict reference_frame time_reference deltaT prior_file
prior_dict sampling_seed reference_frequency waveform_approximant waveform_arguments_dict mode_array pn_spin_order
pn_tidal_order pn_phase_order pn_amplitude_order"""
# Keys for how bilby_pipe obtains and conditions data, or how it accelerates and samples the same likelihood.
_IGNORED_KEYS = """ignore_gwpy_data_quality_check data_format allow_tape fetch_open_data_kwargs frame_type_dict
data_find_url data_find_urltype generation_seed tukey_roll_off resampling_method psd_fractional_overlap psd_length
psd_maximum_duration distance_marginalization distance_marginalization_lookup_table phase_marginalization
time_marginalization jitter_time calibration_marginalization calibration_lookup_table number_of_response_curves
calibration_prior_boundary fiducial_parameters update_fiducial_parameters epsilon sampler sampler_kwargs n_parallel
reweight_nested_samples catch_waveform_errors enforce_signal_duration injection_waveform_approximant coherence_test
singularity_image online_pe create_plots"""
_EQUIVALENT_VALUES = {
    "waveform_generator": ("bilby.gw.waveform_generator.WaveformGenerator",),
    "default_prior": ("PriorDict", "CBCPriorDict"),
    "likelihood_type": ("MBGravitationalWaveTransient", "RelativeBinningGravitationalWaveTransient"),
    "frequency_domain_source_model": ("binary_black_hole_frequency_sequence", "lal_binary_black_hole_relative_binning"),
}


class BilbyPipeConfig:
    def __init__(self, path: Path):
        """Raises InputError for a key that changes the posterior in a way that chirpsift cannot reproduce."""
        try:
            from bilby_pipe import parser, utils
        except ImportError:
            raise InputError(f"{path} needs bilby_pipe to be read. Install it with: pip install bilby_pipe") from None
        self.path, self._utils, config_parser = path, utils, parser.create_parser(top_level=True)
        with self._convert_errors():
            self.keys, unknown = config_parser.parse_known_args([str(path.absolute())])
        accepted = {*_USED_KEYS.split(), *_IGNORED_KEYS.split()}
        for group in config_parser._action_groups:
            for action in () if group.title.startswith(_IGNORED_GROUPS) else group._group_actions:
                value = getattr(self.keys, action.dest, action.default)
                equivalent_values = action.default, [None], *_EQUIVALENT_VALUES.get(action.dest, ())
                if action.dest not in accepted and value not in equivalent_values:
                    raise self._build_refusal(action.dest, value)
        for name, _, value in (
            argument.lstrip("-").partition("=") for argument in unknown if argument.startswith("--")
        ):
            if name.replace("-", "_") not in accepted and value not in ("None", "False"):
                raise self._build_refusal(name, value)
        if str(self.keys.calibration_model).lower() not in ("none", "cubicspline"):
            raise self._build_refusal("calibration_model", self.keys.calibration_model)

    def _build_refusal(self, key: str, value: Any) -> InputError:
        setting = f"{key.replace('_', '-')} = {value}"
        return InputError(f"{self.path}: chirpsift cannot honour {setting}. Remove that line to analyse without it.")

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """bilby_pipe's parser prints its usage and exits, and its other code raises exceptions of many types."""
        output = io.StringIO()
        try:
            with redirect_stderr(output), redirect_stdout(output):
                yield
        except SystemExit:
            raise InputError(f"{self.path}: {output.getvalue().rpartition('error: ')[2].strip()}") from None
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.path}: {error}") from None

    def _parse_dict(self, key: str) -> dict[str, Any]:
        with self._convert_errors():
            return self._utils.convert_string_to_dict(getattr(self.keys, key) or "None", key) or {}

    def _list_by_detector(self, key: str, detectors: Sequence[str]) -> list[str]:
        """The key's entries for `detectors`, as DET:VALUE arguments."""
        return [f"{name}:{value}" for name, value in self._parse_dict(key).items() if name in detectors]

    def get_defaults(self) -> dict[str, Any]:
        """The defaults of the options that do not depend on the detectors, as command-line strings."""

        names = [name for name in vars(self.keys) if name.startswith("pn_")]
        names += ["waveform_approximant", "reference_frequency"]
        values = {name: getattr(self.keys, name) for name in names} | self._parse_dict("waveform_arguments_dict")
        with self._convert_errors():
            job = self._create_input()
            job.mode_array = self.keys.mode_array
            fields, unknown = convert_waveform_arguments({"mode_array": job.mode_array} | values)
        if unknown:
            raise self._build_refusal(unknown[0], values[unknown[0]])
        defaults = {
            "approximant": fields["approximant"],
            "reference_frequency": str(fields["reference_frequency"]),
            "waveform_option": [f"{name}={json.dumps(value)}" for name, value in fields["waveform_options"].items()],
            "duration": str(self.keys.duration),
        }
        return defaults | ({} if self.keys.sampling_seed is None else {"seed": str(self.keys.sampling_seed)})

    def _create_input(self) -> Any:
        from bilby_pipe.input import Input

        return Input(None, None, print_msg=False)

    def complete_files(self, files: EventFiles) -> EventFiles:
        """`files`, from the typed options, with what those leave open taken from this configuration."""
        with self._convert_errors():
            listed = self._utils.convert_detectors_input(self.keys.detectors) if self.keys.detectors else []
        detectors = arguments.parse_detectors(list(files.detectors), listed)
        trigger = str(self.keys.trigger_time)
        is_event_name = trigger.startswith("GW")
        if files.gps is None and self.keys.trigger_time is not None and not is_event_name:
            with self._convert_errors():
                files = replace(files, gps=float(trigger))
        if not (files.strain or files.name):
            strain = arguments.parse_file_lists(self._list_by_detector("data_dict", detectors), "data-dict")
            channels = arguments.parse_channels(self._list_by_detector("channel_dict", list(strain)))
            name = trigger if is_event_name and not strain else None
            files = replace(files, name=name, strain=strain, channel=channels | dict(files.channel))
        untyped = [name for name in detectors if name not in files.asd and name not in files.psd]
        psd = arguments.parse_single_files(self._list_by_detector("psd_dict", untyped), "psd-dict")
        return replace(files, detectors=detectors, psd=psd | dict(files.psd))

    def complete_options(
        self, options: dict[str, Any], detectors: Sequence[str], fmin: list[str] | None, fmax: list[str] | None
    ) -> dict[str, Any]:
        """`options` with the bands and the calibration envelopes. `fmin` and `fmax` are the typed arguments."""
        bands = {}
        for option, key, typed in ("fmin", "minimum_frequency", fmin), ("fmax", "maximum_frequency", fmax):
            text = str(getattr(self.keys, key) or self.keys.sampling_frequency / 2)
            values = self._list_by_detector(key, detectors) if "{" in text else [text]
            has_common_value = any(":" not in argument for argument in typed or [])
            values = [*([] if has_common_value else values), *(typed or [])]
            bands[option] = arguments.parse_frequencies(values, f"--{option}", DEFAULT_BAND[option == "fmax"])
        envelopes = options["calibration"]
        if self.keys.calibration_model is not None:
            listed = self._list_by_detector("spline_calibration_envelope_dict", detectors)
            envelopes = arguments.parse_single_files(listed, "spline-calibration-envelope-dict") | envelopes
        return options | bands | {"calibration": envelopes}

    def build_prior(self, gps: float, detectors: Sequence[str]) -> PriorText | None:
        """The prior that bilby_pipe would use for a trigger at `gps`. None if the configuration has none."""

        if self.keys.prior_file is None and self.keys.prior_dict is None:
            return None
        with self._convert_errors():
            job = self._create_input()
            job.trigger_time, job.calibration_model, job.enforce_signal_duration = gps, None, False
            path = self.keys.prior_file
            # Given one of its named priors, bilby_pipe would also copy a lookup table to its output directory.
            job.prior_file = path if path is None or Path(path).is_file() else job.default_prior_files.get(path, path)
            for key in ("default_prior", "prior_dict", "reference_frame", "time_reference", "deltaT"):
                setattr(job, key, getattr(self.keys, key))
            priors = job.priors
        frame = [self.keys.reference_frame[:2], self.keys.reference_frame[2:4]]
        check_reference_frame(str(self.path), priors, frame, detectors)
        return format_priors(priors, str(self.path))
