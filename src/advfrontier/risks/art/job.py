"""One of ART's entries on one model: the samples, the model as ART's estimator, and the verified results."""

import contextlib
import copy
import inspect
import io
import pkgutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from numpy.typing import NDArray
from torch import Tensor, nn

from advfrontier.engine.problem import Problem, open_problem
from advfrontier.errors import InputError, ModelError, describe, needed, refusing, unknown_choice
from advfrontier.metrics.statistics import share, unpaired_fall
from advfrontier.models.inside import last_layer_input
from advfrontier.models.loaders.estimators import is_estimator
from advfrontier.models.loading import load_model
from advfrontier.models.model import seed_models
from advfrontier.risks.art import ENTRIES, Settings
from advfrontier.risks.risk import Conditions
from advfrontier.runs.findings import Finding
from advfrontier.runs.manifest import channel_axis, spread
from advfrontier.runs.risks import Estimate, Measure, RiskResult, if_guessing
from advfrontier.threats.norms import norms_on


class Frame:
    def __init__(self, problem: Problem, as_images: bool) -> None:
        metadata, own = problem.data.domain, problem.data.shape
        low, high = (spread(edge, own, "domain") for edge in (metadata.low, metadata.high))
        self.low, self.width = (
            torch.from_numpy(values).float().to(problem.classifier.model.device)
            for values in (low, np.where(high > low, high - low, 1))
        )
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

    def rows(self, unit: Tensor | NDArray[Any]) -> Tensor:
        given = unit if isinstance(unit, Tensor) else torch.from_numpy(np.array(unit, np.float32))
        shaped = given.to(self.low).reshape(-1, *self.shape)
        return self.low + (shaped.movedim(1, -1) if self._moves else shaped).flatten(1) * self.width

    def moved(self, clean: Tensor, unit: Tensor | NDArray[Any]) -> Tensor:
        """Like `rows`, but a feature that ART left alone keeps its bits, which matters in l0."""
        points = self.rows(unit)
        return torch.where((points - clean).abs() <= 1e-6 * self.width, clean, points)


_STRETCHES = (0.0, 1e-5, 1e-4, 1e-3, 1e-2)
_ROUNDING = 1e-4


class ArtError(ModelError):
    """A run of ART gave nothing that can be judged."""


class _OutOfCallsError(BaseException):
    """It passes through ART's own handlers."""


