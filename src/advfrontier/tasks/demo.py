"""The demo's data and networks.

The digits are the UCI set of Alpaydin and Kaynak, as scikit-learn ships it.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from sklearn.datasets import load_digits
from torch import Tensor, nn

from advfrontier.errors import refusing
from advfrontier.files import write_atomically
from advfrontier.models.training import fit, shuffled_batches
from advfrontier.solvers.pgd import pgd
from advfrontier.threats.norms import Linf

Labelled = tuple[Tensor, Tensor]

_TEST_SAMPLES = 256
_EPOCHS = 40
_PGD_STEPS = 5


def digits() -> tuple[Labelled, Labelled]:
    """A training set and a test set."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels).long()[order]
    return (x[_TEST_SAMPLES:], y[_TEST_SAMPLES:]), (x[:_TEST_SAMPLES], y[:_TEST_SAMPLES])


def trained_network(training: Labelled, radius: float, weights: Path) -> nn.Module:
    """Trained against PGD within this linf radius. The weights are kept, so that a second demo resumes."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    if weights.exists():
        with refusing(f"{weights} does not hold the demo's weights", "Use another folder."):
            network.load_state_dict(load_file(weights))
        return network.eval()
    x, y = training

    def loss(rows: Tensor) -> Tensor:
        inputs = _attacked(network, x[rows], y[rows], radius) if radius else x[rows]
        return F.cross_entropy(network(inputs), y[rows])

    fit(torch.optim.Adam(network.parameters(), lr=3e-3), shuffled_batches(len(y), 64, _EPOCHS), loss)
    write_atomically(weights, save(network.state_dict()))
    return network.eval()


def _attacked(network: nn.Module, x: Tensor, y: Tensor, radius: float) -> Tensor:
    start = (x - radius).clamp_min(0).lerp((x + radius).clamp_max(1), torch.rand_like(x)) - x
    step_sizes = [2 * radius / _PGD_STEPS] * _PGD_STEPS
    return pgd(lambda point: -F.cross_entropy(network(point), y), x, Linf(), radius, step_sizes, start)
