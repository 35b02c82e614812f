"""The monitor's store in a job whose ranks meet at a `file://` store.

PyTorch's `FileStore` appends every change to its file, so statuses would make that grow for as long
as the job runs. They go to a small SQLite file beside it, which the last rank to leave removes.
"""

import contextlib
import os
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

_LOCK_SECONDS = 10.0


class DatabaseStore(dist.Store):
    """Has the methods that `JobStore` and `PollingStore` use. None of them waits for a key."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._lock, self._process = path, threading.RLock(), os.getpid()
        with _as_store_errors():
            self._database = sqlite3.connect(
                path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            # Nothing in it outlasts the job, so it needs no journal on disk.
            self._database.executescript(
                "pragma journal_mode = memory; pragma synchronous = off;"
                "create table if not exists store (key text primary key, value blob)"
            )
        self.add("users", 1)

    def leave(self) -> None:
        if self._process == os.getpid():  # A forked child was never counted.
            with contextlib.suppress(OSError):
                if not self.add("users", -1):
                    self._path.unlink(missing_ok=True)
            with self._lock:
                self._database.close()

    def set(self, key: str, value: Any) -> None:
        self._run("replace into store values (?, ?)", key, value)

    def get(self, key: str) -> bytes:
        return self._value(key) or b""

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def check(self, keys: list[str]) -> bool:
        return all(self._value(key) is not None for key in keys)

    def delete_key(self, key: str) -> bool:
        self._run("delete from store where key = ?", key)
        return True

    def add(self, key: str, amount: int) -> int:
        if not amount:
            return int(self._value(key) or 0)
        with self._transaction():
            self.set(key, b"%d" % (total := int(self._value(key) or 0) + amount))
        return total

    def append(self, key: str, value: Any) -> None:
        with self._transaction():
            self.set(key, self.get(key) + value)

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        with self._transaction():
            if (value := self.get(key)) == expected:
                self.set(key, value := desired)
        return bytes(value or expected)

    def _value(self, key: str) -> bytes | None:
        rows = self._run("select value from store where key = ?", key)
        return rows[0][0] if rows else None

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._lock, _as_store_errors():
            return self._database.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, _as_store_errors(), self._database:
            self._database.execute("begin immediate")
            yield


@contextlib.contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(f"SQLite: {error}") from error


_by_group: weakref.WeakKeyDictionary[Any, tuple[DatabaseStore, Any]] = weakref.WeakKeyDictionary()


def beside(file: Any, store: dist.Store, group: dist.ProcessGroup) -> DatabaseStore:
    """The database of the default `group`, whose `store` wraps the FileStore `file`."""
    if group not in _by_group:
        name = store.compare_set("disthooks/database", "", secrets.token_hex(4)).decode()
        made = DatabaseStore(Path(f"{file.path}.disthooks-{name}").absolute())
        _by_group[group] = made, weakref.finalize(group, made.leave)
    return _by_group[group][0]


def leave(group: dist.ProcessGroup | None) -> None:
    """Closes the database of a default group that is being destroyed."""
    if group in _by_group:
        _by_group.pop(group)[1]()
