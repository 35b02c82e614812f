"""Puts a pipeline into Inductor's two post-grad slots, for one callable or for a thread."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, GraphModule

from comms import compat
from comms.text import warn_once
from disthooks.compat import lowering, tracing  # noqa: F401
from disthooks.compat.private import (
    UNSET,
    BackendCompilerFailed,
    InductorWrapper,
    aot_autograd,
    autograd_config,
    dynamo,
    dynamo_config,
)
from disthooks.compat.private_inductor import compiler, config, custom_graph_pass
from disthooks.errors import PassError

if TYPE_CHECKING:
    from disthooks.hooks import Hooks

_SLOTS = {"pre": "post_grad_custom_pre_pass", "post": "post_grad_custom_post_pass"}
_CAPTURE = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
_INFERENCE_AWARE = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())
_NO_PASSES = 'the hooks cannot run while use_post_grad_passes is off, as it is in mode="lite"'
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()  # compilations whose forward we saw


class _Slot(custom_graph_pass.CustomGraphPass):
    """Runs the other libraries' passes that wanted the slot, and then ours.

    With no hooks of its own, it runs those that are installed for the thread that compiles.
    """

    def __init__(self, hooks: "Hooks | None", stage: str, others: Sequence[Any]) -> None:
        self._hooks, self.stage, self.others = hooks, stage, tuple(others)

    def __call__(self, graph: Graph) -> None:
        if not (hooks := self._hooks_to_run()):
            return self._run_others(graph)
        _keep_saved_tensors()
        others = self._run_others if self.others else None
        post = getattr(config, _SLOTS["post"])
        if self.stage == "pre" and not any(isinstance(each, _Slot) for each in _as_list(post)):
            # Someone assigned to the other slot after `install`. Keep both their pass and ours.
            setattr(config, _SLOTS["post"], _Slot(self._hooks, "post", _as_list(post)))
        hooks.run(graph, self.stage, others)

    def uuid(self) -> Any:
        hooks = self._hooks_to_run()
        if hooks and not config.use_post_grad_passes:
            warn_once(_NO_PASSES)
        keyed = all(isinstance(other, custom_graph_pass.CustomGraphPass) for other in self.others)
        parts = [other.uuid() for other in self.others] if keyed else [None]
        parts.append(hooks.cache_key() if hooks else "unhooked")
        parts.append(f"eager backward: {_keep_saved_tensors()}")
        return tuple(parts) if all(parts) else None

    def _hooks_to_run(self) -> "Hooks | None":
        """None for the late backward of a forward that compiled without us, whose key it has."""
        hooks, compilation = self._hooks or _installed_here(), tracing.compilation()
        if hooks and compilation is not None and tracing.phase() != "backward":
            _hooked.add(compilation)
        return hooks if compilation is None or compilation in _hooked else None

    def _run_others(self, graph: Graph) -> None:
        for other in self.others:
            if isinstance(other, _INFERENCE_AWARE):
                other(graph, is_inference=tracing.phase() == "inference")
            else:
                other(graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Slot":
        return self  # Inductor copies its config often, and a hook may hold a whole model.


def _keep_saved_tensors() -> bool:
    """A backward that compiles early cannot know whether its graph will be retained.

    So it must not overwrite saved tensors, as Inductor would. True if it compiles early.
    """
    early = autograd_config.force_non_lazy_backward_lowering
    metadata = getattr(tracing.compilation(), "fw_metadata", None)
    if early and metadata and tracing.phase() == "backward" and metadata.bw_donated_idxs:
        metadata.bw_donated_idxs = []
    return bool(early)


def _as_list(slot: Any) -> list[Any]:
    return [] if slot is None else list(slot) if isinstance(slot, list | tuple) else [slot]


def _foreign(slot: Any) -> list[Any]:
    """The passes in a slot that are not ours."""
    each = _as_list(slot)
    return [other for one in each for other in (one.others if isinstance(one, _Slot) else [one])]


class _Backend:
    """Inductor with our slots filled. Equal hooks make equal backends, which share their code."""

    __name__ = compiler_name = "inductor"

    def __init__(self, hooks: "Hooks", inductor: Any) -> None:
        self._hooks, self._inductor = hooks, inductor
        self.reset = inductor.reset
        if hooks.capture_data_dependent:
            self.backend_ctx_ctor = _Capturing

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        hooks = self._hooks.inside(_installed_here())
        patches = dict(self._inductor.config)  # Unlike the config, these reach a lazy backward.
        if not patches.get("use_post_grad_passes", config.use_post_grad_passes):
            raise ValueError(_NO_PASSES)
        for stage, name in _SLOTS.items():
            others = _foreign(getattr(config, name))
            others += [other for other in _foreign(patches.get(name)) if other not in others]
            patches[name] = _Slot(hooks, stage, others)
        inner = unwrapping(PassError)(compiler().compile_fx_inner)
        # Undoing a patch would pin the slots' old values on this thread, and hide `install`'s.
        return contextvars.copy_context().run(
            compiler().compile_fx, module, inputs, inner_compile=inner, config_patches=patches
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, _Backend)
            and self._hooks.identity == other._hooks.identity
            and self._inductor == other._inductor
        )

    def __hash__(self) -> int:
        return hash(_Backend)


class _Capturing:
    """Entered on every call of a compiled function, so it avoids `config.patch`, which is slow."""

    _patch = staticmethod(dynamo_config._make_closure_patcher(**_CAPTURE))

    def __enter__(self) -> None:
        self._revert = self._patch()

    def __exit__(self, *error: object) -> None:
        self._revert()


def capturing() -> Any:
    return dynamo_config.patch(_CAPTURE)


def compile_with(hooks: "Hooks", target: Any, arguments: dict[str, Any]) -> Any:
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
    return dynamo.optimize(_Backend(hooks, inductor), nopython=fullgraph, **rest)(target)


class _Installed(threading.local):
    """The hooks that this thread has installed."""

    def __init__(self) -> None:
        self.stack: list[Hooks] = []
        self._saved: list[tuple[Any, str, Any]] = []

    def apply(self) -> None:
        for module, name, value in self._saved:
            setattr(module, name, value)
        self._saved = []
        hooks = None
        for inner in self.stack:
            hooks = inner.inside(hooks)
        _by_thread.pop(threading.get_ident(), None)
        if hooks:
            _by_thread[threading.get_ident()] = hooks
        for stage, name in _SLOTS.items():
            others = _foreign(getattr(config, name))
            alone = others[0] if len(others) == 1 else others or None
            setattr(config, name, _Slot(None, stage, others) if hooks else alone)
            # Each thread has a config of its own. This default is what autograd's threads see.
            entry = config._config[name]  # type: ignore[attr-defined]
            entry.env_value_default = _Slot(None, stage, ()) if _by_thread else UNSET
        if hooks:
            # A lazy backward may compile after `remove`, and so unhooked.
            self._set(autograd_config, force_non_lazy_backward_lowering=True)
            self._set(dynamo_config, **(_CAPTURE if hooks.capture_data_dependent else {}))

    def _set(self, module: Any, **values: Any) -> None:
        for name, value in values.items():
            self._saved.append((module, name, getattr(module, name)))
            setattr(module, name, value)


_thread = _Installed()
_by_thread: "dict[int, Hooks]" = {}  # each thread's stack as one, the latest to change last


def _installed_here() -> "Hooks | None":
    """On a GPU, autograd runs backward passes on threads of its own, which install nothing.

    What compiles there, as under reentrant checkpointing, gets the hooks that were installed last.
    """
    if _thread.stack:
        return _by_thread[threading.get_ident()]
    everyones = list(_by_thread.values())
    return everyones[-1] if everyones and compat.backward_id() >= 0 else None


def install(hooks: "Hooks") -> Callable[[], None]:
    """Returns the function that undoes it."""
    stack = _thread.stack
    stack.append(hooks)
    _thread.apply()

    def remove() -> None:
        if stack is not _thread.stack:
            raise RuntimeError("hooks must be removed by the thread that installed them")
        stack.remove(hooks)
        _thread.apply()

    return remove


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
