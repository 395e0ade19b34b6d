import os
import signal
import sys
import time

import pytest

from chirpsift.signals import SignalInterrupt, raise_on_signals


def test_raise_on_signals_with_caught_interrupt():
    previous_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SignalInterrupt) as caught, raise_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            sys.exit(0)
    assert caught.value.signal == signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) is previous_handler


def test_raise_on_signals_inside_finaliser():
    class Finaliser:
        def __del__(self):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)

    start_time = time.monotonic()
    with pytest.raises(SignalInterrupt), raise_on_signals():
        Finaliser()
        time.sleep(30)
    assert time.monotonic() - start_time < 20
