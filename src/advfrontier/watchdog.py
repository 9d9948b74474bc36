"""Making a time limit hold when the user's code does not return.

Work checks its deadline between queries, and then has some seconds to verify and store what it has found.
After those it is interrupted, as Ctrl-C would. Native code may ignore that, and only the end of the process
stops it, which the command sees to.
"""

import ctypes
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

from advfrontier.errors import ModelError, ServerError, TimeUpError
from advfrontier.progress import Deadline

GRACE_SECONDS = 8.0
_GRACE_SHARE, _MOST_GRACE_SECONDS = 0.05, 300
"""A long limit suggests a slow model, whose points take longer to verify."""
_SECONDS_BETWEEN_INTERRUPTS = 2.0
_INTERRUPTS = 3
"""Before the last resort."""

LastResort = Callable[[float], AbstractContextManager[None]]
"""Ends the process if its block has not ended within so many seconds."""

_last_resort: ContextVar[LastResort | None] = ContextVar("last_resort", default=None)
_is_enforced = ContextVar("is_enforced", default=False)


@contextmanager
def with_last_resort(last_resort: LastResort) -> Iterator[None]:
    token = _last_resort.set(last_resort)
    try:
        yield
    finally:
        _last_resort.reset(token)


@contextmanager
def enforced(deadline: Deadline, share: float = 1) -> Iterator[None]:
    """`TimeUpError` is raised in a block that outlasts the deadline by this share of the usual grace."""
    if math.isinf(left := deadline.seconds_left) or _is_enforced.get():
        yield
        return
    grace = share * min(max(GRACE_SECONDS, _GRACE_SHARE * left), _MOST_GRACE_SECONDS)
    seconds, ended = (
        min(max(left + grace, _SECONDS_BETWEEN_INTERRUPTS), threading.TIMEOUT_MAX / 2),
        threading.Event(),
    )
    with ExitStack() as stack:
        stack.callback(_is_enforced.reset, _is_enforced.set(True))
        if last_resort := _last_resort.get():
            stack.enter_context(last_resort(seconds + _INTERRUPTS * _SECONDS_BETWEEN_INTERRUPTS))
        interrupt = stack.enter_context(_interrupter(ended))

        def watch(wait: float) -> None:
            while not ended.wait(wait):
                interrupt()
                wait = _SECONDS_BETWEEN_INTERRUPTS

        (watcher := threading.Thread(target=watch, args=[seconds], daemon=True)).start()
        stack.callback(watcher.join)
        stack.callback(ended.set)
        yield


@contextmanager
def _interrupter(ended: threading.Event) -> Iterator[Callable[[], object]]:
    """For this thread. A signal also ends a sleep or a wait, but only the main thread can take one."""
    thread = threading.get_ident()
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        error = ctypes.py_object(TimeUpError)
        yield lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)
        return

    def give_up(*_: object) -> None:
        if not ended.is_set():
            raise TimeUpError

    before = signal.signal(signal.SIGVTALRM, give_up)  # programs and test runners often use SIGALRM
    try:
        yield lambda: signal.pthread_kill(thread, signal.SIGVTALRM)
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if before is None else before)


@contextmanager
def in_time_to_begin() -> Iterator[None]:
    """For work that has no result to give if its time runs out, or its server fails."""
    try:
        yield
    except ServerError as error:
        raise ModelError(str(error)) from None
    except TimeUpError as error:
        raise ModelError(
            "The time limit passed while the model was being loaded and checked, so it hangs or needs longer."
        ) from error
