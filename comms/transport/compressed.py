"""The four collectives with encoded bytes on another transport. Sums are taken in fp32."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comms.codecs import Codec, Kernels, Tiling, kernels_for, tiling_of
from comms.codecs.tiling import Matrix, flat
from comms.shapes import as_bytes, gathered_shape, row_numel, scattered_shape
from comms.text import warn_once
from comms.transport.base import Gatherer, HeadersDiffer, Outcome, Wire, then


class Compressed:
    """Inputs are encoded when a collective starts, and results decoded when it is waited for.

    Both happen on the caller's stream, so no input or result ever belongs to another.
    """

    def __init__(
        self,
        wire: Wire,
        later: Callable[[], Wire],
        codec: Codec,
        min_bytes: int = 0,
        weight: float | None = None,
    ) -> None:
        """`later` gives the link for an all-reduce's second hop, if it comes to need one.

        `weight` is this rank's share in an average, where those are not all equal.
        """
        self._weight = weight or 1 / wire.size
        self.rank, self.size, self.name = wire.rank, wire.size, wire.name
        self.wire, self._later, self.codec, self._min_bytes = wire, later, codec, min_bytes

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        outputs = None
        if donated and inputs[0].is_cpu:  # Fresh memory costs more in page faults than decoding.
            outputs = [x if donated >> i & 1 else torch.empty_like(x) for i, x in enumerate(inputs)]
        tiling = tiling_of(self.codec, (value.shape for value in inputs))
        return self.all_reduce_tiled(tiling, inputs, op, tag, outputs)

    def all_reduce_tiled(
        self, tiling: Tiling, inputs: list[Tensor], op: str, tag: int, outputs: list[Tensor] | None
    ) -> Outcome:
        """Reads the inputs as the tiling's matrices. The results are `outputs`, or new tensors.

        Every rank decodes the same bytes in the same way, and so ends with the same bits.
        """
        kernels, dtype = kernels_for(self.codec, inputs[0]), inputs[0].dtype
        shapes = [value.shape for value in inputs]

        def decode(terms: list[Tensor]) -> Outcome:
            if outputs:
                return _decode_over(kernels, tiling, outputs, terms)
            return kernels.decode(tiling, terms, shapes, dtype)

        mine, nbytes = kernels.encode(tiling, inputs, self._factor(op)), tiling.nbytes
        if self.size == 2:  # One swap moves as many bytes as the two hops below, and rounds once.
            theirs = kernels.new_packet(nbytes, mine)
            counts, terms = (
                ([nbytes, 0], [theirs, mine]) if self.rank else ([0, nbytes], [mine, theirs])
            )
            swap = self.wire.all_to_all_into(theirs, mine, counts, counts, tag)
            return then(swap, lambda _: decode(terms))

        spans = tiling.spans(self.size)
        own, sizes = spans[self.rank], [span.nbytes for span in spans]

        def share(terms: list[Tensor]) -> Outcome:
            """The packet has been sent, so the sums can take its place."""
            kernels.recode(tiling, own, terms, total := mine[own.start : own.stop])
            return then(self._later().gather_shares([mine], total, sizes, tag), decode)

        return then(self._scatter(kernels, mine, sizes, tag), share, communicates_on=mine.device)

    def all_gather(
        self, inputs: Sequence[Tensor], tag: int, into: Sequence[Tensor] = (), adds: bool = False
    ) -> Outcome:
        return all_gather_encoded(self.wire, self.codec, inputs, tag, into, adds)

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        kernels, dtype = kernels_for(self.codec, inputs[0]), inputs[0].dtype
        shapes = [scattered_shape(value, self.size) for value in inputs]
        tiling = tiling_of(self.codec, shapes)
        packet = kernels.encode(tiling, inputs, self._factor(op), parts=self.size)
        return then(
            self._scatter(kernels, packet, [tiling.nbytes] * self.size, tag),
            lambda terms: kernels.decode(tiling, terms, shapes, dtype),
        )

    def reduce_parts(
        self,
        tiling: Tiling,
        inputs: list[Tensor],
        outputs: list[Tensor],
        counts: Sequence[int],
        op: str,
        tag: int,
    ) -> Outcome:
        """A reduce-scatter in which each rank gets its `count` of the inputs' parts."""
        kernels = kernels_for(self.codec, inputs[0])
        packet = kernels.encode(tiling, inputs, self._factor(op), parts=sum(counts))
        return then(
            self._scatter(kernels, packet, [count * tiling.nbytes for count in counts], tag),
            lambda terms: _decode_over(kernels, tiling, outputs, terms, counts[self.rank]),
        )

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        """Both ends of a message know its length, so they agree on whether it is encoded."""
        kernels, width = kernels_for(self.codec, value), row_numel(value)
        result = value.new_empty(sum(received), *value.shape[1:])
        outgoing = list(value.view(len(value), width).split([*sent]))
        incoming = list(result.view(len(result), width).split([*received]))
        incoming[self.rank].copy_(outgoing[self.rank])
        outgoing[self.rank] = incoming[self.rank] = value.new_empty(0, width)
        leaving, arriving = (
            _Messages(kernels, each, self._min_bytes) for each in (outgoing, incoming)
        )
        packet, room = leaving.pack(), kernels.new_packet(sum(arriving.sizes), value)

        def unpack(_: list[Tensor]) -> Outcome:
            arriving.unpack(room)
            return [result]

        moved = self.wire.all_to_all_into(room, packet, arriving.sizes, leaving.sizes, tag)
        return then(moved, unpack)

    def _factor(self, op: str) -> float:
        return self._weight if op == "avg" else 1.0

    def _scatter(self, kernels: Kernels, packet: Tensor, sizes: list[int], tag: int) -> Outcome:
        """Sends each rank its bytes of the packet. The results are the terms that this one gets."""
        own = sizes[self.rank]
        received = kernels.new_packet(own * self.size, packet)
        moved = self.wire.all_to_all_into(received, packet, [own] * self.size, sizes, tag)
        return then(moved, lambda _: list(received.view(self.size, own).unbind()))


