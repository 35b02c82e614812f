"""Which nodes must stay ahead of which."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from comms.dispatch import ops
from comms.training.shards.ops import KEPT
from disthooks.compat import tracing
from disthooks.graph import values
from disthooks.graph.collectives import STARTS, WAITS, Collective, Groups, recognize

_COMMUNICATING = {*tracing.COLLECTIVE_NAMESPACES, "comms"}
_TORCHREC = ("torchrec.all_", "torchrec.reduce_scatter")
_CHECKS = ("aten._assert", "aten.sym_constrain_range")


def communicates(node: Node) -> bool:
    if not tracing.is_op(node.target):
        return False
    name = str(node.target)
    return name.split(".")[0] in _COMMUNICATING or name.startswith(_TORCHREC)


def has_effect(node: Node) -> bool:
    """Whether the node mutates, communicates, or has an effect that we know nothing about."""
    if node.op != "call_function" or node.target in (ops.GRADIENT, KEPT):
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


def is_fence(node: Node, groups: Groups) -> bool:
    """Whether nothing may cross the node: it has an effect, and is no part of a `Collective`."""
    if not has_effect(node):
        return False
    start: Any = node.args[0] if node.target in WAITS else node
    return start.target not in STARTS or not recognize(start, groups)


def regions(graph: Graph, collectives: Sequence[Collective]) -> dict[Node, int]:
    """Numbers the stretches between fences."""
    known = {node for each in collectives for node in (each.node, each.wait)}
    region, numbered = 0, {}
    for node in graph.nodes:
        region += node not in known and has_effect(node)
        numbered[node] = region
    return numbered


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def ancestors(
    ends: Iterable[Node],
    wanted: Callable[[Node], bool],
    inputs: Callable[[Node], Iterable[Node]] = operator.attrgetter("all_input_nodes"),
) -> set[Node]:
    """The `wanted` nodes among `ends`, and those that they need through other wanted ones."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found and wanted(node):
            found.add(node)
            pending += inputs(node)
    return found


class Dependencies:
    """What each node must come after, for the length of one pass.

    Inputs are read off the node each time, so no edit can outdate them. Only two kinds of edge are
    kept: from a random op to the one before, and from a data-dependent size to where it is made.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._hidden: dict[Node, list[Node]] = {}
        self._definitions: dict[object, Node] = {}

    def of(self, node: Node) -> list[Node]:
        if node not in self._hidden:
            if not self._hidden or is_random(node) or "unbacked_bindings" in node.meta:
                self._survey()
            else:
                self._hidden[node] = self._sizes(node)
        hidden = self._hidden[node]
        if hidden and any(map(values.is_erased, hidden)):
            self._survey()
        return node.all_input_nodes + self._hidden[node]

    def edges(self, chains: Iterable[Sequence[Node]] = ()) -> dict[Node, list[Node]]:
        """For the whole graph. The nodes of each of `chains` must also keep their order."""
        edges = {node: self.of(node) for node in self._graph.nodes}
        for chain in chains:
            for earlier, later in itertools.pairwise(node for node in chain if node in edges):
                edges[later].append(earlier)
        return edges

    def _survey(self) -> None:
        self._definitions.clear()
        last_random: list[Node] = []
        for node in self._graph.nodes:
            self._hidden[node] = self._sizes(node)
            if is_random(node):
                self._hidden[node] += last_random
                last_random = [node]

    def _sizes(self, node: Node) -> list[Node]:
        if not self._definitions and "unbacked_bindings" not in node.meta:
            return []
        defined, used = tracing.unbacked_symbols(node)
        found = [self._definitions[symbol] for symbol in used if symbol in self._definitions]
        self._definitions.update(dict.fromkeys(defined, node))
        return found


def independent_sets(
    members: Sequence[Collective], everything: Sequence[Collective], edges: dict[Node, list[Node]]
) -> list[list[Collective]]:
    """Groups the members by the length of the longest chain of members that each depends on."""
    starts = {each.node: each for each in members}
    region = regions(members[0].node.graph, everything)
    depth: dict[Node, int] = {}
    sets = defaultdict(list)
    for node, earlier in edges.items():
        above = (depth[each] for each in earlier if region[each] == region[node])
        depth[node] = max(above, default=0) + (node in starts)
        if node in starts:
            sets[region[node], depth[node]].append(starts[node])
    return list(sets.values())
