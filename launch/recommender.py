"""A DLRM-style recommender, checked against one process.

Each rank holds whole embedding tables. It receives every rank's ids for them, in a jagged
all-to-all, and sends back the pooled vectors, as int8. The dense layers are data parallel.

    torchrun --nproc-per-node 2 launch/recommender.py
"""

import copy
from typing import NamedTuple

import fbgemm_gpu  # noqa: F401
import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn

import comms
import disthooks

ROWS, DENSE, LONGEST = 1000, 16, 4


class Batch(NamedTuple):
    dense: Tensor  # [batch, DENSE]
    lengths: Tensor  # [tables, batch]: how many ids each example has for each table
    ids: Tensor  # all of those ids, one table after another
    clicked: Tensor  # [batch]


def random_batch(tables: int, size: int, device: torch.device) -> Batch:
    lengths = torch.randint(LONGEST + 1, (tables, size))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    parts = (torch.randn(size, DENSE), lengths, ids, torch.rand(size).round())
    return Batch(*(part.to(device) for part in parts))


def pool(tables: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
    """Sums each example's vectors: from [tables, ROWS, width] to [tables, examples, width]."""
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.flatten())
    padded = torch.ops.fbgemm.jagged_to_padded_dense(ids[:, None], [offsets], [LONGEST], -1)
    padded = padded.view(*lengths.shape, LONGEST)
    first_rows = ROWS * torch.arange(len(tables), device=ids.device)[:, None, None]
    vectors = F.embedding(padded.clamp_min(0) + first_rows, tables.flatten(0, 1))
    return (vectors * (padded >= 0)[..., None]).sum(2)


class Dense(nn.Module):
    def __init__(self, tables: int, width: int) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(DENSE, 256), nn.ReLU(), nn.Linear(256, width))
        self.top = nn.Sequential(nn.Linear((tables + 1) ** 2, 256), nn.GELU(), nn.Linear(256, 1))

    def forward(self, batch: Batch, pooled: Tensor) -> Tensor:
        features = torch.cat([self.bottom(batch.dense)[None], pooled]).transpose(0, 1)
        logits = self.top((features @ features.mT).flatten(1))
        return F.binary_cross_entropy_with_logits(logits[:, 0], batch.clicked)


class Recommender(nn.Module):
    def __init__(self, tables: Tensor, dense: nn.Module, world: comms.World) -> None:
        super().__init__()
        self.tables, self.dense = nn.Parameter(tables), dense
        self.group = world.group("dp").group_name

    def exchange(
        self, rows: Tensor, received: list[int] | None = None, sent: list[int] | None = None
    ) -> Tensor:
        return collectives.all_to_all_single_autograd(rows, received, sent, self.group)

    def forward(self, batch: Batch) -> Tensor:
        mine, size = len(self.tables), len(batch.dense)
        ranks = len(batch.lengths) // mine
        lengths = self.exchange(batch.lengths)
        sent, received = (each.view(ranks, -1).sum(1).tolist() for each in (batch.lengths, lengths))
        ids = self.exchange(batch.ids, received, sent)
        # They arrive rank by rank; pooling wants them table by table.
        order = torch.arange(ranks * mine, device=ids.device).view(ranks, mine).T.flatten().int()
        lengths, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data(
            order, lengths, ids, None, ids.numel()
        )
        pooled = pool(self.tables, lengths.view(mine, ranks * size), ids)
        outgoing = pooled.view(mine, ranks, size, -1).transpose(0, 1).flatten(0, 1)
        return self.dense(batch, self.exchange(outgoing))


def main(steps: int = 10, each: int = 4, width: int = 64, size: int = 128) -> None:
    world = comms.init_comms()
    torch.manual_seed(0)
    tables = (
        0.1 * torch.randn(each * world.size, ROWS, width, device=world.device)
    ).requires_grad_()
    dense = Dense(len(tables), width).to(world.device)
    own = slice(each * world.rank, each * (world.rank + 1))
    model = Recommender(
        tables[own].detach().clone(), disthooks.data_parallel(copy.deepcopy(dense)), world
    )
    compiled = disthooks.HookRegistry("default,compress:codec=int8").compile(model)

    worst = 0.0
    for _ in range(steps):
        batches = [random_batch(len(tables), size, world.device) for _ in range(world.size)]
        model.zero_grad()
        dense.zero_grad()
        tables.grad = None
        torch._dynamo.mark_dynamic(batches[world.rank].ids, 0)
        loss = compiled(batches[world.rank])
        loss.backward()
        losses = torch.stack(
            [dense(batch, pool(tables, batch.lengths, batch.ids)) for batch in batches]
        )
        losses.mean().backward()

        assert tables.grad is not None
        pairs = [(loss, losses[world.rank]), (model.tables.grad, tables.grad[own] * world.size)]
        flat = (
            torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None])
            for m in (model.dense, dense)
        )
        for ours, theirs in [*pairs, tuple(flat)]:
            worst = max(worst, float(((ours - theirs).norm() / theirs.norm()).detach()))
    assert worst < 0.03, f"the sharded model is {worst:.1%} off"
    if world.rank == 0:
        print(f"{steps} batches on {world.size} ranks: within {worst:.2%} of one process")


if __name__ == "__main__":
    main()
