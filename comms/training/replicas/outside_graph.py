"""Averages the gradients that no graph has averaged, in buckets of their own."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from comms import compat
from comms.agreement.plan import Entry, Plan
from comms.agreement.proposal import NEXT_BUCKET
from comms.codecs import widths_to_agree_on
from comms.dispatch.bound import bind
from comms.dispatch.check import announce
from comms.dispatch.communicator import Communicator, communicator_for
from comms.shapes import memory_order
from comms.spec import spec_of
from comms.text import warn
from comms.training.replicas.gradient import REFUSED, WARMING_UP, GradientState

_BUCKET_BYTES = 32 << 20  # bounds the copy that averaging takes
_MOST_PLANS = 1024


class Reducer:
    """Cuts a model's local gradients into buckets, and all-reduces those in place.

    One rank alone may be running uncompiled, while its peers average the same gradients inside a
    graph. So a rank asks its group before it uses new buckets, and adopts those of a peer.
    """

    def __init__(self, group_name: str) -> None:
        self._group_name = group_name
        self._plans: dict[tuple[object, ...], list[Plan]] = {}  # the latest for some gradients
        # A bucket that comes back keeps its plan, since each new plan leaves a vote in the store.
        self._plan_of = functools.lru_cache(_MOST_PLANS)(lambda _, entry: Plan([entry], group_name))
        self._missed: dict[GradientState, str] | None = {}  # causes; None after the warning

    def average(self, states: Sequence[GradientState]) -> None:
        if not (local := [each for each in states if each.local]):
            return
        gradients = {each.label: g for each in local if (g := each.take_local()) is not None}
        form = hash(tuple(gradients))
        self._all_reduce(gradients, repeats=all(each.form == form for each in local))
        for each in local:
            each.form = form
        if self._missed is not None:
            missed = (each for each in local if each.cause not in ("", WARMING_UP))
            self._missed.update((each, each.cause) for each in missed)

    def warn_of_missed_passes(self, states: Sequence[GradientState]) -> None:
        """Warns once if most gradient bytes were averaged here, or if the group refused a graph."""
        if not (missed := self._missed):
            return
        trained = (each for each in states if each.parameter.grad is not None)
        sizes = {each: compat.local_part(each.parameter).nbytes for each in trained}
        causes: Counter[str] = Counter()
        for state, cause in missed.items():
            causes[cause] += sizes.get(state, 0)
        share = causes.total() / max(sum(sizes.values()), 1)
        self._missed = {}
        if (share > 0.5 or REFUSED in causes) and compat.group_named(self._group_name).size() > 1:
            cause = REFUSED if REFUSED in causes else causes.most_common(1)[0][0]
            example = next(state.names[0] for state in missed if missed[state] == cause)
            self._missed = None
            warn(
                f"{share:.0%} of the gradient bytes, such as those of {example}, miss the passes. "
                f"They are averaged exactly but with no overlap, because {cause}"
            )

    @torch.no_grad()
    def _all_reduce(self, gradients: dict[str, Tensor], repeats: bool) -> None:
        """`repeats` says that the same gradients were last averaged together, by this method."""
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
            answer = communicator.answer_to(communicator.propose(NEXT_BUCKET, entry.tag))
            if isinstance(answer, dict):
                theirs = Entry.from_json(answer)
                if theirs.slots and waiting.keys() >= set(theirs.names):
                    entry = _with_sizes_of(theirs, [waiting[label] for label in theirs.names])
            yield self._plan_of(communicator, entry)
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
        return _with_sizes_of(entry, list(bucket.values()))

    def _run(self, plan: Plan, communicator: Communicator, gradients: dict[str, Tensor]) -> None:
        (entry,) = plan.entries
        targets = [g.permute(memory_order(g)) for g in map(gradients.__getitem__, entry.names)]
        inputs = [target.resolve_conj().resolve_neg().contiguous() for target in targets]
        size = compat.group_named(entry.group).size()
        bound = bind(str(spec_of(entry, size, inputs[0])))
        if entry.op == "sum":
            inputs = [each.div_(size) for each in inputs]
        announce(plan, communicator, ())
        means = bound.communicator.finish(bound.start(inputs, (), (1 << len(inputs)) - 1))
        for target, mean in zip(targets, means, strict=True):
            if mean is not target:
                target.copy_(mean)


def _with_sizes_of(entry: Entry, gradients: list[Tensor]) -> Entry:
    """The entry with this rank's own sizes and dtype, so that the vote still compares those."""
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
