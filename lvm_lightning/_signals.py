"""Ctrl-C and SIGTERM become one exception, so that a command cleans up and ends without a traceback."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_AFTER = 0.5  # seconds
_repeats: list[threading.Timer] = []


class Interrupted(SystemExit):
    """Ctrl-C or SIGTERM arrived. The code is the exit status that shells expect, and it ends a whole sweep."""


def _is_from_a_signal(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, Interrupted) or _is_from_a_signal(error.__context__))


def stop_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """Raise `Interrupted` on either signal, after calling `first`."""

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

    if threading.current_thread() is not threading.main_thread():
        return
    signal.signal(signal.SIGINT, stop)
    if "SUBMITIT_EXECUTOR" not in os.environ:
        signal.signal(signal.SIGTERM, stop)
    elif signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        # Slurm sends it before it preempts a job. submitit lets it pass and requeues, so our own processes wait too.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def hold_ctrl_c() -> None:
    """Block Ctrl-C until `release_ctrl_c`, in this thread and in the processes that it starts."""
    if sys.platform != "win32":
        resource_tracker.ensure_running()  # its start would release the signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def release_ctrl_c() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


@contextmanager
def handlers_restored() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[None]:
    with handlers_restored():
        stop_on_signals()
        try:
            yield
        finally:
            while _repeats:
                _repeats.pop().cancel()
