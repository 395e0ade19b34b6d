"""The subtract, imr and crosscheck commands, which read a saved result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import chirpsift
from chirpsift.cli import options as o
from chirpsift.errors import InputError
from chirpsift.memory import configure_allocator
from chirpsift.output import lock_output_directory, refuse_overwrite, stage_files

if TYPE_CHECKING:
    from chirpsift.infer.results.result import Result
    from chirpsift.simulator.priors.prior_text import PriorText

ResultDirectory = Annotated[Path, Argument(help="An output directory of infer.")]
OptionalOutputDirectory = Annotated[Path | None, Option(help="The output directory.", show_default="the result's")]


def _read_result(directory: Path, prior_path: Path | None) -> tuple["Result", "PriorText | None"]:
    """The result, and the trusted text of its original prior file if the user names one."""
    from chirpsift.infer.prior_resolution import read_prior_file
    from chirpsift.infer.results.result import Result

    configure_allocator()
    return Result.read(directory), read_prior_file(prior_path) if prior_path else None


def subtract_glitches(
    directory: ResultDirectory,
    draw: Annotated[bool, Option("--draw", help="Subtract a random posterior sample, not the median.")] = False,
    seed: o.Seed = None,
    format: Annotated[Literal["hdf5", "gwf", "hdf"], Option(help="hdf5 is gwpy's layout, and hdf pycbc's.")] = "hdf5",
    strain: Annotated[o.StringList, Option(metavar="DET:FILE", help="Longer strain than the result stores.")] = None,
    channel: o.Channel = None,
    out: OptionalOutputDirectory = None,
    force: o.Force = False,
) -> None:
    """Write the strain with its glitches subtracted."""
    import numpy as np

    from chirpsift.cli import arguments
    from chirpsift.simulator.io.strain_files import read_strain, write_strain

    out = out or directory
    with lock_output_directory(out):
        result, channels = _read_result(directory, None)[0], arguments.parse_channels(channel)
        if not result.summary["settings"]["glitch"]:
            raise InputError(
                f"{directory} was analysed with --no-glitch, so there is nothing to subtract. Analyse it again."
            )
        input_strain = {
            name: read_strain(paths, name, channels.get(name))
            for name, paths in arguments.parse_file_lists(strain, "--strain").items()
        }
        row_index = int(np.random.default_rng(seed).integers(len(result.posterior))) if draw else None
        cleaned = result.subtract(row_index, input_strain)
        file_names = {name: f"{name}-subtracted{f'-{row_index}' * draw}.{format}" for name in cleaned}
        refuse_overwrite(out, list(file_names.values()), force)
        with stage_files(out) as staging_directory:
            for name, series in cleaned.items():
                write_strain(series, staging_directory / file_names[name], f"{name}:STRAIN-SUBTRACTED")
    for name in file_names:
        typer.echo(f"Wrote {out / file_names[name]}, with the channel {name}:STRAIN-SUBTRACTED.")


def run_imr(
    directory: ResultDirectory,
    split: Annotated[
        float | None, Option(help="The split frequency, in Hz.", show_default="the remnant's ISCO frequency")
    ] = None,
    ess: o.Ess = 1000,
    max_time: o.MaxTime = o.AnalysisOptions.max_time,
    prior: o.OriginalPrior = None,
    model: o.ModelName = "default",
    workers: o.Workers = None,
    out: OptionalOutputDirectory = None,
    force: o.Force = False,
) -> None:
    """Test the consistency of the inspiral with the merger and ringdown."""
    from chirpsift.cli import terminal
    from chirpsift.infer.results.intervals import format_interval
    from chirpsift.validate.imr import run_imr_test

    out = out or directory
    options = {"ess": ess, "max_time": max_time, "samples": o.DEFAULT_SAMPLE_COUNT}
    if workers:
        options["workers"] = workers
    with lock_output_directory(out), terminal.show_progress("Fitting the reference") as progress:
        result, prior_text = _read_result(directory, prior)
        summary = run_imr_test(
            result, chirpsift.load(model), out, split=split, prior=prior_text, force=force, progress=progress, **options
        )
    parts = {"Inspiral": "inspiral", "Merger and ringdown": "merger_ringdown", "Fractional difference": "deviations"}
    terminal.show_table(
        ["", "Remnant mass", "Remnant spin", "SNR"],
        [
            [
                label,
                *(format_interval(summary[key][name]) for name in ("final_mass", "final_spin")),
                summary[key].get("snr"),
            ]
            for label, key in parts.items()
        ],
    )
    verdict = "consistent" if summary["consistent"] else "not consistent"
    typer.echo(f"Split at {summary['split_frequency']:g} Hz, the parts are {verdict} at 90%.")
    typer.echo(f"General relativity lies at the {summary['gr_quantile']:.0%} credible level. See {out / 'imr.png'}")
    if not summary["reliable"]:
        typer.echo(f"Not reliable: {'; '.join(summary['unreliable_reasons'])}. See {out / 'imr.json'}")
        raise typer.Exit(o.UNRELIABLE)


def run_crosscheck(
    directory: ResultDirectory,
    against: Annotated[Path | None, Option(metavar="FILE", help="A bilby result, instead of a new run.")] = None,
    sampler: Annotated[str, Option(help="The name of a bilby sampler.")] = "dynesty",
    sampler_option: Annotated[
        o.StringList, Option(metavar="NAME=VALUE", help="A sampler option, such as nlive=1000.")
    ] = None,
    glitch: Annotated[
        o.StringList, Option(metavar="DET", help="Model a glitch there.", show_default="from the result")
    ] = None,
    no_glitch: o.NoGlitch = False,
    prior: o.OriginalPrior = None,
    model: o.ModelName = "default",
    workers: o.Workers = None,
    work: Annotated[Path | None, Option(help="The sampler's checkpoint directory.", show_default="the cache")] = None,
    out: OptionalOutputDirectory = None,
    force: o.Force = False,
) -> None:
    """Run the same analysis with bilby, and compare. Run it again to resume."""
    from chirpsift.cli import arguments, terminal
    from chirpsift.validate.crosscheck import crosscheck

    if glitch and no_glitch:
        raise InputError("Give --glitch or --no-glitch, not both.")
    out = out or directory
    with lock_output_directory(out):
        result, prior_text = _read_result(directory, prior)
        summary = crosscheck(
            result,
            chirpsift.load(model),
            out,
            glitches=arguments.parse_detectors(glitch) if glitch or no_glitch else None,
            against=against,
            sampler=sampler,
            sampler_options=arguments.parse_key_values(sampler_option, "--sampler-option"),
            prior=prior_text,
            workers=workers,
            work=work,
            force=force,
        )
    rows = [
        [mode, *(summary[mode][key] for key in ("mean_excess", "largest_excess", "c2st")), summary["cpu_seconds"][mode]]
        for mode in ("exact", "fast")
        if mode in summary
    ]
    rows.append(["bilby", None, None, None, summary["cpu_seconds"]["classical"]])
    terminal.show_table(["", "Mean JS above floor", "Largest", "C2ST", "CPU seconds"], rows)
    if evidence := summary["evidence"]:
        typer.echo(f"The log Bayes factors differ by {evidence['difference']:.2f} +/- {evidence['error']:.2f}.")
    typer.echo(
        f"The posteriors {'agree' if summary['agrees'] else 'do not agree'}. The report is {out / 'crosscheck.html'}"
    )
    if not summary["agrees"]:
        raise typer.Exit(o.UNRELIABLE)
