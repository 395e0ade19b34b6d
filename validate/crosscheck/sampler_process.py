"""Process management for a bilby run: its workers, its signal handlers and its checkpoints."""

import collections
import pickletools
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chirpsift.errors import InputError
from chirpsift.parallel import CAN_FORK, ProcessPool
from chirpsift.signals import restore_signal_handlers

_SAMPLERS_WITH_POOL_OPTION = ("dynesty", "bilby_mcmc")


class _PoolAdapter:
    """The part of multiprocessing.Pool that bilby uses. Workers fork at the first `map`, and inherit its likelihood."""

    def __init__(self, pool: ProcessPool, worker_count: int) -> None:
        self._pool, self._processes = pool, worker_count

    def map(self, function: Callable, arguments: Iterable) -> list:
        return self._pool.map((function, argument) for argument in arguments)

    def close(self) -> None:
        """The workers end with `manage_sampler_process`."""

    join = close


@contextmanager
def manage_sampler_process(sampler: str, worker_count: int) -> Iterator[dict[str, Any]]:
    """Yield the pool options of `bilby.run_sampler`. On a signal, bilby checkpoints and KeyboardInterrupt is raised."""
    options: dict[str, Any] = {"npool": worker_count}
    pool: ProcessPool[tuple[Callable, Any], Any] = ProcessPool(lambda job: job[0](job[1]), worker_count)
    with restore_signal_handlers(signal.SIGINT, signal.SIGTERM, signal.SIGALRM), pool:
        if worker_count > 1 and CAN_FORK and sampler in _SAMPLERS_WITH_POOL_OPTION:
            options["pool"] = _PoolAdapter(pool, worker_count)
        try:
            yield options
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGINT:  # bilby's exit status for every signal
                raise KeyboardInterrupt from None
            raise


def check_checkpoints(work_directory: Path) -> None:
    """Raise InputError for a truncated checkpoint, on which bilby fails with an unrelated exception."""
    for path in work_directory.glob("*_resume.pickle"):
        try:
            with path.open("rb") as file:
                collections.deque(pickletools.genops(file), maxlen=0)
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it, and run the command again.") from None
