"""Draws the README's picture: the demo's event, reconstructed, and its exact and fast posteriors."""

from pathlib import Path

from matplotlib.figure import Figure

import chirpsift
from chirpsift.infer.demo import demo_event
from chirpsift.infer.results import plots

event, model, window = demo_event(), chirpsift.load(), (-0.16, 0.05)
exact, fast = (model.infer(event.strain, event.gps, event.psd, fast=fast, seed=0) for fast in (False, True))
figure = Figure(figsize=(9, 2.7), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=(1.6, 1))

series = exact.reconstruct()["L1"].over_time(window)
left.plot(series["time"], series["data"], color="#c3c9d1", linewidth=0.8, label="Data", zorder=0)
for part, colour in zip(("signal", "glitch"), plots.COLOURS, strict=False):
    left.fill_between(series["time"], *series[part][::2], color=colour, label=part.title())
left.set(xlim=window, xlabel="Seconds from the merger", ylabel="L1, whitened")
left.locator_params(nbins=5)
left.legend(loc="upper left", frameon=False)

for result, colour in zip((exact, fast), plots.COLOURS, strict=False):
    plots.plot_credible_regions(
        right, result.posterior["chirp_mass"], result.posterior["chi_eff"], colour, result is exact
    )
right.plot(event.truth["chirp_mass"], event.truth["chi_eff"], "k+", markersize=9)
right.set(xlabel=plots.LABELS["chirp_mass"], ylabel=plots.LABELS["chi_eff"])
plots.add_legend(right, ["Exact", "Fast"])
right.get_legend().set_loc("upper left")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
