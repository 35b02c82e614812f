"""Seeded random programs of collectives, matmuls and norms, with work that is not row-wise between.

In odd seeds, the ranks' local work differs. Values are float64, so that a wrong row stands out.
"""

import random

import torch
import torch.distributed as dist

from comms.agreement import monitor, waits
from disthooks.compat import unhooked
from tests.helpers import all_gather, all_reduce, all_to_all, reduce_scatter
from tests.programs import Tally, through_passes

WIDTH = 6
ACTIONS = (
    ["matmul"] * 4
    + ["all_reduce"] * 3
    + ["block", "block", "norm", "add", "gather", "exchange"] * 2
)
ACTIONS += ["gather along 1", "mix", "columns", "position", "token sum", "mutate", "local"]


def norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1)


def generate(seed, has_norms):
    """With norms, only tensors that all ranks share are added to others."""
    chance, size, rank = random.Random(seed), dist.get_world_size(), dist.get_rank()
    shape = (chance.choice([1, 2, 3]), chance.choice([2, 3, 5, 7]), WIDTH)
    torch.manual_seed(seed)
    inputs = [torch.randn(shape, dtype=torch.float64) for _ in range(2)]
    inputs.append((torch.randn(WIDTH, WIDTH, dtype=torch.float64) / 3).roll(rank, 0))
    steps = [(chance.choice(ACTIONS), chance.randrange(3), chance.randrange(99)) for _ in range(12)]
    rows = shape[0] * shape[1]
    shifts = [
        [rows // size + (to == by) * (rows % size) for to in range(size)] for by in range(size)
    ]
    sent, received = shifts[rank], [each[rank] for each in shifts]

    def program(first, second, weight):
        values = [(first, True), (second, True)]  # with whether all ranks share them
        for number, (action, back, other) in enumerate(steps):
            x, shared = values[-1 - back % len(values)]
            y, also_shared = values[other % len(values)]
            if action == "matmul":
                x, shared = torch.nn.functional.linear(x, weight, weight[0]).tanh(), False
            elif action == "all_reduce":
                x, shared = all_reduce(x.contiguous()), True
            elif action == "block" and (shared or not has_norms):
                x = norm(x + all_reduce(norm(x) @ weight))
            elif action == "norm":
                x = norm(x)
            elif action == "add" and (shared == also_shared or not has_norms):
                x, shared = x + y, shared and also_shared
            elif action == "gather":
                x, shared = reduce_scatter(all_gather(x.contiguous(), size) @ weight, size), False
            elif action == "gather along 1":
                whole = torch.cat(all_gather(x.contiguous(), size).chunk(size), 1) @ weight
                x, shared = reduce_scatter(torch.cat(whole.chunk(size, 1)), size), False
            elif action == "exchange":
                there = all_to_all(x.reshape(rows, WIDTH).contiguous(), received, sent) @ weight
                x, shared = all_to_all(there.sin(), sent, received).view(shape), False
            elif action == "mix":
                x = x.cumsum(1)
            elif action == "columns":
                x = torch.cat([-x[..., 2:], x[..., :2]], -1).view(*shape[:2], 2, 3).mT.flatten(2)
            elif action == "position":
                x = x * second[0] + second[:, :1]
            elif action == "token sum":
                x = x + x.sum((0, 1))
            elif action == "mutate":
                first.add_(1)
            elif action == "local" and seed % 2 and (number + rank) % 2:
                x = x.flip(1).flip(1).contiguous()
            values.append((x, shared))
        return [x.clone() for index, (x, _) in enumerate(values) if index in (13, 2 + seed % 24)]

    return program, inputs


def check(seeds, passes):
    """Returns what the passes counted."""
    monitor.TICK, waits._WORTH_REPORTING = 0.1, 0.05
    tally, unhooked.compile_graph = Tally(), lambda module: module
    for seed in seeds:
        program, inputs = generate(seed, "sequence_parallel" in passes)
        mine, theirs = ([x.clone() for x in inputs] for _ in range(2))
        try:
            found = through_passes(program, passes, tally)(*mine)
            torch.testing.assert_close([found, mine], [program(*theirs), theirs])
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return tally.counts
