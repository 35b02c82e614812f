"""Turns floats into rows of bytes and back. No value is ever read on the host."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from comms import fbgemm, native

# Values that share a scale. A multiple of 8, so that FBGEMM lays rows out alike on CPU and CUDA.
ROW = 256
_MARGIN = 8  # columns beside each row, for the bounds that `_RowWise` plants there
# FBGEMM's CUDA kernels index in 32 bits, and do not check.
_MAX_ROWS = (2**31 - 1) // (ROW + _MARGIN)
# What a CPU works on at a time: small enough for its cache, large enough to drown Python's cost.
_BLOCK_ROWS = 512
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def rows_for(numel: int) -> int:
    return -(-numel // ROW)


def _fill(rows: Tensor, pieces: Sequence[Tensor]) -> Tensor:
    """Copies the pieces into `rows`, and zeroes the rest."""
    at = 0
    for piece in pieces:
        flat = piece.view(-1)
        whole, rest = divmod(len(flat), ROW)
        if whole:
            rows[at : at + whole].copy_(flat[: whole * ROW].view(whole, ROW))
        if rest:
            rows[at + whole, :rest].copy_(flat[whole * ROW :])
            rows[at + whole, rest:].zero_()
        at += rows_for(len(flat))
    if at < len(rows):
        rows[at:].zero_()
    return rows


def _fbgemm(name: str, rows: Tensor, *options: int) -> Tensor:
    """Runs one of FBGEMM's row-wise kernels. Not all of them check that rows are contiguous."""
    if rows.shape[0] > _MAX_ROWS:
        return torch.cat([_fbgemm(name, block, *options) for block in rows.split(_MAX_ROWS)])
    kernel = getattr(fbgemm.kernels(gpu=type(rows) is Tensor and not rows.is_cpu), name)
    result: Tensor = kernel.default(rows.contiguous(), *options)
    return result


@functools.cache
def _cpu_kernels() -> Any:
    try:
        return native.load("rows")
    except OSError:
        return None


def _kernels_for(example: Tensor) -> Any:
    """Our C++, where it applies and could be built."""
    plain = type(example) is Tensor and example.is_cpu and example.dtype == torch.float32
    return _cpu_kernels() if plain else None


def _blocks(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int, int, int]]:
    """For each block: its tensor, first value and length, and the range of its encoded rows."""
    row = 0
    for tensor in tensors:
        numel = tensor.numel()
        for start in range(0, numel, _BLOCK_ROWS * ROW):
            length = min(_BLOCK_ROWS * ROW, numel - start)
            yield tensor, start, length, row, (row := row + rows_for(length))


