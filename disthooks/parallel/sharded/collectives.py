"""Turns the reads of sharded weights in a post-grad graph into collectives that passes know."""

import torch
from torch.fx import Graph, Node

from comms.training.shards import GATHER, SCATTER, Layout, parse_layout
from disthooks.compat.tracing import functional_ops
from disthooks.graph import moving, order
from disthooks.graph.collectives import STOCK_WAIT, source_of
from disthooks.graph.origin import GRADIENT, ORIGINS, WEIGHT, Origin
from disthooks.graph.values import call, value

aten = torch.ops.aten


def first_weight(graph: Graph) -> tuple[int, str] | None:
    """The place among the arguments of the first shard that is gathered, and its group."""
    arguments = graph.find_nodes(op="placeholder")
    for gather in graph.find_nodes(op="call_function", target=GATHER):
        for source in order.ancestors([gather], lambda node: True).intersection(arguments):
            return arguments.index(source), parse_layout(gather.args[1]).group
    return None


def expand(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in (GATHER, SCATTER)]:
        tensor, layout = node.args[0], parse_layout(node.args[1])
        with graph.inserting_before(node):
            result = (_gather if node.target is GATHER else _scatter)(tensor, layout, node)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _gather(shard: Node, layout: Layout, read: Node) -> Node:
    graph = shard.graph
    if not layout.shape:
        return call(graph, aten.clone.default, shard)
    mine = _padded(shard, layout.rows)
    _hoist(mine)
    gather = functional_ops.all_gather_into_tensor.default
    start = call(graph, gather, mine, layout.size, layout.group)
    return _first_rows(_result(start, WEIGHT, layout, read), layout.shape[0])


def _scatter(gradient: Node, layout: Layout, read: Node) -> Node:
    graph = gradient.graph
    if not layout.shape:
        start = call(graph, functional_ops.all_reduce.default, gradient, "avg", layout.group)
        return _result(start, GRADIENT, layout, read)
    whole = _padded(gradient, layout.rows * layout.size)
    scatter = functional_ops.reduce_scatter_tensor.default
    start = call(graph, scatter, whole, "avg", layout.size, layout.group)
    return _first_rows(_result(start, GRADIENT, layout, read), layout.shard_shape[0])


def _result(start: Node, role: str, layout: Layout, read: Node) -> Node:
    origin = Origin(names=(layout.name,), source=source_of(read), aliases=layout.aliases, role=role)
    start.meta.update({ORIGINS: (origin,), "stack_trace": read.meta.get("stack_trace")})
    return call(start.graph, STOCK_WAIT, start)


def _hoist(node: Node) -> None:
    """Moves a shard's cast and padding to the top, so that its gather can start anywhere.

    That takes no memory, as Inductor computes them where they are needed.
    """
    first = next(iter(node.graph.nodes))
    for each in sorted(order.ancestors([node], lambda each: each.op == "call_function")):
        if (slot := moving.insertion_point(each.all_input_nodes, first)) < each:
            slot.prepend(each)


def _padded(tensor: Node, rows: int) -> Node:
    fake = value(tensor)
    if not (missing := rows - int(fake.shape[0])):
        return tensor
    widths = [0, 0] * (fake.dim() - 1) + [0, missing]
    return call(tensor.graph, aten.constant_pad_nd.default, tensor, widths, 0)


def _first_rows(tensor: Node, rows: int) -> Node:
    if value(tensor).shape[0] == rows:
        return tensor
    return call(tensor.graph, aten.slice.Tensor, tensor, 0, 0, rows)
