"""The Triton kernels around FBGEMM's. `plain.py` has the same arithmetic, to the bit.

A program works on one tile. It gets it from a bucket's tensors or by adding up encoded terms, and
then stages it for FBGEMM's encoder or writes it to a bucket's tensors.

FBGEMM works on runs of fp16 values, each of which stands for `RUN_BYTES` of the packet. The bytes
of a tile's scales and peaks pass through it too, as whole numbers, which it leaves as they are.

The tests run these in Triton's interpreter, which truncates casts to bfloat16 and gets `and` and
`not` wrong on tensors. Hence the rounding by hand, and `&`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from comms.codecs import formats

RUN_BYTES = formats.BYTE_MULTIPLE
SPARE = 8  # values behind each staged run, which hold the two ends of the code range
HEADED_RUNS = 256  # for each program of `add_headers`
FIELDS = 6  # in an entry of the table; see `_locate`
_RUN_BYTES, _SPARE, _FIELDS = tl.constexpr(RUN_BYTES), tl.constexpr(SPARE), tl.constexpr(FIELDS)
_HEADED_RUNS = tl.constexpr(HEADED_RUNS)
_ROWS, _COLUMNS = tl.constexpr(formats.TILE_ROWS), tl.constexpr(formats.TILE_COLUMNS)
_GROUPS, _GROUP_RANGE = tl.constexpr(formats.GROUPS), tl.constexpr(formats.GROUP_RANGE_BITS)
_ROW_GROUPS = tl.constexpr(formats.ROW_GROUPS)
_ONE, _DOUBLING = tl.constexpr(formats.ONE_BITS), tl.constexpr(formats.DOUBLING_BITS)
_LEAST_TYPICAL = tl.constexpr(formats.LEAST_TYPICAL_BITS)
_SCALE_SHIFT, _LEAST_SCALE = tl.constexpr(formats.SCALE_SHIFT), tl.constexpr(formats.LEAST_SCALE)
_BELOW_SCALE = tl.constexpr((1 << formats.SCALE_SHIFT) - 1)
_LEAST_PEAK, _LARGEST_PEAK = tl.constexpr(formats.LEAST_PEAK), tl.constexpr(formats.LARGEST_PEAK)
_NAN, _INFINITY = tl.constexpr(formats.NAN_PEAK << 16), tl.constexpr(formats.INFINITY_BITS)
# Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, unless told not to.
_VARYING = ["count", "first_tile", "part_bytes", "bytes_apart"]
# With these, each thread holds 32 values of the tile.
LAUNCH_OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}  # Fusing would change the bits.


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    """On the current stream of the tensors' device."""
    tensor = next(each for each in (*args, *named.values()) if isinstance(each, torch.Tensor))
    with torch.accelerator.device_index(tensor.device.index):
        kernel[grid](*args, **named, **LAUNCH_OPTIONS)


def opaque(number: int) -> int:
    """Makes every number odd and 64 bits wide. `do_not_specialize` does not reach into a tuple."""
    return 1 << 62 | (number + (1 << 60)) << 1 | 1


@triton.jit
def _revealed(word: tl.tensor) -> tl.tensor:
    return ((word >> 1) & ((1 << 61) - 1)) - (1 << 60)


# ---- Where a tile is.


