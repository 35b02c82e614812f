from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.graph import order
from disthooks.graph.collectives import Collective, emit
from disthooks.passes.base import Pass, require_size

# A bucket leaves only when its last member is ready, so it should be no larger than it takes to
# drown a collective's fixed cost. On Gloo that is about 0.5 ms, in which a fast link moves 0.5 MB.
# NCCL needs tens of megabytes to reach its bandwidth; 25 is what DDP uses.
_DEFAULT_MB = {"cpu": 4.0}
_GPU_MB = 25.0


@dataclass(frozen=True)
class Bucket(Pass):
    """Independent collectives of one group, kind, op and dtype travel as one."""

    max_mb: float | None = None

    def __post_init__(self) -> None:
        require_size(self, "max_mb")

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        classes: dict[object, list[Collective]] = defaultdict(list)
        for collective in ctx.collectives():
            if reason := _why_not(collective):
                ctx.skip(collective, reason)
            else:
                # Apart from the program's own, which run even when gradients are not averaged.
                is_gradient = collective._origin.is_gradient
                classes[collective._spec, collective.dtype, is_gradient].append(collective)
        # One class at a time: buckets chosen together could each need the other's result. Larger
        # groups go first and then keep their order, as not all of their ranks see a smaller one.
        by_size = sorted(ctx.collectives(), key=lambda collective: -collective._spec.size)
        circles = list(dict.fromkeys(collective._circle for collective in by_size))
        for index, circle in enumerate(circles):
            for members in classes.values():
                if len(members) > 1 and members[0]._circle == circle:
                    self._bucket(graph, ctx, members, settled=circles[:index])

    def _bucket(
        self, graph: Graph, ctx: PassContext, members: list[Collective], settled: list[str]
    ) -> None:
        everything = ctx.collectives()
        chains = [[c.node for c in everything if c._circle == circle] for circle in settled]
        edges, region = order.predecessors(graph, chains), order.regions(graph, everything)
        for independent in _independent_sets(members, edges, region):
            for bucket in self._fill(independent):
                if len(bucket) > 1:
                    _pack(bucket, ctx)
                elif len(independent) > 1:
                    ctx.skip(bucket[0], "it and its neighbour would not fit in max_mb")
                else:
                    ctx.skip(bucket[0], "a dependency or an effect parts it from its like")
        order.sort(graph, chains)

    def _fill(self, collectives: Sequence[Collective]) -> list[list[Collective]]:
        spec = collectives[0]._spec
        megabytes = _DEFAULT_MB.get(spec.device, _GPU_MB) if self.max_mb is None else self.max_mb
        room = megabytes * 2**20 / (spec.size if spec.kind == "all_gather" else 1)
        gradients = all(collective._origin.is_gradient for collective in collectives)
        if gradients and sum(collective.nbytes or 0 for collective in collectives) > room:
            # The step waits for all of its last bucket, and for much of the one before. So buckets
            # are filled from the end, where they are small.
            return [each[::-1] for each in _buckets(collectives[::-1], room / 8, room)][::-1]
        return list(_buckets(collectives, room, room))


def _buckets(
    collectives: Sequence[Collective], aim: float, room: float
) -> Iterator[list[Collective]]:
    """None is larger than `room`. The first aims at `aim` bytes, and the aim then doubles."""
    bucket: list[Collective] = []
    used = 0
    for collective in collectives:
        size = collective.nbytes or 0
        if size > room:  # It goes alone, and need not part the small ones around it.
            yield [collective]
            continue
        worth_sending = used >= aim / 8
        if bucket and used + size > (aim if worth_sending else room):
            yield bucket
            bucket, used, aim = [], 0, min(2 * aim, room)
        bucket.append(collective)
        used += size
    if bucket:
        yield bucket


def _why_not(collective: Collective) -> str | None:
    if collective.kind == "all_to_all":
        return "an all-to-all's size differs from rank to rank"
    if collective.nbytes is None:
        return "its size is symbolic"
    return None


def _independent_sets(
    members: Sequence[Collective], edges: dict[Node, list[Node]], region: dict[Node, int]
) -> list[list[Collective]]:
    """Members with equally long chains of members above them cannot depend on each other."""
    starts = {member.node: member for member in members}
    depth: dict[Node, int] = {}
    sets = defaultdict(list)
    for node, earlier in edges.items():
        above = (depth[each] for each in earlier if region[each] == region[node])
        depth[node] = max(above, default=0) + (node in starts)
        if node in starts:
            sets[region[node], depth[node]].append(starts[node])
    return list(sets.values())


def _pack(bucket: Sequence[Collective], ctx: PassContext) -> None:
    last = bucket[-1]
    inputs = [value for member in bucket for value in member.inputs]
    origins = [origin for member in bucket for origin in member._origins]
    with last.node.graph.inserting_before(last.node):
        ctx.replace(bucket, emit(inputs, last._spec, origins))
    ctx.count("buckets")
    ctx.count("bucketed", len(bucket))
