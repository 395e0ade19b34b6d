"""The options that several commands share.

The defaults repeat those of `infer.config`, which is slow to import. tests/package/test_cli.py checks their equality.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from chirpsift.errors import InputError
from chirpsift.toml_input import read_toml

JOB_FAILED, BAD_INPUT, UNRELIABLE = 1, 2, 3  # exit statuses
DEFAULT_SAMPLE_COUNT = 5000

StringList = list[str] | None


def _apply_config_file(context: typer.Context, path: Path | None) -> Path | None:
    """Set the command's defaults from the TOML file `path`, or from a bilby_pipe file, kept as `context.obj`."""
    if path is None:
        return None
    if Path(path).suffix.lower() == ".ini":
        from chirpsift.cli.bilby_pipe_config import BilbyPipeConfig

        if context.command.name != "infer":
            raise InputError(f"{path}: only infer reads a bilby_pipe configuration. Give a TOML file.")
        context.obj = BilbyPipeConfig(Path(path).expanduser())
        context.default_map = context.obj.get_defaults()
        return path
    options = {option.name: option for option in context.command.params if option.name != "config"}
    options |= {flag.lstrip("-").replace("-", "_"): option for option in options.values() for flag in option.opts}
    context.default_map = {}
    for key, value in read_toml(Path(os.path.expanduser(path))).items():
        if (option := options.get(key.replace("-", "_"))) is None:
            raise InputError(f"{path}: unknown key {key}. The keys are the options' names, without the dashes.")
        takes_list = option.multiple or option.nargs != 1
        values = value if takes_list and isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in values):
            raise InputError(f"{path}: {key} must be a string, number or boolean{', or a list of them' * takes_list}.")
        # As strings, they are validated like the command line's values. TOML's 1e4 is a float.
        strings = [str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in values]
        context.default_map[str(option.name)] = strings if takes_list else strings[0]
    return path


OutputDirectory = Annotated[Path, Option(help="The output directory.")]
Force = Annotated[bool, Option("--force", help="Overwrite existing output.")]
ConfigFile = Annotated[
    Path | None,
    Option(is_eager=True, callback=_apply_config_file, help="A TOML file of these options, or bilby_pipe's .ini."),
]
Seed = Annotated[int | None, Option(min=0, help="The random seed. The same seed gives the same output.")]
Workers = Annotated[
    int | None, Option(min=1, max=1024, help="Worker processes, at most one per core.", show_default="all cores")
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Run only shard I of N, counted from 1.")]
ModelName = Annotated[str, Option(help="A checkpoint file, or a training run's directory.")]

Asd = Annotated[StringList, Option(metavar="DET:FILE", help="An amplitude spectral density.")]
Psd = Annotated[StringList, Option(metavar="DET:FILE", help="A power spectral density.")]
Channel = Annotated[StringList, Option(metavar="DET:NAME", help="The channel, if a file has several.")]
Detectors = Annotated[
    StringList,
    Option(metavar="DET", help="H1, L1, V1 or K1. Repeat for each.", show_default="all with strain, else H1 and L1"),
]
RecordedNoise = Annotated[StringList, Option(metavar="DET:FILE", help="Recorded strain to use as the noise.")]
Exclude = Annotated[list[float] | None, Option(metavar="GPS", help="A time in the recorded strain to exclude.")]

OriginalPrior = Annotated[Path | None, Option(help="The original prior file, if it needs more than bilby's priors.")]
Fast = Annotated[bool, Option("--fast", help="Sample the network only, without importance sampling.")]
NoGlitch = Annotated[bool, Option("--no-glitch", help="The signal-only hypothesis.")]
GlitchProbability = Annotated[float, Option(min=0, max=1, help="The prior probability of a glitch in each detector.")]
GlitchModel = Annotated[str, Option(metavar="NAME", help="antiglitch, sine-gaussian or scattered-light.")]
Approximant = Annotated[str | None, Option(help="Any LALSimulation waveform model.", show_default="IMRPhenomXPHM")]
ReferenceFrequency = Annotated[float, Option(help="Where the spins and the phase are defined, in Hz.")]
Duration = Annotated[float | None, Option(help="The segment's duration, in s.", show_default="set by the prior")]
Ess = Annotated[int, Option(help="The target effective sample size.")]
MaxTime = Annotated[float, Option(help="The time limit for sampling one event, in s.")]


@dataclass(frozen=True)
class AnalysisOptions:
    """The options that infer and pp declare alike. A command's parameter of this type expands to these options."""

    fast: Fast = False
    no_glitch: NoGlitch = False
    glitch: Annotated[StringList, Option(metavar="DET", help="Require a glitch in that detector.")] = None
    glitch_probability: GlitchProbability = 0.5
    glitch_model: GlitchModel = "antiglitch"
    approximant: Approximant = None
    waveform_option: Annotated[StringList, Option(metavar="NAME=VALUE", help="A LALSimulation option.")] = None
    reference_frequency: ReferenceFrequency = 20.0
    fmin: Annotated[StringList, Option(metavar="[DET:]HZ", help="The minimum frequency.", show_default="20")] = None
    fmax: Annotated[StringList, Option(metavar="[DET:]HZ", help="The maximum frequency.", show_default="1000")] = None
    duration: Duration = None
    max_time: MaxTime = 600.0
