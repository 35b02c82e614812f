"""The private interfaces of autograd: the running backward pass, and the hooks of parameters."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from comms import frames


def backward_id() -> int:
    """Identifies the running backward pass. -1 where none runs that would call `after_backward`."""
    traced = sys.modules.get("torch._dynamo.compiled_autograd")
    if traced is not None and traced.in_compiled_autograd_region:
        return -1
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def running_node() -> object:
    return torch._C._current_autograd_node()


def is_in_backward_node() -> bool:
    """Whether an autograd node is running, so that `after_backward` can still add a callback."""
    return backward_id() >= 0 and torch._C._current_autograd_node() is not None


def may_trace_backward() -> bool:
    """Whether Dynamo may compute gradients without calling their parameters' hooks."""
    return getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keep_hook_first(parameter: torch.Tensor, hook: Callable[..., Any]) -> None:
    """Makes `hook` the parameter's first tensor hook. Call it again after a `swap_tensors`."""
    if hook not in tensor_hooks(parameter).values():
        trains = parameter.requires_grad  # A frozen one may thaw later.
        parameter.requires_grad_().register_hook(torch.utils.hooks.unserializable_hook(hook))
        parameter.requires_grad_(trains)
        _last_to_front(tensor_hooks(parameter))
    parameter._backward_hooks = parameter._backward_hooks  # Its setter is what tells autograd.


def keep_accumulation_hook_first(parameter: torch.Tensor, hook: Callable[..., Any]) -> None:
    if hook not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(hook)
        _last_to_front(parameter._post_accumulate_grad_hooks)


def _last_to_front(hooks: dict[int, Any]) -> None:
    """Makes the last hook run first. Autograd uses insertion order, and ignores `move_to_end`."""
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def tensor_hooks(parameter: torch.Tensor) -> dict[int, Any]:
    return parameter._backward_hooks or {}


def gradient_is_read_at_once(parameter: torch.Tensor) -> bool:
    """Whether a hook or an optimizer sees `.grad` before the backward pass ends."""
    readers = parameter._post_accumulate_grad_hooks
    return bool(readers) or hasattr(parameter, "_in_backward_optimizers")


def is_accumulating() -> bool:
    """In a leaf's hook: whether the gradient goes into `.grad`, unlike under `autograd.grad`."""
    return _will_run(torch._C._current_autograd_node()) is not None


def _will_run(leaf_node: Any) -> bool | None:
    """Whether the node will run, or None for an input of `autograd.grad`, whose hooks still do."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:
        return None


def is_plain_backward() -> bool:
    """Whether the running pass is a `backward()` without `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def leaves_of_running_node() -> dict[int, Any]:
    """The `AccumulateGrad` nodes that the running autograd function feeds, by input's place."""
    node: Any = torch._C._current_autograd_node()
    places = (place for place, needed in enumerate(getattr(node, "needs_input_grad", ())) if needed)
    edges = (edge for edge, _ in getattr(node, "next_functions", ()) if edge is not None)
    leaves = ((p, e) for p, e in zip(places, edges, strict=False) if hasattr(e, "variable"))
    plain = is_plain_backward()
    return {place: edge for place, edge in leaves if plain or _will_run(edge)}


def has_prehooks(node: Any) -> bool:
    """Whether the node has Python prehooks. Only the handle of a new one shows their table."""
    with node.register_prehook(has_prehooks) as handle:
        return len(handle.hooks_dict_ref()) > 1


def gradient_parts() -> Counter[int]:
    """How many gradients the running backward pass adds up for each leaf, by the leaf's id.

    The engine does not tell. So this walks the graph from the tensors that the pass began with,
    which are on the stack of the thread that began it. It is empty if C++ began the pass.
    """
    running, begin = running_node(), torch.autograd.graph._engine_run_backward.__code__
    stacks = (frames.outward_from(sys._getframe()), *frames.of_other_threads().values())
    for frame in (frame for stack in stacks for frame in stack if frame.f_code is begin):
        outputs = frames.locals_of(frame)["t_outputs"]
        edges = [*map(torch.autograd.graph._get_grad_fn_or_grad_acc, outputs)]
        nodes = set()
        for node in edges:  # The list grows on the way.
            if node not in nodes:
                nodes.add(node)
                edges += [edge for edge, _ in node.next_functions if edge is not None]
        if running in nodes:
            return Counter(id(edge.variable) for edge in edges if hasattr(edge, "variable"))
    return Counter()


_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_in_inner_step() -> bool:
    """In an optimizer's hook: whether another optimizer's `step` has called this one's."""
    return sum(each.f_code is _HOOKED_STEP for each in frames.outward_from(sys._getframe())) > 1


def is_transformed() -> bool:
    """Whether tensors may be stand-ins: under `torch.func`, fake tensors or `torch.jit.trace`."""
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(fake or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Stops the device's stream at this point if `condition` is false. The host does not wait."""
    torch._assert_async(condition, message)


_grad_scalers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def grad_scaler_steps() -> int | None:
    """How many steps a `GradScaler` has ended, skipped or not. None if none has scaled a loss."""
    return max(_grad_scalers.values(), default=None) if _grad_scalers else None


def _follow_grad_scalers() -> None:
    """An enabled scaler calls one of these methods at its first loss, and the other in `update`."""
    kind: Any = torch.amp.GradScaler
    initialize, check = kind._lazy_init_scale_growth_tracker, kind._check_scale_growth_tracker

    def note_and_initialize(scaler: Any, *args: Any) -> None:
        _grad_scalers[scaler] = 0
        initialize(scaler, *args)

    def count_and_check(scaler: Any, funcname: str) -> Any:
        if funcname == "update" and not torch.compiler.is_compiling():
            _grad_scalers[scaler] = _grad_scalers.get(scaler, 0) + 1
        return check(scaler, funcname)

    kind._lazy_init_scale_growth_tracker = note_and_initialize
    kind._check_scale_growth_tracker = count_and_check


_follow_grad_scalers()
