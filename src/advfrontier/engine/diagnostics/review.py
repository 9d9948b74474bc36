"""After the search: challenge its results, apply the remedies that this calls for, and challenge again."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np

from advfrontier.engine.diagnostics.challenges import challenges, most_gain, probe_count
from advfrontier.engine.diagnostics.probes import Drawn, Probes, draw
from advfrontier.engine.diagnostics.remedies import NEAR_THE_RADIUS, REMEDIES, remedy, run_follow_up
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC
from advfrontier.engine.executor import Chain, OnCharge, Task
from advfrontier.engine.unit import POINT_COLUMNS, Job, adopt_points, norms_of, share_points
from advfrontier.metrics.curves import ON_THE_BALL
from advfrontier.runs import verdict
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run
from advfrontier.runs.store import Record
from advfrontier.runs.verdict import CHALLENGERS, Indicator, NormReview, read_review, write_review
from advfrontier.threats.norms import Norm

_LEAST_GAIN = 0.005
"""Less is the usual difference between two searches' last steps."""
_MOST_ROUNDS = 3
_MOST_REMEDIES = 2
"""Of the challengers, in one round."""
_WORTH_A_REMEDY = 0.5
"""Of the gain that fails a run."""
_STRONGER_SEARCH = {"restart", "control"}
"""The checks, other than gains, that more of the same search may satisfy."""
_HOPELESS = 3
"""A check that still exceeds its limit so many times after a remedy gets no further one."""
_LEAST_GAIN_BY_STEPS = 0.002
_OWN_QUERIES = {"black-box": AUTOMATIC.default_budget, "near-the-radius": 4000}
_OUTLIER = 0.3
"""One probe that loses so much of its distance may be one of many that the probes have missed."""


def review_all(dispatcher: Dispatcher, folder: RunFolder, may_remedy: bool) -> None:
    """The norms go in step, so that workers can measure them side by side."""
    job = dispatcher.job
    may_remedy &= job.ensemble.shares_points and not job.ensemble.proves
    reviewers = [Reviewer(dispatcher, folder, norm, may_remedy) for norm in norms_of(job)]
    while reviewers := [reviewer for reviewer in reviewers if reviewer.has_work()]:
        for reviewer in reviewers:
            reviewer.apply_remedies()
        dispatcher.run(reviewer.measuring() for reviewer in reviewers)
        if job.manifest.settings.part is not None:
            break
    if any(review.rounds for review in read_review(folder, job.manifest.budget).values()):
        for shard in job.manifest.own_shards():
            share_points(job, folder, shard)


def _measure(drawn: Drawn, job: Job, on_charge: OnCharge) -> tuple[dict[str, Indicator], Record, int]:
    """The indicators, the points that beat the run's, and the passes that they took."""
    before, probes = job.classifier.passes, Probes(job, drawn, on_charge)
    indicators, best = challenges(probes), probes.best
    better = best["distance"] < (1 - _LEAST_GAIN) * drawn.results["distance"]
    if probes.focus is not None:
        better |= best["distance"] <= ON_THE_BALL * probes.focus
    arrays = {name: best[name][better] for name in best.keys() & POINT_COLUMNS} | {"id": drawn.ids[better]}
    points = Record(arrays, {"finders": best["finder"][better].tolist()})
    return indicators, points, job.classifier.passes - before


