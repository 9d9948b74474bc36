"""`kernels.c`, built for this processor."""

import ctypes
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from advfrontier.compiling import compiled

WINOGRAD_POINTS = (0.625, 1.5)
"""Exact in binary. With 1 and 2, as is usual, rounding errors are several times larger."""
_SOURCE = Path(__file__).with_name("kernels.c")
_INSTRUCTION_SETS = {
    "AVX512": (16, 8, ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma")),
    "AVX2": (8, 6, ("-mavx2", "-mfma")),
}
"""Floats in a register, rows of a product's tile, and the compiler's flags."""


@dataclass(frozen=True)
class Kernels:
    run: Any
    lanes: int
    pixels: int


def kernels() -> Kernels | None:
    """None if they are turned off, or cannot be built here."""
    if os.environ.get("ADVFRONTIER_NATIVE_KERNELS") == "0" or sys.platform != "linux":
        return None
    return _built(torch.backends.cpu.get_cpu_capability(), os.environ.get("CC", "gcc"))


@cache
def _built(instruction_set: str, compiler: str) -> Kernels | None:
    if instruction_set not in _INSTRUCTION_SETS:
        return None
    lanes, pixels, instructions = _INSTRUCTION_SETS[instruction_set]
    a, b = WINOGRAD_POINTS
    # GCC's OpenMP runtime is the one that torch has loaded, so the two share their threads.
    flags = ["-fopenmp", "-ffp-contract=fast", *instructions]
    flags += [f"-DLANES={lanes}", f"-DPIXELS={pixels}", f"-DA={a}f", f"-DB={b}f"]
    try:
        run = compiled(_SOURCE, compiler, flags).run
    except (OSError, subprocess.SubprocessError) as error:
        logging.getLogger(__name__).info("The native kernels cannot be built, so torch's serve: %s", error)
        return None
    run.argtypes, run.restype = [ctypes.c_void_p] * 7 + [ctypes.c_long] * 4, None
    return Kernels(run, lanes, pixels)
