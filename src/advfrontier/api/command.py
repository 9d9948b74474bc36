"""What the commands' functions share: their keywords, their folders, and the `Report` that most return."""

import inspect
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from advfrontier.config.problem import Options
from advfrontier.config.quantities import listed
from advfrontier.config.settings import File, GroupT, SettingGroup, settings_of
from advfrontier.errors import InputError
from advfrontier.reporting.run_tables import notebook_html
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.findings import Finding, inconclusive, messages
from advfrontier.runs.folder import RunFolder

if TYPE_CHECKING:
    from advfrontier.engine.preparation import Request

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(repr=False)
class Report:
    """What a command would print. A notebook shows its tables."""

    tables: Sequence[Table]
    """Each has `columns` and `rows`, and `as_csv()`, `as_markdown()` and `as_latex()`."""
    _document: Any
    findings: Sequence[Finding] = ()
    """The warnings, and whatever makes it inconclusive."""
    verdict: str | None = None
    """"trusted" or "inconclusive", where it rests on an evaluation."""

    def to_dict(self) -> Any:
        """What the command prints with `--json`."""
        return json.loads(json.dumps(self._document))

    def __repr__(self) -> str:
        return "\n".join([*map(Table.as_markdown, self.tables), *map(printable, messages(self.findings))])

    def _repr_html_(self) -> str:
        return notebook_html(self.tables, self.findings, self.verdict)


def command(config: Callable[P, GroupT]) -> Callable[[Callable[[GroupT], T]], Callable[P, T]]:
    """Makes a function of a group of settings take those settings as its arguments.

    Type checkers learn them from the `ParamSpec`, and `help` and Sphinx from the signature and the docstring.
    """
    group: Any = config
    declared, kinds = settings_of(group).values(), inspect.Parameter
    parameters = [
        inspect.Parameter(
            one.name,
            kinds.POSITIONAL_OR_KEYWORD if one.is_positional else kinds.KEYWORD_ONLY,
            default=one.default,
            annotation=one.kind,
        )
        for one in declared
    ]

    def decorate(body: Callable[[GroupT], T]) -> Callable[P, T]:
        signature = inspect.signature(body).replace(parameters=parameters)

        @wraps(body)
        def function(*arguments: P.args, **keywords: P.kwargs) -> T:
            from advfrontier.reporting.progress import progress_display

            given = group.of(dict(**signature.bind_partial(*arguments).arguments, **keywords))
            with progress_display(getattr(given, "progress", False)):
                found = body(given)
            for message in messages(inconclusive(getattr(found, "findings", ()))):
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return found

        helps = "".join(f"\n    {one.name}: {one.help}" for one in declared)
        function.__doc__ = f"{inspect.getdoc(body)}\n\nArgs:{helps}\n"
        function.__annotations__ = {one.name: one.kind for one in declared}
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


def path_of(given: File) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A {type(given).__name__} is no path. Give a file, a folder or a result.")
    return Path(given).expanduser()


def optional_path(given: File | None) -> Path | None:
    return None if given is None else path_of(given)


def paths_of(given: File | Sequence[File]) -> list[Path]:
    return [path_of(one) for one in listed(given)]


def is_run_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.exists(path_of(given) / "manifest.json")  # noqa: PTH110


def folder_for(out: File | None) -> tuple[RunFolder, object]:
    """The folder and its owner. Without `out` it is temporary, and lasts for as long as the owner is held.

    Its path is absolute, so that a result outlives a change of the working directory.
    """
    if out is not None:
        return RunFolder(path_of(out).absolute()), out
    scratch = TemporaryDirectory(prefix="advfrontier-")
    return RunFolder(Path(scratch.name)), scratch


@contextmanager
def requesting(given: SettingGroup, **changes: Any) -> Iterator["Request"]:
    """The engine's request for these settings. Inside, its workers are running."""
    from advfrontier.engine.executor import make_executor
    from advfrontier.engine.preparation import Request

    with make_executor(getattr(given, "workers", None), getattr(given, "ray", None)) as executor:
        yield given.part(Request, options=given.part(Options), executor=executor, **changes)
