"""The codecs, and the bytes of one encoded tile.

A tensor is read as a matrix, and cut in tiles of up to 64 rows and 256 columns (`tiling.py`). Each
tile decodes by itself. Its columns are padded with zeros to a multiple of 8, and its bytes to a
multiple of 128:

    int8, int4   codes, row by row | a byte for each column's scale | a bf16 for each row's peak
    bf16         values, row by row

    value = (code - levels) * (peak / (levels - 1)) * scale

Adam divides each value by its own RMS, so a small value counts as much as a large one. With only a
scale for each row, a few large columns would set the step, and the others would round to zero. So
the encoder takes four steps:

1. It finds each row's typical size: the geometric mean of the largest magnitudes in 16 groups of
   its columns, without those of only zeros. A few large columns hardly move that.
2. A column's scale is its largest magnitude, in units of the rows' typical sizes.
3. A spike in a small row must not coarsen that column in the large rows. So the scale is capped,
   at the higher of two limits. One is twice what the column reaches in each of 4 groups of rows,
   and at least 2. The other is its largest magnitude in units of the largest row. The scale is
   then rounded up to a float with 5 bits of exponent and 3 of mantissa.
4. A row's peak is its largest magnitude, in units of the columns' scales. It is rounded up too, so
   no value is clipped. A row with a NaN or an infinity gets NaN for its peak, and decodes as NaN.

These use only extremes and sums of integers, whose results do not depend on their order. That is
why all implementations can give the same bits.

FBGEMM turns the scaled values into codes, and back. Left alone, it would choose a scale and a bias
from each run's range, which loses tiny values and turns zeros into noise. So both ends of the code
range are put behind each run that it gets. It then chooses a scale of one, which need not travel.
"""

from dataclasses import dataclass

import torch

from comms import fbgemm

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
TILE_ROWS, TILE_COLUMNS = 64, 256
COLUMN_MULTIPLE, BYTE_MULTIPLE = 8, 128

# The arithmetic works on the bits of fp32 magnitudes, which order like the values, with NaN on top.
INFINITY_BITS = 0x7F800000
GROUPS = 16  # Column `c` is in group `c % GROUPS`.
ROW_GROUPS = 4  # Row `r` is in group `r % ROW_GROUPS`.
ONE_BITS, DOUBLING_BITS = 127 << 23, 1 << 23
# A group of columns counts as at least 2^-8 of its row's largest value, so no scale exceeds 2^8.
GROUP_RANGE_BITS = 8 << 23
LEAST_TYPICAL_BITS = 1 << 23  # 2^-126, which has a reciprocal
SCALE_SHIFT, LEAST_SCALE = 20, (127 - 22) << 3  # Byte 0 stands for 2^-22.
# The top halves of 2^-119, whose step is still a normal float, of the largest bf16, and of NaN.
LEAST_PEAK, LARGEST_PEAK, NAN_PEAK = (127 - 119) << 7, 0x7F7F, 0x7FC0


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


@dataclass(frozen=True, eq=False)
class Codec:
    """A way to send floats in fewer bytes.

    It holds no code that encodes. `kernels_for` gives that, for a codec and a device.
    """

    name: str
    bits: int  # for each value

    @property
    def quantizes(self) -> bool:
        """Whether a value becomes a code, which counts steps from `-levels` to `levels - 1`."""
        return self.bits < 16

    @property
    def levels(self) -> int:
        return 1 << (self.bits - 1)

    def tile_bytes(self, rows: int, columns: int) -> int:
        columns = round_up(columns, COLUMN_MULTIPLE)
        scales = columns + 2 * rows if self.quantizes and rows and columns else 0
        return round_up(rows * columns * self.bits // 8 + scales, BYTE_MULTIPLE)

    @property
    def bytes_a_value(self) -> float:
        """The encoded bytes for each value of a full tile, scales included."""
        return self.tile_bytes(TILE_ROWS, TILE_COLUMNS) / (TILE_ROWS * TILE_COLUMNS)

    def shrinks(self, dtype: torch.dtype) -> bool:
        return dtype in DTYPES and self.bits < 8 * dtype.itemsize

    def require(self) -> None:
        """Raises ImportError, with the install command, if the kernels are not there."""
        if self.quantizes:
            fbgemm.kernels()


CODECS = {codec.name: codec for codec in (Codec("int8", 8), Codec("int4", 4), Codec("bf16", 16))}
AUTO, AUTO_CODEC = "auto", CODECS["int8"]  # It is used only where the link makes it pay.


def codec_named(name: str) -> Codec:
    if name == AUTO:
        return AUTO_CODEC
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}; choose from {', '.join(CODECS)}, {AUTO}")
    return CODECS[name]


def codec_dtypes(name: str) -> tuple[torch.dtype, ...]:
    """The dtypes that the codec sends in fewer bytes.

    Raises ValueError if there is no such codec, and ImportError if its kernels are not installed.
    """
    codec = codec_named(name)
    codec.require()
    return tuple(filter(codec.shrinks, DTYPES))
