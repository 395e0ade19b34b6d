"""Allocator and garbage collector settings for the commands."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the parameter numbers in malloc.h


def configure_allocator() -> None:
    """Make glibc reuse large freed blocks. Returning each to the kernel doubles the time of a simulation."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For imports. What they create is never freed, so later collections skip it too."""
    was_enabled, module_count = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
        if was_enabled:
            gc.enable()
