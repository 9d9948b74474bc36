"""What the checks on a model mean for a run: facts, warnings, and findings that make it inconclusive."""

from collections.abc import Iterator

from advfrontier.engine.ensembles.exact_trees import why_not_exact
from advfrontier.engine.ensembles.gradient_free import AUTOMATIC, GradientFree
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.loop import Ensemble
from advfrontier.engine.problem import Problem
from advfrontier.metrics.statistics import clopper_pearson
from advfrontier.runs.manifest import CLEAN_DRAWS, FRESH_DRAWS, LEAST_FOOLED, Layout


def notes_on(problem: Problem, ensemble: Ensemble, reviewed: bool) -> Iterator[str]:
    """The warnings."""
    yield from problem.notes
    classifier = problem.classifier
    if (classifier.trees or classifier.why_no_trees) and ensemble is AUTOMATIC and reviewed:
        usual = "The default search, in a new folder, would solve these trees exactly."
        cause = why_not_exact(classifier, problem.data) or usual
        yield f"{cause} This search is black-box and proves nothing, so distances may be too large."
    if reviewed:
        yield from why_no_gradient(problem)
    if problem.classifier.is_random:
        yield "The model is random. If it should not be, call module.eval() before you give or save it."


def facts_on(problem: Problem, ensemble: Ensemble) -> Iterator[str]:
    classifier, adapter = problem.classifier, problem.classifier.adapter
    yield from problem.facts
    yield from _facts_on_gradients(problem, ensemble)
    if classifier.is_random:
        low, high = clopper_pearson(LEAST_FOOLED, FRESH_DRAWS)
        yield (
            f"Each query averages {classifier.draws} draws. A sample is correct if "
            f"most of {CLEAN_DRAWS} draws give its label. A point counts if it fools the model on at least "
            f"{LEAST_FOOLED} of {FRESH_DRAWS} fresh draws, a rate of {LEAST_FOOLED / FRESH_DRAWS:.0%} with "
            f"the 95% interval [{low:.1%}, {high:.1%}]."
        )
    if ensemble.name == "autoattack-plus" and problem.calibration.classes > 10:
        yield "With more than 10 classes, untargeted FAB weighs only the nine likeliest at each step."
    if adapter.key or adapter.threshold is not None:
        yield f"The model's output was read as {adapter.describe()}."
    if ensemble.proves and classifier.trees is not None:
        count = len(classifier.trees.roots)
        yield f"The search reads the model's {count:,} trees. The model verifies each point."
    if isinstance(ensemble, GradientFree):
        seen = "labels" if adapter.kind == "labels" else "scores"
        yield f"The search is gradient-free, by the model's {seen}."


def notes_on_precision(layout: Layout, was_asked_for: bool) -> Iterator[str]:
    if layout.mixed_precision is not None:
        yield (
            f"The search took its steps in {layout.mixed_precision.dtype}, except in l0. That can leave "
            "distances larger, but every point was judged at the model's own precision. For the tightest, "
            "evaluate into a new folder without --mixed-precision."
        )
    elif was_asked_for:
        cause = "it does not suit this model or attack, or the run began without it"
        yield f"Mixed precision was not used: {cause}."


def _facts_on_gradients(problem: Problem, ensemble: Ensemble) -> Iterator[str]:
    if (variant := problem.calibration.variant) is None:
        return
    if problem.classifier.adapter.kind == "probabilities":
        note = "The model returns probabilities, so their logarithms are attacked"
        is_read = "logits" in variant.repairs
        yield f"{note}, as read from inside it." if is_read else f"{note}."
    verified = "Every point is verified on the unmodified model."
    if "straight-through" in variant.repairs:
        count = len(problem.calibration.points)
        lost = f"zero or missing for {count} of {count} points tried"
        state = lost if variant.was_lost else "partly blocked"
        repair = "the search uses a straight-through backward pass"
        yield f"The model's own gradient is {state}, so {repair}. {verified}"
    if "surrogate" in variant.repairs:
        yield f"The search also takes gradients from the surrogate. {verified}"
    if "approximation" in variant.repairs:
        yield f"The search takes its gradients from a differentiable variant of the model. {verified}"
    views = [view.name for view in variant.views if view.name not in ("model", "surrogate", "approximation")]
    if views and isinstance(ensemble, Race):
        yield f"The race also searches these views of the model: {', '.join(views)}. {verified}"


def unreliable_because(problem: Problem, reviewed: bool = False) -> list[str]:
    """Why no search can be trusted, with the next step last. A review's evidence settles most cases."""
    variant, is_random = problem.calibration.variant, problem.classifier.is_random
    if variant is None and is_random:
        return ["The model is random and gives no gradient, which misleads any search. Give it in torch."]
    if variant is None:
        return [] if reviewed else why_no_gradient(problem)
    if variant.fidelity is None:
        return [
            "The model is random and seeding does not repeat its draws, so its gradient cannot be checked. "
            "Let it draw from the global generator of torch, NumPy or Python, and keep no state itself."
        ]
    if variant.misleads and (is_random or not reviewed):
        return [
            f"The gradient does not tell how the model's output changes (a correlation of "
            f"{variant.fidelity:.2f}), so the search may have been misled. Give a smooth version of the "
            "model that returns logits as --surrogate."
        ]
    return []


def why_no_gradient(problem: Problem) -> list[str]:
    """For a model of a kind that should have one."""
    tried, lost = len(problem.calibration.points), problem.calibration.lost
    if problem.classifier.has_gradients or problem.classifier.model.warnings or not lost:
        return list(problem.classifier.model.warnings)
    return [
        f"The gradient is zero or missing for {tried} of {tried} points tried. {lost} For a stronger search, "
        "remove the step that blocks gradients, or give a differentiable stand-in as --surrogate."
    ]
