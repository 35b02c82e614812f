"""Averages the gradients that no graph has averaged."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from comms import compat, runtime
from comms.agreement.forms import LEFTOVERS
from comms.agreement.plan import Entry, Segment
from comms.lane import Lane
from comms.spec import Spec
from comms.training.parameter import memory_order

_BUCKET_BYTES = 32 << 20  # bounds the copy that averaging takes
_MOST_PLANS = 256


class Leftovers:
    """Ranks usually have the same leftovers, and cut them into the same buckets.

    But one rank alone may have fallen back to eager, while its peers are inside a graph that
    averages the same gradients. So unless it repeats itself, it asks, and takes their buckets.
    """

    def __init__(self, group_name: str) -> None:
        self._group_name = group_name
        self._plans: dict[tuple[object, ...], list[Segment]] = {}

    @torch.no_grad()
    def average(self, gradients: dict[str, Tensor], repeats: bool) -> None:
        """In place, by label. `repeats` says that they last travelled together, by this way."""
        group = compat.group_named(self._group_name)
        if not gradients or (group.size() == 1 and compat.has_fixed_members(group)):
            return
        lane = runtime.lane_for(self._group_name, "")
        key = (lane, *((label, each.dtype, each.device) for label, each in gradients.items()))
        if repeats and key in self._plans:
            for segment in self._plans[key]:
                self._run(segment, lane, gradients)
            return
        plan = []
        for segment in self._negotiate(lane, dict(gradients)):
            self._run(segment, lane, gradients)
            plan.append(segment)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan

    def _negotiate(self, lane: Lane, waiting: dict[str, Tensor]) -> Iterator[Segment]:
        while waiting:
            entry = self._next_bucket(waiting)
            answer = lane.answer_to(lane.propose(LEFTOVERS, entry.tag))
            if isinstance(answer, dict):
                theirs = Entry.from_json(answer)
                if theirs.slots and waiting.keys() >= set(theirs.names):
                    entry = _like(theirs, [waiting[label] for label in theirs.names])
            yield Segment([entry], self._group_name)
            for label in entry.names:
                del waiting[label]

    def _next_bucket(self, waiting: dict[str, Tensor]) -> Entry:
        first, room = next(iter(waiting.values())), _BUCKET_BYTES
        bucket = {}
        for label, gradient in waiting.items():
            if room > 0 and (gradient.dtype, gradient.device) == (first.dtype, first.device):
                bucket[label] = gradient
                room -= gradient.nbytes
        entry = Entry("all_reduce", self._group_name, "avg", route="same_host", names=tuple(bucket))
        return _like(entry, list(bucket.values()))

    def _run(self, segment: Segment, lane: Lane, gradients: dict[str, Tensor]) -> None:
        (entry,) = segment.entries
        targets = [g.permute(memory_order(g)) for g in map(gradients.__getitem__, entry.names)]
        inputs = [target.resolve_conj().resolve_neg().contiguous() for target in targets]
        size, first = compat.group_named(entry.group).size(), inputs[0]
        spec = Spec(entry.kind, entry.group, size, first.device.type, entry.op, entry.route)
        spec = replace(spec, codec=entry.codec, min_bytes=entry.min_numel * first.itemsize)
        route = runtime.route_for(str(replace(spec, tag=entry.tag or 1)))
        if entry.op == "sum":
            inputs = [each.div_(size) for each in inputs]
        runtime.announce(segment, lane, ())
        means = route.lane.track(route.start(inputs, (), (1 << len(inputs)) - 1)).result()
        for target, mean in zip(targets, means, strict=True):
            if mean is not target:
                target.copy_(mean)


def _like(entry: Entry, gradients: list[Tensor]) -> Entry:
    """With this rank's own sizes and type, so that the vote still compares them."""
    numels = tuple(each.numel() for each in gradients)
    return replace(
        entry,
        dtype=str(gradients[0].dtype).removeprefix("torch."),
        numel=sum(numels),
        parts=numels if len(numels) > 1 else (),
        slots=tuple(range(len(numels))),
    )
