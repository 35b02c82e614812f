"""The transformer that the demo trains and the benchmark times."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD = 64


class Block(nn.Module):
    """Pre-norm. With `shards`, it is one tensor-parallel share; `combine` sums the shares."""

    def __init__(
        self, width: int, shards: int = 1, combine: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.combine = combine
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width // shards)
        self.out = nn.Linear(width // shards, width)
        self.up = nn.Linear(width, 4 * width // shards)
        self.down = nn.Linear(4 * width // shards, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self._whole(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self._whole(self.down(F.gelu(self.up(self.norm2(x)))))

    def _whole(self, share: Tensor) -> Tensor:
        return self.combine(share) if self.combine else share


class ByteModel(nn.Module):
    """Predicts the next byte of a text, and returns its loss."""

    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.position = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.embedding(tokens) + self.position)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
