"""The exact search on made-up trees, against the enumeration of every valid point."""

from itertools import product

import numpy as np
import pytest
import torch

from advfrontier.data.limits import with_limits
from advfrontier.data.schema import Schema
from advfrontier.models.trees.ensemble import LEAF, Trees, Variable
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec, Missing
from advfrontier.runs.manifest import DataMetadata
from advfrontier.runs.relations import Relations
from advfrontier.solvers.trees.cells import Cells
from advfrontier.solvers.trees.native import TreeSearch, library
from advfrontier.threats.domain import domain_of
from advfrontier.threats.norms import norms_on

pytestmark = pytest.mark.skipif(library() is None, reason="the exact search needs a C compiler")

CPU = torch.device("cpu")
COLUMNS = Columns(names=("a", "b", "c", "d", "r", "kind"), categories={"kind": ("x", "y", "z")})
GROUP, FLAG, TOP = (5, 6, 7), 8, 4
RELATIONS = [
    "a + b <= c + 3",
    "a <= 0 or b > 1",
    "a * b <= 4",
    "a + c == b + 2",
    "a != d",
    "kind == 'x' or c >= 2",
    "abs(a - d) <= 1 and c > 0",
    "a / b <= 1.5",
    "0.1 * a + 0.2 * b <= 0.3 * c",
    "r <= 2 or d < 2",
    "not (a / c < 1)",
    "c * (a / b) <= 3",
]
FORMULAS = ["a / (b + 1)", "a - c", "max(a, b) * 0.5", "sqrt(a * c)", "b / c"]


def random_trees(rng, variables, count, depth, classes, are_votes):
    nodes, roots = [], []

    def grow(level):
        nodes.append(None)
        place = len(nodes) - 1
        if level == 0 or rng.random() < 0.1:
            value = np.eye(classes)[rng.integers(classes)] if are_votes else rng.normal(size=classes)
            nodes[place] = (LEAF, [], -1, -1, value)
        else:
            cells = variables[v := rng.integers(len(variables))].cells
            turns = sorted(rng.choice(cells, min(rng.choice([1, 1, 2, 3]), cells), replace=False))
            nodes[place] = (v, turns, grow(level - 1), grow(level - 1), np.zeros(classes))
        return place

    roots = [grow(depth) for _ in range(count)]
    variable, turns, left, right, values = zip(*nodes, strict=True)
    first_turn = np.cumsum([0, *map(len, turns)])
    arrays = (roots, [turn for own in turns for turn in own], first_turn, variable, left, right)
    whole = (np.array(array, np.int32) for array in arrays)
    return Trees(tuple(variables), np.zeros(classes), np.float32, *whole, np.array(values))


def random_spec(rng, with_relations):
    rules = {name: {} for name in COLUMNS.names}
    for name in "abcd":
        rules[name] |= {"direction": rng.choice(["up", "down"])} if rng.random() < 0.2 else {}
        rules[name] |= {"cost": {"up": rng.uniform(0.3, 3)}} if rng.random() < 0.3 else {}
    is_derived = with_relations and rng.random() < 0.5
    rules["r"] = {"derived": rng.choice(FORMULAS)} if is_derived else {}
    chosen = rng.choice(RELATIONS, rng.integers(1, 4), replace=False).tolist() if with_relations else []
    spec = DomainSpec(
        low=(0,) * 9,
        high=(TOP,) * 5 + (1,) * 4,
        scale=(*rng.uniform(1, 5, 5), *[rng.uniform(1, 4)] * 3, rng.uniform(1, 4)),
        integer=(0, 1, 2, 3, FLAG),
        immutable=() if is_derived else (4,),
        one_hot=(GROUP,),
        l0="columns",
        missing=(Missing(feature=3, flag=FLAG, may_fill=rng.random() < 0.5, may_blank=rng.random() < 0.5),),
    )
    return with_limits(spec, Schema(columns=rules, constraints=chosen), COLUMNS)


