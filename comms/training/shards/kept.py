"""The whole copies of sharded weights that `reshard_after_forward=False` keeps.

As a forward pass begins, the ranks agree on which shards have changed, and start all those gathers
in the order of use. A read then waits only for its own weight.

With a codec, a rank sends the difference between its shard and its rows of the copy. Whatever the
codec drops is thus part of the next difference, so the error does not build up.
"""

import enum
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comms import compat
from comms.agreement.plan import digest
from comms.dispatch.eager import CallOptions, call_for
from comms.shapes import as_bytes
from comms.source import Source
from comms.training.checksums import partial_sums
from comms.training.shards.layout import Layout, padded

# A change travels exactly if its norm is above this share of the shard's,
_LARGE_SHARE = 0.25
# or above this multiple of the change before it.
_LARGE_JUMP = 4.0
# The bytes of whole weights in one gather, by whether it is on a CPU and whether it is encoded.
# Exact buckets need a buffer, so they are small: a larger weight goes straight into its copy.
_BUCKET_BYTES = {
    (True, False): 1 << 19,
    (True, True): 8 << 20,
    (False, False): 4 << 20,
    (False, True): 25 << 20,
}
_SOURCE = Source(library="data_parallel, for its weights")
_UNREAD = 1 << 62
_first_reads = itertools.count()


class _Send(enum.IntEnum):
    """What a copy needs. The ranks follow whichever of them asks for the most."""

    NOTHING = 0
    DIFFERENCE = 1
    VALUES = 2


class Copy:
    """The whole weight on this rank. It has no reference to the shard, and so ends with it."""

    def __init__(self, shard: Tensor, layout: Layout) -> None:
        self.layout = layout
        with torch.inference_mode(False):
            self.padded = shard.new_empty(layout.rows * layout.size, *layout.shape[1:])
        self.whole = self.padded[: layout.shape[0]]
        start = compat.group_named(layout.group).rank() * layout.rows
        self.own_rows = self.whole[start : start + layout.rows]
        self.route, self.codec = "same_host", ""  # as the last hooked graph to read it has said
        self.first_read = _UNREAD
        self.gather: _Gather | None = None  # until it has been waited for
        self.writes: int | None = None  # the shard's version when it was sent
        # Of the shard's bits then, if it was encoded. Otherwise the copy has those bits itself.
        self.sums: Tensor | None = None
        self.norm: float | None = None  # of its own rows, since they last travelled exactly
        self.last_change = math.inf


class _Gather:
    """One started collective, for the copies of a bucket."""

    def __init__(self, bucket: Sequence["_Review"], codec: str) -> None:
        self._copies = [each.copy for each in bucket]
        first = self._copies[0]
        inputs = [each.to_send(bool(codec)) for each in bucket]
        names = tuple(copy.layout.name for copy in self._copies)
        options = CallOptions(
            "all_gather", first.route, source=_SOURCE, plain=True, of_differences=bool(codec)
        )
        group = compat.group_named(first.layout.group)
        call = call_for(inputs[0], "", group, codec or None, names, options)
        self._pending = call.start(inputs, into=[copy.padded for copy in self._copies])
        self._pending.communicator.prefetched[self._pending] = None
        for copy in self._copies:
            copy.gather = self

    @torch.no_grad()
    def finish(self) -> None:
        compat.copy_each([copy.padded for copy in self._copies], self._pending.result())
        self._pending.communicator.prefetched.pop(self._pending, None)
        for copy in self._copies:
            copy.gather = None


class _Review:
    """Compares one shard with what was last sent of it. `measure` is still on the device."""

    def __init__(self, shard: Tensor, layout: Layout) -> None:
        self.copy = copy = copy_of(shard, layout)
        copy.layout, was_in_flight = layout, copy.gather is not None
        if copy.gather:
            copy.gather.finish()
        self._shard = shard.resolve_conj().resolve_neg().contiguous()
        self._writes = compat.writes_to(shard)
        self._difference: Tensor | None = None
        self.measure: Tensor | None = None
        if copy.writes == self._writes:  # Not every write raises the version.
            self.measure = _differs(self._shard, copy)
        # A write during an exact gather may have reached some ranks only.
        elif copy.codec and copy.writes is not None and not was_in_flight:
            self._difference = self._shard - copy.own_rows
            self.measure = _norm(self._difference)

    def need(self, measured: float) -> _Send:
        copy = self.copy
        if self.measure is None:
            return _Send.VALUES
        if self._difference is None:
            return _Send.VALUES if measured else _Send.NOTHING
        if copy.norm is None:
            copy.norm = float(_norm(copy.own_rows))
        most = min(_LARGE_SHARE * copy.norm, _LARGE_JUMP * copy.last_change)
        copy.last_change = measured or math.inf
        return _Send.DIFFERENCE if measured <= most else _Send.VALUES

    def to_send(self, as_difference: bool) -> Tensor:
        copy, values, difference = self.copy, self._shard, self._difference
        self._difference = None
        if as_difference:
            values = values - copy.own_rows if difference is None else difference
        else:
            copy.norm = None
        return padded(values, copy.layout.rows)

    def mark_as_sent(self, as_difference: bool) -> None:
        self.copy.writes = self._writes
        self.copy.sums = partial_sums(self._shard) if as_difference else None


