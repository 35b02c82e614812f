"""Compares two printed graphs in O(n log n) time. `difflib` alone takes quadratic time or more."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence


def changed_lines(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    """The lines of a unified diff, with two lines of context and no header."""
    for hunk in _Matcher(before, after).get_grouped_opcodes(2):
        (_, old, _, new, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        yield f"@@ -{old + 1},{old_end - old} +{new + 1},{new_end - new} @@"
        for tag, old, old_end, new, new_end in hunk:
            yield from (f"{' ' if tag == 'equal' else '-'}{line}" for line in before[old:old_end])
            yield from (f"+{line}" for line in after[new:new_end] if tag != "equal")


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, before: Sequence[str], after: Sequence[str]) -> None:
        super().__init__()
        self._blocks: list[list[int]] = []  # a start in each text, and a length
        for old, new in _common_lines(before, after):
            if self._blocks and (last := self._blocks[-1])[:2] == [old - last[2], new - last[2]]:
                last[2] += 1
            else:
                self._blocks.append([old, new, 1])
        self._blocks.append([len(before), len(after), 0])

    def get_matching_blocks(self) -> list[difflib.Match]:
        return [difflib.Match(*block) for block in self._blocks]


def _common_lines(before: Sequence[str], after: Sequence[str]) -> list[tuple[int, int]]:
    """The places in both texts of the most lines that keep their order.

    A line names its node, and so is unique. That makes this a longest increasing subsequence.
    """
    places = {line: place for place, line in enumerate(_numbered(before))}
    ends: list[tuple[int, int]] = []  # the last pair of the best subsequence of each length
    previous: dict[tuple[int, int], tuple[int, int] | None] = {}
    for new, line in enumerate(_numbered(after)):
        if line in places:
            length = bisect.bisect(ends, pair := (places[line], new))
            previous[pair] = ends[length - 1] if length else None
            ends[length : length + 1] = [pair]
    pairs, last = [], ends[-1] if ends else None
    while last:
        pairs.append(last)
        last = previous[last]
    return pairs[::-1]


def _numbered(lines: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Tells equal lines apart."""
    seen: Counter[str] = Counter()
    for line in lines:
        seen[line] += 1
        yield line, seen[line]
