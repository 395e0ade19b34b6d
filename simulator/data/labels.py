"""The detector that a series' name or a channel states."""

import re
from typing import Any

from chirpsift.errors import InputError


def parse_detector(label: str) -> str | None:
    """The detector that a label such as H1:GWOSC-4KHZ_R1_STRAIN begins with, if any."""
    match = re.match(r"[A-Z]\d(?=$|[:_/ -])", label)
    return match[0] if match else None


def get_series_detector(series: Any) -> str | None:
    """The detector in a gwpy series' channel or name. A pycbc series has neither."""
    return parse_detector(str(getattr(series, "channel", ""))) or parse_detector(str(getattr(series, "name", "")))


def check_detector_label(stated: str | None, expected: str, origin: str) -> None:
    if stated not in (None, expected):
        raise InputError(
            f"{origin} is labelled {stated} but was given as {expected}'s. "
            "Check which detector each input belongs to, or correct its name and channel."
        )
