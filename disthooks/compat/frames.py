"""Keeps data-dependent values in a frame's graph where that brings a collective into it.

A frame is first traced with Dynamo's capture flags on. If that gains no collective, or fails at any
stage, the attempt is dropped and the frame compiles as it does without us.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from comms.text import log, warn_once
from disthooks.compat import data_dependence
from disthooks.compat.private import TracingContext, autograd_config, dynamo, dynamo_config
from disthooks.compat.settings import configured
from disthooks.errors import PassError

_FLAGS = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops")
_SKIPS = (dynamo.exc.SkipFrame, dynamo.exc.Unsupported, dynamo.exc.UserError)  # routine in Dynamo


def capturing(on: bool = True) -> contextlib.AbstractContextManager[None]:
    return configured(dynamo_config, **dict.fromkeys(_FLAGS, on))


@functools.cache
def try_capturing(wanted: Callable[[Any], bool]) -> None:
    """From now on, in the frames whose backend is `wanted`. Other frames pass straight through.

    This wraps Dynamo's function, as no extension point can start over after an error in tracing.
    """
    compile_frame = dynamo.convert_frame.compile_frame
    signature = inspect.signature(compile_frame)

    @functools.wraps(compile_frame)
    def with_fallback(*args: Any, **kwargs: Any) -> Any:
        frame = signature.bind(*args, **kwargs).arguments
        user_chose = frame["one_graph"] or any(getattr(dynamo_config, flag) for flag in _FLAGS)
        if user_chose or not dist.is_initialized() or not wanted(_innermost(frame["compiler_fn"])):
            return compile_frame(*args, **kwargs)
        attempt = _Attempt(frame["compiler_fn"])
        try:
            with capturing():
                return compile_frame(**{**frame, "compiler_fn": attempt})
        except Exception as error:
            if attempt.is_stock or _is_pass_error(error):
                raise
            attempt.drop(error, frame["code"])
        return compile_frame(*args, **kwargs)

    dynamo.convert_frame.compile_frame = with_fallback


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
        if _gave_up(module):
            raise _Drop
        captured = data_dependence.captured_part(module)
        self.is_stock = not captured
        if self.is_stock:
            with _not_capturing():
                return self._backend(module, inputs)
        if not any(map(data_dependence.may_communicate, captured)):
            raise _Drop
        if any(map(data_dependence.reads_other_than_integer, captured)):
            raise _Drop
        try:
            # A lazy backward would fail too late, and AOTAutograd hides other early failures.
            with configured(autograd_config, force_non_lazy_backward_lowering=True):
                return self._backend(module, inputs)
        except Exception as error:
            if isinstance(error, dynamo.exc.RestartAnalysis) or _is_pass_error(error):
                raise
            self._failure = _first_line(error)
            raise _Drop from error

    def drop(self, error: Exception, code: Any) -> None:
        """Clear up as Dynamo does before it restarts, and say what went wrong."""
        dynamo.symbolic_convert.TensorifyState.clear()
        output = getattr(error, "_torch_dynamo_tracer_output", None)
        if clear_graph := getattr(output, "_cleanup_output_graph", None):
            clear_graph()
        if self._failure:  # One message for a file: the callers and the rest of a frame fail too.
            warn_once(
                f"code in {code.co_filename} does not compile with its data-dependent sizes in the "
                "graph. It breaks the graph at them, as torch.compile does, so passes see its "
                "collectives in separate graphs. The 'disthooks' logger gives the cause at INFO"
            )
        elif self._had_graph or isinstance(error, _SKIPS):
            return
        where = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        log.info("compiling %s without capturing: %s", where, self._failure or _first_line(error))


@contextlib.contextmanager
def _not_capturing() -> Iterator[None]:
    """For the rest of this compilation. Its shape environment has a copy of the flags."""
    shapes = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    assert shapes
    shapes.settings = dataclasses.replace(
        shapes.settings, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    with capturing(False):
        yield


def _gave_up(module: Any) -> bool:
    """Whether the rest of the frame runs eagerly, as after a loop over a captured tensor."""
    return bool(module.compile_subgraph_reason.reason == "step_unsupported")


def _innermost(backend: Any) -> Any:
    """Without the wrappers of Dynamo's debugging and of its optimizer for DDP."""
    ddp = getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
    inner = ddp or getattr(backend, "_torchdynamo_orig_backend", None)
    return backend if inner is None else _innermost(inner)


def _is_pass_error(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, PassError) or _is_pass_error(getattr(error, "inner_exception", None))
    )


def _first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {error}".splitlines()[0]
