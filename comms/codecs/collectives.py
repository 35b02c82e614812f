"""What the shapes of a collective's inputs mean for its codec."""

import math
from collections.abc import Iterable, Sequence

from comms.codecs.formats import Codec, codec_named
from comms.codecs.tiling import Shape, Tiling, flat, row_length, tiling_of


def depends_on_shapes(kind: str, codec: str) -> bool:
    """Whether ranks must compare shapes for this codec. An all-to-all's plan has its width."""
    return bool(codec) and kind != "all_to_all" and codec_named(codec).quantizes


def widths_to_agree_on(
    kind: str, codec: str, ranks: int, shapes: Iterable[Shape]
) -> tuple[int, ...]:
    """Each input's width as a matrix. Ranks with other widths would decode packets wrongly."""
    if not depends_on_shapes(kind, codec):
        return ()
    return tuple(map(row_length, _pieces(shapes, _parts(kind, ranks))))


def payload_bytes(kind: str, codec: Codec, ranks: int, shapes: Sequence[Shape]) -> int:
    """The encoded size of the inputs. An all-to-all's messages are counted as one."""
    if kind == "all_to_all":
        return Tiling(codec, [flat(math.prod(shapes[0]))]).nbytes
    parts = _parts(kind, ranks)
    return parts * tiling_of(codec, _pieces(shapes, parts)).nbytes


def _parts(kind: str, ranks: int) -> int:
    return ranks if kind == "reduce_scatter" else 1


def _pieces(shapes: Iterable[Shape], parts: int) -> list[Shape]:
    return [(shape[0] // parts, *shape[1:]) if shape else () for shape in shapes]
