"""Measures what a lossy codec does to the job's own tensors, on a few tiles of each.

Adam divides each value by its RMS over the steps. So the same values are sampled again and again,
and each one's error is set against its own size.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.codecs import Codec, Tiling, kernels_for, tiling_of
from comms.codecs.formats import TILE_COLUMNS, TILE_ROWS
from comms.codecs.tiling import Matrix
from comms.dispatch.readback import Readback

_TILES = 4  # that are encoded, of each tensor
_VALUES = 1024  # of those, that are followed
_MOST_NAMES = 8192


def is_due(call: int) -> bool:
    """Often at first, so that a short job has figures too."""
    return call < 8 or call % 256 == 0 or call & (call - 1) == 0


class _Totals:
    """One tensor's samples so far."""

    def __init__(self) -> None:
        self.samples, self._squared_errors = 0, 0.0
        # For each value, the sums of: its square, its error's square, and their product.
        self._sums = torch.zeros(3, 0, dtype=torch.float64, device="cpu")

    def add(self, values: Tensor, errors: Tensor) -> None:
        sums = torch.stack([values * values, errors * errors, values * errors])
        square, error, _ = sums.sum(1).tolist()
        # Zeros say nothing, and a loss scaler expects an overflow now and then.
        if square > 0 and error <= 4 * square < torch.inf:
            # The sizes of activations may vary. A parameter's does not.
            self._sums = self._sums + sums if self._sums.shape == sums.shape else sums
            self._squared_errors += error / square
            self.samples += 1

    def to_json(self) -> dict[str, Any]:
        sums = self._sums
        sums = sums[:, sums[0] > 0]
        squared_error, bias = (sums[1:] / sums[0]).mean(1).tolist()
        return {
            "error": (self._squared_errors / self.samples) ** 0.5,
            "adam_error": squared_error**0.5,
            "bias": bias,
            "samples": self.samples,
        }


class CodecErrors:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], _Totals] = {}  # by name and codec
        self._unread: deque[tuple[Sequence[str], Codec, list[int], Readback]] = deque(maxlen=256)

    @torch.no_grad()
    def sample(self, inputs: Sequence[Tensor], names: Sequence[str], codec: Codec) -> None:
        if compat.is_recording(inputs[0].device.type):
            return
        matrices = tiling_of(codec, [each.shape for each in inputs]).matrices
        exact = [_some_tiles(*each) for each in zip(inputs, matrices, strict=True)]
        tiling = Tiling(codec, (Matrix(each.numel(), max(each.shape[1], 1)) for each in exact))
        kernels, shapes = kernels_for(codec, exact[0]), [each.shape for each in exact]
        lossy = kernels.decode(tiling, [kernels.encode(tiling, exact)], shapes, exact[0].dtype)
        # An odd stride reaches all columns.
        followed = [each.view(-1)[:: -(-each.numel() // _VALUES) | 1] for each in exact + lossy]
        lengths = [len(each) for each in followed[: len(exact)]]
        self._unread.append((names, codec, lengths, Readback(torch.cat(followed))))
        while self._unread and (both := self._unread[0][3].tensor()) is not None:
            self._add(*self._unread.popleft()[:3], both)

    def _add(self, names: Sequence[str], codec: Codec, lengths: list[int], both: Tensor) -> None:
        exact, lossy = both.double().view(2, sum(lengths))
        pairs = zip(names, exact.split(lengths), (lossy - exact).split(lengths), strict=True)
        for name, values, errors in pairs:
            if (name, codec.name) in self._totals or len(self._totals) < _MOST_NAMES:
                self._totals.setdefault((name, codec.name), _Totals()).add(values, errors)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "codec": codec, **totals.to_json()}
            for (name, codec), totals in list(self._totals.items())
            if totals.samples
        ]


def _some_tiles(tensor: Tensor, matrix: Matrix) -> Tensor:
    """Tiles from along the diagonal, as a matrix that the codec cuts in just these tiles."""
    width = min(matrix.width, matrix.length)
    height = matrix.length // max(width, 1)
    values = tensor.view(-1)[: height * width].view(height, width)
    rows, columns = min(height, TILE_ROWS), min(width, TILE_COLUMNS)
    down, across = max(height // TILE_ROWS, 1), max(width // TILE_COLUMNS, 1)
    count = min(down * across, _TILES)
    places = [(2 * index + 1) / (2 * count) for index in range(count)]
    tiles = [
        values.narrow(0, int(at * down) * rows, rows).narrow(1, int(at * across) * columns, columns)
        for at in places
    ]
    return torch.cat(tiles, dim=0 if rows == TILE_ROWS else 1)
