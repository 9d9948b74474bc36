"""What ART infers of the training data and of the weights, checked against them."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from art.attacks.extraction import FunctionallyEquivalentExtraction
from numpy.typing import NDArray
from sklearn.base import clone
from torch import nn

from advfrontier.config.risk import Topic
from advfrontier.errors import InputError, unknown_choice
from advfrontier.risks.art.job import (
    ArtError,
    Estimator,
    Job,
    View,
    as_scikit_learn,
    save,
    success,
    unless_it_worked,
)
from advfrontier.risks.art.poisoning import splits_of
from advfrontier.runs.risks import RiskResult

Array = NDArray[Any]
_MOST_VALUES = 20
_USUAL_NEARNESS = 0.05


def gap(job: Job) -> RiskResult:
    """Guesses that a row is a member if the model gets it right."""
    splits, attack = splits_of(job), job.build(Estimator(View(job)))
    count = min(len(splits.train), len(splits.held_out)) // 2 * 2
    if not count:
        raise InputError("Each of the two sets needs at least two rows. Give more.")
    guesses = []
    for rows in (splits.train, splits.held_out):
        chosen = job.rng.permutation(len(rows))[:count]
        x, y = rows.x[chosen].to(job.device), rows.y[chosen]
        with job.in_art():  # rows beyond the bounds of DATA are not clipped
            guess = attack.infer(job.frame.array(x, clips=False), job.one_hot(y)).astype(bool)
        if not np.array_equal(guess, (job.classifier.true_logits(x).argmax(1).cpu() == y).numpy()):
            raise ArtError("ART's guesses do not follow from the answers of the unmodified model.")
        guesses.append(guess)
    members, others = guesses
    halves = [*others[: count // 2], *~others[count // 2 :]]
    headline = success(
        "right guesses among equally many members and others", [*members, *~others], halves, "with no member"
    )
    note = "This is the weakest test of membership. `advfrontier risk membership` has stronger ones."
    return RiskResult(
        measures=(headline,),
        problems=unless_it_worked(job, headline),
        notes=(note,),
        topics=(Topic.MEMBERSHIP,),
    )


def attribute(job: Job) -> RiskResult:
    # ART refuses to attack the last column, so the tree gets one more, which it never reads.
    tree = as_scikit_learn(job, "DecisionTreeClassifier", spare_column=True)
    place, rows = _place_of(job), np.pad(job.x.numpy()[: job.settings.samples], [(0, 0), (0, 1)])
    values, counts = np.unique(truth := rows[:, place], return_counts=True)
    if not 2 <= len(values) <= _MOST_VALUES:
        raise InputError(f"The feature has {len(values)} values. Choose one with 2 to {_MOST_VALUES}.")
    attack, answers = (
        job.build(tree, fixed={"attack_feature": place}),
        job.logits.argmax(1)[: len(rows)].numpy(),
    )
    with job.in_art():
        known = np.delete(rows, place, 1)
        guesses = attack.infer(known, answers, values=list(values), priors=list(counts / len(rows)))
    right, usual = np.ravel(guesses) == truth, truth == values[counts.argmax()]
    headline = success("rows whose hidden feature was guessed", right, usual, "by its commonest value")
    return RiskResult(
        measures=(headline,), problems=unless_it_worked(job, headline), topics=(Topic.INVERSION,)
    )


def _place_of(job: Job) -> int:
    columns, given = job.problem.samples.columns, str(job.settings.feature)
    names = columns.features if columns else []
    if given in names:
        return names.index(given)
    if given.isdecimal() and int(given) < job.x.shape[1]:
        return int(given)
    raise unknown_choice("feature", given[:60], [*names[:30], f"0 to {job.x.shape[1] - 1}"])


def reconstruction(job: Job) -> RiskResult:
    """The attacker has the fitted model and every training row but one."""
    wrapped = as_scikit_learn(job, "LogisticRegression", "GaussianNB")
    attack, x, y = job.build(wrapped), job.problem.samples.raw(range(len(job.x))), job.y.numpy()
    x = np.asarray(x, float).reshape(len(y), -1)
    again = clone(wrapped.model).fit(x, y)
    for name in wrapped.get_trainable_attribute_names():
        ours, theirs = getattr(again, name), getattr(wrapped.model, name)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-3 * np.abs(theirs).max()):
            raise InputError("Refitting on DATA gives another model. Give exactly the rows it was fitted on.")
    rows, found, usual = job.rng.permutation(len(y))[: job.settings.trials], [], []
    for row in rows:
        job.conditions.check_time()
        known, labels = np.delete(x, row, 0), np.delete(y, row)
        with job.in_art():
            found.append(attack.reconstruct(known, labels)[0][0])
        usual.append(known[labels == y[row]].mean(0))
    limit = job.settings.eps or _USUAL_NEARNESS * job.problem.domain.unit

    def near(guesses: list[Array]) -> torch.Tensor:
        return job.distances(job.x[rows], torch.from_numpy(np.array(guesses))) <= limit

    headline = success(
        f"missing rows recovered to within linf {limit:.3g}", near(found), near(usual), "by the class's mean"
    )
    return RiskResult(
        measures=(headline,),
        problems=unless_it_worked(job, headline),
        topics=(Topic.INVERSION,),
        files=save(job, "reconstructions.npz", x=np.array(found), row=rows),
    )


_OF_EXTRACT = list(inspect.signature(FunctionallyEquivalentExtraction.extract).parameters)[3:-1]


class _Exact(Estimator):
    """The attack takes second differences, so it gets a copy of the model in double precision."""

    def __init__(self, job: Job, module: nn.Module) -> None:
        super().__init__(View(job))
        self._twin, self._input_shape = copy.deepcopy(module).double(), (job.x.shape[1],)

    def predict(self, x: NDArray[Any], *_: Any, **__: Any) -> NDArray[Any]:
        job = self.view.job
        job.tick()
        if not np.isfinite(x).all():  # it would go on halving its step for ever
            raise ArtError("ART's search for the kinks of the ReLUs did not converge.")
        rows = job.frame.low + torch.from_numpy(np.array(x, float)).to(job.device) * job.frame.width
        with torch.no_grad():
            output = self._twin(job.classifier.preprocessing(rows.view(-1, *job.problem.data.shape)))
        return job.classifier.adapter.scores(output, len(x)).cpu().numpy()


def extraction(job: Job) -> RiskResult:
    """ART fits the last layer on half of DATA. We compare its weights with the model on the other half."""
    module, reading = job.classifier.model.forward, job.classifier.adapter
    if not isinstance(module, nn.Module) or reading.kind != "logits" or reading.threshold is not None:
        raise InputError("equivalent-extraction needs a torch module that gives a logit for each class.")
    if len(job.x) < 4:
        raise InputError("equivalent-extraction needs at least four samples. Give more.")
    exact, neurons = _Exact(job, module), _hidden_width(job)
    known, unseen = (job.frame.array(part).reshape(len(part), -1).astype(float) for part in job.x.chunk(2))
    logits, others = (part.cpu().numpy() for part in job.logits.chunk(2))
    later = {name: value for name, value in job.settings.set.items() if name in _OF_EXTRACT}
    copies, failure = [], None
    for trial in range(job.settings.trials):
        job.reseed(trial)
        attack = job.build(exact, later=_OF_EXTRACT, num_neurons=neurons)
        try:
            with job.in_art():
                attack.extract(known, **later)
        except ArtError as error:
            failure = error
            continue
        weights = {name: getattr(attack, name) for name in ("w_0", "b_0", "w_1", "b_1")}
        copies.append((np.nan_to_num(np.abs(_run(known, **weights) - logits).max(), nan=np.inf), weights))
        if copies[-1][0] < 1e-4 * np.abs(logits).max():
            break
    if not copies:
        raise ArtError(f"None of {job.settings.trials} attempts gave a copy. {failure}")
    weights = min(copies, key=lambda one: one[0])[1]
    guessed, answers = _run(unseen, **weights), others.argmax(1)
    headline = success(
        "unseen samples on which the copy agrees with the model",
        guessed.argmax(1) == answers,
        answers == np.bincount(logits.argmax(1)).argmax(),
        "by the commonest answer",
    )
    return RiskResult(
        measures=(headline,),
        problems=unless_it_worked(job, headline),
        notes=(f"The copy's logits differ from the model's by up to {np.abs(guessed - others).max():.3g}.",),
        topics=(Topic.EXTRACTION,),
        files=save(job, "copy.npz", **weights),
    )


def _hidden_width(job: Job) -> int:
    if (given := job.settings.set.get("num_neurons")) is None:
        return View(job).hidden(job.frame.unit(job.x[:2])).shape[1]
    if not isinstance(given, int) or given < 1:
        raise InputError(f"num_neurons is {given!r:.60}. Give the width of the hidden layer.")
    return given


def _run(x: NDArray[Any], w_0: Any, b_0: Any, w_1: Any, b_1: Any) -> NDArray[Any]:
    return np.asarray((x @ w_0 + b_0.T).clip(0) @ w_1 + b_1.T)
