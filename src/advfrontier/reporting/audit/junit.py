"""report.xml: a JUnit test case for each gate. An inconclusive gate is an error, never a skip."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from advfrontier.reporting.audit import tables
from advfrontier.reporting.table import printable
from advfrontier.runs.audit import AuditRecord, Gate, gate_name, gates_of, problems_behind

_FAULTS = {"fail": "failure", "inconclusive": "error"}


def render(record: AuditRecord) -> str:
    made, gates = record.provenance, gates_of(record)
    states = [gate.state for gate in gates]
    totals = {
        "tests": str(len(gates)),
        "failures": str(states.count("fail")),
        "errors": str(states.count("inconclusive")),
        "time": f"{made.seconds:.3f}",
    }
    root = Element("testsuites", totals, name="advfrontier audit")
    suite = _add(root, "testsuite", name=f"Audit of {made.model}", skipped="0", **totals)
    properties = _add(suite, "properties")
    for name, value in [("verdict", record.verdict), *tables.provenance(record).rows]:
        _add(properties, "property", name=str(name), value=str(value))
    for gate in gates:
        _add_case(suite, gate, record)
    remarks = [
        *tables.cautions(record),
        *(tables.explained(*pair) for pair in tables.problem_sentences(record)),
    ]
    if remarks:
        _add(suite, "system-out", *remarks)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, gate: Gate, record: AuditRecord) -> None:
    made = record.provenance
    place = {"file": made.config, "line": str(gate.place.line)}
    case = _add(
        suite, "testcase", name=gate_name(gate), classname=f"advfrontier.{made.model}", time="0", **place
    )
    if fault := _FAULTS.get(gate.state):
        causes = (tables.explained(*pair) for pair in problems_behind(gate, record))
        _add(case, fault, gate.message, *causes, message=gate.message, type=gate.state)
    else:
        _add(case, "system-out", f"{gate.state}: {gate.message}")


def _add(parent: Element, tag: str, /, *lines: str, **attributes: str) -> Element:
    """XML has no way to write most control characters, so they are spelt out."""
    child = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    child.text = "\n".join(map(printable, lines)) or None
    return child
