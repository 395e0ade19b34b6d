"""The infer, demo and simulate commands."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import chirpsift
from chirpsift.cli import options as o
from chirpsift.errors import InputError
from chirpsift.memory import configure_allocator, pause_garbage_collection
from chirpsift.output import lock_output_directory

if TYPE_CHECKING:
    from chirpsift.cli.bilby_pipe_config import BilbyPipeConfig
    from chirpsift.infer.event_files import EventData, EventFiles
    from chirpsift.infer.model import Model


def infer_events(
    context: typer.Context,
    *,
    out: o.OutputDirectory,
    event: Annotated[str | None, Argument(help="A name such as GW150914, to fetch from GWOSC.")] = None,
    strain: Annotated[
        o.StringList, Option(metavar="DET:FILE", help="Strain of H1, L1, V1 or K1. Repeat for each.")
    ] = None,
    gps: Annotated[float | None, Option(help="The trigger: within 0.5 s of the merger, or 0.1 s with --prior.")] = None,
    events: Annotated[Path | None, Option(metavar="TABLE", help="A table of events, one per row.")] = None,
    detector: o.Detectors = None,
    asd: o.Asd = None,
    psd: o.Psd = None,
    channel: o.Channel = None,
    calibration: Annotated[o.StringList, Option(metavar="DET:FILE", help="A calibration envelope.")] = None,
    prior: Annotated[
        str | None,
        Option(help="bbh, gw150914, gw151012, gw151226, or a bilby prior file.", show_default="bounds from the data"),
    ] = None,
    analysis: o.AnalysisOptions,
    samples: Annotated[int, Option(help="The number of posterior samples.")] = o.DEFAULT_SAMPLE_COUNT,
    ess: o.Ess = 2000,
    model: o.ModelName = "default",
    workers: o.Workers = None,
    seed: o.Seed = None,
    no_report: Annotated[bool, Option("--no-report", help="Omit report.html.")] = False,
    force: o.Force = False,
    config: o.ConfigFile = None,
) -> None:
    """Infer the parameters of a merger, and of any glitch near it."""
    with pause_garbage_collection():
        from chirpsift.cli import arguments
        from chirpsift.infer.config import AnalysisConfig
        from chirpsift.infer.event_files import EventFiles
        from chirpsift.infer.results.result import RESULT_FILES

    options = arguments.parse_analysis_options(analysis, prior, ess)
    options |= {"samples": samples, "seed": seed}
    options["calibration"] = arguments.parse_single_files(calibration, "--calibration")
    if workers:
        options["workers"] = workers
    AnalysisConfig.parse(options | {"gps": 1}, "Options").waveform  # noqa: B018 - validates before any download
    files = EventFiles(
        name=event,
        gps=gps,
        asd=arguments.parse_single_files(asd, "--asd"),
        psd=arguments.parse_single_files(psd, "--psd"),
        strain=arguments.parse_file_lists(strain, "--strain"),
        channel=arguments.parse_channels(channel),
        detectors=arguments.parse_detectors(detector),
    )
    if sum(map(bool, (event, strain, events))) > 1 or (events and gps):
        raise InputError("Give only one of: an event's name; --strain with --gps; --events.")
    pipe_config: BilbyPipeConfig | None = context.obj
    if pipe_config:
        if events:
            raise InputError(f"{config} describes one event, so it cannot be combined with --events.")
        files = pipe_config.complete_files(files)
        options = pipe_config.complete_options(options, files.detectors, analysis.fmin, analysis.fmax)
    configure_allocator()
    if events:
        _analyse_table(chirpsift.load(model), events, out, force, files, options | {"report": not no_report})
        return
    with lock_output_directory(out, RESULT_FILES, force):
        loaded_model, data = chirpsift.load(model), files.read(analysis.duration, options["fmax"], analysis.fast)
        if pipe_config and prior is None:
            options["prior"] = pipe_config.build_prior(data[1], list(data[0]))
        _analyse_event(loaded_model, data, options, out, force, not no_report)


def run_demo(out: o.OutputDirectory = Path("chirpsift-demo"), fast: o.Fast = False, force: o.Force = False) -> None:
    """Analyse a simulated merger that overlaps a loud blip. Needs no data and no network."""
    with pause_garbage_collection():
        from chirpsift.infer.demo import DEMO_ESS, demo_event
        from chirpsift.infer.results.result import RESULT_FILES

    configure_allocator()
    with lock_output_directory(out, RESULT_FILES, force):
        event = demo_event()
        typer.echo(f"Simulated: a merger of SNR {event.truth['snr']:.0f}, with a blip of SNR 70 just before it in L1.")
        data = event.strain, event.gps, event.psd
        options = {"fast": fast, "seed": 0, "ess": DEMO_ESS}
        _analyse_event(chirpsift.load(), data, options, out, force, truth=event.truth)


def _analyse_event(
    model: "Model",
    data: "EventData",
    options: dict[str, Any],
    output_directory: Path,
    force: bool,
    report: bool = True,
    truth: dict[str, float] | None = None,
) -> None:
    from chirpsift.cli import terminal

    with terminal.show_progress("Fitting the reference") as progress:
        result = model.infer(*data, progress=progress, **options)
        progress("Writing the result", 1)
        result.save(output_directory, force, report)
    terminal.show_result(result.summary, output_directory, truth)
    if not result.summary["reliable"]:
        raise typer.Exit(o.UNRELIABLE)


def _analyse_table(
    model: "Model",
    table_path: Path,
    output_directory: Path,
    force: bool,
    default_files: "EventFiles",
    options: dict[str, Any],
) -> None:
    from chirpsift.cli import terminal
    from chirpsift.infer.event_table import infer_table
    from chirpsift.infer.results_table import RESULTS_FILE, build_error_row, build_result_row

    rows = []
    with (
        terminal.show_progress("Analysing events") as progress,
        closing(
            infer_table(model, table_path, output_directory, force, default_files, progress, **options)
        ) as outcomes,
    ):
        for name, outcome in outcomes:
            if isinstance(outcome, InputError):
                typer.echo(f"Error: {name}: {outcome}", err=True)
                rows.append(build_error_row(name, outcome))
            else:
                rows.append(build_result_row(name, outcome.summary))
    statuses = {row["status"] for row in rows}
    if statuses != {"error"}:
        keys = ("event", "status", "chirp_mass_median", "luminosity_distance_median")
        terminal.show_table(
            ["Event", "Status", "Chirp mass", "Distance (Mpc)"], [[row.get(key) for key in keys] for row in rows]
        )
        typer.echo(f"The results are listed in {output_directory / RESULTS_FILE}")
    raise typer.Exit(o.BAD_INPUT if "error" in statuses else o.UNRELIABLE if "flagged" in statuses else 0)


def simulate_events(
    out: o.OutputDirectory,
    count: Annotated[int, Option("-n", "--count", min=1, max=100_000, help="The number of events.")] = 1,
    prior: Annotated[str, Option(help="bbh, gw150914, gw151012 or gw151226.")] = "gw150914",
    detector: o.Detectors = None,
    glitch_probability: o.GlitchProbability = o.AnalysisOptions.glitch_probability,
    glitch_model: o.GlitchModel = o.AnalysisOptions.glitch_model,
    asd: o.Asd = None,
    psd: o.Psd = None,
    noise: o.RecordedNoise = None,
    channel: o.Channel = None,
    exclude: o.Exclude = None,
    approximant: o.Approximant = o.AnalysisOptions.approximant,
    reference_frequency: o.ReferenceFrequency = o.AnalysisOptions.reference_frequency,
    gps: Annotated[float, Option(min=1000, max=2e9, help="The trigger time of every event.")] = 1126259462.0,
    duration: Annotated[int, Option(min=24, max=4096, help="The duration of each file, in s.")] = 32,
    seed: o.Seed = None,
    force: o.Force = False,
) -> None:
    """Write strain files with known signals and glitches, and their true values."""
    import numpy as np

    from chirpsift.cli import arguments
    from chirpsift.infer.config import AnalysisSettings
    from chirpsift.infer.prior_resolution import resolve_named_prior
    from chirpsift.simulator.detectors import DEFAULT_NETWORK, DetectorNetwork
    from chirpsift.simulator.glitches import get_glitch_model
    from chirpsift.simulator.injection.noise import RecordedNoise
    from chirpsift.simulator.injection.simulator import EVENTS_FILE, TRUTH_FILE, Simulator, write_injections
    from chirpsift.simulator.io.strain_files import read_recordings

    noise_files, channels = arguments.parse_file_lists(noise, "--noise"), arguments.parse_channels(channel)
    detectors = DetectorNetwork(arguments.parse_detectors(detector, noise_files or DEFAULT_NETWORK))
    if noise_files and (missing := [name for name in detectors if name not in noise_files]):
        raise InputError(f"--noise has no file for {missing[0]}.")
    recordings = {name: read_recordings(paths, name, channels.get(name)) for name, paths in noise_files.items()}
    simulator = Simulator(
        resolve_named_prior(prior),
        detectors,
        glitch_probability,
        arguments.read_spectra(asd, psd),
        RecordedNoise(recordings, exclude or []) if recordings else None,
        AnalysisSettings.parse(
            {"approximant": approximant, "reference_frequency": reference_frequency}, "Waveform"
        ).waveform,
        gps,
        (-duration / 2, duration / 2),
        glitch_model=get_glitch_model(glitch_model),
    )
    with lock_output_directory(out, [TRUTH_FILE, EVENTS_FILE], force):
        write_injections(map(simulator.sample_injection, np.random.default_rng(seed).spawn(count)), out, force)
    typer.echo(f"Wrote {count} event{'s' * (count > 1)} to {out}. The true values are in {out / TRUTH_FILE}.")
