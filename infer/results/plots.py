"""Figures in matplotlib, for users and studies. They use no pyplot state, so they do not affect a user's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import corner
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from chirpsift.infer.results.report_plots import (
    BIN_COUNT,
    CREDIBLE_LEVELS,
    SPIN_MAGNITUDE_EDGES,
    SPIN_TILT_EDGES,
    compute_plot_range,
    count_spins,
    list_free_parameters,
)
from chirpsift.infer.results.report_plots import LABELS as LABELS
from chirpsift.infer.results.svg import COLOURS as COLOURS
from chirpsift.simulator.priors.source import MAX_SPIN


def plot_credible_regions(axes: Axes, x: pd.Series, y: pd.Series, colour: str, filled: bool = True) -> None:
    """Draw the 50% and 90% highest-density regions."""
    corner.hist2d(
        np.asarray(x),
        np.asarray(y),
        ax=axes,
        bins=BIN_COUNT,
        range=[compute_plot_range([x]), compute_plot_range([y])],
        smooth=1,
        levels=CREDIBLE_LEVELS,
        color=colour,
        fill_contours=filled,
        contourf_kwargs={"colors": [to_rgba(colour, 0), to_rgba(colour, 0.3), colour]},
        contour_kwargs={"linewidths": 1.2},
        no_fill_contours=True,
        plot_datapoints=False,
        plot_density=False,
        new_fig=not axes.has_data(),  # otherwise the limits only expand
        quiet=True,
    )


def plot_corner(posteriors: Mapping[str, pd.DataFrame]) -> Figure:
    """The marginals, and the credible regions of each pair. The posteriors are overlaid, with a legend."""
    figure, names = Figure(figsize=(9, 9)), list_free_parameters(list(posteriors.values()))
    ranges = [compute_plot_range([table[name] for table in posteriors.values()]) for name in names]
    options: dict[str, Any] = {"plot_datapoints": False, "plot_density": False, "no_fill_contours": True, "quiet": True}
    options |= {"smooth": 1, "bins": BIN_COUNT, "levels": CREDIBLE_LEVELS, "labels": [LABELS[name] for name in names]}
    for table, colour in zip(posteriors.values() if names else (), COLOURS, strict=False):
        histogram_options = {"density": True, "color": colour}
        corner.corner(
            table[names].to_numpy(), fig=figure, range=ranges, color=colour, hist_kwargs=histogram_options, **options
        )
    add_legend(figure, list(posteriors))
    return figure


def add_legend(parent: Figure | Axes, labels: Sequence[str]) -> None:
    """Label the first `len(labels)` of COLOURS."""
    handles = [Line2D([], [], color=colour) for colour in COLOURS[: len(labels)]]
    parent.legend(handles, labels, loc="upper right", frameon=False)


def spin_disk(posterior: pd.DataFrame) -> Figure:
    """Each spin's magnitude and tilt, in cells of equal probability under the default prior."""
    figure = Figure(figsize=(5, 4.4))
    axes = figure.add_axes((0.02, 0.08, 0.96, 0.84), projection="polar", theta_offset=np.pi / 2)
    counts = count_spins(posterior)
    tilts = np.interp(np.linspace(0, 16, 129), np.arange(17), SPIN_TILT_EDGES)  # subdivided, to draw arcs
    for side, histogram in zip((1, -1), counts.repeat(8, 2), strict=True):
        axes.pcolormesh(side * tilts, SPIN_MAGNITUDE_EDGES, histogram, cmap="Blues", vmin=0, vmax=counts.max())
    axes.plot([0, np.pi], [MAX_SPIN, MAX_SPIN], color="white", linewidth=3)
    axes.set_xticks(
        np.radians([0, 45, 90, 135, 180, 225, 270, 315]),
        [f"{degrees}°" for degrees in (0, 45, 90, 135, 180, 135, 90, 45)],
    )
    axes.set(yticks=[0.25, 0.5, 0.75], ylim=(0, MAX_SPIN))
    axes.grid(alpha=0.3)
    figure.text(0.02, 0.95, "Primary")
    figure.text(0.98, 0.95, "Secondary", ha="right")
    return figure
