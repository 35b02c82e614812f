"""Makes a job's monitor, on a connection that suits the job's store."""

import torch.distributed as dist

from comms import compat
from comms.agreement import database_store
from comms.agreement.monitor import Monitor
from comms.agreement.reporter import Reporter
from comms.agreement.store import can_be_monitored, own_connection, without_prefixes
from comms.job.rendezvous import agent_hosts_store
from comms.text import warn_once


def make_monitor(group: dist.ProcessGroup, reporter: Reporter) -> Monitor | None:
    """The default group's monitor. None if its store lacks methods that a monitor needs."""
    store = compat.default_store()
    try:
        if can_be_monitored(store):
            return Monitor(_connection(store, group), reporter, group.size(), _on_rank_zero(store))
    except (dist.DistError, OSError) as error:
        # This rank must behave like those that lost the store after they had connected.
        stopped = Monitor(dist.HashStore(), reporter, group.size(), on_rank_zero=False)
        stopped.lose_store(error)
        return stopped
    warn_once(
        "the job's store lacks compare_set or check. So ranks are not checked, and "
        "collectives go straight to the backend. A TCPStore has both"
    )
    return None


def _connection(store: dist.Store, group: dist.ProcessGroup) -> dist.Store:
    """A connection for the monitor alone, which another thread's blocking call cannot hold up."""
    if isinstance(file := without_prefixes(store), dist.FileStore):
        return database_store.beside(file, store, group)
    store.check(["disthooks"])  # If it is gone, this fails at once. A clone would keep trying.
    return own_connection(store)


def _on_rank_zero(store: dist.Store) -> bool:
    return isinstance(without_prefixes(store), dist.TCPStore) and not agent_hosts_store()
