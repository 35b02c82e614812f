"""Dynamo's compilation of one frame, and its flags for capturing data-dependent values."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from disthooks.compat.private import TracingContext, autograd_config, dynamo, dynamo_config
from disthooks.compat.settings import configured

_FLAGS = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops")
SKIPS = (dynamo.exc.SkipFrame, dynamo.exc.Unsupported, dynamo.exc.UserError)  # routine in Dynamo
RESTART = dynamo.exc.RestartAnalysis


class Frame(NamedTuple):
    code: CodeType
    backend: Any
    user_backend: Any  # without Dynamo's wrappers
    captures_already: bool  # by `fullgraph` or by one of the flags
    compile: Callable[[Any], Any]  # with the backend that it is given


def intercept(handler: Callable[[Frame], Any]) -> None:
    """Has `handler` compile each frame. No extension point can start over after an error."""
    stock = dynamo.convert_frame.compile_frame
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments

        def compile_with(backend: Any) -> Any:
            return stock(**{**given, "compiler_fn": backend})

        backend = given["compiler_fn"]
        captures = given["one_graph"] or any(getattr(dynamo_config, flag) for flag in _FLAGS)
        return handler(Frame(given["code"], backend, _innermost(backend), captures, compile_with))

    dynamo.convert_frame.compile_frame = compile_frame


def _innermost(backend: Any) -> Any:
    """The backend inside the wrappers of Dynamo's debugging and of its optimizer for DDP."""
    ddp = getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
    inner = ddp or getattr(backend, "_torchdynamo_orig_backend", None)
    return backend if inner is None else _innermost(inner)


def clear_up_after(error: Exception) -> None:
    """Does what Dynamo does before it traces a frame again."""
    dynamo.symbolic_convert.TensorifyState.clear()
    output = getattr(error, "_torch_dynamo_tracer_output", None)
    if clear_graph := getattr(output, "_cleanup_output_graph", None):
        clear_graph()


def capturing(on: bool = True) -> contextlib.AbstractContextManager[None]:
    return configured(dynamo_config, **dict.fromkeys(_FLAGS, on))


@contextlib.contextmanager
def no_longer_capturing() -> Iterator[None]:
    """Turns the flags off in the middle of a compilation, whose shape environment has a copy."""
    shapes = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    assert shapes
    shapes.settings = dataclasses.replace(
        shapes.settings, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    with capturing(False):
        yield


def eager_backward() -> contextlib.AbstractContextManager[None]:
    """Has a backward graph compile together with its forward."""
    return configured(autograd_config, force_non_lazy_backward_lowering=True)


def leaves_rest_uncompiled(module: Any) -> bool:
    """Whether the frame runs eagerly behind this graph, as after a loop over a captured tensor."""
    return bool(module.compile_subgraph_reason.reason == "step_unsupported")
