"""The errors that users are meant to see. Each message names the cause and the fix."""

import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """A model, data set, setting or run folder cannot be used. The command exits with 2.

    >>> import advfrontier as af
    >>> af.catalogue(how="nativ")
    Traceback (most recent call last):
    advfrontier.errors.InputError: Unknown how 'nativ'. Choose from native, art, absent. Did you mean native?
    """


class ModelError(RuntimeError):
    """The model raised in the middle of a run. Finished units are kept. The command exits with 3.

    The model's own exception is its `__cause__`. Mend that, and the same call with the same `out` resumes.
    """


class OutOfMemoryError(ModelError):
    """The model ran out of memory."""


class TimeUpError(BaseException):
    """The deadline has passed. Like Ctrl-C, this passes through the handlers that guard a user's code."""

    partial: Any = None
    """The record of what an interrupted unit had found, verified."""


class ServerError(TimeUpError):
    """A served model cannot be asked any more. Work stops as at a deadline, and what is done is kept."""


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether this or its cause is a failed allocation, which some libraries report only in the message."""
    if error is None or isinstance(error, InputError):
        return False
    signs = r"(?i)MemoryError|out of memory|(can't|cannot|failed to) allocate|bad.alloc|ResourceExhausted"
    said = re.search(signs, f"{type(error).__name__} {error}")
    return bool(said) or isinstance(error, MemoryError) or ran_out_of_memory(error.__cause__)


def portable(error: BaseException) -> BaseException:
    """What a worker sends back, since pickling drops a cause and may fail on another library's class."""
    if ran_out_of_memory(error):
        return OutOfMemoryError(f"A worker ran out of memory ({describe(error)}).")
    is_ours = type(error).__module__.startswith("advfrontier.")
    return error if is_ours else ModelError(f"A worker raised {describe(error)}.")


def unknown_choice(kind: str, given: object, choices: Iterable[str]) -> InputError:
    names = list(choices)
    nearest = get_close_matches(str(given).lower(), names, n=1)
    suggestion = f" Did you mean {nearest[0]}?" if nearest else ""
    return InputError(f"Unknown {kind} {given!r}. Choose from {', '.join(names)}.{suggestion}")


def describe(error: BaseException) -> str:
    """Someone else's exception in one short line, for quoting in our own message."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__


@contextmanager
def refusing(cause: str, fix: str) -> Iterator[None]:
    """Turn whatever a library raises on a user's file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{cause} ({describe(error)}). {fix}") from error


def needed(module: str, purpose: str, package: str | None = None) -> Any:
    """Imports an optional dependency, or names the command that installs it."""
    with refusing(f"{purpose} needs {module}", f"Install it with `pip install {package or module}`."):
        return importlib.import_module(module)


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (" and others" if len(names) > most else "")
