"""Sums of a tensor's bits, which tell whether its values have changed."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16}
_ROW = 1021  # It is odd, so a change to the sign or the exponent of every value cannot cancel out.


def partial_sums(dense: Tensor) -> Tensor:
    """A new vector of integers, for a contiguous tensor. The order of adding does not matter."""
    flat = dense.as_strided((dense.numel(),), (1,))
    bits = flat.view(_INTEGERS.get(flat.itemsize, torch.int32))
    rows = bits.shape[0] // _ROW
    if not rows:
        return bits.clone()
    head, tail = bits.split_with_sizes([rows * _ROW, bits.shape[0] % _ROW])
    return torch.cat([head.view(rows, _ROW).sum(1, dtype=bits.dtype), tail])
