"""The callback through which long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the description of the current task, and its completed fraction from 0 to 1."""


def ignore_progress(task: str, fraction: float) -> None:
    pass
