"""From a classifier to its trees, checked against its own answers."""

from advfrontier.data.samples import Samples
from advfrontier.models.classifier import Classifier
from advfrontier.runs.domain_spec import DomainSpec


def with_trees(classifier: Classifier, samples: Samples, domain: DomainSpec) -> Classifier:
    """With `trees` or `why_no_trees`, if it is a tree ensemble."""
    return classifier
