"""The skymap and table commands, which export saved results."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from chirpsift.cli import options as o
from chirpsift.cli.followup import OptionalOutputDirectory, ResultDirectory
from chirpsift.output import lock_output_directory, stage_files


def run_skymap(directory: ResultDirectory, out: OptionalOutputDirectory = None, force: o.Force = False) -> None:
    """Write skymap.fits, a multi-order sky map with distances. Needs ligo.skymap."""
    from chirpsift.infer.results.skymap import SKYMAP_FILE, write_skymap
    from chirpsift.infer.results.storage import read_result

    result, out = read_result(directory), out or directory
    with lock_output_directory(out, [SKYMAP_FILE], force), stage_files(out) as staging_directory:
        areas = write_skymap(result, staging_directory / SKYMAP_FILE)
    typer.echo(f"Wrote {out / SKYMAP_FILE}. The 50% and 90% areas are {areas['50']:.1f} and {areas['90']:.1f} deg^2.")
    if flags := result.summary["flags"]:
        typer.echo(f"The result failed its checks: {', '.join(flag['code'] for flag in flags)}.")
        raise typer.Exit(o.UNRELIABLE)


def print_table(
    directories: Annotated[list[Path], Argument(help="Output directories of infer.")],
    format: Annotated[Literal["markdown", "latex"], Option(help="The table's format.")] = "markdown",
    parameter: Annotated[o.StringList, Option(metavar="NAME", help="A posterior column. Repeat for each.")] = None,
) -> None:
    """Print the medians and 90% intervals of several results."""
    from chirpsift.infer.results import comparison_table

    parameters = list(dict.fromkeys(parameter or comparison_table.DEFAULT_PARAMETERS))
    format_table = comparison_table.format_latex if format == "latex" else comparison_table.format_markdown
    typer.echo(format_table(comparison_table.read_rows(directories, parameters), parameters), nl=False)
