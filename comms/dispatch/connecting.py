"""Lets a new Gloo group connect without blocking its caller, or a connection to the store."""

import math
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from comms.polling import polls


class PollingStore(dist.Store):
    """Waits for keys by asking again. A store's own wait would shut out all other threads.

    It has no deadline, since whoever waits for the connection has one.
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
    """Gives every key to all ranks as it is set. While Gloo connects, all set equally many."""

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


class Errand:
    """A call that may block for long, on a thread of its own, as work that can be waited for."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=[call], daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except Exception as error:
            self._error = error

    def is_completed(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, timeout: timedelta) -> bool:
        self._thread.join(timeout.total_seconds())
        if (completed := self.is_completed()) and self._error:
            raise self._error
        return completed
