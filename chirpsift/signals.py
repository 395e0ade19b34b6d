"""Termination signals as exceptions, so that a command releases its locks, workers and partial files."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_DELAY = 0.05  # s


class SignalInterrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


@contextmanager
def restore_signal_handlers(*numbers: int) -> Iterator[None]:
    """Restore the handlers of the signals `numbers` when the block exits."""
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Raise SignalInterrupt on SIGINT, SIGTERM or SIGHUP, even if the block catches or converts it.

    A signal that is ignored on entry, as under nohup, stays ignored.
    """
    received: list[int] = []
    previous_hook = sys.unraisablehook

    def handle_signal(number: int, frame: object) -> None:
        received.append(number)
        raise SignalInterrupt(number)

    def handle_unraisable(event: Any) -> None:
        """Python discards an exception in a finaliser or a C callback, so the signal is sent again."""
        if isinstance(event.exc_value, SignalInterrupt):
            timer = threading.Timer(_RETRY_DELAY, os.kill, (os.getpid(), event.exc_value.signal))
            timer.daemon = True
            timer.start()
        else:
            previous_hook(event)

    with restore_signal_handlers(*_TERMINATION_SIGNALS):
        for number in _TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handle_signal)
        sys.unraisablehook = handle_unraisable
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            if received:
                raise SignalInterrupt(received[0])
