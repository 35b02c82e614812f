"""A large job's load on the store: `python -m tests.measure.store_load [RANKS]`.

Every rank is a real monitor, with a thread and a connection of its own. A process holds many.
"""

import multiprocessing
import os
import resource
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from comms.agreement import status
from comms.agreement.ledger import Ledger
from comms.agreement.monitor import Monitor
from comms.agreement.plan import Entry, Plan
from comms.agreement.reporter import Reporter
from comms.agreement.stacks import Stacks
from comms.agreement.wait import Wait
from comms.agreement.waits import Waits
from comms.watch.hangs import Hangs

RANKS_A_HOST = 8
SETTLING, SECONDS = 5, 15


class Counting:
    """Counts requests. A `multi_get` is two, as it first asks whether the keys are there."""

    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        def call(*args):
            self.requests += 1 + (name == "multi_get")
            return getattr(self.store, name)(*args)

        return call


class Rank:
    """In two groups: that of all ranks, and that of its host."""

    def __init__(self, rank, size, store):
        first = rank - rank % RANKS_A_HOST
        os.environ["DISTHOOKS_HOST"] = str(first)
        self.reporter = Reporter(rank)
        for name in (f"{first}:{first + RANKS_A_HOST}:1/1", f"0:{size}:1/0"):
            self.ledger = self.reporter.ledgers[name] = Ledger(name)
        self.monitor = Monitor(store, self.reporter, size, on_rank_zero=False)
        self.monitor.store.root = self.counted = Counting(self.monitor.store.root)

    def watch_for_hangs(self):
        job = {"monitor": self.monitor, "reporter": self.reporter, "rank": self.reporter.rank}
        hangs = Hangs(types.SimpleNamespace(**job, verdict=None, has_attachment=lambda kind: False))
        hangs.finish()  # That ends only its second thread, which makes no request.

    def reach_a_new_collective(self):
        position = self.ledger.head[0]
        self.ledger.announce(Plan([Entry("all_reduce", "0")], "0"), ())
        self.ledger.cursor += 1
        self.monitor.nudge()
        self.reporter.waits.begin(Wait(self.ledger, "0", position, 600))

    def idle(self):
        """What `Job.idle` does, every 20 ms of a wait."""
        if self.ledger.verified == self.ledger.gate:
            self.reporter.waits.end()
        elif self.reporter.waits.own:
            self.monitor.hurry()


def serve(numbers, size, port, pipe):
    Waits._has_other_threads = lambda *_: False  # It would go through other ranks' threads.
    Stacks._frames = lambda _: []  # So would this.
    with ThreadPoolExecutor(64) as pool:  # Each looks up its own host name, which can be slow.
        stores = list(pool.map(lambda _: dist.TCPStore("127.0.0.1", port), numbers))
    ranks = [Rank(number, size, store) for number, store in zip(numbers, stores, strict=True)]
    for rank in ranks:
        rank.monitor.start(lambda: True)
        rank.watch_for_hangs()
    answers = {
        "requests": lambda: sum(rank.counted.requests for rank in ranks),
        "reach": lambda: [rank.reach_a_new_collective() for rank in ranks],
        "voted": lambda: all(rank.ledger.verified == rank.ledger.gate for rank in ranks),
        "named": lambda: all(
            r.monitor.verdict and r.monitor.verdict.ranks == [size - 1] for r in ranks
        ),
    }
    while True:
        if pipe.poll(0.02):
            pipe.send(answers[pipe.recv()]())
        for rank in ranks:
            rank.idle()


def ask(pipes, question):
    for pipe in pipes:
        pipe.send(question)
    return [pipe.recv() for pipe in pipes]


def requests_a_second(pipes):
    time.sleep(SETTLING)  # for the votes that went before
    before, started = sum(ask(pipes, "requests")), time.monotonic()
    time.sleep(SECONDS)
    return (sum(ask(pipes, "requests")) - before) / (time.monotonic() - started)


def seconds_until(pipes, question):
    started = time.monotonic()
    while not all(ask(pipes, question)):
        assert time.monotonic() - started < 60, question
        time.sleep(0.1)
    return time.monotonic() - started


def main(size=1024):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    # The last rank has a process to itself, which is late and then killed.
    for numbers in (
        *(range(size - 1)[size * n // 4 : size * (n + 1) // 4] for n in range(4)),
        [size - 1],
    ):
        ours, theirs = context.Pipe()
        processes.append(
            context.Process(target=serve, args=(numbers, size, server.port, theirs), daemon=True)
        )
        processes[-1].start()
        pipes.append(ours)
    ask(pipes, "requests")  # All have connected once they answer.
    ask(pipes, "reach")
    seconds_until(pipes, "voted")
    print(f"{size} ranks, idle: {requests_a_second(pipes):.0f} requests a second")
    ask(pipes, "reach")
    print(f"a vote of all: {seconds_until(pipes, 'voted'):.1f} s")
    ask(pipes[:-1], "reach")
    print(f"while one is late: {requests_a_second(pipes):.0f} requests a second")
    time.sleep(status.LONG_WAIT - 2 * SETTLING - SECONDS - 2)
    print(f"around the message of a hang: {requests_a_second(pipes):.0f} requests a second")
    processes[-1].kill()
    print(f"its death is named on all ranks in {seconds_until(pipes[:-1], 'named'):.1f} s")
    for process in processes:  # ahead of the store
        process.kill()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