@triton.jit
def _tile_bytes(rows: tl.tensor, columns: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For columns with their padding."""
    nbytes = rows * columns * BITS // 8
    if BITS < 16:
        nbytes += tl.where(columns > 0, columns + 2 * rows, 0)
    return (nbytes + _RUN_BYTES - 1) // _RUN_BYTES * _RUN_BYTES


@triton.jit
def _locate(
    table: tl.tuple,
    first_tile: tl.tensor,
    part_bytes: tl.tensor,
    ENTRIES: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """This program's tile: its first byte in the packet, its rows and columns, and its values.

    For each matrix, `table` has its first tile and first byte, its length and width, its address,
    and the values from one part to the next.
    """
    tile, part = first_tile + tl.program_id(0), tl.program_id(1).to(tl.int64)
    first, start, length, width = table[0], table[1], table[2], table[3]
    address, stride = table[4], table[5]
    for entry in tl.static_range(1, ENTRIES):
        reached = tile >= _revealed(table[_FIELDS * entry])
        first = tl.where(reached, table[_FIELDS * entry], first)
        start = tl.where(reached, table[_FIELDS * entry + 1], start)
        length = tl.where(reached, table[_FIELDS * entry + 2], length)
        width = tl.where(reached, table[_FIELDS * entry + 3], width)
        address = tl.where(reached, table[_FIELDS * entry + 4], address)
        stride = tl.where(reached, table[_FIELDS * entry + 5], stride)
    tile, length, width = tile - _revealed(first), _revealed(length), _revealed(width)

    across = (width + _COLUMNS - 1) // _COLUMNS
    row, column = tile // across * _ROWS, tile % across * _COLUMNS
    rows = tl.minimum((length + width - 1) // width - row, _ROWS).to(tl.int32)
    columns = (tl.minimum(width - column, _COLUMNS).to(tl.int32) + 7) // 8 * 8
    band_bytes = width // _COLUMNS * _tile_bytes(_ROWS, tl.full((), _COLUMNS, tl.int64), BITS)
    band_bytes += _tile_bytes(_ROWS, (width % _COLUMNS + 7) // 8 * 8, BITS)
    start = _revealed(start) + part * part_bytes + tile // across * band_bytes
    start += tile % across * _tile_bytes(rows, tl.full((), _COLUMNS, tl.int64), BITS)
    values = (_revealed(address), part * _revealed(stride), length, width, row, column)
    return start // _RUN_BYTES * _RUN_BYTES, rows, columns, values


@triton.jit
def _places(values: tl.tuple, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """Pointers to a tile's values in their tensor, and which of those exist."""
    address, skipped, length, width, row, column = values
    if DTYPE == "float32":
        start = address.to(tl.pointer_type(tl.float32))
    else:
        start = address.to(tl.pointer_type(tl.int16))
    if ALIGNED:  # This lets each thread move 16 bytes at a time.
        start, skipped = tl.multiple_of(start, 16), skipped // 8 * 8
        length, width = length // 8 * 8, width // 8 * 8
    columns = column // _COLUMNS * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    offsets = (row + tl.arange(0, _ROWS))[:, None] * width + columns
    return start + skipped + offsets, (columns < width) & (offsets < length)


@triton.jit
def _cells(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The number of each of a tile's codes, and which of those exist."""
    down, across = tl.arange(0, _ROWS)[:, None], tl.arange(0, _COLUMNS)[None, :]
    return down * columns + across, (down < rows) & (across < columns)


@triton.jit
def _widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float16":
        stored = stored.to(tl.float16, bitcast=True).to(tl.float32)
    if DTYPE == "bfloat16":
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored


@triton.jit
def _narrowed(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float16":
        values = values.to(tl.float16).to(tl.int16, bitcast=True)
    if DTYPE == "bfloat16":
        bits = values.to(tl.int32, bitcast=True)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        values = (tl.where((bits & 0x7FFFFFFF) > _INFINITY, _NAN, rounded) >> 16).to(tl.int16)
    return values


# ---- Decoding.


@triton.jit
def _scale_values(scales: tl.tensor) -> tl.tensor:
    return ((scales + _LEAST_SCALE) << _SCALE_SHIFT).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(
    steps: tl.tensor, tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """From counts of steps to values. Those outside the tile are zeros."""
    down, across = tl.arange(0, _ROWS), tl.arange(0, _COLUMNS)
    after_codes = tile + rows * columns * BITS // 8
    scales = tl.load(after_codes + across, across < columns, other=0).to(tl.int32)
    peaks = tl.load((after_codes + columns).to(tl.pointer_type(tl.int16)) + down, down < rows, 0)
    step = _widened(peaks, "bfloat16") * (1 / ((1 << (BITS - 1)) - 1))
    values = steps * step[:, None] * _scale_values(scales)[None, :]
    return tl.where(across[None, :] < columns, values, 0.0)


@triton.jit
def _decoded(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """One term's tile as floats. It is read in words, as its rows are aligned to no more."""
    IN_WORD: tl.constexpr = 32 // BITS
    down, across = tl.arange(0, _ROWS)[:, None], tl.arange(0, _COLUMNS // IN_WORD)[None, :]
    words, row_words = tile.to(tl.pointer_type(tl.int32)), columns // IN_WORD
    packed = tl.load(words + down * row_words + across, (down < rows) & (across < row_words), 0)
    # Halving each word step by step keeps the tile in registers. With one shift, Triton 3.6 spills.
    codes = tl.interleave(packed & 0xFFFF, (packed >> 16) & 0xFFFF)
    if BITS < 16:
        codes = tl.interleave(codes & 0xFF, codes >> 8)
    if BITS < 8:
        codes = tl.interleave(codes & 0xF, codes >> 4)
    if BITS == 16:
        values = (codes << 16).to(tl.float32, bitcast=True)
    else:
        values = _scaled((codes - (1 << (BITS - 1))).to(tl.float32), tile, rows, columns, BITS)
    return values


@triton.jit
def _sum(
    tile: tl.tensor,
    bytes_apart: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TERMS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    total = _decoded(tile, rows, columns, BITS)
    for _ in range(1, TERMS):
        tile += bytes_apart
        total += _decoded(tile, rows, columns, BITS)
    return total


# ---- Encoding.


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _reciprocal(values: tl.tensor) -> tl.tensor:
    return tl.math.div_rn(tl.full(values.shape, 1, tl.float32), values)


@triton.jit
def _largest(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Of each column for `AXIS` 0, and of each row for 2."""
    return tl.max(tl.max(values, axis=AXIS, keep_dims=True), axis=AXIS + 1, keep_dims=True)


@triton.jit
def _column_scales(values: tl.tensor, typical: tl.tensor) -> tl.tensor:
    units = _reciprocal(typical.to(tl.float32, bitcast=True))
    groups = tl.max(_magnitudes(values * units), axis=0, keep_dims=True)
    largest = tl.max(groups, axis=1, keep_dims=True)
    shared = tl.min(tl.where(groups > 0, groups, largest), axis=1, keep_dims=True)
    least_unit = _reciprocal(_largest(typical, 0).to(tl.float32, bitcast=True))
    harmless = _largest(_magnitudes(values), 0).to(tl.float32, bitcast=True) * least_unit
    cap = tl.maximum(_magnitudes(harmless), tl.maximum(shared, _ONE) + _DOUBLING)
    scales = ((tl.minimum(largest, cap) + _BELOW_SCALE) >> _SCALE_SHIFT) - _LEAST_SCALE
    return tl.minimum(tl.maximum(scales, 0), 255)


@triton.jit
def _quantized(values: tl.tensor, factor: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The codes before their rounding, the scales, and the peaks.

    Two dimensions stand for the rows and two for the columns, and all steps keep those four.
    Otherwise Triton gives every thread a copy of whole rows, which do not fit its registers.
    """
    LEVELS: tl.constexpr = 1 << (BITS - 1)
    values = tl.reshape(values, (_ROWS // _ROW_GROUPS, _ROW_GROUPS, _COLUMNS // _GROUPS, _GROUPS))
    groups = tl.max(_magnitudes(values), axis=2, keep_dims=True)
    top = tl.max(groups, axis=3, keep_dims=True)
    terms = tl.where(groups > 0, tl.maximum(groups, top - _GROUP_RANGE) // _GROUPS, 0)
    count = tl.maximum(tl.sum((groups > 0).to(tl.int32), axis=3, keep_dims=True), 1)
    typical = tl.maximum(tl.sum(terms, axis=3, keep_dims=True) // count * _GROUPS, _LEAST_TYPICAL)

    finite = top < _INFINITY
    values = tl.where(finite, values, 0.0)
    scales = _column_scales(values, tl.where(finite, typical, _LEAST_TYPICAL))

    values *= _reciprocal(_scale_values(scales))
    peaks = _largest(_magnitudes(values), 2)
    peaks = (peaks.to(tl.float32, bitcast=True) * factor).to(tl.int32, bitcast=True)
    peaks = tl.minimum(tl.maximum((peaks + 0xFFFF) >> 16, _LEAST_PEAK), _LARGEST_PEAK)
    scale = _reciprocal((peaks << 16).to(tl.float32, bitcast=True)) * (LEVELS - 1) * factor
    codes = tl.minimum(values * scale, LEVELS - 1) + LEVELS
    peaks = tl.where(finite, peaks, _NAN >> 16)
    return (
        tl.reshape(codes, (_ROWS, _COLUMNS)),
        tl.reshape(scales, (_COLUMNS,)),
        tl.reshape(peaks, (_ROWS,)),
    )


@triton.jit
def _in_runs(numbers: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The places of codes, where each run of them has spare places behind it."""
    return numbers + numbers // (_RUN_BYTES * 8 // BITS) * _SPARE


@triton.jit
def _stage_bytes(
    runs: tl.tensor, places: tl.tensor, values: tl.tensor, live: tl.tensor, BITS: tl.constexpr
) -> None:
    for half in tl.static_range(8 // BITS):
        code = ((values >> (4 * half)) & ((1 << BITS) - 1)).to(tl.float32)
        number = places * (8 // BITS) + half
        tl.store(runs + _in_runs(number, BITS), _narrowed(code, "float16"), live)


@triton.jit
def _stage(
    values: tl.tensor,
    factor: tl.tensor,
    staged: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Writes what FBGEMM is to quantize. For bf16, that is the packet itself."""
    numbers, live = _cells(rows, columns)
    end, nbytes = rows * columns * BITS // 8, _tile_bytes(rows, columns, BITS)
    index = tl.arange(0, _COLUMNS)
    if BITS == 16:
        halves = staged + start // 2
        tl.store(halves + numbers, _narrowed(values * factor, "bfloat16"), live)
        tl.store(halves + end // 2 + index, 0, end + 2 * index < nbytes)
    else:
        RUN: tl.constexpr = _RUN_BYTES * 8 // BITS
        runs = staged + start // _RUN_BYTES * (RUN + _SPARE)
        codes, scales, peaks = _quantized(values, factor, BITS)
        # Staging in fp16 halves the traffic. Where that drops bits, the last one kept is set, so
        # that no value lands on a tie and FBGEMM rounds each as it would have rounded the fp32.
        bits = codes.to(tl.int32, bitcast=True)
        odd = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
        tl.store(runs + _in_runs(numbers, BITS), _narrowed(odd, "float16"), live)

        down = tl.arange(0, _ROWS)
        _stage_bytes(runs, end + index, scales, index < columns, BITS)
        _stage_bytes(runs, end + columns + 2 * down, peaks, down < rows, BITS)
        _stage_bytes(runs, end + columns + 2 * down + 1, peaks >> 8, down < rows, BITS)
        padding = end + columns + 2 * rows + index
        _stage_bytes(runs, padding, index * 0, padding < nbytes, BITS)

        spare = tl.arange(0, _SPARE)[None, :]
        ends = _narrowed(tl.where(spare == 0, 0.0, (1 << BITS) - 1.0), "float16")
        behind = runs + index[:, None] * (RUN + _SPARE) + RUN + spare
        tl.store(behind, ends, index[:, None] * _RUN_BYTES < nbytes)


# ---- The kernels.


@triton.jit(do_not_specialize=_VARYING)
def stage_tensors(
    staged: tl.tensor,
    factor: tl.tensor,
    table: tl.tuple,
    first_tile: tl.int64,
    part_bytes: tl.int64,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    start, rows, columns, where = _locate(table, first_tile, part_bytes, ENTRIES, BITS)
    places, present = _places(where, DTYPE, ALIGNED)
    values = _widened(tl.load(places, present, other=0), DTYPE)
    _stage(values, factor, staged, start, rows, columns, BITS)


@triton.jit(do_not_specialize=_VARYING)
def stage_sum(
    staged: tl.tensor,
    terms: tl.tensor,
    bytes_apart: tl.int64,
    table: tl.tuple,
    first_tile: tl.int64,
    part_bytes: tl.int64,
    TERMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    start, rows, columns, _ = _locate(table, first_tile, part_bytes, ENTRIES, BITS)
    total = _sum(terms + start, bytes_apart, rows, columns, TERMS, BITS)
    _stage(total, 1.0, staged, start, rows, columns, BITS)


@triton.jit(do_not_specialize=_VARYING)
def scatter_sum(
    terms: tl.tensor,
    bytes_apart: tl.int64,
    table: tl.tuple,
    first_tile: tl.int64,
    part_bytes: tl.int64,
    TERMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    start, rows, columns, where = _locate(table, first_tile, part_bytes, ENTRIES, BITS)
    places, present = _places(where, DTYPE, ALIGNED)
    total = _sum(terms + start, bytes_apart, rows, columns, TERMS, BITS)
    tl.store(places, _narrowed(total, DTYPE), present)


@triton.jit(do_not_specialize=_VARYING)
def add_headers(runs: tl.tensor, words: tl.tensor, count: tl.int64, HEADER: tl.constexpr) -> None:
    """Copies a packet's runs for FBGEMM's decoder, with the words of `HEADER` behind each."""
    WORDS: tl.constexpr = _RUN_BYTES // 4
    run = tl.program_id(0).to(tl.int64) * _HEADED_RUNS + tl.arange(0, _HEADED_RUNS)[:, None]
    across, starts = tl.arange(0, WORDS)[None, :], runs + run * (WORDS + len(HEADER))
    tl.store(starts + across, tl.load(words + run * WORDS + across, run < count), run < count)
    for index in tl.static_range(len(HEADER)):
        tl.store(starts + WORDS + index, HEADER[index], run < count)


@triton.jit(do_not_specialize=_VARYING)
def scatter_steps(
    steps: tl.tensor,
    packet: tl.tensor,
    table: tl.tuple,
    first_tile: tl.int64,
    part_bytes: tl.int64,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Scales the output of FBGEMM's decoder, and moves it to the tensors."""
    start, rows, columns, where = _locate(table, first_tile, part_bytes, ENTRIES, BITS)
    places, present = _places(where, DTYPE, ALIGNED)
    numbers, live = _cells(rows, columns)
    counts = tl.load(steps + start * (8 // BITS) + numbers, live, other=0).to(tl.float32)
    values = _scaled(counts, packet + start, rows, columns, BITS)
    tl.store(places, _narrowed(values, DTYPE), present)
