"""Reading the JSON and YAML files that users keep and edit, with errors that name the line.

YAML read as text, lists and mappings. Nothing in it can run or swell.

Every scalar stays text until a schema asks for a number, so a category `no` is not false.
"""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from advfrontier.errors import InputError, refusing
from advfrontier.files import decoded, read_bytes, write_atomically

MOST_DEPTH = 16
_QUICK_FROM = 64 << 10
_PLAIN_TYPES = ("str", "int", "float", "bool", "null", "seq", "map", "set", "python/tuple")

Key = tuple[str | int, ...]


class Span(NamedTuple):
    """Counted from 1."""

    line: int = 1
    column: int = 1
    end_column: int = 2


@dataclass(frozen=True)
class Dialect:
    most_values: int
    """With every alias counted in full."""
    blanks: tuple[str, ...] = ()
    """The unquoted words that stand for an empty mapping."""
    tags: tuple[str, ...] = ()
    """Those that are passed over. Any other is refused."""


FOR_DOCUMENTS = Dialect(1_000_000, tags=tuple(f"tag:yaml.org,2002:{name}" for name in _PLAIN_TYPES))


def text_of(content: bytes, path: Path) -> str:
    try:
        return decoded(content, errors="replace").removesuffix("\x1a")
    except ValueError as error:
        raise error_at(path, 1, "this is not text. Save the file as UTF-8.") from error


def read_yaml(text: str, path: Path, dialect: Dialect, spans: dict[Key, Span] | None = None) -> Any:
    """`spans` is filled with the place of every key."""
    # YAML allows a tab after a value, but PyYAML does not.
    text = re.sub(r"(?<=\S) *\t[ \t]*", lambda blanks: blanks[0].replace("\t", " "), text)
    # libyaml is many times faster, but refuses a few forms that people type, such as `{spatial:}`.
    parser = yaml.CBaseLoader if yaml.__with_libyaml__ and len(text) > _QUICK_FROM else yaml.BaseLoader
    try:
        return _Reader(path, parser(text), dialect, spans).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(path, line, "this is not text. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        fix = "Indent with spaces." if "\\t" in str(error.problem) else "Check indents, quotes and brackets."
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise error_at(path, line, f"this is not YAML ({error.problem!s:.200}). {fix}") from error
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise error_at(path, 1, "an escape or a directive is out of range. Remove it.") from error


def error_at(path: Path, line: int, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}")


@dataclass
class _Reader:
    path: Path
    events: Any
    dialect: Dialect
    spans: dict[Key, Span] | None
    anchors: dict[str, tuple[Any, int, int]] = field(default_factory=dict)
    """Each one's value, its number of values, and how far it reaches down."""
    values: int = 0

    def document(self) -> Any:
        self.events.get_event()
        found: Any = {}
        while isinstance(start := self.events.get_event(), yaml.DocumentStartEvent):
            if (another := self._value(())[0]) and found:
                raise self._refusal(start, "a second document begins here. Keep one.")
            found = found or another
            self.events.get_event()
        return found

    def _value(self, key: Key) -> tuple[Any, int]:
        """The next value, and how many levels it has."""
        event, before = self.events.get_event(), self.values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._refusal(
                    event, f"*{event.anchor:.60} names no anchor before it. Put it in quotes."
                )
            value, count, depth = self.anchors[event.anchor]
            self._count(event, count, len(key) + depth)
            return value, depth
        if event.tag is not None and event.tag not in self.dialect.tags:
            raise self._refusal(event, f"the tag {event.tag!r:.80} is not read. Write plain values.")
        self._count(event, 1, len(key))
        if isinstance(event, yaml.ScalarEvent):
            value, depth = {} if not event.style and event.value in self.dialect.blanks else event.value, 0
        else:
            value, depth = (self._list if isinstance(event, yaml.SequenceStartEvent) else self._mapping)(key)
            self.events.get_event()
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before, depth
        return value, depth

    def _list(self, key: Key) -> tuple[list[Any], int]:
        items: list[tuple[Any, int]] = []
        while not self.events.check_event(yaml.SequenceEndEvent):
            self._mark((*key, len(items)), self.events.peek_event())
            items.append(self._value((*key, len(items))))
        return [item for item, _ in items], 1 + max((depth for _, depth in items), default=0)

    def _mapping(self, key: Key) -> tuple[dict[str, Any], int]:
        found, deepest = {}, 0
        while not self.events.check_event(yaml.MappingEndEvent):
            event = self.events.peek_event()
            if not isinstance(name := self._value((*key, ""))[0], str):
                raise self._refusal(event, "a key must be a word. Check indents and colons.")
            if name in found:
                raise self._refusal(event, f"the key {name!r:.60} appears twice. Keep one.")
            self._mark((*key, name), event)
            found[name], depth = self._value((*key, name))
            deepest = max(deepest, depth)
        if isinstance(found.get("<<"), dict):
            found = found.pop("<<") | found
        return found, 1 + deepest

    def _mark(self, key: Key, event: Any) -> None:
        if self.spans is None:
            return
        start, end = event.start_mark, event.end_mark
        last = max(end.column if end.line == start.line else 0, start.column + 1)
        self.spans[key] = Span(start.line + 1, start.column + 1, last + 1)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self.values += values
        if self.values > (most := self.dialect.most_values):
            raise self._refusal(event, f"over the limit of {most:,} values, with aliases. Use fewer.")
        if depth > MOST_DEPTH:
            raise self._refusal(event, f"nested past the limit of {MOST_DEPTH} levels. Check the brackets.")

    def _refusal(self, event: Any, message: str) -> InputError:
        return error_at(self.path, event.start_mark.line + 1, message)


_CHECKSUM = "checksum"
_MOST_FAULTS = 10_000

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)  # for a quick start


