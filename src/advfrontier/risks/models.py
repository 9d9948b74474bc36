"""What the risks do with models: load the user's functions and transformers models, run them, attack them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from advfrontier.config.problem import Options
from advfrontier.engine.evaluation import run_evaluation
from advfrontier.engine.preparation import Request
from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, ModelError, needed, refusing
from advfrontier.models.loaders.torch_files import as_if_run, function_in, names_a_function, without_pickle
from advfrontier.models.model import random_state_kept
from advfrontier.risks.risk import Conditions
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run

BATCH = 256
_FOR_TRAINING_ONLY = ("masked_spec_embed",)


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
    run_evaluation(request, folder, conditions.deadline)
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
            f"{source} is not a folder with a config.json. Give hf:NAME, or a folder from save_pretrained."
        )
    transformers = needed("transformers", f"Loading {kind}")
    fix = "Check the name, and that the hub or its cache can be reached."
    with (
        refusing(f"transformers cannot load {source} as {kind}", fix),
        without_pickle(options or Options()),
        random_state_kept(),
    ):
        yield transformers, source[3:] if source.startswith("hf:") else str(Path(source).expanduser())


def trained(auto_class: Any, name: str) -> Any:
    """Frozen, and with no code of its own. A head that transformers would fill in at random is refused."""
    network, report = auto_class.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_FOR_TRAINING_ONLY)):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}. Name a trained model.")
    return network.eval().requires_grad_(False)
