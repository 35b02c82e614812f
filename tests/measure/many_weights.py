"""How an uncompiled sharded model scales: `python -m tests.measure.many_weights`."""

import statistics
import time

import torch
from torch import nn

import disthooks
from disthooks.testing import run_ranks

COUNTS, REPEATS = (200, 800, 3000), 3


def processor_seconds(count, reshards):
    """Of all this rank's threads: to shard the model, for the first step, and for the third."""
    disthooks.data_parallel(nn.Linear(8, 8), shard=True)(torch.ones(8))  # It sets up the links.
    model, times = (
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2))),
        [time.process_time()],
    )
    disthooks.data_parallel(model, shard=True, reshard_after_forward=reshards)
    times.append(time.process_time())
    for _ in range(3):
        model(torch.ones(8)).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad, alpha=1e-3)
        times.append(time.process_time())
    return times[1] - times[0], times[2] - times[1], times[4] - times[3]


if __name__ == "__main__":
    print("Processor time for each parameter, in ms: to shard; first step; third step")
    for reshards in (True, False):
        for count in COUNTS:
            runs = [run_ranks(processor_seconds, 2, count, reshards)[0] for _ in range(REPEATS)]
            each = (
                f"{1e3 * statistics.median(part) / count:.2f}" for part in zip(*runs, strict=True)
            )
            print(
                f"reshard_after_forward={reshards}, {count:5} parameters: {'; '.join(each)}",
                flush=True,
            )
