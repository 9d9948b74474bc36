"""A run as users read it, and what the other commands on one run return."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from advfrontier.api.command import Report
from advfrontier.api.hardening import Hardening
from advfrontier.config.quantities import Radii, Radius, parse_radii, parse_radius
from advfrontier.config.settings import path_of
from advfrontier.errors import InputError, refusing
from advfrontier.files import write_atomically
from advfrontier.metrics.band import Band
from advfrontier.metrics.changes import Changes
from advfrontier.metrics.curves import ON_THE_BALL, Curve, Floats
from advfrontier.metrics.statistics import clopper_pearson
from advfrontier.reporting.columns import changes_frame, usage_frame
from advfrontier.reporting.export import adversarial_rows, class_names, run_table, status_names
from advfrontier.reporting.run_tables import by_radius, gain_lines, notebook_html, summary
from advfrontier.runs.findings import Finding, facts_in, inconclusive, messages
from advfrontier.runs.run import Run, open_run
from advfrontier.runs.verdict import ALL_CHALLENGERS

if TYPE_CHECKING:
    from altair import ConcatChart, LayerChart
    from pandas import DataFrame

Several = list[Any] | tuple[Any, ...] | NDArray[Any]


class RobustnessCurve(NamedTuple):
    """Robust accuracy against radius, as four arrays. Each accuracy holds from its radius up to the next.

    `Result.curve` returns one, and the example of `Result` shows it. To draw it::

        plt.step(curve.radius, curve.accuracy, where="post")
    """

    radius: Floats
    """From 0, then each distance that was found."""
    accuracy: Floats
    low: Floats
    high: Floats
    """The ends of each accuracy's 95% Clopper-Pearson interval."""

    def to_dataframe(self) -> "DataFrame":
        """The four arrays as columns."""
        import pandas as pd

        return pd.DataFrame(self._asdict())


