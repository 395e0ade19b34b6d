"""The report's figures of the posterior and of the reconstructions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import contourpy
import numpy as np
import pandas as pd

from chirpsift.infer.results.reconstruction import Reconstruction
from chirpsift.infer.results.svg import COLOURS, DATA_COLOUR, Axis, Figure, Panel
from chirpsift.simulator.priors.source import MAX_SPIN
from chirpsift.types import Array

LABELS = {
    "chirp_mass": "Chirp mass",
    "mass_ratio": "Mass ratio",
    "chi_eff": "Effective spin",
    "luminosity_distance": "Distance (Mpc)",
    "theta_jn": "Inclination",
}
TIME_LABEL = "Seconds from the trigger"
BIN_COUNT = 32
CREDIBLE_LEVELS = (0.5, 0.9)
SPIN_MAGNITUDE_EDGES, SPIN_TILT_EDGES = np.linspace(0, MAX_SPIN, 13), np.arccos(np.linspace(1, -1, 17))
WIDTH, LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN, GAP = 800, 70, 8, 46, 12  # pixels

_PANEL_HEIGHT = 190  # pixels
_SKY_POINT_COUNT, _SKY_LAYER_COUNT = 3000, 6  # points darken only where they overlap those of another layer
_MAX_Q_SCAN_ENERGY = 25.0
_Q_SCAN_WIDTH = 500  # columns, at least


def compute_plot_range(samples: Sequence[pd.Series]) -> tuple[float, float]:
    """The range that includes the central 99.8% of each set of samples, or all of them if that is empty."""
    quantiles = np.array([np.quantile(values, [0, 0.001, 0.999, 1]) for values in samples])
    low, high = quantiles[:, 1].min(), quantiles[:, 2].max()
    return (low, high) if low < high else (quantiles.min(), quantiles.max())


def list_free_parameters(posteriors: Sequence[pd.DataFrame]) -> list[str]:
    """The keys of LABELS that vary in all of `posteriors`."""
    return [
        name
        for name in LABELS
        if all(name in table and np.ptp(table[name]) > 1e-9 * abs(table[name].mean()) for table in posteriors)
    ]


def plot_corner(posterior: pd.DataFrame) -> Figure:
    """The marginals, and the credible regions of each pair."""
    names, panels = list_free_parameters([posterior]), []
    axes = [Axis(*compute_plot_range([posterior[name]]), LABELS[name]) for name in names]
    samples, step = posterior[names].to_numpy().T, (WIDTH - LEFT_MARGIN - RIGHT_MARGIN + GAP) / max(len(names), 1)
    for row, y in enumerate(axes):
        for column, x in enumerate(axes[: row + 1]):
            x_axis, y_axis = x if row == len(names) - 1 else replace(x, label=None), replace(y, label=None)
            panel = Panel(LEFT_MARGIN + column * step, 1 + row * step, step - GAP, step - GAP, x_axis, y_axis)
            if row == column:
                counts, edges = np.histogram(samples[row], BIN_COUNT, (x.low, x.high))
                panel.y = Axis(0, 1.05 * counts.max())
                panel.draw_histogram(edges, counts, COLOURS[0])
            else:
                panel.y = y_axis if column else y
                _draw_credible_regions(panel, samples[column], samples[row])
            panels.append(panel)
    return Figure(WIDTH, round(len(names) * step) - GAP + BOTTOM_MARGIN, panels)


def _draw_credible_regions(panel: Panel, x: Array, y: Array) -> None:
    """The highest-density regions of a histogram that is smoothed over one bin."""
    positions = np.stack([panel.y.normalise(y), panel.x.normalise(x)])
    rows, columns = (positions[:, ((positions >= 0) & (positions < 1)).all(0)] * BIN_COUNT).astype(int)
    counts = np.bincount(rows * BIN_COUNT + columns, minlength=BIN_COUNT**2).reshape(BIN_COUNT, BIN_COUNT)
    kernel = np.exp(-0.5 * np.subtract.outer(np.arange(BIN_COUNT), np.arange(BIN_COUNT)) ** 2)
    kernel /= kernel.sum(1, keepdims=True)
    density = kernel @ counts @ kernel.T
    descending = np.sort(density, None)[::-1]
    centres = (np.arange(-1, BIN_COUNT + 1) + 0.5) / BIN_COUNT  # with one bin beyond each edge
    grid_x, grid_y = (axis.low + (axis.high - axis.low) * centres for axis in (panel.x, panel.y))
    contours = contourpy.contour_generator(grid_x, grid_y, np.pad(density, 1, "edge"), fill_type="OuterOffset")
    for level, opacity in zip(CREDIBLE_LEVELS, (1, 0.3), strict=True):
        threshold = descending[descending.cumsum().searchsorted(level * descending.sum())]
        polygons = zip(*contours.filled(threshold, descending[0] + 1), strict=True)
        outlines = [outline for points, offsets in polygons for outline in np.split(points, offsets[1:-1])]
        panel.draw_region(outlines, COLOURS[0], opacity, 1.2)


def plot_sky(posterior: pd.DataFrame) -> Figure:
    panel = Panel(0, 0, WIDTH, 400, Axis(-2.16, 2.04), Axis(-1.05, 1.05), has_frame=False)
    sweep = np.linspace(0, 1, 61)
    for hour in range(0, 25, 4):
        panel.draw_line(*_project_sky(np.pi * hour / 12, np.pi * (sweep - 0.5)), DATA_COLOUR if hour % 24 else "black")
    for degrees in range(-60, 61, 30):
        x, y = _project_sky(np.array([2 * np.pi, 0]), np.radians([degrees, degrees]))
        panel.draw_line(x, y, DATA_COLOUR)
        panel.draw_text(x[0] - 0.02 - abs(degrees) / 1000, y[0], f"{degrees}°", "end")
    ra, dec = posterior[["ra", "dec"]].to_numpy()[:_SKY_POINT_COUNT].T
    x, y = _project_sky(ra % (2 * np.pi), dec)
    for first in range(min(_SKY_LAYER_COUNT, len(x))):
        panel.draw_points(x[first::_SKY_LAYER_COUNT], y[first::_SKY_LAYER_COUNT], COLOURS[0], 0.3)
    for hour in range(4, 24, 4):
        panel.draw_text(2 - hour / 6, 0.05, f"{hour} h")
    return Figure(WIDTH, 400, [panel])


def _project_sky(ra: Array | float, dec: Array) -> tuple[Array, Array]:
    """The Mollweide projection, with x from 2 at ra = 0 to -2 at ra = 2 pi, and y from -1 to 1."""
    grid = np.linspace(-np.pi / 2, np.pi / 2, 201)
    angle = np.interp(dec, np.arcsin(((2 * grid + np.sin(2 * grid)) / np.pi).clip(-1, 1)), grid)
    return 2 * (1 - ra / np.pi) * np.cos(angle), np.sin(angle)


def count_spins(posterior: pd.DataFrame) -> Array:
    """The samples in cells of equal probability under the default prior, shape (2, magnitudes, tilts)."""
    edges = SPIN_MAGNITUDE_EDGES, SPIN_TILT_EDGES
    return np.array([np.histogram2d(posterior[f"a_{i}"], posterior[f"tilt_{i}"], edges)[0] for i in (1, 2)])


def plot_spins(posterior: pd.DataFrame) -> Figure:
    """Each spin's magnitude and tilt, as two half disks."""
    panel, counts = Panel(0, 0, 520, 440, Axis(-1.365, 1.365), Axis(-1.155, 1.155), False), count_spins(posterior)
    shades = np.ceil(10 * counts / max(counts.max(), 1)) / 10
    arcs = np.linspace(SPIN_TILT_EDGES[:-1], SPIN_TILT_EDGES[1:], 4).T

    def to_cartesian(side: int, magnitudes: Array | float, tilts: Array) -> Array:
        return np.column_stack([side * (0.02 + magnitudes * np.sin(tilts)), magnitudes * np.cos(tilts)])

    for side, name, side_shades in zip((-1, 1), ("Primary", "Secondary"), shades, strict=True):
        for shade in np.unique(side_shades[side_shades > 0]):
            cells = [
                to_cartesian(side, SPIN_MAGNITUDE_EDGES[i : i + 2].repeat(4), np.append(arcs[j], arcs[j, ::-1]))
                for i, j in np.argwhere(side_shades == shade)
            ]
            panel.draw_region(cells, COLOURS[0], shade - 0.05, 0)
        for magnitude in (0.25, 0.5, 0.75, MAX_SPIN):
            x, y = to_cartesian(side, magnitude, np.linspace(0, np.pi, 41)).T
            panel.draw_line(x, y, "black" if magnitude == MAX_SPIN else DATA_COLOUR)
            if side > 0 and magnitude < MAX_SPIN:
                panel.draw_text(0.02 + magnitude, 0, f"{magnitude:g}")
        for degrees in range(0 if side > 0 else 45, 181 if side > 0 else 180, 45):
            [[x, y]] = to_cartesian(side, 1.08, np.radians([degrees]))
            panel.draw_text(x, y, f"{degrees}°")
        panel.draw_text(1.1 * side, 1.05, name)
    return Figure(520, 440, [panel])


