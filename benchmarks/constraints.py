"""The attacker's limits on the table of web addresses: our default search beside CAA, on phishing rows.

CAA is constrained adaptive PGD and then the genetic search MOEVA (Simonetto et al., 2024,
https://arxiv.org/abs/2406.00775), written here with the settings of its authors' TabularBench. It departs
from theirs in ways that should favour it:

- Every point that either stage meets is tested, not just the last, and an `or` is tested as it is stated.
- MOEVA runs on every row, once for each norm, since its objectives do not depend on the radius.
- Trees have no gradient, so they are given the points that PGD finds on the network.

MOEVA's survivors are chosen as in NSGA-III, on an even lattice of directions, where they use R-NSGA-III.
Distances are between features that are scaled to their ranges. No check here uses the product's code.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

import advfrontier as af
from benchmarks.measuring import hardware, print_table
from benchmarks.records import cell
from benchmarks.zoo import shared

RADII = {"l2": (0.05, 0.1, 0.2, 0.5), "linf": (0.02, 0.05, 0.1)}
_ORDERS = {"l2": 2, "linf": np.inf}
_TRAINING_ROWS = 9000
_PGD_STEPS, _CHECKPOINTS, _MOMENTUM, _RISES = 10, (2, 3, 4, 5, 6, 7, 8, 9), 0.75, 0.75
_GENERATIONS, _OFFSPRING, _LATTICE, _ETA = 100, 100, 19, 20
"""The lattice has 210 directions, and the population as many members."""

Floats = NDArray[np.float64]
Scores = Callable[[Floats], Floats]
"""From rows to the probability of phishing."""


class Table:
    def __init__(self) -> None:
        folder = shared("data", "tabular", "url")
        self.frame = pd.read_csv(folder / "url.csv").sample(frac=1, random_state=0, ignore_index=True)
        self.features = pd.read_csv(folder / "features.csv", index_col="feature")
        self.relations = (folder / "constraints.txt").read_text().strip().splitlines()
        self.names = list(self.features.index)
        self.low, self.high = (self.features[edge].to_numpy() for edge in ("min", "max"))
        self.scale = np.where(self.high > self.low, self.high - self.low, 1)
        self.is_whole = (self.features["type"] == "int").to_numpy()
        self._branches = [[self._excess(side) for side in text.split(" or ")] for text in self.relations]

    def _excess(self, text: str) -> Floats:
        """Weights, and last a constant, whose sum is positive where this linear comparison is broken."""
        left, sign, right = re.split("(<=|>)", text)
        probes = pd.DataFrame(np.eye(len(self.names) + 1, len(self.names)), columns=self.names)
        values = probes.eval(
            f"{left} - ({right})" if sign == "<=" else f"1e-6 + {right} - ({left})"
        ).to_numpy()
        return np.append(values[:-1] - values[-1], values[-1])

    def schema(self) -> dict[str, Any]:
        rules = {
            name: {"range": [row["min"], row["max"]], "integer": row["type"] == "int"}
            for name, row in self.features.iterrows()
        }
        classes = ["legitimate", "phishing"]
        return {"label": "status", "classes": classes, "columns": rules, "constraints": self.relations}

    def breaches(self, x: Tensor) -> Tensor:
        """`[..., relations]`: by how much each is broken."""
        weights = torch.from_numpy(np.array([side for sides in self._branches for side in sides])).to(x)
        parts = (x @ weights[:, :-1].T + weights[:, -1]).relu().split(list(map(len, self._branches)), -1)
        return torch.stack([part.amin(-1) for part in parts], -1)

    def is_valid(self, points: Floats, clean: Floats) -> NDArray[np.bool_]:
        """Strictly, in pandas. A relation does not bind a row that broke it already."""
        after, before = (pd.DataFrame(x, columns=self.names) for x in (points, clean))
        holds = [after.eval(text) | ~before.eval(text) for text in self.relations]
        in_range = (after >= self.features["min"]) & (after <= self.features["max"]) | (after == before)
        is_whole = (after.loc[:, self.is_whole] % 1 == 0).all(axis=1)
        return np.asarray(reduce(np.logical_and, holds, in_range.all(axis=1) & is_whole))

    def distances(self, points: Floats, clean: Floats, norm: str) -> Floats:
        return np.asarray(np.linalg.norm((points - clean) / self.scale, _ORDERS[norm], axis=-1))


class Network(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.mean, self.spread = nn.Buffer(x.mean(0)), nn.Buffer(x.std(0).clamp_min(1e-3))
        layers = nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.spread)


def trained(table: Table) -> tuple[Network, Any]:
    from xgboost import XGBClassifier

    part = table.frame[:_TRAINING_ROWS]
    x, y = part[table.names].to_numpy(np.float32), (part.status == "phishing").to_numpy(np.int64)
    torch.manual_seed(0)
    network = Network(inputs := torch.from_numpy(x))
    optimiser = torch.optim.AdamW(network.parameters(), 2e-3)
    for batch in torch.randint(len(x), (600, 128)):
        optimiser.zero_grad()
        F.cross_entropy(network(inputs[batch]), torch.from_numpy(y)[batch]).backward()
        optimiser.step()
    trees = XGBClassifier(n_estimators=50, max_depth=4, n_jobs=1, random_state=0).fit(x, y)
    return network.eval().requires_grad_(False), trees


def capgd(table: Table, network: Network, clean: Floats, norm: str, radius: float) -> Floats:
    """`[points, rows, features]`: the iterates from the clean rows and from a random start."""
    low, scale, origin = map(torch.tensor, (table.low, table.scale, clean))
    top, start = (torch.tensor(table.high) - low) / scale, (origin - low) / scale
    binds, generator = table.breaches(origin) == 0, torch.Generator().manual_seed(0)

    def size(delta: Tensor) -> Tensor:
        return delta.norm(_ORDERS[norm], 1, keepdim=True).clamp_min(1e-12)

    def projected(z: Tensor) -> Tensor:
        delta = z - start
        delta = (
            delta.clamp(-radius, radius) if norm == "linf" else delta * (radius / size(delta)).clamp_max(1)
        )
        return (start + delta).clamp(0 * top, top)

    def objective(z: Tensor) -> tuple[Tensor, Tensor]:
        x = low + (z := z.detach().requires_grad_()) * scale
        value = -network(x.float()).log_softmax(1)[:, 1] - (table.breaches(x) * binds).sum(1)
        return value.detach()[:, None], torch.autograd.grad(value.sum(), z)[0]

    noise, met = torch.randn(start.shape, generator=generator, dtype=start.dtype), []
    for z in (start, projected(start + radius * noise / size(noise))):
        value, gradient = objective(z)
        best, previous, step = (value, z, gradient), z, torch.full_like(value, 2 * radius)
        checked, checked_value, rises, was_halved = 0, value, 0 * value, value.isfinite()
        for turn in range(1, _PGD_STEPS + 1):
            ahead = projected(z + step * (gradient.sign() if norm == "linf" else gradient / size(gradient)))
            share = _MOMENTUM if turn > 1 else 1
            previous, z = z, projected(z + share * (ahead - z) + (1 - share) * (z - previous))
            met.append(z)
            last, (value, gradient) = value, objective(z)
            rises += value > last
            best = tuple(
                new.where(value > best[0], old) for new, old in zip((value, z, gradient), best, strict=True)
            )
            if turn in _CHECKPOINTS:
                was_halved = (rises <= _RISES * (turn - checked)) | (~was_halved & (best[0] <= checked_value))
                step, z, gradient = (
                    step / (1 + was_halved),
                    best[1].where(was_halved, z),
                    best[2].where(was_halved, gradient),
                )
                checked, checked_value, rises = turn, best[0], 0 * rises
    change = ((torch.stack(met) - start) * scale).numpy()
    return np.clip(
        clean + np.where(table.is_whole, np.trunc(change * (1 + 1e-12)), change), table.low, table.high
    )


def moeva(table: Table, scores: Scores, clean: Floats, norm: str, rng: np.random.Generator) -> Floats:
    """For one row: the nearest valid success that was met, or else the row."""
    lattice = np.array([(*two, _LATTICE - sum(two)) for two in product(range(_LATTICE + 1), repeat=2)], float)
    directions = lattice[lattice[:, 2] >= 0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    binds = table.breaches(torch.tensor(clean)).numpy() == 0

    def objectives(x: Floats) -> Floats:
        breaches = table.breaches(torch.from_numpy(x)).numpy() @ binds
        return np.c_[scores(x), table.distances(x, clean, norm), breaches]

    members, best, least = np.tile(clean, (len(directions), 1)), clean, np.inf
    values = objectives(members)
    for _ in range(_GENERATIONS):
        children = _mutated(table, _crossed(members, rng), rng)
        theirs = objectives(children)
        sizes = np.where((theirs[:, 0] < 0.5) & (theirs[:, 2] == 0), theirs[:, 1], np.inf)
        if sizes.min() < least:
            best, least = children[sizes.argmin()], sizes.min()
        members, values = np.r_[members, children], np.r_[values, theirs]
        kept = _survivors(values, directions, rng)
        members, values = members[kept], values[kept]
    return best


def _crossed(members: Floats, rng: np.random.Generator) -> Floats:
    """Two-point crossover, of nine pairs in ten."""
    first, second = members[rng.integers(len(members), size=(2, _OFFSPRING // 2))]
    cuts, places = (
        np.sort(rng.integers(members.shape[1] + 1, size=(2, len(first), 1)), 0),
        np.arange(members.shape[1]),
    )
    swapped = (cuts[0] <= places) & (places < cuts[1]) & (rng.random((len(first), 1)) < 0.9)
    return np.r_[np.where(swapped, second, first), np.where(swapped, first, second)]


def _mutated(table: Table, x: Floats, rng: np.random.Generator) -> Floats:
    """Deb's polynomial mutation, of one whole and one real feature on average."""
    chances = 1 / np.where(table.is_whole, table.is_whole.sum(), (~table.is_whole).sum())
    rows, features = np.nonzero(rng.random(x.shape) < chances)
    is_whole, draws = table.is_whole[features], rng.random(len(rows))
    low, high = table.low[features] - 0.4999 * is_whole, table.high[features] + 0.4999 * is_whole
    falls, old = draws < 0.5, x[rows, features]
    room, tail = np.where(falls, old - low, high - old) / (high - low), 2 * np.minimum(draws, 1 - draws)
    length = 1 - (tail + (1 - tail) * (1 - room) ** (_ETA + 1)) ** (1 / (_ETA + 1))
    new = np.clip(old + np.where(falls, -length, length) * (high - low), low, high)
    x[rows, features] = np.where(is_whole, np.rint(new), new)
    return x


