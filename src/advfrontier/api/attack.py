"""`attack`: one solver on one batch of tensors, for training loops and other harnesses."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from advfrontier.config.quantities import parse_numbers, parse_radius, whole_number
from advfrontier.data.bounds import UNBOUNDED_REACH, box_spec
from advfrontier.engine.ensembles.tiers import RestartPoints, SolverRun
from advfrontier.engine.loop import Batch, Search, advance, with_random_start
from advfrontier.errors import InputError, ModelError, unknown_choice
from advfrontier.models.checks import box_corners
from advfrontier.models.classifier import Classifier
from advfrontier.models.graph.smoothing import with_backward_of
from advfrontier.models.model import Forward, Model, differentiating, in_evaluation_mode
from advfrontier.models.outputs import Logits, OutputAdapter
from advfrontier.runs.domain_spec import DomainSpec
from advfrontier.runs.manifest import GoalSpec, spread
from advfrontier.solvers import catalogue, losses
from advfrontier.solvers.apgd import DenseApgd, SparseApgd
from advfrontier.solvers.ledger import Ledger, Shard
from advfrontier.solvers.oracle import Scores
from advfrontier.solvers.pgd import Pgd
from advfrontier.solvers.solver import Solver, ball_around
from advfrontier.threats.domain import Domain, domain_of
from advfrontier.threats.goal import Goal, compare, margin_of
from advfrontier.threats.norms import DenseNorm, Norm, norm_named
from advfrontier.threats.rowwise import may_hold, overwrite_, total

Bound = float | Sequence[float] | Tensor
OwnLoss = Callable[[Tensor, Tensor], Tensor]

_LINF_EPS = 8 / 255
_AT_ONE_RADIUS = {"fgsm": 1, "pgd": 10, "apgd": 100}
"""With their usual numbers of steps."""
_MINIMUM_NORM_STEPS = 500
_LOSSES = {"ce": losses.log_odds, "margin": losses.margin, "dlr": losses.logit_ratio}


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
    plan = _plan(solver, metric, radius, steps, step_size, loss)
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
        if not _is_compiled(model):  # a hook would make it compile again
            _evaluate_called_modules(stack)
        x = x.detach().clone()
        domain = domain_of(_domain_spec(bounds, x, radius or 0), x.shape[1:], x.device)
        job = _BatchAttack(model, x, y, target, plan, domain)
        first = int(plan.name in ("pgd", "apgd") if random_start is None else bool(random_start))
        try:
            return job.run(range(first, first + runs), seed)
        except ModelError as error:  # the classes, the output and the loss are checked inside the first pass
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise


@dataclass(frozen=True)
class _Plan:
    """The checked choice of a solver."""

    name: str
    solver: Solver[Any]
    steps: int
    norm: Norm
    eps: float | None
    loss: str | OwnLoss | None = None
    """None for a solver that has its own."""
    recipe: catalogue.Recipe | None = None


def _plan(solver: Any, norm: Norm, eps: float | None, steps: int | None, step_size: Any, loss: Any) -> _Plan:
    name = solver if isinstance(solver, str) else getattr(solver, "__name__", type(solver).__name__)
    is_at_radius = isinstance(solver, str) and solver in _AT_ONE_RADIUS
    if step_size is not None and solver not in ("pgd", "fgsm"):
        raise InputError(f"The solver {name} sets its own step size. Leave out step_size, or use pgd.")
    if loss is not None and not is_at_radius:
        raise InputError(f"The solver {name} has its own loss. Leave out loss, or use pgd or apgd.")
    if hasattr(solver, "step") and not isinstance(solver, type):
        return _Plan(f"own {name}", solver, whole_number(steps, "number of steps", 1), norm, eps)
    usual = _AT_ONE_RADIUS.get(name, _MINIMUM_NORM_STEPS)
    count = whole_number(usual if steps is None else steps, "number of steps", 1)
    if not is_at_radius:
        own = None if isinstance(solver, str) else catalogue.own_recipe(solver)
        if own is None and not catalogue.is_solver(name):
            raise unknown_choice("solver", name, [*_AT_ONE_RADIUS, *catalogue.solver_names()])
        recipe = catalogue.recipe_for(name, norm.name, own)
        return _Plan(name, recipe.by_norm[norm.name](count), count, norm, eps, recipe=recipe)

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
    if name != "apgd":
        solver = Pgd(count, share, _first_column)
    elif isinstance(norm, DenseNorm):
        solver = DenseApgd(count, _first_column, norm)
    else:
        solver = SparseApgd(((1, count),), _first_column)
    return _Plan(name, solver, count + 1, norm, eps, loss)  # one more step evaluates the last iterate


def _first_column(scores: Scores) -> tuple[Tensor, Tensor]:
    return scores.logits[:, :1], scores.true_hot


class _BatchAttack:
    """Stands between the oracle and the model, and so sees every point, of which it keeps the best.

    The oracle's own best point is the nearest success, which serves where there is no radius. For PGD and
    APGD the oracle is shown two classes: the loss, and the loss less the margin. So they need not know the
    model's classes beforehand, and need no pass at the clean input first.
    """

    def __init__(self, model: Forward, x: Tensor, y: Any, target: Any, plan: _Plan, domain: Domain) -> None:
        self._model, self._x, self._y, self._target, self._plan = model, x, y, target, plan
        clean, zeros = x.flatten(1).float(), torch.zeros(len(x), 2, device=x.device)
        shard = Shard(np.arange(len(x)), clean, zeros[:, :1].long(), zeros, zeros[:, :1], domain)
        self._radius = plan.eps if plan.eps is None or plan.norm.discrete else plan.eps / domain.unit
        self._ledger = Ledger(shard, plan.norm, 2**62, focus=self._radius)
        self._point, self._least, self._fools = clean.clone(), zeros[:, :1] + torch.inf, zeros[:, :1].bool()
        self._batch: Batch | None = None
        self._rows: Any = slice(None)
        """Those that a pass outside a solver is of."""

    def run(self, restarts: range, seed: int) -> Tensor:
        """Restart 0 begins at the clean input. At a radius, a row goes on after its first success."""
        plan, shard = self._plan, self._ledger.shard
        watched = Model("model", "", self._forward, self._forward, self._x.device)
        classifier = Classifier(watched, tuple(self._x.shape[1:]))
        if plan.loss is None:
            logits = classifier.true_logits(shard.clean, len(shard))
            shard = shard.answered(logits, classifier.relative_tolerance, self._goal)
            self._ledger = replace(self._ledger, shard=shard)
            self._ledger.distance[self._fools.view(-1).cpu().numpy()] = 0
        search = Search(classifier, self._ledger, seed, len(shard))
        starts, retires = RestartPoints(search, self._radius), plan.recipe is not None or not self._radius
        for restart in restarts:
            if len(samples := self._ledger.open_samples() if retires else shard.ids):
                start = starts.of([SolverRun(plan.name, restart=restart)] * len(samples), samples)
                if plan.recipe is not None:
                    start = with_random_start(search, plan.recipe.random_start, samples, start)
                oracle = search.oracle(samples)
                self._batch = Batch(plan.solver, plan.name, plan.solver.init(start, oracle), oracle, samples)
                self._batch.retires = retires
                advance(self._batch, range(plan.steps))
                self._batch = None
        if plan.loss is not None and restarts[0] > 0:
            self._try_clean(classifier)
        return self._result(search)

    def _try_clean(self, classifier: Classifier) -> None:
        """A random start may lose an error that the model makes unaided."""
        if len(rows := (~self._fools.view(-1)).nonzero().view(-1)):
            self._rows = rows
            classifier.true_logits(self._ledger.shard.clean[rows], len(rows))

    def _result(self, search: Search) -> Tensor:
        ledger, shard = self._ledger, self._ledger.shard
        found = shard.index(np.isfinite(ledger.distance))[:, None]
        if self._radius is None:
            overwrite_(self._point, ledger.point, found)
            self._fools = self._fools | found
        elif self._plan.loss is None:  # it may have ended outside, so try its projection
            ended, (rows, last), oracle = shard.clean.clone(), self._last, search.oracle(shard.ids)
            ended[rows] = last
            ball = ball_around(shard.domain.offset(ledger.point.where(found, ended), shard.clean), oracle)
            oracle.margin(ball.inward(ball.delta))

        standing = ~self._fools.view(-1).cpu().numpy()
        unmoved = (self._point == shard.clean).all(1).cpu().numpy()
        if count := np.sum(standing & (ledger.backward > 0) & (ledger.tallies["live_gradients"] == 0)):
            _warn(f"The gradient was zero or not finite for {count} of {len(shard)} samples")
        elif count := np.sum(standing if self._radius is None else standing & unmoved):
            _warn(f"The attack found no change that fools the model for {count} of {len(shard)} samples")
        return self._as_given(self._point.view(self._x.shape), self._x)

    def _forward(self, inputs: Tensor) -> Logits:
        rows = self._rows
        if self._batch is not None and len(self._batch.rows) < len(self._x):
            rows = self._batch.oracle.index
        point = inputs.detach().flatten(1).clone()  # the model may write into its input
        if self._x.dtype != torch.float32:
            given = self._as_given(inputs.detach(), self._x[rows])
            inputs = with_backward_of(given, inputs.to(given.dtype)).clone()
        scores = OutputAdapter().scores(self._model(inputs), len(inputs))
        if not hasattr(self, "_adapter"):
            self._adapter: OutputAdapter = self._adapter_for(scores.detach())
        logits = replace(self._adapter, rules_out=may_hold(scores.isneginf())).logits(scores)
        if not hasattr(self, "_goal"):
            self._goal: Goal = Goal(GoalSpec(), _classes(self._y, "y", logits))
            if self._target is not None:
                # Any other class will do as the label, so a sample may have its own class as its target.
                targets = _classes(self._target, "target", logits)
                self._goal = Goal(GoalSpec(), (targets + 1) % logits.shape[1], targets)
        goal = self._goal.of_rows(rows)
        margin, loss = margin_of(goal.view(logits.detach()), goal.defended), self._falling_loss(logits, goal)
        self._keep_better(point, margin, loss.detach(), rows)
        return Logits(logits if self._plan.loss is None else torch.cat([loss, loss.detach() - margin], 1))

    def _adapter_for(self, scores: Tensor) -> OutputAdapter:
        """A single output is a probability if it stays within 0..1 even in the corners of the bounds."""
        if scores.shape[1] > 1:
            return OutputAdapter()
        if scores.equal(scores.clamp(0, 1)):
            corners = box_corners(self._ledger.shard.clean, self._ledger.shard.domain)
            with torch.no_grad():
                output = self._model(corners.view(-1, *self._x.shape[1:]).to(self._x.dtype))
            if (far := OutputAdapter().scores(output, len(corners))).equal(far.clamp(0, 1)):
                return OutputAdapter(kind="probabilities", threshold=0.5)
        return OutputAdapter(threshold=0.0)

    def _keep_better(self, point: Tensor, margin: Tensor, loss: Tensor, rows: Any) -> None:
        ledger, self._last = self._ledger, (rows, point)
        size = ledger.norm.size(ledger.shard.domain.offset(point, ledger.shard.clean[rows]))
        limit = math.inf if self._radius is None else min(ledger.good_enough, self._radius)
        # A margin that is NaN is on neither side.
        fools, fooled, lower = margin < 0, self._fools[rows], loss < self._least[rows]
        better = torch.where(fooled, fools & lower, fools | (lower & (margin >= 0) & (size > 0)))
        better &= size <= limit
        overwrite_(best := self._point[rows], point, better)
        self._point[rows], self._least[rows] = best, loss.where(better, self._least[rows])
        self._fools[rows] = fooled | (better & fools)

    def _falling_loss(self, logits: Tensor, goal: Goal) -> Tensor:
        """What a solver lowers, as a column that is differentiable in the logits."""
        classes, sign = (goal.labels, 1) if goal.targets is None else (goal.targets, -1)
        if not callable(loss := self._plan.loss or "ce"):
            plain, one_hot = logits.detach(), torch.zeros_like(logits).scatter_(1, classes, 1.0)
            value, derivative = _LOSSES[loss](Scores(plain, *compare(plain, classes, 0), one_hot, None))
            return sign * with_backward_of(value, total(logits * derivative))
        own = loss(logits, classes.view(-1))
        is_column = isinstance(own, Tensor) and own.shape == (len(logits),)
        if not is_column or (logits.requires_grad and not own.requires_grad):
            raise InputError(
                "The loss must give one differentiable value for each sample. With a loss of torch's, ask "
                'for reduction="none".'
            )
        return -sign * own.float()[:, None]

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


def _domain_spec(bounds: Any, x: Tensor, radius: float) -> DomainSpec:
    least, most = (float(end) for end in x.aminmax())
    if not math.isfinite(most - least):
        raise InputError("x holds NaN or infinity. Give finite inputs.")
    if bounds is None or (isinstance(bounds, str) and bounds == "none"):
        reach = UNBOUNDED_REACH * (span := (most - least) or 1.0) + radius
        return DomainSpec(low=(least - reach,), high=(most + reach,), unit=span)
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"The bounds are {bounds!r:.80}. Give (low, high), or None.")
    sides = [parse_numbers(side.cpu() if isinstance(side, Tensor) else side, "bound") for side in bounds]
    spec = box_spec(sides[0], sides[1], x.shape[1:])
    low, high = (spread(side, x.shape[1:], "bound") for side in sides)
    # Inputs that were normalised as their bounds were may pass them by rounding.
    slack = 0 if spec == DomainSpec() else 4 * torch.finfo(x.dtype).eps * np.maximum(-low, high)
    lowest, highest = (end.cpu().double().numpy() for end in x.flatten(1).aminmax(dim=0))
    if (lowest < low - slack).any() or (highest > high + slack).any():
        raise InputError(
            f"The inputs span {least:.8g}..{most:.8g}, and pass the bounds {low.min():g}..{high.max():g}. "
            "Clip them, move the normalisation into the model, or give their own bounds=(low, high)."
        )
    return spec


def _is_compiled(model: object) -> bool:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in parts)


def _evaluate_called_modules(stack: ExitStack) -> None:
    """A function, or a module with a plain list of them, may call modules that are in training mode.

    They stay out of it until `stack` closes.
    """
    thread = threading.get_ident()

    def evaluate(module: nn.Module, inputs: object) -> None:
        if getattr(module, "training", False) and threading.get_ident() == thread:
            stack.enter_context(in_evaluation_mode(module))

    stack.enter_context(register_module_forward_pre_hook(evaluate))


def _warn(what: str) -> None:
    message = f"{what}. That is no evidence of robustness: run af.evaluate."
    warnings.warn(message, RuntimeWarning, stacklevel=5)
