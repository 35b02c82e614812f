"""The time that the passes take: `python -m tests.measure.compile_time`."""

import gc
import os
import statistics
import sys
import tempfile
import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import disthooks
from disthooks import pipeline
from disthooks.compat.tracing import fake_world
from disthooks.driver import snapshot
from disthooks.driver.runner import Runner, Settings
from tests.helpers import ROOT, all_reduce


def program(x, count):
    """Gradient-like collectives that bucket, among dependent ones that merge."""
    results = []
    for _ in range(count // 4):
        results += [all_reduce(x * 2, "avg"), all_reduce(x * 3, "avg")]
        x = all_reduce(x.sin()) + all_reduce(x.cos())
    return x, results


def pipeline_seconds(count):
    module = make_fx(lambda x: program(x, count), tracing_mode="fake")(torch.ones(256, 256))
    gc.collect()  # the previous round's graph
    started = time.perf_counter()
    runner = Runner(Settings(tuple(pipeline.parse("default"))), module.graph, "inference")
    runner.stage("pre")
    runner.stage("post")
    runner.finish()
    return time.perf_counter() - started


def share_of_a_cold_compile():
    sys.path.insert(0, str(ROOT / "launch"))
    from models import ByteModel

    spent, original = [], snapshot.Snapshot.run

    def timed(*args):
        started = time.perf_counter()
        original(*args)
        spent.append(time.perf_counter() - started)

    snapshot.Snapshot.run = timed
    model = disthooks.HookRegistry().compile(disthooks.data_parallel(ByteModel(128, 4, 64)))
    started = time.perf_counter()
    model(torch.zeros(8, 64, dtype=torch.long)).backward()
    return sum(spent), time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as cache, fake_world(0, 2, {}):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        ours, total = share_of_a_cold_compile()
        print(f"the demo: {ours:.2f} s of a cold compile of {total:.1f} s ({ours / total:.1%})")
        rounds = [(pipeline_seconds(500), pipeline_seconds(5000)) for _ in range(3)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        print(f"500 collectives: {few:.2f} s; 5,000: {many:.2f} s ({many / few:.1f}x)")


if __name__ == "__main__":
    main()
