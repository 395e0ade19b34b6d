"""The report's figures that explain a flag: spectra, residuals, and the prior at a bound."""

from collections.abc import Mapping, Sequence

import numpy as np

from chirpsift.infer.results.reconstruction import Reconstruction
from chirpsift.infer.results.report_plots import (
    BOTTOM_MARGIN,
    LABELS,
    TIME_LABEL,
    WIDTH,
    build_whitened_axis,
    stack_panels,
)
from chirpsift.infer.results.svg import COLOURS, DATA_COLOUR, Axis, Figure, Panel
from chirpsift.simulator.data.conditioning import Segment
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.types import Array

_MAX_PHYSICAL_PSD = 1e-30  # 1/Hz: a larger value marks a frequency that is excluded from the likelihood
_RESIDUAL_LIMIT = 4.5  # standard deviations: one sample in 150,000 of Gaussian noise exceeds it
_MAX_SPECTRUM_DEPTH = 30.0  # of the plotted amplitudes below the assumed minimum: noise-free strain has no floor
_EDGE_PANEL_HEIGHT, _EDGE_PANEL_MARGIN = 180, 20  # pixels


def plot_spectra(segment: Segment) -> Figure:
    """Each detector's periodogram and assumed PSD as amplitudes, averaged in logarithmic frequency bins."""
    frequencies = segment.grid.frequencies.numpy()
    edges = np.geomspace(frequencies[0], frequencies[-1], WIDTH // 2, endpoint=False)
    starts = np.unique(np.searchsorted(frequencies, edges))

    def average_bins(values: Array) -> Array:
        return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))

    amplitudes, y_axes = [], []
    for name in segment.detectors:
        psd, periodogram = segment.psd[name].numpy(), 2 * abs(segment.strain[name].numpy()) ** 2 / segment.duration
        is_used = psd < _MAX_PHYSICAL_PSD
        curves = np.sqrt([average_bins(np.where(is_used, power, np.nan)) for power in (periodogram, psd)])
        curves = curves.clip(min=np.sqrt(psd.min()) / _MAX_SPECTRUM_DEPTH)
        finite = np.append(curves[np.isfinite(curves)], np.sqrt(psd.min()))
        amplitudes.append(curves)
        y_axes.append(Axis(finite.min() / 1.2, 2 * finite.max(), f"{name}, 1/sqrt(Hz)", True))
    figure = stack_panels(Axis(frequencies[0], frequencies[-1], "Frequency (Hz)", True), y_axes)
    colours = {"Data": DATA_COLOUR, "Assumed": COLOURS[0]}
    for panel, curves in zip(figure.panels, amplitudes, strict=True):
        for curve, colour in zip(curves, colours.values(), strict=True):
            panel.draw_line(average_bins(frequencies), curve, colour, 1.3)
        panel.draw_legend(colours)
    return figure


def plot_residuals(reconstructions: Mapping[str, Reconstruction]) -> Figure:
    """The envelope of each whitened residual over the whole segment."""
    envelopes, y_axes = [], []
    for name, reconstruction in reconstructions.items():
        window = POST_TRIGGER_DURATION - reconstruction.grid.bands[0].duration, POST_TRIGGER_DURATION
        times, residual = reconstruction.to_time_domain(reconstruction.residual, window)
        starts = np.arange(0, len(times), max(len(times) // WIDTH, 1))
        envelopes.append((times[starts], np.minimum.reduceat(residual, starts), np.maximum.reduceat(residual, starts)))
        y_axes.append(build_whitened_axis(name, max(abs(residual).max(), 1.1 * _RESIDUAL_LIMIT)))
    figure = stack_panels(Axis(*window, TIME_LABEL), y_axes)
    for panel, envelope in zip(figure.panels, envelopes, strict=True):
        panel.draw_band(*envelope, COLOURS[0])
        for limit in (-_RESIDUAL_LIMIT, _RESIDUAL_LIMIT):
            panel.draw_line(window, [limit, limit], COLOURS[1], is_dashed=True)
    return figure


def plot_prior_edges(samples: Mapping[str, tuple[Array, Array]], edges: Mapping[str, Sequence[float]]) -> Figure:
    """`samples` has each parameter's posterior and prior samples, and `edges` its truncating bounds."""
    panels, width, row_height = [], WIDTH / min(len(samples), 2), _EDGE_PANEL_HEIGHT + BOTTOM_MARGIN + 8
    for index, (name, (posterior, prior)) in enumerate(samples.items()):
        bins = np.histogram_bin_edges(np.append(posterior, edges[name]), 30)
        counts = [np.histogram(values, bins)[0] for values in (posterior, prior)]
        heights, margin = [count / max(count.sum(), 1) for count in counts], bins[1] - bins[0]
        x, y = Axis(bins[0] - margin, bins[-1] + margin, LABELS.get(name, name)), Axis(0, 1.2 * np.max(heights))
        corner = index % 2 * width + _EDGE_PANEL_MARGIN, 1 + index // 2 * row_height
        panel = Panel(*corner, width - 2 * _EDGE_PANEL_MARGIN, _EDGE_PANEL_HEIGHT, x, y)
        panel.draw_histogram(bins, heights[0], COLOURS[0])
        panel.draw_histogram(bins, heights[1], COLOURS[1], is_filled=False)
        for edge in edges[name]:
            panel.draw_line([edge, edge], [0, np.max(heights)], "black", 1.3, is_dashed=True)
        panels.append(panel)
    panels[0].draw_legend({"Posterior": COLOURS[0], "Prior": COLOURS[1]})
    return Figure(WIDTH, (len(samples) + 1) // 2 * row_height, panels)
