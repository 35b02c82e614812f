"""Carries the buckets and the buffers of stock DistributedDataParallel."""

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
from comms.dispatch.communicator import Pending
from comms.dispatch.eager import Call, all_reduce, call_for
from comms.dispatch.links import Links
from comms.dispatch.streams import StreamPairs
from comms.job import state
from comms.shapes import as_bytes, memory_order
from comms.training.routing import Encoding, Piece, Routing, Share, divide
from comms.transport.gloo import Gloo
from comms.transport.speeds import usual_bucket
from comms.watch.own_calls import OwnCalls

_hooks_made: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()  # by group


class _Bucket(NamedTuple):
    buffer: Tensor
    future: Future[Tensor]
    links: Links
    unstarted: list[tuple[Call, list[Tensor]]]
    started: list[tuple[Pending, list[Tensor]]]

    def start(self) -> None:
        while self.unstarted:
            call, inputs = self.unstarted.pop(0)
            on_cpu = self.links.compares_tags  # On a GPU, `Averager` holds back what would block.
            self.started.append((call.pending(inputs, overwrite=True, asynchronous=on_cpu), inputs))

    def finish(self) -> None:
        for pending, inputs in self.started:
            compat.copy_each(inputs, pending.result())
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
        self._layouts: dict[tuple[int, ...], tuple[list[Piece], list[Share]]] = {}
        self._open: list[_Bucket] = []
        self._started_before: weakref.WeakKeyDictionary[Call, set[int]] = (
            weakref.WeakKeyDictionary()
        )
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
        buffer, calls = bucket.buffer(), self._calls_for(bucket)
        future: Future[Tensor] = Future(devices=[] if buffer.is_cpu else [buffer.device])
        work = _Bucket(buffer, future, calls[0][0].communicator.links, calls, [])
        is_behind = self._open and self._open[-1].unstarted
        if not work.links.compares_tags and (self._is_first_use(calls) or is_behind):
            # It will block the host, for a vote or for new communicators. Peers may first need
            # something else from this rank's backward pass, so it waits for the end of that.
            self._open.append(work)
        elif work.links.gloo:
            self._open.append(work)
            work.start()
        else:
            self._queue(work)
        return future

    def _is_first_use(self, calls: list[tuple[Call, list[Tensor]]]) -> bool:
        """The same on all ranks, as it must be for NCCL's order."""
        is_first = False
        for call, inputs in calls:
            sizes = self._started_before.setdefault(call, set())
            is_first |= (size := sum(each.numel() for each in inputs)) not in sizes
            sizes.add(size)
        return is_first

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

    def _calls_for(self, bucket: dist.GradBucket) -> list[tuple[Call, list[Tensor]]]:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if (key := tuple(map(id, parameters))) not in self._layouts:
            pieces = [Piece(self._names.get(id(p), ()), _shape_in_bucket(p)) for p in parameters]
            # In smaller collectives, the codec works on one while the link carries another.
            most = usual_bucket(buffer.device)
            shares = divide(pieces, buffer.dtype, self.routing.gradients, most_bytes=most)
            self._layouts[key] = pieces, shares
        pieces, shares = self._layouts[key]
        way = self.routing.way("all_reduce", "in DDP")
        calls = [call_for(buffer, "avg", self.group, s.codec, s.names, way) for s in shares]
        if not shares[0].codec:
            return [(calls[0], [buffer])]
        flat = buffer.split([piece.numel for piece in pieces])
        apart = [each.view(piece.shape) for each, piece in zip(flat, pieces, strict=True)]
        return [(call, share.of(apart)) for call, share in zip(calls, shares, strict=True)]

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


def broadcast_buffers(
    tensors: list[Tensor],
    routing: Routing,
    group: dist.ProcessGroup,
    source: int,
    stock: Callable[[], None],
) -> None:
    """Gives all ranks the buffers of `source`: within a host by ourselves, and else by `stock`."""

    way = routing.way("all_gather", "in DDP, for its buffers")
    plain = all(type(t) is Tensor and t.is_cpu and t.layout == torch.strided for t in tensors)

    def by_stock() -> None:
        state.current().attachment(OwnCalls).time(group, "broadcast", tensors, stock)

    if not plain:
        return by_stock()
    dense = [each.detach().resolve_conj().contiguous() for each in tensors]
    run = list(map(as_bytes, dense))
    call, nbytes = call_for(run[0], "", group, None, (), way), sum(map(len, run))

    def send() -> None:
        communicator, links = call.communicator, call.communicator.links
        if not (memory := routing.same_host and links.shared_memory):
            if links.gloo and isinstance(backend := links.backend, Gloo):
                communicator.complete(backend.compare_tags(call.tag))
            return by_stock()
        if meter := communicator.meter:
            meter.transport = memory
        mine = torch.cat(run) if group.rank() == source else run[0][:0]
        counts = [nbytes * (rank == source) for rank in range(group.size())]
        memory.gather_shares(run, mine, counts, call.tag)
        compat.copy_each([each.detach() for each in tensors], dense)

    return call.carry(run, send)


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
