"""Progress on stderr: a live bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from advfrontier.reporting.table import duration, printable


class Display:
    """Counts work in queries, and shows nothing."""

    def __init__(self) -> None:
        self._total = self._done = 0
        self._label = ""
        self._began = time.monotonic()

    def say(self, message: str) -> None:
        pass

    def begin(self, total: int) -> None:
        self._total, self._done, self._began = total, 0, time.monotonic()

    @contextmanager
    def part(self, label: str, size: int) -> Iterator[None]:
        """A piece of work that counts in full when it ends, even if it needed fewer queries."""
        self._label, end = label, self._done + size
        yield
        self.advance(end - self._done)

    def advance(self, queries: int) -> None:
        self._done += queries


class _Visible(Display):
    def __init__(self, console: Console, bar: Progress | None) -> None:
        super().__init__()
        self._console, self._bar = console, bar
        self._task = bar.add_task("", total=1, left="", visible=False) if bar else None
        self._due = 0.0

    def say(self, message: str) -> None:
        self._console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def begin(self, total: int) -> None:
        super().begin(total)
        self._due = self._began + (0.2 if self._bar else 2)

    def advance(self, queries: int) -> None:
        super().advance(queries)
        now = time.monotonic()
        if now < self._due or not 0 < self._done < self._total:
            return
        share, elapsed = self._done / self._total, now - self._began
        left = f"{duration(elapsed / share - elapsed)} left"
        if self._bar is not None and self._task is not None:
            self._bar.update(self._task, description=self._label, completed=share, left=left, visible=True)
            self._bar.refresh()
            self._due = now + 0.2
        else:
            self.say(f"{share:4.0%}  {self._label}, {left}")
            self._due = now + min(max(5, elapsed / 4), 120)


@contextmanager
def progress_display(visible: bool) -> Iterator[Display]:
    if not visible:
        yield Display()
        return
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _Visible(console, None)
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[left]}"),
    )
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        yield _Visible(console, bar)
