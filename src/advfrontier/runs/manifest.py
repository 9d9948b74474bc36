"""What a run is of, its threat model, and how it was made."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, Final, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from advfrontier.config.documents import Strict
from advfrontier.errors import InputError
from advfrontier.runs import upgrade
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.findings import Finding, fact, warning
from advfrontier.runs.store import StoredDocument

VERSION: Final = 4
CROSS_CHECK = "random search"
"""The stage of a threat's search that shows, where gradients are needed, whether they misled."""
MOST_PARTS = 100_000
ABSTAINED = -2
"""Stands for the predicted class of a sample on which the model's confidence was too low."""
CLEAN_DRAWS = 101
"""A clean sample of a random model is correct if most of so many draws give its label."""
FRESH_DRAWS = 400
LEAST_FOOLED = 220
"""The fewest of those that the score test, at 5%, puts above one half."""
REUSED = "were reused from an earlier {}, once its stored outputs and points had been checked on this model."
_ROUNDING, _ROUNDING_WITH_STEPS = 2e-4, 0.02
"""Of the largest logit. Inside a model that rounds, another machine may put a value on the next step."""

Answer = tuple[float, float] | None
"""A fixed blend of all the logits at one point, and the largest of them. None if they were not finite."""
NormName = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,32}$")]


class GoalSpec(Strict):
    """What counts as a success."""

    target: str | None = None
    """Describes the targets. Each sample's own is stored with its input."""
    top_k: PositiveInt = 1
    abstain_class: NonNegativeInt | None = None
    abstain_below: PositiveFloat | None = None
    own_labels: bool = False

    def describe(self) -> str:
        truth = "its own clean prediction" if self.own_labels else "the label"
        rule = f"the model predicts {self.target or f'any class but {truth}'}"
        if self.top_k > 1:
            rule = f"{truth} is not in the model's top {self.top_k}"
        if self.abstain_class is not None:
            rule += f", and does not abstain by class {self.abstain_class}"
        if self.abstain_below is not None:
            rule += f", with a probability above {self.abstain_below:g}"
        return rule


class AttackClass(Strict):
    """The one class that is attacked, and the fair sample of all classes that its samples were taken from."""

    index: NonNegativeInt
    sha256: str
    """Of that sample."""
    sizes: tuple[NonNegativeInt, ...]
    """Its rows of each class."""
    starts: NonNegativeInt
    """How many rows of the other classes are stored as starting points."""

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not any(self.sizes[self.index : self.index + 1]):
            raise ValueError("the attacked class has no rows")
        return self


def class_name(index: int, classes: Mapping[str, int]) -> str:
    """A class with no name of its own goes by its index."""
    return next((name for name, place in classes.items() if place == index and name != "*"), str(index))


class CleanCounts(Strict):
    """How a model does with no attack."""

    samples: PositiveInt
    correct: NonNegativeInt
    abstained: NonNegativeInt
    is_constant: bool
    """Whether it gives one answer to samples of several classes."""

    @classmethod
    def of(cls, labels: NDArray[np.int64], predicted: NDArray[np.int64], goal: GoalSpec) -> Self:
        """A sample that was never read has -1 for both."""
        return cls(
            samples=len(labels),
            correct=int(np.sum((predicted == labels) & (labels != -1))),
            abstained=int(np.sum((predicted == ABSTAINED) | (predicted == goal.abstain_class))),
            is_constant=len(np.unique(predicted)) == 1 < len(np.unique(labels)),
        )

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if max(self.correct, self.abstained) > self.samples:
            raise ValueError("a count is above the number of samples")
        return self


def label_texts(labels: Iterable[Any]) -> list[str]:
    """Each label as text, so that 1, 1.0, True and "1" are one label."""
    return [f"{float(label):.15g}" if isinstance(label, Real | np.bool_) else str(label) for label in labels]


def channel_axis(shape: Sequence[int]) -> int | None:
    """The axis of one sample's channels: the first, unless only the last is short enough."""
    if len(shape) < 3:
        return None
    return len(shape) - 1 if shape[0] > 4 >= shape[-1] else 0


def spread(values: Sequence[float], shape: Sequence[int], what: str) -> NDArray[np.float64]:
    """One value for each feature, from one for all, for each channel, or for each feature."""
    features, axis = math.prod(shape), channel_axis(shape) or 0
    if len(values) in (1, features):
        return np.broadcast_to(np.array(values, float), features).copy()
    if len(values) != shape[axis]:
        raise InputError(
            f"The {what} has {len(values)} values, but a sample has shape {tuple(shape)}. Give one value, "
            "one for each channel, or one for each feature."
        )
    along = [-1 if k == axis else 1 for k in range(len(shape))]
    return np.broadcast_to(np.reshape(values, along), shape).astype(float).ravel()


