"""The proof of one sample by one method, as a task that the executor may run in any worker."""

import math
import pickle
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.executor import Files, OnCharge, Opener, pickled
from advfrontier.progress import Deadline
from advfrontier.runs.certificates import BRANCHING
from advfrontier.runs.manifest import DataMetadata
from advfrontier.tasks.certify import bounds
from advfrontier.tasks.certify.bab.radius_search import Bracket
from advfrontier.tasks.certify.layers.extraction import Extracted
from advfrontier.tasks.certify.milp import exact_radius
from advfrontier.tasks.certify.region import Region, scale_of

_FILE = "prover.pickle"


class Proof(NamedTuple):
    radius: float
    time_limit: float
    """The seconds that ran out, or infinity if more would be of no use."""
    seconds: float = 0
    point: NDArray[np.float32] | None = None
    """A counterexample that is nearer than the attack's, and is yet to be verified."""


@dataclass(frozen=True)
class Assignment:
    """A correct sample, and what is known of it."""

    method: str
    norm: str
    sample: int
    point: NDArray[Any]
    label: int
    seconds: float
    end: float
    """Of the whole run, by the clock that processes share."""
    proved: float = 0
    distance: float = math.inf
    adversarial: NDArray[Any] | None = None
    radii: Sequence[float] = ()
    seed: int = 0

    def __call__(self, prover: "Prover", on_charge: OnCharge) -> Proof:
        began, allowed = time.monotonic(), min(self.seconds, self.end - time.time())
        if allowed <= 0:
            return Proof(math.nan, 0)
        with torch.no_grad(), bounds.full_precision():
            point = torch.from_numpy(self.point).flatten().double()
            region = Region.around(point, self.norm, prover.data)
            claim = bounds.Claim(prover.model, point, self.label, region, prover.reach(self.norm))
            radius, is_finished, found = self._prove(claim, prover.device, Deadline.after(allowed))
        return Proof(
            math.inf if radius >= region.widest and (claim.gaps > 0).all() else radius,
            math.inf if is_finished else allowed,
            time.monotonic() - began,
            None if found is None else _rounded_towards(point, found),
        )

    def _prove(
        self, claim: bounds.Claim, device: torch.device, deadline: Deadline
    ) -> tuple[float, bool, Tensor | None]:
        """The radius, whether more time would be of no use, and any new counterexample."""
        proved = self.proved or bounds.certified_radius(claim, self.method != "ibp", deadline)
        if self.method in ("ibp", "crown") or not proved:
            return proved, deadline.seconds_left >= 0, None
        adversarial = None if self.adversarial is None else torch.tensor(self.adversarial).flatten().double()
        if self.method == "milp":
            return *exact_radius(claim, proved, deadline.seconds_left, adversarial), None
        seed, branches = zlib.crc32(f"{self.seed} {self.sample}".encode()), self.method == BRANCHING
        bracket = Bracket(claim, proved, self.distance, adversarial, device, branches, deadline, seed)
        is_finished = bracket.decide(self.radii) if self.radii else bracket.close()
        return bracket.proved, is_finished, bracket.adversarial if bracket.has_new_point else None


def _rounded_towards(clean: Tensor, point: Tensor) -> NDArray[np.float32]:
    """So that float32 does not take it out of the ball."""
    narrow = point.float()
    is_further = (narrow - clean).abs() > (point - clean).abs()
    return narrow.nextafter(clean.float()).where(is_further, narrow).numpy()


@dataclass(eq=False)
class Prover:
    """The job of the proofs, and its own `WorkerInitialiser`. Workers get the network, not the model."""

    model: Extracted
    data: DataMetadata
    device_name: str
    _reaches: dict[str, dict[int, Tensor]] = field(default_factory=dict, init=False)

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    def reach(self, norm: str) -> dict[int, Tensor]:
        if norm not in self._reaches:
            self._reaches[norm] = bounds.first_layer_reach(self.model.network, norm, scale_of(self.data))
        return self._reaches[norm]

    @property
    def job(self) -> "Prover":
        return self

    @property
    def needs_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def _bytes(self) -> bytes:
        """A worker sees only the accelerator that it was given."""
        return pickled(Prover(self.model, self.data, self.device.type), with_own_code=True)

    @cached_property
    def model_key(self) -> str:
        return sha256(self._bytes).hexdigest()[:16]

    def serialised_model(self) -> Files:
        return {_FILE: self._bytes}

    def opener(self) -> Opener:
        return _opened


@contextmanager
def _opened(folder: Path) -> Iterator[Prover]:
    yield pickle.loads((folder / _FILE).read_bytes())
