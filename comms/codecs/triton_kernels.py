"""The Triton kernels around FBGEMM's. `plain.py` has the same arithmetic, to the bit.

A program works on a tile of rows. It gets them from a bucket's tensors or by adding up encoded
terms, and then stages them for FBGEMM's encoder or writes them to a bucket's tensors.

The tests run these in Triton's interpreter, which truncates casts to bfloat16 and gets `and` and
`not` wrong on tensors. Hence the rounding by hand, and `&`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from comms.codecs import formats

TILE_ROWS = 8
FINISH_ROWS = 256
_TILE, _FINISH, _ROW = tl.constexpr(TILE_ROWS), tl.constexpr(FINISH_ROWS), tl.constexpr(formats.ROW)
_NAN = tl.constexpr(0x7FC00000)
_INFINITY = tl.constexpr(0x7F800000)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
# Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, unless told not to.
_VARYING = ["count", "first_row", "part_rows", "words_apart"]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    """On the current stream of the tensors' device. A fused multiply-add would change the bits."""
    tensor = next(each for each in (*args, *named.values()) if isinstance(each, torch.Tensor))
    with torch.accelerator.device_index(tensor.device.index):
        kernel[grid](*args, **named, enable_fp_fusion=False)


def opaque(number: int) -> int:
    """Makes every number odd and 64 bits wide. `do_not_specialize` does not reach into a tuple."""
    return 1 << 62 | number << 1 | 1


@triton.jit
def _revealed(word: tl.tensor) -> tl.tensor:
    return (word >> 1) & ((1 << 61) - 1)


# ---- A bucket's tensors.


