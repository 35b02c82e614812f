"""The monitor, on a store that fails."""

import threading

import torch.distributed as dist

from comms.agreement import store as job_store
from comms.agreement.ledger import Ledger
from comms.agreement.monitor import Monitor
from comms.agreement.plan import Entry, Plan
from comms.agreement.reporter import Reporter
from comms.polling import wait_briefly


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
    assert not monitor.store_lost
    monitor.stop()
    assert not caplog.records


def test_it_warns_when_it_gives_up(caplog, monkeypatch):
    monkeypatch.setattr(job_store, "PATIENCE", 0.2)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monitor, _ = monitor_on(server.clone())
    del server
    assert wait_briefly(lambda: monitor.store_lost, 60)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "the job's store is gone" in caplog.text
