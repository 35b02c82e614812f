"""Keeps the memory of encoded packets from step to step.

PyTorch does that itself on a GPU. On a CPU, fresh memory costs more in page faults than encoding.
"""

import threading

import torch
from torch import Tensor, UntypedStorage

from comms import compat

_MOST_BYTES = 128 << 20
_FEWEST_BYTES = 64 << 10  # Below this, malloc has memory at hand.
_kept: dict[int, list[tuple[Tensor, UntypedStorage]]] = {}  # by size
_lock = threading.Lock()


def take(nbytes: int) -> Tensor:
    """A uint8 buffer that nothing else uses while this tensor or a view of it lives."""
    if not _FEWEST_BYTES <= nbytes <= _MOST_BYTES // 2:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    # Up to an eighth more, so that sizes that vary from step to step still find a buffer.
    size = nbytes + -nbytes % (1 << nbytes.bit_length() - 4)
    with _lock:
        for index, (buffer, storage) in enumerate(same_size := _kept.get(size, [])):
            if compat.tensors_using(storage) == 1:
                same_size.append(same_size.pop(index))  # The one lent longest ago comes first.
                return buffer[:nbytes]
        with torch.inference_mode(False):  # Its next user may be training.
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        if sum(kept * len(each) for kept, each in _kept.items()) + size > _MOST_BYTES:
            _kept.clear()
        _kept.setdefault(size, []).append((buffer, buffer.untyped_storage()))
        return buffer[:nbytes]


def release() -> None:
    with _lock:
        _kept.clear()
