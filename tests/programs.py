"""Seeded random programs of collectives, views and mutation.

All ranks issue the same collectives. They differ in local work, graph breaks and unused results.
"""

import functools
import json
import random
from collections import Counter

import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import comms
import disthooks
from comms.agreement import monitor, waits
from comms.job import state
from disthooks import pipeline
from disthooks.compat import tracing, unhooked
from disthooks.driver import entry
from disthooks.driver.runner import Runner, Settings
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
    """All ranks, all ranks again, and one of two: the last rank, or all the others."""
    size, rank = dist.get_world_size(), dist.get_rank()
    count = max(size - 1, 2)
    again, most, last = (
        dist.new_group(),
        dist.new_group([*range(count)]),
        dist.new_group([size - 1]),
    )
    return ["0", again.group_name, (most if rank < count else last).group_name]


def generate(seed, groups):
    """Returns this rank's pieces of a program, and its inputs. Every result is a whole number."""
    chance, size, rank = random.Random(seed), dist.get_world_size(), dist.get_rank()
    torch.manual_seed(seed * 7 + rank)
    dtypes = [chance.choice(DTYPES)] * 2 + [chance.choice(DTYPES)]
    side = 6 if 6 % size == 0 else 2 * size  # The ranks must divide it.
    inputs = [torch.randint(-3, 4, (side, side)).to(dtype) for dtype in dtypes]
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

    own = random.Random(seed * 7 + rank)
    if chance.random() < 0.3:
        keep = [kept if own.random() < 0.7 else not kept for kept in keep]
    used = {step[1] % (3 + count) for count, step in enumerate(_without_mutations(steps))}
    unused = {index for index in range(20) if own.random() < 0.15} if seed % 4 == 0 else ()
    places = sorted(chance.sample(range(1, len(steps)), chance.choice([0, 0, 1, 2])))
    breaks = [place for place in places if own.random() < 0.6]

    def piece(start, stop, *values):
        values = list(values)
        for number, (action, first, second, group, op) in list(enumerate(steps))[start:stop]:
            x = values[first % len(values)]
            alike = [v for v in values if v.dtype == x.dtype]
            y = alike[second % len(alike)]
            everyone = groups[second % 2]
            if action == "all_reduce":
                values.append(all_reduce(x.contiguous(), op, group))
            elif action == "sum of two":
                left, right = (all_reduce(v.contiguous(), "sum", group) for v in (x, y))
                values.append((left.T if first % 3 == 0 else left) + right)
            elif action == "all_gather":
                values.append(all_gather(x.contiguous(), size, everyone)[3 : 3 + side])
            elif action == "reduce_scatter":
                parts = [reduce_scatter(v.contiguous(), size, op, everyone) for v in (x, y)]
                values.append((parts[0] + parts[1]).repeat(size, 1))
            elif action == "all_to_all":
                values.append(all_to_all(x.contiguous(), *[[side // size] * size] * 2, everyone))
            elif action == "add":
                values.append(x + y)
            elif action == "transpose":
                values.append(x.T)
            elif action == "reshape":
                values.append(x.reshape(4, -1).reshape(side, side))
            elif action == "slice":
                values.append(torch.cat([x, y], 1)[:, ::2])
            elif action == "mutate":
                values[first % 3].add_(1)
            else:  # Its amount differs from rank to rank.
                for _ in range(rank + 1):
                    x = x.flip(0) * -1
                values.append(x)
            if number + 1 in places:  # On all ranks, so that a break cuts no views apart.
                values = [v.clone(memory_format=torch.contiguous_format) for v in values]
        if stop < len(steps):
            return values
        wanted = (
            i for i in range(3, len(values)) if i not in unused and (i not in used or keep[i])
        )
        return [values[index].clone() for index in wanted]

    bounds = zip([0, *breaks], [*breaks, len(steps)], strict=True)
    return [functools.partial(piece, start, stop) for start, stop in bounds], inputs


def _without_mutations(steps):
    return [step for step in steps if step[0] != "mutate"]


def run(pieces, values):
    for piece in pieces:
        values = piece(*values)
    return values


class Tally(disthooks.Instrument):
    def __init__(self):
        self.counts = Counter()

    def after(self, graph, info):
        self.counts.update(info.counts)


def through_passes(piece, passes, tally):
    """The rewritten graph, to run node by node. A hundred times quicker than Inductor."""
    wrapped = []

    def call(*inputs):
        if not wrapped:
            traced = torch.func.functionalize(lambda *values: piece(*values))
            module = make_fx(traced, tracing_mode="fake")(*inputs)
            module.graph.set_codegen(torch.fx.graph.CodeGen())
            module.graph.eliminate_dead_code()
            steps = tuple(pipeline.in_order(pipeline.parse(passes)))
            runner = Runner(Settings(steps, (tally,)), module.graph, "inference")
            runner.stage("pre")
            runner.stage("post")
            runner.finish()
            module.recompile()
            description = json.dumps(module.graph.output_node().meta[tracing.ENTRY])
            wrapped.append(entry.wrap(lambda arguments: module(*arguments), description))
        return wrapped[0](list(inputs))

    return call


def check(seeds, inductor, passes="default"):
    """Returns what the passes counted, and how many graphs fell back."""
    monitor.TICK, waits._WORTH_REPORTING = 0.1, 0.05  # Some fall back only after a diagnosis.
    groups, tally, compile_graph = make_groups(), Tally(), unhooked.compile_graph

    def counted(module):
        tally.counts["fell back"] += 1
        return compile_graph(module) if inductor else module

    unhooked.compile_graph = counted
    for seed in seeds:
        pieces, inputs = generate(seed, groups)
        if inductor:
            torch._dynamo.reset()
            hooks = disthooks.HookRegistry(passes, instruments=[tally])
            rewritten = [hooks.compile(piece, fullgraph=True, dynamic=False) for piece in pieces]
        else:
            rewritten = [through_passes(piece, passes, tally) for piece in pieces]
        try:
            for _ in range(2):  # The second run is one that nothing checks beforehand.
                mine, theirs = ([x.clone() for x in inputs] for _ in range(2))
                expected = [run(pieces, theirs), theirs]
                torch.testing.assert_close([run(rewritten, mine), mine], expected, rtol=0, atol=0)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return tally.counts


def swap(seeds):
    """Two programs pass their first runs. Then one rank runs the second, and all others the first.

    Returns the errors' types. A rank that gets results must have got those of its own program.
    """
    monitor.TICK, waits._WORTH_REPORTING = 0.1, 0.05
    groups, errors = make_groups(), []
    unhooked.compile_graph = lambda module: module
    for seed in seeds:
        both = []
        for pieces, inputs in (generate(seed, groups), generate(seed + 1000, groups)):
            rewritten = [through_passes(piece, "default", Tally()) for piece in pieces]
            expected = run(pieces, [x.clone() for x in inputs])
            for _ in range(2):
                run(rewritten, [x.clone() for x in inputs])
            both.append((rewritten, inputs, expected))
        rewritten, inputs, expected = both[dist.get_rank() == seed % dist.get_world_size()]
        dist.barrier()
        try:
            results = run(rewritten, inputs)
            torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=f"seed {seed}")
            comms.all_reduce(torch.ones(1))  # This meets the ranks that are still at it.
        except (comms.RankMismatchError, comms.PeerError) as error:
            errors.append(type(error))
        dist.barrier()
        state.close(None)
        dist.barrier()
    return errors


def assert_passes_fired(counts_by_rank):
    counts = sum(counts_by_rank, Counter())
    for what in ("merged", "duplicates", "buckets", "overlapped", "fell back"):
        assert counts[what], counts
    assert counts["fell back"] < counts["buckets"] + counts["merged"], counts
    return counts
