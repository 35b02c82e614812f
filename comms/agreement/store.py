"""This job's keys in the rendezvous store. Each holds JSON or a counter."""

import contextlib
import functools
import json
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from comms.agreement.question import Question, ask, parse, peek

PATIENCE = 30.0  # seconds for which a store that fails is tried again
_METHODS = ("add", "append", "check", "compare_set", "delete_key", "multi_get", "set")
# From its high bits down, one counter has the inquiries, the requests for stacks and the
# notifications. Readers only look for a change, so a carry into the next part does no harm.
_INQUIRY, _STACKS = 1 << 32, 1 << 24


class JobStore:
    """The store as the monitor uses it.

    Keys live under an epoch, because a restarted job finds its old keys in the store.
    Each rank opens a new epoch when it attaches, and all follow the latest. So no rank reads a key
    that is older than itself, and none has to wait for another. No method waits for a key.

    A rank that writes a key which others must act on then calls `notify`. So one request,
    `was_notified`, tells a rank whether there is anything else to read.
    """

    def __init__(
        self, store: dist.Store, wanted: Callable[[], bool] = lambda: True, may_return: bool = True
    ) -> None:
        """A failed request is retried on a new connection, for as long as `wanted()` is true.

        Retries last for `PATIENCE` if the store `may_return`, and otherwise for two seconds.
        """
        self.is_lost = False  # From then on, every call raises a `DistError` at once.
        self._cause = "it no longer answers"
        self._reconnecting = threading.Lock()
        self._store: Any = store
        self._wanted, self._patience = wanted, PATIENCE if may_return else 2.0
        self._failing_since: float | None = None
        self.root = dist.PrefixStore("disthooks", store)
        # `root` with retries, for keys of all epochs.
        self.shared = SimpleNamespace(**{m: functools.partial(self._call, m) for m in _METHODS})
        self.epoch = self.root.add("epoch", 1)
        self.inquiries = 0  # readings of all statuses, as of the last `was_notified`
        self.stack_requests = 0  # likewise
        self._notifications = -1
        self._pinned: dict[str, Any] = {}
        self._published: set[int] = set()  # ranks that are known to have a status
        self._lock = threading.Lock()
        self.notify()

    def seconds_down(self) -> float:
        """How long requests have been failing. It is 0 once the store counts as lost."""
        since = self._failing_since
        return 0.0 if since is None or self.is_lost else time.monotonic() - since

    def has_server(self) -> bool:
        inner = without_prefixes(self._store)
        return not isinstance(inner, dist.TCPStore) or listens(inner.host, inner.port)

    def notify(self) -> None:
        self.shared.add("notifications", 1)

    def was_notified(self) -> bool:
        """Whether any rank has called `notify` since the last call of this method."""
        before = self._notifications
        self.inquiries, rest = divmod(self.shared.add("notifications", 0), _INQUIRY)
        self.stack_requests, self._notifications = divmod(rest, _STACKS)
        return self._notifications != before

    def begin_inquiry(self) -> bool:
        """Claims the next reading of all statuses. False if another rank has claimed it."""
        return bool(self.shared.add("notifications", _INQUIRY) // _INQUIRY == self.inquiries + 1)

    def ask_for_stacks(self) -> None:
        """Has all ranks put their stacks into their next statuses. That costs them no request."""
        self.shared.add("notifications", _INQUIRY + _STACKS)

    def follow(self) -> bool:
        """Moves to the latest epoch. True if that is a new one, where all counters start at 0."""
        latest = self.shared.add("epoch", 0)
        if latest == self.epoch:
            return False
        with self._lock:
            old, self.epoch = self.epoch, latest
            for key, value in self._pinned.items():
                self.write(key, value)
                self._discard(f"{old}/{key}")
                self.notify()
        return True

    def delete(self, key: str) -> None:
        self._discard(self._key(key))

    def _discard(self, key: str) -> None:
        """Deletes a key if the store can. One written in Python may not, and keeps the key."""
        try:
            self.shared.delete_key(key)
        except dist.DistError:
            raise
        except RuntimeError:
            pass

    def pin(self, key: str, value: Any) -> None:
        """Writes a key, and writes it again in each later epoch."""
        with self._lock:
            self._pinned[key] = value
            self.write(key, value)

    def write(self, key: str, value: Any) -> None:
        self.shared.set(self._key(key), json.dumps(value))

    def swap(self, key: str, expected: Any, value: Any) -> Any:
        """Write if the key holds `expected` (None: is unset). Returns what it then holds."""
        old = "" if expected is None else json.dumps(expected)
        return parse(self.shared.compare_set(self._key(key), old, json.dumps(value)))

    def read(self, key: str) -> Any:
        return parse(peek(self.shared, self._key(key)))

    def ask(self, topic: str, ranks: Sequence[int], rank: int, mine: Any) -> Question:
        """`question.ask`, for a topic of this epoch."""
        return ask(self.shared, self._key(topic), ranks, rank, mine)

    def publish(self, rank: int, status: Mapping[str, Any]) -> None:
        """Writes a rank's status, under a key that all epochs share and that is never deleted."""
        self.shared.set(f"status/{rank}", json.dumps({**status, "epoch": self.epoch}))

    def statuses(self, ranks: Sequence[int]) -> dict[int, Any]:
        unknown = [rank for rank in ranks if rank not in self._published]
        self._published |= {*unknown} - {*self._unpublished(unknown)}
        there = [rank for rank in ranks if rank in self._published]
        texts = self.shared.multi_get([f"status/{rank}" for rank in there]) if there else []
        values = zip(there, map(parse, texts), strict=True)
        return {r: v for r, v in values if isinstance(v, dict) and v.get("epoch", 0) >= self.epoch}

    def _unpublished(self, ranks: Sequence[int]) -> list[int]:
        """The ranks with no status. It bisects, as `check` tells only whether all keys exist."""
        if not ranks or self.shared.check([f"status/{rank}" for rank in ranks]):
            return []
        if half := len(ranks) // 2:
            return self._unpublished(ranks[:half]) + self._unpublished(ranks[half:])
        return list(ranks)

    def add(self, key: str, amount: int) -> int:
        return int(self.shared.add(self._key(key), amount))

    def _call(self, method: str, *args: Any) -> Any:
        while not self.is_lost:
            try:
                result = getattr(root := self.root, method)(*args)
            except (dist.DistError, OSError) as error:
                with self._reconnecting:
                    if self.root is root:  # Otherwise another thread has reconnected.
                        self._reconnect(str(error).partition("\n")[0])
            else:
                self._failing_since = None
                return result
        raise dist.DistStoreError(self._cause)

    def _reconnect(self, cause: str) -> None:
        """Opens a new connection, or marks the store as lost."""
        self._failing_since = self._failing_since or time.monotonic()
        while not self.is_lost:
            if self.seconds_down() > self._patience or not self._wanted():
                self._cause, self.is_lost = cause, True
                return
            time.sleep(min(0.05 + self.seconds_down() / 4, 1))
            if self.has_server():  # Without one, PyTorch would try for minutes, noisily.
                with contextlib.suppress(dist.DistError, OSError):
                    self.root = dist.PrefixStore("disthooks", own_connection(self._store))
                    return

    def _key(self, key: str) -> str:
        return f"{self.epoch}/{key}"


def own_connection(store: Any) -> Any:
    """A clone of the store. One written in Python may have no `clone`, and is then shared."""
    try:
        return store.clone()
    except dist.DistError:
        raise
    except RuntimeError:
        return store


def listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def can_be_monitored(store: dist.Store) -> bool:
    """Whether the store has the methods that `JobStore` needs. `EtcdStore` does not."""
    store = without_prefixes(store)
    if isinstance(store, dist.TCPStore | dist.FileStore | dist.HashStore):
        return True
    probe: Any = dist.PrefixStore("disthooks/probe", store)
    try:
        probe.compare_set("key", "", "a")
        probe.check(["key"])
    except dist.DistError:
        raise
    except RuntimeError:
        return False
    return True
