"""Keeps the memory of encoded rows from step to step.

PyTorch does that itself on a GPU. On a CPU, fresh memory costs more in page faults than encoding.
"""

import threading

import torch
from torch import Tensor, UntypedStorage

from comms import compat

_MOST_BYTES = 128 << 20
_FEWEST_BYTES = 64 << 10  # Below this, malloc has memory at hand.
_kept: dict[tuple[int, int], list[tuple[Tensor, UntypedStorage]]] = {}  # by shape
_lock = threading.Lock()


def take(rows: int, width: int) -> Tensor:
    """Bytes that are the caller's for as long as this tensor or a view of it lives."""
    if not _FEWEST_BYTES <= rows * width <= _MOST_BYTES // 2:
        return torch.empty(rows, width, dtype=torch.uint8, device="cpu")
    # Up to an eighth more, so that sizes that vary from step to step still find a buffer.
    shape = (rows + -rows % (1 << rows.bit_length() - 4), width)
    with _lock:
        for buffer, storage in _kept.get(shape, ()):
            if compat.tensors_using(storage) == 1:
                return buffer[:rows]
        with torch.inference_mode(False):  # Its next user may be training.
            buffer = torch.empty(shape, dtype=torch.uint8, device="cpu")
        if sum(r * w * len(each) for (r, w), each in _kept.items()) + buffer.nbytes > _MOST_BYTES:
            _kept.clear()
        _kept.setdefault(shape, []).append((buffer, buffer.untyped_storage()))
        return buffer[:rows]


def release() -> None:
    with _lock:
        _kept.clear()
