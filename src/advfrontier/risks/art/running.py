"""Running one of ART's entries: the samples in its units, the model as its estimator, and verification."""

import contextlib
import copy
import inspect
import io
import pkgutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from numpy.typing import NDArray
from torch import Tensor, nn

from advfrontier.data.drawing import are_first, drawing_fact, fair_rows
from advfrontier.engine.problem import Problem, open_problem
from advfrontier.engine.verification import verify
from advfrontier.errors import InputError, ModelError, describe, needed, refusing, unknown_choice
from advfrontier.metrics.statistics import unpaired_fall
from advfrontier.models.inside import layer_input
from advfrontier.models.loaders.estimators import is_estimator
from advfrontier.models.model import seed_models
from advfrontier.risks import Conditions, RiskResult
from advfrontier.risks.art import ENTRIES, ArtSettings
from advfrontier.risks.models import BATCH, plain_goal
from advfrontier.risks.report import RiskOutput, share_of
from advfrontier.runs.manifest import channel_axis, spread
from advfrontier.runs.table import NO_CLASS
from advfrontier.solvers.ledger import Shard
from advfrontier.threats.norms import norms_on

Array = NDArray[Any]
Parameters = dict[str, Any]

_MOST_STRETCH = 0.0103
"""Many attacks stop on the boundary itself, so verification may move a point outwards by about 1%."""
_ROUNDING = 1e-4
_ALL = slice(None)
_FAR_BEHIND = 30.0
_TESTED_VERSION = "1.20.1"
_LEAST_LOADED = 200
"""Samples beyond those attacked serve as starting points and guides."""


class UnitScaling:
    """Between flat rows in the user's units and ART's arrays, which are in 0..1 with the channels first."""

    def __init__(self, problem: Problem, as_images: bool) -> None:
        spec, own = problem.data.domain, problem.data.shape
        low, high = (spread(edge, own, "domain") for edge in (spec.low, spec.high))
        edges = np.stack([low, np.where(high > low, high - low, 1)])
        self.low, self.width = torch.from_numpy(edges).float().to(problem.classifier.model.device).unbind()
        if as_images and len(own) not in (2, 3):
            raise InputError(f"This entry is for images, and a sample has shape {own}. Choose another.")
        self._own, self._moves = own, as_images and len(own) == 3 and channel_axis(own) not in (0, None)
        self.shape = (own[2], *own[:2]) if self._moves else (1, *own) if as_images and len(own) == 2 else own

    def unit(self, rows: Tensor, clips: bool = True) -> Tensor:
        scaled = ((rows - self.low) / self.width).view(-1, *self._own)
        scaled = scaled.clamp(0, 1) if clips else scaled
        return (scaled.movedim(-1, 1) if self._moves else scaled).reshape(-1, *self.shape).contiguous()

    def array(self, rows: Tensor, clips: bool = True) -> NDArray[np.float32]:
        return self.unit(rows, clips).detach().cpu().numpy()

    def rows(self, unit: Tensor | Array) -> Tensor:
        given = unit if isinstance(unit, Tensor) else torch.from_numpy(np.array(unit, np.float32))
        shaped = given.to(self.low).reshape(-1, *self.shape)
        return self.low + (shaped.movedim(1, -1) if self._moves else shaped).flatten(1) * self.width

    def moved(self, clean: Tensor, unit: Tensor | Array) -> Tensor:
        """Like `rows`, but a feature that ART left alone keeps its bits, which matters in l0."""
        points = self.rows(unit)
        return torch.where((points - clean).abs() <= 1e-6 * self.width, clean, points)


class ArtError(ModelError):
    """A run of ART gave nothing that can be verified."""


class _OutOfCallsError(BaseException):
    """It passes through ART's own handlers."""


