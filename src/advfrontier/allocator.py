"""Settings for processes that are ours. The library never makes them in a caller's process."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_YOUNG_SWEEPS_FOR_A_FULL_ONE = 200


def sweep_less() -> None:
    """Python's full collections walk all that torch has imported: a second in all, at start-up and exit."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_SWEEPS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    """Give it back after the search, so that drawing the chart does not add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