@dataclass(frozen=True)
class Reviewer:
    dispatcher: Dispatcher
    folder: RunFolder
    norm: Norm
    may_remedy: bool

    @property
    def job(self) -> Job:
        return self.dispatcher.job

    @property
    def _is_part(self) -> bool:
        """Its remedies are left to the merged run, so that every sample gets the same ones."""
        return self.job.manifest.settings.part is not None

    def has_work(self) -> bool:
        state = self._stored()
        return not state.done or (not self._is_part and bool(self._next_round(state)))

    def measuring(self) -> Chain:
        """Every decision is written down before it is carried out, so that a resumed review repeats it."""
        state, name, path = self._stored(), self.norm.name, self.folder.probes_file(self.norm.name)
        stamp = self.job.manifest.stamp(len(state.rounds), f"{name} {state.budget} {state.passes}")
        if (record := Record.resume(path, stamp)) is None:
            drawn = draw(Run(self.folder), name, probe_count(self.job, bool(state.rounds)), len(state.rounds))
            indicators, record, passes = {}, Record({"id": np.zeros(0, np.int64)}, {}), 0
            if len(drawn.ids) and not self.job.ensemble.proves:
                indicators, record, passes = yield Task(f"{name}, the checks", 0, partial(_measure, drawn))
            measured = state.model_copy(update={"indicators": indicators, "passes": state.passes + passes})
            record.metadata |= {"stamp": stamp, "review": measured.model_dump(mode="json")}
            record.write(path)
        measured = NormReview.model_validate_json(json.dumps(record.metadata["review"]))
        wanted = self._next_round(measured)
        # A run that needs no remedy stays its budget's own, and so equals the merge of its parts.
        if self.may_remedy and not self._is_part and (wanted or state.rounds):
            self._adopt(record)
        rounds = (*state.rounds, wanted) if wanted and not self._is_part else state.rounds
        write_review(self.folder, name, measured.model_copy(update={"rounds": rounds, "done": not wanted}))
        path.unlink()

    def _adopt(self, found: Record) -> None:
        """Keeps the challengers' points. Repeating this changes nothing, so it may be interrupted."""
        shards, rows = np.divmod(found.arrays["id"], self.job.manifest.layout.shard_samples)
        for shard in np.unique(shards).tolist():
            unit, own = Record.existing(path := self.folder.unit_file(shard, self.norm.name)), shards == shard
            points = {name: array[own] for name, array in found.arrays.items()}
            if adopt_points(unit, rows[own], points, np.array(found.metadata["finders"])[own].tolist()):
                unit.write(path)

    def _stored(self) -> NormReview:
        """Checks that were made with another set of challengers are run again."""
        budget = self.job.manifest.budget
        stored = read_review(self.folder, budget).get(self.norm.name) or NormReview(budget=budget)
        is_current = stored.challengers == CHALLENGERS
        return stored if is_current else stored.model_copy(update={"challengers": CHALLENGERS, "done": False})

    def _next_round(self, state: NormReview) -> tuple[str, ...]:
        if not self.may_remedy or len(state.rounds) >= _MOST_ROUNDS:
            return ()
        run = Run(self.folder)
        found = state.indicators | verdict.tallied(run, self.norm.name)
        wanted = set()
        gains = {name: found[name].value for name in found.keys() & REMEDIES.keys()}
        if (together := found.get(verdict.ALL_CHALLENGERS)) and self._calls_for_remedy(together, run, state):
            leading = sorted(gains, key=lambda name: (-gains[name], name))[:_MOST_REMEDIES]
            wanted = {name for name in leading if gains[name] >= together.value / 2} or {"more-steps"}
            # A second failure suggests that the smoothing misleads, which a brief challenge may not show.
            if state.rounds and "averaged-gradients" in gains.keys() - set(state.remedies):
                wanted.add("averaged-gradients")
        for check in found.keys() & _STRONGER_SEARCH:
            is_in_reach = not state.rounds or found[check].value < _HOPELESS * (found[check].limit or 0)
            if found[check].fires and is_in_reach:
                wanted |= {"more-steps", "black-box"} if self.job.classifier.misleads else {"more-steps"}
        if "unbroken" in found and found["unbroken"].value > 0 and "unbounded" not in state.remedies[1:]:
            wanted.add("unbounded")
        if found["dead-gradients"].fires and not state.rounds:
            wanted.add("gradient-free")
        if gains.get("steps", 0) > _LEAST_GAIN_BY_STEPS and (wanted or not state.rounds):  # it is cheap
            wanted.add("steps")
        if "near-the-radius" not in state.remedies and self._has_close_calls(run):
            wanted.add("near-the-radius")
        return tuple(name for name in REMEDIES if name in wanted)

    def _has_close_calls(self, run: Run) -> bool:
        """Trying several views takes much of a budget, and so leaves less for the last per cent."""
        if (focus := run.focus(self.norm.name)) is None or len(self.job.classifier.views) == 1:
            return False
        distances = run.robust_distances(self.norm.name)
        return bool(np.any((distances > ON_THE_BALL * focus) & (distances < NEAR_THE_RADIUS * focus)))

    def _calls_for_remedy(self, together: Indicator, run: Run, state: NormReview) -> bool:
        if run.focus(self.norm.name) is not None:  # where one probe was broken, others may be
            return together.fires or (together.value > 0 and not state.rounds)
        is_large = together.value > _WORTH_A_REMEDY * most_gain(self.job, self.norm)
        return is_large or (together.largest or 0) > _OUTLIER

    def apply_remedies(self) -> None:
        for number, name in enumerate(self._stored().remedies):
            self._apply(name, number)

    def _apply(self, name: str, number: int) -> None:
        """Each unit notes how many of the remedies it has had."""

        def owed(unit: Record) -> int:
            return len(unit.arrays["distance"]) if unit.metadata.get("remedies", 0) <= number else 0

        queries = max(self.job.manifest.budget, _OWN_QUERIES.get(name, self.job.ensemble.default_budget))
        follow_up, note = remedy(name, queries, number), {"remedies": number + 1}
        run_follow_up(follow_up, self.dispatcher, self.folder, self.norm.name, owed, lambda *units: note)
