"""Progress on stderr: a live bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from advfrontier.progress import listening
from advfrontier.reporting.table import duration, printable


class _Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self.is_live = self._console.is_terminal or self._console.is_jupyter
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}")
        self.bar = Progress(
            *columns, console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._task = self.bar.add_task("", total=1, left="", visible=False)
        self._began = self._due = time.monotonic()

    def say(self, message: str) -> None:
        self._console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self._began, self._due = now, now + (0.2 if self.is_live else 2)
        if now < self._due or not 0 < done < total:
            return
        share, elapsed = done / total, now - self._began
        left = f"{duration(elapsed / share - elapsed)} left"
        if self.is_live:
            self.bar.update(self._task, description=label, completed=share, left=left, visible=True)
            self.bar.refresh()
            self._due = now + 0.2
        else:
            self.say(f"{share:4.0%}  {label}, {left}")
            self._due = now + min(max(5, elapsed / 4), 120)


@contextmanager
def progress_display() -> Iterator[None]:
    display = _Display()
    with display.bar if display.is_live else nullcontext(), listening(display.say, display.show):
        yield
