"""Averages the gradients that no graph has averaged."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from comms import compat
from comms.agreement.plan import Entry, Plan
from comms.agreement.proposal import LEFTOVERS
from comms.codecs import widths_to_agree_on
from comms.dispatch.bound import bind
from comms.dispatch.check import announce
from comms.dispatch.communicator import Communicator, communicator_for
from comms.shapes import memory_order
from comms.spec import Spec

_BUCKET_BYTES = 32 << 20  # bounds the copy that averaging takes
_MOST_PLANS = 256


class Leftovers:
    """Ranks usually have the same leftovers, and cut them into the same buckets.

    But one rank alone may have fallen back to eager, while its peers are inside a graph that
    averages the same gradients. So unless it repeats itself, it asks, and takes their buckets.
    """

    def __init__(self, group_name: str) -> None:
        self._group_name = group_name
        self._plans: dict[tuple[object, ...], list[Plan]] = {}

    @torch.no_grad()
    def average(self, gradients: dict[str, Tensor], repeats: bool) -> None:
        """In place, by label. `repeats` says that they last travelled together, by this way."""
        group = compat.group_named(self._group_name)
        if not gradients or (group.size() == 1 and compat.has_fixed_members(group)):
            return
        communicator = communicator_for(self._group_name)
        key = (
            communicator,
            *((label, each.dtype, each.device) for label, each in gradients.items()),
        )
        if repeats and key in self._plans:
            for plan in self._plans[key]:
                self._run(plan, communicator, gradients)
            return
        plans = []
        for plan in self._negotiate(communicator, dict(gradients)):
            self._run(plan, communicator, gradients)
            plans.append(plan)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plans

    def _negotiate(self, communicator: Communicator, waiting: dict[str, Tensor]) -> Iterator[Plan]:
        while waiting:
            entry = self._next_bucket(waiting)
            answer = communicator.answer_to(communicator.propose(LEFTOVERS, entry.tag))
            if isinstance(answer, dict):
                theirs = Entry.from_json(answer)
                if theirs.slots and waiting.keys() >= set(theirs.names):
                    entry = _like(theirs, [waiting[label] for label in theirs.names])
            yield Plan([entry], self._group_name)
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

    def _run(self, plan: Plan, communicator: Communicator, gradients: dict[str, Tensor]) -> None:
        (entry,) = plan.entries
        targets = [g.permute(memory_order(g)) for g in map(gradients.__getitem__, entry.names)]
        inputs = [target.resolve_conj().resolve_neg().contiguous() for target in targets]
        size, first = compat.group_named(entry.group).size(), inputs[0]
        spec = Spec(entry.kind, entry.group, size, first.device.type, entry.op, entry.route)
        spec = replace(spec, codec=entry.codec, min_bytes=entry.min_numel * first.itemsize)
        bound = bind(str(replace(spec, tag=entry.tag or 1)))
        if entry.op == "sum":
            inputs = [each.div_(size) for each in inputs]
        announce(plan, communicator, ())
        means = bound.communicator.finish(bound.start(inputs, (), (1 << len(inputs)) - 1))
        for target, mean in zip(targets, means, strict=True):
            if mean is not target:
                target.copy_(mean)


def _like(entry: Entry, gradients: list[Tensor]) -> Entry:
    """With this rank's own sizes and type, so that the vote still compares them."""
    numels = tuple(each.numel() for each in gradients)
    shapes = (each.permute(memory_order(each)).shape for each in gradients)
    size = compat.group_named(entry.group).size()
    return replace(
        entry,
        dtype=str(gradients[0].dtype).removeprefix("torch."),
        numel=sum(numels),
        parts=numels if len(numels) > 1 else (),
        widths=widths_to_agree_on(entry.kind, entry.codec, size, shapes),
        slots=tuple(range(len(numels))),
    )
