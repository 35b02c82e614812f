"""Peak memory, leaks, and a soak of the same-host path: `python -m tests.measure.endurance`."""

import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import disthooks
from disthooks.testing import run_ranks
from tests.helpers import ROOT, megabytes
from tests.ranks.test_transports import extra_peak_memory, run


def training_memory(style, width, steps):
    """Peak and final resident memory, over what the compiled model alone takes."""
    sys.path.insert(0, str(ROOT / "launch"))
    from models import Block

    model, x = nn.Sequential(*(Block(width) for _ in range(4))), torch.randn(2, 64, width)
    if style == "DDP":
        compiled = torch.compile(
            nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        )
    else:
        compiled = disthooks.HookRegistry(style).compile(disthooks.data_parallel(model))
    resident = []
    for step in range(1, steps + 1):
        model.zero_grad()
        compiled(x).square().mean().backward()
        if step == 2:
            Path("/proc/self/clear_refs").write_text("5")  # Forget the compiler's peak.
        if step % (steps // 5) == 0:
            resident.append(megabytes("VmRSS"))
    return megabytes("VmHWM"), resident


def soak(count):
    """Each value names its collective, its sender and its place, so a stale one would show."""
    rank, size, chance = dist.get_rank(), dist.get_world_size(), random.Random(0)
    ramp, senders = torch.arange(6 << 16, dtype=torch.float64), torch.arange(size)[:, None] / 4
    for number in range(count):
        kind = chance.choice(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
        each = int(2 ** chance.uniform(0, 16 if number % 50 == 0 else 9))
        everyone = ramp[: each * size] + (number << 20) + senders
        mine = slice(rank * each, (rank + 1) * each)
        expected = {
            "all_reduce": lambda x=everyone: x.sum(0),
            "all_gather": everyone.flatten,
            "reduce_scatter": lambda x=everyone, mine=mine: x[:, mine].sum(0),
            "all_to_all": everyone[:, mine].flatten,
        }[kind]()
        op, splits = "sum" * ("reduce" in kind), [each] * 2 * size * (kind == "all_to_all")
        (result,) = run(kind, [everyone[rank]], op, splits, route="same_host")
        assert torch.equal(result, expected), f"collective {number}, {kind} of {each}"


def main():
    for style in ("DDP", "default", "default,-same_host"):
        run_ranks(training_memory, 2, style, 384, 5)  # A cold compile leaves a larger heap behind.
        print(
            f"{style}: peak {run_ranks(training_memory, 2, style, 384, 20)[0][0]} MiB", flush=True
        )
    for size in (2, 3):
        extra = max(run_ranks(extra_peak_memory, size, "0"))
        print(f"an int8 all-reduce on {size} ranks: {extra:.2f} times the tensor", flush=True)
    resident = run_ranks(training_memory, 2, "default", 64, 10_000, timeout=3000)[0][1]
    print(f"resident every 2,000 of 10,000 steps: {resident} MiB", flush=True)
    for size, count in ((2, 1_000_000), (3, 100_000)):
        run_ranks(soak, size, count, timeout=3000)
        print(f"{count:,} collectives on {size} ranks: no wrong value", flush=True)


if __name__ == "__main__":
    main()
