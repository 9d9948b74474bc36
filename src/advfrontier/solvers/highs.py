"""SciPy's HiGHS, without the heuristics that cost small programs most of their time."""

import warnings
from functools import cache
from typing import Any

from scipy.optimize import milp

_HEURISTICS = ("rins", "rens", "root_reduced_cost", "feasibility_jump")
_WITHOUT_HEURISTICS = {
    **{f"mip_heuristic_run_{name}": False for name in _HEURISTICS},
    "mip_heuristic_effort": 0.0,
    "mip_pscost_minreliable": 0,
}


def branch_and_bound(costs: Any, options: dict[str, Any], **program: Any) -> Any:
    """Takes and returns what `scipy.optimize.milp` does."""
    with warnings.catch_warnings(action="ignore"):  # that SciPy passes the tuning on unread
        return milp(costs, options=options | _tuning(), **program)


@cache
def _tuning() -> dict[str, object]:
    try:
        with warnings.catch_warnings(action="ignore"):
            milp([1.0], options=dict(_WITHOUT_HEURISTICS))
    except (AttributeError, TypeError):  # this SciPy lacks some of them
        return {}
    return dict(_WITHOUT_HEURISTICS)
