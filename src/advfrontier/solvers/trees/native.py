"""Handing a tree ensemble and its samples to `search.c`."""

import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from advfrontier.compiling import compiled
from advfrontier.config.quantities import ORDERS
from advfrontier.models.trees.ensemble import LEAF, Trees
from advfrontier.runs.domain_spec import DomainSpec, Operator, Program, features_in
from advfrontier.solvers.trees.cells import Cells, Floats, Reach

_OPERATORS = (*get_args(Operator), "category")
_NORMS = ("l0", "l1", "l2", "linf")
_GAP, _GAP_WITH_RELATIONS = 1e-6, 5e-4
"""The share within which a distance is proved. Halving real ranges never ends at an exact optimum."""
_EXACT_UNIT = 2.0**-8
"""Multiples of this, such as votes, add up with no rounding."""

IsSuccess = Callable[[NDArray[np.int32], Floats], bool]
"""Is given a cell and a value for each variable."""

_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_double))


@cache
def _library(compiler: str) -> ctypes.CDLL | None:
    try:
        library = compiled(Path(__file__).with_name("search.c"), compiler, ["-ffp-contract=off"])
    except (OSError, subprocess.SubprocessError):
        return None
    library.search.restype = ctypes.c_int64
    return library


def library() -> ctypes.CDLL | None:
    """None if it cannot be built here."""
    return _library(os.environ.get("CC", "cc")) if os.name == "posix" else None


def _structure(**fields: Any) -> Any:
    """A C structure with these fields in this order. It keeps its arrays alive."""
    kinds: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double, np.ndarray: ctypes.c_void_p}
    layout = tuple((name, kinds.get(type(value), type(value))) for name, value in fields.items())
    made = _structure_type(layout)(
        *(v.ctypes.data if isinstance(v, np.ndarray) else v for v in fields.values())
    )
    made.arrays = fields
    return made


@cache
def _structure_type(layout: tuple[tuple[str, Any], ...]) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": layout})


def _whole(values: Any) -> NDArray[np.int32]:
    return np.ascontiguousarray(values, np.int32)


def _real(values: Any) -> Floats:
    return np.ascontiguousarray(values, np.float64)


@dataclass(frozen=True)
class Bracket:
    """A sample's least distance lies from `lower` to `upper`, which is that of the point."""

    lower: float
    upper: float
    cells: NDArray[np.int32]
    values: Floats
    work: int


