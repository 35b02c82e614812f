"""The numbered record of the collectives that this rank runs on one group."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from comms.agreement.plan import BASE, MODULUS, Entry, Pipeline, Plan
from comms.agreement.proposal import Forms

# Graph calls remembered. It must span the second that a neighbour's status can lag by.
HISTORY = 8192
# Sizes of one symbolic collective that get a vote of their own. The limit bounds the store.
VOTED_SIZES = 64


def rank_set_of(members: Sequence[int]) -> str:
    """A short name for a set of ranks."""
    ranks = sorted(members)
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if ranks == list(range(ranks[0], ranks[-1] + 1, step)):
        return f"{ranks[0]}:{ranks[-1] + 1}:{step}"
    return ",".join(map(str, ranks))


def members_of(name: str) -> list[int]:
    """Takes the name of a set of ranks, or of a ledger."""
    rank_set = name.partition("/")[0]
    if ":" in rank_set:
        return list(range(*map(int, rank_set.split(":"))))
    return [int(rank) for rank in rank_set.split(",")]


class Line(NamedTuple):
    position: int
    entry: Entry
    hash: int  # of the stream up to and including this entry
    pipeline: Pipeline | None


class Ledger:
    """The collectives that this rank has announced on one group, numbered and hashed.

    The thread that runs the model appends; the monitor's thread reads.
    """

    def __init__(self, name: str, history: int = HISTORY) -> None:
        # The group's ranks, a slash, and its name. Each device's plain collectives have a ledger
        # apart, whose name goes on. They can come in the middle of a graph's plan.
        self.name, self.is_plain = name, "/plain/" in name
        self.members = members_of(name)
        self.head = (0, 0)  # how many collectives were announced, and their hash
        self.cursor = 0  # how many were started
        self.gate = 0  # collectives below this position wait for a vote
        self.verified = 0  # all ranks agree on the collectives below this position
        self.confirmed = 0  # the same, as the model's thread has made sure by itself
        self.to_verify: deque[tuple[int, int]] = deque()  # ranges, for the monitor to take
        self.interrupted = False  # An exception ended a graph or a backward pass half-way.
        self.replayed = False  # A CUDA graph may start collectives without moving the cursor.
        self.forms = Forms()
        self._history: deque[tuple[tuple[int, int], Plan, Sequence[int]]] = deque(maxlen=history)
        # For each collective of the last plan, the stream's hash up to it and with it. All are
        # made at once, since the model's work between them evicts that arithmetic from the caches.
        self.hashes, self.plan_start = [0], 0
        self.plan: Plan | None = None

    def announce(self, plan: Plan, sizes: Sequence[int]) -> bool:
        """Record that `plan` runs next. True if it is new, and so needs a vote."""
        start, hashed = head = self.head
        value = plan.entries[0].value_at(sizes) if sizes else None
        first = (hashed * BASE + (plan.first_value if value is None else value)) % MODULUS
        end, hashes = start + len(plan.entries), [hashed := first]
        for each in plan.later_values:
            hashes.append(hashed := (hashed * BASE + each) % MODULUS)
        self._history.append((head, plan, sizes))
        self.plan, self.plan_start, self.hashes = plan, start, hashes
        self.head = (end, hashed)
        self.cursor = start
        if value in plan.seen or len(plan.seen) >= VOTED_SIZES:
            return False
        plan.seen.add(value)
        self.gate = end
        self.to_verify.append((start, end))
        return True

    def hash_below(self, position: int) -> int:
        if position == self.head[0]:
            return self.head[1]
        line = self.line(position - 1)
        return line.hash if line else 0

    def splits_between(self, first: int, stop: int) -> Iterator[tuple[int, Sequence[int]]]:
        """The position and the splits of each all-to-all in this range."""
        for (start, _), plan, sizes in reversed(self._history.copy()):
            if start + len(plan.entries) <= first:
                return
            for position, entry in enumerate(plan.entries if plan.has_splits else (), start):
                if entry.kind == "all_to_all" and first <= position < stop:
                    yield position, sizes[1:] if entry.numel is None else entry.splits

    def was_left(self) -> bool:
        """Whether this rank has skipped collectives that it set out to run."""
        return self.interrupted or (self.cursor != self.head[0] and not self.replayed)

    def unstarted(self) -> tuple[Plan, Sequence[int]] | None:
        """The last announcement, if it was left before anything ran, so that it can be retried."""
        if self.interrupted or not self.was_left():
            return None
        (start, _), plan, sizes = self._history[-1]
        return (plan, sizes) if start == self.cursor else None

    def next_position(self) -> int:
        return self.cursor if self.unstarted() else self.head[0]

    def repeat(self, single: Plan) -> int:
        """Announce and start one collective that has been voted on. Returns its position."""
        position, hashed = head = self.head
        self._history.append((head, single, ()))
        self.cursor = position + 1
        self.head = (position + 1, (hashed * BASE + single.first_value) % MODULUS)
        return position

    def count(self, single: Plan, numel: int) -> int:
        """Numbers one call that is not checked, and so needs no hash. Returns its position."""
        position = self.cursor
        self._history.append(((position, 0), single, (numel,)))
        self.cursor = position + 1
        return position

    def lines(self, first: int, stop: int) -> Iterator[Line]:
        """The collectives from `first` up to `stop`, as far as they are remembered."""
        history = list(self._history)
        index = max(bisect_right(history, first, key=lambda record: record[0][0]) - 1, 0)
        for (start, hashed), plan, sizes in history[index:]:
            for position, entry in enumerate(plan.entries, start):
                if position >= stop:
                    return
                if entry.numel is None:
                    entry = entry.sized(sizes)
                hashed = (hashed * BASE + entry.value(entry.numel or 0)) % MODULUS
                if position >= first:
                    yield Line(position, entry, hashed, plan.pipeline)

    def line(self, position: int) -> Line | None:
        return next(self.lines(position, position + 1), None)
