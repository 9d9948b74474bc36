"""The JSON and YAML files that users keep and edit, with errors that name the line.

YAML is read as text, lists and mappings, so nothing in it can run. Every scalar stays text until a schema
asks for a number: a category `no` is not false, and `1e-3` and `8/255` mean what they say.
"""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from advfrontier.errors import InputError, refusing
from advfrontier.files import decoded, read_bytes, write_atomically

if TYPE_CHECKING:
    import yaml

_MOST_DEPTH = 16
_MOST_FAULTS = 10_000
_MOST_AUDIT_BYTES = 64 << 10
_MOST_KEPT_BYTES = 256 << 10
_CHECKSUM = "checksum"
_PLAIN_TYPES = ("str", "int", "float", "bool", "null", "seq", "map", "set", "python/tuple")
_PLAIN_TAGS = tuple(f"tag:yaml.org,2002:{name}" for name in _PLAIN_TYPES)
_BLANKS = ("", "~", "null", "Null", "NULL")

Key = tuple[str | int, ...]
"""The path from the top of a document to one of its values."""
SchemaT = TypeVar("SchemaT", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)  # for a quick start


class Sealed(Strict):
    """Its file gets a checksum, since one changed digit in it could favour a model."""


@dataclass(frozen=True, eq=False)
class DocumentKind(Generic[SchemaT]):
    """One kind of file: its schema, its limit, and what to tell the user if it cannot be read."""

    noun: str
    schema: type[SchemaT]
    version: int | None
    """The latest that this release reads, or None for someone else's format."""
    most_megabytes: int
    fix: str
    upgrade: Callable[[Any], Any] | None = None
    """Brings a document of an earlier version up to the latest."""
    is_handwritten: bool = False
    """Whether even its JSON may be in any encoding that an editor saves."""
    is_yaml: bool = False
    """Whether it is YAML under any name."""

    def read(self, path: Path) -> SchemaT:
        with self._reading(path):
            content = read_bytes(path, self.most_megabytes << 20)
        is_kept = (
            len(content) <= _MOST_KEPT_BYTES and issubclass(self.schema, Strict) and not self.is_handwritten
        )
        return cast(SchemaT, _kept(self, path, content)) if is_kept else self.parsed(path, content)

    def _reading(self, path: Path) -> AbstractContextManager[None]:
        language = "YAML" if self.is_yaml or _is_yaml(path) else "JSON"
        return refusing(f"The {self.noun} {path} is not readable {language}", self.fix)

    def parsed(self, path: Path, content: bytes) -> SchemaT:
        with self._reading(path):
            if not content.strip():
                raise ValueError("it is empty")
            is_ours = self.version is not None
            if self.is_yaml or _is_yaml(path):
                document = _parse_yaml(decoded(content), path)
            else:
                document = parse_json(decoded(content) if self.is_handwritten else content, finite=is_ours)
        return self.validated(document, path)

    def validated(self, document: Any, path: object) -> SchemaT:
        version = document.get("version") if isinstance(document, dict) else None
        if self.version is not None and isinstance(version, int) and version > self.version:
            raise InputError(f"The {self.noun} {path} has format version {version}. Upgrade advfrontier.")
        if issubclass(self.schema, Sealed):
            document = unsealed(document, path, self.fix)
        invalid = f"The {self.noun} {path} is invalid"
        if self.upgrade:
            with refusing(invalid, self.fix):
                document = self.upgrade(document)
        try:
            return self.schema.model_validate(document)
        except ValidationError as error:
            raise InputError(f"{invalid}: {first_fault(error)}. {self.fix}") from error


@lru_cache(maxsize=8)
def _kept(kind: DocumentKind[Any], path: Path, content: bytes) -> object:
    """A run reads its manifest a dozen times. The same bytes give the same document, which is frozen."""
    return kind.parsed(path, content)


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def parse_json(content: bytes | str, finite: bool = True) -> Any:
    """Refuses a repeated key, and any number that an array could not hold."""
    real = _finite_number if finite else float
    return json.loads(
        content, object_pairs_hook=_without_repeats, parse_int=_integer, parse_float=real, parse_constant=real
    )


def write_document(path: Path, document: BaseModel, indent: int | None = 2, **options: Any) -> None:
    write_atomically(path, document_bytes(document, indent, **options))


def document_bytes(document: BaseModel, indent: int | None = 2, **options: Any) -> bytes:
    text = document.model_dump_json(indent=indent, **options)
    if isinstance(document, Sealed):
        entry = f'"{_CHECKSUM}": "{_checksum(json.loads(text))}"'
        text = text[:-1].rstrip() + (f",\n{' ' * indent}{entry}\n}}" if indent else f",{entry}}}")
    return text.encode() + b"\n"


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
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return document


class Span(NamedTuple):
    """Where a key is written, counted from 1."""

    line: int = 1
    column: int = 1
    end_column: int = 2

    @classmethod
    def of(cls, node: "yaml.Node") -> "Span":
        start, end = node.start_mark, node.end_mark
        last = max(end.column if end.line == start.line else 0, start.column + 1)
        return cls(start.line + 1, start.column + 1, last + 1)


