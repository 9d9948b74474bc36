"""Text that changes when a user's attack does, so that an old result cannot pass for a new one."""

import inspect
from collections.abc import Mapping
from functools import partial
from numbers import Number

_DEEPEST = 5


def fingerprint(value: object, depth: int = 0) -> str:
    """Of a function's source, and of the settings and the same module's functions that it refers to."""
    if value is None or isinstance(value, Number | str):
        return repr(value)
    if depth == _DEEPEST or inspect.ismodule(value):
        return ""
    return f"{type(value).__name__}({', '.join(fingerprint(part, depth + 1) for part in _parts(value))})"


def _parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        known = inspect.getclosurevars(value)
        own = [
            other
            for _, other in sorted(known.globals.items())
            if getattr(other, "__module__", value.__module__) == value.__module__
        ]
        return [_source(value), value.__defaults__, value.__kwdefaults__, *known.nonlocals.values(), *own]
    if inspect.isclass(value):
        return [_source(value)]
    settings = {name: part for name, part in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    return [type(value) if callable(value) else None, settings]


def _source(value: object) -> str:
    try:
        return inspect.getsource(value)  # type: ignore[arg-type]
    except (OSError, TypeError):
        code = getattr(value, "__code__", None)
        return f"{code.co_code.hex()} {[c for c in code.co_consts if not inspect.iscode(c)]}" if code else ""
