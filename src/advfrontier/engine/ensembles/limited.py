"""The stages that a search gains under relations or missing values. docs/domain.md explains them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from advfrontier.engine.ensembles.sequence import BlackBoxSequence
from advfrontier.engine.ensembles.tabular import is_table
from advfrontier.engine.loop import in_batches, run_solver
from advfrontier.runs.relations import Values
from advfrontier.solvers import losses
from advfrontier.solvers.grid_descent import GridDescent
from advfrontier.solvers.ledger import Indices
from advfrontier.solvers.nearest_valid import Plane, nearest_valid
from advfrontier.solvers.oracle import Oracle
from advfrontier.solvers.solver import SampleRng
from advfrontier.threats.domain import Domain, LimitedDomain, on_host

_ROUNDS = 4
_DESCENT_STEPS = 16
_OVERSHOOT = 2e-4
"""Of the fall in the margin that a plane asks for, so that rounding leaves a point beyond it."""
_SECANT_STEP = 0.02
_MOST_SECANT_VALUES = 1 << 23
_FILLS = 9
_HALVINGS = 6
_UNSPREAD, _SWITCHING = 0.3, 0.08
"""Shares of the queries: for repairs that only take changes back, and for a last try of fills and blanks."""


def needs_more_stages(domain: Domain) -> TypeGuard[LimitedDomain]:
    """Limits on free values need none, unless they are relations. Nor do values that stay missing."""
    if not isinstance(domain, LimitedDomain) or not domain.is_discrete:
        return False
    spec = domain.spec
    return any((spec.relations, spec.rising, spec.falling, spec.costs, spec.derived, domain.switches.any()))


def search_with_limits(
    sequence: BlackBoxSequence, general: Callable[[BlackBoxSequence], None], hint: Tensor | None = None
) -> None:
    """`general` is the search that the domain would get otherwise.

    `hint` is what the race found on free values and without the relations, if the model has gradients.
    """
    if not needs_more_stages(domain := sequence.shard.domain):
        general(sequence)
        return
    _switch_missing(sequence, domain, sequence.left // 12)
    planes, is_count = _Planes(sequence, domain, hint is not None), sequence.ledger.norm.discrete
    if hint is not None and not is_count:
        features = len(sequence.movable)  # among few, random moves find more than gradients do
        _descend_on_grid(sequence, hint, int(sequence.left * 0.7 * features / (features + 10)))
        planes.to_other_classes()
    else:
        planes.from_clean()
        if hint is not None:
            planes.descend(hint)

    shares = _UNSPREAD * bool(domain.spec.relations) + _SWITCHING * bool(domain.switches.any())
    spare = int(shares * sequence.left) + min(planes.queries, sequence.left // 4)
    sequence.left -= spare
    general(sequence)
    sequence.left += spare
    _switch_missing(sequence, domain, sequence.left // (5 if domain.spec.relations else 1))
    planes.descend(sequence.best)
    if domain.spec.relations:
        with _without_spreading(sequence, domain) as other:
            general(other)
    sequence.trim(sequence.left)


def _descend_on_grid(sequence: BlackBoxSequence, hint: Tensor, queries: int) -> None:
    """Short runs: from the hint, then in turn from the clean input to each class and from the best point."""
    search, ledger = sequence.search, sequence.ledger
    rng, rivals = SampleRng.drawn(search.generator(1 << 23), hint), ledger.shard.rivals()
    with sequence.charging():
        for run in range(queries // (2 * _DESCENT_STEPS)):
            centre = hint if run == 0 else sequence.best * (1 - run % 2)
            for samples in in_batches(ledger.open_samples(), search.batch_rows):
                rival = rivals[ledger.shard.index(samples), run // 2 % rivals.shape[1], None]
                oracle = search.resumed(samples, rival if run % 2 else None)
                start = centre[oracle.index]
                if run > 2:
                    start += rng.normal(oracle, 0, 1) * oracle.best.distance.minimum(oracle.diameter) / 3
                solver = GridDescent(_DESCENT_STEPS, rng)
                run_solver(solver, "grid-descent", start, oracle, solver.steps, samples)
            rng = rng.after(_DESCENT_STEPS)


@contextmanager
def _without_spreading(sequence: BlackBoxSequence, domain: LimitedDomain) -> Iterator[BlackBoxSequence]:
    """A repair that moves a further feature hides the points at which one feature just meets a relation."""
    search, ledger, shard = sequence.search, sequence.ledger, sequence.shard
    ledger.shard = replace(shard, domain=domain.without_spreading())
    try:
        yield (other := BlackBoxSequence(replace(search, seed=search.seed + 1), sequence.left))
    finally:
        ledger.shard = shard
    sequence.left = other.left


class _Planes:
    """Sequential linearisation: the margin is taken for a plane, and the nearest valid point beyond is tried.

    The plane at each point that fails is added to the earlier ones, so no point is tried twice.
    """

    def __init__(self, sequence: BlackBoxSequence, domain: LimitedDomain, has_gradients: bool) -> None:
        self._sequence, self._domain, search = sequence, domain, sequence.search
        self._has_gradients = has_gradients
        has_scores = self._has_gradients or search.classifier.adapter.kind != "labels"
        self._applies = bool(domain.spec.relations) and has_scores and is_table(sequence)
        self._features = [feature for feature in sequence.movable if not domain.switches[feature]]
        secants = 0 if self._has_gradients else 2 * len(self._features)
        self.queries = self._applies * (secants + 2 * (_ROUNDS + 1))
        """For one start."""

    def from_clean(self) -> None:
        """Towards each likely class, which settles a linear model."""
        shard = self._sequence.shard
        rivals = shard.rivals()[:, :9].split(1, 1)
        for rank, targets in enumerate(rivals[: max(self._sequence.left // (4 * self.queries or 1), 1)]):
            self.descend(torch.zeros_like(shard.clean), targets, 2 if rank else _ROUNDS)

    def to_other_classes(self) -> None:
        """With two classes, the later start from the best point is enough."""
        if self._sequence.shard.logits.shape[1] > 2:
            self.from_clean()

    def descend(self, delta: Tensor, targets: Tensor | None = None, rounds: int = _ROUNDS) -> None:
        sequence, search = self._sequence, self._sequence.search
        if not self._applies or self.queries > sequence.left:
            return
        rows = search.batch_rows
        if not self._has_gradients:
            rows = min(rows, 1 + _MOST_SECANT_VALUES // (self.queries * delta.shape[1]))
        with sequence.charging():
            for samples in in_batches(search.ledger.open_samples(), rows):
                index = sequence.shard.index(samples)
                self._descend(samples, delta[index], None if targets is None else targets[index], rounds)

    def _descend(self, samples: Indices, delta: Tensor, targets: Tensor | None, rounds: int) -> None:
        search, domain, ledger = self._sequence.search, self._domain, self._sequence.ledger
        planes: list[list[Plane]] = [[] for _ in samples]
        normals = None
        for turn in range(rounds + 1):
            oracle = search.resumed(samples)
            point, margins, targets, normals = self._tangents(oracle, delta, targets, normals)
            oracle.close("planes")
            if turn == rounds:
                return
            rows, found = domain.rows(point, oracle.clean), {}
            for row in np.flatnonzero(ledger.still_open[samples]).tolist():
                bound = float(normals[row] @ (rows.x[row] - rows.clean[row]) - margins[row])
                plane = Plane(normals[row], bound - _OVERSHOOT * abs(bound))
                planes[row] = [*planes[row], plane] if margins[row] >= 0 and turn else [plane]
                radius = float(ledger.distance[samples[row]])
                nearest = nearest_valid(domain, rows[row], planes[row], ledger.norm.name, radius)
                if nearest is not None:
                    found[row] = nearest
            if not found:
                return
            kept, index = list(found), ledger.shard.index(np.array(list(found)))
            points = torch.from_numpy(np.array(list(found.values()))).to(point)
            delta, targets = domain.offset(points, oracle.clean[index]), targets[index]
            samples, planes, normals = samples[kept], [planes[row] for row in kept], normals[kept]

    def _tangents(
        self, oracle: Oracle, delta: Tensor, targets: Tensor | None, earlier: Values | None
    ) -> tuple[Tensor, Values, Tensor, Values]:
        """The valid points, their margins to the targets, those, and the gradients in the features.

        Without gradients, the secants are taken once and serve for the later points too.
        """
        if self._has_gradients:
            reply = oracle.query(delta, losses.margin_towards(targets))
            normals = on_host(self._domain.push_forward(reply.gradient, oracle.last[0], oracle.clean))
            return (
                oracle.last[0],
                on_host(reply.loss)[:, 0],
                reply.rival if targets is None else targets,
                normals,
            )
        margins, point = oracle.class_margins(delta), oracle.last[0]
        if targets is None:
            targets = margins.scatter(1, oracle.labels, torch.inf).argmin(1, keepdim=True)
        margins = margins.gather(1, targets)
        normals = self._secants(oracle, point, margins, targets) if earlier is None else earlier
        return point, on_host(margins)[:, 0], targets, normals

    def _secants(self, oracle: Oracle, point: Tensor, margins: Tensor, targets: Tensor) -> Values:
        """By least squares, since a move of one feature may take others with it."""
        domain, features = self._domain, self._features
        anchor, steps = domain.offset(point, oracle.clean), domain.grain(point).clamp_min(_SECANT_STEP)
        moves, changes = [], []
        for feature in features:
            for sign in (1, -1):
                moved = anchor.clone()
                moved[:, feature] += sign * steps[feature]
                changes.append(oracle.class_margins(moved).gather(1, targets) - margins)
                moves.append((oracle.last[0] - point)[:, features])
        matrix = on_host(torch.stack(moves, 1))
        sizes = np.abs(matrix).max(1, keepdims=True) + 1e-300
        normals = np.zeros(point.shape)
        fitted = np.linalg.pinv(matrix / sizes, 1e-4) @ on_host(torch.stack(changes, 1))
        normals[:, features] = np.where(sizes[:, 0] > 1e-300, fitted[..., 0] / sizes[:, 0], 0)
        return np.nan_to_num(normals, posinf=0, neginf=0)


def _switch_missing(sequence: BlackBoxSequence, domain: LimitedDomain, queries: int) -> None:
    """Fills and blanks, which no gradient shows: alone, the best together, and beside the best change."""
    entries = [entry for entry in domain.spec.missing if domain.switches[entry.flag]]
    if not entries:
        return
    search, best = sequence.search, sequence.best.masked_fill(domain.switches, 0)
    fills = min(max((queries // 2 - len(entries)) // max(sum(e.may_fill for e in entries), 1), 1), _FILLS)
    shares = (torch.arange(fills) / (fills - 1)).tolist() if fills > 1 else [0.5]

    def candidates(oracle: Oracle) -> Iterator[Tensor]:
        """Each is tried before the next is asked for."""
        box, others = oracle.box, best[oracle.index]
        switches, gains = torch.zeros_like(others), torch.zeros_like(others)
        for entry in entries:
            for share in shares if entry.may_fill else shares[:1]:
                delta, column = torch.zeros_like(others), [entry.feature, entry.flag]
                delta[:, entry.flag] = (box.lower + box.upper)[:, entry.flag]
                delta[:, entry.feature] = box.lower.lerp(box.upper, share)[:, entry.feature]
                yield delta
                gain = (oracle.clean_margin() - oracle.last[1]) / oracle.norm.size(delta)
                is_better = gain > gains[:, entry.flag, None]
                switches[:, column] = delta[:, column].where(is_better, switches[:, column])
                gains[:, column] = gain.where(is_better, gains[:, column])
        levels = gains[:, [entry.flag for entry in entries]].sort(descending=True).values
        for level in levels[:, : int((levels > 0).sum(1).max()), None].unbind(1):
            chosen, scale = (gains >= level) & (gains > 0), torch.zeros_like(level)
            yield switches * chosen
            for halving in range(1, _HALVINGS + 1):
                yield switches.where(chosen, others * (scale + 0.5**halving))
                scale += 0.5**halving * (oracle.last[1] >= 0)

    with sequence.charging():
        for oracle in map(search.resumed, in_batches(search.ledger.open_samples(), search.batch_rows)):
            for _, delta in zip(range(queries), candidates(oracle), strict=False):
                oracle.margin(delta)
            oracle.close("missing")
