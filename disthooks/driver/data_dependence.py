"""Finds the nodes that one of Dynamo's graphs has only through capturing data-dependent values."""

import itertools
import operator
from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from disthooks.compat import tracing

_COMMUNICATING = {*tracing.COLLECTIVE_NAMESPACES, "_c10d_functional_autograd"}


def captured_part(module: GraphModule) -> list[Node]:
    """The nodes from the first one whose size or value depends on data."""
    return list(itertools.dropwhile(lambda node: not _depends_on_data(node), _calls(module)))


def reads_other_than_integer(node: Node) -> bool:
    """Whether the node reads a float or a bool from a tensor. Inductor miscompiles their use."""
    value = node.meta.get("example_value")
    reads = node.target == "item" and isinstance(value, torch.SymFloat | torch.SymBool)
    return reads and _depends_on_data(node)


def _depends_on_data(node: Node) -> bool:
    """Whether the node makes a data-dependent size, or gives such a scalar."""
    value = node.meta.get("example_value")
    scalar = isinstance(value, torch.types.py_sym_types)
    return bool(
        node.meta.get("unbacked_bindings") or (scalar and tracing.has_unbacked_symbols(value))
    )


def may_communicate(node: Node) -> bool:
    """Whether the node is a collective, or uses a DTensor that is not replicated."""
    namespace, _, op = (tracing.name_in_torch_ops(node.target) or "").partition(".")
    if namespace in _COMMUNICATING:
        return not op.startswith(("wait_tensor", "_wrap_tensor", "mesh_"))
    inputs = tracing.leaves([each.meta.get("example_value") for each in node.all_input_nodes])
    return any(
        not placement.is_replicate()
        for value in inputs
        if isinstance(value, DTensor)
        for placement in value.placements
    )


def _calls(module: GraphModule) -> Iterator[Node]:
    """The graph's calls in order, with those in checkpoints and in autograd functions."""
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            yield node
        elif node.op == "get_attr":
            body = operator.attrgetter(node.target)(module)
            if isinstance(body, GraphModule):
                yield from _calls(body)
