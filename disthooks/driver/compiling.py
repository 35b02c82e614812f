"""Puts hooks into Inductor, for one callable or for all that a thread compiles."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from comms.text import warn_once
from disthooks.compat import custom_passes, foreign, inductor, tracing
from disthooks.driver import capturing, installed, joint, lowering  # noqa: F401
from disthooks.driver.snapshot import Snapshot
from disthooks.errors import PassError
from disthooks.parallel.sharded import joint as sharded_joint

_NO_PASSES = 'the hooks cannot run while use_post_grad_passes is off, as it is in mode="lite"'
# By compilation, the installed hooks that its forward graph went through.
_forward_hooks: weakref.WeakKeyDictionary[Any, Snapshot] = weakref.WeakKeyDictionary()


def compile_with(hooks: Snapshot, target: Any, arguments: dict[str, Any]) -> Any:
    """`torch.compile(target, **arguments)`, with the hooks."""
    if (backend := arguments.get("backend")) not in (None, "inductor"):
        raise ValueError(f"hooks run inside Inductor, so the backend cannot be {backend!r}")
    capturing.enable(_wants_capture)
    return inductor.compile_through(lambda stock: _HookedInductor(hooks, stock), target, arguments)


def install(hooks: Snapshot) -> Callable[[], None]:
    """Installs the hooks on this thread. Returns the function that removes them."""
    stack = installed.thread.stack
    stack.append(hooks)
    _update_settings()

    def remove() -> None:
        if stack is not installed.thread.stack:
            raise RuntimeError("hooks must be removed by the thread that installed them")
        stack.remove(hooks)
        _update_settings()

    return remove


def install_everywhere(hooks: Snapshot) -> None:
    """Installs the hooks on all threads, for the rest of the process."""
    installed.everywhere = hooks
    _update_settings()


def _update_settings() -> None:
    capturing.enable(_wants_capture)
    hooks = installed.combine()
    for stage in custom_passes.SETTINGS:
        others = _not_ours(custom_passes.get(stage))
        alone = others[0] if len(others) == 1 else others or None
        custom_passes.set_on_this_thread(stage, _OurPass(None, stage, others) if hooks else alone)
        anywhere = installed.by_thread or installed.everywhere
        custom_passes.set_default(stage, _OurPass(None, stage, ()) if anywhere else None)


def _wants_capture(backend: Any) -> bool:
    if isinstance(backend, _HookedInductor):
        return backend.hooks.capture_data_dependent
    hooks = installed.here()
    return hooks is not None and hooks.capture_data_dependent and inductor.is_inductor(backend)


class _HookedInductor:
    """A backend for Dynamo. Equal hooks make equal backends, which share their compiled code."""

    __name__ = compiler_name = "inductor"

    def __init__(self, hooks: Snapshot, stock: Any) -> None:
        self.hooks, self._stock, self.reset = hooks, stock, stock.reset

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        options = _with_our_passes(self.hooks.inside(installed.here()), self._stock.config)
        if not custom_passes.are_on(options):
            raise ValueError(_NO_PASSES)
        return inductor.compile_graph(module, inputs, options, PassError)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, _HookedInductor)
            and self.hooks.identity == other.hooks.identity
            and self._stock == other._stock
        )

    def __hash__(self) -> int:
        return hash(_HookedInductor)


class _OurPass(foreign.GraphPass):
    """Inductor's custom pass at one stage. It runs other libraries' passes, and then the hooks.

    With no hooks of its own, it runs those that are installed for the thread that compiles.
    """

    def __init__(self, hooks: Snapshot | None, stage: str, others: Sequence[Any]) -> None:
        self._hooks, self.stage, self.others = hooks, stage, tuple(others)

    def __call__(self, graph: Graph) -> None:
        if not (hooks := self._hooks_to_run()):
            return self._run_others(graph)
        if self.stage == "joint":
            self._run_others(graph)
            joint.run(hooks.settings, graph)
            return sharded_joint.prepare(graph)
        _keep_saved_tensors()
        post = _as_list(custom_passes.get("post"))
        if self.stage == "pre" and not any(isinstance(each, _OurPass) for each in post):
            # Someone has set the post pass after `install`. Keep both their pass and ours.
            custom_passes.set_on_this_thread("post", _OurPass(self._hooks, "post", post))
        hooks.run(graph, self.stage, self._run_others if self.others else None)

    def uuid(self) -> Any:
        hooks = self._hooks_to_run()
        if hooks and not custom_passes.are_on({}):
            warn_once(_NO_PASSES)
        keyed = all(isinstance(other, foreign.GraphPass) for other in self.others)
        parts = [other.uuid() for other in self.others] if keyed else [None]
        parts.append(hooks.cache_key() if hooks else "unhooked")
        _keep_saved_tensors()
        parts.append(f"eager backward: {custom_passes.backward_is_eager()}")
        return tuple(parts) if all(parts) else None

    def _hooks_to_run(self) -> Snapshot | None:
        """The hooks for this graph. A backward graph has its forward's key, and so its hooks."""
        if self._hooks:
            return self._hooks
        compilation = tracing.compilation()
        if tracing.phase() == "backward":
            return None if compilation is None else _forward_hooks.get(compilation)
        hooks = installed.here()
        if hooks and compilation is not None:
            _forward_hooks[compilation] = hooks
            custom_passes.patch_backward(_backward_options)
        return hooks

    def _run_others(self, graph: Graph) -> None:
        for other in self.others:
            foreign.call(other, graph, tracing.phase())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_OurPass":
        return self  # Inductor copies its config often, and a hook may hold a whole model.


def _backward_options() -> dict[str, Any]:
    """Our passes, for a lazy backward graph that compiles after its hooks have been removed."""
    return _with_our_passes(None, {}) if tracing.compilation() in _forward_hooks else {}


def _keep_saved_tensors() -> None:
    """Stops an eagerly compiled backward from overwriting saved tensors. It may run twice."""
    if custom_passes.backward_is_eager() and tracing.phase() == "backward":
        custom_passes.forbid_donated_buffers()


def _with_our_passes(hooks: Snapshot | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's `options` with our passes added. The passes in them or in its config stay."""
    patches = dict(options)
    for stage, name in custom_passes.SETTINGS.items():
        others = _not_ours(custom_passes.get(stage))
        others += [other for other in _not_ours(options.get(name)) if other not in others]
        patches[name] = _OurPass(hooks, stage, others)
    return patches


def _as_list(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting] * (setting is not None)


def _not_ours(setting: Any) -> list[Any]:
    """The passes of other libraries in a setting's value."""
    lists = (each.others if isinstance(each, _OurPass) else [each] for each in _as_list(setting))
    return [other for others in lists for other in others]
