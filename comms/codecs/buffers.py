"""Keeps the memory of encoded rows from step to step.

PyTorch does that itself on a GPU. On a CPU, fresh memory costs more in page faults than encoding.
"""

import threading

import torch
from torch import Tensor, UntypedStorage

from comms import compat

_MOST_BYTES = 128 << 20
_FEWEST_BYTES = 64 << 10  # Below this, malloc has memory at hand.
_MOST_BUFFERS = 64  # bounds the search
_kept: list[UntypedStorage] = []  # the most recently taken last
_lock = threading.Lock()


def take(rows: int, width: int) -> Tensor:
    """Bytes that are the caller's for as long as this tensor or a view of it lives."""
    if not _FEWEST_BYTES <= rows * width <= _MOST_BYTES // 2:
        return torch.empty(rows, width, dtype=torch.uint8, device="cpu")
    with _lock:
        tensor = torch.empty(0, dtype=torch.uint8, device="cpu")
        return tensor.set_(_unused(rows * width), 0, (rows, width))


def _unused(nbytes: int) -> UntypedStorage:
    for index in reversed(range(len(_kept))):
        if nbytes <= _kept[index].nbytes() <= 2 * nbytes and compat.is_unused(_kept[index]):
            _kept.append(_kept.pop(index))
            return _kept[-1]
    _kept.append(UntypedStorage(nbytes, device="cpu"))
    while len(_kept) > _MOST_BUFFERS or sum(each.nbytes() for each in _kept) > _MOST_BYTES:
        del _kept[0]
    return _kept[-1]


def release() -> None:
    with _lock:
        _kept.clear()
