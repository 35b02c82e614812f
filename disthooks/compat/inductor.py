"""Compiles with hooks: one callable through a backend of ours, or all that a thread compiles."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from disthooks.compat import frames, lowering, slots  # noqa: F401
from disthooks.compat.frames import capturing
from disthooks.compat.private import BackendCompilerFailed, InductorWrapper, aot_autograd, dynamo
from disthooks.compat.private_inductor import compiler, config
from disthooks.compat.slots import Passes
from disthooks.errors import PassError


class _Backend:
    """Inductor with our slots filled. Equal hooks make equal backends, which share their code."""

    __name__ = compiler_name = "inductor"

    def __init__(self, hooks: Passes, inductor: Any) -> None:
        self.hooks, self._inductor = hooks, inductor
        self.reset = inductor.reset

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        # Unlike the config, these reach a lazy backward.
        patches = slots.filled(self.hooks.inside(slots.installed_here()), self._inductor.config)
        if not patches.get("use_post_grad_passes", config.use_post_grad_passes):
            raise ValueError(slots.NO_PASSES)
        inner = unwrapping(PassError)(compiler().compile_fx_inner)
        # Undoing a patch would pin the slots' old values on this thread, and hide `install`'s.
        return contextvars.copy_context().run(
            compiler().compile_fx, module, inputs, inner_compile=inner, config_patches=patches
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, _Backend)
            and self.hooks.identity == other.hooks.identity
            and self._inductor == other._inductor
        )

    def __hash__(self) -> int:
        return hash(_Backend)


def compile_with(hooks: Passes, target: Any, arguments: dict[str, Any]) -> Any:
    """What `torch.compile` does, with our backend."""
    rest = dict(arguments)
    if (backend := rest.pop("backend", None)) not in (None, "inductor"):
        raise ValueError(f"hooks run inside Inductor, so the backend cannot be {backend!r}")
    mode, options = rest.pop("mode", None), dict(rest.pop("options", None) or {})
    if guard_filter := options.pop("guard_filter_fn", None):
        rest["guard_filter_fn"] = guard_filter
    rest.pop("name", None)
    inductor = InductorWrapper(mode, options, rest.get("dynamic"))
    fullgraph = rest.pop("fullgraph", False)
    frames.try_capturing(_wants_capture)
    return dynamo.optimize(_Backend(hooks, inductor), nopython=fullgraph, **rest)(target)


def install(hooks: Passes) -> Callable[[], None]:
    """Returns the function that undoes it."""
    frames.try_capturing(_wants_capture)
    return slots.install(hooks)


def install_everywhere(hooks: Passes) -> None:
    frames.try_capturing(_wants_capture)
    slots.install_everywhere(hooks)


def _wants_capture(backend: Any) -> bool:
    if isinstance(backend, _Backend):
        return backend.hooks.capture_data_dependent
    hooks = slots.installed_here()
    is_inductor = isinstance(backend, InductorWrapper) or backend is dynamo.lookup_backend(
        "inductor"
    )
    return hooks is not None and hooks.capture_data_dependent and is_inductor


def is_compiling() -> bool:
    """Whether any thread is inside the compiler."""
    lock = dynamo.convert_frame.compile_lock
    if free := lock.acquire(blocking=False):
        lock.release()
    return not free


@contextlib.contextmanager
def unwrapping(kind: type[BaseException]) -> Iterator[None]:
    """Dynamo wraps whatever a backend raises. Let `kind` out as itself."""
    try:
        yield
    except BackendCompilerFailed as error:
        if not isinstance(error, kind) and isinstance(error.inner_exception, kind):
            raise error.inner_exception from error.inner_exception.__cause__
        raise


class _Traced(Exception):
    def __init__(self, module: GraphModule) -> None:
        self.module = module


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> GraphModule:
    """The functional ATen graph of a call, which is not run."""

    def stop(module: GraphModule, _: Any) -> None:
        raise _Traced(module)

    backend = aot_autograd(fw_compiler=stop, keep_inference_input_mutations=True)
    try:
        with unwrapping(_Traced), capturing(), torch.no_grad():
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    except _Traced as traced:
        return traced.module
    raise ValueError(f"{function!r} does no work on tensors, so it has no graph")
