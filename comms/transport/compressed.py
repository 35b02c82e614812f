"""The four collectives with encoded bytes on another transport. Sums are taken in fp32."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comms.codecs import ROW, Codec, Kernels, kernels_for
from comms.shapes import as_bytes, gathered_shape, row_numel, scattered_shape
from comms.text import warn_once
from comms.transport.base import Gatherer, Outcome, Wire, then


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
        self._wire, self._later, self.codec, self._min_bytes = wire, later, codec, min_bytes

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        """Every rank decodes the same bytes in the same way, and so ends with the same bits."""
        kernels, wire = kernels_for(self.codec, inputs[0]), self._wire
        if donated and inputs[0].is_cpu:  # Fresh memory costs more in page faults than decoding.
            outputs = [x if donated >> i & 1 else torch.empty_like(x) for i, x in enumerate(inputs)]
            decode = functools.partial(_decode_over, kernels, outputs)
        else:
            shapes = [value.shape for value in inputs]
            decode = functools.partial(kernels.decode, shapes=shapes, dtype=inputs[0].dtype)

        if self.size == 2:  # One swap moves as many bytes as the two hops below, and rounds once.
            mine = kernels.encode(inputs, self._factor(op))
            theirs = kernels.new_rows(count := mine.shape[0], mine)
            counts, terms = (
                ([count, 0], [theirs, mine]) if self.rank else ([0, count], [mine, theirs])
            )
            swap = wire.all_to_all_into(theirs, mine, counts, counts, tag)
            return then(swap, lambda _: decode(terms))

        later, rows = self._later(), kernels.encode(inputs, self._factor(op), multiple=self.size)

        def share(received: list[Tensor]) -> Outcome:
            """The rows have been sent, so the sums can take their place."""
            total = kernels.recode(self._cuts(received[0]), spare=self._cuts(rows)[self.rank])
            return then(later.all_gather_into(rows, total, tag), decode)

        return then(self._scatter(kernels, rows, tag), share, communicates_on=rows.device)

    def all_gather(
        self, inputs: Sequence[Tensor], tag: int, into: Sequence[Tensor] = ()
    ) -> Outcome:
        return all_gather_encoded(self._wire, self.codec, inputs, tag, into)

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        kernels, dtype = kernels_for(self.codec, inputs[0]), inputs[0].dtype
        shapes = [scattered_shape(value, self.size) for value in inputs]
        return then(
            self._scatter(kernels, kernels.encode(inputs, self._factor(op), parts=self.size), tag),
            lambda received: kernels.decode(self._cuts(received[0]), shapes, dtype),
        )

    def reduce_shares(
        self, run: Sequence[Tensor], counts: Sequence[int], op: str, tag: int
    ) -> Outcome:
        """As a `Wire` does, for tensors and shares that are whole rows."""
        kernels, dtype = kernels_for(self.codec, run[0]), run[0].dtype
        rows, sent = kernels.encode(run, self._factor(op)), [count // ROW for count in counts]
        received = [sent[self.rank]] * self.size
        terms = kernels.new_rows(sum(received), rows)
        return then(
            self._wire.all_to_all_into(terms, rows, received, sent, tag),
            lambda _: kernels.decode(self._cuts(terms), [(counts[self.rank],)], dtype),
        )

    def all_to_all(
        self, value: Tensor, received: Sequence[int], sent: Sequence[int], tag: int, donated: int
    ) -> Outcome:
        """Both ends of a message know its length, so they agree on whether it is encoded."""
        kernels, width = kernels_for(self.codec, value), row_numel(value)
        result = value.new_empty(sum(received), *value.shape[1:])
        outgoing = list(value.view(-1).split([count * width for count in sent]))
        incoming = list(result.view(-1).split([count * width for count in received]))
        incoming[self.rank].copy_(outgoing[self.rank])
        outgoing[self.rank] = incoming[self.rank] = value.new_empty(0)
        out_bytes, in_bytes = (list(map(self._wire_bytes, each)) for each in (outgoing, incoming))
        packet = self._pack(kernels, outgoing)
        rows = kernels.new_rows(-(-sum(in_bytes) // self.codec.row_bytes), value)
        arriving = rows.view(-1)[: sum(in_bytes)]

        def unpack(_: list[Tensor]) -> Outcome:
            self._unpack(kernels, arriving, incoming)
            return [result]

        return then(self._wire.all_to_all_into(arriving, packet, in_bytes, out_bytes, tag), unpack)

    def _is_raw(self, message: Tensor) -> bool:
        return 0 < message.nbytes * self.size < self._min_bytes

    def _wire_bytes(self, message: Tensor) -> int:
        return message.nbytes if self._is_raw(message) else self.codec.encoded_bytes([len(message)])

    def _pack(self, kernels: Kernels, messages: list[Tensor]) -> Tensor:
        coded = [message for message in messages if not self._is_raw(message)]
        packet = kernels.encode(coded).view(-1)
        if len(coded) == len(messages):
            return packet
        encoded = iter(packet.split(list(map(self._wire_bytes, coded))))
        return torch.cat([as_bytes(m) if self._is_raw(m) else next(encoded) for m in messages])

    def _unpack(self, kernels: Kernels, packet: Tensor, messages: list[Tensor]) -> None:
        coded = [message for message in messages if not self._is_raw(message)]
        if len(coded) < len(messages):
            encoded = []
            pieces = packet.split(list(map(self._wire_bytes, messages)))
            for message, piece in zip(messages, pieces, strict=True):
                if self._is_raw(message):
                    as_bytes(message).copy_(piece)
                else:
                    encoded.append(piece)
            packet = torch.cat(encoded)
        kernels.decode_into(coded, [packet.view(-1, self.codec.row_bytes)])

    def _factor(self, op: str) -> float:
        return self._weight if op == "avg" else 1.0

    def _cuts(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.view(self.size, len(rows) // self.size, rows.shape[1]).unbind()

    def _scatter(self, kernels: Kernels, rows: Tensor, tag: int) -> Outcome:
        counts, received = [len(rows) // self.size] * self.size, kernels.new_rows(len(rows), rows)
        return self._wire.all_to_all_into(received, rows, counts, counts, tag)


def all_gather_encoded(
    wire: Gatherer, codec: Codec, inputs: Sequence[Tensor], tag: int, into: Sequence[Tensor]
) -> Outcome:
    """`into` may give the results a place: for each, a contiguous row for every rank."""
    if codec.name == "int4":
        warn_once(
            "int4 is applied to an all-gather. If that gathers weights, expect training to "
            "suffer: use int8, or keep int4 to gradients with phase=backward"
        )
    kernels, dtype = kernels_for(codec, inputs[0]), inputs[0].dtype
    shapes = [gathered_shape(value, wire.size) for value in inputs]
    mine = kernels.encode(inputs)

    def decode(rows: list[Tensor]) -> Outcome:
        if into and mine.is_cpu:  # On a GPU, so many pieces would take more launches than a copy.
            kernels.decode_into([each[rank] for rank in range(wire.size) for each in into], rows)
            return list(into)
        outputs = [rows[0].new_empty(shape, dtype=dtype) for shape in shapes]
        return _decode_over(kernels, outputs, rows, parts=wire.size)

    everyone = kernels.new_rows(wire.size * len(mine), mine)
    return then(wire.all_gather_into(everyone, mine, tag), decode)


def _decode_over(
    kernels: Kernels, outputs: list[Tensor], terms: Sequence[Tensor], parts: int = 1
) -> list[Tensor]:
    kernels.decode_into(outputs, terms, parts)
    return outputs