class ArtRun:
    """What every entry works with. It adds its figures to `report`."""

    def __init__(self, settings: ArtSettings, conditions: Conditions, problem: Problem) -> None:
        self.settings, self.conditions, self.problem = settings, conditions, problem
        self.entry, self.classifier = ENTRIES[name := settings.entry], problem.classifier
        self.device, self.method = self.classifier.model.device, name.replace("-", "_")
        self.x = torch.from_numpy(problem.samples.flat(range(len(problem.samples)))).to(self.device)
        self.y = torch.from_numpy(problem.labels).to(self.device)
        self.scaling = UnitScaling(problem, as_images="images" in self.entry.needs)
        self.logits = self.classifier.true_logits(self.x)
        self.classes = self.logits.shape[1]
        self.norm = settings.norm or (*self.entry.norms, "linf")[0]
        self.rng = np.random.default_rng(conditions.seed)
        self._tolerance = min(problem.model_metadata().tolerance, 1)
        self.report = RiskOutput()
        self.is_first = torch.zeros_like(self.y, dtype=torch.bool)
        """A sample that repeats an earlier one is no further trial."""
        self.is_first[self.report.without_repeats(self.x.cpu())] = True
        self._calls_left: int | None = None
        if "scores" in self.entry.needs and self.classifier.adapter.kind == "labels":
            raise InputError(f"{name} needs scores, and the model gives labels. Try boundary or sign-opt.")
        if "gradients" in self.entry.needs and not self.classifier.has_gradients:
            raise InputError(f"{name} needs gradients, and the model has none. Choose an entry without.")
        owner = getattr(problem.origin.model.original, "__self__", None)
        self.estimator: Any = owner if is_estimator(owner) else None
        """The scikit-learn object itself, or None."""

    def is_estimator(self, *kinds: str) -> bool:
        return any(kind.__name__ in kinds for kind in type(self.estimator).__mro__)

    @property
    def radius(self) -> float:
        """`eps` in ART's box, which runs from 0 to 1."""
        return (self.settings.eps or 0.0) / (1 if self.norm == "l0" else self.problem.domain.unit)

    def correct(self, among: Tensor | slice = _ALL) -> Tensor:
        """The places of the different samples, among these, that the model gets right."""
        index = torch.arange(len(self.x), device=self.device)[among]
        index = index[((self.logits.argmax(1) == self.y) & self.is_first)[index]]
        if not len(index):
            raise InputError("The model gets none of these samples right. Check the labels and the scaling.")
        return index

    def one_hot(self, labels: Tensor, classes: int | None = None) -> NDArray[np.float32]:
        return torch.eye(classes or self.classes)[labels.cpu()].numpy()

    def valid(self, clean: Tensor, points: Tensor, stretch: float = 0.0) -> Tensor:
        """Within the bounds, with fixed features, whole numbers and categories respected."""
        domain = self.problem.domain
        return domain.place(clean, (1 + stretch) * domain.offset(points, clean))

    def distances(self, clean: Tensor, points: Tensor) -> Tensor:
        change = self.problem.domain.change(points.cpu().numpy(), clean.cpu().numpy())
        return norms_on(self.problem.data)[self.norm].size(change).view(-1).double()

    def within_eps(self, distances: Tensor) -> Tensor:
        return distances.isfinite() & (distances <= (self.settings.eps or torch.inf) * (1 + _ROUNDING))

    def verified(self, index: Tensor, points: Tensor, most: float = _MOST_STRETCH) -> tuple[Tensor, Tensor]:
        """The points, moved outwards by up to the share `most`, and whether each fools the model."""
        tolerance, places = torch.full_like(self.logits[:, :1], self._tolerance), index.cpu().numpy()
        ids, domain = np.arange(len(self.x)), self.problem.domain
        shard = Shard(ids, self.x, self.y[:, None], self.logits, tolerance, domain)
        moved, predicted = verify(self.classifier, shard, places, points, BATCH, most)
        return moved, torch.from_numpy(predicted != NO_CLASS).to(self.device)

    def add_success(self, description: str, flags: Any, control: Any, of_control: str) -> None:
        self.report.add("success", description, share_of(flags), share_of(control), of_control)

    def add_tested_success(self, description: str, flags: Any, control: Any, of_control: str) -> None:
        """An attack that does no better than its control says little about the model."""
        self.add_success(description, flags, control, of_control)
        if not unpaired_fall(int(sum(flags)), len(flags), int(sum(control)), len(control)) < 0.05:
            self.found_nothing(f"ART's {self.settings.entry} did not clearly beat its control")

    def found_nothing(self, what: str) -> None:
        message = f"{what}. That is weak evidence, and does not show that the model is safe."
        self.report.add_problem("weak", message, "Strengthen it with --set, or use a native attack.")

    def save(self, name: str, **arrays: Any) -> None:
        self.report.save(self.conditions.folder / name, **arrays)

    def build(self, *first: Any, fixed: Parameters | None = None, later: Any = (), **ours: Any) -> Any:
        """ART's object. The user's parameters go over `ours`, but may not touch `first` or `fixed`.

        Those named in `later` are for one of its methods.
        """
        kind = pkgutil.resolve_name(f"art.{self.entry.art_class}")
        names = list(inspect.signature(kind).parameters)[len(first) :]
        quiet = {name: False for name in ("targeted", "verbose") if name in names} | (fixed or {})
        free = [name for name in names if name not in quiet]
        given = {name: value for name, value in self.settings.set.items() if name not in later}
        if unknown := [name for name in given if name not in free]:
            if not free:
                raise InputError(f"{self.settings.entry} has no parameter to set. Leave out --set.")
            raise unknown_choice(f"parameter of {kind.__name__}", unknown[0][:60], [*free, *later])
        with refusing(f"ART's {kind.__name__} refuses these settings", "Change them with --set."):
            return kind(*first, **{**self.entry.defaults, **ours, **given, **quiet})

    def reseed(self, place: int) -> None:
        """ART draws from the global generators."""
        seed_models((self.conditions.seed * 1_000_003 + place + 1) % 2**63)

    def tick(self) -> None:
        """Called whenever ART calls on us."""
        self.conditions.check_time()
        if self._calls_left is not None:
            self._calls_left -= 1
            if self._calls_left < 0:
                raise _OutOfCallsError

    @contextlib.contextmanager
    def in_art(self) -> Iterator[None]:
        """Some of its loops have no end, and it prints and draws bars unasked."""
        self._calls_left, unread = self.settings.max_calls, io.StringIO()
        try:
            with contextlib.redirect_stdout(unread), contextlib.redirect_stderr(unread):
                yield
        except (InputError, ModelError):
            raise
        except _OutOfCallsError:
            raise ArtError(f"ART was stopped after --max-calls, {self.settings.max_calls:,}.") from None
        except Exception as error:
            raise ArtError(f"ART raised {describe(error)}.") from error
        finally:
            self._calls_left = None


