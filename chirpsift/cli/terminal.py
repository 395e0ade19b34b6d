"""Terminal output: progress bars, tables and summaries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table

from chirpsift.infer.model import Model
from chirpsift.infer.results.glitch_table import COMPONENT_HEADINGS, list_component_rows
from chirpsift.infer.results.intervals import HEADLINE_PARAMETERS, format_interval
from chirpsift.infer.results.notes import list_notes
from chirpsift.progress import Progress, ignore_progress


def _print_line(line: Any, **style: Any) -> None:
    Console(markup=False, highlight=False).print(line, **style)


@contextmanager
def show_progress(initial_description: str) -> Iterator[Progress]:
    """A bar on standard error. It has no thread of its own, because the exact mode forks."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield ignore_progress
        return
    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    with ProgressBar(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(initial_description, total=1.001)
        yield lambda description, fraction: bar.update(task, description=description, completed=fraction, refresh=True)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def format_cell(value: Any) -> str:
        if value is None or value != value:
            return ""
        return (f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}") if isinstance(value, float) else str(value)

    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=not heading and not table.columns)
    for row in rows:
        table.add_row(*map(format_cell, row))
    _print_line(table)


def show_result(summary: dict[str, Any], directory: Path, truth: dict[str, float] | None = None) -> None:
    """With `truth`, the table has a column of true values."""
    true_values, column_count = truth or {}, 3 if truth else 2
    rows = [
        [label, format_interval(summary["parameters"][name]), true_values.get(name)]
        for name, label in HEADLINE_PARAMETERS.items()
    ]
    for name, evidence in summary["glitch"].items() if summary["settings"]["glitch"] else ():
        true_presence = "yes" if true_values.get(f"{name}_glitch") else "no"
        rows.append([f"Probability of a glitch in {name}", f"{evidence['probability']:.3f}", true_presence])
    show_table(["", "Median [90%]", "True"][:column_count], [row[:column_count] for row in rows])
    if component_rows := list_component_rows(summary):
        show_table(COMPONENT_HEADINGS, component_rows)
    for note in list_notes(summary):
        _print_line(note)
    if summary["mode"] == "fast":
        _print_line(
            f"Fast mode, in {summary['seconds']:.2f} s: the network's approximation, not corrected by the likelihood."
        )
    else:
        bayes_factor = f"ln Bayes factor {summary['log_bayes_factor_signal']:.1f} for a signal"
        _print_line(
            f"Exact mode, in {summary['seconds']:.1f} s: {summary['ess']:.0f} effective samples, {bayes_factor}."
        )
    for flag in summary["flags"]:
        _print_line(f"Not reliable ({flag['code']}): {flag['message']}", style="red")
    report = directory / "report.html"
    _print_line(f"The report is {report}" if report.exists() else f"The result is in {directory}", soft_wrap=True)


def show_campaign(summary: dict[str, Any], directory: Path) -> None:
    keys = "ks_distance", "p_value", "coverage_90", "relative_width"
    rows = [
        [name, *(test[key] for key in keys), "" if test["passed"] else "fails"]
        for name, test in summary["parameters"].items()
    ]
    show_table(["", "KS distance", "p-value", "In 90%", "Width / prior's", ""], rows)
    flagged = ", ".join(f"{count} {code}" for code, count in summary["flags"].items()) or "none"
    _print_line("{injections} injections in {seconds:.0f} s. Failed: {failed}. Flagged: {}.".format(flagged, **summary))
    if min_snr := summary["settings"]["min_snr"]:
        _print_line(
            f"{summary['injections']} of {summary['trials']} trials had a recovered SNR of at least {min_snr:g}."
        )
    if count := summary["format_1_injections"]:
        _print_line(f"{count} injections were analysed by chirpsift 0.1, with other conditioning and another sampler.")
    if not summary["informative"]:
        _print_line(
            "Not informative: the binary's posteriors are hardly narrower than the prior, which passes any such test. "
            "Use --min-snr 8 to test detected signals.",
            style="red",
        )
    reasons = []
    if rejected := [name for name, test in summary["parameters"].items() if not test["passed"]]:
        reasons.append(f"Holm's rule at 1% rejects {', '.join(rejected)}")
    if summary["failed"]:
        reasons.append(f"{summary['failed']} injections gave no posterior (see the error column of ranks.csv)")
    verdict = f"Failed: {'; '.join(reasons)}." if reasons else "Passed Holm's rule at 1%."
    _print_line(
        f"{verdict} The p-value of p-values is {summary['p_value_of_p_values']:.2g}.",
        style=None if summary["passed"] else "red",
    )
    _print_line(f"The report is {directory / 'report.html'}", soft_wrap=True)


def show_metadata(model: Model) -> None:
    metadata, checkpoint = model.metadata, model.checkpoint
    weight_count = sum(parameter.numel() for parameter in checkpoint.flow.parameters())
    template_count = len(checkpoint.bank.chirp_mass)
    _print_line(f"{weight_count:,} weights and {template_count:,} templates, in format {metadata.format_version}.")
    _print_line(f"SHA-256 {model.sha256}")
    noise = metadata.training["config"]["simulation"]["noise"]
    psd_source = "given" if noise.get("asd") or noise.get("psd") else "random"
    recorded_share = noise["recorded_share"] if noise["recorded"] else 0
    shares = {f"Gaussian noise, {psd_source} PSDs": 1 - recorded_share, "recorded noise": recorded_share}
    noise_description = " and ".join(name for name, share in shares.items() if share)
    low, high = metadata.conditioning.band
    waveforms, detectors = " and ".join(metadata.approximants), ", ".join(metadata.detectors)
    _print_line(f"{waveforms}, {detectors}, {low:g} to {high:g} Hz, in {noise_description}.")
    show_table(
        ["Prior", "Chirp mass", "Distance (Mpc)"],
        [
            [name, *("{:.4g} to {:.4g}".format(*span) for span in (prior.chirp_mass_range, prior.distance))]
            for name, prior in metadata.priors.items()
        ],
    )
    keys = "simulations", "steps", "fit_seconds", "held_out_loss", "pp_distance", "efficiency"
    stages = [[i, *(stage.get(key) for key in keys)] for i, stage in enumerate(metadata.stages, 1)]
    show_table(["Stage", "Simulations", "Steps", "Seconds", "Held-out loss", "Worst KS", "Efficiency"], stages)
    _print_line("The last two columns are from small tests during training. `chirpsift score` and `pp` run large ones.")
