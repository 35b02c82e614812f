"""The `Work` that an asynchronous plain call returns. It times the caller's wait."""

import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from comms.agreement.wait import StockWait
from comms.compat import c10d
from comms.dispatch.stock_waits import StockWaits
from comms.watch.recorder import Timer

_NO_TIMEOUT = timedelta(0)


class _TimedWork(dist.Work):
    def __init__(self, timer: Timer | None) -> None:
        super().__init__()
        self._timer = timer

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        c10d.release_latest_work()
        timer, self._timer = self._timer, None
        if not timer:
            return self._wait(timeout)
        try:
            return timer.wait(lambda: self._wait(timeout))
        except Exception:  # After a timeout, the caller may wait again.
            timer.end_untimed()
            raise

    def get_future(self) -> Future[Any]:
        c10d.release_latest_work()
        timer, self._timer, future = self._timer, None, self.future()
        if timer:
            timer.wait_for_future(future)
        return future

    def is_completed(self) -> bool:
        """A caller that polls may be waiting or working. We cannot tell which."""
        if not (completed := self._is_completed()) and self._timer:
            self._timer.has_untimed_wait()
        return completed

    def __del__(self) -> None:
        if self._timer:
            self._timer.end()

    def _wait(self, timeout: timedelta) -> bool:
        raise NotImplementedError

    def future(self) -> Future[Any]:
        raise NotImplementedError

    def _is_completed(self) -> bool:
        raise NotImplementedError


class StockWork(_TimedWork):
    """For a call that PyTorch carries. All else that is asked of it goes to PyTorch's own work."""

    def __init__(
        self,
        stock: dist.Work,
        timer: Timer | None,
        checked_wait: Callable[[dist.Work], None] | None,
        on_end: Callable[..., None] | None,
        watched: tuple[StockWaits, StockWait] | None,
    ) -> None:
        """`checked_wait` has our deadline, and raises what the ranks' monitors find."""
        super().__init__(timer)
        self._stock, self._checked_wait, self._on_end = stock, checked_wait, on_end
        self._watched = watched

    def forwarded(self, name: str) -> Any:
        return self.is_completed() if name == "is_completed" else getattr(self._stock, name)()

    def _wait(self, timeout: timedelta) -> bool:
        try:
            if self._checked_wait and not timeout:
                self._checked_wait(self._stock)
            if not self._watched:
                return self._stock.wait(timeout)
            waits, call = self._watched
            return waits.wait(call, self._stock.wait, timeout)
        finally:
            if self._on_end:
                self._on_end()

    def future(self) -> Future[Any]:
        future = self._stock.get_future()
        if self._on_end:
            self._on_end(future)
        if self._watched:
            waits, call = self._watched
            waits.wait_after_backward(call)
        return future

    def _is_completed(self) -> bool:
        return self._stock.is_completed()


class FutureQueue:
    """Starts the threads of one group's futures in turn, so that only one at a time waits."""

    def __init__(self) -> None:
        self.numbers = itertools.count()  # in the order in which the collectives started
        self.latest: tuple[int, futures.Future[None]] | None = None  # done once that one has ended


class CarriedWork(_TimedWork):
    """For a call that we carry."""

    def __init__(
        self,
        outputs: list[Tensor],
        finish: Callable[[], object] | None,
        timer: Timer | None = None,
        queue: FutureQueue | None = None,
    ) -> None:
        """`finish` waits for the outputs. It is None if they are there already."""
        super().__init__(timer)
        self._outputs, self._finish, self._lock = outputs, finish, threading.Lock()
        self._queue = queue or FutureQueue()
        self._number = next(self._queue.numbers)
        self._waiting: tuple[futures.Future[None], Future[Any]] | None = None

    def forwarded(self, name: str) -> Any:
        if name == "is_completed":
            return self.is_completed()
        if name not in ("result", "is_success", "exception", "synchronize"):
            raise NotImplementedError(f"the work of a collective on Gloo has no {name}")
        if name == "result":
            return self.wait() and self._outputs
        try:
            self._is_completed()
        except RuntimeError as error:
            return {"is_success": False, "exception": error}.get(name)
        return {"is_success": True}.get(name)

    def _wait(self, timeout: timedelta) -> bool:
        seconds = timeout.total_seconds()
        if seconds and self._finish and not futures.wait([self._background[0]], seconds).done:
            raise RuntimeError("Operation timed out!")
        with self._lock:
            if self._finish:
                self._finish()
                self._finish = None
        return True

    def future(self) -> Future[Any]:
        return self._background[1]

    def _is_completed(self) -> bool:
        """It raises a failure, since a caller that polls may go on to read the outputs."""
        return not self._finish or (self._background[0].done() and self._wait(_NO_TIMEOUT))

    @property
    def _background(self) -> tuple[futures.Future[None], Future[Any]]:
        """A future may never be waited for in Python, so a thread does the waiting for it.

        Each has its own thread, since a future's callback may wait for a later collective.
        """
        if self._waiting:
            return self._waiting
        ended, source = futures.Future[None](), Future[Any]()
        # Through `then`, C++ too sees a failure as one.
        self._waiting = ended, source.then(Future.wait)

        earlier, self._queue.latest = self._queue.latest, (self._number, ended)

        def finish() -> None:
            try:
                self._wait(_NO_TIMEOUT)
            except Exception as error:
                ended.set_result(None)
                source.set_exception(error)
            else:
                ended.set_result(None)
                source.set_result(self._outputs)

        def start_thread(_: object = None) -> None:
            threading.Thread(target=finish, name="disthooks-future", daemon=True).start()

        if not self._finish:
            finish()
        elif earlier and earlier[0] < self._number:
            earlier[1].add_done_callback(start_thread)
        else:
            start_thread()
        return self._waiting
