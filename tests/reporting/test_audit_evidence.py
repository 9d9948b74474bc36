"""Evidence says "tested" only of what was measured."""

import re

import audit_records as made
import pytest
from audit_records import CRASH, FRAMEWORKS, MASKED, changed, gate, stage
from hypothesis import given
from hypothesis import strategies as st

from advfrontier.reporting.audit.evidence import evidence_for

EVASION = {
    "Art. 15(1)",
    "Art. 15(5)",
    "MEASURE 2.7",
    "NISTAML.022",
    "AML.T0015",
    "5.2.5-1",
    "6.1.2",
    "Layer 1",
}
BLACK_BOX = {"NISTAML.025", "AML.T0043.001"}
WITHOUT_ATTACKS = {"MEASURE 2.1", "MEASURE 2.3", "5.2.4-1.2"}


def having(state, record):
    return {item.identifier for item in evidence_for(record, FRAMEWORKS) if item.state == state}


def item(identifier, record):
    return next(one for one in evidence_for(record, FRAMEWORKS) if one.identifier == identifier)


def with_stages(record, *stages):
    return changed(record, threats=tuple(changed(threat, stages=stages) for threat in record.threats))


def test_a_pass_is_evidence_for_evasion_and_for_nothing_it_did_not_try():
    record = made.passing()
    assert having("tested", record) == EVASION | BLACK_BOX | WITHOUT_ATTACKS | {
        *("Art. 9(8)", "Art. 15(3)", "MEASURE 1.1", "MEASURE 2.5", "MEASURE 2.6", "MEASURE 2.13"),
        *("MANAGE 1.1", "MANAGE 1.4", "AML.T0043", "AML.T0043.000", "AML.M0008", "5.1.2-2", "5.2.5-2"),
        *("24029-3", "A.6.2.4"),
    }
    assert not having("failed", record) | having("inconclusive", record)
    assert item("MEASURE 2.7", record).evidence == (
        "Union accuracy 50.0% [43.0%, 57.0%] under linf at 2/255, l2 at 0.25. Gate union-accuracy: pass. "
        "Not measured: data poisoning."
    )


def test_poisoning_privacy_and_language_models_are_not_covered_by_the_fullest_audit():
    items = made.everything().evidence
    absent = re.compile(
        "poison|backdoor|privacy|infer|inver|extract|confidential|prompt|physical", re.IGNORECASE
    )
    gaps = [one for one in items if absent.search(one.title) or one.framework in ("owasp", "nist-ai-600-1")]
    assert len(gaps) > 60 and {one.state for one in gaps} == {"not covered"}
    assert [one.state for one in items if one.identifier == "Art. 15(5)"] == ["failed", *["not covered"] * 4]
    assert not any(re.search("complian|conform", one.evidence, re.IGNORECASE) for one in items)


def test_identifiers_are_the_issuers_and_frameworks_come_as_asked():
    def identifiers(*frameworks):
        return [one.identifier for one in evidence_for(made.passing(), frameworks)]

    assert {one.framework for one in made.everything().evidence} == set(FRAMEWORKS)
    ten = range(1, 11)
    assert identifiers("owasp") == [f"LLM{k:02}:2025" for k in ten] + [f"ASI{k:02}" for k in ten]
    numbers = [*range(11, 16), 18, *range(21, 28), *range(31, 40), 51]
    assert identifiers("nist-ai-100-2") == [f"NISTAML.{k:03}" for k in numbers]
    layers, risks = [f"Layer {k}" for k in range(1, 8)], [f"2.{k}" for k in range(1, 13)]
    assert identifiers("maestro", "nist-ai-600-1", "maestro") == layers + risks
    assert identifiers() == []


@pytest.mark.parametrize(
    "problem", [MASKED, *(changed(CRASH, check=c) for c in ("crash", "timeout", "unfinished"))]
)
def test_a_threat_with_a_problem_is_never_tested_even_if_the_gates_miss_it(problem):
    record = made.troubled(problem)
    for one in (record, changed(record, gates=made.passing().gates, verdict="pass")):
        assert having("tested", one) == WITHOUT_ATTACKS
        assert having("inconclusive", one) >= EVASION | BLACK_BOX
    assert ("l2 did not finish" in item("AML.T0015", record).evidence) == (problem != MASKED)


