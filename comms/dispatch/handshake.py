"""Lets some ranks of a group exchange what they need to set up a link."""

import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from comms.agreement.plan import digest
from comms.agreement.question import ask
from comms.agreement.wait import Wait
from comms.dispatch.connecting import GatheringStore, PollingStore
from comms.job import waiting
from comms.job.job import Job
from comms.polling import spacing

Offer = Callable[[], Any]  # The first of the ranks calls it.
Answer = Callable[[Any], Any]  # Each rank calls it with the offer. Both give what JSON can hold.


class Handshake(NamedTuple):
    answers: list[Any]
    name: str  # that no other handshake has
    store: dist.Store  # in which these ranks can connect a Gloo group


def at_the_store(
    job: Job, topic: str, wait: Wait, ranks: Sequence[int], offer: Offer, answer: Answer
) -> Handshake:
    """A handshake through the job's store, among global `ranks`. `DistError` if that is gone."""
    assert job.monitor
    monitor, store = job.monitor, job.monitor.store
    key = f"offer/{wait.ledger.name}/{topic}/{ranks[0]}"

    def until(found: Callable[[], Any]) -> Any:
        def poll() -> Any:
            if monitor.has_stopped:  # Otherwise the monitor does this.
                store.follow()
            return found()

        return waiting.wait_until(job, poll, wait, spacing(job.size))

    if job.rank == ranks[0]:
        store.pin(key, [secrets.token_hex(8), offer()])
    name, details = until(lambda: store.read(key))
    question = ask(store.shared, name, ranks, job.rank, answer(details))
    until(question.is_answered)
    answers = until(lambda: len(found := question.answers()) == len(ranks) and found)
    own = dist.PrefixStore(name, store.root)
    space = PollingStore(own, lambda: not job.verdict_on(wait.ledger))
    return Handshake([answers[rank] for rank in ranks], name, space)


def by_messages(
    gloo: Any, topic: str, ranks: Sequence[int], offer: Offer, answer: Answer
) -> Handshake:
    """A blocking handshake for a job with no store, among `ranks` of the script's `gloo`.

    Messages with a tag of their own do not disturb the order of the script's collectives.
    """
    tag = digest("disthooks", topic) % 2**31

    def gather(item: Any) -> list[Any]:
        if gloo.rank() != ranks[0]:
            _send(gloo, item, ranks[0], tag)
            return list(_receive(gloo, ranks[0], tag))
        items = [item, *(_receive(gloo, peer, tag) for peer in ranks[1:])]
        for peer in ranks[1:]:
            _send(gloo, items, peer, tag)
        return items

    details = gather(offer() if gloo.rank() == ranks[0] else None)[0]
    return Handshake(gather(answer(details)), topic, GatheringStore(gather))


def _send(gloo: Any, item: Any, peer: int, tag: int) -> None:
    text = torch.frombuffer(bytearray(json.dumps(item).encode()), dtype=torch.uint8)
    for message in (torch.tensor([len(text)], device="cpu"), text):
        gloo.send([message], peer, tag).wait()


def _receive(gloo: Any, peer: int, tag: int) -> Any:
    gloo.recv([length := torch.tensor([0], device="cpu")], peer, tag).wait()
    text = bytearray(int(length))
    gloo.recv([torch.frombuffer(text, dtype=torch.uint8)], peer, tag).wait()
    return json.loads(text)
