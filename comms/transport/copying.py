"""A graph's broadcast and permute: each result is a copy of one rank's input."""

from collections.abc import Sequence

from torch import Tensor

from comms.codecs import kernels_for, tiling_of
from comms.shapes import as_bytes, carve
from comms.transport.base import Outcome, Wire, then
from comms.transport.compressed import Compressed
from comms.transport.hierarchical import Hierarchical
from comms.transport.packing import ALIGN, pack


def broadcast(
    transport: Wire | Compressed | Hierarchical, inputs: list[Tensor], root: int, tag: int
) -> Outcome:
    """With a codec, the root decodes its own packet too, so that all ranks get the same bits."""
    wire = transport.wire if isinstance(transport, Compressed) else transport
    shapes, dtype = [value.shape for value in inputs], inputs[0].dtype
    if not (codec := transport.codec):
        flat = pack(inputs, 1).view(-1)
        return then(wire.broadcast(as_bytes(flat), root, tag), lambda _: carve(flat, shapes, ALIGN))
    kernels, tiling = kernels_for(codec, inputs[0]), tiling_of(codec, shapes)
    if wire.rank == root:
        packet = kernels.encode(tiling, inputs)
    else:
        packet = kernels.new_packet(tiling.nbytes, inputs[0])
    sent = wire.broadcast(packet, root, tag)
    return then(sent, lambda _: kernels.decode(tiling, [packet], shapes, dtype))


def permute(
    transport: Wire | Compressed, inputs: list[Tensor], to: Sequence[int], tag: int
) -> Outcome:
    """An all-to-all of one row, which the rank at place `i` sends to `to[i]`."""
    rank, shapes, dtype = transport.rank, [value.shape for value in inputs], inputs[0].dtype
    received = [int(target == rank) for target in to]
    sent = [int(place == to[rank]) for place in range(len(to))]
    if not isinstance(transport, Compressed):
        is_copy = len(inputs) > 1
        row = pack(inputs, 1) if is_copy else inputs[0].view(1, inputs[0].numel())
        moved = transport.all_to_all(row, received, sent, tag, donated=int(is_copy))
        return then(moved, lambda rows: carve(rows[0].view(-1), shapes, ALIGN))
    kernels, tiling = kernels_for(transport.codec, inputs[0]), tiling_of(transport.codec, shapes)
    mine = kernels.encode(tiling, inputs)
    theirs = kernels.new_packet(tiling.nbytes, mine)
    arriving, leaving = ([n * tiling.nbytes for n in counts] for counts in (received, sent))
    moved = transport.wire.all_to_all_into(theirs, mine, arriving, leaving, tag)
    return then(moved, lambda _: kernels.decode(tiling, [theirs], shapes, dtype))
