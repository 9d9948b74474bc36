"""How a run is cut up, and which form of the model it searches on.

Nothing here looks at the budget, so that a run that is extended is laid out like one that was not.
"""

import math
import os
from copy import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

from advfrontier.errors import ModelError
from advfrontier.models.checks import Trial
from advfrontier.models.classifier import Classifier
from advfrontier.models.cuda_graphs import CudaRecorder
from advfrontier.models.fast_copy import FastCopy, compiled, tune
from advfrontier.models.mixed_precision import check_repeats, mixed_precision_for
from advfrontier.models.replay import Recorder, Replay
from advfrontier.runs.manifest import Layout

_SOLVER_VECTORS = 12
_CPU_WORKING_BYTES = 32 << 20
_ACCELERATOR_WORKING_BYTES = 2 << 30
_MOST_REPLAYED_BYTES = 512 << 20
"""A larger batch should keep a GPU busy without help, and padding it would only cost time and memory."""
_NOMINAL_BUDGET = 1000
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 1e14, "cuda": 2e15}
"""Each is about a quarter of an hour on two cores, or some minutes on a GPU; compiling takes about one."""


def lay_out(
    classifier: Classifier, trial: Trial, searches: int, earlier: Layout | None, mixed_precision: bool = False
) -> Layout:
    """Choose a layout for so many (sample, norm) pairs, or repeat one. Sets the classifier up for it."""
    classifier.mixed_precision = None
    fast = FastCopy(classifier.searched, "original", 0)
    if classifier.has_gradients:
        fast = tune(classifier, trial)
        classifier.fast_eager = fast.forward
    if earlier is None:
        layout = _choose(classifier, trial, fast, searches, mixed_precision)
    else:
        layout = _repeat(classifier, trial, fast, earlier)
    classifier.mixed_precision = layout.mixed_precision
    classifier.replay = _replay_for(classifier, trial, fast.row_bytes)
    return layout


def _repeat(classifier: Classifier, trial: Trial, fast: FastCopy, earlier: Layout) -> Layout:
    if earlier.fast_copy == "compiled":
        fast = compiled(classifier, trial, fast, rows=None)
    classifier.fast = fast.forward
    if earlier.mixed_precision is not None:
        check_repeats(classifier, trial, earlier.mixed_precision)
    return earlier.model_copy(update={"fast_copy": fast.kind})


def _choose(classifier: Classifier, trial: Trial, fast: FastCopy, searches: int, mixed: bool) -> Layout:
    features = math.prod(classifier.shape)
    # Activations outside torch cannot be seen, and are taken to be those of a usual network.
    unseen = 64 * features * (len(classifier.shape) > 2)
    row_bytes = (fast.row_bytes or unseen) + 4 * _SOLVER_VECTORS * features
    if classifier.model.device.type == "cpu":
        batch_rows = _power_of_two(_CPU_WORKING_BYTES / row_bytes, 8, 512)
        shard_samples = _power_of_two(min(2 * batch_rows, 2**19 / features), 16, 256)
    else:
        batch_rows = _power_of_two(_ACCELERATOR_WORKING_BYTES / row_bytes, 8, 4096)
        shard_samples = min(batch_rows, 1024)
    if _repays_compiling(classifier, trial, searches, fast.row_bytes):
        fast = compiled(classifier, trial, fast, batch_rows)
    classifier.fast = fast.forward
    return Layout(
        shard_samples=shard_samples,
        batch_rows=batch_rows,
        fast_copy=fast.kind,
        mixed_precision=mixed_precision_for(classifier, trial) if mixed else None,
    )


def _replay_for(classifier: Classifier, trial: Trial, row_bytes: int) -> Replay | None:
    """A recording would freeze a random model's draws from NumPy and Python."""
    is_wanted = os.environ.get("ADVFRONTIER_GRAPH_REPLAY") != "0"
    if not is_wanted or not classifier.has_gradients or classifier.is_random:
        return None
    if (recorder := _recorder_on(classifier.model.device)) is None:
        return None
    # The copy keeps alive the weights that the recordings read, and takes the count of their passes.
    private = copy(classifier)
    private.replay = None
    most_rows = _MOST_REPLAYED_BYTES // max(row_bytes, 64 * trial.points.shape[1])
    return Replay(private.eager_pass, recorder, trial.points, most_rows)


def _recorder_on(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def for_survivors(layout: Layout) -> Layout:
    """At one radius most samples drop out at once, and what is left of a shard should still fill a batch."""
    return layout.model_copy(update={"shard_samples": 2 * layout.shard_samples})


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(max(1 << max(round(math.log2(near)), 0), least), most)


def _repays_compiling(classifier: Classifier, trial: Trial, searches: int, row_bytes: int) -> bool:
    needed = _FLOPS_THAT_REPAY_COMPILING.get(classifier.model.device.type, math.inf) / (
        searches * _NOMINAL_BUDGET
    )
    if 2000 * row_bytes < needed:  # no usual layer does more for each byte, and counting is slow to start
        return False
    counter = FlopCounterMode(display=False)
    try:
        with counter, torch.no_grad():
            classifier.logits(trial.points[:1], classifier.model.forward)
    except ModelError:
        return False
    return counter.get_total_flops() >= needed
