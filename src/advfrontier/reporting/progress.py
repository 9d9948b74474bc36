"""Progress on stderr: a live bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from advfrontier.progress import listening
from advfrontier.reporting.table import duration, printable


class _Display:
    def __init__(self, console: Console, bar: Progress | None) -> None:
        self._console, self._bar = console, bar
        self._task = bar.add_task("", total=1, left="", visible=False) if bar else None
        self._began = self._due = time.monotonic()

    def say(self, message: str) -> None:
        self._console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self._began, self._due = now, now + (0.2 if self._bar else 2)
        if now < self._due or not 0 < done < total:
            return
        share, elapsed = done / total, now - self._began
        left = f"{duration(elapsed / share - elapsed)} left"
        if self._bar is not None and self._task is not None:
            self._bar.update(self._task, description=label, completed=share, left=left, visible=True)
            self._bar.refresh()
            self._due = now + 0.2
        else:
            self.say(f"{share:4.0%}  {label}, {left}")
            self._due = now + min(max(5, elapsed / 4), 120)


@contextmanager
def progress_display(visible: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if visible:
            console = Console(stderr=True)
            is_live = console.is_terminal or console.is_jupyter
            display = _Display(console, stack.enter_context(_bar(console)) if is_live else None)
            stack.enter_context(listening(display.say, display.show))
        yield


def _bar(console: Console) -> Progress:
    label, left = TextColumn("{task.description}"), TextColumn("{task.fields[left]}")
    columns = (label, BarColumn(), TaskProgressColumn(), left)
    return Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
