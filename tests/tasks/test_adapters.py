"""Other libraries' attacks, against exact distances and beside our versions of them."""

import importlib.util

import numpy as np
import pytest
import torch
from problems import affine, exact_affine_distances, labelled, sizes

import advfrontier as af
from advfrontier.tasks.bench.libraries import LIBRARIES
from tests.tasks.test_bench import rows_of, stored

COARSE = {
    "torchattacks:cw",
    "torchattacks:sparsefool",
    "foolbox:pgd",
    "autoattack:square",
    "art:jsma",
    "art:apgd",
}


def adapter_or_skip(name):
    prefix, attack = name.split(":")
    library = LIBRARIES[prefix]
    if importlib.util.find_spec(library.module.split(".")[0]) is None:
        pytest.skip(f"needs `{library.install}`")
    return library.adapters[attack]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [f"{prefix}:{name}" for prefix in LIBRARIES for name in LIBRARIES[prefix].adapters]
)
def test_an_adapter_comes_near_the_exact_distance_within_its_cap(name, tmp_path):
    norm, linear = adapter_or_skip(name).norms[-1], affine(5, features=48)
    model = torch.nn.Sequential(torch.nn.Flatten(), linear)
    x, y = labelled(model, (3, 4, 4), 3)
    row = rows_of(af.benchmark(model, (x, y), [name], norm, budget=400, out=tmp_path), norm)[name]
    result = stored(tmp_path, name, norm)
    ratios = result.distances(norm) / exact_affine_distances(linear, x.flatten(1), y, norm)
    assert row["status"] == "done" and 0 < result.queries(norm).max() <= 400
    assert 1 <= ratios.min() <= (20 if name in COARSE else 1.5)
    found = np.isfinite(ratios)
    assert sizes(result.adversarials(norm) - x.numpy(), norm)[found] == pytest.approx(
        result.distances(norm)[found]
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "norm"),
    [
        ("deepfool", "adv-lib:deepfool", "l2"),
        ("deepfool", "adv-lib:deepfool", "linf"),
        ("superdeepfool", "adv-lib:superdeepfool", "l2"),
        *(("fab", "autoattack:fab-t", norm) for norm in ("l1", "l2", "linf")),
        ("cw", "foolbox:cw", "l2"),
        ("ead", "foolbox:ead", "l1"),
    ],
)
@pytest.mark.sampled(3)
def test_our_solver_is_as_tight_as_its_peer(problem, tmp_path, ours, theirs, norm):
    adapter_or_skip(theirs)
    af.benchmark(*problem, [ours, theirs], norm, budget=1000, out=tmp_path)
    mine, peer = (stored(tmp_path, name, norm).distances(norm)[1:] for name in (ours, theirs))
    assert np.isfinite(peer).all() and np.mean(mine / peer) <= 1.03
