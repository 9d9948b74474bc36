"""Running attacks into a benchmark folder: an ordinary run folder for each model, norm and attack."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from advfrontier.bench.choice import choose_attack
from advfrontier.bench.outside import AttackCrashError
from advfrontier.engine.evaluation import Request, check_request, run_evaluation
from advfrontier.engine.preparation import make_plan
from advfrontier.engine.search import Ensemble
from advfrontier.errors import InputError
from advfrontier.frontiers.bench_folder import BenchFolder, read_note, write_note
from advfrontier.models.loading import default_name
from advfrontier.quantities import parse_budget
from advfrontier.report.progress import Display
from advfrontier.runs.folder import RunFolder


def run_attacks(
    request: Request, attacks: Sequence[object] | Mapping[str, object], out: Path, display: Display
) -> None:
    """Each attack runs in each norm alone. One that has finished is not run again."""
    chosen = _by_name(attacks)
    asked, budget = make_plan(replace(request, budget=None)).settings.norms, parse_budget(request.budget)
    bench, model = BenchFolder(out), request.name or default_name(request.model)
    bench.check_cap(budget)
    work = []
    for name, attack in chosen.items():
        if not (norms := [norm for norm in asked if norm in attack.norms]):
            raise InputError(
                f"The attack {name} works in {', '.join(attack.norms)} only. Add one as a --norm."
            )
        for norm in norms:
            one = replace(request, norms=norm, attack=attack, name=model, extendable=False)
            folder = bench.run_of(model, norm, name)
            work.append((name, one, folder, _is_superseded(folder, make_plan(one).settings.ensemble_sha256)))

    if not work:
        raise InputError("There is no attack to run. Name at least one, such as race.")
    if earlier := bench.runs(model):
        _check_joins(request, earlier[0])

    for name, one, folder, superseded in work:
        display.say(f"{name} in {one.norms}")
        if superseded:
            shutil.rmtree(folder.path)
        try:
            run_evaluation(one, folder, display)
        except AttackCrashError as crash:
            display.say(f"{name} crashed: {crash}")
            write_note(folder, name, str(crash))
        else:
            write_note(folder, name, None)


def _by_name(attacks: Sequence[object] | Mapping[str, object]) -> dict[str, Ensemble]:
    if isinstance(attacks, Mapping):
        return {str(name): choose_attack(attack) for name, attack in attacks.items()}
    chosen: dict[str, Ensemble] = {}
    for given in dict.fromkeys([attacks] if isinstance(attacks, str) or callable(attacks) else attacks):
        attack = choose_attack(given)
        if chosen.setdefault(attack.name, attack) is not attack:
            raise InputError(f"Two attacks are called {attack.name}. Rename one.")
    return chosen


def _check_joins(request: Request, earlier: RunFolder) -> None:
    """One stray run would leave the whole folder unreadable."""
    old, new = earlier.manifest(), check_request(replace(request, budget=None))
    if differences := old.differences(new.model, new.data, old.settings):
        raise InputError(
            f"The benchmark has runs of {old.model.name} that differ in {'; '.join(differences)}. Restore "
            "what changed, or give this one another --name."
        )


def _is_superseded(folder: RunFolder, definition: str) -> bool:
    """The unfinished run of code that crashed must not block the code that replaces it."""
    earlier, note = folder.existing_manifest(), read_note(folder)
    if earlier is None or earlier.settings.ensemble_sha256 == definition:
        return False
    if note and not note.crash:
        raise InputError(
            f"The attack {note.attack} has changed since it was run. Give it another name, or delete "
            f"{folder.path}."
        )
    return True
