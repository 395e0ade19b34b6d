"""Parsers of the command line's DET:FILE, NAME=VALUE and I/N values, and of its analysis options."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from chirpsift.cli.options import AnalysisOptions, StringList
from chirpsift.errors import InputError
from chirpsift.simulator.data.grid import DEFAULT_BAND
from chirpsift.simulator.data.spectra import Spectrum
from chirpsift.simulator.detectors import check_detectors
from chirpsift.simulator.io import spectrum_files


def parse_analysis_options(options: AnalysisOptions, prior: str | None, ess: int) -> dict[str, Any]:
    """The values of the fields of `AnalysisSettings`. Each command declares `prior` and `ess`, with its defaults."""
    glitch_probability: float | dict[str, float] = options.glitch_probability
    if options.glitch:
        required = dict.fromkeys(parse_detectors(options.glitch), 1.0)
        glitch_probability = required | {"others": options.glitch_probability}
    return {
        "prior": prior,
        "glitch": not options.no_glitch,
        "glitch_probability": glitch_probability,
        "glitch_model": options.glitch_model,
        "fast": options.fast,
        "ess": ess,
        "approximant": options.approximant,
        "waveform_options": parse_key_values(options.waveform_option, "--waveform-option"),
        "reference_frequency": options.reference_frequency,
        "fmin": parse_frequencies(options.fmin, "--fmin", DEFAULT_BAND[0]),
        "fmax": parse_frequencies(options.fmax, "--fmax", DEFAULT_BAND[1]),
        "duration": options.duration,
        "max_time": options.max_time,
    }


def parse_frequencies(arguments: StringList, option: str, default: float) -> float | dict[str, float]:
    """Parse HZ and DET:HZ arguments. HZ applies to the other detectors, and the last value for a detector wins."""
    values = {"others": default}
    for argument in arguments or []:
        detector, _, text = argument.rpartition(":")
        if detector:
            check_detectors([detector.upper()])
        try:
            values[detector.upper() or "others"] = float(text)
        except ValueError:
            raise InputError(f"{option} {argument}: give a frequency in Hz, as in {option} 30 or L1:30.") from None
    return values if len(values) > 1 else values["others"]


def _group_by_detector(arguments: StringList, option: str) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for argument in arguments or []:
        detector, _, value = argument.partition(":")
        if not value:
            raise InputError(f"{option} {argument}: name the detector first, as in {option} H1:{argument}.")
        check_detectors([detector.upper()])
        values.setdefault(detector.upper(), []).append(value)
    return values


def parse_file_lists(arguments: StringList, option: str) -> dict[str, list[Path]]:
    """The paths in DET:FILE arguments, by detector. `option` names the option in error messages."""
    groups = _group_by_detector(arguments, option)
    return {detector: [Path(os.path.expanduser(path)) for path in paths] for detector, paths in groups.items()}


def parse_single_files(arguments: StringList, option: str) -> dict[str, Path]:
    """As `parse_file_lists`, for an option that takes one file per detector."""
    file_lists = parse_file_lists(arguments, option)
    if repeated := [detector for detector, paths in file_lists.items() if len(paths) > 1]:
        raise InputError(f"{option} was given more than once for {repeated[0]}.")
    return {detector: paths[0] for detector, paths in file_lists.items()}


def parse_channels(arguments: StringList) -> dict[str, str]:
    """The full channel names, by detector. Both H1:H1:STRAIN and H1:STRAIN name the channel H1:STRAIN."""
    names = {detector: values[-1] for detector, values in _group_by_detector(arguments, "--channel").items()}
    return {detector: name if ":" in name else f"{detector}:{name}" for detector, name in names.items()}


def parse_detectors(arguments: StringList, default: Iterable[str] = ()) -> tuple[str, ...]:
    """The distinct names, sorted and in upper case. The tuple is empty if `arguments` and `default` both are."""
    names = tuple(sorted({name.upper() for name in arguments or default}))
    if names:
        check_detectors(names)
    return names


def read_spectra(asd: StringList, psd: StringList) -> dict[str, Spectrum]:
    """Read the files of the --asd and --psd arguments."""
    return spectrum_files.read_spectra(parse_single_files(asd, "--asd"), parse_single_files(psd, "--psd"))


def parse_key_values(arguments: StringList, option: str) -> dict[str, Any]:
    """Parse NAME=VALUE arguments. A value that is not valid JSON is a string."""
    values = {}
    for argument in arguments or []:
        name, _, text = (part.strip() for part in argument.partition("="))
        if not text:
            raise InputError(
                f"{option} {argument}: give NAME=NUMBER, NAME=STRING, or a list as in ModeArray=[[2,2],[2,-2]]."
            )
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return values


def parse_shard(argument: str | None) -> tuple[int, int] | None:
    """The shard's index, counted from 1, and the number of shards."""
    if argument is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", argument)) or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {argument}: give I/N, where I runs from 1 to N.")
    return int(match[1]), int(match[2])
