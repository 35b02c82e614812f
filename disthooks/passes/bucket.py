from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.pass_base import Pass
from disthooks.passes.options import require_size

# A bucket leaves only when its last member is ready, so smaller ones leave sooner. But each
# collective costs about 0.5 ms on Gloo, in which a fast link moves 0.5 MB. NCCL needs tens of
# megabytes to reach its bandwidth; 25 is what DDP uses.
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
        broadcasts = 0  # No bucket spans one, as only its root's graph shows what it depends on.
        for each in ctx.collectives():
            broadcasts += each.kind == "broadcast"
            if reason := _why_not(each):
                ctx.skip(each, reason)
            else:
                # Gradients stay apart from the program's own, which run even under `no_sync`.
                traits = (
                    each.kind,
                    each.group,
                    each.op,
                    each.to,
                    each.dtype,
                    each.device,
                    bool(each.parameters),
                    bool(each.weights),
                    broadcasts,
                )
                classes[traits, frozenset(each.options.items())].append(each)
        # One class at a time: buckets chosen together could each need the other's result. Larger
        # groups go first, as not all of their ranks see a smaller one.
        for members in sorted(classes.values(), key=lambda members: -members[0].group_size):
            if len(members) == 1:
                reason = "no other has its kind, group, op, dtype and options"
                ctx.skip(members[0], reason + ", or a broadcast parts them" * bool(broadcasts))
                continue
            for independent in ctx.independent(members):
                for bucket in self._fill(independent):
                    if len(bucket) > 1:
                        _pack(bucket, ctx)
                    elif len(independent) > 1:
                        ctx.skip(bucket[0], "it and its neighbour would not fit in max_mb")
                    else:
                        ctx.skip(bucket[0], "a dependency or an effect parts it from its like")

    def _fill(self, collectives: Sequence[Collective]) -> list[list[Collective]]:
        first, megabytes = collectives[0], self.max_mb
        if megabytes is None:
            megabytes = _DEFAULT_MB.get(first.device.type, _GPU_MB)
        room = megabytes * 2**20 / (first.group_size if first.kind == "all_gather" else 1)
        if first.parameters and sum(collective.nbytes or 0 for collective in collectives) > room:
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
    if collective.kind == "broadcast":
        return "only a broadcast's root can tell what it depends on"
    if collective.options.get("alone"):
        return "an earlier pass has cut it from a larger one, or has set alone=True"
    if collective.nbytes is None:
        return "its size is symbolic"
    return None


def _pack(bucket: Sequence[Collective], ctx: PassContext) -> None:
    inputs = [tensor for member in bucket for tensor in member.inputs]
    # Weights are graph inputs, so their bucket can start where its first member did. Gradients
    # must wait for the last member.
    place = bucket[0 if bucket[0].weights else -1]
    ctx.replace(bucket, ctx.emit(place.kind, inputs, like=place))
    ctx.count("buckets")
    ctx.count("bucketed", len(bucket))
