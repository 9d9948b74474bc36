"""From the problem of a bare model to that of the same model behind a defence."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advfrontier.engine.problem import Problem
from advfrontier.models.checks import TRIAL_SAMPLES, examine
from advfrontier.models.classifier import Classifier
from advfrontier.models.fast_copy import tune
from advfrontier.models.model import Forward
from advfrontier.models.reading import Logits, Reading
from advfrontier.models.views import MODEL, Read, View
from advfrontier.options import Options

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Defence:
    name: str
    description: str
    identity: str
    """Every setting, exactly. It enters the model's digest."""
    around: Callable[[Transform], Transform]
    """From the model, as a function of inputs in the user's units, to the defended one."""
    has_steps: bool = False
    decides: bool = False
    """Whether it needs logits and gives logits. Otherwise the model's output passes through as it is."""
    rejects: bool = False
    """Whether it adds a last class, for the inputs that it rejects."""

    def __call__(self, problem: Problem) -> Problem:
        bare, form = problem.classifier, problem.trial.form
        classifier, options = self._classifier(bare)
        if form is not None:
            searched = self._defended(bare.logits, tune(bare, problem.trial).forward)
            form = replace(
                form,
                forward=lambda batch: Logits(searched(batch)),
                views=self._views(bare),
                has_steps=form.has_steps or self.has_steps,
            )
        first = torch.from_numpy(problem.samples.flat(range(TRIAL_SAMPLES))).to(bare.model.device)
        trial = examine(classifier, first, problem.domain, options, written=form)
        classifier.passes += bare.passes
        goal = problem.data.goal
        if self.rejects:
            goal = goal.model_copy(update={"abstain_class": problem.trial.classes})
        return replace(
            problem,
            classifier=classifier,
            trial=replace(trial, lost=trial.lost or problem.trial.lost),
            data=problem.data.model_copy(update={"goal": goal}),
        )

    def _views(self, bare: Classifier) -> tuple[View, ...]:
        """A defence that decides by itself needs the model's own logits, and so has no other view."""

        def defended(view: View) -> View:
            if view.forward is None:
                return view
            return replace(view, forward=Read(self._defended(bare.logits, view.forward)))

        return (MODEL,) if self.decides else tuple(map(defended, bare.views))

    def _classifier(self, bare: Classifier) -> tuple[Classifier, Options]:
        """The bare one's normalisation runs inside the defence, so this one has none of its own."""
        model, read = bare.model, bare.logits if self.decides else bare.scores
        original = self._defended(read, model.original)
        model = replace(
            model,
            name=f"{model.name} + {self.name}",
            digest=hashlib.sha256(f"{model.digest} {self.identity}".encode()).hexdigest(),
            forward=original if model.forward is model.original else self._defended(read, model.forward),
            original=original,
            gradients=bare.has_gradients,
            preprocessing=(f"defended by {self.description}", *bare.feed.steps, *model.preprocessing),
        )
        reading = Reading() if self.decides else replace(bare.reading, key=None)
        options = Options(scores=reading.kind, threshold=reading.threshold)
        return Classifier(model, bare.shape, reading=reading), options

    def _defended(self, read: Callable[[Tensor, Forward], Tensor], forward: Forward) -> Transform:
        return self.around(lambda batch: read(batch.flatten(1).contiguous(), forward))
