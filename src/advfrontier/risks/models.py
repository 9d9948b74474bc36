"""What the risks share: labelled records, and loading, running and attacking the user's models."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.engine.evaluation import run_evaluation
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, ModelError, needed, refusing
from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function, without_pickle
from advfrontier.models.model import random_state_kept
from advfrontier.progress import Deadline
from advfrontier.risks.risk import Conditions
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run
from advfrontier.runs.table import as_float32

BATCH = 256


@dataclass(frozen=True)
class Records:
    """Inputs and their labels: arrays as `Samples.raw` gives them, or for poisoning, flat tensors."""

    x: Any
    y: Any

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Records":
        return Records(self.x[rows], self.y[rows])

    def __add__(self, other: "Records") -> "Records":
        parts = (self.x, other.x) if self.x.dtype == other.x.dtype else (self.values(), other.values())
        return Records(np.concatenate(parts), np.concatenate([self.y, other.y]))

    def values(self) -> Any:
        """As floats in the model's units."""
        return as_float32(self.x) if self.x.dtype == np.uint8 else self.x

    def flat(self) -> Any:
        return self.values().reshape(len(self), -1)

    def drawn(self, count: int, rng: np.random.Generator) -> "Records":
        return self[rng.permutation(len(self))[:count]]

    def halves(self, rng: np.random.Generator) -> tuple["Records", "Records"]:
        order = rng.permutation(len(self))
        return self[order[: len(self) // 2]], self[order[len(self) // 2 :]]

    def distinct(self, labelled: bool = True) -> dict[bytes, int]:
        """A place for each different record, whichever type it was stored in."""

        def key(place: int) -> bytes:
            values = as_float32(self.x[place]) + np.float32(0)  # -0.0 is 0.0
            return hashlib.sha256(values.tobytes() + (self.y[place].tobytes() if labelled else b"")).digest()

        return {key(place): place for place in range(len(self))}


@contextmanager
def isolated(accelerators: Sequence[torch.device] = ()) -> Iterator[None]:
    """Gradients are on whatever the caller has set, and the global generators are put back afterwards."""
    with torch.inference_mode(False), torch.enable_grad(), random_state_kept(accelerators):
        yield


def plain_goal(options: Options) -> Options:
    return replace(options, target=None, top_k=1, abstain=None)


@torch.no_grad()
def outputs_of(forward: Callable[[Tensor], Tensor], points: Tensor, model: str) -> Tensor:
    """Made in batches, and gathered on the CPU. `model` names it in the error for non-finite ones."""
    outputs = torch.cat([forward(part).cpu() for part in points.split(BATCH)])
    if not outputs.isfinite().all():
        raise ModelError(f"{model} gives NaN or infinite values for some inputs.")
    return outputs


def falling_steps(radius: float, steps: int) -> list[float]:
    """Step sizes for PGD, from half of the radius down to nothing. A few steps start larger."""
    return [radius * max(0.5, 2 / steps) * (1 - step / steps) for step in range(steps)]


def search(
    problem: Problem, norm: str, budget: int | None, conditions: Conditions, folder: RunFolder, **more: Any
) -> Run:
    """The engine's attack on an open problem, within the risk's time limit. `more` goes to the request."""
    options, seed = problem.origin.options, conditions.seed
    request = Request(problem, None, norm, budget, seed=seed, options=options, extendable=False, **more)
    run_evaluation(request, folder, Deadline(conditions.deadline))
    conditions.check_time()
    return Run(folder)


@contextmanager
def searched(problem: Problem, norm: str, budget: int | None, conditions: Conditions) -> Iterator[Run]:
    """The same, unreviewed and in a temporary folder."""
    with TemporaryDirectory(prefix="advfrontier-") as scratch:
        yield search(problem, norm, budget, conditions, RunFolder(Path(scratch)))


def user_function(name: str, setting: str, duty: str) -> Callable[..., Any]:
    """From `file.py:function`. What it raises becomes an `InputError`, which says that it must do `duty`."""
    if not names_a_function(name):
        raise InputError(f"{setting} is {name!r:.80}. Give file.py:function. It must {duty}.")
    function, path = function_in(name), Path(name.rpartition(":")[0]).expanduser()

    def call(*given: Any) -> Any:
        with as_if_run(path, f"{name} raised {{}}. It must {duty}."):
            return function(*given)

    return call


def training_function(name: str) -> Callable[..., Any]:
    return user_function(name, "The training function", "take arrays x and y, and return a model")


def is_pretrained(source: str) -> bool:
    return source.startswith("hf:") or (Path(source).expanduser() / "config.json").is_file()


@contextmanager
def loading(source: str, kind: str, options: Options | None = None) -> Iterator[tuple[Any, str]]:
    """Yields transformers and the name to give it. Whatever fails inside is the user's to mend."""
    if not is_pretrained(source):
        raise InputError(
            f"{source} is no folder with a config.json. Give hf:NAME, or a saved model's folder."
        )
    transformers = needed("transformers", f"Loading {kind}")
    fix = "Check the name, and that the hub or its cache can be reached."
    cause = f"transformers cannot load {source} as {kind}"
    with refusing(cause, fix), without_pickle(options or Options()), random_state_kept():
        yield transformers, source[3:] if source.startswith("hf:") else str(Path(source).expanduser())


def trained(auto_class: Any, name: str) -> Any:
    """Frozen, and with no code of its own. A head that transformers would fill in at random is refused."""
    network, report = auto_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    # Speech models use that embedding only in training.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}. Name a trained model.")
    return network.eval().requires_grad_(False)
