"""Ctrl-C and SIGTERM as one exception, so that a command cleans up and ends without a traceback."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_AFTER = 0.5  # seconds
_repeats: list[threading.Timer] = []


class Interrupted(SystemExit):
    """Ctrl-C or SIGTERM. Its code is the exit status that shells expect, and it ends a whole sweep."""


def _is_from_a_signal(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, Interrupted) or _is_from_a_signal(error.__context__))


def stop_on_signals(first: Callable[[], None] = lambda: None) -> dict[signal.Signals, Any]:
    """Returns the handlers that were there. Lightning's own ends on SIGTERM with status 0."""

    def stop(number: int, frame: Any) -> None:
        # A second signal must not break into the cleanup, nor into the end of a spawned process.
        if _is_from_a_signal(sys.exc_info()[1]) or not threading.main_thread().is_alive():
            return
        try:
            raise Interrupted(128 + number)
        finally:
            first()
            # Python drops an exception that is raised inside a finalizer, as do some libraries.
            _repeats.append(repeat := threading.Timer(_REPEAT_AFTER, signal.raise_signal, [number]))
            repeat.daemon = True
            repeat.start()

    on_main = threading.current_thread() is threading.main_thread()
    return {number: signal.signal(number, stop) for number in _STOP_SIGNALS if on_main}


@contextmanager
def interruptible() -> Iterator[None]:
    before = stop_on_signals()
    try:
        yield
    finally:
        while _repeats:
            _repeats.pop().cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
