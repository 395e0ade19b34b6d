"""The pp, merge, replay and study commands."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from chirpsift.cli import options as o
from chirpsift.errors import InputError
from chirpsift.output import refuse_overwrite

CampaignDirectory = Annotated[Path, Argument(help="An output directory of pp.")]


def run_campaign(
    *,
    out: o.OutputDirectory,
    injections: Annotated[
        int | None,
        Option("-n", "--injections", help="The number of injections.", show_default="1000, or a table's rows"),
    ] = None,
    prior: Annotated[
        str | None,
        Option(
            help="A named prior, or a bilby prior file.",
            show_default="bbh_light, bbh_medium and bbh_heavy in turn; gw150914 with --fast",
        ),
    ] = None,
    min_snr: Annotated[float | None, Option(help="Keep only injections with at least this recovered SNR.")] = None,
    analysis: o.AnalysisOptions,
    glitches: Annotated[
        Literal["prior", "rate", "none"] | None,
        Option(help="The distribution of injected glitches.", show_default="prior, if they are modelled"),
    ] = None,
    glitch_rate: Annotated[float, Option(help="Glitches per second and detector, with --glitches rate.")] = 1 / 16,
    transient: Annotated[str | None, Option(metavar="DET:FILE", help="A recorded glitch to add at that rate.")] = None,
    transient_gps: Annotated[float | None, Option(help="The GPS time of that glitch.")] = None,
    table: Annotated[Path | None, Option(help="True values to inject, one per row.")] = None,
    detector: o.Detectors = None,
    asd: o.Asd = None,
    psd: o.Psd = None,
    strain: o.RecordedNoise = None,
    channel: o.Channel = None,
    exclude: o.Exclude = None,
    psd_method: Annotated[
        Literal["auto", "known", "estimated", "median-mean"] | None,
        Option(help="Each injection's PSD.", show_default="known with --prior or --fast, else auto"),
    ] = None,
    inject_approximant: Annotated[str | None, Option(help="The injections' waveform model, if it differs.")] = None,
    samples: Annotated[int | None, Option(help="Samples per posterior.", show_default="100 if fast, else 1000")] = None,
    ess: o.Ess = 300,
    model: o.ModelName = "default",
    workers: o.Workers = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler, or its file.")] = None,
    shard: o.Shard = None,
    seed: Annotated[int, Option(min=0, help="The random seed. The same seed gives the same ranks.")] = 0,
    force: o.Force = False,
    config: o.ConfigFile = None,
) -> None:
    """Run a P-P test. Run it again to resume."""
    from chirpsift.cli import arguments, terminal
    from chirpsift.validate.pp import Campaign, run
    from chirpsift.validate.pp.truth_table import count_truth_rows

    if (transient is None) != (transient_gps is None):
        raise InputError("Give --transient and --transient-gps together.")
    transient_files = arguments.parse_single_files([transient] if transient else [], "--transient")
    if injections is None:
        injections = count_truth_rows(str(table)) if table else 1000
    settings = arguments.parse_analysis_options(analysis, prior, ess) | {
        "injections": injections,
        "seed": seed,
        "model": model,
        "samples": samples,
        "detectors": arguments.parse_detectors(detector),
        "asd": arguments.parse_single_files(asd, "--asd"),
        "psd": arguments.parse_single_files(psd, "--psd"),
        "strain": arguments.parse_file_lists(strain, "--strain"),
        "channel": arguments.parse_channels(channel),
        "exclude": exclude or [],
        "psd_method": psd_method,
        "table": table,
        "min_snr": min_snr,
        "inject_approximant": inject_approximant,
        "glitches": glitches,
        "glitch_rate": glitch_rate,
        "transient": (*transient_files.popitem(), transient_gps) if transient_files else None,
    }
    with terminal.show_progress("Preparing") as progress:
        campaign = Campaign.parse(settings, "Options")
        summary = run(campaign, out, workers, scheduler, arguments.parse_shard(shard), force, progress)
    if summary is None:
        typer.echo(f"Shard {shard} is done. When all are, run: chirpsift merge {out}")
    else:
        _show_campaign_and_exit(summary, out)


def merge_shards(
    directory: CampaignDirectory,
    others: Annotated[list[Path] | None, Argument(help="Other directories that contain shards.")] = None,
) -> None:
    """Merge a P-P test's shards, and write its report."""
    from chirpsift.validate.pp import merge

    _show_campaign_and_exit(merge(directory, others or []), directory)


