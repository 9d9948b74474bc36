"""A constant matrix times columns. On a CPU a sparse one takes `sparse.c`, at twice torch's speed."""

import ctypes
import logging
import math
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfrontier.compiling import compiled

_SOURCE, _LANES = Path(__file__).with_name("sparse.c"), 8
_SPARSE_BELOW = 0.3


@dataclass(frozen=True)
class Matrix:
    """In float32. It is dense unless it has `places`: where each row starts, and each value's column."""

    rows: int
    columns: int
    values: Tensor
    places: tuple[Tensor, Tensor] | None = None

    @classmethod
    def both_ways(cls, matrix: Any, device: torch.device) -> tuple["Matrix", "Matrix"]:
        """One of SciPy's, and its transpose."""
        if matrix.nnz > _SPARSE_BELOW * math.prod(matrix.shape):
            dense = torch.from_numpy(matrix.toarray()).to(device)
            return cls(len(dense), len(dense.T), dense), cls(len(dense.T), len(dense), dense.T)
        both = []
        for own in (matrix, matrix.T.tocsr()):
            own.sort_indices()
            starts, places = (
                torch.from_numpy(part).to(device, torch.int32) for part in (own.indptr, own.indices)
            )
            both.append(
                cls(
                    len(starts) - 1,
                    own.shape[1],
                    torch.from_numpy(own.data).to(device, torch.float32),
                    (starts, places),
                )
            )
        return both[0], both[1]

    @cached_property
    def magnitudes(self) -> "Matrix":
        return replace(self, values=self.values.abs())

    @cached_property
    def _in_torch(self) -> Tensor:
        if self.places is None:
            return self.values
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # that they are in beta
            return torch.sparse_csr_tensor(
                *self.places, self.values, (self.rows, self.columns), check_invariants=False
            )

    def times(self, columns: Tensor) -> Tensor:
        return self.add_times(columns, columns.new_zeros(self.rows, columns.shape[1]))

    def add_times(self, columns: Tensor, total: Tensor) -> Tensor:
        """Adds the product to the first rows of `total`. Further rows of `columns` are ignored."""
        columns, total = columns[: self.columns], total[: self.rows]
        if self.places is None or not total.is_cpu or (kernel := _kernel()) is None:
            return torch.addmm(total, self._in_torch, columns, out=total)
        if (lacking := -total.shape[1] % _LANES) or not (total.is_contiguous() and columns.is_contiguous()):
            return total.add_(self.times(F.pad(columns, (0, lacking)).contiguous())[:, : total.shape[1]])
        assert columns.shape == (self.columns, total.shape[1]) and len(total) == self.rows
        assert columns.dtype == total.dtype == torch.float32
        pointers = (part.data_ptr() for part in (*self.places, self.values, columns, total))
        kernel(*pointers, *total.shape, torch.get_num_threads())
        return total


def _kernel() -> Any:
    """None if it is turned off, or cannot be built here."""
    is_off = os.environ.get("ADVFRONTIER_NATIVE_KERNELS") == "0"
    return None if is_off else _built(os.environ.get("CC", "gcc"))


@cache
def _built(compiler: str) -> Any:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        function = compiled(
            _SOURCE, compiler, ["-fopenmp", "-ffp-contract=fast", "-mavx2", "-mfma"]
        ).add_product
    except (OSError, subprocess.SubprocessError) as error:
        logging.getLogger(__name__).info("The sparse kernel cannot be built, so torch's serves: %s", error)
        return None
    function.argtypes, function.restype = [ctypes.c_void_p] * 5 + [ctypes.c_long] * 3, None
    return function
