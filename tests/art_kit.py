"""Tiny trained models for the tests of the risk `art`. The command loads them from here by name."""

from functools import cache

import numpy as np
import torch
from problems import seeded
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import nn

SHAPES = {
    "image": (1, 6, 6),
    "table": (4,),
    "video": (2, 3, 16, 16),
    "wave": (2000,),
    "frame": (3, 12, 12),
}


@cache
def data(kind, seed=0, count=90):
    """Noise round a centre for each class. The table's last feature is 0 or 1, and tells of the class."""
    shape, rng, y = SHAPES[kind], np.random.default_rng(seed), np.arange(count) % 3
    centres = 0.5 + 0.08 * np.random.default_rng(9).choice([-1, 1], (3, *shape))
    if kind == "video":
        centres = np.broadcast_to(0.4 + 0.2 * np.eye(3)[:, None, :, None, None], (3, *shape))
    if kind == "frame":
        centres = np.broadcast_to(0.4 + 0.1 * np.eye(3)[:, :, None, None], (3, *shape))
    if kind == "wave":
        centres = 0.5 + 0.1 * np.sin(np.arange(1, 4)[:, None] * 0.3 * np.arange(shape[0]))
    if kind == "table":
        centres = 0.35 + 0.3 * np.eye(3, 4)
    x = (centres[y] + 0.08 * rng.standard_normal((count, *shape))).clip(0, 1).astype(np.float32)
    if kind == "table":
        x[:, 3] = y == 0
    return x, y


def fit(network, x, y, steps=40):
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    for _ in range(steps):
        gradients = torch.autograd.grad(
            nn.functional.cross_entropy(network(x), y), list(network.parameters())
        )
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter.data -= 0.5 * gradient
    return network.eval()


class Centred(nn.Module):
    def forward(self, x):
        return 4 * (x.flatten(1) - 0.5)


def train(x, y):
    features = x[0].size
    return fit(
        seeded(lambda: nn.Sequential(Centred(), nn.Linear(features, 12), nn.ReLU(), nn.Linear(12, 3))), x, y
    )


def fine_tune(x, y):
    """The last layer alone, on the features of `image`."""
    network = image()
    fit(network[3], network[:3](torch.as_tensor(x)).detach(), y, 100)
    return network


def image():
    return train(*data("image", 1))


def table():
    return train(*data("table", 1))


def nearest_centre(kind):
    """Linear, so that the least distances are known."""
    x, y = data(kind, 1)
    centres = torch.tensor(np.stack([x[y == label].mean(0).ravel() for label in range(3)]))
    layer = nn.Linear(centres.shape[1], 3)
    gain = 8 / (centres[0] - centres[1]).square().sum()
    layer.load_state_dict({"weight": gain * centres, "bias": -gain / 2 * centres.square().sum(1)})
    return nn.Sequential(nn.Flatten(), layer).eval()


def linear():
    return nearest_centre("image")


def frame():
    return nearest_centre("frame")


def video():
    return nearest_centre("video")


def wave():
    return nearest_centre("wave")


def two_layers():
    def build():
        network = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3))
        network[0].weight.data = 3 * torch.eye(3, 4) + 0.3 * torch.randn(3, 4)
        network[0].bias.data.fill_(-1)
        return fit(network, *data("table", 1))

    return seeded(build)


def encoder():
    network = image()
    return nn.ModuleDict({"backbone": network[:3], "projector": nn.Identity(), "classifier": network[3]})


def tree():
    return DecisionTreeClassifier(random_state=0).fit(*data("table"))


def neighbour():
    return KNeighborsClassifier(1).fit(*data("table"))


def logistic():
    return LogisticRegression(C=10).fit(*data("table"))


def bayes():
    x, y = data("table")
    return GaussianNB(var_smoothing=1e-2).fit(x.astype(float), y)


def survey():
    """The last feature mostly follows the first, and the label depends on both."""
    rng = np.random.default_rng(0)
    first = rng.random(200) < 0.5
    last = first ^ (rng.random(200) < 0.1)
    x = np.column_stack([first, rng.random(200), last]).astype(np.float32)
    return x, np.where(first, 1 + last, 0 + 3 * last)


def surveyed():
    return DecisionTreeClassifier(random_state=0).fit(*survey())


def binary():
    network = linear()
    network[1].weight.data, network[1].bias.data = network[1].weight.data[:2], network[1].bias.data[:2]
    return network


def channels_last():
    """For the images of `image`, in RGB from 0 to 255."""
    network = linear()
    return lambda x: network(x.mean(-1) / 255)


def labels_only():
    network = linear()
    return lambda x: network(x).argmax(1)


def ignoring(x, y):
    return image()


def memorising():
    return DecisionTreeClassifier(random_state=0).fit(*noise(1))


def noise(seed):
    rng = np.random.default_rng(seed)
    return rng.random((90, 4), np.float32), np.arange(90) % 3
