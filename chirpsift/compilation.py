"""Progress reports while numba compiles, which it does in the first run after an installation."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

from chirpsift.progress import Progress

COMPILATION_TASK = "Compiling, in the first run only"
_EXPECTED_SECONDS = 45.0  # of all the kernels together: numba does not know how much work remains
_REPORT_INTERVAL = 0.2  # s


class _CompilationListener(event.Listener):
    def __init__(self, progress: Progress, task: str):
        self.progress, self.last_report = progress, (task, 0.0)
        self.owner, self.depth = (os.getpid(), threading.get_ident()), 0
        self.start_time: float | None = None
        self.report_time = -_REPORT_INTERVAL

    def forward_report(self, task: str, fraction: float) -> None:
        self.last_report = task, fraction
        self.progress(task, fraction)

    def on_start(self, compiler_event: event.Event) -> None:
        if self.owner != (os.getpid(), threading.get_ident()):  # listeners are global, and survive a fork
            return
        now, self.depth = time.monotonic(), self.depth + 1
        self.start_time = self.start_time or now
        if now - self.report_time > _REPORT_INTERVAL or self.depth == 1:
            self.report_time = now
            self.progress(COMPILATION_TASK, min((now - self.start_time) / _EXPECTED_SECONDS, 0.99))

    def on_end(self, compiler_event: event.Event) -> None:
        if self.owner == (os.getpid(), threading.get_ident()):
            self.depth -= 1
            if self.depth == 0 and compiler_event.kind == "numba:compile":
                self.progress(*self.last_report)


@contextmanager
def report_compilation(progress: Progress, task: str) -> Iterator[Progress]:
    """Yield a callback that forwards to `progress`. After a compilation its last report, or `task`, is repeated."""
    listener = _CompilationListener(progress, task)
    with event.install_listener("numba:compile", listener), event.install_listener("numba:run_pass", listener):
        yield listener.forward_report
