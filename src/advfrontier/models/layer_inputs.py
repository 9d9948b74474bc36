"""Reading off what a model hands to its first and its last layer."""

from functools import partial

from advfrontier.models.classifier import Classifier
from advfrontier.models.graph.cuts import layer_input
from advfrontier.models.graph.program import Program
from advfrontier.models.model import Forward
from advfrontier.models.reading import Logits


def first_layer_input(classifier: Classifier) -> Forward:
    return _reading_off(classifier, last=False)


def last_layer_input(classifier: Classifier) -> Forward:
    return _reading_off(classifier, last=True)


def _reading_off(classifier: Classifier, last: bool) -> Forward:
    """With no column if no such layer can be seen."""
    if classifier.capture is None:
        return lambda batch: Logits(batch.flatten(1)[:, :0].float())
    program = Program(classifier.capture, partial(layer_input, last=last), keeps_values=False)
    return lambda batch: Logits(program(batch).flatten(1).float())
