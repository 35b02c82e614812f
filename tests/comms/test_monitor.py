"""The monitor, on a store that fails and in a large job."""

import math
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from comms.agreement import monitor as monitor_module
from comms.agreement import status, waits
from comms.agreement import store as job_store
from comms.agreement.ledger import Ledger
from comms.agreement.monitor import Monitor
from comms.agreement.plan import Entry, Plan
from comms.agreement.reporter import Reporter
from comms.polling import wait_briefly
from tests.measure.store_load import Rank


class Broken:
    """A connection that has been reset."""

    def __init__(self):
        self.used = threading.Event()

    def __getattr__(self, name):
        self.used.set()
        raise dist.DistNetworkError("connection reset")


def monitor_on(store):
    reporter = Reporter(0)
    ledger = reporter.ledgers["0:1:1/0"] = Ledger("0:1:1/0")
    monitor = Monitor(store, reporter, 1, on_rank_zero=False)
    monitor.start(lambda: True)
    return monitor, ledger


def test_it_connects_again_and_goes_on_voting(caplog):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monitor, ledger = monitor_on(server.clone())
    monitor.store.root = broken = Broken()
    ledger.announce(Plan([Entry("all_reduce")], "0"), ())
    assert broken.used.wait(30)
    assert wait_briefly(lambda: ledger.verified == 1, 30)
    assert not monitor.has_stopped
    monitor.stop()
    assert not caplog.records


def test_it_warns_when_it_gives_up(caplog, monkeypatch):
    monkeypatch.setattr(job_store, "PATIENCE", 0.2)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monitor, _ = monitor_on(server.clone())
    del server
    assert wait_briefly(lambda: caplog.records, 60)
    assert monitor.has_stopped and monitor.store.is_lost
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "the job's store is gone" in caplog.text


@pytest.mark.parametrize("state", ["idle", "late", "hung"])
def test_a_large_job_asks_the_store_under_5000_times_a_second(state, monkeypatch, caplog):
    """256 of 1,024 ranks, on the test's own clock. `tests.measure.store_load` runs them all."""
    clock, store, size = mock.Mock(now=100.0), dist.HashStore(), 1024
    monkeypatch.setattr(monitor_module, "time", mock.Mock(monotonic=lambda: clock.now))
    monkeypatch.setattr(waits, "_WORTH_REPORTING", 0)
    monkeypatch.setenv("DISTHOOKS_HOST", "")
    ranks = [Rank(rank, size, store) for rank in range(256)]

    def run(seconds):
        before = sum(rank.counted.requests for rank in ranks)
        for step in range(seconds * 10):
            clock.now += 0.1
            for number, rank in enumerate(ranks):
                rank.idle()
                ticks = (step + number) % 5 == 0
                if ticks or rank.monitor._wake.is_set():
                    rank.monitor._wake.clear()
                    rank.monitor.poll()
                if ticks:
                    rank.monitor.tick()
                    rank.monitor.announcer.tick(math.inf)
        return (sum(rank.counted.requests for rank in ranks) - before) / seconds / len(ranks)

    for rank in range(256, size):
        ranks[-1].monitor.store.publish(rank, Reporter(rank).status())
    for rank in ranks[1:] if state != "idle" else ():
        rank.reach_a_new_collective()
        rank.watch_for_hangs()
    run(5)
    monkeypatch.setattr(status, "LONG_WAIT", 0 if state == "hung" else math.inf)
    assert 2 < run(9) < 5000 / size
    assert not any(rank.monitor.verdict for rank in ranks)
    assert caplog.text.count("for rank 0, which is busy elsewhere") == (state == "hung")
