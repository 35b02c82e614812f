"""The four collectives with encoded bytes on another transport. Sums are taken in fp32."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from comms.codecs import ROW, Codec, rows_for
from comms.transport.base import (
    Outcome,
    Transport,
    carve,
    gathered_shape,
    row_numel,
    scattered_shape,
    then,
    ungather,
)


class Compressed:
    def __init__(self, wire: Transport, codec: Codec, min_bytes: int) -> None:
        self.rank, self.size = wire.rank, wire.size
        self._wire, self._codec, self._min_bytes = wire, codec, min_bytes

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        """Every rank decodes the same bytes in the same way, and so ends with the same bits."""
        codec, wire = self._codec, self._wire
        shapes, dtype = [value.shape for value in inputs], inputs[0].dtype
        # On a CPU, fresh memory costs more in page faults than the decoding does.
        reusable = inputs if inputs[0].is_cpu and donated + 1 == 1 << len(inputs) else None

        def decode_sum(terms: list[Tensor]) -> list[Tensor]:
            if reusable:
                codec.sum_into(reusable, terms)
                return reusable
            return _results(functools.reduce(Tensor.add_, map(codec.decode, terms)), shapes, dtype)

        if self.size == 2:  # One swap moves as many bytes as the two steps below, and rounds once.
            mine = codec.encode(inputs, self._factor(op))
            counts = [0 if rank == self.rank else len(mine) for rank in range(2)]
            return then(
                wire.all_to_all(mine, counts, counts, tag, donated=1),
                lambda theirs: decode_sum([mine, *theirs] if self.rank == 0 else [*theirs, mine]),
            )

        def share(parts: list[Tensor]) -> Outcome:
            return then(wire.all_gather([codec.encode([self._sum(parts[0])])], tag), decode_sum)

        encoded = codec.encode(inputs, self._factor(op), multiple=self.size)
        return then(self._scatter(encoded, tag), share, continues=True)

    def all_gather(self, inputs: Sequence[Tensor], tag: int) -> Outcome:
        shapes, dtype = [gathered_shape(value, self.size) for value in inputs], inputs[0].dtype
        return then(
            self._wire.all_gather([self._codec.encode(inputs)], tag),
            lambda parts: ungather(self._by_rank(parts[0]), shapes, ROW, dtype),
        )

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        shapes, dtype = [scattered_shape(value, self.size) for value in inputs], inputs[0].dtype
        cuts = [value.view(self.size, value.numel() // self.size) for value in inputs]
        pieces = [cut[rank] for rank in range(self.size) for cut in cuts]
        return then(
            self._scatter(self._codec.encode(pieces, self._factor(op)), tag),
            lambda parts: _results(self._sum(parts[0]), shapes, dtype),
        )

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        """Both ends of a message know its length, so they agree on whether it is encoded."""
        width, itemsize = row_numel(value), value.itemsize
        result = value.new_empty(sum(received), *value.shape[1:])
        outgoing = value.view(-1).split([count * width for count in sent])
        incoming = result.view(-1).split([count * width for count in received])
        incoming[self.rank].copy_(outgoing[self.rank])

        def encodes(piece: Tensor) -> bool:
            return len(piece) * itemsize * self.size >= max(self._min_bytes, 1)

        def words(rank: int, piece: Tensor) -> int:
            """The length on the wire, in units of 4 bytes so that each message is aligned."""
            if rank == self.rank:
                return 0
            encoded = rows_for(len(piece)) * self._codec.row_bytes
            return -(-(encoded if encodes(piece) else len(piece) * itemsize) // 4)

        out_words = [words(rank, piece) for rank, piece in enumerate(outgoing)]
        in_words = [words(rank, piece) for rank, piece in enumerate(incoming)]
        packet = value.new_zeros(sum(out_words), 4, dtype=torch.uint8)
        for piece, message in zip(outgoing, packet.split(out_words), strict=True):
            if len(message) and encodes(piece):
                message.view(-1).copy_(self._codec.encode([piece]).view(-1))
            elif len(message):
                message.view(-1).view(piece.dtype)[: len(piece)].copy_(piece)

        def unpack(packets: list[Tensor]) -> Outcome:
            for piece, message in zip(incoming, packets[0].split(in_words), strict=True):
                if len(message) and encodes(piece):
                    rows = self._codec.decode(message.view(-1, self._codec.row_bytes))
                    piece.copy_(rows.view(-1)[: len(piece)])
                elif len(message):
                    piece.copy_(message.view(-1).view(piece.dtype)[: len(piece)])
            return [result]

        return then(self._wire.all_to_all(packet, in_words, out_words, tag, donated=1), unpack)

    def _factor(self, op: str) -> float:
        return 1 / self.size if op == "avg" else 1.0

    def _scatter(self, encoded: Tensor, tag: int) -> Outcome:
        counts = [len(encoded) // self.size] * self.size
        return self._wire.all_to_all(encoded, counts, counts, tag, donated=1)

    def _by_rank(self, encoded: Tensor) -> Tensor:
        return self._codec.decode(encoded).view(self.size, len(encoded) // self.size * ROW)

    def _sum(self, encoded: Tensor) -> Tensor:
        return self._by_rank(encoded).sum(0)


def _results(rows: Tensor, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
    return carve(rows.view(-1).to(dtype), shapes, ROW)
