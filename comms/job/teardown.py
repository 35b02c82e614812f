"""Closes the backends that we made, also where their peers will never come to close theirs."""

import ctypes
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from comms import compat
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
        self._backends: list[Any] = []
        self._in_flight = False

    def add(self, backend: Any, in_flight: bool) -> None:
        """Takes over a backend from `compat.backend_beside`. Gloo's closes when it is dropped."""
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

    def _abort(self, first: list[Any], others: list[Any]) -> None:
        began, aborts = time.monotonic(), [*map(_Abort, first)]
        if others and not all(each.ends_by(began + GRACE) for each in aborts):
            log.error("disthooks: an abort is held up, so all of the job's NCCL groups are aborted")
            aborts += map(_Abort, others)
        if not all(each.ends_by(began + DEADLINE) for each in aborts):
            log.error("disthooks: NCCL did not abort in %g s, so its groups stay open", DEADLINE)
            self.is_stuck = True


def _nccl_backends(groups: Iterable[dist.ProcessGroup]) -> list[Any]:
    backends = (compat.backend_of(group, "cuda") for group in groups)
    return list(filter(compat.is_nccl_backend, backends))


class _Abort:
    """One backend's abort, on a thread of its own."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._ended = backend, threading.Event()
        try:
            threading.Thread(target=self._run, name="disthooks-abort", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler, but libc does.
            entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: self._run())
            compat.never_destroy(entry)
            ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, entry, None)

    def _run(self) -> None:
        try:
            self._backend.abort()
        except RuntimeError as error:
            log.error("disthooks: NCCL failed to abort: %s", error)
        finally:
            self._ended.set()

    def ends_by(self, deadline: float) -> bool:
        return self._ended.wait(max(deadline - time.monotonic(), 0))
