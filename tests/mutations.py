"""Seeded damage to a file: to its bytes, or to its structure, so that it gets past the parser."""

import contextlib
import gzip
import io
import json
import math
import re
import zipfile

import numpy as np
import safetensors.numpy
import yaml

from advfrontier.runs.store import Record

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 0.5, 10**6, 10**8, 2**63 - 1, 2**64, 10**400, 1e308, 5e-324),
    *(math.nan, math.inf, -math.inf, "", "x", "7", "nan", "inf", "l2", "\ud800", "\0", "../x", "a" * 300),
    *([], [[]], [None], [0], ["x"], {}, {"x": {}}, {"": 0}),
]
ODD_WORDS = [
    *("", "nan", "inf", "-1", "0", "1e999", "1e-999", "9" * 30, "9" * 5000, "1/0", "1,234", "²", "٣", "--1"),
    *(
        '"',
        "'",
        "\0",
        "\r",
        "\n",
        "\t",
        ",",
        ";",
        "# ",
        "%",
        "[",
        "{",
        "*a",
        "&a",
        "!!x",
        "<<",
        "\ufeff",
        "~",
    ),
]
ODD_BYTES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 8]
ODD_TYPES = ["?", "u1", "i8", "u8", "f2", "f8", "c8", "U3", "S3", ">f4", "M8[s]", "V4", "i4,f4"]
_TEXT = (".csv", ".tsv", ".txt", ".jsonl", ".yaml", ".json", ".arff")


def damaged(content, name, rng):
    suffix = "." + name.rpartition(".")[2]
    ways = [_bytes, *[_words] * (suffix in _TEXT), *[_BY_SUFFIX.get(suffix)] * 2]
    return rng.choice([way for way in ways if way])(content, rng)


def forge(path, rng):
    """Change a record, and give it the right checksums, as a file from another run would have."""
    record = Record.read(path)
    if rng.random() < 0.5:
        record.metadata = _tree(record.metadata, rng)
    else:
        record.arrays = _arrays(record.arrays, rng)
    with contextlib.suppress(ValueError, TypeError, safetensors.SafetensorError):  # it cannot be stored
        record.write(path)


def _bytes(content, rng):
    at = rng.randrange(min(len(content), rng.choice([64, 512, len(content)])))
    before, after, span, odd = content[:at], content[at:], rng.randint(1, 16), rng.choice(ODD_BYTES)
    flipped = bytes([after[0] ^ 1 << rng.randrange(8)]) + after[1:]
    tails = [flipped, flipped, flipped, odd + after[len(odd) :], b"", after[span:], after[:span] + after]
    return before + rng.choice(tails)


def _words(content, rng):
    pieces = re.findall(rng.choice([r"[\w.]+|\W", r".*\n|.+"]), content.decode("latin-1"))
    at = rng.randrange(len(pieces))
    odd = rng.choice(ODD_WORDS).encode().decode("latin-1")
    pieces[at] = rng.choice([odd, odd, odd + pieces[at], 2 * pieces[at], rng.choice(pieces)])
    return "".join(pieces).encode("latin-1")


def _tree(root, rng):
    def places(parent):
        for key in parent if isinstance(parent, dict) else range(min(len(parent), 3)):
            yield parent, key
            if isinstance(parent[key], dict | list):
                yield from places(parent[key])

    box = [root]
    parent, key = rng.choice(list(places(box)))
    value, choice = parent[key], rng.random()
    if choice < 0.12 and parent is not box:
        del parent[key]
    elif choice < 0.2 and isinstance(parent, dict):
        parent[rng.choice(["", "x", "l1", f"{key}s"])] = parent.pop(key)
    elif choice < 0.4 and isinstance(value, int | float | list):
        parent[key] = value * 2
    elif choice < 0.8 and isinstance(value, str) and value.startswith("{"):
        parent[key] = _json(value, rng).decode()
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return box[0]


def _json(content, rng):
    return json.dumps(_tree(json.loads(content), rng)).encode()


def _json_lines(content, rng):
    first, end, rest = content.partition(b"\n")
    return _json(first, rng) + end + rest


def _yaml(content, rng):
    return yaml.safe_dump(_tree(yaml.safe_load(content), rng)).encode()


def _array(array, rng):
    spoilt = array.astype(rng.choice([array.dtype, float]))
    with contextlib.suppress(TypeError, ValueError, OverflowError, IndexError):
        spoilt.flat[rng.randrange(max(array.size, 1))] = rng.choice(ODD_VALUES[:19])
    reshaped = [array[:0], array[:1], array[1:], array.T, array[None], array[..., None], array.sum()]
    return np.asarray(rng.choice([spoilt, rng.choice(reshaped), array.astype(rng.choice(ODD_TYPES[:9]))]))


def _arrays(arrays, rng):
    name = rng.choice(sorted(arrays))
    rest = {other: array for other, array in arrays.items() if other != name}
    return rest if rng.random() < 0.15 else rest | {name: _array(arrays[name], rng)}


def _npy(content, rng):
    array, stream = np.load(io.BytesIO(content)), io.BytesIO()
    if rng.random() < 0.6:
        np.save(stream, _array(array, rng))
        return stream.getvalue()
    shape = [rng.choice([size, size, 0, -1, -size, 10**9, 2**70]) for size in array.shape]
    header = {"descr": rng.choice([array.dtype.str, "O", "U0", "(2,)f4", *ODD_TYPES]), "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(stream, header | {"fortran_order": rng.random() < 0.3})
    return stream.getvalue() + array.tobytes()


def _zip(content, rng):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(stream, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), name, rng) if name == chosen else old.read(name))
    return stream.getvalue()


def _gzip(content, rng):
    return gzip.compress(_bytes(gzip.decompress(content), rng))


def _safetensors(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if rng.random() < 0.3:
        with contextlib.suppress(safetensors.SafetensorError, ValueError):  # it cannot be stored
            arrays = _arrays(safetensors.numpy.load(content), rng)
            return safetensors.numpy.save(arrays, header.get("__metadata__"))
    if "__metadata__" in header and rng.random() < 0.7:
        header["__metadata__"] = _tree(header["__metadata__"], rng)
    else:
        header = _tree(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


_BY_SUFFIX = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".yaml": _yaml,
    ".npy": _npy,
    ".npz": _zip,
    ".pt": _zip,
    ".gz": _gzip,
    ".safetensors": _safetensors,
}
