"""Keeps data-dependent values in a frame's graph where that brings a collective into it.

A frame is first traced with Dynamo's capture flags on. If that gains no collective, or fails at any
stage, the attempt is dropped and the frame compiles as it does without us.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from comms.text import log, warn_once
from disthooks.compat import frames
from disthooks.driver import data_dependence
from disthooks.errors import PassError


@functools.cache
def enable(wanted: Callable[[Any], bool]) -> None:
    """Tries capturing from now on, in the frames whose backend is `wanted`."""

    def compile_frame(frame: frames.Frame) -> Any:
        if frame.captures_already or not dist.is_initialized() or not wanted(frame.user_backend):
            return frame.compile(frame.backend)
        attempt = _Attempt(frame.backend)
        try:
            with frames.capturing():
                return frame.compile(attempt)
        except Exception as error:
            if attempt.is_stock or _is_pass_error(error):
                raise
            frames.clear_up_after(error)
            attempt.report(error, frame.code)
        return frame.compile(frame.backend)

    frames.intercept(compile_frame)


class _Drop(Exception):
    """Ends an attempt. Dynamo would take some of a backend's own errors for graph breaks."""


class _Attempt:
    """Stands in for the backend while a frame is traced with the capture flags on."""

    def __init__(self, backend: Any) -> None:
        self._backend, self.__name__ = backend, getattr(backend, "__name__", "inductor")
        self.is_stock = False  # The flags made no difference to the graph.
        self._had_graph = False
        self._failure: str | None = None

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        self._had_graph, self.is_stock = True, False  # Dynamo may have restarted.
        if frames.leaves_rest_uncompiled(module):
            raise _Drop
        captured = data_dependence.captured_part(module)
        self.is_stock = not captured
        if self.is_stock:
            with frames.no_longer_capturing():
                return self._backend(module, inputs)
        if not any(map(data_dependence.may_communicate, captured)):
            raise _Drop
        if any(map(data_dependence.reads_other_than_integer, captured)):
            raise _Drop
        try:
            # A lazy backward would fail too late, and AOTAutograd hides other early failures.
            with frames.eager_backward():
                return self._backend(module, inputs)
        except Exception as error:
            if isinstance(error, frames.RESTART) or _is_pass_error(error):
                raise
            self._failure = _first_line(error)
            raise _Drop from error

    def report(self, error: Exception, code: Any) -> None:
        """Logs why the attempt was dropped, unless that is routine."""
        if self._failure:  # One message for a file: the callers and the rest of a frame fail too.
            warn_once(
                f"code in {code.co_filename} does not compile with its data-dependent sizes in the "
                "graph. It breaks the graph at them, as torch.compile does, so passes see its "
                "collectives in separate graphs. The 'disthooks' logger gives the cause at INFO"
            )
        elif self._had_graph or isinstance(error, frames.SKIPS):
            return
        where = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        log.info("compiling %s without capturing: %s", where, self._failure or _first_line(error))


def _is_pass_error(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, PassError) or _is_pass_error(getattr(error, "inner_exception", None))
    )


def _first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {error}".splitlines()[0]
