"""report.html: a result as one self-contained page."""

import numpy as np

from chirpsift.errors import InputError
from chirpsift.infer.diagnostics.prior_edges import find_truncating_bounds, get_column
from chirpsift.infer.results import diagnostic_plots, page, report_plots
from chirpsift.infer.results.glitch_table import COMPONENT_HEADINGS, list_component_rows
from chirpsift.infer.results.intervals import HEADLINE_PARAMETERS, compute_intervals, format_interval
from chirpsift.infer.results.notes import REMEDIES, list_notes
from chirpsift.infer.results.reconstruction import reconstruct_detectors
from chirpsift.infer.results.result_data import ResultData
from chirpsift.infer.results.svg import Figure
from chirpsift.simulator.binary import convert_parameters
from chirpsift.simulator.data.grid import POST_TRIGGER_DURATION
from chirpsift.simulator.glitches import AntiGlitch, get_glitch_model

_RECONSTRUCTION_SAMPLE_COUNTS = {"exact": 41, "fast": 21}  # each needs a waveform at full resolution
_PRIOR_SAMPLE_COUNT = 50_000
_GLITCH_NEUTRAL_CODES = {"prior_edge", "no_signal"}  # the flags under which the glitch probabilities remain valid
_GLITCH_LABELS = {"snr": "SNR", "frequency": "Frequency (Hz)", "time": "From the trigger (ms)"}


def render_report(result: ResultData) -> str:
    posterior, summary, gps = result.posterior, result.summary, result.segment.gps
    reconstructions = reconstruct_detectors(result, _RECONSTRUCTION_SAMPLE_COUNTS[summary["mode"]])
    glitch_detectors = [name for name, evidence in summary["glitch"].items() if evidence["probability"] >= 0.5]
    intervals = {label: summary["parameters"][name] for name, label in HEADLINE_PARAMETERS.items()}
    for name, reconstruction in reconstructions.items():
        snrs = posterior.get(f"{name}_optimal_snr")
        low, median, high = reconstruction.snr["signal"] if snrs is None else snrs.quantile([0.05, 0.5, 0.95])
        intervals[f"Optimal SNR in {name}"] = {"median": median, "low": low, "high": high}
    merger_time = posterior["geocent_time"].median() - gps
    glitch_times = [entry["time"] - gps for entry in summary["glitch_components"] if entry["label"]]
    glitch_times += [
        posterior[f"{name}_glitch_time"].median() - gps
        for name in glitch_detectors
        if posterior[f"{name}_glitch_snr"].any()
    ]
    segment_window = POST_TRIGGER_DURATION - result.segment.duration, POST_TRIGGER_DURATION
    start, end = min([merger_time - 0.2, *glitch_times]), max([merger_time, *glitch_times])
    codes = {flag["code"] for flag in summary["flags"]}
    return page.render_template(
        "chirpsift.infer.results",
        "report.html",
        summary=summary,
        notes=list_notes(summary),
        remedies=REMEDIES,
        has_valid_glitch_odds=codes <= _GLITCH_NEUTRAL_CODES,
        prior_edges=_plot_prior_edges(result) if "prior_edge" in codes else None,
        spectra=diagnostic_plots.plot_spectra(result.segment),
        residuals=diagnostic_plots.plot_residuals(reconstructions),
        parameters={label: format_interval(interval) for label, interval in intervals.items()},
        glitch_intervals={name: _format_glitch_intervals(result, name) for name in glitch_detectors},
        corner=report_plots.plot_corner(posterior),
        sky=report_plots.plot_sky(posterior),
        reconstructions=report_plots.plot_reconstructions(reconstructions, (start - 0.05, end + 0.08)),
        q_scans=report_plots.plot_q_scans(reconstructions, (start - 0.4, end + 0.3)),
        segment_q_scans=report_plots.plot_q_scans(reconstructions, segment_window),
        components=list_component_rows(summary),
        component_headings=COMPONENT_HEADINGS,
        spins=report_plots.plot_spins(posterior),
    )


def _plot_prior_edges(result: ResultData) -> Figure | None:
    """None if no bound truncates the samples, or if the stored prior needs its original file."""
    try:
        prior = result.build_request().joint_prior.binary
    except InputError:
        return None
    bounds = prior.get_bounds(result.segment.gps)
    edges: dict[str, list[float]] = {}
    for name, index in find_truncating_bounds(result.posterior, bounds):
        if (bound := bounds[name][index]) is not None:
            edges.setdefault(name, []).append(bound)
    if not edges:
        return None
    source = convert_parameters(prior.sample(_PRIOR_SAMPLE_COUNT, np.random.default_rng(0)))
    source["geocent_time"] = result.segment.gps + source["time"]
    samples = {name: (get_column(result.posterior, name), source[name].numpy()) for name in edges}
    return diagnostic_plots.plot_prior_edges(samples, edges)


def _format_glitch_intervals(result: ResultData, detector: str) -> dict[str, str]:
    """The interval of each glitch parameter by its label, over the samples that have a glitch in `detector`."""
    prefix = f"{detector}_glitch"
    samples = result.posterior[result.posterior[f"{prefix}_snr"] > 0]
    if samples.empty:  # no component has the analysis's own model
        return {}
    samples = samples.rename(columns=lambda name: name.removeprefix(f"{prefix}_"))
    model = get_glitch_model(result.summary["settings"].get("glitch_model", AntiGlitch.name))
    names = [name for name in model.parameters if name != "phase"]
    intervals = compute_intervals(samples.assign(time=1000 * (samples["time"] - result.segment.gps)), names)
    return {_GLITCH_LABELS.get(name, name.title()): format_interval(interval) for name, interval in intervals.items()}
