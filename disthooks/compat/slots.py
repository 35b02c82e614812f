"""What we put into Inductor's slots for custom passes, and which hooks a thread has installed."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.fx import Graph

from comms.compat import autograd
from comms.text import warn_once
from disthooks.compat import foreign, tracing
from disthooks.compat.private import UNSET, autograd_config
from disthooks.compat.private_inductor import compiler, config, custom_graph_pass
from disthooks.compat.settings import configured


class Passes(Protocol):
    """What the slots need of the hooks that fill them."""

    identity: object  # equal for hooks that compile alike
    capture_data_dependent: bool

    def prepare(self, graph: Graph) -> None: ...

    def run(self, graph: Graph, stage: str, others: Callable[[Graph], None] | None) -> None: ...

    def cache_key(self) -> str | None: ...

    def inside(self, outer: Any) -> "Passes": ...


NO_PASSES = 'the hooks cannot run while use_post_grad_passes is off, as it is in mode="lite"'
_SLOTS = {
    "joint": "joint_custom_post_pass",
    "pre": "post_grad_custom_pre_pass",
    "post": "post_grad_custom_post_pass",
}
# By compilation, the installed hooks that its forward graph went through.
_forward_hooks: weakref.WeakKeyDictionary[Any, Passes] = weakref.WeakKeyDictionary()


class _Slot(custom_graph_pass.CustomGraphPass):
    """Runs the other libraries' passes that wanted the slot, and then ours.

    With no hooks of its own, it runs those that are installed for the thread that compiles.
    """

    def __init__(self, hooks: Passes | None, stage: str, others: Sequence[Any]) -> None:
        self._hooks, self.stage, self.others = hooks, stage, tuple(others)

    def __call__(self, graph: Graph) -> None:
        if not (hooks := self._hooks_to_run()):
            return self._run_others(graph)
        if self.stage == "joint":
            self._run_others(graph)
            return hooks.prepare(graph)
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
            warn_once(NO_PASSES)
        keyed = all(isinstance(other, custom_graph_pass.CustomGraphPass) for other in self.others)
        parts = [other.uuid() for other in self.others] if keyed else [None]
        parts.append(hooks.cache_key() if hooks else "unhooked")
        parts.append(f"eager backward: {_keep_saved_tensors()}")
        return tuple(parts) if all(parts) else None

    def _hooks_to_run(self) -> Passes | None:
        """A backward is cached under its forward's key, so it gets the hooks that that one had."""
        if self._hooks:
            return self._hooks
        compilation = tracing.compilation()
        if tracing.phase() == "backward":
            return None if compilation is None else _forward_hooks.get(compilation)
        hooks = installed_here()
        if hooks and compilation is not None:
            _forward_hooks[compilation] = hooks
            _follow_into_backward()
        return hooks

    def _run_others(self, graph: Graph) -> None:
        for other in self.others:
            foreign.call(other, graph, tracing.phase())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Slot":
        return self  # Inductor copies its config often, and a hook may hold a whole model.


def _keep_saved_tensors() -> bool:
    """A backward that compiles early cannot know whether its graph will be retained.

    So it must not overwrite saved tensors, as Inductor would. True if it compiles early.
    """
    early = autograd_config.force_non_lazy_backward_lowering
    metadata = getattr(tracing.compilation(), "fw_metadata", None)
    if early and metadata and tracing.phase() == "backward" and metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()  # With tensor subclasses, a second record has this list.
    return bool(early)


def _as_list(slot: Any) -> list[Any]:
    return [] if slot is None else list(slot) if isinstance(slot, list | tuple) else [slot]


def _not_ours(slot: Any) -> list[Any]:
    """The passes in a slot that are not ours."""
    each = _as_list(slot)
    return [other for one in each for other in (one.others if isinstance(one, _Slot) else [one])]


def filled(hooks: Passes | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's `options` with our slots filled. Passes in them or in the config stay."""
    patches = dict(options)
    for stage, name in _SLOTS.items():
        others = _not_ours(getattr(config, name))
        others += [other for other in _not_ours(options.get(name)) if other not in others]
        patches[name] = _Slot(hooks, stage, others)
    return patches


@functools.cache
def _follow_into_backward() -> None:
    """A lazy backward may compile after `remove`, when the slots are empty again.

    Dynamo's compile callbacks cannot refill them: `torch.compiler.reset` drops the callbacks, and
    they are not called while another thread compiles.
    """
    compile_backward = compiler().compile_fx_backward

    @functools.wraps(compile_backward)
    def with_slots(*args: Any, **kwargs: Any) -> Any:
        if tracing.compilation() not in _forward_hooks:
            return compile_backward(*args, **kwargs)
        with configured(config, **filled(None, {})):
            return compile_backward(*args, **kwargs)

    compiler().compile_fx_backward = with_slots  # type: ignore[attr-defined]


class _Installed(threading.local):
    """The hooks that this thread has installed."""

    def __init__(self) -> None:
        self.stack: list[Passes] = []

    def apply(self) -> None:
        hooks = _everywhere
        for inner in self.stack:
            hooks = inner.inside(hooks)
        _by_thread.pop(threading.get_ident(), None)
        if hooks and self.stack:
            _by_thread[threading.get_ident()] = hooks
        for stage, name in _SLOTS.items():
            others = _not_ours(getattr(config, name))
            alone = others[0] if len(others) == 1 else others or None
            setattr(config, name, _Slot(None, stage, others) if hooks else alone)
            # Each thread has a config of its own. This default is what autograd's threads see.
            entry = config._config[name]  # type: ignore[attr-defined]
            entry.env_value_default = _Slot(None, stage, ()) if _by_thread or _everywhere else UNSET


_thread = _Installed()
_by_thread: dict[int, Passes] = {}  # each thread's stack as one, the latest to change last
_everywhere: Passes | None = None  # the hooks under all stacks


def installed_here() -> Passes | None:
    """On a GPU, autograd runs backward passes on threads of its own, which install nothing.

    What compiles there, as under reentrant checkpointing, gets the hooks that were installed last.
    """
    if _thread.stack:
        return _by_thread[threading.get_ident()]
    everyones = list(_by_thread.values())
    return everyones[-1] if everyones and autograd.backward_id() >= 0 else _everywhere


def install_everywhere(hooks: Passes) -> None:
    """On all threads, for the rest of the process."""
    global _everywhere
    _everywhere = hooks
    _thread.apply()


def install(hooks: Passes) -> Callable[[], None]:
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
