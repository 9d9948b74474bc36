"""A worker's side: it keeps the parcels, stays briefed, and answers one message at a time."""

import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from advfrontier.allocator import keep_freed_memory, sweep_less
from advfrontier.errors import ModelError, OutOfMemoryError, check_time, describe, ran_out_of_memory
from advfrontier.workers.tasks import Files, OnCharge


class Desk:
    def __init__(self) -> None:
        keep_freed_memory()
        sweep_less()
        self._scratch = TemporaryDirectory(prefix="advfrontier-worker-", ignore_cleanup_errors=True)
        self._opened = ExitStack()
        self._subject: object = None

    def answer(self, message: bytes) -> bytes:
        """A message is a method's name and its arguments. The answer is its value, and its error."""
        try:
            method, arguments = pickle.loads(message)
            return pickle.dumps((getattr(self, method)(*arguments), None))
        except (Exception, SystemExit) as error:
            return pickle.dumps((None, _portable(error)))

    def brief(
        self, parcel_name: str, files: Files, opener: Callable[[Path], AbstractContextManager[Any]]
    ) -> None:
        self._opened.close()
        self._subject, folder = None, Path(self._scratch.name, parcel_name)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        self._subject = self._opened.enter_context(opener(folder))

    def perform(self, work: Callable[[Any, OnCharge], Any], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        return work(self._subject, lambda queries: check_time(deadline))

    def clear(self) -> None:
        self._scratch.cleanup()


def _portable(error: BaseException) -> BaseException:
    """Pickling drops an error's cause, and may fail on a stranger's class."""
    if ran_out_of_memory(error):
        return OutOfMemoryError(f"A worker ran out of memory ({describe(error)}).")
    if type(error).__module__.startswith("advfrontier."):
        return error
    return ModelError(f"A worker raised {describe(error)}.")
