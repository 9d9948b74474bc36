"""Whole models as torch saves them: exported programs, TorchScript, and pickled modules."""

import importlib
import json
import warnings
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from advfrontier.errors import InputError
from advfrontier.models.devices import device_named
from advfrontier.models.loaders.quantised_torch import from_torch
from advfrontier.models.model import Model, from_callable, moved
from advfrontier.models.trained import load_network
from advfrontier.models.weights import pickle_refusal, read_checkpoint, without_pickle
from advfrontier.options import Options

_MOST_CONFIG_BYTES = 64 << 20


def load_torch_file(path: Path, options: Options) -> Model:
    device = device_named(options.device)
    if network := load_network(path):
        return replace(moved(from_callable(network), device), input_shape=network.architecture.shape)
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in members):
        return _exported(path, options, device)
    if any(name.endswith("/constants.pkl") for name in members):
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            return from_torch(torch.jit.load(path, map_location=device or "cpu"), device)
    stored = read_checkpoint(path, options.allow_pickle)
    if not isinstance(stored, nn.Module):
        raise InputError(
            f"{path} holds weights, but no architecture. Give file.py:function that builds the model, and "
            "this file as --weights."
        )
    return moved(from_torch(stored), device)


def _exported(path: Path, options: Options, device: torch.device | None) -> Model:
    if not options.allow_pickle and _holds_more_than_tensors(path):
        raise pickle_refusal(path)
    with without_pickle(options), path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        with suppress(ImportError):
            importlib.import_module("torch.ao.quantization.fx._decomposed")  # registers PT2E's operators
        program = torch.export.load(stream)
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise InputError(f"{path} has {len(inputs)} inputs. Export it with one, the batch.")
    rows, *sample = (size if isinstance(size, int) else None for size in inputs[0].meta["val"].shape)
    if device is not None:
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)  # the graph names devices too
    return replace(from_torch(program.module(), device, rows), input_shape=tuple(sample))


def _holds_more_than_tensors(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "aotinductor" in name:
                return True
            if name.endswith("_config.json"):
                with archive.open(name) as member:
                    text = member.read(_MOST_CONFIG_BYTES + 1)
                if len(text) > _MOST_CONFIG_BYTES or _uses_pickle(json.loads(text)):
                    return True
    return False


def _uses_pickle(document: dict[str, dict[str, dict[str, object]]]) -> bool:
    return any(payload.get("use_pickle") for payload in document.get("config", {}).values())
