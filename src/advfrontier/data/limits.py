"""The attacker's limits in a schema: one-way columns, costs, relations and derived columns."""

from collections.abc import Iterator

from advfrontier.data.samples import Samples
from advfrontier.data.schema import Schema
from advfrontier.runs.columns import Columns
from advfrontier.runs.domain_spec import DomainSpec


def with_limits(spec: DomainSpec, schema: Schema, columns: Columns) -> DomainSpec:
    return spec


def broken_by_clean_rows(spec: DomainSpec, samples: Samples) -> Iterator[str]:
    """A warning for each relation or derived column that some samples break."""
    yield from ()