EVERY_POINT = np.array(
    [(*values, 0, *kind, flag) for *values, kind, flag in product(*[range(TOP + 1)] * 4, np.eye(3), (0, 1))],
    np.float32,
)


def predictions(trees, points):
    x = points[:, :FLAG].copy()
    x[points[:, FLAG] == 1, 3] = np.nan
    return trees.scores(x).argmax(1)


def bracket_of(trees, spec, clean, norm, ways, is_success, work=1e9, **settings):
    cells = Cells(trees, spec, len(clean), takes_doubles=False)
    search = TreeSearch(trees, cells, spec, norm)
    reach = cells.reach(clean, cells.own_cells(clean[None])[0], search.order)

    def ask(chosen, values):
        return bool(is_success(cells.point(clean, chosen, values)[None])[0])

    found = search.bracket(reach, np.array(ways), ask, work, **settings)
    return found, cells.point(clean, found.cells, found.values)[None]


def check_against_enumeration(seed, with_relations):
    rng = np.random.default_rng(seed)
    edges = [np.unique(rng.integers(0, 2 * TOP, rng.integers(1, 6))) / 2 for _ in range(5)]
    variables = [*(Variable((k,), own) for k, own in enumerate(edges)), Variable(GROUP, None)]
    classes = rng.choice([2, 2, 3, 4])
    trees = random_trees(rng, variables, rng.integers(1, 25), rng.integers(1, 6), classes, rng.random() < 0.5)
    spec = random_spec(rng, with_relations)
    domain, relations = domain_of(spec, (9,), CPU), Relations(spec)
    for clean in EVERY_POINT[rng.choice(len(EVERY_POINT), 3)]:
        derived = relations.derive_(clean[None].astype(float), -np.ones((1, 9)))[0, 4]
        clean[4] = derived if spec.derived and np.isfinite(derived) else 1
        origins, points = np.tile(clean, (len(EVERY_POINT), 1)), EVERY_POINT.copy()
        points[:, 4] = clean[4]
        points = relations.derive_(points.astype(float), origins.astype(float)).astype(np.float32)
        points = points[domain.is_valid(torch.from_numpy(points), torch.from_numpy(origins)).numpy()]
        label = predictions(trees, clean[None])[0]
        wanted = [k for k in range(classes) if k != label]
        ways = [[(k, label)] for k in wanted]
        if rng.random() < 0.3:
            wanted = wanted[-1:]
            ways = [[(wanted[0], k) for k in range(classes) if k != wanted[0]]]

        def is_success(tried, wanted=wanted):
            return np.isin(predictions(trees, tried), wanted)

        successes = points[is_success(points)]
        for name, norm in norms_on(DataMetadata(sha256="", samples=1, shape=(9,), domain=spec)).items():
            sizes = norm.size(domain.change(successes, origins[: len(successes)])) if len(successes) else []
            least = float(min(sizes, default=np.inf))
            found, point = bracket_of(trees, spec, clean, name, ways, is_success)
            assert (found.lower, found.upper) == pytest.approx(
                (least, least), rel=6e-4 if with_relations else 2e-6
            )
            assert found.lower <= least * (1 + 1e-12)
            if np.isfinite(least):
                assert is_success(point)[0] and domain.is_valid(
                    torch.from_numpy(point), torch.from_numpy(clean[None])
                )
                assert float(norm.size(domain.change(point, clean[None]))) == pytest.approx(found.upper)
                at, below = (
                    bracket_of(trees, spec, clean, name, ways, is_success, focus=least * share)[0]
                    for share in (1 + 1e-9, 0.999)
                )
                assert at.upper <= least * (1 + 1e-9) and 0.999 * least <= below.lower <= least * (1 + 1e-12)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(300))
@pytest.mark.parametrize("with_relations", [False, True])
def test_it_agrees_with_enumeration(seed, with_relations):
    check_against_enumeration(seed, with_relations)


@pytest.mark.parametrize("seed", [64, 287])
def test_a_range_that_is_rounded_up_to_zero_divides_like_zero(seed):
    check_against_enumeration(seed, with_relations=True)
