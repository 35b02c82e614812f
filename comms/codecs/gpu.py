"""The codecs on a GPU: FBGEMM's kernels, between those of `triton_kernels.py`.

Encoding is four launches: one stages the tiles, two are FBGEMM's, and one takes its codes out.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comms import fbgemm
from comms.codecs import triton_kernels
from comms.codecs.kernels import Kernels, part_strides
from comms.codecs.tiling import Span, Tiling
from comms.codecs.triton_kernels import FIELDS, RUN_BYTES, SPARE, launch, opaque

# FBGEMM's CUDA kernels index their input and their output in 32 bits, and do not check.
_MAX_RUNS = (2**31 - 1) // (2 * RUN_BYTES + SPARE)
_FLOAT16 = 1  # in FBGEMM's `SparseType`
# By bits: the words behind a run's codes that say a scale of one, and a bias of `-levels`.
_HEADERS = {
    8: struct.unpack("2i", struct.pack("2f", 1, -128)),
    4: struct.unpack("i", struct.pack("2e", 1, -8)),
}
# How many tensors one launch takes. Each size is compiled apart, so there are few.
_TABLE_SIZES = (2, 32)
_Launch = tuple[int, dict[str, Any]]  # its number of tiles, and the arguments that locate them


def _fbgemm(name: str, runs: Tensor, *options: int) -> Tensor:
    kernel = getattr(fbgemm.kernels(), name).default
    results = [kernel(block, *options) for block in runs.split(_MAX_RUNS)]
    return results[0] if len(results) == 1 else torch.cat(results)


@functools.lru_cache(maxsize=4096)  # A step's tensors mostly have the addresses of the last one's.
def _launches(
    tiling: Tiling, span: Span, addresses: tuple[int, ...] = (), strides: tuple[int, ...] = ()
) -> list[_Launch]:
    """The launches over a span. Their tables are arguments, which CUDA graphs record by value."""
    nowhere = (0,) * len(tiling.matrices)
    columns = (tiling.first_tiles, tiling.first_bytes, tiling.matrices)
    entries = [
        (tile, byte - span.start, *matrix, address, stride)
        for tile, byte, matrix, address, stride in zip(
            *columns, addresses or nowhere, strides or nowhere, strict=False
        )
        if max(tile, span.tiles.start) < min(tile + matrix.tiles, span.tiles.stop)
    ]
    launches, most = [], _TABLE_SIZES[-1]
    for start in range(0, len(entries), most):
        some, following = entries[start : start + most], entries[start + most :]
        first, end = max(some[0][0], span.tiles.start), span.tiles.stop
        size = next(size for size in _TABLE_SIZES if size >= len(some))
        table = [*some, *[(end,) * FIELDS] * (size - len(some))]  # No tile reaches these.
        arguments = {
            "table": tuple(opaque(number) for entry in table for number in entry),
            "first_tile": first,
            "part_bytes": span.nbytes,
            "ENTRIES": size,
        }
        if addresses:
            arguments["ALIGNED"] = not any(
                address % 16 or length % 8 or width % 8 or stride % 8
                for _, _, length, width, address, stride in some
            )
        launches.append(((following[0][0] if following else end) - first, arguments))
    return launches


def _terms(terms: Sequence[Tensor]) -> dict[str, Any]:
    """Describes the terms by a stride. They must be two tensors, or equal cuts of one."""
    apart = terms[1].data_ptr() - terms[0].data_ptr() if len(terms) > 1 else 0
    return {"terms": terms[0], "bytes_apart": apart, "TERMS": len(terms)}


class GpuKernels(Kernels):
    def encode(
        self, tiling: Tiling, tensors: Sequence[Tensor], factor: float = 1.0, parts: int = 1
    ) -> Tensor:
        packet = self.new_packet(parts * tiling.nbytes, tensors[0])
        if tiling.nbytes:
            staged = self._staging_for(packet)
            self._over(triton_kernels.stage_tensors, tiling, tensors, parts, staged, float(factor))
            self._quantize(staged, packet)
        return packet

    def recode(self, tiling: Tiling, span: Span, terms: Sequence[Tensor], total: Tensor) -> None:
        if not span.nbytes:
            return
        staged, options = self._staging_for(total), {**_terms(terms), "BITS": self.codec.bits}
        for tiles, located in _launches(tiling, span):
            launch(triton_kernels.stage_sum, (tiles,), staged, **options, **located)
        self._quantize(staged, total)

    def decode_into(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        if len(terms) > 1 or not self.codec.quantizes:
            self._over(triton_kernels.scatter_sum, tiling, outputs, parts, **_terms(terms))
        elif tiling.nbytes:
            steps = self._dequantize(terms[0])
            self._over(triton_kernels.scatter_steps, tiling, outputs, parts, steps, terms[0])

    def _over(
        self,
        kernel: Any,
        tiling: Tiling,
        tensors: Sequence[Tensor],
        parts: int,
        *args: Any,
        **named: Any,
    ) -> None:
        """Launches a kernel over all tiles of the tensors."""
        named |= {"BITS": self.codec.bits, "DTYPE": str(tensors[0].dtype).removeprefix("torch.")}
        addresses = tuple(each.data_ptr() for each in tensors)
        strides = tuple(part_strides(tensors, parts))
        for tiles, located in _launches(tiling, tiling.whole, addresses, strides):
            launch(kernel, (tiles, parts), *args, **named, **located)

    def _staging_for(self, packet: Tensor) -> Tensor:
        """Room for the 16-bit values that become the packet."""
        if not self.codec.quantizes:
            return packet.view(torch.int16)
        columns = RUN_BYTES * 8 // self.codec.bits + SPARE
        return packet.new_empty(len(packet) // RUN_BYTES, columns, dtype=torch.int16)

    def _quantize(self, staged: Tensor, packet: Tensor) -> None:
        if not self.codec.quantizes:
            return
        halves = staged.view(torch.float16)
        if self.codec.bits == 8:
            runs = _fbgemm("FloatOrHalfToFused8BitRowwiseQuantized", halves)
        else:
            runs = _fbgemm("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", halves, 4)
        _words(packet).copy_(runs.view(torch.int32)[:, : RUN_BYTES // 4])

    def _dequantize(self, packet: Tensor) -> Tensor:
        """Each code's count of steps, which fp16 holds exactly."""
        words, header = _words(packet), _HEADERS[self.codec.bits]
        runs = words.new_empty(len(words), words.shape[1] + len(header))
        grid = (-(-len(words) // triton_kernels.HEADED_RUNS),)
        launch(triton_kernels.add_headers, grid, runs, words, len(words), HEADER=header)
        rows = runs.view(torch.uint8)
        if self.codec.bits == 8:
            return _fbgemm("Fused8BitRowwiseQuantizedToFloatOrHalf", rows, _FLOAT16)
        return _fbgemm("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", rows, 4, _FLOAT16)


def _words(packet: Tensor) -> Tensor:
    """A row for each run. Copies of words are quicker than those of bytes."""
    return packet.view(torch.int32).view(-1, RUN_BYTES // 4)
