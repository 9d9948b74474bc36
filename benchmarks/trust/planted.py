"""The binarisation test, on the race and on attacks that are too weak."""

from pathlib import Path
from tempfile import TemporaryDirectory

from advfrontier.engine.preparation import Request
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import open_run
from advfrontier.tasks.diagnose import run_diagnosis
from benchmarks import zoo
from benchmarks.measuring import print_table

CASES = (("mnist-convsmall-standard", "l2"), ("cifar10-convsmall-pgd", "linf"))
ATTACKS = {"race": {}, "square, 100 queries": {"solver": "square", "budget": 100}}


def planted() -> None:
    def row(model: str, norm: str, attack: str) -> list[object]:
        with TemporaryDirectory() as scratch:
            request = Request(
                zoo.model_file(model), zoo.data_file(model), norm, samples=48, **ATTACKS[attack]
            )
            run_diagnosis(request, RunFolder(Path(scratch)))
            run = open_run(scratch)
            found = run.indicators(norm)
            test, chance = found["binarisation"], found["binarisation-by-chance"]
            failed = ", ".join(finding.check for finding in inconclusive(run.findings()))
            return [model, norm, attack, test.samples, f"{1 - test.value:.0%}", f"{chance.value:.0%}", failed]

    rows = (row(*case, attack) for case in CASES for attack in ATTACKS)
    print_table(["model", "norm", "attack", "planted", "found", "by noise", "failed checks"], rows)
