"""The private interfaces of autograd: the running backward pass, and the hooks of parameters."""

import sys
from collections.abc import Callable
from typing import Any

import torch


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
    """Unlike in a callback at the end of the pass, `after_backward` still comes in time here."""
    return backward_id() >= 0 and torch._C._current_autograd_node() is not None


def may_trace_backward() -> bool:
    """With this setting, Dynamo computes gradients with none of their parameters' hooks."""
    return getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keep_hook_first(parameter: torch.Tensor, hook: Callable[..., Any]) -> None:
    """See that `hook` leads the parameter's tensor hooks, and fires even after a `swap_tensors`."""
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
    """Autograd goes by the order of insertion, which `move_to_end` does not change."""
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
    """None for an input of `autograd.grad`, whose hooks run although its node does not."""
    try:
        return torch._C._will_engine_execute_node(leaf_node)
    except RuntimeError:
        return None


def leaves_of_running_node() -> dict[int, torch.Tensor]:
    """The leaves whose `.grad` the running autograd function adds to, by place among its inputs."""
    node: Any = torch._C._current_autograd_node()
    places = (place for place, needed in enumerate(getattr(node, "needs_input_grad", ())) if needed)
    edges = (edge for edge, _ in getattr(node, "next_functions", ()) if edge is not None)
    leaves = ((p, e) for p, e in zip(places, edges, strict=False) if hasattr(e, "variable"))
    plain = torch.autograd._is_checkpoint_valid()  # It is a `backward()` without `inputs`.
    return {place: edge.variable for place, edge in leaves if plain or _will_run(edge)}
