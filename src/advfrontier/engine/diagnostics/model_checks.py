"""What the checks on a model mean for a run: warnings, and doubts that make it inconclusive."""

from advfrontier.config.problem import Options
from advfrontier.engine.ensembles.gradient_free import GradientFree
from advfrontier.engine.ensembles.race import Race
from advfrontier.engine.loop import Ensemble
from advfrontier.engine.problem import Problem
from advfrontier.metrics.statistics import clopper_pearson
from advfrontier.runs.manifest import CLEAN_DRAWS, FRESH_DRAWS, LEAST_FOOLED, Layout


def notes_on(problem: Problem, ensemble: Ensemble, reviewed: bool) -> list[str]:
    classifier, adapter, variant = problem.classifier, problem.classifier.adapter, problem.calibration.variant
    repairs, tried = variant.repairs if variant else (), len(problem.calibration.points)
    views = [
        view.name for view in classifier.views if view.name not in ("model", "surrogate", "approximation")
    ]
    low, high = clopper_pearson(LEAST_FOOLED, FRESH_DRAWS)
    blocked = (
        "is zero or missing for {0} of {0} points tried"
        if variant and variant.was_lost
        else "is partly blocked"
    )
    notes = {
        "The model returns probabilities, so their logarithms were attacked"
        + (
            ", as read from inside it." if "logits" in repairs else ". Logits keep more of the gradient."
        ): adapter.kind == "probabilities" and classifier.has_gradients,
        f"The model's own gradient {blocked.format(tried)}, so the search used a straight-through backward "
        "pass. Every point was judged on the unmodified model.": "straight-through" in repairs,
        "The search also took gradients from the surrogate. Every point was judged on the unmodified "
        "model.": "surrogate" in repairs,
        "The search took its gradients from a differentiable form of the model. Every point was judged on "
        "the model itself.": "approximation" in repairs,
        f"The race also searched these views of the model: {', '.join(views)}. Every point was judged on the "
        "model itself.": bool(views) and isinstance(ensemble, Race),
        f"The model is random, so each query averages {classifier.draws} draws. A sample is correct if most "
        f"of {CLEAN_DRAWS} draws give its label. A point counts if it fools the model on at least "
        f"{LEAST_FOOLED} of {FRESH_DRAWS} fresh draws, a rate of {LEAST_FOOLED / FRESH_DRAWS:.0%} with the "
        f"95% interval [{low:.1%}, {high:.1%}]. If it should not be random, call module.eval() "
        "first.": classifier.is_random,
        "With more than 10 classes, untargeted FAB weighs only the nine likeliest at each step.": (
            ensemble.name == "autoattack-plus" and problem.calibration.classes > 10
        ),
        f"The model's output was read as {adapter.describe()}.": bool(
            adapter.key or adapter.threshold is not None
        ),
        f"The search was gradient-free, by the model's {'labels' if adapter.kind == 'labels' else 'scores'}. "
        "That is weaker than one with gradients, the more so the more features there are.": isinstance(
            ensemble, GradientFree
        ),
    }
    causes = why_no_gradient(problem) if reviewed else []
    return [*problem.notes, *causes, *(note for note, applies in notes.items() if applies)]


def notes_on_precision(layout: Layout, options: Options) -> list[str]:
    if layout.mixed_precision is not None:
        return [
            f"The search took its steps in {layout.mixed_precision.dtype}, except in l0. That can leave "
            "distances larger, but every point was judged at the model's own precision. For the tightest, "
            "evaluate into a new folder without --mixed-precision."
        ]
    declined = (
        "Mixed precision was not used: it does not suit this model or attack, or the run began without it."
    )
    return [declined] if options.mixed_precision else []


def doubts_on(problem: Problem, reviewed: bool = False) -> list[str]:
    """The last sentence of each is the next step. A review's own evidence decides most of them."""
    variant, is_random = problem.calibration.variant, problem.classifier.is_random
    if variant is None and is_random:
        return ["The model is random and gives no gradient, which misleads any search. Give it in torch."]
    if variant is None:
        return [] if reviewed else why_no_gradient(problem)
    if variant.fidelity is None:
        return [
            "The model is random and seeding does not repeat its draws, so its gradient cannot be checked. "
            "Let it draw from the global generator of torch, NumPy or Python."
        ]
    if variant.misleads and (is_random or not reviewed):
        return [
            f"The gradient does not tell how the model's output changes (a correlation of "
            f"{variant.fidelity:.2f}), so the search may have been misled. Give a smooth version of the model "
            "that returns logits as --surrogate."
        ]
    return []


def why_no_gradient(problem: Problem) -> list[str]:
    """For a model of a kind that should have one."""
    tried, lost = len(problem.calibration.points), problem.calibration.lost
    if problem.classifier.has_gradients or problem.classifier.model.doubts or not lost:
        return list(problem.classifier.model.doubts)
    return [
        f"The gradient is zero or missing for {tried} of {tried} points tried. {lost} For a stronger search, "
        "remove the step that blocks gradients, or give a differentiable stand-in as --surrogate."
    ]
