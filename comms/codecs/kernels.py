"""What every implementation of a codec can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from comms import compat
from comms.codecs.formats import Codec
from comms.codecs.tiling import Shape, Span, Tiling


class Kernels(ABC):
    """Encodes tensors as a packet, which is a flat uint8 tensor, and decodes it.

    The tensors have one dtype, and the values of one matrix of the tiling each. With `parts`, each
    is cut along its first dimension in that many pieces, and the tiling describes one piece of
    each. The packet then holds all first pieces, then all second ones. A piece is contiguous.

    `terms` are packets that are added up in fp32, in their order: either two tensors, or equal
    cuts of one. All implementations give the same bits.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    @abstractmethod
    def encode(
        self, tiling: Tiling, tensors: Sequence[Tensor], factor: float = 1.0, parts: int = 1
    ) -> Tensor:
        """The packet of the tensors times `factor`, which is above 0 and at most 1."""

    @abstractmethod
    def recode(self, tiling: Tiling, span: Span, terms: Sequence[Tensor], total: Tensor) -> None:
        """Writes the encoded sum of the terms over `total`. All of them hold just the span."""

    @abstractmethod
    def decode_into(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        """Writes the sum of the terms over tensors like those that were encoded."""

    def add_to(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        """Adds to the tensors what `decode_into` would write over them."""
        changes = [torch.empty_like(each) for each in outputs]
        self.decode_into(tiling, changes, terms, parts)
        compat.add_each(outputs, changes)

    def decode(
        self, tiling: Tiling, terms: Sequence[Tensor], shapes: Sequence[Shape], dtype: torch.dtype
    ) -> list[Tensor]:
        """The sum of the terms as new tensors."""
        outputs = [terms[0].new_empty(shape, dtype=dtype) for shape in shapes]
        self.decode_into(tiling, outputs, terms)
        return outputs

    def new_packet(self, nbytes: int, like: Tensor) -> Tensor:
        """Room for a packet, on the device of `like`."""
        return like.new_empty(nbytes, dtype=torch.uint8)


def part_strides(tensors: Sequence[Tensor], parts: int) -> list[int]:
    """For each tensor, the number of values from the start of one piece to that of the next."""
    if parts == 1:
        return [0] * len(tensors)
    return [each.stride(0) * (each.shape[0] // parts) for each in tensors]