def stack_panels(x: Axis, y_axes: Sequence[Axis]) -> Figure:
    """A column of panels that share `x`."""
    panels, width = [], WIDTH - LEFT_MARGIN - RIGHT_MARGIN
    for row, y in enumerate(y_axes):
        x_axis = x if row == len(y_axes) - 1 else replace(x, label=None)
        panels.append(Panel(LEFT_MARGIN, 4 + row * (_PANEL_HEIGHT + GAP), width, _PANEL_HEIGHT, x_axis, y))
    return Figure(WIDTH, len(panels) * (_PANEL_HEIGHT + GAP) - GAP + BOTTOM_MARGIN + 4, panels)


def build_whitened_axis(detector: str, limit: float) -> Axis:
    return Axis(-1.05 * limit, 1.25 * limit, f"{detector}, whitened")


def plot_reconstructions(reconstructions: Mapping[str, Reconstruction], window: tuple[float, float]) -> Figure:
    series = {name: reconstruction.over_time(window) for name, reconstruction in reconstructions.items()}
    y_axes = [
        build_whitened_axis(name, max(1, *(abs(curves[key]).max() for key in ("data", "signal", "glitch"))))
        for name, curves in series.items()
    ]
    figure = stack_panels(Axis(*window, TIME_LABEL), y_axes)
    for panel, curves in zip(figure.panels, series.values(), strict=True):
        colours = {key: colour for key, colour in zip(("signal", "glitch"), COLOURS, strict=False) if curves[key].any()}
        panel.draw_line(curves["time"], curves["data"], DATA_COLOUR)
        for key, colour in colours.items():
            panel.draw_band(curves["time"], curves[key][0], curves[key][-1], colour)
        panel.draw_legend({"Data": DATA_COLOUR} | {key.title(): colour for key, colour in colours.items()})
    return figure