def _differs(shard: Tensor, copy: Copy) -> Tensor:
    if copy.sums is not None:
        return (partial_sums(shard) != copy.sums).any()
    now, sent = as_bytes(shard), as_bytes(copy.own_rows)
    if not (len(now) % 8 or now.storage_offset() % 8 or sent.storage_offset() % 8):
        now, sent = now.view(torch.int64), sent.view(torch.int64)
    return (now != sent).any()


def _norm(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    if flat.is_cpu and flat.dtype == torch.float32:  # This is several times quicker there.
        return torch.dot(flat, flat).sqrt()
    return torch.linalg.vector_norm(flat)


_copies: weakref.WeakKeyDictionary[Any, dict[object, Copy]] = weakref.WeakKeyDictionary()


def copy_of(shard: Tensor, layout: Layout) -> Copy:
    """A shard is known by its memory, since that is all that a compiled graph has of it."""
    if (in_storage := _copies.get(storage := shard.untyped_storage())) is None:
        in_storage = _copies[storage] = {}
    if (key := (shard.storage_offset(), shard.shape, shard.stride())) not in in_storage:
        layout.require_shard(shard)
        in_storage[key] = Copy(shard, layout)
    return in_storage[key]


def distrust(shard: Tensor) -> None:
    """Has the shard's values travel exactly at the next `refresh`."""
    for copy in _copies.get(shard.untyped_storage(), {}).values():
        copy.writes = None


class Shard(NamedTuple):
    values: Tensor
    layout: Layout


def refresh(shards: Iterable[Shard]) -> None:
    """Starts the gathers of those shards that have changed on any rank. All ranks call it alike."""
    by_group: dict[object, list[Shard]] = defaultdict(list)
    for shard in shards:
        by_group[shard.layout.group, shard.values.device].append(shard)
    with torch.inference_mode(False), torch.no_grad():
        for members in by_group.values():
            for bucket, codec in _buckets(_agree([_Review(*each) for each in members])):
                _Gather(bucket, codec)
                for review in bucket:
                    review.mark_as_sent(bool(codec))


def _agree(reviews: list[_Review]) -> list[tuple[_Review, str]]:
    """Those that must travel, with their codecs, in an order of use that all ranks share."""
    measures = [each.measure for each in reviews if each.measure is not None]
    measured = iter(torch.stack(measures).tolist() if measures else ())
    needs = [each.need(0 if each.measure is None else next(measured)) for each in reviews]
    first, places = reviews[0].copy, [each.copy.first_read for each in reviews]
    mine = torch.tensor([needs, places], device=first.padded.device)
    which = f"{digest([each.copy.layout.name for each in reviews]):x}"
    names = (f"the changes to {first.layout.name} and {len(reviews) - 1} more ({which})",)
    options = CallOptions(source=_SOURCE, plain=True)
    call = call_for(mine, "max", compat.group_named(first.layout.group), None, names, options)
    needs, places = call.start([mine], overwrite=True).result()[0].tolist()
    return [
        (reviews[at], reviews[at].copy.codec if needs[at] == _Send.DIFFERENCE else "")
        for at in sorted(range(len(reviews)), key=places.__getitem__)
        if needs[at] != _Send.NOTHING
    ]


def _buckets(due: list[tuple[_Review, str]]) -> list[tuple[list[_Review], str]]:
    """A bucket has the place of its first member. A large weight does not end the open one."""
    buckets: list[tuple[list[_Review], str]] = []
    filling: dict[object, tuple[list[_Review], int]] = {}
    for review, codec in due:
        whole = review.copy.padded
        room = _BUCKET_BYTES[whole.is_cpu, bool(codec)]
        kind = whole.dtype, review.copy.route, codec
        bucket, used = filling.get(kind, ([], room))
        if used + whole.nbytes > room or not bucket:
            bucket, used = [], 0
            buckets.append((bucket, codec))
        bucket.append(review)
        if whole.nbytes <= room:
            filling[kind] = bucket, used + whole.nbytes
    return buckets


def read(shard: Tensor, layout: Layout, route: str, codec: str) -> Tensor:
    """The copy itself, which nothing may write to. A `route` sets how it travels from now on."""
    copy = copy_of(shard, layout)
    if route:
        copy.route, copy.codec = route, codec
        if not codec and copy.sums is not None:  # An exact graph follows a lossy one.
            copy.writes = None
    if copy.first_read == _UNREAD:
        copy.first_read = next(_first_reads)
    if copy.writes != compat.writes_to(shard):  # It is no part of the module that was called.
        refresh([Shard(shard, layout)])
    if copy.gather:
        copy.gather.finish()
    return copy.whole.data