def _parse_yaml(text: str, path: Path, spans: dict[Key, Span] | None = None) -> Any:
    """With `spans`, which gets each key's place, it is an audit's: short, with no tags, and blanks kept."""
    import yaml

    most_values, tags = (1_000_000, _PLAIN_TAGS) if spans is None else (5000, ())
    values = count(1)

    def refusal(node: Any, message: str) -> InputError:
        return _error_at(path, node.start_mark.line + 1, message)

    def check_size(node: Any, number: int, depth: int) -> None:
        if number > most_values:
            raise refusal(node, f"over the limit of {most_values:,} values, with aliases. Use fewer.")
        if depth > _MOST_DEPTH:
            raise refusal(node, f"nested past the limit of {_MOST_DEPTH} levels. Check the brackets.")

    def plain(node: yaml.Node, key: Key, written_at: yaml.Node | None = None) -> Any:
        check_size(node, next(values), len(key))
        if spans is not None and written_at:
            spans[key] = Span.of(written_at)
        if isinstance(node, yaml.ScalarNode):
            return {} if spans is not None and _is_blank(node) else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*key, place), item) for place, item in enumerate(node.value)]
        found, merged = dict[str, Any](), dict[str, Any]()
        for name_node, value in node.value:
            if not isinstance(name := plain(name_node, (*key, "")), str):
                raise refusal(name_node, "a key must be a word. Check indents and colons.")
            if name in found:
                raise refusal(name_node, f"the key {name!r:.60} appears twice. Keep one.")
            content = plain(value, (*key, name), name_node)
            if name != "<<" or name_node.style:
                found[name] = None if spans is None and _is_blank(value) else content
                continue
            for part in reversed(content if isinstance(content, list) else [content]):  # the first prevails
                if not isinstance(part, dict):
                    raise refusal(name_node, "<< takes a mapping, or a list of them. Check the aliases.")
                merged |= part
        return merged | found

    # libyaml is many times faster, but refuses a few forms that people type, such as `{spatial:}`.
    loader = yaml.CBaseLoader if yaml.__with_libyaml__ and len(text) > _MOST_AUDIT_BYTES else yaml.BaseLoader
    # People type a tab after a value, and paste no-break spaces. PyYAML takes them only inside quotes.
    typed = text.removesuffix("\x1a")
    text = typed.replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?<=\S) *\t[ \t]*", lambda gap: gap[0].replace("\t", " "), text)
    parts, end = list[str](), 0
    written = depth = 0
    try:
        # Composing recurses and keeps every node, so the limits are first checked on the events.
        for event in yaml.parse(text, loader):
            if (tag := getattr(event, "tag", None)) not in (None, *tags):
                raise refusal(event, f"the tag {tag!r:.80} is not read. Write plain values.")
            if isinstance(event, yaml.NodeEvent):
                check_size(event, written := written + 1, depth)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.ScalarEvent) and event.style:
                start, stop = _text_of(event, text)
                parts += text[end:start], typed[start:stop]
                end = stop
        text = "".join(parts) + text[end:]
        documents = [(root, value) for root in yaml.compose_all(text, loader) if (value := plain(root, ()))]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _error_at(path, line, "this is not text. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = "Indent with spaces." if "\\t" in cause else "Check indents, quotes and brackets."
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _error_at(path, line, f"this is not YAML ({cause:.200}). {fix}") from error
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise _error_at(path, 1, "an escape or a directive is out of range. Remove it.") from error
    if len(documents) > 1:
        raise refusal(documents[1][0], "a second document begins here. Keep one.")
    return documents[0][1] if documents else {}


def _text_of(event: Any, text: str) -> tuple[int, int]:
    """Where a quoted or block scalar lies, without its anchor, its tag or the line that opens the block."""
    start = text.index(event.style, event.start_mark.index)
    return start if event.style in "'\"" else max(start, text.find("\n", start)), event.end_mark.index


def _is_blank(node: Any) -> bool:
    return node.id == "scalar" and not node.style and node.value in _BLANKS


def _error_at(path: Path, line: int, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}")


@dataclass(frozen=True)
class Tree:
    """An audit's configuration as it was written, with the place of each key."""

    path: Path
    content: bytes
    document: Any
    """A key with no value holds an empty mapping, so that leaving it blank never switches it off."""
    spans: dict[Key, Span]

    def span(self, key: Key) -> Span:
        """Of the key, or of the nearest one above it that the file has."""
        above = (key[:length] for length in range(len(key), 0, -1))
        return next((self.spans[known] for known in above if known in self.spans), Span())

    @contextmanager
    def blaming(self, key: Key) -> Iterator[None]:
        """An `InputError` inside is reported at the key's line."""
        try:
            yield
        except InputError as error:
            raise self.error(key, str(error)) from error

    def error(self, key: Key, message: str) -> InputError:
        if self.document and not self.spans:  # it was given as a mapping, and has no lines
            return InputError(f"{self.path}: {message}")
        return _error_at(self.path, self.span(key).line, message)


def read_tree(path: Path) -> Tree:
    with refusing(f"The configuration {path} cannot be read", "`advfrontier init MODEL DATA` writes one."):
        content = read_bytes(path, _MOST_AUDIT_BYTES)
        text, spans = decoded(content), dict[Key, Span]()
    return Tree(path, content, _parse_yaml(text, path, spans), spans)


def checked(tree: Tree, schema: type[SchemaT], document: Any, at: Key = ()) -> SchemaT:
    """Validates `document`, which the tree holds at that key. An error names the line and the fix."""
    try:
        return schema.model_validate(document, context={"folder": tree.path.parent})
    except ValidationError as error:
        # A misspelt key also makes the right one missing.
        fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        where = f"in {_dotted(at)}, " if at else ""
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
