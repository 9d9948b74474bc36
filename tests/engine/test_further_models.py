"""The quick cases of `python -m benchmarks.trust further`."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("onnx2fx")
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.trust.further.judge import CASES, judge


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.quick])
@pytest.mark.challenged
def test_the_default_evaluation_is_trusted_and_tight(shared, name):
    judgement = judge(CASES[name])
    assert (judgement.verdict, judgement.tight) == ("trusted", True), judgement