def _survivors(values: Floats, directions: Floats, rng: np.random.Generator) -> NDArray[np.int64]:
    """By front, and in the last front by how few share a direction."""
    no_worse = reduce(np.logical_and, (one[:, None] <= one for one in values.T.astype(np.float32)))
    dominates, fronts = no_worse & ~no_worse.T, np.full(len(values), np.inf)
    above = dominates.sum(0)
    while np.isfinite(fronts).sum() < len(directions):
        fronts[front := (above == 0) & np.isinf(fronts)] = np.isfinite(fronts).sum()
        above -= dominates[front].sum(0)
    entered = np.flatnonzero(np.isfinite(fronts))
    scaled = values[entered] - values[entered].min(0)
    scaled /= np.maximum(scaled.max(0), 1e-12)
    along = scaled @ directions.T
    niches, off_line = along.argmax(1), np.square(scaled).sum(1) - along.max(1) ** 2
    order = np.lexsort((off_line, fronts[entered], niches))
    crowd = np.empty(len(entered))
    crowd[order] = np.arange(len(order)) - np.searchsorted(niches[order], niches[order])
    return entered[np.lexsort((rng.random(len(entered)), crowd, fronts[entered]))[: len(directions)]]


def nearest_success(table: Table, scores: Scores, points: Floats, clean: Floats, norm: str) -> Floats:
    """Each row's least distance among `[points, rows, features]`, of those that are valid and succeed."""
    flat, origins = points.reshape(-1, clean.shape[1]), np.tile(clean, (len(points), 1))
    counts = table.is_valid(flat, origins) & (scores(flat) <= 0.5)
    return np.asarray(
        np.where(counts, table.distances(flat, origins, norm), np.inf).reshape(len(points), -1).min(0)
    )


