"""Brings the ranks of a job together at a store, and names those that do not come."""

import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from comms.agreement.store import listens
from comms.errors import PeerError, RankMismatchError
from comms.job.launcher import Placement
from comms.polling import polls, spacing, wait_briefly
from comms.text import by_rank, name_ranks

# Kept for the life of the process: were rank 0 to stop its server between two worlds,
# a quicker rank could connect to the old one.
_stores: dict[Placement, dist.Store] = {}


def agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def connect(place: Placement, timeout: float) -> dist.Store:
    if place.size == 1:
        return dist.HashStore()
    if place not in _stores:
        serving = place.rank == 0 and not agent_hosts_store()
        if not serving and not any(listens(place.host, place.port) for _ in polls(timeout)):
            raise PeerError(
                f"rank 0 never joined: nothing listened at {place.host}:{place.port} "
                f"(MASTER_ADDR, MASTER_PORT) within {timeout:g} s",
                [0],
            )
        _stores[place] = dist.TCPStore(
            place.host,
            place.port,
            is_master=serving,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
        )
    return _stores[place]


def meet(
    store: dist.Store, rank: int, size: int, request: str, claim: str, timeout: float
) -> tuple[dist.Store, str]:
    """Wait for all ranks, check that they make one `request`, and return a fresh key space.

    A rank may `claim` something as its own. If two claim the same, the second result names them.

    The store may hold the keys of an earlier attempt. Each rank opens a new round as it arrives
    and then follows the latest, so the round in which all meet is newer than all of them.
    """
    store = dist.PrefixStore("disthooks/meet", store)
    store.add("round", 1)
    joined, space = 0, store
    for _ in polls(timeout, spacing(size)):
        # Once a round is complete, a newer one belongs to the next world.
        latest = store.add("round", 0)
        if joined and space.add("arrived", 0) == size:
            break
        if latest != joined:
            joined, space = latest, dist.PrefixStore(str(latest), store)
            space.set(f"request/{rank}", request)
            if space.compare_set("request", "", request).decode() != request:
                space.set("differ", "")
            if claim and (first := int(space.compare_set(f"claim/{claim}", "", str(rank)))) != rank:
                space.set("shared", name_ranks([first, rank]))
            if space.add("arrived", 1) == size:
                break
    else:
        absent = [peer for peer in range(size) if not space.check([f"request/{peer}"])]
        _leave_together(space, rank, size - len(absent))
        raise PeerError(f"{name_ranks(absent)} of {size} never joined in {timeout:g} s", absent)
    if space.check(["differ"]):
        requests = space.multi_get([f"request/{peer}" for peer in range(size)])
        _leave_together(space, rank, size)
        table = by_rank({peer: text.decode() for peer, text in enumerate(requests)})
        raise RankMismatchError(f"ranks called init_comms with different meshes\n{table}")
    shared = space.get("shared").decode() if claim and space.check(["shared"]) else ""
    name = space.compare_set("name", "", secrets.token_hex(8)).decode()
    return dist.PrefixStore(name, store), shared


def _leave_together(space: dist.Store, rank: int, count: int) -> None:
    """Rank 0 may host the store, so it lets the others read their error first."""
    space.add("left", 1)
    if rank == 0:
        wait_briefly(lambda: space.add("left", 0) >= count, 3)
