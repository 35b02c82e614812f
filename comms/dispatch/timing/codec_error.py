"""Measures what a lossy codec does to the job's own tensors, on a few rows of each."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.codecs import ROW, Codec, kernels_for
from comms.dispatch.readback import Readback

_ROWS = 16
_SCATTER = 2**31 - 1  # a prime, so that turns reach every row
_MOST_NAMES = 8192


def is_due(call: int) -> bool:
    """Often at first, so that a short job has figures too."""
    return call % 256 == 0 or call & (call - 1) == 0


class CodecErrors:
    def __init__(self) -> None:
        # By name and codec: the sum of the samples' squared relative errors, and their count.
        self.sums: dict[tuple[str, str], list[float]] = {}
        self._unread: deque[tuple[Sequence[str], Codec, Readback]] = deque(maxlen=256)

    @torch.no_grad()
    def sample(
        self, inputs: Sequence[Tensor], names: Sequence[str], codec: Codec, turn: int
    ) -> None:
        if compat.is_recording(inputs[0].device.type):
            return
        exact = [_some_rows(each.view(-1), turn) for each in inputs]
        kernels = kernels_for(codec, exact[0])
        lossy = kernels.decode([kernels.encode(exact)], [x.shape for x in exact], exact[0].dtype)
        both = [x.double() for x in exact] + [
            a.double() - b for a, b in zip(lossy, exact, strict=True)
        ]
        self._unread.append((names, codec, Readback(compat.norms(both))))
        while self._unread and (norms := self._unread[0][2].values()) is not None:
            self._add(*self._unread.popleft()[:2], norms)

    def _add(self, names: Sequence[str], codec: Codec, norms: list[float]) -> None:
        for name, norm, error in zip(names, norms, norms[len(names) :], strict=False):
            # Zeros say nothing, and a loss scaler expects an overflow now and then.
            if norm > 0 and error <= 2 * norm < torch.inf and len(self.sums) < _MOST_NAMES:
                total = self.sums.setdefault((name, codec.name), [0.0, 0])
                total[:] = total[0] + (error / norm) ** 2, total[1] + 1

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "codec": codec, "error": (squares / count) ** 0.5, "samples": count}
            for (name, codec), (squares, count) in list(self.sums.items())
            if count
        ]


def _some_rows(flat: Tensor, turn: int) -> Tensor:
    """Spread over the tensor, and others in each turn."""
    stride = -(-len(flat) // (ROW * _ROWS))
    if stride <= 2:
        return flat
    rows, first = len(flat) // ROW, turn * _SCATTER % stride
    chosen = flat[: rows * ROW].view(rows, ROW)[first::stride].reshape(-1)
    return torch.cat([chosen, flat[rows * ROW :]]) if rows % stride == first else chosen
