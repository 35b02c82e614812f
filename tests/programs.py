"""Seeded random programs of collectives, views, mutation and local work."""

import random

import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import disthooks
from disthooks import pipeline
from disthooks.runner import Run, Settings
from tests.helpers import all_gather, all_reduce, all_to_all, reduce_scatter

DTYPES = (torch.float32, torch.float32, torch.float64, torch.int64)
ACTIONS = ["all_reduce"] * 5 + ["add"] * 3 + ["sum of two"] * 2
ACTIONS += [
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "transpose",
    "reshape",
    "slice",
    "mutate",
    "local",
]


def make_groups():
    """All ranks, all ranks again, and the first two, which leaves a third on its own."""
    size, rank = dist.get_world_size(), dist.get_rank()
    again, pair, last = dist.new_group(), dist.new_group([0, 1]), dist.new_group([size - 1])
    return ["0", again.group_name, (pair if rank < 2 else last).group_name]


def generate(seed, groups):
    """Returns a function and its inputs. Values are whole numbers, so every result is exact."""
    chance, size, rank = random.Random(seed), dist.get_world_size(), dist.get_rank()
    torch.manual_seed(seed * 7 + rank)
    dtypes = [chance.choice(DTYPES)] * 2 + [chance.choice(DTYPES)]
    inputs = [torch.randint(-3, 4, (6, 6)).to(dtype) for dtype in dtypes]
    steps = [
        (
            chance.choice(ACTIONS),
            chance.randrange(99),
            chance.randrange(99),
            chance.choice(groups),
            chance.choice(["sum", "sum", "sum", "max"]),
        )
        for _ in range(chance.randint(4, 14))
    ]
    keep = [chance.random() < 0.4 for _ in range(20)]

    def program(a, b, c):
        values, used = [a, b, c], []
        for action, first, second, group, op in steps:
            x = values[first % len(values)]
            alike = [v for v in values if v.dtype == x.dtype]
            y = alike[second % len(alike)]
            everyone = groups[second % 2]
            used.append(first % len(values))
            if action == "all_reduce":
                values.append(all_reduce(x.contiguous(), op, group))
            elif action == "sum of two":
                left, right = (all_reduce(v.contiguous(), "sum", group) for v in (x, y))
                values.append((left.T if first % 3 == 0 else left) + right)
            elif action == "all_gather":
                values.append(all_gather(x.contiguous(), size, everyone)[3:9])
            elif action == "reduce_scatter":
                parts = [reduce_scatter(v.contiguous(), size, op, everyone) for v in (x, y)]
                values.append((parts[0] + parts[1]).repeat(size, 1))
            elif action == "all_to_all":
                values.append(
                    all_to_all(x.contiguous(), [6 // size] * size, [6 // size] * size, everyone)
                )
            elif action == "add":
                values.append(x + y)
            elif action == "transpose":
                values.append(x.T)
            elif action == "reshape":
                values.append(x.reshape(4, 9).reshape(6, 6))
            elif action == "slice":
                values.append(torch.cat([x, y], 1)[:, ::2])
            elif action == "mutate":
                values[first % 3].add_(1)
            else:  # Its amount differs from rank to rank.
                for _ in range(rank + 1):
                    x = x.flip(0) * -1
                values.append(x)
        return [v.clone() for i, v in enumerate(values) if i >= 3 and (i not in used or keep[i])]

    return program, inputs


def through_passes(program, inputs, passes):
    """The rewritten graph, to run node by node. A hundred times quicker than Inductor."""
    module = make_fx(torch.func.functionalize(program), tracing_mode="fake")(*inputs)
    module.graph.eliminate_dead_code()
    run = Run(Settings(tuple(pipeline.in_order(pipeline.parse(passes)))), module.graph, "inference")
    run.stage("pre")
    run.stage("post")
    run.seal()
    module.recompile()
    return module


def check(seeds, inductor, passes="default"):
    groups = make_groups()
    for seed in seeds:
        program, inputs = generate(seed, groups)
        mine, theirs = ([x.clone() for x in inputs] for _ in range(2))
        try:
            expected = program(*theirs)
            torch._dynamo.reset() if inductor else None
            hooks = disthooks.HookRegistry(passes)
            rewritten = (
                hooks.compile(program, fullgraph=True)
                if inductor
                else through_passes(program, inputs, passes)
            )
            torch.testing.assert_close([rewritten(*mine), mine], [expected, theirs], rtol=0, atol=0)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
