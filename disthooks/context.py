"""What a pass is given beside the graph."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.fx import Graph, Node

from disthooks.graph import order
from disthooks.graph.collectives import (
    ORIGINS,
    Collective,
    Origin,
    erase,
    find_collectives,
    source_of,
)
from disthooks.graph.values import substitute, value


class Skip(NamedTuple):
    what: str
    reason: str
    source: str


class PassContext:
    """Facts about the graph, tools to edit it, and ways to say what was done."""

    def __init__(self, graph: Graph, stage: str, phase: str, graph_id: int) -> None:
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.world_size: int = dist.get_world_size() if dist.is_initialized() else 1
        self.stage = stage
        self.phase = phase
        self.graph_id = graph_id
        self._graph = graph
        self._old_nodes = set(graph.nodes)
        self._unsorted = False
        self._counts: Counter[str] = Counter()
        self._skipped: list[Skip] = []

    def collectives(self) -> list[Collective]:
        """The graph's collectives as they are now, in the order in which they start."""
        self._sort()
        return find_collectives(self._graph)

    def depends(self, node: Node | Collective, on: Node | Collective) -> bool:
        """Whether `node` needs the result of `on`, directly or not."""
        target = on.wait if isinstance(on, Collective) else on
        edges = order.predecessors(self._graph)
        return target in order.reachable(edges[_start(node)], edges)

    def move(
        self,
        node: Node | Collective,
        *,
        before: Node | Collective | None = None,
        after: Node | Collective | None = None,
    ) -> None:
        """Move a node, or a collective with its wait. What has to go along does.

        Raises ValueError where that would break a dependency or cross an op with an effect.
        """
        if (before is None) == (after is None):
            raise TypeError("move takes either before= or after=")
        barriers = order.fences(self._graph, self.collectives())
        if _start(node) in barriers:
            raise ValueError(f"{node} has an effect, and so cannot move")
        last = after.wait if isinstance(after, Collective) else after
        slot = last.next if last else _start(before)  # type: ignore[arg-type]
        order.move(_start(node), slot, barriers)
        if isinstance(node, Collective):
            order.move(node.wait, node.node.next, barriers)

    def replace(self, old: Collective | Sequence[Collective], new: Node | Sequence[Node]) -> None:
        """Use `new` for the results of `old`, one node for each, and erase `old`.

        The collectives that this pass made to compute `new` are recorded as standing for `old`.
        `new` may lie anywhere in the graph: its readers are moved behind it.
        """
        olds = [old] if isinstance(old, Collective) else list(old)
        news = [new] if isinstance(new, Node) else list(new)
        results = [result for collective in olds for result in collective.results]
        if len(results) != len(news):
            raise ValueError(f"replace needs {len(results)} new nodes, but got {len(news)}")
        fresh = self._take_new_nodes(news)
        for replacement in news:
            value(replacement)
        substitute({old: new for old, new in zip(results, news, strict=True) if old}, spare=fresh)
        gone = [each for each in olds if not any(r and r.users for r in each.results)]
        for made in find_collectives(self._graph, list(fresh)) if gone else ():
            if ORIGINS not in made.node.meta:
                origin = Origin.union([origin for each in gone for origin in each._origins])
                made.node.meta[ORIGINS] = (origin,) + (Origin(),) * (len(made.inputs) - 1)
        for collective in gone:
            erase(collective)
        self._unsorted = True

    def count(self, name: str, n: int = 1) -> None:
        """Add to a statistic of this pass."""
        self._counts[name] += n

    def skip(self, node: Node | Collective, reason: str) -> None:
        """Record why something was left alone."""
        source = node.source if isinstance(node, Collective) else source_of(node)
        self._skipped.append(Skip(repr(node), reason, source))

    def _take_new_nodes(self, ends: Sequence[Node]) -> dict[Node, None]:
        fresh: dict[Node, None] = {}
        pending = list(ends)
        while pending:
            node = pending.pop()
            if node not in self._old_nodes:
                self._old_nodes.add(node)
                fresh[node] = None
                pending += node.all_input_nodes
        return fresh

    def _sort(self) -> None:
        if self._unsorted:
            order.sort(self._graph)
            self._unsorted = False


def _start(item: Node | Collective) -> Node:
    return item.node if isinstance(item, Collective) else item