class Sealed(Strict):
    """Its file gets a checksum, since one changed digit in it could favour a model."""


@dataclass(frozen=True)
class DocumentKind(Generic[SchemaT]):
    noun: str
    schema: type[SchemaT]
    version: int | None
    """The latest that this release reads, or None for someone else's format."""
    most_megabytes: int
    fix: str
    upgrade: Callable[[Any], Any] | None = None
    """Brings a document of an earlier version up to the latest."""

    def read(self, path: Path) -> SchemaT:
        return self.validated(self._parse(path), path)

    def validated(self, document: Any, path: object) -> SchemaT:
        version = document.get("version") if isinstance(document, dict) else None
        if self.version is not None and isinstance(version, int) and version > self.version:
            raise InputError(f"The {self.noun} {path} has format version {version}. Upgrade advfrontier.")
        if issubclass(self.schema, Sealed):
            document = unsealed(document, path, self.fix)
        if self.upgrade:
            with refusing(f"The {self.noun} {path} is invalid", self.fix):
                document = self.upgrade(document)
        try:
            return self.schema.model_validate(document)
        except ValidationError as error:
            raise InputError(
                f"The {self.noun} {path} is invalid: {first_fault(error)}. {self.fix}"
            ) from error

    def _parse(self, path: Path) -> Any:
        if not path.is_file():
            raise InputError(
                f"The {self.noun} {path} {'is no file' if path.exists() else 'does not exist'}. {self.fix}"
            )
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        with refusing(f"The {self.noun} {path} is not readable {'YAML' if is_yaml else 'JSON'}", self.fix):
            content = read_bytes(path, self.most_megabytes << 20)
            if not content.strip():
                raise ValueError("it is empty")
            if is_yaml:
                return read_yaml(text_of(content, path), path, FOR_DOCUMENTS)
            return parse_json(content, finite=self.version is not None)


def parse_json(content: bytes | str, finite: bool = True) -> Any:
    """Refuses a repeated key, and any number that an array could not hold."""
    real = _finite_number if finite else float
    return json.loads(
        content, object_pairs_hook=_without_repeats, parse_int=_integer, parse_float=real, parse_constant=real
    )


def write_document(path: Path, document: BaseModel, indent: int | None = 2, **options: Any) -> None:
    text = document.model_dump_json(indent=indent, **options)
    if isinstance(document, Sealed):
        entry = f'"{_CHECKSUM}": "{_checksum(json.loads(text))}"'
        text = text[:-1].rstrip() + (f",\n{' ' * indent}{entry}\n}}" if indent else f",{entry}}}")
    write_atomically(path, text.encode() + b"\n")


def unsealed(document: Any, path: object, fix: str) -> Any:
    """Without its checksum, which must fit. A file that was edited on purpose has none."""
    if not isinstance(document, dict) or _CHECKSUM not in document:
        return document
    content = {key: value for key, value in document.items() if key != _CHECKSUM}
    if document[_CHECKSUM] != _checksum(content):
        raise InputError(
            f"{path} is damaged: it does not match its checksum. {fix} If you edited it on purpose, remove "
            f"the key `{_CHECKSUM}`."
        )
    return content


def first_fault(error: ValidationError) -> str:
    if error.error_count() > _MOST_FAULTS:  # listing them takes far more memory than the file
        return f"{error.error_count():,} places"
    fault = error.errors()[0]
    place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{place:.200}: {cause}" if place else cause