class _Messages:
    """One direction of an all-to-all: a matrix for each rank. The small ones travel exactly.

    A wire compares the lengths of messages. But padding can give one length to different numbers of
    narrow rows, so on a CPU such a message is followed by its number of rows.
    """

    def __init__(self, kernels: Kernels, messages: list[Tensor], min_bytes: int) -> None:
        self._kernels, self._messages = kernels, messages
        self._exact = [0 < each.nbytes * len(messages) < min_bytes for each in messages]
        self._coded = [m for m, exact in zip(messages, self._exact, strict=True) if not exact]
        self._tiling = Tiling(kernels.codec, (self._matrix(each.shape) for each in self._coded))
        starts = self._tiling.first_bytes
        self._coded_sizes = [stop - start for start, stop in itertools.pairwise(starts)]
        self._counts = [self._count(each) for each in messages]
        self._is_one_packet = not (any(self._exact) or any(self._counts))
        coded_sizes = iter(self._coded_sizes)
        self.sizes = [
            (each.nbytes if exact else next(coded_sizes)) + len(count)
            for each, exact, count in zip(messages, self._exact, self._counts, strict=True)
        ]

    @staticmethod
    def _matrix(shape: Sequence[int]) -> Matrix:
        """A message of few or short rows would spend too much on scales."""
        length = math.prod(shape)
        return Matrix(length, shape[1]) if min(shape) >= 64 else flat(length)

    def _count(self, message: Tensor) -> list[int]:
        is_padded = message.numel() and message.shape[1] < self._matrix(message.shape).width
        return list(len(message).to_bytes(8)) if message.is_cpu and is_padded else []

    def pack(self) -> Tensor:
        packet = self._kernels.encode(self._tiling, self._coded)
        if self._is_one_packet:
            return packet
        encoded, pieces = iter(packet.split(self._coded_sizes)), []
        for message, exact, count in zip(self._messages, self._exact, self._counts, strict=True):
            pieces.append(as_bytes(message) if exact else next(encoded))
            pieces += [packet.new_tensor(count)] if count else []
        return torch.cat(pieces)

    def unpack(self, packet: Tensor) -> None:
        if not self._is_one_packet:
            encoded = []
            for index, whole in enumerate(packet.split(self.sizes)):
                count = self._counts[index]
                piece, theirs = whole.split([len(whole) - len(count), len(count)])
                if count and theirs.tolist() != count:
                    raise HeadersDiffer
                if self._exact[index]:
                    as_bytes(self._messages[index]).copy_(piece)
                else:
                    encoded.append(piece)
            packet = torch.cat(encoded)
        self._kernels.decode_into(self._tiling, self._coded, [packet])


def all_gather_encoded(
    wire: Gatherer,
    codec: Codec,
    inputs: Sequence[Tensor],
    tag: int,
    into: Sequence[Tensor],
    adds: bool,
) -> Outcome:
    """`into` may give the results a place: for each, a contiguous row for every rank.

    With `adds`, they are added to what is there.
    """
    if codec.name == "int4" and not adds:
        warn_once(
            "int4 is applied to an all-gather. If that gathers weights, expect training to "
            "suffer: use int8, keep int4 to gradients with phase=backward, or shard with "
            "data_parallel's reshard_after_forward=False"
        )
    kernels, dtype = kernels_for(codec, inputs[0]), inputs[0].dtype
    shapes = [gathered_shape(value, wire.size) for value in inputs]
    tiling = tiling_of(codec, [value.shape for value in inputs])
    mine = kernels.encode(tiling, inputs)

    def decode(terms: list[Tensor]) -> Outcome:
        outputs = list(into) or [terms[0].new_empty(shape, dtype=dtype) for shape in shapes]
        (kernels.add_to if adds else kernels.decode_into)(tiling, outputs, terms, wire.size)
        return outputs

    everyone = kernels.new_packet(wire.size * tiling.nbytes, mine)
    return then(wire.all_gather_into(everyone, mine, tag), decode)


def _decode_over(
    kernels: Kernels, tiling: Tiling, outputs: list[Tensor], terms: Sequence[Tensor], parts: int = 1
) -> list[Tensor]:
    kernels.decode_into(tiling, outputs, terms, parts)
    return outputs
