"""Deadlines, as values of `time.monotonic`, which all processes of a machine share."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

_MIN_TIMEOUT = 1.0  # s: a step that the result needs gets this long even after the deadline
_FIRST_BATCH_SIZE, _BATCH_GROWTH = 2, 12


def is_past(deadline: float) -> bool:
    return time.monotonic() > deadline


def allocate_time(deadline: float, fraction: float) -> float:
    """The deadline of a required step that may use `fraction` of the time that remains before `deadline`."""
    now = time.monotonic()
    return now + max(fraction * (deadline - now), _MIN_TIMEOUT)


def compute_rows_until(compute_rows: Callable[[slice], Tensor], row_count: int, deadline: float) -> Tensor:
    """The leading rows of `compute_rows(slice(0, row_count))` that fit before `deadline`; at least two.

    Batches grow geometrically. The measured cost per row shortens only a batch that would pass the deadline, so
    rounding does not depend on the clock until then.
    """
    start_time, batch_size = time.monotonic(), _FIRST_BATCH_SIZE
    batches = [compute_rows(slice(0, batch_size))]
    while (completed_count := sum(map(len, batches))) < row_count:
        now = time.monotonic()
        max_count = (deadline - now) * completed_count / max(now - start_time, 1e-9)
        batch_size = int(max(min(_BATCH_GROWTH * batch_size, max_count), 0))
        if batch_size == 0:
            break
        batches.append(compute_rows(slice(completed_count, completed_count + batch_size)))
    return torch.cat(batches)
