"""The codecs in PyTorch's own ops: the reference for the others, and their fallback."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from comms.codecs import clock, formats
from comms.codecs.formats import COLUMN_MULTIPLE, TILE_COLUMNS, TILE_ROWS, Codec, round_up
from comms.codecs.kernels import Kernels
from comms.codecs.tiling import Span, Tiling

_SLAB_VALUES = 1 << 24  # bounds the temporaries, at 64 MiB each


def _magnitudes(values: Tensor) -> Tensor:
    return values.view(torch.int32) & 0x7FFFFFFF


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _scale_values(scales: Tensor) -> Tensor:
    return _floats((scales.int() + formats.LEAST_SCALE) << formats.SCALE_SHIFT)


def _column_scales(tiles: Tensor, typical: Tensor) -> Tensor:
    units = _floats(typical).reciprocal()
    relative = pad(_magnitudes(tiles * units), (0, 0, 0, -tiles.shape[-2] % formats.ROW_GROUPS))
    groups = relative.unflatten(-2, (-1, formats.ROW_GROUPS)).amax(-3)
    largest = groups.amax(-2, keepdim=True)
    shared = groups.where(groups > 0, largest).amin(-2, keepdim=True).clamp_min(formats.ONE_BITS)
    harmless = _magnitudes(tiles.abs().amax(-2, keepdim=True) * units.amin(-2, keepdim=True))
    capped = largest.minimum(harmless.maximum(shared + formats.DOUBLING_BITS))
    scales = (capped + (1 << formats.SCALE_SHIFT) - 1) >> formats.SCALE_SHIFT
    return (scales - formats.LEAST_SCALE).clamp(0, 255).to(torch.uint8)


def quantize(tiles: Tensor, factor: float, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and peaks of fp32 tiles, which are the last two dimensions."""
    magnitudes = pad(_magnitudes(tiles), (0, -tiles.shape[-1] % formats.GROUPS))
    groups = magnitudes.unflatten(-1, (-1, formats.GROUPS)).amax(-2)
    top = groups.amax(-1, keepdim=True)
    terms = (groups.maximum(top - formats.GROUP_RANGE_BITS) // formats.GROUPS).where(groups > 0, 0)
    mean = terms.sum(-1, keepdim=True) // (groups > 0).sum(-1, keepdim=True).clamp_min(1)
    typical = (mean.int() * formats.GROUPS).clamp_min(formats.LEAST_TYPICAL_BITS)

    finite = top < formats.INFINITY_BITS
    tiles = tiles.where(finite, 0)
    scales = _column_scales(tiles, typical.where(finite, formats.LEAST_TYPICAL_BITS))

    scaled = tiles * _scale_values(scales).reciprocal()
    peaks = _floats(_magnitudes(scaled).amax(-1, keepdim=True)) * factor
    peaks = ((peaks.view(torch.int32) + 0xFFFF) >> 16).clamp(
        formats.LEAST_PEAK, formats.LARGEST_PEAK
    )
    steps = scaled * (_floats(peaks << 16).reciprocal() * (levels - 1) * factor)
    codes = (steps.clamp_max(levels - 1) + levels).round().to(torch.uint8)
    return codes, scales, peaks.where(finite, formats.NAN_PEAK).to(torch.int16)


def dequantize(codes: Tensor, scales: Tensor, peaks: Tensor, levels: int) -> Tensor:
    step = _floats(peaks.int() << 16) * (1 / (levels - 1))
    return (codes.float() - levels) * step * _scale_values(scales)


def _encode_tiles(codec: Codec, tiles: Tensor, factor: float) -> Tensor:
    """Turns the last two dimensions into one of bytes."""
    if codec.quantizes:
        codes, scales, peaks = quantize(tiles, factor, codec.levels)
        if codec.bits == 4:
            even, odd = codes.unflatten(-1, (-1, 2)).unbind(-1)
            codes = even | odd << 4
        fields = [codes, scales, peaks]
    else:
        halves = (tiles * factor).bfloat16()  # The cast's NaN differs from device to device.
        fields = [halves.view(torch.int16).masked_fill(halves.isnan(), formats.NAN_PEAK)]
    shape = tiles.shape[:-2]
    encoded = torch.cat([f.reshape(-1).view(torch.uint8).view(*shape, -1) for f in fields], -1)
    return pad(encoded, (0, -encoded.shape[-1] % formats.BYTE_MULTIPLE))


def _decode_tiles(codec: Codec, encoded: Tensor, rows: int, columns: int) -> Tensor:
    end = rows * columns * codec.bits // 8
    codes = encoded.narrow(-1, 0, end).unflatten(-1, (rows, -1))
    if not codec.quantizes:
        return codes.view(torch.bfloat16).float()
    if codec.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    scales, peaks = encoded.narrow(-1, end, columns), encoded.narrow(-1, end + columns, 2 * rows)
    return dequantize(
        codes, scales.unsqueeze(-2), peaks.view(torch.int16).unsqueeze(-1), codec.levels
    )


class _Slab(NamedTuple):
    """Consecutive bands of one matrix, all of the same height."""

    codec: Codec
    matrix: int  # its index
    values: slice  # within the matrix
    start: int  # its bytes within the packet
    stop: int
    bands: int
    rows: int  # of each band
    width: int

    def encode(self, values: Tensor, factor: float) -> Tensor:
        values = pad(values.float(), (0, self.bands * self.rows * self.width - len(values)))
        bands = pad(values.view(self.bands, self.rows, -1), (0, -self.width % COLUMN_MULTIPLE))
        return self.encode_bands(bands, factor)

    def encode_bands(self, bands: Tensor, factor: float) -> Tensor:
        kinds, encoded = self._kinds(), []
        pieces = bands.split([count * columns for count, columns in kinds], 2)
        for (count, columns), piece in zip(kinds, pieces, strict=True):
            tiles = piece.unflatten(2, (count, columns)).transpose(1, 2)
            encoded.append(_encode_tiles(self.codec, tiles, factor).flatten(1))
        return torch.cat(encoded, 1).view(-1)

    def sum_of(self, terms: Sequence[Tensor]) -> Tensor:
        """The decoded sum of the terms, as padded bands."""
        return functools.reduce(torch.add, map(self._decode, terms))

    def _decode(self, encoded: Tensor) -> Tensor:
        kinds, decoded = self._kinds(), []
        sizes = [count * self.codec.tile_bytes(self.rows, columns) for count, columns in kinds]
        pieces = encoded.view(self.bands, -1).split(sizes, 1)
        for (count, columns), piece in zip(kinds, pieces, strict=True):
            tiles = _decode_tiles(self.codec, piece.unflatten(1, (count, -1)), self.rows, columns)
            decoded.append(tiles.transpose(1, 2).flatten(2))
        return torch.cat(decoded, 2)

    def _kinds(self) -> list[tuple[int, int]]:
        """The number and the columns of a band's full tiles, and of its last one."""
        whole, rest = divmod(self.width, TILE_COLUMNS)
        kinds = [(whole, TILE_COLUMNS), (1, round_up(rest, COLUMN_MULTIPLE))]
        return [(count, columns) for count, columns in kinds if count and columns]


def _slabs(tiling: Tiling, tiles: range) -> Iterator[_Slab]:
    """The slabs that cover every band with one of these tiles."""
    for index, matrix in enumerate(tiling.matrices):
        first, across, width = tiling.first_tiles[index], matrix.tiles_across, matrix.width
        start, stop = max(tiles.start - first, 0), min(tiles.stop - first, matrix.tiles)
        band, full_bands = start // across, matrix.height // TILE_ROWS
        while start < stop and band * across < stop:
            most = band + _SLAB_VALUES // (TILE_ROWS * width)
            end = max(min(most, full_bands, -(-stop // across)), band + 1)
            yield _Slab(
                tiling.codec,
                index,
                slice(band * TILE_ROWS * width, end * TILE_ROWS * width),
                tiling.bytes_before(first + band * across),
                tiling.bytes_before(first + end * across),
                end - band,
                min(matrix.height - band * TILE_ROWS, TILE_ROWS),
                width,
            )
            band = end


def _pieces(
    tiling: Tiling, tensors: Sequence[Tensor], parts: int
) -> Iterator[tuple[_Slab, Tensor, slice]]:
    """Each slab of each part, with a flat view of its values, and its bytes within the packet."""
    for slab in _slabs(tiling, tiling.whole.tiles):
        for part, piece in enumerate(tensors[slab.matrix].detach().view(parts, -1).unbind()):
            origin = part * tiling.nbytes
            yield slab, piece[slab.values], slice(origin + slab.start, origin + slab.stop)


class PlainKernels(Kernels):
    @clock.running()
    def encode(
        self, tiling: Tiling, tensors: Sequence[Tensor], factor: float = 1.0, parts: int = 1
    ) -> Tensor:
        packet = self.new_packet(parts * tiling.nbytes, tensors[0])
        for slab, values, place in _pieces(tiling, tensors, parts):
            packet[place].copy_(slab.encode(values, factor))
        return packet

    @clock.running()
    def recode(self, tiling: Tiling, span: Span, terms: Sequence[Tensor], total: Tensor) -> None:
        for slab in _slabs(tiling, span.tiles):
            # A span may begin or end within a band. Zeros stand for the tiles that it lacks.
            start, stop = max(slab.start, span.start), min(slab.stop, span.stop)
            place, before = slice(start - span.start, stop - span.start), start - slab.start
            bands = slab.sum_of([pad(term[place], (before, slab.stop - stop)) for term in terms])
            total[place].copy_(slab.encode_bands(bands, 1.0).narrow(0, before, stop - start))

    @clock.running()
    def decode_into(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        for slab, values, place in _pieces(tiling, outputs, parts):
            bands = slab.sum_of([term[place] for term in terms]).narrow(2, 0, slab.width)
            values.copy_(bands.reshape(-1)[: len(values)])
