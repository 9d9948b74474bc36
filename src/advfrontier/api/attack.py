"""`attack`: one solver on one batch of tensors, for training loops and other harnesses."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from advfrontier.config.quantities import parse_numbers, parse_radius, whole_number
from advfrontier.engine.ensembles.tiers import RestartPoints, SolverRun
from advfrontier.engine.loop import Batch, Search, advance, with_random_start
from advfrontier.errors import InputError, unknown_choice
from advfrontier.models.classifier import Classifier
from advfrontier.models.graph.smoothing import with_backward_of
from advfrontier.models.model import Model, differentiating, in_evaluation_mode
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.runs.manifest import DomainSpec, GoalSpec, spread
from advfrontier.solvers import catalogue, losses
from advfrontier.solvers.apgd import DenseApgd, SparseApgd
from advfrontier.solvers.ledger import Indices, Ledger, Shard
from advfrontier.solvers.oracle import Loss, Oracle, Scores
from advfrontier.solvers.pgd import Pgd
from advfrontier.solvers.solver import Solver
from advfrontier.threats.domain import Domain, domain_of
from advfrontier.threats.goal import Goal, compare, margin_of
from advfrontier.threats.norms import DenseNorm, Norm, norm_named
from advfrontier.threats.rowwise import overwrite_

Bound = float | Sequence[float] | Tensor
OwnLoss = Callable[[Tensor, Tensor], Tensor]

_LINF_EPS = 8 / 255
_AT_ONE_RADIUS = {"fgsm": 1, "pgd": 10, "apgd": 100}
"""With their usual numbers of steps."""
_MINIMUM_NORM_STEPS = 500
_LOSSES = {"ce": losses.log_odds, "margin": losses.margin, "dlr": losses.logit_ratio}
_UNBOUNDED_REACH = 100
_NO_BUDGET = 2**62


def attack(
    model: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor | Sequence[int],
    norm: str = "linf",
    eps: float | str | None = _LINF_EPS,
    *,
    solver: str | Solver[Any] | type[Solver[Any]] | catalogue.Recipe = "pgd",
    steps: int | None = None,
    step_size: float | str | None = None,
    loss: Literal["ce", "margin", "dlr"] | OwnLoss | None = None,
    target: int | Tensor | Sequence[int] | None = None,
    bounds: tuple[Bound, Bound] | Literal["none"] | None = (0.0, 1.0),
    random_start: bool | None = None,
    restarts: int = 1,
    seed: int | None = None,
) -> Tensor:
    """Adversarial examples for a batch, with the shape, dtype and device of `x`.

    Each sample gets the point of highest loss that was tried within `eps` and the bounds, and one that fools
    the model beats one that does not. The model is not checked, so to measure robustness use `evaluate`.

    Args:
        model: A torch module or function that returns logits. It is attacked in evaluation mode, and its
            mode, gradients and running statistics are left as they were.
        x: A batch of floating-point inputs.
        y: Their classes.
        norm: "linf", "l2", "l1", or with a minimum-norm solver that has it, "l0".
        eps: The radius, in the units of `x`, such as 0.5 or "8/255". Only linf has a default. None asks a
            minimum-norm solver for the smallest change that fools the model.
        solver: "pgd", "fgsm", "apgd", the name of a minimum-norm solver such as "fmn", or your own: an
            object, its class or a `Recipe`.
        steps: Gradient steps in each run: by default 10 for "pgd", 100 for "apgd", and 500 for a minimum-norm
            solver. A solver object needs it.
        step_size: For "pgd", by default `2.5 * eps / steps`, and for "fgsm", by default `eps`.
        loss: For "pgd", "fgsm" and "apgd": "ce" (the default), "margin", "dlr", or a function from logits and
            classes to one value for each sample. It is raised for `y`, or lowered for `target`.
        target: The class that the model must predict: one for all samples, or one for each.
        bounds: The least and largest value of an input. Each is one number, or one for each channel or
            feature. None or "none" for no bounds.
        random_start: Whether the first run starts at a random point, as by default "pgd" and "apgd" do.
        restarts: The number of runs. All after the first start at random points.
        seed: Decides those points. By default they follow torch's generator, and so differ in each call.

    Raises:
        InputError: The inputs or the options cannot be used.
        ModelError: The model raised during the attack, or has no backward pass.

    Warns:
        RuntimeWarning: A sample had no gradient, or no change was found for it.

    >>> model = torch.nn.Identity()  # the inputs are their own logits
    >>> x, y = torch.tensor([[0.8, 0.4]]), torch.tensor([0])
    >>> attack(model, x, y, "linf", eps=0.25, steps=10)
    tensor([[0.5500, 0.6500]])
    >>> attack(model, x, y, "l2", eps=None, solver="fmn", steps=100).round(decimals=2)
    tensor([[0.6000, 0.6000]])
    """
    metric = norm_named(norm)
    if eps is _LINF_EPS and metric.name != "linf":
        raise InputError(f"eps has a default only in linf. Give a radius in {metric.name}, or eps=None.")
    radius = None if eps is None else parse_radius(eps)
    plan = _Plan.of(solver, metric, radius, steps, step_size, loss)
    runs = whole_number(restarts, "number of restarts", 1)
    seed = int(torch.randint(2**62, ())) if seed is None else whole_number(seed, "seed", 0)
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1):
        raise InputError("x is not a batch of floating-point inputs. Give a tensor, with the samples first.")
    if not callable(model) or isinstance(model, type):
        raise InputError("The model cannot be called on a batch. Give a torch module or a function.")
    if radius == 0 or not x.numel():
        return x.detach().clone()

    with ExitStack() as stack:
        stack.enter_context(differentiating())
        stack.enter_context(in_evaluation_mode(model))
        if torch.is_autocast_enabled(kind := x.device.type):
            # A weight that was cast without a gradient would stay cached for the caller's own pass.
            stack.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False))
        x = x.detach().clone()
        domain = _domain(bounds, x, radius or 0)
        with torch.no_grad(), _evaluating_called_modules(model, stack):
            output = model(x.clone())
        if radius is not None and not metric.discrete:
            radius /= domain.unit
        job = _BatchAttack(model, x, y, target, output, domain, metric, radius, plan, seed)
        first = int(plan.name in ("pgd", "apgd") if random_start is None else bool(random_start))
        for restart in range(first, first + runs):
            job.run(restart)
        return job.result()


@dataclass(frozen=True)
class _Plan:
    """The checked choice of a solver."""

    name: str
    build: Callable[[Loss], Solver[Any]]
    """From the loss."""
    steps: int
    loss: str | OwnLoss = "ce"
    recipe: catalogue.Recipe | None = None

    @classmethod
    def of(
        cls, solver: Any, norm: Norm, eps: float | None, steps: int | None, step_size: object, loss: Any
    ) -> "_Plan":
        name = solver if isinstance(solver, str) else getattr(solver, "__name__", type(solver).__name__)
        is_at_radius = isinstance(solver, str) and solver in _AT_ONE_RADIUS
        if step_size is not None and solver not in ("pgd", "fgsm"):
            raise InputError(f"The solver {name} sets its own step size. Leave out step_size, or use pgd.")
        if loss is not None and not is_at_radius:
            raise InputError(f"The solver {name} has its own loss. Leave out loss, or use pgd or apgd.")
        if hasattr(solver, "step") and not isinstance(solver, type):
            return cls(f"own {name}", lambda _: solver, whole_number(steps, "number of steps", 1))
        usual = _AT_ONE_RADIUS.get(name, _MINIMUM_NORM_STEPS)
        count = whole_number(usual if steps is None else steps, "number of steps", 1)
        if not is_at_radius:
            own = None if isinstance(solver, str) else catalogue.own_recipe(solver)
            if own is None and not catalogue.is_solver(name):
                raise unknown_choice("solver", name, [*_AT_ONE_RADIUS, *catalogue.solver_names()])
            recipe = catalogue.recipe_for(name, norm.name, own)
            return cls(name, lambda _: recipe.by_norm[norm.name](count), count, recipe=recipe)

        if eps is None or norm.discrete:
            raise InputError(f'{name} works at a radius in l1, l2 or linf. Give eps, or try solver="fmn".')
        if name == "fgsm" and count != 1:
            raise InputError('fgsm takes one step. Leave out steps, or use solver="pgd".')
        loss = "ce" if loss is None else loss
        if not callable(loss) and str(loss) not in _LOSSES:
            raise unknown_choice("loss", loss, [*_LOSSES, "a function"])
        share = 1.0 if name == "fgsm" else 2.5 / count
        if step_size is not None:
            sizes = parse_numbers(step_size, "step size")
            if len(sizes) != 1 or sizes[0] <= 0:
                raise InputError(f"The step size is {step_size!r}. Give a number above 0, such as 2/255.")
            share = sizes[0] / (eps or 1)

        def build(falling: Loss) -> Solver[Any]:
            if name != "apgd":
                return Pgd(count, share, falling)
            if isinstance(norm, DenseNorm):
                return DenseApgd(count, falling, norm)
            return SparseApgd(((1, count),), falling)

        return cls(name, build, count + 1, loss)  # one more step evaluates the last iterate


class _BatchAttack:
    """Stands between the oracle and the model, and so sees every point, of which it keeps the best.

    The oracle's own best point is the nearest success, which serves where there is no radius.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        x: Tensor,
        y: object,
        target: object,
        output: Any,
        domain: Domain,
        norm: Norm,
        radius: float | None,
        plan: _Plan,
        seed: int,
    ) -> None:
        self._model, self._x, self._plan, self._radius = model, x, plan, radius
        scores = OutputAdapter().scores(output, len(x))
        threshold = 0.0 if scores.shape[1] == 1 else None
        self._adapter = OutputAdapter(threshold=threshold, rules_out=bool(scores.isneginf().any()))
        logits = self._adapter.logits(scores)
        self._classes = _classes(y, "y", logits)
        self._goal = Goal(GoalSpec(), self._classes)
        if target is not None:
            self._classes = _classes(target, "target", logits)
            # Any other class will do as the label, so a sample may have its own class as its target.
            self._goal = Goal(GoalSpec(), (self._classes + 1) % logits.shape[1], self._classes)

        watched = Model("model", "", self._forward, self._forward, x.device, torch.float32)
        classifier, clean = Classifier(watched, tuple(x.shape[1:])), x.flatten(1).float()
        view = self._goal.view(logits)
        tolerance = classifier.relative_tolerance * logits.abs().amax(1, keepdim=True)
        shard = Shard(np.arange(len(x)), clean, self._goal.defended, view, tolerance, domain, self._goal)
        if plan.name in _AT_ONE_RADIUS:  # whose loss needs all the logits
            shard = Shard(shard.ids, clean, self._goal.labels, logits, tolerance, domain)
        self._ledger = Ledger(shard, norm, _NO_BUDGET, focus=radius)
        self._search = Search(classifier, self._ledger, seed, len(x))
        self._starts = RestartPoints(self._search, radius)
        self._batch: Batch | None = None

        self._point, self._fools = clean.clone(), margin_of(view, self._goal.defended) < 0
        self._loss = self._falling_loss(logits, self._classes)
        self._least = self._loss[0].masked_fill(~self._fools, torch.inf)
        self._last = slice(None), clean
        self._ledger.distance[self._fools.view(-1).cpu().numpy()] = 0

    def run(self, restart: int) -> None:
        """Restart 0 begins at the clean input. At a radius, a row goes on after its first success."""
        plan, search = self._plan, self._search
        retires = plan.recipe is not None or self._radius is None
        if len(samples := self._ledger.open_samples() if retires else self._ledger.shard.ids):
            start = self._starts.of([SolverRun(plan.name, restart=restart)] * len(samples), samples)
            if plan.recipe is not None:
                start = with_random_start(search, plan.recipe.random_start, samples, start)
            self._advance(plan.build(lambda _: self._loss), start, samples, plan.steps, retires)

    def result(self) -> Tensor:
        ledger, shard = self._ledger, self._ledger.shard
        found = shard.index(np.isfinite(ledger.distance))[:, None]
        if self._radius is None:
            overwrite_(self._point, ledger.point, found)
            self._fools = self._fools | found
        elif self._plan.name not in _AT_ONE_RADIUS:  # it may have ended outside, so try its projection
            ended, (rows, last) = shard.clean.clone(), self._last
            ended[rows] = last
            change = shard.domain.offset(ledger.point.where(found, ended), shard.clean)
            self._advance(Pgd(updates=0, step_size=0), change, shard.ids, 1, retires=False)

        standing = ~self._fools.view(-1).cpu().numpy()
        unmoved = (self._point == shard.clean).all(1).cpu().numpy()
        if count := np.sum(standing & (ledger.backward > 0) & (ledger.tallies["live_gradients"] == 0)):
            _warn(f"The gradient was zero or not finite for {count} of {len(shard)} samples")
        elif count := np.sum(standing if self._radius is None else standing & unmoved):
            _warn(f"The attack found no change that fools the model for {count} of {len(shard)} samples")
        return self._as_given(self._point.view(self._x.shape), self._x)

    def _advance(
        self, solver: Solver[Any], start: Tensor, samples: Indices, steps: int, retires: bool
    ) -> None:
        oracle = Oracle(self._search.classifier, self._ledger, samples)
        self._batch = Batch(solver, self._plan.name, solver.init(start, oracle), oracle, samples)
        if not retires:
            self._batch.retire_every = steps
        advance(self._batch, range(steps))
        self._batch = None

    def _forward(self, inputs: Tensor) -> Logits:
        rows: Any = slice(None)
        if self._batch is not None and len(self._batch.rows) < len(self._x):
            rows = self._ledger.shard.index(self._batch.rows)
        point = inputs.detach().flatten(1).clone()  # the model may write into its input
        if self._x.dtype != torch.float32:
            given = self._as_given(inputs.detach(), self._x[rows])
            inputs = with_backward_of(given, inputs.to(given.dtype)).clone()
        logits = self._adapter.logits(self._adapter.scores(self._model(inputs), len(inputs)))
        self._consider(point, logits.detach(), rows)
        return Logits(logits)

    def _consider(self, point: Tensor, logits: Tensor, rows: Any) -> None:
        ledger, goal = self._ledger, self._goal.of_rows(rows)
        self._loss, self._last = self._falling_loss(logits, self._classes[rows]), (rows, point)
        margin, loss = margin_of(goal.view(logits), goal.defended), self._loss[0]
        size = ledger.norm.size(ledger.shard.domain.offset(point, ledger.shard.clean[rows]))
        limit = math.inf if self._radius is None else min(ledger.good_enough, self._radius)
        # A margin that is NaN is on neither side.
        fools, fooled, lower = margin < 0, self._fools[rows], loss < self._least[rows]
        better = torch.where(fooled, fools & lower, fools | (lower & (margin >= 0)))
        better &= (size > 0) & (size <= limit)
        overwrite_(best := self._point[rows], point, better)
        self._point[rows], self._least[rows] = best, loss.where(better, self._least[rows])
        self._fools[rows] = fooled | (better & fools)

    def _falling_loss(self, logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """What a solver lowers, and its derivative in the logits."""
        loss = self._plan.loss
        if isinstance(loss, str):
            one_hot = torch.zeros_like(logits).scatter_(1, classes, 1.0)
            value, derivative = _LOSSES[loss](Scores(logits, *compare(logits, classes, 0.0), one_hot, None))
        else:
            with torch.enable_grad():
                own = loss(leaf := logits.detach().requires_grad_(), classes.view(-1))
                if not (isinstance(own, Tensor) and own.shape == (len(leaf),) and own.requires_grad):
                    raise InputError(
                        "The loss must give one differentiable value for each sample. With a loss of "
                        'torch\'s, ask for reduction="none".'
                    )
                value, (derivative,) = -own.detach().float()[:, None], torch.autograd.grad(-own.sum(), leaf)
        return (value, derivative) if self._goal.targets is None else (-value, -derivative)

    @staticmethod
    def _as_given(point: Tensor, x: Tensor) -> Tensor:
        """From the solvers' float32 to the dtype of `x`, with no value farther from `x` than it was."""
        change, rounded = (point - x.float()).abs(), point.to(x.dtype)
        if x.dtype == torch.float64:
            return rounded.clamp(x - change, x + change)
        return rounded.where((rounded.float() - x.float()).abs() <= change, rounded.nextafter(x))


def _classes(given: Any, what: str, logits: Tensor) -> Tensor:
    """As a column."""
    samples, count = logits.shape
    try:
        classes = torch.as_tensor(given).to(logits.device)
        classes = classes.expand(samples) if classes.ndim == 0 else classes.reshape(samples)
    except (TypeError, ValueError, RuntimeError):
        classes = logits.new_full((samples,), -1)
    if not ((classes >= 0) & (classes < count) & (classes == classes.long())).all():
        raise InputError(f"Give {what} as a class from 0 to {count - 1} for each of the {samples} samples.")
    return classes.to(torch.int64, copy=True)[:, None]


def _domain(bounds: Any, x: Tensor, radius: float) -> Domain:
    least, most = (float(end) for end in x.aminmax())
    if not math.isfinite(most - least):
        raise InputError("x holds NaN or infinity. Give finite inputs.")
    if bounds is None or (isinstance(bounds, str) and bounds == "none"):
        reach = _UNBOUNDED_REACH * (span := (most - least) or 1.0) + radius
        return domain_of(
            DomainSpec(low=(least - reach,), high=(most + reach,), unit=span), x.shape[1:], x.device
        )
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"The bounds are {bounds!r:.80}. Give (low, high), or None.")
    sides = [
        tuple(parse_numbers(side.cpu() if isinstance(side, Tensor) else side, "bound")) for side in bounds
    ]
    low, high = (spread(side, x.shape[1:], "bound") for side in sides)
    if (low > high).any() or (low == high).all():
        raise InputError(
            "A lower bound is above its upper bound, or nothing is between them. Give (low, high)."
        )
    spec = DomainSpec(low=sides[0], high=sides[1], unit=float(np.median((high - low)[high > low])))
    # Inputs that were normalised as their bounds were may pass them by rounding.
    slack = 0 if spec == DomainSpec() else 4 * torch.finfo(x.dtype).eps * np.maximum(-low, high)
    lowest, highest = (end.cpu().double().numpy() for end in x.flatten(1).aminmax(dim=0))
    if (lowest < low - slack).any() or (highest > high + slack).any():
        raise InputError(
            f"The inputs span {least:.8g}..{most:.8g}, and pass the bounds {low.min():g}..{high.max():g}. "
            "Clip them, move the normalisation into the model, or give their own bounds=(low, high)."
        )
    return domain_of(spec, x.shape[1:], x.device)


@contextmanager
def _evaluating_called_modules(model: object, stack: ExitStack) -> Iterator[None]:
    """A function may call modules that are in training mode. They stay out of it until `stack` closes."""
    thread = threading.get_ident()

    def evaluate(module: nn.Module, inputs: object) -> None:
        if getattr(module, "training", False) and threading.get_ident() == thread:
            stack.enter_context(in_evaluation_mode(module))

    with nullcontext() if isinstance(model, nn.Module) else register_module_forward_pre_hook(evaluate):
        yield


def _warn(what: str) -> None:
    warnings.warn(
        f"{what}. That is no evidence of robustness: run af.evaluate.", RuntimeWarning, stacklevel=4
    )
