"""After the search: challenge its results, apply the remedies that this calls for, and challenge again."""

from dataclasses import dataclass
from functools import partial

from advfrontier.engine.challenges import challenges, is_rough
from advfrontier.engine.dispatch import Dispatcher
from advfrontier.engine.probes import Drawn, Probes, draw
from advfrontier.engine.remedies import REMEDIES, Remedy
from advfrontier.engine.shards import Job, norms_of
from advfrontier.engine.sharing import share_points
from advfrontier.engine.unit import remedy_unit
from advfrontier.run import Run
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.record import Record
from advfrontier.runs.review import Indicator, NormReview, read_review, write_review
from advfrontier.threats.norm import Norm
from advfrontier.verdict import tallied
from advfrontier.workers.tasks import Chain, OnCharge, Task

_MOST_ROUNDS = 2


def review_all(dispatcher: Dispatcher, folder: RunFolder, may_remedy: bool) -> None:
    """The norms go in step, so that workers can measure them side by side."""
    job = dispatcher.job
    may_remedy &= job.ensemble.shares_points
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


def _measure(drawn: Drawn, job: Job, on_charge: OnCharge) -> tuple[dict[str, Indicator], int]:
    """The indicators, and the passes that they took."""
    before, manifest = job.classifier.passes, job.manifest
    steps = min(max(manifest.budget // 4, 100), 250 if manifest.settings.fixed_radius else 1000)
    queries = {"more-steps": steps, "averaged-gradients": steps, "gradient-free": steps // 2}
    return challenges(Probes(job, drawn), queries, on_charge), job.classifier.passes - before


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
        return not state.done or (not self._is_part and bool(self._next_round(state.indicators, state)))

    def measuring(self) -> Chain:
        """Every decision is written down before it is carried out, so that a resumed review repeats it."""
        state, run, name = self._stored(), Run(self.folder), self.norm.name
        drawn = draw(run, name, min(max(run.manifest.own_samples // 8, 4), 32), attempt=len(state.rounds))
        indicators: dict[str, Indicator] = {}
        passes = 0
        if len(drawn.ids):
            indicators, passes = yield Task(f"{name}, the checks", 0, partial(_measure, drawn))
        if (instability := state.indicators.get("instability")) and instability.fires:
            indicators["instability"] = instability  # no remedy makes the model smooth
        wanted = self._next_round(indicators, state)
        measured = NormReview(
            budget=state.budget,
            rounds=(*state.rounds, wanted) if wanted and not self._is_part else state.rounds,
            done=not wanted,
            indicators=indicators,
            passes=state.passes + passes,
        )
        write_review(self.folder, name, measured)

    def _stored(self) -> NormReview:
        budget = self.job.manifest.budget
        return read_review(self.folder, budget).get(self.norm.name) or NormReview(budget=budget)

    def _next_round(self, measured: dict[str, Indicator], state: NormReview) -> tuple[str, ...]:
        if not self.may_remedy or len(state.rounds) >= _MOST_ROUNDS:
            return ()
        run, applied = Run(self.folder), state.remedies
        indicators = measured | tallied(run, self.norm.name)
        fired = {name for name, indicator in indicators.items() if indicator.fires}
        if run.focus(self.norm.name) is not None and not applied:  # a broken probe is counted as robust
            fired |= {name for name in measured.keys() & REMEDIES.keys() if measured[name].value > 0}
        rough, has_steps = is_rough(self.job, self.norm, indicators), self.job.manifest.model.has_steps
        first_aid = {
            "unbounded": "unbroken" in indicators and indicators["unbroken"].value > 0,
            "averaged-gradients": rough and not has_steps and not applied,
            "gradient-free": "dead-gradients" in fired and not applied,
            "steps": rough and has_steps and (not applied or bool(fired & REMEDIES.keys())),
        }
        return tuple(name for name in REMEDIES if name in fired or first_aid.get(name))

    def apply_remedies(self) -> None:
        """Each unit notes how many of the remedies it has had."""
        manifest, display, shards = self.job.manifest, self.dispatcher.display, self.job.manifest.own_shards()
        for number, name in enumerate(self._stored().remedies):
            remedy = Remedy(name, max(manifest.budget, 100), number)
            if owed := [shard for shard in shards if self._remedies_had(shard) <= number]:
                display.say(f"{self.norm.name}: the checks call for a remedy: {name}.")
                display.begin(remedy.queries * sum(len(shards[shard]) for shard in owed))
                self.dispatcher.run(self._remedying(shard, shards[shard], remedy) for shard in owed)

    def _remedies_had(self, shard: int) -> int:
        record = Record.read(self.folder.unit_file(shard, self.norm.name), "status".__eq__)
        assert record is not None
        return int(record.facts.get("remedies", 0))

    def _remedying(self, shard: int, rows: range, remedy: Remedy) -> Chain:
        norm, path = self.norm.name, self.folder.unit_file(shard, self.norm.name)
        earlier, inputs = Record.read(path), Record.read(self.folder.inputs_file(shard))
        assert earlier is not None and inputs is not None
        work = partial(remedy_unit, inputs, rows, norm, earlier, remedy)
        record = yield Task(f"{norm}, {remedy.name}", remedy.queries * len(rows), work)
        record.facts["remedies"] = remedy.attempt + 1
        record.write(path)
