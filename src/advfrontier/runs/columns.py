"""Which of a sample's features stand for each column of a table."""

from functools import cached_property
from itertools import accumulate

from advfrontier.config.documents import Strict


class Columns(Strict):
    """A table's columns. Each is one feature, or one for each of its categories."""

    names: tuple[str, ...]
    categories: dict[str, tuple[str, ...]] = {}  # noqa: RUF012

    @cached_property
    def features(self) -> list[str]:
        return [feature for name in self.names for feature in self._features_of(name)]

    @cached_property
    def feature_places(self) -> dict[str, int]:
        return {feature: place for place, feature in enumerate(self.features)}

    @cached_property
    def _starts(self) -> dict[str, int]:
        widths = (len(self._features_of(name)) for name in self.names)
        return dict(zip(self.names, accumulate(widths, initial=0), strict=False))

    def positions(self, name: str) -> list[int]:
        return [self._starts[name] + k for k in range(len(self._features_of(name)))]

    def _features_of(self, name: str) -> list[str]:
        return [f"{name}_{category}" for category in self.categories.get(name, ())] or [name]
