"""Collects one answer from each of some ranks, through a store."""

import json
from collections.abc import Sequence
from typing import Any


class Question:
    """The keys of one topic in a store. Answers are values that JSON can hold.

    Each method makes one or two requests, and none waits: the caller polls, with its own deadline.
    The topic must be new to the store, unless the answers of a job's earlier attempts may count.
    """

    def __init__(self, store: Any, topic: str, ranks: Sequence[int]) -> None:
        self._store, self._topic, self._ranks = store, topic, ranks

    def answer(self, rank: int, mine: Any) -> None:
        self._store.append(f"{self._topic}/answers", f"{json.dumps([rank, mine])},")
        self._store.add(f"{self._topic}/count", 1)

    def is_answered(self) -> bool:
        """Whether all ranks have answered. An answer that was sent again may count twice."""
        return bool(self._store.add(f"{self._topic}/count", 0) >= len(self._ranks))

    def answers(self) -> dict[int, Any]:
        """The latest answer of each rank that has given one, in the order of the ranks."""
        listed = parse(b"[%s]" % peek(self._store, f"{self._topic}/answers")[:-1])
        return dict(sorted(dict(listed or ()).items()))

    def missing(self) -> list[int]:
        """The ranks that have not answered."""
        return sorted(set(self._ranks) - self.answers().keys())

    def decide(self, outcome: Any) -> Any:
        """Proposes an outcome. Returns the first that any rank has proposed."""
        return parse(self._store.compare_set(f"{self._topic}/outcome", "", json.dumps(outcome)))

    def outcome(self) -> Any:
        """The first outcome that a rank has proposed, or None."""
        return parse(peek(self._store, f"{self._topic}/outcome"))


def ask(store: Any, topic: str, ranks: Sequence[int], rank: int, mine: Any) -> Question:
    """Gives this rank's answer. Returns the question, from which to read those of the others."""
    question = Question(store, topic, ranks)
    question.answer(rank, mine)
    return question


def peek(store: Any, key: str) -> bytes:
    """A key's value, or `?` if it is unset. Unlike `get`, a comparison that fails does not wait."""
    return bytes(store.compare_set(key, "?", "?"))


def parse(data: bytes) -> Any:
    """The value of JSON text, or None if it is not JSON."""
    try:
        return json.loads(data)
    except ValueError:
        return None
