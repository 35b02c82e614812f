"""The codecs in PyTorch's own ops: the reference for the others, and their fallback."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from comms.codecs import clock
from comms.codecs.formats import ROW, rows_for
from comms.codecs.kernels import Kernels

_BLOCK_ROWS = 1 << 16  # bounds the temporaries, at 64 MiB each


def _blocks(tensors: Sequence[Tensor], parts: int) -> Iterator[tuple[Tensor, slice]]:
    """Flat views of the tensors, in the order in which they travel, each with its rows."""
    row = 0
    for part in range(parts):
        for tensor in tensors:
            piece = tensor.detach().view(parts, tensor.numel() // parts)[part]
            for start in range(0, len(piece), _BLOCK_ROWS * ROW):
                block = piece[start : start + _BLOCK_ROWS * ROW]
                yield block, slice(row, row := row + rows_for(len(block)))


class PlainKernels(Kernels):
    @clock.running()
    def _encode(self, tensors: Sequence[Tensor], factor: float, parts: int, count: int) -> Tensor:
        encoded, used = self.new_rows(count, tensors[0]), 0
        for block, rows in _blocks(tensors, parts):
            padded = torch.nn.functional.pad(block.float(), (0, -len(block) % ROW))
            encoded[rows].copy_(self._rows(padded.view(-1, ROW), factor))
            used = rows.stop
        encoded[used:].copy_(self._rows(encoded.new_zeros(1, ROW, dtype=torch.float32), factor))
        return encoded

    @clock.running()
    def recode(self, terms: Sequence[Tensor], spare: Tensor) -> Tensor:
        for start in range(0, len(spare), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            spare[rows].copy_(self._rows(self._sum(terms, rows), 1.0))
        return spare

    @clock.running()
    def decode_into(
        self, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        for block, rows in _blocks(outputs, parts):
            block.copy_(self._sum(terms, rows).view(-1)[: len(block)])

    def _sum(self, terms: Sequence[Tensor], rows: slice) -> Tensor:
        return functools.reduce(torch.add, (self._values(term[rows]) for term in terms))

    def _rows(self, values: Tensor, factor: float) -> Tensor:
        if not self.codec.quantizes:
            halves = (values * factor).bfloat16()  # The cast's NaN differs from device to device.
            return halves.view(torch.int16).masked_fill(halves.isnan(), 0x7FC0).view(torch.uint8)
        levels = self.codec.levels
        peak = values.abs().amax(1, keepdim=True)
        finite = peak.isfinite()
        step = (peak * (1 / (levels - 1))).clamp_min(torch.finfo(torch.float32).tiny)
        steps = (values * step.reciprocal()).clamp_max(levels - 1).where(finite, 0)
        codes = (steps + levels).round().to(torch.uint8)
        step = (step * factor).where(finite, torch.nan)
        if self.codec.bits == 8:
            fields = [codes, step, (step * -levels).where(finite, torch.nan)]
        else:
            one = torch.ones_like(step, dtype=torch.float16)
            fields = [codes[:, ::2] | codes[:, 1::2] << 4, step, one, one * -levels]
        return torch.cat([field.view(torch.uint8) for field in fields], dim=1)

    def _values(self, rows: Tensor) -> Tensor:
        if not self.codec.quantizes:
            return rows.view(torch.bfloat16).float()
        codes, words = rows[:, :-8], rows.view(torch.float32)
        if self.codec.bits == 8:  # From the bias, so that where it overflows, this does too.
            step = words[:, -1:] * (-1 / self.codec.levels)
        else:
            codes, step = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1), words[:, -2:-1]
        return (codes.float() - self.codec.levels) * step
