"""Sentences for the terminal and the report: the settings chosen from the data, and each flag's remedy."""

from typing import Any

REMEDIES = {
    "low_ess": "Raise --max-time, or lower --ess.",
    "heavy_tail": "Raise --max-time or --ess.",
    "halves_disagree": "Raise --max-time, compare two seeds, and run chirpsift crosscheck.",
    "residual": "Find the excess in the residuals and the spectra below. If it is broadband, check the PSD. If it is "
    "a glitch, raise that detector's --fmin above it, or omit that detector.",
    "likelihood_error": "Narrow the prior to where the waveform model is valid, or raise --duration.",
    "prior_edge": "Give a wider --prior, or none: exact mode then chooses the bounds from the data.",
    "no_signal": "Check the trigger time. If it is correct, the intervals below mostly describe the prior.",
    "data_quality": "Omit that detector, or confirm that the vetoed time does not affect the signal.",
    "unlike_training": "Use exact mode.",
}


def list_notes(summary: dict[str, Any]) -> list[str]:
    notes, settings = [], summary["settings"]
    if offset := summary["window_centre"] - settings["gps"]:
        notes.append(f"The time windows are centred on the merger found {offset:+.3f} s from the trigger.")
    if settings["prior"] is None and summary["mode"] == "exact":
        notes.append(
            "Prior bounds chosen from the data: chirp mass {chirp_mass[0]:g} to {chirp_mass[1]:g}, "
            "distance {distance[0]:g} to {distance[1]:g} Mpc.".format(**summary["source_prior"])
        )
    for detector, bands in summary["excluded_bands"].items():
        if bands:
            ranges = ", ".join(f"{low:g} to {high:g} Hz" for low, high in bands)
            notes.append(f"{detector}'s strain was filtered, so {ranges} is excluded from the likelihood.")
    return notes
