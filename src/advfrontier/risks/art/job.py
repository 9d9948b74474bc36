"""One entry on one model: the samples, the verdicts of the unmodified model, and ART's class."""

import contextlib
import inspect
import io
import pkgutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advfrontier.engine.problem import Problem
from advfrontier.errors import InputError, ModelError, describe, refusing, unknown_choice
from advfrontier.models.estimators import is_estimator
from advfrontier.models.loading import load_model
from advfrontier.models.model import seed_models
from advfrontier.risks import Conditions
from advfrontier.risks.art.entries import ENTRIES
from advfrontier.risks.art.frame import Frame
from advfrontier.risks.art.settings import Settings
from advfrontier.threats.catalogue import norms_on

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
        if "scores" in needs and self.classifier.reading.kind == "labels":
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
        clean, margin = self.x[index], min(self.problem.model_facts().tolerance / 2, 0.5)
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
