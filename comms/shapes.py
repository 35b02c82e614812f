"""The shapes of collectives' results, and tensors of such shapes within one buffer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comms.spec import Spec


def gathered_shape(value: Tensor, size: int) -> tuple[int, ...]:
    return (value.shape[0] * size, *value.shape[1:]) if value.dim() else (size,)


def scattered_shape(value: Tensor, size: int) -> tuple[int, ...]:
    return (value.shape[0] // size, *value.shape[1:])


def row_numel(value: Tensor) -> int:
    return math.prod(value.shape[1:])


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from the largest stride down. Gradients travel in this order."""
    dims = list(range(tensor.dim()))
    return dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim])


def as_bytes(value: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. One of a single value may have any stride."""
    return value.as_strided((value.numel(),), (1,)).view(torch.uint8)


def carve(flat: Tensor, shapes: Sequence[Sequence[int]], multiple: int) -> list[Tensor]:
    """Tensors of these shapes, from a buffer in which each is padded to a `multiple` of values."""
    pieces, offset = [], 0
    for shape in shapes:
        numel = math.prod(shape)
        # `.data` gives each piece its own version counter, as separate results have.
        pieces.append(piece := flat[offset : offset + numel].view(shape).data)
        if len(shapes) > 1 and flat.is_cpu:  # `as_strided` counts offsets from a storage's start.
            start = piece.storage_offset() * flat.itemsize
            piece.set_(
                flat.untyped_storage()[start : start + piece.nbytes], 0, shape, piece.stride()
            )
        offset += numel + -numel % multiple
    return pieces


def result_shapes(
    inputs: Sequence[Tensor], spec: Spec, splits: Sequence[int]
) -> list[Sequence[int]]:
    if spec.kind == "all_gather":
        return [gathered_shape(value, spec.size) for value in inputs]
    if spec.kind == "reduce_scatter":
        return [scattered_shape(value, spec.size) for value in inputs]
    if spec.kind == "all_to_all":
        return [(sum(splits[: spec.size]), *inputs[0].shape[1:])]
    return [value.shape for value in inputs]