class Result:
    """What `evaluate` and `load` return: for each sample and norm, the smallest change that fooled the model.

    Each array has one entry for each sample, in input order. A sample that is unfinished or in error is
    never counted as robust. Here the model predicts the larger of two inputs, so the smallest change in linf
    is half their difference:

    >>> import numpy as np, torch, advfrontier as af
    >>> x = np.array([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7], [0.6, 0.4]], "float32")
    >>> result = af.evaluate(torch.nn.Identity(), (x, np.array([0, 1, 1, 1])), "linf", budget=100)
    >>> result.distances("linf").round(2)
    array([0.4, 0.1, 0.2, 0. ])
    >>> result.clean_accuracy, result.robust_accuracy("linf", 0.15)
    (0.75, 0.5)
    >>> np.round(result.robust_interval("linf", 0.15), 2)
    array([0.07, 0.93])
    >>> result.curve("linf").accuracy
    array([0.75, 0.5 , 0.25, 0.  ])
    >>> result.to_dataframe().query("status == 'broken'")["predicted"].tolist()
    [1, 0, 0]
    >>> chart = result.plot().properties(width=500)
    """

    def __init__(self, run: Run, radii: Sequence[Radius] = ()) -> None:
        self._run, self._radii = run, radii

    def __repr__(self) -> str:
        manifest = self._run.manifest
        parts = [f"{manifest.model.name!r}: {manifest.data.samples} samples, {', '.join(self.norms)}"]
        parts += ["{} at {}: {}".format(*row) for row in by_radius(self._run, self._radii).texts()[1:]]
        return f"<Result of {'; '.join([*parts, self.verdict])}>"

    def __fspath__(self) -> str:
        """Its run folder, so that a result can be given wherever a folder can."""
        return str(self._run.folder.path)

    def _repr_html_(self) -> str:
        from advfrontier.reporting.charts import Figure

        run = self._run
        parts: list[Any] = [*gain_lines(run), run.manifest.model.name, *summary(run, self._radii)]
        if with_curves := [norm for norm in self.norms if run.focus(norm) is None]:
            parts.append(Figure.of("curves", self.plot(*with_curves)))
        return notebook_html(parts, run.findings(), self.verdict)

    def summary(self) -> str:
        """The text that `advfrontier evaluate` prints, with robust accuracy at the radii given as `eps`."""
        from advfrontier.reporting.terminal import summary_text

        return summary_text(self._run, self._radii)

    @property
    def norms(self) -> tuple[str, ...]:
        """Those that were searched, and then the names of any threats beyond norms."""
        return self._run.norms

    @property
    def verdict(self) -> Literal["trusted", "inconclusive"]:
        """Whether every check for a failed attack ran and passed."""
        return self._run.verdict()

    @property
    def findings(self) -> list[Finding]:
        """Why the result is inconclusive. Each has a `check`, a `norm`, a `message` and a `next_step`."""
        return inconclusive(self._run.findings())

    @property
    def warnings(self) -> list[str]:
        """What the command prints below its table: why the run is inconclusive, and then any warnings."""
        return messages(self._run.findings())

    @property
    def facts(self) -> list[str]:
        """How the model and the data were understood and searched. Unlike warnings, they ask for nothing."""
        return facts_in(self._run.findings())

    @property
    def overhead(self) -> dict[str, int]:
        """Passes through the model outside the budget, by purpose, summed over samples and norms."""
        return self._run.overhead

    def gain(self, norm: str) -> tuple[float, float, float] | None:
        """What the verdict's challengers took off the results, and the two ends of its 95% interval.

        That is the mean share of the distances or, with a focus, the robust accuracy. None if none ran.
        """
        found = self._run.indicators(norm).get(ALL_CHALLENGERS)
        return (found.value, *found.interval) if found and found.interval else None

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each sample's class, as an index. It is -1 where the run stopped before reading the sample."""
        return self._run.clean.label.copy()

    @property
    def predictions(self) -> NDArray[np.int64]:
        """The model's class for each clean sample. It is negative where the model gave none."""
        return self._run.clean.predicted.copy()

    def class_names(self, classes: Iterable[int]) -> list[str | None]:
        """The names that the data gave these classes, as in `result.class_names(result.predictions)`.

        A class without a name goes by its index, and a negative index gives None.
        """
        return class_names(map(int, classes), self._run.manifest.classes)

    def distances(self, norm: str) -> Floats:
        """The smallest change found: 0 if misclassified when clean, infinite if the search found none.

        A sample that is unfinished or in error, and has no point, has NaN, which exceeds no radius.
        """
        return self._run.column(norm, "distance")

    def certified(self, norm: str) -> Floats:
        """The radii that `advfrontier certify` proved safe. NaN where it has proved none."""
        return self._run.certified(norm)

    def queries(self, norm: str) -> NDArray[np.int64]:
        """The forward and backward passes that each sample took of its budget."""
        return self._run.column(norm, "queries")

    def statuses(self, norm: str) -> NDArray[np.str_]:
        """Each is misclassified, broken, unbroken, unfinished or error."""
        return status_names(self._run, norm)

    def adversarials(self, norm: str) -> NDArray[np.floating[Any]]:
        """The points behind the distances, shaped like x. The clean input stands where there is none."""
        return self._run.as_given(np.concatenate(list(self._run.adversarial_shards(norm))))

    def adversarial_rows(self, norm: str) -> "DataFrame":
        """For a table: each broken sample's point in the data's own columns, indexed by its row in the data.

        Categories, Booleans, missing values, ids, dates and text are as the data has them.
        """
        return adversarial_rows(self._run, norm)

    def parameters(self, threat: str) -> NDArray[np.float32]:
        """Under a threat beyond norms, each sample's parameters, such as its angle. Zeros if unbroken."""
        if threat not in self._run.threats:
            others = ", ".join(self._run.threats) or "none"
            raise InputError(f"This run has no threat {threat!r}. It has {others}.")
        return self._run.parameters(threat)

    def trajectories(self, norm: str) -> dict[str, NDArray[np.float32]]:
        """For each run, a `[samples, queries // 10]` array of its best distance after every 10 queries."""
        return self._run.trajectories(norm)

    def to_dataframe(self) -> "DataFrame":
        """A row for each norm and sample, with the columns of `advfrontier export`.

        They are `sample`, `norm`, `label`, `status`, `distance`, `queries`, `solver`, `predicted` (the class
        at the adversarial point), `clean_predicted`, each of these three classes by name, as in
        `label_name`, `certified`, and the sample's `row` in the data. What is not known is missing.
        """
        return run_table(self._run)

    def column_usage(self, norm: str, eps: float | str | None = None) -> "DataFrame":
        """For a table: a row for each column that the points change, of all or of those within `eps`.

        `samples` and `frequency` say how often, and `share` is the column's mean share of a point's
        distance, by which the rows are sorted. `rises`, `median_rise`, `largest_rise` and the same for
        falls are in the column's own units. `filled` and `blanked` count missing values, `switch` is the
        commonest change of category, and `follows` names what a derived column is computed from.

        >>> import pandas as pd, advfrontier as af
        >>> table = pd.DataFrame({"links": [0.0, 10.0], "age": [10.0, 0.0], "label": [0, 1]})
        >>> model = lambda x: x[:, :1] * x.new_tensor([0, 1]) + x.new_tensor([4, 0])
        >>> result = af.evaluate(model, table, "l1", budget=100)
        >>> result.column_usage("l1")[["column", "median_rise", "median_fall"]].round(1).values.tolist()
        [['links', 4.0, 6.0]]
        """
        return usage_frame(Changes.of([self._run], norm, None if eps is None else parse_radius(eps)).usage())

    def changes(self, norm: str, eps: float | str | None = None) -> "DataFrame":
        """For a table: a row for each value that a point changes, of all the points or those within `eps`.

        Its columns are `sample`, the sample's `row` in the data, `column`, `before`, `after`, `change`, the
        `share` of the sample's distance, and what the column `follows` if it is derived. Categories go by
        their names, and a missing value is None.
        """
        return changes_frame(self._run, norm, None if eps is None else parse_radius(eps))

    def hardening(self, eps: Radii = None) -> Hardening:
        """What `harden` has stored with the run, at these radii or at those that it was given.

        Raises:
            InputError: It has stored nothing, or the run has changed since.
        """
        return Hardening.stored_in(self._run, parse_radii(eps, self.norms))

    @property
    def rows(self) -> NDArray[np.int64]:
        """Each sample's row in the data, from 0, since `samples` and `attack_class` choose among them."""
        return self._run.rows.copy()

    @property
    def clean_accuracy(self) -> float:
        """The share of the samples that the model gets right with no attack.

        With `attack_class` it is still that of all classes, and `clean_recall` is that of the attacked one.
        """
        counts = self._run.clean_counts
        return counts.correct / counts.samples

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval of `clean_accuracy`."""
        counts = self._run.clean_counts
        return clopper_pearson(counts.correct, counts.samples)

    @property
    def attack_class(self) -> int | None:
        """The index of the one class that was attacked, or None if all were.

        The result holds only its samples, so `robust_accuracy` is its recall under attack.
        """
        chosen = self._run.manifest.data.attack_class
        return None if chosen is None else chosen.index

    @property
    def clean_recall(self) -> float | None:
        """With `attack_class`, the share of its samples that the model gets right with no attack."""
        return None if self.attack_class is None else float(self._run.correct.mean())

    @overload
    def robust_accuracy(self, norm: str, eps: float | str) -> float: ...
    @overload
    def robust_accuracy(self, norm: str, eps: Several, *, by_sample: Literal[True]) -> float: ...
    @overload
    def robust_accuracy(self, norm: str, eps: Several, *, by_sample: Literal[False] = ...) -> Floats: ...
    def robust_accuracy(self, norm: str, eps: ArrayLike, *, by_sample: bool | None = None) -> float | Floats:
        """The share of all samples that finished with a distance above `eps`.

        Several radii give an array, with an accuracy for each. With `by_sample=True` they are instead one
        for each sample, and give one accuracy. That is the default if they are as many as the samples, and
        neither rise nor fall throughout. A focused run warns at any other radius, and an attack at one
        radius refuses. So does a threat beyond its limit.
        """
        share = self._robust_counts(norm, eps, by_sample) / self._run.manifest.data.samples
        return share if np.ndim(share) else float(share)

    @overload
    def robust_interval(self, norm: str, eps: float | str) -> tuple[float, float]: ...
    @overload
    def robust_interval(
        self, norm: str, eps: Several, *, by_sample: Literal[True]
    ) -> tuple[float, float]: ...
    @overload
    def robust_interval(
        self, norm: str, eps: Several, *, by_sample: Literal[False] = ...
    ) -> tuple[Floats, Floats]: ...
    def robust_interval(self, norm: str, eps: ArrayLike, *, by_sample: bool | None = None) -> tuple[Any, Any]:
        """The 95% interval of `robust_accuracy`. It covers the choice of samples, not the attack."""
        return clopper_pearson(self._robust_counts(norm, eps, by_sample), self._run.manifest.data.samples)

    @overload
    def certified_accuracy(self, norm: str, eps: float | str) -> float: ...
    @overload
    def certified_accuracy(self, norm: str, eps: Several, *, by_sample: Literal[True]) -> float: ...
    @overload
    def certified_accuracy(self, norm: str, eps: Several, *, by_sample: Literal[False] = ...) -> Floats: ...
    def certified_accuracy(
        self, norm: str, eps: ArrayLike, *, by_sample: bool | None = None
    ) -> float | Floats:
        """The share of all samples that are proved robust at `eps`: a lower bound on the true accuracy.

        A sample counts if its certified radius is at least `eps`, and the attack left it robust there. One
        without a certificate does not, and none does if the attack contradicts any certificate. Radii are
        taken as by `robust_accuracy`. A proof holds at any radius, so a focus makes no difference.

        >>> import advfrontier as af
        >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
        >>> result = af.certify(lambda x: 2 * x, data, "linf").result
        >>> result.certified_accuracy("linf", [0.1, 0.3, 0.5])
        array([1. , 0.5, 0. ])

        Raises:
            InputError: `norm` is a threat beyond norms, which has no certificates.
        """
        if norm in self._run.threats:
            raise InputError(f"{norm} is no norm, and has no certificates. Use robust_accuracy.")
        band, (radii, by_sample) = Band.of_run(self._run, norm), self._radii_of(eps, by_sample)
        if by_sample:
            return float(band.certified(radii.ravel()).mean())
        shares = np.reshape([band.accuracy(radius) for radius in radii.flat], radii.shape)
        return shares if shares.ndim else float(shares)

    def union_accuracy(self, eps: Mapping[str, float | str]) -> float:
        """The share of the samples that are robust in every one of these norms, each at its own radius.

        That is the accuracy against an attacker who may choose the norm for each sample (Tramer and Boneh,
        2019, https://arxiv.org/abs/1904.13000), as in `union_accuracy({"linf": 8 / 255, "l2": 0.5})`.
        A focused run answers only at its focus.
        """
        return float(self._robust_to_all(eps).mean())

    def union_interval(self, eps: Mapping[str, float | str]) -> tuple[float, float]:
        """The 95% interval of `union_accuracy`."""
        return _interval(self._robust_to_all(eps))

    def curve(self, norm: str) -> RobustnessCurve:
        """The exact robustness curve, as in `radius, accuracy, low, high = result.curve("l2")`.

        Raises:
            InputError: The run was made for one radius, and so has no curve.
        """
        self._check_focus(norm, None)
        radii, counts = Curve.of_run(self._run, norm).steps()
        samples = self._run.manifest.data.samples
        return RobustnessCurve(radii, counts / samples, *clopper_pearson(counts, samples))

    def plot(self, *norms: str) -> "LayerChart | ConcatChart":
        """The curves as an Altair chart: a panel for each of these norms, or by default for all.

        Restyle it with Altair's `properties` and `configure_*`, and write it with `save("curves.png")`.
        Charts of one norm can be layered, as in `ours.plot("l2") + theirs.plot("l2")`.

        Raises:
            InputError: The run was made for one radius, and so has no curve.
        """
        from advfrontier.reporting.charts import overview

        for norm in (shown := norms or self._run.with_curves or self.norms):
            self._check_focus(norm, None)
        chart: LayerChart | ConcatChart = overview([self._run], shown, self._radii)
        return chart

    def save(self, path: str | os.PathLike[str]) -> None:
        """Copy the run to a new folder, which `load`, `report` and `evaluate(out=...)` then take.

        The folder appears whole or not at all. If it holds these results already, it is left as it is.

        Raises:
            InputError: Something else is there, or the run's own folder has changed since it was opened.
        """
        source, target = self._run.folder, path_of(path).resolve()
        files = [file.relative_to(source.path) for file in source.files()]
        with refusing(f"Cannot save to {target}", "Name a new folder in a place that you can write to."):
            if (
                files
                and all((target / file).exists() for file in files)
                and _holds(open_run(target), self._run)
            ):
                return
            if target.is_file() or any(target.glob("*")) or source.owns(target) or target == Path.cwd():
                raise InputError(f"{target} is in use, and is never overwritten. Name a new folder.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
                draft = Path(scratch) / target.name
                for file in files:
                    write_atomically(draft / file, (source.path / file).read_bytes())
                if not (draft / "manifest.json").exists() or not _holds(open_run(draft), self._run):
                    raise InputError(f"{source.path} has changed since it was opened. Load it again.")
                if target.exists():
                    target.rmdir()
                draft.rename(target)

    def _radii_of(self, eps: ArrayLike, by_sample: bool | None) -> tuple[Floats, bool]:
        """Shaped like `eps`, and whether they are one for each sample."""
        given, samples = np.asarray(eps, object), self._run.manifest.data.samples
        radii = np.array([parse_radius(one) for one in given.flat], float)
        if by_sample is None:
            is_grid = len(radii) == 1 or (np.diff(radii) > 0).any() != (np.diff(radii) < 0).any()
            by_sample = len(radii) == samples and not is_grid
        if by_sample and len(radii) != samples:
            raise InputError(f"Give an eps for each of the {samples} samples, or say by_sample=False.")
        return radii.reshape(given.shape), by_sample

    def _robust_counts(self, norm: str, eps: ArrayLike, by_sample: bool | None) -> Any:
        """Shaped like `eps`, or one count if that is by sample."""
        distances, (radii, by_sample) = self._run.robust_distances(norm), self._radii_of(eps, by_sample)
        if by_sample:
            if self._run.focus(norm) is not None:
                raise InputError(
                    f"Give an eps for each of the {len(distances)} samples of a run without a focus, or "
                    "say by_sample=False."
                )
            self._check_focus(norm, radii.max())
            return np.sum(distances > ON_THE_BALL * radii.ravel())
        for radius in radii.ravel().tolist():
            self._check_focus(norm, radius, may_warn=True)
        return np.reshape([np.sum(distances > ON_THE_BALL * radius) for radius in radii.flat], radii.shape)[
            ()
        ]

    def _robust_to_all(self, eps: Mapping[str, float | str]) -> NDArray[np.bool_]:
        if not isinstance(eps, Mapping) or not eps or any(map(np.ndim, eps.values())):
            raise InputError(f"Give a radius for each norm of the union, as in {{{self.norms[0]!r}: 0.5}}.")
        robust = []
        for norm, given in eps.items():
            self._check_focus(norm, radius := parse_radius(given))
            robust.append(self._run.robust_distances(norm) > ON_THE_BALL * radius)
        return np.asarray(np.all(robust, axis=0))

    def _check_focus(self, norm: str, radius: float | None, may_warn: bool = False) -> None:
        """A radius of None asks about all radii."""
        if threat := self._run.threats.get(norm):
            threat.check_radius(norm, radius)
        if (focus := self._run.focus(norm)) is None or radius in (0, focus):
            return
        if self._run.manifest.settings.fixed_radius:
            other = "any other" if radius is None else f"{radius:.6g}"
            raise InputError(
                f"This attack ran at eps {focus:.6g}, and says nothing of {other}. Use the race for the "
                "whole curve."
            )
        message = f"This run is focused on eps {focus:.6g}, and overstates robustness at any other."
        if not may_warn:
            raise InputError(f"{message} Evaluate without a focus for the whole curve.")
        warnings.warn(message, RuntimeWarning, stacklevel=4)


@dataclass(repr=False, kw_only=True)
class Check(Report):
    """What `check` returns: a table of how the model and the data were understood, and its main figures."""

    clean_accuracy: float
    """Of up to 512 samples, of all classes."""
    has_gradients: bool
    estimated_seconds: float
    """Roughly how long `evaluate` would take."""


@dataclass(repr=False, kw_only=True)
class Diagnosis(Report):
    """What `diagnose` returns: a table of checks for each norm."""

    result: Result
    """The evaluation that was checked."""


@dataclass(frozen=True)
class Certification:
    """What `certify` returns: lower bounds on the distances, where an attack gives upper bounds.

    The certified accuracy at a radius is `certification.result.certified_accuracy("linf", 8 / 255)`, of all
    the folder's samples. For smoothing it is `(certification.radii["l2"] >= 0.5).mean()`.
    """

    radii: dict[str, NDArray[np.float64]]
    """By norm, the radius that is proved safe for each sample. 0 where none is."""
    result: Result | None
    """The attack on the same samples, which bounds the truth from above. None for smoothing."""
    findings: Sequence[Finding] = ()
    """Any contradiction between a certificate and the attack."""
    samples: Sequence[int] = ()
    """Which of the folder's samples the radii are of: all, unless fewer were asked for."""


@dataclass(frozen=True)
class Export:
    """What `export` returns: the text that the command would print, and the warnings on the run."""

    text: str
    """The table, if it went to no file. For png and vnnlib, a summary of what was written."""
    findings: Sequence[Finding]
    """The table itself says nothing of the verdict, so read these before relying on it."""


def load(path: str | os.PathLike[str], *, eps: Radii = None) -> Result:
    """Open a run folder, finished or not. Needs neither the model nor torch.

    >>> import advfrontier as af
    >>> data = [[0.9, 0.1], [0.3, 0.7]], [0, 1]
    >>> result = af.evaluate(lambda x: x, data, "linf", budget=100)
    >>> af.load(result).robust_accuracy("linf", 0.3)
    0.5

    Args:
        path: What `evaluate` was given as `out`, or where a result was saved.
        eps: The radii at which the summary and the plot report robust accuracy.
    """
    run = Run(path._run.folder) if isinstance(path, Result) else open_run(path_of(path).absolute())
    return Result(run, parse_radii(eps, run.norms))


def _interval(hits: NDArray[np.bool_]) -> tuple[float, float]:
    return clopper_pearson(hits.sum(), len(hits))


def _holds(copy: Run, run: Run) -> bool:
    """Whether a copy has the run's results and verdict, and certificates no worse than the run's."""
    own = run.manifest
    if copy.manifest.differences(own.model, own.data, own.settings) or copy.manifest.effort != own.effort:
        return False
    return copy.verdict() == run.verdict() and all(
        np.array_equal(copy.column(norm, "status"), run.column(norm, "status"))
        and np.array_equal(copy.column(norm, "distance"), run.column(norm, "distance"), equal_nan=True)
        and not np.any(run.certified(norm) > np.nan_to_num(copy.certified(norm), nan=-1))
        and copy.indicators(norm).keys() >= run.indicators(norm).keys()
        for norm in run.norms
    )
