"""The codecs on a GPU: FBGEMM's kernels, between those of `triton_kernels.py`.

Encoding is four launches: one stages the rows, two are FBGEMM's, and one finishes them in place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from comms import fbgemm
from comms.codecs import triton_kernels
from comms.codecs.formats import ROW, rows_for
from comms.codecs.kernels import Kernels
from comms.codecs.triton_kernels import FINISH_ROWS, TILE_ROWS, launch, opaque
from comms.shapes import carve

# FBGEMM's CUDA kernels index their input and their output in 32 bits, and do not check. Their rows
# have up to 8 columns more than ours has values, and an encoder's output is 8 bytes longer again.
_MAX_ROWS = (2**31 - 1) // (ROW + 8 + 8)
_FBGEMM_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}  # its `SparseType`
# How many tensors one launch takes. Each size is compiled apart, so there are few.
_TABLE_SIZES = (2, 32)


def _fbgemm(name: str, rows: Tensor, *options: int) -> Tensor:
    kernel = getattr(fbgemm.kernels(), name).default
    results = [kernel(block, *options) for block in rows.split(_MAX_ROWS)]
    return results[0] if len(results) == 1 else torch.cat(results)


def _tables(
    tensors: Sequence[Tensor], parts: int, padding: int = 0
) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    """The grid of each launch, and the arguments that say where its tensors and their rows are.

    They are arguments, rather than a table in memory, because a CUDA graph records those by value.
    """
    pieces = [(each.data_ptr(), each.numel() // parts) for each in tensors if each.numel()]
    entries = [(address, length, rows_for(length)) for address, length in pieces]
    part_rows, first_row = sum(rows for *_, rows in entries), 0
    entries += [(0, 0, padding)] if padding else []
    for start in range(0, len(entries), _TABLE_SIZES[-1]):
        some = entries[start : start + _TABLE_SIZES[-1]]
        size = next(size for size in _TABLE_SIZES if size >= len(some))
        table = [*some, *[(0, 0, 0)] * (size - len(some))]
        tiles = sum(triton.cdiv(rows, TILE_ROWS) for *_, rows in some)
        yield (
            (tiles, parts),
            {
                "table": tuple(opaque(number) for entry in table for number in entry),
                "first_row": first_row,
                "part_rows": part_rows,
                "ENTRIES": size,
                "DTYPE": str(tensors[0].dtype).removeprefix("torch."),
                "ALIGNED": not any(address % 16 or length % 8 for address, length, _ in some),
            },
        )
        first_row += sum(rows for *_, rows in some)


def _terms(terms: Sequence[Tensor]) -> dict[str, Any]:
    """Equal cuts of one tensor lie evenly apart, and so do any two tensors."""
    apart = terms[1].data_ptr() - terms[0].data_ptr() if len(terms) > 1 else 0
    return {"terms": terms[0], "words_apart": apart // 4, "TERMS": len(terms)}


class GpuKernels(Kernels):
    def _encode(self, tensors: Sequence[Tensor], factor: float, parts: int, count: int) -> Tensor:
        staging, bits = self._new_staging(count, tensors[0]), self.codec.bits
        used = parts * sum(rows_for(each.numel() // parts) for each in tensors)
        for grid, table in _tables(tensors, parts, padding=count - used):
            launch(triton_kernels.stage_tensors, grid, *staging, float(factor), BITS=bits, **table)
        return self._quantize(*staging)

    def recode(self, terms: Sequence[Tensor], spare: Tensor) -> Tensor:
        if not (count := len(spare)):
            return spare
        staging, grid = self._new_staging(count, spare), (triton.cdiv(count, TILE_ROWS),)
        launch(
            triton_kernels.stage_sum, grid, *staging, count, BITS=self.codec.bits, **_terms(terms)
        )
        return self._quantize(*staging)

    def decode_into(
        self, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        bits, first = self.codec.bits, terms[0]
        if len(terms) > 1 or not self.codec.quantizes:
            for grid, table in _tables(outputs, parts):
                launch(triton_kernels.scatter_sum, grid, BITS=bits, **_terms(terms), **table)
        elif len(first):
            decoded = self._dequantize(first, outputs[0].dtype).view(torch.uint8)
            for grid, table in _tables(outputs, parts):
                launch(triton_kernels.scatter_decoded, grid, decoded, first, BITS=bits, **table)

    def decode(
        self, terms: Sequence[Tensor], shapes: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[Tensor]:
        if self.codec.bits == 8 and len(terms) == 1 and len(terms[0]):
            return carve(self._dequantize(terms[0], dtype).view(-1), shapes, ROW)
        return super().decode(terms, shapes, dtype)

    def _new_staging(self, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of 16-bit values, and two words of notes for finishing each."""
        columns = ROW + 8 * (self.codec.bits == 4)
        notes = like.new_empty(count if self.codec.quantizes else 1, 2, dtype=torch.int32)
        return like.new_empty(count, columns, dtype=torch.int16), notes

    def _quantize(self, staged: Tensor, notes: Tensor) -> Tensor:
        bits, count = self.codec.bits, len(staged)
        if not self.codec.quantizes:
            return staged.view(torch.uint8)
        halves = staged.view(torch.float16)
        if bits == 8:
            encoded = _fbgemm("FloatOrHalfToFused8BitRowwiseQuantized", halves)
        else:
            encoded = _fbgemm("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", halves, bits)
        grid = (triton.cdiv(count, FINISH_ROWS),)
        launch(triton_kernels.finish_rows, grid, encoded, notes, count, BITS=bits)
        return encoded

    def _dequantize(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The values for int8. For int4, their counts of steps, which fp16 holds exactly."""
        if self.codec.bits == 8:
            return _fbgemm("Fused8BitRowwiseQuantizedToFloatOrHalf", rows, _FBGEMM_DTYPES[dtype])
        half = _FBGEMM_DTYPES[torch.float16]
        return _fbgemm("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", rows, 4, half)
