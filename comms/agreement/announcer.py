"""Gets a message for the whole job into one rank's log: rank 0's, unless that rank is unwell."""

import contextlib
import time

import torch.distributed as dist

from comms.agreement.store import JobStore
from comms.text import log


class Announcer:
    """Many jobs show only rank 0's log. That rank looks for messages at each tick."""

    def __init__(self, store: JobStore, rank: int) -> None:
        self._store, self._rank = store, rank
        self._posted: list[tuple[float, str, str]] = []  # when, its key and its text
        self._read = (0, 0)  # an epoch, and how many of its messages rank 0 has read

    def say(self, text: str) -> None:
        if not self._rank:
            return log.warning("disthooks: %s", text)
        key = f"message/{self._store.add('messages', 1)}"
        self._posted.append((time.monotonic(), key, text))
        self._store.write(key, text)

    def tick(self, patience: float) -> None:
        """Logs those of this rank's messages that rank 0 has left for so many seconds."""
        while self._posted and time.monotonic() - self._posted[0][0] >= patience:
            self._log_if_first(*self._posted.pop(0)[1:])
        while not self._rank:
            count = self._read[1] if self._read[0] == self._store.epoch else 0
            if not (text := self._store.read(key := f"message/{count + 1}")):
                break
            self._read = self._store.epoch, count + 1
            self._log_if_first(key, text)

    def close(self) -> None:
        while self._posted:
            self._log_if_first(*self._posted.pop(0)[1:])

    def _log_if_first(self, key: str, text: str) -> None:
        is_first = True
        with contextlib.suppress(dist.DistError):
            is_first = self._store.add(f"{key}/logged", 1) == 1
        if is_first:
            log.warning("disthooks: %s", text)
