"""A campaign's figures and HTML report."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy import stats

from chirpsift.infer.results import page
from chirpsift.infer.results.plots import COLOURS

_QUANTILES = np.linspace(0, 1, 201)


def write_report(summary: dict[str, Any], table: pd.DataFrame, output_directory: Path) -> None:
    """Write pp.png and report.html."""
    figure = plot_pp(summary, table)
    figure.savefig(output_directory / "pp.png", dpi=100)
    failures = table.loc[table["error"] != "", ["injection", "error"]][:50].to_dict("records")
    context = {"summary": summary, "pp": figure, "snrs": _plot_snr_histograms(table), "failures": failures}
    html = page.render_template("chirpsift.validate.pp", "pp.html", **context)
    (output_directory / "report.html").write_text(html, "utf-8")


def plot_pp(summary: dict[str, Any], table: pd.DataFrame) -> Figure:
    """The ranks' empirical CDFs and their residuals from uniform: one row for the binary, one for the glitches."""
    tests = summary["parameters"]
    groups = [[name for name in tests if ("glitch_" in name) == is_glitch] for is_glitch in (False, True)]
    groups = [names for names in groups if names]
    figure = Figure(figsize=(12, 4.7 * len(groups)))
    figure.subplots_adjust(0.06, 0.11 / len(groups), 0.79, 0.98, 0.22, 0.16)
    for (cdf_axes, residual_axes), names in zip(figure.subplots(len(groups), 2, squeeze=False), groups, strict=True):
        independent_count = int(np.median([tests[name]["independent"] for name in names]))
        for confidence_level in (0.683, 0.954, 0.997):
            band = np.array(stats.binom.interval(confidence_level, independent_count, _QUANTILES)) / independent_count
            for axes, shift in ((cdf_axes, 0), (residual_axes, _QUANTILES)):
                axes.fill_between(_QUANTILES, *(band - shift), color="black", alpha=0.07, linewidth=0)
        for i, name in enumerate(names):
            ranks = np.sort(table[f"rank_{name}"].dropna())
            empirical_cdf = np.searchsorted(ranks, _QUANTILES) / len(ranks)
            style = {
                "color": colormaps["tab20"](i % 20),
                "linewidth": 1 if tests[name]["passed"] else 2.2,
                "linestyle": "--" if i > 19 else "-",
            }
            cdf_axes.plot(_QUANTILES, empirical_cdf, **style)
            label = f"{name} ({tests[name]['p_value']:.2g})"
            residual_axes.plot(_QUANTILES, empirical_cdf - _QUANTILES, label=label, **style)
        if summary["tarp"] and names is groups[0]:
            label = f"TARP ({summary['tarp']['p_value']:.2g})"
            residual_axes.plot(_QUANTILES, summary["tarp"]["coverage"] - _QUANTILES, "k:", label=label)
        cdf_axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Posterior quantile", ylabel="Fraction of true values below it")
        residual_axes.set(xlim=(0, 1), xlabel="Posterior quantile", ylabel="Fraction minus quantile")
        residual_axes.legend(
            loc="upper left", bbox_to_anchor=(1.02, 1.02), fontsize=8.5, frameon=False, labelspacing=0.3
        )
    return figure


def _plot_snr_histograms(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 3), layout="tight")
    axes = figure.subplots()
    bins = np.geomspace(1, max(table["snr"].max(), 20) * 1.05, 50)
    for column, label, colour in zip(("snr", "reference_snr"), ("True, optimal", "Recovered"), COLOURS, strict=False):
        counts, _ = np.histogram(table[column].dropna().clip(bins[0], bins[-1]), bins)
        axes.stairs(counts, bins, color=colour, label=label)
    axes.set(xscale="log", xlabel="Network SNR", ylabel="Injections")
    axes.legend(frameon=False)
    return figure
