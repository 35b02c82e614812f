"""Closes the backends that we made, even if the other ranks never close theirs."""

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from comms import compat
from comms.background import BackgroundCall
from comms.text import log

GRACE = 10.0  # seconds for our own aborts, before the user's communicators are aborted as well
DEADLINE = 30.0  # seconds for all aborts


class Teardown:
    """Collects NCCL backends, so that they can be aborted together.

    NCCL's abort waits for the kernels that its communicator has queued. Those can sit behind a
    stuck kernel of another communicator, which only that one's abort ends. So each abort gets a
    thread. PyTorch's own abort of all groups takes them one after another.
    """

    def __init__(self) -> None:
        self.is_stuck = False  # An abort has not returned, and another would not either.
        self.open_backends: list[Any] = []  # of NCCL, that we made and are still using
        self._backends: list[Any] = []
        self._in_flight = False

    def add(self, backend: Any, in_flight: bool) -> None:
        """Takes over a backend from `compat.backend_beside`. Gloo's closes when it is dropped."""
        self.open_backends = [each for each in self.open_backends if each is not backend]
        if compat.is_nccl_backend(backend):
            self._backends.append(backend)
            self._in_flight |= in_flight
        elif in_flight:  # The destructor would wait for collectives that cannot finish.
            compat.never_destroy(backend)

    def run(
        self,
        failed: bool,
        ending: Iterable[dist.ProcessGroup] = (),
        groups: Iterable[dist.ProcessGroup] = (),
    ) -> None:
        """Closes our backends. After a failure it aborts them, and the `ending` groups too.

        The script may still want its other `groups`, so they are aborted only if ours are held up.
        """
        ours, self._backends = self._backends, []
        in_flight, self._in_flight = self._in_flight, False
        first = ours + _nccl_backends(ending if failed else ())
        if first:
            compat.release_cuda_graphs()
        if failed or in_flight:
            self._abort(first, [each for each in _nccl_backends(groups) if each not in first])
        else:
            for backend in ours:
                backend.shutdown()

    def abort_all(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Frees a GPU that is stuck, while the job is still open. It does not wait."""
        for backend in (*self.open_backends, *_nccl_backends(groups)):
            _start_abort(backend)

    def _abort(self, first: list[Any], others: list[Any]) -> None:
        began, aborts = time.monotonic(), [*map(_start_abort, first)]
        if others and not _all_end_by(aborts, began + GRACE):
            log.error("disthooks: an abort is held up, so all of the job's NCCL groups are aborted")
            aborts += map(_start_abort, others)
        if not _all_end_by(aborts, began + DEADLINE):
            log.error("disthooks: NCCL did not abort in %g s, so its groups stay open", DEADLINE)
            self.is_stuck = True


def _nccl_backends(groups: Iterable[dist.ProcessGroup]) -> list[Any]:
    backends = (compat.backend_of(group, "cuda") for group in groups)
    return list(filter(compat.is_nccl_backend, backends))


def _start_abort(backend: Any) -> BackgroundCall:
    def abort() -> None:
        try:
            backend.abort()
        except RuntimeError as error:
            log.error("disthooks: NCCL failed to abort: %s", error)

    return BackgroundCall(abort)


def _all_end_by(calls: list[BackgroundCall], deadline: float) -> bool:
    return all(each.wait(timedelta(seconds=deadline - time.monotonic())) for each in calls)
