"""How a weight is cut among the ranks."""

import functools
import json
from typing import NamedTuple
from urllib.parse import unquote

import torch
from torch import Tensor


class Layout(NamedTuple):
    """How a weight is cut along its first dimension, as by `torch.chunk`. It travels as JSON.

    Every rank holds the whole of a weight that has no dimension.
    """

    group: str
    size: int  # ranks in the group
    shape: list[int]  # of the whole weight
    shard_shape: list[int]  # on this rank
    name: str = ""
    aliases: tuple[str, ...] = ()  # every full name that it may stand for
    is_kept: bool = False  # whole between steps, under `reshard_after_forward=False`

    @property
    def rows(self) -> int:
        """The rows that each rank sends. The last ranks pad their shards to this length."""
        return -(-self.shape[0] // self.size)

    def require_shard(self, shard: Tensor) -> None:
        if list(shard.shape) != self.shard_shape:
            raise RuntimeError(
                f"{self.name or 'a weight'} has been replaced since data_parallel sharded it: this "
                f"rank should hold {self.shard_shape} of it, but holds {list(shard.shape)}"
            )

    def __str__(self) -> str:
        return json.dumps(self)


@functools.lru_cache(maxsize=16384)
def parse_layout(text: str) -> Layout:
    """Takes the JSON, or its percent-encoded form, which generated C++ can hold."""
    layout = Layout(*json.loads(unquote(text) if text.startswith("%") else text))
    return layout._replace(aliases=tuple(layout.aliases))


def padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
