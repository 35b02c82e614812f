"""Keeps a graph in a legal order while one pass edits it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from comms.dispatch import ops
from disthooks.compat import symbolic
from disthooks.graph import inlining, moving, order, replacing, sizes, values
from disthooks.graph.collectives import (
    STARTS,
    Collective,
    carrier_of,
    find_collectives,
    known_groups,
)


class Editor:
    """The state behind one `PassContext`.

    A new local op goes right behind its inputs at first. When a collective or a replacement takes
    its result, it moves down to there, so that work runs in the order in which the pass built it.
    Edits that leave a reader ahead of its input are sorted out together, and only when needed.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.needs = order.Dependencies(graph)
        self._original = frozenset(graph.nodes)
        self._known = set(self._original)  # and the new nodes that a `replace` has taken
        self._unplaced: set[Node] = set()
        self._orphaned: list[Node] = []  # inputs of erased collectives
        self._groups = known_groups()
        self._fences: dict[tuple[Node, object], bool] = {}
        self._unsorted = False
        self._keep_order: list[list[Node]] = []  # chains of nodes, for the next sort
        self.guards: list[str] = []  # those on symbolic sizes that `call` has added
        self._sizes = sizes.SizeNodes(graph, self._add)

    def sort(self, always: bool = False) -> None:
        if self._unsorted or always:
            moving.sort(self._graph, self.needs.edges(self._keep_order))
            self._unsorted, self._keep_order = False, []

    def finish(self) -> None:
        """Sorts the graph, and erases the unused inputs of erased collectives."""
        self.sort()
        replacing.erase_unused(self._orphaned)
        sizes.fold_constants(self._graph)

    def require_present(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError(f"expected a node of the graph, not {node!r}")
        if values.is_erased(node):
            raise ValueError(f"{node} has been replaced already, and is no longer in the graph")

    def is_fence(self, node: Node) -> bool:
        if (key := (node, node.target)) not in self._fences:
            self._fences[key] = order.is_fence(node, self._groups)
        return self._fences[key]

    def depends(self, node: Node, on: Node) -> bool:
        self.sort()
        return on in order.ancestors(self.needs.of(node), lambda each: each >= on, self.needs.of)

    def independent(self, members: Sequence[Collective]) -> list[list[Collective]]:
        """Sets of members that could be joined.

        Other groups that are at least as large keep their order, as not all of their ranks see
        these members.
        """
        if not members:
            return []
        self.sort()
        everything = find_collectives(self._graph)
        own, size = {each._rank_set for each in members}, min(each.group_size for each in members)
        chains: dict[str, list[Node]] = {}
        for each in everything:
            if each._rank_set not in own and each.group_size >= size:
                chains.setdefault(each._rank_set, []).append(each.node)
        self._keep_order = list(chains.values())
        return order.independent_sets(members, everything, self.needs.edges(self._keep_order))

    def call(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_aggregate((args, kwargs), self._as_argument)
        for each in inlining.nodes_in(args, kwargs):
            self.require_present(each)
        guards = symbolic.guards_of(self._graph)
        before = len(guards)
        result = inlining.inline(self._graph, self._add, target, args, kwargs)
        self.guards += [str(guard.expr) for guard in guards[before:]]
        return result

    def _as_argument(self, item: Any) -> Any:
        return self._sizes.of(item) if isinstance(item, torch.SymInt) else item

    def _add(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Node:
        inputs = inlining.nodes_in(args, kwargs)
        point = moving.insertion_point(inputs, next(iter(self._graph.nodes)))
        with self._graph.inserting_before(point):
            node = values.call(self._graph, target, *args, **kwargs)
        symbolic.note_sizes_are_not_negative(values.value(node))
        if not order.has_effect(node):
            self._unplaced.add(node)
        self._unsorted |= any(each > node for each in inputs)
        return node

    def sizes(self, node: Node) -> list[values.Size]:
        return list(map(self._sizes.of, values.value(node).shape))

    def add_collective(
        self, make: Callable[[], list[Node]], inputs: Sequence[Any], earliest: Node | None
    ) -> list[Node]:
        """Calls `make` with the graph's insertion point behind the inputs, from `earliest` on."""
        nodes = [each for each in inputs if isinstance(each, Node)]
        for each in nodes:
            self.require_present(each)
        earliest = earliest or next(iter(self._graph.nodes))
        while values.is_erased(earliest):  # An erased node still knows what followed it.
            earliest = earliest.next
        with self._graph.inserting_before(self._bring(nodes, earliest)):
            results = make()
        for each in results:
            symbolic.note_sizes_are_not_negative(values.value(each))
        return results

    def replace(self, pairs: dict[Node, Node]) -> None:
        for old, new in pairs.items():
            self.require_present(new)
            if old.target in STARTS or old.target is ops.WAIT:
                raise ValueError(
                    f"{old} is not a collective's result: replace the Collective itself"
                )
            was, now = values.value(old), values.value(new)
            # Only the readers of a collective's result may be given another type.
            if not carrier_of(old) and values.differ(was, now):
                raise ValueError(
                    f"{old} is {values.describe(was)}, so it cannot be replaced by "
                    f"{values.describe(now) or new}. To send another type, emit a new collective"
                )
            self._bring([new], old)
        # What the pass has built from an old node to get a new one must go on reading the old.
        reads_old = any(user not in self._original for old in pairs for user in old.users)
        spare = order.ancestors(
            pairs.values() if reads_old else (), lambda n: n not in self._original
        )
        values.substitute(pairs, spare)
        self._orphaned += replacing.erase_replaced(pairs, self._known)

    def move(self, node: Node, point: Node) -> None:
        if self.is_fence(node):
            raise ValueError(f"{node} has an effect, and so cannot move")
        self._unplaced.discard(node)
        moving.move(node, point, self.needs, self.is_fence)

    def reorder(self, nodes: Sequence[Node]) -> None:
        self.sort()
        moving.reorder(self._graph, nodes, self.needs, self.is_fence)
        self._unplaced.clear()

    def _bring(self, ends: Sequence[Node], earliest: Node) -> Node:
        """Moves the new work that feeds `ends` to `earliest` or soon after. Returns its end."""
        self._unsorted = True
        work = order.ancestors(ends, lambda node: node in self._unplaced and node is not earliest)
        self._unplaced -= work
        inputs = (*ends, *(each for node in work for each in node.all_input_nodes))
        point = moving.insertion_point((each for each in inputs if each not in work), earliest)
        while point in work:
            point = point.next
        for node in sorted(work):
            point.prepend(node)
        return point
