"""The one interface of every risk."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from advfrontier import progress
from advfrontier.config.problem import Options
from advfrontier.config.risk import RiskSettings
from advfrontier.errors import InputError, ModelError, ServerError, TimeUpError, describe
from advfrontier.runs.findings import Finding
from advfrontier.runs.outputs import Outputs
from advfrontier.runs.risks import RiskResult
from advfrontier.watchdog import enforced


@dataclass(frozen=True)
class Conditions:
    """What a risk is given besides its settings."""

    folder: Path
    """For the files that a risk saves. It exists."""
    seed: int = 0
    options: Options = field(default_factory=Options)
    """How models and data are read."""
    deadline: float = progress.NO_DEADLINE
    """The moment on `time.monotonic()` at which the time limit passes."""

    @property
    def display(self) -> ModuleType:
        """For telling progress: `say(message)`, `begin(total)`, `part(label, size)` and `advance(amount)`."""
        return progress

    def check_time(self) -> None:
        """Call it often. Once the time limit has passed, it ends the risk as inconclusive."""
        progress.Deadline(self.deadline).check()


@dataclass(frozen=True)
class Risk:
    """A test that becomes a command, an entry of an audit, and a part of each report.

    >>> from advfrontier.risks import Measure, share
    >>> class Refusals(RiskSettings):
    ...     measures = ("rate",)
    >>> def measure(settings, conditions):
    ...     return RiskResult(measures=[Measure(name="rate", description="failures", estimate=share(1, 4))])
    >>> risk = Risk("How often my test fails.", Refusals, measure)
    >>> risk.run(Refusals(), Conditions(Path())).measures[0].estimate.value
    0.25
    """

    summary: str
    settings: type[RiskSettings]
    measure: Callable[[Any, Conditions], RiskResult] | str
    """Takes the settings. As text, with a colon between module and function, it is imported when run."""
    topics: tuple[str, ...] | Callable[[Any], Iterable[str]] = ()
    """Those that it sets out to test, or a function of the settings. A crash leaves them inconclusive."""
    saves: tuple[str, ...] = ()
    """Patterns for the files that it may write in its folder."""

    def claim(self, folder: Path, settings: RiskSettings) -> None:
        """Refuse a folder in which it would replace the user's files, or its own input."""
        outputs = Outputs(folder, "risk")
        outputs.check(*(names := outputs.matching(self.saves)))
        given = {os.path.realpath(os.path.expanduser(one)) for _, one in settings if isinstance(one, str)}  # noqa: PTH111
        for name in names:
            if given & {os.path.realpath(folder / part) for part in (Path(name), *Path(name).parents[:-1])}:
                raise InputError(f"{folder / name} is an input, and would be replaced. Use another --out.")

    def run(self, settings: RiskSettings, conditions: Conditions) -> RiskResult:
        """Bad input raises `InputError`. Any other failure is a problem, and never a good result."""
        measure = pkgutil.resolve_name(self.measure) if isinstance(self.measure, str) else self.measure
        try:
            conditions.check_time()
            with enforced(progress.Deadline(conditions.deadline)):
                result = RiskResult.model_validate(measure(settings, conditions))
        except InputError:
            raise
        except ServerError as error:
            return self.stopped(settings, "crash", str(error), "Mend the cause, and run it again.")
        except TimeUpError:
            return self.stopped(
                settings, "timeout", "The time limit passed before the work was done.", "Raise it."
            )
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, ModelError) else f"The test raised {describe(error)}."
            return self.stopped(settings, "crash", cause, "Mend the cause, and run it again.")
        problems = (*(result.problems or _unmeasured(settings, result)), *_idle_limits(settings, result))
        fell_short = any(one.check in ("crash", "timeout", "unfinished", "error") for one in problems)
        topics = result.topics or (self._planned(settings) if fell_short else ())
        return result.model_copy(update={"problems": problems, "topics": topics})

    def stopped(self, settings: RiskSettings, check: str, message: str, next_step: str) -> RiskResult:
        """The result of a test that this problem ended."""
        problem = Finding(check=check, message=message, next_step=next_step)
        return RiskResult(problems=(problem,), topics=self._planned(settings))

    def _planned(self, settings: RiskSettings) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, self.topics(settings) if callable(self.topics) else self.topics)))


def _unmeasured(settings: RiskSettings, result: RiskResult) -> Iterator[Finding]:
    wanted = {settings.measures[0], *settings.max, *settings.min}
    if missing := wanted - {one.name for one in result.measures}:
        message = f"{min(missing)} was not measured."
        yield Finding(check="unfinished", message=message, next_step="Check the settings for it.")


def _idle_limits(settings: RiskSettings, result: RiskResult) -> Iterator[Finding]:
    """Without declared ranges, only the result tells which measures are shares."""
    for name in (one.name for one in result.measures if one.is_share and one.name not in settings.ranges):
        if settings.max.get(name, 0) >= 1 or settings.min.get(name, 1) <= 0:
            message = f"{name} is a share, so its limit cannot fail."
            yield Finding(
                check="limit", message=message, next_step="Give one between 0 and 1, as 0.05 or 5%."
            )
