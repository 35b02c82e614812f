"""Gives all replicas of a model the buffers of the group's first rank, when DDP would.

DDP broadcasts them as a forward pass begins, if the forward pass before it was one whose gradients
are averaged. A DDP script that evaluates on its first rank alone avoids that broadcast by calling
`ddp.module`. A data_parallel model has no such inner model. So ahead of a forward pass without
gradients, the first rank puts its buffers into the store, for whichever ranks make that call too.
"""

import contextlib
import ctypes
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from comms import compat
from comms.dispatch.communicator import communicator_for
from comms.dispatch.eager import Way, call_for
from comms.errors import PeerError, RankMismatchError
from comms.polling import spacing, wait_briefly
from comms.shapes import as_bytes

_WAY = Way(source="in data_parallel, for its buffers")
_VALUE_BYTES = 4 << 20  # A TCPStore refuses values of over 8 MiB.
_SECONDS_FOR_READERS = 5.0


class Buffers:
    """The buffers of one model on this rank."""

    def __init__(
        self, model: nn.Module, ignored: Collection[str], group_name: str, label: str, key: str
    ) -> None:
        """The ranks compare `label`. `key` is the same on all of them, and new to the store."""
        self._model, self.ignored, self._group_name = model, frozenset(ignored), group_name
        self._label, self._key = label, f"disthooks/buffers/{key}"
        self._round = 0  # forward passes whose gradients are averaged
        self._due = True  # DDP would broadcast at this rank's next forward pass.
        self._collective_due = True  # Unlike `_due`, this is the same on all ranks.
        self._published: list[str] = []  # keys in the store
        self._expired: list[str] = []  # those that no rank will read any more
        self._awaits_readers = True

    def before_training(self, syncs: bool) -> None:
        """All ranks are beginning a forward pass with gradients."""
        if self._collective_due:
            self._share(self._broadcast, overwrite=self._due)
        self._due = self._collective_due = syncs
        self._round += syncs

    def before_evaluating(self) -> None:
        """This rank is beginning a forward pass without gradients."""
        if self._due:
            has_store = communicator_for(self._group_name).checked
            self._share(self._through_store if has_store else self._broadcast)
        self._due = False

    def broadcast(self) -> None:
        self._share(self._broadcast)

    def gradients_averaged(self) -> None:
        """All ranks have come this far, and so have read what they wanted from the store."""
        self._expired += self._published
        self._published.clear()

    @torch.no_grad()
    def _share(self, first_ranks: Callable[[Tensor], Tensor], overwrite: bool = True) -> None:
        named = self._model.named_buffers()
        # As under DDP, autograd must not notice the write: it may have saved a buffer.
        buffers = [compat.local_part(each).data for name, each in named if name not in self.ignored]
        if not (buffers := [each for each in buffers if each.numel()]):
            return
        buffers.sort(key=lambda each: -each.itemsize)  # so that each is aligned
        device = buffers[0].device
        pieces = [as_bytes(each.resolve_conj().contiguous()).to(device) for each in buffers]
        pieces.append(pieces[0].new_zeros(-sum(map(len, pieces)) % 8))
        flat = first_ranks(torch.cat(pieces))
        if overwrite and compat.group_named(self._group_name).rank():
            for buffer, piece in zip(buffers, flat.split(list(map(len, pieces))), strict=False):
                buffer.copy_(piece.view(buffer.dtype).view(buffer.shape))

    def _broadcast(self, flat: Tensor) -> Tensor:
        """As a sum to which the other ranks add zeros, which every transport can carry."""
        group, words = compat.group_named(self._group_name), flat.view(torch.int64)
        call = call_for(words, "sum", group, None, (self._label,), _WAY)
        mine = words.zero_() if group.rank() else words
        return call.pending([mine], overwrite=True).result()[0].view(torch.uint8)

    def _through_store(self, flat: Tensor) -> Tensor:
        store, prefix = compat.default_store(), f"{self._key}/{self._round}"
        on_cpu = flat.cpu()
        values = {f"{prefix}/{n}": each for n, each in enumerate(on_cpu.split(_VALUE_BYTES))}
        if compat.group_named(self._group_name).rank():
            self._read(store, prefix, values)
        else:
            self._publish(store, prefix, values)
        return on_cpu

    def _publish(self, store: dist.Store, prefix: str, values: dict[str, Tensor]) -> None:
        with contextlib.suppress(RuntimeError):  # A store written in Python may not delete.
            while self._expired:
                store.delete_key(self._expired.pop())
        for key, value in values.items():
            store.set(key, ctypes.string_at(value.data_ptr(), len(value)))  # type: ignore[arg-type]
        store.set(f"{prefix}/size", str(sum(map(len, values.values()))))
        self._published += [*values, f"{prefix}/size", f"{prefix}/readers"]
        # The store may end with this process. If the others stay away once, they are not expected.
        others = compat.group_named(self._group_name).size() - 1
        self._awaits_readers = self._awaits_readers and wait_briefly(
            lambda: store.add(f"{prefix}/readers", 0) == others, _SECONDS_FOR_READERS
        )

    def _read(self, store: dist.Store, prefix: str, values: dict[str, Tensor]) -> None:
        communicator = communicator_for(self._group_name)
        job, wait = communicator.job, communicator.new_wait()
        try:
            job.wait_until(lambda: store.check([f"{prefix}/size"]), wait, spacing(job.size))
        except PeerError as error:
            error.add_note(
                f"This rank called a data_parallel model, and was waiting for {self._label} from "
                "the first rank of its group. To evaluate without that rank, call model.forward"
            )
            raise
        theirs, mine = int(store.get(f"{prefix}/size")), sum(map(len, values.values()))
        if theirs != mine:
            raise RankMismatchError(
                f"{self._label} have {mine} bytes on this rank, and {theirs} on the group's first"
            )
        for key, value in values.items():
            value.copy_(torch.frombuffer(bytearray(store.get(key)), dtype=torch.uint8))
        store.add(f"{prefix}/readers", 1)