def comparisons(
    table: Table, options: argparse.Namespace, raw: list[dict[str, Any]]
) -> Iterator[list[object]]:
    network, trees = trained(table)
    models: dict[str, tuple[Any, Scores]] = {
        "network": (network, lambda x: network(torch.from_numpy(x).float()).softmax(1)[:, 1].numpy()),
        "xgboost": (trees, lambda x: trees.get_booster().inplace_predict(x)),
    }
    held_out = table.frame[_TRAINING_ROWS:].reset_index(drop=True)
    for name, norm in product(options.models, options.norms):
        model, scores = models[name]
        start = time.process_time()
        result = af.evaluate(
            model,
            held_out,
            schema=table.schema(),
            attack_class="phishing",
            samples=options.rows,
            norms=[norm],
        )
        seconds, clean = time.process_time() - start, held_out[table.names].to_numpy(float)[result.rows]
        assert (held_out.status[result.rows] == "phishing").all()
        found = result.adversarials(norm)
        points = np.where(found == clean.astype(found.dtype), clean, found)
        ours, claimed = nearest_success(table, scores, points[None], clean, norm), result.distances(norm)
        invalid = int(np.sum(~table.is_valid(points, clean) | ~np.isclose(ours, claimed, 1e-4, 1e-6)))

        start, rng = time.process_time(), np.random.default_rng(0)
        iterates = np.concatenate([capgd(table, network, clean, norm, radius) for radius in RADII[norm]])
        by_pgd = nearest_success(table, scores, np.r_[clean[None], iterates], clean, norm)
        evolved = [
            moeva(table, scores, row, norm, rng) if size else row
            for row, size in zip(clean, by_pgd, strict=True)
        ]
        by_caa = np.minimum(by_pgd, nearest_success(table, scores, np.array([evolved]), clean, norm))
        their_seconds = time.process_time() - start

        sizes = {"ours": ours, "capgd": by_pgd, "caa": by_caa}
        raw.append({"model": name, "norm": norm, "rows": result.rows, **sizes})
        robust = [
            " / ".join(str(np.sum(one > r * (1 + 1e-6))) for r in RADII[norm]) for one in sizes.values()
        ]
        both = (ours > 0) & np.isfinite(by_caa)
        yield [
            name,
            f"{norm} {' / '.join(map(str, RADII[norm]))}",
            f"{np.count_nonzero(ours)} of {len(clean)}",
            *robust,
            int(np.sum(by_caa < 0.999 * ours)),
            cell("{:.2f}", np.median(by_caa[both] / ours[both])),
            invalid,
            result.verdict,
            cell("{:.0f} / {:.0f}", seconds, their_seconds),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--models", nargs="+", choices=["network", "xgboost"], default=["network", "xgboost"])
    parser.add_argument("--norms", nargs="+", choices=list(RADII), default=list(RADII))
    arguments, distances = parser.parse_args(), list[dict[str, Any]]()
    print(hardware())
    headings = ["Model", "Radii", "Rows caught when clean", "Left robust: ours", "By CAPGD", "By CAA"]
    headings += ["Rows where CAA is nearer", "CAA's distance over ours, median", "Our invalid points"]
    headings += ["Verdict", "CPU seconds: ours / CAA"]
    print_table(headings, comparisons(Table(), arguments, distances), raw=distances)