class TreeSearch:
    """In one norm. Threads may share it."""

    def __init__(self, trees: Trees, cells: Cells, spec: DomainSpec, norm: str) -> None:
        self._power = 2 if norm == "l2" else 1
        self.order = ORDERS[norm]
        is_split, counts = trees.variable != LEAF, np.diff(trees.first_turn)
        ends = [*trees.roots[1:], len(is_split)]
        splits, turns = (np.diff(np.cumsum([0, *one])[[0, *ends]]) for one in (is_split, counts))
        rounding, least_rounding = _rounding(trees)
        has_limits = bool(spec.relations or spec.derived)
        self._model = _structure(
            variables=len(cells.variables),
            trees=len(trees.roots),
            classes=len(trees.base),
            constraints=len(spec.relations) + len(spec.derived),
            norm=_NORMS.index(norm),
            most_leaves=int(splits.max()) + 1,
            most_turns=int(turns.max()),
            most_slots=int(np.minimum(splits, len(cells.variables)).sum()),
            rounds_wholes=int(cells.in_float32),
            rounds_derived=int(not cells.takes_doubles),
            gap=self._power * (_GAP_WITH_RELATIONS if has_limits else _GAP),
            **{
                name: _whole(getattr(trees, name))
                for name in ("roots", "variable", "left", "right", "first_turn")
            },
            turns=_whole(trees.turns + cells.first[trees.variable].repeat(counts)),
            first_cell=cells.first,
            base=_real(trees.base),
            values=_real(trees.values),
            rounding=rounding,
            least_rounding=least_rounding,
            is_whole=cells.is_whole,
            is_derived=cells.is_derived,
            **_constraints(cells, spec),
        )

    def bracket(
        self,
        reach: Reach,
        ways: NDArray[np.int64],
        is_success: IsSuccess,
        work: int,
        lower: float = 0.0,
        focus: float = 0.0,
        always_asks: bool = False,
    ) -> Bracket:
        """Narrows a bracket until it is closed, the focus is outside it, or the work is done.

        The goal is met if, in any one of the `[ways, pairs, 2]`, each pair's first class beats its second.
        Where that is within rounding, or if it `always_asks`, `is_success` decides.
        """
        count, errors = len(reach.own), list[BaseException]()

        def ask(cells: Any, values: Any) -> bool:
            try:
                return bool(errors) or is_success(np.array(cells[:count], np.int32), np.array(values[:count]))
            except BaseException as error:  # which cannot pass through C
                errors.append(error)
                return True

        cells, values = reach.own.copy(), np.full(count, np.nan)
        sample = _structure(
            ways=len(ways),
            pairs=ways.shape[1],
            classes=_whole(ways),
            **{name: np.ascontiguousarray(array) for name, array in vars(reach).items()},
            is_success=_Callback(ask),
            always_asks=int(always_asks),
            most_work=int(work),
            focus=float(focus**self._power),
            lower=float(lower**self._power),
            upper=np.inf,
            cell=cells,
            value=values,
        )
        built = library()
        assert built is not None
        if (done := built.search(ctypes.byref(self._model), ctypes.byref(sample))) < 0:
            raise MemoryError
        if errors:
            raise errors[0]
        return Bracket(
            sample.lower ** (1 / self._power), sample.upper ** (1 / self._power), cells, values, done
        )


def _rounding(trees: Trees) -> tuple[Floats, float]:
    """For each leaf, the most by which adding it can change a margin; and the least of that, for the base."""
    sizes = np.maximum.reduceat(np.abs(trees.values).max(1), trees.roots)
    largest = float(sizes.sum() + np.abs(trees.base).max())
    least = max(float(np.finfo(trees.precision).eps), 1e-9) * max(largest, 1e-30)
    is_exact = ~(trees.values % _EXACT_UNIT).any(1) & (4 * least < _EXACT_UNIT)
    # After one leaf that rounds, all do. In float64, what that one leaf allows covers them all.
    if trees.precision != np.float64 and not (is_exact.all() and not (trees.base % _EXACT_UNIT).any()):
        is_exact = ~trees.values.any(1)
    return np.where(is_exact, 0, least), least


def _constraints(cells: Cells, spec: DomainSpec) -> dict[str, NDArray[Any]]:
    """The derived variables come first, as their values may be needed."""
    programs = [*(one.program for one in spec.derived), *(one.program for one in spec.relations)]
    defines = [*(cells.operand(one.feature)[0] for one in spec.derived), *[-1] * len(spec.relations)]
    inputs: list[list[int]] = []
    for program in programs:
        read = {cells.operand(feature)[0] for feature in features_in(program)}
        inputs.append(sorted({k for v in read for k in (inputs[defines.index(v)] if v in defines else [v])}))
    steps = [step for program in programs for step in _on_cells(program, cells)]
    return {
        "first_operator": _whole(np.cumsum([0, *map(len, programs)])),
        "operators": _whole([_OPERATORS.index(name) for name, _ in steps]),
        "arguments": _real([number for _, number in steps]),
        "first_input": _whole(np.cumsum([0, *map(len, inputs)])),
        "inputs": _whole([variable for own in inputs for variable in own]),
        "defines": _whole(defines),
    }


def _on_cells(program: Program, cells: Cells) -> Iterator[tuple[str, float]]:
    for name, number in program:
        if name != "feature":
            yield name, number
        else:
            variable, cell = cells.operand(int(number))
            yield (name, variable) if cell is None else ("category", cell)
