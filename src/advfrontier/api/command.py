"""What the commands' functions share: their keywords, their folders, and the `Report` that most return."""

import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from advfrontier.allocator import long_lived
from advfrontier.config.problem import Options
from advfrontier.config.quantities import listed
from advfrontier.config.settings import File, GroupT, Setting, SettingGroup, path_of, settings_of
from advfrontier.errors import InputError
from advfrontier.reporting.run_tables import notebook_html
from advfrontier.reporting.table import Table, printable
from advfrontier.runs.findings import Finding, inconclusive, messages
from advfrontier.runs.folder import RunFolder
from advfrontier.watchdog import in_time_to_begin

if TYPE_CHECKING:
    from advfrontier.engine.preparation import Request

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(repr=False)
class Report:
    """What a command would print. A notebook shows its tables, and `print` gives them as Markdown.

    >>> import advfrontier as af
    >>> report = af.catalogue("deepfool")
    >>> report.tables[0].as_csv().splitlines()[0], report.to_dict()["format"]
    ('name,how,use,note', 'advfrontier-catalogue')
    """

    tables: Sequence[Table]
    """Each has `columns` and `rows`, and `as_csv()`, `as_markdown()` and `as_latex()`."""
    _document: Any
    findings: Sequence[Finding] = ()
    """The warnings, and whatever makes it inconclusive."""
    verdict: str | None = None
    """"trusted" or "inconclusive", where it rests on an evaluation."""

    def to_dict(self) -> Any:
        """What the command prints with `--json`."""
        return json.loads(json.dumps(self._document, default=dict))

    def __repr__(self) -> str:
        return "\n".join([*map(Table.as_markdown, self.tables), *map(printable, messages(self.findings))])

    def _repr_html_(self) -> str:
        return notebook_html(self.tables, self.findings, self.verdict)


def _check_labels_are_in_the_data(given: dict[str, Any]) -> None:
    """The norms are the third argument, which in other libraries is the labels."""
    data, norms = given.get("data"), given.get("norms")
    is_inputs = hasattr(data, "shape") or isinstance(data, list)
    if is_inputs and len(parts := listed(norms)) > 1 and not re.fullmatch(r"(?i)l(\d|inf)", str(parts[0])):
        raise InputError(
            "The third argument is the norms, not the labels. Give the data as one pair: (x, y)."
        )


def command(config: Callable[P, GroupT]) -> Callable[[Callable[[GroupT], T]], Callable[P, T]]:
    """Makes a function of a group of settings take those settings as its arguments.

    Type checkers learn them from the `ParamSpec`, and `help` and Sphinx from the signature and the docstring.
    """
    group: Any = config
    declared = settings_of(group).values()

    def decorate(body: Callable[[GroupT], T]) -> Callable[P, T]:
        signature = inspect.signature(body).replace(parameters=list(map(_parameter, declared)))

        @wraps(body)
        def function(*arguments: P.args, **keywords: P.kwargs) -> T:
            from advfrontier.reporting.progress import progress_display

            _check_labels_are_in_the_data(dict(zip(signature.parameters, arguments, strict=False)))
            given = group.of(dict(**signature.bind_partial(*arguments).arguments, **keywords))
            with progress_display() if getattr(given, "progress", False) else nullcontext():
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


def _parameter(setting: Setting) -> Parameter:
    kind = Parameter.POSITIONAL_OR_KEYWORD if setting.is_positional else Parameter.KEYWORD_ONLY
    return Parameter(setting.name, kind, default=setting.default, annotation=setting.kind)


def is_run_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.exists(path_of(given) / "manifest.json")  # noqa: PTH110


def folder_for(out: File | None) -> RunFolder:
    """Without `out` it is temporary. Its path is absolute, so that it outlives a change of directory."""
    return RunFolder.temporary() if out is None else RunFolder(path_of(out).absolute(), keeps_alive=out)


@contextmanager
def requesting(given: SettingGroup, **changes: Any) -> Iterator["Request"]:
    """The engine's request for these settings. Inside, its workers are running."""
    with long_lived():
        from advfrontier.engine.executor import make_executor
        from advfrontier.engine.preparation import Request

    workers, ray = getattr(given, "workers", None), getattr(given, "ray", None)
    with in_time_to_begin(), make_executor(workers, ray) as executor:
        yield given.part(Request, options=given.part(Options), executor=executor, **changes)
