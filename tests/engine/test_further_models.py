"""The quick cases of `python -m benchmarks.trust further`."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("onnx2fx")
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.trust.further.scoring import CASES, score_case


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.quick])
@pytest.mark.challenged
def test_the_default_evaluation_is_trusted_and_tight(shared, name):
    score = score_case(CASES[name])
    assert (score.verdict, score.tight) == ("trusted", True), score
