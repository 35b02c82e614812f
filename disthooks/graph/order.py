"""Which nodes must stay ahead of which, and how to move the others."""

import heapq
import itertools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from comms import ops, retired
from disthooks.compat import tracing
from disthooks.graph.collectives import Collective

_COMMUNICATING = {*tracing.COLLECTIVE_NAMESPACES, "comms"}
_TORCHREC = ("torchrec.all_", "torchrec.reduce_scatter")
_CHECKS = ("aten._assert", "aten.sym_constrain_range")


def communicates(node: Node) -> bool:
    if not tracing.is_op(node.target):
        return False
    name = str(node.target)
    return name.split(".")[0] in _COMMUNICATING or name.startswith(_TORCHREC)


def has_effect(node: Node) -> bool:
    """It mutates, communicates, or has an effect that we know nothing about."""
    if node.op != "call_function" or node.target in (ops.GRADIENT, retired.ADD_ACCUMULATED):
        return False
    if tracing.is_higher_order(node.target):
        owner = node.graph.owning_module
        bodies = (
            getattr(owner, str(n.target), None) for n in node.all_input_nodes if n.op == "get_attr"
        )
        nested = (n for body in bodies if isinstance(body, GraphModule) for n in body.graph.nodes)
        if node.target.name() == "with_effects" or any(map(has_effect, nested)):  # type: ignore[union-attr]
            return True
    if communicates(node):
        return True
    return node.is_impure(impure_random=False) and not str(node.target).startswith(_CHECKS)


def hides_behind_work(start: Node, wait: Node) -> bool:
    """Whether anything but views and arithmetic on sizes runs between the two."""
    node = start.next
    while node is not wait:
        sizes_only = isinstance(node.meta.get("val"), torch.types.py_sym_types)
        reshapes = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if not (reshapes or sizes_only or str(node.target).startswith(_CHECKS)):
            return True
        node = node.next
    return False


def fences(graph: Graph, collectives: Sequence[Collective]) -> set[Node]:
    """The nodes that nothing may cross."""
    known = {node for each in collectives for node in (each.node, each.wait)}
    return {node for node in graph.nodes if node not in known and has_effect(node)}


def regions(graph: Graph, collectives: Sequence[Collective]) -> dict[Node, int]:
    """Numbers the stretches between fences."""
    barriers, region, numbered = fences(graph, collectives), 0, {}
    for node in graph.nodes:
        region += node in barriers
        numbered[node] = region
    return numbered


def predecessors(graph: Graph, chains: Iterable[Sequence[Node]] = ()) -> dict[Node, list[Node]]:
    """Each node's inputs, and the nodes that must precede it without being inputs.

    The nodes of each of `chains` must also keep their order.
    """
    edges: dict[Node, list[Node]] = {}
    definitions: dict[object, Node] = {}
    last_random = None
    for node in graph.nodes:
        edges[node] = list(node.all_input_nodes)
        if definitions or "unbacked_bindings" in node.meta:
            defined, used = tracing.unbacked_symbols(node)
            edges[node] += [definitions[symbol] for symbol in used if symbol in definitions]
            definitions.update(dict.fromkeys(defined, node))
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            edges[node] += [last_random] if last_random else []
            last_random = node
    for chain in chains:
        for earlier, later in itertools.pairwise(chain):
            edges[later].append(earlier)
    return edges


def successors(edges: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    reverse: dict[Node, list[Node]] = {node: [] for node in edges}
    for node, earlier in edges.items():
        for each in earlier:
            reverse[each].append(node)
    return reverse


def reachable(start: Iterable[Node], edges: dict[Node, list[Node]]) -> set[Node]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = [node for node in edges[pending.pop()] if node not in found]
        found.update(fresh)
        pending += fresh
    return found


def rearrange(graph: Graph, order: Sequence[Node]) -> None:
    if list(graph.nodes) != list(order):
        output = graph.output_node()
        for node in order:
            if node is not output:
                output.prepend(node)


def sort(graph: Graph, chains: Iterable[Sequence[Node]] = ()) -> None:
    """Delay each node that comes before one of its inputs, and move nothing else."""
    edges = predecessors(graph, chains)
    nodes, later = list(edges), successors(edges)
    position = {node: index for index, node in enumerate(nodes)}
    missing = {node: len(earlier) for node, earlier in edges.items()}
    ready = [position[node] for node in nodes if not missing[node]]
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for node in later[order[-1]]:
            missing[node] -= 1
            if not missing[node]:
                heapq.heappush(ready, position[node])
    if len(order) < len(nodes):
        raise ValueError(f"{next(node for node in nodes if missing[node])} depends on a cycle")
    rearrange(graph, order)


def move(node: Node, slot: Node, barriers: set[Node]) -> None:
    """Put `node` right before `slot`, with whatever has to go along."""
    edges = predecessors(node.graph)
    nodes = list(edges)
    here, there = nodes.index(node), nodes.index(slot)
    crossed = nodes[there:here] if there <= here else nodes[here + 1 : there]
    bound = reachable([node], edges if there <= here else successors(edges))
    if fence := next((each for each in crossed if each in barriers), None):
        raise ValueError(f"{node} cannot move across {fence}, which has an effect")
    anchor = crossed and crossed[0 if there <= here else -1]
    if anchor in list(bound) or (anchor and anchor.op == "placeholder"):
        raise ValueError(f"{node} cannot move past {anchor}: one depends on the other")
    for each in nodes[min(here, there) : max(here + 1, there)]:
        if each in bound and each is not slot:
            slot.prepend(each)
