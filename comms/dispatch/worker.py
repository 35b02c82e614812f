"""A thread that takes steps of collectives on Gloo, whose waits block."""

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from comms.dispatch import streams
from comms.transport.base import Outcome, Transfer

_SLICE = timedelta(milliseconds=20)


class _Stopped(Exception):
    pass


def is_done(work: Any) -> bool:
    """Waits for a moment. Raises the RuntimeError of work that has failed."""
    finished = work.is_completed()
    try:
        return work.wait(_SLICE) is not False
    except RuntimeError:
        if finished:
            raise
        return False


class _Handed:
    """Work that ends when the thread has taken a collective's steps, but for the last local one."""

    def __init__(self, first: Transfer, device: torch.device) -> None:
        self.outcome: Outcome = first
        self.done = threading.Event()
        # The steps are to run as they would on the caller's thread.
        self.inference = torch.is_inference_mode_enabled()
        self.stream: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if streams.has_streams(device.type):
            module = torch.get_device_module(device)
            self.stream = module.stream(module.current_stream(device))

    def is_completed(self) -> bool:
        return self.done.is_set()

    def wait(self, timeout: timedelta) -> bool:
        return self.done.wait(timeout.total_seconds())


class _OnThisThread(threading.local):
    worker: "Worker | None" = None
    timeout = 0.0  # in seconds, during a plain call that has its own


this_thread = _OnThisThread()


class Worker:
    """Takes collectives in the order of their start, which is the same on all ranks.

    So no rank depends on where its peers wait for a result. The thread has no deadline: whoever
    waits for it has, and also raises its `failure`. After one, it takes no more steps.
    """

    def __init__(self, name: str, wanted: Callable[[], bool]) -> None:
        self.failure: Exception | None = None
        self._name, self._wanted, self._stopping = name, wanted, False
        self._queue: queue.SimpleQueue[_Handed | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def queue(self, first: Transfer, device: torch.device) -> Transfer:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            self._thread.start()
        self._queue.put(handed := _Handed(first, device))
        return Transfer(handed, lambda: handed.outcome)

    def stop(self) -> None:
        self._stopping = True
        if self._thread:
            self._queue.put(None)
            self._thread.join(timeout=8)

    def end_if_unwanted(self) -> None:
        """Ends the thread if it was stopped or the job failed. Its waits call this often."""
        if self._stopping or not self._wanted():
            raise _Stopped

    def _run(self) -> None:
        this_thread.worker = self
        try:
            while self._take(self._queue.get()):
                pass
        except _Stopped:
            pass
        except Exception as error:
            self.failure = error

    def _take(self, handed: _Handed | None) -> bool:
        if handed is None:
            return False
        with torch.inference_mode(handed.inference), torch.no_grad(), handed.stream:
            while isinstance(step := handed.outcome, Transfer) and step.continues_on:
                while not is_done(step.work):
                    self.end_if_unwanted()
                handed.outcome = step.finish()
        handed.done.set()
        return True