@triton.jit
def _locate(
    table: tl.tuple,
    first_row: tl.tensor,
    part_rows: tl.tensor,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """This program's values in their tensor and which of those exist; likewise its encoded rows.

    `table` has the address of each tensor, and the length and rows of one of its pieces.
    """
    tile, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    address, length, rows = _revealed(table[0]), _revealed(table[1]), _revealed(table[2])
    row = first_row + part * part_rows
    for entry in tl.static_range(1, ENTRIES):
        tiles = (rows + _TILE - 1) // _TILE
        beyond = tile >= tiles
        tile, row = tl.where(beyond, tile - tiles, tile), tl.where(beyond, row + rows, row)
        address = tl.where(beyond, _revealed(table[3 * entry]), address)
        length = tl.where(beyond, _revealed(table[3 * entry + 1]), length)
        rows = tl.where(beyond, _revealed(table[3 * entry + 2]), rows)
    if DTYPE == "float32":
        start = address.to(tl.pointer_type(tl.float32))
    else:
        start = address.to(tl.pointer_type(tl.int16))
    if ALIGNED:  # This lets each thread move 16 bytes at a time.
        start, length = tl.multiple_of(start, 16), length // 8 * 8
    own_rows = tile * _TILE + tl.arange(0, _TILE)
    offsets = own_rows[:, None] * _ROW + tl.arange(0, _ROW)[None, :]
    return start + part * length + offsets, offsets < length, row + own_rows, own_rows < rows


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


# ---- Encoded rows.


@triton.jit
def _decoded(words: tl.tensor, rows: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """One term's rows as floats. They are read in words, as a row is aligned to no more."""
    CODE_WORDS: tl.constexpr = _ROW * BITS // 32
    starts = words + rows * (CODE_WORDS + (0 if BITS == 16 else 2))
    packed = tl.load(starts[:, None] + tl.arange(0, CODE_WORDS)[None, :], live[:, None], other=0)
    shifts = tl.arange(0, 32 // BITS) * BITS
    codes = tl.reshape(
        (packed[:, :, None] >> shifts[None, None, :]) & ((1 << BITS) - 1), (_TILE, _ROW)
    )
    if BITS == 16:
        values = (codes << 16).to(tl.float32, bitcast=True)
    else:
        step = tl.load(starts + CODE_WORDS + (1 if BITS == 8 else 0), live, other=0)
        step = step.to(tl.float32, bitcast=True) * (-1 / 128 if BITS == 8 else 1.0)
        values = (codes - (1 << (BITS - 1))).to(tl.float32) * step[:, None]
    return values


@triton.jit
def _sum(
    terms: tl.tensor,
    words_apart: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    TERMS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    words = terms.to(tl.pointer_type(tl.int32))
    total = _decoded(words, rows, live, BITS)
    for _ in range(1, TERMS):
        words += words_apart
        total += _decoded(words, rows, live, BITS)
    return total


@triton.jit
def _stage(
    values: tl.tensor,
    factor: tl.tensor,
    staged: tl.tensor,
    notes: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Writes what FBGEMM is to quantize, and the notes for `finish_rows`. bf16 is then complete."""
    columns = tl.arange(0, _ROW)[None, :]
    starts = staged + rows[:, None] * (_ROW + (8 if BITS == 4 else 0))
    if BITS == 16:
        tl.store(starts + columns, _narrowed(values * factor, "bfloat16"), live[:, None])
    else:
        LEVELS: tl.constexpr = 1 << (BITS - 1)
        # Magnitudes order like their bits, with NaN on top.
        top = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
        finite = top < _INFINITY
        step = top.to(tl.float32, bitcast=True) * (1 / (LEVELS - 1))
        step = tl.maximum(step, tl.full((_TILE,), _TINY, tl.float32))
        scale = tl.math.div_rn(tl.full((_TILE,), 1, tl.float32), step)
        steps = tl.where(finite[:, None], tl.minimum(values * scale[:, None], LEVELS - 1), 0.0)
        codes = steps + LEVELS
        tl.store(
            notes + 2 * rows,
            tl.where(finite, (step * factor).to(tl.int32, bitcast=True), _NAN),
            live,
        )
        if BITS == 8:
            # Adding 2^23 leaves a float's nearest whole number in its low bits.
            whole = (codes + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
            lent = tl.sum(tl.where(columns < 2, whole << (8 * (columns & 1)), 0), axis=1)
            tl.store(notes + 2 * rows + 1, lent, live)
            codes = tl.where(columns == 0, 0.0, tl.where(columns == 1, 255.0, codes))
        else:
            spare = tl.arange(0, 8)[None, :]
            ends = _narrowed(tl.where(spare == 0, 0.0, 15.0), "float16")
            tl.store(starts + _ROW + spare, ends, live[:, None])
        # Staging in fp16 halves the traffic. Where that drops bits, the last one kept is set, so
        # that no value lands on a tie and FBGEMM rounds each as it would have rounded the fp32.
        bits = codes.to(tl.int32, bitcast=True)
        odd = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
        tl.store(starts + columns, _narrowed(odd, "float16"), live[:, None])


# ---- The kernels.


@triton.jit(do_not_specialize=_VARYING)
def stage_tensors(
    staged: tl.tensor,
    notes: tl.tensor,
    factor: tl.tensor,
    table: tl.tuple,
    first_row: tl.int64,
    part_rows: tl.int64,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    places, present, rows, live = _locate(table, first_row, part_rows, ENTRIES, DTYPE, ALIGNED)
    values = _widened(tl.load(places, present, other=0), DTYPE)
    _stage(values, factor, staged, notes, rows, live, BITS)


@triton.jit(do_not_specialize=_VARYING)
def stage_sum(
    staged: tl.tensor,
    notes: tl.tensor,
    count: tl.int64,
    terms: tl.tensor,
    words_apart: tl.int64,
    TERMS: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    total = _sum(terms, words_apart, rows, rows < count, TERMS, BITS)
    _stage(total, 1.0, staged, notes, rows, rows < count, BITS)


@triton.jit(do_not_specialize=_VARYING)
def finish_rows(encoded: tl.tensor, notes: tl.tensor, count: tl.int64, BITS: tl.constexpr) -> None:
    """Writes each row's step into FBGEMM's output, and gives back the two codes that int8 lent."""
    rows = tl.program_id(0).to(tl.int64) * _FINISH + tl.arange(0, _FINISH)
    live, starts = rows < count, encoded + rows * (_ROW * BITS // 8 + 8)
    header = (starts + _ROW * BITS // 8).to(tl.pointer_type(tl.int32))
    step = tl.load(notes + 2 * rows, live)
    tl.store(header, step, live)
    if BITS == 8:
        bias = (step.to(tl.float32, bitcast=True) * -128).to(tl.int32, bitcast=True)
        tl.store(header + 1, tl.where(step == _NAN, _NAN, bias), live)
        lent = tl.load(notes + 2 * rows + 1, live).to(tl.int16)
        tl.store(starts.to(tl.pointer_type(tl.int16)), lent, live)
    else:
        tl.store(header + 1, -0x3800 << 16 | 0x3C00, live)  # fp16 1, and then -8


@triton.jit(do_not_specialize=_VARYING)
def scatter_sum(
    terms: tl.tensor,
    words_apart: tl.int64,
    table: tl.tuple,
    first_row: tl.int64,
    part_rows: tl.int64,
    TERMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    places, present, rows, live = _locate(table, first_row, part_rows, ENTRIES, DTYPE, ALIGNED)
    tl.store(places, _narrowed(_sum(terms, words_apart, rows, live, TERMS, BITS), DTYPE), present)


@triton.jit(do_not_specialize=_VARYING)
def scatter_decoded(
    decoded: tl.tensor,
    encoded: tl.tensor,
    table: tl.tuple,
    first_row: tl.int64,
    part_rows: tl.int64,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Moves the output of FBGEMM's decoder to the tensors. For int4, that applies the step."""
    places, present, rows, live = _locate(table, first_row, part_rows, ENTRIES, DTYPE, ALIGNED)
    columns = tl.arange(0, _ROW)[None, :]
    if BITS == 8:
        source = decoded.to(tl.pointer_type(places.dtype.element_ty))
        values = tl.load(source + rows[:, None] * _ROW + columns, live[:, None])
    else:
        source = decoded.to(tl.pointer_type(tl.float16))
        steps = tl.load(source + rows[:, None] * (_ROW + 8) + columns, live[:, None])
        step = tl.load(
            encoded.to(tl.pointer_type(tl.float32)) + rows * (_ROW // 8 + 2) + _ROW // 8, live
        )
        values = _narrowed(steps.to(tl.float32) * step[:, None], DTYPE)
    tl.store(places, values, present)
