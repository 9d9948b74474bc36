"""advfrontier demo"""

from pathlib import Path
from typing import Annotated

import typer

from advfrontier import progress
from advfrontier.allocator import keep_freed_memory
from advfrontier.cli.options import INCONCLUSIVE
from advfrontier.config.quantities import parse_radii
from advfrontier.reporting.table import printable
from advfrontier.runs.findings import inconclusive
from advfrontier.runs.folder import RunFolder
from advfrontier.runs.run import Run

_RADII = ("l0=2", "l1=1.5", "l2=0.5", "linf=0.1")
_TRAINING_RADII = {"plain": 0.0, "adversarially-trained": 0.12}


def demo(
    out: Annotated[Path, typer.Option(help="Where to put the runs and the chart.")] = Path("runs/demo"),
) -> None:
    """Train two small digit classifiers and evaluate them. Works offline."""
    keep_freed_memory()

    from advfrontier.engine.evaluation import Request, run_evaluation
    from advfrontier.reporting.charts import write_curves
    from advfrontier.reporting.progress import progress_display
    from advfrontier.reporting.terminal import print_summary
    from advfrontier.tasks.demo import digits, trained_network

    out = out.expanduser()
    RunFolder(out).existing_manifest()
    training, test = digits()
    runs = []
    for name, radius in _TRAINING_RADII.items():
        folder = RunFolder(out / name)
        with progress_display(visible=True):
            progress.say(f"Preparing the {name} network on scikit-learn's handwritten digits.")
            network = trained_network(training, radius, out / f"{name}.safetensors")
            run_evaluation(Request(network, test, name=name, reviewed=True), folder)
        runs.append(Run(folder))
        print_summary(runs[-1], parse_radii(_RADII, runs[-1].norms))
        print()
    print(f"Runs: {printable(', '.join(str(run.folder.path) for run in runs))}")
    print(f"Chart: {printable(str(write_curves(runs, out)))}")
    if any(inconclusive(run.findings()) for run in runs):
        raise typer.Exit(INCONCLUSIVE)
