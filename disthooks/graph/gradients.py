"""Turns the labels that `data_parallel` leaves in a backward graph into all-reduces."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from comms.gradients import ADD_ACCUMULATED, LABEL, MARK_AVERAGED
from comms.spec import Spec
from disthooks.compat import tracing
from disthooks.graph.collectives import (
    ORIGINS,
    STOCK,
    STOCK_WAIT,
    Origin,
    find_collectives,
    source_of,
)
from disthooks.graph.values import call, value

aten = torch.ops.aten
# How autograd gathers the gradients of one parameter on their way out of the graph.
_GATHERING = {
    aten.add.Tensor,
    aten.alias.default,
    aten.clone.default,
    aten.reshape.default,
    aten.view.default,
}


def average_labelled(graph: Graph, outermost: bool) -> list[int]:
    """Returns the positions of the graph's results that are now averaged gradients.

    The all-reduce goes on the finished gradient, so a parameter that the graph uses many times is
    averaged once. A label that leads to no result is just removed: `comms.gradients` averages
    whatever reaches a parameter unmarked.
    """
    labels = graph.find_nodes(op="call_function", target=LABEL)
    if not labels:
        return []
    output = graph.output_node()
    totals = {_total(label, output): label for label in labels} if outermost else {}
    means = {t: _average(t, label) for t, label in totals.items() if t and value(t).numel()}
    results: Any = output.args[0]
    output.update_arg(0, tuple(means.get(result, result) for result in results))
    for label in labels:
        label.replace_all_uses_with(label.args[0])
        graph.erase_node(label)
    return [index for index, result in enumerate(results) if result in means]


def _total(node: Node, output: Node) -> Node | None:
    while len(node.users) == 1:
        (user,) = node.users
        if user is output:
            return node
        if user.target not in _GATHERING:
            break
        node = user
    return None


def _average(total: Node, label: Node) -> Node:
    graph = total.graph
    _, name, group, order, parameter = label.args
    assert isinstance(order, list)
    permuted = order != sorted(order)
    # Ranks must not differ in either of these, so both are part of the name.
    name = f"{name}{f' (dims {order})' if permuted else ''}{' (with no_sync)' if parameter else ''}"
    with graph.inserting_before(total.next):
        mine = call(graph, ADD_ACCUMULATED, total, parameter) if parameter else total
        if permuted:  # In memory order, as for channels_last, so that nothing is copied.
            mine = call(graph, aten.permute.default, mine, order)
        start = call(graph, tracing.functional_ops.all_reduce.default, mine, "avg", group)
        start.meta[ORIGINS] = (Origin(names=(name,), source=source_of(label), is_gradient=True),)
        mean = call(graph, STOCK_WAIT, start)
        if permuted:
            mean = call(graph, aten.permute.default, mean, [order.index(d) for d in sorted(order)])
    return mean


def scale_then_sum(graph: Graph) -> None:
    """Turns the exact averages of a GPU's gradients into sums, which NVLink SHARP can take.

    In the graph, the scaling fuses with a cast or a reduction that ends a gradient. The backend
    would take a pass of its own for it. Shared memory and the codecs scale at no cost.
    """
    for each in find_collectives(graph):
        spec, node = each._spec, each.node
        if spec.op == "avg" and each._origin.is_gradient and not _scales_freely(spec):
            with graph.inserting_before(node):
                shares = [call(graph, aten.mul.Tensor, x, 1 / spec.size) for x in each.inputs]
            if node.target in STOCK:
                node.args = (shares[0], "sum", *node.args[2:])
            else:
                node.args = (shares, str(replace(spec, op="sum")), *node.args[2:])


def _scales_freely(spec: Spec) -> bool:
    return spec.device == "cpu" or bool(spec.codec) or spec.size == 1


def mark_averaged(graph: Graph, positions: list[int]) -> None:
    if positions:
        output = graph.output_node()
        with graph.inserting_before(output):
            call(graph, MARK_AVERAGED, [output.args[0][index] for index in positions])  # type: ignore[index]
