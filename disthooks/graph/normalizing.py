"""Rewrites a program's coalesced collectives and broadcasts into the form that passes expect."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from disthooks.compat import symbolic, tracing
from disthooks.graph.collectives import STOCK_WAIT
from disthooks.graph.groups import memberships
from disthooks.graph.origin import ORIGINS
from disthooks.graph.values import call, value

aten, _c10d = torch.ops.aten, tracing.functional_ops
_BROADCAST = _c10d.broadcast.default
_LIST_WAIT = "_c10d_functional.wait_tensors.default"  # by name, since older versions lack the op
# Each takes the same arguments as its coalesced form, but for one tensor in place of a list.
_SINGLE: dict[Any, Any] = {
    _c10d.all_reduce_coalesced.default: _c10d.all_reduce.default,
    _c10d.all_gather_into_tensor_coalesced.default: _c10d.all_gather_into_tensor.default,
    _c10d.reduce_scatter_tensor_coalesced.default: _c10d.reduce_scatter_tensor.default,
}
SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def normalize(graph: Graph) -> None:
    """Gives each tensor of a coalesced collective a collective of its own. `bucket` rejoins them.

    A graph that has been through passes stays as it is, since a hook may have coalesced them.
    """
    nodes = [node for node in graph.nodes if node.target in _SINGLE or node.target is _BROADCAST]
    if not nodes or any(ORIGINS in node.meta for node in graph.nodes):
        return
    groups = memberships()
    for node in nodes:
        if node.kwargs or not isinstance(group := node.args[-1], str) or group not in groups:
            continue
        if node.target in _SINGLE:
            _wait_for_each(node)
            _split(node)
        elif _is_awaited(node) and not symbolic.is_surely_contiguous(value(node)):
            _make_broadcast_contiguous(node)


def _is_awaited(result: Node) -> bool:
    """Whether the graph waits for a collective's result, and reads it in no other way."""
    readers = {user.target for user in result.users}
    return STOCK_WAIT in readers and readers <= {STOCK_WAIT, *SIZE_QUERIES}


def _wait_for_each(coalesced: Node) -> None:
    """Gives each result its own wait, where torch has traced one wait for the whole list."""
    graph, readers = coalesced.graph, {user for pick in coalesced.users for user in pick.users}
    for joint in sorted(r for r in readers if tracing.name_in_torch_ops(r.target) == _LIST_WAIT):
        awaited: Any = joint.args[0]
        with graph.inserting_before(joint):
            waits: Any = [call(graph, STOCK_WAIT, each) for each in awaited]
        for pick in list(joint.users):
            pick.replace_all_uses_with(waits[pick.args[1]])
            graph.erase_node(pick)
        graph.erase_node(joint)


def _split(coalesced: Node) -> None:
    graph, picks = coalesced.graph, list(coalesced.users)
    arguments: Any = coalesced.args
    tensors, *rest = arguments
    if not all(pick.target is operator.getitem and _is_awaited(pick) for pick in picks):
        return
    by_place: Any = {pick.args[1]: pick for pick in picks}
    if not len(picks) == len(by_place) == len(tensors):
        return
    for place, tensor in enumerate(tensors):
        with graph.inserting_before(coalesced):
            start = call(graph, _SINGLE[coalesced.target], tensor, *rest)
        start.meta["stack_trace"] = coalesced.meta.get("stack_trace")
        _take_over(by_place[place], start, tensor)
    graph.erase_node(coalesced)


def _make_broadcast_contiguous(old: Node) -> None:
    """PyTorch traces a broadcast's result with the input's strides. Our ops give other ones."""
    graph, (tensor,) = old.graph, old.all_input_nodes
    with graph.inserting_before(old):
        dense = call(graph, aten.clone.default, tensor, memory_format=torch.contiguous_format)
        start = call(graph, _BROADCAST, dense, *old.args[1:])
    start.meta["stack_trace"] = old.meta.get("stack_trace")
    _take_over(old, start, tensor)


def _take_over(old: Node, start: Node, tensor: Node) -> None:
    """Has the waits for `old` wait for `start`. Their readers still get the traced strides."""
    graph, keeps_shape = old.graph, start.target in (_BROADCAST, _c10d.all_reduce.default)
    is_strided = keeps_shape and not symbolic.is_surely_contiguous(value(old))
    for user in list(old.users) if is_strided else ():
        with graph.inserting_before(user):
            result = call(graph, aten.empty_like.default, tensor)
            if user.target is STOCK_WAIT:
                result = call(graph, aten.copy.default, result, call(graph, STOCK_WAIT, start))
        if user.target is STOCK_WAIT:
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        else:
            user.replace_input_with(old, result)
    old.replace_all_uses_with(start)
    graph.erase_node(old)
