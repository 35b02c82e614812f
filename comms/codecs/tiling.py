"""How tensors are read as matrices, and where each of their tiles lies in an encoded packet."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from comms.codecs.formats import COLUMN_MULTIPLE, TILE_COLUMNS, TILE_ROWS, Codec

Shape = Sequence[int]
# A column's scale takes a byte in each tile, so a matrix with fewer rows spends much on them.
_FEW = 16
_LEAST_STACKED = 64  # If the last of three dimensions is shorter, it is a convolution's filter.
# A short matrix that is narrower than this keeps its columns anyway. Their scales then cost less
# time than a collective's latency does.
_CHEAP_COLUMNS = 16384


class Matrix(NamedTuple):
    """Values in rows of `width`. Zeros fill the last row."""

    length: int
    width: int

    @property
    def height(self) -> int:
        return -(-self.length // self.width)

    @property
    def tiles_across(self) -> int:
        return -(-self.width // TILE_COLUMNS)

    @property
    def tiles(self) -> int:
        """The number of tiles. They are numbered by band: the tiles that share their rows."""
        return -(-self.height // TILE_ROWS) * self.tiles_across

    def bytes_before(self, tile: int, codec: Codec) -> int:
        bands, across = divmod(tile, self.tiles_across)
        whole, rows = divmod(min(bands * TILE_ROWS, self.height), TILE_ROWS)
        above = whole * self.band_bytes(TILE_ROWS, codec) + self.band_bytes(rows, codec)
        own_rows = min(self.height - bands * TILE_ROWS, TILE_ROWS)
        return above + across * codec.tile_bytes(own_rows, TILE_COLUMNS)

    def band_bytes(self, rows: int, codec: Codec) -> int:
        whole, rest = divmod(self.width, TILE_COLUMNS)
        return whole * codec.tile_bytes(rows, TILE_COLUMNS) + codec.tile_bytes(rows, rest)


@functools.lru_cache(maxsize=4096)
def row_length(shape: Shape) -> int:
    """The width of a tensor as a matrix.

    A convolution's weight has a row for each output channel. A stack of matrices has the rows of
    them all. A vector is one row, and so each of its values has a scale of its own. So is a matrix
    whose own rows would be mostly padding.
    """
    sizes = list(itertools.dropwhile(lambda size: size == 1, shape))
    width = sizes[-1] if len(sizes) == 3 and sizes[-1] >= _LEAST_STACKED else math.prod(sizes[1:])
    return width if width >= COLUMN_MULTIPLE else max(math.prod(sizes), 1)


def flat(length: int) -> Matrix:
    """The matrix that spends least on scales, for values that have no rows of their own."""
    return Matrix(length, TILE_COLUMNS if length > 8192 else TILE_COLUMNS // 2)


def _matrices(shapes: Iterable[Shape]) -> list[Matrix]:
    """Reads each tensor of a collective as a matrix.

    A scale for each column would double the size of a long vector. So tensors of a few long rows
    are read as `flat`, unless they are a small part of the collective.
    """
    matrices = [Matrix(math.prod(shape), row_length(shape)) for shape in shapes]
    costly = [each for each in matrices if each.height < _FEW and each.width >= _CHEAP_COLUMNS]
    if _FEW * sum(each.width for each in costly) <= sum(each.length for each in matrices):
        return matrices
    return [flat(each.length) if each in costly else each for each in matrices]


class Span(NamedTuple):
    """Consecutive tiles of a packet, and their bytes."""

    tiles: range
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class Tiling:
    """The tiles of some matrices, one after another. Their bytes are a packet."""

    def __init__(self, codec: Codec, matrices: Iterable[Matrix]) -> None:
        self.codec, self.matrices = codec, tuple(matrices)
        # For each matrix, and then for the end.
        self.first_tiles = [0, *itertools.accumulate(each.tiles for each in self.matrices)]
        sizes = (each.bytes_before(each.tiles, codec) for each in self.matrices)
        self.first_bytes = [0, *itertools.accumulate(sizes)]
        self.nbytes = self.first_bytes[-1]
        self.whole = Span(range(self.first_tiles[-1]), 0, self.nbytes)
        self._spans: dict[int, list[Span]] = {}

    def bytes_before(self, tile: int) -> int:
        index = bisect.bisect_right(self.first_tiles, tile) - 1
        within = tile - self.first_tiles[index]
        return self.first_bytes[index] + (
            within and self.matrices[index].bytes_before(within, self.codec)
        )

    def spans(self, count: int) -> list[Span]:
        """The packet, cut between tiles in `count` pieces of about equal size."""
        if count not in self._spans:
            tiles, before = self.whole.tiles, self.bytes_before

            def middle(tile: int) -> int:
                return (before(tile) + before(tile + 1)) // 2

            ideal = (self.nbytes * index // count for index in range(count + 1))
            cuts = [bisect.bisect_left(tiles, place, key=middle) for place in ideal]
            self._spans[count] = [
                Span(range(first, last), before(first), before(last))
                for first, last in itertools.pairwise(cuts)
            ]
        return self._spans[count]


def tiling_of(codec: Codec, shapes: Iterable[Shape]) -> Tiling:
    return _tiling_of(codec, tuple(shapes))


@functools.lru_cache(maxsize=4096)
def _tiling_of(codec: Codec, shapes: tuple[Shape, ...]) -> Tiling:
    if codec.quantizes:
        return Tiling(codec, _matrices(shapes))
    return Tiling(codec, (flat(math.prod(shape)) for shape in shapes))


class Portion(NamedTuple):
    """Consecutive values of a buffer of matrices, which can be encoded by themselves."""

    length: int
    offsets: list[int]  # of each of its matrices, from its own start
    tiling: Tiling


@functools.lru_cache(maxsize=4096)
def portions(tiling: Tiling, offsets: tuple[int, ...], length: int, count: int) -> list[Portion]:
    """Cuts a buffer between rows, in `count` portions of about equal length.

    The buffer has `length` values, and holds each matrix of the tiling at its offset.
    """
    placed = list(zip(offsets, tiling.matrices, strict=True))

    def nearest_cut(place: int) -> int:
        offset, matrix = placed[bisect.bisect_right(offsets, place) - 1]
        row = matrix.width if matrix.height > 1 else TILE_COLUMNS  # One row can be cut anywhere.
        return offset + min((place - offset + row // 2) // row * row, matrix.length)

    cuts = [*(nearest_cut(length * index // count) for index in range(count)), length]
    result = []
    for start, stop in itertools.pairwise(cuts):
        inside = {}
        for offset, matrix in placed:
            first, last = max(offset, start), min(offset + matrix.length, stop)
            if first < last:
                inside[first - start] = Matrix(last - first, min(matrix.width, last - first))
        result.append(Portion(stop - start, list(inside), Tiling(tiling.codec, inside.values())))
    return result
