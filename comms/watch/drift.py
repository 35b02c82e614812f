"""Warns when the replicas of a model no longer have the same weights.

Every few backward passes, each rank adds up the bits of one part of its weights. Monitors compare
those sums through the store, so the job runs no collective for it and never waits.
"""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.agreement.ledger import members_of
from comms.agreement.plan import digest
from comms.agreement.question import Question
from comms.agreement.status import Status
from comms.compat import autograd
from comms.job import state
from comms.job.job import Attachment, Job
from comms.shapes import memory_order
from comms.text import name_ranks, optional, ranks_alike, warn_of_failure
from comms.watch import profile
from comms.watch.readback import Readback
from comms.watch.steps import Steps

_PASSES_APART, _FEWEST_PARTS = 8, 8  # So a step reads a 64th of the weights at most.
_PART_BYTES = 64 << 20
_PUBLISHED, _REMEMBERED = 16, 2048  # parts
_PATIENCE = 10  # ticks for all ranks to answer
_MOST_REQUESTS = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NOTE = "weights"

Stretch = tuple[str, int, int]  # a parameter's name, and a range of its values


class WeightWatch:
    """Takes checksums of one model's weights on this rank."""

    def __init__(
        self,
        group_name: str,
        parameters: Callable[[], Mapping[str, Tensor]],
        label: Callable[[], str],
    ) -> None:
        """`label` tells the model from others like it, alike on all ranks."""
        self._group_name, self.parameters, self._label = group_name, parameters, label
        self._passes, self._is_meant_to_differ = 0, False
        # By optimizer: the pass that its last step followed, or None if it has other parameters.
        self._stepped = weakref.WeakKeyDictionary[torch.optim.Optimizer, int | None]()
        self._has_failed = False
        self._parts: list[list[Stretch]] = []  # still to come in this round of the model
        self._unread: deque[tuple[str, str, list[str], Readback]] = deque(maxlen=_PUBLISHED)
        if job := state.latest:
            job.attachment(_Optimizers).watches.add(self)

    def backward_passed(self, compares: Callable[[], bool], calls: int = 0) -> None:
        """Counts a backward pass that averages. Every few passes it takes sums, if it `compares`.

        They are compared only between ranks that give the same number of `calls`.
        """
        self._passes += 1
        if self._passes % _PASSES_APART or self._has_failed:
            return
        try:
            state.current().attachment(_Optimizers).watches.add(self)  # The job may be a new one.
            self._add_up_a_part(not self._is_meant_to_differ and compares(), calls)
        except Exception as error:
            self._has_failed = True
            warn_of_failure("comparing a model's weights between ranks", error)

    def has_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """A step that follows no averaging is meant to part the replicas, as in local SGD."""
        if optimizer not in self._stepped:
            theirs = {id(each) for group in optimizer.param_groups for each in group["params"]}
            is_ours = not theirs.isdisjoint(map(id, self.parameters().values()))
            self._stepped[optimizer] = 0 if is_ours else None
        if (last := self._stepped[optimizer]) is not None:
            self._stepped[optimizer] = self._passes
            if last == self._passes and not self._is_meant_to_differ:
                self._is_meant_to_differ = _has_changed_weights(optimizer)

    def _add_up_a_part(self, compares: bool, calls: int) -> None:
        job, group, weights = state.current(), compat.group_named(self._group_name), self._weights()
        if not (job.can_check(group) and weights):
            return
        self._parts = self._parts or _cut(weights)
        part, device = self._parts.pop(0), next(iter(weights.values())).device
        part = [stretch for stretch in part if stretch[0] in weights]
        if not (compares and part) or compat.is_recording(device.type):
            return
        sums = torch.stack([_sum_of_bits(weights[name], *span) for name, *span in part])
        # Sums are compared only where ranks have run the same passes and collectives.
        ledger, names = job.ledger(group), [name for name, _, _ in part]
        moment = f"{self._passes} {digest(self._label(), ledger.cursor, calls, part):x}"
        self._unread.append((ledger.name, moment, names, Readback(sums)))
        while self._unread and (values := self._unread[0][3].tensor()) is not None:
            name, moment, names, _ = self._unread.popleft()
            by_name = dict(zip(names, values.tolist(), strict=True))
            job.attachment(_Comparison).add(f"{name} {moment}", by_name)

    def _weights(self) -> dict[str, Tensor]:
        local = {name: compat.local_part(each) for name, each in self.parameters().items()}
        plain = {n: x for n, x in local.items() if type(x) in (Tensor, torch.nn.Parameter)}
        device = next((each.device for each in plain.values() if not each.is_meta), None)
        return {n: x for n, x in plain.items() if x.device == device and x.layout == torch.strided}


def _has_changed_weights(optimizer: torch.optim.Optimizer) -> bool:
    """A checkpoint's code steps with a learning rate of 0, to make the optimizer's state."""
    groups = (group for group in optimizer.param_groups if group.get("lr", 1) != 0)
    return any(each.grad is not None for group in groups for each in group["params"])


