"""This job's keys in the rendezvous store. Each holds JSON or a counter."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

PATIENCE = 30.0  # seconds for which a store that fails is tried again


class JobStore:
    """The store as the monitor uses it.

    Keys live under an epoch, because a restarted job finds its old keys in the store.
    Each rank opens a new epoch when it attaches, and all follow the latest. So no rank reads a key
    that is older than itself, and none has to wait for another. No method waits for a key.
    """

    def __init__(self, store: dist.Store, wanted: Callable[[], bool] = lambda: True) -> None:
        """A call that fails is tried again, on a new connection, while it is `wanted`."""
        self._store: Any = store
        self._wanted = wanted
        self._failing_since: float | None = None
        self.root = dist.PrefixStore("disthooks", store)
        self.epoch = self.root.add("epoch", 1)
        self._pinned: dict[str, Any] = {}
        self._lock = threading.Lock()

    def seconds_down(self) -> float:
        since = self._failing_since
        return 0.0 if since is None else time.monotonic() - since

    def follow(self) -> bool:
        """Move to the latest epoch. True if that left counters behind."""
        latest = self._call("add", "epoch", 0)
        if latest == self.epoch:
            return False
        with self._lock:
            old, self.epoch = self.epoch, latest
            for key, value in self._pinned.items():
                self.write(key, value)
                self._call("delete_key", f"{old}/{key}")
        return True

    def delete(self, key: str) -> None:
        self._call("delete_key", self._key(key))

    def pin(self, key: str, value: Any) -> None:
        """Write a key that moves along to later epochs."""
        with self._lock:
            self._pinned[key] = value
            self.write(key, value)

    def write(self, key: str, value: Any) -> None:
        self._call("set", self._key(key), json.dumps(value))

    def swap(self, key: str, expected: Any, value: Any) -> Any:
        """Write if the key holds `expected` (None: is unset). Returns what it then holds."""
        old = "" if expected is None else json.dumps(expected)
        return _parse(self._call("compare_set", self._key(key), old, json.dumps(value)))

    def read(self, key: str) -> Any:
        # Unlike `get`, a comparison that fails returns the value without waiting for it.
        return _parse(self._call("compare_set", self._key(key), "?", "?"))

    def read_each(self, prefix: str, ranks: Sequence[int]) -> dict[int, Any]:
        values = {rank: self.read(f"{prefix}/{rank}") for rank in ranks}
        return {rank: value for rank, value in values.items() if isinstance(value, dict)}

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", self._key(key), amount))

    def _call(self, method: str, *args: Any) -> Any:
        while True:
            try:
                result = getattr(self.root, method)(*args)
            except (dist.DistError, OSError):
                self._failing_since = self._failing_since or time.monotonic()
                if self.seconds_down() > PATIENCE or not self._wanted():
                    raise
                time.sleep(min(0.05 + self.seconds_down(), 2))
                self._reconnect()
            else:
                self._failing_since = None
                return result

    def _reconnect(self) -> None:
        timeout = self._store.timeout
        self._store.set_timeout(timedelta(seconds=1))  # A clone takes this long to give up.
        with contextlib.suppress(dist.DistError, OSError):
            fresh = self._store.clone()
            fresh.set_timeout(timeout)
            self.root = dist.PrefixStore("disthooks", fresh)
        self._store.set_timeout(timeout)

    def _key(self, key: str) -> str:
        return f"{self.epoch}/{key}"


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return None
