"""What may be done to a text. Each word takes one edit at most, so edits and edited words are one count."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_NEGATIONS = frozenset(
    "no not nor never neither none nothing nobody nowhere cannot without hardly barely scarcely".split()  # noqa: SIM905
)
SHORTEST, _LONGEST = 4, 30
_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_KEYS = {key: (row, column + row / 2) for row, keys in enumerate(_ROWS) for column, key in enumerate(keys)}
_BESIDE = {
    key: [other for other, there in _KEYS.items() if 0 < math.dist(here, there) < 1.2]
    for key, here in _KEYS.items()
}
_LETTERS_IN_PUNCTUATION = re.compile(r"[^\w'\u2019]*+(?:['\u2019](?=\w{4}))?([^\W\d_]++)[\W_]*+")


class Edit(NamedTuple):
    word: int
    """Its place among the text's words, from 0."""
    replacement: str


Edits = frozenset[Edit]


def typos(word: str) -> Iterator[str]:
    """One slip inside a word, which keeps its first and last letter (Pruthi et al. 2019)."""
    if not SHORTEST <= len(word) <= _LONGEST:
        return
    for place in range(1, len(word) - 1):
        before, letter, after = word[:place], word[place], word[place + 1 :]
        near = [key.upper() if letter.isupper() else key for key in _BESIDE.get(letter.lower(), ())]
        for slip in ("", 2 * letter, *near, *(letter + key for key in near)):
            yield before + slip + after
        if len(after) > 1:
            yield before + after[0] + letter + after[1:]


@dataclass(frozen=True)
class Rules:
    allows_typos: bool = True
    substitutes: Callable[[str], Iterable[str]] = lambda word: ()
    """For a word in lower case."""
    kept: frozenset[str] = frozenset()

    def replacements(self, word: str) -> list[str]:
        if word.lower() in _NEGATIONS | self.kept:
            return []
        found = [_cased_like(word, other) for other in self.substitutes(word.lower())]
        found += typos(word) if self.allows_typos else ()
        return [new for new in dict.fromkeys(found) if new != word and new.lower() not in _NEGATIONS]


def _cased_like(model: str, word: str) -> str:
    return word.upper() if model.isupper() and len(model) > 1 else word.title() if model.istitle() else word


class Text:
    """A word is whatever stands between spaces and has a letter or a digit. Only plain ones are edited."""

    def __init__(self, original: str, rules: Rules) -> None:
        self.original, self._rules = original, rules
        words = [found for found in re.finditer(r"\S+", original) if any(map(str.isalnum, found[0]))]
        self.words = len(words)
        letters = (_LETTERS_IN_PUNCTUATION.fullmatch(original, *word.span()) for word in words)
        self._spans = {place: found.span(1) for place, found in enumerate(letters) if found}

    @cached_property
    def options(self) -> dict[int, list[Edit]]:
        """For each word that has any."""
        found = {place: self._rules.replacements(self.word(place)) for place in self._spans}
        return {place: [Edit(place, new) for new in news] for place, news in found.items() if news}

    def word(self, place: int) -> str:
        return self.original[slice(*self._spans[place])]

    def with_edits(self, edits: Edits) -> str:
        text = self.original
        for place, replacement in sorted(edits, reverse=True):
            start, end = self._spans[place]
            text = text[:start] + replacement + text[end:]
        return text

    def span(self, place: int, edits: Edits) -> tuple[int, int]:
        """Where a word that is not among the edits stands after them."""
        shift = sum(len(new) - len(self.word(other)) for other, new in edits if other < place)
        return self._spans[place][0] + shift, self._spans[place][1] + shift
