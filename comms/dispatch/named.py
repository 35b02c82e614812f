"""Carries the flat buffers of DDP and FSDP2, whose parameters an adapter has named.

Only a named tensor can get a codec. FSDP2's buffers have a row for each rank, and each row has a
piece of every parameter. DDP's bucket is one such row.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.codecs import codec_named
from comms.dispatch.communicator import Pending
from comms.dispatch.eager import CallOptions, EagerCall, call_for
from comms.source import caller


class Piece(NamedTuple):
    """One parameter's values in a row of a flat buffer."""

    names: tuple[str, ...]  # A tied parameter has several.
    shape: tuple[int, ...]  # in the order of memory, and of one rank's shard under FSDP2

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Encoding(NamedTuple):
    codec: str
    # Gets the names and the bytes of a collective's tensors, and gives the places of those that are
    # to be encoded. It is the pipeline's rule, so `comms` has none of its own.
    choose: Callable[[Sequence[tuple[tuple[str, ...], int]]], Sequence[int]] | None = None
    min_bytes: int = 0  # that `choose` asks for. It is only for the log.


@dataclass(frozen=True)
class Routing:
    """How the collectives of one model travel on one process group."""

    same_host: bool = True
    checked: bool = True
    gradients: tuple[Encoding, ...] = ()  # A piece gets the first that chooses it.
    weights: tuple[Encoding, ...] = ()
    model: Callable[[], str] | None = None  # gives a label that tells the model from others like it


class Share(NamedTuple):
    """The pieces of a buffer that travel as one collective."""

    codec: str | None
    places: tuple[int, ...]
    names: tuple[str, ...]
    sizes: list[int]


class PreparedCall(NamedTuple):
    """The collective of one share of a buffer, ready to start."""

    call: EagerCall
    inputs: list[Tensor]
    outputs: list[Tensor]

    def start(self, asynchronous: bool) -> Pending:
        # A gather can decode into columns of the buffer. An exact one must have all of it.
        spec, first = self.call.bound.spec, self.outputs[0]
        fits = spec.kind == "all_gather" and (spec.codec or first.is_contiguous())
        return self.call.start(self.inputs, True, asynchronous, self.outputs if fits else ())

    def finish(self, pending: Pending) -> None:
        pairs = zip(pending.result(), self.outputs, strict=True)
        compat.copy_each(self.outputs, [result.view(output.shape) for result, output in pairs])


class NamedBuffer:
    """The parameters in one collective's buffer, and how they are to travel."""

    def __init__(
        self,
        library: str,
        kind: str,
        pieces: Sequence[Piece],
        routing: Routing,
        most_bytes: float = math.inf,
    ) -> None:
        """An encoded share ends with the piece that takes it to `most_bytes`."""
        self._library, self.kind, self._pieces, self._routing = library, kind, pieces, routing
        self._sizes, self._most_bytes = [piece.numel for piece in pieces], most_bytes
        self._shares: dict[tuple[torch.dtype, int], list[Share]] = {}
        self.premultiplier = 1.0  # of `ReduceOp.PREMUL_SUM`, which a kernel cannot read

    def fits(self, output: Tensor, value: Tensor) -> bool:
        """A tensor subclass can send what it likes, and a smaller mesh has other shards."""
        return 0 < sum(self._sizes) == min(value.numel(), output.numel())

    def shares(self, output: Tensor, value: Tensor) -> list[Share]:
        rows = value.numel() // sum(self._sizes) if self.fits(output, value) else 0
        if (key := (value.dtype, rows)) not in self._shares:
            self._shares[key] = self._divide(*key)
        return self._shares[key]

    def call(
        self, share: Share, op: str, value: Tensor, group: dist.ProcessGroup | None
    ) -> EagerCall:
        routing = self._routing
        route = "same_host" if routing.same_host else "backend"
        notes = (routing.model(),) if routing.model else ()
        source = caller()._replace(library=self._library)
        options = CallOptions(self.kind, route, routing.checked, source, notes, plain=True)
        call = call_for(value, op, group, share.codec, share.names, options)
        if (site := call.bound.site) and self._has_whole_rows(value):
            site.sizes = share.sizes
        return call

    def _has_whole_rows(self, value: Tensor) -> bool:
        return any(self._sizes) and value.numel() % sum(self._sizes) == 0

    def parts(
        self, op: str, output: Tensor, value: Tensor, group: dist.ProcessGroup | None
    ) -> list[PreparedCall]:
        shares = self.shares(output, value)
        if not shares[0].codec:
            return [PreparedCall(self.call(shares[0], op, value, group), [value], [output])]
        inputs = self._apart(value)
        outputs = output.view(-1, sum(self._sizes)).split(self._sizes, 1)
        return [
            PreparedCall(
                self.call(share, op, value, group),
                [inputs[place] for place in share.places],
                [outputs[place] for place in share.places],
            )
            for share in shares
        ]

    def _apart(self, value: Tensor) -> list[Tensor]:
        """Each parameter's values, in its shape. On a GPU, a copy is one launch for all."""
        rows = value.view(-1, sum(self._sizes))
        if len(rows) == 1:
            apart = list(rows.split(self._sizes, 1))
        else:
            apart = [value.new_empty(len(rows), size) for size in self._sizes]
            torch.split_with_sizes_copy(rows, self._sizes, 1, out=apart)
        shapes = ((len(rows) * piece.shape[0], *piece.shape[1:]) for piece in self._pieces)
        return [each.view(shape) for each, shape in zip(apart, shapes, strict=True)]

    def _divide(self, dtype: torch.dtype, rows: int) -> list[Share]:
        """An exact share comes last. With no `rows`, the pieces are unknown, and all is exact."""
        routing, pieces = self._routing, self._pieces
        nbytes = [size * rows * dtype.itemsize for size in self._sizes]
        left = list(range(len(pieces)))
        divided: list[tuple[str | None, list[int]]] = []
        for codec, choose, _ in routing.weights if self.kind == "all_gather" else routing.gradients:
            if not (rows and codec_named(codec).shrinks(dtype)):
                continue
            tensors = [(pieces[place].names, nbytes[place]) for place in left]
            chosen, filled = [left[at] for at in choose(tensors)] if choose else left, math.inf
            for place in chosen if any(nbytes[place] for place in chosen) else ():
                if filled >= self._most_bytes:
                    divided.append((codec, []))
                    filled = 0
                divided[-1][1].append(place)
                filled += nbytes[place]
                left = [each for each in left if each != place]
        return [
            Share(
                codec,
                tuple(places),
                tuple(name for at in places for name in pieces[at].names[:1]),
                [self._sizes[at] for at in places],
            )
            for codec, places in (*divided, (None, left))
            if places
        ]


class _Expected(threading.local):
    buffers: dict[tuple[str, dist.ProcessGroup], NamedBuffer] | None = None


expected = _Expected()


@contextlib.contextmanager
def naming(buffers: dict[tuple[str, dist.ProcessGroup], NamedBuffer]) -> Iterator[None]:
    """Names this thread's next plain collective of each kind on each group.

    Each must have one input and one output, and its caller must wait for it. If the op can be
    `PREMUL_SUM`, set the buffer's `premultiplier`.
    """
    outer, expected.buffers = expected.buffers, buffers
    try:
        yield
    finally:
        expected.buffers = outer
