"""Measures what a lossy codec does to the job's own tensors, on a few tiles of each.

Adam divides each value by its RMS over the steps. So the same values are sampled again and again,
and each one's error is set against its own size.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comms import compat
from comms.codecs import Codec, Tiling, kernels_for, tiling_of
from comms.codecs.formats import TILE_COLUMNS, TILE_ROWS
from comms.codecs.tiling import Matrix
from comms.watch.readback import Readback

_TILES = 4  # that are encoded, of each tensor
_VALUES = 1024  # of those, that are followed
_MOST_NAMES = 8192
_FEWEST_SAMPLES = 4  # With fewer, a value's RMS is too often near zero by chance.


def is_due(call: int) -> bool:
    """Often at first, so that a short job has figures too."""
    return call < 8 or call % 256 == 0 or call & (call - 1) == 0


class _Totals:
    """One tensor's samples so far."""

    def __init__(self, shape: torch.Size) -> None:
        self.samples, self._squared_errors = 0, 0.0
        self._keeps_its_shape, self._shape = True, shape
        # For each value, the sums of: its square, its error's square, and their product.
        self._sums = torch.zeros(3, 0, dtype=torch.float64, device="cpu")

    def add(self, shape: torch.Size, values: Tensor, errors: Tensor) -> None:
        self._keeps_its_shape &= shape == self._shape  # A gradient does, an activation may not.
        sums = torch.stack([values * values, errors * errors, values * errors])
        square, error, _ = sums.sum(1).tolist()
        # Zeros say nothing, and a loss scaler expects an overflow now and then.
        if square > 0 and error <= 4 * square < torch.inf:
            self._sums = self._sums + sums if self.samples and self._keeps_its_shape else sums
            self._squared_errors += error / square
            self.samples += 1

    def to_json(self) -> dict[str, Any]:
        record = {"error": (self._squared_errors / self.samples) ** 0.5, "samples": self.samples}
        if self._keeps_its_shape and self.samples >= _FEWEST_SAMPLES:
            sums = self._sums
            sums = sums[:, sums[0] > 0]
            squared_error, bias = (sums[1:] / sums[0]).mean(1).tolist()
            record |= {"adam_error": squared_error**0.5, "bias": bias}
        return record


class _Sample(NamedTuple):
    names: Sequence[str]
    shapes: list[torch.Size]
    codec: Codec
    lengths: list[int]  # of each tensor's followed values
    values: Readback  # all exact ones, and then all lossy ones


class CodecErrors:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], _Totals] = {}  # by name and codec
        self._unread: deque[_Sample] = deque(maxlen=256)
        self._bands: dict[tuple[str, Matrix], Readback] = {}  # that are sampled

    @torch.no_grad()
    def sample(self, inputs: Sequence[Tensor], names: Sequence[str], codec: Codec) -> None:
        if compat.is_recording(inputs[0].device.type):
            return
        sizes = [each.shape for each in inputs]
        matrices = tiling_of(codec, sizes).matrices
        exact = [self._some_tiles(*each) for each in zip(names, inputs, matrices, strict=True)]
        tiling = Tiling(codec, (Matrix(each.numel(), max(each.shape[1], 1)) for each in exact))
        kernels, shapes = kernels_for(codec, exact[0]), [each.shape for each in exact]
        lossy = kernels.decode(tiling, [kernels.encode(tiling, exact)], shapes, exact[0].dtype)
        # An odd stride reaches all columns.
        followed = [each.view(-1)[:: -(-each.numel() // _VALUES) | 1] for each in exact + lossy]
        lengths = [len(each) for each in followed[: len(exact)]]
        self._unread.append(_Sample(names, sizes, codec, lengths, Readback(torch.cat(followed))))
        while self._unread and (both := self._unread[0].values.tensor()) is not None:
            self._add(self._unread.popleft(), both)

    def _some_tiles(self, name: str, tensor: Tensor, matrix: Matrix) -> Tensor:
        """Tiles from along the diagonal, as a matrix that the codec cuts in just these tiles."""
        width = min(matrix.width, matrix.length)
        height = matrix.length // max(width, 1)
        rows, columns = min(height, TILE_ROWS), min(width, TILE_COLUMNS)
        down, across = max(height // TILE_ROWS, 1), max(width // TILE_COLUMNS, 1)
        bands = tensor.view(-1)[: down * rows * width].view(down, rows, width)
        count = min(down * across, _TILES)
        chosen = self._choose_bands((name, matrix), bands.narrow(2, 0, columns), count)
        starts = (across * (2 * index + 1) // (2 * count) * columns for index in range(count))
        tiles = [
            bands.narrow(2, start, columns)[band].reshape(rows, columns)
            for start, band in zip(starts, chosen, strict=True)
        ]
        return torch.cat(tiles, dim=0 if rows == TILE_ROWS else 1)

    def _choose_bands(self, key: tuple[str, Matrix], bands: Tensor, count: int) -> Sequence[Any]:
        """The first choice is kept on the host, as a later sample may be on another stream."""
        if key in self._bands and (first := self._bands[key].tensor()) is not None:
            return first.tolist()
        chosen = _bands_in_use(bands, count)
        if len(self._bands) >= 2 * _MOST_NAMES:  # Sizes that vary would fill it.
            self._bands.clear()
        self._bands.setdefault(key, Readback(chosen))
        return chosen.split(1)

    def _add(self, sample: _Sample, both: Tensor) -> None:
        exact, lossy = both.double().view(2, sum(sample.lengths))
        pieces = (each.split(sample.lengths) for each in (exact, lossy - exact))
        for name, shape, values, errors in zip(sample.names, sample.shapes, *pieces, strict=True):
            key = (name, sample.codec.name)
            if key in self._totals or len(self._totals) < _MOST_NAMES:
                self._totals.setdefault(key, _Totals(shape)).add(shape, values, errors)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "codec": codec, **totals.to_json()}
            for (name, codec), totals in list(self._totals.items())
            if totals.samples
        ]


def _bands_in_use(bands: Tensor, count: int) -> Tensor:
    """Indices spread evenly over the rows that are not zero, of which an embedding has few."""
    used = bands.any(2).sum(1).cumsum(0)
    shares = (torch.arange(count, device=used.device) + 0.5) / count
    return torch.searchsorted(used.float(), shares * used[-1])
