"""Reading text files, and writing a file so that a crash leaves either the old content or the new."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from advfrontier.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another place, "
            "then run the same command again."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Raises `OSError` or `ValueError`, whose text reads on from the file's name."""
    if not path.is_file():  # a pipe would never end
        raise ValueError("it is no file" if path.exists() else "it does not exist")
    if path.stat().st_size > most_bytes:
        raise ValueError(f"it is over the limit of {size_in_words(most_bytes)}")
    return path.read_bytes()


def size_in_words(count: int) -> str:
    shift, unit = next(pair for pair in ((30, "GB"), (20, "MB"), (10, "KB")) if count >> pair[0])
    return f"{count >> shift} {unit}"


def decoded(content: bytes, errors: str = "strict") -> str:
    """Raises `ValueError` unless it is UTF-8, Windows-1252, or UTF-16 with a byte-order mark."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content:
        raise ValueError("it is not text, or is UTF-16 without a byte-order mark")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors)