class ModelMetadata(Strict):
    name: str
    sha256: str
    """Of its file, or of all that it holds."""
    weights_sha256: str | None = None
    """What earlier releases gave as the `sha256`. None if one of those wrote this."""
    surrogate_sha256: str | None = None
    classes: PositiveInt
    signature: list[float]
    """Some logits at four fixed points, or at the last of those for a heavy model."""
    answers: tuple[Answer, ...] = ()
    """At many fixed points off the data, unless the model is random."""
    tolerance: float
    """The least margin of a wrong logit that counts as a misclassification."""
    repairs: tuple[str, ...] = ()
    """What was done to its backward pass."""
    fidelity: float | None = None
    """The correlation of the changes that its gradient predicts with the real ones."""
    has_steps: bool = False
    """Whether it is known to round its input or the like."""
    draws: PositiveInt = 1
    """Passes that the search averages. Above 1 exactly if the model is random."""

    @property
    def first_sha256(self) -> str:
        """What ties files to it, whichever release wrote them."""
        return self.weights_sha256 or self.sha256

    def rounding_at(self, largest: NDArray[Any]) -> NDArray[Any]:
        """By how much another batch or machine may change logits, of which these are the largest."""
        share = _ROUNDING_WITH_STEPS if self.has_steps else _ROUNDING
        return np.asarray(np.maximum(share * largest, 4 * self.tolerance))

    def has_digest_of(self, other: "ModelMetadata") -> bool:
        if self.weights_sha256 and other.weights_sha256:
            return self.sha256 == other.sha256
        return self.first_sha256 == other.first_sha256

    def answers_like(self, other: "ModelMetadata") -> bool:
        """Wherever this one had an answer."""
        if (self.classes, self.draws > 1) != (other.classes, other.draws > 1):
            return False
        if self.answers and len(self.answers) == len(other.answers):
            old, new = (
                np.array([one or (np.nan, np.nan) for one in model.answers]) for model in (self, other)
            )
            is_near = (np.abs(old - new) <= self.rounding_at(old[:, 1:])).all(1)
            return bool(np.all(is_near | np.isnan(old[:, 0])))
        was, now = self.signature, other.signature
        if shared := min(len(was), len(now)):  # a brief examination has only the last point
            was, now = was[-shared:], now[-shared:]
        return len(was) == len(now) and np.allclose(was, now, rtol=0, atol=4 * self.tolerance)


