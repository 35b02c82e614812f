"""Reads from one of Dynamo's graphs what it owes to capturing data-dependent values."""

import itertools
import operator
from collections.abc import Iterator

from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from disthooks.compat import tracing

_COMMUNICATING = {*tracing.COLLECTIVE_NAMESPACES, "_c10d_functional_autograd"}


def captured_part(module: GraphModule) -> list[Node]:
    """The nodes from the first one whose size or value depends on data."""
    calls = _calls(module)
    return list(itertools.dropwhile(lambda node: not node.meta.get("unbacked_bindings"), calls))


def may_communicate(node: Node) -> bool:
    """DTensor inserts its collectives only later, so any use of a divided tensor counts."""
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
    """In order, with the bodies of checkpoints, autograd functions and the like."""
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            yield node
        elif node.op == "get_attr":
            body = operator.attrgetter(node.target)(module)
            if isinstance(body, GraphModule):
                yield from _calls(body)
