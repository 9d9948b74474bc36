"""ART's attacks on one MNIST model, beside noise of the same size and our own search.

python -m benchmarks.risks.art [--samples N] [ENTRY ...]
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

from advfrontier.reporting.risks import number_format
from advfrontier.risks import Conditions
from advfrontier.risks.art import RISK
from benchmarks import zoo

MODEL = "mnist-mlp2x20-standard"
_DETECTED = {"eps": 0.1, "samples": 200}
_POISONED = {"eps": 0.3, "rate": 0.05, "model": f"{__file__}:trained", "train": f"{__file__}:train"}
RUNS = {
    "auto-conjugate-gradient": {"eps": 0.05},
    "newtonfool": {},
    "brendel-bethge": {"set": ["steps=100"]},
    "pixel": {"eps": 10, "set": ["max_iter=10"]},
    "threshold": {"eps": 0.2, "set": ["max_iter=10"]},
    "simba": {},
    "zoo": {"set": ["binary_search_steps=2"]},
    "boundary": {"set": ["max_iter=100"]},
    "sign-opt": {"set": ["query_limit=2000"]},
    "geoda": {},
    "wasserstein": {
        "set": ["max_iter=10", "conjugate_sinkhorn_max_iter=10", "projected_sinkhorn_max_iter=10"]
    },
    "shadow": {"set": ["nb_steps=50"]},
    "laser": {"set": ["iterations=5", "random_initializations=4"]},
    "feature-adversaries": {"eps": 0.05},
    "virtual-adversarial": {"eps": 1, "set": ["max_iter=1"]},
    "graphite-white-box": {"set": ["num_xforms=4", "steps=5", "first_steps=30", "num_patches_to_remove=20"]},
    "graphite-black-box": {
        "set": ["num_xforms_mask=4", "num_xforms_boost=4", "num_boost_queries=100", "heat_patch_stride=(4,4)"]
    },
    "input-detector": _DETECTED,
    "activation-detector": _DETECTED,
    "subset-scan": _DETECTED,
    "hidden-trigger": _POISONED | {"set": ["max_iter=200"]},
    "sleeper-agent": _POISONED,
    "bullseye-polytope": _POISONED | {"trials": 5, "set": ["max_iter=100"]},
    "gradient-matching": _POISONED | {"trials": 5, "set": ["max_epochs=100"]},
}


def _first(data: str, count: int) -> tuple[Any, Any]:
    with np.load(zoo.shared("data", f"{data}.npz")) as arrays:
        return arrays["x"][:count].astype(np.float32) / 255, arrays["y"][:count]


def train(x: Any, y: Any) -> nn.Module:
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    optimiser, x, y = torch.optim.Adam(network.parameters(), 0.01), torch.tensor(x), torch.tensor(y)
    for _ in range(10):
        for rows in torch.randperm(len(y)).split(100):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimiser.step()
    return network.eval()


def trained() -> nn.Module:
    """From another start than the models that are then trained on its poison."""
    torch.manual_seed(12345)
    return train(*_first("mnist-train-12k", 1000))


def _files(entry: str, folder: Path, samples: int) -> dict[str, Any]:
    if "train" not in RUNS[entry]:
        return {"model": str(zoo.model_file(MODEL)), "data": str(zoo.data_file(MODEL)), "samples": samples}
    for key, data in (("train_data", "mnist-train-12k"), ("data", "mnist-test")):
        x, y = _first(data, 1000)
        np.savez(folder / f"{key}.npz", x=x, y=y)
    return {key: str(folder / f"{key}.npz") for key in ("train_data", "data")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=list(RUNS))
    parser.add_argument("--samples", type=int, default=12)
    arguments = parser.parse_args()
    for entry in arguments.entries:
        began = time.process_time()
        with TemporaryDirectory() as scratch:
            settings = RISK.settings(
                entry=entry, **_files(entry, Path(scratch), arguments.samples) | RUNS[entry]
            )
            result = RISK.run(settings, Conditions(Path(scratch)))
        figures = [
            f"{one.name} {one.estimate.value:{number_format(one)}} of {one.estimate.samples}"
            + (f" (control {one.control.value:{number_format(one)}})" if one.control else "")
            for one in result.measures
        ]
        faults = [*(problem.message for problem in result.problems), *result.notes[:-1]]
        print(entry, *figures, *faults, f"{time.process_time() - began:.1f} CPU s", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
