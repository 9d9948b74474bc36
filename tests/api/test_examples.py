import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "name", ["torch_model", "training_loop", "table_with_constraints", "gradient_boosting"]
)
def test_an_example_finds_its_model_accurate_and_less_than_wholly_robust(name, capsys):
    with torch.random.fork_rng([]):
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["result"]
    shares = [int(share) for share in re.findall(r"(\d+)%", capsys.readouterr().out)]
    assert result.clean_accuracy > 0.85 and 0 < shares[-1] < 100 * result.clean_accuracy
    assert set(result.statuses(result.norms[0])) <= {"misclassified", "broken"}
