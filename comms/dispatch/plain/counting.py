"""Numbers the plain calls that are not checked, so that a hang can tell who has not come."""

import functools
import zlib

import torch
import torch.distributed as dist

from comms import compat
from comms.agreement.ledger import Ledger, rank_set_of
from comms.agreement.plan import BETWEEN_TWO, Entry, Plan
from comms.dispatch.plain.arguments import PlainCall
from comms.job.job import Job, ledger_name
from comms.source import Source

_HISTORY, _TAGGED_HISTORY = 256, 16  # calls that can still be described
_TAGS = 61  # A script may use a new tag for each message, so tags share this many ledgers.


class CallCounter:
    """For one group and type of device. Each direction between two ranks has a ledger apart."""

    def __init__(self, job: Job, group: dist.ProcessGroup, device: str, issued: int) -> None:
        """Ranks may begin their jobs at different collectives. PyTorch had `issued` so many."""
        self._ledgers, self._device = job.reporter.unchecked, device
        self._has_tags = not compat.is_nccl(group, device)
        self._name, self._rank = group.group_name, group.rank()
        self._members = dist.get_process_group_ranks(group)
        self._whole = self._ledger(f"{ledger_name(group)}/unchecked")
        self._whole.cursor = issued
        self._from_any = self._ledger(f"{ledger_name(group)}/any>{self._rank}")
        self._pairs: dict[tuple[int, int, int], Ledger] = {}

    def count(self, call: PlainCall, source: Source) -> tuple[Ledger, int]:
        """The call's ledger and its position there."""
        kind, peer = call.kind, call.peer
        ledger = self._ledger_of_message(call) if kind in BETWEEN_TWO else self._whole
        other_end = peer if peer is None or ledger is self._whole else self._members[peer]
        plan = _plan(kind, self._name, other_end, call.tag, call.example.dtype, source)
        return ledger, ledger.count(plan, sum(map(torch.numel, call.inputs)))

    def number_of_message(self, call: PlainCall) -> int | None:
        """Ahead of `count`: a number that is the same at both ends. None for a collective."""
        if call.kind not in BETWEEN_TWO:
            return None
        ledger = self._ledger_of_message(call)
        return zlib.crc32(ledger.name.encode()) << 30 | ledger.cursor % 2**30

    def _ledger_of_message(self, call: PlainCall) -> Ledger:
        if call.peer is None:
            return self._from_any
        ends = (self._rank, call.peer) if call.kind == "send" else (call.peer, self._rank)
        return self._between(*ends, call.tag)

    def has_received(self, sender: int, tag: int) -> None:
        """A receive from any rank has taken one of this sender's messages."""
        self._between(sender, self._rank, tag).cursor += 1

    def _between(self, sender: int, receiver: int, tag: int) -> Ledger:
        key = (sender, receiver, tag % _TAGS * self._has_tags)
        if key not in self._pairs:
            ranks = rank_set_of([*{self._members[sender], self._members[receiver]}])
            name = f"{ranks}/{self._name}/{sender}>{receiver}#{key[2]}"
            self._pairs[key] = self._ledger(name, _TAGGED_HISTORY if key[2] else _HISTORY)
        return self._pairs[key]

    def _ledger(self, name: str, history: int = _HISTORY) -> Ledger:
        ledger = Ledger(f"{name}/plain/{self._device}", history)
        self._ledgers[ledger.name] = ledger
        return ledger


@functools.lru_cache(1024)
def _plan(
    kind: str, group: str, peer: int | None, tag: int | None, dtype: torch.dtype, source: Source
) -> Plan:
    op = {"send": "to", "recv": "from"}.get(kind, "")
    if op:
        op += (" any rank" if peer is None else f" rank {peer}") + f" with tag {tag}" * bool(tag)
    dtype_name = str(dtype).removeprefix("torch.")
    return Plan([Entry(kind, group, op, dtype_name, None, source=str(source))], group)
