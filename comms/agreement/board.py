"""This job's corner of the rendezvous store. Everything on it is JSON or a counter."""

import json
import threading
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist


class Board:
    """Keys live under an epoch, because a restarted job finds its old keys in the store.

    Each rank opens a new epoch when it attaches, and all follow the latest. So no rank reads a key
    that is older than itself, and none has to wait for another. No method waits for a key.
    """

    def __init__(self, store: dist.Store) -> None:
        self.root = dist.PrefixStore("disthooks", store)
        self.epoch = self.root.add("epoch", 1)
        self._pinned: dict[str, Any] = {}
        self._lock = threading.Lock()

    def follow(self) -> bool:
        """Move to the latest epoch. True if that left counters behind."""
        latest = self.root.add("epoch", 0)
        if latest == self.epoch:
            return False
        with self._lock:
            old, self.epoch = self.epoch, latest
            for key, value in self._pinned.items():
                self.write(key, value)
                self.root.delete_key(f"{old}/{key}")
        return True

    def pin(self, key: str, value: Any) -> None:
        """Write a key that moves along to later epochs."""
        with self._lock:
            self._pinned[key] = value
            self.write(key, value)

    def write(self, key: str, value: Any) -> None:
        self.root.set(self._key(key), json.dumps(value))

    def swap(self, key: str, expected: Any, value: Any) -> Any:
        """Write if the key holds `expected` (None: is unset). Returns what it then holds."""
        old = "" if expected is None else json.dumps(expected)
        return _parse(self.root.compare_set(self._key(key), old, json.dumps(value)))

    def read(self, key: str) -> Any:
        # Unlike `get`, a comparison that fails returns the value without waiting for it.
        return _parse(self.root.compare_set(self._key(key), "?", "?"))

    def read_each(self, prefix: str, ranks: Sequence[int]) -> dict[int, Any]:
        values = {rank: self.read(f"{prefix}/{rank}") for rank in ranks}
        return {rank: value for rank, value in values.items() if isinstance(value, dict)}

    def add(self, key: str, amount: int) -> int:
        return self.root.add(self._key(key), amount)

    def _key(self, key: str) -> str:
        return f"{self.epoch}/{key}"


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return None
