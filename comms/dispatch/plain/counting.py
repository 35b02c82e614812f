"""Numbers the plain calls that are not checked, so that a hang can tell who has not come."""

import functools

import torch
import torch.distributed as dist

from comms.agreement.ledger import Ledger, rank_set_of
from comms.agreement.plan import Entry, Plan
from comms.dispatch.plain.arguments import PlainCall
from comms.job.job import Job, ledger_name
from comms.watch.source import Source

_HISTORY = 256  # calls that can still be described
_TAGS = 16  # A script may use a new tag for each message, so tags share this many ledgers.


class Counter:
    """For one group and type of device. Each direction between two ranks has a ledger apart."""

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str, has_tags: bool) -> None:
        self._ledgers, self._device, self._has_tags = job.reporter.unchecked, device, has_tags
        self._name, self._rank = group.group_name, group.rank()
        self._members = dist.get_process_group_ranks(group)
        self._whole = self._ledger(unchecked_name(group, device))
        self._pairs: dict[tuple[int, int, int], Ledger] = {}
        self._plan = functools.lru_cache(1024)(self._new_plan)

    def count(self, call: PlainCall, source: Source) -> tuple[Ledger, int]:
        """The call's ledger and its position there."""
        kind, peer, ledger = call.kind, call.peer, self._whole
        if kind in ("send", "recv") and peer is not None:
            ends = (self._rank, peer) if kind == "send" else (peer, self._rank)
            ledger = self._between(*ends, call.tag)
        elif kind == "recv":
            ledger = self._ledger(self._whole.name.replace("/unchecked/", f"/any>{self._rank}/"))
        plan = self._plan(kind, peer, call.example.dtype, source)
        return ledger, ledger.count(plan, sum(map(torch.numel, call.inputs)))

    def has_received(self, sender: int, tag: int) -> None:
        """A receive from any rank has taken one of this sender's messages."""
        self._between(sender, self._rank, tag).cursor += 1

    def _between(self, sender: int, receiver: int, tag: int) -> Ledger:
        key = (sender, receiver, tag % _TAGS * self._has_tags)
        if key not in self._pairs:
            ranks = rank_set_of([*{self._members[sender], self._members[receiver]}])
            name = f"{ranks}/{self._name}/{sender}>{receiver}#{key[2]}/plain/{self._device}"
            self._pairs[key] = self._ledger(name)
        return self._pairs[key]

    def _ledger(self, name: str) -> Ledger:
        return self._ledgers.get(name) or self._ledgers.setdefault(name, Ledger(name, _HISTORY))

    def _new_plan(self, kind: str, peer: int | None, dtype: torch.dtype, source: Source) -> Plan:
        op = {"send": "to", "recv": "from"}.get(kind, "")
        if op:
            op += " any rank" if peer is None else f" rank {self._members[peer]}"
        dtype_name = str(dtype).removeprefix("torch.")
        return Plan([Entry(kind, self._name, op, dtype_name, None, source=str(source))], self._name)


def unchecked_name(group: dist.ProcessGroup, device: str) -> str:
    return f"{ledger_name(group)}/unchecked/plain/{device}"


def begin_at(job: Job, group: dist.ProcessGroup, device: str, count: int) -> None:
    """Ranks may begin their jobs at different collectives, so each goes on from PyTorch's count."""
    name = unchecked_name(group, device)
    job.reporter.unchecked.setdefault(name, Ledger(name, _HISTORY)).cursor = count
