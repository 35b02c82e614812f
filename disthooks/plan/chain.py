"""Links all of our ops in a graph, so that no compiler can change their order."""

import operator

from torch.fx import Graph, Node

from comms.dispatch import ops
from disthooks.graph import order, values
from disthooks.graph.collectives import CHAINED, OURS, STARTS, WAITS


def chain(graph: Graph) -> None:
    """Make each `comms` op depend on the one before, after joining starts to their waits."""
    for start in starts(graph):
        # With no work between the start and the wait, one call is cheaper than two.
        if start.target in OURS and not order.hides_behind_work(start, next(iter(start.users))):
            join(start)
    previous = None
    for node in list(graph.nodes):
        if node.target in CHAINED:
            # AOTInductor cannot pass an empty list to a collective, so the first lists its input.
            after = [_as_tensor(previous)] if previous else node.all_input_nodes[:1]
            if previous or node.target is not ops.CHECK:
                node.update_arg(len(node.args) - 1, after)
            previous = node


def starts(graph: Graph) -> list[Node]:
    """The collectives, ours or PyTorch's, whose one reader is their wait."""
    found = (node for node in graph.nodes if node.target in STARTS)
    return [n for n in found if len(n.users) == 1 and next(iter(n.users)).target in WAITS]


def join(start: Node) -> None:
    """Wait for a collective as soon as it has started. One of ours becomes a single op."""
    (wait,) = start.users
    start.append(wait)
    if start.target in OURS:
        wait.target, wait.args = ops.BLOCKING[OURS[start.target]], start.args
        wait.meta = {**start.meta, "val": wait.meta["val"]}
        start.graph.erase_node(start)


def _as_tensor(node: Node) -> Node:
    if not isinstance(values.value(node), list):
        return node
    # Reuse its first result's node: an exported program cannot be saved with two for one result.
    result = min((user for user in node.users if user.target is operator.getitem), default=None)
    result = result or values.call(node.graph, operator.getitem, node, 0)
    node.append(result)
    return result