def plot_q_scans(reconstructions: Mapping[str, Reconstruction], window: tuple[float, float]) -> Figure:
    """For each detector, the data on the left, and on the right the data less the glitches."""
    width, title_height, panels = (WIDTH - LEFT_MARGIN - RIGHT_MARGIN - GAP) / 2, 22, []
    for column, title in enumerate(("Data", "Glitches subtracted")):
        left = LEFT_MARGIN + column * (width + GAP)
        panels.append(Panel(left, 0, width, title_height, Axis(-1, 1), Axis(-1, 1), has_frame=False))
        panels[-1].draw_text(0, 0, title)
        for row, (name, reconstruction) in enumerate(reconstructions.items()):
            scan = reconstruction.q_scan(window, bool(column))
            x = Axis(*window, TIME_LABEL if row == len(reconstructions) - 1 else None)
            y = Axis(scan["frequency"][0], scan["frequency"][-1], None if column else f"{name}, Hz", True)
            panels.append(Panel(left, title_height + row * (_PANEL_HEIGHT + GAP), width, _PANEL_HEIGHT, x, y))
            # The maximum over each pixel's samples keeps a short glitch visible in a long window.
            starts = np.arange(0, len(scan["time"]), max(len(scan["time"]) // _Q_SCAN_WIDTH, 1))
            panels[-1].draw_image(np.maximum.reduceat(scan["energy"], starts, axis=1) / _MAX_Q_SCAN_ENERGY)
    return Figure(WIDTH, title_height + len(reconstructions) * (_PANEL_HEIGHT + GAP) - GAP + BOTTOM_MARGIN, panels)
