"""advfrontier check"""

from advfrontier.cli import options
from advfrontier.cli.options import DATA, MODEL, SEARCH, THREAT, taking
from advfrontier.cli.output import Format, Json, Style, conclude, searching
from advfrontier.config.problem import Options


@taking(MODEL, SEARCH, DATA, THREAT)
def check(
    model: options.Model,
    data: options.Data,
    norm: options.Norms = None,
    budget: options.Budget = None,
    samples: options.Samples = None,
    style: Format = Style.TABLE,
    as_json: Json = False,
    *,
    given: Options,
) -> None:
    """Show how a model and its data are understood, and how long a run would take."""
    from advfrontier.engine.evaluation import Request
    from advfrontier.tasks.check import inspect

    with searching():
        found = inspect(Request(model, data, norm or None, budget, samples=samples, options=given))
    conclude(Style.JSON if as_json else style, [found.table()], found.as_json(), found.findings)