def _show_campaign_and_exit(summary: dict[str, Any], directory: Path) -> None:
    from chirpsift.cli import terminal

    terminal.show_campaign(summary, directory)
    if not summary["passed"]:
        raise typer.Exit(o.UNRELIABLE)


def replay_injections(
    directory: CampaignDirectory,
    injections: Annotated[list[int] | None, Argument(help="The indices of injections in ranks.csv.")] = None,
    worst: Annotated[int, Option(min=0, help="Also replay this many with the most extreme ranks.")] = 0,
    exact: Annotated[bool, Option("--exact", help="Use the exact mode, even if the test was fast.")] = False,
    ess: Annotated[int | None, Option(help="The target effective sample size.", show_default="as in the test")] = None,
    prior: o.OriginalPrior = None,
    model: Annotated[str | None, Option(help="The model, if it has moved.")] = None,
    workers: o.Workers = None,
    force: o.Force = False,
) -> None:
    """Analyse injections of a P-P test again, as full results that crosscheck accepts."""
    from chirpsift.cli import terminal
    from chirpsift.infer.results.result import RESULT_FILES
    from chirpsift.parallel import count_available_cores
    from chirpsift.validate import pp

    if not injections and not worst:
        raise InputError("Give the indices of injections, or --worst N.")
    changes = {"samples": o.DEFAULT_SAMPLE_COUNT, "workers": workers or count_available_cores()}
    if exact:
        changes["fast"] = False
    if ess:
        changes["ess"] = ess
    indices = [*(injections or []), *(pp.find_worst_injections(directory, worst) if worst else [])]
    output_directories = {index: directory / f"injection-{index}" for index in indices}
    for output_directory in output_directories.values():
        refuse_overwrite(output_directory, RESULT_FILES, force)
    is_reliable = True
    for index, output_directory in output_directories.items():
        result, truth = pp.replay(directory, index, model, prior, **changes)
        result.save(output_directory, force)
        terminal.show_result(result.summary, output_directory, truth)
        is_reliable &= result.summary["reliable"]
    raise typer.Exit(0 if is_reliable else o.UNRELIABLE)


def run_study(
    name: Annotated[Literal["o1", "glitch-paper", "catalog"], Argument(help="The study to reproduce.")],
    out: o.OutputDirectory,
    data: Annotated[Path | None, Option(help="A directory of public data.", show_default="fetched from GWOSC")] = None,
    exact: Annotated[int, Option(min=0, help="o1: exact injections in each cell.")] = 100,
    fast: Annotated[int, Option(min=0, help="o1: fast injections in each cell.")] = 10000,
    ess: Annotated[int, Option(help="catalog: the target effective sample size.")] = 2000,
    workers: o.Workers = None,
) -> None:
    """Reproduce the O1 P-P study, the signal-plus-glitch paper or GWTC's estimates. Run it again to resume."""
    from chirpsift.cli import terminal
    from chirpsift.parallel import count_available_cores
    from chirpsift.validate.studies import catalog, glitch_paper, o1

    with terminal.show_progress("Preparing") as progress:
        if name == "o1":
            table = o1.run_study(out, data, {"exact": exact, "fast": fast}, workers, progress)
        elif name == "catalog":
            table = catalog.run_study(out, data, progress, ess=ess, workers=workers or count_available_cores())
        else:
            table = glitch_paper.run_study(out, data, workers, progress)
    typer.echo(table.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    if name == "catalog":
        agreeing_count, count = catalog.count_agreements(table)
        typer.echo(f"{agreeing_count} of the {count} events of SNR {catalog.MIN_SNR:g} or more agree.")
    typer.echo(f"The table is {out / 'table.csv'}")
