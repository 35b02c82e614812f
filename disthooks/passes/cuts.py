"""Says which rows of a tensor go in which piece, cuts tensors that way, and joins the pieces."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from comms import unknown_size
from disthooks.context import PassContext
from disthooks.passes.rows import Size, row_shape, same, shape_of

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Cut:
    """The rows form segments, such as one for each rank, and each piece takes a share of each.

    The first piece takes `shares` rows of the segments, the middle ones twice that, and the last
    the rest. The two ends are smaller because nothing hides the first's work or the last's trip.
    """

    pieces: int
    segments: tuple[Size, ...]
    shares: tuple[Size, ...]
    # Above 1, the tensor is that many blocks, each with an equal part of every segment. A batch of
    # sequences is, when the segments are the ranks' parts of each sequence.
    blocks: Size = 1
    padding: Size = 0  # rows at the end of the segments that the tensor lacks

    @property
    def rows(self) -> Size:
        return sum(self.segments) - self.padding

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # Comparing symbolic sizes would add guards.

    def __hash__(self) -> int:
        return hash(repr(self))

    def with_blocks(self, blocks: Size) -> "Cut":
        return replace(self, blocks=blocks)

    def with_rows(self, rows: Size) -> "Cut":
        return replace(self, padding=sum(self.segments) - rows)


@dataclass
class Cutter:
    """Adds the nodes that cut and join. None of them adds a guard on the number of rows."""

    ctx: PassContext
    _unknown: dict[str, Size] = field(default_factory=dict)
    _indices: dict[tuple[Cut, int, torch.device], Node] = field(default_factory=dict)

    def counts(self, cut: Cut, piece: int) -> list[Size]:
        """How many rows the piece takes of each segment."""
        if piece == cut.pieces - 1:
            return [
                rows - at for rows, at in zip(cut.segments, self._starts(cut, piece), strict=True)
            ]
        return [self.as_unknown(share) * (2 if piece else 1) for share in cut.shares]

    def _starts(self, cut: Cut, piece: int) -> list[Size]:
        return [self.as_unknown(share) * max(2 * piece - 1, 0) for share in cut.shares]

    def as_unknown(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if str(size) not in self._unknown:
            node = self.ctx.call(unknown_size, size)
            self._unknown[str(size)] = node.meta["val"] if isinstance(node, Node) else node
        return self._unknown[str(size)]

    def split(self, whole: Node, cut: Cut, rows: Size | None = None) -> list[Node]:
        """The pieces of a tensor. `rows` are its own, if only their value equals the cut's."""
        call, rows = self.ctx.call, cut.rows if rows is None else rows
        rest = list(row_shape(whole, rows))
        if not same(cut.blocks, 1):
            shape = [cut.blocks, len(cut.segments), cut.segments[0] // cut.blocks, *rest]
            whole = self._swap_leading(whole, shape)
        flat = self.reshaped(whole, [rows, *rest])
        if len(cut.segments) == 1 and same(rows, cut.segments[0]):
            return self.parts(flat, [self.counts(cut, n)[0] for n in range(cut.pieces)])
        device = flat.meta["val"].device
        indices = [self.row_numbers(cut, n, device) for n in range(cut.pieces)]
        if not same(cut.padding, 0):  # It repeats the last row.
            indices = [call(torch.clamp_max, each, rows - 1) for each in indices]
        return [call(aten.index.Tensor, flat, [index]) for index in indices]

    def row_numbers(self, cut: Cut, piece: int, device: torch.device) -> Node:
        """Where each row of the piece lies in the segments."""
        if (key := (cut, piece, device)) not in self._indices:
            call, ranges, start = self.ctx.call, [], 0
            for segment, first, count in zip(
                cut.segments, self._starts(cut, piece), self.counts(cut, piece), strict=True
            ):
                numbers = call(functools.partial(torch.arange, device=device), count)
                ranges.append(call(aten.add.Tensor, numbers, start + first))
                start += segment
            self._indices[key] = call(aten.cat.default, ranges)
        return self._indices[key]

    def join(self, pieces: Sequence[Node], cut: Cut, shape: Sequence[Size]) -> Node:
        parts = [self.parts(each, self.counts(cut, n)) for n, each in enumerate(pieces)]
        in_order = [part for segment in zip(*parts, strict=True) for part in segment]
        whole = self.ctx.call(aten.cat.default, in_order)
        if not same(cut.padding, 0):
            whole = self.parts(whole, [cut.rows, cut.padding])[0]
        if not same(cut.blocks, 1):
            leading = [len(cut.segments), cut.blocks, cut.segments[0] // cut.blocks]
            whole = self._swap_leading(whole, [*leading, *shape_of(whole)[1:]])
        return self.reshaped(whole, shape)

    def reshaped(self, tensor: Node, shape: Sequence[Size]) -> Node:
        own = shape_of(tensor)
        if len(own) == len(shape) and all(map(same, own, shape)):
            return tensor
        node: Node = self.ctx.call(aten.reshape.default, tensor, list(shape))
        return node

    def _swap_leading(self, tensor: Node, shape: Sequence[Size]) -> Node:
        swapped = self.ctx.call(
            aten.permute.default, self.reshaped(tensor, shape), [1, 0, *range(2, len(shape))]
        )
        node: Node = self.ctx.call(
            aten.clone.default, swapped, memory_format=torch.contiguous_format
        )
        return node

    def parts(self, tensor: Node, counts: Sequence[Size]) -> list[Node]:
        if len(counts) == 1:
            return [tensor]
        parts = self.ctx.call(aten.split_with_sizes.default, tensor, list(counts))
        return [self.ctx.call(operator.getitem, parts, n) for n in range(len(counts))]


def regrouped(node: Node) -> tuple[Node, int, Size, Size] | None:
    """Recognizes how PyTorch gathers or scatters along a later dimension of the tokens.

    That is a `cat` of equal parts of one tensor, with dimension 0 on one side only. It gives that
    tensor, the number of parts, and `Cut.blocks` for the tensor and for the node.
    """
    arguments: Any = node.args
    if node.target is not aten.cat.default or arguments[0][0].target is not operator.getitem:
        return None
    parts, split = arguments[0], arguments[0][0].args[0]
    if split.target not in (aten.split.Tensor, aten.split_with_sizes.default):
        return None
    if [(part.target, part.args) for part in parts] != [
        (operator.getitem, (split, index)) for index in range(len(split.meta["val"]))
    ]:
        return None
    shape = shape_of(parts[0])
    if not all(all(map(same, shape, shape_of(part))) for part in parts):
        return None
    source_dim, own_dim = (_dim(*each) % len(shape) for each in ((split, 2), (node, 1)))
    if max(source_dim, own_dim) == len(shape) - 1:
        return None
    return split.args[0], len(parts), math.prod(shape[:source_dim]), math.prod(shape[:own_dim])


def padded(node: Node) -> Node | None:
    """The matrix to which the node adds rows of zeros, as `sequence_parallel` does."""
    arguments: Any = node.args
    if node.target is not aten.cat.default or _dim(node, 1) or len(shape_of(node)) != 2:
        return None
    source, *rest = arguments[0]
    is_zeros = len(rest) == 1 and rest[0].target is aten.full.default and rest[0].args[1] == 0
    return source if is_zeros and rest[0].meta["val"].dtype == source.meta["val"].dtype else None


def trimmed(node: Node) -> Node | None:
    """The tensor of which the node is the first rows."""
    arguments: Any = node.args
    if node.target is not operator.getitem or arguments[1] != 0:
        return None
    split = arguments[0]
    is_split = split.target is aten.split_with_sizes.default and _dim(split, 2) == 0
    return split.args[0] if is_split else None


def _dim(node: Node, place: int) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get("dim", 0)
