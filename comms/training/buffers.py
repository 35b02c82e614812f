"""Gives all replicas of a model the buffers of the group's first rank, when DDP would.

DDP broadcasts them as a forward pass begins, if the forward pass before it was one whose gradients
are averaged. A DDP script that evaluates on one rank alone avoids that broadcast by calling
`ddp.module`. A data_parallel model has no such inner model, so its evaluation must not communicate.
Each rank therefore gets a copy of the first rank's buffers when a backward pass ends, and takes
that over if a forward pass without gradients comes next.
"""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from comms import compat
from comms.dispatch.eager import CallOptions, call_for
from comms.job import state
from comms.job.job import Table
from comms.shapes import as_bytes
from comms.source import Source

_OPTIONS = CallOptions(source=Source(library="data_parallel, for its buffers"))


class Buffers:
    """The buffers of one model on this rank."""

    def __init__(
        self, model: nn.Module, ignored: Collection[str], group_name: str, label: str
    ) -> None:
        """The ranks compare `label`."""
        self._model, self.ignored, self.group_name = model, frozenset(ignored), group_name
        self._label = label
        self._due = True  # DDP would broadcast at this rank's next forward pass.
        self._collective_due = True  # Unlike `_due`, this is the same on all ranks.
        self._copies: dict[str, tuple[Tensor, Tensor]] = {}  # this rank's bytes and the first's

    def before_training(self, syncs: bool) -> None:
        """Broadcasts the buffers if they are due. All ranks of the group call this together."""
        if self._collective_due:
            self.broadcast(overwrite=self._due)
        self._due = self._collective_due = syncs
        self._copies = {}

    def expect_backward(self) -> None:
        """Has the end of the next backward pass copy the buffers, which training may change."""
        uncopied = state.current().attachment(_Uncopied).items.setdefault(self.group_name, {})
        uncopied.pop(self, None)
        if self._due and any(module.training for module in self._model.modules()):
            uncopied[self] = None

    def before_evaluating(self) -> None:
        """Takes the first rank's buffers for a forward pass without gradients."""
        uncopied = _uncopied(self.group_name)
        if self in uncopied:  # In the middle of a step, all ranks make the same calls.
            del uncopied[self]
            self.broadcast()
        elif self._due:
            self._take_copies()
        self._due, self._copies = False, {}

    @torch.no_grad()
    def broadcast(self, overwrite: bool = True) -> None:
        buffers = self._buffers()
        first_ranks = self._from_first([*map(_bytes_of, buffers.values())])
        if overwrite and compat.group_named(self.group_name).rank():
            for buffer, piece in zip(buffers.values(), first_ranks, strict=True):
                buffer.copy_(piece.view(buffer.dtype).view(buffer.shape))

    @torch.no_grad()
    def copy_from_first(self) -> None:
        own = {name: _bytes_of(each) for name, each in self._buffers().items()}
        first_ranks = self._from_first([*own.values()])
        if compat.group_named(self.group_name).rank():
            pairs = zip(own.items(), first_ranks, strict=True)
            self._copies = {name: (mine.clone(), theirs) for (name, mine), theirs in pairs}

    @torch.no_grad()
    def _take_copies(self) -> None:
        """Loads the copies, except into buffers that the script has set since they were made."""
        for name, buffer in self._buffers().items() if self._copies else ():
            if name in self._copies and len(self._copies[name][0]) == buffer.nbytes:
                then, first_ranks = (each.to(buffer.device) for each in self._copies[name])
                now = _bytes_of(buffer)
                chosen = torch.where((then == now).all(), first_ranks, now)
                buffer.copy_(chosen.view(buffer.dtype).view(buffer.shape))

    def _buffers(self) -> dict[str, Tensor]:
        """The buffers to share, the widest dtypes first so that each is aligned in one message.

        As under DDP, autograd must not notice a write to one: it may have saved the buffer.
        """
        named = sorted(self._model.named_buffers(), key=lambda pair: -pair[1].itemsize)
        local = {n: compat.local_part(each).data for n, each in named if n not in self.ignored}
        return {name: each for name, each in local.items() if each.numel()}

    def _from_first(self, pieces: list[Tensor]) -> list[Tensor]:
        """The first rank's pieces, sent as a sum to which the other ranks add zeros."""
        if not pieces:
            return []
        group, lengths = compat.group_named(self.group_name), [*map(len, pieces)]
        padding = pieces[0].new_zeros(-sum(lengths) % 8)
        words = torch.cat([each.to(padding.device) for each in (*pieces, padding)]).view(
            torch.int64
        )
        call = call_for(words, "sum", group, None, (self._label,), _OPTIONS)
        (total,) = call.start([words.zero_() if group.rank() else words], overwrite=True).result()
        return list(total.view(torch.uint8).split([*lengths, len(padding)])[:-1])


def is_alone(group: dist.ProcessGroup) -> bool:
    return group.size() == 1 or dist.get_backend(group) == "fake"


def buffers_of(
    model: nn.Module, ignored: Collection[str], group: dist.ProcessGroup, suffix: str
) -> Buffers | None:
    """The model's `Buffers`, or None if there is nothing to broadcast."""
    if is_alone(group) or all(name in ignored for name, _ in model.named_buffers()):
        return None
    return Buffers(model, ignored, group.group_name, f"the buffers{suffix}")


class _Uncopied(Table[str, dict[Buffers, None]]):
    """By group: the models whose buffers have changed since their last copy, in order of call."""


def copy_all(group_name: str) -> None:
    """Copies the buffers of every model that was called, even if no backward pass reached it."""
    uncopied = _uncopied(group_name)
    for buffers in list(uncopied):
        del uncopied[buffers]
        buffers.copy_from_first()


def _uncopied(group_name: str) -> dict[Buffers, None]:
    """The group's models that need a copy. Empty once the group has been destroyed."""
    if (job := state.latest) and group_name in compat.groups().values():
        return job.attachment(_Uncopied).items.get(group_name, {})
    return {}


def _bytes_of(buffer: Tensor) -> Tensor:
    return as_bytes(buffer.resolve_conj().contiguous())
