"""baseline.json, which says which samples survived an audit, and whether a later audit has fallen from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from advfrontier.config.audit import AuditPlan, DriftPlan, Tier
from advfrontier.config.documents import DocumentKind, Sealed
from advfrontier.engine.goals import Labels
from advfrontier.metrics.statistics import class_mean, paired_fall, share, unpaired_fall
from advfrontier.runs import upgrade
from advfrontier.runs.audit import Change, Drift, Moment, State
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.findings import Finding, warning
from advfrontier.runs.manifest import DataMetadata
from advfrontier.tasks.audit.classes import Flags
from advfrontier.tasks.audit.folder import BASELINE_NAME
from advfrontier.tasks.audit.gates import CERTIFIED, Survival

MOST_HISTORY = 200
_LARGE_FALL = 0.1
_Digits = Annotated[str, Field(pattern=r"^[01]+$")]


class Baseline(Sealed):
    format: Literal["advfrontier-baseline"]
    version: Literal[3]
    data: DataMetadata
    tier: Tier
    budget: PositiveInt
    threats: dict[str, str]
    """Each one's budget, in words."""
    survivors: dict[str, _Digits]
    """For `clean` and each threat, a digit for each sample."""
    certified: dict[str, _Digits]
    """Likewise, for each threat whose certified accuracy was asked for."""
    labels: tuple[NonNegativeInt, ...] | None
    """None if an earlier release wrote it."""
    clean_labels: tuple[NonNegativeInt, ...] | None = None
    """If only one class was attacked: those of the samples of all classes, which `clean` is then of."""
    rdi: FiniteFloat | None
    history: tuple[Moment, ...] = Field(min_length=1, max_length=MOST_HISTORY)
    """Oldest first. The last is the audit that this is of."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        clean = len(self.clean_labels) if self.clean_labels else self.data.samples
        wanted = dict.fromkeys(self.threats, self.data.samples) | {"clean": clean}
        has_labels = self.labels is None or len(self.labels) == self.data.samples
        if not has_labels or {name: len(digits) for name, digits in self.survivors.items()} != wanted:
            raise ValueError("its survivors do not match its threats and samples")
        if any(
            name not in self.threats or len(one) != self.data.samples for name, one in self.certified.items()
        ):
            raise ValueError("its certificates do not match its threats and samples")
        return self

    @property
    def _digits(self) -> dict[str, str]:
        """By measure."""
        return self.survivors | {CERTIFIED + name: digits for name, digits in self.certified.items()}

    def flags(self, measure: str) -> Flags:
        if measure == "union":
            return np.asarray(np.logical_and.reduce([self.flags(name) for name in self.threats]))
        return np.asarray(np.frombuffer(self._digits[measure].encode(), np.uint8) == ord("1"))

    def why_incomparable(self, plan: AuditPlan, data: DataMetadata, budget: int) -> str | None:
        """Why a fall could be hidden or made up, if it could."""
        was, now = self.threats, plan.threats.budgets()
        for name in was | now:
            if was.get(name) != now.get(name):
                return f"{name} was {was.get(name, 'not audited')} and is {now.get(name, 'not audited')}"
        if dropped := [name for name in self.certified if name not in plan.certified_threats()]:
            return f"{dropped[0]} was certified, and now has no `certify`"
        if difference := self.data.threat_difference(_as_if_alike(data, self.data, plan)):
            return f"it differs in {difference}"
        if 2 * data.samples < self.data.samples:
            return f"{data.samples:,} samples are too few to show a fall from its {self.data.samples:,}"
        tiers, tier = get_args(Tier), plan.attack.tier
        if tier != "fast" and (tiers.index(tier) < tiers.index(self.tier) or budget < self.budget):
            return f"its search ({self.tier}, {self.budget:,} queries) was stronger than this one"
        return None

    def drift_to(self, later: Self, measures: Mapping[str, Survival], plan: DriftPlan) -> Drift:
        """`measures` are those of the later audit: `clean`, each threat, `union`, and the certified ones."""
        is_paired = (self.data.sha256, self.data.samples) == (later.data.sha256, later.data.samples)
        names = [
            name for name in measures if name in self._digits or (name == "union" and len(self.threats) > 1)
        ]
        labels = np.array(later.labels)
        earlier = labels if is_paired else None if self.labels is None else np.array(self.labels)
        test = _FallTest(earlier, labels, is_paired, plan, len(names))
        tests = dict.fromkeys(names, test)
        if self.clean_labels and later.clean_labels:
            is_paired &= self.data.attack_class == later.data.attack_class
            both = np.array(self.clean_labels), np.array(later.clean_labels)
            tests["clean"] = _FallTest(*both, is_paired, plan, len(names))
        changes = [tests[name].change(name, self.flags(name), measures[name]) for name in names]
        return Drift(
            kind="same samples" if is_paired else "new data",
            baseline=plan.baseline,
            changes=tuple(changes),
            rdi_before=self.rdi,
            history=later.history,
        )

    def warnings_on(self, later: Self, drift: Drift, plan: DriftPlan) -> Iterator[Finding]:
        if drift.kind == "new data" and self.history[-1].model_sha256 != later.history[-1].model_sha256:
            text = "Both the model and the data differ from the baseline's. "
            text += "Audit the baseline's data too, to tell which a change is due to."
            yield warning(text)
        if self.rdi is not None and later.rdi is not None and self.rdi - later.rdi > plan.max_rdi_drop:
            fall = f"RDI fell from {self.rdi:.2f} to {later.rdi:.2f}"
            yield warning(f"{fall}. That decides nothing, but find out why.")


def read_baseline(path: Path) -> Baseline:
    fix = f"Run the audit without `drift`, keep the {BASELINE_NAME} that it writes, and name that."
    file = path / BASELINE_NAME if path.is_dir() else path
    return DocumentKind("baseline", Baseline, 3, 256, fix, upgrade.baseline).read(file)


def _as_if_alike(data: DataMetadata, earlier: DataMetadata, plan: AuditPlan) -> DataMetadata:
    """Other samples have their own targets and missing values, and their own span if there are no bounds."""
    if (data.sha256, data.attack_class) == (earlier.sha256, earlier.attack_class):
        return data
    domain, goal = data.domain, data.goal
    if plan.data and str(dict(plan.data)["bounds"] or "").lower() == "none":
        domain = domain.model_copy(update=earlier.domain.model_dump(include={"low", "high", "unit"}))
    if _allow_the_same(domain, earlier.domain):
        domain = earlier.domain
    if goal.target and earlier.goal.target:
        goal = goal.model_copy(update={"target": earlier.goal.target})
    return data.model_copy(update={"domain": domain, "goal": goal})


def _allow_the_same(one: DomainSpec, other: DomainSpec) -> bool:
    """Some things follow the samples: which columns lack a value, and the range of a fixed or derived one."""
    shared = {entry.feature for entry in one.missing} & {entry.feature for entry in other.missing}

    def rules(spec: DomainSpec) -> object:
        count = len(spec.scale) - len(spec.missing)
        flags = [
            (entry.feature, entry.may_fill, entry.may_blank, spec.scale[entry.flag])
            for entry in spec.missing
            if entry.may_blank or entry.feature in shared
        ]
        unused = {
            *spec.immutable,
            *(one.feature for one in spec.derived),
            *(one.flag for one in spec.missing),
        }
        lists = {
            key: [value for k, value in enumerate(getattr(spec, key)) if k not in unused]
            for key in ("low", "high", "scale")
        }
        lists |= {key: [k for k in getattr(spec, key) if k < count] for key in ("integer", "immutable")}
        return spec.model_dump(exclude={"missing", *lists}), lists, flags

    return rules(one) == rules(other)


@dataclass(frozen=True)
class _FallTest:
    earlier_labels: Labels | None
    labels: Labels
    is_paired: bool
    plan: DriftPlan
    measures: int

    def change(self, name: str, before: Flags, now: Survival) -> Change:
        """Inconclusive if it rests on samples that did not finish, such as proofs that ran out of time."""
        at_best = self._change(name, before, now)
        if at_best.state in ("fail", "inconclusive") or (now.survives | now.broken).all():
            return at_best
        at_worst = self._change(name, before, replace(now, broken=~now.survives))
        return (
            at_best
            if at_worst.state == at_best.state
            else at_worst.model_copy(update={"state": "inconclusive"})
        )

    def _change(self, name: str, before: Flags, now: Survival) -> Change:
        """Of the accuracy, or of its mean over the classes if that is graver: a rare class can fall alone."""
        after, earlier = ~now.broken, self.earlier_labels
        chance = self._chance(before, after)
        state = self._state(before.mean() - after.mean(), chance, now)
        was, fell_to = (share(int(flags.sum()), len(flags)) for flags in (before, now.survives))
        change = Change(measure=name, before=was, after=fell_to, p_value=chance, state=state)
        if earlier is None or state == "fail" or len(shared := np.intersect1d(earlier, self.labels)) < 2:
            return change
        pairs = [(before[earlier == label], after[self.labels == label]) for label in shared]
        chance = min(1.0, len(pairs) * min(self._chance(*pair) for pair in pairs))
        was, fell_to = (
            class_mean(np.array([one.sum() for one in side]), np.array([len(one) for one in side]))
            for side in zip(*pairs, strict=True)
        )
        if self._state(was.value - fell_to.value, chance, now) != "fail":
            return change
        return Change(measure=name, before=was, after=fell_to, p_value=chance, state="fail", by_class=True)

    def _chance(self, before: Flags, after: Flags) -> float:
        if self.is_paired:
            return paired_fall(int((before & ~after).sum()), int((after & ~before).sum()))
        return unpaired_fall(int(before.sum()), len(before), int(after.sum()), len(after))

    def _state(self, fall: float, chance: float, now: Survival) -> State:
        has_fallen = fall > self.plan.max_drop + 1e-12
        if has_fallen and chance <= self.plan.significance / self.measures:
            return "fail"
        if now.problems:
            return "inconclusive"
        is_suspect = chance <= self.plan.significance or (self.is_paired and fall > _LARGE_FALL + 1e-12)
        return "warn" if has_fallen and is_suspect else "pass"
