"""Threads for one analysis.

OpenMP's threads spin at a barrier after every operator, so one that shares its core with another process stalls the
rest. An analysis therefore runs torch and BLAS on one thread, and divides its long kernels among threads that sleep.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from chirpsift.parallel import count_available_cores

_MAX_THREAD_COUNT = 8  # the serial part of an analysis dominates beyond this
_thread_limit: ContextVar[int] = ContextVar("thread_limit", default=0)
os.register_at_fork(after_in_child=lambda: _thread_limit.set(0))  # a worker has its own limit


def count_threads(task_count: int = sys.maxsize) -> int:
    """The threads for `task_count` tasks. OMP_NUM_THREADS and torch.set_num_threads limit them, as in a worker."""
    limit = _thread_limit.get() or torch.get_num_threads()
    return max(min(task_count, limit, count_available_cores(), _MAX_THREAD_COUNT), 1)


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Run torch and BLAS on one thread. `count_threads` keeps its value."""
    torch_thread_count, token = torch.get_num_threads(), _thread_limit.set(count_threads())
    try:
        with _get_controller().limit(limits=1, user_api="blas"):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(torch_thread_count)
        _thread_limit.reset(token)


def run_on_threads(function: Callable[[], object], thread_count: int) -> None:
    """Call `function` on this thread, and on up to `thread_count` - 1 others that start before that call returns."""
    futures = [_get_executor(os.getpid()).submit(function) for _ in range(thread_count - 1)]
    function()
    for future in futures:
        if not future.cancel():
            future.result()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _get_executor(pid: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREAD_COUNT - 1, "chirpsift")
