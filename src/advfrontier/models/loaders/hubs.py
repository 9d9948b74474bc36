"""Models by name, with their own preprocessing. Distances are measured after the crop, in 0..1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advfrontier.config.problem import Options
from advfrontier.errors import InputError, needed, refusing
from advfrontier.models.loaders.torch_files import load_weights, without_pickle
from advfrontier.models.model import Model, from_callable

_FIX = "Check the name, and that the hub or its cache can be reached."


class Normalised(nn.Module):
    """A hub's network behind its own normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1))
        self.eval()

    def forward(self, batch: Tensor) -> Any:
        return self.network((batch - self.mean) / self.std)


def _timm(name: str, options: Options) -> Model:
    timm = needed("timm", f"timm:{name}")
    with refusing(f"timm cannot load {name}", _FIX):
        network = timm.create_model(name, pretrained=options.weights is None)
    load_weights(network, options)
    config = timm.data.resolve_model_data_config(network)
    geometry = timm.data.create_transform(**config, normalize=False)
    model = _normalising(network, config["mean"], config["std"], config["input_size"][0])
    return replace(model, crop=lambda image: geometry(image).numpy())


def _transformers(name: str, options: Options) -> Model:
    transformers = needed("transformers", f"hf:{name}")
    with refusing(f"transformers cannot load {name} as an image classifier", _FIX):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
    load_weights(network, options)
    if options.weights is None and (missing := sorted(loading["missing_keys"])):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}. Name a trained classifier.")

    def crop(image: Any) -> Any:
        pixels = processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0]
        return np.asarray(pixels).round().clip(0, 255).astype(np.uint8)

    rescaled = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    normalises = getattr(processor, "do_normalize", False)
    given = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    mean, std = ((np.ravel(values) / rescaled).tolist() for values in given)
    model = _normalising(network, mean, std, getattr(network.config, "num_channels", 3))
    names = tuple(name for _, name in sorted(network.config.id2label.items()))
    return replace(model, crop=crop, class_names=names)


def _robustbench(name: str, options: Options) -> Model:
    model, dataset, threat = [*name.split("/"), *("cifar10", "Linf")[name.count("/") :]][:3]
    zoo = needed("robustbench.utils", f"robustbench:{name}", "--no-deps robustbench")
    with refusing(f"RobustBench cannot load {name}", "Write it as NAME, or as NAME/DATASET/THREAT."):
        network = zoo.load_model(model, dataset=dataset, threat_model=threat)
    load_weights(network, options)
    return from_callable(network.eval())


def _normalising(network: nn.Module, mean: Sequence[float], std: Sequence[float], channels: int) -> Model:
    listed = (", ".join(f"{value:g}" for value in values) for values in (mean, std))
    step = "the model's own normalisation, by mean {} and std {}".format(*listed)
    model = from_callable(Normalised(network, mean, std))
    return replace(model, input_shape=(channels, None, None), preprocessing=(step,))


HUBS = {"timm": _timm, "hf": _transformers, "robustbench": _robustbench}


def load_from_hub(hub: str, name: str, options: Options) -> Model:
    if options.mean is not None or options.std is not None:
        raise InputError(f"{hub}:{name} normalises its inputs itself. Leave out --mean and --std.")
    with without_pickle(options):
        return HUBS[hub](name, options)
