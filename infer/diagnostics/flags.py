"""Flags, each of which marks a result as unreliable."""

from typing import Literal, NamedTuple

Code = Literal[
    "low_ess",
    "halves_disagree",
    "heavy_tail",
    "residual",
    "prior_edge",
    "no_signal",
    "unlike_training",
    "likelihood_error",
    "data_quality",
]


CONVERGENCE_CODES: tuple[Code, ...] = ("low_ess", "halves_disagree", "heavy_tail", "likelihood_error")
"""The codes of sampling failures."""


class Flag(NamedTuple):
    """A failed check. Codes are stable across versions, and messages are not."""

    code: Code
    message: str
