"""How the collectives of a DDP or FSDP2 model travel, which are in no graph for a pass to mark."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from comms.codecs import codec_named
from comms.dispatch.eager import Way


class Piece(NamedTuple):
    """One parameter's values in a flat buffer."""

    names: tuple[str, ...]  # A tied parameter has several.
    shape: tuple[int, ...]  # in the order of memory, and of one rank's shard under FSDP2

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Encoding(NamedTuple):
    codec: str
    min_bytes: int = 0  # A collective with less stays exact.
    excludes: Callable[[str], object] | None = None  # takes a parameter's name

    def takes(self, piece: Piece, dtype: torch.dtype) -> bool:
        excluded = self.excludes and any(map(self.excludes, piece.names))
        return not excluded and codec_named(self.codec).shrinks(dtype)


class Share(NamedTuple):
    """The pieces of a buffer that travel as one collective."""

    codec: str | None
    places: tuple[int, ...]
    names: tuple[str, ...]

    def of(self, pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [pieces[place] for place in self.places]


@dataclass(frozen=True)
class Routing:
    same_host: bool = True
    checked: bool = True
    gradients: tuple[Encoding, ...] = ()  # A piece gets the first that takes it.
    weights: tuple[Encoding, ...] = ()
    model: Callable[[], str] | None = None  # gives a label that tells the model from others like it

    def way(self, kind: str, source: str) -> Way:
        route = "same_host" if self.same_host else "backend"
        return Way(kind, route, self.checked, source, (self.model(),) if self.model else ())


def divide(
    pieces: Sequence[Piece],
    dtype: torch.dtype,
    encodings: Sequence[Encoding],
    copies: int = 1,
    most_bytes: float = math.inf,
) -> list[Share]:
    """The collective's input has `copies` of each piece. An exact share comes last.

    An encoded share ends with the piece that takes it to `most_bytes`.
    """
    left = list(range(len(pieces)))
    divided: list[tuple[str | None, list[int]]] = []
    for encoding in encodings:
        taken = [place for place in left if encoding.takes(pieces[place], dtype)]
        nbytes = sum(pieces[place].numel for place in taken) * copies * dtype.itemsize
        if nbytes and nbytes >= encoding.min_bytes:
            filled = math.inf
            for place in taken:
                if filled >= most_bytes:
                    divided.append((encoding.codec, []))
                    filled = 0
                divided[-1][1].append(place)
                filled += pieces[place].numel * copies * dtype.itemsize
            left = sorted({*left} - {*taken})
    return [
        Share(codec, tuple(places), tuple(name for at in places for name in pieces[at].names[:1]))
        for codec, places in (*divided, (None, left))
        if places
    ]
