"""The communication hook for DistributedDataParallel. It names each bucket, and starts it."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from comms import compat
from comms.codecs import codec_named
from comms.compat import autograd
from comms.dispatch.all_reduce import all_reduce
from comms.dispatch.communicator import Pending
from comms.dispatch.links import Links
from comms.dispatch.named import Encoding, NamedBuffer, Piece, PreparedCall, Routing
from comms.dispatch.streams import StreamPairs
from comms.shapes import memory_order
from comms.transport.speeds import usual_bucket

_hooks_made: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()  # by group


class _Bucket(NamedTuple):
    buffer: Tensor
    future: Future[Tensor]
    links: Links
    unstarted: list[PreparedCall]
    started: list[tuple[PreparedCall, Pending]]

    def start(self) -> None:
        while self.unstarted:
            part = self.unstarted.pop(0)
            on_cpu = self.links.compares_tags  # On a GPU, `Averager` holds back what would block.
            self.started.append((part, part.start(asynchronous=on_cpu)))

    def finish(self) -> None:
        for part, pending in self.started:
            part.finish(pending)
        self.future.set_result(self.buffer)


class Averager:
    """Averages one DDP model's buckets, each while the rest of the backward pass runs."""

    def __init__(
        self,
        routing: Routing,
        group: dist.ProcessGroup | None,
        names: Mapping[int, tuple[str, ...]] | None = None,
    ) -> None:
        """`names` has those of each parameter, by its id."""
        self.routing, self.group, self._names = routing, group, names or {}
        self.counts_joined = True  # Ranks that have run out of data count towards the divisor.
        self._named: dict[tuple[int, ...], NamedBuffer] = {}  # by the ids of a bucket's parameters
        self._open: list[_Bucket] = []
        self._used: weakref.WeakKeyDictionary[Links, set[NamedBuffer]] = weakref.WeakKeyDictionary()
        self._scale: Tensor | None = None
        self._streams = StreamPairs()

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group() if self._group else None

    @group.setter
    def group(self, group: dist.ProcessGroup | None) -> None:
        """It is held weakly. A destroyed group must free its store, whose port the next needs."""
        self._group = None if group is None else weakref.ref(group)

    def __reduce__(self) -> Any:
        """DDP pickles the states of its hooks, though its copy does not register them."""
        return Averager, (replace(self.routing, model=None), None)

    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        with torch.profiler.record_function("comms::ddp_hook"):
            if not self.counts_joined:
                buffer.mul_(self._scale_for(bucket))
            future = self._average_sparse(buffer) if buffer.is_sparse else self._begin(bucket)
            # The last bucket can be ready before the pass ends, and DDP can skip it altogether.
            if not autograd.is_in_backward_node():
                if bucket.is_last():
                    self._finish()
            elif len(self._open) == 1 or bucket.is_last():
                autograd.after_backward(self._finish)
        return future

    def _begin(self, bucket: dist.GradBucket) -> Future[Tensor]:
        buffer, named = bucket.buffer(), self._name(bucket)
        parts = named.parts("avg", buffer, buffer, self.group)
        future: Future[Tensor] = Future(devices=[] if buffer.is_cpu else [buffer.device])
        work = _Bucket(buffer, future, parts[0].call.communicator.links, parts, [])
        used = self._used.setdefault(work.links, set())  # the same on all ranks, for NCCL's order
        is_first_use, is_behind = named not in used, self._open and self._open[-1].unstarted
        used.add(named)
        if not work.links.compares_tags and (is_first_use or is_behind):
            # It will block the host, for a vote or for new communicators. Peers may first need
            # something else from this rank's backward pass, so it waits for the end of that.
            self._open.append(work)
        elif work.links.gloo:
            self._open.append(work)
            work.start()
        else:
            self._queue(work)
        return future

    def _queue(self, bucket: _Bucket) -> None:
        """Queues all steps at once, on a side stream.

        A step left for later could land inside a CUDA graph, or among the user's collectives in an
        order that ranks differ on.
        """
        with self._streams.use_next(bucket.buffer.device):
            bucket.start()
            bucket.finish()

    @compat.without_dynamo
    def _finish(self) -> None:
        buckets, self._open = self._open, []
        for each in buckets:
            if each.links.gloo:
                each.start()
                each.finish()
            else:
                self._queue(each)

    def _name(self, bucket: dist.GradBucket) -> NamedBuffer:
        parameters = bucket.parameters()
        if (key := tuple(map(id, parameters))) not in self._named:
            pieces = [Piece(self._names.get(id(p), ()), _shape_in_bucket(p)) for p in parameters]
            # In smaller collectives, the codec works on one while the link carries another.
            most = usual_bucket(bucket.buffer().device)
            self._named[key] = NamedBuffer("DDP", "all_reduce", pieces, self.routing, most)
        return self._named[key]

    def _average_sparse(self, gradient: Tensor) -> Future[Tensor]:
        """As DDP does. Its size differs from rank to rank."""
        gradient.div_(dist.get_world_size(self.group))
        work = dist.all_reduce(gradient, group=self.group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def _scale_for(self, bucket: dist.GradBucket) -> Tensor:
        """From an average over all ranks to one over those that still train."""
        if self._scale is None or bucket.index() == 0:
            trains = torch.tensor(float(autograd.is_in_backward()), device=bucket.buffer().device)
            self._scale = 1 / all_reduce(trains, "avg", self.group)
        return self._scale


def _shape_in_bucket(parameter: Tensor) -> tuple[int, ...]:
    """DDP lays a gradient out like its parameter, and a complex value takes two places."""
    *outer, last = parameter.permute(memory_order(parameter)).shape or (1,)
    return (*outer, 2 * last if parameter.is_complex() else last)


@compat.without_dynamo
def _average_bucket(state: Averager, bucket: dist.GradBucket) -> Future[Tensor]:
    return state.average(bucket)


def ddp_hook(
    codec: str | None = None, group: dist.ProcessGroup | None = None
) -> tuple[object, Callable[[Any, dist.GradBucket], Future[Tensor]]]:
    """The `(state, hook)` for `DistributedDataParallel.register_comm_hook`.

    Each bucket travels while the rest of the backward pass runs. Pass the group that DDP has.
    """
    if codec is not None:
        codec_named(codec).require()
    routing = Routing(gradients=(Encoding(codec),) if codec else ())
    # Each group numbers its hooks, so that ranks can tell the buckets of two models apart.
    if isinstance(counted := group or dist.group.WORLD, dist.ProcessGroup):
        label = f"ddp_hook {next(_hooks_made.setdefault(counted, itertools.count(1)))}"
        routing = replace(routing, model=lambda: label)
    return Averager(routing, group), _average_bucket
