"""The user's model as ART's estimators."""

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from numpy.typing import NDArray
from torch import Tensor, nn

from advfrontier.errors import InputError, unknown_choice
from advfrontier.models.layer_inputs import last_layer_input
from advfrontier.risks.art.job import Job

_FAR_BEHIND = 30.0


class View(nn.Module):
    """Takes ART's arrays. With `weights`, ART sees the model's parameters and can differentiate in them."""

    def __init__(self, job: Job, pads: bool = False, weights: bool = False) -> None:
        super().__init__()
        self.job, self.classes = job, max(job.classes, 3 * pads)
        self.features = nn.Identity()  # ART asks for a layer by the name of a child
        own = job.classifier.model.forward
        self._runs = (own if weights else job.classifier.searched,)
        if isinstance(own, nn.Module):
            for parameter in own.parameters():
                parameter.requires_grad_(weights and parameter.is_floating_point())
        if weights:
            self.weights = nn.ParameterList(self._used(own))

    def forward(self, unit: Tensor) -> Tensor:
        logits = self.logits(unit)
        return logits.softmax(1) if self.job.entry.probabilities else logits

    def logits(self, unit: Tensor) -> Tensor:
        self.job.tick()
        logits = self.job.classifier.logits(self.job.frame.rows(unit), *self._runs).to(unit.device)
        if self.classes > logits.shape[1]:  # several attacks refuse two classes
            logits = torch.cat([logits, logits.detach().amin(1, keepdim=True) - _FAR_BEHIND], 1)
        self.last_logits = logits
        return logits

    def hidden(self, unit: Tensor) -> Tensor:
        job, name = self.job, self.job.settings.layer
        job.tick()
        own, rows = job.classifier.model.forward, job.frame.rows(unit)
        if name is None:
            features = job.classifier.logits(rows, last_layer_input(job.classifier))
        else:
            layers = dict(own.named_modules()) if isinstance(own, nn.Module) else {}
            if not name or name not in layers:
                raise unknown_choice("layer", name[:60], list(layers)[1:100] or ["none: leave out --layer"])
            seen: list[Any] = []
            with layers[name].register_forward_hook(lambda _, __, output: seen.append(output)):
                job.classifier.logits(rows, own)
            features = seen[-1].flatten(1) if seen and isinstance(seen[-1], Tensor) else rows[:, :0]
        if not features.shape[1]:
            raise InputError("No hidden features can be read from the model. Name a module with --layer.")
        return features.float().to(unit.device)

    def _used(self, own: object) -> list[Tensor]:
        found = [one for one in own.parameters() if one.requires_grad] if isinstance(own, nn.Module) else []
        if not found:
            raise InputError(
                f"{self.job.settings.entry} needs the model's parameters. Give a torch module that has them."
            )
        total = self.logits(self.job.frame.unit(self.job.x[:2])).sum()
        slopes = torch.autograd.grad(total, found, allow_unused=True)
        return [one for one, slope in zip(found, slopes, strict=True) if slope is not None]


class Estimator(PyTorchClassifier):  # type: ignore[misc]
    def __init__(self, view: View) -> None:
        def from_logits(_: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(view.last_logits, labels.float(), reduction="sum")

        self.view = view
        loss = from_logits if view.job.entry.probabilities else nn.CrossEntropyLoss()
        device = "gpu" if view.job.device.type == "cuda" else "cpu"
        super().__init__(
            view, loss, view.job.frame.shape, view.classes, clip_values=(0, 1), device_type=device
        )

    def predict(self, x: NDArray[Any], *_: Any, **__: Any) -> NDArray[Any]:
        """ART's own builds a loader for each call, which costs more than a small model does."""
        with torch.no_grad():
            parts = torch.from_numpy(np.array(x, np.float32)).split(256)
            return torch.cat([self.view(part) for part in parts]).numpy()

    def get_activations(
        self, x: Any, layer: Any = None, batch_size: int = 128, framework: bool = False
    ) -> Any:
        if framework:
            return self.view.hidden(torch.as_tensor(x, device=self.device))
        with torch.no_grad():
            return torch.cat([self.view.hidden(part) for part in torch.as_tensor(x).split(256)]).numpy()


def as_scikit_learn(job: Job, *kinds: str, spare_column: bool = False) -> Any:
    """ART's wrapper of a copy of the estimator, which takes rows in the user's units."""
    if not job.is_estimator(*kinds):
        raise InputError(
            f"{job.settings.entry} is for scikit-learn's {' or '.join(kinds)}. Give one of them."
        )
    model, rows = copy.deepcopy(job.estimator), job.x.numpy()
    vars(model).pop("feature_names_in_", None)
    is_alike = rows.shape[1] == model.n_features_in_ and np.array_equal(
        np.searchsorted(model.classes_, model.predict(rows)), job.logits.argmax(1).numpy()
    )
    if not is_alike:
        raise InputError(
            "ART would feed the estimator the rows as they are, and it then answers otherwise. Give its "
            "columns in its own order, without --mean or --std."
        )
    model.classes_ = np.arange(len(model.classes_))
    model.n_features_in_ += spare_column
    low = job.frame.low.numpy()
    return SklearnClassifier(model, None if spare_column else (low, low + job.frame.width.numpy()))
