"""Ctrl-C and SIGTERM as one exception, so that a command cleans up and ends without a traceback."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(SystemExit):
    """Ctrl-C or SIGTERM. Its code is the exit status that shells expect, and it ends a whole sweep."""


def stop_on_signals(first: Callable[[], None] = lambda: None) -> dict[signal.Signals, Any]:
    """Returns the handlers that were there. Lightning's own ends on SIGTERM with status 0."""

    def stop(number: int, frame: Any) -> None:
        for other in _STOP_SIGNALS:  # a second signal must not break into the cleanup
            signal.signal(other, lambda *_: None)
        first()
        raise Interrupted(128 + number)

    on_main = threading.current_thread() is threading.main_thread()
    return {number: signal.signal(number, stop) for number in _STOP_SIGNALS if on_main}


@contextmanager
def interruptible() -> Iterator[None]:
    before = stop_on_signals()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
