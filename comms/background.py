"""Runs a call that may block for long on a thread of its own."""

import ctypes
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from comms import compat


class BackgroundCall:
    """A call that has been started. It can be waited for as a `Work` of torch.distributed can."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self._error: Exception | None = None
        self._ended = threading.Event()
        try:
            threading.Thread(target=self._run, args=[call], daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler, but libc does.
            entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: self._run(call))
            compat.never_destroy(entry)
            ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, entry, None)

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def wait(self, timeout: timedelta) -> bool:
        """False if the time runs out. Raises what the call has raised."""
        if (completed := self._ended.wait(timeout.total_seconds())) and self._error:
            raise self._error
        return completed