class DataMetadata(Strict):
    sha256: str
    samples: Annotated[int, Field(gt=0, le=100_000_000)]
    shape: tuple[PositiveInt, ...]
    domain: DomainSpec = DomainSpec()
    goal: GoalSpec = GoalSpec()
    attack_class: AttackClass | None = None
    """If there is one, `sha256` and `samples` are of its samples alone."""

    @property
    def is_picture(self) -> bool:
        """Whether a sample can be saved as a PNG."""
        axis = channel_axis(self.shape)
        colours = len(self.shape) == 2 or (len(self.shape) == 3 and self.shape[axis or 0] in (1, 3))
        return colours and set(self.domain.low) == {0} and set(self.domain.high) == {1}

    def shards(self, size: int) -> list[range]:
        return [range(start, min(start + size, self.samples)) for start in range(0, self.samples, size)]

    def class_difference(self, other: "DataMetadata") -> str | None:
        was, now = (
            f"index {one.attack_class.index}" if one.attack_class else "none" for one in (self, other)
        )
        return None if was == now else f"the attack class ({was}; and {now})"

    def differs_in_other_rows(self, other: "DataMetadata") -> bool:
        return self.sha256 == other.sha256 and self.attack_class != other.attack_class

    def threat_difference(self, other: "DataMetadata") -> str | None:
        if difference := self.class_difference(other):
            return difference
        for name in ("domain", "goal"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs:
                keys = ", ".join(key for key, value in mine if value != getattr(theirs, key))
                was, now = mine.describe(), theirs.describe()
                return f"the {name}'s {keys}" + ("" if was == now else f" ({was}; and {now})")
        return None


class ThreatMetadata(Strict):
    """A threat beyond norms, and how it was searched."""

    description: str
    """Of its settings."""
    limit: Annotated[FiniteFloat, Field(gt=0)]
    """The largest strength that was searched."""
    unit: str
    tier: str
    is_universal: bool = False
    """Whether one perturbation serves all the samples. The results then hold at the limit alone."""
    signature: tuple[float, ...] = ()
    """The effect of a user's threat on a fixed image, since its code can change while its settings do not."""
    usual_gain: float | None = None
    """The most that a random search should add to gradients. None if queries alone cover the threat."""
    doubts: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By check: what is known of the model that makes it inconclusive if a sample is left unbroken."""

    def check_radius(self, name: str, radius: float | None) -> None:
        """Refuse a radius of which the search says nothing. None asks for the curve."""
        if radius is None and self.is_universal:
            raise InputError(f"{name} has no curve, since each radius needs a fit of its own.")
        if radius and (radius > self.limit or (self.is_universal and radius < self.limit)):
            reach = "at" if self.is_universal else "up to"
            raise InputError(
                f"{name} is searched {reach} {self.limit:.6g}, which says nothing of eps {radius:.6g}. "
                "Change the threat's settings, or give each radius its norm, as in linf=0.1."
            )

    def is_same(self, other: "ThreatMetadata") -> bool:
        if (self.description, len(self.signature)) != (other.description, len(other.signature)):
            return False
        return self.limit == other.limit and np.allclose(self.signature, other.signature, rtol=1e-3, atol=0)


class Settings(Strict):
    """Everything that shapes the results, apart from the budget. None of it may change within a run."""

    norms: Annotated[tuple[NormName, ...], Field(min_length=1)]
    """The norms, and then the names of any `threats`."""
    ensemble: str
    ensemble_sha256: str
    seed: int
    trajectories: bool
    focus: dict[NormName, float] | None
    """The one radius that matters in each norm, if the run was made for one."""
    fixed_radius: bool = False
    """Whether the attack searches within the focus alone, so that `unbroken` means robust only there."""
    part: tuple[NonNegativeInt, Annotated[int, Field(gt=0, le=MOST_PARTS)]] | None = None
    """With `--shard i/n`, the folder holds only the shards whose numbers leave i when divided by n."""
    threats: dict[NormName, ThreatMetadata] = Field(default_factory=dict)
    """Their tiers follow the budget."""


class MixedPrecision(Strict):
    dtype: Literal["float16", "bfloat16"]
    slack: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    """The further margin that a wrong logit needs in that precision."""


class Layout(Strict):
    """Chosen once and repeated on resuming, since another batch size or kernel rounds differently."""

    shard_samples: PositiveInt
    batch_rows: PositiveInt
    fast_copy: str
    mixed_precision: MixedPrecision | None = None

    @property
    def precision(self) -> str:
        return self.mixed_precision.dtype if self.mixed_precision else "full"


class Manifest(Strict):
    """The content of manifest.json, which docs/run-folder.md describes key by key."""

    format: Literal["advfrontier-run"] = "advfrontier-run"
    version: Literal[4] = VERSION
    model: ModelMetadata
    data: DataMetadata
    settings: Settings
    budget: PositiveInt
    by_need: bool = False
    """Whether each sample gets the queries that it needs. That stands for `budget`, which is then no cap."""
    layout: Layout
    environment: dict[str, str]
    notes: tuple[str, ...]
    """The text of each warning on the model."""
    doubts: tuple[str, ...]
    """The text of each finding on the model that makes the results inconclusive."""
    facts: tuple[str, ...] = ()
    """How the model and the data were understood and searched, where that is not obvious."""
    preprocessing: tuple[str, ...] = ()
    columns: Columns | None = None
    names: tuple[str, ...] = ()
    """What a schema calls the columns. It matters for an array, which has no `columns`."""
    classes: dict[str, int] = Field(default_factory=dict)
    """Each class's index, if the labels were names."""
    all_classes: CleanCounts | None = None
    """If one class is attacked: the clean figures, which its samples alone cannot give."""
    reviewed: bool
    """Whether the results await the checks in review.json before they stand."""
    check_passes: int
    """Passes spent on checking the model, over every start of this run."""
    stamp_key: str = ""
    """Of the model, the data and the settings when the run began. It is in the stamp of each of its files."""
    complete: bool = False
    """Whether all its files had been written, so that one that is missing has been lost."""
    reused: dict[str, int] = Field(default_factory=dict)
    """By norm, the samples whose results the latest start took over from an earlier one."""

    @property
    def given_budget(self) -> int | None:
        """The one to ask for, to resume the run."""
        return None if self.by_need else self.budget

    @property
    def attacked_class(self) -> str | None:
        """By name, if only one is attacked."""
        chosen = self.data.attack_class
        return None if chosen is None else class_name(chosen.index, self.classes)

    @property
    def effort(self) -> str:
        """Of each sample and norm, in words."""
        return "queries by need" if self.by_need else f"{self.budget:,} queries"

    def findings(self) -> list[Finding]:
        """What the checks on the model found before the search."""
        on_model = [Finding.from_text("model", text) for text in self.doubts]
        counts = ", ".join(f"{count:,} in {norm}" for norm, count in self.reused.items())
        reused = [f"Of {self.own_samples:,} samples, the results of {counts} {REUSED.format('start')}"]
        return [*on_model, *map(warning, self.notes), *map(fact, [*self.facts, *(reused if counts else ())])]

    def shards(self) -> list[range]:
        return self.data.shards(self.layout.shard_samples)

    def own_shards(self) -> dict[int, range]:
        """By number, those that this folder is to hold."""
        index, count = self.settings.part or (0, 1)
        return dict(list(enumerate(self.shards()))[index::count])

    @property
    def own_samples(self) -> int:
        return sum(map(len, self.own_shards().values()))

    def stamp(self, first_sample: int, content: str) -> str:
        """Tells a shard's file from a whole one that belongs elsewhere. `content` is a norm, or "inputs"."""
        subject = f"{self.model.first_sha256[:12]} {self.data.sha256[:12]}"
        return f"{subject} {first_sample} {content} {self.stamp_key}".rstrip()

    def differences(self, model: ModelMetadata, data: DataMetadata, settings: Settings) -> list[str]:
        """How a request differs from this run, in the user's terms."""
        found = subject_differences(self.model, self.data, model, data)
        # Other repairs are the release's own choice, and leave every stored point as good as it was.
        if ("surrogate" in model.repairs) != ("surrogate" in self.model.repairs):
            repairs = (" and ".join(one.repairs) or "its own" for one in (self.model, model))
            found.append(_changed("the model's backward pass", *repairs))
        elif (
            self.model.surrogate_sha256 not in (None, model.surrogate_sha256) and "surrogate" in model.repairs
        ):
            found.append("the surrogate")
        old = self.settings
        if set(settings.norms) != set(old.norms):
            found.append(_changed("the norms", " ".join(old.norms), " ".join(settings.norms)))
        elif settings.ensemble == old.ensemble and settings.ensemble_sha256 != old.ensemble_sha256:
            found.append(f"the definition of the ensemble {old.ensemble}")
        for name, threat in settings.threats.items():
            if name in old.threats and not threat.is_same(was := old.threats[name]):
                now = "with other code" if threat.description == was.description else threat.description
                found.append(_changed(f"the threat {name}", was.description, now))
        if settings.ensemble != old.ensemble:
            found.append(_changed("the ensemble or solver", old.ensemble, settings.ensemble))
        for name in ("seed", "trajectories", "focus"):
            if getattr(settings, name) != getattr(old, name):
                found.append(_changed(f"the {name} setting", getattr(old, name), getattr(settings, name)))
        if settings.part != old.part:
            parts = ("{}/{}".format(*one.part) if one.part else "none" for one in (old, settings))
            found.append(_changed("--shard", *parts))
        return found

    def is_of(self, model: ModelMetadata) -> bool:
        return self.model.has_digest_of(model) and self.model.answers_like(model)


def subject_differences(
    was: ModelMetadata, on: DataMetadata, model: ModelMetadata, data: DataMetadata
) -> list[str]:
    """How a model and its data differ from stored ones, in the user's terms."""
    found = []
    if not was.has_digest_of(model):
        found.append(_changed("the model", was.sha256[:12], model.sha256[:12], "sha256 "))
    if difference := on.class_difference(data):
        found.append(difference)
    elif data.samples != on.samples:
        found.append(_changed("the number of samples in the data", on.samples, data.samples))
    elif difference := on.threat_difference(data):
        found.append(difference)
    elif on.differs_in_other_rows(data):
        found.append("the data's other rows, which give the clean accuracy and the starting points")
    elif data != on:
        found.append(_changed("the data", on.sha256[:12], data.sha256[:12], "sha256 "))
    elif not was.answers_like(model):
        found.append("what the model does (it gives other outputs at fixed points)")
    return found


def _changed(what: str, old: object, new: object, unit: str = "") -> str:
    return f"{what} ({unit}was {old}, now {new})"


_FIX = "Restore it, or evaluate into another folder."
MANIFEST = StoredDocument(
    "manifest",
    Manifest,
    VERSION,
    64,
    _FIX,
    upgrade.manifest,
    name="manifest.json",
    describes=["shards", "review.json"],
)