class ArtModule(nn.Module):
    """Takes ART's arrays. With `weights`, ART sees the model's parameters and can differentiate in them."""

    def __init__(self, run: ArtRun, pads: bool, weights: bool) -> None:
        super().__init__()
        self.run, self.classes = run, max(run.classes, 3) if pads else run.classes
        self.features = nn.Identity()  # ART asks for a layer by the name of a child
        own = run.classifier.model.forward
        self._forward = (own if weights else run.classifier.searched,)
        if isinstance(own, nn.Module):
            for parameter in own.parameters():
                parameter.requires_grad_(weights and parameter.is_floating_point())
        if weights:
            self.weights = nn.ParameterList(self._used(own))

    def forward(self, unit: Tensor) -> Tensor:
        logits = self.logits(unit)
        return logits.softmax(1) if "probabilities" in self.run.entry.needs else logits

    def logits(self, unit: Tensor) -> Tensor:
        self.run.tick()
        logits = self.run.classifier.logits(self.run.scaling.rows(unit), *self._forward).to(unit.device)
        if self.classes > logits.shape[1]:  # several attacks refuse two classes
            logits = torch.cat([logits, logits.detach().amin(1, keepdim=True) - _FAR_BEHIND], 1)
        self.last_logits = logits
        return logits

    def hidden(self, unit: Tensor) -> Tensor:
        run, name = self.run, self.run.settings.layer
        run.tick()
        own, rows = run.classifier.model.forward, run.scaling.rows(unit)
        if name is None:
            features = run.classifier.logits(rows, layer_input(run.classifier, last=True))
        else:
            layers = dict(own.named_modules()) if isinstance(own, nn.Module) else {}
            if not name or name not in layers:
                raise unknown_choice("layer", name[:60], list(layers)[1:100] or ["none: leave out --layer"])
            seen: list[Any] = []
            with layers[name].register_forward_hook(lambda _, __, output: seen.append(output)):
                run.classifier.logits(rows, own)
            features = seen[-1].flatten(1) if seen and isinstance(seen[-1], Tensor) else rows[:, :0]
        if not features.shape[1]:
            raise InputError("No hidden features can be read from the model. Name a module with --layer.")
        return features.float().to(unit.device)

    def _used(self, own: object) -> list[Tensor]:
        found = [one for one in own.parameters() if one.requires_grad] if isinstance(own, nn.Module) else []
        if not found:
            raise InputError(f"{self.run.settings.entry} needs a torch module with parameters. Give one.")
        total = self.logits(self.run.scaling.unit(self.run.x[:2])).sum()
        gradients = torch.autograd.grad(total, found, allow_unused=True)
        return [one for one, gradient in zip(found, gradients, strict=True) if gradient is not None]


