"""Lets the ranks of a group settle whether all of them have attached a model."""

import contextlib
from typing import Any

import torch.distributed as dist

from comms.job import state
from comms.polling import spacing, wait_briefly
from comms.text import warn_once

# Seconds to wait for the other ranks' votes. A rank that never attaches casts none, and the check
# names that rank once the model's first collective has started.
_PATIENCE = 10.0
_ALL = b"all"


class AttachVote:
    """One rank's vote on one model. If any rank declines, all leave the model to PyTorch.

    A rank votes when it attaches, and asks for the result only at the model's first collective. So
    a rank that runs a forward pass alone waits for nobody. If the store fails, the vote passes.
    """

    def __init__(self, title: str) -> None:
        """`title` names the model in the log."""
        self._title = title
        self._store: Any = None
        self._size, self._pause = 0, 0.0
        self._passed: bool | None = None

    def cast(self, group: dist.ProcessGroup, model: str, attached: bool) -> None:
        """`model` is a label that all ranks of the group have for it."""
        job = state.current()
        self._size, self._pause = group.size(), spacing(job.size)
        self._passed = None if attached else False
        if not job.monitor:
            return
        root, key = job.monitor.store.root, f"attach/{state.ledger_name(group)}/{model}"
        with contextlib.suppress(RuntimeError, OSError):
            attempt = root.add(f"{key}/rank {job.rank}", 1)  # A restarted job finds its old keys.
            self._store = dist.PrefixStore(f"{key}/{attempt}", root)
            if not attached:
                self._store.compare_set("result", "", str(job.rank))
            self._store.add("votes", 1 if attached else self._size)

    def passed(self) -> bool:
        if self._passed is None:
            result = self._await_result()
            self._passed, self._store = result == _ALL, None
            if not self._passed and dist.is_initialized() and dist.get_rank() == 0:
                warn_once(f"left {self._title} alone after all, as rank {result.decode()} did")
        return self._passed

    def _await_result(self) -> bytes:
        """`_ALL`, or the number of a rank that declined. The first to write the result decides."""
        if store := self._store:
            with contextlib.suppress(RuntimeError, OSError):
                wait_briefly(lambda: store.add("votes", 0) >= self._size, _PATIENCE, self._pause)
                return store.compare_set("result", "", _ALL)
        return _ALL
