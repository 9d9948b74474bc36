"""`advfrontier list`, and that all it names exists."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from advfrontier.config.audit import audit_schema
from advfrontier.config.strategies import NAMES
from advfrontier.engine.ensembles.catalogue import choose_ensemble
from advfrontier.reporting.catalogue import CATALOGUE, How
from advfrontier.risks.catalogue import risk_named
from advfrontier.tasks.train.methods import METHODS

ITEMS = [item for items in CATALOGUE.values() for item in items]
PAGE = Path(__file__).parents[2] / "docs" / "catalogue.md"


@pytest.mark.parametrize("use", sorted({item.use for item in ITEMS if item.how is How.NATIVE}))
def test_a_native_name_exists(use):
    match use.split():
        case ["evaluate", "--solver" | "--ensemble", name, *norm]:
            assert choose_ensemble(None, name, norm[1:])
            assert not name.startswith("strategy") or NAMES[int(name.partition("-")[2])] == "JSMA"
        case ["train", "--method", name]:
            assert name in METHODS
        case ["audit", "key", key]:
            section, name = key.split(".")
            assert name in audit_schema().model_fields[section].annotation.model_fields
        case ["risk", name]:
            assert risk_named(name)
        case ["risk", name, flag, *values]:
            schema, key = risk_named(name).settings, flag.removeprefix("--").replace("-", "_")
            required = {field: "a" for field, about in schema.model_fields.items() if about.is_required()}
            assert getattr(schema(**required, **{key: values or True}), key) in (tuple(values), True)
        case _:
            pytest.fail(f"{use} cannot be checked")


def test_what_is_absent_has_a_reason_and_no_command():
    assert all(item.note and not item.use if item.how is How.ABSENT else item.use for item in ITEMS)
    assert len({item.name for item in ITEMS}) == len(ITEMS)


def test_the_page_is_current(command):
    tables = command("list", "--format", "markdown")[1]
    assert PAGE.read_text().endswith(tables), "end the page with `advfrontier list --format markdown`"


def test_filters(command):
    entries = json.loads(command("list", "GRAPHITE", "--how", "art", "--json")[1])["entries"]
    assert [entry["use"] for entry in entries] == [
        f"risk art graphite-{shade}-box" for shade in ("black", "white")
    ]
    assert len(command("list", "--format", "csv")[1].splitlines()) == 1 + len(ITEMS)
    code, _, error = command("list", "graphite", "--how", "native")
    assert code == 2 and "No such entry" in error


def test_listing_needs_neither_torch_nor_art():
    words = [sys.executable, "-X", "importtime", "-m", "advfrontier", "list"]
    ended = subprocess.run(words, capture_output=True, text=True, check=True)
    names = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "NewtonFool" in ended.stdout and "typer" in names and not names & {"torch", "art"}
