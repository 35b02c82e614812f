"""What the check costs, and how soon a death is named: `python -m tests.measure.agreement`."""

import os
import signal
import statistics
import time
import types

import torch
import torch.distributed as dist

import comms
import disthooks
from comms import compat
from disthooks.testing import ranks, run_ranks
from tests.helpers import all_reduce


def cost_per_call(count):
    def chain(x):
        for _ in range(count):
            x = all_reduce(x, "max")
        return x

    # Each has its own code object, or Dynamo would search one list of compiled code for both.
    twins = [
        types.FunctionType(chain.__code__.replace(), globals(), closure=chain.__closure__)
        for _ in range(2)
    ]
    steps = [disthooks.HookRegistry(check_ranks=bool(on)).compile(twins[on]) for on in range(2)]
    x, extra = torch.ones(4), []
    for _ in range(41):
        micros = []
        for step in steps:
            step(x)
            started = time.perf_counter()
            for _ in range(200):
                step(x)
            micros.append((time.perf_counter() - started) / 200 * 1e6)
        extra.append(micros[1] - micros[0])
    return statistics.quantiles(extra[1:], n=4)


def store_keys():
    step, x = disthooks.HookRegistry().compile(lambda x: all_reduce(x)), torch.ones(4)
    keys = []
    for steps in (1000, 99_000):
        for _ in range(steps):
            step(x)
        time.sleep(1.5)
        keys.append(compat.default_store().num_keys())
    return keys


def until_named(route):
    os.environ["DISTHOOKS_SAME_HOST"] = str(int(route != "Gloo"))
    os.environ["DISTHOOKS_HOST"] = str(dist.get_rank() % 2 if route == "two hosts" else 0)
    comms.all_reduce(torch.ones(4))
    time.sleep(1)
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    started = time.monotonic()
    try:
        comms.all_reduce(torch.ones(4))
    except comms.PeerError as error:
        assert error.ranks == [2]
        return time.monotonic() - started


def main():
    for count in (1, 16):
        low, median, high = run_ranks(cost_per_call, 2, count)[0]
        print(f"check, {count} collectives: {median:.1f} us a call ({low:.1f} to {high:.1f})")
    print("store keys after 1,000 and 100,000 steps:", run_ranks(store_keys, 2)[0])
    for route in ("shared memory", "Gloo", "two hosts"):
        runs = (ranks.launch(until_named, 3, [route], 60, 20) for _ in range(3))
        seconds = [outcome.result for outcomes in runs for outcome in outcomes[:2]]
        print(f"death named in {min(seconds):.1f} to {max(seconds):.1f} s, through {route}")


if __name__ == "__main__":
    main()