def _cut(weights: Mapping[str, Tensor]) -> list[list[Stretch]]:
    total = sum(each.nbytes for each in weights.values())
    room = free = min(total // _FEWEST_PARTS + 16, _PART_BYTES)
    parts: list[list[Stretch]] = [[]]
    for name, weight in weights.items():
        start = 0
        while start < weight.numel():
            if free <= 0:
                parts.append([])
                free = room
            count = min(weight.numel() - start, -(-free // weight.itemsize))
            parts[-1].append((name, start, start + count))
            start, free = start + count, free - count * weight.itemsize
    return parts


def _sum_of_bits(weight: Tensor, start: int, stop: int) -> Tensor:
    """A checksum of a range of values: the wrapping sum of their bits, which has no rounding."""
    flat = weight.detach().permute(memory_order(weight)).reshape(-1)[start:stop]
    integers = _INTEGERS[min(flat.itemsize, 4)]
    return flat.resolve_conj().resolve_neg().contiguous().view(integers).sum(dtype=integers)


class _Optimizers(Attachment):
    """Tells the models' watches of each optimizer's step."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.watches = weakref.WeakSet[WeightWatch]()
        job.attachment(Steps).on_optimizer.append(self._after_step)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not autograd.is_in_backward():
            with optional("comparing a model's weights between ranks"):
                for watch in list(self.watches):
                    watch.has_stepped(optimizer)


class _Comparison(Attachment):
    """Compares sums with the neighbours'. On a difference, it asks the whole group for theirs."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._sums: dict[str, dict[str, int]] = {}  # by moment, oldest first
        self._latest: deque[tuple[str, int]] = deque(maxlen=_PUBLISHED)
        # The number of the latest request for all sums, their moment, and the rank that asks.
        self._request: Any = None
        self._question: Question | None = None  # once this rank has answered
        self._ticks = 0

    def add(self, moment: str, sums: dict[str, int]) -> None:
        self._sums[moment] = sums
        if len(self._sums) > _REMEMBERED:
            del self._sums[next(iter(self._sums))]
        self._latest.append((moment, digest(sums)))
        self.job.reporter.notes[_NOTE] = dict(self._latest)

    def compare(self, neighbours: Mapping[int, Status]) -> None:
        """After a request that has settled nothing, a later difference makes another."""
        assert self.job.monitor
        store, last = self.job.monitor.store, self._request
        if last and (self._ticks <= 2 * _PATIENCE or last[0] >= _MOST_REQUESTS):
            return
        theirs = (each.get("notes", {}).get(_NOTE, {}).items() for each in neighbours.values())
        for moment, checksum in (pair for pairs in theirs for pair in pairs):
            if (mine := self._sums.get(moment)) and digest(mine) != checksum:
                store.swap("drift", last, [last[0] + 1 if last else 1, moment, self.job.rank])
                return store.notify()

    def hear(self) -> None:
        assert self.job.monitor
        if (request := self.job.monitor.store.read("drift")) not in (None, self._request):
            self._request, self._question, self._ticks = request, None, 0

    def tick(self) -> None:
        self._ticks += 1
        if not self._request or self._ticks > _PATIENCE or not self._request[1]:
            return
        assert self.job.monitor
        (number, moment, asker), monitor, rank = self._request, self.job.monitor, self.job.rank
        if not self._question and (mine := self._sums.get(moment)):
            self._question = monitor.store.ask(f"drift/{number}", members_of(moment), rank, mine)
        question = self._question if asker == rank else None
        if question and (self._ticks == _PATIENCE or question.is_answered()):
            self._ticks = _PATIENCE
            if text := _explain(question.answers(), moment.split()[-2]):
                monitor.store.pin("drift", [_MOST_REQUESTS, "", rank])
                monitor.store.notify()
                profile.keep_finding(self.job, "drift", "drift", text)
                monitor.announcer.say(text)


def _explain(sums: Mapping[int, Mapping[str, int]], passes: str) -> str | None:
    names = next(iter(sums.values()), {})
    differing = [name for name in names if len({each[name] for each in sums.values()}) > 1]
    if not differing:
        return None
    alike = ranks_alike({rank: each[differing[0]] for rank, each in sums.items()})
    most, second, *_ = sorted(alike, key=len, reverse=True)
    who = f"differs among {name_ranks(sums)}"
    if len(most) > len(second):
        who = f"on {name_ranks(sums.keys() - most)} differs from that on {name_ranks(most)}"
    more = f", as do {len(differing) - 1} more of the weights compared" if differing[1:] else ""
    return (
        f"the replicas have drifted apart: {differing[0]} {who} at backward pass {passes}{more}. "
        "Look for code that changes weights or gradients on some ranks only, a checkpoint that "
        "not all ranks loaded, optimizers with different settings, or faulty hardware"
    )
