import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.pass_base import Pass
from disthooks.passes.options import require_size

# Each byte in flight is a byte of extra memory. Eight default buckets keep a link busy while the
# work between them varies.
_DEFAULT_MB = {"cpu": 32.0}
_GPU_MB = 200.0


@dataclass(frozen=True)
class Overlap(Pass):
    """Start each collective as early as its inputs allow, and wait only when a result is needed.

    Collectives keep their order, so ranks whose local work differs still agree. Only a sharded
    model's weights pass its gradients, by a rule that looks at no local work.
    """

    max_in_flight_mb: float | None = None

    def __post_init__(self) -> None:
        require_size(self, "max_in_flight_mb")

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        collectives = ctx.collectives()
        if not collectives:
            return
        megabytes = self.max_in_flight_mb
        if megabytes is None:
            megabytes = _DEFAULT_MB.get(collectives[0].device.type, _GPU_MB)
        cap, fences = megabytes * 2**20, set(filter(ctx.is_fence, graph.nodes))
        if any(each.weights for each in collectives):
            ctx.reorder(_prefetching(graph, collectives, fences, cap / 4))
        ctx.reorder(_Schedule(graph, ctx, collectives, cap).build(fences))
        for collective in collectives:
            if not ctx.overlaps(collective):
                ctx.skip(collective, "no independent work is left to hide it behind")
            else:
                ctx.count("overlapped")


def _prefetching(
    graph: Graph, collectives: Sequence[Collective], fences: set[Node], ahead: float
) -> list[Node]:
    """An order in which each gather of weights passes the gradients that precede it.

    It goes back past `ahead` bytes of them, and past one collective at least.
    """
    starts = {each.node: each for each in collectives}
    place: dict[Node, tuple[int, int]] = {}
    gradients: deque[Collective] = deque()  # those that the next gather may pass
    for position, node in enumerate(graph.nodes):
        place[node], each = (position, position), starts.get(node)
        if each and each.parameters:
            gradients.append(each)
            while len(gradients) > 1 and sum(g.nbytes or 0 for g in gradients) > ahead:
                gradients.popleft()
        elif each and each.weights and gradients:
            ready = max(place[tensor][0] for tensor in node.all_input_nodes)
            place[node] = (max(place[gradients[0].node][0] - 1, ready), position)
        elif node in fences:
            gradients.clear()
    return sorted(place, key=place.__getitem__)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


class _Schedule:
    """A new order for the graph's nodes, with at most `cap` bytes in flight."""

    def __init__(
        self, graph: Graph, ctx: PassContext, collectives: Sequence[Collective], cap: float
    ) -> None:
        self._earlier = {node: ctx.predecessors(node) for node in graph.nodes}
        self._later: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node, earlier in self._earlier.items():
            for each in earlier:
                self._later[each].append(node)
        self._nodes = list(self._earlier)
        self._position = {node: index for index, node in enumerate(self._nodes)}
        self._missing = {node: len(earlier) for node, earlier in self._earlier.items()}
        self._starts = {collective.node: collective for collective in collectives}
        self._waits = {collective.wait: collective for collective in collectives}
        self._cap = cap
        self._in_flight: dict[Node, float] = {}  # by wait, oldest first
        self._bytes = 0.0
        self._stop = 0  # the position of the next fence
        self._done: dict[Node, None] = {}
        # Local work whose inputs are all there, by its position in the original order.
        self._ready = [self._position[node] for node in self._nodes if not self._missing[node]]

    def build(self, fences: set[Node]) -> list[Node]:
        previous = 0
        stops = iter([*sorted(map(self._position.__getitem__, fences)), len(self._nodes) - 1])
        self._stop = next(stops)
        for position, node in enumerate(self._nodes):
            if node.op == "placeholder":
                self._emit_with_inputs(node)
            elif node in self._starts:
                self._start(self._starts[node])
                self._work(before=previous)  # Work that is put off holds on to memory.
                previous = position
            elif node in fences or node.op == "output":
                self._work(before=position)
                while self._in_flight:
                    self._finish_oldest(before=position)
                self._emit_with_inputs(node)
                self._stop = next(stops, position)
        return list(self._done)

    def _start(self, collective: Collective) -> None:
        size, position = self._size(collective), self._position[collective.node]
        if not self._waits.keys().isdisjoint(self._needs(collective.node)):
            self._work(before=position)  # It must wait for another, so hide that one first.
            for node in self._made_from(collective):
                if node in self._in_flight:
                    self._use_what_is_sent(self._waits[node])
            for node in self._needs(collective.node)[:-1]:
                self._emit(node)
        while self._in_flight and self._bytes + size > self._cap:
            # The work that was to precede each wait still does, and frees what it has read.
            waits = [*itertools.islice(self._in_flight, 2), collective.wait]
            self._work(before=max(position, self._position[waits[0]]))
            self._finish_oldest(before=max(position, self._position[waits[1]]))
        self._emit_with_inputs(collective.node)
        self._in_flight[collective.wait] = size
        self._bytes += size

    def _made_from(self, collective: Collective) -> list[Node]:
        """Its inputs, and the tensors that each comes from alone, as by a view or a cast."""
        found = list(collective.inputs)
        for node in found:
            tensors = [each for each in node.all_input_nodes if not _is_size(each)]
            found += tensors if len(tensors) == 1 and node not in self._waits else []
        return found

    def _use_what_is_sent(self, hop: Collective) -> None:
        """Runs the work on the tensors that `hop` sends, wherever it stood in the graph.

        It is for a collective whose result the next one passes on, as in a ring. The work on each
        piece then hides the hop that sends it, and leaves the work on later pieces to later hops.
        """
        seen = {each for node in self._made_from(hop) for each in self._later[node]}
        pending = sorted(map(self._position.__getitem__, seen))
        while pending and pending[0] < self._stop:
            node = self._nodes[heapq.heappop(pending)]
            if node in self._starts or node in self._waits or _is_size(node):
                continue
            if node not in self._done:
                if any(each in self._starts or each in self._waits for each in self._needs(node)):
                    continue
                self._emit_with_inputs(node)
            for each in (each for each in self._later[node] if each not in seen):
                seen.add(each)
                heapq.heappush(pending, self._position[each])

    def _size(self, collective: Collective) -> float:
        if collective.nbytes is None:
            return self._cap / 4  # A hint would make the graph depend on the first input seen.
        return collective.nbytes * (collective.group_size if collective.kind == "all_gather" else 1)

    def _finish_oldest(self, before: int) -> None:
        self._emit(next(iter(self._in_flight)))
        self._work(before)

    def _work(self, before: int) -> None:
        while self._ready and self._ready[0] < min(before, self._stop):
            node = self._nodes[heapq.heappop(self._ready)]
            if node not in self._done:
                self._emit(node)

    def _needs(self, node: Node) -> list[Node]:
        """The node and all that it still needs, in the original order."""
        found, pending = {node}, [node]
        while pending:
            for each in self._earlier[pending.pop()]:
                if each not in self._done and each not in found:
                    found.add(each)
                    pending.append(each)
        return sorted(found, key=self._position.__getitem__)

    def _emit_with_inputs(self, node: Node) -> None:
        for each in self._needs(node):
            self._emit(each)

    def _emit(self, node: Node) -> None:
        self._done[node] = None
        self._bytes -= self._in_flight.pop(node, 0)
        for each in self._later[node]:
            self._missing[each] -= 1
            if not self._missing[each] and each not in self._starts and each not in self._waits:
                heapq.heappush(self._ready, self._position[each])