class Job:
    def __init__(self, settings: Settings, conditions: Conditions, problem: Problem) -> None:
        self.settings, self.conditions, self.problem = settings, conditions, problem
        self.entry, self.classifier = ENTRIES[settings.entry], problem.classifier
        self.device = self.classifier.model.device
        self.x = torch.from_numpy(problem.samples.flat(range(len(problem.samples)))).to(self.device)
        self.y = torch.from_numpy(problem.labels).to(self.device)
        self.frame = Frame(problem, as_images="images" in self.entry.needs)
        self.logits = self.classifier.true_logits(self.x)
        self.classes = self.logits.shape[1]
        self.norm = settings.norm or (*self.entry.norms, "linf")[0]
        self.rng = np.random.default_rng(conditions.seed)
        self._calls_left: int | None = None

    def check_needs(self) -> None:
        name, needs = self.settings.entry, self.entry.needs
        if "scores" in needs and self.classifier.adapter.kind == "labels":
            raise InputError(f"{name} needs scores, and the model gives labels. Try boundary or sign-opt.")
        if "gradients" in needs and not self.classifier.has_gradients:
            raise InputError(f"{name} needs gradients, and the model has none. Choose an entry without.")

    @cached_property
    def estimator(self) -> Any:
        """The scikit-learn object itself, or None."""
        if self.classifier.model.for_table is None:
            return None
        owner = getattr(load_model(self.settings.model, self.conditions.options).original, "__self__", None)
        return owner if is_estimator(owner) else None

    def is_estimator(self, *kinds: str) -> bool:
        return any(kind.__name__ in kinds for kind in type(self.estimator).__mro__)

    @property
    def radius(self) -> float:
        """`eps` in ART's box, which runs from 0 to 1."""
        return (self.settings.eps or 0.0) / (1 if self.norm == "l0" else self.problem.domain.unit)

    def correct(self, rows: range) -> Tensor:
        index = torch.as_tensor(rows[: max(len(self.x) - rows.start, 0)], device=self.device).long()
        index = index[self.logits[index].argmax(1) == self.y[index]]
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

    def judge(self, index: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The valid points that fool the user's own model, and their distances: infinite where none does.

        Many attacks stop on the boundary itself, so a point may be moved outwards by up to 1%.
        """
        clean, margin = self.x[index], min(self.problem.model_metadata().tolerance / 2, 0.5)
        kept, fooled = clean.clone(), torch.zeros_like(index, dtype=torch.bool)
        for stretch in _STRETCHES:
            if fooled.all():
                break
            tried = self.valid(clean, points, stretch)
            logits = self.classifier.true_logits(tried)
            lead = logits.amax(1) - logits.gather(1, self.y[index, None])[:, 0]
            fresh = (lead > margin) & logits.isfinite().all(1) & ~fooled
            kept[fresh], fooled = tried[fresh], fooled | fresh
        return kept, self.distances(clean, kept).masked_fill(~fooled.cpu(), torch.inf)

    def build(
        self, *first: Any, fixed: dict[str, Any] | None = None, later: Sequence[str] = (), **ours: Any
    ) -> Any:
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


@contextlib.contextmanager
def elsewhere() -> Iterator[None]:
    """For code that keeps files in the working folder."""
    with TemporaryDirectory(prefix="advfrontier-") as scratch, contextlib.chdir(scratch):
        yield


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


def share_of(flags: Iterable[Any]) -> Estimate:
    outcomes = [bool(flag) for flag in flags]
    return share(sum(outcomes), len(outcomes))


def success(description: str, flags: Iterable[Any], control: Iterable[Any], of_control: str) -> Measure:
    return Measure(
        name="success",
        description=description,
        estimate=share_of(flags),
        control=share_of(control),
        control_description=of_control,
    )


def unless_it_worked(job: Job, measure: Measure) -> tuple[Finding, ...]:
    """An attack that does no better than its control says little about the model."""
    both = (measure.estimate, measure.control or measure.estimate)
    counts = [count for one in both for count in (round(one.value * one.samples), one.samples)]
    if unpaired_fall(*counts) < 0.05:
        return ()
    return (found_nothing(f"ART's {job.settings.entry} did not clearly beat its control"),)


def found_nothing(what: str) -> Finding:
    return Finding(
        check="weak",
        message=f"{what}. That is weak evidence, and does not show that the model is safe.",
        next_step="Strengthen it with --set, or use a native attack.",
    )


def save(job: Job, name: str, **arrays: Any) -> tuple[str, ...]:
    np.savez_compressed(job.conditions.folder / name, **arrays)
    return (name,)


_TESTED_VERSION = "1.20.1"
_ONE_ATTACK = "This is one attack. Where it failed, a stronger one may succeed."
_LEAST_LOADED = 200
"""Samples beyond those attacked serve as starting points and guides."""


def measure(settings: Settings, conditions: Conditions) -> RiskResult:
    entry = ENTRIES[settings.entry]
    plain_goal = replace(conditions.options, target=None, top_k=1, abstain=None)
    limit = max(3 * settings.samples, _LEAST_LOADED) if "samples" in entry.takes else None
    with (
        warnings.catch_warnings(action="ignore"),
        open_problem(settings.model, settings.data, limit, plain_goal) as problem,
    ):
        if problem.classifier.is_random:
            raise InputError("The model is random, so one pass cannot judge ART's points. Use `evaluate`.")
        art, *_ = (needed(name, settings.entry, "'advfrontier[art]'") for name in ("art", *entry.packages))
        job = Job(settings, replace(conditions, options=plain_goal), problem)
        job.check_needs()
        seed_models(conditions.seed)
        result: RiskResult = pkgutil.resolve_name(f"{__package__}.{entry.runner}")(job)
    untested = f"This is ART {art.__version__}. Only {_TESTED_VERSION} has been tested."
    notes = (*result.notes, _ONE_ATTACK, *[untested] * (art.__version__ != _TESTED_VERSION))
    guessing = if_guessing(job.y.cpu(), job.logits.argmax(1).cpu(), job.classes) if settings.is_gated else []
    return result.model_copy(update={"notes": notes, "problems": (*result.problems, *guessing)})
