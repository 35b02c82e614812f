"""Brings the ranks of a job together at a store, and names those that do not come."""

import contextlib
import math
import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from comms.agreement.question import Question, ask
from comms.agreement.status import is_long_ago
from comms.agreement.store import listens
from comms.errors import PeerError, RankMismatchError
from comms.job.launcher import Placement
from comms.polling import polls, spacing, wait_briefly
from comms.text import by_rank, log, name_ranks

# Kept for the life of the process: were rank 0 to stop its server between two worlds,
# a quicker rank could connect to the old one.
_stores: dict[Placement, dist.Store] = {}
_CONNECTING_SECONDS = 5.0  # from the first rank that Gloo has connected to the last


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
    joined, question = 0, Question(store, "0", range(size))
    began = time.monotonic()
    for _ in polls(timeout, spacing(size)):
        # Once a round is complete, a newer one belongs to the next world.
        latest = store.add("round", 0)
        if joined and question.is_answered():
            break
        if latest != joined:
            joined, question = latest, ask(store, str(latest), range(size), rank, [request, claim])
            if question.is_answered():
                break
        if is_long_ago(began):
            began = math.inf
            _say_who_is_late(store, f"{joined}/told", question)
    else:
        absent = question.missing()
        _leave_together(store, f"{joined}/left", rank, size - len(absent))
        raise PeerError(f"{name_ranks(absent)} of {size} never joined in {timeout:g} s", absent)
    # Only the first ranks to get here read all answers, which spares the store in a large job.
    name, requests, sharers = question.outcome() or question.decide(_outcome(question.answers()))
    if requests:
        _leave_together(store, f"{joined}/left", rank, size)
        raise RankMismatchError(f"ranks called init_comms with different meshes\n{requests}")
    return dist.PrefixStore(name, store), sharers


def _say_who_is_late(store: dist.Store, key: str, question: Question) -> None:
    """The first rank that has waited for long does this, since no monitor may be running yet."""
    if store.add(key, 1) == 1 and (absent := question.missing()):
        log.warning("disthooks: init_comms is still waiting for %s", name_ranks(absent))


def _outcome(answers: dict[int, list[str]]) -> list[str]:
    """A new name, a table of the requests if they differ, and two ranks that make one claim."""
    requests = {rank: request for rank, (request, _) in answers.items()}
    owners: dict[str, int] = {}
    pairs = (
        {owners.setdefault(claim, rank), rank} for rank, (_, claim) in answers.items() if claim
    )
    sharers = next((name_ranks(pair) for pair in pairs if len(pair) > 1), "")
    return [
        secrets.token_hex(8),
        by_rank(requests) if len({*requests.values()}) > 1 else "",
        sharers,
    ]


def await_connections(store: dist.Store, size: int) -> None:
    """Call it after making Gloo groups, with a fresh key space.

    Gloo returns once this rank's ends are connected. If the rank then leaves at once, a peer that
    is still connecting fails. A peer that never comes is left for the first collective to name.
    """
    with contextlib.suppress(dist.DistError):  # Its host has left, and so is done waiting too.
        store.add("disthooks/connected", 1)
        wait_briefly(
            lambda: store.add("disthooks/connected", 0) >= size, _CONNECTING_SECONDS, spacing(size)
        )


def _leave_together(store: dist.Store, key: str, rank: int, count: int) -> None:
    """Has rank 0, which may host the store, wait until the others have read their error."""
    store.add(key, 1)
    if rank == 0:
        wait_briefly(lambda: store.add(key, 0) >= count, 3)
