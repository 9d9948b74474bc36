"""Building our C code with the system's compiler, once for each user."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_MOST_SECONDS = 60


def compiled(source: Path, compiler: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Raises `OSError` or `SubprocessError` if it cannot be built. Its headers are those beside it."""
    command = [*compiler.split(), "-O2", "-shared", "-fPIC", *flags]
    code = b"".join(map(Path.read_bytes, [source, *sorted(source.parent.glob("*.h"))]))
    key = hashlib.sha256(repr((command, platform.libc_ver())).encode() + code)
    name, folder = f"{source.stem}-{key.hexdigest()[:16]}.so", _private_cache()
    if folder is not None:
        with suppress(OSError):
            return ctypes.CDLL(str(folder / name))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, name)
        subprocess.run(
            [*command, source, "-o", path, "-lm"], check=True, capture_output=True, timeout=_MOST_SECONDS
        )
        return ctypes.CDLL(str(path if folder is None else path.replace(folder / name)))


def _private_cache() -> Path | None:
    """Code is loaded from it, so it must be a folder in which only this user can write."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "advfrontier", "kernels")
        if not folder.is_absolute():
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_private and os.access(folder, os.W_OK) else None
