"""After a verdict, ends the waits that cannot raise it: those inside PyTorch, and a GPU's."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.reporter import Reporter
from comms.agreement.wait import StockWait
from comms.job.teardown import Teardown
from comms.text import log

GRACE = 10.0  # seconds for a thread to come back once its wait is broken
_LOOKS_APART = 0.25  # seconds


class Release:
    """A thread that runs from the verdict until it has acted, or until the job is closed."""

    def __init__(
        self,
        verdict: Verdict,
        reporter: Reporter,
        teardown: Teardown,
        is_raised: Callable[[], bool],
    ) -> None:
        self._verdict, self._teardown = verdict, teardown
        self._rank, self._waits = reporter.rank, reporter.waits
        self._is_raised, self._was_interrupted = is_raised, False
        is_stuck = reporter.rank in verdict.stuck
        self._on_host = self._waits.on_host.copy() if is_stuck else {}
        self._new_groups = self._waits.new_groups() if is_stuck else {}
        self._closed, self._acting = threading.Event(), threading.Lock()
        if self._on_host or self._new_groups or self._waits.on_device:
            with contextlib.suppress(RuntimeError):  # The process is exiting.
                threading.Thread(target=self._run, name="disthooks-release", daemon=True).start()

    def close(self) -> None:
        with self._acting:
            self._closed.set()

    def _run(self) -> None:
        on_device = False
        while not (self._closed.wait(_LOOKS_APART) or self._is_held(on_device=False)):
            if on_device := any(each.awaited for each in self._waits.standstills()):
                break
        with self._acting:
            if self._closed.is_set():
                return
            if on_device and not self._is_raised():
                self._interrupt()
        self._break_waits()
        deadline = monotonic() + GRACE
        while not self._closed.wait(_LOOKS_APART) and self._is_held(on_device):
            if monotonic() > deadline:
                self._exit()

    def _calls_on_host(self) -> list[StockWait]:
        """Those that a thread was stuck in at the verdict, and still is. It raises if they end."""
        now = self._waits.on_host
        return [wait[0] for thread, wait in self._on_host.items() if now.get(thread) is wait]

    def _interrupt(self) -> None:
        """An abort lets a synchronization return garbage. This raises before the script sees it."""
        error, release = self._verdict.error(self._rank), self

        def make(kind: type) -> BaseException:
            release._was_interrupted = True
            return error

        # Python takes only a class here, and calls it on the thread that is to raise.
        kind = type(type(error).__name__, (RuntimeError,), {"__new__": make})
        thread = ctypes.c_ulong(self._waits.stacks.thread or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(kind))

    def _break_waits(self) -> None:
        groups, awaited = compat.groups().copy(), {call.group for call in self._calls_on_host()}
        for group in (group for group, name in groups.items() if name in awaited):
            compat.break_gloo(group)
        if self._waits.on_device:
            self._teardown.abort_all(groups)

    def _is_held(self, on_device: bool) -> bool:
        has_heard = self._is_raised() or self._was_interrupted
        # Nothing can break a wait in `new_group`.
        in_new_group = any(
            each in self._new_groups.values() for each in self._waits.new_groups().values()
        )
        return bool(self._calls_on_host()) or in_new_group or (on_device and not has_heard)

    def _exit(self) -> None:
        log.error(
            "disthooks: rank %d exits, since it is still stuck %g s after this: %s",
            self._rank,
            GRACE,
            self._verdict.text,
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
