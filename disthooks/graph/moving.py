"""Changes the order of a graph's nodes, within what their dependencies allow."""

import graphlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from torch.fx import Graph, Node

from disthooks.graph import order
from disthooks.graph.collectives import WAITS
from disthooks.graph.order import Dependencies

T = TypeVar("T")


def sort(graph: Graph, edges: dict[Node, list[Node]] | None = None) -> None:
    """Delay each node that comes before one that it needs, and move nothing else."""
    try:
        _rearrange(graph, stable_order(edges or Dependencies(graph).edges()))
    except graphlib.CycleError as error:
        raise ValueError(
            f"{error.args[1][0]} depends on a cycle, as when a node is replaced by one that is "
            "computed from its readers"
        ) from None


def stable_order(predecessors: Mapping[T, Iterable[T]]) -> list[T]:
    """The keys in topological order, and otherwise in their own. Raises `graphlib.CycleError`."""
    items, position = list(predecessors), {item: at for at, item in enumerate(predecessors)}
    sorter, ordered = graphlib.TopologicalSorter(predecessors), []
    ready: list[int] = []
    sorter.prepare()
    while sorter.is_active():
        for item in sorter.get_ready():
            heapq.heappush(ready, position[item])
        ordered.append(items[heapq.heappop(ready)])
        sorter.done(ordered[-1])
    return ordered


def _rearrange(graph: Graph, ordered: Sequence[Node]) -> None:
    output = graph.output_node()
    if list(graph.nodes) != list(ordered) or ordered[-1] is not output:
        for node in ordered:
            if node is not output:
                output.prepend(node)


def reorder(
    graph: Graph, ordered: Sequence[Node], needs: Dependencies, is_fence: Callable[[Node], bool]
) -> None:
    """Raises ValueError, and changes nothing, unless the graph computes the same in this order."""
    nodes, position = list(graph.nodes), {node: index for index, node in enumerate(ordered)}
    if len(ordered) != len(nodes) or position.keys() != set(nodes):
        lacking = next((f", but lacks {node}" for node in nodes if node not in position), "")
        raise ValueError(f"a new order has each of the graph's nodes once{lacking}")
    if ordered[-1].op != "output":
        raise ValueError("the graph's output must come last")
    fences = [node for node in nodes if is_fence(node)]
    then, now = (
        dict(zip(each, itertools.accumulate(map(is_fence, each)), strict=True))
        for each in (nodes, ordered)
    )
    for node in ordered:
        if late := next((n for n in needs.of(node) if position[n] > position[node]), None):
            raise ValueError(f"{node} cannot come before {late}, which it depends on")
        # It is always safe to wait sooner.
        if now[node] > then[node] or (now[node] < then[node] and node.target not in WAITS):
            crossed = fences[min(now[node], then[node]) - is_fence(node)]
            raise ValueError(f"{node} cannot move across {crossed}: one of them has an effect")
    _rearrange(graph, ordered)


def move(node: Node, point: Node, needs: Dependencies, is_fence: Callable[[Node], bool]) -> None:
    """Put `node` right before `point`, with whatever has to go along.

    It looks only at the nodes between the two.
    """
    earlier = point <= node
    crossed = list(_between(point, node) if earlier else _between(node.next, point))
    if fence := next(filter(is_fence, crossed), None):
        raise ValueError(f"{node} cannot move across {fence}, which has an effect")
    if not crossed:
        return
    if earlier:
        bound = order.ancestors([node], lambda each: each >= point, needs.of)
    else:
        bound = {node}
        for each in crossed:
            if not bound.isdisjoint(needs.of(each)):
                bound.add(each)
    anchor = crossed[0 if earlier else -1]
    if anchor in bound or anchor.op == "placeholder":
        raise ValueError(f"{node} cannot move past {anchor}: one depends on the other")
    for each in sorted(bound):
        point.prepend(each)


def _between(first: Node, stop: Node) -> Iterable[Node]:
    while first is not stop:
        yield first
        first = first.next


def insertion_point(inputs: Iterable[Node], earliest: Node) -> Node:
    """The first node, from `earliest` on, that a reader of all of `inputs` can be put before."""
    output = earliest.graph.output_node()
    last = max((each for each in inputs if each < output), default=None)
    point = last.next if last and last >= earliest else earliest
    while point.op == "placeholder":
        point = point.next
    return point
