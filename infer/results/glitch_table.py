"""The table of fitted glitch components that the terminal and the report show."""

from typing import Any

from chirpsift.simulator.glitches import AntiGlitch

COMPONENT_HEADINGS = ("Detector", "Model", "SNR", "Time (s)", "Shape", "Treatment", "Columns")
_NON_SHAPE_KEYS = ("detector", "label", "near_signal", "model", "snr", "phase", "time")


def list_component_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A row for each marginalised or subtracted component, by detector and by time from the window centre."""
    entries = summary["glitch_components"] or summary["subtracted_glitches"]
    return [
        [
            entry["detector"],
            entry.get("model", AntiGlitch.name),
            f"{entry['snr']:.1f}",
            f"{entry['time'] - summary['window_centre']:+.3f}",
            ", ".join(f"{name} {value:.3g}" for name, value in entry.items() if name not in _NON_SHAPE_KEYS),
            "marginalised" if entry.get("near_signal") else "subtracted",
            entry.get("label") or "",
        ]
        for entry in sorted(entries, key=lambda entry: (entry["detector"], entry["time"]))
    ]
