"""Turns a request to stop into a KeyboardInterrupt, so that the cleanup code runs. No request is ever lost.

Python discards an exception that is raised inside a finalizer, and a library may catch one. So a request stands until
the command ends, and a timer raises it again whenever no KeyboardInterrupt is being handled.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_REMINDER = signal.SIGALRM
_REMINDER_SECONDS = 0.25
_requests = 0  # The first request stops the command, and each further one cuts its cleanup short.


@contextmanager
def stopping_on_request() -> Iterator[None]:
    """Makes SIGINT and SIGTERM stop the block.

    Only Ctrl-C can interrupt a second time. Supervisors repeat SIGTERM, and that must not interrupt the saving of a
    checkpoint.
    """
    for number in (signal.SIGINT, signal.SIGTERM, _REMINDER):
        signal.signal(number, _note_request)
    show = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else show(lost)
    try:
        yield
    finally:
        if _requests:  # The process is already ending.
            for number in (signal.SIGTERM, _REMINDER):
                signal.signal(number, signal.SIG_IGN)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Runs a command for which a request to stop is the normal end."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(0)


@contextmanager
def requests_held_back() -> Iterator[None]:
    """Delays any request to the end of the block. A fork needs this, because the child forgets signals and timers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        _raise_if_unanswered()
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _note_request(number: int, _frame: FrameType | None) -> None:
    global _requests
    _requests = _interrupts_being_handled() + 1 if number == signal.SIGINT else max(_requests, 1)
    signal.setitimer(signal.ITIMER_REAL, _REMINDER_SECONDS)
    _raise_if_unanswered()


def _raise_if_unanswered() -> None:
    if _interrupts_being_handled() < _requests:
        raise KeyboardInterrupt


def _interrupts_being_handled() -> int:
    """Counts them in the exception that an `except`, `finally` or `with` is now handling, and in what led to it."""
    count, error = 0, sys.exception()
    while error is not None:
        count, error = count + isinstance(error, KeyboardInterrupt), error.__context__
    return count
