"""The inside of `torch.compile`: its backend for Inductor, and tracing without compiling."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from disthooks.compat.frames import capturing
from disthooks.compat.private import BackendCompilerFailed, InductorWrapper, aot_autograd, dynamo
from disthooks.compat.private_inductor import compiler


def compile_through(wrap: Callable[[Any], Any], target: Any, arguments: dict[str, Any]) -> Any:
    """`torch.compile(target, **arguments)`, with `wrap(its backend)` as the backend."""
    rest = {key: value for key, value in arguments.items() if key not in ("backend", "name")}
    mode, options = rest.pop("mode", None), dict(rest.pop("options", None) or {})
    if guard_filter := options.pop("guard_filter_fn", None):
        rest["guard_filter_fn"] = guard_filter
    backend = wrap(InductorWrapper(mode, options, rest.get("dynamic")))
    fullgraph = rest.pop("fullgraph", False)
    return dynamo.optimize(backend, nopython=fullgraph, **rest)(target)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any], kind: type[Exception]
) -> Any:
    """Compiles with `options`, which reach a lazy backward too. Errors of `kind` pass unwrapped."""
    inner = _unwrapping(kind)(compiler().compile_fx_inner)
    # Undoing the options would fix the old values on this thread, and hide any later default.
    return contextvars.copy_context().run(
        compiler().compile_fx, module, inputs, inner_compile=inner, config_patches=options
    )


def is_inductor(backend: Any) -> bool:
    return isinstance(backend, InductorWrapper) or backend is dynamo.lookup_backend("inductor")


def is_compiling() -> bool:
    """Whether any thread is inside the compiler."""
    lock = dynamo.convert_frame.compile_lock
    if free := lock.acquire(blocking=False):
        lock.release()
    return not free


@contextlib.contextmanager
def _unwrapping(kind: type[BaseException]) -> Iterator[None]:
    """Dynamo wraps whatever a backend raises. Let `kind` out as itself."""
    try:
        yield
    except BackendCompilerFailed as error:
        if not isinstance(error, kind) and isinstance(error.inner_exception, kind):
            raise error.inner_exception from error.inner_exception.__cause__
        raise


class _GraphReady(Exception):
    def __init__(self, module: GraphModule) -> None:
        self.module = module


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    """The functional ATen graph of a call, which is not run."""

    def stop(module: GraphModule, _: Any) -> None:
        raise _GraphReady(module)

    backend = aot_autograd(fw_compiler=stop, keep_inference_input_mutations=True)
    try:
        with _unwrapping(_GraphReady), capturing(), torch.no_grad():
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    except _GraphReady as traced:
        return traced.module
    raise ValueError(f"{function!r} does no work on tensors, so it has no graph")