class Codec(ABC):
    name: str
    row_bytes: int

    def encode(self, pieces: Sequence[Tensor], factor: float = 1.0, multiple: int = 1) -> Tensor:
        """`factor` times the contiguous pieces, as uint8 rows whose count is a `multiple`.

        Each piece starts a row, so that no tensor's scale is set by another's values.
        """
        count = sum(rows_for(piece.numel()) for piece in pieces)
        padded = count + -count % multiple
        if not padded:
            return pieces[0].new_empty(0, self.row_bytes, dtype=torch.uint8)
        return self._encode(pieces, padded, factor)

    def decode(self, encoded: Tensor) -> Tensor:
        """Float32 rows of `ROW` values."""
        if not encoded.shape[0]:
            return encoded.new_empty(0, ROW, dtype=torch.float32)
        return self._decode(encoded)

    def sum_into(self, outputs: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        """Writes the sum of one or two encoded terms over the contiguous pieces of their shape."""
        kernels = _kernels_for(outputs[0]) if len(terms) == 2 else None
        for output, start, length, first, stop in _blocks(outputs):
            parts = [self._decode(term[first:stop]) for term in terms]
            if kernels:
                kernels.add(output.data_ptr() + 4 * start, length, *map(Tensor.data_ptr, parts))
            else:
                total = functools.reduce(Tensor.add_, parts)
                output.view(-1)[start : start + length].copy_(total.view(-1)[:length])

    def encoded_bytes(self, numels: Sequence[int]) -> int:
        return sum(map(rows_for, numels)) * self.row_bytes

    def shrinks(self, dtype: torch.dtype) -> bool:
        return dtype in DTYPES and self.row_bytes < ROW * dtype.itemsize

    def require(self) -> None:  # noqa: B027
        """Raises ImportError, with the install command, if the kernels are not there."""

    @abstractmethod
    def _encode(self, pieces: Sequence[Tensor], count: int, factor: float) -> Tensor: ...

    @abstractmethod
    def _decode(self, encoded: Tensor) -> Tensor: ...


class _BFloat16(Codec):
    """PyTorch's own cast, which rounds to nearest and keeps NaN."""

    name, row_bytes = "bf16", 2 * ROW

    def _encode(self, pieces: Sequence[Tensor], count: int, factor: float) -> Tensor:
        scaled = pieces if factor == 1 else [piece.float() * factor for piece in pieces]
        rows = pieces[0].new_empty(count, ROW, dtype=torch.bfloat16)
        return _fill(rows, scaled).view(torch.uint8)

    def _decode(self, encoded: Tensor) -> Tensor:
        return encoded.view(torch.bfloat16).float()


class _RowWise(Codec):
    """FBGEMM's row-wise quantization, on rows prepared so that none of its weak spots applies.

    Left alone, its encoders lose tiny rows to an added 1e-8 or to an fp16 scale, turn NaN into
    the row's minimum, and turn zeros into noise. So each row is first divided by a step of its
    own, and the two ends of the code range are planted in its margin. FBGEMM then always picks a
    scale of one, which keeps zero exact, and the step travels in fp32. A row with a NaN or an
    infinity has a non-finite step, and decodes as non-finite.
    """

    levels: int  # codes run from -levels to levels - 1

    def require(self) -> None:
        fbgemm.kernels()

    def _normalize(self, pieces: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The rows with their margins, and each row's step."""
        first = pieces[0]
        staging = first.new_empty(count, ROW + _MARGIN, dtype=torch.float32)
        if kernels := _kernels_for(first):
            step, at = first.new_empty(count, 1), 0
            rows_address, row_bytes = staging.data_ptr(), 4 * (ROW + _MARGIN)
            for piece in pieces:
                places = (rows_address + at * row_bytes, step.data_ptr() + at * 4)
                kernels.normalize(piece.data_ptr(), piece.numel(), *places, self.levels)
                at += rows_for(piece.numel())
            if at < count:
                staging[at:], step[at:] = self._normalize([first.new_zeros(ROW)], 1)
            return staging, step
        rows = _fill(staging[:, :ROW], pieces)
        peak = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
        step = peak.div_(self.levels - 1).clamp_min_(torch.finfo(torch.float32).tiny)
        rows.mul_(step.reciprocal())
        staging[:, ROW:].fill_(self.levels - 1)
        staging[:, ROW].fill_(-self.levels)
        return staging, step


class _Int8(_RowWise):
    """FBGEMM's fused row: 256 codes, an fp32 scale and an fp32 bias."""

    name, row_bytes, levels = "int8", ROW + 8, 128

    def _encode(self, pieces: Sequence[Tensor], count: int, factor: float) -> Tensor:
        if kernels := _kernels_for(pieces[0]):
            return self._encode_in_blocks(kernels, pieces, count, factor)
        staging, step = self._normalize(pieces, count)
        codes = _fbgemm("FloatOrHalfToFused8BitRowwiseQuantized", staging)
        # In words, which copy quicker than bytes.
        words = codes.view(torch.int32)[:, : self.row_bytes // 4].clone()
        header = words.view(torch.float32)[:, -2:]
        torch.mul(step, factor, out=header[:, :1])
        torch.mul(header[:, :1], -self.levels, out=header[:, 1:])
        encoded: Tensor = words.view(torch.uint8)
        return encoded

    def _encode_in_blocks(
        self, kernels: Any, pieces: Sequence[Tensor], count: int, factor: float
    ) -> Tensor:
        example, rows = pieces[0], min(count, _BLOCK_ROWS)
        staging, step = example.new_empty(rows, ROW + _MARGIN), example.new_empty(rows)
        encoded = example.new_empty(count, self.row_bytes, dtype=torch.uint8)
        padding = count - sum(rows_for(piece.numel()) for piece in pieces)
        steps = step.data_ptr()
        for piece, start, length, first, stop in _blocks([*pieces, step.new_zeros(padding * ROW)]):
            values = piece.data_ptr() + 4 * start
            kernels.normalize(values, length, staging.data_ptr(), steps, self.levels)
            codes = _fbgemm("FloatOrHalfToFused8BitRowwiseQuantized", staging[: stop - first])
            place = encoded.data_ptr() + first * self.row_bytes
            kernels.pack(codes.data_ptr(), steps, stop - first, place, factor)
        return encoded

    def _decode(self, encoded: Tensor) -> Tensor:
        return _fbgemm("Fused8BitRowwiseQuantizedToFloatOrHalf", encoded)


class _Int4(_RowWise):
    """FBGEMM's N-bit row (128 bytes of codes, an fp16 scale and bias), then the fp32 step."""

    name, row_bytes, levels = "int4", ROW // 2 + 8, 8

    def _encode(self, pieces: Sequence[Tensor], count: int, factor: float) -> Tensor:
        staging, step = self._normalize(pieces, count)
        step *= factor
        codes = _fbgemm("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", staging, 4)
        header = staging.new_ones(len(staging), 2, dtype=torch.float16)
        header[:, 1].fill_(-self.levels)
        parts = [codes[:, : ROW // 2], header.view(torch.uint8), step.view(torch.uint8)]
        return torch.cat(parts, dim=1)

    def _decode(self, encoded: Tensor) -> Tensor:
        rows = _fbgemm("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", encoded[:, :-4], 4)
        return rows.mul_(encoded.view(torch.float32)[:, -1:])


CODECS: dict[str, Codec] = {codec.name: codec for codec in (_Int8(), _Int4(), _BFloat16())}


def codec_named(name: str) -> Codec:
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}; choose from {', '.join(CODECS)}")
    return CODECS[name]