def _checksum(document: object) -> str:
    """Of the values, so that it outlives another indentation, order of keys or line end."""
    return f"{zlib.crc32(json.dumps(document, sort_keys=True).encode()):08x}"


def _integer(text: str) -> int:
    if not -(2**63) <= (value := int(text)) < 2**63:
        raise ValueError(f"the number {text:.30} is over the limit of 64 bits")
    return value


def _finite_number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return value


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    seen: dict[str, object] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} appears twice")
        seen[key] = value
    return seen


__all__ = ["Key", "Tree", "read_tree"]

MOST_BYTES = 64 << 10
_DIALECT = Dialect(most_values=5000, blanks=("", "~", "null", "Null", "NULL"))


@dataclass(frozen=True)
class Tree:
    path: Path
    content: bytes
    document: Any
    """A key with no value holds an empty mapping, so that leaving it blank never switches it off."""
    spans: dict[Key, Span]

    def span(self, key: Key) -> Span:
        """Of the key, or of the nearest one above it that the file has."""
        above = (key[:length] for length in range(len(key), 0, -1))
        return next((self.spans[known] for known in above if known in self.spans), Span())

    def error(self, key: Key, message: str) -> InputError:
        if self.document and not self.spans:  # it was given as a mapping, and has no lines
            return InputError(f"{self.path}: {message}")
        return error_at(self.path, self.span(key).line, message)


def read_tree(path: Path) -> Tree:
    if not path.is_file():
        cause = "is no file" if path.exists() else "does not exist"
        raise InputError(f"The configuration {path} {cause}. `advfrontier init MODEL DATA` writes one.")
    with refusing(f"The configuration {path} cannot be read", "Check that it is the right file."):
        content = read_bytes(path, MOST_BYTES)
    text, spans = text_of(content, path).replace("\N{NO-BREAK SPACE}", " "), dict[Key, Span]()
    return Tree(path, content, read_yaml(text, path, _DIALECT, spans), spans)


def checked(tree: Tree, schema: type[SchemaT], document: Any, at: Key = ()) -> SchemaT:
    """`document` is what the tree holds at that key."""
    try:
        return schema.model_validate(document, context={"folder": tree.path.parent})
    except ValidationError as error:
        # A misspelt key also makes the right one missing.
        fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        where = f"in {_dotted(at)}, " * bool(at)
        raise tree.error((*at, *fault["loc"]), where + _explained(dict(fault), schema)) from error


def _explained(fault: dict[str, Any], schema: type[BaseModel]) -> str:
    key, given, kind = fault["loc"], fault["input"], fault["type"]
    name = _dotted(key) or "the file"
    if kind == "extra_forbidden":
        return _unknown(key, schema)
    if kind == "missing":
        return f"{name} is missing. Add it."
    if kind == "model_type":
        return f"{name} must hold keys, not {given!r:.60}. Its keys are {', '.join(_beside(key, schema))}."
    if given == {} and kind != "value_error":
        return f"{name} has no value. Give one, or remove the key."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    if kind == "value_error":
        return f"{name}: {message}." if key else f"{message}."
    options = str(fault.get("ctx", {}).get("expected")).split("'")[1::2]
    guess = "".join(f" Did you mean {word}?" for word in get_close_matches(str(given)[:60], options, 1))
    return f"{name} is {given!r:.60}. {message.replace('Input', 'It', 1)}.{guess}"


def _unknown(key: Key, schema: type[BaseModel]) -> str:
    name, valid = str(key[-1])[:60], _beside(key[:-1], schema)
    nearest = get_close_matches(name.lower(), valid, 1, cutoff=0)[0]
    elsewhere = [_dotted(other) for other in _keys(schema) if other[-1] == name]
    return (
        f"unknown key {name!r}{f' in {_dotted(key[:-1])}' if key[:-1] else ''}. The nearest valid key is "
        f"{nearest}{f'; or did you mean {elsewhere[0]}?' if len(elsewhere) == 1 else '.'} The keys here are "
        f"{', '.join(valid)}."
    )


def _beside(parent: Key, schema: type[BaseModel]) -> list[str]:
    return [str(key[-1]) for key in _keys(schema) if key[:-1] == parent]


def _keys(annotation: Any) -> Iterator[Key]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, info in annotation.model_fields.items():
            yield (name,)
            yield from ((name, *below) for below in _keys(info.annotation))
    for argument in get_args(annotation):
        yield from _keys(argument)


def _dotted(key: Key) -> str:
    return ".".join(part[:60] for part in key if isinstance(part, str))
