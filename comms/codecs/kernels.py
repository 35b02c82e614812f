"""What every implementation of a codec can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from comms.codecs.formats import Codec, rows_for


class Kernels(ABC):
    """Tensors are contiguous and of one dtype. Encoded rows are uint8, and two-dimensional.

    Each tensor starts a row, so that none has its step set by another's values. With `parts`, each
    is cut in that many equal pieces, and the rows hold all first pieces, then all second ones.
    `terms` are encoded rows that are added up in fp32, in their order: either two tensors, or
    equal cuts of one. All implementations give the same bits.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def encode(
        self, tensors: Sequence[Tensor], factor: float = 1.0, parts: int = 1, multiple: int = 1
    ) -> Tensor:
        """`factor` times the tensors, and then rows of zeros until the count is a `multiple`."""
        count = parts * sum(rows_for(tensor.numel() // parts) for tensor in tensors)
        if not count:
            return self.new_rows(0, tensors[0])
        return self._encode(tensors, factor, parts, count + -count % multiple)

    @abstractmethod
    def _encode(
        self, tensors: Sequence[Tensor], factor: float, parts: int, count: int
    ) -> Tensor: ...

    @abstractmethod
    def recode(self, terms: Sequence[Tensor], spare: Tensor) -> Tensor:
        """The sum of the terms, encoded. It may be written over `spare`, which is like a term."""

    @abstractmethod
    def decode_into(
        self, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        """Writes the sum of the terms over tensors like those that were encoded."""

    def decode(
        self, terms: Sequence[Tensor], shapes: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[Tensor]:
        """The sum of the terms as new tensors, which may be pieces of one storage."""
        outputs = [terms[0].new_empty(shape, dtype=dtype) for shape in shapes]
        self.decode_into(outputs, terms)
        return outputs

    def new_rows(self, count: int, like: Tensor) -> Tensor:
        """Room for encoded rows, on the device of `like`."""
        return like.new_empty(count, self.codec.row_bytes, dtype=torch.uint8)