def test_the_fast_tier_and_an_empty_plan_show_nothing():
    record = made.passing()
    fast = changed(record, provenance=changed(record.provenance, tier="fast"))
    unexplained = changed(record, gates=(gate("complete", "inconclusive"),))
    assert having("tested", made.troubled(changed(CRASH, check="tier"))) == WITHOUT_ATTACKS
    assert having("tested", fast) == having("tested", unexplained) == WITHOUT_ATTACKS
    assert having("tested", made.empty()) == {"MEASURE 2.1", "5.2.4-1.2"}
    assert having("not covered", made.empty()) >= EVASION


def test_black_box_items_need_a_search_by_queries_that_tried_samples():
    for stages in ([stage("gradients", 160, 40)], [stage("queries", 0, 0)], [stage("transfer", 9, 1)]):
        assert having("not covered", with_stages(made.passing(), *stages)) >= BLACK_BOX
    only_queries = with_stages(made.passing(), stage("queries", 160, 40))
    assert having("tested", only_queries) >= BLACK_BOX
    assert having("not covered", only_queries) >= {"AML.T0043.000", "AML.T0043.002"}
    assert item("AML.T0043.002", with_stages(made.passing(), stage("transfer", 9, 1))).state == "tested"


def test_a_failed_gate_is_laid_on_the_searches_that_broke_samples():
    record = made.failing()
    assert having("failed", record) >= EVASION | {"AML.T0043.000", "MANAGE 1.1", "Art. 9(8)"}
    assert having("inconclusive", record) == BLACK_BOX
    assert having("failed", with_stages(record, stage("queries", 160, 50))) >= BLACK_BOX
    assert item("MEASURE 2.3", record).state == "tested"
    assert item("MEASURE 2.3", changed(record, gates=(gate("clean-accuracy", "fail"),))).state == "failed"


def test_thresholds_are_evidence_only_if_some_were_set():
    record = changed(made.passing(), gates=(gate("complete"),))
    assert item("Art. 9(8)", record).state == "not covered"
    assert "No threshold applies." in item("NISTAML.022", record).evidence


@pytest.mark.parametrize(
    ("name", "robust", "state"),
    [("spatial", 0.6, "failed"), ("hue", 0.75, "tested"), ("patch", 0.6, "not covered")],
)
def test_spatial_and_colour_changes_fail_only_by_their_own_figures(name, robust, state):
    record = made.failing()
    threats = (*record.threats, made.threat(name, "some", 1, robust))
    assert item("Art. 15(4)", changed(record, threats=threats)).state == state


def test_drift_defences_and_certificates_join_when_they_were_measured():
    record = made.passing()
    assert having("failed", changed(record, drift=made.drift())) >= {"MEASURE 3.1", "5.4.1-2", "Layer 5"}
    new_data = changed(record, drift=made.drift("pass", "new data"))
    assert (item("5.4.2-4", new_data).state, item("5.4.1-2", new_data).state) == ("tested", "not covered")

    verdicts = {"jpeg": "fragile", "detector": "helps"}
    defended = changed(record, defences=tuple(made.defence(*pair) for pair in verdicts.items()))
    states = [item(name, defended).state for name in ("MANAGE 1.3", "AML.M0010", "AML.M0015", "AML.M0002")]
    assert states == ["tested", "failed", "tested", "not covered"]
    unsettled = changed(record, defences=(made.defence("cutoff", "inconclusive"),))
    assert having("inconclusive", unsettled) == {"MANAGE 1.3", "6.1.3", "AML.M0002"}
    assert item("24029-2", made.everything()).state == "tested"


STATES = st.sampled_from(["pass", "warn", "fail", "inconclusive"])
RULES = st.sampled_from(["union-accuracy", "threat-accuracy", "success-rate", "drift", "masking", "complete"])


@given(st.lists(st.builds(gate, RULES, STATES, st.sampled_from([None, "l2", "spatial"])), max_size=5))
def test_a_crash_never_makes_an_item_tested_nor_leaves_its_threat_tested(gates):
    sound = made.passing()
    threats = (*sound.threats, made.threat("spatial", "30 degrees", 1, 0.5))
    sound = changed(sound, threats=threats, gates=tuple(gates), drift=made.drift("pass"))
    crashed = changed(sound, threats=(*threats[:2], changed(threats[2], problems=(CRASH,))))
    tested = [one for one in evidence_for(crashed, FRAMEWORKS) if one.state == "tested"]
    assert not any("spatial at" in one.evidence or "Union" in one.evidence for one in tested)
    assert {one.identifier for one in tested} <= WITHOUT_ATTACKS | {"MEASURE 2.13"}
