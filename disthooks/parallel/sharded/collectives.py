"""Turns the reads of sharded weights in a post-grad graph into collectives that passes know."""

from typing import Any

import torch
from torch.fx import Graph, Node

from comms.training.shards.layout import Layout, parse_layout
from comms.training.shards.ops import GATHER, KEPT, SCATTER
from disthooks.compat.tracing import functional_ops, gradient_places
from disthooks.graph import moving, order
from disthooks.graph.collectives import STOCK_WAIT, Collective, find_collectives, source_of
from disthooks.graph.emitting import respecify
from disthooks.graph.origin import GRADIENT, ORIGINS, WEIGHT, Origin
from disthooks.graph.values import call, value

aten = torch.ops.aten
_UNPADS = "disthooks_unpads"  # in the meta of the slice that drops the padding


def first_weight(graph: Graph, is_backward: bool) -> tuple[int, str] | None:
    """The place among the arguments of the first shard that is read, and its group.

    It is asked for where a weight first takes part in a collective: a kept one only in backward.
    """
    arguments = graph.find_nodes(op="placeholder")
    for gather in graph.find_nodes(op="call_function", target=KEPT if is_backward else GATHER):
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


def make_conditional(graph: Graph) -> list[tuple[int, str]]:
    """Lets `no_sync` skip the reduce-scatters whose results only leave the backward graph.

    Returns the slot and the name of each of their gradients.
    """
    results: Any = graph.output_node().args[0]
    slot_of = {results[at]: slot for slot, at in gradient_places(graph).items() if results[at]}
    found: list[tuple[int, str]] = []
    for collective in find_collectives(graph):
        slots = [slot_of.get(_only_end(result, results)) for result in collective.results]
        if _averages_gradients(collective) and None not in slots:
            respecify(collective, slots="+".join(map(str, slots)), direct=1)
            found += zip(slots, collective.parameters, strict=True)  # type: ignore[arg-type]
    return found


def _averages_gradients(collective: Collective) -> bool:
    is_ours = all(each.role == GRADIENT and len(each.names) == 1 for each in collective._origins)
    is_plain = (collective.kind, collective.op) == ("reduce_scatter", "avg")
    return is_ours and is_plain and not collective._spec.slots


def _only_end(node: Node | None, results: list[Any]) -> Node | None:
    """The result of the graph that `node` becomes without its padding, if nothing else reads it."""
    if node and len(node.users) == 1 and _UNPADS in (user := next(iter(node.users))).meta:
        node = user
    return node if node and len(node.users) == 1 and results.count(node) == 1 else None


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
    first = call(tensor.graph, aten.slice.Tensor, tensor, 0, 0, rows)
    first.meta[_UNPADS] = True
    return first
