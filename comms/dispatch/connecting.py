"""Stores through which a new Gloo group connects, without blocking the job's own store."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from comms.polling import polls


class PollingStore(dist.Store):
    """Waits for keys by polling, as a store's own `wait` blocks its connection for all threads.

    It has no deadline, because the thread that waits for the new group has one.
    """

    def __init__(self, store: dist.Store, wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._store, self._wanted = store, wanted

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for _ in polls(math.inf):
            if self._store.check(keys):
                return
            if not self._wanted():
                raise RuntimeError("a peer did not connect")


class GatheringStore(dist.Store):
    """A store with no server: `set` is a collective. Gloo's ranks set equally many keys."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        super().__init__()
        self._gather = gather
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._values.update(self._gather([key, value.hex()]))

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[key])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if missing := [key for key in keys if key not in self._values]:
            raise RuntimeError(f"no rank has set {missing}")