class Estimator(PyTorchClassifier):  # type: ignore[misc]
    def __init__(self, run: ArtRun, pads: bool = False, weights: bool = False) -> None:
        def from_logits(_: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(module.last_logits, labels.float(), reduction="sum")

        self.module = module = ArtModule(run, pads, weights)
        loss = from_logits if "probabilities" in run.entry.needs else nn.CrossEntropyLoss()
        shape, device = run.scaling.shape, "gpu" if run.device.type == "cuda" else "cpu"
        super().__init__(module, loss, shape, module.classes, clip_values=(0, 1), device_type=device)

    def predict(self, x: Array, *_: Any, **__: Any) -> Array:
        """ART's own builds a loader for each call, which costs more than a small model does."""
        with torch.no_grad():
            parts = torch.from_numpy(np.array(x, np.float32)).split(BATCH)
            return torch.cat([self.module(part) for part in parts]).numpy()

    def get_activations(
        self, x: Any, layer: Any = None, batch_size: int = 128, framework: bool = False
    ) -> Any:
        if framework:
            return self.module.hidden(torch.as_tensor(x, device=self.device))
        with torch.no_grad():
            return torch.cat([self.module.hidden(part) for part in torch.as_tensor(x).split(BATCH)]).numpy()


def as_scikit_learn(run: ArtRun, *kinds: str, spare_column: bool = False) -> Any:
    """ART's wrapper of a copy of the estimator, which takes rows in the user's units."""
    if not run.is_estimator(*kinds):
        raise InputError(f"{run.settings.entry} is for scikit-learn's {' or '.join(kinds)}. Give one.")
    model, rows = copy.deepcopy(run.estimator), run.x.numpy()
    vars(model).pop("feature_names_in_", None)
    fits, answers = rows.shape[1] == model.n_features_in_, run.logits.argmax(1).numpy()
    if not (fits and np.array_equal(np.searchsorted(model.classes_, model.predict(rows)), answers)):
        cause = "ART would give the estimator the rows as they are, and it then answers otherwise"
        raise InputError(f"{cause}. Give its columns in its own order, without --mean or --std.")
    model.classes_ = np.arange(len(model.classes_))
    model.n_features_in_ += spare_column
    low = run.scaling.low.numpy()
    return SklearnClassifier(model, None if spare_column else (low, low + run.scaling.width.numpy()))


def measure(settings: ArtSettings, conditions: Conditions) -> RiskResult:
    entry, options = ENTRIES[settings.entry], plain_goal(conditions.options)
    limit = max(3 * settings.samples, _LEAST_LOADED) if "samples" in entry.takes else None
    with (
        warnings.catch_warnings(action="ignore"),
        open_problem(settings.model, settings.data, limit, options) as problem,
    ):
        problem.samples.check_are_plain("ART")
        if problem.classifier.is_random:
            raise InputError("The model is random, so one pass cannot verify ART's points. Use `evaluate`.")
        art, *_ = (needed(name, settings.entry, "'advfrontier[art]'") for name in ("art", *entry.packages))
        # The entries attack the first of the samples, and the others serve them.
        attacked = fair_rows(problem.labels, settings.samples if limit else None)
        order = np.concatenate([attacked, np.delete(np.arange(len(problem.labels)), attacked)])
        run = ArtRun(settings, replace(conditions, options=options), problem.taking(order))
        if problem.samples.rows is not None or not are_first(attacked):
            run.report.facts.append(drawing_fact(len(attacked), problem.samples.total or len(order)))
        seed_models(conditions.seed)
        function = "measure" if entry.module == "evasion" else run.method
        pkgutil.resolve_name(f"{__package__}.{entry.module}:{function}")(run)
    run.report.facts.append("This is one attack. Where it failed, a stronger one may succeed.")
    if art.__version__ != _TESTED_VERSION:
        run.report.facts.append(f"This is ART {art.__version__}. Only {_TESTED_VERSION} has been tested.")
    labels, predicted = (one[run.is_first].cpu() for one in (run.y, run.logits.argmax(1)))
    run.report.check_accuracy(labels, predicted, run.classes, settings.is_gated)
    return run.report.result(*entry.topics)
