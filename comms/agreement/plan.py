"""What a graph intends to communicate: the `plan` argument of `comms::check`."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple
from urllib.parse import unquote

FORMAT = 1
DROPPED = "dropped"
ABANDONED = "abandoned"  # Its `numel` is the first position that was skipped.
BLOCK = "block"  # It names the first sharded weight of the graph that follows.
GAPS = (DROPPED, ABANDONED, BLOCK)
BETWEEN_TWO = ("send", "recv")  # the kinds of message

# A stream of entries hashes as a polynomial. So the hash does not depend on where graph breaks
# cut the stream.
MODULUS = 2**61 - 1
BASE = 0x1F3D5B79A2C4E687


def digest(*parts: object) -> int:
    hashed = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(hashed) % MODULUS


@dataclass(frozen=True)
class Entry:
    """One collective of a plan, or one of the `GAPS`, which take a place but carry nothing."""

    kind: str
    group: str = ""
    op: str = ""  # the reduction, or words that give a root or a permute's targets
    dtype: str = ""
    numel: int | None = 0  # of all inputs; of one row for an all-to-all; None if symbolic
    parts: tuple[int, ...] = ()  # of each input, in a bucket
    codec: str = ""
    widths: tuple[int, ...] = ()  # of each input as a matrix, where the codec depends on that
    min_numel: int = 0  # smaller messages skip the codec
    route: str = ""
    # The original collectives that this stands for, counted from the first that no earlier entry
    # stands for. (0,) is an untouched collective, and () one that a pass added.
    origins: tuple[int, ...] = (0,)
    names: tuple[str, ...] = ()  # of parameters
    added_after: int = 0  # 1 if a pass added a collective right behind this one
    notes: tuple[str, ...] = ()  # which piece it is, or the views that it was merged across
    # The rest may differ between ranks.
    splits: tuple[int, ...] = field(default=(), compare=False)  # received, then sent
    slots: tuple[int, ...] = field(default=(), compare=False)  # as in `Spec`, and so is `direct`
    direct: int = field(default=0, compare=False)
    source: str = field(default="", compare=False)
    changed_by: tuple[str, ...] = field(default=(), compare=False)

    @functools.cached_property
    def tag(self) -> int:
        """A digest of all that ranks must agree on, except the size and the codec."""
        what = (self.kind, self.group, self.op, self.dtype, self.parts, self.route)
        return digest(*what, self.origins, self.names, self.added_after, *self.notes)

    @functools.cached_property
    def _coded_tag(self) -> int:
        least = self.min_numel if self.kind == "all_to_all" else 0
        return digest(self.tag, self.codec, least, *self.widths)

    def _codes(self, numel: int) -> bool:
        return bool(self.codec) and (self.kind == "all_to_all" or numel >= self.min_numel)

    def value(self, numel: int) -> int:
        return (self._coded_tag if self._codes(numel) else self.tag) + numel

    def value_at(self, sizes: Sequence[int]) -> int:
        """The `value` of `sized(sizes)`."""
        if len(sizes) == 1 or self.kind == "all_to_all":
            return self.value(sizes[0])
        return _value_with_widths(self, tuple(sizes))

    def sized(self, sizes: Sequence[int]) -> "Entry":
        """This entry as it ran, given its element count and then its splits or its widths."""
        numel, rest = sizes[0], tuple(sizes[1:])
        codec = self.codec if self._codes(numel) else ""
        if self.kind == "all_to_all":
            return replace(self, numel=numel, splits=rest, codec=codec)
        return replace(self, numel=numel, widths=rest, codec=codec)

    def describe(self) -> str:
        """The entry as text, such as `all_reduce sum float32[4096]`."""
        if self.kind == DROPPED:
            return "nothing"
        if self.kind == ABANDONED:
            return f"was stopped by an exception before collective {self.numel}"
        if self.kind == BLOCK:
            return f"a graph that starts with the weight {self.names[0]}"
        size = f"rows of {self.numel}" if self.kind == "all_to_all" else self.numel
        words = [self.kind, self.op, f"{self.dtype}[{size}]", self.codec and f"as {self.codec}"]
        return " ".join(word for word in words if word)

    def to_json(self) -> dict[str, Any]:
        pairs = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in pairs if value != each.default}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Entry":
        plain: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
        return Entry(**plain)


@functools.lru_cache(maxsize=16384)
def _value_with_widths(entry: Entry, sizes: tuple[int, ...]) -> int:
    return entry.sized(sizes).value(sizes[0])


def splits_fit(splits: Mapping[int, Sequence[int]], members: Sequence[int]) -> bool:
    """Whether each rank of an all-to-all expects what the others send, where that is known."""
    count = len(members)
    known = {members.index(rank): own for rank, own in splits.items() if len(own) == 2 * count}
    return all(known[a][count + b] == known[b][a] for a in known for b in known)


class Pipeline(NamedTuple):
    """The passes that made a plan, so that an error can say which of them to leave out."""

    text: str
    # Those that `-name` removes from the text, in their order. The first kind joins collectives,
    # and the second changes how one travels. Either may decide otherwise on another rank's graph.
    regrouping: Sequence[str] = ()
    carrying: Sequence[str] = ()


class Plan:
    """The collectives that one check announces, in their order, on one set of ranks.

    Only the first may have a symbolic size.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        group: str,
        pipeline: Pipeline | None = None,
        summary: dict[str, Any] | None = None,
    ) -> None:
        self.entries = tuple(entries)
        self.group = group
        self.pipeline = pipeline  # None for an eager call
        self.summary = summary  # of the whole graph, on its first plan
        self.has_slots = any(entry.slots for entry in entries)
        self.seen: set[int | None] = set()  # the first entry's values that have been voted on
        self.has_splits = any(entry.kind == "all_to_all" for entry in entries)
        values = (0 if each.numel is None else each.value(each.numel) for each in entries)
        self.first_value, *self.later_values = values  # The first is 0 if it is symbolic.

    def by_group(self) -> list["Plan"]:
        """One plan for each group, as groups with the same ranks keep separate ledgers."""
        groups = dict.fromkeys(entry.group or self.group for entry in self.entries)
        return [
            Plan([e for e in self.entries if (e.group or self.group) == g], g, self.pipeline)
            for g in groups
        ]

    def to_text(self) -> str:
        assert self.pipeline
        data = {
            "format": FORMAT,
            "group": self.group,
            "pipeline": self.pipeline.text,
            "regrouping": self.pipeline.regrouping,
            "carrying": self.pipeline.carrying,
            "summary": self.summary,
            "entries": [entry.to_json() for entry in self.entries],
        }
        return json.dumps(data, separators=(",", ":"))

    @staticmethod
    def from_text(text: str) -> "Plan":
        """Parses the result of `to_text`, which may be percent-encoded."""
        data = json.loads(unquote(text) if text.startswith("%") else text)
        if data["format"] > FORMAT:
            raise ValueError(f"a plan of format {data['format']} needs a newer disthooks")
        entries = [Entry.from_json(entry) for entry in data["entries"]]
        passes = (tuple(data.get(key, ())) for key in ("regrouping", "carrying"))
        return Plan(entries, data["group"], Pipeline(data["pipeline"], *passes), data["summary"])
